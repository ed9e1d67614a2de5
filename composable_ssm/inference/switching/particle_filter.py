"""Particles over jumps, spikes and volatility. Each particle has its own Kalman filter.

This is Chen and Liu's (2000) mixture Kalman filter. Its likelihood estimate is unbiased.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from ..._types import Array
from ...data.time_points import TimePoints, repeat_for_outputs
from ...model.distributions import compute_square_root
from ..approximate.quadrature import estimate_peak
from ..base import Filter, FilterOutput, GaussianMixture, StatePosterior
from ..bound_model import BoundModel, Quantity
from ..kalman import kalman
from ..kalman.smoothing import Moments
from ..kernels.forward import filter_rows
from ..kernels.gaussian_sum_arrays import GaussianSumState
from ..options import Particle
from ..particle import smc
from ..particle.resampling import RESAMPLERS, normalize_log_weights, resample_systematic
from ..system.arrays import build_dense_transition
from ..system.noise_multipliers import scale_system_noise
from .gaussian_sum_filter import GaussianSumFilter
from .modes import bind_jump_leaves
from .predictive import add_jump_variance

# Size of the equally weighted sample that summarizes the particles in outputs.
_SUMMARY_SIZE = 128
# Fraction of signals drawn from the prior (defensive mixture), since a proposal from one
# observation is inaccurate.
_DEFENSIVE_FRACTION = 0.25


class SwitchingParticleSet(NamedTuple):
    """The particles of all batch elements, concatenated along the first axis."""

    means: Array
    covariances: Array
    volatility: Array  # (particles, states)


class _SwitchingPopulations(smc.ParticlePopulations):
    """One particle population per batch element, during a pass over ``rows``."""

    def __init__(
        self,
        initial_filter: SwitchingParticleFilter,
        rows: TimePoints,
        y: Array,
        rng: np.random.Generator,
        quantity: Quantity | None,
    ) -> None:
        bound = self.bound = initial_filter.bound
        layout = bound.layout
        self.particle_count = initial_filter.particle_count
        self.rng = rng
        self.y = y
        smc.check_memory_limit(3 * bound.batch_size * self.particle_count * layout.state_count**2)
        timeline = layout.build_timeline([rows], initial_filter.timestamp)
        self.time_steps = timeline.time_steps[0, timeline.step_index[0]]
        self.channels = layout.channels
        self.system = layout.assemble_system(
            bound.values, timeline, np.zeros(bound.batch_size, np.intp)
        ).system
        self.family = bound.get_family(rows)
        self.leaves = bind_jump_leaves(layout, bound.values)
        self.volatility = None
        log_factors = np.zeros((bound.batch_size * self.particle_count, 0))
        if bound.volatility is not None:
            volatility_rows = repeat_for_outputs(rows, len(self.channels.volatility_terms))
            self.volatility = bound.volatility.build_system(
                volatility_rows, initial_filter.timestamp
            )
            log_factors = self._draw_gaussian(
                self.volatility.mean[:, None], self.volatility.covariance
            )
        prior_particles = SwitchingParticleSet(
            *(
                array.repeat(self.particle_count, axis=0)
                for array in (self.system.mean, self.system.covariance)
            ),
            log_factors,
        )  # type: ignore[call-arg]
        self.particle_set = SwitchingParticleSet(
            *(array.copy() for array in initial_filter.state or prior_particles)
        )
        self.readout = quantity and bound.get_readout(quantity)
        self.summaries: list[tuple[Array, ...]] | None = None

    def _draw_gaussian(self, means: Array, covariances: Array) -> Array:
        """Draw (particles, states) about ``means``, of shape (batch, particles or 1, states)."""
        normals = self.rng.standard_normal((len(covariances), self.particle_count, means.shape[-1]))
        return (means + normals @ compute_square_root(covariances)).reshape(-1, means.shape[-1])

    def _advance_volatility(self, row: int) -> Array:
        """Draw the volatility's states at a row, and return the log factors (particles, leaves)."""
        if (system := self.volatility) is None:
            return self.particle_set.volatility
        leaf_count = len(self.channels.volatility_terms)
        batch_size = self.bound.batch_size
        matrix, noise, offset = build_dense_transition(system, row * leaf_count, slice(None))
        states = self.particle_set.volatility.reshape(batch_size, self.particle_count, -1)
        states[:] = self._draw_gaussian(states @ matrix.mT + offset[:, None], noise).reshape(
            states.shape
        )
        designs = system.design[0, row * leaf_count :][:leaf_count] * system.loading
        return (states @ designs.mT).reshape(-1, leaf_count)

    def propose_rows(self, start: int, stop: int, weights: Array) -> Array:
        row = start
        shape = weights.shape
        means, covariances, _ = self.particle_set
        no_events = np.zeros((1, len(self.leaves)))
        factors = self.channels.compute_multipliers(
            no_events, no_events, self._advance_volatility(row)
        )
        row_system = self.system.take_rows(slice(row, row + 1))
        batch_indices = np.arange(shape[0]).repeat(shape[1])
        row_system = row_system._replace(
            series_index=0 * batch_indices,
            loading=row_system.loading[batch_indices],
            step_index=0 * row_system.step_index,
            table=row_system.table[:, row_system.step_index[0]][batch_indices],
        )
        system = scale_system_noise(row_system, self.channels, factors[:, None])
        run = kalman.create_run(self.system, np.empty((0, 1)), np.empty((0, 1)))._replace(
            y=np.full((len(batch_indices), 1), np.nan),
            noise=np.zeros((len(batch_indices), 1)),
            mean=means,
            covariance=covariances,
            signal=np.empty((len(batch_indices), 1)),
            variance=np.empty((len(batch_indices), 1)),
        )
        filter_rows(system, run, 0, 1)
        signal, variance = (array.reshape(shape).copy() for array in run.predictions)
        noise_scale = np.sqrt(factors[:, -1]).reshape(shape)
        design = row_system.compute_signal_weights()[0]
        predicted = signal[0], variance[0].clip(0), noise_scale[0], weights[0].copy()
        y = np.full(shape, self.y[row])
        family = self.family.select_rows(
            (shape[0], len(self.y)), np.s_[:, row : row + 1]
        ).scale_noise(noise_scale)
        target, noise = family.to_gaussian_observations(y)
        is_gaussian = not np.isnan(noise).any()
        if not is_gaussian:
            target, width = estimate_peak(family, y)
            noise = width**2
        log_ratio, variance = self._draw_events(
            row, design, (target - signal) ** 2, variance.clip(0), noise
        )
        if is_gaussian:
            log_ratio += kalman.compute_log_densities(
                target, noise, signal, variance
            ) + np.nan_to_num(family.compute_log_derivative(y))
        elif not np.isnan(self.y[row]):
            target, signal_log_ratio = self._draw_signal(family, y, signal, variance, target, noise)
            log_ratio = log_ratio + signal_log_ratio
            noise = 1e-12 * variance
        run.y[:, 0] = target.ravel()
        run.noise[:, 0] = np.ravel(noise)
        filter_rows(system._replace(step_index=system.step_index - 1), run, 0, 1)
        if self.summaries is not None:
            self._record_summary(
                predicted, design, normalize_log_weights(np.log(weights[0]) + log_ratio[0])[0]
            )
        return log_ratio[:, None]

    def _draw_events(
        self, row: int, design: Array, squared_error: Array, variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Draw jumps and spikes given the observation; return log weights and signal variances."""
        log_ratio = np.zeros(variance.shape)
        for term, leaf in zip(self.channels.jump_terms, self.leaves, strict=True):
            time_step = self.time_steps[row : row + 1]
            jump_variance = leaf.size**2
            squared_loading = design[term.start] ** 2
            log_prior = leaf.compute_log_transition(time_step).squeeze(-2)
            effects = leaf.compute_mode_effects(time_step)
            total_variance = (variance + noise)[..., None] + squared_loading * jump_variance[
                ..., None
            ] * (effects.jumps + effects.spikes)
            log_likelihood = np.nan_to_num(
                -(squared_error[..., None] / total_variance + np.log(total_variance)) / 2
            )
            # Mixing in the prior keeps every branch possible where the approximation is wrong.
            probabilities = 0.9 * special.softmax(
                log_prior + log_likelihood, axis=-1
            ) + 0.1 * np.exp(log_prior)
            uniforms = self.rng.random((*variance.shape, 1))
            branch = (probabilities.cumsum(axis=-1)[..., :-1] < uniforms).sum(axis=-1)
            log_ratio += np.take_along_axis(
                log_prior - np.log(probabilities), branch[..., None], -1
            )[..., 0]
            # After the first jump, the rest of the time step has a Poisson number of further jumps.
            expected_count = leaf.rate * time_step + 0 * variance
            remaining_rate = expected_count + np.log1p(
                self.rng.random(variance.shape) * np.expm1(-expected_count)
            )
            counts = (
                (np.take_along_axis(effects.jumps, branch[..., None], -1)[..., 0] > 0)
                * (1 + self.rng.poisson(remaining_rate.clip(0))),
                effects.spikes[branch],
            )
            for state, count in enumerate(counts, term.start):
                self.particle_set.covariances[:, state, state] += (jump_variance * count).ravel()
                variance = variance + squared_loading * jump_variance * count
        return log_ratio, variance

    def _draw_signal(
        self, family: Any, y: Array, signal: Array, variance: Array, center: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Draw signals from a Gaussian approximation given ``y``; return them and log weights."""
        gain = np.where(
            self.rng.random(y.shape) < _DEFENSIVE_FRACTION, 0.0, variance / (variance + noise)
        )
        draws = self.rng.normal(signal + gain * (center - signal), np.sqrt(variance * (1 - gain)))
        log_ratio = kalman.compute_log_densities(center, noise, draws, 0.0)
        log_ratio -= kalman.compute_log_densities(center, noise, signal, variance)
        log_mixture_ratio = np.logaddexp(
            log_ratio + np.log1p(-_DEFENSIVE_FRACTION), np.log(_DEFENSIVE_FRACTION)
        )
        return draws, np.fmax(family.log_density(y, draws) - log_mixture_ratio, -np.inf)

    def _record_summary(self, predicted: tuple[Array, ...], design: Array, weights: Array) -> None:
        assert self.summaries is not None
        prior_indices, posterior_indices = (
            _select_summary_sample(sample_weights) for sample_weights in (predicted[3], weights)
        )
        summary = tuple(array[prior_indices] for array in predicted[:3])
        if self.readout:
            vectors = self.readout.vectors * (design if self.readout.weighted else 1.0)
            variances = np.vecdot(
                vectors @ self.particle_set.covariances[posterior_indices], vectors
            ).clip(0)
            summary += (vectors @ self.particle_set.means[posterior_indices].T, variances.T)
        self.summaries.append(summary)

    def select_ancestors(self, populations: Array, ancestors: Array, weights: Array) -> None:
        offsets = self.particle_count * populations[:, None]
        destinations = (offsets + np.arange(self.particle_count)).ravel()
        sources = (offsets + ancestors).ravel()
        for array in self.particle_set:
            array[destinations] = array[sources]


def _select_summary_sample(weights: Array) -> Array:
    return resample_systematic(weights[None], _SUMMARY_SIZE, np.random.default_rng(0))[0]


@dataclass(frozen=True, eq=False)
class SwitchingParticleFilter(Filter):
    """A mixture Kalman filter whose state at ``timestamp`` is a set of weighted particles."""

    bound: BoundModel
    method: Particle
    rng: np.random.Generator  # copied before each use
    timestamp: float | None = None
    state: SwitchingParticleSet | None = None
    log_weights: Array | None = None

    @property
    def particle_count(self) -> int:
        """The number of particles."""
        return self.method.n or 1000

    def _run_particles(self, populations: _SwitchingPopulations) -> smc.ParticleFilterResult:
        uniform_log_weights = np.zeros((self.bound.batch_size, self.particle_count))
        log_weights = uniform_log_weights if self.log_weights is None else self.log_weights
        resample = RESAMPLERS[self.method.resampling]
        with np.errstate(all="ignore"):
            return smc.run_filter(
                populations, len(populations.y), log_weights, resample, populations.rng
            )

    def estimate_log_densities(self, rows: TimePoints, y: Array) -> Array:
        """Return estimates (batch, rows) of each observation's one-step predictive log density."""
        return self._run_particles(
            _SwitchingPopulations(self, rows, y, copy.deepcopy(self.rng), None)
        ).log_densities

    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        populations = _SwitchingPopulations(self, rows, y, copy.deepcopy(self.rng), quantity)
        populations.summaries = []
        result = self._run_particles(populations)
        mean, variance, noise_scale, *filtered = map(
            np.array, zip(*populations.summaries, strict=True)
        )
        weights_and_indices = (
            np.full((1, _SUMMARY_SIZE), 1 / _SUMMARY_SIZE),
            np.zeros(_SUMMARY_SIZE, np.intp),
        )
        signal = GaussianMixture(
            mean[:, None], variance[:, None], *weights_and_indices, noise_scale=noise_scale
        )
        readout = (
            GaussianMixture(filtered[0], filtered[1], *weights_and_indices) if filtered else None
        )
        if readout is not None and output_mask is not None:
            readout = readout.take(output_mask)
        signal = add_jump_variance(signal, self.bound, rows, "reading", populations.time_steps)
        return FilterOutput(result.log_densities[0], signal, readout), replace(
            self,
            rng=populations.rng,
            timestamp=float(rows.timestamps[-1]),
            state=populations.particle_set,
            log_weights=result.log_weights,
        )

    def _to_gaussian_sum(self) -> GaussianSumFilter:
        assert self.state is not None
        assert self.log_weights is not None
        weights = normalize_log_weights(self.log_weights[0])[0]
        means, covariances, states = self.state
        indices, counts = np.unique(_select_summary_sample(weights), return_counts=True)
        deviations = states - weights @ states
        arrays = (
            counts / _SUMMARY_SIZE,
            means[indices],
            covariances[indices],
            weights @ states,
            deviations.T * weights @ deviations,
        )
        return GaussianSumFilter(
            self.bound, self.timestamp, GaussianSumState(*(array[None] for array in arrays))
        )

    def get_state_moments(self) -> Moments:
        return self._to_gaussian_sum().get_state_moments()

    def get_posterior(self, unit: float) -> StatePosterior:
        return self._to_gaussian_sum().get_posterior(unit)
