"""The expected observation against a covariate's value, and its response over lags."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..data.series import SeriesData
from ..inference.predictive.predictor import Predictor
from ..model.base import Model
from ..model.features import Feature, get_source_column
from ..model.record import validate_choice
from .scenarios import (
    build_memory_times,
    compute_scenario,
    compute_steady_covariates,
    compute_typical_covariates,
    compute_typical_value,
    draw_signal_differences,
    get_observed_column,
    replace_covariates,
)
from .tables import STATISTICS, build_quantile_levels

type EffectAxis = Literal["value", "lag"]

# With this many draws, the Monte Carlo error of a mean is 3% of its sd.
_DRAW_COUNT = 1000
# An effect is averaged over this many rows of the data, and over this many times of day or year.
_MAX_AVERAGED_ROWS = 1000
_MAX_AVERAGED_PHASES = 24
# A column with no more distinct values than this is shown at each of them.
_MAX_DISTINCT_VALUES = 12
_GRID_SIZE = 41
# The map from the signal to the average observation is interpolated between this many nodes.
_NODE_COUNT = 64
# A response is shown until every feature is within this fraction of its largest deviation.
_NEGLIGIBLE_RESPONSE = 0.02


class EffectSource(NamedTuple):
    """One candidate of a result: its model, data, predictor and weight."""

    model: Model
    data: SeriesData
    predictor: Predictor
    weight: float


def list_effect_columns(sources: Sequence[EffectSource]) -> list[Hashable]:
    """Return the columns of ``X`` that move the signal of some candidate through a design."""
    return list(
        dict.fromkeys(
            get_source_column(covariate)
            for source in sources
            for leaf in source.model.leaves
            if not (leaf.is_system or leaf.scales_noise)
            for covariate in leaf.covariates
        )
    )


def has_memory(sources: Sequence[EffectSource], column: Hashable) -> bool:
    """Return whether ``column`` affects other times than its own."""
    return any(
        get_source_column(feature) == column and not feature.is_pointwise
        for source in sources
        for feature in source.model.features
    )


def build_effect_table(
    sources: Sequence[EffectSource],
    column: Hashable,
    values: Any,
    over: EffectAxis,
    level: float,
    rng: np.random.Generator,
    output: int,
) -> pd.DataFrame:
    """Return the table of ``effects``, from draws of all ``sources`` in proportion to weight."""
    validate_choice([over], ("value", "lag"), "over= cannot be")
    column = get_source_column(column) if isinstance(column, Feature) else column
    validate_choice([column], list_effect_columns(sources), "The model has no effect of")
    probabilities = build_quantile_levels(level)
    readers = [source for source in sources if column in source.model.source_columns]
    if over == "value":
        index, grid = _build_value_grid(readers[0], column, values)
    elif values is not None:
        raise TypeError("values= is for over='value'. Leave it out for a response over lags.")
    else:
        timestamps = max((build_memory_times(*source[:2], column) for source in readers), key=len)
        grid, change = _build_pulse(readers[0], column, len(timestamps))
        scenarios = [
            compute_scenario(source.model, column, timestamps, source.data.rows.unit, grid)
            for source in readers
        ]
        shown = _find_response_rows([*scenario.values() for scenario in scenarios])
        index = _build_lag_index(timestamps[shown], readers[0].data)
    draws = []
    for source in sources:
        if not (draw_count := round(source.weight * _DRAW_COUNT)):
            continue
        model = source.model
        if over == "value":
            covariates = compute_steady_covariates(model, source.data, column, grid)
        else:
            scenario = compute_scenario(model, column, timestamps, source.data.rows.unit, grid)
            # The first row is before the pulse, and is the reference.
            covariates = {name: np.r_[path[0], path[shown]] for name, path in scenario.items()}
        point_count = len(index) + (over == "lag")
        means = _draw_average_observations(
            source, column, covariates, point_count, draw_count, rng, output
        )
        draws.append(means if over == "value" else (means[1:] - means[0]) / change)
    pooled = np.hstack(draws)
    median, lower, upper = np.quantile(pooled, probabilities, axis=1)
    statistics = [pooled.mean(axis=1), median, pooled.std(axis=1), lower, upper]
    return pd.DataFrame(np.column_stack(statistics), index, STATISTICS)


def _build_value_grid(
    source: EffectSource, column: Hashable, values: Any
) -> tuple[pd.Index, Array]:
    """Return the column's values to show: as an index, and as numbers or level indices."""
    if levels := source.model.column_levels.get(column):
        labels = list(levels) if values is None else np.atleast_1d(values).tolist()
        validate_choice(labels, levels, f"X[{column!r}] has no level")
        return pd.Index(labels, name=column), np.array([*map(levels.index, labels)], float)
    if values is None:
        grid = np.unique(get_observed_column(source.data, column))
        if len(grid) > _MAX_DISTINCT_VALUES:
            grid = np.linspace(grid[0], grid[-1], _GRID_SIZE)
    else:
        grid = np.array(values, float, ndmin=1)
        if grid.ndim > 1 or not (len(grid) and np.isfinite(grid).all()):
            raise ValueError(f"values must be one or more finite numbers, not {values!r}.")
    return pd.Index(grid, name=column), grid


def _build_pulse(source: EffectSource, column: Hashable, step_count: int) -> tuple[Array, float]:
    """Return a typical column that rises for its middle step, and the size of that rise."""
    if column in source.model.column_levels:
        raise ValueError(f"X[{column!r}] holds labels, which have no lags. Use over='value'.")
    observed = get_observed_column(source.data, column)
    base = compute_typical_value(source.model, source.data, column)
    change = float(observed.std()) or 1.0
    if len(np.unique(observed)) == 2:  # an indicator
        base = float(observed.min())
        change = float(np.ptp(observed))
    values = np.full(step_count, base)
    values[step_count // 2] += change
    return values, change


def _find_response_rows(paths: Sequence[Array]) -> slice:
    """Return the rows from the pulse or its first effect to its last effect."""
    deviations = np.abs([path - path[0] for path in paths])
    is_affected = deviations > _NEGLIGIBLE_RESPONSE * deviations.max(axis=1, keepdims=True)
    rows = [deviations.shape[1] // 2, *np.flatnonzero(is_affected.any(axis=0))]
    return slice(min(rows), max(rows) + 1)


def _build_lag_index(timestamps: Array, data: SeriesData) -> pd.Index:
    lags = timestamps / data.rows.unit
    index = pd.to_timedelta(lags, "D").round("us") if data.clock.in_days else pd.Index(lags)
    return index.rename("lag")


def _draw_average_observations(
    source: EffectSource,
    column: Hashable,
    covariates: dict[Hashable, Array],
    point_count: int,
    draw_count: int,
    rng: np.random.Generator,
    output: int,
) -> Array:
    """Draw the mean of y over the data's rows, had they all had each point's ``covariates``.

    This is the partial dependence of Friedman (2001). The result has shape (points, draws).
    """
    model, data, predictor, _ = source
    all_rows, all_y = data.observed
    sample = np.sort(rng.permutation(len(all_y))[:_MAX_AVERAGED_ROWS])
    rows = all_rows.take_rows(sample)
    inputs = {
        name: values
        for name, values in rows.observation_inputs.items()
        if name not in model.family.derived_inputs  # for events, the result is a rate
    }
    family = model.family.select_output(output).bind_inputs(**inputs)
    signal = predictor.predict(rows._replace(observation_inputs={}), "signal", [], None, output)[0]
    # The data determine the average signal as well as they do the mean of their noise.
    data_family = family.bind_inputs(**rows.observation_inputs)
    noise_sd = np.std(data_family.estimate_initial_signal(all_y[sample]) - signal)
    shifts = rng.normal(0.0, noise_sd / len(all_y) ** 0.5, draw_count) + np.zeros((point_count, 1))
    if covariates:
        phases = rng.permutation(len(sample))[:_MAX_AVERAGED_PHASES]
        joined = rows.take_rows(np.r_[np.arange(len(sample)), np.tile(phases, point_count)])
        joined = replace_covariates(
            joined,
            {
                name: np.r_[rows.X[name], values.repeat(len(phases))]
                for name, values in covariates.items()
            },
        )
        typical = compute_typical_covariates(model, data, column)
        effects = draw_signal_differences(predictor, data, joined, typical, draw_count, rng, output)
        actual, hypothetical = np.split(effects, [len(sample)])
        signal = signal - actual.mean(axis=1) + actual.mean()
        shifts += hypothetical.reshape(point_count, len(phases), -1).mean(axis=1)
        shifts -= actual.mean(axis=0)
    nodes = np.linspace(shifts.min(), shifts.max(), _NODE_COUNT)
    averages = family.moments(signal + nodes[:, None])[0].mean(axis=1)
    return np.interp(shifts, nodes, averages)
