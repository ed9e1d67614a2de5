"""The causal Rao-Blackwellized particle filter. Each particle is a column of Kalman means."""

import math
from typing import NamedTuple

import numpy as np

from ..._compile import FALSE, ZERO, helper, kernel, routine, unrolled_kernel
from ..._types import Array
from ..system.arrays import System
from .blocks import add_noise, apply_transition
from .filter_run import VECTOR_WORK_ROWS, FilterRun
from .forward import filter_elements
from .linalg import (
    add_scaled,
    combine_rows,
    copy_matrix,
    copy_transposed,
    copy_vector,
    dot,
    multiply_elementwise,
)
from .smoother import predict_columns, update_columns
from .tabulated import (
    LOG_DENSITY_FLOOR,
    NODES,
    TabulatedObservations,
    integrate_observation,
    interpolate_table,
)

# Below this log density, the density underflows to 0.
MIN_LOG_DENSITY = -745.0
# The standard rule: resample when the effective sample size falls below this fraction.
RESAMPLE_THRESHOLD = 0.5
# Fraction of guided particles drawn from the prior (defensive mixture). It bounds the weights under
# heavy tails.
_DEFENSIVE_FRACTION = 0.1
# A state is near-static if its conditional variance after a step is below this fraction of its
# variance across particles.
_STATIC_THRESHOLD = 1e-3


class ParticleSet(NamedTuple):
    """Weighted particles. They share the covariance of a `FilterRun` whose observations are 0."""

    mean: Array  # (states, particles)
    weights: Array  # sum to 1
    guided: bool
    kernel_predicts: bool  # False if the caller predicts the means
    kernel_resamples: bool  # systematic resampling; False if the caller resamples
    rejuvenation_mask: Array  # per state; empty to disable rejuvenation
    ancestors: Array
    scratch: Array  # (states, particles)
    work: Array  # (4, particles)


class ParticleTrace(NamedTuple):
    """Per-row filter output, with the particles summarized by a small equally weighted sample."""

    log_density: Array
    signal: Array  # (rows, sample size), before the observation
    readout_indices: Array  # each row's index in ``readouts``, or -1
    vectors: Array  # (readouts, states)
    weighted: bool  # whether ``vectors`` are multiplied by the design
    readouts: Array  # (output rows, readouts, sample size), after the observation
    variances: Array
    sample_indices: Array  # scratch, (sample size,)


@helper
def _compute_weighted_moments(values: Array, weights: Array) -> tuple[float, float]:
    mean = dot(values, weights)
    variance = 0.0
    for j in range(len(values)):
        variance += weights[j] * (values[j] - mean) ** 2
    return mean, variance


@routine
def _select_systematic(weights: Array, shift: float, sample_indices: Array) -> None:
    """Fill ``sample_indices`` by systematic resampling, with the uniform offset ``shift``."""
    # Mark where each particle's copies start; a search would mispredict a branch at every step.
    for i in range(len(sample_indices)):
        sample_indices[i] = 0
    cumulative_weight = 0.0
    particle_index = 0
    for j in range(len(weights) - 1):
        cumulative_weight += weights[j] * len(sample_indices)
        next_start = int(cumulative_weight + 1 - shift)
        if next_start < len(sample_indices):
            sample_indices[next_start] += 1
    for i in range(len(sample_indices)):
        particle_index += sample_indices[i]
        sample_indices[i] = particle_index


@routine
def _summarize_particles(values: Array, weights: Array, sample_indices: Array, out: Array) -> None:
    """Fill ``out`` with a systematic sample of ``values``, rescaled to their weighted moments."""
    mean, variance = _compute_weighted_moments(values, weights)
    total = 0.0
    _select_systematic(weights, 0.5, sample_indices)
    for i in range(len(out)):
        out[i] = values[sample_indices[i]] - mean
        total += out[i]
    center = total / len(out)
    sample_variance = dot(out, out) / len(out) - center * center
    scale = math.sqrt(variance / sample_variance) if sample_variance > 1e-12 * variance else 0.0
    for i in range(len(out)):
        out[i] = mean + (out[i] - center) * scale


@helper
def _compute_log_kernel(error: float, variance: float, target: float) -> float:
    """Return the unnormalized normal log density; -inf for an error with zero ``variance``."""
    if variance > 0.0:
        return -error * error / (2 * variance)
    return 0.0 if abs(error) <= 1e-9 * abs(target) else -math.inf


@routine
def _draw_signals(
    particle_set: ParticleSet,
    observations: TabulatedObservations,
    row_offset: int,
    variance: float,
    rng: np.random.Generator,
) -> None:
    """Draw each particle's signal error, with the weight factor exp(log factor) / divisor."""
    signals = particle_set.work[0]
    errors = particle_set.work[1]
    log_factors = particle_set.work[2]
    divisors = particle_set.work[3]
    sd = math.sqrt(variance)
    peak = 0.0
    derivative = 0.0
    curvature = 0.0
    if particle_set.guided:  # by the Gaussian site that matches moments for the whole set
        center, particle_variance = _compute_weighted_moments(signals, particle_set.weights)
        _, derivative, precision = integrate_observation(
            observations, ZERO, row_offset, center, variance + particle_variance, 1.0
        )
        peak = center + (variance + particle_variance) * derivative
        curvature = precision / max(1 - precision * (variance + particle_variance), 1e-14)
    sd_ratio = 1 / math.sqrt(1 + curvature * variance)
    log_sd_ratio = math.log(sd_ratio)
    inverse_sd_ratio = 1 / sd_ratio
    for j in range(len(signals)):
        errors[j] = rng.standard_normal()
        log_factors[j] = 0.0
        divisors[j] = 1.0
    for j in range(len(signals) if particle_set.guided else 0):
        shift = sd * sd_ratio * sd_ratio * (derivative - curvature * (signals[j] - peak))
        z_score = errors[j] = (
            errors[j] if rng.random() < _DEFENSIVE_FRACTION else shift + sd_ratio * errors[j]
        )
        # The divisor is the proposal-to-prior density ratio, with its large factor moved to the
        # log.
        log_ratio = (z_score**2 - ((z_score - shift) * inverse_sd_ratio) ** 2) / 2 - log_sd_ratio
        minor_weight = _DEFENSIVE_FRACTION if log_ratio > 0.0 else 1 - _DEFENSIVE_FRACTION
        log_factors[j] = -max(log_ratio, 0.0)
        divisors[j] = 1 - minor_weight + minor_weight * math.exp(-abs(log_ratio))
    for j in range(len(signals)):
        errors[j] *= sd
    target = observations.y[0, row_offset]
    noise = observations.noise[0, row_offset]
    if not math.isnan(noise):
        constant = math.log(2 * math.pi * noise) / 2
        for j in range(len(signals)):
            log_factors[j] += (
                _compute_log_kernel(target - signals[j] - errors[j], noise, target) - constant
            )
        return
    table = observations.tables[observations.table_index[0, row_offset]]
    scale = 1 / observations.width[observations.table_index[0, row_offset]]
    for j in range(len(signals)):
        x = (signals[j] + errors[j] - target) * scale
        node_index = 0
        # branchless, so faster than a binary search
        for node in range(1, len(NODES) - 1):
            node_index += NODES[node] <= x
        log_factors[j] += interpolate_table(table, x, node_index)[0]


@routine
def _update_weights(weights: Array, log_factors: Array, divisors: Array, floor: float) -> float:
    """Multiply ``weights`` by their factors and renormalize; return the log of the mean factor."""
    max_log_factor = -math.inf
    total = 0.0
    for j in range(len(weights)):
        max_log_factor = (
            log_factors[j]
            if weights[j] > 0.0 and log_factors[j] > max_log_factor
            else max_log_factor
        )
    if not max_log_factor > floor:
        return -math.inf
    for j in range(len(weights)):
        weights[j] *= (
            math.exp(log_factors[j] - max_log_factor) / divisors[j]
            if log_factors[j] <= max_log_factor
            else 0.0
        )
        total += weights[j]
    for j in range(len(weights)):
        weights[j] *= 1 / total
    return max_log_factor + math.log(total)


@routine
def _assimilate_observation(
    system: System,
    run: FilterRun,
    particle_set: ParticleSet,
    observations: TabulatedObservations,
    position: tuple[int, int],
    design: Array,
    rng: np.random.Generator,
) -> float:
    """Predict the shared covariance and update all particles; return the row's log density."""
    row, row_offset = position
    signals = particle_set.work[0]
    errors = particle_set.work[1]
    log_factors = particle_set.work[2]
    divisors = particle_set.work[3]
    target = observations.y[0, row_offset]
    noise = observations.noise[0, row_offset]
    is_conjugate = noise == 0.0 or (particle_set.guided and not math.isnan(noise))
    if not is_conjugate:
        # Jitter avoids dividing rounding error by zero when earlier draws determine the signal.
        noise = 1e-12 * _compute_weighted_moments(signals, particle_set.weights)[1]
        for i in range(len(design)):
            noise += 1e-12 * design[i] ** 2 * abs(run.covariance[0, i, i])
    run.noise[0, row] = noise
    filter_elements(system, run, ZERO, len(run.y), row, row + 1)
    if math.isnan(target):
        return 0.0
    variance = max(run.variance[0, row], 0.0) + noise
    if is_conjugate:
        constant = math.log(2 * math.pi * variance) / 2 if variance > 0.0 else 0.0
        for j in range(len(signals)):
            errors[j] = target - signals[j]
            divisors[j] = 1.0
            log_factors[j] = _compute_log_kernel(errors[j], variance, target) - constant
    else:
        _draw_signals(particle_set, observations, row_offset, variance, rng)
    if variance > 0.0:
        update_columns(run.gains[0, row], 1 / variance, errors, particle_set.mean)
    floor = (
        -math.inf
        if is_conjugate
        else LOG_DENSITY_FLOOR / 2
        if particle_set.guided
        else MIN_LOG_DENSITY
    )
    return _update_weights(particle_set.weights, log_factors, divisors, floor)


@unrolled_kernel
def filter_particle_rows(
    system: System,
    run: FilterRun,
    particle_set: ParticleSet,
    observations: TabulatedObservations,
    trace: ParticleTrace,
    span: tuple[int, int, int],
    rng: np.random.Generator,
) -> int:
    """Filter to the end of ``span``, or until the caller must resample; return the next row.

    ``span`` is (row of the first of ``observations``, start row, stop row).
    """
    first_row, start, stop = span
    weights = particle_set.weights
    design = run.work[9]
    vector = run.work[10]
    gain = run.work[11]
    for row in range(start, stop):
        if needs_resampling(weights) and particle_set.kernel_resamples:
            _select_systematic(weights, rng.random(), particle_set.ancestors)
            select_ancestors(system, run, particle_set, row)
        if particle_set.kernel_predicts:
            predict_columns(system, row, particle_set.mean, particle_set.scratch)
        multiply_elementwise(system.design[0, row], system.loading[0, system.output[row]], design)
        combine_rows(design, particle_set.mean, particle_set.work[0])
        _summarize_particles(particle_set.work[0], weights, trace.sample_indices, trace.signal[row])
        position = (row, row - first_row)
        readout_index = trace.readout_indices[row]
        trace.log_density[row] += _assimilate_observation(
            system, run, particle_set, observations, position, design, rng
        )
        for index in range(len(trace.vectors) if readout_index >= 0 else 0):
            copy_vector(trace.vectors[index], vector)
            if trace.weighted:
                multiply_elementwise(design, vector, vector)
            combine_rows(vector, particle_set.mean, particle_set.work[0])
            _summarize_particles(
                particle_set.work[0],
                weights,
                trace.sample_indices,
                trace.readouts[readout_index, index],
            )
            combine_rows(vector, run.covariance[0], gain)
            trace.variances[readout_index, index] = max(dot(vector, gain), 0.0)
        if needs_resampling(weights) and not particle_set.kernel_resamples:
            return row + 1
    return stop


@kernel
def needs_resampling(weights: Array) -> bool:
    """Return whether the effective sample size is below the `RESAMPLE_THRESHOLD` fraction."""
    return RESAMPLE_THRESHOLD * len(weights) * dot(weights, weights) > 1.0


@routine
def _rejuvenate_static_states(
    system: System, run: FilterRun, particle_set: ParticleSet, row: int
) -> bool:
    """Move half the centered means' variance in near-static states to the shared covariance."""
    mean = particle_set.mean
    weights = particle_set.weights
    basis = particle_set.scratch
    weighted = particle_set.work[0]
    state_count = len(mean)
    step = system.step_index[0, row]
    variances = run.work[9]
    coefficients = run.work[10]
    half_product = run.work[VECTOR_WORK_ROWS:][:state_count]
    predicted_covariance = run.work[VECTOR_WORK_ROWS + state_count :][:state_count]
    copy_matrix(run.covariance[0], predicted_covariance)
    if step >= 0:
        apply_transition(
            system.blocks, system.table[0, step], FALSE, predicted_covariance, half_product
        )
        copy_transposed(predicted_covariance, half_product)
        apply_transition(
            system.blocks, system.table[0, step], FALSE, half_product, predicted_covariance
        )
        add_noise(system.blocks.all_blocks, system.table[0, step], half_product)
        copy_matrix(half_product, predicted_covariance)
    for i in range(state_count):
        variances[i] = _compute_weighted_moments(mean[i], weights)[1]
    # Gram-Schmidt gives a basis for the near-static states that is uncorrelated across particles.
    basis_size = 0
    for i in range(state_count):
        if not (
            particle_set.rejuvenation_mask[i]
            and predicted_covariance[i, i] < _STATIC_THRESHOLD * variances[i]
        ):
            continue
        direction = basis[basis_size]
        copy_vector(mean[i], direction)
        for basis_index in range(basis_size):
            multiply_elementwise(weights, direction, weighted)
            add_scaled(-dot(weighted, basis[basis_index]), basis[basis_index], direction)
        residual_variance = _compute_weighted_moments(direction, weights)[1]
        if residual_variance <= 1e-10 * variances[i]:
            continue
        basis_size = basis_size + 1
        scale = 1 / math.sqrt(residual_variance)
        for j in range(len(direction)):
            direction[j] *= scale
        multiply_elementwise(weights, direction, weighted)
        for k in range(state_count):
            coefficients[k] = dot(weighted, mean[k])
            add_scaled((math.sqrt(0.5) - 1) * coefficients[k], direction, mean[k])
        for k in range(state_count):
            add_scaled(0.5 * coefficients[k], coefficients, run.covariance[0, k])
    return basis_size > 0


@kernel
def select_ancestors(system: System, run: FilterRun, particle_set: ParticleSet, row: int) -> None:
    """Replace the particles by their ancestors before ``row``, and rejuvenate near-static states.

    Duplicated particles would never diverge in those states, so half of their variance moves from
    the particles to the shared covariance. As in Liu and West (2001), the overall mean and
    covariance are preserved.
    """
    mean = particle_set.mean
    weights = particle_set.weights
    center = run.work[11]
    resampled = particle_set.work[0]
    for i in range(len(mean)):
        center[i] = dot(mean[i], weights)
        for j in range(len(weights)):
            mean[i, j] -= center[i]
    is_rejuvenated = len(particle_set.rejuvenation_mask) > 0 and _rejuvenate_static_states(
        system, run, particle_set, row
    )
    for j in range(len(weights)):
        weights[j] = 1 / len(weights)
    for i in range(len(mean)):
        for j in range(len(weights)):
            resampled[j] = mean[i, particle_set.ancestors[j]]
        shift = center[i] - (dot(resampled, weights) if is_rejuvenated else 0.0)
        for j in range(len(weights)):
            mean[i, j] = resampled[j] + shift
