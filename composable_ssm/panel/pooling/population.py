"""Estimation of population distributions from quadratic per-series log-likelihoods."""

from collections.abc import Sequence

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints

# Levels are pooled only over this many series or more. Unless a covariate requires it, the series
# must also be shorter than this length (longer ones identify their own level), with sizes within
# this ratio.
_MIN_SUBJECTS = 8
SHORT_SERIES_LENGTH = 12
_MAX_SIZE_RATIO = 5.0


def estimate_relative_sizes(centers: Array, sds: Array, is_varying: Array) -> Array:
    """Return each series' size relative to the median, to scale sds in the data's units.

    Sales vary in proportion to their level and temperatures do not. So the size is a power of the
    magnitude, with the exponent estimated by regressing log sd on log magnitude.
    """
    if not is_varying.any():
        return np.ones(len(is_varying))
    magnitude = np.log(np.hypot(centers, sds * (is_varying | (centers == 0))))
    magnitude -= np.median(magnitude[is_varying])
    # The ridge term shrinks the exponent to 0 if the magnitudes barely differ.
    centered = magnitude[is_varying] - magnitude[is_varying].mean()
    exponent = centered @ np.log(sds[is_varying]) / (len(centered) * (centered.var() + 0.1))
    return np.exp(np.clip(1.2 * exponent, 0.0, 1.0) * magnitude)


def should_pool_levels(data: Sequence[tuple[TimePoints, Array]], sizes: Array) -> bool:
    """Return whether the series' levels should be pooled as random intercepts.

    They must be if a covariate is constant within each series: a diffuse level would absorb its
    effect.
    """
    if len(data) < _MIN_SUBJECTS:
        return False
    for name in data[0][0].X:
        columns = [rows.X[name] for rows, _ in data]
        if not any(map(np.ptp, columns)) and np.ptp([column[0] for column in columns]):
            return True
    is_similar = np.ptp(np.log(sizes)) < np.log(_MAX_SIZE_RATIO) or any(
        y.min() < 0 for _, y in data
    )
    return bool(is_similar and np.median([len(y) for _, y in data]) < SHORT_SERIES_LENGTH)


def estimate_population_distribution(
    points: Array,
    gradient: Array,
    curvature: Array,
    current: tuple[Array, Array],
    prior: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Return the population mean and sd of each coordinate, by EM from ``current``.

    ``prior`` is the (mean, sd) of the prior on the mean. Each sd has a weak prior that keeps it
    above zero.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    information = (eigenvectors * np.maximum(eigenvalues, 0.0)[:, None]) @ eigenvectors.mT
    mean, sd = current
    # The quadratic approximations are local, so penalize moving the mean far in one round.
    penalty = 0.02 * len(points) / sd**2
    information_vector = gradient + np.matvec(information, points)
    start = mean
    for _ in range(30):
        covariance = np.linalg.inv(information + np.diag(sd**-2))
        shrinkage = covariance @ information
        precision = shrinkage.sum(axis=0) / sd[:, None] ** 2 + np.diag(prior[1] ** -2 + penalty)
        weighted_sum = (
            np.matvec(covariance, information_vector).sum(axis=0) / sd**2
            + prior[0] / prior[1] ** 2
            + penalty * start
        )
        mean = np.clip(np.linalg.solve(precision, weighted_sum), start - 2, start + 2)
        deviations = np.matvec(covariance, information_vector - np.matvec(information, mean))
        effective_count = np.diagonal(shrinkage, axis1=1, axis2=2).sum(axis=0)
        sd = np.sqrt(((deviations**2).sum(axis=0) + 0.3**2) / (effective_count + 1)).clip(
            current[1] / 3, np.minimum(2 * current[1], prior[1])
        )
    return mean, sd


def estimate_group_means(
    score: Array,
    information: Array,
    current_means: Array,
    groupings: Sequence[Array],
    prior_sd: Array,
) -> Array:
    """Return each series' prior means: the population mean plus its group effects, by backfitting.

    ``score`` and ``information`` are evaluated at ``current_means``. ``prior_sd`` is a weak prior
    sd for the population mean.
    """
    information_vector = score + np.matvec(information, current_means)
    levels = [np.zeros(len(score), int), *groupings]
    group_information = [_sum_by_group(information, codes) for codes in levels]
    effects = [
        np.zeros((len(level_information), score.shape[1]))
        for level_information in group_information
    ]
    variances = [prior_sd**2, *[prior_sd**2 / 100] * len(groupings)]
    means = np.zeros(score.shape)
    for _ in range(25 if groupings else 1):
        for index, codes in enumerate(levels):
            means -= effects[index][codes]
            covariance = np.linalg.inv(group_information[index] + np.diag(1 / variances[index]))
            effects[index] = np.matvec(
                covariance, _sum_by_group(information_vector - np.matvec(information, means), codes)
            )
            means += effects[index][codes]
            if index:
                effective_count = np.diagonal(
                    covariance @ group_information[index], axis1=1, axis2=2
                ).sum(axis=0)
                variances[index] = (effects[index] ** 2).sum(axis=0) / (
                    effective_count + 1
                ) + 1e-8 * prior_sd**2
    return means


def estimate_coefficient_sd(score: Array, information: Array, sd: Array) -> Array:
    """Return the sd of coefficients around their means, by MacKay's update from ``sd``."""
    effective_count = sd**2 * np.diagonal(information, axis1=1, axis2=2).sum(axis=0)
    # A weak pseudo-count keeps the sd from collapsing when there are few series.
    return sd * np.sqrt(
        (sd**2 * (score**2).sum(axis=0) + 1e-4)
        / (np.maximum(effective_count - 1, effective_count / 2) + 1e-4)
    ).clip(1e-3, 3)


def _sum_by_group(values: Array, codes: Array) -> Array:
    totals = np.zeros((codes.max() + 1, *values.shape[1:]))
    np.add.at(totals, codes, values)
    return totals
