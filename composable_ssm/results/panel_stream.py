"""Online filtering of a whole panel."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Unpack

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from .._types import Array
from ..data.columns import to_numbers
from ..data.covariate_history import CovariateHistory
from ..data.covariates import Continuation
from ..data.dataset import PlaceholderFamily
from ..data.keys import convert_keys
from ..data.missing_data import PanelDataPolicy, RowTimes
from ..data.observation_inputs import Inputs, normalize_inputs
from ..data.panel import Panel, as_panel
from ..data.panel_reader import NO_OBSERVATIONS_MESSAGE, read_panel_series
from ..data.row_validation import require_observation_inputs
from ..data.series import SeriesData, SeriesMetadata
from ..data.series_reader import mark_censored_rows
from ..data.time_points import TimePoints
from ..estimation.executors import PredictionExecutor
from ..model.alternatives import merge_input_leaves
from ..model.base import Model
from ..model.registry import Saveable
from ..panel.aggregation.dependence import RESIDUAL_WINDOW
from ..panel.aggregation.totals import JointPredictor
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.panel_metadata import PanelMetadata, QueryReader
from ..panel.fitted.time_axis import TimeAxis
from ..streaming.bank_predictors import create_series_predictors
from ..streaming.covariates import (
    create_stream_history,
    extend_stream_history,
    refresh_buffered_features,
)
from ..streaming.filter_banks import IndependentFilterBank
from ..streaming.imputer_window import ImputerWindow
from ..streaming.initial_banks import create_panel_bank
from ..streaming.outlier_gate import UPDATE_COLUMNS, ObservationBatch
from ..streaming.reorder_buffer import ReorderBuffer, compute_max_step
from ..streaming.validation import (
    StreamQueryValidator,
    create_stream_time_axis,
    find_unsupported_rows,
)
from .panel_predictions import PanelForecaster
from .stream import build_update_table
from .tables import build_quantile_levels


@dataclass(eq=False, repr=False)
class PanelStream(PanelForecaster, Saveable):
    """An online filter for every series of a panel, in constant memory.

    It predicts as the panel's result does, from its last time on. A series without new observations
    follows the others through any shared factors or `Neighbours`.
    """

    keys: pd.Index
    seed: int
    _input_model: Model
    _metadata: SeriesMetadata
    _time_name: Any
    _fitted_indices: Array
    _policy: PanelDataPolicy
    _recent_residuals: list[tuple[Array, Array]]  # for the copula in totals
    _buffer: ReorderBuffer
    _imputer_window: ImputerWindow | None
    # The policy and the imputer window at the checkpoint of ``_buffer``.
    _checkpoint: tuple[PanelDataPolicy, ImputerWindow | None] | None = None
    _cold_start_series: dict[int, list[int]] = field(default_factory=dict)  # as in `PanelResult`
    # By index among the fitted series, if the model reads X. It is replaced, and never mutated.
    _histories: dict[int, CovariateHistory] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._clock = self._metadata.clock
        self._lock = threading.RLock()
        self._max_step = compute_max_step(self._metadata, self._buffer.current.bank.timestamp)
        self._fitted_keys = self.keys[self._fitted_indices]

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return type(self), tuple(
                getattr(self, stream_field.name) for stream_field in fields(self)
            )

    def to_serializable(self) -> Any:
        return type(self)(*self.__reduce__()[1])

    @property
    def time(self) -> Any:
        """The time of the last update."""
        return self._clock.to_times(np.array([self._buffer.current.bank.timestamp]))[0]

    @property
    def _panel_metadata(self) -> PanelMetadata:
        return PanelMetadata(
            self.keys,
            self._fitted_indices,
            self._cold_start_series,
            self._policy,
            self._clock,
            self._time_name,
        )

    @property
    def _query_readers(self) -> Sequence[QueryReader]:
        validator = StreamQueryValidator(
            self._input_model, self._metadata, self._buffer.current.bank.timestamp
        )
        return [
            validator._replace(history=self._histories.get(series_index)).read_query
            for series_index in range(len(self._panel_metadata.predictable_indices))
        ]

    @property
    def _time_axis(self) -> TimeAxis:
        return create_stream_time_axis(self._metadata, self._time_name, self.time)

    @property
    def _joint_predictor(self) -> JointPredictor:
        bank = self._buffer.current.bank
        predictors = create_series_predictors(bank, len(self._fitted_indices), self._clock.unit)
        if self._imputer_window:
            predictors = self._imputer_window.attach_to_predictors(predictors, self._clock)
        get_residuals = (lambda: self._recent_residuals) if self._recent_residuals else None
        return self._panel_metadata.create_joint_predictor(
            predictors, get_residuals, PredictionExecutor()
        )

    def update(
        self, t: Any, y: Any = None, level: float = 0.95, **inputs: Unpack[Inputs]
    ) -> pd.DataFrame:
        """Assimilate observations of any series; return a row for each, as `Stream.update` does.

        Parameters
        ----------
        t, y : time, and Series or dict by key
            The observations at one time. Alternatively, pass only a `Panel` or a wide DataFrame.
        level : float
            The probability of the interval.
        """
        inputs = normalize_inputs(inputs)  # type: ignore[assignment]
        with self._lock:
            if y is None:
                return self._update_from_panel(self._as_panel(t), inputs, level)
            y = pd.Series(y)
            if inputs or self._input_model.columns_read or self._needs_whole_rounds:
                return self._update_from_panel(self._create_round_panel(t, y), inputs, level)
            batch = self._read_single_time(t, y)
            rows = RowTimes(
                self._fitted_indices[batch.rows.get_series_indices()],
                batch.rows.timestamps,
                ~np.isnan(batch.y),
            )
            return self._update_from_batch(
                batch,
                level,
                rows.timestamps,
                lambda policy, timestamp: policy.add_rows(
                    self.keys, rows.select(rows.timestamps <= timestamp)
                ),
            )

    def _select_base(
        self, timestamps: Array
    ) -> tuple[ReorderBuffer, PanelDataPolicy, ImputerWindow | None]:
        """Return the state that ``timestamps`` continue from: the latest, or the checkpoint."""
        buffer = self._buffer.select_base(timestamps)
        if buffer is self._buffer:
            return buffer, self._policy, self._imputer_window
        assert self._checkpoint is not None
        return buffer, *self._checkpoint

    @property
    def _needs_whole_rounds(self) -> bool:
        """Whether a series' value at a time depends on which other rows come with it."""
        return self._policy.absent == "zero" or self._policy.ties == "sum"

    def _update_from_panel(
        self, panel: Panel, inputs: Mapping[str, Any], level: float
    ) -> pd.DataFrame:
        without_zeros = panel.apply_policy(self._policy, self.keys, self._clock)
        rows = without_zeros.get_row_times(np.arange(len(without_zeros)))
        timestamps = rows.timestamps[rows.is_observed]
        buffer, policy, _ = self._select_base(timestamps)
        timestamp = buffer.current.bank.timestamp
        last_time = self._clock.to_times(np.array([timestamp]))[0]
        panel = self._panel_metadata.apply_policy(
            panel,
            last_time,
            self._metadata.frequency,
            timestamp + buffer.get_max_time_step(timestamp),
        )
        series_data = self._read_panel(panel, inputs)
        batch = self._build_batch(series_data)
        if panel.absent == "zero" or panel.ties == "sum":
            self._validate_unseen_times(batch, panel, policy)
        table = self._update_from_batch(
            batch,
            level,
            timestamps,
            lambda policy, timestamp: panel.extend_policy(policy, self.keys, timestamp),
            dict(series_data),
        )
        self._histories = self._histories | {
            index: extend_stream_history(
                self._histories[index], self._input_model, data, self._buffer
            )
            for index, data in series_data
            if index in self._histories
        }
        return table

    def _validate_unseen_times(
        self, batch: ObservationBatch, panel: Panel, policy: PanelDataPolicy
    ) -> None:
        """Raise for a row whose time already has a zero or a sum, which a filter cannot revise."""
        if not len(policy.last_observed_timestamps):
            return
        timestamps = batch.rows.timestamps
        last_timestamps = policy.last_observed_timestamps[
            self._fitted_indices[batch.rows.get_series_indices()]
        ]
        is_seen = (
            timestamps <= last_timestamps
            if panel.absent == "zero"
            else timestamps == last_timestamps
        )
        is_seen &= timestamps >= self._buffer.get_earliest_timestamp()
        if is_seen.any():
            keyword = "absent='zero'" if panel.absent == "zero" else "ties='sum'"
            raise ValueError(
                f"Nothing was updated. Under {keyword}, all rows of a time must come in one call, "
                f"and {self._clock.to_times(timestamps[is_seen])[0]} has been read. To restate it, "
                "use the result's update."
            )

    @show_elapsed_time("Filtering")
    def _update_from_batch(
        self,
        batch: ObservationBatch,
        level: float,
        given_timestamps: Array,
        extend_policy: Callable[[PanelDataPolicy, float], PanelDataPolicy],
        series_data: Mapping[int, SeriesData] = {},
    ) -> pd.DataFrame:
        """Do `update`. ``extend_policy`` adds the given rows up to a timestamp to a policy."""
        batch = batch.take_rows(
            np.lexsort((batch.rows.get_series_indices(), batch.rows.timestamps))
        )
        keys = self._fitted_keys[batch.rows.get_series_indices()]
        times = self._clock.to_times(batch.rows.timestamps)
        index = pd.MultiIndex.from_arrays(
            [
                *map(keys.get_level_values, range(keys.nlevels)),
                times.rename(self._time_name or "time"),
            ]
        )
        if not len(batch.y):
            self._policy = extend_policy(self._policy, self._buffer.current.bank.timestamp)
            return build_update_table(np.empty((0, len(UPDATE_COLUMNS))), index)
        StreamQueryValidator(
            self._input_model, self._metadata, self._buffer.get_earliest_timestamp()
        ).validate_batch(batch, self._buffer)
        _, policy, imputer_window = self._select_base(given_timestamps)
        buffer = refresh_buffered_features(
            self._buffer, self._histories, self._input_model, series_data
        )
        table, buffer = buffer.update(
            batch, build_quantile_levels(level), self._max_step, given_timestamps
        )

        def extend_state(timestamp: float) -> tuple[PanelDataPolicy, ImputerWindow | None]:
            assimilated = batch.take_rows(
                (table[:, -1] == 0) & (batch.rows.timestamps <= timestamp)
            )
            return extend_policy(
                policy, timestamp
            ), imputer_window and imputer_window.append_observations(*assimilated, self._clock)

        checkpoint = self._checkpoint
        if buffer.checkpoint is None:
            checkpoint = None
        elif (
            self._buffer.checkpoint is None
            or buffer.checkpoint.current is not self._buffer.checkpoint.current
        ):
            checkpoint = extend_state(buffer.checkpoint.current.bank.timestamp)
        self._policy, self._imputer_window = extend_state(buffer.current.bank.timestamp)
        self._buffer = buffer
        self._checkpoint = checkpoint
        return build_update_table(table, index)

    def _create_round_panel(self, t: Any, y: pd.Series) -> Panel:
        index = self._clock.convert_times([t])
        if not self._needs_whole_rounds:
            return Panel(pd.DataFrame([y.to_numpy()], index, y.index))
        # In a long frame, NaN is missing whatever absent rows are.
        keys = convert_keys(y.index, self.keys).set_names(self.keys.names)
        frame = keys.to_frame(index=False).set_axis(index.repeat(len(y)))
        value_name = "_".join(map(str, ["value", *keys.names]))
        frame[value_name] = y.to_numpy()
        return Panel(frame, value=value_name, keys=list(keys.names), ties=self._policy.ties)  # type: ignore[arg-type]

    def _as_panel(self, table: Any) -> Panel:
        if isinstance(table := as_panel(table, self._policy.ties), Panel):
            return table
        if isinstance(table, pd.DataFrame) and set(self.keys.names) <= set(table.columns):
            raise TypeError("This table is long. Give it as cs.Panel(table, time=, value=, keys=).")
        return Panel(table)

    def _get_series_indices(self, keys: pd.Index) -> Array:
        """Return the index of each of ``keys`` among the predictable series; -1 if unfitted."""
        series_indices = self._fitted_keys.get_indexer(keys)
        if (series_indices < 0).any() and not (is_known := keys.isin(self.keys)).all():
            raise KeyError(
                f"The stream has no series {keys.tolist()[is_known.argmin()]!r}. Add it with the "
                "result's update, and start a new stream."
            )
        return series_indices

    def _validate_batch(self, batch: ObservationBatch) -> ObservationBatch:
        """Drop unfitted series' rows; raise for a value that no candidate family supports."""
        if ((is_unfitted := batch.rows.get_series_indices() < 0) & ~np.isnan(batch.y)).any():
            message = "Observations of series that were never fitted are ignored. Fit them again."
            warnings.warn(message, stacklevel=5)
        bank = self._buffer.current.bank
        batch = batch.take_rows(~is_unfitted)
        rows, y = batch
        is_unsupported = np.isinf(y) | find_unsupported_rows(bank, batch)
        if is_unsupported.any():
            key = self._fitted_keys.tolist()[rows.get_series_indices()[is_unsupported.argmax()]]
            raise ValueError(
                f"Nothing was updated: the family of {key!r} "
                f"cannot give {y[is_unsupported.argmax()]:g}. Correct that observation, or set it "
                "to NaN."
            )
        require_observation_inputs(
            self._input_model.family, rows.observation_inputs, self._metadata.input_names
        )
        # Joint filters mark the bounds themselves, for each series and alternative.
        return (
            ObservationBatch(mark_censored_rows(rows, self._input_model.family, y), y)
            if isinstance(bank, IndependentFilterBank)
            else batch
        )

    def _read_single_time(self, t: Any, y: pd.Series) -> ObservationBatch:
        index = self._clock.convert_times([t])
        series_indices = self._get_series_indices(
            convert_keys(y.index, self.keys) if len(y) else self.keys[:0]
        )
        timestamps, local_times = (
            array.repeat(len(y))
            for array in (self._clock.to_timestamps(index), self._clock.to_local_times(index))
        )
        return self._validate_batch(
            ObservationBatch(
                TimePoints(
                    timestamps, self._clock.unit, local_times, {}, {}, series_index=series_indices
                ),
                to_numbers(y, "y"),
            )
        )

    def _read_panel(self, panel: Panel, inputs: Mapping[str, Any]) -> list[tuple[int, SeriesData]]:
        """Return each series' index among the fitted series, or -1, with its new rows."""
        input_model = self._input_model
        if "trials" not in input_model.family.accepts:
            input_model = input_model.with_family(PlaceholderFamily())
        series_indices = self._get_series_indices(panel.keys).tolist()
        continuations = {
            key_index: Continuation(self._histories[series_index], allows_missing=False)
            for key_index, series_index in enumerate(series_indices)
            if series_index in self._histories
        }
        series_data, failures = read_panel_series(panel, input_model, inputs, continuations)
        for key_index, reason in failures.items():
            if reason != NO_OBSERVATIONS_MESSAGE:
                raise ValueError(f"Nothing was updated. For {panel.keys[key_index]!r}: {reason}")
        return [(series_indices[key_index], data) for key_index, data in series_data.items()]

    def _build_batch(self, series_data: Sequence[tuple[int, SeriesData]]) -> ObservationBatch:
        batches = []
        for series_index, data in series_data:
            rows, y = data.observed
            if len(y):
                batches.append(ObservationBatch(rows.with_series_index(series_index), y))
        if not batches:
            return ObservationBatch(
                TimePoints(np.empty(0), 1.0, np.empty(0), {}, {}, series_index=np.empty(0, int)),
                np.empty(0),
            )
        return self._validate_batch(ObservationBatch.concatenate(batches))

    def __repr__(self) -> str:
        return f"<Stream of {len(self):,} series at {self.time}>"


def create_panel_stream(core: PanelCore, guard: float | None, lateness: Any) -> PanelStream:
    """Return the stream that continues from the end of ``core``."""
    clock = core.metadata.clock
    first_timestamp, last_timestamp = core.metadata.clock.to_timestamps(pd.Index(core.time_range))
    input_model = merge_input_leaves([member.series[0].model for member in core.members])
    buffer = ReorderBuffer.from_bank(
        create_panel_bank(core, last_timestamp), 0.0, first_timestamp, clock, guard, lateness
    )
    return PanelStream(
        core.best.keys,
        core.best.seed,
        input_model,
        core.longest_series.get_metadata(),
        core.metadata.time_name,
        core.metadata.fitted_indices,
        core.get_complete_policy(),
        [(t[-RESIDUAL_WINDOW:], e[-RESIDUAL_WINDOW:]) for t, e in core.compute_residuals()]
        if core.best.uses_copula
        else [],
        buffer,
        ImputerWindow.from_imputer(core.imputer) if core.uses_imputer else None,
        _cold_start_series=core.best.cold_start_series,
        _histories={
            series_index: history
            for series_index, data in enumerate(core.series_data)
            if (history := create_stream_history(input_model, data, buffer))
        },
    )
