"""Filtering a batch in segments, so that a relaxed range applies from the next time on."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from .._types import Array
from .outlier_gate import ObservationBatch


class SegmentedBank(Protocol):
    """A `FilterBank` whose families may have inferred ranges."""

    def find_out_of_range(self, batch: ObservationBatch) -> Array:
        """Return a mask of the rows whose value contradicts an inferred range."""

    def run_segment(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, Self]:
        """Filter ``batch`` under the current ranges, then relax those that it contradicts."""


def run_segments[B: SegmentedBank](
    bank: B, batch: ObservationBatch, quantile_levels: Sequence[float]
) -> tuple[Array, B]:
    """Filter ``batch``, with the same result however the rows are split into batches."""
    tables = []
    while True:
        timestamps = batch.rows.timestamps
        last_timestamp = timestamps[bank.find_out_of_range(batch)].min(initial=np.inf)
        stop = int(np.searchsorted(timestamps, last_timestamp, "right"))
        table, bank = bank.run_segment(batch.take_rows(slice(stop)), quantile_levels)
        tables.append(table)
        if stop == len(timestamps):
            return np.vstack(tables), bank
        batch = batch.take_rows(slice(stop, None))
