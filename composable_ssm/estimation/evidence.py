"""Prior variances of static coefficients, by maximizing the marginal likelihood (MacKay, 1992).

A series enters through ``information = Z' Σ⁻¹ Z`` and ``score = Z' Σ⁻¹ (y - mean)``, where Z is the
design and Σ the covariance of the rest of the model. Coefficients are a sum of independent normal
terms, one for each level of a hierarchy: the series, then any groups of series, then the panel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._types import Array

_MAX_ITERATIONS = 40
# An iteration that gains less log evidence than this changes no prediction noticeably.
_TOLERANCE = 0.01
# Relative to its initial value, a variance this small removes the coefficient.
_MIN_RELATIVE_VARIANCE = 1e-12


class CoefficientPosterior(NamedTuple):
    """Each series' coefficients. Arrays have a row for each series."""

    mean: Array
    covariance: Array
    prior_mean: Array  # the posterior mean of the series' group
    prior_variance: Array  # about that mean, including the uncertainty of the mean
    log_evidence: float  # relative to coefficients of zero


class _Level(NamedTuple):
    """The nodes of one level, with their own terms integrated out."""

    shrinkage: Array  # (I + information × prior variance)⁻¹
    information: Array
    score: Array


def _integrate_levels(
    information: Array, score: Array, variances: Array, parents: Sequence[Array]
) -> tuple[list[_Level], float]:
    """Integrate out each level's terms, from the series upward. Also return the log evidence."""
    levels = []
    log_evidence = 0.0
    for variance, parent in zip(variances, parents, strict=True):
        matrix = np.eye(len(variance)) + information * variance
        shrinkage = np.linalg.inv(matrix)
        level = _Level(shrinkage, shrinkage @ information, np.matvec(shrinkage, score))
        levels.append(level)
        log_determinant = np.linalg.slogdet(matrix).logabsdet.sum()
        log_evidence += (np.sum(score * variance * level.score) - log_determinant) / 2
        membership = np.equal.outer(np.arange(parent.max() + 1), parent).astype(float)
        information = np.tensordot(membership, level.information, 1)
        score = membership @ level.score
    return levels, log_evidence


def _compute_posterior(
    information: Array, score: Array, variances: Array, parents: Sequence[Array]
) -> tuple[CoefficientPosterior, Array, Array]:
    """Return the posterior and, by level and coefficient, both sides of MacKay's equation.

    Those are the squared posterior mean over the prior variance, and the degrees of freedom used.
    """
    levels, log_evidence = _integrate_levels(information, score, variances, parents)
    mean = np.zeros_like(score[:1])
    covariance = np.zeros_like(information[:1])
    squares = np.empty(variances.shape)
    degrees = np.empty(variances.shape)
    for index in reversed(range(len(levels))):
        level = levels[index]
        variance = variances[index]
        parent_mean = mean[parents[index]]
        parent_covariance = covariance[parents[index]]
        residual = level.score - np.matvec(level.information, parent_mean)
        precision = np.diagonal(level.information, axis1=1, axis2=2)
        covariance = variance[:, None] * level.shrinkage
        if index < len(levels) - 1:
            explained = np.vecdot(level.information @ parent_covariance, level.information)
            precision = precision - explained
            covariance += level.shrinkage.mT @ parent_covariance @ level.shrinkage
        squares[index] = variance * (residual**2).sum(axis=0)
        degrees[index] = variance * precision.sum(axis=0)
        mean = parent_mean + variance * residual
    prior_variance = variances[0] + np.diagonal(parent_covariance, axis1=1, axis2=2)
    posterior = CoefficientPosterior(mean, covariance, parent_mean, prior_variance, log_evidence)
    return posterior, squares, degrees


def maximize_evidence(
    information: Array,
    score: Array,
    initial_variance: Array,
    variance_groups: Array,
    parents: Sequence[Array],
) -> CoefficientPosterior:
    """Estimate the prior variances at each level, and return the coefficients' posterior.

    Coefficients with the same entry of ``variance_groups`` share a factor on ``initial_variance``,
    and those with -1 keep it. ``parents`` has an array for each level, which gives each node's
    index in the next level. The last is all zeros: ``[np.zeros(1)]`` describes one series.
    """
    sd = np.sqrt(initial_variance)
    information = information * sd * sd[:, None]
    score = score * sd
    membership = np.equal.outer(variance_groups, variance_groups) & (variance_groups >= 0)
    variances = np.ones((len(parents), len(sd)))
    previous = -np.inf
    for _ in range(_MAX_ITERATIONS):
        posterior, squares, degrees = _compute_posterior(information, score, variances, parents)
        if not membership.any() or abs(posterior.log_evidence - previous) < _TOLERANCE:
            break
        previous = posterior.log_evidence
        squares = squares @ membership
        degrees = degrees @ membership
        variances *= np.divide(squares, degrees, out=np.ones(degrees.shape), where=degrees > 0)
        variances = np.maximum(variances, _MIN_RELATIVE_VARIANCE)
    return CoefficientPosterior(
        posterior.mean * sd,
        posterior.covariance * sd * sd[:, None],
        posterior.prior_mean * sd,
        posterior.prior_variance * sd**2,
        posterior.log_evidence,
    )
