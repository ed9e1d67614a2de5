"""Forward selection of groups of regressors by their evidence, under autocorrelated errors.

The discrete cosine transform nearly diagonalizes the covariance of a stationary or integrated
series, so dividing by the smoothed spectrum of the residuals whitens them without a time model.
Rows are treated as evenly spaced. A panel's series share their coefficients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from ..._types import Array

# Rounds of selection, each with the error spectrum that the previous one left.
_ROUND_COUNT = 3
_MAX_SELECTED = 30
# The log evidence that a group must add. The first group of a source must add the log of the
# number of groups as well, which keeps out unrelated columns however many there are.
_ENTRY_COST = 3.0
# Prior variances that are tried, as multiples of the sampling variance of a group's coefficients.
_VARIANCE_GRID = np.logspace(-1, 8, 19)[:, None]
# The spectrum is averaged over this fraction of each frequency, within these half-widths: a number
# of coefficients, and a fraction of them all.
_RELATIVE_BANDWIDTH = 0.5
_MIN_HALF_WIDTH = 4
_MAX_HALF_WIDTH = 0.025
# A row's variance is the mean squared error of this many rows around it, plus this share of both
# its own and the overall one. Otherwise a few outliers would select the columns.
_VARIANCE_WINDOW = 13
_VARIANCE_SHARE = 0.2
# Residuals below this fraction of the data's sd are rounding error.
_MIN_RELATIVE_SD = 1e-6


class Selection(NamedTuple):
    """What forward selection found."""

    groups: list[int]  # in the order of selection
    coefficients: Array  # of every column; zero unless selected
    log_evidence: float  # of the data, up to a constant that depends only on their number


def _smooth_spectrum(squares: Array) -> Array:
    """Return the local mean of squared cosine coefficients, which start at frequency 1."""
    count = len(squares)
    index = np.arange(count)
    widest = max(_MAX_HALF_WIDTH * count, 2 * _MIN_HALF_WIDTH)
    half_width = np.clip(_RELATIVE_BANDWIDTH * index, _MIN_HALF_WIDTH, widest).astype(int)
    start = np.maximum(index - half_width, 0)
    stop = np.minimum(index + half_width + 1, count)
    # Sums from the high frequencies, which are small, keep their digits.
    totals = np.r_[np.cumsum(squares[::-1])[::-1], 0.0]
    return (totals[start] - totals[stop]) / (stop - start)


def _whiten(transformed: Array, residual: Array, *, robust: bool) -> tuple[Array, float]:
    """Return whitened rows of cosine coefficients, and the log determinant of that map."""
    floor = _MIN_RELATIVE_SD**2 * np.mean(transformed[-1] ** 2)
    gain = np.r_[0.0, (_smooth_spectrum(residual[1:] ** 2) + floor) ** -0.5]
    log_determinant = np.log(gain[1:]).sum()
    if not robust:
        return transformed * gain, log_determinant
    squares = fft.idct(residual * gain, norm="ortho") ** 2 + _MIN_RELATIVE_SD
    variance = ndimage.uniform_filter1d(squares, _VARIANCE_WINDOW)
    variance += _VARIANCE_SHARE * (squares + squares.mean())
    weights = (variance * np.mean(squares / variance)) ** -0.5
    whitened = fft.idct(transformed * gain, norm="ortho", overwrite_x=True)
    whitened *= weights
    return whitened, log_determinant + np.log(weights).sum()


class _ForwardSelection:
    """The evidence of each group, given the groups that have been added."""

    def __init__(self, columns: Array, target: Array, sizes: Array) -> None:
        self.columns = columns
        self.sizes = sizes
        self.starts = np.cumsum(sizes) - sizes
        self.score = columns @ target
        self.factor = np.zeros((0, len(columns)))
        self.indices = {
            size: self.starts[sizes == size, None] + np.arange(size) for size in set(sizes.tolist())
        }
        blocks = {size: columns[indices] for size, indices in self.indices.items()}
        self.information = {size: block @ block.mT for size, block in blocks.items()}
        self.variances = np.zeros(len(columns))

    def compute_gains(self) -> tuple[Array, Array]:
        """Return each group's largest gain in log evidence, and the variance that attains it."""
        gains = np.empty(len(self.sizes))
        variances = np.empty(len(self.sizes))
        for size, indices in self.indices.items():
            values, vectors = np.linalg.eigh(self.information[size])
            values = np.maximum(values, np.finfo(float).eps)
            squares = np.vecmat(self.score[indices], vectors) ** 2
            tried = _VARIANCE_GRID / values[:, -1]
            ratios = tried[..., None] * values
            evidence = np.sum(squares / values * ratios / (1 + ratios) - np.log1p(ratios), 2) / 2
            gains[self.sizes == size] = evidence.max(axis=0)
            variances[self.sizes == size] = np.choose(evidence.argmax(axis=0), tried)
        return np.where(self.variances[self.starts] > 0, -np.inf, gains), variances

    def add_group(self, group: int, variance: float) -> None:
        """Integrate out one group's coefficients."""
        rows = slice(self.starts[group], self.starts[group] + self.sizes[group])
        self.variances[rows] = variance
        cross = self.columns[rows] @ self.columns.T - self.factor[:, rows].T @ self.factor
        precision = cross[:, rows] + np.eye(self.sizes[group]) / variance
        inverse_root = np.linalg.inv(np.linalg.cholesky(precision))
        update = inverse_root @ cross
        self.score -= inverse_root @ self.score[rows] @ update
        self.factor = np.vstack([self.factor, update])
        for size, indices in self.indices.items():
            block = update.T[indices]
            self.information[size] -= block @ block.mT

    def compute_coefficients(self, target: Array) -> Array:
        """Return the posterior mean of every coefficient."""
        is_selected = self.variances > 0
        columns = self.columns[is_selected]
        precision = columns @ columns.T + np.diag(1 / self.variances[is_selected])
        coefficients = np.zeros(len(self.columns))
        coefficients[is_selected] = np.linalg.solve(precision, columns @ target)
        return coefficients


def select_groups(
    designs: Sequence[Array], targets: Sequence[Array], sizes: Array, sources: Array
) -> Selection:
    """Select groups of columns for some series, each with a (columns, rows) design and a target.

    Groups are consecutive, with ``sizes`` columns. ``sources`` numbers the covariate of each, or is
    -1 for a seasonal pattern, which has no cost for being the first of its source.
    """
    transformed = [
        fft.dct(np.vstack([design, target]), norm="ortho", overwrite_x=True)
        for design, target in zip(designs, targets, strict=True)
    ]
    for rows in transformed:
        rows[:, 0] = 0.0  # each series has its own level
    coefficients = np.zeros(sizes.sum())
    for round_index in range(_ROUND_COUNT):
        whitened = [
            _whiten(rows, rows[-1] - coefficients @ rows[:-1], robust=round_index > 0)
            for rows in transformed
        ]
        stacked = np.hstack([rows for rows, _ in whitened])
        target = stacked[-1]
        log_evidence = sum(determinant for _, determinant in whitened) - target @ target / 2
        search = _ForwardSelection(stacked[:-1], target, sizes)
        costs = _ENTRY_COST + np.where(sources < 0, 0.0, np.log(len(sizes)))
        groups = []
        for _ in range(_MAX_SELECTED):
            gains, variances = search.compute_gains()
            group = int(np.argmax(gains - costs))
            if gains[group] <= costs[group]:
                break
            search.add_group(group, variances[group])
            groups.append(group)
            log_evidence += gains[group]
            costs[sources == sources[group]] = _ENTRY_COST
        coefficients = search.compute_coefficients(target)
    return Selection(groups, coefficients, float(log_evidence))
