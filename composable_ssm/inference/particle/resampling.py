"""Unbiased resampling schemes. Each row of ``weights`` is one population, and sums to 1."""

from collections.abc import Callable

import numpy as np

from ..._types import Array

Resampler = Callable[[Array, int, np.random.Generator], Array]


def invert_cumulative_weights(weights: Array, uniforms: Array) -> Array:
    """Return the inverse CDF of each row's ``weights`` at its ``uniforms``, in one search."""
    rows = np.arange(len(weights))[:, None]
    cumulative = np.cumsum(weights, axis=1)
    cumulative /= cumulative[:, -1:]
    indices = np.searchsorted((cumulative + 2 * rows).ravel(), uniforms + 2 * rows, side="right")
    return np.minimum(indices - rows * weights.shape[1], weights.shape[1] - 1)


def resample_systematic(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return ``count`` ancestors per row, from evenly spaced points with one random shift."""
    return invert_cumulative_weights(
        weights, (np.arange(count) + rng.random((len(weights), 1))) / count
    )


def resample_stratified(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return ancestors from one random point in each of ``count`` equal strata."""
    return invert_cumulative_weights(
        weights, (np.arange(count) + rng.random((len(weights), count))) / count
    )


def resample_multinomial(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return ``count`` independently drawn ancestors per row."""
    return invert_cumulative_weights(weights, np.sort(rng.random((len(weights), count))))


def resample_residual(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Copy each particle ``floor(weight * count)`` times, and draw the remainder independently."""
    fractions, copies = np.modf(weights * count)
    fractions += 1e-300
    remaining_count = count - copies.sum(axis=1).astype(int)
    copies += rng.multinomial(remaining_count, fractions / fractions.sum(axis=1, keepdims=True))
    all_indices = np.tile(np.arange(weights.shape[1]), len(weights))
    return np.repeat(all_indices, copies.ravel().astype(int)).reshape(-1, count)


RESAMPLERS: dict[str, Resampler] = {
    "systematic": resample_systematic,
    "stratified": resample_stratified,
    "residual": resample_residual,
    "multinomial": resample_multinomial,
}


def normalize_log_weights(log_weights: Array) -> tuple[Array, Array]:
    """Return weights that sum to 1 along the last axis, and the log of the unnormalized mean.

    A population whose weights are all 0 gets equal weights and a log mean of -inf.
    """
    max_log_weight = log_weights.max(axis=-1, keepdims=True)
    is_finite = np.isfinite(max_log_weight)
    weights = np.exp(
        np.where(is_finite, log_weights - np.where(is_finite, max_log_weight, 0.0), 0.0)
    )
    total = weights.sum(axis=-1, keepdims=True)
    log_mean = np.where(is_finite, max_log_weight + np.log(total / weights.shape[-1]), -np.inf)
    return weights / total, log_mean[..., 0]


def compute_ess_fraction(weights: Array) -> Array:
    """Return the effective sample size divided by the sample size."""
    return 1.0 / (weights.shape[-1] * np.vecdot(weights, weights))
