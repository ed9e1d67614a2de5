"""The engines that linearize a nonlinear leaf, and moving-horizon estimation."""

from dataclasses import replace

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ..base import Filter, StatePosterior, ZeroLikelihoodError
from ..bound_model import BoundModel
from ..engines import Engine, RngFactory
from ..kalman import kalman
from ..kalman.gaussian_filter import GaussianFilter
from ..kalman.posterior import SmoothedPosterior
from ..likelihoods import FilterLikelihood, LikelihoodMethod
from ..options import MovingHorizon, Particle
from ..particle.particle_filter import ParticleFilter, ParticlePosterior
from .moving_horizon import BoundedPosterior, HorizonFilter


class LinearizingEngine(Engine):
    """The extended or unscented filter, and the smoother of the linearized system."""

    def __init__(self, name: str, *, unscented: bool) -> None:
        self.name = name
        self.unscented = unscented

    def build_likelihood(self) -> LikelihoodMethod:
        return FilterLikelihood(f"{self.name} (approximate)")

    def create_base_filter(self, bound: BoundModel) -> GaussianFilter:
        return GaussianFilter(bound.with_linearization(unscented=self.unscented))

    def _create_likelihood_filter(self, bound: BoundModel, rng: RngFactory) -> Filter:
        return self.create_filter(bound, rng)

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        log_densities = (
            self._create_likelihood_filter(bound, rng).filter_rows(rows, y)[0].log_density
        )
        if not np.isfinite(log_densities).all():
            raise ZeroLikelihoodError(int(np.isfinite(log_densities[~np.isnan(y)]).argmin()))
        return float(log_densities.sum())

    def _smooth_states(self, bound: BoundModel, rows: TimePoints, y: Array) -> SmoothedPosterior:
        output, final_filter = self.create_base_filter(bound).filter_rows(rows, y)
        assert output.pseudo_observations is not None
        return SmoothedPosterior(
            final_filter.bound,
            rows,
            output.pseudo_observations[:1, :, None],
            output.pseudo_observations[1:],
        )

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        return self._smooth_states(bound, rows, y)

    def smooth_signal(self, bound: BoundModel, rows: TimePoints, y: Array) -> kalman.SmoothedSignal:
        posterior = self._smooth_states(bound, rows, y)
        return kalman.SmoothedSignal(
            posterior.system, posterior.targets[..., 0].copy(), posterior.noise.copy()
        )


class NonlinearParticleEngine(LinearizingEngine):
    """The particle filter for a nonlinear leaf. Estimation and smoothing are unscented."""

    def __init__(self, method: Particle) -> None:
        super().__init__(repr(method), unscented=True)
        self.method = method

    def get_particle_method(self) -> Particle | None:
        return self.method

    def create_filter(self, bound: BoundModel, rng: RngFactory) -> ParticleFilter:
        return ParticleFilter(bound.with_linearization(unscented=True), self.method, rng())

    def _create_likelihood_filter(self, bound: BoundModel, rng: RngFactory) -> Filter:
        return replace(self.create_filter(bound, rng), rejuvenates=False)

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        final_filter = self.create_filter(bound, rng).filter_rows(rows, y)[1]
        return ParticlePosterior(final_filter, self._smooth_states(bound, rows, y))


class HorizonEngine(LinearizingEngine):
    """Moving-horizon estimation. Parameter estimation uses ``default_engine``, without bounds."""

    def __init__(self, method: MovingHorizon, default_engine: Engine) -> None:
        super().__init__(repr(method), unscented=False)
        self.method = method
        self.default_engine = default_engine

    def build_likelihood(self) -> LikelihoodMethod:
        return self.default_engine.build_likelihood()

    def create_filter(self, bound: BoundModel, rng: RngFactory) -> HorizonFilter:
        return HorizonFilter(bound, self.method)

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        final_filter = self.create_filter(bound, rng).filter_rows(rows, y)[1]
        assert final_filter.state is not None
        return BoundedPosterior(
            replace(
                self._smooth_states(bound, rows, y), final_state_overrides=[final_filter.state]
            ),
            final_filter.limits,
        )
