"""Vectorized inversion of a cdf, and sample quantiles."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._types import Array
from ...model.parameter_roles import REAL, Interval
from ..approximate.quadrature import probit

# Secant steps after which every other step bisects, and the maximum number of steps.
_SECANT_STEPS = 6
_MAX_STEPS = 200


class Bracket(NamedTuple):
    """Bounds and initial estimates for a search for quantiles."""

    low: Array  # below the quantile
    high: Array  # at or above it
    scale: Interval  # the cdf's probit is nearly linear on its unconstrained scale
    start: Array  # initial estimate, on the unconstrained scale
    probit_scale: Array  # change on that scale per unit of the probit


def invert_cdf(
    cdf: Callable[[Array, Array], Array], probability: Array, bracket: Bracket, *, is_integer: bool
) -> Array:
    """Find the smallest y with ``cdf(y, rows)`` ≥ ``probability``, by a bracketed secant method.

    If ``is_integer``, y is a non-negative integer.
    """
    low, high, scale, point, probit_scale = bracket
    target_probit = special.ndtri(probability)
    rows = np.arange(len(point))
    previous_point = point.copy()
    previous_error = np.full(len(point), np.nan)
    out = high.copy()
    # At a discontinuity of the cdf, the search stops only when the bracket is this narrow.
    min_width = 1e-12 * probit_scale if scale == REAL else np.zeros(len(point))
    for step in range(_MAX_STEPS):
        y = scale.constrain(np.minimum(point, 700.0) if scale.low > -np.inf else point)
        if is_integer:
            y = np.clip(np.ceil(y - 1e-9), low + 1, high - 1).clip(0)
            point = scale.unconstrain(y)
        error = probit(cdf(y, rows)) - target_probit[rows]
        high = np.where(error >= 0, y, high)
        low = np.where(error >= 0, low, y)
        is_close = (high - low <= 1) if is_integer else np.abs(error) < 1e-8
        is_done = (
            is_close
            | (high - low <= np.maximum(1e-13 * np.abs(y), min_width[rows]))
            | ~np.isfinite(error)
            | (y > 1e300)
        )
        out[rows] = high if is_integer else y
        if is_done.all():
            break
        secant = (point - previous_point) / (error - previous_error)
        probit_scale = np.where(
            (secant > 0) & np.isfinite(secant), secant, probit_scale * (2 if step else 1)
        )
        previous_point = point
        previous_error = error
        point = point - np.clip(error, -4, 4) * probit_scale
        bounds = scale.unconstrain(low), scale.unconstrain(high)
        midpoint = (bounds[0] + bounds[1]) / 2
        needs_bisection = (
            (point <= bounds[0]) | (point >= bounds[1]) | (step > _SECANT_STEPS and step % 2 == 0)
        )
        point = np.where(needs_bisection & np.isfinite(midpoint), midpoint, point)
        rows, point, previous_point, previous_error, probit_scale, low, high = (
            array[~is_done]
            for array in (rows, point, previous_point, previous_error, probit_scale, low, high)
        )
    return out


def summarize_draws(draws: Array, probabilities: Sequence[float]) -> Array:
    """Return the sd and each quantile of draws along the last axis."""
    indices = (np.array(probabilities) * draws.shape[-1]).astype(int)
    return np.vstack([draws.std(axis=-1), np.sort(draws)[..., indices].T])
