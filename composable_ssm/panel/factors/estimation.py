"""Estimation of shared factors' parameters by a composite likelihood over subsets of series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._random import create_generator
from ..._types import Array
from ...data.time_points import TimePoints
from ...estimation.log_posterior import LogPosterior
from ...estimation.mcmc.proposal import MixtureProposal
from ...estimation.mcmc.sampler import Chains
from ...estimation.mcmc.skew import SkewTransform
from ...estimation.optimizer import BatchObjective, compute_curvature, invert_precision, maximize
from ...estimation.priors.defaults import ResolvedModel, fill_defaults
from ...estimation.problem import SeriesProblem
from ...inference.dispatch import select_engine
from ...model.base import Model
from ...model.components.shared import Shared
from ...model.families.gaussian import Gaussian
from ...model.parameter_roles import DataScales
from ...model.tree import sum_leaves
from . import joint_state
from .system import FactorSystem
from .terms import group_series_by_factor

# Budget of rows × states² per likelihood evaluation.
_MAX_WORK = 4e7


class _ObjectiveDensity:
    """Adapts a deterministic objective to the sampler's density interface."""

    is_noisy = False

    def __init__(self, objective: BatchObjective) -> None:
        self.objective = objective

    def evaluate_surrogate(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.objective(points, np.arange(len(points)))
        return np.where(np.isfinite(gradient).all(axis=1), value, -np.inf), np.nan_to_num(gradient)

    def evaluate_log_density(self, points: Array, rng: Any) -> Array:
        return self.evaluate_surrogate(points)[0]

    def adapt_estimator(self, points: Array, rng: Any) -> None:
        """Do nothing: the log density is exact."""


class FactorEstimator:
    """The estimator of all shared factors' parameters, which it holds as one point."""

    def __init__(
        self, factors: dict[str, Shared], scales: DataScales, rows: TimePoints, *, use_priors: bool
    ) -> None:
        self.use_priors = use_priors
        leaves = []
        scales_by_parameter = dict[str, Sequence[DataScales]]()
        for index, factor in enumerate(factors.values()):
            inner = factor.build_inner_model()
            for name, leaf in zip(inner.names, inner.leaves, strict=True):
                leaf_scales = leaf.compute_data_scales(scales._replace(center=0.0), {})
                scales_by_parameter |= {
                    f"term{index}:{name}.{field}": leaf_scales for field in leaf.roles
                }
                values = {
                    field: fill_defaults(value, leaf.roles[field], leaf_scales)
                    for field, value in leaf.values.items()
                }
                leaves.append(leaf.bind(values)._replace(name=f"term{index}:{name}"))
        self.scales = scales_by_parameter
        self.factors = factors
        self.in_days = rows.unit != 1
        # The sum of all factors' leaves, used only for its priors and parameter space.
        self.resolved_model: Model = sum_leaves(leaves).with_family(Gaussian(0.0))
        self.posterior = LogPosterior(
            [
                SeriesProblem(
                    ResolvedModel(self.resolved_model, scales_by_parameter),
                    rows.take_rows(slice(1))._replace(observation_inputs={}),
                    np.zeros(1),
                )
            ],
            select_engine(None, self.resolved_model),
        )
        self.point = np.zeros((1, len(self.posterior.space)))
        self.covariance: Array | None = None

    def build_models(self, point: Array | None = None, *, bound: bool = True) -> list[Model]:
        """Return each factor's inner model: bound to ``point``, or with priors if not ``bound``."""
        vector = self.posterior.to_vectors(self.point[0] if point is None else point, 0)
        leaves = iter(
            (
                self.posterior.space.bind(vector, days=self.in_days)
                if bound
                else self.resolved_model
            ).leaves
        )
        return [
            sum_leaves(
                next(leaves)._replace(name=leaf.name, family=None) for leaf in factor.model.leaves
            )
            for factor in self.factors.values()
        ]

    def _build_objective(
        self, factor_system: FactorSystem, rng: np.random.Generator
    ) -> BatchObjective:
        """Return the log posterior given the series' parameters, with subsets as independent."""
        unbound_factors = [
            term.with_factor_model(model)
            for term, model in zip(
                factor_system.factors, self.build_models(bound=False), strict=True
            )
        ]
        factor_system = replace(factor_system.remove_noise_events(), factors=unbound_factors)
        subset_posteriors = []
        names = self.posterior.space.names
        for series_indices in _sample_subsets(factor_system, rng):
            joint_system = joint_state.build_joint_system(factor_system, series_indices)
            # All factors of a term have the same parameters.
            scales = {
                name: self.scales.get(_strip_factor_index(name), ())
                for name in joint_system.model._parameters
            }
            posterior = LogPosterior(
                [
                    SeriesProblem(
                        ResolvedModel(joint_system.model, scales),
                        joint_system.rows,
                        joint_system.targets,
                    )
                ],
                self.posterior.engine,
                joint_system.layout,
            )
            subset_posteriors.append(
                (
                    posterior,
                    np.array(
                        [names.index(_strip_factor_index(name)) for name in posterior.space.names]
                    ),
                )
            )

        def evaluate_objective(points: Array, problem_indices: Array) -> tuple[Array, Array]:
            series_index = np.zeros(len(points), np.intp)
            value = np.zeros(len(points))
            total_gradient = np.zeros(points.shape)
            if self.use_priors:
                value, total_gradient = self.posterior.log_prior(points, series_index)
            for posterior, coordinate_indices in subset_posteriors:
                loglik, gradient, _ = posterior.compute_log_likelihood(
                    points[:, coordinate_indices], series_index, gradient=True
                )
                value = value + loglik
                np.add.at(total_gradient.T, coordinate_indices, gradient.T)
            return value, total_gradient

        return evaluate_objective

    def optimize_parameters(self, factor_system: FactorSystem, rng: np.random.Generator) -> None:
        """Optimize ``point``, starting from its current value."""
        if self.point.size:
            objective = self._build_objective(factor_system, rng)
            optimum = maximize(
                objective,
                self.point,
                self.posterior.bounds,
                covariance=self.covariance,
                tolerance=0.05,
                max_iterations=12,
            )
            self.point = optimum.point
            self.covariance = optimum.covariance

    def sample_points(self, factor_system: FactorSystem, count: int, seed: int) -> Array:
        """Draw ``count`` points. Evaluations are slow, so chains start at the mode, untuned."""
        if not self.point.size:
            return np.empty((count, 0))
        objective = self._build_objective(factor_system, create_generator(seed, "sets"))
        covariance = invert_precision(compute_curvature(objective, self.point), 2.0)
        chains = Chains(
            _ObjectiveDensity(objective),
            MixtureProposal(
                np.ones(1), self.point, covariance, SkewTransform.build_identity(self.point.size)
            ),
            2,
            create_generator(seed, "shared"),
        )
        chains.points[:] = self.point
        chains.values = chains.density.evaluate_log_density(chains.points, chains.rng)
        return np.concatenate(list(chains.iter_blocks(count // 2 + 3))[3:], axis=1).reshape(
            count, -1
        )


def _strip_factor_index(name: str) -> str:
    parts = name.split(":", 2)
    return f"{parts[0]}:{parts[2]}" if len(parts) == 3 else name


def _sample_subsets(factor_system: FactorSystem, rng: np.random.Generator) -> Sequence[list[int]]:
    """Return all series if their joint state is small, else random subsets that share a factor."""
    all_indices = list(range(len(factor_system.models)))
    lengths = np.array([len(noise) for noise in factor_system.noise])
    state_count = joint_state.count_joint_states(factor_system, all_indices)
    if state_count <= 48 or (
        state_count <= joint_state.MAX_JOINT_STATES and lengths.sum() * state_count**2 < _MAX_WORK
    ):
        return [all_indices]
    subset_size = max(3, 40 * len(all_indices) // state_count)
    subsets: list[list[int]] = []
    work = 0.0
    while work < _MAX_WORK and len(subsets) < min(
        24, len(all_indices) // subset_size * len(factor_system.factors)
    ):
        # Each term in turn supplies a factor, drawn in proportion to its number of series.
        loadings = factor_system.loading_matrices[len(subsets) % len(factor_system.factors)]
        group = group_series_by_factor(loadings)[rng.choice(loadings.indices)]
        subsets.append(
            sorted(rng.choice(group, min(subset_size, len(group)), replace=False).tolist())
        )
        work += (
            lengths[subsets[-1]].sum()
            * joint_state.count_joint_states(factor_system, subsets[-1]) ** 2
        )
    return subsets
