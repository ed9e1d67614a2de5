"""Estimation tasks that a worker runs on a batch of series. A single series is a batch of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..inference.approximate.sites import Sites
from ..inference.bound_model import BoundModel
from ..inference.kalman import kalman
from ..inference.options import Method
from ..inference.system.arrays import System
from ..inference.system.noise_multipliers import NoiseMultipliers
from ..model.base import Model
from ..model.components.factor_loading import get_factor_column
from ..model.parameter_roles import ROLES, DefaultPrior
from ..model.parameter_space import ParameterSpace
from . import whittle
from .dispatch import build_log_posterior, select_search
from .log_posterior import LogPosterior
from .objective import Objective
from .problem import SeriesProblem
from .search import Estimator, OptimizerOptions
from .uncertainty import ParameterPoints, build_parameter_points
from .validation import compute_predictive_score

# Finite-difference step for curvatures, in the optimizer's standardized units.
_FD_STEP = 0.01
# Rows × states² from which an exact gradient takes over 2 ms.
_EXPENSIVE_GRADIENT_WORK = 1.5e6


@dataclass
class SeriesBatch:
    """Series with one model, in which each shared factor is a `FactorLoading`."""

    model: Model
    method: Method | None
    data: Sequence[tuple[TimePoints, Array]]
    priors: Sequence[Model] = ()  # per-series models with priors, from an earlier fit

    @cached_property
    def problems(self) -> list[SeriesProblem]:
        """Each series' problem, with ``priors`` or else default priors from its own data."""
        if self.priors:
            return [
                SeriesProblem.from_model(m, *data)
                for m, data in zip(self.priors, self.data, strict=True)
            ]
        model = self.model
        problems = []
        for rows, y in self.data:
            if self.uses_bent_link:
                model = self.model.with_family(
                    self.model.family.bind_inputs(**rows.observation_inputs).fit_link_threshold(y)
                )
            problems.append(SeriesProblem.from_model(model, rows, y))
        return problems

    @cached_property
    def uses_bent_link(self) -> bool:
        """Whether the default log link becomes `BentLog`: only if some parameter is estimated."""
        return self.model.family.supports_bent_link and len(ParameterSpace(self.model)) > 0

    @cached_property
    def posterior(self) -> LogPosterior:
        """The batched log posterior of the series."""
        return build_log_posterior(self.problems, self.problems[0].select_engine(self.method))

    @property
    def is_gradient_expensive(self) -> bool:
        """Whether the exact gradient is expensive and the series is long enough for Whittle's."""
        rows = self.data[0][0]
        state_count = self.posterior.layout.state_count
        return len(
            rows.timestamps
        ) * state_count**2 > _EXPENSIVE_GRADIENT_WORK and whittle.has_many_periods(self.model, rows)

    def supports_whittle(self) -> bool:
        """Return whether the Whittle likelihood can replace the exact likelihood."""
        return whittle.supports_whittle(self.posterior)


class EstimationTask(NamedTuple):
    """Per-series inputs of one round. Vectors are unconstrained, (series, coordinates)."""

    start: Array | None = None
    covariance: Array | None = None
    # The mean and sd of each coordinate's prior; NaN keeps the series' own.
    prior: tuple[Array, Array] | None = None
    fixed: Mapping[str, Array] = frozendict()
    columns: Mapping[str, Sequence[Array]] = frozendict()
    estimator: Estimator = "map"
    optimizer_options: OptimizerOptions | None = None  # None skips optimization
    # Whether to use the engine's last likelihood approximation instead of its first.
    use_final_approximation: bool = False
    # What to compute at the optimum: the sites, the curvature, and the score and information for
    # the means of the pooled states.
    compute_sites: bool = True
    compute_curvature: bool = False
    pooled_states: Sequence[int] = ()

    def take_series(self, indices: Array) -> EstimationTask:
        """Return the task for the series at ``indices``."""
        return self._replace(
            start=None if self.start is None else self.start[indices],
            covariance=None if self.covariance is None else self.covariance[indices],
            prior=self.prior and (self.prior[0][indices], self.prior[1][indices]),
            fixed={name: values[indices] for name, values in self.fixed.items()},
            columns={name: [values[i] for i in indices] for name, values in self.columns.items()},
        )


class BatchEstimates(NamedTuple):
    """Per-series results of one round.

    ``gradient`` and ``curvature`` are those of the log-likelihood, in the unconstrained ``vector``.
    """

    vector: Array
    covariance: Array  # in the optimizer's standardized units
    value: Array  # not finite if the likelihood is zero
    converged: Array
    trace: list[Array]
    gradient: Array
    curvature: Array
    # The log-likelihood's gradient and negative Hessian in the pooled states' prior means.
    score: Array
    information: Array
    sites: list[tuple[Array, Array] | None]
    noise_multipliers: list[NoiseMultipliers | None]


def _build_posterior(batch: SeriesBatch, task: EstimationTask) -> LogPosterior:
    return batch.posterior.apply_overrides(task.prior, task.fixed, task.columns)


def evaluate_batch(batch: SeriesBatch, task: EstimationTask) -> tuple[Array, Array]:
    """Return each series' log-likelihood and its gradient at ``task.start``."""
    posterior = _build_posterior(batch, task)
    all_indices = np.arange(len(batch.data))
    assert task.start is not None
    points = posterior.to_points(task.start, all_indices)
    value, gradient, _ = posterior.approximate_near(points).compute_log_likelihood(
        points, all_indices, gradient=True
    )
    return value, gradient / posterior.unit


def fit_batch(batch: SeriesBatch, task: EstimationTask) -> BatchEstimates:
    """Optimize each series' parameters, and compute the quantities that ``task`` requests."""
    posterior = _build_posterior(batch, task)
    all_indices = np.arange(len(batch.data))
    start = None if task.start is None else posterior.to_points(task.start, all_indices)
    (point, value, covariance, converged), sites, trace = select_search(posterior)(
        posterior,
        task.estimator,
        task.optimizer_options,
        start,
        task.covariance,
        refine=task.use_final_approximation,
    )
    gradient = np.zeros(point.shape)
    curvature = np.zeros(covariance.shape)
    if task.compute_curvature and point.size:
        likelihood = Objective(
            posterior.approximate_near(point), all_indices, use_priors=False, sites=sites
        )
        compute_gradient = _build_drift_averaged_gradient(likelihood, point)
        gradient = compute_gradient(point)
        for index, perturbation in enumerate(_FD_STEP * np.eye(point.shape[1])):
            curvature[:, index] = (gradient - compute_gradient(point + perturbation)) / _FD_STEP
        units = posterior.unit[:, None] * posterior.unit[..., None]
        sites = likelihood.sites
        curvature = (curvature + curvature.mT) / 2 / units
    score = np.zeros((len(point), 0))
    information = np.zeros((len(point), 0, 0))
    pseudo_observations: list[tuple[Array, Array] | None] = [None] * len(point)
    noise_multipliers: Sequence[NoiseMultipliers | None] = [None] * len(point)
    if task.compute_sites:
        posterior, noise_multipliers = posterior.fix_noise_multipliers(point)
        with np.errstate(all="ignore"):
            system, value, targets, noise = _compute_pseudo_observations(
                posterior, point, sites, task
            )
            if task.pooled_states:
                score, information = _compute_effect_statistics(
                    system, targets, noise, list(task.pooled_states)
                )
        targets = targets + posterior.level
        pseudo_observations = [
            (targets[i, : len(y)], noise[i, : len(y)]) for i, (_, y) in enumerate(batch.data)
        ]
    return BatchEstimates(
        posterior.to_vectors(point, all_indices),
        covariance,
        value,
        converged,
        list(trace.T),
        gradient / posterior.unit,
        curvature,
        score,
        information,
        pseudo_observations,
        list(noise_multipliers),
    )


def _build_drift_averaged_gradient(likelihood: Objective, point: Array) -> Callable[[Array], Array]:
    """Return a function for the log-likelihood's gradient near ``point``, averaged over drifts.

    The log-likelihood is quadratic in a drift, so symmetric sigma points give the exact average.
    """
    posterior = likelihood.posterior
    all_indices = np.arange(len(point))
    steps = []
    for index, parameter in enumerate(posterior.space.coordinates):
        if parameter.role is ROLES["slope"]:
            axis = np.eye(point.shape[1])[index]
            base_gradient, perturbed_gradient = (
                likelihood(point + h * axis, all_indices)[1][:, index] for h in (0, _FD_STEP)
            )
            precision = (
                np.fmax((base_gradient - perturbed_gradient) / _FD_STEP, 0)
                + posterior.prior_sd[:, index] ** -2
            )
            steps.append(np.outer(precision**-0.5, axis))
    shifts = [sign * len(steps) ** 0.5 * step for step in steps for sign in (1, -1)] or [0.0]
    return lambda points: np.mean(
        [likelihood(points + shift, all_indices)[1] for shift in shifts], axis=0
    )


def _compute_pseudo_observations(
    posterior: LogPosterior, point: Array, start: Sites | None, task: EstimationTask
) -> tuple[System, Array, Array, Array]:
    """Return the system, log-likelihoods, Gaussian pseudo-observations and their variances."""
    assembly, (family,), y = posterior.build_systems(point, np.arange(len(point)))
    approximate = posterior.likelihood.approximations[-1 if task.use_final_approximation else 0]
    likelihood = approximate(assembly.system, family, y, None, start)
    if (sites := likelihood.sites) is not None and (
        task.columns or not task.use_final_approximation
    ):
        # A site with a gradient but no curvature favors unbounded variance, so floor the curvature
        # to keep each pseudo-observation near its observation.
        max_distance = np.abs(family.estimate_initial_signal(y) - sites.center)
        max_distance += (
            0.0 if family.is_location_family else 3 * family.compute_resolution(sites.center)
        )
        curvature = np.fmax(sites.curvature, np.abs(sites.derivative) / max_distance)
        likelihood = likelihood._replace(sites=sites._replace(curvature=curvature))
    return assembly.system, likelihood.value, *likelihood.pseudo_observations


def build_gaussian_system(batch: SeriesBatch, task: EstimationTask) -> tuple[System, Array, Array]:
    """Return the system, pseudo-observations and their variances at ``task.start``.

    Without a start, the parameters are at the centers of their priors.
    """
    posterior = _build_posterior(batch, task)
    vectors = posterior.center if task.start is None else task.start
    point = posterior.to_points(vectors, slice(None))
    posterior = posterior.fix_noise_multipliers(point)[0]
    task = task._replace(use_final_approximation=False)
    system, _, targets, noise = _compute_pseudo_observations(posterior, point, None, task)
    return system, targets, noise


def _compute_effect_statistics(
    system: System, targets: Array, noise: Array, states: list[int]
) -> tuple[Array, Array]:
    """Return the score Z'Σ⁻¹(y - mean) and information Z'Σ⁻¹Z, for the design Z of ``states``."""
    smoothed = kalman.SmoothedSignal(system, targets, noise)
    design = (system.design * system.loading)[..., states]
    solved = np.array(
        [
            smoothed.apply_inverse_covariance(columns, batch_index)
            for batch_index, columns in enumerate(design)
        ]
    )
    return np.vecmat(smoothed.smoothing_error, design), design.mT @ solved


def bind_batch(batch: SeriesBatch, task: EstimationTask) -> list[tuple[Model, Model]]:
    """Return two models per series: one with its priors, and one bound to ``task.start``."""
    assert task.start is not None
    models = []
    in_days = batch.data[0][0].unit != 1
    for index, space in enumerate(batch.posterior.spaces):
        fixed: dict[str, Any] = {
            name: values[index].tolist() if values.shape[1] > 1 else float(values[index, 0])
            for name, values in task.fixed.items()
        }
        priors = [coordinate.prior for coordinate in space.coordinates]
        if task.prior is not None:
            means = task.prior[0][index]
            sds = task.prior[1][index]
            for i in np.flatnonzero(~np.isnan(sds)):
                interval = space.coordinates[i].interval
                priors[i] = DefaultPrior(
                    float(interval.constrain(means[i])), float(sds[i]), interval
                )
        bound = space.model(
            fixed
            | space.group_by_parameter(space.to_natural_values(task.start[index], days=in_days))
        )
        has_overrides = fixed or task.prior
        models.append(
            (
                space.model(fixed | space.group_by_parameter(priors))
                if has_overrides
                else space.model,
                bound,
            )
        )
    return models


def build_batch_points(batch: SeriesBatch, task: EstimationTask) -> list[ParameterPoints | None]:
    """Return each series' weighted parameter points around ``task.start``."""
    posterior = _build_posterior(batch, task)
    assert task.start is not None
    modes = posterior.to_points(task.start, slice(None))
    return build_parameter_points(posterior, modes, use_priors=task.estimator in ("map", "whittle"))


def score_batch(batch: SeriesBatch, task: EstimationTask) -> list[float]:
    """Return each series' predictive score with the parameters ``task.start``."""
    if task.start is None:
        task = task._replace(start=np.empty((len(batch.data), 0)))
    scores = []
    engine = batch.posterior.engine
    layout = _build_posterior(batch, task).layout
    for index, (_, model) in enumerate(bind_batch(batch, task)):
        rows, y = batch.data[index]
        columns = {get_factor_column(name): values[index] for name, values in task.columns.items()}
        initial_filter = engine.create_base_filter(BoundModel.from_model(model, layout))
        scores.append(
            compute_predictive_score(initial_filter, rows._replace(X=rows.X | columns), y)
        )
    return scores
