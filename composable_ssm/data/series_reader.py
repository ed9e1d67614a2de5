"""Conversion of one series and its inputs from pandas to `SeriesData`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..model.base import Model
from ..model.families.base import Family
from ..model.families.gaussian import OverIntervals
from ..model.parameter_roles import REAL
from ..model.record import validate_choice
from .columns import read_column, to_numbers
from .control_inputs import has_timed_inputs, insert_input_times
from .covariate_history import CovariateHistory
from .covariates import Continuation, read_covariates
from .frequencies import get_index_frequency
from .imputed_rows import discount_imputed_rows, warn_of_sparse_columns
from .intervals import add_interval_widths
from .observation_inputs import INPUT_SPECS
from .parse_cache import ParseCache, get_input_key
from .ranges import mask_missing_value_codes
from .row_validation import require_complete_inputs, require_observation_inputs, require_support
from .series import SeriesData
from .tables import as_table, get_single_column, order_output_columns, require_same_length
from .time_points import TimePoints, repeat_for_outputs
from .times import Clock, to_index


def read_rows(
    model: Model,
    clock: Clock,
    index: pd.Index,
    inputs: Mapping[str, Any],
    source_index: pd.Index | None = None,
    continuation: Continuation | None = None,
    is_observed: Array | None = None,
) -> tuple[TimePoints, CovariateHistory | None]:
    """Return the time points of ``index`` and their history, as `read_covariates` does.

    `require_complete_inputs` checks the result for missing inputs.
    """
    observation_inputs = {
        name: read_column(inputs[name], name, index, clock, source_index)
        for name in INPUT_SPECS
        if name in inputs
    }
    model.family.validate_input_names(observation_inputs)
    timestamps = clock.to_timestamps(index)
    local_times = clock.to_local_times(index) if model.needs_local_time else timestamps
    rows = TimePoints(timestamps, clock.unit, local_times, {}, observation_inputs)
    return read_covariates(
        inputs.get("X"), model, rows, index, clock, source_index, continuation, is_observed
    )


def mark_censored_rows(rows: TimePoints, family: Family, y: Array) -> TimePoints:
    """Return ``rows`` with ``censored`` also set where ``y`` is at a bound of ``family``."""
    if "censored" not in rows.observation_inputs and family.censoring_limits == REAL:
        return rows
    explicit_sides = np.where(np.isnan(y), 0.0, rows.observation_inputs.get("censored", 0.0))
    sides = np.where(explicit_sides == 0, family.get_censoring_side(y), explicit_sides)
    return rows._replace(observation_inputs=rows.observation_inputs | {"censored": sides})


def read_series(
    model: Model,
    y: Any,
    t: Any,
    inputs: Mapping[str, Any],
    clock: Clock | None = None,
    continuation: Continuation | None = None,
    cache: ParseCache | None = None,
) -> SeriesData:
    """Validate a series from `set_time_index`.

    Pass ``clock`` if it is part of a panel, and ``continuation`` too if it follows earlier data.
    Calls with the same data and the same ``cache`` parse those data once.
    """
    # Systems and interval observations change the rows and inputs before they are parsed.
    if cache is None or model.has_system or isinstance(model.family, OverIntervals):
        cache = ParseCache()
    if isinstance(model.family, OverIntervals) and "width" not in inputs:
        y, t, inputs = add_interval_widths(y, t, inputs, clock)
    has_numeric_index = t is None and y.index.dtype.kind in "if"
    if clock is None and has_timed_inputs(
        model, inputs.get("X"), has_numeric_index=has_numeric_index
    ):
        y = insert_input_times(as_table(y, t), inputs["X"])
        t = None
    if model.output_count > 1:
        data = _read_outputs(model, as_table(y, t), inputs, clock, continuation)
    else:
        data = _read_single_output(
            model, model.family.select_output(0), y, t, inputs, clock, continuation, cache
        )
    if (
        "censored" in data.rows.observation_inputs
        and not data.rows.observation_inputs["censored"].any()
    ):
        observation_inputs = dict(data.rows.observation_inputs)
        del observation_inputs["censored"]
        data = replace(data, rows=data.rows._replace(observation_inputs=observation_inputs))
    if clock is None and np.isnan(data.effective_y).all():
        raise ValueError("y has only missing values. At least one observation is needed.")
    if continuation is None and not np.isnan(data.effective_y).all():
        warn_of_sparse_columns(data)
        return discount_imputed_rows(model, data, data)
    return data


def _resolve_clock_and_index(times: Any, clock: Clock | None) -> tuple[Clock, pd.Index]:
    if clock is not None:
        return clock, clock.convert_times(times)
    if not len(index := to_index(times)):
        raise ValueError("y is empty. At least one observation is needed.")
    return Clock.from_index(index), index


def _read_outputs(
    model: Model,
    table: pd.DataFrame,
    inputs: Mapping[str, Any],
    clock: Clock | None,
    continuation: Continuation | None,
) -> SeriesData:
    """Read one column of ``table`` per output, and interleave the outputs' rows."""
    table = order_output_columns(table, model.named_outputs)
    output_count = model.output_count
    if table.shape[1] != output_count:
        raise ValueError(
            f"The model has {output_count} outputs, but y has {table.shape[1]} columns. Give one "
            "for each."
        )
    clock, index = _resolve_clock_and_index(table.index, clock)
    families = [model.family.select_output(output) for output in range(output_count)]
    accepted_inputs = {"X", "censored", *(name for family in families for name in family.accepts)}
    validate_choice(inputs, sorted(accepted_inputs), "No output's family takes")
    outputs = []
    for family, (name, column) in zip(families, table.items(), strict=True):
        output_inputs = {
            label: inputs[label] for label in ("X", "censored", *family.accepts) if label in inputs
        }
        for label, value in output_inputs.items():
            if label != "X" and isinstance(value, pd.DataFrame):
                validate_choice([name], value.columns, f"{label} has no column")
                output_inputs[label] = value[name]
        outputs.append(
            _read_single_output(
                model, family, column, None, output_inputs, clock, continuation, ParseCache()
            )
        )
    values = np.column_stack([output_data.y for output_data in outputs])
    default_columns = {
        label: np.full(len(index), 1.0 if spec.default is None else 0.0)
        for label, spec in INPUT_SPECS.items()
    }
    observation_inputs = {
        label: np.column_stack(
            [
                output_data.rows.observation_inputs.get(label, default_columns[label])
                for output_data in outputs
            ]
        ).ravel()
        for label in INPUT_SPECS
        if any(label in output_data.rows.observation_inputs for output_data in outputs)
    }
    return SeriesData(
        clock,
        index.repeat(output_count),
        repeat_for_outputs(outputs[0].rows, output_count)._replace(
            observation_inputs=observation_inputs
        ),
        values.ravel(),
        name=None,
        original_index=table.index.repeat(output_count),
        outputs=tuple(table.columns),
        keeps_missing_rows=True,
        index_frequency=get_index_frequency(index, ~np.isnan(values).all(axis=1)),
        stored_history=outputs[0].stored_history,
    )


def _parse_observations(y: Any, t: Any, clock: Clock | None) -> tuple[Clock, pd.Index, Array]:
    """Return the clock, the times and the values of a single output."""
    clock, index = _resolve_clock_and_index(y.index if t is None else t, clock)
    values = to_numbers(y, "y")
    require_same_length(values, index)
    return clock, index, values


def _read_single_output(
    model: Model,
    family: Family,
    y: Any,
    t: Any,
    inputs: Mapping[str, Any],
    clock: Clock | None,
    continuation: Continuation | None,
    cache: ParseCache,
) -> SeriesData:
    if isinstance(y, pd.DataFrame):
        y = get_single_column(y)
    source_index = y.index if isinstance(y, pd.Series) else None
    clock, index, values = cache.get_or_compute("y", partial(_parse_observations, y, t, clock))
    values = mask_missing_value_codes(family, values)
    is_observed = ~np.isnan(values)
    rows, history = cache.get_or_compute(
        (get_input_key(model, inputs), is_observed.tobytes()),
        partial(read_rows, model, clock, index, inputs, source_index, continuation, is_observed),
    )
    model.family.validate_input_names(rows.observation_inputs)  # the rows may be another family's
    require_observation_inputs(family, rows.observation_inputs)
    require_complete_inputs(rows, index, is_observed)
    require_support(family.bind_inputs(**rows.observation_inputs), values, index)
    rows = mark_censored_rows(rows, family, values)
    return SeriesData(
        clock,
        index,
        rows,
        values,
        getattr(y, "name", None),
        index if source_index is None else source_index,
        keeps_missing_rows=model.has_system,
        index_frequency=get_index_frequency(index, is_observed),
        stored_history=history,
    )
