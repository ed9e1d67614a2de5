"""Validation of the times and inputs at which a fitted series is queried."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...data.control_inputs import validate_input_times
from ...data.observation_inputs import INPUT_SPECS, normalize_inputs
from ...data.periods import Periods
from ...data.queries import read_query
from ...data.row_validation import require_complete_inputs
from ...data.time_points import TimePoints
from ...inference.predictive.mixture import Kind
from .effect_names import get_effect_names
from .series_core import SeriesCore

# A covariate is rejected if it is more than this many data ranges outside the data, and the sd of
# its effect there exceeds this multiple of the signal's sd.
_MAX_EXTRAPOLATION_RANGES = 10.0
_MAX_EFFECT_SD_RATIO = 3.0


def read_series_query(
    core: SeriesCore, times: Any, inputs: Mapping[str, Any], kind: Kind, *, use_history: bool = True
) -> tuple[pd.Index, TimePoints]:
    """Validate prediction ``times`` and ``inputs``; return their index and time points.

    If ``times`` is None, they are the data's own. Without ``use_history``, no covariate is taken
    from the data, because the query is for another series.
    """
    data = core.output_data
    if core.aggregate and isinstance(times, pd.PeriodIndex | pd.IntervalIndex):
        times, ends = Periods.from_index(times, data.clock)
        widths = (
            data.clock.to_timestamps(ends) - data.clock.to_timestamps(times)
        ) / data.clock.unit
        inputs = {**inputs, "width": widths}
    if times is None:
        order = np.argsort(data.rows.timestamps, kind="stable")
        if not normalize_inputs(inputs):
            return build_data_query(core, order, kind)
        times = data.index[order]
    fitted_inputs = None if kind == "signal" else data.rows.observation_inputs
    history = core.data.history if use_history and core.input_model.columns_read else None
    index, rows = read_query(core.input_model, data.clock, times, inputs, fitted_inputs, history)
    last_timestamp = core.data.engine_data[0].timestamps[-1]
    validate_input_times(core.model, data.clock, inputs.get("X"), last_timestamp, rows.timestamps)
    if kind != "signal" and rows.X:
        _check_extrapolation(core, rows)
    return index, rows


def _check_extrapolation(core: SeriesCore, query: TimePoints) -> None:
    """Raise ValueError for covariates so far outside the data that their effect is unknown."""
    fitted_covariates = core.data.engine_data[0].X
    for state, column in get_effect_names(core.model, static_only=False).items():
        if column not in fitted_covariates or column in core.model.column_levels:
            continue
        low = fitted_covariates[column].min()
        high = fitted_covariates[column].max()
        excess = np.maximum(query.X[column] - high, low - query.X[column])
        if not excess.max(initial=0.0) > _MAX_EXTRAPOLATION_RANGES * (high - low):
            continue
        final_row = read_state_query(core, core.data.times[-1:], None)[1]
        statistics, names = core.summarize_quantity(final_row, "states", [])
        rows, y = core.output_data.observed
        effect_sd = statistics[[name.startswith(state) for name in names].index(True), 1, 0]
        family = core.model.family.select_output(core.output or 0)
        signal = family.bind_inputs(**rows.observation_inputs).estimate_initial_signal(y)
        # One observation has no spread, so its magnitude is the scale, as for default priors.
        signal_sd = max(signal.std() or abs(signal[0]), float(not family.has_data_units))
        if effect_sd * excess.max() > _MAX_EFFECT_SD_RATIO * signal_sd:
            raise ValueError(
                f"X[{column!r}] is {query.X[column][excess.argmax()]:g} here, but only went "
                f"from {low:g} to {high:g} in the data, which cannot show its effect so far "
                "away. Drop the column, or state what you know of its effect, as in "
                f"Regression({column!r}, Constant(initial_mean=..., initial_sd=...))."
            )


def build_data_query(core: SeriesCore, selection: Any, kind: Kind) -> tuple[pd.Index, TimePoints]:
    """Return the data's rows at ``selection`` as a query, with their inputs."""
    data = core.output_data
    observation_inputs = {}
    for name, column in data.rows.observation_inputs.items():
        if kind != "signal" and name not in (*core.model.family.derived_inputs, "censored"):
            default = INPUT_SPECS[name].default
            observation_inputs[name] = (
                column if default is None else np.nan_to_num(column, nan=default)
            )
    rows = data.rows._replace(observation_inputs=observation_inputs)
    is_required = np.zeros(len(data.y), bool)
    is_required[selection] = True
    require_complete_inputs(rows, data.index, is_required)
    return data.index[selection], rows.take_rows(selection)


def _has_future_times(core: SeriesCore, times: Any) -> bool:
    data = core.data
    return bool(
        (
            data.clock.to_timestamps(data.clock.convert_times(times))
            > data.engine_data[0].timestamps[-1]
        ).any()
    )


def read_state_query(core: SeriesCore, times: Any, X: Any) -> tuple[pd.Index, TimePoints]:
    """Return the query for the states at ``times``. ``X`` is needed only for control inputs."""
    # Only control inputs affect states, and within the data's range the data's own are used.
    if X is None and not (
        core.model.input_columns and (times is None or _has_future_times(core, times))
    ):
        levels = core.input_model.column_levels
        X = {name: levels.get(name, [0.0])[0] for name in core.input_model.columns_read} or None
    return read_series_query(core, times, {"X": X}, "signal")
