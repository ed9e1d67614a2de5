"""Products with a block-diagonal transition matrix that is never formed explicitly.

A ``transition`` is one row of the transition table. Starting at its ``entry``, each block stores
its matrix and its noise covariance in row-major order, then its offset. 1×1 blocks are loaded as a
diagonal, so that callers can fuse them with other loops. The ``apply_to_*`` functions apply the
multistate blocks, or their transposes if ``transposed``.
"""

from ..._compile import helper, routine
from ..._types import Array
from ..system.arrays import Blocks
from . import dense_blocks
from .dense_blocks import get_block


@helper
def has_multistate_blocks(blocks: Blocks, state_count: int) -> bool:
    """Return whether any block has more than one state."""
    return len(blocks.all_blocks) < state_count


@helper
def load_diagonal(
    blocks: Blocks, table: Array, step: int, decay: Array, noise_variance: Array, offset: Array
) -> None:
    """Load ``decay`` and ``noise_variance`` of the 1×1 blocks, and ``offset`` of all blocks.

    A negative ``step`` is the identity transition.
    """
    all_blocks = blocks.all_blocks
    for index in range(len(all_blocks)):
        first, size, entry = get_block(all_blocks, index)
        if size == 1 and step >= 0:
            decay[first] = table[step, entry]
            noise_variance[first] = table[step, entry + 1]
            offset[first] = table[step, entry + 2]
        else:
            for i in range(size):
                decay[first + i] = 1.0
                noise_variance[first + i] = 0.0
                offset[first + i] = table[step, entry + 2 * size * size + i] if step >= 0 else 0.0


@helper
def _get_pair_block(
    blocks: Blocks, index: int, transition: Array, transposed: bool
) -> tuple[int, float, float, float, float]:
    """Return a 2×2 block's first state index, then its matrix entries in row-major order."""
    first, _, entry = get_block(blocks.pair_blocks, index)
    upper_right = transition[entry + 1 + transposed]
    lower_left = transition[entry + 2 - transposed]
    return (
        first,
        transition[entry],
        upper_right,
        lower_left,
        transition[entry + 3],
    )


@helper
def apply_to_vector(
    blocks: Blocks, transition: Array, transposed: bool, vector: Array, scratch: Array
) -> None:
    """Multiply ``vector`` by the multistate blocks, in place."""
    for index in range(len(blocks.pair_blocks)):
        i, a, b, c, d = _get_pair_block(blocks, index, transition, transposed)
        vector[i], vector[i + 1] = (
            a * vector[i] + b * vector[i + 1],
            c * vector[i] + d * vector[i + 1],
        )
    dense_blocks.apply_to_vector(blocks.dense_blocks, transition, transposed, vector, scratch)


@helper
def _apply_pairs_to_columns(
    blocks: Blocks, transition: Array, transposed: bool, matrix: Array
) -> None:
    for index in range(len(blocks.pair_blocks)):
        i, a, b, c, d = _get_pair_block(blocks, index, transition, transposed)
        for j in range(matrix.shape[1]):
            top = matrix[i, j]
            bottom = matrix[i + 1, j]
            matrix[i, j] = a * top + b * bottom
            matrix[i + 1, j] = c * top + d * bottom


@routine
def apply_to_columns(
    blocks: Blocks, transition: Array, transposed: bool, matrix: Array, scratch: Array
) -> None:
    """Left-multiply ``matrix`` by the multistate blocks; ``scratch`` has as many columns."""
    _apply_pairs_to_columns(blocks, transition, transposed, matrix)
    dense_blocks.apply_to_columns(blocks.dense_blocks, transition, transposed, matrix, scratch)


@routine
def apply_to_square(
    blocks: Blocks,
    transition: Array,
    transposed: bool,
    both_sides: bool,
    matrix: Array,
    scratch: Array,
) -> None:
    """Multiply each row of ``matrix`` by the multistate blocks; columns too if ``both_sides``."""
    for index in range(len(blocks.pair_blocks)):
        j, a, b, c, d = _get_pair_block(blocks, index, transition, transposed)
        for i in range(len(matrix)):
            left = matrix[i, j]
            right = matrix[i, j + 1]
            matrix[i, j] = a * left + b * right
            matrix[i, j + 1] = c * left + d * right
    if both_sides:
        _apply_pairs_to_columns(blocks, transition, transposed, matrix)
    dense_blocks.apply_to_square(
        blocks.dense_blocks, transition, transposed, both_sides, matrix, scratch
    )


@routine
def apply_transition(
    blocks: Blocks, transition: Array, transposed: bool, matrix: Array, scratch: Array
) -> None:
    """Left-multiply ``matrix`` by the full transition matrix, in place."""
    all_blocks = blocks.all_blocks
    for index in range(len(all_blocks)):
        if all_blocks[index, 1] == 1:
            i = all_blocks[index, 0]
            decay = transition[all_blocks[index, 2]]
            for j in range(matrix.shape[1]):
                matrix[i, j] *= decay
    if has_multistate_blocks(blocks, len(matrix)):
        apply_to_columns(blocks, transition, transposed, matrix, scratch)


@routine
def add_offset(blocks: Blocks, transition: Array, matrix: Array) -> None:
    """Add the transition's offset to every column of ``matrix``."""
    all_blocks = blocks.all_blocks
    for index in range(len(all_blocks)):
        first, size, entry = get_block(all_blocks, index)
        for i in range(size):
            offset = transition[entry + 2 * size * size + i]
            for j in range(matrix.shape[1]):
                matrix[first + i, j] += offset


@helper
def set_input_states(input_states: Array, inputs: Array, matrix: Array) -> None:
    """Set the rows ``input_states`` of ``matrix`` to ``inputs``, in every column."""
    for i in range(len(input_states)):
        for j in range(matrix.shape[1]):
            matrix[input_states[i], j] = inputs[i]


@routine
def add_noise(blocks: Array | None, transition: Array, covariance: Array) -> None:
    """Add the process noise covariance of ``blocks`` to ``covariance``."""
    if blocks is None:
        return
    for index in range(len(blocks)):
        first, size, entry = get_block(blocks, index)
        for i in range(size):
            for j in range(size):
                covariance[first + i, first + j] += transition[entry + size * (size + i) + j]
