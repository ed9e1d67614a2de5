"""Tabulated observation log densities, and their integrals against a Gaussian signal.

Families are NumPy code, which a compiled filter cannot call. Each observation's log density is
therefore tabulated in the signal, with two derivatives, and evaluated by quintic Hermite
interpolation. The nodes are sinh-spaced, in units of the density's width about its peak.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._compile import ZERO, helper, kernel, routine
from ..._types import Array

# Both grids span ±2,000 widths. The log density's interpolation error is about 1e-5 with `NODES`,
# and 1e-9 with `FINE_NODES`.
NODES, FINE_NODES = (np.sinh(np.linspace(-8.4, 8.4, count)) for count in (49, 241))
# Row indices of a table.
VALUE, DERIVATIVE, SECOND_DERIVATIVE, NODE = range(4)
# Log densities are clipped below at this value, which only needs to be negligible.
LOG_DENSITY_FLOOR = -1e9

# If the Gaussian is wide relative to the density's features, the integrand has two scales, and
# Gauss-Legendre panels cover both.
LEGENDRE, LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(6)
SIGNAL_EDGES = np.array([-7.0, -4, -2, 0, 2, 4, 7])
FEATURE_EDGES = np.array([-30.0, -12, -5.5, -2.5, 0, 2.5, 5.5, 12, 30])
# Otherwise use the trapezoid rule: its maximum step as a fraction of the resolution, and its
# maximum number of steps on each side.
_MAX_RELATIVE_STEP = 0.5
_MAX_STEPS = 40
# The trapezoid rule stops where the log integrand is this far below its peak: a ratio of 2e-9.
_LOG_CUTOFF = -20.0


class TabulatedObservations(NamedTuple):
    """Observations (batch, rows) for compiled filters. Rows with NaN ``noise`` use a table."""

    y: Array  # on the Gaussian scale, or the center of the table
    noise: Array
    unscaled_noise: Array  # the part of ``noise`` that volatility does not scale
    table_index: Array  # index into the arrays below, or -1
    width: Array
    resolution: Array  # in widths
    is_density: Array  # 0 if censored: a probability needs no Jacobian for a noise scale
    tables: Array


@helper
def interpolate_table(table: Array, x: float, low: int) -> tuple[float, float, float, int]:
    """Return the log density at ``x``, its two derivatives, and the index of the node below ``x``.

    The linear search for that node starts at index ``low``.
    """
    last = table.shape[1] - 1
    if not table[NODE, 0] < x < table[NODE, last]:
        end = 0 if x < 0 else last
        value = table[VALUE, end]
        derivative = table[DERIVATIVE, end]
        edge = table[NODE, end]
        if table[SECOND_DERIVATIVE, end] > 0.0:  # heavy tail: extrapolate as a power law
            return value + derivative * edge * math.log(x / edge), derivative * edge / x, 0.0, low
        return value + derivative * (x - edge), derivative, 0.0, low
    while table[NODE, low] > x:
        low -= 1
    while table[NODE, low + 1] <= x:
        low += 1
    high = low + 1
    h = table[NODE, high] - table[NODE, low]
    start_value = table[VALUE, low]
    t = (x - table[NODE, low]) / h
    value_change = table[VALUE, high] - start_value
    s0 = h * table[DERIVATIVE, low]
    s1 = h * table[DERIVATIVE, high]
    c0 = h * h * table[SECOND_DERIVATIVE, low]
    c1 = h * h * table[SECOND_DERIVATIVE, high]
    if (
        min(start_value, table[VALUE, high]) <= LOG_DENSITY_FLOOR
        or abs(c0 - c1) > 10 * abs(value_change) + 20
    ):
        return (
            start_value + t * value_change,
            value_change / h,
            0.0,
            low,
        )  # too steep for a polynomial
    a = 10 * value_change - 6 * s0 - 4 * s1 - 1.5 * c0 + 0.5 * c1
    b = -15 * value_change + 8 * s0 + 7 * s1 + 1.5 * c0 - c1
    c = 6 * value_change - 3 * s0 - 3 * s1 - 0.5 * c0 + 0.5 * c1
    return (
        start_value + t * (s0 + t * (c0 / 2 + t * (a + t * (b + t * c)))),
        (s0 + t * (c0 + t * (3 * a + t * (4 * b + t * 5 * c)))) / h,
        (c0 + t * (6 * a + t * (12 * b + t * 20 * c))) / (h * h),
        low,
    )


@helper
def _evaluate_log_integrand(
    table: Array, x: float, mean: float, variance: float, low: int
) -> tuple[float, int]:
    value, _, _, low = interpolate_table(table, x, low)
    return value - (x - mean) ** 2 * (0.5 / variance), low


@routine
def _integrate_trapezoid(
    table: Array,
    mean: float,
    variance: float,
    peak: float,
    step: float,
    log_scale: float,
    start_node: int,
) -> tuple[float, float, float]:
    """Return the mass and two moments about ``peak``; all 0 if `_MAX_STEPS` is exceeded."""
    mass = first_moment = second_moment = 0.0
    # Under a heavy tail there may be a second mode, at the mean or at the observation.
    left = right = peak
    for candidate_mode in (mean, 0.0):
        if (
            _evaluate_log_integrand(table, candidate_mode, mean, variance, start_node)[0]
            - log_scale
            > _LOG_CUTOFF
        ):
            left = min(left, candidate_mode)
            right = max(right, candidate_mode)
    for side in (1, -1):
        low = start_node
        count = 0 if side > 0 else 1
        while True:
            offset = side * count * step
            log_integrand, low = _evaluate_log_integrand(table, peak + offset, mean, variance, low)
            if log_integrand - log_scale < _LOG_CUTOFF and not left <= peak + offset <= right:
                break
            if count > _MAX_STEPS:
                return 0.0, 0.0, 0.0
            term = step * math.exp(min(log_integrand - log_scale, 500.0))
            count = count + 1
            mass = mass + term
            first_moment = first_moment + term * offset
            second_moment = second_moment + term * offset**2
    return mass, first_moment, second_moment


@routine
def _integrate_panels(
    table: Array,
    mean: float,
    variance: float,
    peak: float,
    width: float,
    log_scale: float,
    low: int,
) -> tuple[float, float, float]:
    """Return the mass and two moments about ``peak``, by Gauss-Legendre panels."""
    mass = first_moment = second_moment = 0.0
    i = 0
    j = 0
    sd = math.sqrt(variance)
    left = 0.0
    # The coarse panels resolve a peak near the mean, so center the fine ones on the observation.
    middle, width = (-peak, 1.0) if abs(peak - mean) < sd and sd > 1.0 else (0.0, width)
    for edge in range(len(SIGNAL_EDGES) + len(FEATURE_EDGES)):
        coarse_edge = mean - peak + sd * SIGNAL_EDGES[i] if i < len(SIGNAL_EDGES) else math.inf
        fine_edge = middle + width * FEATURE_EDGES[j] if j < len(FEATURE_EDGES) else math.inf
        right, i, j = (coarse_edge, i + 1, j) if coarse_edge < fine_edge else (fine_edge, i, j + 1)
        half_width = (right - left) / 2
        for node in range(len(LEGENDRE) if edge else 0):
            offset = left + half_width * (1 + LEGENDRE[node])
            log_integrand, low = _evaluate_log_integrand(table, peak + offset, mean, variance, low)
            term = (
                half_width
                * LEGENDRE_WEIGHTS[node]
                * math.exp(min(log_integrand - log_scale, 500.0))
            )
            mass = mass + term
            first_moment = first_moment + term * offset
            second_moment = second_moment + term * offset**2
        left = right
    return mass, first_moment, second_moment


@routine
def _integrate_table(
    table: Array, resolution: float, mean: float, variance: float
) -> tuple[float, float, float]:
    """Return log Z and its first and negated second derivatives in ``mean``, in the table's units.

    Z is the integral of the tabulated density against N(``mean``, ``variance``). ``resolution`` is
    the length over which the density is smooth.
    """
    # The variance floor lets a deterministic signal use the same formulas.
    variance = max(variance, 1e-8, 1e-20 * mean * mean)
    peak = mean / (1 + variance)
    precision = 1.0
    # Under a heavy tail, an outlying observation leaves the mode at the mean.
    log_integrand_at_mean, low = _evaluate_log_integrand(
        table, mean, mean, variance, table.shape[1] // 2
    )
    if log_integrand_at_mean > _evaluate_log_integrand(table, peak, mean, variance, low)[0]:
        peak = mean
    for _ in range(12):
        _, derivative, second_derivative, low = interpolate_table(table, peak, low)
        precision = abs(second_derivative) + 1 / variance
        step = (derivative - (peak - mean) / variance) / precision
        peak += min(max(step, -3 * resolution), 3 * resolution)
        if step * step * precision < 1e-2:
            break
    width = min(precision**-0.5, resolution)
    step = _MAX_RELATIVE_STEP * resolution
    log_scale = max(
        _evaluate_log_integrand(table, peak, mean, variance, low)[0], log_integrand_at_mean
    )
    # About 0.9 × width if that is the smaller step, which integrates a Gaussian to 1e-10.
    step = 1 / math.sqrt(1.2 * precision + 1 / step**2)
    mass, first_moment, second_moment = _integrate_trapezoid(
        table, mean, variance, peak, step, log_scale, low
    )
    if mass == 0.0:
        mass, first_moment, second_moment = _integrate_panels(
            table, mean, variance, peak, width, log_scale, low
        )
    shift = first_moment / mass
    # If the observation would increase the signal's variance, match only the mean.
    variance_reduction = max(1 - (second_moment / mass - shift * shift) / variance, 0.0)
    log_mass = log_scale + math.log(mass) - math.log(2 * math.pi * variance) / 2
    return log_mass, (peak - mean + shift) / variance, variance_reduction / variance


@kernel
def integrate_table(
    table: Array, resolution: float, mean: float, variance: float
) -> tuple[float, float, float]:
    """Return `_integrate_table`, for callers in Python."""
    return _integrate_table(table, resolution, mean, variance)


@routine
def integrate_observation(
    observations: TabulatedObservations,
    batch_index: int,
    row: int,
    signal: float,
    variance: float,
    noise_scale: float,
) -> tuple[float, float, float]:
    """Return a row's log predictive density, and its first and negated second derivatives.

    The signal is N(``signal``, ``variance``), and ``noise_scale`` multiplies the observation
    noise's sd.
    """
    error = observations.y[batch_index, row] - signal
    noise = observations.noise[batch_index, row]
    if math.isnan(error):
        return 0.0, 0.0, 0.0
    if not math.isnan(noise):
        unscaled_noise = observations.unscaled_noise[batch_index, row]
        total_variance = max(
            variance + unscaled_noise + (noise - unscaled_noise) * noise_scale * noise_scale, 1e-300
        )
        return (
            -(error * error / total_variance + math.log(2 * math.pi * total_variance)) / 2,
            error / total_variance,
            1 / total_variance,
        )
    table_index = observations.table_index[batch_index, row]
    unit = observations.width[table_index] * noise_scale
    table = observations.tables[table_index]
    log_mass, derivative, precision = _integrate_table(
        table, observations.resolution[table_index], -error / unit, variance / unit**2
    )
    return (
        log_mass - observations.is_density[table_index] * math.log(noise_scale),
        derivative / unit,
        precision / unit**2,
    )


@kernel
def solve_tail_mean(
    table: Array, resolution: float, variance: float, probability: float, side: int
) -> float:
    """Return the signal mean at which the tail on ``side`` has ``probability``, by Newton's method.

    ``table`` holds the log probability of that tail.
    """
    total_sd = math.sqrt(variance + resolution**2)
    target_log_probability = math.log(probability)
    mean = -side * total_sd * math.sqrt(max(-2 * target_log_probability - 1.4, 0.0))
    # bracket for side × mean, in which the probability rises
    low = -math.inf
    high = math.inf
    for _ in range(200):
        log_mass, derivative, _ = _integrate_table(table, resolution, mean, variance)
        low, high = (side * mean, high) if log_mass < target_log_probability else (low, side * mean)
        step = (target_log_probability - log_mass) / derivative
        if abs(step) < 1e-6 * total_sd:
            return mean + step
        mean += step
        if not low < side * mean < high:
            mean = side * (low + high) / 2
    return mean


@kernel
def solve_tail_means(
    table: Array, resolution: float, variances: Array, probability: float, side: int, out: Array
) -> None:
    """Set ``out`` to `solve_tail_mean` for each of ``variances``."""
    for row in range(len(out)):
        out[row] = solve_tail_mean(table, resolution, variances[row], probability, side)


@kernel
def compute_log_densities(
    observations: TabulatedObservations, means: Array, variances: Array, out: Array
) -> None:
    """Set ``out`` to each row's log density under N(``means``, ``variances``), for one series."""
    for row in range(len(out)):
        out[row] = integrate_observation(observations, ZERO, row, means[row], variances[row], 1.0)[
            0
        ]
