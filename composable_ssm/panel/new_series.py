"""Estimates for a key that a fitted panel lacks, taken from the most similar series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..data.time_points import TimePoints
from ..estimation.priors.defaults import compute_data_scales, ensure_level
from ..model.base import Model
from ..model.parameter_roles import DefaultPrior
from ..model.parameter_values import Value, is_sequence
from .pooling.short_series import (
    compute_short_series_sd,
    find_short_series,
    measure_state_spreads,
    select_reference_series,
)
from .warm_start import WarmStart

# Maximum number of series whose forecasts are mixed for a key with no observations yet.
_MAX_SIMILAR_SERIES = 12


def find_nearest_keys(keys: pd.Index, key_index: int, candidate_indices: Array) -> Array:
    """Return the ``candidate_indices`` whose keys best match the key at ``key_index``."""
    frame = keys.to_frame(index=False)
    # A match on a level with many distinct values has more weight.
    similarity = (frame.iloc[candidate_indices] == frame.iloc[key_index]).to_numpy() @ np.log1p(
        frame.nunique().to_numpy()
    )
    return candidate_indices[similarity == similarity.max()]


def find_similar_series(keys: pd.Index, key_index: int, candidate_indices: Array) -> list[int]:
    """Return the indices of the series from which a key with no observations is forecast."""
    nearest_indices = find_nearest_keys(keys, key_index, candidate_indices)
    return nearest_indices[:: -(-len(nearest_indices) // _MAX_SIMILAR_SERIES)].tolist()


def _compute_size_ratio(reference: WarmStart, center: float) -> float:
    """Return the size of a series whose signal is near ``center``, over that of ``reference``."""
    family = reference.model.family
    if not family.has_data_units:
        return 1.0
    scales = compute_data_scales(family, reference.rows, reference.y)
    return float(np.hypot(center, scales.sd) / np.hypot(scales.center, scales.sd))


def transfer_estimates(template: WarmStart, rows: TimePoints, y: Array) -> tuple[WarmStart, float]:
    """Return a new series with the priors of ``template`` at its own size and level.

    The second value is the ratio of the new series' size to the template's.
    """
    family = template.model.family
    new_scales = compute_data_scales(family, rows, y)
    ratio = _compute_size_ratio(template, new_scales.center) if y.any() else 1.0

    def rescale_value(value: Value) -> Value:
        if is_sequence(value):
            return tuple(map(rescale_value, value))
        if isinstance(value, DefaultPrior):
            width = value.width * (ratio if value.interval.low < 0 else 1.0)
            return value._replace(median=value.median * ratio, width=width)
        return value * ratio if isinstance(value, float) else value

    def rescale_model(model: Model) -> Model:
        parameters = model._parameters.items()
        values = {
            n: rescale_value(v)
            for n, (v, role) in parameters
            if role.signal_power and not role.is_volatility
        }
        level_leaves = [
            name
            for name, leaf in model.parameter_owners.items()
            if getattr(leaf, "carries_level", 0)
        ]
        for name in level_leaves[:1]:
            if isinstance(values[f"{name}.initial_mean"], float):
                values[f"{name}.initial_mean"] = new_scales.center
        model = model(values)
        knee = family.link_knee
        if (
            knee is not None
            and (max_rate := np.max(y / rows.observation_inputs.get("exposure", 1.0))) > knee
        ):
            return model.with_family(
                model.family._replace(link=family.link._replace(knee=max_rate))
            )
        return model

    priors = rescale_model(template.priors)
    model = rescale_model(template.model)
    return WarmStart(
        template.specified_model, priors, model, None, rows, y, should_optimize=True
    ), ratio


def adapt_short_series(series: Sequence[WarmStart], is_new: Array) -> list[WarmStart]:
    """Return ``series`` with the sds of each new short series taken from the fitted long ones."""
    row_counts = np.array([len(state.y) for state in series])
    fitted_indices = np.flatnonzero(~is_new)
    is_short = find_short_series(row_counts)
    long_count = int((~is_short & ~is_new).sum())
    adapted = list(series)
    if not (long_count and (is_short & is_new).any()):
        return adapted
    is_varying = np.array([np.ptp(series[index].y) > 0 for index in fitted_indices.tolist()])
    selected = select_reference_series(row_counts[fitted_indices], is_varying)
    references = [series[index] for index in fitted_indices[selected]]
    all_spreads = [
        measure_state_spreads(ensure_level(state.specified_model), state.model, state.rows, state.y)
        for state in references
    ]
    for index in np.flatnonzero(is_short & is_new).tolist():
        state = series[index]
        center = compute_data_scales(state.model.family, state.rows, state.y).center
        ratios = np.array(
            [_compute_size_ratio(other, center) if state.y.any() else 1.0 for other in references]
        )
        values = {}
        priors = {}
        for name in all_spreads[0]:
            current = np.atleast_1d(state.model._parameters[name][0])
            spreads = [reference[name] for reference in all_spreads]
            sds = compute_short_series_sd(spreads, ratios, current, long_count).tolist()
            values[name] = sds if len(sds) > 1 else sds[0]
            priors[name] = _center_prior(state.priors._parameters[name][0], values[name])
        adapted[index] = state._replace(priors=state.priors(priors), model=state.model(values))
    return adapted


def _center_prior(prior: Value, value: Any) -> Any:
    """Return ``prior`` with its median at ``value``, or ``value`` if the parameter is fixed."""
    if is_sequence(prior):
        return list(map(_center_prior, prior, value, strict=True))
    return prior._replace(median=value) if isinstance(prior, DefaultPrior) else value
