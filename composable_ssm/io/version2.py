"""The migration from format 2.

`OBJECTS` has a builder for each schema whose fields have changed since. A builder takes the old
fields, whose own contents have been migrated already, and returns today's object.
"""

import warnings
from functools import cache, partial
from typing import Any

from ..data.frequencies import WeeklySchedule
from ..data.missing_data import PanelDataPolicy
from ..data.time_points import TimePoints
from ..model.base import Model
from ..model.components.calendar_effects import Holidays
from ..model.components.factor_loading import FactorLoading, get_factor_column
from ..model.components.holiday_tables import HolidayTable, list_holidays, load_calendar
from ..model.components.regression import Regression
from ..results.panel_stream import PanelStream
from ..results.stream import Stream
from ..streaming.outlier_gate import ObservationBatch
from ..streaming.reorder_buffer import ReorderBuffer
from .codec import SCHEMAS, Builders
from .schemas import read_series_data


@cache
def _build_holiday_table(country: str, subdiv: str | None, named: tuple[str, ...]) -> HolidayTable:
    """Return the table that format 2 implied: the package's own names, and no limit on years."""
    calendar = load_calendar(country, subdiv)
    dates_by_name: dict[str, list[Any]] = {name: [] for name in named}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for year in range(calendar.start_year, calendar.end_year + 1):
            for date, name in list_holidays(country, subdiv, year):
                dates_by_name.setdefault(name, []).append(date)
    return HolidayTable.from_dates(dates_by_name)


def _migrate_holidays(country: Any, subdiv: str | None, named: Any, **fields: Any) -> Holidays:
    if isinstance(country, str):
        table = _build_holiday_table(country, subdiv, named or ())
    else:
        table = HolidayTable.from_dates(dict.fromkeys(named or (), ()) | country)
    return Holidays(country, subdiv, named=named, table=table, **fields)


def _migrate_data_policy(tie_doubt: str, end_doubt: str, **fields: Any) -> PanelDataPolicy:
    return PanelDataPolicy(tie_error=tie_doubt, end_error=end_doubt, **fields)


def _move_series_index(batch: ObservationBatch | None) -> ObservationBatch | None:
    """Move a panel stream's series indices out of ``output``, where format 2 stored them."""
    if batch is None:
        return None
    return batch._replace(rows=batch.rows._replace(output=None, series_index=batch.rows.output))


def _migrate_panel_stream(feed: ReorderBuffer, **fields: Any) -> PanelStream:
    feed = feed._replace(
        buffered=_move_series_index(feed.buffered), pending=_move_series_index(feed.pending)
    )
    return SCHEMAS[PanelStream].read(
        feed=feed, checkpoint=None, newcomers={}, histories={}, **fields
    )


def migrate_regression(columns: Any, levels: Any = None, **fields: Any) -> Model:
    """Return a `FactorLoading` for the `Regression` that formats 1 and 2 stored in its place."""
    if tuple(columns) == (get_factor_column(fields["name"]),):
        return FactorLoading(**fields)
    return Regression(columns, levels=levels, **fields)


OBJECTS: Builders = {
    "Regression": migrate_regression,
    "rows": partial(SCHEMAS[TimePoints].read, series=None),
    "feed": partial(SCHEMAS[ReorderBuffer].read, checkpoint=None),
    "stream": partial(SCHEMAS[Stream].read, history=None),
    "panel stream": _migrate_panel_stream,
    "caveats": _migrate_data_policy,
    "data": partial(read_series_data, paths={}),
    "Holidays": _migrate_holidays,
    "schedule": WeeklySchedule,
}
