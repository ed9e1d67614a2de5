"""Conversion of event times to counts on a regular grid."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .. import _limits
from ..model.base import Model
from ..model.components.regression import Seasonal
from ..model.families.counts import Events
from .frames import to_pandas
from .row_validation import require_complete_inputs
from .series import SeriesData
from .series_reader import read_rows
from .times import Clock, to_index


def build_event_grid(model: Model, clock: Clock, window: Any, event_count: int) -> pd.Index:
    """Return the regular grid over ``window`` on which the event rate is integrated."""
    family = model.family
    assert isinstance(family, Events)
    if window is None or len(window) != 2:
        raise ValueError(
            "Events needs window=(start, end), the time over which events were watched for: a "
            "quiet stretch at either end is information too."
        )
    start, end = clock.to_timestamps(clock.convert_times(list(window), "window end"))
    if not start < end:
        raise ValueError(f"window=(start, end) must end after it starts, not {window!r}.")
    seasonal = [leaf for leaf in model.leaves if isinstance(leaf, Seasonal)]
    cycle_counts = [(end - start) / clock.unit / leaf.period * leaf.harmonics for leaf in seasonal]
    cell_count = family.cells or math.ceil(
        max(512, 4 * event_count, *(16 * count for count in cycle_counts))
    )
    _limits.enforce_limit(
        cell_count, _limits.MAX_TIMES, "grid cells", "Pass fewer as Events(cells=)."
    )
    return clock.to_times(np.linspace(start, end, cell_count + 1))


def forward_fill_covariates(model: Model, clock: Clock, grid: pd.Index, X: Any) -> Any:
    """Return the pandas covariates ``X`` forward-filled onto ``grid``; other types as is."""
    if not isinstance(X, pd.DataFrame | pd.Series) or not model.columns_read:
        return X
    return (
        X.set_axis(clock.convert_times(X.index, "X time"))
        .sort_index()
        .reindex(grid, method="ffill")
    )


def read_events(
    model: Model, times: Any, window: Any, inputs: Mapping[str, Any], *, causal: bool = False
) -> SeriesData:
    """Return event ``times`` as counts with exposures on a grid over ``window``.

    Each event is split linearly between its two adjacent grid nodes or, if ``causal``, assigned to
    the next node.
    """
    times = to_pandas(times)
    if isinstance(times, pd.DataFrame) and times.shape[1] == 1:
        times = times.iloc[:, 0]
    if (
        isinstance(times, pd.Series)
        and times.index.dtype.kind in "Mm"
        and times.dtype.kind not in "Mm"
    ):
        raise ValueError("Events takes the event times themselves: pass y.index, or use Poisson().")
    if "exposure" in inputs:
        raise ValueError(
            "Events has no use for exposure=. Leave it out: the window is the exposure."
        )
    window = getattr(model.family, "window", None) if window is None else window
    events = to_index(times, "event time")
    clock = Clock.from_index(events if len(events) or window is None else to_index(list(window)))
    grid = build_event_grid(model, clock, window, len(events))
    nodes = clock.to_timestamps(grid)
    timestamps = clock.to_timestamps(clock.convert_times(events))
    is_outside = (timestamps < nodes[0]) | (timestamps > nodes[-1])
    if is_outside.any():
        row = int(is_outside.argmax())
        raise ValueError(
            f"The event in row {row} (time {events[row]}) is outside the window. Widen the window, "
            "or drop the event."
        )
    widths = np.diff(nodes)
    next_nodes = np.searchsorted(nodes, np.sort(timestamps)).clip(1)
    previous_node_weights = (
        np.zeros(len(timestamps))
        if causal
        else (nodes[next_nodes] - np.sort(timestamps)) / widths[next_nodes - 1]
    )
    counts = np.bincount(
        np.r_[next_nodes, next_nodes - 1],
        np.r_[1 - previous_node_weights, previous_node_weights],
        len(nodes),
    ).astype(float)
    exposure = np.r_[1e-12 * widths[0], widths] if causal else np.convolve(widths, [0.5, 0.5])
    X = forward_fill_covariates(model, clock, grid, inputs.get("X"))
    inputs = {**inputs, "X": X, "exposure": exposure / clock.unit}
    rows, history = read_rows(model, clock, grid, inputs)
    require_complete_inputs(rows, grid)
    return SeriesData(clock, grid, rows, counts, "rate", grid, stored_history=history)
