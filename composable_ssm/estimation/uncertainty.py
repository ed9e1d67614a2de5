"""A small importance sample of the parameters, which represents the posterior in predictions.

The points come from the Laplace approximation at the optimum, and are weighted by the posterior
itself. The weights matter: the likelihood of a small variance is flat below its estimate and falls
steeply above it.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from .._types import Array
from ..inference.engines import BatchEngine
from ..inference.likelihoods import ExactLikelihood, SwitchingLikelihood
from .log_posterior import LogPosterior
from .objective import Objective

# The number of points; fewer if each needs more than a Kalman filter.
_POINT_COUNT = 24
_EXPENSIVE_POINT_COUNT = 12
# With more observations, parameter uncertainty is negligible. The limit is lower with noise
# multipliers, since each point needs its own jump detection.
_MAX_OBSERVATIONS = 600
_MAX_OBSERVATIONS_WITH_MULTIPLIERS = 120
# Rows × states², and parameters, beyond which the points would cost more than the fit.
_MAX_WORK = 4e5
_MAX_PARAMETERS = 12
# The finite-difference step for the curvature, in standardized units.
_FD_STEP = 0.05
# The maximum weight, as a multiple of the mean. With so few points, larger weights are noise.
_MAX_RELATIVE_WEIGHT = 2.5


class ParameterPoints(NamedTuple):
    """One series' unconstrained vectors (points, coordinates), with weights."""

    vectors: Array
    weights: Array


@cache
def _build_antithetic_normals(count: int, size: int) -> Array:
    """Return ``count`` antithetic points whose covariance is as near the identity as possible."""
    left, _, right = np.linalg.svd(
        np.random.default_rng(size).standard_normal((count // 2, size)), full_matrices=False
    )
    half = left @ right
    return np.vstack([half, -half]) / np.sqrt((half**2).mean(axis=0))


def _select_short_series(posterior: LogPosterior) -> Array:
    """Return the indices of the series that are short enough to need parameter points."""
    observation_counts = np.array([len(problem.y) for problem in posterior.problems])
    max_count = (
        _MAX_OBSERVATIONS_WITH_MULTIPLIERS
        if isinstance(posterior.likelihood, SwitchingLikelihood)
        else _MAX_OBSERVATIONS
    )
    return np.flatnonzero(
        observation_counts <= min(max_count, _MAX_WORK / posterior.layout.state_count**2)
    )


def _truncate_weights(log_weights: Array) -> Array:
    """Return normalized importance weights, truncated as in Ionides (2008)."""
    weights = special.softmax(log_weights)
    for _ in range(3):
        weights = np.minimum(weights, _MAX_RELATIVE_WEIGHT / len(weights))
        weights /= weights.sum()
    return weights


def build_parameter_points(
    posterior: LogPosterior, best: Array, *, use_priors: bool
) -> list[ParameterPoints | None]:
    """Return the points around each series' optimum ``best``, or None where it alone suffices."""
    points: list[ParameterPoints | None] = [None] * len(best)
    series_indices = _select_short_series(posterior)
    owners = posterior.space.model.parameter_owners
    # Given the inferred jumps and volatility, the likelihood carries no information about their
    # parameters, so those stay fixed.
    is_free = [
        not getattr(owners[coordinate.owner], "scales_noise", False)
        for coordinate in posterior.space.coordinates
    ]
    if not (
        len(series_indices)
        and 0 < sum(is_free) <= _MAX_PARAMETERS
        and isinstance(posterior.engine, BatchEngine)
    ):
        return points
    posterior = posterior.fix_noise_multipliers(best)[0]
    axes = np.eye(len(is_free))[is_free]
    if not use_priors:  # the likelihood may be flat, so center a prior on the estimates
        centers = posterior.to_vectors(best, slice(None))
        posterior = posterior.apply_overrides(
            (centers, posterior.prior_sd * posterior.unit), {}, {}
        )

    series_index = series_indices.repeat(1 + len(axes))
    perturbed = best[series_indices, None] + _FD_STEP * np.vstack([np.zeros(len(is_free)), axes])
    objective = Objective(posterior, series_index, use_priors=True)
    gradients = objective(np.vstack(list(perturbed)), np.arange(len(series_index)))[1].reshape(
        perturbed.shape
    )
    precision = np.nan_to_num((gradients[:, :1] - gradients[:, 1:]) @ axes.T / _FD_STEP)
    eigenvalues, eigenvectors = np.linalg.eigh((precision + precision.mT) / 2)
    max_sd = posterior.prior_sd[series_indices][:, is_free].max(axis=1, keepdims=True)
    square_roots = (
        eigenvectors / np.sqrt(np.maximum(eigenvalues, max_sd**-2))[:, None]
    ) @ eigenvectors.mT

    normals = _build_antithetic_normals(
        _POINT_COUNT
        if isinstance(posterior.likelihood, ExactLikelihood)
        else _EXPENSIVE_POINT_COUNT,
        len(axes),
    )
    perturbed = best[series_indices, None] + normals @ square_roots @ axes
    series_index = series_indices.repeat(len(normals))
    flat_points = np.vstack(list(perturbed))
    sites = objective.sites and objective.sites.take(
        np.searchsorted(objective.series_index, series_index)
    )
    all_log_weights = posterior.compute_log_likelihood(flat_points, series_index, start=sites)[0]
    all_log_weights = (all_log_weights + posterior.log_prior(flat_points, series_index)[0]).reshape(
        len(series_indices), -1
    )
    all_log_weights = (
        np.nan_to_num(all_log_weights, nan=-np.inf, neginf=-np.inf) + (normals**2).sum(axis=1) / 2
    )
    for index, series_points, log_weights in zip(
        series_indices, perturbed, all_log_weights, strict=True
    ):
        if np.isfinite(log_weights).any():
            # Replace a point of zero density with the optimum; its weight is zero.
            series_points[np.isinf(log_weights)] = best[index]
            points[index] = ParameterPoints(
                posterior.to_vectors(series_points, index), _truncate_weights(log_weights)
            )
    return points
