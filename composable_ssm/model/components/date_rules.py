"""Rules that name recurring days, such as "4th Thu of Nov" or "Easter -2"."""

import re
from typing import Any, NamedTuple

import numpy as np
from dateutil.easter import easter

from ..._types import Array

MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
ORDINALS = ("1st", "2nd", "3rd", "4th", "5th")
TRADING_DAYS = "trading days"

_MONTH, _WEEKDAY = (f"({'|'.join(names)})[a-z]*" for names in (MONTHS, WEEKDAYS))
_DATE_PATTERN = re.compile(rf"{_MONTH} (\d\d?)")
_NTH_WEEKDAY_PATTERN = re.compile(rf"(?:({'|'.join(ORDINALS)}|last) )?{_WEEKDAY}(?: of {_MONTH})?")
_OFFSET_PATTERN = re.compile(r"(.*?) ?([-+] ?\d+)?")


class DateFields(NamedTuple):
    """Zero-based calendar fields of an array of dates."""

    month: Array
    day: Array
    days_left: Array  # in the month
    weekday: Array  # from Monday

    @classmethod
    def from_epoch_days(cls, days: Array) -> DateFields:
        """Decompose ``days`` since 1970-01-01."""
        months = days.astype("M8[D]").astype("M8[M]")
        starts = months, months + np.timedelta64(1, "M")
        first, following = (start.astype("M8[D]").astype(int) for start in starts)
        return cls(months.astype(int) % 12, days - first, following - days - 1, (days + 3) % 7)


def count_days_from_easter(days: Array) -> Array:
    """Return how far each day is from its own year's Easter Sunday."""
    years, year_codes = np.unique(
        days.astype("M8[D]").astype("M8[Y]").astype(int), return_inverse=True
    )
    sundays = np.array([easter(1970 + int(year)) for year in years], "M8[D]")
    return days - sundays.astype(int)[year_codes]


def evaluate_rule(rule: Any, days: Array) -> Array:
    """Return 1 on the days that a rule names, and 0 on the others."""
    if isinstance(rule, str) and (match := _OFFSET_PATTERN.fullmatch(rule.strip())):
        indicators = _evaluate_base_rule(match[1], days - int((match[2] or "0").replace(" ", "")))
        if indicators is not None:
            return indicators * 1.0
    raise ValueError(
        f"Calendar cannot read the rule {rule!r}. Write it like 'Dec 25', '4th Thu of Nov', "
        "'last Fri', 'Easter -2', 'month end', 'month start +14', 'weekend' or 'trading days'."
    )


def _evaluate_base_rule(rule: str, days: Array) -> Array | None:
    dates = DateFields.from_epoch_days(days)
    if rule == "Easter":
        return count_days_from_easter(days) == 0
    if rule in ("month start", "month end"):
        return (dates.day if rule == "month start" else dates.days_left) == 0
    if rule in ("weekend", TRADING_DAYS):
        return dates.weekday >= 5 if rule == "weekend" else np.where(dates.weekday < 5, 1.0, -2.5)
    if (date := _DATE_PATTERN.fullmatch(rule)) and 1 <= int(date[2]) <= 31:
        return (dates.month == MONTHS.index(date[1])) & (dates.day == int(date[2]) - 1)
    if not (nth := _NTH_WEEKDAY_PATTERN.fullmatch(rule)):
        return None
    indicators = dates.weekday == WEEKDAYS.index(nth[2])
    if nth[1]:
        indicators &= (
            dates.days_left < 7 if nth[1] == "last" else dates.day // 7 == ORDINALS.index(nth[1])
        )
    return indicators & (dates.month == MONTHS.index(nth[3])) if nth[3] else indicators
