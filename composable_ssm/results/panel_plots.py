"""Small multiples of a panel's series, or of its totals."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from .._progress import show_elapsed_time
from ..model.record import validate_choice
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.series_core import SeriesCore
from . import plots
from .panel_tables import stack_series_results
from .plotting import plot_fitted_series
from .sensors import build_fault_table
from .totals import TotalGroups, zero_inactive_rows

# Number of subplots if ``keys`` is not given.
_DEFAULT_PLOT_COUNT = 12


def _create_small_multiples(keys: Sequence[Hashable]) -> tuple[Any, Iterator[tuple[Any, Any]]]:
    """Return a figure, and each key with its titled axes."""
    column_count = min(3, len(keys))
    figure, axes = plots.create_subplots(-(-len(keys) // column_count), column_count, sharex=True)
    for key, ax in zip(keys, axes, strict=False):
        title = ", ".join(map(str, key)) if isinstance(key, tuple) else key
        ax.set_title(plots.escape_label(title), fontsize="medium")
    for ax in axes[len(keys) :]:
        ax.set_visible(False)
    return figure, zip(keys, axes, strict=False)


@show_elapsed_time("Plotting")
def plot_panel_series(
    core: PanelCore,
    get_series: Callable[[Hashable], SeriesCore],
    keys: Sequence[Hashable] | None,
    forecast: pd.DataFrame | None,
    level: float,
    options: Mapping[str, Any],
) -> Any:
    """Plot each series' observations and fit, with any ``forecast``; return the figure."""
    validate_choice(options, ["kind"], "Without a horizon, plot has no keyword", TypeError)
    keys = (
        list(core.best.keys[core.metadata.fitted_indices][:_DEFAULT_PLOT_COUNT])
        if keys is None
        else keys
    )
    figure, pairs = _create_small_multiples(keys)
    kind = options.get("kind", "observation")
    faults = None
    if forecast is None and core.uses_imputer:
        faults = build_fault_table(core).set_index(list(core.best.keys.names))
    for key, ax in pairs:
        key_forecast = None if forecast is None else forecast.loc[key]
        plot_fitted_series(get_series(key), key_forecast, level, kind, ax).get_legend().remove()
        ax.set_ylabel("")
        if faults is not None:
            plots.draw_faults(ax, faults[faults.index.isin([key])])
    return figure


def plot_panel_totals(
    core: PanelCore, by: Any, keys: Sequence[Hashable] | None, forecast: pd.DataFrame | None
) -> Any:
    """Plot each total's imputed history, with any ``forecast``; return the figure."""
    hierarchy = TotalGroups.from_keys(core.best.keys, by)
    filled = zero_inactive_rows(core.metadata, stack_series_results(core, "fill"), for_totals=True)
    labels = ["total"] if hierarchy.keys is None else list(hierarchy.keys)
    keys = labels[:_DEFAULT_PLOT_COUNT] if keys is None else keys
    validate_choice(keys, labels, "There is no total", KeyError)
    figure, pairs = _create_small_multiples(keys)
    for key, ax in pairs:
        total_keys = core.best.keys[(hierarchy.groups == labels.index(key)).any(axis=0)]
        past = filled[filled.index.droplevel(-1).isin(total_keys)].groupby(level=-1).sum()
        key_forecast = forecast if forecast is None or hierarchy.keys is None else forecast.loc[key]
        plots.draw_line(ax, plots.trim_history(past, key_forecast))
        if key_forecast is not None:
            plots.draw_band(ax, key_forecast, plots.ORANGE)
        plots.format_time_axis(ax, past.index)
    return figure
