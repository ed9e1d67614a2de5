"""The quantiles of a predictive distribution, by root finding or by stratified sampling."""

import math
from collections.abc import Sequence
from functools import cache
from operator import is_not
from typing import Any

import numpy as np
from scipy import special

from ..._types import Array
from ...model.families.base import Family
from ...model.parameter_roles import REAL, Interval
from ..approximate.quadrature import compute_predictive_cdf, compute_predictive_moments
from ..particle.resampling import invert_cumulative_weights
from .cdf import compute_gaussian_cdf, integrate_cdf
from .count_cdf import ApproximateCountCdf
from .mixture import Kind, PredictiveMixture, concatenate_weights, transform_draws
from .quantiles import Bracket, invert_cdf
from .tabulated import MIN_TAIL_PROBABILITY, compute_count_cdf, compute_location_quantiles

# Draws for a quantile without a closed form. Its Monte Carlo error is then about 0.03 sd.
DRAW_COUNT = 4096
# A count's cdf is expensive, so parameter points are merged into this many components for its
# quantiles.
_MERGED_COMPONENT_COUNT = 3
# Tail probabilities below this need the accurate quadrature.
_MIN_APPROXIMATE_TAIL = 0.004


def solve_quantiles_by_quadrature(
    family: Family, mean: Array, sd: Array, probabilities: Array
) -> Array:
    """Return an observation's quantiles under a single Gaussian signal."""
    # Clipping is monotonic, so the bounds can be applied to the final quantiles.
    limits = family.censoring_limits
    family = family._replace_unchecked({"bounds": None})
    if family.is_location_family and family.is_uniform:
        return compute_location_quantiles(family, mean, sd**2, probabilities).clip(*limits)
    shape = len(probabilities), len(mean)
    family = family.select_rows(shape, np.ones(shape, bool))
    mean, sd, probability = (
        np.broadcast_to(x, shape).ravel() for x in (mean, sd, probabilities[:, None])
    )
    low, high = (np.full(len(mean), limit, float) for limit in family.support)
    # Counts are searched on the scale of log(y + 1), from below 0.
    count_offset = 1.0 if family.discrete else 0.0
    scale = Interval(-1.0) if family.discrete else Interval(low[0], high[0])
    conditional_mean, within_variance = family.moments(mean)
    center = scale.unconstrain(conditional_mean)
    noise_sd = np.sqrt(
        np.where(
            np.isfinite(within_variance), within_variance, family.compute_resolution(mean) ** 2
        )
    )
    if scale.low > -np.inf:
        noise_sd = np.log1p(noise_sd / (conditional_mean + count_offset))
    signal_sd = scale.unconstrain(family.moments(mean + sd)[0]) - center
    probit_scale = np.nan_to_num(np.hypot(signal_sd, noise_sd), nan=1.0, posinf=1.0)
    start = np.nan_to_num(center + probit_scale * special.ndtri(probability))
    is_central = np.abs(probabilities - 0.5).max() < 0.5 - MIN_TAIL_PROBABILITY
    compute_cdf = compute_count_cdf if family.discrete and is_central else compute_predictive_cdf

    def cdf(y: Array, rows: Array) -> Array:
        return compute_cdf(family.select_rows(mean.shape, rows), y, mean[rows], sd[rows])

    bracket = Bracket(low - count_offset, high, scale, start, probit_scale)
    quantiles = invert_cdf(cdf, probability, bracket, is_integer=family.discrete)
    return np.where(family.exposure == 0, 0.0, quantiles).clip(*limits).reshape(shape)


def solve_exact_quantiles(mixtures: Sequence[PredictiveMixture], probabilities: Array) -> Array:
    """Return the quantiles of exact families, bracketed by the quantiles of the components."""
    shape = len(probabilities), len(mixtures[0].mean)

    def compute_component_quantiles(z_scores: Array) -> Array:
        quantiles = [
            family.gaussian_transform.from_gaussian(
                mean + z_scores * np.sqrt(variance + family.gaussian_transform.noise_variance)
            )
            for mean, variance, _, family, _ in mixtures
        ]
        return np.concatenate(quantiles, axis=2).reshape(math.prod(shape), -1)

    z_scores = special.ndtri(probabilities)[:, None, None]
    row_indices = np.tile(range(shape[1]), shape[0])
    quantiles = compute_component_quantiles(z_scores)
    shifted_quantiles = compute_component_quantiles(z_scores + 0.1)
    weights = concatenate_weights(mixtures)
    top_component = (
        np.arange(len(row_indices)),
        np.resize(weights.argmax(axis=1), shape[1])[row_indices],
    )
    start = quantiles[top_component]
    probit_scale = 10 * (shifted_quantiles[top_component] - start)

    def cdf(y: Array, active: Array) -> Array:
        active_mixtures = (mixture.take(row_indices[active]) for mixture in mixtures)
        return sum(
            compute_gaussian_cdf(
                mixture, mixture.family.gaussian_transform.compute_thresholds(y[:, None])[1]
            )
            for mixture in active_mixtures
        )  # type: ignore[return-value]

    low = quantiles.min(axis=1)
    high = quantiles.max(axis=1)
    quantile_levels = probabilities.repeat(shape[1])
    is_integer = all(getattr(mixture.family, "whole", False) for mixture in mixtures)
    if is_integer:
        low = low - 1
        probit_scale = np.maximum(probit_scale, 0.5)
    elif not all(mixture.family.is_normal for mixture in mixtures):
        # A quantile may lie in a point mass at either bound, which root finding would not hit
        # exactly.
        at_low = cdf(low, np.arange(len(low))) >= quantile_levels
        at_high = cdf(np.nextafter(high, -np.inf), np.arange(len(low))) < quantile_levels
        low, high = np.where(at_high & ~at_low, high, low), np.where(at_low, low, high)
        start = start.clip(low, high)
        probit_scale = np.maximum(probit_scale, 1e-3 * (high - low))
    return invert_cdf(
        cdf, quantile_levels, Bracket(low, high, REAL, start, probit_scale), is_integer=is_integer
    ).reshape(shape)


def _merge_components(mixture: PredictiveMixture) -> PredictiveMixture:
    """Merge many similarly weighted components into three, of low, medium and high dispersion."""
    mean, variance, weights, family, _ = mixture
    row_count, component_count = mixture.mean.shape
    if (
        component_count < 2 * _MERGED_COMPONENT_COUNT
        or component_count % _MERGED_COMPONENT_COUNT
        or weights.max() > 3 * weights.mean()
    ):
        return mixture
    center, between_variance, within_variance = compute_predictive_moments(
        family, mean, np.sqrt(variance)
    )
    order = np.argsort(
        (between_variance + within_variance) / (1 + center) ** 2, axis=1, kind="stable"
    )
    groups = (
        np.arange(row_count)[:, None, None],
        order.reshape(row_count, _MERGED_COMPONENT_COUNT, -1),
    )
    mean, variance, weights = (np.broadcast_to(a, mean.shape)[groups] for a in mixture[:3])
    totals = weights.sum(axis=2)
    fractions = (weights + 1e-300) / (weights + 1e-300).sum(axis=2, keepdims=True)
    merged_mean = np.vecdot(fractions, mean)
    merged_variance = np.vecdot(fractions, variance + (mean - merged_mean[..., None]) ** 2)
    median_indices = (
        groups[0][..., 0],
        groups[1][..., component_count // _MERGED_COMPONENT_COUNT // 2],
    )
    return PredictiveMixture(
        merged_mean,
        merged_variance,
        totals,
        family.select_rows((row_count, component_count), median_indices),
    )


def solve_count_quantiles(
    mixtures: Sequence[PredictiveMixture], probabilities: Array, mean: Array, sd: Array
) -> Array:
    """Return the quantiles of discrete families, by inverting their cdf."""
    merged = list(map(_merge_components, mixtures))
    # Merging changes a central probability by more than the approximate quadrature does.
    is_approximate = any(map(is_not, merged, mixtures, strict=True)) and bool(
        np.abs(probabilities - 0.5).max() < 0.5 - _MIN_APPROXIMATE_TAIL
    )
    mixtures = merged
    row_indices = np.tile(range(len(mean)), len(probabilities))
    quantile_levels = probabilities.repeat(len(mean))
    probit_scale = np.nan_to_num(np.log1p(sd / (mean + 1)), nan=1.0, posinf=1.0)[row_indices]
    start = np.nan_to_num(
        np.log1p(mean[row_indices]) + probit_scale * special.ndtri(quantile_levels), posinf=0.0
    )

    maxima = [
        np.broadcast_to(mixture.family.support[1], mixture.mean.shape).max(axis=1)
        for mixture in mixtures
    ]
    bounds = np.full(len(quantile_levels), -1.0), np.max(maxima, axis=0).astype(float)[row_indices]
    approximate_cdfs = [
        ApproximateCountCdf(mixture.take(row_indices))
        for mixture in (mixtures if is_approximate else ())
    ]

    def cdf(y: Array, active: Array) -> Array:
        if is_approximate:
            return np.sum([evaluate(y, active) for evaluate in approximate_cdfs], axis=0)
        return np.sum(
            [integrate_cdf(mixture.take(row_indices[active]), y) for mixture in mixtures], axis=0
        )

    quantiles = invert_cdf(
        cdf, quantile_levels, Bracket(*bounds, Interval(-1.0), start, probit_scale), is_integer=True
    )
    return quantiles.reshape(len(probabilities), -1)


@cache
def _get_lattice_points() -> tuple[Array, Array]:
    """Return stratified uniforms, and normals that are evenly spread within any index range."""
    indices = np.arange(DRAW_COUNT)
    golden_ratio = (math.sqrt(5) - 1) / 2
    ranks = np.argsort(np.argsort(indices * golden_ratio % 1))
    return (indices + 0.5) / DRAW_COUNT, special.ndtri((ranks + 0.5) / DRAW_COUNT)


def sample_quantiles(
    mixtures: Sequence[PredictiveMixture], kind: Kind, probabilities: Array, rng: Any
) -> Array:
    """Return the quantiles of stratified draws. All rows share normals, so curves are smooth."""
    uniforms, normals = _get_lattice_points()
    component_indices = invert_cumulative_weights(concatenate_weights(mixtures), uniforms)
    draws = np.empty((len(mixtures[0].mean), DRAW_COUNT))
    offset = 0
    for mean, variance, _, family, _ in mixtures:
        rows: Any
        rows, draw_indices = np.nonzero(
            (offset <= component_indices) & (component_indices < offset + mean.shape[1])
        )
        components = component_indices[rows, draw_indices] - offset
        rows = rows if len(component_indices) > 1 else slice(None)
        index = rows, components
        signal = mean[index] + np.sqrt(variance[index]) * normals[draw_indices]
        draws[rows, draw_indices] = transform_draws(
            family.select_rows(mean.shape, index), signal, kind, rng
        )
        offset += mean.shape[1]
    return np.sort(draws, axis=1)[:, (probabilities * DRAW_COUNT).astype(int)].T
