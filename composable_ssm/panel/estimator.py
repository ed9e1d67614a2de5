"""Estimation of any number of series in rounds. A single or unpooled series needs one round.

In each round, every series is optimized given the population distribution and a draw of the shared
factors, which are then updated from the series' estimates. The draw makes this stochastic EM:
fixing the factors at their mean would attribute the series' own noise to them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._random import create_generator, normalize_seed
from .._types import Array
from ..estimation.batch import (
    BatchEstimates,
    EstimationTask,
    bind_batch,
    build_batch_points,
    fit_batch,
    score_batch,
)
from ..estimation.search import ZERO_LIKELIHOOD_MESSAGE, OptimizerOptions
from ..estimation.uncertainty import ParameterPoints
from ..model.base import Model
from .options import EstimatorOptions
from .pooling.complete import optimize_common_vector
from .pooling.initialization import initialize_population
from .pooling.pooling import PopulationModel
from .pooling.population import SHORT_SERIES_LENGTH
from .pooling.short_series import find_short_series, pool_short_series
from .pooling.subsample import expand_estimates, select_subsample
from .problem import PanelProblem
from .shared_factors import AVERAGED_ROUNDS, SharedFactors

# EM rounds for pooling and for shared factors.
_POOLING_ROUNDS = 5
_FACTOR_ROUNDS = 6
# Intermediate rounds use a loose tolerance, since the population is still changing.
_COARSE_OPTIONS = OptimizerOptions(0.01)


class FailedSeriesError(ValueError):
    """The series at ``series_indices`` have zero likelihood."""

    def __init__(self, series_indices: Array) -> None:
        super().__init__(ZERO_LIKELIHOOD_MESSAGE)
        self.series_indices = series_indices


class SeriesFit(NamedTuple):
    """One series' estimates, conditional on the values of any shared factors."""

    priors: Model
    model: Model
    converged: bool
    trace: Array
    sites: tuple[Array, Array] | None = None


def _require_finite(estimates: BatchEstimates, series_indices: Array) -> None:
    """Raise `FailedSeriesError` for those of ``series_indices`` whose likelihood is zero."""
    if not np.isfinite(estimates.value).all():
        raise FailedSeriesError(series_indices[~np.isfinite(estimates.value)])


class PanelEstimator:
    """The estimation of one model on a set of series, for `fit` and for `update`.

    ``factor_groups`` has each series' group code for each shared factor, and ``groupings`` its code
    at each level of the pooling hierarchy.
    """

    def __init__(
        self,
        problem: PanelProblem,
        options: EstimatorOptions,
        factor_groups: Sequence[Array] = (),
        groupings: Sequence[Array] = (),
    ) -> None:
        self.problem = problem
        self.options = options
        self.pooling: PopulationModel | None = None
        self.factors: SharedFactors | None = None
        if options.pool != "none" or problem.shared_leaves:
            is_partial = options.pool == "partial"
            self.pooling, scales = initialize_population(problem, groupings, is_partial=is_partial)
            if problem.shared_leaves:
                sizes = self.pooling.sizes[:, 0]
                use_priors = options.estimator == "map"
                self.factors = SharedFactors(
                    problem, factor_groups, sizes, scales, use_priors=use_priors
                )

    def fit_all_series(self, start: Array | None = None) -> list[SeriesFit]:
        """Fit every series, or raise `FailedSeriesError`.

        ``start`` has initial unconstrained vectors (series, coordinates) for an unpooled fit.
        """
        options = self.options
        if not options.compute_sites:
            model = self.problem.batches[0].problems[0].resolved.model
            if model.is_bound:  # a single series with nothing to estimate
                self.task = EstimationTask()
                return [SeriesFit(model, model, converged=True, trace=np.empty(0))]
        round_count = self._count_em_rounds()
        if sample_task := self._fit_subsample(round_count):
            round_count = 1
        task_count = (round_count + 1) * (2 if self.factors else 1) + 1
        with options.create_runner(self.problem.batches, task_count) as self.runner:
            if self.pooling and sample_task:
                task = self._run_coefficient_round(self.pooling, sample_task)
            elif self.pooling:
                task = self._run_em_rounds(self.pooling, round_count)
            else:
                task = EstimationTask(
                    start, estimator=options.estimator, compute_sites=options.compute_sites
                )
            task = self._run_final_round(task)
            if short_series_task := self._build_short_series_task(task):
                task = self._run_final_round(short_series_task)
            self.task = task._replace(start=self.estimates.vector)
            models = self._map_batches(bind_batch, self.task)
        estimates = self.estimates
        diagnostics = estimates.converged.tolist(), estimates.trace, estimates.sites
        return [
            SeriesFit(*model_pair, *series_diagnostics)
            for model_pair, *series_diagnostics in zip(models, *diagnostics, strict=True)
        ]

    def compute_sites(self, vectors: Array) -> BatchEstimates:
        """Return each series' sites and noise multipliers at ``vectors``, without optimizing."""
        task = EstimationTask(
            vectors, estimator=self.options.estimator, use_final_approximation=True
        )
        with self.options.create_runner(self.problem.batches, 1) as self.runner:
            return self._run_round(task, None)

    def build_parameter_points(self) -> list[ParameterPoints | None]:
        """Return each series' weighted parameter points, or None where they are not used."""
        if self.factors or self.options.pool == "complete" or self.task.start is None:
            return [None] * len(self.problem.data)
        return self._map_at_estimates(build_batch_points)

    def compute_scores(self) -> Array:
        """Return each series' predictive score, conditional on any shared factors."""
        return np.array(self._map_at_estimates(score_batch))

    def _map_batches(self, function: Any, task: EstimationTask) -> Any:
        return self.problem.map_batches(self.runner, function, task)

    def _map_at_estimates(self, function: Any) -> list[Any]:
        """Run ``function`` on every batch at the final estimates."""
        with self.options.create_runner(self.problem.batches, 1) as self.runner:
            return self._map_batches(function, self.task)

    def _bind_models(self, task: EstimationTask) -> list[Model]:
        """Return each series' model with the parameters ``task.start``."""
        return [bound for _, bound in self._map_batches(bind_batch, task)]

    def _build_short_series_task(self, task: EstimationTask) -> EstimationTask | None:
        """Return the task for one more round, if a pooled panel has short series."""
        is_short = find_short_series(self.problem.row_counts)
        if self.pooling is None or self.options.pool == "none" or not is_short.any():
            return None
        task = task._replace(start=self.estimates.vector, covariance=self.estimates.covariance)
        models = self._bind_models(task)
        return pool_short_series(self.problem, task, models, self.pooling.sizes[:, 0])

    def _count_em_rounds(self) -> int:
        if self.pooling is None:
            return 0
        has_free_parameters = bool(self.pooling.is_pooled.any() or self.pooling.pooled_leaves)
        if self.factors is None:
            # With short series, EM converges slowly.
            is_short = np.median(self.problem.row_counts) < SHORT_SERIES_LENGTH
            return (1 + 2 * is_short) * _POOLING_ROUNDS if has_free_parameters else 0
        has_free_parameters |= bool(
            len(self.pooling.typical_posterior.space) or self.factors.estimator.point.size
        )
        return _FACTOR_ROUNDS if has_free_parameters else 0

    def _run_round(
        self, task: EstimationTask, optimizer_options: OptimizerOptions | None
    ) -> BatchEstimates:
        """Run `fit_batch` on every series; raise `FailedSeriesError` if any likelihood is zero."""
        if self.pooling and self.options.pool == "complete" and optimizer_options:
            start = optimize_common_vector(
                self.problem, self.runner, self.pooling.typical_posterior, task, optimizer_options
            )
            task = task._replace(start=start)
            optimizer_options = None
        self.estimates = BatchEstimates(
            *self._map_batches(fit_batch, task._replace(optimizer_options=optimizer_options))
        )
        _require_finite(self.estimates, np.arange(len(self.problem.data)))
        return self.estimates

    def _update_factors(
        self, task: EstimationTask, round_index: int, *, optimize: bool
    ) -> dict[str, list[Array]]:
        """Return the factors' values at each series' rows: a draw if ``optimize``, else the mean.

        With ``optimize``, the factors' parameters are updated first.
        """
        assert self.factors is not None
        seed = normalize_seed(create_generator(self.options.seed, "round", round_index))
        models = self._bind_models(task)
        if optimize:
            self.factors.optimize_parameters(models, self.estimates, self.options.seed)
        return self.factors.compute_columns(models, self.estimates, seed, use_draw=optimize)

    def _run_em_rounds(self, pooling: PopulationModel, round_count: int) -> EstimationTask:
        """Estimate the population and the shared factors; return the task for the final round."""
        estimator = self.options.estimator
        start = None
        covariance = None
        history = []
        if self.factors:
            low_noise_task = pooling.build_task()._replace(
                start=pooling.build_low_noise_start(), compute_curvature=False
            )
            start = self._run_round(low_noise_task, None).vector
        for round_index in range(round_count):
            task = pooling.build_task()._replace(
                start=start, covariance=covariance, estimator=estimator
            )
            if self.factors:
                task = task._replace(columns=self._update_factors(task, round_index, optimize=True))
            estimates = self._run_round(task, _COARSE_OPTIONS)
            start = estimates.vector
            covariance = estimates.covariance
            history.append(start)
            if self.factors:
                self.factors.update_loadings(pooling.estimate_loadings(estimates).T)
            pooling.update_population(estimates, self.problem.is_varying)
        if self.factors and history:
            start = np.mean(history[-AVERAGED_ROUNDS:], axis=0)
            self.factors.average_loadings()
        return self._build_final_task(pooling, start, covariance)

    def _build_final_task(
        self, pooling: PopulationModel, start: Array | None, covariance: Array | None
    ) -> EstimationTask:
        task = pooling.build_task(is_final=True)
        return EstimationTask(
            start, covariance, task.prior, task.fixed, estimator=self.options.estimator
        )

    def _fit_subsample(self, round_count: int) -> EstimationTask | None:
        """Run a large panel's EM rounds on a subsample; return the task for all series, or None."""
        pooling = self.pooling
        # Shared factors and group effects need every series in every round.
        if not (pooling and round_count) or self.factors or pooling.groupings:
            return None
        if self.options.pool != "partial" or (indices := select_subsample(self.problem)) is None:
            return None
        series_count = len(self.problem.data)
        is_sampled = np.isin(np.arange(series_count), indices)
        data = [self.problem.data[index] for index in indices]
        sample = PanelProblem(self.problem.model, data, self.options.method)
        start = None
        covariance = None
        with self.options.create_runner(sample.batches, round_count) as runner:
            for _ in range(round_count):
                task = (
                    pooling.build_task()
                    .take_series(indices)
                    ._replace(
                        start=start,
                        covariance=covariance,
                        estimator=self.options.estimator,
                        optimizer_options=_COARSE_OPTIONS,
                    )
                )
                estimates = BatchEstimates(*sample.map_batches(runner, fit_batch, task))
                _require_finite(estimates, indices)
                start = estimates.vector
                covariance = estimates.covariance
                pooling.update_population(
                    expand_estimates(estimates, indices, series_count), is_sampled
                )
        task = pooling.build_task()._replace(
            estimator=self.options.estimator, compute_curvature=False
        )
        # A fit that iterates on sites has one start anyway, and the population mean is the best.
        if (
            self.problem.has_reusable_sites
            and task.prior
            and pooling.is_pooled.all()
            and not self.problem.model.has_noise_multipliers
        ):
            typical_covariance = np.tile(estimates.covariance.mean(axis=0), (series_count, 1, 1))
            task = task._replace(start=task.prior[0], covariance=typical_covariance)
        return task

    def _run_coefficient_round(
        self, pooling: PopulationModel, task: EstimationTask
    ) -> EstimationTask:
        """Estimate the population's coefficients from all series; return the final task."""
        if not pooling.pooled_leaves:
            return self._build_final_task(pooling, task.start, task.covariance)
        estimates = self._run_round(task, _COARSE_OPTIONS)
        pooling.update_population(estimates, self.problem.is_varying, update_parameters=False)
        return self._build_final_task(pooling, estimates.vector, estimates.covariance)

    def _run_final_round(self, task: EstimationTask) -> EstimationTask:
        """Run the final optimization or, with shared factors, alternate sites and factor means."""
        task = task._replace(use_final_approximation=True)
        if self.factors is None:
            self._run_round(task, self.options.optimizer)
            return task
        task = task._replace(fixed={**task.fixed, **self.factors.build_fixed_values()})
        # Sites approximate the likelihood of the total signal, so alternating is Newton's method.
        for round_index in range(self.problem.engine.build_likelihood().alternation_count):
            task = task._replace(columns=self._update_factors(task, round_index, optimize=False))
            self._run_round(task, None)
        return task
