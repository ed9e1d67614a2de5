"""Control inputs that change between observations, under a zero-order hold."""

from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..model.base import Model
from .times import Clock, to_index


def has_timed_inputs(model: Model, X: Any, *, has_numeric_index: bool) -> bool:
    """Return whether ``X`` gives a system's control inputs with its own time index.

    A RangeIndex counts as times only if the observations' index is numeric too.
    """
    if not (model.input_columns and isinstance(X, pd.Series | pd.DataFrame)):
        return False
    return has_numeric_index or not isinstance(X.index, pd.RangeIndex)


def insert_input_times(y: pd.DataFrame, X: Any) -> pd.DataFrame:
    """Return ``y`` with a NaN row at each time of ``X`` that lies between observations."""
    if not len(y):
        return y
    index = to_index(y.index)
    times = Clock.from_index(index).convert_times(X.index, "X time")
    extra_times = times[(times > index.min()) & (times < index.max())].difference(index)
    return (
        pd.concat([y.set_axis(index), y.iloc[:0].reindex(extra_times)]).sort_index(kind="stable")
        if len(extra_times)
        else y
    )


def validate_input_times(
    model: Model, clock: Clock, X: Any, last_timestamp: float, timestamps: Array
) -> None:
    """Raise ValueError if ``timestamps`` skip a time of ``X`` after ``last_timestamp``."""
    if has_timed_inputs(model, X, has_numeric_index=False) and len(timestamps):
        times = clock.convert_times(X.index, "X time")
        input_timestamps = clock.to_timestamps(times)
        is_skipped = (
            (input_timestamps > last_timestamp)
            & (input_timestamps < timestamps.max())
            & ~np.isin(input_timestamps, timestamps)
        )
        if is_skipped.any():
            raise ValueError(
                f"X sets the inputs at {times[is_skipped][0]}, which these times skip. Include all "
                "of its times, with NaN for any observation, and select the rows that you want "
                "afterwards."
            )
