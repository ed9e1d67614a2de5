"""The times and periods at which results and streams predict, for series and panels alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from ...data import grids
from ...data.grids import Frequency, Horizon
from ...data.periods import (
    Aggregate,
    PeriodAggregator,
    Periods,
    build_covered_periods,
    build_future_periods,
)
from ...data.series import SeriesData
from ...data.times import Clock
from ...inference.predictive.mixture import Kind

STREAM_AGGREGATE_MESSAGE = (
    "A stream does not store its observations, so aggregate= needs the fit. Use its update."
)


class TimeAxis(NamedTuple):
    """The extent and frequency of some data, from which prediction times are derived."""

    clock: Clock
    name: Hashable  # of the time index
    last_time: Any
    get_frequency: Callable[[], Any]  # raises ValueError if the frequency is unknown
    get_time_range: Callable[[], tuple[Any, Any]] | None = None  # None for a stream
    interval_end: Any = None  # for observations over intervals, the end of the last one

    def build_future_times(self, horizon: Horizon, freq: Frequency | None) -> pd.Index:
        """Return the times after `last_time`, by default at the data's frequency."""
        freq = self.get_frequency() if freq is None else freq
        return grids.build_future_times(self.last_time, self.clock, horizon, freq).rename(self.name)

    @property
    def end_time(self) -> Any:
        """The end of the last observation's interval, or one step after its time."""
        return (
            self.build_future_times(1, None)[0] if self.interval_end is None else self.interval_end
        )

    def build_forecast_index(
        self, horizon: Horizon, freq: Frequency | None, aggregate: Aggregate | None
    ) -> pd.Index:
        """Return the times of a forecast or, with ``aggregate``, its periods."""
        if not aggregate:
            return self.build_future_times(horizon, freq)
        if self.get_time_range is None:
            raise ValueError(STREAM_AGGREGATE_MESSAGE)
        if freq is None and self.interval_end is not None:
            ends = grids.build_future_times(
                self.interval_end, self.clock, horizon, self.get_frequency()
            )
            return pd.IntervalIndex.from_breaks(ends.insert(0, self.interval_end), closed="left")
        return build_future_periods(self.end_time, self.clock, horizon, freq)

    def build_interpolation_index(
        self, freq: Frequency | None, aggregate: Aggregate | None
    ) -> pd.Index | None:
        """Return the multiples of ``freq`` within the data or, with ``aggregate``, its periods.

        With neither, return None, which stands for the data's own times.
        """
        assert self.get_time_range is not None
        if aggregate:
            return build_covered_periods(self.get_time_range()[0], self.end_time, self.clock, freq)
        if freq is None:
            return None
        return grids.build_aligned_grid(*self.get_time_range(), self.clock, freq).rename(self.name)


class PeriodQuery(NamedTuple):
    """The times to predict for aggregates over periods, with the values already observed."""

    starts: pd.Index  # of the periods
    kind: Kind
    aggregator: PeriodAggregator
    observed: Array  # (series, times of the aggregator), NaN where there is no observation
    is_predicted: Array  # for each of those times, whether any series has no observation

    @classmethod
    def from_periods(
        cls,
        periods: Any,
        aggregate: Aggregate,
        kind: Kind,
        series: Sequence[SeriesData],
        cold_start_count: int = 0,
    ) -> PeriodQuery:
        """Validate ``periods`` for ``series``, and for that many more without observations.

        The grid is that of the longest series, extended back to the earliest observation.
        """
        longest = max(series, key=lambda data: len(data.observed[1]))
        earliest = min(series, key=lambda data: data.observed[0].timestamps[0])
        periods = Periods.from_index(periods, longest.clock)
        aggregator = PeriodAggregator.from_periods(periods, longest, earliest.times[0], aggregate)
        if kind == "observation" and not aggregator.uses_observation_times:
            kind = "mean"
        observed = np.full((len(series) + cold_start_count, len(aggregator.times)), np.nan)
        if kind == "observation":
            observed[: len(series)] = [aggregator.get_observed_values(data) for data in series]
        return cls(periods.starts, kind, aggregator, observed, np.isnan(observed).any(axis=0))

    @property
    def times(self) -> pd.Index:
        """The times to predict."""
        return self.aggregator.times[self.is_predicted]

    @property
    def row_bounds(self) -> Array:
        """Each period's start and stop index in `times`, with shape (2, periods)."""
        return np.r_[0, self.is_predicted.cumsum()][self.aggregator.bounds]

    def aggregate_sums(self, series_index: int, sums: Array) -> Array:
        """Return one series' aggregates, given ``sums`` (periods, columns) of its predictions."""
        observed_part = self.aggregate_values(series_index, np.zeros((len(self.times), 1)))
        return observed_part + self.aggregator.factors[:, None] * sums

    def aggregate_values(self, series_index: int, values: Array) -> Array:
        """Return one series' aggregates (periods, columns), given ``values`` (times, columns)."""
        return self.aggregator.aggregate_values(
            self.observed[series_index], self.is_predicted, values
        )
