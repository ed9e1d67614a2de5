"""Validation of prediction times and their inputs."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from ..model.base import Model
from .covariate_history import CovariateHistory
from .covariates import Continuation
from .observation_inputs import normalize_inputs
from .row_validation import require_complete_inputs, require_observation_inputs
from .series_reader import read_rows
from .time_points import TimePoints
from .times import Clock


def read_query(
    model: Model,
    clock: Clock,
    times: Any,
    inputs: Mapping[str, Any],
    fitted_inputs: Collection[str] | None,
    history: CovariateHistory | None = None,
) -> tuple[pd.Index, TimePoints]:
    """Validate prediction ``times`` and ``inputs``; return their index and time points.

    ``fitted_inputs`` names the data's observation inputs, or is None when predicting the signal.
    ``history`` has the data's covariates.
    """
    if inputs.get("censored") is not None:
        raise TypeError(
            "censored= goes with observations, and predictions are of the truth. Leave it out."
        )
    index = clock.convert_times(times)
    source_index = times if isinstance(times, pd.Index) else None
    continuation = None if history is None else Continuation(history)
    rows = read_rows(model, clock, index, normalize_inputs(inputs), source_index, continuation)[0]
    if fitted_inputs is not None:
        require_observation_inputs(
            model.family,
            rows.observation_inputs,
            set(fitted_inputs) - set(model.family.derived_inputs),
        )
    require_complete_inputs(rows, index)
    return index, rows
