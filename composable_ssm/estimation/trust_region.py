"""The compiled steps of trust-region BFGS, for one problem at a time within a batch."""

import math
from typing import NamedTuple

from .._compile import kernel, routine
from .._types import Array

# Trust radii, in the objective's units, which are about one prior sd.
INITIAL_RADIUS = 1.0
_MAX_RADIUS = 2.0
# The radius halves below the first ratio of actual to predicted gain, and doubles above the second.
_POOR_GAIN_RATIO = 0.1
_GOOD_GAIN_RATIO = 0.5
# A step that loses this many times its first-order gain has left the quadratic region.
_MAX_LOSS_RATIO = 10.0
# A gradient this many times the last one is from a singularity, such as a unit root. An update
# with it would leave no significant digits in the other curvatures.
_MAX_GRADIENT_RATIO = 1e4
# One update keeps at least this fraction of the curvature along its step, so that stays positive.
_MIN_CURVATURE_RATIO = 0.2
# A floor for eigenvalues, which rounding can make negative.
MIN_CURVATURE = 1e-8
# The length of a step need only be near the radius, and the iteration converges quadratically.
_DAMPING_ITERATIONS = 6


class SearchState(NamedTuple):
    """The optimizer's arrays, which the kernels update in place. The first axis is the problem."""

    point: Array
    value: Array
    gradient: Array
    precision: Array  # the running estimate of minus the Hessian
    radius: Array
    step: Array
    predicted_improvement: Array  # twice the gain that the model predicts without a radius
    is_free: Array  # False where a bound blocks the gradient
    work: Array  # (3, coordinates)


@kernel
def solve_trust_region(state: SearchState, indices: Array, curvatures: Array, axes: Array) -> None:
    """Set the step that maximizes the quadratic model of each problem in ``indices``.

    ``curvatures`` and ``axes`` are the eigendecompositions of the precisions' free parts.
    """
    size = state.point.shape[1]
    projections = state.work[0]
    for position in range(len(indices)):
        index = indices[position]
        improvement = 0.0
        for k in range(size):
            curvatures[position, k] = max(curvatures[position, k], MIN_CURVATURE)
            projections[k] = 0.0
            for i in range(size):
                if state.is_free[index, i]:
                    projections[k] += state.gradient[index, i] * axes[position, i, k]
            improvement += projections[k] * projections[k] / curvatures[position, k]
        state.predicted_improvement[index] = improvement
        # Newton's method for the damping that shortens the step (Moré and Sorensen 1983).
        damping = 0.0
        for _ in range(_DAMPING_ITERATIONS):
            squared_length = 0.0
            derivative = 1e-300
            for k in range(size):
                component = projections[k] / (curvatures[position, k] + damping)
                squared_length += component * component
                derivative += component * component / (curvatures[position, k] + damping)
            excess = math.sqrt(squared_length) / state.radius[index] - 1
            if excess <= 0.0:
                break
            damping += excess * squared_length / derivative
        for i in range(size):
            total = 0.0
            for k in range(size):
                total += axes[position, i, k] * projections[k] / (curvatures[position, k] + damping)
            state.step[index, i] = total if state.is_free[index, i] else 0.0


@routine
def _update_precision(precision: Array, work: Array, predicted: float, observed: float) -> None:
    """Apply the BFGS update with Powell's damping.

    Rows 1 and 2 of ``work`` are the predicted and the observed change in minus the gradient.
    ``predicted`` and ``observed`` are their products with the step.
    """
    size = len(precision)
    if predicted < 0.0:  # rounding has made the matrix indefinite, which no update can repair
        for i in range(size):
            for j in range(size):
                precision[i, j] = 1.0 if i == j else 0.0
        return
    damped = max(observed, _MIN_CURVATURE_RATIO * predicted)
    weight = (predicted - damped) / (predicted - observed) if observed < damped else 1.0
    squared_norm = 0.0
    for i in range(size):
        work[2, i] = (weight * work[2, i] + (1 - weight) * work[1, i]) / math.sqrt(damped)
        work[1, i] /= math.sqrt(predicted)
        squared_norm += work[2, i] * work[2, i] + work[1, i] * work[1, i]
    if squared_norm < math.inf:
        for i in range(size):
            for j in range(size):
                precision[i, j] += work[2, i] * work[2, j] - work[1, i] * work[1, j]


@routine
def _update_radius(radius: float, length: float, gain: float, predicted_gain: float) -> float:
    """Return the next radius. It is a power of 2, so rounding errors do not accumulate in it."""
    if gain <= _POOR_GAIN_RATIO * abs(predicted_gain):
        while radius > math.sqrt(2.0) * length:
            radius /= 2
        return radius / 2
    if gain > _GOOD_GAIN_RATIO * predicted_gain and 2 * length > radius:
        return min(2 * radius, _MAX_RADIUS)
    return radius


@kernel
def apply_trial(
    state: SearchState, indices: Array, points: Array, values: Array, gradients: Array
) -> None:
    """Update each problem in ``indices`` from its trial point, and move there if it is better."""
    size = state.point.shape[1]
    work = state.work
    for position in range(len(indices)):
        index = indices[position]
        gain = values[position] - state.value[index]
        linear_gain = 0.0
        observed = 0.0
        squared_length = 0.0
        max_gradient = 0.0
        max_change = 0.0
        for i in range(size):
            gradient = state.gradient[index, i]
            work[0, i] = points[position, i] - state.point[index, i]
            work[2, i] = gradient - gradients[position, i] if state.is_free[index, i] else 0.0
            linear_gain += work[0, i] * gradient
            observed += work[0, i] * work[2, i]
            squared_length += state.step[index, i] * state.step[index, i]
            max_gradient = max(max_gradient, abs(gradient))
            max_change = max(max_change, abs(work[2, i]))
        predicted = 0.0
        for i in range(size):
            work[1, i] = 0.0
            for j in range(size):
                work[1, i] += state.precision[index, i, j] * work[0, j]
            predicted += work[0, i] * work[1, i]
        # A rejected step still informs the Hessian, unless it is far outside the quadratic region.
        is_informative = gain > -_MAX_LOSS_RATIO * abs(linear_gain)
        if is_informative and max_change < _MAX_GRADIENT_RATIO * (1 + max_gradient):
            _update_precision(state.precision[index], work, predicted, observed)
        state.radius[index] = _update_radius(
            state.radius[index], math.sqrt(squared_length), gain, linear_gain - predicted / 2
        )
        if gain > 0.0:
            state.value[index] = values[position]
            for i in range(size):
                state.point[index, i] = points[position, i]
                state.gradient[index, i] = gradients[position, i]
