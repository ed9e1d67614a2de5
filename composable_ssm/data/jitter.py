"""Recover the nominal times of timestamps that are recorded a little early or late."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from .times import MICROSECONDS_PER_DAY as DAY

_MINUTE = 60_000_000
# The steps at which people schedule observations, longest first, in microseconds.
_STEPS = _MINUTE * np.array([1440, 720, 480, 360, 240, 180, 120, 60, 30, 20, 15, 10, 5, 2, 1])
# This fraction of the timestamps must be within a quarter of a step of the grid. Half of all
# random times are, so with the minimum row count a false match has a probability near 1e-5.
_MIN_ALIGNED_FRACTION = 0.95
_MIN_ROW_COUNT = 20
# Jitter can put the median gap somewhat below the nominal step.
_MAX_STEP_RATIO = 1.25


class NominalTimes(NamedTuple):
    """Sorted, distinct local times on a grid, in microseconds, and the grid's step."""

    times: Array
    step: int


def remove_jitter(local_times: Array, median_gap: float) -> NominalTimes | None:
    """Round sorted microseconds to the grid that they scatter about, or return None if none."""
    if len(local_times) < _MIN_ROW_COUNT:
        return None
    for step in _STEPS[_MAX_STEP_RATIO * median_gap >= _STEPS].tolist():
        mean_angle = np.angle(np.exp(2j * np.pi * (local_times % step) / step).mean())
        phase = round(mean_angle * step / (2 * np.pi))
        errors = (local_times - phase + step // 2) % step - step // 2
        is_aligned = np.abs(errors) < step / 4
        if is_aligned.mean() < _MIN_ALIGNED_FRACTION:
            continue
        nominal = local_times - errors
        if _is_random(errors[is_aligned], nominal[is_aligned]):
            rounded_phase = _round_phase(phase + errors[is_aligned], step)
            return NominalTimes(np.unique(nominal) - phase + rounded_phase, step)
    return None


def _is_random(errors: Array, nominal: Array) -> bool:
    """Return whether ``errors`` are jitter, and not offsets that repeat with the schedule."""
    cycle = 7 * DAY if np.ptp(nominal) > 14 * DAY else DAY
    slot_variances = pd.Series(errors).groupby(nominal % cycle).var()
    return bool(slot_variances.mean() > errors.var() / 2)


def _round_phase(phases: Array, step: int) -> int:
    """Return the roundest time within the range of ``phases``, since jitter may be one-sided."""
    center = float(np.median(phases))
    margin = np.ptp(phases) / 4
    for unit in _STEPS[step >= _STEPS].tolist():
        rounded = round(center / unit) * unit
        if phases.min() - margin <= rounded <= phases.max() + margin:
            return rounded
    return round(center)
