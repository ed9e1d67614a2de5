"""Checks of each row's observation and inputs, with errors that name the row."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..model.families.base import Family
from ..model.parameter_roles import REAL
from .observation_inputs import INPUT_SPECS
from .ranges import UnsupportedError, looks_like_code
from .time_points import TimePoints


def raise_for_invalid_row(
    is_invalid: Array,
    values: Array,
    index: pd.Index,
    label: str,
    requirement: str,
    error_type: type[ValueError] = ValueError,
) -> None:
    """Raise ``error_type`` for the first row where ``is_invalid`` is set, if any."""
    if is_invalid.any():
        row = int(is_invalid.argmax())
        formatted_value = "missing" if np.isnan(values[row]) else f"{values[row]:.12g}"
        raise error_type(
            f"{label} is {formatted_value} in row {row} (time {index[row]}), but {requirement}."
        )


def require_complete_inputs(rows: TimePoints, index: pd.Index, is_required: Any = True) -> None:
    """Raise ValueError for a missing or invalid input in a row where ``is_required`` is set."""
    for name, column in rows.X.items():
        message = "it must be finite. Give X a value at that time"
        if "width" in rows.observation_inputs:
            message += ", and values up to the end of the interval that starts there"
        raise_for_invalid_row(
            ~np.isfinite(column) & is_required, column, index, f"X[{name!r}]", message
        )
    for name, column in rows.observation_inputs.items():
        requirement, is_valid, _ = INPUT_SPECS[name]
        with np.errstate(invalid="ignore"):
            is_invalid = ~(np.isfinite(column) & is_valid(column)) & is_required
        raise_for_invalid_row(
            is_invalid,
            column,
            index,
            name,
            f"it must be finite and {requirement}. Correct or drop that row",
        )


def require_observation_inputs(
    family: Family, input_names: Collection[str], fitted_inputs: Collection[str] = ()
) -> None:
    """Raise ValueError if ``input_names`` lacks ``trials``, or an ``exposure`` of the fit."""
    if "trials" in family.accepts and "trials" not in input_names:
        raise ValueError(
            f"{type(family).__name__} needs trials=, the number of trials at each time."
        )
    if "exposure" in fitted_inputs and "exposure" not in input_names:
        raise ValueError("The fit used exposure=, so give it for these times too (1 gives a rate).")


def is_outside_support(family: Family, y: Array) -> Array:
    """Return a mask of the values of ``y`` that are outside the support of ``family``."""
    low, high = family.support
    y = family.clip_to_limits(y)
    if family.discrete:
        return (y < low) | (y > high) | ((y % 1 > 0) & (not family.inferred))
    if family.inferred and family.is_kalman_exact:
        return np.zeros(y.shape, bool)
    is_outside = ((y < low) if family.includes_lower_bound else (y <= low)) | (y >= high)
    return is_outside & (family.exposure != 0)


def require_support(family: Family, y: Array, index: pd.Index) -> None:
    """Raise for the first value of ``y`` that is infinite or outside the support of ``family``."""
    raise_for_invalid_row(
        np.isinf(y), y, index, "y", "observations must be finite. Correct it, or set it to NaN"
    )
    if not np.all(family.exposure):
        requirement = "with no exposure nothing is counted: y must be 0 or NaN where exposure is 0"
        raise_for_invalid_row((family.exposure == 0) & (y > 0), y, index, "y", requirement)
    low, high = family.support
    if family.discrete:
        upper_label = "trials" if "trials" in family.accepts else f"{high:g}"
        requirement = "whole numbers from 0" + (
            "" if upper_label == "inf" else f" to {upper_label}"
        )
    elif (low, high) == REAL:
        return
    else:
        requirement = f"{'at least' if family.includes_lower_bound else 'above'} {low:g}"
        requirement += "" if high == np.inf else f" and below {high:g}"
    requirement = f"{type(family).__name__} observations are {requirement}"
    remedy = "Correct it, set it to NaN, or choose another family"
    raise_for_invalid_row(
        is_outside_support(family, y), y, index, "y", f"{requirement}. {remedy}", UnsupportedError
    )


def warn_of_sentinel_values(y: Array) -> None:
    """Warn if a sentinel such as -999 repeats in ``y``, far from all other observations."""
    for extreme in (np.nanmin(y), np.nanmax(y)):
        if looks_like_code(extreme) and (y == extreme).sum() > 1:
            other_values = y[np.isfinite(y) & (y != extreme)]
            if len(other_values) > 5 and np.abs(other_values - extreme).min() > max(
                0.5 * abs(extreme), other_values.std() / 2
            ):
                warnings.warn(
                    f"y is {extreme:g} in {(y == extreme).sum()} rows, far from every other "
                    f"observation. If that marks missing data, pass y.replace({extreme:g}, "
                    "np.nan).",
                    stacklevel=5,
                )
