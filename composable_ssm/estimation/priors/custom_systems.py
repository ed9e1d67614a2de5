"""Data-dependent defaults of custom systems: their dimensions, and their initial matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.components.custom_system import CustomSystem
from ...model.components.linear_systems import LinearSDE, LinearSystem
from ...model.parameter_roles import REAL, DataScales, DefaultPrior, Role
from ...model.parameter_values import ESTIMATED, Matrix, Value, is_sequence
from .subspace import identify_subspace_model

# Enough rows for an initial estimate, and few enough for dense least squares.
_MAX_SUBSPACE_ROWS = 20_000


def _estimate_initial_matrices(
    leaf: LinearSystem, rows: TimePoints, signal: Array, time_step: float, centers: Array
) -> dict[str, Array]:
    """Run `identify_subspace_model` on the outputs minus ``centers``, interpolated to a grid."""
    times = rows.timestamps / rows.unit
    output = np.zeros(len(signal)) if rows.output is None else rows.output
    grid = np.arange(times[0], times[-1] + time_step / 2, time_step)[:_MAX_SUBSPACE_ROWS]
    y = np.zeros((len(grid), leaf.output_count))
    for i, center in enumerate(centers):
        if (is_observed := (output == i) & ~np.isnan(signal)).any():
            y[:, i] = np.interp(grid, times[is_observed], signal[is_observed] - center)
    held_index = np.searchsorted(times, grid + time_step / 1e6) - 1
    u = np.reshape([rows.X[name][held_index] for name in leaf.covariates], (-1, len(grid))).T
    if "input_offset" in leaf.values:
        u = u - u.mean(axis=0)
    matrices = identify_subspace_model(y, u, leaf.states or 1)
    if matrices is None or not isinstance(leaf, LinearSDE):
        return matrices or {}
    # The bilinear map gives a real drift for any transition, which the logarithm does not.
    eye = np.eye(len(matrices["transition"]))
    bilinear_factor = np.linalg.inv((matrices["transition"] + 1.05 * eye) / 2.05)
    drift = bilinear_factor @ (matrices["transition"] - eye) / time_step
    return matrices | {
        "drift": drift,
        "input": bilinear_factor @ matrices["input"] / time_step,
        "noise": np.linalg.cholesky(
            bilinear_factor
            @ matrices["noise"]
            @ (bilinear_factor @ matrices["noise"]).T
            / time_step
        ),
    }


def _fill_entry(value: Value, role: Role, start: float, unit: float) -> Value:
    if value is None and role.is_initial:
        return start
    is_estimated = value is None or value == ESTIMATED
    return DefaultPrior(start, role.units_per_width * unit, REAL) if is_estimated else value


def fill_system_defaults(
    leaf: CustomSystem,
    scales: Sequence[DataScales],
    rows: TimePoints,
    signal: Array,
    *,
    has_level: bool,
) -> dict[str, Value]:
    """Return the values of ``leaf``, with defaults for all omitted entries.

    Initial values are fixed. Other entries get wide priors centered on an initial estimate.
    """
    time_step = scales[0].time_step
    output_scales = scales[: leaf.output_count]
    means, output_scale = np.array([(output.center, output.sd) for output in output_scales]).T
    is_centered = "output_offset" in leaf.values or has_level or not leaf.can_absorb_level
    output_scale = output_scale if is_centered else np.hypot(output_scale, means)
    columns = [rows.X[name] for name in leaf.covariates]
    input_means = np.array([column.mean() for column in columns])
    if "input_offset" in leaf.values:
        columns = [column - column.mean() for column in columns]
    input_scale = np.array([np.sqrt(np.mean(column**2)) or 1.0 for column in columns])
    rate = 0.3 if leaf.is_discrete else 0.3 / time_step
    state_scale = float(np.median(output_scale))
    free_names = {
        name
        for name, value in leaf.values.items()
        if is_sequence(value) and all(item is None for item in value)
    }
    initial_matrices: dict[str, Array] = {}
    if (
        isinstance(leaf, LinearSystem)
        and "output" in free_names
        and free_names & {"drift", "transition"}
    ):
        step = leaf.get_argument("step") if leaf.is_discrete else time_step
        initial_matrices = _estimate_initial_matrices(
            leaf, rows, signal, step, means if is_centered else 0 * means
        )
        state_scale = 1.0
    initial_matrices |= {"input_offset": input_means, "output_offset": means}
    roughness = float(np.median([output.roughness for output in output_scales] / output_scale))
    noise = roughness * state_scale * rate**0.5
    # For each matrix: the typical magnitude of an entry, and the initial diagonal in that unit.
    entry_scales: dict[str, tuple[Any, float]] = {
        "drift": (rate, -0.5),
        "transition": (0.3, 2.5),
        "input": (rate * state_scale / input_scale, 0.0),
        "noise": (noise, 1.0),
        "diffusion": (noise, 1.0),
        "output": (output_scale[:, None] / state_scale, 1.0),
        "feedthrough": (output_scale[:, None] / input_scale, 0.0),
        "coefficients": (0.3, 0.0),
        "effects": (output_scale[0] / input_scale, 0.0),
        "input_offset": (input_scale, 0.0),
        "output_offset": (output_scale, 0.0),
        "initial_mean": (state_scale, 0.0),
        "initial_cov": ((state_scale * (10 if leaf.is_linear else 1)) ** 2, 1.0),
    }
    values: dict[str, Value] = {}
    for name, value in leaf.values.items():
        role = leaf.roles[name]
        if not isinstance(value, Matrix):
            values[name] = (
                role.build_default_prior(scales[0])
                if value is None or value == ESTIMATED
                else value
            )
            continue
        unit, diagonal = entry_scales[name]
        unit = np.broadcast_to(unit, value.shape)
        start = initial_matrices.get(
            name, unit * diagonal * (np.eye(*value.shape) if len(value.shape) == 2 else 0)
        )
        if start.shape != value.shape:
            start = np.resize(start, value.shape)
        entries = [
            _fill_entry(item, role, float(median), float(width))
            for item, median, width in zip(value, start.flat, unit.flat, strict=True)
        ]
        values[name] = Matrix(entries, value.shape)
    return values
