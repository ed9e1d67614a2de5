"""The interface of an inference engine. Each algorithm's package has its own in ``engines``."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from .base import Filter, StatePosterior
from .bound_model import BoundModel
from .kalman import kalman
from .kalman.gaussian_filter import GaussianFilter
from .kalman.posterior import SmoothedPosterior
from .likelihoods import LikelihoodMethod
from .options import Particle

# Creates a generator lazily: most engines need none, and creating one is slow relative to a
# likelihood.
RngFactory = Callable[[], np.random.Generator]


class Engine(ABC):
    """An algorithm that integrates out the states. `select_engine` chooses one.

    The optional abilities are the subclasses `BatchEngine` and `SiteEngine`.
    """

    name: str  # the description in a fit's summary

    @abstractmethod
    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        """Return log p(y), with all constants."""

    @abstractmethod
    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        """Return the posterior of the states given all of ``y``."""

    @abstractmethod
    def build_likelihood(self) -> LikelihoodMethod:
        """Return the method by which estimation evaluates the likelihood."""

    def create_filter(self, bound: BoundModel, rng: RngFactory) -> Filter:
        """Return a causal filter at the start of a series."""
        return self.create_base_filter(bound)

    def create_base_filter(self, bound: BoundModel) -> Filter:
        """Return the deterministic filter, without particles or state bounds."""
        return GaussianFilter(bound)

    def get_particle_method(self) -> Particle | None:
        """Return the method that makes posterior sampling exact, or None for no particles."""
        return None

    def estimate_noise_scale(self, bound: BoundModel, rows: TimePoints, y: Array) -> Array | None:
        """Return the most probable multiplier (1, rows) of the noise's sd, or None if constant."""
        return None

    def smooth_signal(self, bound: BoundModel, rows: TimePoints, y: Array) -> kalman.SmoothedSignal:
        """Return the Gaussian posterior of the signal at ``rows``, which supports leave-one-out."""
        system = bound.build_system(rows)
        approximate = self.build_likelihood().approximations[-1]
        likelihood = approximate(system, bound.get_family(rows), y[None], None, None)
        return kalman.SmoothedSignal(system, *likelihood.pseudo_observations)


class BatchEngine(Engine):
    """An engine that can condition a batch of parameter points, for predictions that mix them."""

    def compute_batch_posteriors(
        self, bound: BoundModel, weights: Array, rows: TimePoints, y: Array, rng: RngFactory
    ) -> tuple[list[StatePosterior], Array]:
        """Return posteriors and their mixture weights, covering all batch elements of ``bound``."""
        posterior = self.compute_posterior(bound, rows, y, rng)
        assert isinstance(posterior, SmoothedPosterior)
        return [replace(posterior, weights=weights)], np.ones(1)


class SiteEngine(BatchEngine):
    """An engine whose posterior is the smoother on fitted sites, which a fit can reuse."""


def tile_over_batch(bound: BoundModel, y: Array) -> Array:
    """Return ``y`` with shape (batch, rows)."""
    return y[None] if bound.batch_size == 1 else np.tile(y, (bound.batch_size, 1))
