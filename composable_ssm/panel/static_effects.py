"""Estimation of a model whose static coefficients are outside the state.

Rounds alternate between the other parameters, given the coefficients' posterior mean as an offset,
and the coefficients with their prior variances, given those parameters. The estimates are expanded
to the full model, so predictions carry the coefficients' joint uncertainty.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._types import Array
from ..estimation.batch import EstimationTask
from ..estimation.evidence import CoefficientPosterior, maximize_evidence
from ..estimation.log_posterior import LikelihoodCorrection
from ..estimation.priors.defaults import compute_output_scales, resolve_defaults
from ..estimation.static_block import StaticBlock, compute_gls_statistics
from ..estimation.uncertainty import ParameterPoints
from ..estimation.validation import compute_predictive_score
from ..inference.bound_model import BoundModel
from ..inference.likelihoods import ExactLikelihood
from ..model.components.factor_loading import get_factor_column
from ..model.components.regression import compute_column_scale
from .estimator import FailedSeriesError, PanelEstimator, SeriesFit
from .pooling import population
from .problem import PanelProblem

# Rounds for a single series, and for one candidate of its ensemble. A panel has one.
_MAX_ROUNDS = 12
_APPROXIMATE_ROUNDS = 2
# Rounds stop when one changes the log-likelihood by about this much.
_TOLERANCE = 0.1
# The forward-difference step for the log determinant, in the optimizer's standardized units.
_FD_STEP = 1e-4
# Rows × states² beyond which parameter points would make every prediction slow.
_MAX_POINT_WORK = 4e6


class _Coefficients:
    """The posterior of every series' static coefficients, with the data that determine it."""

    def __init__(
        self, problem: PanelProblem, block: StaticBlock, groupings: Sequence[Array] | None
    ) -> None:
        self.problem = problem
        self.block = block
        self.groupings = groupings
        self.designs = [block.build_design(rows) for rows, _ in problem.data]
        self.mean = np.zeros((len(problem.data), len(block.variance_groups)))
        self.centers, self.signal_sds = self._compute_signal_scales(problem.data)
        self.sizes = np.ones((len(problem.data), 1))
        if groupings is not None and problem.model.family.has_data_units:
            self.sizes[:, 0] = population.estimate_relative_sizes(
                self.centers, self.signal_sds, problem.is_varying
            )
        self.base_mean, self.initial_sd = self._resolve_priors()
        self.leverages = [
            1 + sum(leaf.compute_leverage(rows.X) for leaf in block.leaves.values())
            for rows, _ in problem.data
        ]

    def _compute_signal_scales(self, data: Any) -> Array:
        """Return each series' center and sd on the signal's scale, less any offset."""
        model = self.problem.model
        return np.array([compute_output_scales(model, *series)[0][0][:2] for series in data]).T

    def _resolve_priors(self) -> tuple[Array, Array]:
        """Return the coefficients' prior mean and sd. An sd to estimate gets its initial value."""
        model = resolve_defaults(self.problem.model, *self.problem.conditional_data[0]).model
        mean, sd = (
            np.concatenate(
                [
                    np.broadcast_to(model._parameters[f"{name}.{field}"][0], leaf.coefficient_count)
                    for name, leaf in self.block.leaves.items()
                ]
            )
            for field in ("initial_mean", "initial_sd")
        )
        scales = np.array([compute_column_scale(column) for column in np.vstack(self.designs).T])
        groups = self.block.variance_groups
        group_scales = np.sqrt(np.equal.outer(groups, groups) @ scales**2)
        signal_sd = np.median(self.signal_sds / self.sizes[:, 0])
        return mean, np.where(groups < 0, sd, signal_sd / 2 / group_scales)

    def build_problem(self, method: Any) -> PanelProblem:
        """Return the problem in which the coefficients' mean is a known offset."""
        data = [
            (self.block.add_offsets(rows, design, mean), y)
            for (rows, y), design, mean in zip(
                self.problem.data, self.designs, self.mean, strict=True
            )
        ]
        # Default priors follow the residuals, but the level's must stay as diffuse as before.
        ratios = self.signal_sds / self._compute_signal_scales(data)[1]
        leverage = float(np.max(self.leverages * ratios.clip(1.0)) - 1)
        return PanelProblem(self.block.collapse_model(leverage), data, method)

    def compute_statistics(self, collapsed: PanelProblem, task: EstimationTask) -> list[Array]:
        """Return each series' information and score, stacked."""
        statistics: dict[int, tuple[Array, Array]] = {}
        for batch, indices in zip(collapsed.batches, collapsed.batch_series_indices, strict=True):
            designs = [self.designs[index] for index in indices]
            results = compute_gls_statistics(batch, task.take_series(indices), designs)
            statistics |= zip(indices.tolist(), results, strict=True)
        ordered = (statistics[index] for index in range(len(statistics)))
        return list(map(np.array, zip(*ordered, strict=True)))

    def update(self, collapsed: PanelProblem, task: EstimationTask) -> float:
        """Update the posterior given ``task``. Return the log-likelihood that the change gains."""
        information, score = self.compute_statistics(collapsed, task)
        is_finite = np.isfinite(information.sum(axis=(1, 2)) + score.sum(axis=1))
        if not is_finite.all():
            raise FailedSeriesError(np.flatnonzero(~is_finite))
        self.information = information
        score = (score + np.matvec(information, self.mean - self.base_mean)) * self.sizes
        if self.groupings is None:
            posteriors = [
                self._maximize_evidence(information[[index]], score[[index]], [np.zeros(1, int)])
                for index in range(len(score))
            ]
            posterior = CoefficientPosterior._make(map(np.vstack, zip(*posteriors, strict=True)))
        else:
            posterior = self._pool_series(information * self.sizes[..., None] ** 2, score)
        change = self.base_mean + self.sizes * posterior.mean - self.mean
        self.mean = self.mean + change
        self.covariance = posterior.covariance * self.sizes[..., None] ** 2
        self.prior_mean = self.base_mean + self.sizes * posterior.prior_mean
        self.prior_sd = self.sizes * np.sqrt(posterior.prior_variance)
        return float(np.vecdot(change, np.matvec(information, change)).sum()) / 2

    def _maximize_evidence(
        self, information: Array, score: Array, parents: Sequence[Array]
    ) -> CoefficientPosterior:
        groups = self.block.variance_groups
        return maximize_evidence(information, score, self.initial_sd**2, groups, parents)

    def _pool_series(self, information: Array, score: Array) -> CoefficientPosterior:
        """Return the posterior under the grouping of series that has the most evidence."""
        assert self.groupings is not None
        # A constant series fits exactly without covariates, which says nothing of the others.
        is_varying = self.problem.is_varying
        information = information * is_varying[:, None, None]
        score = score * is_varying[:, None]
        root = np.zeros(1, int)
        hierarchies = [
            [codes, np.zeros(codes.max() + 1, int), root] for codes in self.groupings
        ] or [[np.zeros(len(score), int), root]]
        posteriors = [self._maximize_evidence(information, score, one) for one in hierarchies]
        return max(posteriors, key=lambda posterior: posterior.log_evidence)

    def compute_correction(self, collapsed: PanelProblem, vector: Array) -> LikelihoodCorrection:
        """Return the gradient of -½ log |Z' Σ⁻¹ Z + prior precision|, for a single series.

        That term is what the likelihood given the coefficients lacks of the marginal likelihood.
        """
        posterior = collapsed.batches[0].posterior
        changes = [
            self.compute_statistics(collapsed, EstimationTask(vector + step))[0] - self.information
            for step in _FD_STEP * np.diag(posterior.unit[0])
        ]
        gradient = -np.array([np.sum(change * self.covariance) for change in changes]) / 2
        return LikelihoodCorrection(vector[0], gradient / _FD_STEP, posterior.unit[0])


class _ExpandedEstimator(PanelEstimator):
    """The state of a ``collapsed`` estimator, for the full ``problem`` and its ``fits``."""

    def __init__(
        self, collapsed: PanelEstimator, problem: PanelProblem, fits: Sequence[SeriesFit]
    ) -> None:
        vars(self).update(vars(collapsed))
        self.collapsed = collapsed
        self.problem = problem
        self.fits = fits
        if self.factors:
            self.factors.problem = problem

    def build_parameter_points(self) -> list[ParameterPoints | None]:
        state_count = sum(len(leaf.state_labels) for leaf in self.problem.model.leaves)
        if self.problem.row_counts.min() * state_count**2 > _MAX_POINT_WORK:
            return [None] * len(self.fits)
        return self.collapsed.build_parameter_points()

    def compute_scores(self) -> Array:
        """Score the full model, since the offset was estimated from the rows that are scored."""
        scores = []
        for index, (fit, (rows, y)) in enumerate(zip(self.fits, self.problem.data, strict=True)):
            columns = {
                get_factor_column(name): values[index] for name, values in self.task.columns.items()
            }
            initial = self.problem.engine.create_base_filter(BoundModel.from_model(fit.model))
            scores.append(compute_predictive_score(initial, rows._replace(X=rows.X | columns), y))
        return np.array(scores)


def _expand_fits(coefficients: _Coefficients, fits: Sequence[SeriesFit]) -> list[SeriesFit]:
    """Return ``fits`` for the full model."""
    expanded = []
    for index, fit in enumerate(fits):
        priors, model = coefficients.block.expand_models(
            [fit.priors, fit.model],
            coefficients.problem.model,
            coefficients.designs[index],
            coefficients.mean[index],
            (coefficients.prior_mean[index], coefficients.prior_sd[index]),
        )
        expanded.append(fit._replace(priors=priors, model=model))
    return expanded


def fit_static_effects(
    problem: PanelProblem,
    block: StaticBlock,
    build_estimator: Callable[[PanelProblem], PanelEstimator],
    groupings: Sequence[Array] | None,
) -> tuple[PanelEstimator, list[SeriesFit]]:
    """Fit ``problem`` with ``block`` outside the state, or raise `FailedSeriesError`.

    The coefficients are pooled over the panel and its ``groupings``, unless that is None.
    """
    method = problem.batches[0].method
    coefficients = _Coefficients(problem, block, groupings)
    coefficients.update(coefficients.build_problem(method), EstimationTask())
    start = None
    correction = None
    for round_index in range(_MAX_ROUNDS):
        collapsed = coefficients.build_problem(method)
        estimator = build_estimator(collapsed)
        if correction:
            collapsed.batches[0].posterior.correction = correction
        fits = estimator.fit_all_series(start)
        start = estimator.task.start
        gain = coefficients.update(collapsed, estimator.task)
        options = estimator.options
        is_last = options.optimizer.allow_approximate and round_index + 1 == _APPROXIMATE_ROUNDS
        if start is None or options.compute_sites or is_last:
            break
        is_exact = (
            isinstance(problem.engine.build_likelihood(), ExactLikelihood)
            and options.estimator != "whittle"
        )
        if is_exact and correction is None:
            gain = np.inf
        elif correction:
            gain += np.abs(
                correction.gradient * (start - correction.vector) / correction.unit
            ).sum()
        if gain < _TOLERANCE:
            break
        correction = coefficients.compute_correction(collapsed, start) if is_exact else None
    fits = _expand_fits(coefficients, fits)
    return _ExpandedEstimator(estimator, problem, fits), fits
