"""The times at which the factors are represented. A *node* is one factor at one time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.base import Model
from .system import FactorSystem
from .terms import PanelTerm, group_series_by_factor, iter_factor_links

# A factor with more distinct times than the threshold is thinned to a fixed node count, and each
# time uses its nearest node. Each of its timescales and periods must span the minimum number of
# nodes.
_THINNING_THRESHOLD = 20_000
_THINNED_NODE_COUNT = 1200
_MIN_NODES_PER_TIMESCALE = 20


class FactorChain(NamedTuple):
    """The nodes of one factor, in time order."""

    start: int  # the index of the first node among those of all factors
    rows: TimePoints
    thinned_until: float  # the last thinned timestamp, or -inf


def _can_thin_chain(model: Model, rows: TimePoints, last_timestamp: float) -> bool:
    """Return whether ``rows`` are numerous enough, and ``model`` smooth enough, for thinning."""
    if np.searchsorted(rows.timestamps, last_timestamp) < _THINNING_THRESHOLD:
        return False
    step = (last_timestamp - rows.timestamps[0]) / rows.unit / _THINNED_NODE_COUNT
    durations = (np.min(length) for _, length in model.durations)
    return all(length > _MIN_NODES_PER_TIMESCALE * step for length in durations)


def _build_chain(
    term: PanelTerm, start: int, observed: Sequence[TimePoints], queried: Sequence[TimePoints]
) -> FactorChain:
    """Return one factor's nodes: the distinct times of its series' rows, thinned if numerous."""
    all_rows = [*observed, *queried]
    timestamps, first_indices = np.unique(
        np.concatenate([rows.timestamps for rows in all_rows]), return_index=True
    )
    if timestamps[0] < min(rows.timestamps[0] for rows in observed):
        raise ValueError(
            f"The term {term.name!r} has no values before its group's first "
            "observation. Ask for later times."
        )
    local_times = np.concatenate([rows.local_times for rows in all_rows])[first_indices]
    node_rows = TimePoints(timestamps, observed[0].unit, local_times, {}, {})
    last_timestamp = max(rows.timestamps[-1] for rows in observed)
    if not _can_thin_chain(term.get_factor_model(), node_rows, last_timestamp):
        return FactorChain(start, node_rows, -np.inf)
    regular_indices = np.searchsorted(
        timestamps, np.linspace(timestamps[0], last_timestamp, _THINNED_NODE_COUNT)
    )
    indices = np.union1d(regular_indices, np.flatnonzero(timestamps > last_timestamp))
    return FactorChain(start, node_rows.take_rows(indices), last_timestamp)


class FactorNodes:
    """Every factor's nodes at the observation times of ``factor_system`` and at ``queries``."""

    def __init__(self, factor_system: FactorSystem, queries: Mapping[int, TimePoints]) -> None:
        self.loading_matrices = factor_system.loading_matrices
        self.chains: dict[tuple[int, int], FactorChain] = {}  # by (term index, factor index)
        self.node_count = 0
        for term_index, term in enumerate(factor_system.factors):
            series_by_factor = group_series_by_factor(self.loading_matrices[term_index])
            for factor_index, series_indices in series_by_factor.items():
                chain = _build_chain(
                    term,
                    self.node_count,
                    [factor_system.rows[i] for i in series_indices],
                    [queries[i] for i in series_indices.tolist() if i in queries],
                )
                self.chains[term_index, factor_index] = chain
                self.node_count += len(chain.rows.timestamps)
        self.is_thinned = any(chain.thinned_until > -np.inf for chain in self.chains.values())

    def iter_node_indices(
        self, series_index: int, timestamps: Array
    ) -> Iterator[tuple[int, Array, float]]:
        """Yield (term index, node indices at ``timestamps``, loading) for each link of a series."""
        for link in iter_factor_links(self.loading_matrices, series_index):
            chain = self.chains[link.term_index, link.factor_index]
            node_timestamps = chain.rows.timestamps
            indices = np.searchsorted(node_timestamps, timestamps)
            if self.is_thinned:  # use the nearest node
                indices -= (
                    timestamps - node_timestamps[indices - (indices > 0)]
                    < node_timestamps[indices] - timestamps
                )
            yield link.term_index, chain.start + indices, link.loading

    def covers_queries(self, queries: Mapping[int, TimePoints]) -> bool:
        """Return whether every time in ``queries`` has a node."""
        for series_index, rows in queries.items():
            for link in iter_factor_links(self.loading_matrices, series_index):
                chain = self.chains[link.term_index, link.factor_index]
                node_timestamps = chain.rows.timestamps
                indices = np.searchsorted(node_timestamps[:-1], rows.timestamps)
                is_node = node_timestamps[indices] == rows.timestamps
                is_in_thinned_range = (node_timestamps[0] <= rows.timestamps) & (
                    rows.timestamps <= chain.thinned_until
                )
                if not (is_node | is_in_thinned_range).all():
                    return False
        return True

    def has_same_timestamps(self, other: FactorNodes) -> bool:
        """Return whether ``other``, which is for the same terms and data, has the same nodes."""
        return all(
            np.array_equal(chain.rows.timestamps, other.chains[key].rows.timestamps)
            for key, chain in self.chains.items()
        )

    def compute_signal(self, values: Array, series_index: int, timestamps: Array) -> Array:
        """Return what ``values`` (nodes, columns) add to a series' signal at ``timestamps``."""
        return self.build_design(series_index, timestamps) @ values

    def build_design(self, series_index: int, timestamps: Array) -> sparse.csr_array:
        """Return the (``timestamps``, nodes) weights of the nodes in a series' signal."""
        _, node_indices, loadings = zip(
            *self.iter_node_indices(series_index, timestamps), strict=True
        )
        row_starts = len(loadings) * np.arange(len(timestamps) + 1)
        return sparse.csr_array(
            (np.tile(loadings, len(timestamps)), np.transpose(node_indices).ravel(), row_starts),
            shape=(len(timestamps), self.node_count),
        )
