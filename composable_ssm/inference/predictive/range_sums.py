"""Draws of the sums of a predicted series over ranges of rows, such as the hours of each month.

The cost of a path is linear in its rows. Where a series is smooth, every k-th row determines a sum
almost exactly: this is systematic sampling (Cochran 1977, chapter 8). A few complete paths measure
its error, and so choose the stride k for each range.
"""

import numpy as np
from scipy import sparse

from ..._types import Array
from ...data.time_points import TimePoints
from .mixture import Kind
from .predictor import Predictor

# The minimum and maximum draw count, and the budget for rows × draws that sets it between them.
_DRAW_COUNT_RANGE = (1000, 8000)
_DRAW_BUDGET = 1e7
# The limit on rows × draws that are held at once: 16 MiB for each temporary array.
_MAX_CHUNK_FLOATS = 2**21
# The number of complete paths from which the strides are chosen.
_PILOT_DRAW_COUNT = 16
# Primes other than 7, so that a stride visits every phase of a daily or weekly cycle.
_STRIDES = (47, 37, 29, 23, 17, 13, 11, 5)
# A stride must leave this many rows in a range, for its error to be small against a trend.
_MIN_SAMPLED_ROWS = 12
# The limit on the variance that a stride adds, relative to that of the sum. It widens an interval
# by 2%, which is the Monte Carlo error of the sd of 1,000 draws.
_MAX_ERROR_VARIANCE_RATIO = 0.04


def _sum_by_phase(values: Array, stride: int) -> Array:
    """Return the sum of ``values[phase::stride]`` for each phase, along the first axis."""
    whole_length = len(values) - len(values) % stride
    sums = values[:whole_length].reshape(-1, stride, *values.shape[1:]).sum(axis=0)
    sums[: len(values) - whole_length] += values[whole_length:]
    return sums


def _compute_coefficients(mean: Array, stride: int) -> tuple[Array, Array]:
    """Return each phase's weight and offset, which give the exact expected sum of ``mean``.

    A sum is estimated as ``offset + weight * values[phase::stride].sum()``.
    """
    if stride == 1:
        return np.ones(1), np.zeros(1)
    sampled_sums = _sum_by_phase(mean, stride)
    if mean.min() > 0:  # a ratio keeps the sum of positive values positive
        return mean.sum() / sampled_sums, np.zeros(stride)
    weights = len(mean) / _sum_by_phase(np.ones(len(mean)), stride)
    return weights, mean.sum() - weights * sampled_sums


def _choose_stride(pilot: Array, mean: Array) -> int:
    """Return the largest stride whose error on the ``pilot`` paths (rows, draws) is negligible."""
    sums = pilot.sum(axis=0)
    for stride in _STRIDES:
        if stride * _MIN_SAMPLED_ROWS > len(mean):
            continue
        weights, offsets = _compute_coefficients(mean, stride)
        errors = offsets[:, None] + weights[:, None] * _sum_by_phase(pilot, stride) - sums
        if np.mean(errors**2) <= _MAX_ERROR_VARIANCE_RATIO * sums.var(ddof=1):
            return stride
    return 1


def draw_range_sums(
    predictor: Predictor,
    query: TimePoints,
    bounds: Array,
    mean: Array,
    kind: Kind,
    rng: np.random.Generator,
    output: int,
) -> Array:
    """Return draws (ranges, draws) of the sum of ``kind`` over each range of rows of ``query``.

    ``bounds`` (2, ranges) holds each range's start and stop row, and ``mean`` each row's predicted
    mean. The draws are for each range's own distribution, and not for a sum of several ranges.
    """
    row_count = len(mean)
    draw_count = int(np.clip(_DRAW_BUDGET / max(row_count, 1), *_DRAW_COUNT_RANGE))
    strides = [1] * bounds.shape[1]
    # A general system holds its inputs from row to row, so it needs every row.
    has_system = any(posterior.bound.model.has_system for posterior in predictor.posteriors)
    has_long_range = np.ptp(bounds, axis=0).max(initial=0) >= min(_STRIDES) * _MIN_SAMPLED_ROWS
    if has_long_range and draw_count < _DRAW_COUNT_RANGE[1] and not has_system:
        pilot = predictor.draw_paths(query, _PILOT_DRAW_COUNT, kind, rng, output)
        strides = [_choose_stride(pilot[start:stop], mean[start:stop]) for start, stop in bounds.T]
    weights = sparse.lil_array((len(strides), row_count))
    offsets = np.zeros((len(strides), 1))
    for index, stride in enumerate(strides):
        start, stop = bounds[:, index]
        phase_weights, phase_offsets = _compute_coefficients(mean[start:stop], stride)
        phase = stride // 2
        weights[index, start + phase : stop : stride] = phase_weights[phase]
        offsets[index] = phase_offsets[phase]
    weights = weights.tocsr()
    sampled_rows = np.unique(weights.indices)
    weights = weights[:, sampled_rows]
    query = query.take_rows(sampled_rows)
    chunk_size = max(1, _MAX_CHUNK_FLOATS // max(len(sampled_rows), 1))
    chunk_sizes = np.diff(np.r_[0:draw_count:chunk_size, draw_count]).tolist()
    return offsets + np.hstack(
        [weights @ predictor.draw_paths(query, size, kind, rng, output) for size in chunk_sizes]
    )
