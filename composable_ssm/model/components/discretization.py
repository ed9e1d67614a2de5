"""Exact discretization of dense linear systems. Every function takes stacks of matrices."""

import numpy as np

from ..._types import Array

_TAYLOR_TERMS = 12


def pad_with_zeros(stack: Array, shape: tuple[int, ...]) -> Array:
    """Pad the last axes of ``stack`` to ``shape`` with zeros, without `numpy.pad`'s overhead."""
    out = np.zeros(stack.shape[: -len(shape)] + shape)
    out[tuple(map(slice, stack.shape))] = stack
    return out


def _compose_transitions(
    first: tuple[Array, Array], second: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return the (matrix, noise covariance) of the transition ``first`` followed by ``second``."""
    return second[0] @ first[0], second[0] @ first[1] @ second[0].mT + second[1]


def discretize_sde(drift: Array, noise_covariance: Array, time_steps: Array) -> tuple[Array, Array]:
    """Return exp(drift × dt) and the accumulated noise covariance, for each dt in ``time_steps``.

    ``noise_covariance`` is per unit of time. The method is scaling and squaring of a Taylor series.
    Unlike Van Loan's block exponential, it never forms exp(-drift × dt), so it stays finite for
    stiff systems and very long time steps.
    """
    scaled_norm = np.abs(drift).sum(axis=-1).max(axis=-1) * time_steps
    doublings = np.ceil(np.log2(np.clip(np.nan_to_num(scaled_norm), 0.125, 1e60) * 8))
    step = (time_steps / 2**doublings)[..., None, None]
    scaled = drift * step
    eye = np.eye(drift.shape[-1])
    change = np.zeros(scaled.shape)
    covariance = noise_covariance * step
    for term in range(_TAYLOR_TERMS, 0, -1):
        change = scaled @ (eye + change) / term
        product = scaled @ covariance / (term + 1)
        covariance = noise_covariance * step + product + product.mT
    # The transition is stored minus the identity, which preserves the precision of slow modes.
    for doubling in range(int(doublings.max(initial=0))):
        needs_doubling = (doubling < doublings)[..., None, None]
        matrix = eye + change
        covariance = np.where(
            needs_doubling, matrix @ covariance @ matrix.mT + covariance, covariance
        )
        change = np.where(needs_doubling, change @ change + 2 * change, change)
    return eye + change, covariance


def repeat_transition(matrix: Array, noise_covariance: Array, counts: Array) -> tuple[Array, Array]:
    """Return the transition and noise covariance of ``counts`` steps, by repeated squaring."""
    total = (np.eye(matrix.shape[-1]), np.zeros_like(noise_covariance))
    power = (matrix, noise_covariance)
    for bit in range(max(1, int(counts.max(initial=0)).bit_length())):
        is_bit_set = (counts >> bit & 1)[..., None, None] == 1
        composed = _compose_transitions(total, power)
        total = (
            np.where(is_bit_set, composed[0], total[0]),
            np.where(is_bit_set, composed[1], total[1]),
        )
        power = _compose_transitions(power, power)
    return total


def count_steps(time_steps: Array, step: float) -> Array:
    """Return ``time_steps / step`` as integers, or raise ValueError if the times are off the grid.

    A deviation of 0.15 steps is allowed, since calendar months differ by a few days.
    """
    counts = np.rint(time_steps / step)
    is_off_grid = np.abs(time_steps / step - counts) > np.where(counts > 0, 0.15, 0.0)
    if is_off_grid.any():
        raise ValueError(
            f"A discrete-time leaf moves in steps of {float(step):g}, but two times are "
            f"{time_steps[is_off_grid][0]:g} apart (in days, for dates). Use times on its grid, "
            "another step=, or a continuous-time leaf."
        )
    return counts.astype(np.int64)
