"""Moving-horizon estimation: a filter whose recent states must lie within bounds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
lazy from scipy.optimize import nnls

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.distributions import compute_square_root
from ..base import Filter, FilterOutput, GaussianMixture, SignalDraws, StatePosterior
from ..bound_model import BoundModel, LinearizationPoint, Quantity
from ..kalman import exact, kalman
from ..kalman.posterior import SmoothedPosterior
from ..kalman.smoothing import Moments, Readout
from ..options import MovingHorizon
from ..system.arrays import build_dense_transition, build_single_row_system


def find_constrained_mode(mean: Array, covariance: Array, lower: Array, upper: Array) -> Array:
    """Return the mode of N(``mean``, ``covariance``), which may be singular, within the bounds."""
    if ((lower <= mean) & (mean <= upper)).all():
        return mean
    root = compute_square_root(covariance)
    is_finite = np.isfinite(np.r_[lower, upper])
    constraints = np.vstack([root, -root])[is_finite]
    thresholds = np.r_[lower - mean, mean - upper][is_finite]
    scale = np.maximum(np.linalg.norm(constraints, axis=1), 1e-300)
    # Minimum-norm w with constraints @ w >= thresholds, by Lawson and Hanson's reduction to NNLS.
    nnls_matrix = np.vstack([constraints.T, thresholds]) / scale
    nnls_target = np.r_[np.zeros(len(mean)), 1.0]
    nnls_matrix = nnls_matrix[:, scale > 1e-300]
    residual = (
        nnls_matrix @ nnls(nnls_matrix, nnls_target, maxiter=100 * len(nnls_target))[0]
        - nnls_target
        if nnls_matrix.size
        else nnls_target
    )
    shift = -root @ residual[:-1] / residual[-1] if abs(residual[-1]) > 1e-14 else 0.0
    return np.clip(mean + shift, lower, upper)


def _compute_readout_limits(
    vectors: Array, mean: Array, limits: Array, visible_states: list[int]
) -> Array:
    """Return the minimum and maximum (2, rows, readouts) of each readout over the state bounds.

    States not in ``visible_states``, such as inputs, are fixed at ``mean`` (rows, states).
    """
    endpoints = np.array([mean, mean])
    endpoints[..., visible_states] = limits[:, None, visible_states]
    with np.errstate(invalid="ignore"):
        terms = np.where(vectors == 0, 0.0, vectors * endpoints[:, :, None])
    return np.array([terms.min(axis=0).sum(axis=2), terms.max(axis=0).sum(axis=2)])


def _compute_readout_weights(readout: Readout, designs: Array) -> Array:
    """Return each readout's weight on each state, (rows, readouts, states)."""
    return readout.vectors * (designs if readout.weighted else np.ones(designs.shape))[:, None]


class BoundedPosterior(StatePosterior):
    """A smoother's posterior, with each state's mean and interval clipped to its bounds."""

    def __init__(self, unconstrained: SmoothedPosterior, limits: Array) -> None:
        self.unconstrained = unconstrained
        self.limits = limits
        self.bound = unconstrained.bound

    @property
    def component_count(self) -> int:
        return 1

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        layout = self.bound.layout
        readout = self.bound.get_readout(quantity)
        states = self.unconstrained.compute_readout(
            query, Readout(np.eye(layout.state_count), weighted=False)
        ).mean[..., 0]
        states = states.clip(*self.limits)
        vectors = _compute_readout_weights(readout, self.unconstrained.compute_designs(query))
        return self.unconstrained.compute_readout(query, readout)._replace(
            mean=np.matvec(vectors, states)[..., None],
            limits=_compute_readout_limits(vectors, states, self.limits, layout.public_states),
        )

    def without_bounds(self) -> StatePosterior:
        return self.unconstrained

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        draws = self.unconstrained.draw_signal(query, count, rng)
        bounded = self.compute_marginals(query, "signal")
        assert bounded.limits is not None
        shift = (
            bounded.mean[:, 0] - self.unconstrained.compute_marginals(query, "signal").mean[:, 0]
        )
        return draws._replace(signal=np.clip(draws.signal + shift, *bounded.limits))


@dataclass(frozen=True, eq=False)
class HorizonFilter(Filter):
    """Tracks the joint Gaussian of the states in a window, and reports its constrained mode.

    States that leave the window are marginalized out as in the Kalman filter, and nonlinear leaves
    are linearized at the constrained estimate. Variances ignore the bounds.
    """

    bound: BoundModel
    method: MovingHorizon
    timestamp: float | None = None
    state: Moments | None = None
    window: Moments | None = None  # without the bounds

    @cached_property
    def limits(self) -> Array:
        """The lower and the upper bound on each state."""
        lower = self.bound.layout.broadcast_to_states(self.method.lower, -np.inf)
        upper = self.bound.layout.broadcast_to_states(self.method.upper, np.inf)
        if (lower > upper).any():
            raise ValueError("MovingHorizon has a lower bound above its upper one. Swap them.")
        return np.array([lower, upper])

    def get_state_moments(self) -> Moments:
        assert self.state is not None
        return self.state

    def shift_state(self, state_index: int, shift: float) -> Self:
        # The next row is predicted from the window, whose last states are the current ones.
        assert self.window is not None
        mean, covariance = (array.copy() for array in self.window)
        index = state_index - self.bound.layout.state_count
        mean[index] += shift
        covariance[index, index] += shift**2
        return replace(super().shift_state(state_index, shift), window=Moments(mean, covariance))

    def get_posterior(self, unit: float) -> StatePosterior:
        assert self.timestamp is not None
        assert self.state is not None
        unconstrained = SmoothedPosterior.from_states(
            self.bound, self.timestamp, unit, [self.state]
        )
        return BoundedPosterior(unconstrained, self.limits)

    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        current = self
        limits = self.limits
        outputs = []
        readout = quantity and self.bound.get_readout(quantity)
        with np.errstate(all="ignore"):
            for row in range(len(y)):
                row_slice = slice(row, row + 1)
                output, current = current._filter_row(
                    rows.take_rows(row_slice), y[row_slice], readout, limits
                )
                outputs.append(output)
        output = FilterOutput.concatenate(outputs)
        if output.readout is not None and output_mask is not None:
            output = output._replace(readout=output.readout.take(output_mask))
        return output, current

    def _filter_row(
        self, rows: TimePoints, y: Array, readout: Readout | None, limits: Array
    ) -> tuple[FilterOutput, Self]:
        system = self.bound.build_system(
            rows, self.timestamp, LinearizationPoint.without_observations(1, self.state)
        )
        state_count = self.bound.layout.state_count
        family = self.bound.get_family(rows)
        matrix, noise, offset = build_dense_transition(system, 0)
        mean, covariance = self.window or (system.mean[0], system.covariance[0])
        # A new timestamp extends the window; another observation at the same one replaces its
        # state.
        is_new_time = self.timestamp is not None and rows.timestamps[0] > self.timestamp
        retained = np.eye(len(mean))[: len(mean) if is_new_time else len(mean) - state_count]
        retained = retained[max(0, len(retained) - (self.method.window - 1) * state_count) :]
        window_transition = np.vstack(
            [retained, np.pad(matrix, ((0, 0), (len(mean) - state_count, 0)))]
        )
        current_states = slice(len(retained), None)
        mean = window_transition @ mean
        covariance = window_transition @ covariance @ window_transition.T
        mean[current_states] += offset
        covariance[current_states, current_states] += noise

        design = system.compute_signal_weights()
        window_system = build_single_row_system(
            mean, covariance, np.pad(design[0], (len(retained), 0))
        )
        run = kalman.run_filter(window_system, *exact.transform_observations(family, y[None]))
        window = Moments(run.mean[0], run.covariance[0])
        mode = find_constrained_mode(*window, *np.tile(limits, len(mean) // state_count))
        state = Moments(
            mode[current_states, None], window.covariance[current_states, current_states].copy()
        )

        def make_bounded_marginals(vectors: Array, mean: Array, variance: Array) -> GaussianMixture:
            readout_limits = _compute_readout_limits(
                vectors, mean[None], limits, self.bound.layout.public_states
            )
            return GaussianMixture.with_equal_weights(
                (vectors @ mean)[..., None], variance
            )._replace(limits=readout_limits)

        # Predict the observation from the constrained estimate, not from the window's mean.
        previous_mean = system.mean[0] if self.state is None else self.state.mean[:, 0]
        signal = make_bounded_marginals(
            design[None], np.clip(matrix @ previous_mean + offset, *limits), run.variance
        )
        run.signal[:] = signal.mean[0]
        filtered_readout = None
        if readout is not None:
            vectors = _compute_readout_weights(readout, design)
            filtered_readout = make_bounded_marginals(
                vectors,
                mode[current_states],
                np.vecdot(vectors @ state.covariance, vectors).clip(0),
            )
        output = FilterOutput(
            exact.compute_log_densities(family, y, run)[0], signal, filtered_readout
        )
        return output, replace(
            self, timestamp=float(rows.timestamps[0]), state=state, window=window
        )
