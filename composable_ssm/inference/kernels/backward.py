"""Backward recursions in signal space, for smoothed signals and the guided particle proposal.

Later rows enter through the ``score`` vector r and the ``information`` matrix N (de Jong 1989): a
state with filtered distribution N(m, P) has the smoothed distribution N(m + P r, P - P N P). g is a
row's gain, the covariance of the predicted state with its signal.
"""

import math

from ..._compile import TRUE, helper, kernel
from ..._types import Array
from ..system.arrays import Blocks, System
from .blocks import apply_to_square, apply_to_vector, has_multistate_blocks, load_diagonal
from .filter_run import VECTOR_WORK_ROWS
from .linalg import add_scaled, combine_rows, dot, fill_zeros, multiply_elementwise

# Fraction of a signal's filtered variance that the particle proposal adds as white noise. It avoids
# dividing rounding error by zero when earlier draws already determine the signal.
NUGGET = 1e-6


@helper
def update_information(
    information: Array, design: Array, weighted_gain: Array, precision: float, gain_quadratic: float
) -> None:
    """Propagate ``information`` backward through a row's measurement update, in place.

    ``weighted_gain`` is N g, and is overwritten. ``gain_quadratic`` is g'N g.
    """
    half_factor = (1.0 + precision * gain_quadratic) / 2
    for i in range(len(design)):
        weighted_gain[i] = precision * (weighted_gain[i] - half_factor * design[i])
    for i in range(len(design)):
        design_i = design[i]
        weighted_gain_i = weighted_gain[i]
        for j in range(len(design)):
            information[i, j] -= design_i * weighted_gain[j] + weighted_gain_i * design[j]


@helper
def propagate_information(
    blocks: Blocks, transition: Array, decay: Array, information: Array, scratch: Array
) -> None:
    """Propagate ``information`` backward through a transition T: N becomes T'N T."""
    if has_multistate_blocks(blocks, len(decay)):
        apply_to_square(blocks, transition, TRUE, TRUE, information, scratch)
    for i in range(len(decay) if len(blocks.all_blocks) > 1 or len(decay) == 1 else 0):
        decay_i = decay[i]
        for j in range(len(decay)):
            information[i, j] *= decay_i * decay[j]


@helper
def propagate_score(
    blocks: Blocks, transition: Array, decay: Array, score: Array, scratch: Array
) -> None:
    """Propagate ``score`` backward through a transition T: r becomes T'r."""
    apply_to_vector(blocks, transition, TRUE, score, scratch)
    for i in range(len(decay)):
        score[i] *= decay[i]


@kernel
def compute_score_projections(
    system: System,
    gains: Array,
    precision: Array,
    innovation: Array,
    score_projection: Array,
    work: Array,
) -> None:
    """Set ``score_projection`` to g'r at each row, in O(states) per row.

    ``precision`` is the inverse innovation variance, or 0 where y is missing.
    """
    blocks = system.blocks
    design = work[0]
    score = work[1]
    decay = work[2]
    for batch_index in range(len(gains)):
        series_index = system.series_index[batch_index]
        table = system.table[batch_index]
        loaded_step = -2
        fill_zeros(score)
        for row in range(gains.shape[1] - 1, -1, -1):
            multiply_elementwise(
                system.design[series_index, row],
                system.loading[batch_index, system.output[row]],
                design,
            )
            score_projection[batch_index, row] = dot(gains[batch_index, row], score)
            add_scaled(
                precision[batch_index, row]
                * (innovation[batch_index, row] - score_projection[batch_index, row]),
                design,
                score,
            )
            step = system.step_index[series_index, row]
            if step >= 0:
                if step != loaded_step:
                    load_diagonal(blocks, table, step, decay, work[3], work[4])
                    loaded_step = step
                propagate_score(blocks, table[step], decay, score, work[5])


@kernel
def compute_gain_quadratics(
    system: System,
    gains: Array,
    variance: Array,
    precision: Array,
    retained_fractions: Array,
    gain_quadratic: Array,
    draw_loadings: Array,
    information: Array,
    work: Array,
) -> None:
    """Set ``gain_quadratic`` to g'N g at each row.

    ``retained_fractions`` is each row's filtered signal variance over its predicted ``variance``.
    If ``draw_loadings`` has rows, also condition on every later *signal*, as in de Jong and
    Shephard's (1995) simulation smoother, and fill it with the change in the score per sd of each
    draw.
    """
    blocks = system.blocks
    design = work[0]
    weighted_gain = work[1]
    decay = work[2]
    for batch_index in range(len(gains)):
        series_index = system.series_index[batch_index]
        table = system.table[batch_index]
        loaded_step = -2
        for i in range(len(design)):
            fill_zeros(information[i])
        for row in range(gains.shape[1] - 1, -1, -1):
            multiply_elementwise(
                system.design[series_index, row],
                system.loading[batch_index, system.output[row]],
                design,
            )
            gain = gains[batch_index, row]
            row_precision = precision[batch_index, row]
            combine_rows(gain, information, weighted_gain)
            gain_quadratic[batch_index, row] = dot(gain, weighted_gain)
            if draw_loadings.shape[1]:
                draw_loading = draw_loadings[batch_index, row]
                retained = retained_fractions[batch_index, row]
                filtered_variance = retained * variance[batch_index, row]
                smoothed_variance = (
                    filtered_variance - retained * retained * gain_quadratic[batch_index, row]
                )
                scale = (
                    1.0 / math.sqrt(smoothed_variance + NUGGET * filtered_variance)
                    if smoothed_variance > 0.0
                    else 0.0
                )
                for i in range(len(design)):
                    draw_loading[i] = (design[i] - retained * weighted_gain[i]) * scale
                for i in range(len(design)):
                    add_scaled(draw_loading[i], draw_loading, information[i])
                loading_dot_gain = dot(draw_loading, gain)
                add_scaled(loading_dot_gain, draw_loading, weighted_gain)
                add_scaled(-loading_dot_gain * row_precision, design, draw_loading)
            update_information(
                information, design, weighted_gain, row_precision, dot(gain, weighted_gain)
            )
            step = system.step_index[series_index, row]
            if step >= 0:
                if step != loaded_step:
                    load_diagonal(blocks, table, step, decay, work[3], work[4])
                    loaded_step = step
                propagate_information(
                    blocks, table[step], decay, information, work[VECTOR_WORK_ROWS:]
                )
