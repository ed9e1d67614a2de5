"""Predicted counts of events in time bins."""

from typing import Any

import numpy as np
import pandas as pd

from .. import _limits
from .._random import Seed, create_generator
from ..data.events import forward_fill_covariates
from ..data.series import SeriesData
from ..model.families.counts import Events, Poisson
from .forecaster import Forecaster
from .tables import QuantileLevels, build_prediction_table

# Float budget for the rate draws (128 MiB), and the minimum and maximum draw count.
_MAX_DRAW_FLOATS = 2**24
_DRAW_COUNT_RANGE = (500, 4000)


def predict_event_counts(
    result: Forecaster,
    data: SeriesData,
    edges: Any,
    quantile_levels: QuantileLevels,
    X: Any,
    seed: Seed,
) -> pd.DataFrame:
    """Integrate draws of the rate over each bin by the midpoint rule, and draw a count for each."""
    if not isinstance(result.model.family, Events):
        raise ValueError(
            "counts() is for family=Events(). For totals of observations, sum paths()."
        )
    clock = data.clock
    edges = clock.convert_times(edges, "edge")
    timestamps = clock.to_timestamps(edges)
    if len(timestamps) < 2 or (np.diff(timestamps) <= 0).any():
        raise ValueError("edges must be two or more times, in rising order.")
    cell_counts = np.ceil(np.diff(timestamps) / np.diff(data.rows.timestamps[:2])).clip(4)
    draw_count = int(np.clip(_MAX_DRAW_FLOATS / cell_counts.sum(), *_DRAW_COUNT_RANGE))
    _limits.enforce_limit(
        cell_counts.sum() * draw_count, _limits.MAX_FLOATS, "numbers", "Cover a shorter time."
    )
    starts = np.r_[0, np.cumsum(cell_counts)].astype(int)
    widths = np.repeat(np.diff(timestamps) / cell_counts, cell_counts.astype(int))
    grid = clock.to_times(timestamps[0] + np.cumsum(widths) - widths / 2)
    rates = result.paths(
        grid, draw_count, X=forward_fill_covariates(result.model, clock, grid, X), seed=seed
    )
    means = np.add.reduceat(rates.to_numpy() * widths[:, None] / clock.unit, starts[:-1])
    count_draws = Poisson().sample(
        np.log(means), create_generator(result.seed if seed is None else seed, "counts")
    )
    sd = np.sqrt(means.mean(axis=1) + means.var(axis=1))
    quantiles = np.quantile(count_draws, quantile_levels, axis=1, method="inverted_cdf")
    statistics = np.vstack([means.mean(axis=1), sd, quantiles])
    return build_prediction_table(statistics, pd.IntervalIndex.from_breaks(edges), quantile_levels)
