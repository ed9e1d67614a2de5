"""The Gaussian-sum filter (Alspach and Sorenson 1972): the state is a small Gaussian mixture.

At each row, every *component* splits into one *hypothesis* per *branch*: no event, a jump, a spike,
or both. Each hypothesis is updated by moment matching, integrated over any volatility, and the
hypotheses are merged back into a few components. With one component, one branch and no volatility,
this is assumed-density filtering.
"""

import math

from ..._compile import kernel, routine
from ..._types import Array
from ..system.arrays import System
from .gaussian_sum_arrays import (
    CLUSTER,
    CROSS,
    DERIVATIVE,
    DISTANCE,
    FACTOR,
    FIXED,
    JUMP,
    LEVEL,
    SCALED,
    SCALED_DERIVATIVE,
    SIGNAL,
    WEIGHT,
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
    MERGE_THRESHOLD,
    cluster_hypotheses,
    compute_variance_reduction,
    normalize_weights,
    set_posterior_moments,
    update_hypothesis,
)
from .linalg import (
    add_scaled,
    combine_rows,
    copy_matrix,
    copy_vector,
    dot,
    fill_zeros,
    multiply_elementwise,
)
from .tabulated import TabulatedObservations


@routine
def _merge_hypotheses(
    system: System,
    branch_spec: BranchSpec,
    position: tuple[int, int],
    sum_state: GaussianSumState,
    hypotheses: Array,
    scratch: GaussianSumWorkspace,
) -> None:
    """Cluster the hypotheses, and replace the components by each cluster's matched moments."""
    batch_index, row = position
    branch_count = len(branch_spec.jump_state)
    design = scratch.work[0]
    scaled_gain = scratch.work[4]
    gain = scratch.work[5]
    mean = scratch.work[6]
    cluster_count = cluster_hypotheses(hypotheses, len(scratch.weights))
    fill_zeros(scratch.weights)
    for cluster in range(cluster_count):
        center = scratch.means[cluster]
        covariance = scratch.covariances[cluster]
        merged_weight = 0.0
        factor = 0.0
        fill_zeros(center)
        fill_zeros(covariance.reshape(-1))
        for i in range(len(hypotheses)):
            hypothesis = hypotheses[i]
            parent = i // branch_count
            state = branch_spec.jump_state[i % branch_count]
            if hypothesis[CLUSTER] != cluster:
                continue
            weight = hypothesis[WEIGHT]
            scratch.weights[cluster] += weight
            if hypothesis[DISTANCE] >= 0.0 and weight * hypothesis[DISTANCE] < MERGE_THRESHOLD:
                continue  # negligible effect on the moments
            copy_vector(scratch.gains[parent], gain)
            gain[state] += hypothesis[JUMP] * design[state]
            copy_vector(sum_state.means[batch_index, parent], mean)
            add_scaled(hypothesis[DERIVATIVE], gain, mean)
            add_scaled(hypothesis[SCALED_DERIVATIVE], scaled_gain, mean)
            # Welford's update adds the covariance between the hypotheses' means.
            add_scaled(-1.0, center, mean)
            mean_weight = weight * merged_weight / (merged_weight + weight)
            parent_covariance = sum_state.covariances[batch_index, parent]
            for k in range(len(mean)):
                gain_weight = hypothesis[FIXED] * gain[k] + hypothesis[CROSS] * scaled_gain[k]
                scaled_weight = hypothesis[CROSS] * gain[k] + hypothesis[SCALED] * scaled_gain[k]
                deviation = mean_weight * mean[k]
                for j in range(k + 1):  # the lower triangle, which is mirrored below
                    updated = (
                        parent_covariance[k, j]
                        + gain_weight * gain[j]
                        + scaled_weight * scaled_gain[j]
                    )
                    covariance[k, j] += weight * updated + deviation * mean[j]
            covariance[state, state] += weight * hypothesis[JUMP]
            merged_weight = merged_weight + weight
            factor = factor + weight * hypothesis[FACTOR]
            add_scaled(weight / merged_weight, mean, center)
        add_scaled_noise(system, batch_index, row, scratch.factors[1], factor, covariance)
        scratch.merged_weights[cluster] = merged_weight
    copy_vector(scratch.weights, sum_state.weights[batch_index])
    for cluster in range(cluster_count):
        copy_vector(scratch.means[cluster], sum_state.means[batch_index, cluster])
        covariance = sum_state.covariances[batch_index, cluster]
        scale = 1 / scratch.merged_weights[cluster]
        for i in range(len(mean)):
            for j in range(i + 1):
                covariance[i, j] = covariance[j, i] = scale * scratch.covariances[cluster, i, j]


@routine
def _expand_hypotheses(
    system: System,
    branch_spec: BranchSpec,
    observations: TabulatedObservations,
    position: tuple[int, int],
    noise: tuple[float, float, float, float],
    sum_state: GaussianSumState,
    trace: GaussianSumTrace,
    scratch: GaussianSumWorkspace,
) -> int:
    """Predict each component and create its hypotheses with log weights; return their count."""
    batch_index, row = position
    branch_count = len(branch_spec.jump_state)
    hypothesis_count = 0
    design = scratch.work[0]
    scaled_gain = scratch.work[4]
    level_gain = scratch.work[5]
    step_index = (
        system.step_index[system.series_index[batch_index], row]
        if branch_spec.log_prior.shape[1] > 1
        else 0
    )
    for parent in range(len(scratch.weights)):
        weight = sum_state.weights[batch_index, parent]
        gain = scratch.gains[parent]
        if weight == 0.0:
            break
        mean = sum_state.means[batch_index, parent]
        covariance = sum_state.covariances[batch_index, parent]
        propagate_moments(system, batch_index, row, mean, covariance, scratch.work)
        add_scaled_noise(system, batch_index, row, scratch.factors[0], 1.0, covariance)
        combine_rows(design, covariance, gain)
        combine_rows(branch_spec.level_mask, covariance, level_gain)
        signal = dot(design, mean)
        variance = max(dot(design, gain), 0.0)
        level = dot(branch_spec.level_mask, mean)
        level_variance = dot(branch_spec.level_mask, level_gain)
        level_signal_covariance = dot(branch_spec.level_mask, gain)
        level_scaled_gain = dot(branch_spec.level_mask, scaled_gain)
        if trace.predicted.shape[1]:
            predicted = trace.predicted[batch_index, row]
            predicted[0, parent] = weight
            predicted[1, parent] = signal
            predicted[2, parent] = variance
        for branch in range(branch_count):
            hypothesis = scratch.hypotheses[hypothesis_count]
            state = branch_spec.jump_state[branch]
            hypothesis_count = hypothesis_count + 1
            log_prior = branch_spec.log_prior[batch_index, step_index, branch]
            if log_prior == -math.inf:
                hypothesis[WEIGHT] = log_prior
                continue
            jump_variance = branch_spec.jump_variance[batch_index, step_index, branch]
            spike_variance = branch_spec.spike_variance[batch_index, step_index, branch]
            fixed_variance = variance + jump_variance * design[state] ** 2
            spiked_variance = (
                fixed_variance + spike_variance * design[state + 1] ** 2
                if spike_variance
                else fixed_variance
            )
            log_mass = update_hypothesis(
                observations, position, signal, spiked_variance, noise, hypothesis
            )
            hypothesis[WEIGHT] = math.log(weight) + log_prior + log_mass
            hypothesis[JUMP] = jump_variance
            set_posterior_moments(
                hypothesis,
                SIGNAL,
                signal,
                fixed_variance + hypothesis[FACTOR] * noise[0],
                fixed_variance,
                noise[0],
            )
            total_level_variance = (
                level_variance + jump_variance + hypothesis[FACTOR] * abs(level_scaled_gain)
            )
            set_posterior_moments(
                hypothesis,
                LEVEL,
                level,
                total_level_variance,
                level_signal_covariance + jump_variance * design[state],
                level_scaled_gain,
            )
    return hypothesis_count


@routine
def _update_volatility(
    position: tuple[int, int],
    sd: float,
    hypotheses: Array,
    sum_state: GaussianSumState,
    trace: GaussianSumTrace,
    scratch: GaussianSumWorkspace,
) -> None:
    """Update the volatility states by moment matching, given the observation."""
    batch_index, row = position
    z_mean = 0.0
    z_second_moment = 0.0
    for i in range(len(hypotheses)):
        if hypotheses[i, WEIGHT] > 0.0:
            z_mean += hypotheses[i, WEIGHT] * hypotheses[i, Z_SCORE]
            z_second_moment += hypotheses[i, WEIGHT] * hypotheses[i, Z_SQUARED]
    variance_reduction = compute_variance_reduction(z_mean, z_second_moment)
    for leaf in range(len(scratch.leaf_statistics)):
        gain = scratch.leaf_gains[leaf]
        loading = scratch.leaf_statistics[leaf, 2] / sd if sd > 0.0 else 0.0
        derivative = loading * z_mean
        precision = loading * loading * variance_reduction
        add_scaled(derivative, gain, sum_state.volatility_mean[batch_index])
        for i in range(len(gain)):
            add_scaled(-precision * gain[i], gain, sum_state.volatility_covariance[batch_index, i])
        if trace.volatility.shape[1]:
            out = trace.volatility[batch_index, row, leaf]
            out[0] = scratch.leaf_statistics[leaf, 0]
            out[1] = scratch.leaf_statistics[leaf, 1]
            out[2] = derivative
            out[3] = precision


@routine
def _write_readouts(
    position: tuple[int, int],
    sum_state: GaussianSumState,
    trace: GaussianSumTrace,
    scratch: GaussianSumWorkspace,
) -> None:
    batch_index, row = position
    readout_count = len(trace.readouts)
    design = scratch.work[0]
    vector = scratch.work[5]
    gain = scratch.work[6]
    for index in range(readout_count):
        copy_vector(trace.readouts[index], vector)
        if trace.weighted:
            multiply_elementwise(design, vector, vector)
        for component in range(len(scratch.weights)):
            if sum_state.weights[batch_index, component] > 0.0:
                combine_rows(vector, sum_state.covariances[batch_index, component], gain)
                out = trace.filtered[batch_index, row, component]
                out[0] = sum_state.weights[batch_index, component]
                out[1 + index] = dot(vector, sum_state.means[batch_index, component])
                out[1 + readout_count + index] = max(dot(vector, gain), 0.0)


@kernel
def filter_gaussian_sum(
    system: System,
    volatility: System,
    branch_spec: BranchSpec,
    observations: TabulatedObservations,
    sum_state: GaussianSumState,
    trace: GaussianSumTrace,
    scratch: GaussianSumWorkspace,
) -> None:
    """Filter ``observations`` for each batch element, updating ``sum_state`` and ``trace``."""
    scales_observation = 0.0
    for leaf in range(len(scratch.leaf_statistics)):
        scales_observation = max(scales_observation, branch_spec.scaled_by[leaf, -1])
    for batch_index in range(len(observations.y)):
        for row in range(observations.y.shape[1]):
            position = (batch_index, row)
            if trace.moments.shape[1]:
                moments = trace.moments[batch_index, row]
                copy_vector(sum_state.means[batch_index, 0], moments[0])
                copy_matrix(sum_state.covariances[batch_index, 0], moments[1:])
                moments = trace.volatility_moments[batch_index, row]
                copy_vector(sum_state.volatility_mean[batch_index], moments[0])
                copy_matrix(sum_state.volatility_covariance[batch_index], moments[1:])
            base_design = system.design[system.series_index[batch_index], row]
            multiply_elementwise(
                base_design, system.loading[batch_index, system.output[row]], scratch.work[0]
            )
            if len(scratch.leaf_statistics):
                predict_volatility(volatility, batch_index, row, sum_state, scratch)
            observation_noise = observations.noise[batch_index, row]
            if math.isnan(observation_noise):
                table_index = observations.table_index[batch_index, row]
                observation_noise = (
                    observations.width[table_index] ** 2 if table_index >= 0 else 0.0
                )
            scaled_variance, log_noise_scale, sd = split_noise(
                system, branch_spec, batch_index, row, observation_noise, scratch
            )
            noise = scaled_variance, log_noise_scale, sd, scales_observation
            hypothesis_count = _expand_hypotheses(
                system, branch_spec, observations, position, noise, sum_state, trace, scratch
            )
            hypotheses = scratch.hypotheses[:hypothesis_count]
            log_density = trace.log_density[batch_index, row] = normalize_weights(hypotheses)
            if not math.isfinite(log_density):
                break
            _update_volatility(position, sd, hypotheses, sum_state, trace, scratch)
            _merge_hypotheses(system, branch_spec, position, sum_state, hypotheses, scratch)
            if trace.predicted.shape[1]:
                trace.scaled[batch_index, row, 0] = scaled_variance
                trace.scaled[batch_index, row, 1] = sd
            for i in range(hypothesis_count if trace.assignments.shape[1] else 0):
                cluster = trace.assignments[batch_index, row, i] = int(hypotheses[i, CLUSTER])
                trace.weight_fractions[batch_index, row, i] = (
                    hypotheses[i, WEIGHT] / scratch.weights[cluster]
                )
            if trace.filtered.shape[1]:
                _write_readouts(position, sum_state, trace, scratch)
