"""The causal filter under `Jumps` and `Volatility`, and its forecast distribution."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints, repeat_for_outputs
from ..base import Filter, FilterOutput, GaussianMixture, SignalDraws, StatePosterior
from ..bound_model import BoundModel, Quantity
from ..kalman.posterior import SmoothedPosterior
from ..kalman.smoothing import Moments
from ..kernels.gaussian_sum_arrays import BranchSpec, GaussianSumState, GaussianSumTrace
from ..particle.resampling import resample_systematic
from ..system.arrays import System
from ..system.noise_multipliers import NoiseMultipliers
from . import gaussian_sum
from .gaussian_sum import Checkpoints, TraceOptions
from .modes import Branches, build_branch_spec
from .predictive import (
    SwitchingPredictive,
    VolatilityMoments,
    add_jump_variance,
    add_volatility_variance,
    compute_log_volatility,
)

# Maximum mixture components. Each costs a few Kalman filters, so models with many states get fewer.
_CAPACITY = 10
_LARGE_STATE_COUNT = 24
_LARGE_STATE_CAPACITY = 5
# Components when only the most probable one is used, as in scoring and in jump detection.
SEARCH_CAPACITY = 4
# Number of simulated future volatility paths. Each needs its own system.
_VOLATILITY_PATHS = 128
# Components below this weight do not affect any practical quantile.
_MIN_WEIGHT = 1e-4


def choose_capacity(bound: BoundModel) -> int:
    """Return the maximum number of mixture components for ``bound``."""
    if not bound.layout.channels.jump_terms:
        return 1
    return _CAPACITY if bound.layout.state_count < _LARGE_STATE_COUNT else _LARGE_STATE_CAPACITY


class GaussianSumResult(NamedTuple):
    """The result of one pass of the Gaussian-sum filter."""

    trace: GaussianSumTrace
    sum_state: GaussianSumState
    branches: Branches
    system: System
    volatility: System | None
    branch_spec: BranchSpec


def run_gaussian_sum(
    bound: BoundModel,
    rows: TimePoints,
    y: Array,
    options: TraceOptions,
    timestamp: float | None,
    sum_state: GaussianSumState | int,
    checkpoints: Checkpoints | None = None,
) -> GaussianSumResult:
    """Filter from ``sum_state``; an integer starts from the prior, with that component capacity."""
    layout = bound.layout
    timeline = layout.build_timeline([rows], timestamp)
    system = layout.assemble_system(
        bound.values, timeline, np.zeros(bound.batch_size, np.intp)
    ).system
    volatility = None
    if bound.volatility is not None:
        volatility = bound.volatility.build_system(
            repeat_for_outputs(rows, len(layout.channels.volatility_terms)), timestamp
        )
    if isinstance(sum_state, int):
        sum_state = gaussian_sum.make_initial_state(system, volatility, sum_state)
    else:
        sum_state = GaussianSumState(*(array.copy() for array in sum_state))
    branches = Branches.from_time_steps(
        layout, bound.values, timeline.time_steps.repeat(bound.batch_size, axis=0)
    )
    branch_spec = build_branch_spec(layout, bound.values, system, branches)
    batch_y = np.tile(y, (bound.batch_size, 1))
    trace = gaussian_sum.run_filter(
        system,
        volatility,
        branch_spec,
        bound.get_family(rows),
        batch_y,
        sum_state,
        options,
        checkpoints,
    )
    return GaussianSumResult(trace, sum_state, branches, system, volatility, branch_spec)


def _stack_top_components(states: list[GaussianSumState]) -> GaussianSumState:
    """Return a batch that holds the most probable component of each of ``states``."""
    stacked = GaussianSumState(*map(np.concatenate, zip(*states, strict=True)))
    top = np.arange(len(states))[:, None], stacked.weights.argmax(axis=1)[:, None]
    return stacked._replace(
        weights=np.ones((len(states), 1)),
        means=stacked.means[top],
        covariances=stacked.covariances[top],
    )


@dataclass(frozen=True, eq=False)
class GaussianSumFilter(Filter):
    """A Gaussian mixture for the state at ``timestamp``, and one Gaussian for the volatility."""

    bound: BoundModel
    timestamp: float | None = None
    state: GaussianSumState | None = None

    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        bound = self.bound
        channels = self.bound.layout.channels
        options = TraceOptions(predictions=True, readout=quantity and bound.get_readout(quantity))
        trace, sum_state, *_ = run_gaussian_sum(
            bound, rows, y, options, self.timestamp, self.state or choose_capacity(bound)
        )
        weights, mean, variance = trace.predicted[0].swapaxes(0, 1)
        batch_indices = np.zeros(mean.shape[1], np.intp)
        signal = GaussianMixture(mean[:, None], variance[:, None], weights, batch_indices)
        if channels.volatility_terms:
            scaled_variance, sd = trace.scaled[0].T
            noise_mask = channels.volatility_masks[:, -1]
            log_mean, log_variance = (
                trace.volatility[0, ..., field] @ noise_mask for field in (0, 1)
            )
            scaled_variance = (scaled_variance * np.exp(2 * sd**2))[:, None, None]
            signal = add_volatility_variance(
                signal, VolatilityMoments(log_mean, np.sqrt(log_variance), scaled_variance, sd)
            )
        time_steps = np.diff(
            rows.timestamps,
            prepend=rows.timestamps[0] if self.timestamp is None else self.timestamp,
        )
        readout = None
        if quantity is not None:
            filtered = trace.filtered[
                0, slice(None) if output_mask is None else output_mask
            ].swapaxes(1, 2)
            readout = GaussianMixture(
                *np.split(filtered[:, 1:], 2, axis=1), filtered[:, 0], batch_indices
            )  # type: ignore[call-arg]
        signal = add_jump_variance(signal, bound, rows, "reading", time_steps / rows.unit)
        output = FilterOutput(trace.log_density[0], signal, readout)
        return output, replace(self, timestamp=float(rows.timestamps[-1]), state=sum_state)

    def predict_from_origins(
        self, rows: TimePoints, y: Array, origins: Array, horizon: int
    ) -> GaussianMixture:
        """Forecast from each origin's most probable component, assuming no further event."""
        bound = self.bound
        if bound.model.output_count > 1:  # the windows of a batch must have the same outputs
            return super().predict_from_origins(rows, y, origins, horizon)
        options = TraceOptions(predictions=True)
        checkpoints = Checkpoints(origins.tolist(), [])
        initial_state = self.state or min(choose_capacity(bound), SEARCH_CAPACITY)
        result = run_gaussian_sum(
            bound, rows, y, options, self.timestamp, initial_state, checkpoints
        )
        windows = origins[:, None] + np.arange(horizon)
        is_in_range = windows < len(y)
        windows = np.minimum(windows, len(y) - 1)
        volatility = result.volatility
        if volatility is not None:
            leaf_count = len(bound.layout.channels.volatility_terms)
            volatility_rows = windows[..., None] * leaf_count + np.arange(leaf_count)
            volatility = volatility.take_windows(volatility_rows.reshape(len(origins), -1))
        system = result.system.take_windows(windows)
        branch_spec = gaussian_sum.make_default_branch_spec(system)._replace(
            base_factors=result.branch_spec.base_factors, scaled_by=result.branch_spec.scaled_by
        )
        forecast_trace = gaussian_sum.run_filter(
            system,
            volatility,
            branch_spec,
            bound.get_family(rows).select_rows((1, len(y)), (0, windows)),
            np.full(windows.shape, np.nan),
            _stack_top_components(checkpoints.states),
            options,
        )
        return GaussianMixture.concatenate(
            [
                self._get_top_prediction(forecast_trace, is_in_range),
                self._get_top_prediction(result.trace, np.s_[0, origins[0] :]),
            ]
        )

    def _get_top_prediction(self, trace: GaussianSumTrace, index: Any) -> GaussianMixture:
        """Return the most probable component at ``index`` (batch, rows), at median volatility."""
        predicted = trace.predicted[index]
        _, mean, variance = predicted[np.arange(len(predicted)), :, predicted[:, 0].argmax(1)].T
        variance = variance + trace.scaled[index][:, 0]
        mixture = GaussianMixture.with_equal_weights(mean[:, None, None], variance[:, None])
        if self.bound.volatility is None:
            return mixture
        noise_mask = self.bound.layout.channels.volatility_masks[:, -1:]
        return mixture._replace(noise_scale=np.exp(trace.volatility[index][..., 0] @ noise_mask))

    def get_state_moments(self) -> Moments:
        assert self.state is not None
        weights, means, covariances = (array[0] for array in self.state[:3])
        deviations = means - weights @ means
        covariance = np.tensordot(weights, covariances, 1) + deviations.T * weights @ deviations
        return Moments((weights @ means)[:, None], covariance)

    def get_posterior(self, unit: float) -> StatePosterior:
        assert self.timestamp is not None
        assert self.state is not None
        return SwitchingForecast(self.bound, self.timestamp, unit, self.state)


class SwitchingForecast(SwitchingPredictive):
    """The forecast from a Gaussian-sum state. Future volatility scales the process noise."""

    def __init__(
        self, bound: BoundModel, timestamp: float, unit: float, sum_state: GaussianSumState
    ) -> None:
        retained = np.flatnonzero(sum_state.weights[0] > _MIN_WEIGHT)
        self.weights = sum_state.weights[0, retained] / sum_state.weights[0, retained].sum()
        self.unit = unit
        self.states = [
            Moments(sum_state.means[0, k, :, None], sum_state.covariances[0, k]) for k in retained
        ]
        volatility = None
        if bound.volatility is not None:
            state = Moments(sum_state.volatility_mean.T, sum_state.volatility_covariance[0])
            volatility = SmoothedPosterior.from_states(bound.volatility, timestamp, unit, [state])
        conditional = SmoothedPosterior.from_states(
            bound, timestamp, unit, self.states, self.weights
        )
        super().__init__(conditional, timestamp, timestamp, volatility)

    def _condition_on_volatility(self, query: TimePoints, log_factors: Array) -> BoundModel:
        """Return the model batched over the paths of ``log_factors`` (paths, rows, leaves)."""
        order = np.argsort(query.timestamps, kind="stable")
        no_events = np.zeros((1, len(order), len(self.channels.jump_terms)))
        noise_multipliers = NoiseMultipliers.from_rows(
            query.timestamps[order], no_events, no_events, log_factors[:, order]
        )
        return replace(self.bound, batch_size=len(log_factors), noise_multipliers=noise_multipliers)

    def _decompose_variance(
        self, query: TimePoints, quantity: Quantity
    ) -> tuple[GaussianMixture, Array, Array]:
        if self.volatility is None or not len(query.timestamps):
            return super()._decompose_variance(query, quantity)
        mean, variance = compute_log_volatility(
            self.volatility, query, len(self.channels.volatility_terms)
        )
        # The variance is linear in the multipliers: evaluate it with them at 0 and at their means.
        without_noise, at_mean_noise = (
            SmoothedPosterior.from_states(
                self._condition_on_volatility(query, log_factors[None]),
                self.last_timestamp,
                self.unit,
                self.states,
                self.weights,
            ).compute_marginals(query, quantity)
            for log_factors in (mean - 100.0, mean + variance)
        )
        # Process noise accumulates over many volatility clusters, so its multiplier varies less
        # than the volatility.
        order = np.argsort(query.timestamps, kind="stable")
        rng = np.random.default_rng(0)
        deviations = (self._draw_volatility(query, _VOLATILITY_PATHS, rng) - mean).sum(axis=2)[
            :, order
        ]
        time_steps = np.diff(query.timestamps[order], prepend=self.last_timestamp) + 1e-300
        sd = np.empty(len(order))
        sd[order] = np.log(np.cumsum(time_steps * np.exp(2 * deviations), axis=1)).std(axis=0) / 2
        return without_noise, np.maximum(at_mean_noise.variance - without_noise.variance, 0.0), sd

    def _draw_conditional(
        self, query: TimePoints, count: int, rng: np.random.Generator
    ) -> tuple[SignalDraws, Array]:
        if self.volatility is None or not len(query.timestamps):
            return super()._draw_conditional(query, count, rng)
        log_factors = self._draw_volatility(query, min(count, _VOLATILITY_PATHS), rng)
        components = rng.permutation(
            resample_systematic(self.weights[None], len(log_factors), rng)[0]
        )
        states = [self.states[component] for component in components]
        posterior = SmoothedPosterior.from_states(
            self._condition_on_volatility(query, log_factors),
            self.last_timestamp,
            self.unit,
            states,
        )
        draws = posterior.draw_signal(query, count, rng)
        return draws, log_factors[draws.batch_indices]
