"""Selection of the covariates' features, and of the scale on which their effects add up."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...data.covariate_history import CovariateHistory
from ...data.time_points import TimePoints
from ...model.base import Model
from ...model.components.calendar_effects import Holidays
from ...model.components.gain import Gain
from ...model.components.processes import Constant, Process
from ...model.components.regression import Regression, Seasonal
from ...model.components.shared import split_shared
from ...model.components.spline import Spline
from ...model.durations import Days
from ...model.families.base import Family
from ...model.features import EWMA, Lag, Log
from ...model.tree import sum_leaves
from .candidates import join_alternatives
from .families import ObservedSupport
from .screening import Selection, select_groups
from .series_features import SeriesFeatures

# Screening sees at most this many series, and this many of the latest rows of all of them.
_MAX_SERIES = 50
_MAX_ROWS = 12_000
_MIN_ROWS = 12
# In time steps. None exceeds this fraction of the rows, since the first values are extrapolated.
_LAGS = 1, 2, 3, 4, 5, 6, 7, 12
_TIMESCALES = 2, 4, 8, 16, 32, 64
_MAX_MEMORY_FRACTION = 1 / 8
# A curve needs this many distinct values. A curve of a moving average needs this many rows.
_MIN_SPLINE_VALUES = 5
_MIN_ROWS_FOR_MEMORY_SPLINES = 200
# The first and last day of each period that is tried around a holiday.
_HOLIDAY_WINDOWS = (-30, -1), (-14, -1), (-7, -1), (1, 7), (1, 14)
# Harmonics are screened in groups that end at these columns.
_SEASONAL_GROUP_EDGES = 0, 4, 12, 36, 60, 84
# A gate must be off in this many rows, all with a value of zero.
_MIN_GATED_ROWS = 10
# A scale whose log evidence is within this of the best is a candidate too.
_SCALE_MARGIN = 3.0
# From this many rows, a single series shows whether the strength of its effects varies.
_MIN_ROWS_FOR_GAIN = 300


class ObservedSeries(NamedTuple):
    """One series' observed rows, with the history from which its features are computed."""

    rows: TimePoints
    y: Array
    history: CovariateHistory

    def take_rows(self, index: Any) -> ObservedSeries:
        """Return the rows selected by ``index``, with the whole history."""
        return self._replace(rows=self.rows.take_rows(index), y=self.y[index])

    def compute_covariate(self, covariate: Hashable) -> Array:
        """Return a column or a feature at the rows."""
        rows = self.rows
        if covariate in rows.X:
            return rows.X[covariate]
        return self.history.compute_covariate(covariate, rows.timestamps, rows.unit, rows.X)


type Series = Sequence[ObservedSeries]


class CovariateEffects(NamedTuple):
    """The leaves for the covariates, and the series without their effects."""

    leaves: list[Model]
    families: list[Family]  # the best scales; none if nothing has a clear effect
    adjusted: list[tuple[TimePoints, Array]]  # on the best scale, without rows where the gate is 0
    gate: Hashable | None = None  # a 0/1 column, such as "open", whose zeros make the value zero
    has_gain: bool = False


class _Term(NamedTuple):
    """A group of columns that is selected as a whole."""

    leaf: Any
    source: Hashable  # the column or holiday that it comes from; None for a seasonal pattern
    columns: slice = slice(None)


def _find_gate(series: Series, columns: Sequence[Hashable]) -> Hashable | None:
    """Return the 0/1 column that is 0 at most zero values and at no others, if there is one."""
    is_zero = np.concatenate([y for _, y, _ in series]) == 0
    for column in columns:
        values = np.concatenate([rows.X[column] for rows, *_ in series])
        is_off = values == 0
        is_gate = is_off.sum() >= max(_MIN_GATED_ROWS, is_zero.sum() / 2) and is_zero[is_off].all()
        if is_gate and (values[~is_off] == 1).all() and not is_zero.all():
            return column
    return None


def _iter_covariate_terms(
    column: Hashable, series: Series, build_duration: Callable[[int], Any]
) -> Iterator[_Term]:
    """Yield the candidate terms of one numeric column."""
    values = np.concatenate([rows.X[column] for rows, *_ in series])
    row_count = max(len(y) for _, y, _ in series)
    max_steps = _MAX_MEMORY_FRACTION * row_count
    is_continuous = len(np.unique(values)) >= _MIN_SPLINE_VALUES
    bases: list[Hashable] = [column]
    if values.min() > 0 and (is_continuous or len(series) > 1):
        bases.append(Log(column))
    # A logarithm makes a price comparable between the series of a panel.
    base = bases[-1] if len(series) > 1 else column
    lags = [Lag(base, build_duration(steps)) for steps in _LAGS if steps <= max_steps]
    means = [EWMA(base, build_duration(steps)) for steps in _TIMESCALES if steps <= max_steps]
    for feature in [*bases, *lags, *means]:
        yield _Term(Regression([feature]), column)
    if is_continuous:
        for feature in [base, *(means if row_count >= _MIN_ROWS_FOR_MEMORY_SPLINES else [])]:
            yield _Term(Spline(feature), column, slice(1, None))


def _iter_calendar_terms(features: SeriesFeatures, holidays: Holidays | None) -> Iterator[_Term]:
    """Yield the harmonics of each season, and the periods around each holiday."""
    for season in features.seasons:
        leaf = Seasonal(season.period, season.harmonics, without=season.without)
        for start, stop in pairwise(_SEASONAL_GROUP_EDGES):
            if start < leaf.coefficient_count:
                yield _Term(leaf, None, slice(start, stop))
    for name in holidays.kinds[1:] if holidays else ():
        assert holidays is not None
        for window in _HOLIDAY_WINDOWS:
            period = holidays._replace(
                named=name, window=window, before=0, after=0, process=Constant()
            )
            yield _Term(period, ("holiday", name))


def _build_designs(terms: Sequence[_Term], series: Series) -> tuple[list[_Term], list[Array]]:
    """Return ``terms`` with any knots set, and each series' (columns, rows) design."""
    columns = list(dict.fromkeys([*term.leaf.covariates for term in terms]))
    times = np.concatenate([one.rows.local_times for one in series])
    X = {
        column: np.concatenate([one.compute_covariate(column) for one in series])
        for column in columns
    }
    terms = [term._replace(leaf=term.leaf.fit_design(times, X)) for term in terms]
    blocks = [term.leaf.evaluate(times, X)[:, term.columns].T for term in terms]
    design = np.vstack([np.empty((0, len(times))), *blocks])
    return terms, np.split(design, np.cumsum([len(y) for _, y, _ in series])[:-1], axis=1)


def _screen_scale(
    family: Family,
    series: Series,
    designs: Sequence[Array],
    groups: tuple[Array, Array],
    support: ObservedSupport,
) -> Selection:
    """Select groups on the scale of ``family``. The evidence is that of the original values."""
    targets = []
    log_jacobian = 0.0
    for rows, y, _ in series:
        transform = family.bind_inputs(**rows.observation_inputs).estimate_initial_signal
        target = transform(y)
        size = _compute_size(family, target)
        targets.append(target / size)
        # A difference quotient, since the derivative can be infinite at the lowest value.
        step = np.where(y == support.low, support.small_positive_value, np.ptp(y) * 1e-6)
        step = np.ones(len(y)) if support.is_count else step
        with np.errstate(all="ignore"):
            slopes = (transform(y + step) - target) / step / size
        log_jacobian += np.log(slopes[slopes > 0]).sum()
    selection = select_groups(designs, targets, *groups)
    return selection._replace(log_evidence=selection.log_evidence + log_jacobian)


def _compute_size(family: Family, target: Array) -> float:
    """Return the factor by which a series' effects are larger than those of another."""
    return float(target.std()) or 1.0 if family.has_data_units else 1.0


def _build_leaves(
    selected: Sequence[_Term], regression: Regression | None, gate: Hashable | None
) -> list[Model]:
    """Return leaves for the ``selected`` terms, and one for the other columns of ``regression``."""
    levels = regression.categorical_columns if regression else {}

    def build_regression(columns: Sequence[Hashable], shrinkage: str) -> list[Model]:
        if not columns:
            return []
        used_levels = {name: labels for name, labels in levels.items() if name in columns}
        return [Regression(columns, levels=used_levels, shrinkage=shrinkage, when=gate)]

    curved = [term.leaf.feature for term in selected if isinstance(term.leaf, Spline)]
    linear = [*term.leaf.columns for term in selected if isinstance(term.leaf, Regression)]
    linear = [feature for feature in linear if feature not in curved]
    sources = {gate, *(term.source for term in selected)}
    others = [name for name in regression.columns if name not in sources] if regression else []
    return [
        *(Spline(feature, when=gate) for feature in curved),
        *build_regression(linear if gate is None else [gate, *linear], "auto"),
        *build_regression(others, "joint"),
        *(term.leaf for term in selected if isinstance(term.leaf, Holidays)),
    ]


def _spell_days(days: float) -> str:
    """Return ``days`` as a duration in the largest unit that divides it, such as ``"2h"``."""
    for unit in ("D", "h", "min"):
        count = round(days / Days(f"1{unit}"), 4)
        if count >= 1 and count.is_integer():
            return f"{count:.0f}{unit}"
    return f"{np.format_float_positional(days / Days('1s'), 9, trim='-')}s"


def _build_terms(
    series: Series,
    regression: Regression | None,
    features: SeriesFeatures,
    holidays: Holidays | None,
) -> list[_Term]:
    """Return every candidate term."""
    in_days = series[0].rows.unit != 1

    def build_duration(step_count: int) -> Any:
        duration = step_count * features.time_step
        return _spell_days(duration) if in_days else float(f"{duration:.6g}")

    terms = list(_iter_calendar_terms(features, holidays))
    for column in regression.columns if regression else ():
        assert regression is not None
        if not any(np.ptp(rows.X[column]) for rows, *_ in series):
            continue
        if levels := regression.categorical_columns.get(column):
            terms.append(_Term(Regression([column], levels={column: levels}), column))
        else:
            terms += _iter_covariate_terms(column, series, build_duration)
    return terms


def _subtract_effects(
    series: Series, terms: Sequence[_Term], coefficients: Array, family: Family
) -> list[tuple[TimePoints, Array]]:
    """Return each series on the scale of ``family``, less the effects of ``terms``."""
    designs = _build_designs(terms, series)[1]
    adjusted = []
    for (rows, y, _), design in zip(series, designs, strict=True):
        target = family.bind_inputs(**rows.observation_inputs).estimate_initial_signal(y)
        effect = _compute_size(family, target) * coefficients @ design
        adjusted.append((rows, target - (effect - effect.mean())))
    return adjusted


def select_covariate_effects(
    series: Series,
    regression: Regression | None,
    holidays: Holidays | None,
    features: SeriesFeatures,
    families: Sequence[Family],
    support: ObservedSupport,
) -> CovariateEffects:
    """Select features of the columns of ``regression``, and periods around ``holidays``.

    Each of ``families`` is a scale to try. ``features`` are those of the unadjusted series.
    """
    gate = _find_gate(series, regression.columns if regression else ())
    no_effects = CovariateEffects(_build_leaves([], regression, None), [], [])
    if gate is not None:
        series = [one.take_rows(one.rows.X[gate] != 0) if one.y.any() else one for one in series]
    usable = [one for one in series if len(one.y) >= _MIN_ROWS and np.ptp(one.y)]
    sample = usable[:: len(usable) // _MAX_SERIES + 1]
    sample = [one.take_rows(slice(-_MAX_ROWS // len(sample), None)) for one in sample]
    terms = _build_terms(sample, regression, features, holidays) if sample else []
    if not terms or (gate is None and all(term.source is None for term in terms)):
        return no_effects

    terms, designs = _build_designs(terms, sample)
    sizes = np.array([len(term.leaf.labels[term.columns]) for term in terms])
    codes: dict[Hashable, int] = {None: -1}
    sources = np.array([codes.setdefault(term.source, len(codes)) for term in terms])
    selections = [
        _screen_scale(family, sample, designs, (sizes, sources), support) for family in families
    ]
    evidence = np.array([selection.log_evidence for selection in selections])
    order = np.argsort(-evidence)
    best = selections[order[0]]
    groups = sorted(group for group in best.groups if sources[group] >= 0)
    if not groups and gate is None:
        return no_effects

    selected = [terms[group] for group in groups]
    leaves = _build_leaves(selected, regression, gate)
    has_covariate = any(not isinstance(term.leaf, Holidays) for term in selected)
    has_gain = has_covariate and len(series) == 1 and len(series[0].y) >= _MIN_ROWS_FOR_GAIN
    if has_gain:
        leaves.append(Gain())
    coefficients = best.coefficients[np.isin(np.arange(len(terms)).repeat(sizes), groups)]
    return CovariateEffects(
        leaves,
        [families[i] for i in order if evidence[i] >= evidence.max() - _SCALE_MARGIN],
        _subtract_effects(series, selected, coefficients, families[order[0]]),
        gate,
        has_gain,
    )


def apply_gate(model: Model, gate: Hashable) -> Model:
    """Return each alternative of ``model`` with its level and seasons multiplied by ``gate``.

    Shared terms are left out, since they cannot be switched off for one series.
    """

    def multiply_leaf(name: str, leaf: Any) -> Model:
        if isinstance(leaf, Seasonal):
            return leaf._replace(when=gate)
        if not isinstance(leaf, Process):
            return leaf
        # The gate's own coefficient is the initial level.
        start = {"initial_mean": 0.0, "initial_sd": 0.0} if leaf.carries_level else {}
        return Regression([gate], leaf._replace(family=None, **start), name=name)

    members = []
    for member in model.members:
        leaves = starmap(multiply_leaf, split_shared(member)[0].items())
        members.append(sum_leaves([Constant(), *leaves]).with_family(member.family))
    return join_alternatives(members)
