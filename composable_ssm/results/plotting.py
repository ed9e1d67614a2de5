"""The plotting methods of a single-series result."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from ..data.grids import Frequency, Horizon
from ..data.queries import read_query
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import KINDS, Kind
from ..model.record import validate_choice
from ..panel.fitted.queries import build_data_query
from ..panel.fitted.series_core import SeriesCore
from . import plots
from .changepoints import build_volatility_tables
from .predictions import Predictions
from .tables import build_prediction_table, build_quantile_levels

# The fit is plotted at up to this many observation times, plus the points of a grid of this size
# that fall in missing intervals.
_MAX_PLOTTED_TIMES = 4000
_GAP_GRID_SIZE = 800


def _build_plot_query(core: SeriesCore, kind: Kind) -> tuple[pd.Index, TimePoints]:
    """Return the data's rows, plus a grid over missing intervals if no inputs are required."""
    data = core.output_data
    rows = data.observed[0]
    if (
        data.keeps_missing_rows
        or rows.X
        or rows.observation_inputs.keys()
        - {"noise_sd", "censored", *core.model.family.derived_inputs}
    ):
        return build_data_query(core, data.observed_order, kind)
    timestamps = np.r_[
        rows.timestamps[:: 1 + len(rows.timestamps) // _MAX_PLOTTED_TIMES], rows.timestamps[-1]
    ]
    grid = np.linspace(timestamps[0], timestamps[-1], _GAP_GRID_SIZE)
    time_steps = np.diff(timestamps)
    # Use the grid only in missing intervals: between regular observations, harmonics are not
    # identified.
    grid = grid[
        time_steps[np.searchsorted(timestamps, grid).clip(1) - 1] > 1.5 * np.median(time_steps)
    ]
    times = data.clock.to_times(np.union1d(timestamps, grid)).rename(data.index.name)
    return read_query(core.input_model, data.clock, times, {}, None)


@show_elapsed_time("Plotting")
def plot_fitted_series(
    core: SeriesCore, forecast: pd.DataFrame | None, level: float, kind: Kind, ax: Any
) -> Any:
    """Plot the observations, their predictions and any ``forecast``; return the axes."""
    index, rows = _build_plot_query(core, kind)
    quantile_levels = build_quantile_levels(level)
    fitted = build_prediction_table(
        core.predict(rows, kind, quantile_levels), index, quantile_levels
    )
    y = pd.Series(core.output_data.observed[1], core.output_data.times, name=core.output_data.name)
    hide_observations = (
        kind == "signal"
        or core.model.family.resolve_prediction_kind("observation") != "observation"
    )
    return plots.plot_series(y.iloc[:0] if hide_observations else y, fitted, forecast, level, ax)


class PlottingMixin(Predictions):
    """The plots of a fitted model with its data."""

    @abstractmethod
    def residuals(self) -> Any:
        """Return the quantile residual of each observation."""

    def _list_plotted_outputs(self) -> list[Hashable]:
        """Return the outputs that have observations; empty if there is a single output."""
        if not len(self.core.output_data.times):
            raise ValueError(
                f"{self.core.output_data.name!r} has no observations to plot. Use predict or "
                "forecast."
            )
        return [name for name in self._visible_outputs if len(self[name].core.output_data.times)]

    def plot(
        self,
        horizon: Horizon | None = None,
        level: float = 0.95,
        *,
        ax: Any = None,
        freq: Frequency | None = None,
        kind: Kind = "observation",
        **options: Any,
    ) -> Any:
        """Plot the data, the fit and, with ``horizon``, a forecast; return the axes.

        ``freq``, ``kind`` and ``options`` are as for `forecast`. With several outputs, this and the
        other plots give one for each.
        """
        if names := self._list_plotted_outputs():
            axes = plots.create_subplots(len(names), sharex=True)[1] if ax is None else ax
            options |= {"freq": freq, "kind": kind}
            pairs = zip(names, axes, strict=True)
            return np.array(
                [self[name].plot(horizon, level, ax=ax, **options) for name, ax in pairs]
            )
        validate_choice([kind], KINDS, "There is no kind")
        forecast = None
        if horizon is not None:
            forecast = self.forecast(horizon, freq, level=level, kind=kind, **options)
        elif options or freq is not None:
            raise TypeError(
                f"{next(iter(options), 'freq')}= is for a forecast, if for anything. Give a "
                "horizon, or leave it out."
            )
        return plot_fitted_series(self.core, forecast, level, kind, ax)

    def plot_components(self, level: float = 0.95) -> Any:
        """Plot each leaf's contribution to the signal in its own subplot; return the figure."""
        if names := self._list_plotted_outputs():
            return [self[name].plot_components(level) for name in names]
        contributions = self._summarize_quantity(
            *_build_plot_query(self.core, "signal"), "components", level
        )
        frames = {name: contributions[name] for name in self.model.names}
        if volatility_tables := build_volatility_tables(
            self.core, *_build_plot_query(self.core, "signal"), level
        ):
            frames |= volatility_tables
        return plots.plot_components(frames)

    def plot_diagnostics(self) -> Any:
        """Plot `residuals` over time, their histogram, Q-Q plot and autocorrelation."""
        if names := self._list_plotted_outputs():
            return [self[name].plot_diagnostics() for name in names]
        return plots.plot_diagnostics(self.residuals())
