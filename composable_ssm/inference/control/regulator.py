"""Finite-horizon optimal control with bounds on the inputs, by iterative LQR.

Every trajectory is computed under feedback. Open-loop sensitivities of an unstable system grow
exponentially with the horizon, so a least-squares problem in the inputs alone loses all precision.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
lazy from scipy.optimize import nnls

from ..._types import Array

_MAX_ITERATIONS = 50
# The relative decrease in cost below which the search has converged.
_COST_TOLERANCE = 1e-9
# An input this near a bound, relative to its largest value, is saturated.
_BOUND_TOLERANCE = 1e-7
_STEP_LENGTHS = 0.5 ** np.arange(12)
# The minimum penalty on a change of input, relative to its effect on the residuals. It makes the
# step unique where the input cost is singular, and vanishes at convergence.
_MIN_DAMPING = 1e-5
# The least-distance dual loses precision as the squared length of its solution, in units of its
# scale. Beyond this length it is solved again with a larger scale, at most this many times.
_MAX_SCALED_LENGTH = 1e3
_MAX_RESCALINGS = 4


class Affine(NamedTuple):
    """The map x -> matrix @ x + offset."""

    matrix: Array
    offset: Array


class Dynamics(Protocol):
    """The system x[k] = advance_state(k, x[k - 1]) + input_matrix @ u[k], with residuals."""

    @property
    def initial_state(self) -> Array:
        """x[-1]."""

    @property
    def input_matrix(self) -> Array:
        """The (states, inputs) matrix that adds u[k] to x[k]."""

    def advance_state(self, step: int, state: Array) -> Array:
        """Return the state at ``step``, before its input is added."""

    def compute_residual(self, step: int, state: Array) -> Array:
        """Return the vector whose squared norm is the cost of ``state`` at ``step``."""

    def linearise_step(self, step: int, previous: Array, state: Array) -> tuple[Affine, Affine]:
        """Linearise `advance_state` at ``previous``, and `compute_residual` at ``state``."""


class Trajectory(NamedTuple):
    """Inputs (steps, inputs), states (steps + 1, states) from the initial one, and their cost."""

    inputs: Array
    states: Array
    cost: float


class _Stage(NamedTuple):
    """One step of a linear system under the feedback u = law(x) + input_scale @ w.

    The cost of any w exceeds the unconstrained optimum by the sum of ``w @ w`` over the steps.
    """

    transition: Affine
    law: Affine
    input_scale: Array


class Regulator(NamedTuple):
    """Minimises the squared residuals plus ``|input_root @ u|²``, for (steps, inputs) bounds."""

    dynamics: Dynamics
    input_root: Array
    lower: Array
    upper: Array

    def optimise_trajectory(self) -> Trajectory:
        """Return a local optimum, which is global for a linear system. Its cost may be infinite."""
        inputs = np.clip(0.0, self.lower, self.upper)
        states = np.tile(self.dynamics.initial_state, (len(inputs) + 1, 1))
        at_rest = Trajectory(inputs, states, np.inf)
        no_gains = np.zeros((*inputs.shape, states.shape[1]))
        with np.errstate(all="ignore"):
            # Idle inputs let an unstable system diverge, so also try feedback about its start.
            best = min(
                self._simulate_feedback(inputs, states, no_gains),
                self._search_line(at_rest),
                key=lambda trajectory: trajectory.cost,
            )
            for _ in range(_MAX_ITERATIONS):
                previous_cost = best.cost
                best = self._search_line(best)
                if best.cost >= (1 - _COST_TOLERANCE) * previous_cost:
                    break
        return best

    def _search_line(self, current: Trajectory) -> Trajectory:
        """Return the first improvement along the Gauss-Newton step, or else ``current``."""
        stages = self._solve_riccati(current, np.ones(self.lower.shape, bool))
        if stages is None:
            return current
        inputs, states = self._solve_bounded(stages)
        # Feedback that relies on a saturated input can amplify errors, so design it without those.
        margin = _BOUND_TOLERANCE * np.abs(inputs).max(axis=0)
        is_free = (self.lower + margin < inputs) & (inputs < self.upper - margin)
        if not is_free.all():
            stages = self._solve_riccati(current, is_free) or stages
        gains = np.array([stage.law.matrix for stage in stages])
        for length in _STEP_LENGTHS:
            trial = self._simulate_feedback(
                (1 - length) * current.inputs + length * inputs,
                (1 - length) * current.states + length * states,
                gains,
            )
            if trial.cost < current.cost:
                return trial
        return current

    def _simulate_feedback(self, inputs: Array, states: Array, gains: Array) -> Trajectory:
        """Run the system under feedback about reference ``inputs`` and ``states``."""
        dynamics = self.dynamics
        applied = np.empty(inputs.shape)
        visited = states.copy()
        cost = 0.0
        for step, gain in enumerate(gains):
            correction = gain @ (visited[step] - states[step])
            applied[step] = np.clip(inputs[step] + correction, self.lower[step], self.upper[step])
            advanced = dynamics.advance_state(step, visited[step])
            visited[step + 1] = advanced + dynamics.input_matrix @ applied[step]
            cost += np.sum(dynamics.compute_residual(step, visited[step + 1]) ** 2)
        cost += np.sum(np.matvec(self.input_root, applied) ** 2)
        return Trajectory(applied, visited, float(cost) if np.isfinite(cost) else np.inf)

    def _solve_riccati(self, current: Trajectory, is_free: Array) -> list[_Stage] | None:
        """Run the square-root Riccati recursion about ``current``. Return None if it overflows.

        An input that the (steps, inputs) mask ``is_free`` excludes is fixed, and gets no gain.
        """
        input_matrix = self.dynamics.input_matrix
        state_count, input_count = input_matrix.shape
        # The cost-to-go is |value_root @ (x, 1)|² plus a constant.
        value_root = np.empty((0, state_count + 1))
        input_effects = np.zeros(input_count)
        min_penalty = np.linalg.svdvals(self.input_root)[-1]
        input_rows = np.pad(self.input_root, ((0, 0), (0, state_count + 1)))
        stages = []
        for step in reversed(range(len(current.inputs))):
            transition, residual = self.dynamics.linearise_step(
                step, current.states[step], current.states[step + 1]
            )
            root = np.vstack([np.column_stack(residual), value_root])
            # The columns are those of (u, previous state, 1).
            state_rows = root[:, :-1] @ np.column_stack([input_matrix, *transition])
            state_rows[:, -1] += root[:, -1]
            if not np.isfinite(state_rows).all():
                return None
            effects = np.linalg.norm(state_rows[:, :input_count], axis=0)
            input_effects = np.maximum(input_effects, effects)
            damping = np.maximum(_MIN_DAMPING * input_effects - min_penalty, 0.0)
            # Any positive damping holds an input that has neither effect nor cost.
            damping[(damping + min_penalty == 0) | ~is_free[step]] = 1.0
            damping_rows = np.zeros(input_rows.shape)
            np.fill_diagonal(damping_rows, damping)
            damping_rows[:, -1] = -damping * current.inputs[step]
            cost_rows = np.vstack([state_rows, input_rows])
            cost_rows[:, :input_count] *= is_free[step]
            triangle = np.linalg.qr(np.vstack([cost_rows, damping_rows]), mode="r")
            input_scale = np.linalg.inv(triangle[:input_count, :input_count])
            law = -input_scale @ triangle[:input_count, input_count:]
            value_root = triangle[input_count : input_count + state_count, input_count:]
            stages.append(_Stage(transition, Affine(law[:, :-1], law[:, -1]), input_scale))
        return stages[::-1]

    def _simulate_linear(self, stages: Sequence[_Stage], deviations: Array) -> tuple[Array, Array]:
        """Return the inputs and states of the linearised system, for w = ``deviations``."""
        inputs = []
        states = [self.dynamics.initial_state]
        for (transition, law, input_scale), deviation in zip(stages, deviations, strict=True):
            inputs.append(law.matrix @ states[-1] + law.offset + input_scale @ deviation)
            advanced = transition.matrix @ states[-1] + transition.offset
            states.append(advanced + self.dynamics.input_matrix @ inputs[-1])
        return np.array(inputs), np.array(states)

    def _compute_sensitivity(self, stages: Sequence[_Stage]) -> Array:
        """Return the derivative of all inputs with respect to all of w, under the feedback."""
        input_matrix = self.dynamics.input_matrix
        step_count, input_count = self.lower.shape
        of_inputs = np.zeros((step_count, input_count, self.lower.size))
        of_state = np.zeros((len(input_matrix), self.lower.size))
        for step, (transition, law, input_scale) in enumerate(stages):
            of_inputs[step] = law.matrix @ of_state
            of_inputs[step, :, step * input_count : (step + 1) * input_count] = input_scale
            of_state = transition.matrix @ of_state + input_matrix @ of_inputs[step]
        return of_inputs.reshape(self.lower.size, -1)

    def _solve_bounded(self, stages: Sequence[_Stage]) -> tuple[Array, Array]:
        """Return the optimal inputs and states of the linearised system within the bounds."""
        inputs, states = self._simulate_linear(stages, np.zeros(self.lower.shape))
        violations = np.r_[(self.lower - inputs).ravel(), (inputs - self.upper).ravel()]
        if not 0 < violations.max() < np.inf:
            return inputs, states
        sensitivity = self._compute_sensitivity(stages)
        is_bounded = np.isfinite(violations)
        constraints = np.vstack([sensitivity, -sensitivity])[is_bounded]
        deviations = _solve_least_distance(constraints, violations[is_bounded])
        return self._simulate_linear(stages, deviations.reshape(inputs.shape))


def _solve_least_distance(matrix: Array, minimums: Array) -> Array:
    """Return the shortest w with ``matrix @ w >= minimums``, by Lawson and Hanson's reduction.

    At least one of ``minimums`` must be positive.
    """
    norms = np.linalg.norm(matrix, axis=1)
    matrix = matrix / norms[:, None]
    minimums = minimums / norms
    target = np.eye(matrix.shape[1] + 1)[-1]
    scale = minimums.max()
    for _ in range(_MAX_RESCALINGS):
        dual = np.vstack([matrix.T, minimums / scale])
        is_active = nnls(dual, target, maxiter=100 * len(dual))[0] > 0
        solution = np.linalg.lstsq(matrix[is_active], minimums[is_active])[0]
        length = np.linalg.norm(solution)
        if not _MAX_SCALED_LENGTH * scale < length < np.inf:
            break
        scale = length
    return solution
