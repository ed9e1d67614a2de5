"""Hypothetical values of a covariate, and the differences that they make to the signal."""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from .._types import Array
from ..data.covariate_history import CovariateHistory
from ..data.series import SeriesData
from ..data.time_points import TimePoints, compute_typical_time_step
from ..inference.predictive.predictor import Predictor
from ..model.base import Model
from ..model.features import Feature, get_source_column

# The most time steps over which a feature's memory is followed.
_MAX_MEMORY_STEPS = 1000


def get_observed_column(data: SeriesData, name: Hashable) -> Array:
    """Return the known values of a column of ``X`` up to the last observation."""
    history = data.history
    values = history.columns[name][history.timestamps <= data.observed[0].timestamps[-1]]
    return values[~np.isnan(values)]


def compute_typical_value(model: Model, data: SeriesData, name: Hashable) -> float:
    """Return a column's median, which is one of its values, or its most frequent label."""
    values = get_observed_column(data, name)
    if name in model.column_levels:
        return float(np.bincount(values.astype(int)).argmax())
    return float(np.quantile(values, 0.5, method="lower"))


def list_covariates(model: Model, name: Hashable) -> list[Hashable]:
    """Return those of ``model.columns_read`` that are the column ``name`` or come from it."""
    return [covariate for covariate in model.columns_read if get_source_column(covariate) == name]


def build_memory_times(model: Model, data: SeriesData, name: Hashable) -> Array:
    """Return regular timestamps about 0 that span the memory of a column's features both ways."""
    unit = data.rows.unit
    step = compute_typical_time_step(np.diff(data.history.timestamps))
    memory = max(
        (
            sum(abs(stage.lookback) for stage in covariate.stages)
            for covariate in list_covariates(model, name)
            if isinstance(covariate, Feature)
        ),
        default=0.0,
    )
    step_count = min(math.ceil(memory * unit / step), _MAX_MEMORY_STEPS) + 1
    return step * np.arange(-step_count, step_count + 1)


def compute_scenario(
    model: Model, name: Hashable, timestamps: Array, unit: float, values: Array
) -> dict[Hashable, Array]:
    """Return the covariates that come from the column ``name``, if it took ``values``."""
    history = CovariateHistory(timestamps, {name: values}, np.inf, {}, np.inf, is_regular=True)
    return {
        covariate: history.compute_covariate(covariate, timestamps, unit, {})
        for covariate in list_covariates(model, name)
    }


def compute_steady_covariates(
    model: Model, data: SeriesData, name: Hashable, values: Array
) -> dict[Hashable, Array]:
    """Return the covariates that come from a column that has always been each of ``values``."""
    timestamps = build_memory_times(model, data, name)
    scenarios = [
        compute_scenario(model, name, timestamps, data.rows.unit, np.full(len(timestamps), value))
        for value in values
    ]
    return {
        covariate: np.array([scenario[covariate][len(timestamps) // 2] for scenario in scenarios])
        for covariate in scenarios[0]
    }


def compute_typical_covariates(
    model: Model, data: SeriesData, name: Hashable
) -> dict[Hashable, Array]:
    """Return `compute_steady_covariates` at the column's typical value."""
    typical_value = compute_typical_value(model, data, name)
    return compute_steady_covariates(model, data, name, np.array([typical_value]))


def replace_covariates(rows: TimePoints, covariates: Mapping[Hashable, Array]) -> TimePoints:
    """Return ``rows`` with other ``covariates``, each a scalar or a value for each row."""
    shape = rows.timestamps.shape
    columns = {name: np.broadcast_to(values, shape).copy() for name, values in covariates.items()}
    paths = {name: path for name, path in rows.paths.items() if name not in columns}
    return rows._replace(X=rows.X | columns, paths=paths)


def draw_signal_differences(
    predictor: Predictor,
    data: SeriesData,
    rows: TimePoints,
    reference: Mapping[Hashable, Array],
    draw_count: int,
    rng: np.random.Generator,
    output: int,
) -> Array:
    """Draw the signal at ``rows`` minus that with the ``reference`` covariates: (rows, draws).

    Both use the state at the last observation, so everything but the covariates' effect cancels.
    """
    row_count = len(rows.timestamps)
    reference_rows = replace_covariates(rows, reference)
    pairs = TimePoints(
        np.full(2 * row_count, data.observed[0].timestamps[-1]),
        rows.unit,
        np.tile(rows.local_times, 2),
        {name: np.r_[values, reference_rows.X[name]] for name, values in rows.X.items()},
        {},
    )
    draws = predictor.draw_paths(pairs, draw_count, "signal", rng, output)
    return draws[:row_count] - draws[row_count:]
