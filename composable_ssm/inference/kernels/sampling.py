"""Path sampling: states from the prior, and signals from a particle proposal."""

import numpy as np

from ..._compile import FALSE, TRUE, kernel
from ..._types import Array
from ..system.arrays import System
from .blocks import add_offset, apply_transition, set_input_states
from .linalg import add_scaled, combine_rows, factorize_cholesky, multiply_elementwise

# Knots of the piecewise-linear map of standard normal draws. It extrapolates linearly beyond them.
KNOTS = np.linspace(-4.0, 4.0, 33)


@kernel
def draw_prior_rows(
    system: System,
    start: int,
    normals: Array,
    state: Array,
    readouts: Array,
    out: Array,
    work: Array,
    scratch: Array,
) -> None:
    """Simulate each column of ``state`` over ``len(normals)`` rows from ``start``, in place.

    ``out`` (rows, readouts, columns) receives the signal contributions that ``readouts`` select.
    """
    blocks = system.blocks
    design = work[0]
    readout = work[1]
    cholesky_factor = work[2:]
    for row_offset in range(len(normals)):
        row = start + row_offset
        step = system.step_index[0, row]
        if step >= 0:
            transition = system.table[0, step]
            apply_transition(blocks, transition, FALSE, state, scratch)
            add_offset(blocks, transition, state)
            for block in blocks.all_blocks:
                first = block[0]
                size = block[1]
                entry = block[2]
                for i in range(size):
                    for j in range(i + 1):
                        cholesky_factor[i, j] = transition[entry + size * (size + i) + j]
                factorize_cholesky(cholesky_factor, size)
                for i in range(size):
                    for j in range(i + 1):
                        add_scaled(
                            cholesky_factor[i, j], normals[row_offset, first + j], state[first + i]
                        )
        set_input_states(system.input_states, system.inputs[0, row], state)
        multiply_elementwise(system.design[0, row], system.loading[0, system.output[row]], design)
        for index in range(len(readouts)):
            multiply_elementwise(design, readouts[index], readout)
            combine_rows(readout, state, out[row, index])


@kernel
def draw_signals(
    system: System,
    batch_indices: Array,
    row_order: Array,
    backward: bool,
    gains: Array,
    draw_loadings: Array,
    coefficients: Array,
    particles: Array,
    draws: Array,
    work: Array,
    scratch: Array,
) -> None:
    """Transform the standard normals in ``draws`` (populations, rows, particles) into signals.

    A particle is a vector u that summarizes its earlier draws: the state's deviation from its prior
    mean or, if ``backward``, the score's deviation from its smoothed value. ``coefficients`` holds
    (base, weight, sd, feedback), and a signal is base + weight × p + sd × normal, where p is the
    inner product of u with the design or, if ``backward``, with the gain.
    """
    design = work[0]
    projection = scratch[0]
    for population in range(len(batch_indices)):
        batch_index = batch_indices[population]
        state = particles[population]
        series_index = system.series_index[batch_index]
        for row_offset in range(len(row_order)):
            row = row_order[row_offset]
            draw = draws[population, row_offset]
            step = system.step_index[series_index, row]
            if step >= 0 and not backward:
                apply_transition(
                    system.blocks, system.table[batch_index, step], FALSE, state, scratch
                )
            multiply_elementwise(
                system.design[series_index, row],
                system.loading[batch_index, system.output[row]],
                design,
            )
            combine_rows(gains[batch_index, row] if backward else design, state, projection)
            base = coefficients[0, batch_index, row]
            weight = coefficients[1, batch_index, row]
            sd = coefficients[2, batch_index, row]
            feedback = coefficients[3, batch_index, row]
            for i in range(len(design)):
                draw_loading = draw_loadings[batch_index, row, i]
                feedback_loading = feedback * design[i]
                for j in range(len(draw)):
                    state[i, j] += draw_loading * draw[j] - feedback_loading * projection[j]
            for j in range(len(draw)):
                draw[j] = base + weight * projection[j] + sd * draw[j]
            if step >= 0 and backward:
                apply_transition(
                    system.blocks, system.table[batch_index, step], TRUE, state, scratch
                )


@kernel
def transform_normals(tail_maps: Array, log_slopes: Array, draws: Array, log_ratios: Array) -> None:
    """Apply each population's piecewise-linear map to its standard normal ``draws``, in place.

    ``log_ratios`` receives the log of the normal density over the density of each transformed draw.
    """
    spacing = KNOTS[1] - KNOTS[0]
    last_segment = len(KNOTS) - 2.0
    for population in range(len(draws)):
        tail_map = tail_maps[population]
        log_slope = log_slopes[population]
        for row_offset in range(draws.shape[1]):
            draw = draws[population, row_offset]
            log_ratio = log_ratios[population, row_offset]
            for j in range(len(draw)):
                position = (draw[j] - KNOTS[0]) / spacing
                segment = int(min(max(position, 0.0), last_segment))
                transformed = tail_map[segment] + (position - segment) * (
                    tail_map[segment + 1] - tail_map[segment]
                )
                log_ratio[j] = (draw[j] * draw[j] - transformed * transformed) / 2 + log_slope[
                    segment
                ]
                draw[j] = transformed
