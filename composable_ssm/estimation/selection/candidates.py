"""Candidate models for one series, built from its features."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from ...model.base import Model
from ...model.components.calendar_effects import Calendar, Holidays
from ...model.components.jumps import Jumps
from ...model.components.processes import OU, Brownian, Constant, Matern, Trend
from ...model.components.recurring_dates import Recurrence
from ...model.components.regression import Seasonal
from ...model.components.volatility import Volatility
from ...model.durations import Days
from ...model.families.base import Family
from ...model.parameter_values import ESTIMATED
from ...model.tree import sum_leaves
from ..validation import count_trailing_constant
from .recurring_days import detect_monthly_rules, detect_recurring_days
from .seasons import Season
from .series_features import SeriesFeatures

# Minimum observation counts to estimate a short-term component, and stochastic volatility.
_MIN_ROWS_SHORT_TERM = 12
_MIN_ROWS_VOLATILITY = 60
# From this many observations on, a constant slope is implausible.
_MAX_ROWS_FIXED_SLOPE = 150
# A season with this many observations per period, and this many periods, also gets a transient
# component.
_MIN_DENSE_ROWS_PER_PERIOD = 20
_MIN_DENSE_PERIODS = 10
# In dense series `Volatility` explains atypical days, so the jump threshold is multiplied by this.
_DENSE_JUMP_MARGIN = 3.0

FIXED_COEFFICIENT = Constant(initial_sd=ESTIMATED)
# A wider prior would attribute the early errors of a strong season to seasonal volatility.
_VOLATILITY_COEFFICIENT = Constant(0.0, 0.3)
# A slope that never changes.
CONSTANT_SLOPE_TREND = Trend(slope_sigma=0.0, timescale=np.inf)


def join_alternatives(operands: Sequence[Any]) -> Any:
    """Join models or families with ``|``."""
    return reduce(or_, operands)


def build_seasonal_leaf(season: Season, process: Any = None) -> Seasonal:
    """Return the `Seasonal` leaf for ``season``, whose coefficients follow ``process``."""
    options = {} if process is None else {"process": process}
    decay = ESTIMATED if season.harmonics > 1 else None
    return Seasonal(season.period, season.harmonics, decay=decay, without=season.without, **options)


def build_calendar_effects(
    features: SeriesFeatures, holidays: Holidays | None, period_starts: Recurrence | None
) -> list[Model]:
    """Return ``holidays``, if given, and a `Calendar` of detected recurring dates."""
    effects: list[Model] = [] if holidays is None else [holidays]
    days, day_codes = np.unique(np.floor(features.times + 1e-9).astype(int), return_inverse=True)
    counts = np.bincount(day_codes)
    width = max(round(features.time_step), 1)
    rules = []
    if 27 <= width <= 32 and len(days) >= 36:
        rules = detect_monthly_rules(
            days, np.bincount(day_codes, features.values) / counts, period_starts
        )
    elif width <= 7 and np.ptp(days) >= 120 and len(days) >= 30:
        values = features.values if features.time_step > 0.9 and width == 1 else features.adjusted
        is_holiday = np.zeros(len(days), bool)
        if period_starts is not None:
            days = period_starts.get_period_bounds(days)[1]
        if holidays is not None:
            is_holiday = holidays._replace(width=Days(width)).multiplier(days * 1.0) > 0
        rules = detect_recurring_days(
            days, np.bincount(day_codes, values) / counts, width, is_holiday
        )
    return [*effects, Calendar(rules)] if rules else effects


def has_dense_season(features: SeriesFeatures) -> bool:
    """Return whether the shortest season is finely sampled over many periods, as in hourly data."""
    period = features.seasons[0].period if features.seasons else np.inf
    return bool(
        _MIN_DENSE_ROWS_PER_PERIOD * features.time_step
        <= period
        <= features.span / _MIN_DENSE_PERIODS
        and period < 100 * 7 * features.time_step
        and period != Days("year")
    )


def _build_dense_candidates(
    features: SeriesFeatures, effects: Sequence[Model], *, has_volatility: bool
) -> Model:
    """Return the candidates for a series with a dense season."""
    shortest, *longer = features.seasons
    transient = build_seasonal_leaf(shortest)._replace(name="passing")
    common = sum_leaves([OU() + Matern(), build_seasonal_leaf(shortest), transient, *effects])
    if features.has_jumps(_DENSE_JUMP_MARGIN):
        common += Jumps()
    # The multi-day component is an OU process in one candidate and a Matérn process in the other.
    rough_leaves = [OU(), *map(build_seasonal_leaf, longer)]
    smooth_leaves = [
        Matern(),
        *(
            build_seasonal_leaf(season, FIXED_COEFFICIENT if season.without else None)
            for season in longer
        ),
    ]
    if not has_volatility:
        return sum_leaves([common, *rough_leaves]) | sum_leaves([common, *smooth_leaves])
    log_volatility = (
        OU()
        if features.has_floor_mass
        else OU() + Seasonal(shortest.period, 2, _VOLATILITY_COEFFICIENT)
    )
    # Volatility scales only the short-term components in one candidate, and all components in the
    # other.
    short_term_volatility = Volatility(
        log_volatility, on=["observation", "ou", "matern", "passing"]
    )
    return common + (
        sum_leaves([*rough_leaves, short_term_volatility])
        | sum_leaves([*smooth_leaves, Volatility(log_volatility)])
    )


def _build_level_candidates(row_count: int, family: Family) -> Model:
    """Return the candidates for the nonseasonal part of the signal."""
    if not family.is_kalman_exact:  # each candidate is expensive to fit
        return Brownian() + OU() if row_count >= _MIN_ROWS_SHORT_TERM else Brownian()
    if row_count < _MIN_ROWS_SHORT_TERM:
        return CONSTANT_SLOPE_TREND | Trend()
    return (
        CONSTANT_SLOPE_TREND if row_count < _MAX_ROWS_FIXED_SLOPE else Brownian() + OU()
    ) + OU() | Trend() + OU()


def build_candidates(features: SeriesFeatures, effects: Sequence[Model], family: Family) -> Model:
    """Return the candidate models, joined by ``|``, fewer if ``family`` is not Gaussian."""
    row_count = len(features.times)
    seasons = features.seasons
    if row_count < 5 or not np.ptp(features.values):
        return sum_leaves([Brownian(), *effects])
    has_volatility = row_count >= _MIN_ROWS_VOLATILITY and family.is_kalman_exact
    if has_dense_season(features):
        model = _build_dense_candidates(features, effects, has_volatility=has_volatility)
    else:
        level = _build_level_candidates(row_count, family)
        model = sum_leaves([level, *map(build_seasonal_leaf, seasons), *effects])
        if features.has_jumps():
            model += Jumps()
        if has_volatility:
            log_volatility: Model = OU()
            if (noise_seasonality := features.noise_season) and not features.has_floor_mass:
                log_volatility += Seasonal(
                    noise_seasonality.period, noise_seasonality.harmonics, Constant()
                )
            model += Volatility(log_volatility)
    if count_trailing_constant(features.values):
        constant_level = sum_leaves([Brownian(), *effects, Jumps()])
        model |= constant_level + Volatility(OU()) if has_volatility else constant_level
    return model
