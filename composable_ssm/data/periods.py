"""Aggregation periods, such as months, and the prediction times within each."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from .. import _limits
from .._types import Array
from ..model.record import validate_choice
from . import grids
from .intervals import get_interval_edges
from .series import SeriesData
from .times import Clock

Aggregate = Literal["sum", "mean"]
# Bounds on the midpoint-rule nodes per period for irregular data. The target is two per
# observation.
_MIN_NODES = 48
_MAX_NODES = 2000


class Periods(NamedTuple):
    """Intervals that are closed on the left."""

    starts: pd.Index
    ends: pd.Index

    @classmethod
    def from_index(cls, periods: Any, clock: Clock) -> Periods:
        """Validate a PeriodIndex or an IntervalIndex, and convert its edges to ``clock``."""
        starts, ends = map(clock.convert_times, get_interval_edges(periods, clock.zone))
        if (ends <= starts).any():
            raise ValueError(
                f"The period from {starts[(ends <= starts).argmax()]} is empty. Drop it."
            )
        return cls(starts, ends)


def build_future_periods(time: Any, clock: Clock, horizon: Any, freq: Any) -> pd.IntervalIndex:
    """Return the period that contains ``time`` and the following periods, up to ``horizon``."""
    freq = grids.to_start_frequency(freq, clock)
    start = grids.floor_time(time, clock, freq)
    breaks = grids.build_future_times(start, clock, horizon, freq)
    return pd.IntervalIndex.from_breaks(pd.Index([start]).append(breaks), closed="left")


def build_covered_periods(start: Any, end: Any, clock: Clock, freq: Any) -> pd.IntervalIndex:
    """Return the complete periods from ``start`` to ``end``, one step past the last observation."""
    breaks = grids.build_aligned_grid(start, end, clock, grids.to_start_frequency(freq, clock))
    return pd.IntervalIndex.from_breaks(breaks, closed="left")


class PeriodAggregator(NamedTuple):
    """The sorted times within some periods, and the sums or means of their values by period."""

    times: pd.Index
    bounds: Array  # (2, periods): each period's start and stop index in ``times``
    factors: Array
    uses_observation_times: bool  # if False, ``times`` are quadrature nodes for the mean

    @classmethod
    def from_periods(
        cls, periods: Periods, data: SeriesData, start: Any, aggregate: Aggregate
    ) -> PeriodAggregator:
        """Use the grid of ``data`` extended from ``start``, or midpoints if it is irregular."""
        validate_choice([aggregate], get_args(Aggregate), "There is no aggregate")
        clock = data.clock
        starts = clock.to_timestamps(periods.starts)
        ends = clock.to_timestamps(periods.ends)
        grid = _extend_data_grid(data, start, ends.max(initial=-np.inf))
        if grid is not None:
            timestamps = clock.to_timestamps(grid)
            bounds = np.searchsorted(timestamps + 1e-9 * np.ptp(timestamps[:2]), [starts, ends])
            is_complete = (bounds[0] < bounds[1]) & (starts > 2 * timestamps[0] - timestamps[1])
            if is_complete.all():
                is_used = (
                    np.cumsum(
                        np.bincount(bounds[0], minlength=len(grid) + 1)
                        - np.bincount(bounds[1], minlength=len(grid) + 1)
                    )[:-1]
                    > 0
                )
                factors = 1 / np.ptp(bounds, axis=0) if aggregate == "mean" else np.ones(len(ends))
                return cls(
                    grid[is_used],
                    np.r_[0, is_used.cumsum()][bounds],
                    factors,
                    uses_observation_times=True,
                )
            if aggregate == "sum":
                raise ValueError(
                    f"The period from {periods.starts[is_complete.argmin()]} starts before the "
                    "data, or is shorter than their step, so it has no sum of observations. Ask "
                    "for others."
                )
        if aggregate == "sum":
            raise ValueError(
                "These observations are uneven, so there is no step at which to add them up. Ask "
                "for aggregate='mean'."
            )
        observed_timestamps = data.observed[0].timestamps
        density = len(observed_timestamps) / (np.ptp(observed_timestamps) or np.inf)
        node_count = int(
            np.clip(2 * density * np.max(ends - starts, initial=0), _MIN_NODES, _MAX_NODES)
        )
        _limits.enforce_limit(
            node_count * len(ends), _limits.MAX_TIMES, "times", "Ask for fewer periods."
        )
        timestamps = (
            starts[:, None] + (ends - starts)[:, None] * (np.arange(node_count) + 0.5) / node_count
        )
        bounds = node_count * (np.arange(len(ends)) + np.array([[0], [1]]))
        return cls(
            clock.to_times(timestamps.ravel()),
            bounds,
            np.full(len(ends), 1 / node_count),
            uses_observation_times=False,
        )

    def get_observed_values(self, data: SeriesData) -> Array:
        """Return the observations of ``data`` at ``times``, with NaN where there are none."""
        values = np.full(len(self.times), np.nan)
        rows, y = data.observed
        if self.uses_observation_times and len(y):
            indices, is_match = _match_timestamps(
                rows.timestamps, data.clock.to_timestamps(self.times)
            )
            values[is_match] = y[indices[is_match]]
        return values

    def aggregate_values(self, observed: Array, is_predicted: Array, values: Array) -> Array:
        """Return the aggregates (periods, columns) of ``observed``, using ``values`` where NaN.

        ``values`` has a row for each of ``times`` where the mask ``is_predicted`` is set.
        """
        is_missing = np.isnan(observed[is_predicted])[:, None]
        cumulative_predicted = np.vstack(
            [np.zeros(values.shape[1]), np.cumsum(values * is_missing, axis=0)]
        )
        predicted_at_bounds = cumulative_predicted[np.r_[0, is_predicted.cumsum()][self.bounds]]
        observed_at_bounds = np.r_[0.0, np.nancumsum(observed)][self.bounds]
        return (
            predicted_at_bounds[1]
            - predicted_at_bounds[0]
            + (observed_at_bounds[1] - observed_at_bounds[0])[:, None]
        ) * self.factors[:, None]


def _match_timestamps(timestamps: Array, queries: Array) -> tuple[Array, Array]:
    """Return the index of each of ``queries`` in sorted ``timestamps``, and a mask of matches."""
    tolerance = 1e-6 * np.median(np.diff(timestamps)) if len(timestamps) > 1 else 0.0
    indices = np.searchsorted(timestamps, queries - tolerance).clip(0, len(timestamps) - 1)
    return indices, np.abs(timestamps[indices] - queries) <= tolerance


def _extend_data_grid(data: SeriesData, start: Any, end_timestamp: float) -> pd.Index | None:
    """Return the grid of ``data`` from ``start`` to ``end_timestamp``, or None if irregular."""
    clock = data.clock
    observed_timestamps = data.observed[0].timestamps
    if len(observed_timestamps) < 2 or not np.diff(observed_timestamps).all():
        return None
    span = (
        max(end_timestamp, observed_timestamps[-1]) - clock.to_timestamps(pd.Index([start]))[0]
    ) / clock.unit
    later_times = grids.build_future_times(
        start, clock, pd.Timedelta(days=span) if clock.in_days else float(span), data.frequency
    )
    grid = pd.Index([start]).append(later_times)
    return (
        grid if _match_timestamps(clock.to_timestamps(grid), observed_timestamps)[1].all() else None
    )
