"""Compiled loops for formulas that are slow in NumPy."""

import math
from typing import Any

import numpy as np
from scipy import special

from ..._compile import helper, kernel, unrolled_kernel
from ..._types import Array

# Taylor coefficients of sin(x) / x in x², highest power first: exact to rounding for |x| ≤ π/2.
_SINE_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))
# Taylor coefficients of expm1(x) / x, highest power first: exact to rounding for |x| ≤ 1/6.
_EXPM1_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(11, 0, -1))


@helper
def _evaluate_polynomial(coefficients: Any, x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@helper
def _compute_sine(angle: float) -> float:
    return _evaluate_polynomial(_SINE_COEFFICIENTS, angle * angle) * angle


@unrolled_kernel
def _apply_negative_expm1(values: Array) -> None:
    """Replace each of the nonnegative ``values`` with expm1(-value), in place."""
    # Scaling and squaring from x / 256, which vectorizes, unlike a call to libm.
    for i in range(len(values)):
        x = (40.0 if values[i] > 40.0 else values[i]) / -256
        change = x * _evaluate_polynomial(_EXPM1_COEFFICIENTS, x)
        for _ in range(8):
            change = change * change + 2 * change
        values[i] = change


def compute_decay_minus_one(time_steps: Array, timescale: Any) -> Array:
    """Return exp(-time_steps / timescale) - 1, to full precision for short time steps."""
    out = time_steps * (1 / timescale)
    if np.size(out) < 256:
        return np.expm1(-out)
    _apply_negative_expm1(out.ravel("K"))
    return out


@unrolled_kernel
def _fill_harmonics(times: Array, period: float, buffer: Array, out: Array) -> None:
    first_cos = buffer[0]
    first_sin = buffer[1]
    for start in range(0, len(times), len(first_cos)):
        chunk = times[start : start + len(first_cos)]
        # This loop vectorizes, unlike one that calls libm's sine.
        for row in range(len(chunk)):
            phase = chunk[row] / period
            phase -= np.rint(phase)
            cosine_phase = 0.25 - abs(phase)
            first_cos[row] = _compute_sine(2 * math.pi * cosine_phase)
            first_sin[row] = math.copysign(
                _compute_sine(2 * math.pi * (0.25 - abs(cosine_phase))), phase
            )
        for row in range(len(chunk)):
            cos = first_cos[row]
            sin = first_sin[row]
            out_row = out[start + row]
            for k in range(len(out_row) // 2):
                out_row[2 * k] = cos
                out_row[2 * k + 1] = sin
                cos, sin = (
                    cos * first_cos[row] - sin * first_sin[row],
                    sin * first_cos[row] + cos * first_sin[row],
                )


def fill_harmonics(times: Array, period: float, out: Array) -> None:
    """Write cos(2πkt/period) and sin(2πkt/period) into columns 2k - 2 and 2k - 1 of ``out``."""
    _fill_harmonics(times, float(period), np.empty((2, 256)), out)


@kernel
def _fill_poisson_tail(count: int, rates: Array, zero_probabilities: Array, out: Array) -> None:
    for i in range(len(rates)):
        rate = rates[i]
        term = zero_probabilities[i]
        lower_tail = 0.0
        for k in range(1, count + 1):
            lower_tail += term
            term *= rate / k
        upper_tail = 0.0
        k = count
        while lower_tail > 0.99 and term > 1e-17 * upper_tail:
            upper_tail = upper_tail + term
            k = k + 1
            term *= rate / k
        out[i] = upper_tail if lower_tail > 0.99 else 1.0 - lower_tail


def compute_poisson_tail(count: int, rates: Array, zero_probabilities: Array) -> Array:
    """Return P(Poisson(rate) ≥ count), given exp(-rate), to full precision for small rates."""
    if not isinstance(rates, np.ndarray):  # a scalar, which may be symbolic
        return special.gammainc(count, rates)
    out = np.empty(rates.shape)
    _fill_poisson_tail(count, rates.ravel(), zero_probabilities.ravel(), out.ravel())
    return out
