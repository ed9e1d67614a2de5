"""Steady-state Kalman filtering: on a regular grid the covariance converges to a fixed point.

From then on only the mean is updated, which reduces a dense step from O(states³) to O(states²).
Models without a dense block are not checked for convergence.
"""

import math

from ..._compile import helper, routine
from ..._types import Array
from ..system.arrays import System
from .blocks import load_diagonal
from .filter_run import (
    DECAY,
    GAIN,
    MEAN,
    NOISE_VARIANCE,
    OFFSET,
    PADDED_VECTOR_ROWS,
    PROPAGATED_GAIN,
    VECTOR_WORK_ROWS,
    FilterRun,
    predict_mean,
)
from .linalg import copy_vector
from .padded import add_scaled_padded, pad_vector, store_updated_covariance

# Relative change in a covariance that counts as rounding error.
STEADY_STATE_TOLERANCE = 1e-14


@helper
def _repeats_previous_time(system: System, run: FilterRun, run_index: int, row: int) -> bool:
    """Return whether ``row`` updates the covariance as the row one time step earlier did."""
    series_index = system.series_index[run.batch_start + run_index]
    previous_row = row - system.loading.shape[1]
    is_same = system.step_index[series_index, row] == system.step_index[series_index, previous_row]
    is_same &= system.output[row] == system.output[previous_row]
    is_same &= run.noise[run_index, row] == run.noise[run_index, previous_row]
    is_same &= math.isnan(run.y[run_index, row]) == math.isnan(run.y[run_index, previous_row])
    for i in range(system.design.shape[2]):
        is_same &= (
            system.design[series_index, row, i] == system.design[series_index, previous_row, i]
        )
    return is_same


@helper
def _has_converged(covariance: Array, previous: Array, size: int) -> bool:
    converged = True
    for i in range(size):
        for j in range(i + 1):
            change = covariance[i, j] - previous[i, j]
            converged &= (
                change * change <= STEADY_STATE_TOLERANCE**2 * covariance[i, i] * covariance[j, j]
            )
    return converged


@helper
def _filter_steady_state(
    system: System, run: FilterRun, run_index: int, start: int, first_steady_row: int, stop: int
) -> int:
    """Filter only the mean, while complete time steps repeat; return the next row."""
    batch_index = run.batch_start + run_index
    output_count = system.loading.shape[1]
    state_count = run.mean.shape[1]
    work = run.padded_work
    mean = work[MEAN]
    padded_gain = work[PROPAGATED_GAIN]
    end = first_steady_row
    while end < stop and _repeats_previous_time(system, run, run_index, end):
        end += 1
    end -= (end - first_steady_row) % output_count
    for row in range(first_steady_row, end):
        step = system.step_index[system.series_index[batch_index], row]
        state_slot = row - start + 1
        load_diagonal(
            system.blocks,
            system.table[batch_index],
            step,
            work[DECAY],
            work[NOISE_VARIANCE],
            work[OFFSET],
        )
        run.signal[run_index, row] = predict_mean(system, batch_index, row, work)
        run.variance[run_index, row] = run.variance[run_index, row - output_count]
        gain = run.work[VECTOR_WORK_ROWS + 4 * state_count + row % output_count]
        total_variance = run.variance[run_index, row] + run.noise[run_index, row]
        if not math.isnan(run.y[run_index, row]) and total_variance != 0.0:
            error = run.y[run_index, row] - run.signal[run_index, row]
            pad_vector(gain, padded_gain)
            add_scaled_padded(error / total_variance, padded_gain, mean)
        if run.gains.shape[1]:
            copy_vector(gain, run.gains[run_index, row])
        if run.means.shape[1]:
            copy_vector(mean, run.means[run_index, state_slot])
            covariances = run.covariances[run_index]
            copy_vector(
                covariances[state_slot - output_count].reshape(-1),
                covariances[state_slot].reshape(-1),
            )
    return end


@routine
def detect_steady_state(
    dense_blocks: Array | None,
    system: System,
    run: FilterRun,
    run_index: int,
    span: tuple[int, int, int],
    pending_precision: float,
    steady_row_count: int,
) -> tuple[int, int]:
    """Check for the steady state after a row whose variance equals that one time step earlier.

    ``span`` is (start, row, stop), and ``steady_row_count`` counts the consecutive such rows before
    it. The row's covariance update, with ``pending_precision``, is still deferred. If the
    covariance has converged, filter the steady rows. Return the new count and the next row that
    needs the full filter.
    """
    start, row, stop = span
    if dense_blocks is None:
        return 0, row + 1
    if not _repeats_previous_time(system, run, run_index, row):
        return 0, row + 1
    state_count = run.mean.shape[1]
    output_count = system.loading.shape[1]
    gain = run.padded_work[GAIN]
    current = run.work[VECTOR_WORK_ROWS:]
    previous = run.work[VECTOR_WORK_ROWS + 3 * state_count :]
    copy_vector(gain, previous[state_count + row % output_count])
    if steady_row_count == 0 or steady_row_count == output_count:
        store_updated_covariance(
            run.padded_work[PADDED_VECTOR_ROWS:],
            gain,
            pending_precision,
            (current if steady_row_count else previous)[:state_count],
        )
    if steady_row_count < output_count:
        return steady_row_count + 1, row + 1
    if not _has_converged(current, previous, state_count):
        return 0, row + 1
    return 0, _filter_steady_state(system, run, run_index, start, row + 1, stop)
