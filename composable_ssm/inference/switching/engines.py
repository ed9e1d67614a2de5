"""The engines for models with `Jumps` or `Volatility`."""

import numpy as np
from scipy import ndimage

from ..._types import Array
from ...data.time_points import TimePoints
from ..base import Filter, StatePosterior, ZeroLikelihoodError
from ..bound_model import BoundModel
from ..engines import BatchEngine, Engine, RngFactory
from ..kalman import kalman
from ..kalman.posterior import SmoothedPosterior
from ..likelihoods import SiteLikelihood, SwitchingLikelihood
from ..options import Particle
from .gaussian_sum import TraceOptions
from .gaussian_sum_filter import GaussianSumFilter, choose_capacity, run_gaussian_sum
from .particle_filter import SwitchingParticleFilter
from .posterior import SwitchingPosterior

# Cost of fitting sites, in Kalman smoother passes.
_SITE_COST = 20.0
# Rows in the volatility's median filter. Bursts shorter than half of this are left for outlier
# checks to detect.
_MEDIAN_WINDOW = 21


def _sum_finite_log_densities(log_densities: Array, y: Array) -> float:
    if not np.isfinite(log_densities).all():
        raise ZeroLikelihoodError(int(np.isfinite(log_densities[~np.isnan(y)]).argmin()))
    return float(log_densities.sum())


class GaussianSumEngine(BatchEngine):
    """The Gaussian-sum filter. ``conditional_engine`` handles the model given noise multipliers."""

    name = "a Gaussian sum"

    def __init__(self, conditional_engine: Engine, *, exact_sampling: bool) -> None:
        self.conditional_engine = conditional_engine
        self._particle_method = Particle() if exact_sampling else None

    def build_likelihood(self) -> SwitchingLikelihood:
        conditional = self.conditional_engine.build_likelihood()
        return SwitchingLikelihood(
            "a Gaussian sum (approximate)", conditional.approximations, conditional=conditional
        )

    def get_particle_method(self) -> Particle | None:
        return self._particle_method

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        return _sum_finite_log_densities(
            run_gaussian_sum(
                bound, rows, y, TraceOptions(), None, choose_capacity(bound)
            ).trace.log_density[0],
            y,
        )

    def compute_posterior(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory | None
    ) -> SwitchingPosterior:
        likelihood = self.build_likelihood().conditional

        def smooth_conditional(conditional: BoundModel) -> SmoothedPosterior:
            system = conditional.build_system(rows)
            family = conditional.get_family(rows)
            with np.errstate(all="ignore"):
                batch_y = np.tile(y, (conditional.batch_size, 1))
                targets, noise = likelihood.approximations[-1](
                    system, family, batch_y, None, None
                ).pseudo_observations
            return SmoothedPosterior(conditional, rows, targets[..., None], noise)

        return SwitchingPosterior(
            bound,
            rows,
            y,
            smooth_conditional,
            _SITE_COST if isinstance(likelihood, SiteLikelihood) else 1.0,
        )

    def compute_batch_posteriors(
        self, bound: BoundModel, weights: Array, rows: TimePoints, y: Array, rng: RngFactory
    ) -> tuple[list[StatePosterior], Array]:
        return [
            self.compute_posterior(bound.select_batch_element(i), rows, y, rng)
            for i in range(len(weights))
        ], weights

    def create_base_filter(self, bound: BoundModel) -> Filter:
        return GaussianSumFilter(bound)

    def _condition_for_diagnostics(
        self, bound: BoundModel, rows: TimePoints, y: Array
    ) -> BoundModel:
        """Return the model at its most probable noise multipliers, without short bursts."""
        posterior = self.compute_posterior(bound, rows, y, None)
        conditional = posterior.condition_on_paths(posterior.most_probable_path)
        assert conditional.noise_multipliers is not None
        log_factors = conditional.noise_multipliers.log_volatility
        median = ndimage.median_filter(log_factors, (1, _MEDIAN_WINDOW, 1), mode="mirror")
        persistent = np.minimum(
            log_factors, median + (log_factors - median).std(axis=1, keepdims=True)
        )
        return conditional.with_noise_multipliers(
            conditional.noise_multipliers._replace(log_volatility=persistent)
        )

    def smooth_signal(self, bound: BoundModel, rows: TimePoints, y: Array) -> kalman.SmoothedSignal:
        """Condition on the jumps but not on the spikes, which outlier checks should detect."""
        conditional = self._condition_for_diagnostics(bound, rows, y)
        assert conditional.noise_multipliers is not None
        spike_factors = conditional.noise_multipliers.evaluate_at(
            bound.layout.channels, rows, None
        )[0][:, bound.layout.channels.spike_channels]
        conditional = conditional.with_noise_multipliers(
            conditional.noise_multipliers._replace(spikes=0 * conditional.noise_multipliers.spikes)
        )
        return self.conditional_engine.smooth_signal(
            conditional, rows, np.where(spike_factors.any(axis=1), np.nan, y)
        )

    def estimate_noise_scale(self, bound: BoundModel, rows: TimePoints, y: Array) -> Array | None:
        if bound.volatility is None:
            return None
        return self._condition_for_diagnostics(bound, rows, y).get_noise_scale(rows)


class SwitchingParticleEngine(GaussianSumEngine):
    """Particles for the likelihood and filter; the Gaussian sum for estimation and smoothing."""

    def __init__(self, method: Particle, conditional_engine: Engine) -> None:
        super().__init__(conditional_engine, exact_sampling=True)
        self.method = self._particle_method = method
        self.name = repr(method)

    def compute_loglik(
        self, bound: BoundModel, rows: TimePoints, y: Array, rng: RngFactory
    ) -> float:
        return _sum_finite_log_densities(
            self.create_filter(bound, rng).estimate_log_densities(rows, y)[0], y
        )

    def create_filter(self, bound: BoundModel, rng: RngFactory) -> SwitchingParticleFilter:
        return SwitchingParticleFilter(bound, self.method, rng())
