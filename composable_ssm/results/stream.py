"""Online filtering."""

import math
import threading
from collections.abc import Hashable, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from .._types import Array
from ..data.control_inputs import validate_input_times
from ..data.covariate_history import CovariateHistory
from ..data.covariates import Continuation
from ..data.dataset import PlaceholderFamily
from ..data.observation_inputs import Inputs, normalize_inputs
from ..data.row_validation import (
    require_complete_inputs,
    require_observation_inputs,
    require_support,
)
from ..data.series import SeriesData, SeriesMetadata
from ..data.series_reader import read_series
from ..data.tables import set_time_index
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import Kind
from ..inference.predictive.predictor import Predictor
from ..inference.predictive.tabulated import DensityTableCache
from ..model.alternatives import merge_input_leaves
from ..model.base import Model
from ..model.registry import Saveable
from ..panel.fitted.series import translate_likelihood_errors
from ..panel.fitted.time_axis import TimeAxis
from ..streaming.covariates import extend_stream_history, refresh_buffered_features
from ..streaming.filter_banks import FilterMixture
from ..streaming.outlier_gate import (
    UPDATE_COLUMNS,
    ObservationBatch,
    OutlierGate,
    compute_suspect_threshold,
)
from ..streaming.reorder_buffer import ReorderBuffer, compute_max_step
from ..streaming.scalar_filter import ScalarFilter
from ..streaming.validation import (
    StreamQueryValidator,
    create_stream_time_axis,
    find_unsupported_rows,
)
from .forecaster import Forecaster
from .tables import build_quantile_levels


class Update(NamedTuple):
    """An observation with its one-step prediction, p-value and log density."""

    y: float
    mean: float
    median: float
    sd: float
    lower: float
    upper: float
    p_value: float  # two-sided
    log_density: float
    set_aside: bool = False  # not assimilated: an outlier, late or far ahead


@cache
def _get_cached_quantile_levels(level: float) -> tuple[float, ...]:
    return tuple(build_quantile_levels(level))


def build_update_table(values: Array, index: pd.Index) -> pd.DataFrame:
    """Return ``values`` from `ReorderBuffer.update` as a DataFrame."""
    columns = dict(zip(UPDATE_COLUMNS, values.T, strict=True)) | {"set_aside": values[:, -1] > 0}
    return pd.DataFrame(columns, index)


class Stream(Forecaster, Saveable):
    """An online filter that continues from the end of a result's data, in constant time and memory.

    It uses the same filter as `filter`, so on observations that pass its guard, its outputs equal
    those of one run over all the data. The parameters are fixed at their estimates; from a
    `Posterior`, it is an equally weighted mixture over draws. A stream is thread-safe, and its
    copies are independent.

    Attributes
    ----------
    model : Model
    """

    def __init__(
        self,
        model: Model,
        seed: int,
        metadata: SeriesMetadata,
        buffer: ReorderBuffer,
        history: CovariateHistory | None = None,
    ) -> None:
        self.model = model
        self.seed = seed
        self._metadata = metadata
        self._stored_buffer = buffer
        self._history = history
        self._lock = threading.RLock()
        # After a fast-path update, this is ahead of ``_stored_buffer``.
        self._scalar_filter: ScalarFilter | None = None
        self._loglik = buffer.current.loglik
        self._allows_fast_path = len(self._bank.filters) == 1 and not buffer.lateness
        self._max_step = compute_max_step(metadata, buffer.current.bank.timestamp)
        self._suspect_threshold = compute_suspect_threshold(buffer.guard) if buffer.guard else 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.seed, self._metadata, self._buffer, self._history)

    @property
    def loglik(self) -> float:
        """The log-likelihood of all assimilated observations, including the fitted data."""
        return self._loglik

    @property
    def _buffer(self) -> ReorderBuffer:
        with self._lock:
            buffer = self._stored_buffer
            if self._scalar_filter is None:
                return buffer
            bank = cast(FilterMixture, buffer.current.bank)._replace(
                filters=[self._scalar_filter.to_gaussian_filter()]
            )
            return buffer._replace(current=OutlierGate(bank, self._loglik))

    @property
    def _bank(self) -> FilterMixture:
        return cast(FilterMixture, self._buffer.current.bank)

    @property
    def _output_names(self) -> tuple[Hashable, ...]:
        return self._metadata.outputs

    @property
    def _predictor(self) -> Predictor:
        return self._bank.build_predictor(self._metadata.clock.unit)

    @property
    def time(self) -> Any:
        """The time of the last update."""
        return self._metadata.clock.to_times(np.array([self._bank.timestamp]))[0]

    def _read_query(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, TimePoints]:
        return StreamQueryValidator(
            self._input_model, self._metadata, self._bank.timestamp, self._history
        ).read_query(times, inputs, kind)

    @property
    def _time_axis(self) -> TimeAxis:
        return create_stream_time_axis(self._metadata, None, self.time)

    def update(self, t: Any, y: Any = None, level: float = 0.95, **inputs: Unpack[Inputs]) -> Any:
        """Assimilate one observation or several. If any is invalid, the stream is unchanged.

        Parameters
        ----------
        t, y : scalars or array-like
            Times and observations; NaN only advances the time. Late rows in a batch are marked
            ``set_aside``. A Series or a table with its own times may be the only argument. For
            `Events`, ``y`` counts the events since the previous time.
        level : float
            The probability of the interval.
        **inputs
            ``X=`` and the other `Inputs`.

        Returns
        -------
        Update or DataFrame
            For one observation an `Update`, and for several a row of its fields for each, in time
            order. With several outputs, ``y`` has a value for each, and the table a block of
            columns.
        """
        with self._lock:
            if self._allows_fast_path and (update := self._update_scalar(t, y, level, inputs)):
                return update
            passed_inputs = normalize_inputs(inputs)
            if y is None and (isinstance(t, pd.Series) or np.ndim(t) == 2):
                y = t
                t = None
            is_scalar = t is not None and np.ndim(t) == 0
            if is_scalar:
                X = passed_inputs.get("X")
                if (
                    isinstance(X, pd.Series)
                    and X.index.isin(self._input_model.source_columns).any()
                ):
                    passed_inputs["X"] = dict(X)
                t = [t]
                y = pd.DataFrame([y]) if self._output_names else [y]
            frame = self._update_batch(*set_time_index(y, t, passed_inputs), level)
        return (
            Update(*frame.to_numpy(object)[0].tolist())
            if is_scalar and not self._output_names
            else frame
        )

    def _update_scalar(
        self, t: Any, y: Any, level: float, inputs: Mapping[str, Any]
    ) -> Update | None:
        """Assimilate a scalar without pandas, or return None to defer to `_update_batch`."""
        clock = self._metadata.clock
        noise_sd = inputs.get("noise_sd", 0.0)
        converted_time = clock.convert_scalar_time(t)
        columns = _parse_scalar_covariates(inputs.get("X"), self.model)
        if (
            converted_time is None
            or columns is None
            or not (_is_finite(y) and _is_finite(noise_sd))
        ):
            return None
        if self._history and any(
            columns[name][0] != value
            for name, value in self._history.static_values.items()
            if name in columns
        ):
            return None  # the history must record that the column varies
        buffer = self._stored_buffer
        timestamp = (self._scalar_filter or self._stored_buffer.current.bank).timestamp
        if (
            buffer.current.suspect_errors
            or buffer.pending
            or not 0 <= converted_time[0] - timestamp <= buffer.get_max_time_step(timestamp)
        ):
            return None
        if buffer.checkpoint and converted_time[0] == timestamp:
            return None
        if self._scalar_filter is None:
            if not ScalarFilter.supports_filter(initial_filter := self._bank.filters[0]):
                return None
            self._scalar_filter = ScalarFilter(initial_filter, self._density_tables)
        accepted_inputs = {"X"} if self._scalar_filter.noise_variance is None else {"X", "noise_sd"}
        # If the data had observation inputs, each update needs them; the general path checks that.
        needs_inputs = self._scalar_filter.noise_variance is None and self._metadata.input_names
        if noise_sd < 0 or inputs.keys() - accepted_inputs or needs_inputs:
            return None
        checkpoint = None
        if buffer.is_provisional_step(converted_time[0] - timestamp, self._max_step):
            timestamps, local_times = np.array(converted_time)[:, None]
            observation_inputs = {
                name: np.array([noise_sd], float) for name in inputs.keys() - {"X"}
            }
            row = ObservationBatch(
                TimePoints(timestamps, clock.unit, local_times, columns, observation_inputs),
                np.array([y], float),
            )
            checkpoint = self._buffer._replace(pending=row, checkpoint=None)
        self._scalar_filter.prepare_step(*converted_time, clock.unit, columns)
        scores = self._scalar_filter.update(
            y, noise_sd, _get_cached_quantile_levels(level), self._suspect_threshold
        )
        if scores is None:
            return None
        self._loglik += scores[-1]
        if checkpoint or buffer.checkpoint:
            self._stored_buffer = buffer._replace(checkpoint=checkpoint)
        return Update(*scores)  # type: ignore[arg-type]

    @cached_property
    def _density_tables(self) -> DensityTableCache:
        return DensityTableCache(self._bank.filters[0].bound.model.family)

    @cached_property
    def _input_model(self) -> Model:
        return merge_input_leaves(
            [self.model, *(current_filter.bound.model for current_filter in self._bank.filters)]
        )

    def _read_observations(self, y: Any, t: Any, inputs: Mapping[str, Any]) -> SeriesData:
        """Validate new observations. Each must be in the support of some candidate's family."""
        families = [current_filter.bound.model.family for current_filter in self._bank.filters]
        family_kinds = {(type(family), family.censoring_limits) for family in families}
        is_uniform = len(family_kinds) == 1 and not any(family.inferred for family in families)
        continuation = self._history and Continuation(self._history, allows_missing=False)
        if is_uniform or self._output_names or "trials" in inputs:
            return read_series(self._input_model, y, t, inputs, self._metadata.clock, continuation)
        data = read_series(
            self._input_model.with_family(PlaceholderFamily()),
            y,
            t,
            inputs,
            self._metadata.clock,
            continuation,
        )
        is_unsupported = find_unsupported_rows(self._bank, ObservationBatch(data.rows, data.y))
        family = families[0].bind_inputs(**data.rows.observation_inputs)
        require_support(family, np.where(is_unsupported, data.y, np.nan), data.index)
        return data

    @show_elapsed_time("Filtering")
    def _update_batch(self, y: Any, t: Any, inputs: dict[str, Any], level: float) -> pd.DataFrame:
        quantile_levels = build_quantile_levels(level)
        family = self.model.family
        buffer = self._buffer
        data = self._read_observations(y, t, inputs)
        names = self._output_names
        if data.keeps_missing_rows:
            require_complete_inputs(data.rows._replace(observation_inputs={}), data.index)
        clock = self._metadata.clock
        timestamp = buffer.select_base(data.rows.timestamps).current.bank.timestamp
        validate_input_times(self.model, clock, inputs.get("X"), timestamp, data.rows.timestamps)
        if not len(data.y):
            return build_update_table(np.empty((0, len(UPDATE_COLUMNS))), data.index)
        data = data.take_rows(np.argsort(data.rows.timestamps, kind="stable"))
        batch = ObservationBatch(data.rows, data.y)
        StreamQueryValidator(
            self.model, self._metadata, buffer.get_earliest_timestamp()
        ).validate_batch(batch, buffer)
        require_observation_inputs(
            family,
            [*data.rows.observation_inputs, *family.derived_inputs],
            self._metadata.input_names,
        )
        if self._history:
            buffer = refresh_buffered_features(
                buffer, {0: self._history}, self._input_model, {0: data}
            )
        with translate_likelihood_errors(lambda: data.index):
            values, buffer = buffer.update(
                batch, quantile_levels, self._max_step, batch.rows.timestamps
            )
        if self._history:
            self._history = extend_stream_history(self._history, self._input_model, data, buffer)
        self._stored_buffer = buffer
        self._scalar_filter = None
        self._loglik = buffer.current.loglik
        output_count = len(names) or 1
        tables = [
            build_update_table(values[i::output_count], data.index[i::output_count])
            for i in range(output_count)
        ]
        return pd.concat(tables, axis=1, keys=names) if names else tables[0]

    def __repr__(self) -> str:
        return f"<Stream of {self.model!r} at {self.time}>"


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float | np.integer) and math.isfinite(value)


def _parse_scalar_covariates(X: Any, model: Model) -> dict[Hashable, Array] | None:
    """Return one row's covariates if ``X`` is a mapping of finite numbers, or None."""
    if not model.columns_read:
        return {} if X is None else None
    if model.column_levels or model.features or not isinstance(X, Mapping):
        return None
    if not all(_is_finite(X.get(column)) for column in model.columns_read):
        return None
    return {column: np.array([X[column]], float) for column in model.columns_read}
