"""Figures. matplotlib is imported only when one is drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy import matplotlib.dates as dates
lazy import matplotlib.pyplot as plt

from .._types import Array

BLUE = "#1f5fa8"
ORANGE = "#c8551b"
RED = "#c0202a"
BLACK = "#222222"
# With a forecast, the plotted history spans this many horizons, and at least this many rows.
_HISTORY_HORIZONS = 7
_MIN_HISTORY_ROWS = 100


def escape_label(label: Any) -> str:
    """Escape ``label`` so that matplotlib does not parse it as mathtext."""
    return "" if label is None else str(label).replace("$", r"\$")


def create_subplots(
    row_count: int, column_count: int = 1, height: float = 1.9, **options: Any
) -> tuple[Any, Array]:
    """Return a new figure and its flattened axes, in row-major order."""
    figure, axes = plt.subplots(
        row_count,
        column_count,
        figsize=(9, 0.5 + height * row_count),
        layout="constrained",
        squeeze=False,
        **options,
    )
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes.ravel()


def _to_axis_units(ax: Any, index: pd.Index) -> Any:
    """Return ``index`` in the x units of ``ax``: period ordinals if pandas has plotted on it."""
    if isinstance(index, pd.TimedeltaIndex):
        return index / pd.Timedelta(days=1)
    if not (_is_period_axis(ax) and isinstance(index, pd.DatetimeIndex) and len(index)):
        return index
    local_times = index.tz_localize(None)
    periods = pd.period_range(local_times.min(), local_times.max(), freq=ax.freq)
    edges = periods.append(periods[-1:] + 1).start_time
    ordinals = np.interp(
        local_times.as_unit("us").asi8,
        edges.as_unit("us").asi8,
        [*periods.asi8, periods.asi8[-1] + periods.freq.n],
    )
    # pandas plots a value at its period's start, even if its time is the period's end.
    return ordinals - np.median(ordinals % 1)


def _is_period_axis(ax: Any) -> bool:
    return getattr(ax, "freq", None) is not None


def format_time_axis(ax: Any, index: pd.Index) -> None:
    """Label the time axis, with concise dates in the data's zone."""
    if _is_period_axis(ax):
        ax.autoscale(axis="x")
    elif isinstance(index, pd.DatetimeIndex):
        inches = ax.get_position().width * ax.figure.get_figwidth()
        locator = dates.AutoDateLocator(tz=index.tz, minticks=2, maxticks=int(2 + inches))
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=index.tz))
    else:
        ax.set_xlabel(
            "days" if isinstance(index, pd.TimedeltaIndex) else escape_label(index.name or "time")
        )
    ax.margins(x=0.01)


def draw_band(ax: Any, frame: pd.DataFrame, color: str = BLUE, labels: Any = (None, None)) -> None:
    """Draw a mean with its interval."""
    times = _to_axis_units(ax, frame.index)
    ax.plot(times, frame["mean"], color=color, linewidth=1.1, label=labels[0], zorder=3)
    ax.fill_between(
        times, frame["lower"], frame["upper"], color=color, alpha=0.2, linewidth=0, label=labels[1]
    )


def draw_line(ax: Any, values: pd.Series) -> None:
    """Draw ``values`` as a line."""
    ax.plot(_to_axis_units(ax, values.index), values, color=BLACK, linewidth=0.9)


def draw_faults(ax: Any, faults: pd.DataFrame) -> None:
    """Shade the time range of each of ``faults``. A spike is a thin line."""
    starts, ends = (_to_axis_units(ax, pd.Index(faults[name])) for name in ("start", "end"))
    for start, end in zip(starts, ends, strict=True):
        ax.axvspan(start, end, color=RED, alpha=0.2, linewidth=0.5, zorder=1)


def draw_points(ax: Any, values: pd.Series, label: str | None = None) -> None:
    """Draw ``values`` as markers whose size decreases with their number."""
    size = float(np.clip(90 / np.sqrt(len(values) + 1), 1.2, 5))
    style = {"markersize": size, "markeredgewidth": 0, "rasterized": len(values) > 5000}
    ax.plot(
        _to_axis_units(ax, values.index),
        values,
        "o",
        color=BLACK,
        alpha=0.7,
        label=label,
        zorder=2,
        **style,
    )


def trim_history(history: Any, forecast: pd.DataFrame | None) -> Any:
    """Return the end of ``history``, short enough for ``forecast`` to be visible beside it."""
    if forecast is None or not len(forecast) or len(history) <= _MIN_HISTORY_ROWS:
        return history
    last_time = history.index[-1]
    start = last_time - _HISTORY_HORIZONS * (forecast.index[-1] - last_time)
    return history[history.index >= min(start, history.index[-_MIN_HISTORY_ROWS])]


def plot_series(
    y: pd.Series, fitted: pd.DataFrame, forecast: pd.DataFrame | None, level: float, ax: Any
) -> Any:
    """Draw the data, the fit and any forecast."""
    ax = create_subplots(1, height=3.4)[1][0] if ax is None else ax
    y = trim_history(y, forecast)
    fitted = trim_history(fitted, forecast)
    if len(y):
        draw_points(ax, y, "observations")
    draw_band(ax, fitted, BLUE, ("fit", f"{level * 100:g}% interval"))
    if forecast is not None:
        draw_band(ax, forecast, ORANGE, ("forecast", None))
    format_time_axis(ax, fitted.index)
    ax.set_ylabel(escape_label(y.name))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, markerscale=1.5)
    return ax


def plot_components(frames: Mapping[str, pd.DataFrame]) -> Any:
    """Plot each leaf's frame in its own subplot; return the figure."""
    figure, axes = create_subplots(len(frames), sharex=True)
    for ax, (name, frame) in zip(axes, frames.items(), strict=True):
        draw_band(ax, frame)
        ax.set_ylabel(escape_label(name))
        ax.margins(x=0.01)
    format_time_axis(axes[-1], frame.index)
    figure.align_ylabels()
    return figure


def plot_diagnostics(residuals: pd.Series) -> Any:
    """Draw residuals over time, their histogram, normal quantiles and autocorrelation."""
    figure, (time_ax, histogram_ax, qq_ax, acf_ax) = create_subplots(2, 2, height=2.7)
    values = residuals.to_numpy()
    count = len(residuals)
    draw_points(time_ax, residuals)
    time_ax.axhspan(-1.96, 1.96, color=BLUE, alpha=0.15, linewidth=0)
    time_ax.set_ylabel("quantile residual")
    format_time_axis(time_ax, residuals.index)

    grid = np.linspace(-4, 4, 161)
    histogram_ax.hist(
        values, bins=int(np.clip(count**0.5, 5, 60)), density=True, color=BLUE, alpha=0.4
    )
    histogram_ax.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color=BLACK, linewidth=1)
    histogram_ax.set(xlabel="quantile residual", ylabel="density")

    draw_points(qq_ax, pd.Series(np.sort(values), special.ndtri((np.arange(count) + 0.5) / count)))
    qq_ax.axline((0, 0), slope=1, color=BLUE, linewidth=1)
    qq_ax.set(xlabel="normal quantile", ylabel="residual quantile")

    centered = values - values.mean()
    lags = np.arange(1, min(50, count // 3) + 1)
    autocorrelations = np.array([centered[lag:] @ centered[:-lag] for lag in lags]) / (
        centered @ centered or 1.0
    )
    acf_ax.vlines(lags, 0, autocorrelations, color=BLACK, linewidth=1.2)
    acf_ax.axhspan(-1.96 / count**0.5, 1.96 / count**0.5, color=BLUE, alpha=0.15, linewidth=0)
    acf_ax.set(xlabel="lag, in observations", ylabel="autocorrelation")
    return figure


def _choose_axis_scale(values: Array) -> str:
    return "log" if values.min() > 0 and values.max() > 20 * values.min() else "linear"


def _draw_histogram(ax: Any, values: Array) -> None:
    build_edges = np.geomspace if _choose_axis_scale(values) == "log" else np.linspace
    ax.hist(
        values,
        build_edges(values.min(), values.max(), 40) if np.ptp(values) else 1,
        color=BLUE,
        alpha=0.6,
    )
    ax.set(xscale=_choose_axis_scale(values), yticks=[])


def plot_traces(draws: Mapping[str, Array]) -> Any:
    """Draw each quantity's chains beside its histogram."""
    figure, axes = create_subplots(len(draws), 2, height=1.3, width_ratios=[3, 1])
    for (trace_ax, histogram_ax), (name, chains) in zip(
        axes.reshape(-1, 2), draws.items(), strict=True
    ):
        trace_ax.plot(chains.T, linewidth=0.4, alpha=0.8)
        trace_ax.set(yscale=_choose_axis_scale(chains), xmargin=0)
        trace_ax.set_title(escape_label(name), loc="left", fontsize="medium")
        _draw_histogram(histogram_ax, chains.ravel())
    axes[-2].set_xlabel("draw")
    return figure


def plot_pairs(draws: Mapping[str, Array]) -> Any:
    """Draw each pair of quantities, with histograms on the diagonal."""
    names = list(draws)
    count = len(draws)
    figure, axes = create_subplots(count, count, height=8.5 / count, sharex="col")
    for (row, column), ax in np.ndenumerate(axes.reshape(count, count)):
        ax.set_visible(column <= row)
        if column == row:
            _draw_histogram(ax, draws[names[row]])
        elif column < row:
            ax.plot(
                draws[names[column]], draws[names[row]], ".", color=BLUE, markersize=1, alpha=0.4
            )
            ax.set(yscale=_choose_axis_scale(draws[names[row]]), ylabel=escape_label(names[row]))
        ax.set_xlabel(escape_label(names[column]))
        ax.label_outer()
    return figure
