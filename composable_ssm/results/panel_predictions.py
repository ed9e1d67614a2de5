"""Predictions for the series of a panel, and for their totals."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd

from .. import _limits
from .._progress import show_elapsed_time
from .._random import Seed, create_generator
from ..data.grids import Frequency, Horizon
from ..data.observation_inputs import Inputs
from ..data.periods import Aggregate
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import Kind
from ..panel.aggregation.totals import JointPredictor
from ..panel.fitted.panel_metadata import PanelMetadata, QueryReader
from ..panel.fitted.time_axis import STREAM_AGGREGATE_MESSAGE, PeriodQuery, TimeAxis
from .fallback import Fallback, fall_back_without_X
from .tables import Levels, Quantiles, build_quantile_levels
from .totals import build_row_index, build_totals_table, resolve_totals


class PanelForecaster(ABC):
    """The prediction methods common to `PanelResult` and `PanelStream`."""

    keys: pd.Index
    seed: int
    _fallback: Fallback | None = None  # set if the model has optional covariates

    @property
    @abstractmethod
    def _panel_metadata(self) -> PanelMetadata:
        """The keys, which of them can be predicted, and the time axis."""

    @property
    @abstractmethod
    def _time_axis(self) -> TimeAxis:
        """The times at which to forecast."""

    @property
    @abstractmethod
    def _joint_predictor(self) -> JointPredictor:
        """The predictor of all predictable series and their totals."""

    @property
    @abstractmethod
    def _query_readers(self) -> Sequence[QueryReader]:
        """The reader of prediction times and inputs for each predictable series."""

    def __len__(self) -> int:
        return len(self.keys)

    def _build_queries(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, dict[int, TimePoints]]:
        return self._panel_metadata.read_queries(self._query_readers, times, inputs, kind)

    @fall_back_without_X
    def predict(
        self,
        times: Any,
        level: Levels = 0.95,
        quantiles: Quantiles = None,
        kind: Kind = "observation",
        *,
        by: Any = None,
        aggregate: Aggregate | None = None,
        seed: Seed = None,
        **inputs: Unpack[Inputs],
    ) -> pd.DataFrame:
        """Predict every series at the same times, as `Fit.predict` does; a failed one gets NaN.

        With ``by``, a list of keys, predict the totals of each group instead; ``by=[]`` is the
        grand total, and ``by=[[], ["state"]]`` gives both levels in one table. Their means add up
        exactly, and their intervals carry the dependence between series that the data show. If any
        series failed, the column ``missing_series`` counts those that each total lacks.
        """
        with show_elapsed_time("Predicting"):
            quantile_levels = build_quantile_levels(level, quantiles)
            seed = self.seed if seed is None else seed
            aggregate_periods = None
            if aggregate is None:
                index, queries = self._build_queries(times, inputs, kind)
            else:
                query = self._build_period_query(times, aggregate, kind)
                index = query.starts
                kind = query.kind
                queries = self._build_queries(query.times, inputs, kind)[1]
                aggregate_periods = query.aggregate_values
            return build_totals_table(
                self._panel_metadata,
                self._joint_predictor,
                index,
                queries,
                by,
                quantile_levels,
                kind,
                seed,
                aggregate_periods,
            )

    def _build_period_query(self, periods: Any, aggregate: Aggregate, kind: Kind) -> PeriodQuery:
        raise ValueError(STREAM_AGGREGATE_MESSAGE)

    def forecast(
        self, horizon: Horizon, freq: Frequency | None = None, **options: Any
    ) -> pd.DataFrame:
        """Predict after the panel's last time, by default at the longest series' frequency."""
        times = self._time_axis.build_forecast_index(horizon, freq, options.get("aggregate"))
        return self.predict(times, **options)

    @fall_back_without_X
    def paths(
        self,
        times: Any,
        n: int = 1000,
        kind: Kind = "observation",
        *,
        by: Any = None,
        seed: Seed = None,
        **inputs: Unpack[Inputs],
    ) -> pd.DataFrame:
        """Return ``n`` joint draws, as columns, of every series or of totals ``by`` keys."""
        with show_elapsed_time("Drawing paths"):
            index, queries = self._build_queries(times, inputs, kind)
            draw_count = _limits.validate_integer(n, "n")
            metadata = self._panel_metadata
            totals = resolve_totals(metadata, by, queries)[0]
            float_count = totals.total_count * len(index) * draw_count
            _limits.enforce_limit(
                float_count, _limits.MAX_FLOATS, "numbers", "Ask for fewer paths."
            )
            all_draws = np.full((totals.total_count, len(index), draw_count), np.nan)
            rng = create_generator(self.seed if seed is None else seed, "paths")
            groups = totals.groups[:, metadata.predictable_indices]
            aggregate_periods = metadata.exclude_before_start(by, queries, None)
            for total, draws in self._joint_predictor.iter_total_draws(
                queries, groups, draw_count, kind, rng, aggregate_periods
            ):
                all_draws[total] = draws
            return pd.DataFrame(
                all_draws.reshape(-1, draw_count),
                build_row_index(metadata, totals.keys, index),
                copy=False,
            )
