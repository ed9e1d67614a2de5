"""Prediction times: forecast horizons and regular grids over the data."""

import datetime
import math
import re
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from .. import _limits
from ..model.durations import DURATION_TYPES, Days
from .frequencies import DateSchedule, WeeklySchedule, get_tolerance
from .times import Clock, localize_times

type Horizon = int | float | str | datetime.timedelta | np.timedelta64 | pd.offsets.BaseOffset
type Frequency = Horizon | WeeklySchedule | DateSchedule | PeriodStarts

# Period aliases, such as "M" or "Q-NOV", which pandas spells with an E as frequencies.
_PERIOD_ALIAS = re.compile(r"^(\d*[MQY])(?=(-[A-Z]{3})?$)")
# The offsets whose dates are the last days of their periods in `pandas.Series.resample`.
_END_OFFSETS = (
    pd.offsets.Week,
    pd.offsets.MonthEnd,
    pd.offsets.QuarterEnd,
    pd.offsets.YearEnd,
    pd.offsets.BMonthEnd,
    pd.offsets.BQuarterEnd,
    pd.offsets.BYearEnd,
)
_DAY = pd.Timedelta(days=1)
# The most local time that daylight saving skips.
_MAX_SKIPPED_DAYS = 2 / 24


class PeriodStarts(NamedTuple):
    """The first days of the periods whose last days are the dates of ``ends``."""

    ends: pd.offsets.BaseOffset

    @property
    def mean_step(self) -> float:
        """The mean length of a period, in days."""
        return _compute_step_length(self.ends)

    def generate_times(self, local_times: pd.Timestamp, count: int) -> pd.DatetimeIndex:
        """Return the first ``count`` starts that are not before the local time ``local_times``."""
        return (
            pd.date_range(local_times - _DAY, periods=count, freq=self.ends, unit=local_times.unit)
            + _DAY
        )


_SCHEDULES = WeeklySchedule, DateSchedule, PeriodStarts


def _parse_frequency(freq: Any, clock: Clock) -> Any:
    """Validate ``freq`` and return it as a number, Timedelta, offset or `WeeklySchedule`."""
    if isinstance(freq, _SCHEDULES):
        return freq
    if isinstance(freq, DURATION_TYPES) != clock.in_days:
        expected = (
            "a duration such as '10min' or 'MS'" if clock.in_days else "a number in their unit"
        )
        raise ValueError(f"For these times freq must be {expected}, not {freq!r}.")
    if isinstance(freq, str):
        try:
            # pandas 2 reads "5m" as months here, though as minutes in a Timedelta.
            freq = to_offset(re.sub(r"(?<![A-Za-z])m(?![A-Za-z])", "min", freq))
        except ValueError:
            freq = pd.Timedelta(days=Days(freq))
    if isinstance(freq, pd.offsets.Day):
        # Day steps follow local time across daylight saving changes.
        freq = pd.DateOffset(days=freq.n) if clock.kind == "datetime" else pd.Timedelta(days=freq.n)
    elif clock.kind == "timedelta" or isinstance(freq, pd.offsets.Tick | np.timedelta64):
        freq = pd.Timedelta(freq)
    if not 0 < _compute_step_length(freq) < math.inf:
        raise ValueError(f"freq must be finite and above 0, not {freq!r}.")
    return freq


def _compute_step_length(step: Any) -> float:
    """Return the length of ``step`` in model time units; for a calendar step, its mean length."""
    if isinstance(step, _SCHEDULES):
        return step.mean_step
    if isinstance(step, pd.offsets.BaseOffset):
        start = pd.Timestamp("2001-01-01") + step
        return float((start + 4 * step - start) / pd.Timedelta(days=4))
    return float(step / pd.Timedelta(days=1) if isinstance(step, DURATION_TYPES) else step)


def _check_time_count(count: float) -> None:
    _limits.enforce_limit(
        count, _limits.MAX_TIMES, "times", "Use a shorter horizon or a coarser freq."
    )


def _is_calendar_step(step: Any) -> bool:
    return isinstance(step, (pd.offsets.BaseOffset, *_SCHEDULES))


def _get_local_time(time: Any, step: Any) -> pd.Timestamp:
    """Return the local time from which to step. A day's first instant stands for its midnight."""
    local_time = time.tz_localize(None)
    if time.tz is None or isinstance(step, _SCHEDULES) or _compute_step_length(step) < 1:
        return local_time
    midnight = localize_times(pd.DatetimeIndex([local_time.normalize()]), time.tz)[0]
    return local_time.normalize() if time == midnight else local_time


def _build_calendar_range(local_start: Any, zone: Any, count: int, step: Any) -> pd.DatetimeIndex:
    """Step in local time from ``local_start``, across hours that a clock change skips."""
    # Nanosecond resolution overflows in the year 2262.
    unit = "ns" if local_start.nanosecond else "us"
    local_start = local_start.as_unit(unit)
    if isinstance(step, _SCHEDULES):
        times = step.generate_times(local_start, count)
    elif type(step) is pd.DateOffset and step.kwds.keys() != {"days"}:
        times = pd.DatetimeIndex([local_start + step * k for k in range(count)])
    else:
        if type(step) is pd.DateOffset:
            step = pd.Timedelta(days=step.n * step.kwds["days"])
        times = pd.date_range(local_start, periods=count, freq=step, unit=unit)
    times = localize_times(times, zone)
    return times.unique() if times.has_duplicates else times


def _build_covering_range(local_times: Any, zone: Any, days: float, step: Any) -> pd.DatetimeIndex:
    """Step from the local time ``local_times`` until at least ``days`` days have passed."""
    count = math.ceil(days / _compute_step_length(step)) + 2
    end = localize_times(pd.DatetimeIndex([local_times]), zone)[0].timestamp() + days * 86400
    while (times := _build_calendar_range(local_times, zone, count, step))[-1].timestamp() < end:
        count += count // 2
    return times


def build_future_times(last_time: Any, clock: Clock, horizon: Any, freq: Any) -> pd.Index:
    """Return the times after ``last_time``: ``horizon`` steps, or enough to cover that duration."""
    step = _parse_frequency(freq, clock)
    span = None
    if isinstance(horizon, Integral) and not isinstance(horizon, bool):
        step_count = float(int(horizon))
    elif isinstance(horizon, DURATION_TYPES if clock.in_days else Real):
        span = Days(horizon) if clock.in_days else float(horizon)  # type: ignore[arg-type]
        step_count = span / _compute_step_length(step)
    else:
        span_kind = "a duration such as '2D'" if clock.in_days else "a float span"
        raise ValueError(
            f"horizon must be a whole number of steps or {span_kind}, not {horizon!r}."
        )
    if not step_count > 0:
        raise ValueError(f"horizon must be above 0, not {horizon!r}.")
    _check_time_count(step_count)
    count = math.ceil(step_count * (1 - 1e-9))
    if not _is_calendar_step(step):
        return pd.Index(last_time + step * pd.RangeIndex(1, count + 1))
    local_times = _get_local_time(last_time, step)
    if span is None:
        # Local times that a clock change skips fall on one instant, so generate a surplus.
        surplus = (
            1
            if last_time.tz is None
            else 2 + math.ceil(_MAX_SKIPPED_DAYS / _compute_step_length(step))
        )
        times = _build_calendar_range(local_times, last_time.tz, count + surplus, step)
    else:
        times = _build_covering_range(local_times, last_time.tz, span, step)
    # A jittered timestamp that precedes its slot has used that slot.
    times = times[times > last_time + pd.Timedelta(get_tolerance(step), "us").as_unit("us")]
    if span is not None:
        # Calendar steps vary, so stop at the first that is within a tenth of a step of the end.
        elapsed = (times - last_time) / pd.Timedelta(days=1)
        count = int(np.searchsorted(elapsed, span - _compute_step_length(step) / 10)) + 1
    return times[:count]


def build_aligned_grid(first: Any, last: Any, clock: Clock, freq: Any) -> pd.Index:
    """Return the times from ``first`` to ``last`` that are multiples of ``freq`` in local time."""
    step = _parse_frequency(freq, clock)
    span = float(np.ptp(clock.to_timestamps(pd.Index([first, last])))) / clock.unit
    _check_time_count(span / _compute_step_length(step))
    if not clock.in_days:
        low = math.ceil(first / step - 1e-9)
        high = math.floor(last / step + 1e-9)
        # Rounding must not push the ends outside the data.
        grid = np.arange(low, high + 1) * step
        return pd.Index(grid if isinstance(step, Integral) else grid.clip(first, last))
    if clock.kind == "timedelta":
        return pd.timedelta_range(first.ceil(step), last, freq=step)
    local_first = first.tz_localize(None)
    if _is_calendar_step(step):
        times = _build_covering_range(local_first.normalize(), first.tz, span + 1, step)
    elif step > pd.Timedelta(hours=1):
        times = _build_covering_range(
            local_first.floor(step), first.tz, span + _compute_step_length(step), step
        )
    else:
        times = pd.date_range(first + (local_first.ceil(step) - local_first), last, freq=step)
    return times[(times >= first) & (times <= last)]


def to_start_frequency(freq: Any, clock: Clock) -> Any:
    """Return ``freq`` anchored at period starts: for example, MonthEnd becomes MonthBegin."""
    if freq is None:
        raise ValueError("aggregate= needs the periods' length. Pass freq=, such as 'MS'.")
    freq = _PERIOD_ALIAS.sub(r"\1E", freq) if isinstance(freq, str) else freq
    step = _parse_frequency(freq, clock)
    return PeriodStarts(step) if isinstance(step, _END_OFFSETS) else freq


def floor_time(time: Any, clock: Clock, freq: Any) -> Any:
    """Return the latest multiple of ``freq`` at or before ``time``."""
    step = _parse_frequency(freq, clock)
    if type(step) is pd.DateOffset:  # a step of whole days is anchored at midnight
        return localize_times(pd.DatetimeIndex([time.tz_localize(None).normalize()]), time.tz)[0]
    lookback = 1.5 * _compute_step_length(step)
    earlier = time - (pd.Timedelta(days=lookback) if clock.in_days else lookback)
    return build_aligned_grid(earlier, time, clock, freq)[-1]
