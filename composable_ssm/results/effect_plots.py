"""Figures of covariate effects."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from .plots import BLACK, BLUE, create_subplots, escape_label

# A table with at most this many rows is drawn as points with error bars.
_MAX_POINTS = 12
_MAX_RUG_MARKS = 500
_LAG_UNITS = {"days": pd.Timedelta("1D"), "hours": pd.Timedelta("1h"), "min": pd.Timedelta("1min")}

# For each column: tables over its values and over lags, by series key or None for one series.
type Curves = Mapping[Hashable, pd.DataFrame]


def plot_effects(
    by_value: Mapping[Hashable, Curves],
    by_lag: Mapping[Hashable, Curves],
    observed: Mapping[Hashable, Array],
    y_name: Hashable,
) -> Any:
    """Draw a subplot for each column's effect, followed by any response over lags."""
    panels = [
        (column, curves, is_lag)
        for column in by_value
        for curves, is_lag in ((by_value[column], False), (by_lag.get(column), True))
        if curves
    ]
    column_count = min(len(panels), 2)
    figure, axes = create_subplots(-(-len(panels) // 2), column_count, height=2.6)
    name = escape_label(y_name) or "y"
    for ax, (column, curves, is_lag) in zip(axes, panels, strict=False):
        label = escape_label(column)
        for index, (key, table) in enumerate(curves.items()):
            positions, axis_label = _get_positions(table.index, label)
            color = BLUE if key is None else f"C{index}"
            _draw_curve(ax, positions, table, color, escape_label(key))
        ax.set_xlabel(axis_label)
        ax.set_ylabel(f"change in {name}\nper unit of {label}" if is_lag else f"expected {name}")
        if is_lag:
            ax.axhline(0.0, color=BLACK, linewidth=0.5)
        elif len(table) > _MAX_POINTS and column in observed:
            marks = np.sort(observed[column])[:: 1 + len(observed[column]) // _MAX_RUG_MARKS]
            style = {"color": BLACK, "alpha": 0.25, "transform": ax.get_xaxis_transform()}
            ax.plot(marks, np.zeros(len(marks)), "|", **style)
        if len(table) <= _MAX_POINTS and table.index.dtype.kind in "fm":
            ax.set_xticks(positions, [f"{position:.3g}" for position in positions])
    for ax in axes[len(panels) :]:
        ax.remove()
    if None not in panels[0][1]:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    return figure


def _get_positions(index: pd.Index, label: str) -> tuple[Any, str]:
    """Return a table's positions on the horizontal axis, and the label of that axis."""
    if isinstance(index, pd.TimedeltaIndex):
        step = index[1] - index[0] if len(index) > 1 else _LAG_UNITS["days"]
        unit = next((name for name, size in _LAG_UNITS.items() if step >= size), "min")
        return index / _LAG_UNITS[unit], f"{unit} after a change in {label}"
    if index.name == "lag" != label:
        return index, f"time after a change in {label}"
    return index if index.dtype.kind == "f" else [*map(escape_label, index)], label


def _draw_curve(ax: Any, positions: Any, table: pd.DataFrame, color: str, label: str) -> None:
    if len(table) <= _MAX_POINTS:
        ax.plot(positions, table["mean"], "o", color=color, markersize=4, label=label)
        ax.vlines(positions, table["lower"], table["upper"], color=color, alpha=0.4, linewidth=3)
        ax.margins(x=0.5 / len(table))
    else:
        ax.plot(positions, table["mean"], color=color, linewidth=1.3, label=label)
        ax.fill_between(positions, table["lower"], table["upper"], color=color, alpha=0.2, lw=0)
