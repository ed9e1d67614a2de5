"""Validation and standardization of training data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..data.columns import to_numbers
from ..data.frames import to_pandas
from ..data.row_validation import raise_for_invalid_row
from ..data.times import Clock, to_index
from ..model.record import validate_choice
from .spec import StateSpace


class Experiment(NamedTuple):
    """Standardized rows in time order (NumPy or JAX); ``time_step`` leads to the next row."""

    time: Any
    time_step: Any
    u: Any
    y: Any  # with missing values carried forward
    is_observed: Any

    def take_rows(self, index: Any) -> Experiment:
        """Select rows, or windows of rows."""
        return Experiment(*(array[index] for array in self))


class RawExperiment(NamedTuple):
    """A validated, sorted frame as arrays, in the data's units."""

    index: pd.Index
    time: Array
    u: Array
    y: Array


def read_frame(spec: StateSpace, frame: Any) -> RawExperiment:
    """Validate a time-indexed ``frame``, and return its ``spec`` columns sorted by time."""
    frame = to_pandas(frame)
    if not isinstance(frame, pd.DataFrame) or not len(frame):
        raise ValueError("frame must be a non-empty DataFrame indexed by time, or a list of them.")
    validate_choice([*spec.inputs, *spec.outputs], list(frame.columns), "The frame has no column")
    index = to_index(frame.index)
    columns = {name: to_numbers(frame[name], str(name)) for name in (*spec.inputs, *spec.outputs)}
    for name, values in columns.items():
        is_invalid = ~np.isfinite(values) if name in spec.inputs else np.isinf(values)
        raise_for_invalid_row(
            is_invalid, values, index, repr(name), "it must be finite; only outputs may be NaN"
        )
    clock = Clock.from_index(index)
    order = index.argsort(kind="stable")
    timestamps = clock.to_timestamps(index)[order]
    u, y = (
        np.reshape([columns[name][order] for name in names], (-1, len(order))).T
        for names in (spec.inputs, spec.outputs)
    )
    return RawExperiment(
        index[order],
        clock.to_local_times(index)[order[0]] + (timestamps - timestamps[0]) / clock.unit,
        u,
        y,
    )


class Scaling(NamedTuple):
    """The (mean, sd) of the inputs, outputs and times, and the nominal time step."""

    u: tuple[Array, Array]
    y: tuple[Array, Array]
    time: tuple[float, float]
    time_step: float
    in_days: bool
    discrete: bool

    @classmethod
    def from_tables(cls, spec: StateSpace, tables: Sequence[RawExperiment]) -> Scaling:
        """Estimate the scaling from the training data, and resolve ``time="auto"``."""
        time, u, y = (
            np.concatenate([getattr(table, name) for table in tables])
            for name in ("time", "u", "y")
        )
        time_steps = np.concatenate([np.diff(table.time) for table in tables])
        if np.isnan(y).all(axis=0).any() or not (time_steps > 0).any():
            raise ValueError("Training needs several times, and some values of every output.")
        is_regular = np.abs(time_steps / np.median(time_steps[time_steps > 0]) - 1) < 0.05
        time_mode = spec.time
        if spec.known is not None:
            time_mode = "discrete" if spec.known.is_discrete else "continuous"

        def compute_mean_and_sd(values: Array) -> Any:
            sd = np.nanstd(values, axis=0) if values.size else np.empty(0)
            return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0), np.where(
                sd > 0, sd, 1.0
            )

        discrete = time_mode == "discrete" or (time_mode == "auto" and bool(is_regular.all()))
        time_step = float(
            time_steps[is_regular].mean() if discrete else np.median(time_steps[time_steps > 0])
        )
        return cls(
            compute_mean_and_sd(u),
            compute_mean_and_sd(y),
            (float(time.mean()), float(time.std())),
            time_step,
            tables[0].index.dtype.kind in "Mm",
            discrete,
        )

    def standardize_table(self, table: RawExperiment) -> Experiment:
        """Standardize ``table``, forward-filling its missing outputs."""
        if (table.index.dtype.kind in "Mm") != self.in_days:
            raise ValueError(
                f"The model's times are {'dates' if self.in_days else 'numbers'}. frame must have "
                "an index of that type."
            )
        time_steps = np.diff(table.time, append=table.time[-1] + self.time_step) / self.time_step
        is_irregular = np.abs(time_steps - 1) > 0.15
        if self.discrete and is_irregular.any():
            raise ValueError(
                f"The model's time step is {self.time_step:g}, but the time step after "
                f"{table.index[is_irregular.argmax()]} differs. Pass each evenly spaced segment "
                "as a separate frame, or use time='continuous'."
            )
        y = (table.y - self.y[0]) / self.y[1]
        filled = pd.DataFrame(y).ffill().fillna(0.0).to_numpy()
        return Experiment(
            (table.time - self.time[0]) / self.time[1],
            time_steps,
            (table.u - self.u[0]) / self.u[1],
            filled,
            ~np.isnan(y),
        )
