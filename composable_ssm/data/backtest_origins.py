"""The forecast origins of a backtest, and the window that each forecasts."""

from bisect import bisect_right
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._limits import validate_integer
from .frequencies import get_tolerance
from .grids import Horizon, build_future_times
from .times import Clock

# Minimum number of observations for parameter estimation.
_MIN_TRAINING_OBSERVATIONS = 3
# Observation times may deviate from the grid by a step divided by this. It is well above 2, so that
# a time is never attributed to the adjacent step.
_JITTER_DIVISOR = 5
# A window's end is extended by this fraction of that deviation, to absorb floating-point error.
_ROUNDING_FRACTION = 1e-5
# Calendar steps vary in length, so the shortest is measured between this many future times.
_SAMPLED_TIME_COUNT = 3
# Added before a fractional row is truncated, so that one just below an integer rounds up.
_ROW_ROUNDING_OFFSET = 0.2


class ForecastWindow(NamedTuple):
    """The observations with timestamps in (``start``, ``end``] are forecast from ``origin``."""

    origin: Any
    start: float
    end: float


def build_forecast_windows(
    times: pd.Index, clock: Clock, frequency: Any, horizon: Horizon, origins: Any
) -> list[ForecastWindow]:
    """Return a nonempty window for each origin, given the sorted observation ``times``.

    ``origins`` is either the origin times or the number of origins to select among ``times``.
    """
    times = times.unique()
    timestamps = clock.to_timestamps(times)
    max_jitter = _compute_min_step(times, clock, frequency) / _JITTER_DIVISOR
    tolerance = get_tolerance(frequency)

    def build_window(origin: Any) -> ForecastWindow:
        start, end = clock.to_timestamps(
            build_future_times(origin, clock, horizon, frequency)[-1:].insert(0, origin)
        )
        return ForecastWindow(origin, start, end + max_jitter * _ROUNDING_FRACTION + tolerance)

    if not isinstance(origins, Integral):
        explicit_windows = [
            build_window(origin)
            for origin in clock.convert_times(origins, "origin").unique().sort_values()
        ]
        for origin, start, end in explicit_windows:
            if not timestamps[0] < start < timestamps[-1]:
                raise ValueError(
                    f"The origin {origin} must have observations both before and after it."
                )
            if not ((start < timestamps) & (timestamps <= end)).any():
                raise ValueError(
                    f"No observation follows the origin {origin} within the horizon. Drop it, or "
                    "use a longer horizon."
                )
        return explicit_windows
    get_window = cache(lambda row: build_window(times[row]))
    rows = _select_origin_rows(
        get_window, timestamps, max_jitter + tolerance, validate_integer(origins, "origins")
    )
    if rows is None:
        raise ValueError(
            f"The series is too short for {origins:,} origins with a horizon of {horizon!r}, each "
            "with an observation to score and enough to fit on. Use fewer origins or another "
            "horizon, or give the origins as times."
        )
    return [get_window(row) for row in rows]


def _compute_min_step(times: pd.Index, clock: Clock, frequency: Any) -> float:
    """Return the shortest of the next steps after ``times``, in timestamp units."""
    future_times = build_future_times(times[-1], clock, _SAMPLED_TIME_COUNT, frequency)
    return float(np.diff(clock.to_timestamps(future_times)).min())


def _select_origin_rows(
    get_window: Any, timestamps: Any, tolerance: float, count: int
) -> list[int] | None:
    """Return the rows of ``count`` origins, or None if the series is too short.

    Windows are consecutive if that leaves a third of the series for training, and overlap
    otherwise. ``get_window`` maps a row to its `ForecastWindow`. A window may end up to
    ``tolerance`` after the next origin, or after the last of ``timestamps``.
    """

    def find_scorable_row(row: int) -> int:
        """Return the last row at or before ``row`` whose window has an observation, or -1."""
        while row >= 0 and timestamps[row + 1] > get_window(row).end:
            row -= 1
        return row

    def find_previous_origin(row: int) -> int:
        """Return the row of the last origin whose window ends at or before ``row``, or -1."""
        limit = timestamps[row] + tolerance
        return find_scorable_row(
            bisect_right(range(row), limit, key=lambda other_row: get_window(other_row).end) - 1
        )

    min_row = max(_MIN_TRAINING_OBSERVATIONS - 1, len(timestamps) // 3)
    if (
        count >= len(timestamps)
        or (last_row := find_previous_origin(len(timestamps) - 1)) < min_row
    ):
        return None
    rows = [last_row]
    while len(rows) < count and rows[-1] >= min_row:
        rows.append(find_previous_origin(rows[-1]))
    if rows[-1] < min_row:
        rows = [last_row]
        # The training set is under a third of the series only if ``count`` requires it.
        for target_row in np.linspace(last_row, min_row, count)[1:]:
            rows.append(
                find_scorable_row(min(int(target_row + _ROW_ROUNDING_OFFSET), rows[-1] - 1))
            )
    return rows[::-1] if rows[-1] >= _MIN_TRAINING_OBSERVATIONS - 1 else None
