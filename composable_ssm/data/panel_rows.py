"""The rows of a panel, and the operations that merge, insert and drop them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import _limits
from .._types import Array
from .columns import to_numbers


class PanelRows(NamedTuple):
    """The rows of all series. In a wide frame, the series have the same rows."""

    frame: pd.DataFrame
    times: pd.Index  # of each row of ``frame``
    series: list[tuple[Any, Array]]  # each series' values, and their row indices in ``frame``
    is_inserted: Array | None = None  # by row, if zeros have been inserted

    def sum_groups(self, groups: Array, summed_columns: Iterable[Hashable]) -> PanelRows:
        """Keep the first row of each group, with the sums of its values and ``summed_columns``."""
        first_rows = np.unique(groups, return_index=True)[1]
        frame = self.frame.copy()
        for name in summed_columns:
            frame[name] = frame[name].groupby(groups).transform("sum")
        series = []
        for values, rows in self.series:
            sums = pd.Series(to_numbers(values, "y")).groupby(groups[rows]).sum(min_count=1)
            series.append((sums.to_numpy(), first_rows[sums.index]))
        return self._replace(frame=frame, series=series)

    def insert_zeros(
        self,
        times: pd.Index,
        first_indices: Sequence[int],
        stop_index: int,
        has_ended: Sequence[bool],
        *,
        replace_nan: bool,
    ) -> PanelRows:
        """Give each series a zero at those of ``times`` that it lacks.

        The range is from its entry in ``first_indices`` up to ``stop_index``, exclusive.
        A series that ``has_ended`` gets none after its last row.
        """
        _limits.enforce_limit(
            len(times) * len(self.series), _limits.MAX_TIMES, "rows", "Round the times to a grid."
        )
        row_time_indices = times.get_indexer(self.times)
        source_rows = []
        time_indices = []
        series = []
        row_count = 0
        for is_ended, first, (values, rows) in zip(
            has_ended, first_indices, self.series, strict=True
        ):
            values = to_numbers(values, "y")
            if replace_nan:
                rows = rows[~np.isnan(values)]
                values = values[~np.isnan(values)]
            present = row_time_indices[rows]
            stop = present.max(initial=-1) + 1 if is_ended else stop_index
            zeros = np.setdiff1d(np.arange(first, stop), present)
            order = np.argsort(np.r_[present, zeros], kind="stable")
            series.append((np.r_[values, 0.0 * zeros][order], row_count + np.arange(len(order))))
            source_rows.append(np.r_[rows, np.full(len(zeros), -1)][order])
            time_indices.append(np.r_[present, zeros][order])
            row_count += len(order)
        return PanelRows(
            self.frame.reset_index(drop=True).reindex(np.concatenate(source_rows)),
            times[np.concatenate(time_indices)],
            series,
            np.concatenate(source_rows) < 0,
        )

    def select(self, mask: Array) -> PanelRows:
        """Return the rows where ``mask`` is true. Zeros must not have been inserted."""
        new_rows = mask.cumsum() - 1
        series = [(values[mask[rows]], new_rows[rows[mask[rows]]]) for values, rows in self.series]
        return PanelRows(self.frame[mask], self.times[mask], series)
