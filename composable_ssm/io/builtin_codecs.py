"""Codecs for built-in, pandas and SciPy values: a tag and the arguments that rebuild the value."""

import datetime
import decimal
import os
import uuid
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import stats


def decompose_value(value: Any) -> tuple[Any, ...] | None:
    """Return a tag in `BUILDERS` and its arguments, or None if ``value`` is unsupported."""
    match value:
        case tuple():
            return "tuple", list(value)
        case dict() | frozendict():
            return "dict", list(value), list(value.values())
        case np.random.Generator():
            return "generator", value.bit_generator.state
        case pd.Index():
            return _decompose_index(value)
        case datetime.datetime() | datetime.timedelta() | pd.Period() | pd.Interval():
            return "first", pd.Index([value])
        case datetime.date():
            return "date", value.isoformat()
        case datetime.time() if value.tzinfo is None:
            return "time", value.isoformat()
        case decimal.Decimal():
            return "decimal", str(value)
        case uuid.UUID():
            return "uuid", str(value)
        case datetime.tzinfo():
            return _decompose_time_zone(value)
        case pd.offsets.BaseOffset() if type(value) is _get_offset_class(type(value).__name__):
            # The calendar of a custom business day only repeats its week mask and holidays.
            options = {name: item for name, item in value.kwds.items() if name != "calendar"}
            if "calendar" in value.kwds:
                options["weekmask"] = value.calendar.weekmask.astype(int).tolist()
                options["holidays"] = value.calendar.holidays
            return "frequency", type(value).__name__, value.n, value.normalize, options
        case _ if hasattr(value, "dist") and type(value.dist) is type(
            _get_scipy_distribution(value.dist.name)
        ):
            return "prior", value.dist.name, list(value.args), value.kwds
    return None


def _decompose_index(index: Any) -> tuple[Any, ...]:
    match index:
        case pd.MultiIndex():
            return "coded", list(index.levels), list(index.codes), list(index.names)
        case pd.CategoricalIndex():
            return "categories", index.codes, index.categories, index.ordered, index.name
        case pd.IntervalIndex():
            return "intervals", index.left, index.right, index.closed, index.name
        case pd.DatetimeIndex():
            return "dates", index.asi8.view(f"M8[{index.unit}]"), index.tz, index.freq, index.name
        case pd.PeriodIndex():
            return "periods", index.asi8, index.freqstr, index.name
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return "index", index.values, index.name
    return "index", list(index), index.name, str(index.dtype) if index.dtype.kind != "O" else None


def _decompose_time_zone(zone: datetime.tzinfo) -> tuple[Any, ...] | None:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if not name and hasattr(zone, "_filename"):  # from dateutil, perhaps by way of /etc/localtime
        name = zone._filename if "zoneinfo/" in zone._filename else os.path.realpath(zone._filename)
        name = name.rpartition("zoneinfo/")[2]
    with suppress(ValueError, KeyError, TypeError):
        return "zone", zoneinfo.ZoneInfo(name).key  # type: ignore[arg-type]
    return None if zone.utcoffset(None) is None else ("offset", zone.utcoffset(None))


def _build_time_zone(name: str) -> datetime.tzinfo:
    # A zone's file may have been named by its path.
    name = os.path.realpath(name).rpartition("zoneinfo/")[2] if os.path.isabs(name) else name
    # Check the name, then use the installed pandas' time zone class, so that indexes match.
    return pd.DatetimeTZDtype(tz=zoneinfo.ZoneInfo(name).key).tz


def _get_scipy_distribution(name: Any) -> Any:
    distribution = getattr(stats, str(name), None)
    return distribution if isinstance(distribution, stats.rv_continuous) else None


def _get_offset_class(name: str) -> Any:
    cls = getattr(pd.offsets, name, None)
    return cls if isinstance(cls, type) and issubclass(cls, pd.offsets.BaseOffset) else None


def _build_frequency(name: str, count: int, normalize: bool, options: dict[str, Any]) -> Any:
    if "holidays" in options:
        options["holidays"] = list(options["holidays"])
        days = zip(
            ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], options["weekmask"], strict=True
        )
        options["weekmask"] = " ".join(day for day, is_open in days if is_open)
    return _get_offset_class(name)(count, normalize, **options)


def _build_generator(state: dict[str, Any]) -> np.random.Generator:
    rng = np.random.Generator(np.random.SFC64())
    rng.bit_generator.state = state
    return rng


def _build_datetime_index(values: Any, zone: Any, freq: Any, name: Any) -> pd.Index:
    index = pd.DatetimeIndex(values, name=name)
    index = index if zone is None else index.tz_localize("UTC").tz_convert(zone)
    # The stored frequency may be invalid under another pandas or time zone database version.
    with suppress(ValueError):
        return pd.DatetimeIndex(index, freq=freq)
    return index


BUILDERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "generator": _build_generator,
    "coded": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "categories": lambda codes, categories, ordered, name: pd.CategoricalIndex(
        pd.Categorical.from_codes(codes, categories, ordered), name=name
    ),
    "intervals": pd.IntervalIndex.from_arrays,
    "dates": _build_datetime_index,
    "periods": lambda ordinals, freq, name: pd.PeriodIndex.from_ordinals(
        ordinals, freq=freq, name=name
    ),
    "index": lambda values, name, dtype=None: pd.Index(
        values, dtype, name=name, tupleize_cols=False
    ),
    "first": lambda index: index[0],
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "zone": _build_time_zone,
    "offset": lambda offset: datetime.timezone(offset.to_pytimedelta()),
    "frequency": _build_frequency,
    "prior": lambda name, positional, named: _get_scipy_distribution(name)(*positional, **named),
}
