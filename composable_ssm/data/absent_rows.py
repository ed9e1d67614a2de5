"""Whether a panel's absent rows are zeros, and the times and covariates of those zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from . import grids
from .times import Clock

# The fraction of rows that must be absent before their meaning matters.
_MIN_ABSENT_FRACTION = 0.02
# The fraction of values equal to 1 from which a count distribution would have given zeros too.
_MIN_ONES_FRACTION = 0.03
# A maximum is the end of a scale if counts would have exceeded it this often: exp(-5) is 0.7%.
_MIN_EXPECTED_EXCEEDANCES = 5.0
# Values needed to compare the number of absent rows with the number of zeros that they predict.
_MIN_SAMPLE_SIZE = 200
# The factor within which those two numbers must agree.
_ZERO_COUNT_FACTOR = 2.0
# The probability below which the absence before a series' first row is not a run of zeros.
_LATE_START_PROBABILITY = 0.001

_REMEDY = (
    "If a time with no row had nothing to count, pass absent='zero' to Panel; if it was not "
    "measured, absent='missing'."
)


def infer_absent(series: Sequence[tuple[Array, Array]], time_count: int) -> tuple[str, str]:
    """Return the meaning of absent rows, and an error message if the data cannot tell.

    ``series`` has each series' values, and their indices among the panel's distinct times.
    """
    values = np.concatenate([values for values, _ in series])
    spans = np.array([np.ptp(indices) + 1 for _, indices in series])
    absent_counts = spans - [len(np.unique(indices)) for _, indices in series]
    fractions = absent_counts / spans
    # Series at times of their own are each absent from nearly all the panel's.
    is_on_grid = len(values) > 1.5 * time_count
    if not (is_on_grid and fractions.mean() > _MIN_ABSENT_FRACTION and (values > 0).all()):
        return "missing", ""
    is_integer = np.isfinite(values).all() and not (values % 1).any()
    if is_integer and (values == 1).mean() > _MIN_ONES_FRACTION:
        if _is_zero_truncated(values, absent_counts.sum()):
            return "zero", ""
        return "missing", f"Values are whole numbers from 1, and rows are absent. {_REMEDY}"
    # Sensors drop out whatever they read, but it is the small sellers that have days off.
    sizes = np.log([values.mean() for values, _ in series])
    if len(series) < 8 or not np.ptp(fractions) or np.ptp(sizes) < 1:
        return "missing", ""
    correlation = np.corrcoef(np.argsort(np.argsort(sizes)), fractions)[0, 1]
    if correlation < -max(0.6, 3 / len(series) ** 0.5):
        message = "No value is 0, and the smaller a series is, the more rows it lacks."
        return "missing", f"{message} {_REMEDY}"
    return "missing", ""


def _is_zero_truncated(values: Array, absent_count: int) -> bool:
    """Return whether positive integers are counts without their zeros, and not levels of a scale.

    In any mixture of Poisson distributions, the frequencies f satisfy f[0] ≥ f[1]² / (2 f[2]),
    and (k + 1) f[k + 1] / f[k] does not decrease with k.
    """
    maximum = values.max()
    if maximum == 1:
        return True
    rate = values[values > 1].sum() / (values < maximum).sum()
    if (values == maximum).sum() * rate / (maximum + 1) > _MIN_EXPECTED_EXCEEDANCES:
        return False
    one_count = (values == 1).sum()
    runner_up_count = np.unique(values[values > 1], return_counts=True)[1].max()
    # Frequencies that rise towards 1, by two standard errors, go on rising to 0.
    if one_count - runner_up_count > 2 * np.sqrt(one_count + runner_up_count):
        return True
    ratio = one_count**2 / (2 * (values == 2).sum() + 2) / absent_count
    return len(values) >= _MIN_SAMPLE_SIZE and 1 / _ZERO_COUNT_FACTOR < ratio < _ZERO_COUNT_FACTOR


def get_steps_between(start: Any, stop: Any, clock: Clock, spacing: Any) -> pd.Index:
    """Return the times at ``spacing`` after ``start``, up to and including ``stop``."""
    span = stop - start if clock.in_days else float(stop - start)
    steps = grids.build_future_times(start, clock, span, spacing)
    return steps[steps <= stop]


def find_first_zero(time_indices: Array, time_count: int) -> int:
    """Return the time index from which a series' absent rows are zeros."""
    first = int(time_indices.min())
    # A series that is seldom absent once it has begun was not there before.
    absent_fraction = 1 - len(np.unique(time_indices)) / (time_count - first + 1)
    return first if absent_fraction**first < _LATE_START_PROBABILITY else 0


def fill_covariate(column: Array, groupings: Sequence[Array]) -> Array:
    """Fill the missing values of a column that is constant within the groups of some grouping."""
    values = pd.Series(column)
    for groups in groupings:
        grouped = values.groupby(groups)
        if grouped.nunique().max() == 1 and grouped.count().max() > 1:
            return values.fillna(grouped.transform("first")).to_numpy(column.dtype)
    return column
