"""Data-dependent defaults of a model: its level, diffuse initial distributions and priors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.adaptation import adapt_model
from ...model.base import Model
from ...model.components.custom_system import CustomSystem
from ...model.components.processes import Constant
from ...model.components.regression import Seasonal
from ...model.families.base import Family
from ...model.families.multi_output import Families
from ...model.leaf import DataShape
from ...model.parameter_roles import ROLES, DataScales, Role
from ...model.parameter_space import ParameterSpace
from ...model.parameter_values import ESTIMATED, Value, is_sequence, iter_items
from .custom_systems import fill_system_defaults

# A difference above this multiple of the 90th percentile is a jump or a spike, not noise.
_OUTLIER_STEP_RATIO = 3.0
# The minimum jump size, in units of roughness. Smaller jumps are indistinguishable from diffusion.
_MIN_JUMP_RATIO = 5.0
# The key in X of a known part of the signal. Default priors follow what it leaves unexplained.
OFFSET_COLUMN = ("signal", "offset")


class ResolvedModel(NamedTuple):
    """A model in which every parameter has a value or a prior."""

    model: Model
    # By parameter: one `DataScales` for all coefficients, or one each. Optimization starts from
    # these.
    scales: dict[str, Sequence[DataScales]]


def estimate_robust_signal(family: Family, y: Array) -> Array:
    """Return `Family.estimate_initial_signal`, with outliers clipped for a heavy-tailed family."""
    signal_estimate = family.estimate_initial_signal(y)
    if family.is_kalman_exact or not family.is_location_family:
        return signal_estimate
    low, high = np.nanquantile(signal_estimate, [0.1, 0.9], axis=-1, keepdims=True)
    margin = np.where(high > low, 2 * (high - low), np.inf)
    return np.clip(signal_estimate, low - margin, high + margin)


def estimate_rounding_sd(family: Family, y: Array) -> float:
    """Return the signal-scale sd of rounding at the mode of ``y``, or 0 if ties are rare."""
    distinct, counts = np.unique(y[~np.isnan(y)], return_counts=True)
    if len(distinct) < 2 or counts.max() < 3:
        return 0.0
    mode = np.full(len(y), distinct[counts.argmax()])
    step = family.estimate_initial_signal(
        mode + np.diff(distinct).min()
    ) - family.estimate_initial_signal(mode)
    return float(np.median(step)) / math.sqrt(12)


def _remove_jumps(values: Array) -> tuple[Array, float]:
    """Return ``values`` with outlying differences removed, and the RMS size of those."""
    differences = np.diff(values)
    if len(differences) < 3:
        return values, 0.0
    reference_size = (
        np.quantile(np.abs(differences), 0.9, method="lower") or np.abs(differences).mean()
    )
    is_jump = np.abs(differences) > _OUTLIER_STEP_RATIO * reference_size
    if not is_jump.any() or not differences[~is_jump].any():
        return values, 0.0
    # A spike's two differences cancel up to ordinary noise, so dropping both loses little.
    cleaned = np.cumsum(np.r_[0.0, np.where(is_jump, 0.0, differences)])
    return cleaned - cleaned.mean() + values.mean(), float(
        np.sqrt(np.mean(differences[is_jump] ** 2))
    )


def compute_data_scales(
    family: Family, rows: TimePoints, y: Array, *, exclude_jumps: bool = False
) -> DataScales:
    """Compute the scales of ``y``: equivariant in units, and invariant to the order of ties."""
    family = family.bind_inputs(**rows.observation_inputs)
    time_steps = np.diff(rows.timestamps) / rows.unit
    offset = rows.X.get(OFFSET_COLUMN, np.zeros(1))
    offset = offset - offset.mean()
    signal_estimate = estimate_robust_signal(family, y)
    if not (family.discrete and y.mean() < 2):  # the signal of a small count is too coarse
        signal_estimate = signal_estimate - offset
    jump_size = 0.0
    if not time_steps.all():
        signal_estimate = signal_estimate[np.lexsort((signal_estimate, rows.timestamps))]
        time_steps = time_steps[time_steps > 0]
    total_sd = float(signal_estimate.std())
    if exclude_jumps:
        jump_size = _remove_jumps(family.estimate_initial_signal(y) - offset)[1]
        signal_estimate = _remove_jumps(signal_estimate)[0]
    center = float(signal_estimate.mean())
    sd = float(signal_estimate.std())
    in_data_units = family.has_data_units
    if sd <= 1e-15 * abs(center):
        sd = (abs(center) or 1.0) if in_data_units else 1.0
    roughness = float(np.abs(np.diff(signal_estimate)).mean()) if len(signal_estimate) > 1 else 0.0
    if family.discrete and y.mean() < 2:
        # Small counts are individually uninformative, so pool them, and use an sd of at least 1.
        totals = {name: np.sum(getattr(family, name) + 0 * y) for name in ("exposure", "trials")}
        center = float(family._replace_unchecked(totals).estimate_initial_signal(y.sum()))
        sd = max(sd, 1.0)
    if family.discrete and "exposure" in family.accepts and y.any():
        # The log scale understates bursts among zeros, so also measure the overdispersion directly.
        expected = (
            y.sum() * np.broadcast_to(family.exposure, y.shape) / np.sum(family.exposure + 0 * y)
        )
        overdispersion = (np.sum((y - expected) ** 2) - y.sum()) / np.sum(expected**2)
        roughness = max(roughness, math.sqrt(4 * max(overdispersion, 0.0)) * (y == 0).mean())
    time_step, span = (
        (float(np.median(time_steps)), float(time_steps.sum())) if len(time_steps) else (1.0, 1.0)
    )
    max_sd = max(sd, total_sd)
    roughness = roughness or sd
    diffuse_sd = 30 * max_sd if in_data_units else 4 * max(max_sd, 1.0)
    jump_size = max(jump_size, _MIN_JUMP_RATIO * roughness, 2 * math.sqrt(sd * roughness))
    return DataScales(
        center, sd, roughness, diffuse_sd, jump_size, time_step, span, math.sqrt(time_step * span)
    )


def ensure_level(model: Model) -> Model:
    """Append a `Constant` if something is to be estimated and no leaf can carry the level."""
    has_level = any(leaf.carries_level or leaf.can_absorb_level for leaf in model.leaves)
    if has_level or not len(ParameterSpace(model)):
        return model
    return adapt_model(model + Constant(), DataShape(has_level=True))


def resolve_defaults(
    model: Model, rows: TimePoints, y: Array, scales: DataScales | None = None
) -> ResolvedModel:
    """Give every omitted parameter a default prior or value, from ``y`` or from ``scales``."""
    model = model.fill_initial_values()
    output_scales, signal = ([scales], y) if scales else compute_output_scales(model, rows, y)
    has_timescale = [
        leaf.process is leaf and ROLES["timescale"] in leaf.roles.values() for leaf in model.leaves
    ]
    scales_by_name: dict[str, Sequence[DataScales]] = {}
    values: dict[str, Value] = {}
    # A level of a column of labels may occur only inside intervals.
    X = rows.X | {
        name: path.values for name, path in rows.paths.items() if name in model.column_levels
    }
    leverage = 1.0 + sum(leaf.compute_leverage(X) for leaf in model.leaves)
    has_level = any(leaf.carries_level for leaf in model.leaves)
    for leaf_index, (name, leaf) in enumerate(zip(model.names, model.leaves, strict=True)):
        if isinstance(leaf, CustomSystem):
            system_scales = (
                output_scales if leaf.on_output is None else [output_scales[leaf.on_output]]
            )
            entries = fill_system_defaults(leaf, system_scales, rows, signal, has_level=has_level)
            values |= {f"{name}.{field}": value for field, value in entries.items()}
            scales_by_name |= {f"{name}.{field}": system_scales for field in leaf.roles}
            continue
        same_output_indices = [
            i for i, other in enumerate(model.leaves) if other.on_output == leaf.on_output
        ]
        leaf_scales = output_scales[leaf.on_output or 0]
        level_index = next((i for i in same_output_indices if model.leaves[i].carries_level), None)
        if leaf_index == level_index:
            leaf_scales = leaf_scales._replace(diffuse_sd=leaf_scales.diffuse_sd * leverage)
        elif level_index is not None:
            leaf_scales = leaf_scales._replace(center=0.0)
        elif OFFSET_COLUMN in X:
            leaf_scales = leaf_scales._replace(center=leaf_scales.center - X[OFFSET_COLUMN].mean())
        if has_timescale[leaf_index]:
            # Successive leaves get longer prior timescales, which makes identical leaves
            # identifiable.
            timescale_indices = [i for i in same_output_indices if has_timescale[i]]
            exponent = (timescale_indices.index(leaf_index) + 1) / (len(timescale_indices) + 1)
            leaf_scales = leaf_scales._replace(
                timescale=leaf_scales.time_step
                * (leaf_scales.span / leaf_scales.time_step) ** exponent
            )
        field_scales = leaf.compute_parameter_scales(leaf_scales, X)
        if isinstance(leaf, Seasonal) and any(
            map(leaf.has_same_pattern, model.leaves[:leaf_index])
        ):
            # The first such leaf models the persistent pattern, so this one decays within a few
            # periods.
            (persistent_scales,) = field_scales["decay"]
            transient_scales = persistent_scales._replace(
                sd=persistent_scales.sd / 3, timescale=2 * leaf.period
            )
            field_scales = dict.fromkeys(field_scales, (transient_scales,))
        scales_by_name |= {
            f"{name}.{field}": item_scales for field, item_scales in field_scales.items()
        }
    for field in model.family.roles:
        is_per_output = isinstance(model.family, Families)
        scales_by_name[f"observation.{field}"] = (
            [output_scales[int(field.partition(".")[0])]] if is_per_output else output_scales
        )
    for name, (value, role) in model._parameters.items():
        if name not in values and any(
            item is None or item == ESTIMATED for item in iter_items(value)
        ):
            values[name] = fill_defaults(value, role, scales_by_name[name])
    return ResolvedModel(model(values), scales_by_name)


def compute_output_scales(
    model: Model, rows: TimePoints, y: Array
) -> tuple[list[DataScales], Array]:
    """Return each output's scales, and the observations on the signal's scale."""
    if model.output_count == 1 and not np.isnan(y).any() and not isinstance(model.family, Families):
        family = model.family.bind_inputs(**rows.observation_inputs)
        return [
            compute_data_scales(model.family, rows, y, exclude_jumps=model.has_jumps)
        ], family.estimate_initial_signal(y)
    output_scales = []
    signal = np.full(len(y), np.nan)
    for output in range(model.output_count):
        is_selected = ~np.isnan(y) & (model.output_count == 1 or rows.output == output)
        family = model.family.select_output(output)
        output_rows = rows.take_rows(is_selected)
        output_rows = output_rows._replace(
            observation_inputs={
                name: column
                for name, column in output_rows.observation_inputs.items()
                if name in family.accepts
            }
        )
        output_scales.append(
            compute_data_scales(family, output_rows, y[is_selected], exclude_jumps=model.has_jumps)
            if is_selected.any()
            else None
        )
        signal[is_selected] = (
            family.bind_inputs(**output_rows.observation_inputs).estimate_initial_signal(
                y[is_selected]
            )
            if is_selected.any()
            else 0.0
        )
    return [scales or next(filter(None, output_scales)) for scales in output_scales], signal


def fill_defaults(value: Value, role: Role, scales: Sequence[DataScales]) -> Value:
    """Replace the omitted items of ``value`` with default priors or diffuse initial values."""

    def fill_item(item: Value, item_scales: DataScales) -> Value:
        if item is None and role.is_initial:
            return role.build_default_prior(item_scales).median
        return role.build_default_prior(item_scales) if item is None or item == ESTIMATED else item

    if is_sequence(value):
        return tuple(fill_item(item, scales[i % len(scales)]) for i, item in enumerate(value))
    if len(scales) > 1 and role.signal_power:
        return tuple(fill_item(value, item_scales) for item_scales in scales)
    return fill_item(value, scales[0])
