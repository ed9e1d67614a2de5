"""Initialization of the affine maps and the encoder from a linear model."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import linalg

from .._types import Array
from ..api.fit import fit
from ..estimation.priors.subspace import identify_subspace_model
from .data import Experiment, RawExperiment, Scaling
from .modules import StateSpaceModule, flatten_window
from .spec import StateSpace


def _scale_known_system(
    spec: StateSpace, scaling: Scaling, table: RawExperiment
) -> tuple[Array, Array, Array, Array]:
    """Return ``spec.known``'s scaled smoothed states, their scales, and its two affine maps."""
    y = pd.DataFrame(table.y, table.index)
    X = pd.DataFrame(table.u, table.index, spec.inputs)
    fitted = fit(spec.known, y, X=X if spec.inputs else None)
    states = fitted.states().xs("mean", axis=1, level=1).to_numpy()
    system = fitted.model.to_scipy()
    state_scales = scaling.y[1] if spec.has_measured_states else states.std(axis=0) + 1e-300
    state_offset = scaling.y[0] if spec.has_measured_states else np.zeros(spec.state_count)
    input_count = len(spec.inputs)
    # From scaled (x, u, 1) to the same in the data's units.
    unscale_matrix = np.column_stack(
        [np.diag(np.r_[state_scales, scaling.u[1]]), np.r_[state_offset, scaling.u[0]]]
    )
    change = (
        np.hstack(
            [system.A - scaling.discrete * np.eye(spec.state_count), system.B[:, :input_count]]
        )
        @ unscale_matrix
    )
    output = np.hstack([system.C, system.D[:, :input_count]]) @ unscale_matrix
    output[:, -1] -= scaling.y[0]
    return (
        (states - state_offset) / state_scales,
        state_scales,
        change / state_scales[:, None] * (1 if scaling.discrete else scaling.time_step),
        output / scaling.y[1][:, None],
    )


def _identify_linear_system(
    spec: StateSpace, scaling: Scaling, rows: Experiment
) -> tuple[Array, Array, Array]:
    """Return states and the dynamics and output maps of a stabilized subspace or OLS fit."""
    state_count = spec.state_count
    input_count = len(spec.inputs)
    times = np.cumsum(rows.time_step) - rows.time_step
    grid = times if scaling.discrete else np.arange(0, times[-1], 1.0)[: 10 * len(times)]
    y = np.column_stack([np.interp(grid, times, column) for column in rows.y.T])
    u = rows.u[np.searchsorted(times, grid + 1e-6) - 1]
    if spec.has_measured_states:
        states = y
        dynamics = np.linalg.lstsq(np.hstack([y, u])[:-1], y[1:])[0].T
        output = np.eye(state_count, state_count + input_count)
    elif linear := identify_subspace_model(y[:20_000], u[:20_000], state_count):
        states = linear["states"]
        dynamics = np.hstack([linear["transition"], linear["input"]])
        output = np.hstack([linear["output"], linear["feedthrough"]])
    else:
        states = np.full((len(y), state_count), np.nan)
        dynamics = 0.9 * np.eye(state_count, state_count + input_count)
        output = np.eye(len(spec.outputs), state_count + input_count)
    eigenvalues, eigenvectors = np.linalg.eig(dynamics[:, :state_count])
    eigenvalues = np.where(
        np.abs(eigenvalues) > 0.999, eigenvalues * 0.999 / np.abs(eigenvalues + 1e-300), eigenvalues
    )
    if scaling.discrete:
        dynamics[:, :state_count] = (
            eigenvectors * eigenvalues @ np.linalg.pinv(eigenvectors)
        ).real - np.eye(state_count)
    else:
        rates = np.log(
            np.where((eigenvalues.imag == 0) & (eigenvalues.real < 0.3), 0.3, eigenvalues) + 0j
        )
        drift = (eigenvectors * rates @ np.linalg.pinv(eigenvectors)).real
        zoh_integral = linalg.expm(
            np.block([[drift, np.eye(state_count)], [np.zeros((state_count, 2 * state_count))]])
        )[:state_count, state_count:]
        dynamics = np.hstack([drift, np.linalg.lstsq(zoh_integral, dynamics[:, state_count:])[0]])
    states = np.column_stack(
        [np.interp(times, grid[: len(states)], column, right=np.nan) for column in states.T]
    )
    return states, np.pad(dynamics, ((0, 0), (0, 1))), np.pad(output, ((0, 0), (0, 1)))


def initialize_module(
    model: StateSpaceModule, spec: StateSpace, scaling: Scaling, tables: Sequence[RawExperiment]
) -> tuple[StateSpaceModule, tuple[Array, Array]]:
    """Initialize ``model`` on the longest table; also return the states' (offset, scale)."""
    table = max(tables, key=lambda candidate: len(candidate.time))
    rows = scaling.standardize_table(table)
    state_scaling = (
        scaling.y
        if spec.has_measured_states
        else (np.zeros(spec.state_count), np.ones(spec.state_count))
    )
    if spec.known is None:
        states, dynamics, output = _identify_linear_system(spec, scaling, rows)
    else:
        states, state_scales, dynamics, output = _scale_known_system(spec, scaling, table)
        state_scaling = state_scaling[0], state_scales
    window_ends = np.flatnonzero(np.isfinite(states).all(axis=1))
    window_ends = window_ends[window_ends >= spec.window_length - 1][:20_000]
    windows = rows.take_rows(window_ends[:, None] + np.arange(1 - spec.window_length, 1))
    design = np.asarray(
        jax.vmap(lambda window: flatten_window(window, scaling.discrete))(windows), float
    )
    encoder = np.linalg.solve(
        design.T @ design + (1e-6 * len(design) + 1e-3) * np.eye(design.shape[1]),
        design.T @ states[window_ends],
    ).T
    if spec.has_measured_states:
        encoder = np.eye(*encoder.shape)
        output = np.eye(*output.shape)
    # Scale the state network's output to the typical state increment.
    increments = np.diff(states[window_ends], axis=0)
    gain = (
        np.clip(np.sqrt(np.mean(increments**2, axis=0)).min(), 0.02, 1.0)
        if len(increments)
        else 0.1
    )

    def get_affine_leaves(module: StateSpaceModule) -> tuple[Any, ...]:
        return (
            module.dynamics.weight,
            module.dynamics.bias,
            module.dynamics.gain,
            module.output.weight,
            module.output.bias,
            module.encoder.weight,
        )

    def pad_weight(affine: Array) -> Array:
        return np.pad(affine[:, :-1], ((0, 0), (0, int(spec.time_varying))))

    values = pad_weight(dynamics), dynamics[:, -1], gain, pad_weight(output), output[:, -1], encoder
    return eqx.tree_at(
        get_affine_leaves, model, tuple(jnp.asarray(array, jnp.float32) for array in values)
    ), state_scaling
