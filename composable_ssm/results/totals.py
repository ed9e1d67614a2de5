"""Tables of the totals of a panel's series."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._random import Seed, create_generator
from .._types import Array
from ..data.keys import compute_group_codes
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import Kind
from ..panel.aggregation.paths import PeriodFunction
from ..panel.aggregation.totals import JointPredictor
from ..panel.fitted.panel_metadata import PanelMetadata
from .tables import QuantileLevels, build_prediction_table

# In a table of several levels, the label for a key that is summed over.
ALL_KEYS_LABEL = "all"


def _stack_key(frames: Sequence[pd.DataFrame], key: pd.Index) -> pd.Index:
    """Return one key of all totals. A summed key that is not text is missing instead."""
    fill_value = ALL_KEYS_LABEL if pd.api.types.is_string_dtype(pd.Index(key.tolist())) else None
    values = [
        frame[key.name].tolist() if key.name in frame else [fill_value] * len(frame)
        for frame in frames
    ]
    labels = [*column for column in values]
    return pd.Index(labels if fill_value else pd.array(np.array(labels, object)))


class TotalGroups(NamedTuple):
    """The assignment of series to totals, at one or more aggregation levels."""

    keys: pd.Index | None  # None for the grand total alone
    groups: Array  # (levels, series): which total each series is in

    @classmethod
    def from_keys(cls, keys: pd.Index, by: Any) -> TotalGroups:
        """Parse ``by``: key names, or a list of such lists with one per level."""
        if by is None:
            return cls(keys, np.arange(len(keys))[None])
        if not (isinstance(by, list | tuple) and any(isinstance(b, list | tuple) for b in by)):
            labels, codes = compute_group_codes(keys, by)
            return cls(labels, codes[None])
        frames = list[pd.DataFrame]()
        groups = []
        for labels, codes in (compute_group_codes(keys, level) for level in by):
            groups.append(codes + sum(map(len, frames)))
            frame = pd.DataFrame(index=[0]) if labels is None else labels.to_frame(index=False)
            name = " / ".join(map(str, frame.columns)) or "total"
            frames.append(pd.concat([pd.Series(name, frame.index, name="level"), frame], axis=1))
        levels = [pd.concat([frame["level"] for frame in frames])]
        levels += [_stack_key(frames, keys.get_level_values(name)) for name in keys.names]
        return cls(
            pd.MultiIndex.from_arrays(levels, names=["level", *keys.names]), np.array(groups)
        )

    @property
    def total_count(self) -> int:
        """The number of totals over all levels."""
        return int(self.groups.max()) + 1


def build_row_index(metadata: PanelMetadata, keys: pd.Index | None, index: pd.Index) -> pd.Index:
    """Return the product of ``keys`` and the times ``index``, or only the times without keys."""
    if keys is None:
        return index
    levels = [keys.get_level_values(level).repeat(len(index)) for level in range(keys.nlevels)]
    times = index[np.tile(np.arange(len(index)), len(keys))]
    return pd.MultiIndex.from_arrays(
        [*levels, times.rename(index.name or metadata.time_name or "time")]
    )


def resolve_totals(
    metadata: PanelMetadata, by: Any, queries: Mapping[int, TimePoints]
) -> tuple[TotalGroups, Array]:
    """Return the totals for ``by``, and the number of failed series that each lacks."""
    totals = TotalGroups.from_keys(metadata.keys, by)
    failed_groups = np.delete(totals.groups, metadata.predictable_indices, axis=1)
    missing_counts = np.bincount(failed_groups.ravel(), minlength=totals.total_count) * (
        by is not None
    )
    if by is not None:
        metadata.policy.validate_totals(queries[0].timestamps)
    if missing_counts.any():
        message = f"These totals lack {failed_groups.shape[1]} series that failed: see .failures."
        warnings.warn(message, stacklevel=4)
    return totals, missing_counts


def build_totals_table(
    metadata: PanelMetadata,
    predictor: JointPredictor,
    index: pd.Index,
    queries: Mapping[int, TimePoints],
    by: Any,
    quantile_levels: QuantileLevels,
    kind: Kind,
    seed: Seed,
    aggregate_periods: PeriodFunction | None = None,
) -> pd.DataFrame:
    """Predict the totals ``by`` keys, or each series if that is None, at the times ``index``."""
    totals, missing_counts = resolve_totals(metadata, by, queries)
    aggregate_periods = metadata.exclude_before_start(by, queries, aggregate_periods)
    rng = create_generator(seed, "predict")
    nonempty_totals, groups = np.unique(
        totals.groups[:, metadata.predictable_indices], return_inverse=True
    )
    statistics = np.full((2 + len(quantile_levels), totals.total_count, len(index)), np.nan)
    statistics[:, nonempty_totals] = predictor.predict_totals(
        queries, groups, kind, quantile_levels, rng, aggregate_periods
    )
    frame = build_prediction_table(
        statistics.reshape(len(statistics), -1),
        build_row_index(metadata, totals.keys, index),
        quantile_levels,
    )
    return (
        frame.assign(missing_series=missing_counts.repeat(len(index)))
        if missing_counts.any()
        else frame
    )


def zero_inactive_rows(metadata: PanelMetadata, stacked: Any, *, for_totals: bool = False) -> Any:
    """Zero a table by keys and time after each series' end, and in totals before its start."""
    ends = metadata.policy.ends
    starts = metadata.policy.get_starts(range(len(metadata.keys))) if for_totals else {}
    if not (for_totals or ends):
        return stacked
    timestamps = metadata.clock.to_timestamps(
        metadata.clock.convert_times(stacked.index.get_level_values(-1))
    )
    if for_totals:
        metadata.policy.validate_totals(timestamps)
    series_indices = pd.Series(metadata.keys.get_indexer(stacked.index.droplevel(-1)))
    is_inactive = (series_indices.map(dict(ends)) < timestamps) | (
        series_indices.map(starts) > timestamps
    )
    stacked = stacked.copy()
    stacked.iloc[is_inactive.to_numpy()] = 0.0
    return stacked
