"""A vector autoregression (VAR) around a seasonal mean, for imputing missing values.

Given the observations, the missing values are Gaussian with a banded precision matrix, so one
Cholesky factor gives their means and exact draws. Stochastic EM alternates those draws with ridge
regression.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ..._compile import kernel
from ..._types import Array
from .grid import interpolate_missing

# Strength, in pseudo-observations, of the shrinkage toward a random walk.
_RIDGE_PSEUDO_COUNT = 8.0
# EM iterations: the minimum, and the extra number per 10% of missing values.
_MIN_EM_ITERATIONS = 3
_EXTRA_EM_ITERATIONS = 3
# Draws per Monte Carlo variance, which gives the sd a relative error of about 7%.
_VARIANCE_DRAW_COUNT = 96


class Autoregression(NamedTuple):
    """Σₖ weights[k] (y - seasonal mean)(t - lags[k]) is standard normal; lags[0] is 0."""

    lags: Array
    weights: Array  # (lags, series, series)
    seasonal_coefficients: Array  # (basis functions, series)

    @classmethod
    def from_values(
        cls, values: Array, basis: Array, lags: Sequence[int], rng: np.random.Generator
    ) -> Autoregression:
        """Fit standardised values (nodes, series) by stochastic EM."""
        missing = np.isnan(values)
        all_lags = np.array([0, *lags])
        projection = np.linalg.solve(basis.T @ basis + np.eye(basis.shape[1]), basis.T)
        coefficients = projection @ interpolate_missing(values)
        filled = interpolate_missing(values - basis @ coefficients) + basis @ coefficients
        iteration_count = (
            _MIN_EM_ITERATIONS + round(10 * _EXTRA_EM_ITERATIONS * missing.mean())
            if missing.any()
            else 0
        )
        gram_matrix = np.zeros(1)
        for iteration in range(iteration_count + 1):
            coefficients = projection @ filled
            lagged = _build_lagged_design(filled - basis @ coefficients, all_lags)
            # Average the sufficient statistics over the last third of the iterations to reduce
            # Monte Carlo noise.
            step_size = 1 / max(iteration - iteration_count * 2 // 3, 1)
            gram_matrix = (1 - step_size) * gram_matrix + step_size * lagged.T @ lagged
            model = cls(
                all_lags, _solve_weights(gram_matrix, len(lagged), values.shape[1]), coefficients
            )
            if iteration < iteration_count:
                mean, deviations = model.sample_missing(values, basis, 1, rng)
                filled = mean
                filled[missing] += deviations[:, 0]
        return model

    def sample_missing(
        self, values: Array, basis: Array, draw_count: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return ``values`` with conditional means imputed, and (missing, draws) deviations."""
        missing = np.isnan(values)
        seasonal_mean = basis @ self.seasonal_coefficients
        max_lag = self.lags[-1]
        if not missing.any():
            return values.copy(), np.empty((0, draw_count))
        estimate = interpolate_missing(values - seasonal_mean)
        # Each series is assumed constant before the first node; regress missing initial values on
        # the observed ones.
        starts_missing = missing[0]
        complete_rows = estimate[~missing[:, starts_missing].any(axis=1)]
        if len(complete_rows) > len(starts_missing) and not starts_missing.all():
            covariance = complete_rows.T @ complete_rows / len(complete_rows) + 1e-3 * np.eye(
                len(starts_missing)
            )
            weights = np.linalg.solve(
                covariance[np.ix_(~starts_missing, ~starts_missing)], estimate[0, ~starts_missing]
            )
            estimate[0, starts_missing] = (
                covariance[np.ix_(starts_missing, ~starts_missing)] @ weights
            )
        padded = np.vstack([estimate[[0] * max_lag], estimate])
        node_count = len(values)
        terms = list(zip(self.lags, self.weights, strict=True))
        innovations = np.sum(
            [padded[max_lag - lag :][:node_count] @ weight.T for lag, weight in terms], 0
        )
        innovations = np.vstack([innovations, np.zeros((max_lag, values.shape[1]))])
        gradient = np.sum([innovations[lag:][:node_count] @ weight for lag, weight in terms], 0)
        factor = linalg.cholesky_banded(
            self._build_precision_band(missing), overwrite_ab=True, lower=True, check_finite=False
        )
        estimate[missing] -= linalg.cho_solve_banded(
            (factor, True), gradient[missing], check_finite=False
        )
        normals = rng.standard_normal((draw_count, factor.shape[1])).T
        return estimate + seasonal_mean, linalg.lapack.dtbtrs(factor, normals, "L", "T")[0]

    def _build_precision_band(self, missing: Array) -> Array:
        """Return the lower band of the missing values' precision."""
        max_lag = self.lags[-1]
        series_count = missing.shape[1]
        dense = np.zeros((2 * max_lag + 2, series_count, series_count))
        dense[self.lags] = self.weights
        # Precision blocks, indexed by the separation of two nodes and the number of equations after
        # the later one.
        separation, following_count = np.ogrid[: max_lag + 2, : max_lag + 1]
        table = np.cumsum(dense[separation + following_count].mT @ dense[following_count], axis=1)
        nodes, series = np.nonzero(missing)
        width = (np.searchsorted(nodes, nodes + max_lag, "right") - np.arange(len(nodes))).max()
        band = np.zeros((len(nodes), width))
        _fill_band(table, nodes, series, len(missing), band)
        return band.T

    def impute_moments(
        self, values: Array, basis: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the mean and variance of every value, given those that are not NaN."""
        mean, deviations = self.sample_missing(values, basis, _VARIANCE_DRAW_COUNT, rng)
        variance = np.zeros(values.shape)
        variance[np.isnan(values)] = np.mean(deviations**2, axis=1)
        return mean, variance


@kernel
def _fill_band(table: Array, nodes: Array, series: Array, node_count: int, band: Array) -> None:
    max_lag = table.shape[1] - 1
    for row in range(len(nodes)):
        for column in range(row, min(row + band.shape[1], len(nodes))):
            separation = nodes[column] - nodes[row]
            following_count = min(node_count - 1 - nodes[column], max_lag)
            if separation > max_lag:
                break
            band[row, column - row] = table[
                separation, following_count, series[row], series[column]
            ]
        band[row, 0] *= 1 + 1e-10


def _build_lagged_design(values: Array, lags: Array) -> Array:
    """Return columns y(t) - y(t-1), y(t-1), and y(t-lag) - y(t-1) for each further lag."""
    past = [values[lags[-1] - lag : len(values) - lag] for lag in lags]
    return np.hstack(
        [past[0] - past[1], past[1], *(lagged_values - past[1] for lagged_values in past[2:])]
    )


def _solve_weights(gram_matrix: Array, row_count: int, series_count: int) -> Array:
    """Return whitened VAR weights by ridge regression, from the lagged design's Gram matrix."""
    response_gram = gram_matrix[:series_count, :series_count]
    lag_count = len(gram_matrix) // series_count - 1
    penalty = _RIDGE_PSEUDO_COUNT * np.tile(
        np.diagonal(response_gram) / row_count + 1e-9, lag_count
    )
    coefficients = np.linalg.solve(
        gram_matrix[series_count:, series_count:] + np.diag(penalty),
        gram_matrix[series_count:, :series_count],
    )
    covariance = (response_gram - gram_matrix[:series_count, series_count:] @ coefficients) / max(
        row_count - len(coefficients), row_count / 4
    )
    # Identical series would make it singular.
    covariance += np.diag(1e-6 * np.diagonal(covariance) + 1e-10)
    lag_matrices = coefficients.reshape(lag_count, series_count, series_count).mT.copy()
    lag_matrices[0] += np.eye(series_count) - lag_matrices[1:].sum(axis=0)
    return np.linalg.solve(
        np.linalg.cholesky(covariance), np.vstack([np.eye(series_count)[None], -lag_matrices])
    )
