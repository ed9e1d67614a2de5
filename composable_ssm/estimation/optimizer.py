"""Trust-region BFGS for many small problems in step.

scipy's optimisers take one problem at a time. Here each round is a single call for all starting
points and series, which is what makes restarts and panels cheap.

A line search along BFGS directions overshoots often on these ill-conditioned problems, and its path
then amplifies rounding errors until they decide where it stops. A trust region damps those steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._types import Array
from .trust_region import (
    INITIAL_RADIUS,
    MIN_CURVATURE,
    SearchState,
    apply_trial,
    solve_trust_region,
)

# Maps points (count, size) and their problem indices to values and gradients.
BatchObjective = Callable[[Array, Array], tuple[Array, Array]]
# A search whose radius is below this has converged.
_MIN_RADIUS = 1e-7


class Optimum(NamedTuple):
    """The final state of the optimizer for each problem."""

    point: Array
    value: Array
    covariance: Array  # the running estimate of minus the inverse Hessian
    converged: Array

    def take_problems(self, indices: Array) -> Optimum:
        """Return the problems at ``indices``."""
        return Optimum(*(array[indices] for array in self))


def maximize(
    objective: BatchObjective,
    start: Array,
    bounds: tuple[Array, Array],
    *,
    start_count: int = 1,
    covariance: Array | None = None,
    tolerance: float = 1e-6,
    max_iterations: int = 400,
    trace: list[Array] | None = None,
) -> Optimum:
    """Maximize ``objective`` by BFGS from each row of ``start``, within ``bounds``.

    A problem converges when its predicted improvement is below ``tolerance``. Each consecutive
    group of ``start_count`` rows holds restarts of one problem. A restart stops early if it is near
    the best restart or cannot reach its value, and is skipped if its start is NaN. ``trace``
    receives the best value of each group at each iteration.
    """
    count, size = start.shape
    low, high = bounds
    point = np.ascontiguousarray(np.clip(start, low, high))
    value = np.full(count, -np.inf)
    gradient = np.zeros(start.shape)
    valid_indices = np.flatnonzero(~np.isnan(point).any(axis=1))
    value[valid_indices], gradient[valid_indices] = _mask_nonfinite(
        *objective(point[valid_indices], valid_indices)
    )
    identity = np.eye(size)
    state = SearchState(
        point,
        value,
        gradient,
        np.tile(identity, (count, 1, 1)) if covariance is None else np.linalg.inv(covariance),
        np.full(count, INITIAL_RADIUS),
        np.zeros(start.shape),
        np.zeros(count),
        np.ones(start.shape, bool),
        np.empty((3, size)),
    )
    is_active = np.isfinite(value)
    converged = np.zeros(count, bool)
    indices = is_active.nonzero()[0]
    for iteration in range(max_iterations):
        if trace is not None:
            trace.append(value.reshape(-1, start_count).max(axis=1))
        is_blocked = ((point <= low) & (gradient < 0)) | ((point >= high) & (gradient > 0))
        np.logical_not(is_blocked, out=state.is_free)
        precision = state.precision[indices]
        if is_blocked.any():
            is_blocked = is_blocked[indices]
            precision = np.where(is_blocked[:, :, None] | is_blocked[:, None], identity, precision)
        solve_trust_region(state, indices, *np.linalg.eigh(precision))
        improvement = state.predicted_improvement
        # A negligible step counts as converged: rounding or a kink can hide the remaining
        # improvement.
        converged |= is_active & ((improvement < 2 * tolerance) | (state.radius < _MIN_RADIUS))
        is_active &= ~converged
        if start_count > 1:
            is_active &= ~_find_dominated_restarts(
                point, value, improvement if iteration > size else improvement + np.inf, start_count
            )
        indices = is_active.nonzero()[0]
        if not len(indices):
            break
        trial_point = np.minimum(np.maximum(point + state.step, low), high)[indices]
        apply_trial(state, indices, trial_point, *_mask_nonfinite(*objective(trial_point, indices)))
    return Optimum(point, value, invert_precision(state.precision, MIN_CURVATURE**-0.5), converged)


def _mask_nonfinite(value: Array, gradient: Array) -> tuple[Array, Array]:
    is_finite = np.isfinite(value + gradient.sum(axis=1))
    if is_finite.all():
        return np.ascontiguousarray(value), np.ascontiguousarray(gradient)
    return np.where(is_finite, value, -np.inf), np.where(is_finite[:, None], gradient, 0.0)


def _find_dominated_restarts(
    point: Array, value: Array, predicted_improvement: Array, start_count: int
) -> Array:
    best_index = find_best_restarts(value, start_count).repeat(start_count)
    deficit = value[best_index] - value
    is_near_best = np.abs(point[best_index] - point).max(axis=1) < 0.4
    return (deficit > 0) & (is_near_best | (deficit > 3 + 10 * predicted_improvement))


def find_best_restarts(value: Array, start_count: int) -> Array:
    """Return the index of the highest value in each consecutive group of ``start_count``."""
    return value.reshape(-1, start_count).argmax(axis=1) + np.arange(0, len(value), start_count)


def compute_curvature(objective: BatchObjective, point: Array, step: float = 1e-3) -> Array:
    """Return minus the Hessian at each point, from differences of the gradient."""
    count, size = point.shape
    perturbations = step * np.concatenate([np.eye(size), -np.eye(size)])
    perturbed = (point[:, None] + perturbations).reshape(-1, size)
    gradient = _mask_nonfinite(*objective(perturbed, np.repeat(np.arange(count), 2 * size)))[1]
    up, down = gradient.reshape(count, 2, size, size).swapaxes(0, 1)
    return (down - up + (down - up).mT) / (4 * step)


def invert_precision(precision: Array, max_sd: float) -> Array:
    """Invert each ``precision`` matrix, limiting the sd in every direction to ``max_sd``."""
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    return (eigenvectors / np.maximum(eigenvalues, max_sd**-2)[..., None, :]) @ eigenvectors.mT
