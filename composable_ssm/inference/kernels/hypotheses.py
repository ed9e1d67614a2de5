"""Measurement update and clustering of the Gaussian-sum filter's hypotheses."""

import math

import numpy as np

from ..._compile import helper, routine
from ..._types import Array
from .gaussian_sum_arrays import (
    CLUSTER,
    CROSS,
    DERIVATIVE,
    DISTANCE,
    FACTOR,
    FIXED,
    LEVEL,
    SCALED,
    SCALED_DERIVATIVE,
    SIGNAL,
    WEIGHT,
    Z_SCORE,
    Z_SQUARED,
)
from .linalg import fill_zeros
from .tabulated import TabulatedObservations, integrate_observation

# Gauss-Hermite nodes for the log volatility, centered on its mode given the observation.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_LOG_WEIGHTS = np.log(_WEIGHTS) + _NODES**2 / 2 - math.log(2 * math.pi) / 2
# A hypothesis starts its own cluster if its weight times its divergence from the nearest cluster
# exceeds this.
MERGE_THRESHOLD = 1e-6
# Hypotheses below this relative log weight are pruned: they cannot recover in the few rows for
# which they would be retained.
_MIN_LOG_WEIGHT = -28.0
# Quadrature error must not let one observation determine the volatility exactly.
MAX_VARIANCE_REDUCTION = 0.99
# The relative forward-difference step, near the square root of the machine epsilon.
_MODE_STEP = 1e-7


@routine
def _find_volatility_mode(
    squared_error: float, fixed_variance: float, scaled_variance: float, sd: float
) -> tuple[float, float]:
    """Return the posterior mode and sd of the log volatility's z-score, given ``squared_error``."""
    z_score = 0.0
    precision = 1.0
    # For an error above 3 sd, start near the z-score at which the variance would explain it.
    if squared_error > 9 * (fixed_variance + scaled_variance) and scaled_variance > 0.0:
        matching_z_score = math.log((squared_error / 9 - fixed_variance) / scaled_variance) / (
            2 * sd
        )
        z_score = min(
            matching_z_score, sd * (squared_error / (fixed_variance + scaled_variance) - 9)
        )
    for _ in range(3):
        current_variance = scaled_variance * math.exp(2 * sd * z_score)
        scaled_fraction = current_variance / (fixed_variance + current_variance)
        ratio = squared_error / (fixed_variance + current_variance)
        precision = 1 + 2 * (sd * scaled_fraction) ** 2 * (ratio + 0.1)
        z_score += (sd * scaled_fraction * (ratio - 1) - z_score) / precision
    return z_score, precision**-0.5


@helper
def _build_mode_arguments(
    observations: TabulatedObservations,
    position: tuple[int, int],
    signal: float,
    fixed_variance: float,
    noise: tuple[float, float, float, float],
) -> tuple[float, float, float, float]:
    """Return the arguments of `_find_volatility_mode` for a Gaussian observation."""
    batch_index, row = position
    scaled_variance, log_noise_scale, sd, scales_observation = noise
    observation_noise = observations.noise[batch_index, row] * math.exp(2 * log_noise_scale)
    squared_error = (observations.y[batch_index, row] - signal) ** 2
    fixed_total = fixed_variance + observation_noise * (1 - scales_observation)
    scaled_total = scaled_variance + observation_noise * scales_observation
    return squared_error, fixed_total + 1e-300, scaled_total, sd


@routine
def update_hypothesis(
    observations: TabulatedObservations,
    position: tuple[int, int],
    signal: float,
    fixed_variance: float,
    noise: tuple[float, float, float, float],
    hypothesis: Array,
) -> float:
    """Fill in the expectation fields of ``hypothesis``; return the observation's log density.

    ``position`` is (batch index, row). ``noise`` is the result of `split_noise`, followed by 1.0
    if volatility scales the observation noise and 0.0 otherwise.
    """
    batch_index, row = position
    scaled_variance, log_noise_scale, sd, scales_observation = noise
    fill_zeros(hypothesis)
    if sd == 0.0 or math.isnan(observations.y[batch_index, row]):
        noise_scale = math.exp(log_noise_scale) if scales_observation else 1.0
        factor = math.exp(2 * sd * sd) if sd else 1.0
        log_mass, derivative, precision = integrate_observation(
            observations, batch_index, row, signal, fixed_variance + scaled_variance, noise_scale
        )
        hypothesis[DERIVATIVE] = hypothesis[SCALED_DERIVATIVE] = derivative
        hypothesis[FIXED] = hypothesis[CROSS] = hypothesis[SCALED] = -precision
        hypothesis[FACTOR] = factor
        hypothesis[Z_SQUARED] = 1.0
        return log_mass
    center = 0.0
    width = 1.0
    if not math.isnan(observations.noise[batch_index, row]):
        mode_arguments = _build_mode_arguments(
            observations, position, signal, fixed_variance, noise
        )
        center, width = _find_volatility_mode(*mode_arguments)
    log_scale = 0.0
    for iteration in range(len(_NODES)):
        # middle node first: it sets the scale
        node = (iteration + len(_NODES) // 2) % len(_NODES)
        z_score = center + width * _NODES[node]
        sd_factor = math.exp(sd * z_score)
        variance_factor = sd_factor * sd_factor
        noise_scale = sd_factor * math.exp(log_noise_scale) if scales_observation else 1.0
        log_mass, derivative, precision = integrate_observation(
            observations,
            batch_index,
            row,
            signal,
            fixed_variance + variance_factor * scaled_variance,
            noise_scale,
        )
        log_mass += _LOG_WEIGHTS[node] - z_score * z_score / 2
        log_scale = log_mass if iteration == 0 else log_scale
        weight = math.exp(min(log_mass - log_scale, 500.0))
        curvature = derivative * derivative - precision
        hypothesis[WEIGHT] += weight
        hypothesis[DERIVATIVE] += weight * derivative
        hypothesis[SCALED_DERIVATIVE] += weight * variance_factor * derivative
        hypothesis[FACTOR] += weight * variance_factor
        hypothesis[Z_SCORE] += weight * z_score
        hypothesis[Z_SQUARED] += weight * z_score * z_score
        hypothesis[FIXED] += weight * curvature
        hypothesis[CROSS] += weight * variance_factor * curvature
        hypothesis[SCALED] += weight * variance_factor * variance_factor * curvature
    total = hypothesis[WEIGHT]
    for field in range(DERIVATIVE, SCALED + 1):
        hypothesis[field] /= total
    hypothesis[FIXED] -= hypothesis[DERIVATIVE] ** 2
    hypothesis[CROSS] -= hypothesis[DERIVATIVE] * hypothesis[SCALED_DERIVATIVE]
    hypothesis[SCALED] -= hypothesis[SCALED_DERIVATIVE] ** 2
    return log_scale + math.log(total * width)


@routine
def _differentiate_mode(
    arguments: tuple[float, float, float, float],
    center: float,
    width: float,
    center_adjoint: float,
    width_adjoint: float,
) -> tuple[float, float, float, float]:
    """Return the adjoints of `_find_volatility_mode`'s ``arguments``, from those of its results.

    They only correct for quadrature error, so forward differences are precise enough.
    """
    squared_error, fixed_variance, scaled_variance, sd = arguments
    if sd == 0.0:
        return 0.0, 0.0, 0.0, 0.0
    step = _MODE_STEP * (fixed_variance + scaled_variance)
    base = center_adjoint * center + width_adjoint * width
    center, width = _find_volatility_mode(squared_error + step, fixed_variance, scaled_variance, sd)
    error_adjoint = (center_adjoint * center + width_adjoint * width - base) / step
    center, width = _find_volatility_mode(squared_error, fixed_variance + step, scaled_variance, sd)
    fixed_adjoint = (center_adjoint * center + width_adjoint * width - base) / step
    center, width = _find_volatility_mode(
        squared_error, fixed_variance, scaled_variance, sd * (1 + _MODE_STEP)
    )
    sd_adjoint = (center_adjoint * center + width_adjoint * width - base) / (sd * _MODE_STEP)
    # The mode is unchanged if the first three arguments are multiplied by a common factor.
    total = squared_error * error_adjoint + fixed_variance * fixed_adjoint
    scaled_adjoint = -total / scaled_variance if scaled_variance > 0.0 else 0.0
    return error_adjoint, fixed_adjoint, scaled_adjoint, sd_adjoint


@routine
def differentiate_hypothesis(
    observations: TabulatedObservations,
    position: tuple[int, int],
    signal: float,
    fixed_variance: float,
    noise: tuple[float, float, float, float],
    log_mass: float,
    hypothesis: Array,
    adjoints: Array,
) -> tuple[float, float, float, tuple[float, float, float]]:
    """Differentiate ``log_mass + adjoints @ hypothesis``, the results of `update_hypothesis`.

    The observation must be Gaussian. Return the derivatives with respect to ``signal``,
    ``fixed_variance``, the observation noise, and the first three entries of ``noise``.
    """
    batch_index, row = position
    scaled_variance, log_noise_scale, sd, scales_observation = noise
    error = observations.y[batch_index, row] - signal
    if math.isnan(error):
        return 0.0, 0.0, 0.0, (0.0, 0.0, 4 * sd * hypothesis[FACTOR] * adjoints[FACTOR])
    unscaled_noise = observations.unscaled_noise[batch_index, row]
    free_noise = observations.noise[batch_index, row] - unscaled_noise
    noise_factor = scales_observation * math.exp(2 * log_noise_scale)
    mode_arguments = _build_mode_arguments(observations, position, signal, fixed_variance, noise)
    center, width = _find_volatility_mode(*mode_arguments) if sd else (0.0, 1.0)
    # The adjoints of the raw moments, from which the last three fields subtract products of means.
    first = hypothesis[DERIVATIVE]
    second = hypothesis[SCALED_DERIVATIVE]
    first_adjoint = adjoints[DERIVATIVE] - 2 * adjoints[FIXED] * first - adjoints[CROSS] * second
    second_adjoint = (
        adjoints[SCALED_DERIVATIVE] - adjoints[CROSS] * first - 2 * adjoints[SCALED] * second
    )
    expectation = (first_adjoint + adjoints[FIXED] * first) * first
    expectation += (second_adjoint + adjoints[CROSS] * first + adjoints[SCALED] * second) * second
    for field in range(FACTOR, SCALED + 1):
        expectation += adjoints[field] * hypothesis[field]
    signal_adjoint = fixed_adjoint = scaled_adjoint = sd_adjoint = center_adjoint = 0.0
    width_adjoint = 1 / width
    for node in range(len(_NODES)):
        z_score = center + width * _NODES[node]
        factor = math.exp(2 * sd * z_score)
        multiplier = 1 - scales_observation + noise_factor * factor
        precision = 1 / max(
            fixed_variance + factor * scaled_variance + unscaled_noise + free_noise * multiplier,
            1e-300,
        )
        derivative = error * precision
        curvature = derivative * derivative - precision
        log_weight = _LOG_WEIGHTS[node] - (z_score * z_score + error * derivative) / 2 - log_mass
        weight = width * math.sqrt(precision / (2 * math.pi)) * math.exp(log_weight)
        derivative_weight = first_adjoint + second_adjoint * factor
        curvature_weight = adjoints[FIXED] + factor * (adjoints[CROSS] + factor * adjoints[SCALED])
        value = derivative_weight * derivative + curvature_weight * curvature
        value += adjoints[FACTOR] * factor
        value += z_score * (adjoints[Z_SCORE] + z_score * adjoints[Z_SQUARED])
        log_weight_adjoint = weight * (1 + value - expectation)
        derivative_adjoint = weight * (derivative_weight + 2 * curvature_weight * derivative)
        variance_adjoint = log_weight_adjoint * curvature / 2 + precision * (
            weight * curvature_weight * precision - derivative_adjoint * derivative
        )
        factor_adjoint = variance_adjoint * (scaled_variance + free_noise * noise_factor)
        factor_adjoint += weight * (second_adjoint * derivative + adjoints[FACTOR])
        factor_adjoint += weight * curvature * (adjoints[CROSS] + 2 * factor * adjoints[SCALED])
        z_score_adjoint = 2 * sd * factor * factor_adjoint - log_weight_adjoint * z_score
        z_score_adjoint += weight * (adjoints[Z_SCORE] + 2 * z_score * adjoints[Z_SQUARED])
        center_adjoint += z_score_adjoint
        width_adjoint += z_score_adjoint * _NODES[node]
        signal_adjoint += log_weight_adjoint * derivative - derivative_adjoint * precision
        fixed_adjoint += variance_adjoint
        scaled_adjoint += variance_adjoint * factor
        sd_adjoint += 2 * z_score * factor * factor_adjoint
    mode_adjoints = _differentiate_mode(
        mode_arguments, center, width, center_adjoint, width_adjoint
    )
    signal_adjoint -= 2 * error * mode_adjoints[0]
    fixed_adjoint += mode_adjoints[1]
    log_scale_adjoint = 2 * noise_factor * free_noise * scaled_adjoint
    log_scale_adjoint += 2 * noise_factor * (free_noise + unscaled_noise) * mode_adjoints[2]
    scaled_adjoint += mode_adjoints[2]
    noise_adjoint = (1 - scales_observation) * fixed_adjoint + noise_factor * scaled_adjoint
    split_adjoints = scaled_adjoint, log_scale_adjoint, sd_adjoint + mode_adjoints[3]
    return signal_adjoint, fixed_adjoint, noise_adjoint, split_adjoints


@helper
def compute_variance_reduction(z_mean: float, z_second_moment: float) -> float:
    """Return the fraction by which an observation reduces the log volatility's variance."""
    return min(max(1 - z_second_moment + z_mean * z_mean, 0.0), MAX_VARIANCE_REDUCTION)


@routine
def set_posterior_moments(
    hypothesis: Array,
    field: int,
    mean: float,
    variance: float,
    fixed_gain: float,
    scaled_gain: float,
) -> None:
    """Write a readout's posterior mean and variance to ``hypothesis[field : field + 2]``.

    The gains are its covariances with the signal, through the fixed and the scaled noise.
    """
    hypothesis[field] = (
        mean + fixed_gain * hypothesis[DERIVATIVE] + scaled_gain * hypothesis[SCALED_DERIVATIVE]
    )
    variance_change = (
        fixed_gain * (fixed_gain * hypothesis[FIXED] + 2 * scaled_gain * hypothesis[CROSS])
        + scaled_gain**2 * hypothesis[SCALED]
    )
    hypothesis[field + 1] = max(variance + variance_change, 1e-14 * variance, 1e-300)


@routine
def normalize_weights(hypotheses: Array) -> float:
    """Convert log weights to weights that sum to 1, in place, and return their log-sum-exp."""
    max_log_weight = -math.inf
    total = 0.0
    for i in range(len(hypotheses)):
        max_log_weight = (
            hypotheses[i, WEIGHT] if hypotheses[i, WEIGHT] > max_log_weight else max_log_weight
        )
    for i in range(len(hypotheses)):
        relative_log_weight = hypotheses[i, WEIGHT] - max_log_weight
        hypotheses[i, WEIGHT] = (
            math.exp(relative_log_weight) if relative_log_weight > _MIN_LOG_WEIGHT else 0.0
        )
        total += hypotheses[i, WEIGHT]
    for i in range(len(hypotheses)):
        hypotheses[i, WEIGHT] /= total
    return max_log_weight + math.log(total)


@routine
def _compute_divergence(hypothesis: Array, other: Array) -> float:
    """Return about twice the Kullback-Leibler divergence between two hypotheses."""
    total = 0.0
    for field in (SIGNAL, LEVEL):
        ratio = hypothesis[field + 1] / other[field + 1]
        total += (hypothesis[field] - other[field]) ** 2 / other[field + 1] + (
            ratio + 1 / ratio - 2
        ) / 2
    return total


@routine
def cluster_hypotheses(hypotheses: Array, capacity: int) -> int:
    """Assign each hypothesis to one of at most ``capacity`` clusters, and return the cluster count.

    Greedy farthest-first selection: each new seed is the hypothesis with the largest weight ×
    divergence from its nearest seed.
    """
    seed = 0
    cluster_count = 0
    for i in range(len(hypotheses)):
        hypotheses[i, DISTANCE] = math.inf
        hypotheses[i, CLUSTER] = -1
        seed = i if hypotheses[i, WEIGHT] > hypotheses[seed, WEIGHT] else seed
    while True:
        hypotheses[seed, DISTANCE] = -1.0
        hypotheses[seed, CLUSTER] = cluster_count
        next_seed = seed
        max_loss = 0.0
        for i in range(len(hypotheses)):
            if hypotheses[i, WEIGHT] > 0.0 and hypotheses[i, DISTANCE] >= 0.0:
                distance = _compute_divergence(hypotheses[i], hypotheses[seed])
                if not distance >= hypotheses[i, DISTANCE] or cluster_count == 0:
                    hypotheses[i, DISTANCE] = distance
                    hypotheses[i, CLUSTER] = cluster_count
                if hypotheses[i, WEIGHT] * hypotheses[i, DISTANCE] > max_loss:
                    next_seed = i
                    max_loss = hypotheses[i, WEIGHT] * hypotheses[i, DISTANCE]
        cluster_count = cluster_count + 1
        seed = next_seed
        if cluster_count == capacity or not max_loss > MERGE_THRESHOLD:
            return cluster_count
