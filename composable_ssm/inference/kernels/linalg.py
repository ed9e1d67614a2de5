"""Linear algebra on small arrays, where the overhead of a BLAS call would dominate."""

import math

from ..._compile import FALSE, TRUE, ZERO, helper, routine
from ..._types import Array


@helper
def dot(left: Array, right: Array) -> float:
    """Return the inner product."""
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@helper
def fill_zeros(vector: Array) -> None:
    """Set ``vector`` to zero."""
    for i in range(len(vector)):
        vector[i] = 0.0


@helper
def copy_vector(source: Array, target: Array) -> None:
    """Copy the first ``len(target)`` entries of ``source`` to ``target``."""
    for i in range(len(target)):
        target[i] = source[i]


@routine
def copy_matrix(source: Array, target: Array) -> None:
    """Copy the matrix ``source`` to ``target``."""
    for i in range(len(target)):
        copy_vector(source[i], target[i])


@helper
def add_scaled(weight: float, source: Array, target: Array) -> None:
    """Add ``weight * source`` to ``target``."""
    for i in range(len(target)):
        target[i] += weight * source[i]


@routine
def _combine_rows_unrolled(weights: Array, rows: Array, out: Array) -> None:
    fill_zeros(out)
    unrolled_count = len(weights) // 4 * 4
    # Unrolled by four, which saves three of every four passes over ``out``.
    for i in range(0, unrolled_count, 4):
        a = weights[i]
        b = weights[i + 1]
        c = weights[i + 2]
        d = weights[i + 3]
        if a != 0.0 or b != 0.0 or c != 0.0 or d != 0.0:
            first = rows[i]
            second = rows[i + 1]
            third = rows[i + 2]
            fourth = rows[i + 3]
            for j in range(len(out)):
                out[j] += a * first[j] + b * second[j] + c * third[j] + d * fourth[j]
    for i in range(unrolled_count, len(weights)):
        add_scaled(weights[i], rows[i], out)


@helper
def combine_rows(weights: Array, rows: Array, out: Array) -> None:
    """Set ``out = weights @ rows``."""
    if len(out) > 1:
        _combine_rows_unrolled(weights, rows, out)
    else:
        out[0] = dot(weights, rows[:, 0])


@helper
def multiply_elementwise(design: Array, loading: Array, out: Array) -> None:
    """Set ``out = design * loading``."""
    for i in range(len(out)):
        out[i] = design[i] * loading[i]


@routine
def multiply_transposed(
    left: Array, right: Array, first: int, depth: int, lower: bool, out: Array
) -> None:
    """Set ``out = left[:, :depth] @ right[:, first:][:, :depth].T``, or its ``lower`` triangle."""
    last_row = len(left) - 1
    last_column = len(right) - 1
    # A 2×4 tile of sums stays in registers. At an edge, the last row or column is recomputed.
    for i in range(0, len(left), 2):
        i2 = min(i + 1, last_row)
        a = left[i]
        b = left[i2]
        for j in range(0, i2 + 1 if lower else len(right), 4):
            j2 = min(j + 1, last_column)
            j3 = min(j + 2, last_column)
            j4 = min(j + 3, last_column)
            p = right[j, first:]
            q = right[j2, first:]
            r = right[j3, first:]
            t = right[j4, first:]
            ap = aq = ar = at = bp = bq = br = bt = 0.0
            for k in range(depth):
                ap = ap + a[k] * p[k]
                aq = aq + a[k] * q[k]
                ar = ar + a[k] * r[k]
                at = at + a[k] * t[k]
                bp = bp + b[k] * p[k]
                bq = bq + b[k] * q[k]
                br = br + b[k] * r[k]
                bt = bt + b[k] * t[k]
            out[i, j] = ap
            out[i, j2] = aq
            out[i, j3] = ar
            out[i, j4] = at
            out[i2, j] = bp
            out[i2, j2] = bq
            out[i2, j3] = br
            out[i2, j4] = bt


@routine
def add_sandwich(weight: float, outer: Array, inner: Array, out: Array, scratch: Array) -> None:
    """Add ``weight * outer @ inner @ outer.T`` to ``out``, for a symmetric ``inner``."""
    size = len(out)
    half_product = scratch[:size]
    product = scratch[size:]
    multiply_transposed(outer, inner, ZERO, size, FALSE, half_product)
    multiply_transposed(outer, half_product, ZERO, size, TRUE, product)
    for i in range(size):
        for j in range(i + 1):
            out[i, j] = out[j, i] = out[i, j] + weight * product[i, j]


@routine
def copy_transposed(source: Array, target: Array) -> None:
    """Copy a square matrix, transposed."""
    for i in range(len(target)):
        for j in range(len(target)):
            target[i, j] = source[j, i]


@routine
def factorize_cholesky(matrix: Array, size: int) -> None:
    """Overwrite a lower triangle with its Cholesky factor; singular directions get zero columns."""
    for i in range(size):
        diagonal = matrix[i, i]
        for j in range(i + 1):
            residual = matrix[i, j] - dot(matrix[i, :j], matrix[j])
            if j < i:
                matrix[i, j] = residual / matrix[j, j] if matrix[j, j] > 0.0 else 0.0
            else:
                matrix[i, i] = math.sqrt(residual) if residual > 1e-14 * abs(diagonal) else 0.0
