"""Detection of seasonal periods and of the number of harmonics that each needs."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..._types import Array
from ...model.durations import Days
from ..spectrum import find_dominant_periods

_CALENDAR_PERIODS = Days("1D"), Days("7D"), Days("year")
_MAX_HARMONICS = 84
# Few annual cycles are observed, and `Calendar` models single-day effects better.
_MAX_ANNUAL_HARMONICS = 13
# Omitted harmonics may total this fraction of the residual variance.
_NEGLIGIBLE_VARIANCE_FRACTION = 0.04
# Minimum gain in log score per cycle that justifies the cost of a harmonic.
_HARMONIC_PENALTY = 0.08
# An additional non-calendar season must explain this fraction of the residual variance.
_MIN_EXPLAINED_FRACTION = 0.3
# Thresholds on `Season.evidence`, which is a negative log p-value.
LIKELY_EVIDENCE = 7.0
CERTAIN_EVIDENCE = 12.0
# Periods within this relative distance are treated as equal.
_PERIOD_TOLERANCE = 0.1
# Log p-value below which the noise is seasonal. It is strict because such a leaf slows the fit.
_NOISE_LOG_P_THRESHOLD = -12.0


class Season(NamedTuple):
    """A period, its harmonic count, and the negative log p-value of its presence."""

    period: float
    harmonics: int
    evidence: float
    without: float | None = None  # a shorter period whose harmonics this season excludes


class _HarmonicStatistics(NamedTuple):
    """Per-harmonic statistics; ``power`` is the bias-corrected explained variance."""

    power: Array
    null_sd: Array  # sd of the power under the null hypothesis
    log_p_value: Array
    gain: Array  # gain in log score per cycle
    fitted_values: Array  # the sum of the significant harmonics at each row
    residual_variance: float  # after subtracting `fitted_values`


def _subtract_moving_mean(times: Array, values: Array, width: float) -> Array:
    """Subtract the moving mean over ``width``, which preserves a season of that period."""
    starts = np.clip(times - width / 2, times[0], max(times[0], times[-1] - width))
    low = np.searchsorted(times, starts)
    high = np.searchsorted(times, starts + width * (1 - 1e-3))
    totals = np.r_[0.0, np.cumsum(values)]
    return values - (totals[high] - totals[low]) / np.maximum(high - low, 1)


def _test_harmonics(
    times: Array, values: Array, period: float, harmonic_count: int
) -> _HarmonicStatistics:
    """F-test each harmonic against its between-cycle variance, which allows colored noise."""
    values = _subtract_moving_mean(times, values, period)
    cycle = np.unique((times - times[0]) // period, return_inverse=True)[1]
    cycle_sizes = np.bincount(cycle)
    fundamental = np.exp(2j * np.pi * (times % period) / period)
    wave = np.ones(len(times), complex)
    fitted_values = np.zeros(len(times))
    power, null_sd, log_p_value, gain = np.zeros((4, harmonic_count))
    cycle_count = len(cycle_sizes)
    for k in range(harmonic_count):
        wave *= fundamental
        product = (values - fitted_values) * wave.conj()
        sums = np.bincount(cycle, product.real) + 1j * np.bincount(cycle, product.imag)
        mean = sums.sum() / len(times)
        variance_of_mean = (
            (np.abs(sums - mean * cycle_sizes) ** 2).sum()
            * cycle_count
            / max(cycle_count - 1, 1)
            / len(times) ** 2
        )
        power[k] = 2 * (abs(mean) ** 2 - variance_of_mean)
        null_sd[k] = 2 * variance_of_mean
        log_p_value[k] = np.log(
            special.fdtrc(2, 2 * cycle_count - 2, abs(mean) ** 2 / (variance_of_mean + 1e-300))
            + 1e-300
        )
        if power[k] > null_sd[k]:
            gain[k] = np.log1p(power[k] / (2 * variance_of_mean * cycle_count + 1e-300)) * (
                log_p_value[k] < -5
            )
            fitted_values += 2 * (mean * wave).real / (1 + abs((wave * wave).mean()))
    return _HarmonicStatistics(
        power, null_sd, log_p_value, gain, fitted_values, float((values - fitted_values).var())
    )


def _is_remainder_significant(statistics: _HarmonicStatistics, first: int) -> bool:
    """Return whether the harmonics from ``first`` on are jointly large and significant."""
    return bool(
        statistics.power[first:].sum()
        > _NEGLIGIBLE_VARIANCE_FRACTION * statistics.residual_variance
        + 3 * np.linalg.norm(statistics.null_sd[first:])
    )


def _select_harmonic_count(statistics: _HarmonicStatistics) -> int:
    """Return the smallest count that omits neither much variance nor much log score."""
    count_by_variance = next(
        (k for k in range(len(statistics.power)) if not _is_remainder_significant(statistics, k)),
        len(statistics.power),
    )
    return max(
        count_by_variance, int(np.cumsum(np.r_[0.0, statistics.gain - _HARMONIC_PENALTY]).argmax())
    )


def _count_resolvable_harmonics(period: float, time_step: float) -> int:
    """Return the harmonic count below Nyquist; monthly data are uneven enough to include it."""
    rows_per_period = period / time_step
    is_monthly = isinstance(period, Days) and period > 300 and time_step > 27
    return min(
        _MAX_ANNUAL_HARMONICS if period == _CALENDAR_PERIODS[-1] else _MAX_HARMONICS,
        round(rows_per_period) // 2 if is_monthly else math.ceil(rows_per_period / 2 - 0.05) - 1,
    )


def _detect_noncalendar_period(
    times: Array, values: Array, time_step: float, detected_periods: list[float], in_days: bool
) -> Any:
    """Return the strongest other period, rounded to whole time steps if possible, or None."""
    span = times[-1] - times[0]
    peaks = [
        period
        for period, excess in find_dominant_periods(times, values, 6)
        if excess > 2 * math.log(len(times)) + 12 and period < span / 3
        if not any(_is_near_multiple(other, period, span) for other in detected_periods)
        # In monthly data, so short a cycle is the trading-day effect, which `Calendar` models.
        if not (in_days and time_step > 27 and period < 3.5 * time_step)
        # A slowly varying season has sidebands near its own peaks.
        if not any(
            abs(k * period / other - 1) < _PERIOD_TOLERANCE
            for other in detected_periods
            for k in (1, 2, 3)
        )
    ]
    if not peaks:
        return None
    # The strongest peak may be a harmonic, but only of a period that is also a peak.
    period = max(
        other
        for other in peaks
        if _is_near_multiple(other, peaks[0], span) and other < 4.5 * peaks[0]
    )
    period = peaks[0] * round(period / peaks[0])
    rounded_period = float(f"{round(period / time_step) * time_step:.10g}")
    period = (
        rounded_period
        if abs(1 / rounded_period - 1 / period) < 0.1 / span
        else float(f"{period:.6g}")
    )
    return Days(period) if in_days else period


def _is_near_multiple(long: float, short: float, span: float) -> bool:
    harmonic = round(long / short)
    return harmonic >= 1 and abs(harmonic / long - 1 / short) < max(1.5 / span, 0.03 / long)


def find_seasons(times: Array, values: Array, *, in_days: bool) -> tuple[list[Season], Array]:
    """Return seasons with disjoint harmonics, and their fitted sum, for sorted ``times``."""
    time_steps = np.diff(times)
    if np.count_nonzero(time_steps > 0) < 7:
        return [], 0 * values
    time_step = float(np.median(time_steps[time_steps > 0]))
    span = times[-1] - times[0]
    seasons: list[Season] = []
    tested_periods: list[float] = []
    original_values = values
    periods: list[Any] = [*(_CALENDAR_PERIODS if in_days else ()), None, None]
    for period in periods:
        period = period or _detect_noncalendar_period(
            times, values, time_step, [earlier.period for earlier in seasons], in_days
        )
        if (
            period is None
            or period in tested_periods
            or (max_harmonics := _count_resolvable_harmonics(period, time_step)) < 1
        ):
            continue
        tested_periods.append(period)
        if span + time_step < 1.95 * period:
            continue
        statistics = _test_harmonics(times, values, period, max_harmonics)
        evidence = -np.min(statistics.log_p_value + np.log(np.arange(1, max_harmonics + 1) ** 2))
        harmonic_count = _select_harmonic_count(statistics)
        if max_harmonics <= 6:  # cheap, and shrinkage suppresses unneeded harmonics
            harmonic_count = max_harmonics
            evidence = max(evidence, 3.0)
        if evidence < 3.0 or not harmonic_count:
            continue
        # Amplitude modulation of a season leaves weak peaks at other periods.
        if (
            seasons
            and period not in _CALENDAR_PERIODS
            and statistics.power.sum() < _MIN_EXPLAINED_FRACTION * statistics.residual_variance
        ):
            continue
        season = Season(period, min(max_harmonics, max(harmonic_count, 2)), evidence)
        seasons = _merge_season(seasons, season, statistics, span)
        values = values - statistics.fitted_values
    return sorted(seasons), original_values - values


def detect_noise_season(times: Array, adjusted: Array, *, in_days: bool) -> Season | None:
    """Return a daily or weekly season of the noise magnitude, or None if not significant."""
    time_steps = np.diff(times)
    for period in _CALENDAR_PERIODS[:2] if in_days and time_steps.any() else ():
        harmonic_count = min(
            _count_resolvable_harmonics(period, float(np.median(time_steps[time_steps > 0]))), 5
        )
        if harmonic_count > 0 and times[-1] - times[0] > 8 * period:
            has_previous_cycle = times >= times[0] + period
            absolute_errors = np.abs(adjusted - np.interp(times - period, times, adjusted))[
                has_previous_cycle
            ]
            statistics = _test_harmonics(
                times[has_previous_cycle],
                np.searchsorted(np.sort(absolute_errors), absolute_errors) * 1.0,
                period,
                harmonic_count,
            )
            if statistics.log_p_value.min() < _NOISE_LOG_P_THRESHOLD:
                return Season(period, harmonic_count, CERTAIN_EVIDENCE)
    return None


def _merge_season(
    seasons: list[Season], new: Season, statistics: _HarmonicStatistics, span: float
) -> list[Season]:
    """Add ``new`` to ``seasons``, excluding harmonics that it shares with an existing season."""
    for old in seasons:
        ratio = new.period / old.period
        if ratio < 1:
            if any(
                _is_near_multiple(old.period, new.period / k, span)
                for k in range(1, new.harmonics + 1)
            ):
                return seasons
        elif new.harmonics >= round(ratio):
            unshared_count = round(ratio) - 1
            is_integer_ratio = abs(ratio - round(ratio)) < 1e-6
            has_high_harmonics = _is_remainder_significant(statistics, unshared_count)
            if is_integer_ratio and span > 3 * new.period and has_high_harmonics:
                # The short season varies over the long one, as daily profiles do at weekends.
                harmonic_count = min(
                    _MAX_HARMONICS, max(new.harmonics, old.harmonics * round(ratio))
                )
                return [
                    *seasons,
                    Season(new.period, harmonic_count, CERTAIN_EVIDENCE, without=old.period),
                ]
            new = new._replace(harmonics=unshared_count)
        if new.evidence > CERTAIN_EVIDENCE and ratio == 7 and span > 3 * new.period:
            # Even a weak weekly effect usually depends on the hour of the day.
            harmonic_count = 7 * min(old.harmonics, 4)
            return [
                *seasons,
                Season(new.period, harmonic_count, CERTAIN_EVIDENCE, without=old.period),
            ]
        if ratio > 100:
            # With so short a season present, the short-term leaves model the fine detail more
            # cheaply.
            new = new._replace(harmonics=min(new.harmonics, 4))
    return [*seasons, new] if new.harmonics else seasons
