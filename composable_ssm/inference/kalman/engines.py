"""The engines for linear models with Gaussian observations."""

from typing import NoReturn

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ..base import Filter, StatePosterior
from ..bound_model import BoundModel
from ..engines import BatchEngine, Engine, RngFactory, tile_over_batch
from ..likelihoods import ExactLikelihood, FilterLikelihood, LikelihoodMethod
from . import exact, kalman
from .intervals import IntervalFilter, IntervalPosterior
from .posterior import SmoothedPosterior

_LIKELIHOOD_LABEL = "the exact likelihood"


class KalmanEngine(BatchEngine):
    """The Kalman filter and smoother."""

    name = "Kalman"

    def build_likelihood(self) -> LikelihoodMethod:
        return ExactLikelihood(_LIKELIHOOD_LABEL, (exact.compute_likelihood,))

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        with np.errstate(all="ignore"):
            return float(
                exact.compute_likelihood(
                    bound.build_system(rows), bound.get_family(rows), y[None]
                ).value[0]
            )

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        targets, noise = exact.transform_observations(
            bound.get_family(rows), tile_over_batch(bound, y)
        )
        return SmoothedPosterior(bound, rows, targets[..., None], noise)

    def smooth_signal(self, bound: BoundModel, rows: TimePoints, y: Array) -> kalman.SmoothedSignal:
        observations = exact.transform_observations(bound.get_family(rows), y[None])
        return kalman.SmoothedSignal(bound.build_system(rows), *observations)


class IntervalEngine(Engine):
    """The Kalman filter and smoother, on integrals of the signal."""

    name = "Kalman"

    def build_likelihood(self) -> LikelihoodMethod:
        return FilterLikelihood(_LIKELIHOOD_LABEL)

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        return float(IntervalFilter(bound).filter_rows(rows, y)[0].log_density.sum())

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        return IntervalPosterior(bound, rows, y)

    def create_base_filter(self, bound: BoundModel) -> Filter:
        return IntervalFilter(bound)

    def smooth_signal(self, bound: BoundModel, rows: TimePoints, y: Array) -> NoReturn:
        raise ValueError("Interval observations have no anomalies(). Use residuals().")
