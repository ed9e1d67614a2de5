"""Conversion of each series of a `Panel` to `SeriesData`."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..model.base import Model
from ..model.record import validate_choice
from .absent_rows import fill_covariate
from .columns import to_numbers
from .covariates import Continuation
from .keys import split_inputs_by_key
from .panel import Panel
from .parse_cache import ParseCache, get_input_key
from .series import SeriesData, align_optional_inputs
from .series_reader import read_series

NO_OBSERVATIONS_MESSAGE = "It has only missing values."
# Up to this fraction of the zeros may be left out for lack of a covariate, with little bias.
_MAX_DROPPED_ZEROS = 0.05


def _fill_inserted_rows(panel: Panel, columns: dict[Hashable, Array]) -> Array:
    """Fill ``columns`` in place where zeros were inserted. Return the rows still incomplete."""
    is_incomplete = np.zeros(len(panel.rows.times), bool)
    if panel.rows.is_inserted is None or not columns:
        return is_incomplete
    groupings = panel.get_groupings()
    for name, column in columns.items():
        is_censoring = name == panel.input_columns.get("censored")
        filled = 0.0 if is_censoring else fill_covariate(column, groupings)
        columns[name] = np.where(panel.rows.is_inserted, filled, column)
        is_incomplete |= panel.rows.is_inserted & pd.isna(columns[name])
        if is_incomplete.sum() > _MAX_DROPPED_ZEROS * panel.rows.is_inserted.sum():
            raise ValueError(
                f"Absent rows are zeros, but their {name!r} is unknown. Add those rows with "
                f"the value 0 and their {name!r}, or pass absent='missing' to Panel."
            )
    return is_incomplete


def _split_panel(
    panel: Panel, model: Model, inputs: Mapping[str, Any], *, has_history: bool
) -> list[tuple[pd.Series, dict[str, Any]]]:
    """Return the observations of each series, and its part of ``inputs`` and of the columns."""
    inputs = panel.input_columns | dict(inputs)
    covariate_names = () if "X" in inputs or panel.is_wide else model.source_columns
    if has_history:  # the history may have the others
        covariate_names = tuple(name for name in covariate_names if name in panel.covariates)
    input_columns: dict[str, Hashable] = {
        label: name for label, name in inputs.items() if isinstance(name, str)
    }
    input_columns |= {
        label: name for label, name in panel.input_columns.items() if inputs[label] is name
    }
    columns: dict[Hashable, Any] = {}
    for name in [*covariate_names, *input_columns.values()]:
        validate_choice([name], list(panel.covariates), "The panel has no column")
        column = panel.rows.frame[name]
        is_categorical = name in model.column_levels
        columns[name] = column.to_numpy(object) if is_categorical else to_numbers(column, str(name))
    is_incomplete = _fill_inserted_rows(panel, columns)
    split_series = []
    inputs_by_series = split_inputs_by_key(inputs, panel.keys, panel.rows.times.name)
    for series_index, (key, series_inputs) in enumerate(
        zip(panel.keys, inputs_by_series, strict=True)
    ):
        values, rows = panel.rows.series[series_index]
        if is_incomplete[rows].any():
            values = np.where(is_incomplete[rows], np.nan, values)
        series_inputs |= {label: columns[name][rows] for label, name in input_columns.items()}
        if covariate_names:
            series_inputs["X"] = {name: columns[name][rows] for name in covariate_names}
        y = pd.Series(values, copy=False).set_axis(panel.rows.times[rows]).rename(panel.name or key)
        split_series.append((y, series_inputs))
    return split_series


def read_panel_series(
    panel: Panel,
    model: Model,
    inputs: Mapping[str, Any],
    continuations: Mapping[int, Continuation] | None = None,
    cache: ParseCache | None = None,
) -> tuple[dict[int, SeriesData], dict[int, str]]:
    """Validate each series for ``model``; return the data and errors by series index.

    ``continuations`` is for the series that have earlier data, by the same index. ``cache`` is as
    for `read_series`.
    """
    continuations = continuations or {}
    cache = cache or ParseCache()
    input_key = get_input_key(model, inputs)
    split_series = cache.get_or_compute(
        input_key, partial(_split_panel, panel, model, inputs, has_history=bool(continuations))
    )
    series = {}
    failures = {}
    for series_index, (y, series_inputs) in enumerate(split_series):
        # An inserted zero is missing if a covariate is, so ``y`` depends on the columns read.
        series_cache = cache.get_or_compute((series_index, model.source_columns), ParseCache)
        continuation = continuations.get(series_index)
        try:
            data = read_series(
                model, y, None, series_inputs, panel.clock, continuation, series_cache
            )
        except ValueError as error:
            failures[series_index] = str(error)
            continue
        # Rows with only covariates still extend the history of a series that has earlier data.
        if np.isnan(data.effective_y).all() and series_index not in continuations:
            failures[series_index] = NO_OBSERVATIONS_MESSAGE
        else:
            series[series_index] = data
    return align_optional_inputs(series), failures
