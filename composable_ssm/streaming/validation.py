"""Validation of the queries and observations of a stream."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from .._types import Array
from ..data.control_inputs import validate_input_times
from ..data.covariate_history import CovariateHistory
from ..data.queries import read_query
from ..data.row_validation import is_outside_support
from ..data.series import SeriesMetadata
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import Kind
from ..model.base import Model
from ..panel.fitted.time_axis import TimeAxis
from .averaged_filter_bank import AveragedFilterBank
from .filter_banks import FilterMixture, IndependentFilterBank
from .outlier_gate import FilterBank, ObservationBatch
from .panel_filter import JointFilterBank
from .reorder_buffer import ReorderBuffer


class StreamQueryValidator(NamedTuple):
    """Validates a stream's query and update times, which may not precede ``timestamp``."""

    model: Model
    metadata: SeriesMetadata
    timestamp: float
    history: CovariateHistory | None = None

    def _raise_too_early(self, timestamp: float) -> NoReturn:
        requested_time, earliest_time = self.metadata.clock.to_times(
            np.array([timestamp, self.timestamp])
        )
        raise ValueError(
            f"The time {requested_time} is before {earliest_time}, and a stream cannot go back "
            "further. Start one with a longer lateness=, or use the fit's update."
        )

    def validate_batch(self, batch: ObservationBatch, buffer: ReorderBuffer) -> None:
        """Raise ValueError if every row is too late or, without a guard, if any row is."""
        if batch.rows.timestamps[-1 if buffer.guard else 0] < self.timestamp:
            self._raise_too_early(batch.rows.timestamps[0])

    def read_query(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, TimePoints]:
        """Validate prediction ``times`` and ``inputs``; return their index and time points."""
        fitted_inputs = None if kind == "signal" else self.metadata.input_names
        clock = self.metadata.clock
        index, rows = read_query(self.model, clock, times, inputs, fitted_inputs, self.history)
        validate_input_times(self.model, clock, inputs.get("X"), self.timestamp, rows.timestamps)
        if rows.timestamps.min(initial=np.inf) < self.timestamp:
            self._raise_too_early(rows.timestamps.min())
        return index, rows


def create_stream_time_axis(metadata: SeriesMetadata, name: Hashable, last_time: Any) -> TimeAxis:
    """Return the time_axis of a stream whose last update was at ``last_time``."""

    def get_frequency() -> Any:
        if metadata.frequency is None:
            raise ValueError("This stream does not know its usual spacing. Pass freq=.")
        return metadata.frequency

    return TimeAxis(metadata.clock, name, last_time, get_frequency)


def find_unsupported_rows(bank: FilterBank, batch: ObservationBatch) -> Array:
    """Return a mask of the rows whose value is outside the support of every candidate's family."""
    rows, y = batch
    if isinstance(bank, FilterMixture):
        families = (
            item.bound.model.family.bind_inputs(**rows.observation_inputs) for item in bank.filters
        )
        return np.all([is_outside_support(family, y) for family in families], axis=0)
    if isinstance(bank, IndependentFilterBank):
        is_unsupported = np.zeros(len(y), bool)
        for series_index, row_indices, series_batch in bank.split_by_series(batch):
            is_unsupported[row_indices] = find_unsupported_rows(
                bank.series[series_index], series_batch
            )
        return is_unsupported
    if isinstance(bank, AveragedFilterBank):
        is_outside = np.array([find_unsupported_rows(candidate, batch) for candidate in bank.banks])
        return np.all(is_outside | (bank.weights[rows.get_series_indices()].T == 0), axis=0)
    assert isinstance(bank, JointFilterBank)
    return is_outside_support(bank.stack.models[0].family, y)
