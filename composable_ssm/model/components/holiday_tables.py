"""Holiday dates by name, from the `holidays` package or from the user."""

import datetime
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
lazy import holidays

from ..._types import Array

# The name of every day off that replaces a holiday or a working weekend day.
OBSERVED = "observed"
# Days off that are at most a weekend apart are one break.
_MAX_BREAK_GAP = datetime.timedelta(days=3)
_ESTIMATED_LABEL = re.compile(r" \(estimated\)|, estimated(?=\))")


@dataclass(frozen=True, eq=False)
class HolidayTable:
    """Named dates. A saved model holds its table, so a later `holidays` cannot change it."""

    names: tuple[str, ...]
    entries: Array  # (entries, 2): the day from 1970-01-01, and the index of its name
    year_range: tuple[int, int] | None  # the first and last year that it covers, or None for all

    @classmethod
    def from_dates(
        cls, dates_by_name: Mapping[str, Iterable[Any]], year_range: tuple[int, int] | None = None
    ) -> HolidayTable:
        """Build a table from dates or ISO text."""
        entries = [
            (np.datetime64(date, "D").astype(int), name_index)
            for name_index, dates in enumerate(dates_by_name.values())
            for date in dates
        ]
        return cls(tuple(dates_by_name), np.array(entries, np.int32).reshape(-1, 2), year_range)

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        return self.names, self.entries.tobytes(), self.year_range

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HolidayTable) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def get_years(days: Array) -> Array:
    """Return the year of each day, for days counted from 1970-01-01."""
    return days.astype("M8[D]").astype("M8[Y]").astype(int) + 1970


def load_calendar(country: str, subdiv: str | None, years: Any = None, **options: Any) -> Any:
    """Return the `holidays` package's calendar, with English names."""
    try:
        return holidays.country_holidays(country, subdiv, years, language="en_US", **options)
    except NotImplementedError as error:
        raise ValueError(
            f"{error}. Use a code from holidays.list_supported_countries(), such as 'US' or 'DE', "
            "or give a table of dates and names."
        ) from None


def list_holidays(country: str, subdiv: str | None, year: int) -> list[tuple[Any, str]]:
    """Return one year's dates, each with the package's name or with `OBSERVED`."""
    actual = load_calendar(country, subdiv, year, observed=False)
    return [
        (date, name)
        for date in load_calendar(country, subdiv, year)
        if date.year == year
        for name in actual.get_list(date) or [OBSERVED]
    ]


def _extend_breaks(named_dates: list[tuple[Any, str]]) -> list[tuple[Any, str]]:
    """Name each `OBSERVED` day after the holiday of several days whose break it extends, if any."""
    breaks: list[list[tuple[Any, str]]] = []
    for date, name in sorted(named_dates):
        if not breaks or date - breaks[-1][-1][0] > _MAX_BREAK_GAP:
            breaks.append([])
        breaks[-1].append((date, name))
    renamed = []
    for entries in breaks:
        counts = Counter(name for _, name in entries if name != OBSERVED)
        longest = next((name for name, count in counts.most_common(1) if count > 1), OBSERVED)
        renamed += [(date, longest if name == OBSERVED else name) for date, name in entries]
    return renamed


@cache
def load_country_table(country: str, subdiv: str | None) -> HolidayTable:
    """Return every year that the package has in full, with one name for each holiday."""
    calendar = load_calendar(country, subdiv)
    substitute_label = calendar.tr(getattr(calendar, "substituted_label", ""))
    substitute = re.compile(re.escape(substitute_label).replace("%s", ".*"))
    dates_by_name: dict[str, list[Any]] = {}
    years = []
    for year in range(calendar.start_year, calendar.end_year + 1):
        try:
            # The package warns of a year in which it lacks some of a country's holidays.
            with warnings.catch_warnings(action="error", category=UserWarning):
                named_dates = list_holidays(country, subdiv, year)
        except UserWarning:
            continue
        years.append(year)
        named_dates = [
            (date, OBSERVED if substitute.fullmatch(label) else _ESTIMATED_LABEL.sub("", label))
            for date, label in named_dates
        ]
        for date, name in _extend_breaks(named_dates):
            dates_by_name.setdefault(name, []).append(date)
    return HolidayTable.from_dates(dict(sorted(dates_by_name.items())), (years[0], years[-1]))


def _convert_to_pandas(days: Any) -> Any:
    """Convert a Polars, Arrow or DuckDB table, and return any other value unchanged."""
    frame = nw.from_native(days, pass_through=True)
    if isinstance(days, pd.DataFrame) or not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        return days
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    return pd.DataFrame(frame.to_dict(as_series=False))


def read_dates_by_name(days: Any) -> dict[str, tuple[str, ...]]:
    """Return a user's holidays as ISO dates by name."""
    days = _convert_to_pandas(days)
    if isinstance(days, pd.Series) and isinstance(days.index, pd.DatetimeIndex):
        days = days.rename("name").reset_index()
    if isinstance(days, pd.DataFrame):
        days = days.reset_index() if isinstance(days.index, pd.DatetimeIndex) else days
        dated = [name for name in days if _iso(days[name])]
        names = [name for name in days.select_dtypes(exclude="number") if name not in dated]
        labels = days[names[0]] if names else pd.Series("holiday", days.index)
        days = dict(list(days[dated[0]].groupby(labels, observed=True))) if dated else {}
    elif not isinstance(days, Mapping):
        days = {"holiday": days}
    elif all(isinstance(name, str) for name in days.values()) and _iso(list(days)):
        days = {name: [day for day in days if days[day] == name] for name in sorted(days.values())}
    table = {str(name): _iso(dates) for name, dates in days.items()}
    if not table or not all(table.values()):
        raise ValueError(
            "Holidays takes a country's code, or dates as datetimes or ISO text: a table with "
            "columns of dates and names, or a mapping such as {'fair': ['2024-05-01']}."
        )
    return table


def _iso(dates: Any) -> tuple[str, ...]:
    """Return dates as distinct ISO text, or nothing if some are not dates."""
    text = pd.Series(dates if np.iterable(dates) and not isinstance(dates, str) else [dates])
    text = text.astype(str).str[:10]
    valid = text.str.fullmatch(r"\d{4}-\d\d-\d\d").all()
    valid = valid and pd.to_datetime(text, format="ISO8601", errors="coerce").notna().all()
    return tuple(sorted(set(text))) if valid else ()
