"""Particles that are signal paths, for the likelihood and smoothing of models with linear leaves.

The states are integrated out, so a step costs one normal draw and O(states) work for any model, and
static states cannot degenerate.
"""

from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..approximate.sites import Sites, sum_observed
from ..kalman import kalman
from ..kernels.backward import NUGGET
from ..kernels.particles import MIN_LOG_DENSITY
from ..kernels.sampling import KNOTS, draw_signals, transform_normals
from ..system.arrays import System
from . import smc
from .heavy_tails import fit_tail_maps
from .resampling import Resampler, normalize_log_weights, resample_systematic

# Maximum draws between checks of the weights: enough to amortize Python overhead, and still in
# cache.
_MAX_BLOCK_DRAWS = 2**15
# Guided particles keep nearly equal weights for at least this many rows.
_GUIDED_BLOCK_ROWS = 8
# Floats in the paths stored for smoothing: 512 MiB.
_MAX_POOLED_FLOATS = 2**26


class SignalProposal(NamedTuple):
    """A Gaussian proposal for the signal, factorized by row in the form `draw_signals` needs."""

    system: System
    gains: Array
    draw_loadings: Array
    coefficients: Array
    sites: Sites | None  # the likelihood approximation that the proposal includes
    log_mass: Array
    nugget: Array  # the variance by which a drawn signal may differ from the state's
    tail_maps: Array | None = None  # piecewise-linear maps of the normals, for heavier tails

    def with_heavy_tails(self, family: Family, y: Array) -> SignalProposal:
        """Return this guided proposal with tails that match those of the signal's posterior."""
        assert self.sites is not None
        mean, _, sd, _ = self.coefficients
        return self._replace(tail_maps=fit_tail_maps(family, y, self.sites, mean, sd))


def is_noiseless(family: Family) -> bool:
    """Return whether any observation has zero noise, which makes importance weights degenerate."""
    return family.is_kalman_exact and not np.all(family.gaussian_transform.noise_variance)


def make_guided_proposal(system: System, y: Array, sites: Sites) -> SignalProposal:
    """Return the signal's posterior given ``sites``, sampled backward in time.

    This is the twisted proposal of Vihola, Helske and Franks (2020).
    """
    smoothed = sites.smooth_signal(system)
    predicted = smoothed.predicted
    precision = smoothed.precision
    draw_loadings = np.empty(predicted.gains.shape)
    variance, _, retained_fraction = smoothed.compute_variances(draw_loadings)
    nugget = NUGGET * retained_fraction * np.maximum(predicted.variance, 0.0)
    coefficients = np.array(
        [smoothed.mean, retained_fraction, np.sqrt(variance + nugget), precision]
    )
    log_mass = sum_observed(sites.compute_log_integral(predicted.signal, predicted.variance), y)
    return SignalProposal(
        system, predicted.gains, draw_loadings, coefficients, sites, log_mass, nugget
    )


def make_bootstrap_proposal(system: System, y: Array) -> SignalProposal:
    """Return the signal's prior distribution, sampled forward in time."""
    prior = kalman.run_filter(system, np.full(y.shape, np.nan), np.ones(y.shape))
    nugget = 1e-12 * prior.variance
    conditional = kalman.run_filter(system, prior.signal, nugget, store_gains=True)
    sd = np.sqrt(np.maximum(conditional.variance, 0.0) + nugget)
    draw_loadings = conditional.gains / np.where(sd > 0, sd, np.inf)[..., None]
    coefficients = np.array([prior.signal, np.ones(y.shape), sd, np.zeros(y.shape)])
    return SignalProposal(
        system, conditional.gains, draw_loadings, coefficients, None, np.zeros(len(y)), nugget
    )


class _SignalPaths(smc.ParticlePopulations):
    """One particle population per entry of ``batch_indices``, optionally storing its history."""

    def __init__(
        self,
        proposal: SignalProposal,
        family: Family,
        y: Array,
        batch_indices: Array,
        particle_count: int,
        rng: np.random.Generator,
        *,
        store_history: bool,
    ) -> None:
        self.proposal = proposal
        self.family = family
        self.y = y
        self.batch_indices = batch_indices
        self.rng = rng
        row_count = y.shape[1]
        state_count = proposal.draw_loadings.shape[2]
        smc.check_memory_limit(
            len(batch_indices)
            * particle_count
            * (2 * state_count + (row_count if store_history else 0))
        )
        self.backward = proposal.sites is not None
        self.store_history = store_history
        self.row_order = np.arange(row_count)[:: -1 if self.backward else 1].copy()
        self.max_block_length = max(
            _GUIDED_BLOCK_ROWS, _MAX_BLOCK_DRAWS // (len(batch_indices) * particle_count)
        )
        if self.backward:
            self.initial_block_length = _GUIDED_BLOCK_ROWS
        else:
            self.min_log_factor = MIN_LOG_DENSITY
        self.tail_transform = None
        if proposal.tail_maps is not None:
            tail_maps = proposal.tail_maps[batch_indices]
            self.tail_transform = tail_maps, np.log(np.diff(tail_maps) / np.diff(KNOTS))
        self.shifts = np.zeros((len(batch_indices), state_count, particle_count))
        self.scratch = (
            kalman.allocate_workspace(proposal.system),
            np.empty((state_count, particle_count)),
        )
        # Blocks of rows with their signals, and resampled populations with their ancestors.
        self.history: list[tuple[str, Array, Array]] = []

    def propose_rows(self, start: int, stop: int, weights: Array) -> Array:
        block = self.row_order[start:stop]
        system, gains, draw_loadings, coefficients, sites, *_ = self.proposal
        signals = self.rng.standard_normal((len(self.batch_indices), len(block), weights.shape[1]))
        if self.tail_transform:
            transform_normals(*self.tail_transform, signals, log_ratios := np.empty(signals.shape))
        proposal_arrays = gains, draw_loadings, coefficients
        draw_signals(
            system,
            self.batch_indices,
            block,
            self.backward,
            *proposal_arrays,
            self.shifts,
            signals,
            *self.scratch,
        )
        if self.store_history:
            self.history.append(("signals", block, signals))
        index = self.batch_indices[:, None], block, None
        y = self.y[index]
        log_factors = self.family.select_rows(self.y.shape, index).log_density(y, signals)
        if sites is not None:
            log_factors -= sites.take(index).evaluate_log(signals)
        if (is_nan := np.isnan(log_factors)).any():
            log_factors[is_nan] = -np.inf
            log_factors[np.isnan(y[..., 0])] = 0.0
        if self.tail_transform:
            log_factors += log_ratios
        return log_factors

    def select_ancestors(self, populations: Array, ancestors: Array, weights: Array) -> None:
        self.shifts[populations] = np.take_along_axis(
            self.shifts[populations], ancestors[:, None], 2
        )
        if self.store_history:
            self.history.append(("ancestors", populations, ancestors))

    def trace_paths(self, particle_indices: Array) -> Array:
        """Return the paths (populations, rows, paths) of the final ``particle_indices``."""
        paths = np.empty((len(particle_indices), len(self.row_order), particle_indices.shape[1]))
        for kind, index, values in reversed(self.history):
            if kind == "signals":
                paths[:, index] = np.take_along_axis(values, particle_indices[:, None], axis=2)
            else:
                particle_indices[index] = np.take_along_axis(
                    values, particle_indices[index], axis=1
                )
        return paths


class SignalPathResult(NamedTuple):
    """The likelihood estimate and sampled paths of each population."""

    loglik: Array  # the log of an unbiased estimate of the likelihood
    weights: Array
    paths: Array  # (populations, rows, paths kept), equally weighted
    failed_row: Array  # first row with zero density under every particle, or -1


def run_filter(
    proposal: SignalProposal,
    family: Family,
    y: Array,
    particle_count: int,
    resample: Resampler | None,
    rng: np.random.Generator,
    *,
    batch_indices: Array | None = None,
    path_count: int = 0,
) -> SignalPathResult:
    """Run one population per entry of ``batch_indices``, and keep ``path_count`` paths of each."""
    batch_indices = np.arange(len(y)) if batch_indices is None else batch_indices
    particles = _SignalPaths(
        proposal, family, y, batch_indices, particle_count, rng, store_history=path_count > 0
    )
    result = smc.run_filter(
        particles, y.shape[1], np.zeros((len(batch_indices), particle_count)), resample, rng
    )
    weights = normalize_log_weights(result.log_weights)[0]
    failed_row = result.failed_row
    return SignalPathResult(
        proposal.log_mass[batch_indices] + result.log_densities.sum(axis=1),
        weights,
        particles.trace_paths(resample_systematic(weights, path_count, rng)),
        np.where(failed_row < 0, -1, particles.row_order[failed_row]),
    )


def draw_pooled_paths(
    proposal: SignalProposal,
    family: Family,
    y: Array,
    particle_count: int,
    resample: Resampler,
    rng: np.random.Generator,
) -> Array:
    """Return paths (batch, rows, paths) pooled from independent runs, to limit path degeneracy."""
    path_count = max(1, int(np.clip(_MAX_POOLED_FLOATS // y.shape[1], 128, 2048)) // len(y))
    run_count = int(np.clip(4 * path_count // particle_count, min(16, path_count), path_count))
    batch_indices = np.arange(len(y)).repeat(run_count)
    runs_per_chunk = max(1, _MAX_POOLED_FLOATS // 4 // (particle_count * y.shape[1]))
    paths = [
        run_filter(
            proposal,
            family,
            y,
            particle_count,
            resample,
            rng,
            batch_indices=chunk,
            path_count=path_count // run_count,
        ).paths
        for chunk in np.split(
            batch_indices, range(runs_per_chunk, len(batch_indices), runs_per_chunk)
        )
    ]
    batch_paths = np.concatenate(paths).reshape(len(y), run_count, y.shape[1], -1)
    return batch_paths.swapaxes(1, 2).reshape(*y.shape, -1)
