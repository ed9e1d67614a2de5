"""Each series' distribution, given the posterior of the factors at their nodes."""

from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...inference.kalman.posterior import SmoothedPosterior
from ...inference.kalman.smoothing import Moments, Readout
from .solver import NodePosterior
from .system import FactorSystem


class ConditionalMoments(NamedTuple):
    """A readout is mean + deviations @ z + e, where z is common to all series, and e is not."""

    mean: Array  # (rows, readouts)
    variance: Array  # of e, which is the variance given the factors
    deviations: Array  # (rows, readouts, columns); z has variance 1 / columns


class NodeSolution:
    """A `NodePosterior`, and the series' posteriors given its mean and each deviation from it.

    A series' conditional mean is affine in the factors, so those columns describe every draw.
    """

    def __init__(self, factor_system: FactorSystem, node_posterior: NodePosterior) -> None:
        self.factor_system = factor_system
        self.node_posterior = node_posterior
        self.nodes, mean, deviations, _ = node_posterior
        # Column 0 is the mean, and each other column the mean plus one deviation.
        self.columns = mean[:, None] + np.pad(deviations, ((0, 0), (1, 0)))
        self._final_states: dict[int, Moments] = {}

    def condition_series(self, series_index: int, query: TimePoints) -> SmoothedPosterior:
        """Return the posterior of a series' states at ``query``, given each of `columns`."""
        rows = self.factor_system.rows[series_index]

        def condition_on_columns() -> SmoothedPosterior:
            signal = self.nodes.compute_signal(self.columns, series_index, rows.timestamps)
            return self.factor_system.condition_on_factors(series_index, signal)

        if (query.timestamps < rows.timestamps[-1]).any():
            return condition_on_columns()
        # A forecast needs only the final state, so one filter pass serves its moments and draws.
        if series_index not in self._final_states:
            self._final_states[series_index] = condition_on_columns().final_states[0]
        return SmoothedPosterior.from_states(
            self.factor_system.bound_models[series_index],
            rows.timestamps[-1],
            rows.unit,
            [self._final_states[series_index]],
        )

    def compute_moments(
        self, series_index: int, query: TimePoints, readout: Readout, term_weights: Array
    ) -> ConditionalMoments:
        """Return the moments of a series' ``readout`` plus its weighted panel terms."""
        conditional = self.condition_series(series_index, query)
        means, variance, *_ = conditional.compute_readout(query, readout)
        links = self.nodes.iter_node_indices(series_index, query.timestamps)
        for term_index, node_indices, loading in links:
            means += loading * term_weights[:, term_index, None] * self.columns[node_indices, None]
        return ConditionalMoments(means[..., 0], variance[..., 0], means[..., 1:] - means[..., :1])

    def compute_signal_moments(self, series_index: int, query: TimePoints) -> ConditionalMoments:
        """Return the moments of a series' signal, which includes every panel term."""
        readout = self.factor_system.bound_models[series_index].get_readout("signal")
        term_weights = np.ones((1, len(self.factor_system.factors)))
        return self.compute_moments(series_index, query, readout, term_weights)

    def draw_shared(self, draw_count: int, rng: np.random.Generator) -> NodeDraws:
        """Return ``draw_count`` draws of the factors."""
        column_count = self.node_posterior.deviations.shape[1]
        return NodeDraws(self, rng.standard_normal((column_count, draw_count)) / column_count**0.5)


class NodeDraws(NamedTuple):
    """The `SharedDraws` of a node solution: the weights of its deviations in each draw."""

    solution: NodeSolution
    weights: Array  # (deviations, draws)

    def draw_series_signal(
        self,
        series_index: int,
        rows: TimePoints,
        draw_indices: Array,
        rng: np.random.Generator,
        *,
        with_shared_part: bool,
    ) -> tuple[Array, Array]:
        """See `SharedDraws`. The shared part is the signal's mean given the factors."""
        solution = self.solution
        moments = solution.compute_signal_moments(series_index, rows)
        shifts = (moments.deviations[:, 0] @ self.weights)[:, draw_indices]
        # Draw the series' states given the factors' mean, which is column 0, and then shift them.
        conditional = solution.condition_series(series_index, rows)
        draws = conditional.draw_from_components(rows, np.zeros_like(draw_indices), rng)
        factor_mean = solution.nodes.compute_signal(
            solution.columns[:, :1], series_index, rows.timestamps
        )
        return draws.signal + factor_mean + shifts, moments.mean + shifts
