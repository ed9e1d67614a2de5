"""The generic particle filter: propose, weight and resample. Subclasses define the particles.

See Chopin and Papaspiliopoulos (2020), algorithm 10.3. The product of the steps' mean weights is an
unbiased estimate of the likelihood.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ... import _limits
from ..._types import Array
from ..kernels.particles import MIN_LOG_DENSITY, RESAMPLE_THRESHOLD
from .resampling import Resampler, compute_ess_fraction, normalize_log_weights

# Blocks of rows are sized to reduce the log effective sample size by about this much.
_TARGET_LOG_ESS_LOSS = 0.2


class ParticlePopulations(ABC):
    """Independent particle populations, and the proposal that advances them."""

    # Initial and maximum number of rows between checks of the effective sample size.
    initial_block_length = max_block_length = 1
    # A row fails if every particle's log weight factor is below this.
    min_log_factor = -1e300

    @abstractmethod
    def propose_rows(self, start: int, stop: int, weights: Array) -> Array:
        """Advance over ``start:stop``; return log weight factors (populations, rows, particles)."""

    @abstractmethod
    def select_ancestors(self, populations: Array, ancestors: Array, weights: Array) -> None:
        """Replace the particles of ``populations``, which had ``weights``, by ``ancestors``."""


class ParticleFilterResult(NamedTuple):
    """The filter's result for each population."""

    log_densities: Array  # (populations, blocks): of each block, given the earlier ones
    log_weights: Array  # normalized so that the weights have mean 1
    failed_row: Array  # first row with zero density under every particle, or -1


def check_memory_limit(float_count: float) -> None:
    """Raise if the particles need more than `_limits.MAX_FLOATS` floats."""
    _limits.enforce_limit(
        float_count, _limits.MAX_FLOATS, "numbers for particles", "Use fewer particles."
    )


def run_filter(
    particles: ParticlePopulations,
    row_count: int,
    log_weights: Array,
    resample: Resampler | None,
    rng: np.random.Generator,
) -> ParticleFilterResult:
    """Filter ``row_count`` rows. If ``resample`` is None, this is importance sampling."""
    log_weights, weights = log_weights.copy(), normalize_log_weights(log_weights)[0]
    ess_fraction = compute_ess_fraction(weights)
    particle_count = weights.shape[1]
    log_densities = []
    failed_row = np.full(len(weights), -1)
    start = 0
    block_length = particles.initial_block_length if resample else particles.max_block_length
    while start < row_count:
        if resample and len(degenerate := np.flatnonzero(ess_fraction < RESAMPLE_THRESHOLD)):
            particles.select_ancestors(
                degenerate, resample(weights[degenerate], particle_count, rng), weights[degenerate]
            )
            log_weights[degenerate] = 0.0
            weights[degenerate] = 1 / particle_count
            ess_fraction[degenerate] = 1.0
        stop = min(row_count, start + block_length)
        log_factors = particles.propose_rows(start, stop, weights)
        log_weights += log_factors.sum(axis=1)
        weights, log_mean = normalize_log_weights(log_weights)
        log_densities.append(log_mean)
        if log_mean.min() < MIN_LOG_DENSITY:
            is_failed = log_factors.max(axis=2) < particles.min_log_factor
            is_new_failure = (failed_row < 0) & is_failed.any(axis=1)
            failed_row[is_new_failure] = start + is_failed.argmax(axis=1)[is_new_failure]
            log_weights[np.isinf(log_mean)] = 0.0
        log_weights -= np.where(np.isinf(log_mean), 0.0, log_mean)[:, None]
        previous_ess_fraction = ess_fraction
        ess_fraction = compute_ess_fraction(weights)
        if resample and particles.max_block_length > 1:
            # The next block's length depends only on the past, so the estimate stays unbiased.
            log_ess_loss = max(
                -np.log(ess_fraction / previous_ess_fraction).mean(), _TARGET_LOG_ESS_LOSS / 2
            )
            block_length = int(
                np.clip(
                    (stop - start) * _TARGET_LOG_ESS_LOSS / log_ess_loss,
                    1,
                    particles.max_block_length,
                )
            )
        start = stop
    return ParticleFilterResult(np.array(log_densities).T, log_weights, failed_row)
