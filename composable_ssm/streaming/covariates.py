"""The part of a series' covariate history that a stream keeps."""

import copy
from collections.abc import Mapping

import numpy as np

from ..data.covariate_history import CovariateHistory
from ..data.series import SeriesData
from ..model.base import Model
from .reorder_buffer import ReorderBuffer


def create_stream_history(
    model: Model, data: SeriesData, buffer: ReorderBuffer
) -> CovariateHistory | None:
    """Return the history with which a stream continues ``data``; None if it reads no column."""
    if not model.columns_read:
        return None
    history = data.history.trim(model.features, buffer.get_earliest_timestamp(), data.rows.unit)
    return copy.deepcopy(history)  # views would keep all the rows in memory


def extend_stream_history(
    history: CovariateHistory, model: Model, data: SeriesData, buffer: ReorderBuffer
) -> CovariateHistory:
    """Add the new rows ``data``, and drop those that no row that ``buffer`` accepts can need."""
    new = data.history
    # A row far ahead, which the buffer has not accepted, does not move the end.
    end = max(history.end, min(new.end, buffer.current.bank.timestamp))
    extended = history.add_rows(new.timestamps, new.columns)._replace(end=end)
    return extended.trim(model.features, buffer.get_earliest_timestamp(), data.rows.unit)


def refresh_buffered_features(
    buffer: ReorderBuffer,
    histories: Mapping[int, CovariateHistory],
    model: Model,
    new_data: Mapping[int, SeriesData],
) -> ReorderBuffer:
    """Recompute the features of the rows that a late row in ``new_data`` makes the buffer replay.

    ``histories`` and ``new_data`` are by series index, which is 0 for a single series.
    """
    features = [feature for feature in model.features if not feature.is_pointwise]
    if buffer.buffered is None or not features:
        return buffer
    rows = buffer.buffered.rows
    columns = rows.X | {feature: rows.X[feature].copy() for feature in features}
    for series_index in histories.keys() & new_data.keys():
        new = new_data[series_index]
        is_affected = rows.timestamps > new.rows.timestamps.min(initial=np.inf)
        if rows.series_index is not None:
            is_affected &= rows.series_index == series_index
        if not is_affected.any():
            continue
        history = histories[series_index].add_rows(new.history.timestamps, new.history.columns)
        for feature in features:
            columns[feature][is_affected] = history.compute_covariate(
                feature, rows.timestamps[is_affected], rows.unit, {}
            )
    batch = buffer.buffered._replace(rows=rows._replace(X=columns))
    return buffer._replace(buffered=batch)
