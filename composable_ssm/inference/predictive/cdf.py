"""The cdf of a predictive distribution, and the p-values and residuals that come from it."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ..._types import Array
from ...data.ranges import mask_missing_value_codes, relax_family
from ..approximate.quadrature import compute_predictive_cdf, probit
from .mixture import PredictiveMixture


def compute_gaussian_cdf(mixture: PredictiveMixture, threshold: Array) -> Array:
    """Return the mixture's weighted cdf at each row's ``threshold``, on the Gaussian scale."""
    error = threshold - mixture.mean
    z_score = error / np.sqrt(mixture.variance + mixture.family.gaussian_transform.noise_variance)
    return np.vecdot(mixture.weights, special.ndtr(np.where(error == 0, 0.0, z_score)))


def compute_cdf_bounds(
    mixtures: Sequence[PredictiveMixture], y: Array, censored: Array | None = None
) -> tuple[Array, Array]:
    """Return P(Y < ``y``) and P(Y ≤ ``y``). A ``censored`` observation covers its entire tail."""
    lower_cdf, upper_cdf = np.zeros((2, len(y)))
    with np.errstate(all="ignore"):
        for mixture in mixtures:
            lower, upper = _compute_tails(mixture, y)
            if (
                mixture.family.inferred
                and (is_outside := mixture.family.find_out_of_range(y)).any()
            ):
                lower, upper = np.where(
                    is_outside, _compute_relaxed_tails(mixture, y), [lower, upper]
                )
            lower_cdf = lower_cdf + lower
            upper_cdf = upper_cdf + upper
    if censored is None:
        return lower_cdf, upper_cdf
    return np.where(censored < 0, 0.0, lower_cdf), np.where(censored > 0, 1.0, upper_cdf)


def _compute_tails(mixture: PredictiveMixture, y: Array) -> tuple[Array, Array]:
    """Return one mixture's contribution to `compute_cdf_bounds`."""
    family = mixture.family
    value = family.clip_to_limits(y)
    if family.is_kalman_exact:
        lower, upper = (
            compute_gaussian_cdf(mixture, end)
            for end in family.gaussian_transform.compute_thresholds(value[:, None])
        )
        return lower, upper
    if family.discrete:
        lower_cdf = integrate_cdf(mixture, np.maximum(value - 1, 0))
        return np.where(value > 0, lower_cdf, 0.0), integrate_cdf(mixture, value)
    inside = integrate_cdf(
        mixture._replace(family=family._replace_unchecked({"bounds": None})), value
    )
    side = family.get_censoring_side(y)
    return np.where(side < 0, 0.0, inside), np.where(side > 0, mixture.weights.sum(axis=1), inside)


def _compute_relaxed_tails(mixture: PredictiveMixture, y: Array) -> Array:
    """Return `_compute_tails` without the inferred restrictions that ``y`` contradicts."""
    family = relax_family(mixture.family, y)
    is_impossible = family.find_out_of_range(y) | np.isnan(
        mask_missing_value_codes(mixture.family, y)
    )
    extreme = np.where(y > 0, mixture.weights.sum(axis=1), 0.0)
    return np.where(is_impossible, extreme, _compute_tails(mixture._replace(family=family), y))


def integrate_cdf(mixture: PredictiveMixture, y: Array) -> Array:
    """Return the mixture's weighted cdf at each row's ``y``, by quadrature."""
    shape = mixture.mean.shape
    family = mixture.family.select_rows(shape, np.ones(shape, bool))
    mean = mixture.mean.ravel()
    variance = np.broadcast_to(mixture.variance, shape).ravel()
    component_cdfs = compute_predictive_cdf(family, np.repeat(y, shape[1]), mean, np.sqrt(variance))
    return np.vecdot(mixture.weights, component_cdfs.reshape(shape))


def compute_two_sided_p_value(lower_cdf: Array, upper_cdf: Array) -> Array:
    """Return twice the smaller tail probability, given P(Y < y) and P(Y ≤ y), capped at 1."""
    return np.clip(2 * np.minimum(upper_cdf, 1 - lower_cdf), 0.0, 1.0)


def compute_quantile_residuals(
    mixtures: Sequence[PredictiveMixture],
    y: Array,
    censored: Array | None,
    rng: np.random.Generator,
) -> Array:
    """Return randomized quantile residuals Φ⁻¹(P(Y ≤ ``y``)) (Dunn and Smyth 1996)."""
    mean, variance, _, family, _ = mixtures[0]
    is_continuous_exact = (
        family.is_kalman_exact
        and censored is None
        and not np.any(np.subtract(*family.gaussian_transform.compute_thresholds(y)))
    )
    if len(mixtures) == mean.shape[1] == 1 and is_continuous_exact:
        # Standardize directly, since a probability near 1 loses precision.
        sd = np.sqrt(variance + family.gaussian_transform.noise_variance)
        return (
            (family.gaussian_transform.to_gaussian(y[:, None]) - mean)
            / np.where(sd > 0, sd, np.inf)
        )[:, 0]
    lower_cdf, upper_cdf = compute_cdf_bounds(mixtures, y, censored)
    return probit(lower_cdf + (upper_cdf - lower_cdf) * rng.random(len(y)))
