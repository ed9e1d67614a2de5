"""Leaves whose effects fall on certain dates."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from ..._types import Array
from ..durations import Days
from ..leaf import DataShape
from ..parameter_roles import ROLES, DataScales
from ..parameter_values import ESTIMATED, validate_value
from ..record import validate_choice
from .basis import Basis
from .date_rules import TRADING_DAYS, evaluate_rule
from .holiday_tables import HolidayTable, get_years, load_country_table, read_dates_by_name
from .processes import Constant, Process
from .recurring_dates import MonthDays, Recurrence

# Range of time steps, in days, that identifies monthly, quarterly and annual observations.
_STEP_RANGE_BY_MONTHS = {1: (27, 32), 3: (88, 93), 12: (360, 370)}
# A holiday gets an effect of its own if it falls in several of these years.
_REFERENCE_YEARS = range(2015, 2031)
# A stated width within this fraction of the data's period means that period: 30 days, or 4-4-5.
_WIDTH_TOLERANCE = 0.2


def _get_calendar_starts(width: float) -> MonthDays | None:
    """Return the starts of the calendar months, quarters or years, if ``width`` is one of them."""
    for month_count, (shortest, longest) in _STEP_RANGE_BY_MONTHS.items():
        if shortest <= round(width) <= longest:
            return MonthDays((1,), month_count)
    return None


class DateEffect(Basis):
    """A coefficient for each kind of day, and for each nearby day.

    An observation covers the period from the last of ``period_starts`` up to the next. Without
    those it covers the ``width`` that ends with its own day, or its calendar month, quarter or
    year. Its design counts the days of each kind in that period.
    """

    before: int = field(default=0, kw_only=True)
    after: int = field(default=0, kw_only=True)
    width: Any = field(default=None, kw_only=True)
    period_starts: Recurrence | None = field(default=None, kw_only=True, repr=False)
    is_dated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("before", "after"):
            days = self.get_argument(name)
            if not (isinstance(days, Integral) and 0 <= int(days) <= 60):
                raise ValueError(f"{name}= counts days, from 0 to 60, and cannot be {days!r}.")
        self._set_fields(
            width=validate_value(self.width, ROLES["period"], f"{type(self).__name__} width")
        )
        super().__post_init__()

    @property
    def kinds(self) -> Sequence[str]:
        """The name of each day type."""
        raise NotImplementedError

    def build_indicators(self, days: Array) -> Array:
        """Return (days, day types) indicators for consecutive ``days`` since 1970-01-01."""
        raise NotImplementedError

    @cached_property
    def labels(self) -> Sequence[str]:
        shifts = range(-self.before, self.after + 1)
        return [
            f"{day_type} {shift:+}" if shift else day_type
            for day_type in self.kinds
            for shift in shifts
        ]

    @property
    def needs_time_step(self) -> bool:
        return self.width is None or (self.width > 1 and self.period_starts is None)

    def get_durations(self) -> dict[str, Any]:
        return super().get_durations() | {"width": self.width}

    def _get_explicit_arguments(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super()._get_explicit_arguments().items()
            if self._fields[name].repr
        }

    def adapt_to_data(self, data: DataShape) -> Self:
        if not self.needs_time_step or data.time_step is None:
            return self
        width = self.width or Days(max(round(data.time_step), 1))
        starts = data.period_starts
        if starts is None or starts == _get_calendar_starts(width):
            return self._replace(width=width)
        if self.width is not None and abs(width / starts.mean_step - 1) > _WIDTH_TOLERANCE:
            return self
        return self._replace(width=width, period_starts=starts)

    def _get_period_bounds(self, times: Array) -> tuple[Array, Array]:
        """Return the first and the last day that each observation covers."""
        days = np.floor(times + 1e-9).astype(int)
        width = max(round(self.width or 1.0), 1)
        recurrence = self.period_starts or _get_calendar_starts(width)
        return (
            (days - width + 1, days) if recurrence is None else recurrence.get_period_bounds(days)
        )

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        if not len(times):
            return np.empty((0, self.coefficient_count))
        first, last = self._get_period_bounds(times)
        origin = first.min() - self.after - 1
        totals = self.build_indicators(np.arange(origin, last.max() + self.before + 1)).cumsum(
            axis=0
        )
        shifts = np.arange(-self.before, self.after + 1) + origin
        counts = totals[last[:, None] - shifts] - totals[first[:, None] - 1 - shifts]
        return counts.swapaxes(1, 2).reshape(len(times), -1).astype(float, copy=False)

    def multiplier(self, times: Array) -> Array:
        """Return 1 at the times that fall on any of the days, and 0 at the others."""
        return np.where(self.evaluate(times, {}).any(axis=1), 1.0, 0.0)

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        # Each effect is observed only a few times, so it needs an informative prior.
        long_timescale = 5 * scales.span
        return (
            scales._replace(
                center=0.0, diffuse_sd=scales.sd / 2, span=long_timescale, timescale=long_timescale
            ),
        )


class Calendar(DateEffect):
    """An effect for each rule about dates: the sum over rules j of βⱼ × (1 on its days).

    Parameters
    ----------
    rules : text or sequence of them
        ``"Dec 25"``, ``"4th Thu of Nov"``, ``"last Mon of May"``, ``"1st Fri"`` (of each month),
        ``"Easter"``, ``"month start"``, ``"month end"``, ``"Sat"`` or ``"weekend"``. Any may be
        moved by days, as in ``"Easter -2"``. For monthly data, ``"trading days"`` counts the
        weekdays less 5/2 of the other days.
    before, after : int
        Nearby days that get effects of their own.
    process : Process, optional
        Each β is an independent copy. By default they are fixed, about zero, with one estimated sd
        in the units of the signal, which shrinks them together.
    width : duration, optional
        The time that one observation stands for; by default the data's usual spacing. The days in
        that period are counted. A weekly timestamp ends its week, and a `pandas.Period`, a month,
        or a fiscal month, quarter or year covers its own days.
    """

    rules: Any
    process: Process = Constant(initial_sd=ESTIMATED)

    def __post_init__(self) -> None:
        rules = [self.rules] if isinstance(self.rules, str) else self.rules
        if not isinstance(rules, list | tuple) or not rules:
            raise ValueError(f"Calendar takes rules, as in ['Dec 25', 'Easter'], not {rules!r}.")
        self._set_fields(rules=tuple(dict.fromkeys(rules)))
        self.build_indicators(np.arange(1))  # raises for an invalid rule
        super().__post_init__()

    @property
    def kinds(self) -> Sequence[str]:
        return self.rules

    def build_indicators(self, days: Array) -> Array:
        return np.column_stack([evaluate_rule(rule, days) for rule in self.rules])

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        # The effect of one trading day is small relative to a monthly value.
        fraction = 0.1 if self.rules == (TRADING_DAYS,) else 1.0
        return super().compute_data_scales(scales._replace(sd=fraction * scales.sd), X)


class Holidays(DateEffect):
    """An effect that all holidays share, and one more for each by name. It needs no ``X``.

    Parameters
    ----------
    country : text, DataFrame or mapping
        A code that the `holidays` package knows, such as ``"US"``. Or your own days: a table with
        a column of dates and one of names, a mapping from names to dates, or just the dates.
    subdiv : text, optional
        A state or region, such as ``"NY"``.
    before, after, process, width
        As for `Calendar`.
    named : text or sequence of them, optional
        The holidays that get effects of their own; by default all that recur.
    window : (first, last), optional
        Gives each holiday in ``named`` one effect over these days, counted from its first day.
        ``named="Eid al-Fitr", window=(-30, -1)`` is the month of Ramadan.

    Notes
    -----
    A time outside the years that the package has for the country is an error. A saved model keeps
    the dates that it was built with, whichever version of the package is installed later.
    """

    country: Any
    subdiv: str | None = None
    process: Process = Constant(initial_sd=ESTIMATED)
    named: Any = None
    window: Any = field(default=None, kw_only=True)
    table: HolidayTable = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if not isinstance(self.country, str):
            self._set_fields(country=read_dates_by_name(self.country))
        if self.table is None and not isinstance(self.country, str):
            self._set_fields(table=HolidayTable.from_dates(self.country))
        elif self.table is None:
            self._set_fields(table=load_country_table(self.country, self.subdiv))
        if self.named is not None:
            is_sequence = np.iterable(self.named) and not isinstance(self.named, str)
            names = tuple(dict.fromkeys(self.named if is_sequence else [self.named]))
            validate_choice(names, self.table.names, "Holidays named= has the unknown holiday")
            self._set_fields(named=names)
        if self.window is not None:
            days = tuple(self.window) if isinstance(self.window, list | tuple) else ()
            is_pair = len(days) == 2 and all(isinstance(day, Integral) for day in days)
            if not (is_pair and days[0] <= days[1] and self.named):
                raise ValueError(
                    "Holidays window= takes the first and last day relative to the holidays in "
                    f"named=, as in named='Christmas Day', window=(-14, -1), not {self.window!r}."
                )
            self._set_fields(window=tuple(map(int, days)))
        super().__post_init__()

    @cached_property
    def kinds(self) -> Sequence[str]:
        if self.window is not None:
            return self.named
        if self.named is not None or not isinstance(self.country, str):
            return "any", *(self.country if self.named is None else self.named)
        days, name_indices = self.table.entries.T
        counts = np.bincount(name_indices[np.isin(get_years(days), _REFERENCE_YEARS)])
        return "any", *sorted(self.table.names[index] for index in np.flatnonzero(counts > 2))

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        if self.table.year_range is not None:
            first_year, last_year = self.table.year_range
            years = get_years(np.floor(times + 1e-9).astype(int))
            for year in years[(years < first_year) | (years > last_year)][:1]:
                raise ValueError(
                    f"Holidays({self.country!r}) has dates from {first_year} to {last_year}, but a "
                    f"time is in {year}. Use only times in those years, or pass your own table of "
                    "dates and names in place of the country."
                )
        return super().evaluate(times, X)

    @property
    def variance_groups(self) -> Sequence[int]:
        return () if self.window is None else range(self.coefficient_count)

    def _mark_window(self, name: str, days: Array) -> Array:
        """Return whether each day is in `window` around the first day of the holiday ``name``."""
        dates, name_indices = self.table.entries.T
        dates = np.unique(dates[name_indices == self.table.names.index(name)])
        starts = dates[np.diff(dates, prepend=-np.inf) > 1]
        first, last = self.window
        return 1.0 * np.isin(days, starts[:, None] + np.arange(first, last + 1))

    @cached_property
    def _name_columns(self) -> Array:
        """For each name in the table, its index in `kinds`, or 0 if it has no effect of its own."""
        columns = {kind: index for index, kind in enumerate(self.kinds)}
        return np.array([columns.get(name, 0) for name in self.table.names], int)

    def build_indicators(self, days: Array) -> Array:
        if self.window is not None:
            return np.column_stack([self._mark_window(name, days) for name in self.named])
        rows = self.table.entries[:, 0] - days[0]
        is_inside = (rows >= 0) & (rows < len(days))
        indicators = np.zeros((len(days), len(self.kinds)))
        indicators[rows[is_inside], 0] = 1.0
        indicators[rows[is_inside], self._name_columns[self.table.entries[is_inside, 1]]] = 1.0
        return indicators
