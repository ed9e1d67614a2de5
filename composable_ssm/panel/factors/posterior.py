"""The posterior of series with shared factors, by the cheapest exact method if there is one."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from ..._caching import TransientCache
from ..._random import create_generator
from ..._types import Array
from ...data.time_points import TimePoints
from ...inference.base import GaussianMixture, Queries, SharedDraws
from ...inference.bound_model import BoundModel
from ...inference.kalman.smoothing import Readout
from . import joint_state
from .joint_smoother import JointSmoother
from .node_solution import NodeSolution
from .nodes import FactorNodes
from .solver import is_dense_solvable, solve_nodes
from .system import FactorSystem

# Draws behind the variances of an iterative solution, which are then accurate to about 10%.
_DRAW_COUNT = 200


@dataclass(eq=False)
class FactorPosterior(TransientCache):
    """The `CrossSeriesPosterior` of a fitted panel, at any times, past or future.

    Draws and iterative variances depend on the whole set of nodes. So a solution is reused only
    for exactly the same nodes, or by the copy that `prepare_queries` returns.
    """

    factor_system: FactorSystem
    seed: int
    # Whether every series' states may be initialized at the panel's first time, as a joint state
    # requires.
    allow_joint_state: bool
    _prepared: NodeSolution | None = field(default=None, init=False)

    @property
    def term_count(self) -> int:
        """The number of panel terms."""
        return len(self.factor_system.factors)

    def get_bound_model(self, series_index: int) -> BoundModel:
        """Return a series' model without the panel terms."""
        return self.factor_system.bound_models[series_index]

    @cached_property
    def _cache(self) -> dict[int, NodeSolution]:
        """The latest solution by its draw count. Copies from `prepare_queries` share this cache."""
        return {}

    @cached_property
    def _joint_smoother(self) -> JointSmoother | None:
        """The smoother of the joint state, or None if the node solver is used."""
        factor_system = self.factor_system
        all_indices = range(len(factor_system.models))
        if (
            is_dense_solvable(2 * FactorNodes(factor_system, {}).node_count)
            or not self.allow_joint_state
            or joint_state.count_joint_states(factor_system, all_indices)
            > joint_state.MAX_JOINT_STATES
        ):
            return None
        return JointSmoother(factor_system)

    def prepare_queries(self, queries: Queries) -> Self:
        """Return a copy that serves all series in ``queries`` from one solution."""
        if self._joint_smoother:
            return self
        solution = self._get_solution(queries)
        prepared = copy.copy(self)
        prepared._prepared = solution
        return prepared

    def _get_solution(self, queries: Queries, draw_count: int = _DRAW_COUNT) -> NodeSolution:
        """Return the prepared solution if it covers ``queries``, or else the one for just those."""
        if self._prepared is not None and self._prepared.nodes.covers_queries(queries):
            return self._prepared
        nodes = FactorNodes(self.factor_system, queries)
        if is_dense_solvable(nodes.node_count):
            draw_count = 0  # a dense solution uses none
        solution = self._cache.get(draw_count)
        if solution is None or not solution.nodes.has_same_timestamps(nodes):
            rng = create_generator(self.seed, "nodes")
            node_posterior = solve_nodes(self.factor_system, nodes, rng, draw_count)
            solution = NodeSolution(self.factor_system, node_posterior)
            self._cache[draw_count] = solution
        return solution

    def compute_loglik(self) -> float | None:
        """Return the exact log-likelihood of the Gaussian (pseudo-)observations, or None."""
        if self._joint_smoother:
            return self._joint_smoother.compute_loglik()
        if not is_dense_solvable(FactorNodes(self.factor_system, {}).node_count):
            return None
        return self._get_solution({}).node_posterior.loglik

    def compute_factor_values(self, *, use_draw: bool) -> list[Array]:
        """Return each series' factor values (rows, links): one posterior draw, or the mean.

        The columns follow `iter_factor_links`, so a `Shared` term has one.
        """
        rng = create_generator(self.seed, "values")
        if self._joint_smoother:
            return self._joint_smoother.compute_factor_values(rng if use_draw else None)
        nodes, mean, deviations, _ = self._get_solution({}, draw_count=int(use_draw)).node_posterior
        if use_draw:
            column_count = deviations.shape[1]
            mean = mean + (
                deviations @ rng.standard_normal(column_count) / column_count**0.5
                if column_count > 1
                else deviations[:, 0]
            )
        return [
            np.column_stack(
                [
                    mean[node_indices]
                    for _, node_indices, _ in nodes.iter_node_indices(i, rows.timestamps)
                ]
            )
            for i, rows in enumerate(self.factor_system.rows)
        ]

    def compute_marginals(
        self, series_index: int, rows: TimePoints, readout: Readout, term_weights: Array
    ) -> GaussianMixture:
        """Return the marginals of a series' ``readout`` plus its weighted panel terms."""
        if self._joint_smoother:
            return self._joint_smoother.compute_marginals(series_index, rows, readout, term_weights)
        solution = self._get_solution({series_index: rows})
        mean, variance, deviations = solution.compute_moments(
            series_index, rows, readout, term_weights
        )
        return GaussianMixture.with_equal_weights(
            mean[..., None], variance + (deviations**2).mean(axis=2)
        )

    def compute_total_variance(self, queries: Queries) -> Array | None:
        """Return the variance of the sum of the series' signals, or None if it requires draws."""
        if self._joint_smoother:
            return None
        variance = np.zeros(1)
        deviations = np.zeros(1)
        for series_index, rows in queries.items():
            solution = self._get_solution({series_index: rows})
            moments = solution.compute_signal_moments(series_index, rows)
            variance = variance + moments.variance[:, 0]
            deviations = deviations + moments.deviations[:, 0]
        return variance + np.mean(np.square(deviations), axis=1)

    def draw_shared(
        self, queries: Queries, draw_count: int, rng: np.random.Generator
    ) -> SharedDraws:
        """Return the part of ``draw_count`` joint draws that is common to the series."""
        if self._joint_smoother:
            return self._joint_smoother.draw_shared(queries, draw_count, rng)
        return self._get_solution(queries).draw_shared(draw_count, rng)
