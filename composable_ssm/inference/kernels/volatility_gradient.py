"""The gradient of the log-likelihood with `Volatility` integrated out, in one backward pass.

This is reverse-mode differentiation of `filter_gaussian_sum` with one component, one branch and
Gaussian observations. Each row's prediction is recomputed from the stored state before it. An
*adjoint* is the derivative of the log-likelihood with respect to an intermediate value.
"""

import math
from typing import NamedTuple

from ..._compile import TRUE, kernel, routine
from ..._types import Array
from ..system.arrays import System
from .blocks import apply_transition
from .dense_blocks import get_block
from .filter_run import VECTOR_WORK_ROWS
from .gaussian_sum_arrays import (
    CROSS,
    DERIVATIVE,
    FACTOR,
    FIXED,
    SCALED,
    SCALED_DERIVATIVE,
    Z_SCORE,
    Z_SQUARED,
    BranchSpec,
    GaussianSumState,
    GaussianSumTrace,
    GaussianSumWorkspace,
)
from .gaussian_sum_prediction import (
    add_scaled_noise,
    predict_volatility,
    propagate_moments,
    split_noise,
)
from .hypotheses import (
    MAX_VARIANCE_REDUCTION,
    compute_variance_reduction,
    differentiate_hypothesis,
    update_hypothesis,
)
from .linalg import (
    add_scaled,
    combine_rows,
    copy_matrix,
    copy_transposed,
    copy_vector,
    dot,
    fill_zeros,
    multiply_elementwise,
)
from .tabulated import TabulatedObservations


class VolatilityAdjoints(NamedTuple):
    """The results of the backward pass, and its scratch arrays.

    In both systems, ``mean`` and ``covariance`` hold the adjoints of the current state. They become
    those of the initial state after the first row.
    """

    system: System
    volatility: System
    noise: Array  # (batch, rows)
    hypothesis: Array
    leaves: Array  # (volatilities, 2): of each log factor's mean, and of its weight
    leaf_gains: Array
    work: Array
    volatility_work: Array


@routine
def _undo_transition(
    system: System,
    gradient: System,
    batch_index: int,
    row: int,
    moments: Array,
    factors: Array,
    work: Array,
) -> None:
    """Propagate the adjoints back to ``moments``, the mean and covariance before ``row``.

    ``factors`` multiply the blocks' noise, as in `add_scaled_noise`.
    """
    step = system.step_index[system.series_index[batch_index], row]
    if step < 0:
        return
    state_count = moments.shape[1]
    mean_adjoint = gradient.mean[batch_index]
    covariance_adjoint = gradient.covariance[batch_index]
    transition = system.table[batch_index, step]
    transition_gradient = gradient.table[batch_index, step]
    product = work[VECTOR_WORK_ROWS:][:state_count]
    half_product = work[VECTOR_WORK_ROWS + state_count :][:state_count]
    scratch = work[VECTOR_WORK_ROWS + 2 * state_count :]
    copy_matrix(covariance_adjoint, product)
    apply_transition(system.blocks, transition, TRUE, product, scratch)
    copy_transposed(product, half_product)
    for block in range(len(system.blocks.all_blocks)):
        first, size, entry = get_block(system.blocks.all_blocks, block)
        factor = factors[block] if len(factors) else 1.0
        for i in range(size):
            adjoint = mean_adjoint[first + i]
            transition_gradient[entry + 2 * size * size + i] += adjoint
            for j in range(size):
                total = 2 * dot(half_product[first + i], moments[1 + first + j])
                transition_gradient[entry + size * i + j] += total + adjoint * moments[0, first + j]
                noise_adjoint = factor * covariance_adjoint[first + i, first + j]
                transition_gradient[entry + size * (size + i) + j] += noise_adjoint
    apply_transition(system.blocks, transition, TRUE, half_product, scratch)
    for i in range(state_count):
        for j in range(i + 1):
            covariance_adjoint[i, j] = covariance_adjoint[j, i] = half_product[i, j]
    column = mean_adjoint.reshape((state_count, 1))
    apply_transition(system.blocks, transition, TRUE, column, work[0].reshape((state_count, 1)))


@routine
def _undo_readout(
    system: System,
    gradient: System,
    position: tuple[int, int],
    mean: Array,
    covariance: Array,
    design: Array,
    gain: Array,
    mean_adjoint: float,
    variance_adjoint: float,
    gain_adjoint: Array,
    design_adjoint: Array,
) -> None:
    """Propagate the adjoints of a signal's mean, variance and ``gain`` to the state and loading."""
    batch_index, row = position
    covariance_adjoint = gradient.covariance[batch_index]
    add_scaled(mean_adjoint, design, gradient.mean[batch_index])
    add_scaled(variance_adjoint, design, gain_adjoint)
    for i in range(len(design)):
        add_scaled(gain_adjoint[i] / 2, design, covariance_adjoint[i])
        add_scaled(design[i] / 2, gain_adjoint, covariance_adjoint[i])
    for i in range(len(design) if gradient.loading.shape[1] else 0):
        total = mean_adjoint * mean[i] + variance_adjoint * gain[i]
        total += design_adjoint[i] + dot(covariance[i], gain_adjoint)
        base_design = system.design[system.series_index[batch_index], row, i]
        gradient.loading[batch_index, system.output[row], i] += base_design * total


@routine
def _undo_volatility_update(
    batch_index: int, sd: float, scratch: GaussianSumWorkspace, adjoints: VolatilityAdjoints
) -> float:
    """Set the adjoints of the z-score's moments and the leaves' weights; return that of ``sd``."""
    hypothesis = scratch.hypotheses[0]
    z_mean = hypothesis[Z_SCORE]
    reduction = compute_variance_reduction(z_mean, hypothesis[Z_SQUARED])
    product = adjoints.volatility_work[1]
    inverse_sd = 1 / sd if sd > 0.0 else 0.0
    z_mean_adjoint = reduction_adjoint = sd_adjoint = 0.0
    for leaf in range(len(scratch.leaf_statistics)):
        gain = scratch.leaf_gains[leaf]
        loading = scratch.leaf_statistics[leaf, 2] * inverse_sd
        combine_rows(gain, adjoints.volatility.covariance[batch_index], product)
        linear = dot(gain, adjoints.volatility.mean[batch_index])
        quadratic = dot(gain, product)
        z_mean_adjoint += loading * linear
        reduction_adjoint -= loading * loading * quadratic
        loading_adjoint = z_mean * linear - 2 * loading * reduction * quadratic
        adjoints.leaves[leaf, 1] = loading_adjoint * inverse_sd
        sd_adjoint -= loading_adjoint * loading * inverse_sd
        gain_adjoint = adjoints.leaf_gains[leaf]
        fill_zeros(gain_adjoint)
        add_scaled(loading * z_mean, adjoints.volatility.mean[batch_index], gain_adjoint)
        add_scaled(-2 * loading * loading * reduction, product, gain_adjoint)
    if not 0.0 < reduction < MAX_VARIANCE_REDUCTION:
        reduction_adjoint = 0.0
    adjoints.hypothesis[Z_SCORE] = z_mean_adjoint + 2 * z_mean * reduction_adjoint
    adjoints.hypothesis[Z_SQUARED] = -reduction_adjoint
    return sd_adjoint


@routine
def _undo_update(
    system: System,
    position: tuple[int, int],
    scratch: GaussianSumWorkspace,
    adjoints: VolatilityAdjoints,
) -> None:
    """Set the adjoints of the update's coefficients and of the fixed and the scaled gain."""
    batch_index, row = position
    hypothesis = scratch.hypotheses[0]
    mean_adjoint = adjoints.system.mean[batch_index]
    covariance_adjoint = adjoints.system.covariance[batch_index]
    gain = scratch.gains[0]
    scaled_gain = scratch.work[4]
    product = adjoints.work[1]
    scaled_product = adjoints.work[2]
    combine_rows(gain, covariance_adjoint, product)
    combine_rows(scaled_gain, covariance_adjoint, scaled_product)
    adjoints.hypothesis[DERIVATIVE] = dot(gain, mean_adjoint)
    adjoints.hypothesis[SCALED_DERIVATIVE] = dot(scaled_gain, mean_adjoint)
    adjoints.hypothesis[FIXED] = dot(gain, product)
    adjoints.hypothesis[CROSS] = 2 * dot(gain, scaled_product)
    adjoints.hypothesis[SCALED] = dot(scaled_gain, scaled_product)
    for i in range(len(gain)):
        adjoints.work[3, i] = hypothesis[DERIVATIVE] * mean_adjoint[i] + 2 * (
            hypothesis[FIXED] * product[i] + hypothesis[CROSS] * scaled_product[i]
        )
        adjoints.work[4, i] = hypothesis[SCALED_DERIVATIVE] * mean_adjoint[i] + 2 * (
            hypothesis[CROSS] * product[i] + hypothesis[SCALED] * scaled_product[i]
        )
    step = system.step_index[system.series_index[batch_index], row]
    total = 0.0
    for block in range(len(system.blocks.all_blocks) if step >= 0 else 0):
        first, size, entry = get_block(system.blocks.all_blocks, block)
        for i in range(size):
            for j in range(size):
                noise = system.table[batch_index, step, entry + size * (size + i) + j]
                total += (
                    scratch.factors[1, block] * noise * covariance_adjoint[first + i, first + j]
                )
    adjoints.hypothesis[FACTOR] = total


@routine
def _undo_noise_split(
    system: System,
    scaled_by: Array,
    position: tuple[int, int],
    variances: tuple[float, float],
    scaled_variance_adjoint: float,
    scratch: GaussianSumWorkspace,
    adjoints: VolatilityAdjoints,
) -> float:
    """Propagate the adjoints through `split_noise` to the table, design and log factors.

    ``variances`` are the scaled ones of the signal and of the observation noise. Return the adjoint
    of the second.
    """
    batch_index, row = position
    all_blocks = system.blocks.all_blocks
    step = system.step_index[system.series_index[batch_index], row]
    design = scratch.work[0]
    scaled_gain = scratch.work[4]
    design_adjoint = adjoints.work[5]
    total_variance = variances[0] + variances[1]
    inverse_total = 1 / total_variance if total_variance > 0.0 else 0.0
    variance_adjoint = 0.0
    fill_zeros(design_adjoint)
    fill_zeros(adjoints.leaves[:, 0])
    for block in range(len(all_blocks) + 1):
        variance_adjoint = 0.0
        for leaf in range(len(scaled_by)):
            weight_change = scaled_by[leaf, block] - scratch.leaf_statistics[leaf, 2]
            variance_adjoint += adjoints.leaves[leaf, 1] * weight_change * inverse_total
        log_factor_adjoint = 0.0
        if block == len(all_blocks):
            log_factor_adjoint = 2 * variance_adjoint * variances[1]
        elif step >= 0 and scratch.factors[1, block] != 0.0:
            first, size, entry = get_block(all_blocks, block)
            factor = scratch.factors[1, block]
            weight = scaled_variance_adjoint + variance_adjoint
            for i in range(first, first + size):
                gain_adjoint = adjoints.work[4, i] + weight * design[i]
                design_adjoint[i] += weight * scaled_gain[i]
                for j in range(first, first + size):
                    index = entry + size * (size + i - first) + j - first
                    noise = system.table[batch_index, step, index]
                    noise_adjoint = factor * (
                        gain_adjoint * design[j]
                        + scratch.hypotheses[0, FACTOR]
                        * adjoints.system.covariance[batch_index, i, j]
                    )
                    adjoints.system.table[batch_index, step, index] += noise_adjoint
                    log_factor_adjoint += 2 * noise * noise_adjoint
                    design_adjoint[j] += factor * noise * gain_adjoint
        add_scaled(log_factor_adjoint, scaled_by[:, block], adjoints.leaves[:, 0])
    return variance_adjoint


@kernel
def accumulate_volatility_gradient(
    system: System,
    volatility: System,
    branch_spec: BranchSpec,
    observations: TabulatedObservations,
    sum_state: GaussianSumState,
    trace: GaussianSumTrace,
    scratch: GaussianSumWorkspace,
    adjoints: VolatilityAdjoints,
) -> None:
    """Run the backward pass over the rows of ``trace``, using ``sum_state`` as scratch."""
    scaled_by = branch_spec.scaled_by
    statistics = scratch.leaf_statistics
    leaf_count = len(scaled_by)
    design = scratch.work[0]
    gain = scratch.gains[0]
    volatility_design = scratch.volatility_work[0]
    scales_observation = 0.0
    for leaf in range(leaf_count):
        scales_observation = max(scales_observation, scaled_by[leaf, -1])
    for batch_index in range(len(observations.y)):
        mean = sum_state.means[batch_index, 0]
        covariance = sum_state.covariances[batch_index, 0]
        volatility_mean = sum_state.volatility_mean[batch_index]
        volatility_covariance = sum_state.volatility_covariance[batch_index]
        for row in range(observations.y.shape[1] - 1, -1, -1):
            position = (batch_index, row)
            moments = trace.moments[batch_index, row]
            volatility_moments = trace.volatility_moments[batch_index, row]
            copy_vector(moments[0], mean)
            copy_matrix(moments[1:], covariance)
            copy_vector(volatility_moments[0], volatility_mean)
            copy_matrix(volatility_moments[1:], volatility_covariance)
            base_design = system.design[system.series_index[batch_index], row]
            multiply_elementwise(
                base_design, system.loading[batch_index, system.output[row]], design
            )
            predict_volatility(volatility, batch_index, row, sum_state, scratch)
            observation_noise = observations.noise[batch_index, row]
            observation_noise = 0.0 if math.isnan(observation_noise) else observation_noise
            scaled_variance, log_noise_scale, sd = split_noise(
                system, branch_spec, batch_index, row, observation_noise, scratch
            )
            noise = scaled_variance, log_noise_scale, sd, scales_observation
            propagate_moments(system, batch_index, row, mean, covariance, scratch.work)
            add_scaled_noise(system, batch_index, row, scratch.factors[0], 1.0, covariance)
            combine_rows(design, covariance, gain)
            signal = dot(design, mean)
            variance = max(dot(design, gain), 0.0)
            hypothesis = scratch.hypotheses[0]
            log_mass = update_hypothesis(
                observations, position, signal, variance, noise, hypothesis
            )

            sd_adjoint = _undo_volatility_update(batch_index, sd, scratch, adjoints)
            _undo_update(system, position, scratch, adjoints)
            signal_adjoint, variance_adjoint, noise_adjoint, split_adjoints = (
                differentiate_hypothesis(
                    observations,
                    position,
                    signal,
                    variance,
                    noise,
                    log_mass,
                    hypothesis,
                    adjoints.hypothesis,
                )
            )
            sd_adjoint = (sd_adjoint + split_adjoints[2]) / sd if sd > 0.0 else 0.0
            for leaf in range(leaf_count):
                adjoints.leaves[leaf, 1] += sd_adjoint * statistics[leaf, 2] * statistics[leaf, 1]
            noise_factor = scales_observation * math.exp(2 * log_noise_scale)
            variances = scaled_variance, noise_factor * observation_noise
            adjoints.noise[batch_index, row] = noise_adjoint + noise_factor * _undo_noise_split(
                system, scaled_by, position, variances, split_adjoints[0], scratch, adjoints
            )
            _undo_readout(
                system,
                adjoints.system,
                position,
                mean,
                covariance,
                design,
                gain,
                signal_adjoint,
                variance_adjoint,
                adjoints.work[3],
                adjoints.work[5],
            )
            _undo_transition(
                system,
                adjoints.system,
                batch_index,
                row,
                moments,
                scratch.factors[0],
                adjoints.work,
            )
            for leaf in range(leaf_count):
                leaf_row = row * leaf_count + leaf
                base_design = volatility.design[volatility.series_index[batch_index], leaf_row]
                multiply_elementwise(
                    base_design, volatility.loading[batch_index, leaf], volatility_design
                )
                _undo_readout(
                    volatility,
                    adjoints.volatility,
                    (batch_index, leaf_row),
                    volatility_mean,
                    volatility_covariance,
                    volatility_design,
                    scratch.leaf_gains[leaf],
                    adjoints.leaves[leaf, 0] + scaled_by[leaf, -1] * split_adjoints[1],
                    sd_adjoint * statistics[leaf, 2] ** 2 / 2,
                    adjoints.leaf_gains[leaf],
                    adjoints.volatility_work[2],  # zeros
                )
            _undo_transition(
                volatility,
                adjoints.volatility,
                batch_index,
                row * leaf_count,
                volatility_moments,
                design[:0],
                adjoints.volatility_work,
            )
