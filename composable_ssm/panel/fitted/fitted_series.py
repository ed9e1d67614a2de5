"""The state of one series after `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import special

from ..._types import Array
from ...data.ranges import relax_model, validate_inferred_range
from ...data.series import SeriesData
from ...estimation.objective import Objective
from ...estimation.optimizer import compute_curvature, invert_precision
from ...estimation.search import Estimator
from ...estimation.uncertainty import ParameterPoints
from ...inference.base import GaussianMixture
from ...inference.bound_model import BoundModel, LinearizationPoint
from ...inference.engines import BatchEngine
from ...inference.kalman import kalman
from ...inference.kalman.posterior import SmoothedPosterior
from ...inference.options import Method
from ...inference.predictive.mixture import PredictiveMixture
from ...inference.predictive.predictor import Predictor, make_predictive_mixture
from ...model.base import Model
from ...model.parameter_space import ParameterSpace
from ..warm_start import WarmStart, update_single_series
from .series import SeriesPosterior

# The sd for a direction in which the objective is flat, in standardized units.
_FLAT_DIRECTION_SD = 1e4
# From this many observations, the parameter points are close enough to share their sites.
_MIN_ROWS_FOR_COMMON_SITES = 30


@dataclass(eq=False, repr=False)
class FittedSeries(SeriesPosterior):
    """A series with a point estimate of its parameters."""

    model: Model
    specified_model: Model
    priors: Model
    data: SeriesData
    estimator: Estimator
    method: Method | None
    seed: int
    converged: bool
    trace: Array | None
    sites: tuple[Array, Array] | None  # set if a panel fit computed them
    points: ParameterPoints | None = None

    def __post_init__(self) -> None:
        if self.model.family.inferred:
            y = self.data.observed[1]
            self.model = relax_model(self.model, y)
            validate_inferred_range(self.model.family, y)

    @cached_property
    def predictor(self) -> Predictor:
        bound = BoundModel.from_model(self.model)
        rows, y = self.data.engine_data
        engine = self.engine
        rng = partial(self.create_rng, "states")
        weights = np.ones(1)
        if self.points:
            vectors, weights = self.points
            bound = bound.with_parameters(ParameterSpace(self.priors), vectors)
        if self.sites:
            targets, noise = (np.tile(array, (len(weights), 1)) for array in self.sites)
            if self.points and len(y) < _MIN_ROWS_FOR_COMMON_SITES:
                arguments = (
                    bound.build_system(rows),
                    bound.get_family(rows),
                    np.tile(y, (len(weights), 1)),
                )
                with np.errstate(all="ignore"):
                    likelihood = engine.build_likelihood().approximations[-1](
                        *arguments, None, None
                    )
                if np.isfinite(likelihood.value).all():
                    targets, noise = likelihood.pseudo_observations
            return Predictor([SmoothedPosterior(bound, rows, targets[..., None], noise, weights)])
        if self.points:
            assert isinstance(engine, BatchEngine)
            return Predictor(*engine.compute_batch_posteriors(bound, weights, rows, y, rng))
        return Predictor([engine.compute_posterior(bound, rows, y, rng)])

    def approximate_one_step_predictions(self) -> list[PredictiveMixture]:
        """Filter the stored `sites`, which saves approximating each likelihood again.

        A site was matched given all rows, so it depends slightly on later ones.
        """
        if not self.sites or self.model.has_noise_multipliers:
            return super().approximate_one_step_predictions()
        bound = BoundModel.from_model(self.model)
        rows, y = self.data.engine_data
        targets, noise = self.sites
        system = bound.build_system(rows, None, LinearizationPoint(targets, noise))
        run = kalman.run_filter(system, targets[None].copy(), noise[None].copy())
        signal = GaussianMixture.with_equal_weights(run.signal.T[..., None], run.variance.T.clip(0))
        is_observed = ~np.isnan(y)
        return [
            make_predictive_mixture(bound, signal.take(is_observed), rows.take_rows(is_observed), 0)
        ]

    def with_data(self, data: SeriesData, *, refit: bool) -> Self:
        warm_start = WarmStart(
            self.specified_model,
            self.priors,
            self.model,
            self.points,
            *data.engine_data,
            refit,
        )
        updated = update_single_series(warm_start, self.estimator, self.method)
        return replace(self, model=updated.model, data=data, sites=None, points=updated.points)

    def compute_intervals(self, probabilities: Sequence[float]) -> Array:
        """Return each parameter's quantiles, from a normal fit on the unconstrained scale."""
        posterior = self.log_posterior
        space = posterior.space
        z_scores = special.ndtri(probabilities)
        intervals: list[Array] = []
        if len(space):
            vector = space.to_vector(self.model.parameters)
            point = posterior.to_points(vector[None], 0)
            use_priors = self.estimator in ("map", "whittle")
            # The estimates maximize the last approximation. Another may not be concave there.
            approximation = next(reversed(posterior.likelihood.approximations), None)
            objective = Objective(
                posterior.approximate_near(point),
                np.zeros(1, np.intp),
                approximation,
                use_priors=use_priors,
            )
            precision = compute_curvature(objective, point, posterior.curvature_step)[0]
            sds = posterior.unit[0] * np.sqrt(
                np.diagonal(invert_precision(precision, _FLAT_DIRECTION_SD))
            )
            with np.errstate(over="ignore"):
                intervals = [
                    parameter.interval.constrain(estimate + sd * z_scores)
                    for parameter, estimate, sd in zip(space.coordinates, vector, sds, strict=True)
                ]
        return np.reshape(intervals, (-1, len(probabilities)))

    def is_reliable(self) -> bool:
        return self.converged
