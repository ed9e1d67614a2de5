"""One key of a panel that has no observations."""

from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd

from ..data.keys import split_inputs_by_key
from ..data.observation_inputs import normalize_inputs
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import Kind
from ..inference.predictive.predictor import Predictor
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.queries import read_series_query
from ..panel.fitted.series_core import SeriesCore
from ..panel.fitted.time_axis import TimeAxis
from .forecaster import Forecaster
from .result import create_series_view

_NO_AGGREGATE = "aggregate= is not supported on a series with no observations; use its panel."


class ColdStartResult(Forecaster):
    """A series with no observations, predicted as a mixture of the most similar series.

    It has `predict`, `forecast` and `paths`. Forecasts continue the panel's times.
    """

    def __init__(self, panel: PanelCore, key_index: int) -> None:
        self._panel = panel
        self._key_index = key_index
        self.model = self._similar_series[0].model
        self.seed = panel.best.seed

    @property
    def _similar_series(self) -> list[SeriesCore]:
        return [
            self._panel.get_series(index)
            for index in self._panel.best.cold_start_series[self._key_index]
        ]

    @property
    def _output_names(self) -> tuple[Hashable, ...]:
        return ()

    @property
    def _predictor(self) -> Predictor:
        return self._panel.joint_predictor.predictors[
            self._panel.metadata.predictable_indices.tolist().index(self._key_index)
        ]

    def _read_query(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, TimePoints]:
        clock = self._panel.metadata.clock
        index, rows = read_series_query(
            self._similar_series[0], clock.convert_times(times), inputs, kind, use_history=False
        )
        return index, rows._replace(local_times=clock.to_local_times(index))

    @property
    def _time_axis(self) -> TimeAxis:
        return self._panel.time_axis

    def _predict_periods(self, *args: Any, **kwargs: Any) -> pd.DataFrame:
        raise ValueError(_NO_AGGREGATE)

    def __repr__(self) -> str:
        return f"<Series {self._panel.best.keys[self._key_index]!r}, which has no observations>"


def stack_cold_start_components(
    panel: PanelCore, times: Any, options: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the mean components of the series that each key with no observations is like.

    The table is in the data's units and indexed by keys and time. Only its means are meaningful.
    """
    keys = panel.best.keys[list(panel.best.cold_start_series)]
    inputs_by_key = split_inputs_by_key(
        normalize_inputs({"X": options.get("X")}), keys, panel.metadata.time_name
    )
    tables = []
    for indices, inputs in zip(panel.best.cold_start_series.values(), inputs_by_key, strict=True):
        similar = [
            create_series_view(panel.get_series(index)).components(
                times, kind="mean", by_covariate=options.get("by_covariate", False), **inputs
            )
            for index in indices
        ]
        tables.append(sum(similar[1:], similar[0]) / len(similar))
    return pd.concat(tables, keys=keys, names=list(keys.names))
