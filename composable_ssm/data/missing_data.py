"""A panel's data policy: the meaning of absent rows and ties, and when each series is active."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..model.record import validate_choice

# A series may have ended once it has had no row for this multiple of the longest time step.
_SILENCE_FACTOR = 4.0
# It starts late if its first row is this multiple of the longest of n time steps after the panel's.
# At random times that has a probability of 2 / n².
_DELAY_FACTOR = 2.0
# Months differ in length by a tenth, so a duration of this fraction of a time step is a whole one.
_STEP_FRACTION = 0.9
_NO_TIMESTAMPS = np.empty(0)


class RowTimes(NamedTuple):
    """The series and the time of each row of a panel, in any order."""

    series_indices: Array
    timestamps: Array
    is_observed: Array

    def select(self, mask: Array) -> RowTimes:
        """Return the rows where ``mask`` is true."""
        return RowTimes(*(column[mask] for column in self))


class PanelDataPolicy(NamedTuple):
    """How a panel's rows are read. A result stores one, and applies it to all later rows."""

    absent: str = "missing"
    ended: Any = False  # as `Panel` takes it
    tie_error: str = ""  # the error message for totals, if `ties` must be specified
    ends: Any = frozendict()  # by series index, the timestamp after which the series is zero
    end_error: str = ""  # the error message for totals, if `ended` must be specified
    ties: str | None = None
    # By series index. They are infinite for a series with no such row.
    first_row_timestamps: Array = _NO_TIMESTAMPS
    last_row_timestamps: Array = _NO_TIMESTAMPS
    last_observed_timestamps: Array = _NO_TIMESTAMPS
    max_time_step: float = 0.0  # between consecutive observations of one series

    def add_rows(self, keys: pd.Index, rows: RowTimes, ended: Any = None) -> PanelDataPolicy:
        """Return the policy after more rows, and any ``ended`` that was specified with them.

        An ended series that has a later observation is active again.
        """
        first_row = _pad_timestamps(self.first_row_timestamps, len(keys), np.inf)
        last_row = _pad_timestamps(self.last_row_timestamps, len(keys), -np.inf)
        last_observed = _pad_timestamps(self.last_observed_timestamps, len(keys), -np.inf)
        np.minimum.at(first_row, rows.series_indices, rows.timestamps)
        np.maximum.at(last_row, rows.series_indices, rows.timestamps)
        is_new = rows.is_observed & (rows.timestamps > last_observed[rows.series_indices])
        series_indices = rows.series_indices[is_new]
        time_step = _get_max_time_step(last_observed, series_indices, rows.timestamps[is_new])
        np.maximum.at(last_observed, series_indices, rows.timestamps[is_new])
        policy = self._replace(
            first_row_timestamps=first_row,
            last_row_timestamps=last_row,
            last_observed_timestamps=last_observed,
            max_time_step=max(self.max_time_step, time_step),
        )
        return policy._resolve_ends(keys, ended)

    def _resolve_ends(self, keys: pd.Index, ended: Any) -> PanelDataPolicy:
        last_observed = self.last_observed_timestamps
        ends = {index: end for index, end in self.ends.items() if last_observed[index] <= end}
        ended_indices: Any = []
        if isinstance(ended, list):
            validate_choice(ended, keys, "ended= names no series", KeyError)
            ended_indices = keys.get_indexer(ended).tolist() if ended else []
        elif ended is False:
            ends = {}
        elif ended is None:
            ended = self.ended
        if ended is True:
            has_stopped = np.isfinite(last_observed) & (last_observed < last_observed.max())
            ended_indices = np.flatnonzero(has_stopped).tolist()
        ends |= {index: float(last_observed[index]) for index in ended_indices}
        if isinstance(ended, list):
            ended = keys[sorted(ends)].tolist()
        policy = self._replace(ended=ended, ends=ends, end_error="")
        silent_indices = policy._find_silent_series()
        if not len(silent_indices):
            return policy
        return policy._replace(
            end_error=f"{len(silent_indices)} series, such as "
            f"{keys[silent_indices].tolist()[0]!r}, stop long before the rest. Pass Panel "
            "ended=True, or their keys, if they have stopped for good; or ended=False if their "
            "observations are only missing."
        )

    def _find_silent_series(self) -> Array:
        """Return the indices of the series for which the rows cannot tell ended from missing."""
        if self.ended is not None or not self.max_time_step:
            return np.empty(0, int)
        silence = self.last_observed_timestamps.max() - self.last_row_timestamps
        is_silent = silence > _SILENCE_FACTOR * self.max_time_step
        is_silent[list(self.ends)] = False
        return np.flatnonzero(is_silent & np.isfinite(self.last_observed_timestamps))

    def validate_totals(self, timestamps: Array) -> None:
        """Raise if the totals at ``timestamps`` depend on a keyword that was not specified."""
        message = self.tie_error
        if self.end_error and not message:
            last_timestamps = self.last_row_timestamps[self._find_silent_series()]
            if not len(last_timestamps) or (timestamps > last_timestamps.min()).any():
                message = self.end_error
        if message:
            raise ValueError(f"These series cannot be added up yet. {message}")

    def get_ends(self, series_indices: Sequence[int]) -> dict[int, float]:
        """Return ``ends``, keyed by position in ``series_indices``."""
        positions = enumerate(series_indices)
        return {position: self.ends[index] for position, index in positions if index in self.ends}

    def get_starts(self, series_indices: Sequence[int]) -> dict[int, float]:
        """Return the timestamp before which a series is in no total, keyed as in `get_ends`."""
        if not len(self.first_row_timestamps):
            return {}
        starts = np.minimum(self.first_row_timestamps, self.last_observed_timestamps.max())
        delays = starts[list(series_indices)] - starts.min()
        is_late = (delays > 0) & (delays >= _DELAY_FACTOR * _STEP_FRACTION * self.max_time_step)
        positions = np.flatnonzero(is_late).tolist()
        return {position: float(starts[series_indices[position]]) for position in positions}


def has_stopped_by(observed_timestamps: Array, timestamp: float) -> bool:
    """Return whether a series' gap at ``timestamp`` is longer than any of its earlier gaps."""
    silence = timestamp - observed_timestamps.max()
    max_time_step = np.diff(np.sort(observed_timestamps)).max(initial=0.0)
    return bool(silence > 0 and silence >= _STEP_FRACTION * max_time_step)


def _pad_timestamps(timestamps: Array, size: int, fill_value: float) -> Array:
    return np.concatenate([timestamps, np.full(size - len(timestamps), fill_value)])


def _get_max_time_step(
    previous_timestamps: Array, series_indices: Array, timestamps: Array
) -> float:
    """Return the longest step within a series, counting that from its ``previous_timestamps``."""
    continued_indices = np.flatnonzero(np.isfinite(previous_timestamps))
    series_indices = np.concatenate([continued_indices, series_indices])
    timestamps = np.concatenate([previous_timestamps[continued_indices], timestamps])
    order = np.lexsort((timestamps, series_indices))
    return float(np.diff(timestamps[order])[np.diff(series_indices[order]) == 0].max(initial=0.0))
