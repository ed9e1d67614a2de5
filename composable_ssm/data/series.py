"""The validated data of one series."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..model.features import Feature
from .covariate_history import CovariateHistory
from .frequencies import infer_frequency
from .time_points import TimePoints, concatenate_rows
from .times import Clock


class SeriesMetadata(NamedTuple):
    """The metadata of a series that a stream needs in order to continue it."""

    clock: Clock
    input_names: tuple[str, ...]  # the names of the observation inputs
    outputs: tuple[Hashable, ...]
    frequency: Any  # None if it is not known


@dataclass(frozen=True)
class SeriesData:
    """Every input row of one series, in the input order."""

    clock: Clock
    index: pd.Index
    rows: TimePoints
    y: Array
    name: Hashable
    original_index: pd.Index  # before conversion to times
    # With several outputs, their names; each time then has a row for each.
    outputs: tuple[Hashable, ...] = ()
    # Whether rows with a missing ``y`` are kept for their control inputs.
    keeps_missing_rows: bool = False
    # ``index.freq``, if it might not be inferable from the times.
    index_frequency: pd.offsets.BaseOffset | None = None
    # Whether `engine_data` starts at the first row, instead of at the first observation.
    keeps_leading_rows: bool = False
    # The columns of X as they were passed, if ``rows`` has features or imputed values instead.
    stored_history: CovariateHistory | None = None
    # The times of observations that are not used, because their covariates are too uncertain.
    ignored_timestamps: Array | None = None

    @cached_property
    def effective_y(self) -> Array:
        """``y``, with NaN where the exposure is 0 or the row is ignored."""
        y = self.y
        if self.ignored_timestamps is not None:
            y = np.where(np.isin(self.rows.timestamps, self.ignored_timestamps), np.nan, y)
        exposure = self.rows.observation_inputs.get("exposure")
        return y if exposure is None else np.where(exposure == 0, np.nan, y)

    @cached_property
    def history(self) -> CovariateHistory:
        """The columns of ``X``, for features and for predictions that omit some."""
        if self.stored_history is not None:
            return self.stored_history
        end = self.rows.timestamps[~np.isnan(self.y)].max(initial=-np.inf)
        return CovariateHistory.from_rows(self.rows.timestamps, self.rows.X, end)

    def compute_covariate(self, covariate: Hashable) -> Array:
        """Return any feature of a column that was read, at the rows of `observed`."""
        rows = self.observed[0]
        return self.history.compute_covariate(covariate, rows.timestamps, rows.unit, rows.X)

    @property
    def is_censored(self) -> bool:
        """Whether any row is censored, by ``censored=`` or by the family's bounds."""
        return "censored" in self.rows.observation_inputs

    @cached_property
    def observed_order(self) -> Any:
        """The indices of the observed rows in time order; a slice if that is all rows, as given."""
        timestamps = self.rows.timestamps
        is_missing = np.isnan(self.effective_y)
        if not is_missing.any() and (timestamps[1:] >= timestamps[:-1]).all():
            return slice(None)
        order = np.argsort(timestamps, kind="stable")
        return order[~is_missing[order]]

    @cached_property
    def observed(self) -> tuple[TimePoints, Array]:
        """The time points and values of the observed rows, in time order."""
        order = self.observed_order
        return (
            (self.rows, self.y)
            if isinstance(order, slice)
            else (self.rows.take_rows(order), self.y[order])
        )

    @cached_property
    def times(self) -> pd.Index:
        """The sorted times of the observed rows."""
        return self.index[self.observed_order]

    @cached_property
    def frequency(self) -> Any:
        """The frequency of the observations, from the index or inferred."""
        return (
            infer_frequency(self.times, self.clock)
            if self.index_frequency is None
            else self.index_frequency
        )

    @cached_property
    def engine_data(self) -> tuple[TimePoints, Array]:
        """The rows for inference: those observed and, for a system, those with control inputs."""
        if (
            not self.keeps_missing_rows
            or isinstance(self.observed_order, slice)
            or not len(self.observed_order)
        ):
            return self.observed
        order = np.argsort(self.rows.timestamps, kind="stable")
        first_timestamp = -np.inf if self.keeps_leading_rows else self.observed[0].timestamps[0]
        is_included = np.isfinite(sum(self.rows.X.values(), self.rows.timestamps)) & (
            self.rows.timestamps >= first_timestamp
        )
        is_included &= (self.rows.timestamps <= self.observed[0].timestamps[-1]) | bool(self.rows.X)
        return self.rows.take_rows(order[is_included[order]]), self.effective_y[
            order[is_included[order]]
        ]

    def get_metadata(self) -> SeriesMetadata:
        """Return the clock, input names, output names and frequency."""
        frequency = self.frequency if np.ptp(self.observed[0].timestamps) else None
        return SeriesMetadata(
            self.clock, tuple(self.rows.observation_inputs), self.outputs, frequency
        )

    def select_output(self, output: int) -> SeriesData:
        """Return the rows of the output with index ``output``."""
        rows = self.take_rows(np.flatnonzero(self.rows.output == output))
        return replace(rows, name=self.outputs[output], outputs=())

    def add_inputs(self, names: Iterable[str]) -> SeriesData:
        """Return a copy that has the observation inputs ``names``, as zeros if absent."""
        zeros = dict.fromkeys(names, np.zeros(len(self.y)))
        rows = self.rows._replace(observation_inputs=zeros | self.rows.observation_inputs)
        return replace(self, rows=rows)

    def merge_rows(self, new: SeriesData) -> SeriesData:
        """Return these rows with ``new``, whose non-NaN rows replace any at the same times."""
        optional_names = {"censored"}
        history = None
        if self.stored_history is not None or new.stored_history is not None:
            history = self.history.merge(new.history)
            if any(history.find_missing_rows(name).any() for name in history.columns):
                optional_names.add("noise_sd")  # imputation adds it
        noise_sds = (part.rows.observation_inputs.get("noise_sd", 0.0) for part in (self, new))
        if not any(map(np.any, noise_sds)):
            optional_names.add("noise_sd")  # `align_optional_inputs` adds zeros
        unmatched_names = self.rows.observation_inputs.keys() ^ new.rows.observation_inputs.keys()
        for name in unmatched_names - optional_names:
            raise ValueError(f"Only the old rows or only the new have {name}=. Give it for both.")

        def compute_row_keys(data: SeriesData) -> Array:
            return data.rows.timestamps + 1j * (0 if data.rows.output is None else data.rows.output)

        old = self
        # Rows that are all later than the old ones replace none.
        if new.rows.timestamps.min(initial=np.inf) <= old.rows.timestamps.max(initial=-np.inf):
            old_keys = compute_row_keys(old)
            is_retained = ~np.isnan(new.y) | ~np.isin(compute_row_keys(new), old_keys)
            new = new.take_rows(np.flatnonzero(is_retained))
            old = old.take_rows(np.flatnonzero(~np.isin(old_keys, compute_row_keys(new))))
        index = old.index.append(new.index).rename(self.index.name)
        labels = (
            old.original_index.append(new.original_index)
            if old.original_index.dtype == new.original_index.dtype
            else index
        )
        rows = concatenate_rows([part.add_inputs(unmatched_names).rows for part in (old, new)])
        # New rows of X can change the features of old rows.
        for feature in rows.X:
            if history is not None and isinstance(feature, Feature) and not feature.is_pointwise:
                rows.X[feature] = history.compute_covariate(feature, rows.timestamps, rows.unit, {})
        ignored = np.concatenate(
            [
                part.rows.timestamps[np.isin(part.rows.timestamps, part.ignored_timestamps)]
                for part in (old, new)
                if part.ignored_timestamps is not None
            ]
            or [np.empty(0)]
        )
        y = np.r_[old.y, new.y]
        merged = replace(
            self,
            index=index,
            rows=rows,
            y=y,
            original_index=labels,
            stored_history=history,
            ignored_timestamps=ignored if len(ignored) else None,
        )
        order = np.argsort(compute_row_keys(merged), kind="stable")
        return merged if (np.diff(order) == 1).all() else merged.take_rows(order)

    def take_rows(self, indices: Array) -> SeriesData:
        """Return the rows at ``indices``."""
        index = self.index[indices]
        labels = self.original_index[indices]
        return replace(
            self,
            index=index,
            rows=self.rows.take_rows(indices),
            y=self.y[indices],
            original_index=labels,
        )


def align_optional_inputs(series: Mapping[int, SeriesData]) -> dict[int, SeriesData]:
    """Give all ``series`` the ``censored`` and ``noise_sd`` inputs if any has them."""
    names = [
        name
        for name in ("censored", "noise_sd")
        if any(name in data.rows.observation_inputs for data in series.values())
    ]
    return {index: data.add_inputs(names) if names else data for index, data in series.items()}
