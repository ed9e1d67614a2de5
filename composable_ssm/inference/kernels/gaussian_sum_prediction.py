"""The prediction step of the Gaussian-sum filter, for the states and for the volatility."""

import math

from ..._compile import FALSE, TRUE, routine
from ..._types import Array
from ..system.arrays import System
from .blocks import apply_to_square, apply_to_vector, has_multistate_blocks, load_diagonal
from .dense_blocks import get_block
from .filter_run import VECTOR_WORK_ROWS
from .gaussian_sum_arrays import BranchSpec, GaussianSumState, GaussianSumWorkspace
from .linalg import add_scaled, combine_rows, dot, fill_zeros, multiply_elementwise


@routine
def propagate_moments(
    system: System, batch_index: int, row: int, mean: Array, covariance: Array, work: Array
) -> None:
    """Apply the transition into ``row`` to ``mean`` and ``covariance``, without process noise."""
    series_index = system.series_index[batch_index]
    blocks = system.blocks
    step = system.step_index[series_index, row]
    decay = work[1]
    offset = work[2]
    load_diagonal(blocks, system.table[batch_index], step, decay, work[3], offset)
    if step >= 0 and has_multistate_blocks(blocks, len(mean)):
        apply_to_vector(blocks, system.table[batch_index, step], FALSE, mean, work[3])
        apply_to_square(
            blocks,
            system.table[batch_index, step],
            FALSE,
            TRUE,
            covariance,
            work[VECTOR_WORK_ROWS:],
        )
    for i in range(len(system.input_states)):
        mean[system.input_states[i]] = system.inputs[series_index, row, i]
    for i in range(len(mean)):
        mean[i] = decay[i] * mean[i] + offset[i]
        for j in range(len(mean)):
            covariance[i, j] *= decay[i] * decay[j]


@routine
def add_scaled_noise(
    system: System, batch_index: int, row: int, factors: Array, weight: float, covariance: Array
) -> None:
    """Add each block's noise times ``weight * factors[block]``; empty ``factors`` means all 1."""
    step = system.step_index[system.series_index[batch_index], row]
    all_blocks = system.blocks.all_blocks
    for block in range(len(all_blocks) if step >= 0 else 0):
        first, size, entry = get_block(all_blocks, block)
        factor = weight * factors[block] if len(factors) else weight
        for i in range(size if factor != 0.0 else 0):
            for j in range(size):
                noise = system.table[batch_index, step, entry + size * (size + i) + j]
                covariance[first + i, first + j] += factor * noise


@routine
def predict_volatility(
    volatility: System,
    batch_index: int,
    row: int,
    sum_state: GaussianSumState,
    scratch: GaussianSumWorkspace,
) -> None:
    """Predict each log factor's mean, variance and covariance with the volatility states."""
    leaf_count = len(scratch.leaf_statistics)
    design = scratch.volatility_work[0]
    mean = sum_state.volatility_mean[batch_index]
    covariance = sum_state.volatility_covariance[batch_index]
    propagate_moments(
        volatility, batch_index, row * leaf_count, mean, covariance, scratch.volatility_work
    )
    add_scaled_noise(volatility, batch_index, row * leaf_count, design[:0], 1.0, covariance)
    for leaf in range(leaf_count):
        base_design = volatility.design[
            volatility.series_index[batch_index], row * leaf_count + leaf
        ]
        multiply_elementwise(base_design, volatility.loading[batch_index, leaf], design)
        combine_rows(design, covariance, scratch.leaf_gains[leaf])
        scratch.leaf_statistics[leaf, 0] = dot(design, mean)
        scratch.leaf_statistics[leaf, 1] = max(dot(design, scratch.leaf_gains[leaf]), 0.0)


@routine
def split_noise(
    system: System,
    branch_spec: BranchSpec,
    batch_index: int,
    row: int,
    noise: float,
    scratch: GaussianSumWorkspace,
) -> tuple[float, float, float]:
    """Split the row's noise into fixed and volatility-scaled parts, at the median volatility.

    ``work[4]`` receives the scaled part's covariance with the signal. Return the signal's scaled
    variance, the log multiplier of the observation noise's sd, and the sd of the combined log
    factor.
    """
    leaf_statistics = scratch.leaf_statistics
    design = scratch.work[0]
    gain = scratch.work[4]
    all_blocks = system.blocks.all_blocks
    step = system.step_index[system.series_index[batch_index], row]
    log_noise_scale = 0.0
    total = 0.0
    fill_zeros(gain)
    fill_zeros(leaf_statistics[:, 2])
    for block in range(len(all_blocks) + 1):
        log_factor = is_scaled = 0.0
        for leaf in range(len(leaf_statistics)):
            log_factor += branch_spec.scaled_by[leaf, block] * leaf_statistics[leaf, 0]
            is_scaled = max(is_scaled, branch_spec.scaled_by[leaf, block])
        factor = math.exp(2 * log_factor) if is_scaled else 0.0
        variance = 0.0
        if block == len(all_blocks):
            log_noise_scale = log_factor
            variance = factor * noise
        else:
            scratch.factors[0, block] = branch_spec.base_factors[block] * (1 - is_scaled)
            scratch.factors[1, block] = factor
            first, size, entry = get_block(all_blocks, block)
            for i in range(size if is_scaled and step >= 0 else 0):
                covariances = system.table[batch_index, step, entry + size * (size + i) :][:size]
                gain[first + i] = factor * dot(covariances, design[first:])
                variance += gain[first + i] * design[first + i]
        add_scaled(variance, branch_spec.scaled_by[:, block], leaf_statistics[:, 2])
        total += variance
    # Combine several volatilities into one, weighted by their fractions of the scaled variance.
    log_variance = 0.0
    for leaf in range(len(leaf_statistics)):
        leaf_statistics[leaf, 2] = (
            leaf_statistics[leaf, 2] / total if total > 0.0 else 1.0 / len(leaf_statistics)
        )
        log_variance += leaf_statistics[leaf, 2] ** 2 * leaf_statistics[leaf, 1]
    return dot(gain, design), log_noise_scale, math.sqrt(log_variance)
