"""Features of one series that are computed before any model is fitted."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._types import Array
from ...data.time_points import TimePoints
from .seasons import Season, detect_noise_season, find_seasons

# Only this many of the most recent observations are analyzed.
_MAX_ROWS = 20_000
# In multiples of the 90th percentile absolute difference: the threshold for a level shift or a
# final outlier, and for an outlier anywhere.
_SHIFT_THRESHOLD = 5.0
_SPIKE_THRESHOLD = 12.0
# Above this fraction, observations at the minimum are a separate regime, such as closed days.
MIN_FLOOR_FRACTION = 0.08
# Length of the median filter that distinguishes level shifts from spikes.
_MEDIAN_WINDOW = 5
# Values are clipped to these quantiles, so that rare outliers do not hide a season.
_WINSORIZING_QUANTILES = 0.004, 0.996
# In this many final differences, the median filter cannot tell a level shift from a spike.
_FINAL_DIFFERENCE_COUNT = 3
# Exponential extrapolation is costly if wrong, so it needs a clear fit: the ratio of the linear to
# the exponential fit's absolute error, and of the log growth to the log residuals' sd.
_MIN_ERROR_RATIO = 1.5
_MIN_GROWTH_TO_NOISE_RATIO = 10


class SeriesFeatures(NamedTuple):
    """One series sorted by local time, with its median time step and detected seasons."""

    times: Array
    values: Array  # variance-stabilized
    time_step: float
    seasons: list[Season]
    adjusted: Array  # seasonally adjusted values
    noise_season: Season | None

    @classmethod
    def from_series(cls, rows: TimePoints, values: Array, *, in_days: bool) -> SeriesFeatures:
        """Sort the most recent observations and detect their seasons."""
        order = np.argsort(rows.local_times, kind="stable")[-_MAX_ROWS:]
        times = rows.local_times[order]
        values = values[order]
        time_steps = np.diff(times)
        winsorized = np.clip(values, *np.quantile(values, _WINSORIZING_QUANTILES, method="nearest"))
        seasons, pattern = find_seasons(times, winsorized, in_days=in_days)
        time_step = float(np.median(time_steps[time_steps > 0])) if time_steps.any() else 1.0
        noise_season = detect_noise_season(times, values - pattern, in_days=in_days)
        return cls(times, values, time_step, seasons, values - pattern, noise_season)

    @property
    def span(self) -> float:
        """The time covered by the observations, including one final time step."""
        return float(np.ptp(self.times)) + self.time_step

    @property
    def has_floor_mass(self) -> bool:
        """Whether many values equal the minimum, which the family, not volatility, should model."""
        return bool(np.mean(self.values == self.values.min()) > MIN_FLOOR_FRACTION)

    def has_jumps(self, margin: float = 1.0) -> bool:
        """Return whether there is a level shift or an outlier; ``margin`` scales the thresholds."""
        differences = np.abs(np.diff(self.adjusted))
        if len(differences) < 6 or not differences.any():
            return False
        typical_difference = np.quantile(differences, 0.9, method="lower") or differences.mean()
        typical_difference *= margin
        level = ndimage.median_filter(self.adjusted, _MEDIAN_WINDOW, mode="mirror")
        # Normalize differences across long time steps as for a random walk.
        differences /= np.sqrt(np.maximum(np.diff(self.times) / self.time_step, 1.0))
        level_shifts = np.minimum(np.abs(np.diff(level)), differences)
        max_shift = max(level_shifts.max(), differences[-_FINAL_DIFFERENCE_COUNT:].max())
        return bool(
            max_shift > _SHIFT_THRESHOLD * typical_difference
            or differences.max() > _SPIKE_THRESHOLD * typical_difference
        )


def estimate_levels_and_errors(y: Array, period: int) -> tuple[Array, Array]:
    """Return local means of ``y`` and its absolute second or seasonal-and-first differences.

    The differences remove a linear trend and a season of ``period`` rows, and so measure the noise
    at each local mean.
    """
    if period < 2 or len(y) < 2 * period + 2:
        return (y[2:] + y[1:-1] + y[:-2]) / 3, np.abs(np.diff(y, 2))
    sums = y[period:] + y[:-period]
    changes = y[period:] - y[:-period]
    return (sums[1:] + sums[:-1]) / 4, np.abs(np.diff(changes))


def is_growth_exponential(times: Array, y: Array) -> bool:
    """Return whether ``y`` grows by over a factor of e, exponentially rather than linearly.

    Only the last three quarters of the observations are tested.
    """
    times = times[len(y) // 4 :]
    y = y[len(y) // 4 :]
    if len(y) < 6 or y.min() <= 0 or not np.ptp(times):
        return False
    line, log_line = (np.polynomial.Polynomial.fit(times, v, 1)(times) for v in (y, np.log(y)))
    log_growth = log_line[-1] - log_line[0]
    residuals = np.log(y) - log_line
    fits_better = np.abs(y - np.exp(log_line)).sum() < np.abs(y - line).sum() / _MIN_ERROR_RATIO
    return bool(
        log_growth > 1 and residuals.std() < log_growth / _MIN_GROWTH_TO_NOISE_RATIO and fits_better
    )
