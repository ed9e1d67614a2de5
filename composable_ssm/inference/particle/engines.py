"""The particle engine for linear models."""

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.families.base import Family
from ..approximate.engines import NonGaussianEngine, fit_sites
from ..base import Filter, ZeroLikelihoodError
from ..bound_model import BoundModel
from ..engines import Engine, RngFactory
from ..kalman import exact
from ..likelihoods import LikelihoodMethod
from ..options import Particle
from ..system.arrays import System
from . import signal_paths
from .particle_filter import ParticleFilter
from .resampling import RESAMPLERS

# Default number of guided particles. They condition on all the data, so few are needed.
_GUIDED_PARTICLES = 64


class ParticleEngine(NonGaussianEngine):
    """The particle filter for linear leaves. Parameter estimation uses ``default_engine``."""

    def __init__(self, method: Particle, default_engine: Engine) -> None:
        self.method = method
        self.name = repr(method)
        self.default_engine = default_engine

    def build_likelihood(self) -> LikelihoodMethod:
        return self.default_engine.build_likelihood()

    def get_particle_method(self) -> Particle | None:
        return self.method

    def create_filter(self, bound: BoundModel, rng: RngFactory) -> Filter:
        return ParticleFilter(bound, self.method, rng())

    def create_base_filter(self, bound: BoundModel) -> Filter:
        return self.default_engine.create_base_filter(bound)

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        if self.method.proposal == "guided":
            return super().compute_loglik(bound, rows, y, rng)
        # Bootstrap particles use no later observation, so the causal filter gives the estimate.
        return ParticleFilter(bound, self.method, rng()).estimate_loglik(rows, y)

    def _approximate_posterior(
        self, system: System, family: Family, y: Array, rng: RngFactory, *, return_states: bool
    ) -> tuple[Array, Array, Array]:
        if signal_paths.is_noiseless(family):
            likelihood = exact.compute_likelihood(system, family, y)
            return (
                likelihood.value,
                likelihood.pseudo_observations[0][..., None],
                likelihood.pseudo_observations[1],
            )
        proposal = signal_paths.make_guided_proposal(system, y, fit_sites(system, family, y)[0])
        resample = RESAMPLERS[self.method.resampling]
        args = proposal, family, y, self.method.n or _GUIDED_PARTICLES, resample, rng()
        if return_states:
            return np.empty(0), signal_paths.draw_pooled_paths(*args), proposal.nugget
        populations = signal_paths.run_filter(*args)
        if populations.failed_row[0] >= 0:
            raise ZeroLikelihoodError(int(populations.failed_row[0]))
        return populations.loglik, populations.paths, proposal.nugget
