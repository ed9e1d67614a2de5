"""The gradient of the Gaussian log-likelihood, in one backward pass.

Let r and N be the score and information just before a row's update, and N(m, P) the filtered
distribution at the previous row. The derivatives with respect to the offset, noise covariance and
matrix T of the transition between them are r, (r r' - N) / 2 and r m' + (r r' - N) T P.
"""

import math

from ..._compile import FALSE, TRUE, helper, kernel
from ..._jit.lanes import LANE_COUNT, load_bounded, load_lanes, store_lanes, zero_lanes
from ..._types import Array
from ..system.arrays import Blocks, System
from .blocks import (
    apply_to_columns,
    apply_to_square,
    apply_to_vector,
    has_multistate_blocks,
    load_diagonal,
)
from .dense_blocks import get_block
from .filter_run import (
    DECAY,
    DECAY_GRADIENT,
    DESIGN,
    GAIN,
    NOISE_VARIANCE,
    OFFSET,
    PADDED_VECTOR_ROWS,
    PREVIOUS_SCORE,
    SCORE,
    SCRATCH,
    VECTOR_WORK_ROWS,
    WEIGHTED_GAIN,
    FilterRun,
)
from .padded import add_scaled_padded, dot_padded, pad_product, pad_vector, unpad_vector


@helper
def _undo_update(work: Array, smoothing_error: float, precision: float, quadratic: float) -> None:
    """Propagate r and N backward through a measurement update; ``quadratic`` is g'N g."""
    information = work[PADDED_VECTOR_ROWS:]
    design = work[DESIGN]
    weighted_gain = work[WEIGHTED_GAIN]
    add_scaled_padded(smoothing_error, design, work[SCORE])
    half_factor = (1.0 + precision * quadratic) / 2
    for j in range(0, len(design), LANE_COUNT):
        difference = load_lanes(weighted_gain, j) - half_factor * load_lanes(design, j)
        store_lanes(weighted_gain, j, precision * difference)
    for j in range(0, len(design), LANE_COUNT):
        column_design = load_lanes(design, j)
        column_gain = load_lanes(weighted_gain, j)
        for i in range(len(information)):
            change = design[i] * column_gain + weighted_gain[i] * column_design
            store_lanes(information, (i, j), load_lanes(information, (i, j)) - change)


@helper
def _accumulate_noise_gradient(blocks: Blocks, work: Array, transition_gradient: Array) -> None:
    """Add the gradients of each block's noise covariance and offset."""
    all_blocks = blocks.all_blocks
    information = work[PADDED_VECTOR_ROWS:]
    score = work[SCORE]
    for index in range(len(all_blocks)):
        first, size, entry = get_block(all_blocks, index)
        if size == 1:
            transition_gradient[entry + 1] += (score[first] ** 2 - information[first, first]) / 2
            transition_gradient[entry + 2] += score[first]
            continue
        for i in range(size):
            state_score = score[first + i]
            transition_gradient[entry + 2 * size * size + i] += state_score
            target = transition_gradient[entry + size * (size + i) :]
            for j in range(size):
                target[j] += (
                    state_score * score[first + j] - information[first + i, first + j]
                ) / 2


@helper
def _accumulate_multistate_gradient(
    blocks: Array | None,
    mean: Array,
    covariance: Array,
    work: Array,
    transition_gradient: Array,
) -> None:
    """Add the gradients of the matrices of ``blocks``, once N has been right-multiplied by them."""
    if blocks is None:
        return
    information = work[PADDED_VECTOR_ROWS:]
    row_vector = work[SCRATCH]
    for index in range(len(blocks)):
        first, size, entry = get_block(blocks, index)
        for i in range(size):
            state_score = work[SCORE, first + i]
            for j in range(0, len(row_vector), LANE_COUNT):
                decayed = load_lanes(information, (first + i, j)) * load_lanes(work, (DECAY, j))
                outer = state_score * load_lanes(work, (PREVIOUS_SCORE, j))
                store_lanes(row_vector, j, outer - decayed)
            for j in range(size):
                product = dot_padded(row_vector, covariance[first + j])
                transition_gradient[entry + size * i + j] += state_score * mean[first + j] + product


@helper
def _undo_diagonal(mean: Array, covariance: Array, work: Array) -> None:
    """Propagate N through the 1×1 blocks, and set their decay gradients and the next N g."""
    information = work[PADDED_VECTOR_ROWS:]
    decay = work[DECAY]
    previous_score = work[PREVIOUS_SCORE]
    gain = work[GAIN]
    for j in range(0, len(decay), LANE_COUNT):
        column_decay = load_lanes(decay, j)
        column_score = load_lanes(work, (SCORE, j))
        total = column_score * load_bounded(mean, j)
        weighted_gain = zero_lanes()
        for i in range(len(information)):
            value = decay[i] * load_lanes(information, (i, j))
            total += (previous_score[i] * column_score - value) * load_bounded(covariance, (i, j))
            value *= column_decay
            store_lanes(information, (i, j), value)
            weighted_gain += gain[i] * value
        store_lanes(work, (DECAY_GRADIENT, j), total)
        store_lanes(work, (WEIGHTED_GAIN, j), weighted_gain)
        store_lanes(work, (SCORE, j), load_lanes(previous_score, j))


@helper
def _accumulate_element_gradient(
    system: System,
    gradient: System,
    run: FilterRun,
    run_index: int,
    start: int,
    stop: int,
    noise_gradient: Array,
) -> None:
    batch_index = run.batch_start + run_index
    blocks = system.blocks
    all_blocks = blocks.all_blocks
    work = run.padded_work
    scratch = run.work[VECTOR_WORK_ROWS:]
    y = run.y[run_index]
    gains = run.gains[run_index]
    means = run.means[run_index]
    covariances = run.covariances[run_index]
    series_index = system.series_index[batch_index]
    table = system.table[batch_index]
    information = work[PADDED_VECTOR_ROWS:]
    state_count = len(information)
    score = work[SCORE]
    previous_score = work[PREVIOUS_SCORE]
    gain = work[GAIN]
    weighted_gain = work[WEIGHTED_GAIN]
    pad_vector(gradient.mean[batch_index], score)
    pad_vector(gains[stop - 1], gain)
    pad_vector(gains[stop - 1], weighted_gain)
    for i in range(state_count):
        pad_vector(gradient.covariance[batch_index, i], information[i])
        weighted_gain[i] = dot_padded(gain, information[i])
    loaded_step = -2
    for row in range(stop - 1, start - 1, -1):
        base_design = system.design[series_index, row]
        row_offset = row - start
        pad_product(base_design, system.loading[batch_index, system.output[row]], work[DESIGN])
        total_variance = run.variance[run_index, row] + run.noise[run_index, row]
        precision = smoothing_error = quadratic = 0.0
        if not math.isnan(y[row]) and total_variance != 0.0:
            precision = 1.0 / total_variance
            error = y[row] - run.signal[run_index, row]
            smoothing_error = precision * (error - dot_padded(gain, score))
            quadratic = dot_padded(gain, weighted_gain)
        noise_gradient[row] = (
            smoothing_error * smoothing_error - precision * (1.0 + precision * quadratic)
        ) / 2
        if gradient.loading.shape[1]:
            loading_gradient = gradient.loading[batch_index, system.output[row]]
            for j in range(0, len(score), LANE_COUNT):
                total = smoothing_error * load_lanes(score, j)
                store_lanes(previous_score, j, total + precision * load_lanes(weighted_gain, j))
            for i in range(state_count):
                direct_term = smoothing_error * means[row_offset + 1, i] - precision * gain[i]
                loading_gradient[i] += base_design[i] * (
                    direct_term + dot_padded(previous_score, covariances[row_offset + 1, i])
                )
        _undo_update(work, smoothing_error, precision, quadratic)

        step = system.step_index[series_index, row]
        mean = means[row_offset]
        covariance = covariances[row_offset]
        transition_gradient = gradient.table[batch_index, step]
        if step != loaded_step:
            load_diagonal(blocks, table, step, work[DECAY], work[NOISE_VARIANCE], work[OFFSET])
            loaded_step = step
        for j in range(0, len(score), LANE_COUNT):
            store_lanes(previous_score, j, load_lanes(score, j) * load_lanes(work, (DECAY, j)))
        if step >= 0:
            _accumulate_noise_gradient(blocks, work, transition_gradient)
        if step >= 0 and has_multistate_blocks(blocks, state_count):
            transition = table[step]
            apply_to_vector(blocks, transition, TRUE, previous_score, work[SCRATCH])
            apply_to_square(blocks, transition, TRUE, FALSE, information, scratch)
            _accumulate_multistate_gradient(
                blocks.pair_blocks, mean, covariance, work, transition_gradient
            )
            _accumulate_multistate_gradient(
                blocks.dense_blocks, mean, covariance, work, transition_gradient
            )
            apply_to_columns(blocks, transition, TRUE, information, scratch)
        pad_vector(gains[max(row - 1, 0)], gain)
        _undo_diagonal(mean, covariance, work)
        for block in range(len(all_blocks) if step >= 0 else 0):
            first, size, entry = get_block(all_blocks, block)
            if size == 1:
                transition_gradient[entry] += work[DECAY_GRADIENT, first]
    unpad_vector(score, gradient.mean[batch_index])
    for i in range(state_count):
        unpad_vector(information[i], gradient.covariance[batch_index, i])


@kernel
def accumulate_gradient(
    system: System, gradient: System, run: FilterRun, start: int, stop: int, noise_gradient: Array
) -> None:
    """Run the backward pass over the just-filtered rows ``start:stop``, adding to ``gradient``.

    ``gradient.mean`` and ``gradient.covariance`` hold the score and the information between calls.
    They become the gradients of the initial mean and covariance when ``start`` is 0.
    """
    for run_index in range(len(run.y)):
        _accumulate_element_gradient(
            system,
            gradient,
            run,
            run_index,
            start,
            stop,
            noise_gradient[run.batch_start + run_index],
        )
        score = gradient.mean[run.batch_start + run_index]
        information = gradient.covariance[run.batch_start + run_index]
        for i in range(len(score) if start == 0 else 0):
            for j in range(len(score)):
                information[i, j] = (score[i] * score[j] - information[i, j]) / 2
