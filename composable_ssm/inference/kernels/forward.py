"""The Kalman filter, with one pass over the covariance matrix per row."""

import math

from ..._compile import FALSE, TRUE, helper, kernel, routine
from ..._jit.lanes import LANE_COUNT, load_lanes, store_lanes, sum_lanes, zero_lanes
from ..._types import Array
from ..system.arrays import System
from .blocks import (
    add_noise,
    apply_to_square,
    apply_to_vector,
    has_multistate_blocks,
    load_diagonal,
)
from .filter_run import (
    DECAY,
    DESIGN,
    GAIN,
    MEAN,
    NOISE_VARIANCE,
    OFFSET,
    PADDED_VECTOR_ROWS,
    PROPAGATED_GAIN,
    SCRATCH,
    VECTOR_WORK_ROWS,
    FilterRun,
    predict_mean,
)
from .linalg import copy_matrix, copy_vector, fill_zeros
from .padded import (
    add_scaled_padded,
    dot_padded,
    pad_vector,
    store_updated_covariance,
    unpad_vector,
)
from .steady_state import STEADY_STATE_TOLERANCE, detect_steady_state

# Above this ratio of predicted variance to observation noise, the standard update loses too many
# digits to cancellation, and the Joseph form is used.
JOSEPH_FORM_RATIO = 1e5


@routine
def _apply_joseph_correction(
    covariance: Array, design: Array, gain: Array, precision: float, noise: float, error: Array
) -> None:
    """Complete an update in Joseph form, which corrects cancellation error along ``design``."""
    for i in range(len(covariance)):
        error[i] = (dot_padded(covariance[i], design) - noise * precision * gain[i]) * precision
    for i in range(len(covariance)):
        for j in range(i + 1):
            symmetric_sum = (
                covariance[i, j] - error[i] * gain[j] + (covariance[j, i] - error[j] * gain[i])
            )
            covariance[i, j] = covariance[j, i] = symmetric_sum / 2


@helper
def _update_and_predict_covariance(work: Array, pending_precision: float) -> float:
    """Apply the deferred update and the 1×1 blocks; set the gain and return the signal variance."""
    covariance = work[PADDED_VECTOR_ROWS:]
    decay = work[DECAY]
    noise_variance = work[NOISE_VARIANCE]
    design = work[DESIGN]
    gain = work[GAIN]
    propagated_gain = work[PROPAGATED_GAIN]
    for j in range(0, len(gain), LANE_COUNT):
        store_lanes(propagated_gain, j, load_lanes(decay, j) * load_lanes(gain, j))
    signal_variance = zero_lanes()
    # The covariance is symmetric, so the gain is a sum of its rows, with no sum across lanes.
    for j in range(0, len(gain), LANE_COUNT):
        column_decay = load_lanes(decay, j)
        weight = load_lanes(propagated_gain, j) * pending_precision
        total = load_lanes(noise_variance, j) * load_lanes(design, j)
        for i in range(len(covariance)):
            value = decay[i] * column_decay * load_lanes(covariance, (i, j))
            value -= propagated_gain[i] * weight
            store_lanes(covariance, (i, j), value)
            total += design[i] * value
        store_lanes(gain, j, total)
        signal_variance += total * load_lanes(design, j)
    for i in range(len(covariance)):
        covariance[i, i] += noise_variance[i]
    return sum_lanes(signal_variance)


@helper
def _filter_one_state(
    system: System, run: FilterRun, run_index: int, start: int, stop: int
) -> None:
    """Filter a scalar state in local variables, which is four times as fast as in arrays."""
    batch_index = run.batch_start + run_index
    series_index = system.series_index[run.batch_start + run_index]
    table = system.table[batch_index]
    mean = run.mean[run_index, 0]
    variance = run.covariance[run_index, 0, 0]
    for row in range(start, stop):
        step = system.step_index[series_index, row]
        y = run.y[run_index, row]
        noise = run.noise[run_index, row]
        weight = (
            system.design[series_index, row, 0] * system.loading[batch_index, system.output[row], 0]
        )
        if step >= 0:
            mean = table[step, 0] * mean + table[step, 2]
            variance = table[step, 0] * table[step, 0] * variance + table[step, 1]
        gain = weight * variance
        run.signal[run_index, row] = weight * mean
        run.variance[run_index, row] = weight * gain
        total = weight * gain + noise
        if not math.isnan(y) and total != 0.0:
            mean += gain / total * (y - weight * mean)
            variance = variance * noise / total
        if run.gains.shape[1]:
            run.gains[run_index, row, 0] = gain
        if run.means.shape[1]:
            run.means[run_index, row - start + 1, 0] = mean
            run.covariances[run_index, row - start + 1, 0, 0] = variance
    run.mean[run_index, 0] = mean
    run.covariance[run_index, 0, 0] = variance


@helper
def _filter_state_vector(
    system: System, run: FilterRun, run_index: int, start: int, stop: int
) -> None:
    batch_index = run.batch_start + run_index
    blocks = system.blocks
    work = run.padded_work
    output_count = system.loading.shape[1]
    steps = system.step_index[system.series_index[batch_index]]
    table = system.table[batch_index]
    variances = run.variance[run_index]
    mean = work[MEAN]
    gain = work[GAIN]
    covariance = work[PADDED_VECTOR_ROWS:]
    pad_vector(run.mean[run_index], mean)
    for i in range(len(covariance)):
        pad_vector(run.covariance[run_index, i], covariance[i])
    fill_zeros(gain)
    # Each covariance update is deferred to the next row, to fuse it with that row's prediction.
    pending_precision = 0.0
    loaded_step = -2
    steady_row_count = 0
    row = start
    while row < stop:
        step = steps[row]
        y = run.y[run_index, row]
        noise = run.noise[run_index, row]
        if step != loaded_step:
            load_diagonal(blocks, table, step, work[DECAY], work[NOISE_VARIANCE], work[OFFSET])
            loaded_step = step
        if step >= 0 and has_multistate_blocks(blocks, len(covariance)):
            transition = table[step]
            apply_to_vector(blocks, transition, FALSE, gain, work[SCRATCH])
            apply_to_square(
                blocks, transition, FALSE, TRUE, covariance, run.work[VECTOR_WORK_ROWS:]
            )
            add_noise(blocks.pair_blocks, transition, covariance)
            add_noise(blocks.dense_blocks, transition, covariance)
        signal = predict_mean(system, batch_index, row, work)
        variance = _update_and_predict_covariance(work, pending_precision)
        run.signal[run_index, row] = signal
        variances[row] = variance
        pending_precision = 0.0
        if not math.isnan(y) and variance + noise != 0.0:
            pending_precision = 1.0 / (variance + noise)
            add_scaled_padded((y - signal) * pending_precision, gain, mean)
            if variance > JOSEPH_FORM_RATIO * abs(noise):
                store_updated_covariance(covariance, gain, pending_precision, covariance)
                _apply_joseph_correction(
                    covariance, work[DESIGN], gain, pending_precision, noise, work[SCRATCH]
                )
                pending_precision = 0.0
        if run.gains.shape[1]:
            unpad_vector(gain, run.gains[run_index, row])
        if run.means.shape[1]:
            unpad_vector(mean, run.means[run_index, row - start + 1])
            store_updated_covariance(
                covariance, gain, pending_precision, run.covariances[run_index, row - start + 1]
            )
        if (
            row - output_count >= start
            and abs(variance - variances[row - output_count]) <= STEADY_STATE_TOLERANCE * variance
        ):
            steady_row_count, row = detect_steady_state(
                blocks.dense_blocks,
                system,
                run,
                run_index,
                (start, row, stop),
                pending_precision,
                steady_row_count,
            )
        else:
            steady_row_count = 0
            row = row + 1
    unpad_vector(mean, run.mean[run_index])
    store_updated_covariance(covariance, gain, pending_precision, run.covariance[run_index])


@kernel
def filter_elements(
    system: System, run: FilterRun, first_index: int, stop_index: int, start: int, stop: int
) -> None:
    """Run the Kalman filter over rows ``start:stop`` of elements ``first_index:stop_index``."""
    for run_index in range(first_index, stop_index):
        if run.means.shape[1]:
            copy_vector(run.mean[run_index], run.means[run_index, 0])
            copy_matrix(run.covariance[run_index], run.covariances[run_index, 0])
        if run.mean.shape[1] == 1:
            _filter_one_state(system, run, run_index, start, stop)
        else:
            _filter_state_vector(system, run, run_index, start, stop)


def filter_rows(system: System, run: FilterRun, start: int, stop: int) -> None:
    """Run the Kalman filter over rows ``start:stop`` for every batch element, in place."""
    filter_elements(system, run, 0, len(run.y), start, stop)


@kernel
def sum_log_densities(y: Array, noise: Array, signal: Array, variance: Array, out: Array) -> None:
    """Set ``out`` to each batch element's log-likelihood; not finite if a total variance is 0."""
    for batch_index in range(len(y)):
        # Logarithms are slow, so multiply the variances until the product nears overflow or
        # underflow.
        total = 0.0
        product = 1.0
        for row in range(y.shape[1]):
            if not math.isnan(y[batch_index, row]):
                total_variance = variance[batch_index, row] + noise[batch_index, row]
                total += (y[batch_index, row] - signal[batch_index, row]) ** 2 / total_variance
                product *= 2 * math.pi * total_variance
                if not 1e-100 < product < 1e100:
                    total = total + math.log(product)
                    product = 1.0
        out[batch_index] = -(total + math.log(product)) / 2
