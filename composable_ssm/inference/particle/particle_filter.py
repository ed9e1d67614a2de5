"""The causal particle filter. Each particle is a Kalman mean, and all share one covariance.

Only the signal and the states of a nonlinear leaf are sampled (Rao-Blackwellization).
"""

import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.distributions import compute_square_root
from ..approximate.tabulation import iterate_tabulated_chunks
from ..base import (
    Filter,
    FilterOutput,
    GaussianMixture,
    SignalDraws,
    StatePosterior,
    check_finite_log_densities,
)
from ..bound_model import BoundModel, Quantity
from ..kalman import kalman
from ..kalman.posterior import SmoothedPosterior
from ..kalman.smoothing import Moments, get_initial_state, with_initial_state
from ..kernels.particles import (
    ParticleSet,
    ParticleTrace,
    filter_particle_rows,
    needs_resampling,
    select_ancestors,
)
from ..kernels.smoother import predict_columns
from ..kernels.tabulated import TabulatedObservations
from ..options import Particle
from ..system.terms import DenseTerm
from . import smc
from .resampling import RESAMPLERS, normalize_log_weights, resample_systematic

# Size of the equally weighted sample that summarizes the particles in outputs.
_SUMMARY_SIZE = 256
# Rows per chunk when only the likelihood is needed, which bounds the size of the trace.
_CHUNK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class ParticleFilter(Filter):
    """A filter whose state at ``timestamp`` is a set of weighted particles."""

    bound: BoundModel
    method: Particle
    rng: np.random.Generator  # copied before each use
    timestamp: float | None = None
    state: Moments | None = None
    log_weights: Array | None = None
    # Rejuvenating near-static states improves state estimates, but biases the likelihood.
    rejuvenates: bool = True

    @property
    def particle_count(self) -> int:
        """The number of particles."""
        return self.method.n or 1000

    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        smc.check_memory_limit(4 * self.particle_count * self.bound.layout.state_count)
        filter_pass = _ParticleFilterPass(
            self, rows, y, quantity, np.ones(len(y), bool) if output_mask is None else output_mask
        )
        with np.errstate(all="ignore"):
            for chunk, observations, log_jacobian in iterate_tabulated_chunks(
                self.bound.get_family(rows), y[None]
            ):
                filter_pass.trace.log_density[chunk] = log_jacobian[0]
                filter_pass.assimilate_observations(observations, chunk.start)
            log_weights = np.log(self.particle_count * filter_pass.particle_set.weights)
        trace = filter_pass.trace
        readout = None
        signal = GaussianMixture.with_equal_weights(
            trace.signal[:, None], filter_pass.run.variance.T.clip(0)
        )
        if quantity is not None:
            readout = GaussianMixture.with_equal_weights(trace.readouts, trace.variances)
        return FilterOutput(trace.log_density, signal, readout), replace(
            self,
            rng=filter_pass.rng,
            timestamp=float(rows.timestamps[-1]),
            state=Moments(filter_pass.particle_set.mean, filter_pass.run.covariance[0]),
            log_weights=log_weights,
        )

    def estimate_loglik(self, rows: TimePoints, y: Array) -> float:
        """Return the log of an unbiased estimate of the likelihood, with rejuvenation disabled."""
        current = replace(self, rejuvenates=False)
        chunk_log_densities = []
        for start_row in range(0, len(y), _CHUNK_ROWS):
            chunk = slice(start_row, start_row + _CHUNK_ROWS)
            output, current = current.filter_rows(rows.take_rows(chunk), y[chunk])
            chunk_log_densities.append(output.log_density)
        check_finite_log_densities(log_densities := np.concatenate(chunk_log_densities))
        return float(log_densities.sum())

    def get_state_moments(self) -> Moments:
        assert self.state is not None
        assert self.log_weights is not None
        weights = normalize_log_weights(self.log_weights)[0]
        center = (self.state.mean @ weights)[:, None]
        deviations = self.state.mean - center
        return Moments(center, self.state.covariance + deviations * weights @ deviations.T)

    def get_posterior(self, unit: float) -> StatePosterior:
        assert self.timestamp is not None
        assert self.state is not None
        assert self.log_weights is not None
        if self.bound.layout.nonlinear_term:
            # Paths come from the linearization about a Gaussian fitted to all the particles.
            smoother = SmoothedPosterior.from_states(
                self.bound, self.timestamp, unit, [self.get_state_moments()]
            )
            return ParticlePosterior(self, smoother)
        weights = normalize_log_weights(self.log_weights)[0]
        indices = resample_systematic(weights[None], self.particle_count, np.random.default_rng(0))[
            0
        ]
        state = self.state._replace(mean=self.state.mean[:, indices].copy())
        return SmoothedPosterior.from_states(self.bound, self.timestamp, unit, [state])


class ParticlePosterior(StatePosterior):
    """Forecasts by simulating the particles. Earlier times and joint draws use ``smoother``."""

    def __init__(self, particles: ParticleFilter, smoother: StatePosterior) -> None:
        self.particles = particles
        self.smoother = smoother
        self.bound = particles.bound

    @property
    def component_count(self) -> int:
        return _SUMMARY_SIZE

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        mean = np.empty(
            (len(query.timestamps), len(self.bound.get_readout(quantity).vectors), _SUMMARY_SIZE)
        )
        variance = np.empty(mean.shape[:2])
        order = np.argsort(query.timestamps, kind="stable")
        past_rows, future_rows = np.split(
            order, [np.count_nonzero(query.timestamps < self.particles.timestamp)]
        )
        if len(past_rows):
            smoothed = self.smoother.compute_marginals(query.take_rows(past_rows), quantity)
            mean[past_rows] = smoothed.mean
            variance[past_rows] = smoothed.variance[..., 0]
        if len(future_rows):
            output, _ = self.particles.filter_rows(
                query.take_rows(future_rows), np.full(len(future_rows), np.nan), quantity
            )
            assert output.readout is not None
            mean[future_rows] = output.readout.mean
            variance[future_rows] = output.readout.variance[..., 0]
        return GaussianMixture.with_equal_weights(mean, variance)

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        return self.smoother.draw_signal(query, count, rng)


class _ParticleFilterPass:
    """The mutable state of one pass of the particle filter over ``rows``."""

    def __init__(
        self,
        initial_filter: ParticleFilter,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None,
        output_mask: Array,
    ) -> None:
        self.initial_filter = initial_filter
        self.rows = rows
        self.rng = copy.deepcopy(initial_filter.rng)
        bound = self.bound = initial_filter.bound
        state_count = bound.layout.state_count
        term = bound.layout.nonlinear_term
        particle_count = initial_filter.particle_count
        self.system = bound.build_linear_system(rows, initial_filter.timestamp)
        mean, covariance = initial_filter.state or get_initial_state(self.system, 1)
        self.particle_set = ParticleSet(
            np.array(np.broadcast_to(mean, (state_count, particle_count)), order="C"),
            normalize_log_weights(
                np.zeros(particle_count)
                if initial_filter.log_weights is None
                else initial_filter.log_weights
            )[0],
            initial_filter.method.proposal == "guided",
            term is None,
            term is None and initial_filter.method.resampling == "systematic",
            np.ones(state_count if initial_filter.rejuvenates else 0, bool),
            np.empty(particle_count, np.intp),
            np.empty((state_count, particle_count)),
            np.empty((4, particle_count)),
        )
        # The covariance does not depend on the observed values, so use zeros for them.
        initialized_system = with_initial_state(self.system, Moments(mean[:, :1], covariance))
        self.run = kalman.create_run(
            initialized_system, 0 * y[None], np.zeros((1, len(y))), store_gains=True
        )
        if term:
            self.particle_set.rejuvenation_mask[term.start : term.stop] = False
        vectors, weighted = (
            bound.get_readout(quantity) if quantity else (np.empty((0, state_count)), False)
        )
        shape = np.count_nonzero(output_mask), len(vectors)
        self.trace = ParticleTrace(
            np.empty(len(y)),
            np.empty((len(y), _SUMMARY_SIZE)),
            np.where(output_mask, np.cumsum(output_mask) - 1, -1),
            np.array(vectors, order="C"),
            weighted,
            np.empty((*shape, _SUMMARY_SIZE)),
            np.empty(shape),
            np.empty(_SUMMARY_SIZE, np.intp),
        )

    def assimilate_observations(self, observations: TabulatedObservations, first_row: int) -> None:
        """Filter ``observations``, which start at ``first_row``, resampling when needed."""
        kernel_args = (self.system, self.run, self.particle_set)
        term = self.bound.layout.nonlinear_term
        row = first_row
        stop = first_row + observations.y.shape[1]
        weights = self.particle_set.weights
        resample = RESAMPLERS[self.initial_filter.method.resampling]
        while row < stop:
            if not self.particle_set.kernel_resamples and needs_resampling(weights):
                self.particle_set.ancestors[:] = resample(weights[None], len(weights), self.rng)[0]
                select_ancestors(*kernel_args, row)
            if term:
                self._predict_particles(term, row)
            span = first_row, row, row + 1 if term else stop
            row = filter_particle_rows(*kernel_args, observations, self.trace, span, self.rng)

    def _predict_particles(self, term: DenseTerm, row: int) -> None:
        """Predict the means at ``row``. Particles outside the leaf's domain get weight 0."""
        mean = self.particle_set.mean
        weights = self.particle_set.weights
        previous_states = mean[term.start : term.stop].copy()
        predict_columns(self.system, row, mean, self.particle_set.scratch)
        is_invalid = ~self._simulate_leaf(term, row, previous_states)
        if is_invalid.any():
            mean[:, is_invalid] = mean[:, [is_invalid.argmin()]]
            valid_weight = weights[~is_invalid].sum()
            self.trace.log_density[row] += np.log(valid_weight)
            weights[:] = (
                np.where(is_invalid, 0.0, weights) / valid_weight
                if valid_weight
                else 1 / len(weights)
            )

    def _simulate_leaf(self, term: DenseTerm, row: int, previous_states: Array) -> Array:
        """Draw a nonlinear leaf's states; return a mask of the particles still in its domain."""
        leaf = term.leaf
        rows = self.rows
        mean = self.particle_set.mean[term.start : term.stop]
        values = leaf.pack_parameters(self.bound.values[term.name])
        size = leaf.states
        previous_timestamp = rows.timestamps[row - 1] if row else self.initial_filter.timestamp
        if previous_timestamp is None:
            root = compute_square_root(
                self.run.covariance[0, term.start :, term.start :][:size, :size]
            )
            mean[:size] = previous_states[:size] + root @ self.rng.standard_normal(
                previous_states[:size].shape
            )
        else:
            time_step = (rows.timestamps[row] - previous_timestamp) / rows.unit
            held_inputs = previous_states[size + 1 :, 0].copy()
            start_time = rows.local_times[row] - time_step
            mean[:size] = leaf.advance_states(
                values, start_time, time_step, previous_states[:size].T, held_inputs, self.rng
            ).T
        signals = leaf.compute_outputs(
            values, rows.local_times[row], mean[:size].T, mean[size + 1 :, 0].copy()
        )
        mean[size] = signals[:, self.system.output[row] % signals.shape[1]]
        return np.isfinite(mean[:size].sum(axis=0) + signals.sum(axis=1))
