"""The settings that a caller passes, and the options that they resolve to for one model."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..data.dataset import Dataset
from ..estimation.em import has_closed_form
from ..estimation.executors import BatchRunner
from ..estimation.search import Estimator, OptimizerOptions
from ..inference.likelihoods import ExactLikelihood
from ..inference.options import Method
from ..model.base import Model
from ..model.components.gain import Gain
from ..model.components.neighbours import has_neighbors
from ..model.components.shared import split_shared
from .pooling.short_series import find_short_series
from .problem import PanelProblem

Pool = Literal["partial", "none", "complete"]

# In log-density units. BFGS can underestimate the remaining improvement a hundredfold.
_TOLERANCE = 1e-5
_PANEL_OPTIMIZER = OptimizerOptions(_TOLERANCE)
_SINGLE_SERIES_OPTIMIZER = OptimizerOptions(_TOLERANCE, force_restarts=True)
_APPROXIMATE_OPTIMIZER = OptimizerOptions(0.02, allow_approximate=True)
# From this median length, pooling gains too little to be run for each ensemble candidate.
_LONG_SERIES_ROWS = 300


class FitSettings(NamedTuple):
    """The validated keywords of one call, which apply to every candidate model."""

    estimator: Estimator
    method: Method | None
    pool: Pool
    executor: Any
    progress: bool
    seed: int
    thread_count: int | None = None  # without an executor; by default one for each core
    is_single_series: bool = False
    is_ensemble: bool = False  # whether the model is one of several candidates
    cold_start: bool = True  # whether a key with no observations is predicted, or is a failure


class EstimatorOptions(NamedTuple):
    """What `PanelEstimator` does for one model. Every choice is final."""

    estimator: Estimator
    method: Method | None
    pool: Pool = "none"
    optimizer: OptimizerOptions = _PANEL_OPTIMIZER  # of the final round
    compute_sites: bool = True  # a single series' are not stored
    seed: int = 0
    executor: Any = None
    thread_count: int | None = None
    progress: bool = False

    def create_runner(self, batches: Sequence[Any], round_count: int) -> BatchRunner:
        """Return a runner for ``round_count`` rounds of tasks on ``batches``."""
        return BatchRunner(
            self.executor, self.thread_count, batches, round_count, progress=self.progress
        )


def _allows_approximation(settings: FitSettings, specified_model: Model) -> bool:
    """Return whether predictions also rest on other candidates, neighbors or a plug-in gain."""
    has_gain = any(isinstance(leaf, Gain) for leaf in specified_model.leaves)
    return settings.is_ensemble or has_neighbors(specified_model) or has_gain


def resolve_pool(settings: FitSettings, specified_model: Model, dataset: Dataset) -> Pool:
    """Return the pooling to use. It is resolved first, since it decides which series are usable."""
    if settings.pool != "partial" or not _allows_approximation(settings, specified_model):
        return settings.pool
    all_series = dataset.series.values()
    is_long = (
        np.median([len(data.y) for data in all_series]) >= _LONG_SERIES_ROWS
        and not split_shared(specified_model)[1]
        and not find_short_series(np.array([len(data.observed[1]) for data in all_series])).any()
    )
    return "none" if is_long else "partial"


def resolve_options(
    settings: FitSettings, specified_model: Model, pool: Pool, problem: PanelProblem
) -> EstimatorOptions:
    """Return the options for ``problem``, or raise if it does not support the estimator."""
    is_approximate = _allows_approximation(settings, specified_model)
    if is_approximate:
        optimizer = _APPROXIMATE_OPTIMIZER
    else:
        optimizer = _SINGLE_SERIES_OPTIMIZER if settings.is_single_series else _PANEL_OPTIMIZER
    return EstimatorOptions(
        _resolve_estimator(settings.estimator, pool, problem, is_approximate=is_approximate),
        settings.method,
        pool,
        optimizer,
        compute_sites=not settings.is_single_series,
        seed=settings.seed,
        executor=settings.executor,
        thread_count=settings.thread_count,
        progress=settings.progress,
    )


def _resolve_estimator(
    requested: Estimator, pool: Pool, problem: PanelProblem, *, is_approximate: bool
) -> Estimator:
    batch = problem.batches[0]
    if requested == "em":
        if not isinstance(problem.engine.build_likelihood(), ExactLikelihood):
            raise ValueError(
                "estimator='em' is for linear models with Gaussian observations. "
                "Use 'mle' or 'map'."
            )
        return "em" if has_closed_form(batch.problems[0]) else "mle"
    if requested == "whittle":
        if not problem.supports_whittle():
            raise ValueError(
                "estimator='whittle' is for Gaussian observations, on some scale, that fill most "
                "of an even grid, with no drift, mean or general system to estimate. Leave it out."
            )
        return "whittle"
    if requested == "mle" and pool != "partial":  # a population distribution is a prior
        return "mle"
    prefers_whittle = is_approximate and batch.is_gradient_expensive and not problem.shared_leaves
    return "whittle" if prefers_whittle and problem.supports_whittle() else "map"
