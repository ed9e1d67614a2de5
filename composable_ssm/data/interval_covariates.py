"""Covariates for rows that are intervals: every value of ``X`` inside an interval counts."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..model.base import Model
from .columns import read_column
from .covariate_paths import CovariatePath, expand_ranges
from .intervals import get_interval_edges
from .time_points import TimePoints, compute_typical_time_step
from .times import Clock

# Times closer than this fraction of an interval's width differ only by rounding.
_TIME_TOLERANCE = 1e-9
# The relative difference between steps of one calendar frequency, such as 28 and 31 days.
_STEP_TOLERANCE = 0.12
# X has a regular step if this fraction of its steps are equal. Business days have 0.8.
_MIN_REGULAR_FRACTION = 0.75


def read_interval_covariates(
    X: Any, model: Model, rows: TimePoints, index: pd.Index, clock: Clock, source: pd.Index | None
) -> TimePoints:
    """Return ``rows`` with the path of each column of ``X`` that changes inside an interval.

    ``Rows.X`` gets the column's mean over each interval, or its first level if it holds labels.
    Either is NaN if the column is missing anywhere in the interval.
    """
    ends = rows.timestamps + np.nan_to_num(rows.observation_inputs["width"]).clip(0) * rows.unit
    summaries: dict[Hashable, Array] = {}
    paths: dict[Hashable, CovariatePath] = {}
    for name, column in X.items():
        label = f"X[{name!r}]"
        levels = model.column_levels.get(name)
        if not len(index) or not is_indexed_by_time(column, len(index), source):
            summaries[name] = read_column(column, label, index, clock, source, levels)
            continue
        timestamps, values = _read_steps(column, label, clock, levels)
        path = _split_steps(timestamps, values, rows.timestamps, ends)
        means = path.compute_means(ends)
        if not isinstance(column.index, pd.PeriodIndex | pd.IntervalIndex):
            means[_find_uncovered(timestamps, rows.timestamps, ends)] = np.nan
        first_levels = np.where(np.isnan(means), np.nan, path.values[path.first_segments])
        summaries[name] = first_levels if levels else means
        if path.segment_counts.max() > 1:
            paths[name] = path
    return rows._replace(X=summaries, paths=paths)


def is_indexed_by_time(column: Any, row_count: int, source: pd.Index | None) -> bool:
    """Return whether a column is indexed by time, instead of having a value for each row."""
    if not isinstance(column, pd.Series) or column.empty:
        return False
    if source is not None and column.index.equals(source):
        return False
    return not (
        isinstance(column.index, pd.RangeIndex) and column.index.equals(pd.RangeIndex(row_count))
    )


def _read_steps(column: pd.Series, label: str, clock: Clock, levels: Any) -> tuple[Array, Array]:
    """Return the sorted timestamps at which a column changes, and its value from each on."""
    end_timestamps = np.empty(0)
    if isinstance(column.index, pd.PeriodIndex | pd.IntervalIndex):
        starts, ends = get_interval_edges(column.index, clock.zone)
        column = column.set_axis(starts)
        end_timestamps = clock.to_timestamps(clock.convert_times(ends, f"{label} time"))
    times = clock.convert_times(column.index, f"{label} time").unique().sort_values()
    values = read_column(column, label, times, clock, None, levels)
    # After a period that no other follows, the column is missing.
    timestamps, first = np.unique(
        np.r_[clock.to_timestamps(times), end_timestamps], return_index=True
    )
    return timestamps, np.r_[values, np.full(len(end_timestamps), np.nan)][first]


def _find_inner_range(timestamps: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return the index of the first timestamp strictly inside each interval, and the count."""
    tolerance = _TIME_TOLERANCE * (ends - starts)
    first = np.searchsorted(timestamps, starts + tolerance, "right")
    return first, (np.searchsorted(timestamps, ends - tolerance) - first).clip(0)


def _split_steps(timestamps: Array, values: Array, starts: Array, ends: Array) -> CovariatePath:
    """Return the part of a step function inside each interval; NaN before its first step."""
    first, inner_counts = _find_inner_range(timestamps, starts, ends)
    segments = expand_ranges(first, inner_counts + 1)
    path = CovariatePath(
        inner_counts + 1, np.r_[np.nan, timestamps][segments], np.r_[np.nan, values][segments]
    )
    path.timestamps[path.first_segments] = starts
    return path


def _find_uncovered(timestamps: Array, starts: Array, ends: Array) -> Array:
    """Return a mask of the intervals that a column with these ``timestamps`` does not cover."""
    first, inner_counts = _find_inner_range(timestamps, starts, ends)
    widths = ends - starts
    has_start = np.abs(timestamps[(first - 1).clip(0)] - starts) <= _TIME_TOLERANCE * widths
    if has_start.all() and not inner_counts.any():  # one value for each interval
        return np.zeros(len(starts), bool)
    steps = np.diff(timestamps)
    # The last value holds no longer than any other did.
    uncovered = ends > timestamps[-1] + (1 + _STEP_TOLERANCE) * steps.max(initial=0.0)
    step = compute_typical_time_step(steps)
    regular_count = np.sum(np.abs(steps / step - 1) < _STEP_TOLERANCE)
    if regular_count >= _MIN_REGULAR_FRACTION * len(steps):
        uncovered |= ~has_start & (inner_counts == 0) & (widths > (1 - _STEP_TOLERANCE) * step)
    return uncovered
