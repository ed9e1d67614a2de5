"""Observations of the signal's integral or mean over an interval."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..model.base import Model
from ..model.components.shared import split_shared
from ..model.families.gaussian import Gaussian, OverIntervals
from ..model.parameter_roles import REAL
from .times import Clock, localize_times, to_index


def build_interval_model(model: Model, aggregate: Any) -> Model | None:
    """Return ``model`` with an `OverIntervals` family, or None if it does not support one."""
    family = model.family
    is_supported = not (model.has_noise_multipliers or model.has_system or split_shared(model)[1])
    if not is_supported or any(leaf.is_dated for leaf in model.leaves):
        return None
    if type(family) not in (Gaussian, OverIntervals) or not (
        family.is_kalman_exact and family.censoring_limits == REAL
    ):
        return None
    return model.with_family(OverIntervals(family.get_argument("sd"), aggregate))


def get_interval_edges(periods: Any, zone: Any = None) -> tuple[pd.Index, pd.Index]:
    """Return the starts and ends of a PeriodIndex or an IntervalIndex."""
    if isinstance(periods, pd.PeriodIndex):
        starts = localize_times(periods.to_timestamp(), zone)
        return starts, localize_times((periods + 1).to_timestamp(), zone)
    if isinstance(periods, pd.IntervalIndex):
        return periods.left, periods.right
    raise TypeError(
        "With aggregate=, give the periods as a PeriodIndex or an IntervalIndex, such as "
        "pd.IntervalIndex.from_breaks(times). forecast and interpolate take freq= instead."
    )


def add_interval_widths(
    y: Any, t: Any, inputs: Mapping[str, Any], clock: Clock | None
) -> tuple[Any, pd.Index, dict[str, Any]]:
    """Return ``y``, the start times of its intervals, and ``inputs`` with their ``width``."""
    starts, ends = map(
        to_index, get_interval_edges(y.index if t is None else t, clock and clock.zone)
    )
    start_clock = Clock.from_index(starts)
    start_timestamps = start_clock.to_timestamps(starts)
    end_timestamps = start_clock.to_timestamps(ends)
    order = starts.argsort()
    is_invalid = (end_timestamps <= start_timestamps)[order] | np.r_[
        end_timestamps[order][:-1] > start_timestamps[order][1:], False
    ]
    if is_invalid.any():
        raise ValueError(
            f"The interval from {starts[order[is_invalid.argmax()]]} is empty, or overlaps the "
            "next. Correct its bounds, or drop one of the two."
        )
    return y, starts, {**inputs, "width": (end_timestamps - start_timestamps) / start_clock.unit}
