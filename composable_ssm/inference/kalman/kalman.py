"""Likelihoods, gradients and smoothed signals for a batch of linear Gaussian systems.

``y`` and ``noise`` (a variance) have shape (batch, rows). NaN in ``y`` is a missing observation.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._jit.lanes import LANE_COUNT
from ..._types import Array
from ..kernels.backward import compute_gain_quadratics, compute_score_projections
from ..kernels.filter_run import PADDED_VECTOR_ROWS, VECTOR_WORK_ROWS, FilterRun
from ..kernels.forward import filter_rows, sum_log_densities
from ..kernels.gradient import accumulate_gradient
from ..kernels.smoother import solve_columns
from ..system.arrays import System

# Number of floats of stored states that fit in a CPU core's cache.
_CACHE_FLOATS = 2**17


class LoglikGradient(NamedTuple):
    """Each batch element's log-likelihood gradient, shaped like the system and the noise."""

    system: System
    noise: Array


def allocate_workspace(system: System) -> Array:
    """Return the scratch array that the kernels need for ``system``."""
    state_count = system.mean.shape[1]
    return np.zeros((VECTOR_WORK_ROWS + 4 * state_count + system.loading.shape[1], state_count))


def _allocate_padded_workspace(state_count: int) -> Array:
    """Return `FilterRun.padded_work`, aligned so that no vector spans two cache lines."""
    shape = (PADDED_VECTOR_ROWS + state_count, -(-state_count // LANE_COUNT) * LANE_COUNT)
    size = math.prod(shape)
    buffer = np.zeros(size + LANE_COUNT)
    start = -(buffer.__array_interface__["data"][0] // buffer.itemsize) % LANE_COUNT
    return buffer[start : start + size].reshape(shape)


def choose_segment_length(row_count: int, state_count: int, floats_per_row: int) -> int:
    """Return the number of rows in a checkpoint segment, whose states are stored at once."""
    return max(
        1,
        min(
            row_count, max(_CACHE_FLOATS // floats_per_row, min(state_count, math.isqrt(row_count)))
        ),
    )


def create_run(
    system: System,
    y: Array,
    noise: Array,
    *,
    store_gains: bool = False,
    stored_state_count: int = 0,
) -> FilterRun:
    """Return a run for the first ``len(y)`` batch elements, at their initial distribution."""
    batch_size = len(y)
    state_count = system.mean.shape[1]
    return FilterRun(
        0,
        y,
        noise,
        system.mean[:batch_size].copy(),
        system.covariance[:batch_size].copy(),
        np.empty(y.shape),
        np.empty(y.shape),
        np.empty((batch_size, y.shape[1] if store_gains else 0, state_count)),
        np.empty((batch_size, stored_state_count, state_count)),
        np.empty((batch_size, stored_state_count, state_count, state_count)),
        allocate_workspace(system),
        _allocate_padded_workspace(state_count),
    )


def disable_state_storage(run: FilterRun) -> FilterRun:
    """Return a view of ``run`` that does not store per-row means and covariances."""
    return run._replace(means=run.means[:, :0], covariances=run.covariances[:, :0])


def run_filter(system: System, y: Array, noise: Array, *, store_gains: bool = False) -> FilterRun:
    """Run the Kalman filter over all rows."""
    run = create_run(system, y, noise, store_gains=store_gains)
    filter_rows(system, run, 0, y.shape[1])
    return run


def predict_from_origins(
    system: System, y: Array, noise: Array, origins: Array, horizon: int
) -> Array:
    """Return the means and variances of `Filter.predict_from_origins`, for one batch element."""
    run = create_run(system, y, noise)
    forecast_run = create_run(system, np.nan * y, noise)
    forecasts = []
    row_count = y.shape[1]
    filter_rows(system, run, 0, int(origins[0]))
    for start_row, stop_row in zip(
        origins.tolist(), [*origins[1:].tolist(), row_count], strict=True
    ):
        forecast_run.mean[:] = run.mean
        forecast_run.covariance[:] = run.covariance
        filter_rows(system, forecast_run, start_row, min(start_row + horizon, row_count))
        forecasts.append(
            np.vstack(
                [moment[:, start_row : start_row + horizon] for moment in forecast_run.predictions]
            )
        )
        filter_rows(system, run, start_row, stop_row)
    return np.hstack([*forecasts, np.vstack(run.predictions)[:, origins[0] :]])


def compute_log_densities(y: Array, noise: Array, signal: Array, variance: Any) -> Array:
    """Return each observation's one-step predictive log density, or 0 if it is missing."""
    total_variance = variance + noise
    terms = y - signal
    terms *= terms
    terms /= total_variance
    terms += np.log(total_variance)
    terms += math.log(2 * math.pi)
    terms *= -0.5
    if np.isnan(terms).any():
        # With zero variance, an observation has probability 1 if it equals the prediction, else 0.
        is_deterministic = np.isclose(y, signal, rtol=1e-9, atol=0.0) & (total_variance <= 0)
        terms[np.isnan(terms)] = -np.inf
        terms[np.isnan(y) | is_deterministic] = 0.0
    return terms


def compute_loglik(y: Array, noise: Array, signal: Array, variance: Array) -> Array:
    """Return the sum of `compute_log_densities` for each batch element."""
    sum_log_densities(y, noise, signal, variance, out := np.empty(len(y)))
    if not np.isfinite(out).all():
        is_nonfinite = ~np.isfinite(out)
        out[is_nonfinite] = compute_log_densities(
            y[is_nonfinite], noise[is_nonfinite], signal[is_nonfinite], variance[is_nonfinite]
        ).sum(axis=1)
    return out


def _iterate_segments_backward(system: System, run: FilterRun) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) of each segment, last first, with its filtered states stored in ``run``.

    Each segment is refiltered from a checkpoint at its start, which keeps memory at O(rows ×
    states).
    """
    row_count = run.y.shape[1]
    segment_length = run.means.shape[1] - 1
    checkpoints = []
    starts = range(0, row_count, segment_length)
    for start in starts[:-1]:
        checkpoints.append((run.mean.copy(), run.covariance.copy()))
        filter_rows(system, disable_state_storage(run), start, start + segment_length)
    for start in reversed(starts):
        filter_rows(system, run, start, min(row_count, start + segment_length))
        yield start, min(row_count, start + segment_length)
        if checkpoints:
            run.mean[:], run.covariance[:] = checkpoints.pop()


def allocate_gradient(system: System) -> System:
    """Return zeros in place of the parameter-dependent arrays; no loading unless it is free."""
    return system._replace(
        loading=np.zeros(system.loading[:, : None if system.has_free_loading else 0].shape),
        table=np.zeros(system.table.shape),
        mean=np.zeros(system.mean.shape),
        covariance=np.zeros(system.covariance.shape),
    )


def compute_gradient(system: System, y: Array, noise: Array) -> tuple[Array, Array, LoglikGradient]:
    """Return the predicted signals, their variances and the gradient of the log-likelihood."""
    batch_size, row_count = y.shape
    state_count = system.mean.shape[1]
    floats_per_row = state_count * (state_count + 1)
    segment_length = choose_segment_length(row_count, state_count, floats_per_row)
    group_size = max(1, _CACHE_FLOATS // (4 * floats_per_row * row_count))
    system_gradient = allocate_gradient(system)
    signal, variance, noise_gradient = np.empty((3, *y.shape))
    buffers = create_run(
        system,
        y[:group_size],
        noise[:group_size],
        store_gains=True,
        stored_state_count=segment_length + 1,
    )
    for batch_start in range(0, batch_size, group_size):
        group_slice = slice(batch_start, batch_start + group_size)
        remaining_count = batch_size - batch_start
        run = FilterRun(
            batch_start,
            y[group_slice],
            noise[group_slice],
            system.mean[group_slice].copy(),
            system.covariance[group_slice].copy(),
            signal[group_slice],
            variance[group_slice],
            buffers.gains[:remaining_count],
            buffers.means[:remaining_count],
            buffers.covariances[:remaining_count],
            buffers.work,
            buffers.padded_work,
        )
        for start, stop in _iterate_segments_backward(system, run):
            accumulate_gradient(system, system_gradient, run, start, stop, noise_gradient)
    return signal, variance, LoglikGradient(system_gradient, noise_gradient)


def compute_precisions(y: Array, noise: Array, variance: Array) -> Array:
    """Return ``1 / (variance + noise)``, or 0 where ``y`` is missing or that sum is 0."""
    total_variance = variance + noise
    return np.divide(
        1.0,
        total_variance,
        out=np.zeros(total_variance.shape),
        where=~np.isnan(y) & (total_variance != 0),
    )


class SignalVariances(NamedTuple):
    """The variance of each row's signal."""

    smoothed: Array
    leave_one_out: Array  # given the other rows only
    retained_fraction: Array  # filtered variance over predicted variance


class SmoothedSignal:
    """The smoothed signal at every row.

    ``smoothing_error`` is the derivative of the log-likelihood with respect to a shift in the row's
    signal.
    """

    def __init__(self, system: System, y: Array, noise: Array) -> None:
        self.system = system
        self.noise = noise
        self.predicted = predicted = run_filter(system, y, noise, store_gains=True)
        self.precision = compute_precisions(y, noise, predicted.variance)
        innovation = np.where(self.precision != 0, y - predicted.signal, 0.0)
        score_projection = np.empty(y.shape)
        work = allocate_workspace(system)
        compute_score_projections(
            system, predicted.gains, self.precision, innovation, score_projection, work
        )
        self.smoothing_error = self.precision * (innovation - score_projection)
        self.mean = predicted.signal + score_projection + predicted.variance * self.smoothing_error

    def compute_variances(self, draw_loadings: Array | None = None) -> SignalVariances:
        """Return the signal's variances. See `compute_gain_quadratics` for ``draw_loadings``."""
        variance = self.predicted.variance
        gains = self.predicted.gains
        batch_size, _, state_count = gains.shape
        retained_fraction = np.where(self.precision != 0, self.noise * self.precision, 1.0)
        gain_quadratic = np.empty(variance.shape)
        draw_loadings = (
            np.empty((batch_size, 0, state_count)) if draw_loadings is None else draw_loadings
        )
        scratch = np.empty((state_count, state_count)), allocate_workspace(self.system)
        compute_gain_quadratics(
            self.system,
            gains,
            variance,
            self.precision,
            retained_fraction,
            gain_quadratic,
            draw_loadings,
            *scratch,
        )
        unscaled_variance = np.maximum(variance - retained_fraction * gain_quadratic, 0.0)
        return SignalVariances(
            retained_fraction * unscaled_variance,
            unscaled_variance / (1 + self.precision * gain_quadratic),
            retained_fraction,
        )

    def compute_leave_one_out(self, variances: SignalVariances) -> tuple[Array, Array]:
        """Return the mean and variance of each row's signal given all other rows."""
        return self.mean - variances.leave_one_out * self.smoothing_error, variances.leave_one_out

    def apply_inverse_covariance(self, values: Array, batch_index: int = 0) -> Array:
        """Left-multiply ``values`` (rows, columns) by the observations' inverse covariance."""
        out = np.array(values, float, order="C")
        gains = self.predicted.gains[batch_index]
        state, scratch = np.empty((2, gains.shape[1], out.shape[1]))
        solve_columns(
            self.system,
            batch_index,
            gains,
            self.precision[batch_index],
            out,
            state,
            allocate_workspace(self.system),
            scratch,
        )
        return out
