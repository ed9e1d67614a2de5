"""Detection of dominant periods in irregularly spaced data."""

import numpy as np
lazy from scipy import ndimage, signal

from .._types import Array

# The padded periodogram is oversampled, so more values than this do not improve a local median.
_MAX_MEDIAN_SAMPLES = 1024
# The number of latest observations that refine a peak's frequency.
_MAX_REFINEMENT_ROWS = 50_000
# Times closer than this fraction of the span are ties. As steps they would raise the Nyquist
# frequency far above what the other times resolve.
_TIE_FRACTION = 1e-9


def _compute_median(values: Array) -> float:
    """Return the median of at most `_MAX_MEDIAN_SAMPLES` evenly spaced ``values``."""
    ordered = np.sort(values[:: 1 + len(values) // _MAX_MEDIAN_SAMPLES])
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _compute_lomb_scargle(times: Array, values: Array, centers: Array, offsets: Array) -> Array:
    """Return the Lomb-Scargle power, up to a constant factor, at ``centers[:, None] + offsets``.

    Each phasor is the product of a center's and an offset's, so that the sums are matrix products.
    """
    center_phasors = np.exp(2j * np.pi * np.outer(centers, times))
    offset_phasors = np.exp(2j * np.pi * np.outer(times, offsets))
    projection = (center_phasors * values) @ offset_phasors
    imbalance = center_phasors**2 @ offset_phasors**2 / len(times)
    # The time shift that makes the sine and the cosine orthogonal.
    projection *= np.exp(-0.5j * np.angle(imbalance))
    sine_norm = np.maximum(1 - np.abs(imbalance), np.finfo(float).eps)
    return projection.real**2 / (1 + np.abs(imbalance)) + projection.imag**2 / sine_norm


def find_dominant_periods(times: Array, values: Array, count: int) -> list[tuple[float, float]]:
    """Return up to ``count`` pairs of (period, power relative to background), strongest first.

    An FFT of the binned data finds the peaks, and the Lomb-Scargle periodogram refines each
    frequency.
    """
    times = times - times[0]
    span = times[-1]
    time_steps = np.diff(times)
    time_steps = time_steps[time_steps > _TIE_FRACTION * span]
    if len(time_steps) < 6:
        return []
    time_step = np.median(time_steps)
    values = values - np.polynomial.Polynomial.fit(times, values, 1)(times)
    if not values.any():
        return []
    values /= np.abs(values).max()
    bin_width = max(time_step / 2, span / 2**20)
    taper = signal.windows.tukey(int(span / bin_width) + 2, 0.2)
    binned = np.bincount(np.rint(times / bin_width).astype(int), values, len(taper)) * taper
    power = np.abs(np.fft.rfft(binned, 4 * len(binned))) ** 2
    frequency = np.fft.rfftfreq(4 * len(binned), bin_width)
    is_in_band = (frequency >= 1.5 / span) & (frequency <= 0.5 / time_step)
    power = power[is_in_band]
    frequency = frequency[is_in_band]
    if len(power) < 3:
        return []
    # Low-frequency variation makes the background fall with frequency, so compare each peak with a
    # local median.
    edges = np.unique(np.geomspace(1, len(power) + 1, 400).astype(int)) - 1
    background = np.array(
        [_compute_median(power[max(0, edge // 2 - 8) : 2 * edge + 24]) for edge in edges.tolist()]
    )
    relative_power = power / np.interp(np.arange(len(power)), edges, background + 1e-300)
    peaks = np.flatnonzero(power == ndimage.maximum_filter1d(power, 17))
    # Among peaks equally far above the background, prefer the one with more power.
    score = np.log(relative_power[peaks] + 1e-300) + np.log(power[peaks] + 1e-300) / 2
    peaks = peaks[np.argsort(-score)[:count]]
    offsets = np.linspace(-0.25, 0.25, 21) / span
    recent = slice(-_MAX_REFINEMENT_ROWS, None)
    fine_power = _compute_lomb_scargle(times[recent], values[recent], frequency[peaks], offsets)
    periods = 1 / (frequency[peaks] + offsets[fine_power.argmax(axis=1)])
    return list(zip(periods.tolist(), relative_power[peaks].tolist(), strict=True))
