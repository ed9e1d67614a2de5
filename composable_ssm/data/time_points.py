"""Time points with their covariates and observation inputs, and the time steps between them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._compile import kernel
from .._types import Array
from .covariate_paths import CovariatePath


class TimePoints(NamedTuple):
    """The times, covariates and observation inputs of some rows, without the observed values."""

    timestamps: Array  # elapsed time
    unit: float  # timestamp units per unit of model time
    local_times: Array  # in the model's unit of time
    X: dict[Hashable, Array]
    observation_inputs: dict[str, Array]  # exposure, trials, noise_sd, censored and so on
    output: Array | None = None  # output index of each row, if there are several outputs
    # For rows that are intervals, the columns of X that change inside them. Never mutated.
    paths: Mapping[Hashable, CovariatePath] = {}
    series_index: Array | None = None  # of each row, if the rows come from several series

    def get_path(self, name: Hashable) -> CovariatePath:
        """Return the values of a column of ``X`` inside each row's interval."""
        if name in self.paths:
            return self.paths[name]
        return CovariatePath.from_constants(self.timestamps, self.X[name])

    def take_rows(self, index: Any) -> TimePoints:
        """Return the rows selected by ``index``."""
        return TimePoints(
            self.timestamps[index],
            self.unit,
            self.local_times[index],
            {name: column[index] for name, column in self.X.items()},
            {name: column[index] for name, column in self.observation_inputs.items()},
            None if self.output is None else self.output[index],
            {name: path.take(index) for name, path in self.paths.items()},
            None if self.series_index is None else self.series_index[index],
        )

    def with_series_index(self, series_index: int) -> TimePoints:
        """Return a copy whose rows all belong to the panel's series at ``series_index``."""
        return self._replace(series_index=np.full(len(self.timestamps), series_index))

    def get_series_indices(self) -> Array:
        """Return each row's series index, which is 0 for the rows of a single series."""
        if self.series_index is None:
            return np.zeros(len(self.timestamps), np.intp)
        return self.series_index


def build_placeholder_row(
    timestamp: float, time_unit: float, columns: Iterable[Hashable]
) -> TimePoints:
    """Return one row with local time and covariates 0, for computing only the transition to it."""
    return TimePoints(
        np.array([timestamp], float),
        time_unit,
        np.zeros(1),
        dict.fromkeys(columns, np.zeros(1)),
        {},
    )


def concatenate_rows(parts: Sequence[TimePoints]) -> TimePoints:
    """Concatenate ``parts``, keeping the observation inputs common to all, and any censoring."""
    if any("censored" in part.observation_inputs for part in parts):
        parts = [
            part._replace(
                observation_inputs={"censored": 0 * part.timestamps} | part.observation_inputs
            )
            for part in parts
        ]
    first = parts[0]
    common_names = [
        name
        for name in first.observation_inputs
        if all(name in part.observation_inputs for part in parts)
    ]
    return TimePoints(
        np.concatenate([part.timestamps for part in parts]),
        first.unit,
        np.concatenate([part.local_times for part in parts]),
        {name: np.concatenate([part.X[name] for part in parts]) for name in first.X},
        {
            name: np.concatenate([part.observation_inputs[name] for part in parts])
            for name in common_names
        },
        None if first.output is None else np.concatenate([part.output for part in parts]),
        {
            name: CovariatePath.concatenate([part.get_path(name) for part in parts])
            for name in first.X
            if any(name in part.paths for part in parts)
        },
        None
        if first.series_index is None
        else np.concatenate([part.get_series_indices() for part in parts]),
    )


@kernel
def _index_time_steps(
    timestamps: Array,
    previous_timestamp: float,
    step_index: Array,
    time_steps: Array,
    hash_table: Array,
) -> int:
    bits = time_steps.view(np.uint64)
    count = 0
    for row in range(len(timestamps)):
        time_steps[count] = abs(timestamps[row] - previous_timestamp)
        previous_timestamp = timestamps[row]
        # A 512-slot Fibonacci hash table finds most repeats; a miss only adds a duplicate entry.
        slot = (bits[count] * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(55)
        if time_steps[count] == 0.0:
            step_index[row] = -1
        elif hash_table[slot] < count and time_steps[hash_table[slot]] == time_steps[count]:
            step_index[row] = hash_table[slot]
        else:
            step_index[row] = hash_table[slot] = count
            count += 1
    return count


def index_time_steps(rows: TimePoints, previous_timestamp: float, step_index: Array) -> Array:
    """Return the mostly distinct time steps that precede ``rows``, in the model's unit of time.

    ``step_index`` receives each row's index into the result, or -1 for a time step of zero.
    """
    time_steps = np.empty(len(rows.timestamps))
    count = _index_time_steps(
        rows.timestamps, float(previous_timestamp), step_index, time_steps, np.zeros(512, np.intp)
    )
    return time_steps[:count] / rows.unit


def compute_typical_time_step(time_steps: Array, quantile: float = 0.5) -> float:
    """Return the mean of the time steps within 12% of their ``quantile``, since months vary."""
    if not time_steps.any():
        return 1.0
    reference_step = np.quantile(time_steps[time_steps > 0], quantile, method="lower")
    return float(time_steps[np.abs(time_steps / reference_step - 1) < 0.12].mean())


def repeat_for_outputs(rows: TimePoints, count: int) -> TimePoints:
    """Repeat each row for each of ``count`` outputs."""
    repeated = rows.take_rows(np.repeat(np.arange(len(rows.timestamps)), count))
    return repeated._replace(output=np.tile(np.arange(count), len(rows.timestamps)))
