"""Parsing of times into a pandas index, and their conversion to numeric timestamps."""

import datetime
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from .._types import Array
from .frames import to_pandas

MICROSECONDS_PER_DAY = 86_400_000_000
_MICROSECONDS_PER_UNIT = {"s": 1_000_000, "ms": 1000, "us": 1}
_MICROSECOND = datetime.timedelta(microseconds=1)
# Three unambiguous date formats, and one whose field order is ambiguous.
_ISO_PATTERN = re.compile(r"\d{4}-\d{2}(-\d{2}([T ].*)?)?")
_YEAR_FIRST_PATTERN = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?([T ].*)?|\d{4}/\d\d?|\d{4}[- ]?Q[1-4]")
_MONTH_NAME_PATTERN = re.compile(
    r"(?=.*(?<![\d:+])\d{4}(?![\d:])).*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec).*", re.I
)
_AMBIGUOUS_DATE_PATTERN = re.compile(r"\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\1\d{2,4}([T ,].*)?")
TimeKind = Literal["number", "datetime", "timedelta"]
_KINDS: dict[str, TimeKind] = {"M": "datetime", "m": "timedelta"}
_KIND_DESCRIPTIONS = {"number": "numbers", "datetime": "dates", "timedelta": "timedeltas"}


def to_index(times: Any, label: str = "time", *, allow_mixed_offsets: bool = False) -> pd.Index:
    """Return a numeric, datetime or timedelta index with no missing time.

    With ``allow_mixed_offsets``, times with different UTC offsets are converted to UTC, which loses
    their local times.
    """
    index = times if isinstance(times, pd.Index) else _as_index(times, label)
    if not (isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) or _is_numpy_numeric(index)):
        index = _convert_index(index, label, allow_mixed_offsets=allow_mixed_offsets)
    is_invalid = ~np.isfinite(index.values) if _is_numpy_numeric(index) else index.isna()
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise ValueError(
            f"The {label} in row {row} is {index[row]}. Every row needs a finite time: correct it, "
            "or drop such rows with y[y.index.notna()] or frame.dropna(subset=[time_column])."
        )
    return index


def has_periods(times: Any) -> bool:
    """Return whether an index or a column holds `pandas.Period` values."""
    return isinstance(getattr(times, "dtype", None), pd.PeriodDtype)


def _is_numpy_numeric(index: pd.Index) -> bool:
    return isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf"


def _as_index(times: Any, label: str) -> pd.Index:
    if not pd.api.types.is_list_like(times) and not hasattr(times, "__array__"):
        times = [times]
    elif isinstance(times, np.ma.MaskedArray):
        times = pd.Series(times)
    elif not isinstance(times, list | tuple | range | pd.Series | pd.api.extensions.ExtensionArray):
        times = to_pandas(times)
        times = times if isinstance(times, pd.Series) else np.atleast_1d(times)
    if getattr(times, "ndim", 1) != 1:
        raise ValueError(f"The {label}s must be one-dimensional, not of shape {np.shape(times)}.")
    return pd.Index(times, copy=False)


def is_date_column(column: pd.Series) -> bool:
    """Return whether ``column`` holds dates, possibly in an ambiguous format."""
    if column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if column.dtype.kind not in "OU":
        return False
    first = next(iter(column.dropna()), None)
    if isinstance(first, str):
        return any(
            pattern.fullmatch(first.strip())
            for pattern in (
                _ISO_PATTERN,
                _YEAR_FIRST_PATTERN,
                _MONTH_NAME_PATTERN,
                _AMBIGUOUS_DATE_PATTERN,
            )
        )
    return isinstance(first, datetime.date)


def _convert_index(index: pd.Index, label: str, *, allow_mixed_offsets: bool) -> pd.Index:
    if isinstance(index, pd.MultiIndex):
        raise TypeError(
            "The index has several levels. For many series use cs.Panel(frame, time=, value=, "
            "keys=); for one, keep only the time level with droplevel()."
        )
    if isinstance(index, pd.IntervalIndex):
        raise TypeError(
            "The times are intervals. Pass aggregate='sum' or 'mean' to fit, with a model of your "
            "own such as cs.Brownian() + cs.Seasonal('year', 2)."
        )
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.isna().any():
        return pd.Index(np.where(index.isna(), np.nan, 0.0))
    if index.dtype.kind in "iuf":
        return pd.Index(
            index.to_numpy(np.int64 if index.dtype.kind in "iu" else float), name=index.name
        )
    objects = index.astype(object)
    kind = pd.api.types.infer_dtype(objects)
    if kind == "period":
        return pd.PeriodIndex(objects).to_timestamp()
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "empty"):
        return objects.astype(np.int64 if kind == "integer" else float)
    if kind in ("timedelta", "timedelta64"):
        return pd.TimedeltaIndex(objects)
    parsed_times = [_parse_date(item, row, label) for row, item in enumerate(objects)]
    try:
        awareness = {time.tz is not None for time in parsed_times}
        if len(awareness) > 1:
            raise ValueError("some have a zone and some have none")
        utc = allow_mixed_offsets and awareness == {True}
        return pd.DatetimeIndex(pd.to_datetime(parsed_times, utc=utc), name=index.name)
    except ValueError as error:
        raise ValueError(
            f"The {label}s are not all in one time zone ({str(error).splitlines()[0]}). Do not mix "
            "naive times with aware ones. If only their UTC offsets differ, name the zone: "
            "pd.to_datetime(times, utc=True).tz_convert('Europe/London')."
        ) from error


def _parse_date(item: Any, row: int, label: str) -> pd.Timestamp:
    """Parse ``item`` as a date; raise ValueError if its format is ambiguous."""
    if isinstance(item, str):
        text = item.strip()
        is_unambiguous = any(
            pattern.fullmatch(text)
            for pattern in (_ISO_PATTERN, _YEAR_FIRST_PATTERN, _MONTH_NAME_PATTERN)
        )
    else:
        text = item
        is_unambiguous = hasattr(item, "year") or isinstance(item, np.datetime64)
    if is_unambiguous:
        with suppress(ValueError):
            return pd.Timestamp(text)
    if separator := re.search(r"[;\t|]", str(item)):
        raise ValueError(
            f"The {label} in row {row} is {item!r}: several columns are in one. Read the file "
            f"again with pd.read_csv(..., sep={separator[0]!r})."
        )
    raise ValueError(
        f"The {label} in row {row} is {item!r}, which is not a number or a date that can be read "
        "only one way, and its meaning will not be guessed. Correct it, or convert the times "
        "first, as in pd.to_datetime(times, format='%d/%m/%Y %H:%M') or pd.to_numeric(times)."
    )


def localize_times(local_times: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    """Attach a zone. A repeated local time is its first occurrence; a skipped one moves forward."""
    is_first = np.ones(len(local_times), bool)
    return local_times.tz_localize(zone, ambiguous=is_first, nonexistent="shift_forward")


def follows_skipped_time(times: pd.DatetimeIndex) -> Array:
    """Return a mask of the times that directly follow local times skipped by a clock change."""
    second = pd.Timedelta(seconds=1)
    return np.asarray(times.tz_localize(None) - (times - second).tz_localize(None) > second)


def _get_time_kind(index: pd.Index) -> TimeKind:
    return _KINDS.get(index.dtype.kind, "number")


def _to_microseconds(index: Any, origin: int) -> Array:
    if index.unit == "ns":
        microseconds, nanoseconds = np.divmod(index.asi8, 1000)
        return (microseconds - origin) + nanoseconds / 1000
    scale = _MICROSECONDS_PER_UNIT[index.unit]
    return ((index.asi8 if scale == 1 else index.asi8 * scale) - origin).astype(float)


@dataclass(frozen=True)
class Clock:
    """The conversion between a dataset's times and numeric timestamps.

    A timestamp is the elapsed time from ``origin``. For datetimes and timedeltas it is in
    microseconds, so that equal time steps are bitwise equal at any storage resolution. For numeric
    times it is in the user's unit.
    """

    kind: TimeKind
    zone: Any
    origin: int

    @classmethod
    def from_index(cls, index: Any) -> Clock:
        """Return the clock for data at the times in ``index``."""
        kind = _get_time_kind(index)
        origin = 0
        if kind != "number":
            first = int(index.asi8.min())
            origin = (
                first // 1000 if index.unit == "ns" else first * _MICROSECONDS_PER_UNIT[index.unit]
            )
        elif index.dtype.kind != "f":
            origin = int(index.to_numpy().min())
        return cls(kind, getattr(index, "tz", None), origin)

    @property
    def in_days(self) -> bool:
        """Whether the model's unit of time is the day."""
        return self.kind != "number"

    @property
    def unit(self) -> float:
        """The number of timestamp units in one model time unit."""
        return float(MICROSECONDS_PER_DAY) if self.in_days else 1.0

    def convert_times(self, times: Any, label: str = "time") -> pd.Index:
        """Return ``times`` as an index in this clock's zone; raise TypeError for another kind."""
        index: Any = to_index(times, label, allow_mixed_offsets=self.zone is not None)
        if not len(index):
            return self.to_times(np.empty(0))
        if _get_time_kind(index) != self.kind:
            raise TypeError(
                f"The data's times are {_KIND_DESCRIPTIONS[self.kind]}, but these {label}s are "
                f"{_KIND_DESCRIPTIONS[_get_time_kind(index)]}, such as {index[0]}. Use "
                f"{_KIND_DESCRIPTIONS[self.kind]} for both."
            )
        if self.kind == "datetime" and (index.tz is None) != (self.zone is None):
            zone = self.zone and str(self.zone)
            raise TypeError(
                f"Naive and zone-aware times cannot be mixed: the data's zone is {zone} and that "
                f"of these {label}s is {index.tz}. Correct them with tz_localize({zone!r})."
            )
        return index if self.zone is None else index.tz_convert(self.zone)

    def to_timestamps(self, index: pd.Index) -> Array:
        """Return the elapsed time from ``origin`` to each time in ``index``."""
        if self.in_days:
            return _to_microseconds(index, self.origin)
        values = index.values
        widened = values.astype(float if values.dtype.kind == "f" else np.int64, copy=False)
        return (widened - self.origin).astype(float, copy=False)

    def to_local_times(self, index: Any) -> Array:
        """Return the local times of ``index``, in model time units from a fixed epoch."""
        if not self.in_days:
            return np.array(index.values, dtype=float)
        return (
            _to_microseconds(index if self.zone is None else index.tz_localize(None), 0) / self.unit
        )

    def convert_scalar_time(self, time: Any) -> tuple[float, float] | None:
        """Return the timestamp and local time of a scalar, or None if this fast path cannot."""
        if self.kind == "number":
            is_finite_number = isinstance(time, int | float | np.integer) and math.isfinite(time)
            return (float(time - self.origin), float(time)) if is_finite_number else None
        if self.kind == "timedelta" or not isinstance(time, datetime.datetime) or time is pd.NaT:
            return None
        if (time.tzinfo is None) != (self.zone is None) or not 1700 < time.year < 2200:
            return None
        microseconds, nanoseconds = divmod(pd.Timestamp(time).value, 1000)
        local = time if time.tzinfo is self.zone else time.astimezone(self.zone)
        utc_offset = 0 if self.zone is None else local.utcoffset() // _MICROSECOND  # type: ignore[operator]
        return microseconds - self.origin + nanoseconds / 1000, (
            microseconds + utc_offset + nanoseconds / 1000
        ) / self.unit

    def to_times(self, timestamps: Array) -> pd.Index:
        """Return the index of times at ``timestamps``: the inverse of `to_timestamps`."""
        if not self.in_days:
            return pd.Index(timestamps + self.origin)
        microseconds = np.rint(timestamps).astype(np.int64) + self.origin
        if self.kind == "timedelta":
            return pd.TimedeltaIndex(microseconds.view("m8[us]"))
        naive = pd.DatetimeIndex(microseconds.view("M8[us]"))
        return naive if self.zone is None else naive.tz_localize("UTC").tz_convert(self.zone)
