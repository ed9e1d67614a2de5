"""Linear algebra on vectors and matrix rows that are zero-padded to a multiple of `LANE_COUNT`."""

from ..._compile import helper, routine
from ..._jit.lanes import (
    LANE_COUNT,
    load_bounded,
    load_lanes,
    store_bounded,
    store_lanes,
    sum_lanes,
    zero_lanes,
)
from ..._types import Array


@helper
def pad_vector(source: Array, padded: Array) -> None:
    """Copy ``source`` to ``padded``, and set the padding to zero."""
    for j in range(0, len(padded), LANE_COUNT):
        store_lanes(padded, j, load_bounded(source, j))


@helper
def unpad_vector(padded: Array, target: Array) -> None:
    """Copy the first ``len(target)`` entries of ``padded`` to ``target``."""
    for j in range(0, len(target), LANE_COUNT):
        store_bounded(target, j, load_lanes(padded, j))


@helper
def pad_product(left: Array, right: Array, padded: Array) -> None:
    """Set ``padded`` to ``left * right``, and its padding to zero."""
    for j in range(0, len(padded), LANE_COUNT):
        store_lanes(padded, j, load_bounded(left, j) * load_bounded(right, j))


@helper
def dot_padded(padded: Array, vector: Array) -> float:
    """Return the inner product with ``vector``, which need not be padded."""
    total = zero_lanes()
    for j in range(0, len(padded), LANE_COUNT):
        total += load_lanes(padded, j) * load_bounded(vector, j)
    return sum_lanes(total)


@helper
def add_scaled_padded(weight: float, source: Array, target: Array) -> None:
    """Add ``weight * source`` to ``target``."""
    for j in range(0, len(target), LANE_COUNT):
        store_lanes(target, j, load_lanes(target, j) + weight * load_lanes(source, j))


@routine
def store_updated_covariance(covariance: Array, gain: Array, precision: float, out: Array) -> None:
    """Set ``out``, padded or not, to ``covariance - precision * outer(gain, gain)``."""
    # A store that runs into the next row of ``out`` is overwritten by that row's own stores.
    for i in range(len(out)):
        weight = gain[i] * precision
        for j in range(0, len(gain), LANE_COUNT):
            store_bounded(
                out, (i, j), load_lanes(covariance, (i, j)) - weight * load_lanes(gain, j)
            )
