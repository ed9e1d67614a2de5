"""Means, sds and quantiles on the requested scale, from the distribution of the signal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from ..._types import Array
from ...model.families.base import Family
from ...model.parameter_roles import REAL
from ..approximate.quadrature import compute_predictive_moments
from .mixture import NO_NOISE, Kind, PredictiveMixture, concatenate_weights
from .mixture_quantiles import (
    DRAW_COUNT,
    sample_quantiles,
    solve_count_quantiles,
    solve_exact_quantiles,
    solve_quantiles_by_quadrature,
)

# Above these component counts, sampling is faster than root finding, for exact and for discrete
# families.
_MAX_EXACT_COMPONENTS = 512
_MAX_DISCRETE_COMPONENTS = 24
# Floats in the working arrays of one chunk of rows, so that they stay in cache.
_CACHE_FLOATS = 2**16


def summarize_mixtures(
    mixtures: Sequence[PredictiveMixture],
    kind: Kind,
    probabilities: Sequence[float],
    rng: Any = None,
) -> Array:
    """Return the mean, sd and quantiles as (statistics, rows). Only observations use ``rng``."""
    row_count = len(mixtures[0].mean)
    component_count = sum(mixture.mean.shape[1] for mixture in mixtures)
    if kind == "signal" or (
        kind == "mean" and all(_has_identity_mean(item.family) for item in mixtures)
    ):
        mixtures = [item._replace(family=NO_NOISE) for item in mixtures]
        kind = "signal"
    out = np.empty((2 + len(probabilities), row_count))
    quantile_levels = np.array(probabilities)
    with np.errstate(all="ignore"):
        if component_count == 1 and row_count:
            _summarize_single_component(mixtures[0], kind, quantile_levels, out)
            return out
        is_exact = kind != "mean" and all(mixture.family.is_kalman_exact for mixture in mixtures)
        is_exact &= component_count <= _MAX_EXACT_COMPONENTS
        is_discrete = kind == "observation" and component_count <= _MAX_DISCRETE_COMPONENTS
        is_discrete &= not is_exact and all(mixture.family.discrete for mixture in mixtures)
        chunk_length = max(
            1,
            _CACHE_FLOATS
            // (
                component_count * max(1, len(quantile_levels))
                if is_exact or is_discrete
                else DRAW_COUNT
            ),
        )
        for start_row in range(0, row_count, chunk_length):
            chunk = slice(start_row, start_row + chunk_length)
            chunk_mixtures = [mixture.take(chunk) for mixture in mixtures]
            out[:2, chunk] = _compute_mean_and_sd(chunk_mixtures, kind)
            if len(quantile_levels) and is_discrete:
                out[2:, chunk] = solve_count_quantiles(
                    chunk_mixtures, quantile_levels, *out[:2, chunk]
                )
            elif len(quantile_levels):
                out[2:, chunk] = (
                    solve_exact_quantiles(chunk_mixtures, quantile_levels)
                    if is_exact
                    else sample_quantiles(chunk_mixtures, kind, quantile_levels, rng)
                )
    return out


def _has_identity_mean(family: Family) -> bool:
    """Return whether an observation's expected value equals the signal."""
    return (
        family.is_normal
        if family.is_kalman_exact
        else family.is_location_family and family.censoring_limits == REAL
    )


def _compute_component_moments(
    family: Family, mean: Array, variance: Array, kind: Kind
) -> tuple[Array, Array]:
    """Return each component's mean and variance of the observation, or of its expected value."""
    if family.is_kalman_exact and kind == "observation":
        return family.gaussian_transform.transform_normal_moments(
            mean, variance + family.gaussian_transform.noise_variance
        )
    if family.is_normal:
        return mean, variance
    center, between_variance, within_variance = compute_predictive_moments(
        family, mean, np.sqrt(variance)
    )
    if family.is_kalman_exact:
        center = family.gaussian_transform.transform_normal_moments(
            mean, variance + family.gaussian_transform.noise_variance
        )[0]
    return center, between_variance + within_variance if kind == "observation" else between_variance


def _summarize_single_component(
    mixture: PredictiveMixture, kind: Kind, probabilities: Array, out: Array
) -> None:
    family = mixture.family.select_rows(mixture.mean.shape, np.s_[:, 0])
    mean = mixture.mean[:, 0]
    variance = mixture.variance[:, 0]
    z_scores = special.ndtri(probabilities)
    out[0], out[1] = _compute_component_moments(family, mean, variance, kind)
    np.sqrt(out[1], out=out[1])
    quantiles = out[2:]
    if kind == "observation" and not family.is_kalman_exact:
        if len(probabilities):
            quantiles[:] = solve_quantiles_by_quadrature(
                family, mean, np.sqrt(variance), probabilities
            )
        return
    sd = np.sqrt(
        variance + family.gaussian_transform.noise_variance if kind == "observation" else variance
    )
    np.add(mean, np.multiply(sd, z_scores[:, None], out=quantiles), out=quantiles)
    if kind != "observation" and mixture.limits is not None:
        quantiles.clip(*mixture.limits, out=quantiles)
    if not family.is_normal:
        is_observation = kind == "observation"
        quantiles[:] = (
            family.gaussian_transform.from_gaussian(quantiles)
            if is_observation
            else family.moments(quantiles)[0]
        )


def _compute_mean_and_sd(mixtures: Sequence[PredictiveMixture], kind: Kind) -> tuple[Array, Array]:
    moments = [
        _compute_component_moments(mixture.family, mixture.mean, mixture.variance, kind)
        for mixture in mixtures
    ]
    means, variances = (np.hstack(arrays) for arrays in zip(*moments, strict=True))
    weights = concatenate_weights(mixtures)
    mean = np.vecdot(weights, means)
    variance = np.vecdot(weights, variances + (means - mean[:, None]) ** 2)
    return mean, np.sqrt(np.where(np.isinf(mean), np.inf, variance))
