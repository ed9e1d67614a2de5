"""The robust regression of one sensor on its neighbors."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._types import Array

# Residuals above this multiple of the median absolute residual (2.5 sd) are trimmed.
_TRIM_THRESHOLD = 3.7
# Floor on the residual scale, in the sensor's sds; smaller values do not hold out of sample.
_MIN_RESIDUAL_SCALE = 0.02
# The ridge penalty of the regression, which keeps it solvable with identical neighbours.
_RIDGE = 1e-3
# The number of overlapping halves of the rows that are tried as the first training set.
_HALF_COUNT = 6


class NeighborRegression(NamedTuple):
    """A sensor's residuals and expected values, given its neighbors."""

    nodes: Array  # where the sensor has valid observations
    residuals: Array
    residual_scale: Array  # the sd of each value, given the regression's estimation error
    expected: Array  # at every node


def _compute_medians(values: Array) -> Array:
    """Return the medians along the last axis. On short rows, this is faster than `np.median`."""
    count = values.shape[-1]
    ordered = np.sort(values)
    return (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2


def _fit_regression(X: Array, y: Array, is_training: Array) -> tuple[Array, Array]:
    """Return the coefficients from ``is_training`` rows, and each residual's sd over the noise sd.

    With leverage h, that is sqrt(1 - h) in a training row and sqrt(1 + h) in any other. On a short
    series h is large, so without it every row that is left out of the fit looks like a fault.
    """
    training = X[is_training]
    gram_matrix = training.T @ training
    gram_matrix.flat[:: len(gram_matrix) + 1] += _RIDGE
    inverse = np.linalg.inv(gram_matrix)
    leverages = np.einsum("ij,ij->i", X @ inverse, X)
    variances = np.where(is_training, 1 - leverages, 1 + leverages)
    return inverse @ (y[is_training] @ training), np.sqrt(np.maximum(variances, 1e-9))


def regress_on_neighbors(
    filled: Array, is_valid: Array, series_index: int, basis: Array
) -> NeighborRegression:
    """Regress one column of ``filled`` (nodes, series) on the others and the seasonal ``basis``."""
    neighbors = np.delete(filled, series_index, axis=1)
    design = np.hstack([basis, neighbors, ndimage.uniform_filter1d(neighbors, 7, axis=0)])
    nodes = np.flatnonzero(is_valid[:, series_index])
    X = design[nodes]
    y = filled[nodes, series_index]

    # A long fault would bias the fit, so start from the contiguous half with the least median
    # residual.
    starts = np.arange(_HALF_COUNT) * len(y) // _HALF_COUNT
    halves = (np.arange(len(y)) + starts[:, None]) % len(y) <= len(y) // 2
    fits = [_fit_regression(X, y, half) for half in halves]
    coefficients, sd_factors = min(
        fits, key=lambda fit: float(_compute_medians(np.abs(y - X @ fit[0]) / fit[1]))
    )
    inliers = np.zeros(len(y), bool)
    for _ in range(3):
        scores = (y - X @ coefficients) / sd_factors
        # The moving mean reveals shifts that are smaller than the noise.
        magnitudes = np.abs([scores, ndimage.uniform_filter1d(scores, 9)])
        is_small = magnitudes <= _TRIM_THRESHOLD * _compute_medians(magnitudes)[:, None] + 1e-9
        if inliers.any() and np.array_equal(inliers, is_small[0] & is_small[1]):
            break
        inliers = is_small[0] & is_small[1]
        coefficients, sd_factors = _fit_regression(X, y, inliers)
    residuals = y - X @ coefficients
    residual_scale = max(
        1.5 * float(_compute_medians(np.abs(residuals / sd_factors)[inliers])), _MIN_RESIDUAL_SCALE
    )
    return NeighborRegression(nodes, residuals, residual_scale * sd_factors, design @ coefficients)
