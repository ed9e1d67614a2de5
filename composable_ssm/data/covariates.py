"""Reading ``X`` for some rows, and computing what a model reads from it and from its history."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..model.base import Model
from ..model.features import Feature, get_source_column
from ..model.record import validate_choice
from .columns import align_to_index, read_column, to_column_mapping
from .covariate_history import CovariateHistory
from .interval_covariates import is_indexed_by_time, read_interval_covariates
from .row_validation import require_complete_inputs
from .tables import find_date_column
from .time_points import TimePoints
from .times import Clock


class UnusedCovariatesError(ValueError):
    """``X`` was given to a model that reads none of its columns."""


class Continuation(NamedTuple):
    """What the reading of new rows needs from the earlier data of their series."""

    history: CovariateHistory
    # A stream cannot revise a row, so it rejects an observation whose covariate is missing.
    allows_missing: bool = True


def read_covariates(
    X: Any,
    model: Model,
    rows: TimePoints,
    index: pd.Index,
    clock: Clock,
    source_index: pd.Index | None,
    continuation: Continuation | None,
    is_observed: Array | None,
) -> tuple[TimePoints, CovariateHistory | None]:
    """Return ``rows`` with the columns and features that ``model`` reads, and the new history.

    Missing values are imputed up to the last row of ``is_observed``, which is None for predictions.
    The new history is None if the rows hold all that the model needs.
    """
    if not model.columns_read:
        if X is not None:
            raise UnusedCovariatesError(
                "X= was given, but no leaf reads it. Add cs.Regression(columns), or drop X."
            )
        return rows, None
    X = index_by_date_column(to_column_mapping(X, model.source_columns), index, clock)
    passed_names = list(X.keys())
    if model.features and set(model.columns_read) <= set(passed_names):  # computed by the caller
        X = {name: X[name] for name in model.columns_read}
        return rows._replace(X=_read_columns(X, model, index, clock, source_index)), None
    names = [name for name in model.source_columns if name in passed_names]
    absent_names = [name for name in model.source_columns if name not in names]
    if continuation is None:
        _require_columns(absent_names, passed_names)
    X = X[names] if isinstance(X, pd.DataFrame) else {name: X[name] for name in names}
    has_intervals = "width" in rows.observation_inputs
    if has_intervals:
        rows = read_interval_covariates(X, model, rows, index, clock, source_index)
    else:
        rows = rows._replace(X=_read_columns(X, model, index, clock, source_index))
    columns = rows.X
    if continuation and not continuation.allows_missing:
        require_complete_inputs(rows._replace(observation_inputs={}), index, is_observed)
    can_impute = is_observed is not None and not (has_intervals or model.has_system)
    has_missing = can_impute and any(np.isnan(values).any() for values in columns.values())
    if not (model.features or absent_names or has_missing):
        return rows, None
    if not len(index):
        return rows._replace(X=dict.fromkeys(model.columns_read, np.empty(0))), None

    timestamps = rows.timestamps
    new_timestamps = timestamps
    new_columns: Mapping[Hashable, Array] = columns
    if not has_intervals and not all(feature.is_pointwise for feature in model.features):
        new_timestamps, new_columns = _add_other_rows(X, model, rows, clock, source_index)
    end = timestamps[is_observed].max(initial=-np.inf) if can_impute else -np.inf
    if continuation is None:
        history = CovariateHistory.from_rows(new_timestamps, new_columns, end)
    else:
        previous = continuation.history
        history = previous.trim(model.features, timestamps.min(), rows.unit)
        static_columns = {
            name: np.full(len(new_timestamps), previous.static_values[name])
            for name in absent_names
            if name in previous.static_values
        }
        history = history.add_rows(new_timestamps, {**new_columns, **static_columns})
        absent_names = [name for name in absent_names if name not in static_columns]
        _require_columns([name for name in absent_names if name not in history.columns], names)
        if is_observed is None:
            history = history.mark_skipped_rows()
        elif not absent_names:  # only values of the columns that were passed are imputed
            history = history._replace(end=max(history.end, end))
    values = {
        covariate: history.compute_covariate(
            covariate, timestamps, rows.unit, columns, model.column_levels
        )
        for covariate in model.columns_read
    }
    is_required = np.ones(len(index), bool) if is_observed is None else is_observed
    for covariate, column in values.items():
        if (is_unknown := np.isnan(column) & is_required).any():
            if get_source_column(covariate) in absent_names and not _has_memory(covariate):
                _require_columns([get_source_column(covariate)], passed_names)
            _raise_for_unknown_feature(covariate, history, clock, index[is_unknown].min())
    paths = {name: path for name, path in rows.paths.items() if name in values}
    return rows._replace(X=values, paths=paths), history


def _has_memory(covariate: Hashable) -> bool:
    return isinstance(covariate, Feature) and not covariate.is_pointwise


def _require_columns(absent_names: list[Hashable], passed_names: list[Hashable]) -> None:
    """Raise ValueError if there are ``absent_names``, columns that ``X`` must have."""
    if absent_names and not passed_names:
        raise ValueError(
            f"The model reads the columns {absent_names} of X. Pass X= with their values at these "
            "times."
        )
    validate_choice(absent_names, passed_names, "X has no column")


def _raise_for_unknown_feature(
    covariate: Hashable, history: CovariateHistory, clock: Clock, time: Any
) -> None:
    """Raise ValueError naming the row of ``X`` that a feature with memory lacks at ``time``."""
    if not _has_memory(covariate):
        return
    name = get_source_column(covariate)
    missing_times = clock.to_times(history.timestamps[np.isnan(history.impute_column(name))])
    cause = f"is missing at time {missing_times[0]}" if len(missing_times) else "ends too early"
    raise ValueError(
        f"{covariate!r} is unknown at time {time}, because X[{name!r}] {cause}. Pass X= with a "
        "value at every time after the data, as far as the feature reads."
    )


def index_by_date_column(X: Any, index: pd.Index, clock: Clock) -> Any:
    """Return ``X`` indexed by its one column of dates, unless it only matches ``index`` by row."""
    if not isinstance(X, pd.DataFrame) or clock.kind == "number":
        return X
    if (name := find_date_column(X)) is None:
        return X
    try:
        times = clock.convert_times(X[name], "X time")
    except TypeError, ValueError:  # a column that does not hold these times is not read
        return X
    if len(X) == len(index) and (times.equals(index) or not index.isin(times).all()):
        return X
    return X.drop(columns=name).set_axis(times)


def _read_columns(
    X: Any, model: Model, index: pd.Index, clock: Clock, source_index: pd.Index | None
) -> dict[Hashable, Array]:
    """Return every column of the DataFrame or mapping ``X``, aligned with ``index``."""
    if isinstance(X, pd.DataFrame) and X.shape[1]:
        aligned = align_to_index(X, "X", index, clock, source_index)
        X = {name: aligned[name].array for name in X}
    return {
        name: read_column(
            X[name], f"X[{name!r}]", index, clock, source_index, model.column_levels.get(name)
        )
        for name in X
    }


def _add_other_rows(
    X: Any, model: Model, rows: TimePoints, clock: Clock, source_index: pd.Index | None
) -> tuple[Array, Mapping[Hashable, Array]]:
    """Return the times and columns of ``rows``, followed by those of ``X`` at other times."""
    sources = {get_source_column(feature) for feature in model.features if _has_memory(feature)}
    timed_columns = {
        name: X[name]
        for name in X
        if name in sources and is_indexed_by_time(X[name], len(rows.timestamps), source_index)
    }
    if not timed_columns:
        return rows.timestamps, rows.X
    first, *others = (
        clock.convert_times(column.index, "X time") for column in timed_columns.values()
    )
    times = first.append(others).unique()
    times = times[~np.isin(clock.to_timestamps(times), rows.timestamps)]
    other_columns = _read_columns(timed_columns, model, times, clock, None)
    missing = np.full(len(times), np.nan)
    return np.r_[rows.timestamps, clock.to_timestamps(times)], {
        name: np.r_[values, other_columns.get(name, missing)] for name, values in rows.X.items()
    }
