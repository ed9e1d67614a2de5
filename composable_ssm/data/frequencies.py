"""The usual step between a series' times: a length, a pandas offset or a schedule."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..model.components.recurring_dates import DayCycle, Recurrence
from .date_patterns import MIN_COVERAGE, detect_recurrence
from .jitter import remove_jitter
from .times import MICROSECONDS_PER_DAY as DAY
from .times import Clock, follows_skipped_time

WEEK = 7 * DAY
_MONDAY = pd.Timestamp("1970-01-05").as_unit("us")
# Only the latest times are used: they reflect the current frequency.
_MAX_RECENT_TIMES = 5000
# Maximum probability that randomly missing observations are mistaken for closed periods.
_CLOSURE_SIGNIFICANCE = 0.01
# The median gap, in days, from which times cannot follow a weekly schedule.
_MAX_WEEKLY_GAP = 6
# Relative tolerance for equal time steps. Month lengths differ by 10%.
_STEP_TOLERANCE = 0.15


class WeeklySchedule(NamedTuple):
    """The open times of a week, such as trading hours, in microseconds from Monday 00:00."""

    slots: tuple[int, ...]
    tolerance: int = 0  # how far a timestamp may be from its slot, in microseconds

    @property
    def mean_step(self) -> float:
        """The mean number of days between consecutive times."""
        return 7 / len(self.slots)

    def generate_times(self, start: pd.Timestamp, count: int) -> pd.DatetimeIndex:
        """Return the first ``count`` scheduled local times at or after ``start``."""
        week, offset = divmod(int(_compute_monday_offsets(pd.DatetimeIndex([start]))[0]), WEEK)
        first_slot = np.searchsorted(self.slots, offset)
        weeks, slots = np.divmod(first_slot + np.arange(count), len(self.slots))
        elapsed = (week + weeks) * WEEK + np.array(self.slots)[slots]
        return pd.DatetimeIndex(_MONDAY.to_datetime64() + elapsed.view("m8[us]"))


class DateSchedule(NamedTuple):
    """One local time, in microseconds from midnight, on each date of a recurrence."""

    dates: Recurrence
    time_of_day: int

    @property
    def mean_step(self) -> float:
        """The mean number of days between consecutive times."""
        return self.dates.mean_step

    def generate_times(self, start: pd.Timestamp, count: int) -> pd.DatetimeIndex:
        """Return the first ``count`` times that are not before the local time ``start``."""
        first = start.as_unit("us").to_datetime64().astype(int)
        # February may merge some days of the month, so generate more dates than the mean needs.
        days = self.dates.generate_dates(first // DAY, first // DAY + 2 * count * self.mean_step)
        times = days * DAY + self.time_of_day
        return pd.DatetimeIndex(times[times >= first][:count].view("M8[us]"))


def get_tolerance(spacing: Any) -> int:
    """Return the microseconds by which a timestamp may differ from its time under ``spacing``."""
    return spacing.tolerance if isinstance(spacing, WeeklySchedule) else 0


def _compute_monday_offsets(local_times: Any) -> Array:
    """Return the microseconds from the first Monday of 1970 to each of ``local_times``."""
    return (local_times.as_unit("us") - _MONDAY).asi8


def get_index_frequency(index: Any, is_observed: Array) -> pd.offsets.BaseOffset | None:
    """Return ``index.freq`` if it is a calendar offset that most observed rows follow, or None."""
    freq = getattr(index, "freq", None)
    if not isinstance(index, pd.DatetimeIndex) or freq is None:
        return None
    if isinstance(freq, pd.offsets.Tick | pd.offsets.Day) or is_observed.sum() < 2:
        return None
    if np.quantile(np.diff(np.flatnonzero(is_observed)), 0.5, method="lower") > 1:
        return None
    return freq if freq.n > 0 else -freq


def infer_frequency(index: Any, clock: Clock) -> Any:
    """Return the usual step between sorted times: a number, Timedelta, offset or schedule."""
    index = index[-_MAX_RECENT_TIMES:].unique()
    if len(index) < 2:
        raise ValueError("One time has no usual spacing. Pass freq=.")
    time_steps = np.sort(np.diff(clock.to_timestamps(index)))
    time_step = float(time_steps[(len(time_steps) - 1) // 2])
    if not clock.in_days:
        return int(time_step) if index.dtype.kind != "f" else float(f"{time_step:.12g}")
    step = None
    if clock.kind == "datetime":
        step = _detect_date_step(index, time_step / DAY) or _detect_weekly_step(
            index, time_steps, time_step
        )
    return pd.Timedelta(time_step, unit="us") if step is None else step


def _detect_date_step(index: Any, median_days: float) -> Any:
    """Return the step of times that are whole days apart in local time, or None for others."""
    local_times = index.tz_localize(None)
    is_shifted = follows_skipped_time(index)
    times_of_day = (local_times - local_times.normalize())[~is_shifted].unique()
    if median_days <= 0.9 or len(times_of_day) != 1:
        return None
    local_times = local_times.normalize() + times_of_day[0]
    days, time_of_day = np.divmod(local_times.as_unit("us").asi8, DAY)
    if median_days > 12 and (offset := _infer_monthly_offset(local_times, median_days)) is not None:
        return offset
    if recurrence := detect_recurrence(np.unique(days)):
        return DateSchedule(recurrence, int(time_of_day[0]))
    is_uneven = np.ptp(np.diff(days)) > 0
    may_be_weekly = median_days < _MAX_WEEKLY_GAP and is_uneven
    if may_be_weekly and (schedule := _infer_weekly_schedule(_compute_monday_offsets(local_times))):
        weekdays = np.array(schedule.slots) // DAY
        return pd.offsets.BDay() if np.array_equal(weekdays, range(5)) else schedule
    day_count = round(median_days)
    if is_shifted[-1] and time_of_day[0]:  # the last time does not show the time of day
        return DateSchedule(DayCycle(day_count, (int(days[-1]) % day_count,)), int(time_of_day[0]))
    return pd.offsets.Day(day_count)


def _detect_weekly_step(index: Any, time_steps: Array, median_gap: float) -> Any:
    """Return the opening hours of uneven times, the nominal step of jittered ones, or None."""
    if median_gap >= _MAX_WEEKLY_GAP * DAY or time_steps[0] == time_steps[-1]:
        return None
    local_times = _compute_monday_offsets(index.tz_localize(None))
    nominal = remove_jitter(local_times, median_gap) if (time_steps % median_gap).any() else None
    if nominal is None:
        return _infer_weekly_schedule(local_times)
    step = int(np.quantile(np.diff(nominal.times), 0.5, method="lower"))
    schedule = _infer_weekly_schedule(nominal.times)
    if schedule is not None:
        return schedule._replace(tolerance=nominal.step // 2)
    return pd.Timedelta(step, unit="us") if step % DAY else pd.offsets.Day(step // DAY)


def _infer_monthly_offset(local_times: Any, step_days: float) -> pd.offsets.BaseOffset | None:
    """Return the month-based offset on which all ``local_times`` lie, or None."""
    offsets = pd.offsets
    last = local_times[-1]
    months = int(np.median(np.diff(local_times.year * 12 + local_times.month)))
    if step_days < 19:
        candidates = [offsets.SemiMonthBegin(), offsets.SemiMonthEnd()]
    elif not months:
        return None
    elif local_times.day.nunique() == 1 and not (
        local_times.is_month_start.all() or local_times.is_month_end.all()
    ):
        # After February, an offset would stay on the 28th.
        return pd.DateOffset(months=months) if last.day <= 28 else None
    else:
        boundary_offsets = (
            offsets.MonthEnd,
            offsets.MonthBegin,
            offsets.BMonthEnd,
            offsets.BMonthBegin,
        )
        candidates = [offset_type(months) for offset_type in boundary_offsets]
        # A 28-day step can coincide with a week of the month, but its time steps are all equal.
        if len(np.unique(np.diff(local_times.asi8))) > 1:
            week = min(3, (last.day - 1) // 7)
            weekday = last.day_of_week
            candidates.append(offsets.WeekOfMonth(months, week=week, weekday=weekday))
            candidates.append(offsets.LastWeekOfMonth(months, weekday=weekday))
    for offset in candidates:
        if all(map(offset.is_on_offset, local_times)):
            return offset
    return None


def _infer_weekly_schedule(elapsed: Array) -> WeeklySchedule | None:
    """Return the weekly schedule if some hours or days are significantly unobserved, or None.

    ``elapsed`` holds the local times in microseconds from a Monday 00:00.
    """
    days = np.unique(elapsed // DAY)
    hours = np.unique(elapsed % DAY)
    if len(days) < 3 or len(elapsed) < MIN_COVERAGE * len(hours) * (len(days) - 1):
        return None
    weekdays = np.unique(days % 7)
    all_days = np.arange(days[0], days[-1] + 1)
    is_closed = ~np.isin(all_days % 7, weekdays)
    missing_day_fraction = 1 - len(days) / (np.count_nonzero(~is_closed) + 1)
    week_count = int(is_closed.sum()) // max(1, len(np.unique(all_days[is_closed] % 7)))
    # A Monday-to-Friday schedule is common, so it needs less evidence.
    has_weekends = weekdays.tolist() == [0, 1, 2, 3, 4] and week_count >= (
        2 if len(hours) == 1 else 1
    )
    has_closed_days = (
        week_count >= 2
        and missing_day_fraction < 1 - MIN_COVERAGE
        and _is_closure_significant(7, missing_day_fraction, week_count)
    )
    if not (has_weekends or has_closed_days):
        weekdays = np.arange(7)

    slots = (weekdays[:, None] * DAY + hours).ravel()
    observed_slots = np.unique(elapsed % WEEK)
    open_times = (days[:, None] * DAY + hours).ravel()
    open_times = open_times[(open_times >= elapsed.min()) & (open_times <= elapsed.max())]
    missing_fraction = 1 - len(elapsed) / (np.isin(open_times % WEEK, observed_slots).sum() + 1)
    full_week_count = np.bincount(days % 7, minlength=7)[weekdays].min()
    if _is_closure_significant(len(slots), max(missing_fraction, 0.0), full_week_count):
        slots = observed_slots  # the open hours differ between weekdays

    step = np.diff(hours, append=hours[0] + DAY).min()
    if len(hours) * step < DAY and not _is_closure_significant(
        DAY / step, max(missing_fraction, 0.0), len(days) - 1
    ):
        return None
    return WeeklySchedule(tuple(slots.tolist())) if len(slots) * step < WEEK else None


def _is_closure_significant(slot_count: float, missing_fraction: float, repeat_count: int) -> bool:
    """Return whether a slot is unlikely to be missing at random in all ``repeat_count`` repeats.

    The p-value has a Bonferroni correction for ``slot_count`` slots.
    """
    return repeat_count > 1 and slot_count * missing_fraction**repeat_count < _CLOSURE_SIGNIFICANCE


def infer_system_step(
    index: pd.Index, is_observed: Array, *, has_inputs: bool, is_discrete: bool
) -> float:
    """Return the default time step of a system, in model time units.

    Unobserved rows count only if the system ``has_inputs``. Otherwise, if it ``is_discrete``, the
    step between rows must agree with the step between observations.
    """
    if not is_observed.any():
        return 1.0
    clock = Clock.from_index(index)
    timestamps = clock.to_timestamps(index)
    is_in_range = (timestamps[is_observed].min() <= timestamps) & (
        timestamps <= timestamps[is_observed].max()
    )
    step = row_step = 1.0
    if np.ptp(timestamps[is_in_range]):
        step = row_step = (
            _compute_modal_step(timestamps[is_in_range], is_discrete=is_discrete) / clock.unit
        )
    if not has_inputs and is_in_range.sum() > is_observed.sum() and np.ptp(timestamps[is_observed]):
        step = _compute_modal_step(timestamps[is_observed], is_discrete=is_discrete) / clock.unit
    if is_discrete and abs(step / row_step - 1) > _STEP_TOLERANCE:
        raise ValueError(
            f"The rows are {row_step:g} apart but the observations {step:g} (in days, for dates), "
            "so the step is unclear. State it with step=."
        )
    is_daily = clock.in_days and round(step) == 1 and np.ptp(timestamps) > 0
    if is_daily and isinstance(infer_frequency(index.sort_values(), clock), pd.offsets.BDay):
        raise ValueError(
            "These times are business days, so the step is unclear. To step over weekends, pass "
            "the values with t=range(len(y)); to count them, state the step, as in step='1D'."
        )
    return row_step if is_discrete else step


def _compute_modal_step(timestamps: Array, *, is_discrete: bool) -> float:
    """Return the mean of the time steps near the median.

    If ``is_discrete`` and at most half are near the median, use those near the minimum.
    """
    time_steps = np.diff(np.sort(timestamps, kind="stable"))
    time_steps = np.sort(time_steps[time_steps > 0])
    is_typical = np.abs(time_steps / time_steps[(len(time_steps) - 1) // 2] - 1) < _STEP_TOLERANCE
    if is_discrete and is_typical.mean() <= 0.5:
        is_typical = time_steps < (1 + _STEP_TOLERANCE) * time_steps[0]
    return float(time_steps[is_typical].mean())
