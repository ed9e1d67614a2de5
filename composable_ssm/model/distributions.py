"""Gaussian initial distributions and transitions of one block of the state."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._types import Array


class Law(NamedTuple):
    """x ~ N(mean, covariance), as a list and a list of lists. Entries are numbers or arrays."""

    mean: Any
    covariance: Any


class Transition(NamedTuple):
    """x(t + dt) ~ N(matrix @ x(t) + offset, covariance), in nested lists.

    Each entry is a number, or an array that broadcasts with the time steps ``gaps``.
    """

    matrix: Any
    covariance: Any
    offset: Any


def flatten_entries(distribution: Law | Transition) -> list[Any]:
    """List the entries of ``distribution`` in field order, with matrices in row-major order."""
    if isinstance(distribution, Law):
        return [*chain(distribution.mean, *distribution.covariance)]
    return [*chain(*distribution.matrix, *distribution.covariance, distribution.offset)]


def to_dense(distribution: Law | Transition, shape: tuple[int, ...] = ()) -> list[Array]:
    """Return the fields of ``distribution`` as arrays broadcast with ``shape``, state axes last."""
    *flat, _ = np.broadcast_arrays(*flatten_entries(distribution), np.empty(shape))
    stacked = np.stack(flat, axis=-1, dtype=float)
    size = len(distribution.covariance)
    square = (*stacked.shape[:-1], size, size)
    if isinstance(distribution, Law):
        return [stacked[..., :size], stacked[..., size:].reshape(square)]
    matrix, covariance, offset = np.split(stacked, [size**2, 2 * size**2], axis=-1)
    return [matrix.reshape(square), covariance.reshape(square), offset]


def from_dense(matrix: Array, covariance: Array, offset: Array) -> Transition:
    """Build a `Transition` from arrays whose state axes are last; the inverse of `to_dense`."""
    nested_matrices = (np.moveaxis(array, (-2, -1), (0, 1)) for array in (matrix, covariance))
    return Transition(*nested_matrices, np.moveaxis(offset, -1, 0))  # type: ignore[call-arg]


def compute_square_root(covariance: Array) -> Array:
    """Return R with R R' equal to each covariance, which may be singular or badly scaled."""
    sd = np.sqrt(np.maximum(np.diagonal(covariance, axis1=-2, axis2=-1), 0.0))[..., None]
    nonzero_sd = np.where(sd > 0, sd, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / nonzero_sd / nonzero_sd.mT)
    return (
        sd * (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))[..., None, :]) @ eigenvectors.mT
    )


def reverse_stationary_transition(initial: Law, forward: Transition) -> Transition | None:
    """Return the time reversal of ``forward``, or None if ``initial`` is not stationary."""
    mean, covariance = to_dense(initial)
    matrix, noise, offset = to_dense(forward)
    sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    nonzero_sd = np.where(sd > 0, sd, 1.0)
    sd_products = nonzero_sd[..., None] * nonzero_sd[..., None, :]
    mean_change = np.matvec(matrix, mean) + offset - mean
    covariance_change = matrix @ covariance @ matrix.mT + noise - covariance
    if (np.abs(mean_change) > 1e-9 * (sd + np.abs(mean))).any() or (
        np.abs(covariance_change) > 1e-9 * sd[..., None] * sd[..., None, :]
    ).any():
        return None
    backward_matrix = (
        covariance
        @ matrix.mT
        @ (np.linalg.pinv(covariance / sd_products, hermitian=True) / sd_products)
    )
    return from_dense(
        backward_matrix,
        covariance - backward_matrix @ covariance @ backward_matrix.mT,
        mean - np.matvec(backward_matrix, mean),
    )
