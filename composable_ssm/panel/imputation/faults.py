"""Detection of sensor faults: steps, drifts, spikes and stuck values.

Each sensor is robustly regressed on its neighbors. A fault appears in the residuals of every
sensor, but most strongly in its own, so the strongest fault is repaired first and the regressions
are repeated.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from ..._types import Array
from ...data.ranges import looks_like_code
from .regression import NeighborRegression, regress_on_neighbors

# In residual scales: the CUSUM allowance (half the target shift), and the minimum median shift.
_CUSUM_ALLOWANCE = 1.5
_MIN_SHIFT = 2.1
# Minimum observation counts of a step or drift, and of a stuck run.
_MIN_SHIFT_LENGTH = 6
_MIN_STUCK_LENGTH = 5
# CUSUM decision threshold, in units of the residuals' autocorrelation time.
_CUSUM_THRESHOLD = 3.5
# A run of equal values is stuck if its probability anywhere in the series is below this.
_STUCK_P_VALUE = 1e-4
# A spike exceeds these multiples of the high-pass residuals' sd and of the residual scale.
_SPIKE_LOCAL_THRESHOLD = 4.5
_SPIKE_GLOBAL_THRESHOLD = 2.0
# Minimum peak of a short burst, in residual scales.
_BURST_THRESHOLD = 15.0
# Sensors whose mode exceeds this fraction of their values have no meaningful residual scale.
_MAX_MODE_FRACTION = 0.4
# Maximum number of steps and drifts, per series in the group.
_MAX_SHIFTS_PER_SERIES = 4
# A sensor is tested only with this many observations per regressor.
_MIN_ROWS_PER_REGRESSOR = 3
# A value is a limit of a sensor's range if at most this fraction of values (spikes) exceed it.
_MAX_FRACTION_BEYOND_LIMIT = 0.01
# In ranges of the other observations: a constant that is farther from them is no physical limit.
_MAX_LIMIT_DISTANCE = 1.0


class FaultEpisode(NamedTuple):
    """A fault, from its first node to its last."""

    series_index: int
    first_node: int
    last_node: int
    kind: str
    size: float
    p_value: float


def _estimate_robust_sd(values: Array) -> float:
    return float(np.quantile(np.abs(values), 0.683)) + 1e-9


def _find_max_subarray(gains: Array) -> tuple[float, int, int]:
    """Return the largest sum of consecutive ``gains``, with its start and stop indices."""
    totals = np.cumulative_sum(gains, include_initial=True)
    stop = int((totals - np.minimum.accumulate(totals)).argmax())
    start = int(totals[: stop + 1].argmin())
    return float(totals[stop] - totals[start]), start, stop


def _estimate_autocorrelation_time(scores: Array) -> float:
    """Return the integrated autocorrelation time of the inlier ``scores``, by batch means."""
    inliers = np.where(np.abs(scores) < 2.5, scores, 0.0)
    width = max(min(48, len(scores) // 12), 1)
    means = ndimage.uniform_filter1d(inliers, width)
    return float(max(width * means.var() / (inliers.var() + 1e-12), 1.0))


def _detect_shift(
    series_index: int, regression: NeighborRegression
) -> tuple[float, FaultEpisode | None]:
    """Return the score and episode of the strongest step or drift by CUSUM, or (0, None)."""
    nodes, residuals, residual_scale, _ = regression
    scores = residuals / residual_scale
    # Penalize missing intervals, so that anomalies on either side are not merged.
    allowance = _CUSUM_ALLOWANCE + (np.diff(nodes, prepend=nodes[0] - 1) - 1) / 4
    gain, start, stop = max(
        _find_max_subarray(np.minimum(s * scores, 6.0) - allowance) for s in (1, -1)
    )
    if stop - start < _MIN_SHIFT_LENGTH:
        return 0.0, None
    autocorrelation_time = _estimate_autocorrelation_time(scores)
    segment = scores[start:stop]
    if gain < _CUSUM_THRESHOLD * (autocorrelation_time + 2):
        return 0.0, None
    if abs(np.median(segment)) < _MIN_SHIFT:
        return 0.0, None
    kind = "step"
    size = float(np.median(residuals[start:stop]))
    explained_squares = segment.sum() ** 2 / len(segment)
    length = stop - start
    # A drift starts small, so also try ramps that begin before the detected segment.
    for begin in np.unique(np.linspace(max(start - 2 * length, 0), start, 17).astype(int)):
        ramp = (nodes[begin:stop] - nodes[begin] + 1) / (nodes[stop - 1] - nodes[begin] + 1)
        if (ramp @ scores[begin:stop]) ** 2 / (ramp @ ramp) > explained_squares:
            explained_squares = (ramp @ scores[begin:stop]) ** 2 / (ramp @ ramp)
            kind = "drift"
            size = ramp @ residuals[begin:stop] / (ramp @ ramp)
            start = begin
    p_value = float(2 * special.ndtr(-np.sqrt(explained_squares / autocorrelation_time)))
    return explained_squares, FaultEpisode(
        series_index, nodes[start], nodes[stop - 1], kind, size, p_value
    )


def _detect_burst(
    series_index: int, regression: NeighborRegression
) -> tuple[float, FaultEpisode | None]:
    """Return the score and episode of a short run of gross errors, such as an error code."""
    nodes, residuals, residual_scale, _ = regression
    scores = residuals / residual_scale
    peak = scores[np.abs(scores).argmax()]
    _, start, stop = _find_max_subarray(scores / peak - 0.5)
    if abs(peak) < _BURST_THRESHOLD or not 1 < stop - start < _MIN_SHIFT_LENGTH:
        return 0.0, None
    episode = FaultEpisode(
        series_index, nodes[start], nodes[stop - 1], "step", residuals[start:stop].mean(), 0.0
    )
    return float(np.sum(scores[start:stop] ** 2)), episode


def _score_boundary_jumps(episode: FaultEpisode, y: Array) -> float:
    """Return the jumps in ``y`` at both ends of ``episode``, relative to the mean jump."""
    jumps = np.abs(y[4:] - y[:-4])
    ends = np.clip([episode.first_node - 2, episode.last_node - 1], 0, len(jumps) - 1)
    return float(jumps[ends].sum() / (jumps.mean() + 1e-12))


def _detect_stuck_runs(series_index: int, values: Array) -> list[FaultEpisode]:
    """Return runs of equal values that are improbable under a geometric run-length model."""
    nodes = np.flatnonzero(~np.isnan(values))
    y = values[nodes]
    starts = np.flatnonzero(np.r_[True, np.diff(y) != 0])
    lengths = np.diff(starts, append=len(y))
    episodes = []
    if len(starts) < _MIN_STUCK_LENGTH or lengths.max() < _MIN_STUCK_LENGTH:
        return []
    # Exclude the longest runs, which may be faults, from the run-length estimate.
    repeats = np.sort(lengths[lengths > 1] - 2)
    repeats = repeats[repeats <= 12 * (np.median(repeats) + 1)] if len(repeats) > 8 else np.zeros(1)
    repeat_probability = (repeats.sum() + 1) / (repeats.sum() + len(repeats) + 2)
    # Run lengths vary with the time of day, so conservatively halve the exponent.
    p_values = len(repeats) * repeat_probability ** ((lengths - 2) / 2)
    for run in np.flatnonzero((lengths >= _MIN_STUCK_LENGTH) & (p_values < _STUCK_P_VALUE)):
        value = y[starts[run]]
        first = starts[run]
        is_saturated = (
            value in (y.min(), y.max()) and np.sum((y[starts] == value) & (lengths > 1)) > 3
        )
        if not is_saturated:
            last = nodes[first + lengths[run] - 1]
            episodes.append(
                FaultEpisode(series_index, nodes[first + 1], last, "stuck", 0.0, p_values[run])
            )
    return episodes


def _find_limit_side(run: FaultEpisode, raw_values: Array) -> int:
    """Return 1 if a stuck `run` is at the top of its sensor's range, -1 at the bottom, else 0."""
    y = raw_values[:, run.series_index]
    value = y[run.last_node]
    others = y[~np.isnan(y) & (y != value)]
    distance = np.abs(others - value).min()
    if looks_like_code(value) or distance > _MAX_LIMIT_DISTANCE * np.ptp(others):
        return 0
    for side in (1, -1):
        if np.mean(side * others > side * value) <= _MAX_FRACTION_BEYOND_LIMIT:
            return side
    return 0


def _overlaps_other_sensor(run: FaultEpisode, runs: Iterable[FaultEpisode]) -> bool:
    return any(
        other.series_index != run.series_index
        and other.first_node <= run.last_node
        and run.first_node <= other.last_node
        for other in runs
    )


def _detect_spikes(
    series_index: int, regression: NeighborRegression, values: Array
) -> list[tuple[float, FaultEpisode]]:
    nodes, residuals, residual_scale, _ = regression
    high_pass = residuals - ndimage.median_filter(
        residuals, footprint=[1, 1, 0, 1, 1], mode="mirror"
    )
    scores = np.abs(high_pass / residual_scale) / _estimate_robust_sd(high_pass / residual_scale)
    if scores.max() <= _SPIKE_LOCAL_THRESHOLD:
        return []
    # A neighbor's spike appears in the residuals too, but not in the sensor's own values.
    y = values[nodes]
    value_fraction = (y - ndimage.median_filter(y, footprint=[1, 0, 1], mode="mirror")) / (
        high_pass + 1e-12
    )
    is_spike = (
        (scores > _SPIKE_LOCAL_THRESHOLD)
        & (np.abs(high_pass) > _SPIKE_GLOBAL_THRESHOLD * residual_scale)
        & (value_fraction > 0.3)
    )
    return [
        (score, FaultEpisode(series_index, node, node, "spike", size, 2 * special.ndtr(-score)))
        for node, size, score in zip(
            nodes[is_spike], high_pass[is_spike], scores[is_spike], strict=True
        )
    ]


def _is_mostly_constant(y: Array) -> bool:
    """Return whether one value dominates ``y``, as zero does for a rain gauge."""
    return bool(np.unique(y, return_counts=True)[1].max() > _MAX_MODE_FRACTION * len(y))


def _compute_min_row_count(values: Array, basis: Array) -> int:
    """Return the number of observations that a sensor of ``values`` must exceed to be tested."""
    return _MIN_ROWS_PER_REGRESSOR * (basis.shape[1] + 2 * values.shape[1])


def _is_testable(y: Array, min_count: int) -> bool:
    """Return whether a sensor's valid values ``y`` suffice for a regression on its neighbors."""
    return len(y) > min_count and not _is_mostly_constant(y)


def has_fault_candidate(series_index: int, values: Array, filled: Array, basis: Array) -> bool:
    """Return whether any detector flags one sensor. The arguments are as for `detect_faults`.

    This takes one regression. Attributing a flag to a sensor takes one for each in the group.
    """
    column = values[:, series_index]
    if _detect_stuck_runs(series_index, column):
        return True
    is_valid = ~np.isnan(values)
    if not _is_testable(column[is_valid[:, series_index]], _compute_min_row_count(values, basis)):
        return False
    regression = regress_on_neighbors(filled, is_valid, series_index, basis)
    return bool(
        _detect_shift(series_index, regression)[1]
        or _detect_burst(series_index, regression)[1]
        or _detect_spikes(series_index, regression, column)
    )


def detect_faults(
    raw_values: Array, values: Array, filled: Array, basis: Array
) -> list[FaultEpisode]:
    """Return the faults in a group's `raw_values`.

    `values` are those standardised, and `filled` are `values` with their gaps filled.
    """
    filled = filled.copy()
    is_valid = ~np.isnan(values)
    series_count = values.shape[1]
    episodes = [
        *_detect_stuck_runs(series_index, values[:, series_index])
        for series_index in range(series_count)
    ]
    for episode in episodes:
        is_valid[episode.first_node : episode.last_node + 1, episode.series_index] = False
    min_count = _compute_min_row_count(values, basis)
    tested_series = [
        series_index
        for series_index in range(series_count)
        if _is_testable(values[is_valid[:, series_index], series_index], min_count)
    ]

    def repair_episode(episode: FaultEpisode) -> float:
        index = slice(episode.first_node, episode.last_node + 1), episode.series_index
        is_valid[index] = False
        expected = regress_on_neighbors(filled, is_valid, episode.series_index, basis).expected[
            index[0]
        ]
        error = np.mean(filled[index] - expected)
        filled[index] = expected
        return float(error)

    limit_sides = {run: side for run in episodes if (side := _find_limit_side(run, raw_values))}

    def is_saturated(run: FaultEpisode) -> bool:
        """Return whether the neighbours confirm that a run is at a real limit, as in fog."""
        if run not in limit_sides:
            return False
        if _overlaps_other_sensor(run, limit_sides):
            return True
        if run.series_index not in tested_series or series_count == 1:
            return False
        expected = regress_on_neighbors(filled, is_valid, run.series_index, basis).expected
        residuals = (filled[:, run.series_index] - expected)[run.first_node : run.last_node + 1]
        return bool(np.mean(limit_sides[run] * residuals) < 0)  # expected is beyond the limit

    # A saturated run is only a bound on the signal: it is no fault, and no regression's target.
    saturated = [run for run in episodes if is_saturated(run)]
    for run in saturated:
        # A stuck run starts at its second observation.
        is_valid[run.first_node - 1, run.series_index] = False
    episodes = [
        item._replace(size=repair_episode(item)) if item.series_index in tested_series else item
        for item in episodes
        if item not in saturated
    ]
    for _ in range(_MAX_SHIFTS_PER_SERIES * series_count):
        tested_series = [
            series_index
            for series_index in tested_series
            if is_valid[:, series_index].sum() > min_count
        ]
        regressions = {
            series_index: regress_on_neighbors(filled, is_valid, series_index, basis)
            for series_index in tested_series
        }
        # Without a neighbor, a shift cannot be distinguished from a real change.
        shifts = [
            detect(*pair)
            for pair in regressions.items()
            for detect in (_detect_shift, _detect_burst)
            if series_count > 1
        ]
        if series_count == 2:  # the residuals are symmetric, so use each sensor's own jumps
            shifts = [
                (_score_boundary_jumps(item, filled[:, item.series_index]), item)
                for _, item in shifts
                if item
            ]
        strongest = max(shifts, key=lambda pair: pair[0], default=(0.0, None))[1]
        if strongest is None or is_valid[
            strongest.first_node : strongest.last_node + 1, strongest.series_index
        ].sum() > 0.5 * len(regressions[strongest.series_index].nodes):
            break
        repair_episode(strongest)
        episodes.append(strongest)
    spikes = [
        pair for i, item in regressions.items() for pair in _detect_spikes(i, item, values[:, i])
    ]
    # Of simultaneous spikes, keep only the one with the highest score.
    return episodes + list({item.first_node: item for _, item in sorted(spikes)}.values())
