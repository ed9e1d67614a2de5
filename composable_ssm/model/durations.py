"""Durations for datetime indexes, measured in days."""

import datetime
import re
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd

DAYS_PER_YEAR = 365.2425
_DAY = pd.Timedelta(days=1)
DURATION_TYPES = (str, datetime.timedelta, np.timedelta64, pd.offsets.BaseOffset)
_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)"
_CALENDAR_ALIAS_PATTERN = re.compile(
    r"(?<![A-Za-z])(?:[BS]?M[SE]?|B?[QYA][SE]?|B|[yY]|months?|quarters?)\b"
)
_ISO_PATTERN = re.compile(
    rf"P(?=.)(?:(?P<W>{_NUMBER_PATTERN})W)?(?:(?P<D>{_NUMBER_PATTERN})D)?"
    rf"(?:T(?=.)(?:(?P<h>{_NUMBER_PATTERN})H)?(?:(?P<min>{_NUMBER_PATTERN})M)?(?:(?P<s>{_NUMBER_PATTERN})S)?)?"
)
# pandas ignores other characters, and so parses "1,5h" and "1 5h" as 15 hours.
_TIMEDELTA_PATTERN = re.compile(
    rf"[-+]?\s*(?:{_NUMBER_PATTERN}\s*[A-Za-zµ]+,?\s*)*(?:\+?\d+:\d\d:\d\d(?:\.\d+)?)?"
)


class Days(float):
    """A duration in days, as a float that binds to a model again without rounding.

    Parameters
    ----------
    value : float or duration
        A number of days, ``"year"`` (365.2425 days), or whatever `pandas.Timedelta` takes.
    """

    _spelling: str | None = None

    def __new__(cls, value: Any) -> Self:
        days = super().__new__(
            cls, _parse_duration(value) if isinstance(value, DURATION_TYPES) else value
        )
        if isinstance(value, str):
            days._spelling = value
        return days

    def __repr__(self) -> str:
        return f"Days({float(self)!r})"

    def __str__(self) -> str:
        return repr(float(self))

    @property
    def spelling(self) -> str | None:
        """The string that this duration was parsed from, or None."""
        return self._spelling


def _parse_duration(value: Any) -> float:
    if isinstance(value, pd.offsets.Day):
        return float(value.n)
    if isinstance(value, str):
        text = value.strip()
        if years := re.fullmatch(rf"({_NUMBER_PATTERN}(?:[eE][-+]?\d+)?)?\s*years?", text):
            return float(years[1] or 1) * DAYS_PER_YEAR
        if iso := _ISO_PATTERN.fullmatch(text):
            parts = (pd.Timedelta(float(count), unit) for unit, count in iso.groupdict("0").items())
            return float(sum(parts, pd.Timedelta(0)) / _DAY)
        if re.fullmatch(rf"[-+]?{_NUMBER_PATTERN}", text):
            raise ValueError(f"{value!r} has no unit. Write '{text}h', say, or a number.")
        if _CALENDAR_ALIAS_PATTERN.search(text):
            raise ValueError(
                f"{value!r} is a calendar alias, which has no fixed length. Write a duration such "
                "as 'year', '30.436875D' (a mean month), '7D' or '15min'."
            )
    if not isinstance(value, str) or (text and _TIMEDELTA_PATTERN.fullmatch(text)):
        with suppress(ValueError):
            return float(pd.Timedelta(value) / _DAY)
    raise ValueError(
        f"{value!r} is not a duration. Write one such as 'year', '7D', '1.5h' or '15min'."
    )


def format_duration(days: float) -> str:
    """Format ``days`` in the largest unit of which it is at least 2, such as ``"36 h"``."""
    units = (
        ("years", DAYS_PER_YEAR),
        ("days", 1),
        ("h", 1 / 24),
        ("min", 1 / 1440),
        ("s", 1 / 86400),
    )
    name, length = next((unit for unit in units if days >= 2 * unit[1]), units[-1])
    return f"{days / length:.3g} {name}"
