"""Integrals of an observation family over a Gaussian signal, vectorized over rows.

If the signal is narrow relative to the family's features, Gauss-Hermite quadrature suffices.
Otherwise the integrand has two scales, and Gauss-Legendre panels cover both.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._types import Array
from ...model.families.base import Family
from ...model.parameter_roles import REAL
from ..kernels import tabulated


@cache
def get_hermite_rule(count: int) -> tuple[Array, Array]:
    """Return Gauss-Hermite nodes and weights for the standard normal, each (``count``, 1)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes[:, None], weights[:, None] / math.sqrt(2 * math.pi)


_HERMITE, _HERMITE_WEIGHTS = get_hermite_rule(12)
_LEGENDRE = tabulated.LEGENDRE[:, None]
_LEGENDRE_WEIGHTS = tabulated.LEGENDRE_WEIGHTS[:, None]
_SIGNAL_EDGES = tabulated.SIGNAL_EDGES[:, None]
_FEATURE_EDGES = tabulated.FEATURE_EDGES[:, None]
# A peak is narrow if its width is below this fraction of the family's resolution.
_NARROW_FRACTION = 0.3
# Node counts for predictive moments, at relative signal widths up to each threshold, and above the
# last.
_NODE_COUNTS = np.array([4, 12, 24, 96])
_WIDTH_THRESHOLDS = np.array([0.02, 0.5, 1.5])
# Rows per chunk, so that the nodes stay in cache.
_CHUNK_ROWS = 512
# Nodes and weights of the coarse rule. They are sinh-spaced, so they also cover heavy tails.
_COARSE_NODES = np.sinh(0.6 * np.arange(-5, 6))[:, None, None]
_COARSE_WEIGHTS = 0.6 * np.sqrt(1 + _COARSE_NODES**2)


def _make_legendre_panels(edges: Array) -> tuple[Array, Array]:
    edges = np.sort(edges, axis=0)
    half_widths = np.diff(edges, axis=0)[:, None] / 2
    nodes = edges[:-1, None] + half_widths * (1 + _LEGENDRE)
    return nodes.reshape(-1, edges.shape[1]), (half_widths * _LEGENDRE_WEIGHTS).reshape(
        -1, edges.shape[1]
    )


def _integrate_by_width(
    integrate_chunk: Callable[..., Array], narrow_mask: Array, family: Family, *columns: Array
) -> Array:
    """Call ``integrate_chunk(is_narrow, family, *columns)`` on narrow and wide rows separately."""
    results = []
    row_indices = []
    for is_narrow in (True, False):
        rows = np.flatnonzero(narrow_mask == is_narrow)
        chunk_length = _CHUNK_ROWS * (8 if is_narrow else 1)
        for start in range(0, len(rows), chunk_length):
            chunk = rows[start : start + chunk_length]
            results.append(
                integrate_chunk(
                    is_narrow,
                    family.select_rows(narrow_mask.shape, chunk),
                    *(c[chunk] for c in columns),
                )
            )
            row_indices.append(chunk)
    concatenated = np.concatenate(results, axis=-1)
    out = np.empty_like(concatenated)
    out[..., np.concatenate(row_indices)] = concatenated
    return out


def estimate_peak(family: Family, y: Array) -> tuple[Array, Array]:
    """Return the approximate peak location and width of each observation's likelihood."""
    center = family.estimate_peak_signal(y)
    return center, 1 / np.sqrt(
        np.abs(family.compute_derivatives(y, center)[1])
        + 0.1 / family.compute_resolution(center) ** 2
    )


def compute_predictive_cdf(family: Family, y: Array, mean: Array, sd: Array) -> Array:
    """Return P(Y ≤ ``y``) when the signal is N(``mean``, ``sd``²)."""

    def integrate_chunk(is_narrow: bool, chunk_family: Family, *columns: Array) -> Array:
        y, mean, sd, center, width = columns
        nodes = _HERMITE
        weights = _HERMITE_WEIGHTS
        if not is_narrow:
            features = ((center - mean + width * _FEATURE_EDGES) / sd).clip(-7, 7)
            nodes, weights = _make_legendre_panels(np.vstack([_SIGNAL_EDGES + 0 * sd, features]))
            weights = weights * np.exp(-(nodes**2) / 2)
        return (weights * chunk_family.cdf(y, mean + sd * nodes)).sum(axis=0) / weights.sum(axis=0)

    center, width = estimate_peak(family, y)
    return _integrate_by_width(
        integrate_chunk,
        sd < 0.6 * np.minimum(width, family.compute_resolution(mean)),
        family,
        y,
        mean,
        sd,
        center,
        width,
    )


def choose_node_counts(width: Array | float) -> Array:
    """Return the Gauss-Hermite node counts for a signal sd of ``width`` family resolutions."""
    return _NODE_COUNTS[_WIDTH_THRESHOLDS.searchsorted(width)]


def compute_predictive_moments(
    family: Family, mean: Array, sd: Array
) -> tuple[Array, Array, Array]:
    """Return E[Y], Var(E[Y | signal]) and E[Var(Y | signal)] for a signal N(``mean``, ``sd``²)."""
    if family.is_location_family and family.censoring_limits == REAL and not family.is_kalman_exact:
        return mean, sd**2, family.moments(mean)[1]
    width = sd / family.compute_resolution(mean) if family.has_data_units else sd + 0 * mean
    counts = choose_node_counts(width)
    out = np.empty((3, *mean.shape))
    sd = np.broadcast_to(sd, mean.shape)
    for count in np.unique(counts):
        nodes, weights = get_hermite_rule(count)
        indices = np.argwhere(counts == count)
        for start in range(0, len(indices), 8 * _CHUNK_ROWS):
            chunk_index = tuple(indices[start : start + 8 * _CHUNK_ROWS].T)
            signals = mean[chunk_index] + sd[chunk_index] * nodes
            means, variances = family.select_rows(mean.shape, chunk_index).moments(signals)
            overall_mean = (weights * means).sum(axis=0)
            between_variance = (weights * (means - overall_mean) ** 2).sum(axis=0)
            out[0][chunk_index] = overall_mean
            out[1][chunk_index] = np.where(np.isinf(overall_mean), np.inf, between_variance)
            out[2][chunk_index] = (weights * variances).sum(axis=0)
    return out[0], out[1], out[2]


class TiltedMoments(NamedTuple):
    """A tilted distribution (Gaussian signal × likelihood), and its moment-matched site."""

    log_mass: Array
    mean: Array
    derivative: Array
    curvature: Array


def compute_tilted_moments(
    family: Family,
    y: Array,
    mean: Array,
    variance: Array,
    approximate_moments: tuple[Array, Array] | None = None,
) -> TiltedMoments:
    """Return the moments of N(``mean``, ``variance``) × the likelihood of ``y``; NaN if missing.

    Given ``approximate_moments``, the result's approximate mean and variance, use a coarse rule
    centered there. This is ten times as fast, and ignores the far tails.
    """
    if approximate_moments is not None:
        variance = np.maximum(variance, 1e-20 * mean**2)
        width = np.sqrt(approximate_moments[1])
        coarse = TiltedMoments(
            *_integrate_at_nodes(
                family,
                y,
                mean,
                variance,
                approximate_moments[0],
                width * _COARSE_NODES,
                width * _COARSE_WEIGHTS,
            )
        )
        # The nodes cannot resolve a peak that is much narrower than their spacing.
        return coarse._replace(curvature=np.minimum(coarse.curvature, 16 / approximate_moments[1]))
    is_observed = ~np.isnan(y)
    out = np.full((4, *y.shape), np.nan)
    if is_observed.any():
        out[:, is_observed] = _integrate_observed_rows(
            family.select_rows(y.shape, is_observed),
            y[is_observed],
            mean[is_observed],
            variance[is_observed],
        )
    return TiltedMoments(*out)


def _integrate_at_nodes(
    family: Family,
    y: Array,
    mean: Array,
    variance: Array,
    peak: Array,
    offsets: Array,
    weights: Array,
) -> Array:
    """Return the stacked fields of `TiltedMoments`, from nodes at ``peak + offsets``."""
    log_integrand = family.log_density(y, peak + offsets) - (offsets + (peak - mean)) ** 2 / (
        2 * variance
    )
    log_scale = np.fmax.reduce(log_integrand, axis=0)
    masses = weights * np.exp(np.fmax(log_integrand - log_scale, -700.0))
    mass = masses.sum(axis=0)
    shift = (masses * offsets).sum(axis=0) / mass
    tilted_variance = (masses * (offsets - shift) ** 2).sum(axis=0) / mass
    log_mass = log_scale + np.log(mass) - np.log(2 * math.pi * variance) / 2
    derivative = (peak - mean + shift) / variance
    return np.array([log_mass, peak + shift, derivative, 1 / tilted_variance - 1 / variance])


def _integrate_observed_rows(family: Family, y: Array, mean: Array, variance: Array) -> Array:
    if (
        closed_form := family.compute_tilted_moments(y, mean, np.maximum(variance, 0.0))
    ) is not None:
        return closed_form
    resolution = family.compute_resolution(mean)
    # The variance floor lets a deterministic signal use the same formulas.
    variance = np.maximum(variance, np.maximum(1e-10 * resolution**2, 1e-20 * mean**2))
    center, width = estimate_peak(family, y)
    peak = mean + (center - mean) * variance / (variance + width**2)
    for _ in range(6):
        derivative, curvature = family.compute_derivatives(y, peak)
        precision = np.abs(curvature) + 1 / variance
        peak = peak + ((derivative - (peak - mean) / variance) / precision).clip(
            -3 * resolution, 3 * resolution
        )
    width = np.minimum(precision**-0.5, resolution)

    def integrate_chunk(is_narrow: bool, chunk_family: Family, *columns: Array) -> Array:
        y, mean, variance, peak, width = columns
        if is_narrow:
            weights = _HERMITE_WEIGHTS * np.exp(_HERMITE**2 / 2) * math.sqrt(2 * math.pi)
            nodes = width * _HERMITE, width * weights
        else:
            coarse_edges = mean - peak + np.sqrt(variance) * _SIGNAL_EDGES
            nodes = _make_legendre_panels(np.vstack([coarse_edges, width * _FEATURE_EDGES]))
        return _integrate_at_nodes(chunk_family, y, mean, variance, peak, *nodes)

    return _integrate_by_width(
        integrate_chunk,
        width < _NARROW_FRACTION * resolution,
        family,
        y,
        mean,
        variance,
        peak,
        width,
    )


def probit(probability: Array) -> Array:
    """Return standard normal quantiles, with ``probability`` clipped to keep them finite."""
    return special.ndtri(np.clip(probability, 1e-300, 1 - 2**-53))
