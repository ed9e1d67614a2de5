"""A backtest's data as they were at each origin, and the actual values that are scored."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..data.backtest_origins import ForecastWindow
from ..data.dataset import (
    Dataset,
    PlaceholderFamily,
    adapt_to_inputs,
    read_dataset,
    read_without_model,
)
from ..data.panel import Panel, as_panel
from ..data.periods import Aggregate
from ..data.series import SeriesData
from ..data.tables import set_time_index
from ..model.alternatives import Alternatives, merge_input_leaves, select_inputs
from ..model.base import Model
from ..panel.fitted.series import SeriesPosterior
from ..results.fit import Fit
from ..results.panel import PanelResult
from .averaging import Candidate, read_candidates


class BacktestData:
    """The arguments of `backtest`. They are cut at each origin before a family checks them."""

    def __init__(
        self, y: Any, t: Any, inputs: Mapping[str, Any], aggregate: Aggregate | None
    ) -> None:
        y = as_panel(y)
        self.y = y.without_optional_covariates() if isinstance(y, Panel) else y
        self.t = t
        self.inputs = dict(inputs) if aggregate is None else {**inputs, "aggregate": aggregate}

    def read_actuals(self, model: Model | None) -> tuple[Model, Dataset]:
        """Read all rows with the covariates of ``model``, whether or not its family can give them.

        Without a model, every column of ``X`` is read.
        """
        if model is None:
            return read_without_model(self.y, self.t, self.inputs)
        members = sorted(model.members, key=lambda member: -len(member.columns_read))
        input_model = merge_input_leaves(members)
        if self._is_scalar_series(input_model) and "trials" not in input_model.family.accepts:
            input_model = input_model.with_family(PlaceholderFamily())
        return read_candidates(input_model, self.y, self.t, self.inputs)[0]

    def _is_scalar_series(self, model: Model) -> bool:
        """Tell whether each row of ``y`` is one observation at one time."""
        has_system = any(member.has_system for member in model.members)
        return not has_system and "aggregate" not in self.inputs

    def _truncate_panel(self, window: ForecastWindow) -> tuple[Panel, dict[str, Any]]:
        is_past = np.asarray(
            self.y.clock.convert_times(self.y.longest_series_times) <= window.origin
        )
        inputs = {name: _truncate_input(value, is_past) for name, value in self.inputs.items()}
        return self.y.truncate_after(window.origin), inputs

    def _mask_series(
        self, model: Model, actuals: Dataset, window: ForecastWindow
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Return ``y``, ``t`` and the inputs, with NaN for each observation after the origin."""
        if not self._is_scalar_series(model):
            return self.y, self.t, self.inputs
        y, t, inputs = set_time_index(self.y, self.t, self.inputs)
        data = actuals.single_series
        values = np.where(data.rows.timestamps > window.start, np.nan, data.y)
        if isinstance(y, pd.Series | pd.DataFrame):
            return pd.Series(values, y.index, name=data.name), t, inputs
        return values, t, inputs

    def choose_model(
        self,
        choose: Callable[..., Model],
        input_model: Model,
        dataset: Dataset,
        window: ForecastWindow,
    ) -> Model:
        """Call a function such as `suggest` on the data up to an origin, as a user would."""
        if isinstance(self.y, Panel):
            panel, inputs = self._truncate_panel(window)
            return choose(panel, **inputs)
        past = _truncate_series(dataset.single_series, window.start)
        past_inputs: dict[str, Any] = dict(past.rows.observation_inputs)
        if not np.any(past_inputs.get("censored", 1)):
            del past_inputs["censored"]
        if X := dict[Hashable, Any](past.rows.X):
            for name, levels in input_model.column_levels.items():
                codes = np.nan_to_num(X[name], nan=-1).astype(int)
                X[name] = pd.Categorical.from_codes(codes, levels)
            past_inputs["X"] = X
        times = (
            past.original_index if isinstance(past.original_index, pd.PeriodIndex) else past.index
        )
        return choose(pd.Series(past.y, times, name=past.name), **past_inputs)

    def read_training(
        self, model: Model, actuals: Dataset, window: ForecastWindow
    ) -> list[Candidate]:
        """Return each candidate whose family supports the data up to an origin, with that data."""
        if isinstance(self.y, Panel):
            panel, inputs = self._truncate_panel(window)
            if len(late_keys := self.y.keys[~self.y.keys.isin(panel.keys)]):
                warnings.warn(
                    f"{len(late_keys)} series are left out at {window.origin}. For example, "
                    f"{late_keys.tolist()[0]!r} starts after the origin.",
                    stacklevel=3,
                )
            # Covariates are known, so a label that first appears later is a level already.
            X = self.inputs.get("X", self.y.covariates)
            members = [
                adapt_to_inputs(member, X, t=panel.longest_series_times) for member in model.members
            ]
            return read_candidates(Alternatives.from_models(members), panel, None, inputs)
        return [
            Candidate(
                member,
                dataset._replace(series={0: _truncate_series(dataset.single_series, window.start)}),
            )
            for member, dataset in read_candidates(
                model, *self._mask_series(model, actuals, window)
            )
        ]

    def update_result(
        self, fit: Fit | PanelResult, actuals: Dataset, window: ForecastWindow
    ) -> Any:
        """Return a result with the data up to an origin, and a system's inputs beyond it."""
        if isinstance(fit, PanelResult):
            panel, inputs = self._truncate_panel(window)
            return fit.update(panel, **inputs)
        last_timestamp = window.end if fit.model.input_columns else window.start

        def read_data(candidate: SeriesPosterior) -> SeriesData:
            model = candidate.specified_model
            y, t, inputs = self._mask_series(model, actuals, window)
            inputs = select_inputs(model, [fit.core.input_model], inputs)
            data = read_dataset(model, y, t, inputs)[1].single_series
            data = replace(data, y=np.where(data.rows.timestamps > window.start, np.nan, data.y))
            return _truncate_series(data, last_timestamp)

        return Fit(fit.core.with_data(read_data, refit=False))


def _truncate_series(data: SeriesData, last_timestamp: float) -> SeriesData:
    return data.take_rows(np.flatnonzero(data.rows.timestamps <= last_timestamp))


def _truncate_input(value: Any, is_past: Array) -> Any:
    """Cut an input that goes with the rows by position. One that is labelled aligns by time."""
    if isinstance(value, Mapping):
        return {name: _truncate_input(column, is_past) for name, column in value.items()}
    if isinstance(value, np.ndarray | list) and np.shape(value)[:1] == is_past.shape:
        return np.asanyarray(value)[is_past]
    if isinstance(value, pd.Series | pd.DataFrame) and value.index.equals(
        pd.RangeIndex(len(is_past))
    ):
        # `align_to_index` reads a RangeIndex from 0 as row numbers.
        return value[: is_past.sum()] if is_past[: is_past.sum()].all() else value[is_past]
    return value
