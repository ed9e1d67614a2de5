"""Panel data: many series in one table."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from .._types import Array
from ..model.record import validate_choice
from .absent_rows import find_first_zero, get_steps_between, infer_absent
from .columns import to_numbers
from .frames import to_pandas
from .frequencies import infer_frequency
from .keys import as_key_list, as_list, convert_keys, find_key_index, group_rows_by_key
from .missing_data import PanelDataPolicy, RowTimes, has_stopped_by
from .observation_inputs import INPUT_SPECS
from .panel_rows import PanelRows
from .tables import drop_padding_columns, find_date_column
from .tied_rows import check_ties
from .times import Clock, has_periods, to_index

# The time, value and key columns of Nixtla's long format, which is detected automatically.
_NIXTLA_COLUMNS = "ds", "y", "unique_id"


class Panel:
    """Many series, each with its own times, start and gaps.

    Parameters
    ----------
    frame : DataFrame, or a Polars, Arrow or DuckDB table
        *Long*: a row per observation, in any order. Its other columns can be covariates. *Wide*:
        indexed by time, with a column for each series; several levels of columns are several keys.
        One with ``unique_id``, ``ds`` and ``y`` needs no more, and `fit` accepts it directly.
    time : column name, optional
        By default the index or, if that only numbers the rows, the one column of dates.
    value : column name, optional
        The observations, in a long frame.
    keys : column name or list of them, optional
        What tells the series of a long frame apart. They may be nested or crossed.
    covariates : column name or list of them, optional
        The columns of a long frame whose future values are known, for `suggest` and `backtest`. By
        default `suggest` tries the other columns as optional covariates, which predictions use only
        if they are given ``X=``.
    exposure, trials, noise_sd, censored : column name, optional
        In a long frame; see `fit`.
    absent : {"missing", "zero"}, optional
        What it means that a series has no row, or in a wide frame NaN, at a time that others have.
        By default it is zero for counts with no explicit zeros. If the data are ambiguous, fitting
        raises ValueError.
    ended : bool or list of keys, optional
        The series that have stopped permanently, and are 0 after their last observation. ``True``
        is all that stop before the panel does. Left out, no series is zeroed, and totals ask for
        this if some series' rows stop long before the rest.
    ties : {"repeats", "sum"}, optional
        Whether rows with the same keys and time are observations of one thing, or parts to add up.

    Attributes
    ----------
    keys : Index
        The series, in sorted order for a long frame.
    """

    def __init__(
        self,
        frame: Any,
        time: Hashable = None,
        value: Hashable = None,
        keys: Any = None,
        *,
        covariates: Any = None,
        absent: Literal["missing", "zero"] | None = None,
        ended: Any = None,
        ties: Literal["repeats", "sum"] | None = None,
        **observation_inputs: Hashable,
    ) -> None:
        validate_choice([absent], (None, "missing", "zero"), "absent= cannot be")
        validate_choice([ties], (None, "repeats", "sum"), "ties= cannot be")
        validate_choice(observation_inputs, INPUT_SPECS, "Panel has no keyword", TypeError)
        frame = to_pandas(frame)
        if not isinstance(frame, pd.DataFrame) or frame.empty:
            raise ValueError("Panel takes a DataFrame that has rows and columns.")
        if time is value is keys is None and set(_NIXTLA_COLUMNS) <= set(frame.columns):
            time, value, keys = _NIXTLA_COLUMNS
        if (value is None) != (keys is None):
            raise ValueError("A long frame needs both value= and keys=, and a wide one neither.")
        self.is_wide = value is None
        self.input_columns = {
            label: name for label, name in observation_inputs.items() if name is not None
        }
        if self.is_wide and self.input_columns:
            raise ValueError(
                f"In a wide frame every column is a series. Pass {next(iter(self.input_columns))}= "
                "with the model, as a frame of the same shape."
            )
        frame, is_nonempty = drop_padding_columns(frame)
        time = find_date_column(frame) if time is None else time
        if not is_nonempty.all() and (time is None or time not in frame):
            is_nonempty = is_nonempty | frame.index.to_frame().notna().any(axis=1).to_numpy()
        frame = frame if is_nonempty.all() else frame[is_nonempty]
        named_columns = [time, value, *as_list(keys), *self.input_columns.values()]
        named_columns = [name for name in named_columns if name is not None]
        if levels := [
            name for name in named_columns if name in frame.index.names and name not in frame
        ]:
            frame = frame.reset_index(levels)
        validate_choice(named_columns, list(frame.columns), "The frame has no column")
        self.covariate_names = None if covariates is None else tuple(as_list(covariates))
        if self.covariate_names and self.is_wide:
            raise ValueError(
                "In a wide frame every column is a series. Pass the covariates as X= with the "
                "model, or use a long frame."
            )
        other_columns = [name for name in frame if name not in (time, value)]
        validate_choice(self.covariate_names or (), other_columns, "covariates= cannot name")
        labels = frame.index if time is None else frame[time]
        index = to_index(labels)
        self._period_freq = pd.PeriodIndex(labels).freq if has_periods(labels) else None
        self.clock = Clock.from_index(index)
        self.name = value
        if self.is_wide:
            frame = frame if time is None else frame.drop(columns=time)
            if frame.columns.has_duplicates:
                raise ValueError(
                    f"The series {frame.columns[frame.columns.duplicated()][0]!r} is there twice. "
                    "Rename one."
                )
            self.keys = frame.columns.set_names(
                [n or f"series{i or ''}" for i, n in enumerate(frame.columns.names)]
            )
            rows = np.arange(len(frame))
            series = [(column, rows) for _, column in frame.items()]
        else:
            self.keys, groups = group_rows_by_key(frame, as_list(keys))
            values = to_numbers(frame[value], str(value))
            series = [(values[rows], rows) for rows in groups]
        self.rows = PanelRows(frame.copy(), index, series)
        self.absent = absent
        self.ended = ended if isinstance(ended, bool | None) else as_key_list(ended, self.keys)
        self.ties = ties
        self.named_columns = named_columns
        self._last_time = index.max()
        self._tie_error = ""
        self._absent_error = ""
        self._original = copy.copy(self)  # the rows and keywords as they were passed
        self._resolve_ties()
        self._resolve_absent_rows()

    def _copy_original(self) -> Panel:
        panel = copy.copy(self._original)
        panel._original = self._original
        return panel

    def _resolve_ties(self) -> None:
        """Sum tied rows if ``ties="sum"``; otherwise record or raise if most rows are tied."""
        if self.ties == "repeats" or self.rows.times.is_unique:
            return
        codes = np.zeros(len(self.rows.times), int)
        for series_index, (_, rows) in enumerate(() if self.is_wide else self.rows.series):
            codes[rows] = series_index
        pairs = pd.DataFrame({"series": codes, "time": self.clock.to_timestamps(self.rows.times)})
        if self.ties == "sum":
            summed_columns = {self.input_columns.get(name) for name in ("exposure", "trials")}
            groups = pairs.groupby(["series", "time"]).ngroup().to_numpy()
            self.rows = self.rows.sum_groups(groups, summed_columns - {None})
        else:
            other_columns = self.covariates.drop(columns=self.named_columns, errors="ignore")
            self._tie_error = check_ties(pairs, other_columns)

    def _resolve_absent_rows(self) -> None:
        """Infer ``absent`` if it was left out, and insert the zeros that it implies."""
        if self.absent is None and not self.is_wide:
            timestamps, time_indices = np.unique(
                self.clock.to_timestamps(self.rows.times), return_inverse=True
            )
            series = [(values, time_indices[rows]) for values, rows in self.rows.series]
            self.absent, self._absent_error = infer_absent(series, len(timestamps))  # type: ignore[assignment]
        if self.absent != "zero":
            return
        times = self.times
        if len(times) > 2:  # there may be steps at which no series has a row
            spacing = infer_frequency(times, self.clock)
            steps = get_steps_between(times[0], self._last_time, self.clock, spacing)
            if times[1:].isin(steps).all():
                times = times[:1].append(steps).rename(times.name)
        first_indices = [
            0
            if self.is_wide
            else find_first_zero(times.get_indexer(self.rows.times[rows]), len(times))
            for _, rows in self.rows.series
        ]
        self._insert_zeros(times, first_indices, len(times))

    def _insert_zeros(self, times: pd.Index, first_indices: Sequence[int], stop_index: int) -> None:
        ended_keys = set(self.ended) if isinstance(self.ended, list) else set()
        has_ended = [key in ended_keys for key in self.keys]
        self.rows = self.rows.insert_zeros(
            times, first_indices, stop_index, has_ended, replace_nan=self.is_wide
        )

    def validate_absent(self) -> None:
        """Raise if ``absent`` was left out and the data cannot tell."""
        if self._absent_error:
            raise ValueError(self._absent_error)

    def get_row_times(self, series_indices: Array) -> RowTimes:
        """Return the rows' times, given an index for each series. A wide frame's NaN is no row."""
        all_rows = np.concatenate([rows for _, rows in self.rows.series])
        is_observed = np.concatenate(
            [pd.notna(np.asarray(values)) for values, _ in self.rows.series]
        )
        row_times = RowTimes(
            series_indices.repeat([len(rows) for _, rows in self.rows.series]),
            self.clock.to_timestamps(self.rows.times)[all_rows],
            is_observed,
        )
        return row_times.select(is_observed) if self.is_wide else row_times

    def extend_policy(
        self, policy: PanelDataPolicy, keys: pd.Index, max_timestamp: float = np.inf
    ) -> PanelDataPolicy:
        """Return the policy of a result with ``keys``, after these rows up to ``max_timestamp``."""
        rows = self.get_row_times(keys.get_indexer(self.keys))
        # Rows that were read as repeats are not added up by a later ties="sum".
        tie_error = "" if self.ties == "repeats" else policy.tie_error or self._tie_error
        policy = policy._replace(
            absent=self.absent or "missing", ties=self.ties, tie_error=tie_error
        )
        return policy.add_rows(keys, rows.select(rows.timestamps <= max_timestamp), self.ended)

    def create_policy(self) -> PanelDataPolicy:
        """Return the policy of a result that is fitted to this panel."""
        return self.extend_policy(PanelDataPolicy(ended=None), self.keys)

    def apply_policy(self, policy: PanelDataPolicy, keys: pd.Index, clock: Clock) -> Panel:
        """Return these rows as a result reads them, without zeros: see `insert_later_zeros`.

        A keyword that was passed to this panel replaces the result's. None is inferred again.
        """
        panel = self._copy_original()
        panel.clock = clock
        panel.rows = panel.rows._replace(times=clock.convert_times(panel.rows.times))
        panel._last_time = clock.convert_times([panel._last_time])[0]
        panel.keys = convert_keys(self.keys, keys)
        panel.ended = self.ended
        if isinstance(self.ended, list) and self.ended:
            ended = pd.Index(self.ended)
            if ended.nlevels == keys.nlevels:
                panel.ended = convert_keys(ended.set_names(self.keys.names), keys).tolist()
        panel.absent = panel.absent or policy.absent  # type: ignore[assignment]
        panel.ties = panel.ties or policy.ties  # type: ignore[assignment]
        panel._resolve_ties()
        return panel

    def insert_later_zeros(
        self, active_keys: pd.Index, last_time: Any, spacing: Any, max_timestamp: float = np.inf
    ) -> Panel:
        """Return the panel with the zeros after ``last_time``, the end of a result's data.

        ``active_keys`` get zeros even if they have no row here. None is after ``max_timestamp``.
        """
        times = self.times.union(pd.Index([self._last_time]))
        later_times = times[
            (times > last_time) & (self.clock.to_timestamps(times) <= max_timestamp)
        ]
        if len(later_times) and spacing is not None:
            steps = get_steps_between(last_time, later_times[-1], self.clock, spacing)
            if self.times[self.times.isin(later_times)].isin(steps).all():
                later_times = steps
        panel = copy.copy(self)
        absent_keys = active_keys[~active_keys.isin(self.keys)]
        panel.keys = self.keys.append(absent_keys).set_names(self.keys.names)
        empty_series = [(np.empty(0), np.empty(0, int))] * len(absent_keys)
        panel.rows = self.rows._replace(series=self.rows.series + empty_series)
        times = self.times.union(later_times).rename(self.rows.times.name)
        first_later = int(times.searchsorted(last_time, "right"))
        # A new or revived series has zeros from its first row.
        first_indices = [
            first_later
            if is_active
            else max(first_later, times.get_loc(self.rows.times[rows].min()))
            for is_active, (_, rows) in zip(
                panel.keys.isin(active_keys), panel.rows.series, strict=True
            )
        ]
        panel._insert_zeros(
            times, first_indices, int(np.sum(self.clock.to_timestamps(times) <= max_timestamp))
        )
        return panel

    @property
    def times(self) -> pd.Index:
        """The distinct times, in order."""
        return self.rows.times.unique().sort_values()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, key: Any) -> pd.Series:
        """Return one series."""
        values, rows = self.rows.series[find_key_index(self.keys, key)]
        return pd.Series(to_numbers(values, "y"), self.rows.times[rows], name=self.name or key)

    def __repr__(self) -> str:
        return f"<Panel of {len(self):,} series by {', '.join(map(str, self.keys.names))}>"

    @property
    def covariates(self) -> pd.DataFrame:
        """The columns that can be used as covariates or observation inputs."""
        return self.rows.frame.iloc[:, :0] if self.is_wide else self.rows.frame

    def get_groupings(self) -> list[Array]:
        """Return each row's timestamp and series index, after zeros have been inserted."""
        series_indices = np.arange(len(self)).repeat([len(rows) for _, rows in self.rows.series])
        return [self.clock.to_timestamps(self.rows.times), series_indices]

    def without_optional_covariates(self) -> Panel:
        """Return the panel with no covariates but those that ``covariates=`` named."""
        panel = copy.copy(self)
        panel._original = copy.copy(self._original)
        panel.covariate_names = self.covariate_names or ()
        panel._original.covariate_names = panel.covariate_names
        return panel

    @property
    def longest_series_times(self) -> pd.Index:
        """The times of the series that has the most, as periods if the frame had those."""
        times: Any = self.rows.times[max((rows for _, rows in self.rows.series), key=len)]
        return times if self._period_freq is None else times.to_period(self._period_freq)

    def truncate_after(self, time: Any) -> Panel:
        """Return the panel as it was at a time. Nothing in it depends on a later row.

        Series that start later are left out. One named in ``ended`` has ended only if it was
        already silent for longer than it had ever been.
        """
        truncated = self._copy_original()
        is_past = np.asarray(truncated.rows.times <= time)
        timestamps = self.clock.to_timestamps(truncated.rows.times)[is_past]
        past = truncated.rows.select(is_past)
        observed_timestamps = [
            timestamps[rows[pd.notna(np.asarray(values))]] for values, rows in past.series
        ]
        started = [index for index, observed in enumerate(observed_timestamps) if len(observed)]
        if not started:
            raise ValueError(f"No series has an observation by {time}. Use a later time.")
        last_timestamp = max(observed_timestamps[index].max() for index in started)
        truncated.keys = truncated.keys[started]
        truncated.rows = past._replace(series=[past.series[index] for index in started])
        truncated._last_time = min(time, truncated._last_time)
        stopped_keys = self.keys[
            [
                index
                for index in started
                if has_stopped_by(observed_timestamps[index], last_timestamp)
            ]
        ]
        if isinstance(self.ended, list):
            truncated.ended = stopped_keys[stopped_keys.isin(self.ended)].tolist()
        truncated._original = copy.copy(truncated)
        truncated._resolve_ties()
        truncated._resolve_absent_rows()
        if self.ended is True and truncated.absent != "zero":
            truncated.ended = stopped_keys.tolist()
        return truncated


def as_panel(y: Any, ties: Any = None) -> Any:
    """Return a table with ``unique_id``, ``ds`` and ``y`` as a `Panel`; otherwise `to_pandas`."""
    frame = to_pandas(y)
    is_long = isinstance(frame, pd.DataFrame) and set(_NIXTLA_COLUMNS) <= set(frame.columns)
    return Panel(frame, ties=ties) if is_long else frame
