"""The methods of a single-series result that explain the effects of covariates."""

from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd

from ..data.keys import as_list
from ..panel.fitted.series_core import SeriesCore
from . import effect_plots
from .covariate_effects import (
    EffectAxis,
    EffectSource,
    build_effect_table,
    has_memory,
    list_effect_columns,
)
from .forecaster import map_over_outputs
from .predictions import Predictions
from .scenarios import get_observed_column


def _list_sources(core: SeriesCore) -> list[EffectSource]:
    return [
        EffectSource(member.model, member.output_data, member.best_predictor, weight)
        for member, weight in zip(core.members, core.mean_weights, strict=True)
    ]


def _compute_effects(
    core: SeriesCore, column: Hashable, values: Any, over: EffectAxis, level: float
) -> pd.DataFrame:
    rng = core.create_rng("effects")
    return build_effect_table(
        _list_sources(core), column, values, over, level, rng, core.output or 0
    )


def plot_core_effects(cores: Mapping[Hashable, SeriesCore], columns: Any, level: float) -> Any:
    """Plot the effects of ``columns`` for each of ``cores``, by key or None for a single series."""
    sources = [source for core in cores.values() for source in _list_sources(core)]
    columns = list_effect_columns(sources) if columns is None else as_list(columns)
    if not columns:
        raise ValueError(
            "The model has no covariate effects. Add cs.Regression or cs.Spline, and fit again."
        )

    def compute_curves(column: Hashable, over: EffectAxis) -> effect_plots.Curves:
        return {
            key: _compute_effects(core, column, None, over, level) for key, core in cores.items()
        }

    by_value = {column: compute_curves(column, "value") for column in columns}
    by_lag = {
        column: compute_curves(column, "lag") for column in columns if has_memory(sources, column)
    }
    observed = {
        column: get_observed_column(cores[None].data, column) for column in columns if None in cores
    }
    return effect_plots.plot_effects(by_value, by_lag, observed, sources[0].data.name)


class EffectsMixin(Predictions):
    """What each covariate does to the expected observation."""

    @map_over_outputs
    def effects(
        self,
        column: Hashable,
        values: Any = None,
        level: float = 0.95,
        *,
        over: EffectAxis = "value",
    ) -> pd.DataFrame:
        """Return the expected observation against the value of a column of ``X``, in y's units.

        It is the average over the data's rows, had the column stayed at each value while all else
        was as it was. It includes every feature and leaf that reads the column, and all
        alternatives. An effect that varies in time is taken at the last observation.

        Parameters
        ----------
        column : column name
        values : array-like, optional
            By default the column's distinct values or, if there are many, a grid over its range.
        level : float
            The probability of the interval, which is for the average and has no observation noise.
        over : {"value", "lag"}
            ``"lag"`` gives the response to a rise that lasts one time step: the change in the
            expected observation at each later time, per unit of the column.

        Returns
        -------
        DataFrame
            ``mean``, ``median``, ``sd``, ``lower`` and ``upper``, indexed by value or by lag.
        """
        return _compute_effects(self.core, column, values, over, level)

    def plot_effects(self, columns: Any = None, level: float = 0.95) -> Any:
        """Plot `effects` for ``columns``, by default all, with any lags; return the figure."""
        if names := self._visible_outputs:
            return [self[name].plot_effects(columns, level) for name in names]
        return plot_core_effects({None: self.core}, columns, level)
