"""The Kalman state smoother for many observation sequences, each a column of the means.

A step costs O(states²). While a state is still diffuse, P - P N P suffers cancellation, so those
rows take a Rauch-Tung-Striebel step in Joseph form instead, at O(states³).
"""

from typing import NamedTuple

from ..._compile import FALSE, TRUE, ZERO, helper, kernel, routine
from ..._types import Array
from ..system.arrays import Blocks, System
from .backward import propagate_information, update_information
from .blocks import add_noise, add_offset, apply_transition, load_diagonal, set_input_states
from .filter_run import VECTOR_WORK_ROWS, FilterRun
from .linalg import (
    add_sandwich,
    add_scaled,
    combine_rows,
    copy_matrix,
    copy_transposed,
    copy_vector,
    dot,
    factorize_cholesky,
    fill_zeros,
    multiply_elementwise,
    multiply_transposed,
)

# Above this value of P N, use the Rauch-Tung-Striebel step: the rounding error of P - P N P grows
# as its square.
_DIFFUSE_THRESHOLD = 1e3


class ColumnData(NamedTuple):
    """Observation sequences that share one run's gains, and their means over a segment of rows."""

    targets: Array  # (rows, columns)
    precision: Array  # (rows,), 0 where the observation is missing
    errors: Array  # (segment rows, columns)
    means: Array  # (segment rows + 1, states, columns)


class SmootherOutputs(NamedTuple):
    """Buffers for the states in ``state_indices``, or the signal contributions in ``masks``."""

    output_indices: Array  # each row's index in the results, or -1
    state_indices: Array
    masks: Array
    mean: Array  # (output rows, readouts, columns)
    variance: Array
    cross_covariances: Array  # scratch, (2, readouts, states)
    moment_weights: Array  # (rows, groups): weight of E[x x'] in each of ``moments``
    moments: Array | None


class BackwardState(NamedTuple):
    """State of the backward pass between segments. Later entries of each array are scratch."""

    columns: Array  # the score, and the smoothed mean
    matrices: Array  # the information, and the smoothed covariance
    work: Array


@kernel
def predict_columns(system: System, row: int, mean: Array, scratch: Array) -> None:
    """Apply the transition into ``row`` to each column of ``mean``, in place."""
    step = system.step_index[0, row]
    if step >= 0:
        apply_transition(system.blocks, system.table[0, step], FALSE, mean, scratch)
        add_offset(system.blocks, system.table[0, step], mean)
    set_input_states(system.input_states, system.inputs[0, row], mean)


@kernel
def update_columns(gain: Array, precision: float, errors: Array, mean: Array) -> None:
    """Add ``precision * outer(gain, errors)`` to ``mean``."""
    for i in range(len(gain)):
        add_scaled(precision * gain[i], errors, mean[i])


@kernel
def filter_columns(
    system: System,
    run: FilterRun,
    columns: ColumnData,
    start: int,
    stop: int,
    mean: Array,
    scratch: Array,
) -> None:
    """Filter each column of ``mean`` over rows ``start:stop``, reusing the gains in ``run``."""
    targets, precision, errors, means = columns
    design = run.work[0]
    gains = run.gains[0]
    copy_matrix(mean, means[0])
    for row in range(start, stop):
        error = errors[row - start]
        predict_columns(system, row, mean, scratch)
        if precision[row] != 0.0:
            multiply_elementwise(
                system.design[0, row], system.loading[0, system.output[row]], design
            )
            combine_rows(design, mean, error)
            for j in range(len(error)):
                error[j] = targets[row, j] - error[j]
            update_columns(gains[row], precision[row], error, mean)
        copy_matrix(mean, means[row - start + 1])


@routine
def _add_product(weight: float, left: Array, right: Array, out: Array, scratch: Array) -> None:
    """Add ``weight * left @ right`` to ``out``."""
    for i in range(len(out)):
        combine_rows(left[i], right, scratch)
        add_scaled(weight, scratch, out[i])


@helper
def _solve_cholesky(matrix: Array, rows: Array) -> None:
    """Overwrite ``rows`` with a solution of ``matrix @ x = rows``; ``matrix`` may be singular."""
    size = len(matrix)
    factorize_cholesky(matrix, size)
    for sweep in range(2 * size):
        is_forward = sweep < size
        i = sweep if is_forward else 2 * size - 1 - sweep
        for j in range(0 if is_forward else i + 1, i if is_forward else size):
            add_scaled(-matrix[max(i, j), min(i, j)], rows[j], rows[i])
        scale = 1.0 / matrix[i, i] if matrix[i, i] > 0.0 else 0.0
        for j in range(size):
            rows[i, j] *= scale


@helper
def _apply_rts_step(
    blocks: Blocks,
    transition: Array,
    filtered_mean: Array,
    filtered_covariance: Array,
    mean: Array,
    covariance: Array,
    matrices: Array,
    columns: Array,
    scratch: Array,
) -> None:
    """Apply one backward Rauch-Tung-Striebel step to the smoothed ``mean`` and ``covariance``."""
    gain = matrices[0]
    temporary = matrices[1]
    next_covariance = matrices[2]
    transposed = matrices[3]
    copy_matrix(filtered_covariance, gain)
    apply_transition(blocks, transition, FALSE, gain, scratch)
    copy_transposed(gain, temporary)
    apply_transition(blocks, transition, FALSE, temporary, scratch)
    copy_matrix(covariance, next_covariance)
    add_noise(blocks.all_blocks, transition, temporary)
    add_noise(blocks.all_blocks, transition, next_covariance)
    _solve_cholesky(temporary, gain)

    residual = columns[0]
    copy_matrix(filtered_mean, residual)
    apply_transition(blocks, transition, FALSE, residual, columns[1])
    add_offset(blocks, transition, residual)
    for i in range(len(gain)):
        add_scaled(-1.0, mean[i], residual[i])
    copy_matrix(filtered_mean, mean)
    copy_transposed(gain, transposed)
    _add_product(-1.0, transposed, residual, mean, columns[1, 0])

    copy_matrix(gain, temporary)
    apply_transition(blocks, transition, TRUE, temporary, scratch)
    for i in range(len(gain)):
        temporary[i, i] -= 1.0
        fill_zeros(covariance[i])
    add_sandwich(1.0, transposed, next_covariance, covariance, scratch)
    copy_transposed(temporary, transposed)
    add_sandwich(1.0, transposed, filtered_covariance, covariance, scratch)


@helper
def _write_readouts(
    outputs: SmootherOutputs,
    output_index: int,
    design: Array,
    mean: Array,
    covariance: Array,
    cross_covariance: Array,
    weights: Array,
) -> None:
    """Write each readout's mean and variance under N(``mean``, ``covariance``).

    ``cross_covariance``, unless empty, receives each readout's covariance with the state.
    """
    state_indices = outputs.state_indices
    masks = outputs.masks
    out_mean = outputs.mean[output_index]
    out_variance = outputs.variance[output_index]
    for index in range(len(state_indices)):
        state = state_indices[index]
        copy_vector(mean[state], out_mean[index])
        out_variance[index] = covariance[state, state]
        if len(cross_covariance):
            copy_vector(covariance[state], cross_covariance[index])
    for index in range(len(masks)):
        multiply_elementwise(masks[index], design, weights)
        combine_rows(weights, mean, out_mean[index])
        combine_rows(weights, covariance, cross_covariance[index])
        out_variance[index] = dot(weights, cross_covariance[index])


@routine
def _accumulate_second_moments(
    moments: Array | None, weights: Array, mean: Array, covariance: Array, scratch: Array
) -> None:
    """Add ``weights[group]`` × E[x x'] to each ``moments[group]``."""
    if moments is None:
        return
    for i in range(len(mean)):
        for j in range(len(mean)):
            scratch[i, j] = covariance[i, j] + mean[i, 0] * mean[j, 0]
    for group in range(len(moments)):
        add_scaled(weights[group], scratch.reshape(-1), moments[group].reshape(-1))


@helper
def _smooth_readouts(
    outputs: SmootherOutputs, output_index: int, score: Array, information: Array, shift: Array
) -> None:
    """Convert the filtered readouts at ``output_index`` to smoothed ones."""
    cross_covariance = outputs.cross_covariances[0]
    weighted_covariance = outputs.cross_covariances[1]
    multiply_transposed(
        cross_covariance, information, ZERO, len(information), FALSE, weighted_covariance
    )
    for index in range(len(cross_covariance)):
        combine_rows(cross_covariance[index], score, shift)
        add_scaled(1.0, shift, outputs.mean[output_index, index])
        outputs.variance[output_index, index] -= dot(
            cross_covariance[index], weighted_covariance[index]
        )


@kernel
def smooth_rows(
    system: System,
    run: FilterRun,
    column_data: ColumnData,
    outputs: SmootherOutputs,
    backward_state: BackwardState,
    start: int,
    stop: int,
    causal: bool,
    has_smoothed_state: bool,
) -> bool:
    """Run the backward pass over the just-filtered rows ``start:stop``, filling ``outputs``.

    Return the next ``has_smoothed_state``: whether ``backward_state`` holds the smoothed mean and
    covariance, besides the score and information. At row 0 it does. If ``causal``, write filtered
    values.
    """
    _, precision, errors, means = column_data
    columns, matrices, work = backward_state
    blocks = system.blocks
    covariances = run.covariances[0]
    state_count = run.mean.shape[1]
    score = columns[0]
    smoothed_mean = columns[1]
    smoothing_error = columns[2, 0]
    information = matrices[0]
    smoothed_covariance = matrices[1]
    scratch = work[VECTOR_WORK_ROWS:]
    design = work[0]
    weighted_gain = work[1]
    decay = work[2]
    max_information = work[6]
    cross_covariance = outputs.cross_covariances[
        0, : len(outputs.masks) if causal else outputs.cross_covariances.shape[1]
    ]
    for row in range(stop - 1, start - 1, -1):
        row_offset = row - start
        step = system.step_index[0, row]
        gain = run.gains[0, row]
        mean = means[row_offset + 1]
        covariance = covariances[row_offset + 1]
        multiply_elementwise(system.design[0, row], system.loading[0, system.output[row]], design)
        if outputs.output_indices[row] >= 0:
            moments = (
                (smoothed_mean, smoothed_covariance) if has_smoothed_state else (mean, covariance)
            )
            _write_readouts(
                outputs,
                outputs.output_indices[row],
                design,
                moments[0],
                moments[1],
                cross_covariance,
                work[5],
            )
            if not (has_smoothed_state or causal):
                _smooth_readouts(
                    outputs, outputs.output_indices[row], score, information, smoothing_error
                )
        if causal:
            continue

        is_diffuse = row == 0
        for i in range(state_count):
            updated_information = information[i, i] + precision[row] * design[i] * design[i]
            max_information[i] = max(max_information[i], updated_information)
            is_diffuse |= covariances[row_offset, i, i] * max_information[i] > _DIFFUSE_THRESHOLD
        needs_moments = (
            len(outputs.moment_weights) > 0
            and dot(outputs.moment_weights[row], outputs.moment_weights[row]) > 0.0
        )
        if (is_diffuse or needs_moments) and not has_smoothed_state:
            copy_matrix(mean, smoothed_mean)
            _add_product(1.0, covariance, score, smoothed_mean, smoothing_error)
            copy_matrix(covariance, smoothed_covariance)
            add_sandwich(-1.0, covariance, information, smoothed_covariance, scratch)
        if needs_moments:
            _accumulate_second_moments(
                outputs.moments,
                outputs.moment_weights[row],
                smoothed_mean,
                smoothed_covariance,
                scratch,
            )
        has_smoothed_state = is_diffuse
        if precision[row] != 0.0:
            combine_rows(gain, score, smoothing_error)
            for j in range(len(smoothing_error)):
                smoothing_error[j] = precision[row] * (errors[row_offset, j] - smoothing_error[j])
            for i in range(state_count):
                add_scaled(design[i], smoothing_error, score[i])
            combine_rows(gain, information, weighted_gain)
            update_information(
                information, design, weighted_gain, precision[row], dot(gain, weighted_gain)
            )
        if step >= 0 and row > 0:
            transition = system.table[0, step]
            load_diagonal(blocks, system.table[0], step, decay, work[3], work[4])
            propagate_information(blocks, transition, decay, information, scratch)
            apply_transition(blocks, transition, TRUE, score, columns[2])
            if has_smoothed_state:
                _apply_rts_step(
                    blocks,
                    transition,
                    means[row_offset],
                    covariances[row_offset],
                    smoothed_mean,
                    smoothed_covariance,
                    matrices[2:],
                    columns[2:],
                    scratch,
                )
    return has_smoothed_state


@kernel
def solve_columns(
    system: System,
    batch_index: int,
    gains: Array,
    precision: Array,
    values: Array,
    state: Array,
    work: Array,
    scratch: Array,
) -> None:
    """Multiply each column of ``values`` by the observations' inverse covariance, in place."""
    series_index = system.series_index[batch_index]
    design = work[0]
    projection = scratch[0]
    for is_backward in range(2):
        for i in range(len(state)):
            fill_zeros(state[i])
        for position in range(len(values)):
            row = len(values) - 1 - position if is_backward else position
            step = system.step_index[series_index, row]
            columns = values[row]
            if step >= 0 and not is_backward:
                apply_transition(
                    system.blocks, system.table[batch_index, step], FALSE, state, scratch
                )
            multiply_elementwise(
                system.design[series_index, row],
                system.loading[batch_index, system.output[row]],
                design,
            )
            combine_rows(gains[row] if is_backward else design, state, projection)
            if is_backward:
                add_scaled(-precision[row], projection, columns)
            else:
                for j in range(len(columns)):
                    columns[j] = precision[row] * (columns[j] - projection[j])
            for i in range(len(state)):
                add_scaled(design[i] if is_backward else gains[row, i], columns, state[i])
            if step >= 0 and is_backward:
                apply_transition(
                    system.blocks, system.table[batch_index, step], TRUE, state, scratch
                )
