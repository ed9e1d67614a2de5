"""Products with the dense transition blocks, which have three or more states."""

import numpy as np

from ..._compile import helper, routine
from ..._jit.lanes import LANE_COUNT, load_bounded, store_bounded, zero_lanes
from ..._types import Array
from .linalg import add_scaled, copy_vector, dot, fill_zeros


@helper
def get_block(blocks: Array, index: int) -> tuple[int, int, int]:
    """Return a block's first state, size and entry. `max` lets LLVM omit negative-index checks."""
    return max(blocks[index, 0], 0), blocks[index, 1], max(blocks[index, 2], 0)


@routine
def apply_to_vector(
    blocks: Array | None, transition: Array, transposed: bool, vector: Array, scratch: Array
) -> None:
    """Multiply ``vector`` by ``blocks``, or by their transposes if ``transposed``."""
    if blocks is None:
        return
    for index in range(len(blocks)):
        first, size, entry = get_block(blocks, index)
        block = vector[first : first + size]
        product = scratch[:size]
        fill_zeros(product)
        for i in range(size):
            if transposed:
                add_scaled(block[i], transition[entry + i * size :], product)
            else:
                product[i] = dot(block, transition[entry + i * size :])
        copy_vector(product, block)


@routine
def _multiply_block(entries: Array, transposed: bool, right: Array, width: int, out: Array) -> None:
    """Set the first ``width`` columns of ``out`` to the block ``entries`` times ``right``."""
    size = len(out)
    row_stride, column_stride = (1, size) if transposed else (size, 1)
    # A tile of four rows stays in registers. At the edge, the last row is recomputed.
    for i in range(0, size, 4):
        i2 = min(i + 1, size - 1)
        i3 = min(i + 2, size - 1)
        i4 = min(i + 3, size - 1)
        # Right to left, so that a store that runs into the next row is overwritten.
        for j in range((width - 1) // LANE_COUNT * LANE_COUNT, -1, -LANE_COUNT):
            first = second = third = fourth = zero_lanes()
            for k in range(size):
                values = load_bounded(right, (k, j))
                first += entries[np.uintp(i * row_stride + k * column_stride)] * values
                second += entries[np.uintp(i2 * row_stride + k * column_stride)] * values
                third += entries[np.uintp(i3 * row_stride + k * column_stride)] * values
                fourth += entries[np.uintp(i4 * row_stride + k * column_stride)] * values
            store_bounded(out, (i, j), first)
            store_bounded(out, (i2, j), second)
            store_bounded(out, (i3, j), third)
            store_bounded(out, (i4, j), fourth)


@routine
def apply_to_columns(
    blocks: Array | None, transition: Array, transposed: bool, matrix: Array, scratch: Array
) -> None:
    """Left-multiply ``matrix`` by ``blocks``; ``scratch`` has its columns, less any padding."""
    if blocks is None:
        return
    if matrix.shape[1] == 1:
        apply_to_vector(blocks, transition, transposed, matrix.reshape(-1), scratch.reshape(-1))
        return
    width = min(matrix.shape[1], scratch.shape[1])
    for index in range(len(blocks)):
        first, size, entry = get_block(blocks, index)
        _multiply_block(transition[entry:], transposed, matrix[first:], width, scratch[:size])
        for i in range(size):
            copy_vector(scratch[i], matrix[first + i, :width])


@helper
def _is_diagonal(entries: Array, size: int) -> bool:
    for i in range(size):
        off_diagonal_sum = 0.0
        for j in range(size):
            off_diagonal_sum += abs(entries[i * size + j]) if j != i else 0.0
        if off_diagonal_sum != 0.0:
            return False
    return True


@helper
def _apply_diagonal_block(
    entries: Array, first: int, size: int, both_sides: bool, matrix: Array
) -> None:
    for i in range(size):
        factor = entries[i * size + i]
        for j in range(len(matrix) if factor != 1.0 else 0):
            matrix[j, first + i] *= factor
            if both_sides:
                matrix[first + i, j] *= factor


@routine
def apply_to_square(
    blocks: Array | None,
    transition: Array,
    transposed: bool,
    both_sides: bool,
    matrix: Array,
    scratch: Array,
) -> None:
    """Multiply each row of ``matrix`` by ``blocks``; each column too if ``both_sides``.

    For ``both_sides``, ``matrix`` must be symmetric.
    """
    if blocks is None:
        return
    for index in range(len(blocks)):
        first, size, entry = get_block(blocks, index)
        # A nonlinear leaf has a diagonal transition between outputs that share a timestamp.
        if _is_diagonal(transition[entry:], size):
            _apply_diagonal_block(transition[entry:], first, size, both_sides, matrix)
            continue
        half_product = scratch[:size]
        operand = scratch[size : 2 * size]
        state_count = len(matrix)
        if not both_sides:
            for i in range(size):
                copy_vector(matrix[:, first + i], operand[i])
            _multiply_block(transition[entry:], transposed, operand, state_count, half_product)
            for i in range(size):
                copy_vector(half_product[i], matrix[:, first + i])
            continue
        _multiply_block(transition[entry:], transposed, matrix[first:], state_count, half_product)
        for i in range(size):
            copy_vector(half_product[:, first + i], operand[i, :size])
            if size < state_count:
                copy_vector(half_product[i], matrix[first + i, :state_count])
                copy_vector(half_product[i], matrix[:, first + i])
        _multiply_block(transition[entry:], transposed, operand, size, half_product)
        for i in range(size):
            for j in range(i + 1):
                matrix[first + i, first + j] = matrix[first + j, first + i] = half_product[i, j]
