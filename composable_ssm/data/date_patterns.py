"""Detect the pattern of dates that are weeks or months apart, and the periods that they label."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..model.components.date_rules import DateFields
from ..model.components.recurring_dates import (
    MONTH_END,
    DayCycle,
    FiscalMonths,
    MonthDays,
    Recurrence,
    get_months,
)
from .times import has_periods, to_index

# A pattern matches if the data have this fraction of its dates. Every other date gives a half.
MIN_COVERAGE = 0.6
# A pattern needs this many observations for each date of its cycle: one cycle fits any dates.
_MIN_CYCLES = 2
# The mean step in days below which dates follow the week, not the month.
_MIN_MONTH_STEP = 5.0
_QUARTER_DAYS = 91
# This many consecutive starts of calendar quarters can be exactly 13 weeks apart.
_MAX_EQUAL_QUARTERS = 3
_WEEK_COUNTS = (4, 4, 5), (4, 5, 4), (5, 4, 4)
# A fiscal year ends on the weekday nearest to a month's end, or on the month's last such weekday.
_OVERHANGS = 3, 0
# A month's first and last business days are at most this many days from its ends.
_MAX_BUSINESS_SHIFT = 3


def detect_recurrence(days: Array) -> Recurrence | None:
    """Return the fixed days of the month or the fiscal months that sorted, distinct days follow."""
    gaps = np.diff(days)
    if len(days) < 2 or gaps.mean() < _MIN_MONTH_STEP or _has_fixed_step(gaps):
        return None
    for candidate in _generate_candidates(days):
        indices = candidate.get_indices(days)
        if indices is not None and len(days) >= MIN_COVERAGE * (np.ptp(indices) + 1):
            return candidate
    return None


def _has_fixed_step(gaps: Array) -> bool:
    """Return whether every gap is a multiple of one step of several days."""
    return bool(gaps.min() > 1 and not (gaps % gaps.min()).any())


def _generate_candidates(days: Array) -> Iterator[Recurrence]:
    gaps = np.diff(days)
    if (gaps % 7).any():
        yield from _generate_month_days(days)
    elif 28 <= np.median(gaps) <= 35:
        offsets = np.unique(days % _QUARTER_DAYS)
        lengths = np.diff(offsets, append=offsets[0] + _QUARTER_DAYS)
        if sorted(lengths) == [28, 28, 35] and len(days) >= _MIN_CYCLES * len(offsets):
            yield DayCycle(_QUARTER_DAYS, tuple(offsets.tolist()))
        # Dates label each month by its last day, or by its first, which is one day later.
        options = product(_OVERHANGS, (0, 1), _WEEK_COUNTS, range(1, 13))
        for overhang, shift, week_counts, month in options if len(days) > 12 else ():
            weekday = int(days[0] - shift + 3) % 7
            yield FiscalMonths(week_counts, weekday, month, overhang, shift=shift)


def _generate_month_days(days: Array) -> Iterator[MonthDays]:
    dates = DateFields.from_epoch_days(days)
    months = get_months(days)
    month_count = max(int(np.gcd.reduce(np.diff(months))), 1)
    numbers = set((dates.day[dates.days_left > 0] + 1).tolist())
    # The last day of a short month may stand for a later day that it lacks.
    if (dates.day[dates.days_left == 0] + 1 > max(numbers, default=0)).any():
        numbers.add(MONTH_END)
    if len(days) >= _MIN_CYCLES * len(numbers):
        yield MonthDays(tuple(sorted(numbers)), month_count, int(months[0]) % month_count)


def detect_period_starts(times: Any) -> Recurrence | None:
    """Return the first days of the periods that ``times`` label.

    None means that each observation covers the median gap that ends with its day.
    """
    index = to_index(times)
    if not isinstance(index, pd.DatetimeIndex):
        return None
    days = np.unique(index.tz_localize(None).to_numpy().astype("M8[D]").astype(int))
    labels_start = has_periods(times)  # a Period converts to its first instant
    gaps = np.diff(days)
    if len(days) < 2 or np.median(gaps) < 2:
        return None
    recurrence = detect_recurrence(days)
    if isinstance(recurrence, MonthDays) and len(recurrence.days) > 1:
        labels_start = 1 in recurrence.days and MONTH_END not in recurrence.days
        return recurrence.shift_dates(0 if labels_start else 1)
    if isinstance(recurrence, FiscalMonths):
        return recurrence.shift_dates(1 - recurrence.shift)
    if isinstance(recurrence, DayCycle):
        return recurrence.shift_dates(0 if labels_start else 1)
    step = int(gaps.min())
    # Steps of four weeks or more would otherwise be taken for calendar months or quarters.
    is_whole_weeks = step >= 28 and step % 7 == 0 and len(days) > _MAX_EQUAL_QUARTERS
    if _has_fixed_step(gaps) and (is_whole_weeks or (labels_start and step < 28)):
        return DayCycle(step, ((int(days[0]) + (0 if labels_start else 1)) % step,))
    return _detect_month_starts(days)


def _detect_month_starts(days: Array) -> MonthDays | None:
    """Return the starts of periods of whole months, if every day is at one end of its month."""
    dates = DateFields.from_epoch_days(days)
    months = get_months(days)
    if (dates.days_left <= _MAX_BUSINESS_SHIFT).all():
        months = months + 1
    elif (dates.day > _MAX_BUSINESS_SHIFT).any():
        return None
    month_gaps = np.diff(months)
    if not month_gaps.all():
        return None
    month_count = int(np.gcd.reduce(month_gaps))
    return MonthDays((1,), month_count, int(months[0]) % month_count)
