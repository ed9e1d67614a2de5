"""Resampling of series to one regular time grid, and grouping of correlated series."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import compute_typical_time_step

# Nodes × series beyond which the grid is made coarser.
_MAX_GRID_CELLS = 2e7
# Interpolate between observations at most this many of the series' own time steps apart.
_MAX_INTERPOLATED_STEPS = 1.5
# Series per VAR. The cost of a group is cubic in its size.
_MAX_GROUP_SIZE = 10
# Maximum lead of one series over another, in grid steps, in the cross-correlation search.
MAX_LEAD = 12
# Series whose similarities to all others are held at once, which keeps memory linear.
_SIMILARITY_BLOCK_SIZE = 128


class RegularGrid(NamedTuple):
    """Values of shape (nodes, series) at regular times, with NaN where missing."""

    start: float
    step: float
    values: Array

    @classmethod
    def from_series(cls, series: Sequence[tuple[Array, Array]]) -> RegularGrid:
        """Resample each series' (sorted timestamps, values) to a common grid."""
        steps = np.array(
            [compute_typical_time_step(np.diff(timestamps), 0.2) for timestamps, _ in series]
        )
        first = min(t[0] for t, _ in series)
        last = max(t[-1] for t, _ in series)
        step = max(
            float(np.quantile(steps, 0.5, method="lower")),
            (last - first) * len(series) / _MAX_GRID_CELLS,
        )
        grid = cls(first, step, np.full((round((last - first) / step) + 1, len(series)), np.nan))
        for column, (timestamps, y), series_step in zip(grid.values.T, series, steps, strict=True):
            next_index = np.searchsorted(timestamps, grid.timestamps)
            interval_widths = np.r_[np.inf, np.diff(timestamps), np.inf][next_index]
            column[grid.find_nearest_nodes(timestamps)] = y
            is_interpolated = interval_widths <= _MAX_INTERPOLATED_STEPS * series_step
            column[is_interpolated] = np.interp(grid.timestamps[is_interpolated], timestamps, y)
        return grid

    @property
    def timestamps(self) -> Array:
        """The nodes' times."""
        return self.start + self.step * np.arange(len(self.values))

    def find_nearest_nodes(self, timestamps: Array) -> Array:
        """Return the node index nearest to each timestamp; it may be out of range."""
        return np.rint((timestamps - self.start) / self.step).astype(np.intp)


def interpolate_missing(values: Array) -> Array:
    """Return ``values`` (nodes, series) with each column's NaN linearly interpolated."""
    out = np.zeros(values.shape)
    nodes = np.arange(len(values))
    for column, source in zip(out.T, values.T, strict=True):
        if (is_observed := ~np.isnan(source)).any():
            column[:] = np.interp(nodes, nodes[is_observed], source[is_observed])
    return out


class NeighborGroup(NamedTuple):
    """Correlated series that share one VAR."""

    series_indices: Array
    is_target: Array  # the series that this group imputes
    leads: tuple[int, ...]  # steps by which some run ahead of others


def _compute_normalized_differences(values: Array, lag: int) -> Array:
    changes = values[lag:] - values[:-lag]
    changes = np.nan_to_num(changes).astype(np.float32)
    # Clip outliers, so that they do not dominate the correlations.
    clip_limit = 4 * np.abs(changes).sum(axis=0) / (np.count_nonzero(changes, axis=0) + 1e-9)
    changes = changes.clip(-clip_limit, clip_limit)
    return changes / (np.linalg.norm(changes, axis=0) + 1e-30)


def _compute_cross_correlations(first: Array, second: Array, max_lead: int) -> Array:
    """Return absolute correlations (leads, first's series, second's), with ``second`` ahead."""
    return np.abs([first[lead:].T @ second[: len(second) - lead] for lead in range(max_lead + 1)])


def _find_nearest_series(short_differences: Array, long_differences: Array, max_lead: int) -> Array:
    """Return each series' own index and those of its most similar series, by descending rank."""
    series_count = short_differences.shape[1]
    nearest_parts = []
    for start in range(0, series_count, _SIMILARITY_BLOCK_SIZE):
        block = slice(start, start + _SIMILARITY_BLOCK_SIZE)
        part = short_differences[:, block]
        similarity = np.maximum(
            _compute_cross_correlations(part, short_differences, max_lead).max(axis=0),
            _compute_cross_correlations(short_differences, part, max_lead).max(axis=0).T,
        )
        similarity += np.abs(long_differences[:, block].T @ long_differences)
        np.fill_diagonal(similarity[:, block], np.inf)
        nearest_parts.append(np.argsort(-similarity, kind="stable")[:, :_MAX_GROUP_SIZE].copy())
    return np.vstack(nearest_parts)


def group_correlated_series(values: Array) -> list[NeighborGroup]:
    """Group each series with those most correlated in short- and long-lag differences."""
    series_count = values.shape[1]
    max_lead = min(MAX_LEAD, len(values) // 8)
    short_differences = _compute_normalized_differences(values, 2)
    long_differences = _compute_normalized_differences(values, 1 + min(24, len(values) // 8))
    nearest = _find_nearest_series(short_differences, long_differences, max_lead)
    is_unassigned = np.ones(series_count, bool)
    groups = []
    while is_unassigned.any():
        series_indices = np.sort(nearest[is_unassigned.argmax()])
        is_target = is_unassigned[series_indices] & np.isin(
            nearest[series_indices, :3], series_indices
        ).all(axis=1)
        is_unassigned[series_indices[is_target]] = False
        differences = short_differences[:, series_indices]
        group_correlations = _compute_cross_correlations(differences, differences, max_lead)
        has_clear_lead = group_correlations.max(axis=0) > np.maximum(
            0.3, 1.2 * group_correlations[0]
        )
        groups.append(
            NeighborGroup(
                series_indices,
                is_target,
                tuple(np.unique(group_correlations.argmax(axis=0)[has_clear_lead])),
            )
        )
    return groups
