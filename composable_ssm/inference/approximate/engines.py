"""The engines for linear models with non-Gaussian observations."""

from abc import abstractmethod

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.families.base import Family
from ..base import Filter, StatePosterior
from ..bound_model import BoundModel
from ..engines import Engine, RngFactory, SiteEngine, tile_over_batch
from ..kalman.gaussian_filter import GaussianFilter
from ..kalman.posterior import SmoothedPosterior
from ..likelihoods import LikelihoodMethod, SiteLikelihood
from ..options import Particle
from ..particle import signal_paths
from ..particle.resampling import compute_ess_fraction
from ..system.arrays import System
from . import expectation_propagation, laplace
from .sites import Sites

_LIKELIHOOD_LABEL = "the Laplace approximation"
# Moment matching misses only skewness, which matters for short or noisy series. On longer series,
# importance weights on full paths degenerate and are not needed.
_MAX_IMPORTANCE_ROWS = 3000
# The signal counts as skewed if its mean is this many sds from its mode.
_SKEW_THRESHOLD = 0.1
# Paths in the pilot run, and the minimum effective sample size fractions of the pilot and the main
# run.
_PILOT_PATHS = 128
_MIN_PILOT_ESS_FRACTION = 0.2
_MIN_ESS_FRACTION = 0.1
# Paths × rows × states for importance sampling: about a tenth of a second.
_IMPORTANCE_BUDGET = 2**25


def _find_mode_or_raise(system: System, family: Family, y: Array) -> laplace.Mode:
    mode = laplace.find_mode(system, family, y)
    if not np.isfinite(mode.loglik).all():
        raise ValueError(
            "The signal's mode could not be found: the parameter values are inconsistent with y. "
            "Check their units, or omit them so that they are estimated."
        )
    return mode


def fit_sites(system: System, family: Family, y: Array) -> tuple[Sites, Array, bool]:
    """Return EP sites (Laplace's if EP fails), their log-likelihood, and whether there is skew."""
    mode = _find_mode_or_raise(system, family, y)
    ep_result = expectation_propagation.compute_likelihood(system, family, y, None, mode.sites)
    if ep_result.sites is None or not np.isfinite(ep_result.value).all():
        return mode.sites, mode.loglik, True
    shift = ep_result.sites.center - mode.sites.center
    is_skewed = (shift**2 > _SKEW_THRESHOLD**2 * mode.smoothed.compute_variances().smoothed) | (
        mode.curvature < 0
    )
    return ep_result.sites, ep_result.value, bool(is_skewed[~np.isnan(y)].any())


class NonGaussianEngine(Engine):
    """An engine that replaces non-Gaussian observations by Gaussian targets for the smoother."""

    @abstractmethod
    def _approximate_posterior(
        self, system: System, family: Family, y: Array, rng: RngFactory, *, return_states: bool
    ) -> tuple[Array, Array, Array]:
        """Return the log-likelihood and, if ``return_states``, target columns and their noise."""

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        args = bound.build_system(rows), bound.get_family(rows), y[None]
        with np.errstate(all="ignore"):
            return float(self._approximate_posterior(*args, rng, return_states=False)[0][0])

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> StatePosterior:
        args = bound.build_system(rows), bound.get_family(rows), tile_over_batch(bound, y)
        with np.errstate(all="ignore"):
            return SmoothedPosterior(
                bound, rows, *self._approximate_posterior(*args, rng, return_states=True)[1:]
            )

    def create_base_filter(self, bound: BoundModel) -> Filter:
        return GaussianFilter.with_refinement(bound)


class LaplaceEngine(NonGaussianEngine, SiteEngine):
    """The Laplace approximation at the signal's mode, without correction."""

    name = "Laplace"

    def build_likelihood(self) -> LikelihoodMethod:
        return SiteLikelihood(_LIKELIHOOD_LABEL, (laplace.compute_likelihood,))

    def _approximate_posterior(
        self, system: System, family: Family, y: Array, rng: RngFactory, *, return_states: bool
    ) -> tuple[Array, Array, Array]:
        mode = _find_mode_or_raise(system, family, y)
        targets, noise = mode.sites.to_pseudo_observations()
        return mode.loglik, targets[..., None], noise


class CorrectedEngine(LaplaceEngine):
    """Laplace, corrected by expectation propagation and, under skew, by importance weights."""

    name = "corrected Laplace"

    def build_likelihood(self) -> LikelihoodMethod:
        return SiteLikelihood(
            _LIKELIHOOD_LABEL,
            (laplace.compute_likelihood, expectation_propagation.compute_likelihood),
        )

    def get_particle_method(self) -> Particle | None:
        return Particle()

    def _approximate_posterior(
        self, system: System, family: Family, y: Array, rng: RngFactory, *, return_states: bool
    ) -> tuple[Array, Array, Array]:
        sites, loglik, is_skewed = fit_sites(system, family, y)
        if is_skewed and y.shape[1] <= _MAX_IMPORTANCE_ROWS:
            proposal = signal_paths.make_guided_proposal(system, y, sites)
            generator = rng()
            pilot = signal_paths.run_filter(proposal, family, y, _PILOT_PATHS, None, generator)
            if (compute_ess_fraction(pilot.weights) > _MIN_PILOT_ESS_FRACTION).all():
                particle_count = 2 ** int(
                    np.clip(np.log2(_IMPORTANCE_BUDGET / system.design.size), 11, 13)
                )
                particle_count = max(_PILOT_PATHS, particle_count // len(y))
                path_count = particle_count // 4 if return_states else 0
                result = signal_paths.run_filter(
                    proposal, family, y, particle_count, None, generator, path_count=path_count
                )
                if (compute_ess_fraction(result.weights) > _MIN_ESS_FRACTION).all():
                    return result.loglik, result.paths, proposal.nugget
        targets, noise = sites.to_pseudo_observations()
        return loglik, targets[..., None], noise
