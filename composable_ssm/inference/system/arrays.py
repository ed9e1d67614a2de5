"""The array representation of a state space model that engines consume."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._types import Array


class Blocks(NamedTuple):
    """The transition's diagonal blocks, as rows of (first state, size, offset in the table)."""

    all_blocks: Array
    pair_blocks: Array  # blocks with two states
    dense_blocks: Array | None  # larger blocks; None avoids compiling the dense kernels

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[int, int, int]]) -> Blocks:
        """Group the blocks in ``rows`` by size."""
        all_blocks = np.array(rows, np.intp)
        dense_blocks = all_blocks[all_blocks[:, 1] > 2]
        return cls(
            all_blocks,
            all_blocks[all_blocks[:, 1] == 2],
            dense_blocks if len(dense_blocks) else None,
        )


class System(NamedTuple):
    """A batch of linear Gaussian systems with the same blocks and the same number of rows.

    Batch element b has its own parameter values, and uses the times and design of the series s =
    ``series_index[b]``. A batch can therefore hold many series, many parameter values for one
    series, or both. A row is one scalar observation, whose signal is ``(design[s, row] * loading[b,
    output[row]]) @ state``.
    """

    blocks: Blocks
    series_index: Array  # (batch,)
    design: Array  # (series, rows, states)
    step_index: Array  # (series, rows): index in `table` of the preceding time step; -1 if zero
    output: Array  # (rows,)
    loading: Array  # (batch, outputs, states)
    table: Array  # (batch, distinct time steps, entries): matrix, noise and offset of each block
    mean: Array  # (batch, states), before the first row
    covariance: Array  # (batch, states, states)
    input_states: Array  # indices of the states set to `inputs` after each row's transition
    inputs: Array  # (series, rows, input states)
    has_free_loading: bool  # whether `loading` has free parameters, and so needs a gradient

    def take_rows(self, rows: slice) -> System:
        """Return the system restricted to ``rows``."""
        fields = {name: getattr(self, name)[:, rows] for name in ("design", "step_index", "inputs")}
        copies: dict[str, Any] = {
            name: np.ascontiguousarray(array) for name, array in fields.items()
        }
        return self._replace(output=self.output[rows], **copies)

    def take_windows(self, rows: Array) -> System:
        """Return a batch with one series for each window of ``rows`` (windows, length).

        The system must be a batch of one, whose outputs are the same in every window.
        """
        fields = {name: getattr(self, name)[0, rows] for name in ("design", "step_index", "inputs")}
        return self.repeat_batch(len(rows))._replace(
            series_index=np.arange(len(rows)), output=self.output[rows[0]], **fields
        )

    def select_batch_element(self, index: int) -> System:
        """Return batch element ``index`` of a system that has one series, as a batch of one."""
        if len(self.series_index) == 1:
            return self
        fields = "series_index", "loading", "table", "mean", "covariance"
        return self._replace(**{name: getattr(self, name)[index : index + 1] for name in fields})

    def repeat_batch(self, count: int) -> System:
        """Return ``count`` copies of a batch of one."""
        fields = "series_index", "loading", "table", "mean", "covariance"
        copies: dict[str, Any] = {name: getattr(self, name).repeat(count, 0) for name in fields}
        return self._replace(**copies)

    def compute_signal_weights(self) -> Array:
        """Return each state's weight in the signal of batch element 0, (rows, states)."""
        return self.design[0] * self.loading[0, self.output]


class DifferentiableSystem(Protocol):
    """A batch of systems that was built from unconstrained parameter vectors."""

    @property
    def system(self) -> System:
        """The systems."""

    def compute_gradient(self, gradient: System) -> Array:
        """Convert ``gradient``, in the system's entries, to the gradient in the vectors."""


def build_single_row_system(mean: Array, covariance: Array, design: Array) -> System:
    """Return a system that observes N(``mean``, ``covariance``) once, with no transition."""
    size = len(mean)
    zero = np.zeros(1, np.intp)
    return System(
        Blocks.from_rows([(state, 1, 0) for state in range(size)]),
        zero,
        design.reshape(1, 1, size),
        np.full((1, 1), -1, np.intp),
        zero,
        np.ones((1, 1, size)),
        np.empty((1, 0, 3)),
        mean[None],
        covariance[None],
        zero[:0],
        np.empty((1, 1, 0)),
        has_free_loading=False,
    )


def build_dense_transition(
    system: System, row: int, batch_index: int | slice = 0
) -> tuple[Array, Array, Array]:
    """Return the full matrix, noise covariance and offset of the transition into ``row``."""
    offset = np.zeros(system.mean[batch_index].shape)
    step = system.step_index[0, row]
    noise = np.zeros(system.covariance[batch_index].shape)
    matrix = noise + np.eye(system.mean.shape[1])
    for first_state, size, entry in system.blocks.all_blocks.tolist() if step >= 0 else ():
        block = slice(first_state, first_state + size)
        entries = system.table[batch_index, step, entry:]
        matrices = entries[..., : 2 * size**2].reshape(*entries.shape[:-1], 2, size, size)
        matrix[..., block, block], noise[..., block, block] = np.moveaxis(matrices, -3, 0)
        offset[..., block] = entries[..., 2 * size**2 :][..., :size]
    matrix[..., system.input_states, :] = 0.0
    offset[..., system.input_states] = system.inputs[0, row]
    return matrix, noise, offset
