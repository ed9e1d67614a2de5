"""Dates that repeat in a fixed pattern. Every date is a count of days from 1970-01-01."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._types import Array
from ..durations import DAYS_PER_YEAR

# As a day of the month, this is every month's last day.
MONTH_END = 31


def get_month_starts(months: Array) -> Array:
    """Return the first day of each month, for months counted from January 1970."""
    return months.astype("M8[M]").astype("M8[D]").astype(int)


def get_months(days: Array) -> Array:
    """Return the month of each day, counted from January 1970."""
    return days.astype("M8[D]").astype("M8[M]").astype(int)


@dataclass(frozen=True, kw_only=True)
class Recurrence(ABC):
    """An unbounded, increasing sequence of dates, in cycles with equally many dates."""

    shift: int = 0  # days added to every date

    @property
    @abstractmethod
    def cycle_days(self) -> float:
        """The mean length of a cycle."""

    @abstractmethod
    def generate_cycles(self, cycles: Array) -> Array:
        """Return the dates (cycles, dates per cycle) before ``shift``. Cycle 0 starts near 1970."""

    @property
    def mean_step(self) -> float:
        """The mean number of days between consecutive dates."""
        return self.cycle_days / self.generate_cycles(np.arange(1)).size

    def generate_dates(self, first: float, last: float) -> Array:
        """Return the dates from before day ``first`` to after day ``last``."""
        cycles = np.arange(int(first // self.cycle_days) - 3, int(last // self.cycle_days) + 3)
        return np.unique(self.generate_cycles(cycles)) + self.shift

    def get_indices(self, days: Array) -> Array | None:
        """Return the index of each sorted day among consecutive dates, or None if one is absent."""
        dates = self.generate_dates(days[0], days[-1])
        indices = np.searchsorted(dates, days)
        return indices if (dates[indices] == days).all() else None

    def get_period_bounds(self, days: Array) -> tuple[Array, Array]:
        """Return the first and last day of each day's period, where each date starts a period."""
        starts = self.generate_dates(days.min(), days.max())
        next_indices = np.searchsorted(starts, days, side="right")
        return starts[next_indices - 1], starts[next_indices] - 1

    def shift_dates(self, day_count: int) -> Self:
        """Return the recurrence with every date ``day_count`` days later."""
        return replace(self, shift=self.shift + day_count)


@dataclass(frozen=True)
class DayCycle(Recurrence):
    """The days that are one of ``offsets`` modulo ``length``."""

    length: int
    offsets: tuple[int, ...]

    @property
    def cycle_days(self) -> float:
        return self.length

    def generate_cycles(self, cycles: Array) -> Array:
        return cycles[:, None] * self.length + self.offsets


@dataclass(frozen=True)
class MonthDays(Recurrence):
    """Fixed ``days`` (1 to 31) of the months that are ``phase`` modulo ``month_count``.

    A day that a month lacks falls on that month's last day.
    """

    days: tuple[int, ...]
    month_count: int = 1
    phase: int = 0

    @property
    def cycle_days(self) -> float:
        return self.month_count * DAYS_PER_YEAR / 12

    def generate_cycles(self, cycles: Array) -> Array:
        months = cycles[:, None] * self.month_count + self.phase
        return np.minimum(get_month_starts(months) + self.days, get_month_starts(months + 1)) - 1


@dataclass(frozen=True)
class FiscalMonths(Recurrence):
    """The last days of the months of a 52-53 week year. A 53rd week joins the last month.

    The year ends on the last ``weekday`` (Monday is 0) that is at most ``overhang`` days after the
    end of ``end_month`` (January is 1). Each quarter's months have ``week_counts`` weeks.
    """

    week_counts: tuple[int, ...]
    weekday: int
    end_month: int
    overhang: int

    @property
    def cycle_days(self) -> float:
        return DAYS_PER_YEAR

    def generate_cycles(self, cycles: Array) -> Array:
        months = 12 * (cycles[:, None] + [-1, 0]) + self.end_month
        latest = get_month_starts(months) - 1 + self.overhang
        year_ends = latest - (latest + 3 - self.weekday) % 7
        offsets = 7 * np.cumsum(self.week_counts * 4)[:-1]
        return np.hstack([year_ends[:, :1] + offsets, year_ends[:, 1:]])
