"""The values that a covariate takes inside each row's interval."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import Array


def expand_ranges(starts: Array, counts: Array) -> Array:
    """Return ``range(start, start + count)`` for each pair, concatenated."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


class CovariatePath(NamedTuple):
    """A step function for each row, stored as a ragged array of segments.

    A row's first segment starts at its timestamp. Each value holds until the row's next segment,
    or the end of its interval.
    """

    segment_counts: Array  # (rows,), each at least 1
    timestamps: Array  # (segments,)
    values: Array  # (segments,)

    @classmethod
    def from_constants(cls, timestamps: Array, values: Array) -> CovariatePath:
        """Return a path with one segment for each row."""
        return cls(np.ones(len(timestamps), np.intp), timestamps, values)

    @classmethod
    def concatenate(cls, paths: Sequence[CovariatePath]) -> CovariatePath:
        """Join the rows of several paths."""
        return cls(*map(np.concatenate, zip(*paths, strict=True)))

    @property
    def first_segments(self) -> Array:
        """The index of each row's first segment."""
        return self.segment_counts.cumsum() - self.segment_counts

    def take(self, where: Any) -> CovariatePath:
        """Select rows."""
        counts = self.segment_counts[where]
        segments = expand_ranges(self.first_segments[where], counts)
        return CovariatePath(counts, self.timestamps[segments], self.values[segments])

    def compute_means(self, ends: Array) -> Array:
        """Return each row's time-weighted mean, up to its timestamp in ``ends``."""
        first = self.first_segments
        segment_ends = np.roll(self.timestamps, -1)
        segment_ends[first + self.segment_counts - 1] = ends
        # Deviations from the first value keep a constant row exact, also at zero width.
        deviations = self.values - self.values[first].repeat(self.segment_counts)
        integrals = np.add.reduceat(deviations * (segment_ends - self.timestamps), first)
        widths = ends - self.timestamps[first]
        return self.values[first] + integrals / np.where(widths > 0, widths, 1.0)

    def get_values(self, timestamps: Array) -> Array:
        """Return the value at each timestamp. The rows must be sorted and must not overlap."""
        return self.values[(np.searchsorted(self.timestamps, timestamps, "right") - 1).clip(0)]
