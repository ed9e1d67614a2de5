"""The causal filter whose state is a single Gaussian.

For Gaussian observations this is the Kalman filter. Any other observation is replaced by the
Gaussian pseudo-observation that gives the same posterior mean and variance (assumed-density
filtering), and a nonlinear leaf by its linearization.
"""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints, concatenate_rows
from ..approximate import expectation_propagation, moment_matching
from ..base import Filter, FilterOutput, GaussianMixture, StatePosterior
from ..bound_model import BoundModel, LinearizationPoint, Quantity
from ..system.arrays import System
from . import exact, kalman
from .posterior import SmoothedPosterior
from .smoothing import Moments, get_last_state, smooth_readouts, with_initial_state

# Observation counts at which the assumed-density filter reruns EP on all observations so far.
_REFINEMENT_COUNTS = (4, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512)
# Refinement stops once it moves no state by this many sds, given at least this many observations
# and two per state. With fewer, the distribution may be too diffuse to move.
_REFINEMENT_TOLERANCE = 0.05
_MIN_OBSERVATIONS = 16
# On a log or logit scale, the signal's sd must also be below this: sparse counts leave it skewed.
_MAX_SIGNAL_SD = 0.5
# Timestamps per batch when linearization and moment matching depend on each other.
_NONLINEAR_BATCH = 32
# Maximum alternations between linearization and moment matching.
_MAX_ROUNDS = 5


def _measure_state_change(before: Moments, after: Moments) -> float:
    """Return the largest change in any state's mean and sd, in units of its new sd."""
    old_sd, new_sd = (np.sqrt(moments.covariance.diagonal().clip(0)) for moments in (before, after))
    return float(
        np.max(np.hypot((after.mean - before.mean)[:, 0], new_sd - old_sd) / (new_sd + 1e-300))
    )


@dataclass(frozen=True, eq=False)
class GaussianFilter(Filter):
    """A filter whose state at ``timestamp`` is Gaussian."""

    bound: BoundModel
    timestamp: float | None = None
    state: Moments | None = None
    # The observations so far; None once refinement has stopped.
    initial_observations: tuple[tuple[TimePoints, Array], ...] | None = None

    @classmethod
    def with_refinement(cls, bound: BoundModel) -> GaussianFilter:
        """Return a filter that periodically reruns EP on its initial observations.

        Their moments were first matched against a diffuse prior, which loses information such as
        the upper bound that a run of zero counts puts on the rate.
        """
        return cls(
            bound,
            initial_observations=None
            if bound.layout.input_columns or bound.model.family.is_kalman_exact
            else (),
        )

    def get_state_moments(self) -> Moments:
        assert self.state is not None
        return self.state

    def shift_state(self, state_index: int, shift: float) -> Self:
        # Refining the initial sites would undo the shift.
        return replace(super().shift_state(state_index, shift), initial_observations=None)

    def get_posterior(self, unit: float) -> StatePosterior:
        assert self.timestamp is not None
        assert self.state is not None
        return SmoothedPosterior.from_states(self.bound, self.timestamp, unit, [self.state])

    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        output_mask = np.ones(len(y), bool) if output_mask is None else output_mask
        batch_length = len(y)
        if self.bound.layout.nonlinear_term and not self.bound.get_family(rows).is_kalman_exact:
            batch_length = _NONLINEAR_BATCH * self.bound.model.output_count
        batch_ends = sorted({*range(batch_length, len(y), batch_length), len(y)})
        current = self
        outputs = []
        start_row = 0
        with np.errstate(all="ignore"):
            while start_row < len(y):
                stop_row = min(
                    batch_ends[bisect(batch_ends, start_row)],
                    start_row + current._count_rows_until_refinement(y[start_row:]),
                )
                row_slice = slice(start_row, stop_row)
                batch = rows.take_rows(row_slice)
                start_row = stop_row
                output, state = current._filter_batch(
                    batch, y[row_slice], quantity, output_mask[row_slice]
                )
                current = replace(current, timestamp=float(batch.timestamps[-1]), state=state)
                current = current._refine_initial_sites(batch, y[row_slice])
                outputs.append(output)
        return FilterOutput.concatenate(outputs), current

    def compute_batch_logliks(self, rows: TimePoints, y: Array) -> Array:
        family = self.bound.get_family(rows)
        batch_y = np.tile(y, (self.bound.batch_size, 1))
        if not (family.is_kalman_exact and self.bound.layout.nonlinear_term):
            return super().compute_batch_logliks(rows, y)
        linearization_point = LinearizationPoint(*exact.transform_observations(family, batch_y))
        run = self.bound.run_linearizing_filter(rows, None, linearization_point)
        return kalman.compute_loglik(run.y, run.noise, *run.predictions) + family.log_jacobian(
            batch_y
        )

    def predict_from_origins(
        self, rows: TimePoints, y: Array, origins: Array, horizon: int
    ) -> GaussianMixture:
        family = self.bound.get_family(rows)
        if self.bound.layout.nonlinear_term:
            return super().predict_from_origins(rows, y, origins, horizon)
        if family.is_kalman_exact:
            targets, noise = exact.transform_observations(family, y[None])
        else:
            targets, noise = self.filter_rows(rows, y)[0].pseudo_observations[:, None]  # type: ignore[index]
        system = with_initial_state(self.bound.build_system(rows, self.timestamp), self.state)
        mean, variance = kalman.predict_from_origins(system, targets, noise, origins, horizon)
        return GaussianMixture.with_equal_weights(mean[:, None, None], variance[:, None].clip(0))

    def _count_rows_until_refinement(self, y: Array) -> int:
        """Return the number of rows of ``y`` up to and including the next refinement."""
        if self.initial_observations is None:
            return len(y)
        observation_count = sum(len(values) for _, values in self.initial_observations)
        due_rows = np.flatnonzero(~np.isnan(y))[
            _REFINEMENT_COUNTS[bisect(_REFINEMENT_COUNTS, observation_count)]
            - observation_count
            - 1 :
        ]
        return int(due_rows[0]) + 1 if len(due_rows) else len(y)

    def _refine_initial_sites(self, rows: TimePoints, y: Array) -> Self:
        """Append the rows to ``initial_observations``, and rerun EP on them all if that is due."""
        is_observed = ~np.isnan(y)
        if self.initial_observations is None or not is_observed.any():
            return self
        initial_observations = (
            *self.initial_observations,
            (rows.take_rows(is_observed), y[is_observed]),
        )
        if sum(len(values) for _, values in initial_observations) not in _REFINEMENT_COUNTS:
            return replace(self, initial_observations=initial_observations)
        rows = concatenate_rows([chunk for chunk, _ in initial_observations])
        y = np.hstack([chunk for _, chunk in initial_observations])
        system = self.bound.build_system(rows)
        state = self.get_state_moments()
        family = self.bound.get_family(rows)
        has_converged = False
        ep_result = expectation_propagation.compute_likelihood(system, family, y[None])
        if np.isfinite(ep_result.value[0]):
            run = kalman.run_filter(system, *ep_result.pseudo_observations)
            is_precise = (
                family.has_data_units or np.median(run.variance[0, -4:]) < _MAX_SIGNAL_SD**2
            )
            previous_state = state
            state = get_last_state(run)
            has_converged = (
                is_precise and _measure_state_change(previous_state, state) < _REFINEMENT_TOLERANCE
            )
        has_enough_data = len(y) >= max(_MIN_OBSERVATIONS, 2 * self.bound.layout.state_count)
        is_finished = len(y) == _REFINEMENT_COUNTS[-1] or (has_enough_data and has_converged)
        return replace(
            self, state=state, initial_observations=None if is_finished else ((rows, y),)
        )

    def _filter_batch(
        self, rows: TimePoints, y: Array, quantity: Quantity | None, output_mask: Array
    ) -> tuple[FilterOutput, Moments]:
        bound = self.bound
        family = self.bound.get_family(rows)
        readout = None
        system = log_density = None
        if family.is_kalman_exact:
            targets, noise = exact.transform_observations(family, y[None])
        else:
            system, (targets, noise), log_density = self._match_moments(rows, y)
        linearization_point = LinearizationPoint(targets[0], noise[0], self.state)
        if system is None and bound.layout.nonlinear_term and quantity is None:
            predicted = bound.run_linearizing_filter(rows, self.timestamp, linearization_point)
        else:
            system = system or with_initial_state(
                bound.build_system(rows, self.timestamp, linearization_point), self.state
            )
            if quantity is None:
                predicted = kalman.run_filter(system, targets, noise)
            else:
                request = np.flatnonzero(output_mask), bound.get_readout(quantity)
                filtered = smooth_readouts(
                    system, targets.T.copy(), noise[0], *request, causal=True
                )
                predicted = filtered.run
                readout = GaussianMixture.with_equal_weights(filtered.mean, filtered.variance)
        if log_density is None:
            log_density = exact.compute_log_densities(family, y, predicted)
        signal = GaussianMixture.with_equal_weights(
            predicted.signal.T[..., None], predicted.variance.T.clip(0)
        )
        output = FilterOutput(log_density[0], signal, readout, np.vstack([targets, noise]))
        return output, get_last_state(predicted)

    def _match_moments(
        self, rows: TimePoints, y: Array
    ) -> tuple[System, tuple[Array, Array], Array]:
        """Return the system, the Gaussian pseudo-observations for ``y``, and its log densities."""
        family = self.bound.get_family(rows)
        sites = None
        system = self.bound.build_system(
            rows, self.timestamp, LinearizationPoint.without_observations(len(y), self.state)
        )
        for _ in range(_MAX_ROUNDS):
            initialized_system = with_initial_state(system, self.state)
            sites, log_density = moment_matching.compute_causal_sites(
                initialized_system, family, y[None]
            )
            if not self.bound.layout.nonlinear_term:
                break
            linearization_point = LinearizationPoint(
                *sites.take(0).to_pseudo_observations(), self.state
            )
            previous_system = system
            system = self.bound.build_system(rows, self.timestamp, linearization_point)
            same_design = np.allclose(previous_system.design, system.design, 1e-8, 0)
            if same_design and np.allclose(previous_system.table, system.table, 1e-8, 1e-10):
                break
        assert sites is not None
        return with_initial_state(system, self.state), sites.to_pseudo_observations(), log_density
