"""A bound model as a deterministic system with inputs, for `control`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ..bound_model import BoundModel
from ..system.arrays import build_dense_transition
from .regulator import Affine

# The relative step of central differences: about the cube root of the machine epsilon.
_FD_STEP = 6e-6

# From states (count, size) and one input vector to a row of results for each state.
type BatchFunction = Callable[[Array, Array], Array]


class _NonlinearBlock:
    """The part of a nonlinear leaf in the whole state, and its functions without noise."""

    def __init__(self, bound: BoundModel, rows: TimePoints, previous_timestamp: float) -> None:
        term = bound.layout.nonlinear_term
        assert term is not None
        self.leaf: Any = term.leaf
        self.remainder = term.start + self.leaf.states
        self.states = np.arange(term.start, self.remainder)
        self.inputs = np.arange(self.remainder + 1, term.stop)
        self.functions = self.leaf.build_dynamics()
        self.values = self.leaf.pack_parameters(bound.values[term.name])
        self.times = rows.local_times
        self.time_steps = np.diff(rows.timestamps, prepend=previous_timestamp) / rows.unit
        self.substep_counts, self.substep_lengths = self.leaf.compute_substeps(self.time_steps)

    def advance_states(self, step: int, states: Array, inputs: Array) -> Array:
        """Return where states are at ``step``, from the step before."""
        count = int(self.substep_counts[step])
        length = self.substep_lengths[step]
        for substep in range(count):
            time = self.times[step] - self.time_steps[step] * (1 - substep / count)
            motion = np.empty(states.shape)
            self.functions.transition(time, states, inputs, self.values, motion)
            states = states + length * motion if length else motion
        return states

    def compute_outputs(self, step: int, states: Array, inputs: Array) -> Array:
        """Return the leaf's outputs at ``step``."""
        outputs = np.empty((len(states), self.leaf.outputs or 1))
        self.functions.output(self.times[step], states, inputs, self.values, outputs)
        return outputs

    def evaluate_function(self, function: BatchFunction, state: Array) -> Array:
        """Return a function's value at the whole state."""
        with self.leaf.translate_index_errors():
            return function(state[self.states][None], state[self.inputs])[0]

    def linearise_function(self, function: BatchFunction, state: Array) -> Affine:
        """Return a function's tangent at the whole state, by central differences."""
        value = self.evaluate_function(function, state)
        jacobian = np.zeros((len(value), len(state)))
        fd_steps = _FD_STEP * (1 + np.abs(state))
        shifts = np.diag(fd_steps[self.states])
        with self.leaf.translate_index_errors():
            results = function(
                state[self.states] + np.vstack([shifts, -shifts]), state[self.inputs]
            )
        jacobian[:, self.states] = np.subtract(*np.split(results, 2)).T
        for index in self.inputs:
            shift = fd_steps * (np.arange(len(state)) == index)
            jacobian[:, index] = self.evaluate_function(function, state + shift)
            jacobian[:, index] -= self.evaluate_function(function, state - shift)
        jacobian /= 2 * fd_steps
        return Affine(jacobian, value - jacobian @ state)


class Plant:
    """The noise-free dynamics of a model over ``rows``, from ``initial_state``.

    That state is at ``previous_timestamp`` and includes the held inputs. In ``rows``, the columns
    ``input_names`` are 0.
    """

    def __init__(
        self,
        bound: BoundModel,
        rows: TimePoints,
        previous_timestamp: float,
        initial_state: Array,
        input_names: Sequence[Hashable],
    ) -> None:
        layout = bound.layout
        system = bound.build_linear_system(rows, previous_timestamp)
        self.initial_state = initial_state
        self.input_matrix = np.zeros((layout.state_count, len(input_names)))
        self.input_matrix[layout.input_states] = [
            [column == name for name in input_names] for column in layout.input_columns
        ]
        transitions = (build_dense_transition(system, step) for step in range(len(rows.timestamps)))
        self.transitions = [Affine(matrix, offset) for matrix, _, offset in transitions]
        # (steps, outputs, states)
        self.loadings = system.design[0, :, None] * system.loading[0] * layout.signal_mask
        self.nonlinear = layout.nonlinear_term and _NonlinearBlock(bound, rows, previous_timestamp)
        if block := self.nonlinear:
            # The remainder's loading says which outputs the nonlinear leaf enters.
            self.output_gates = self.loadings[0, :, block.remainder].copy()
            self.loadings[..., block.remainder] = 0.0

    def advance_state(self, step: int, state: Array) -> Array:
        """Return the state at ``step``, before its inputs are set."""
        matrix, offset = self.transitions[step]
        advanced = matrix @ state + offset
        if block := self.nonlinear:
            function = partial(block.advance_states, step)
            advanced[block.states] = block.evaluate_function(function, state)
        return advanced

    def linearise_transition(self, step: int, state: Array) -> Affine:
        """Return the tangent of `advance_state` at ``state``."""
        if not (block := self.nonlinear):
            return self.transitions[step]
        matrix, offset = map(np.copy, self.transitions[step])
        tangent = block.linearise_function(partial(block.advance_states, step), state)
        matrix[block.states] = tangent.matrix
        offset[block.states] = tangent.offset
        return Affine(matrix, offset)

    def compute_outputs(self, step: int, state: Array) -> Array:
        """Return the signal of each output at ``step``."""
        outputs = self.loadings[step] @ state
        if block := self.nonlinear:
            function = partial(block.compute_outputs, step)
            outputs += self.output_gates * block.evaluate_function(function, state)
        return outputs

    def linearise_outputs(self, step: int, state: Array) -> Affine:
        """Return the tangent of `compute_outputs` at ``state``."""
        loadings = self.loadings[step]
        if not (block := self.nonlinear):
            return Affine(loadings, np.zeros(len(loadings)))
        matrix, offset = block.linearise_function(partial(block.compute_outputs, step), state)
        return Affine(loadings + self.output_gates[:, None] * matrix, self.output_gates * offset)


class Tracking(NamedTuple):
    """A plant with the cost |roots[k] @ (v - targets[k])|², as the regulator's `Dynamics`.

    v is the outputs or, with ``state_indices``, those states.
    """

    plant: Plant
    roots: Array
    targets: Array
    state_indices: slice | None

    @property
    def initial_state(self) -> Array:
        return self.plant.initial_state

    @property
    def input_matrix(self) -> Array:
        return self.plant.input_matrix

    def advance_state(self, step: int, state: Array) -> Array:
        return self.plant.advance_state(step, state)

    def compute_residual(self, step: int, state: Array) -> Array:
        if self.state_indices is None:
            values = self.plant.compute_outputs(step, state)
        else:
            values = state[self.state_indices]
        return self.roots[step] @ (values - self.targets[step])

    def linearise_step(self, step: int, previous: Array, state: Array) -> tuple[Affine, Affine]:
        if self.state_indices is None:
            matrix, offset = self.plant.linearise_outputs(step, state)
        else:
            matrix = np.eye(len(state))[self.state_indices]
            offset = np.zeros(len(matrix))
        root = self.roots[step]
        residual = Affine(root @ matrix, root @ (offset - self.targets[step]))
        return self.plant.linearise_transition(step, previous), residual
