"""The known values of a series' covariates, from which features and missing values are computed."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from .._types import Array
from ..model.features import Feature, get_source_column
from .time_points import compute_typical_time_step

# Times are regular if this fraction of their steps are typical. Business days have 0.8.
_MIN_REGULAR_FRACTION = 0.75
# The relative difference between steps of one calendar frequency, such as 28 and 31 days.
_STEP_TOLERANCE = 0.12
# A step this many times the longest so far has skipped a row.
_SKIPPED_ROW_RATIO = 1.5


class CovariateHistory(NamedTuple):
    """Columns of ``X`` at increasing times. A missing value is NaN, and labels are level indices.

    Values missing up to the timestamp ``end``, that of the last observation, are imputed when they
    are read. Later ones stay unknown.
    """

    timestamps: Array
    columns: dict[Hashable, Array]
    end: float
    static_values: dict[Hashable, float]  # of the columns that have only had one value
    # The longest time step, and whether steps are regular. `trim` leaves both as they are.
    max_step: float
    is_regular: bool

    @classmethod
    def from_rows(
        cls, timestamps: Array, columns: Mapping[Hashable, Array], end: float
    ) -> CovariateHistory:
        """Sort rows by time. Of tied rows, each column takes the last value that is not missing."""
        static_values = {}
        for name, values in columns.items():
            if np.fmin.reduce(values, initial=np.inf) == np.fmax.reduce(values, initial=-np.inf):
                static_values[name] = float(np.nanmin(values))
        timestamps, columns = _merge_tied_rows(timestamps, columns)
        steps = np.diff(timestamps)
        typical_count = np.sum(abs(steps / compute_typical_time_step(steps) - 1) < _STEP_TOLERANCE)
        is_regular = bool(typical_count >= _MIN_REGULAR_FRACTION * len(steps))
        max_step = float(steps.max()) if len(steps) else np.inf
        return cls(timestamps, columns, float(end), static_values, max_step, is_regular)

    def add_rows(self, timestamps: Array, columns: Mapping[Hashable, Array]) -> CovariateHistory:
        """Return the history with more rows, whose values replace any at the same times."""
        old_missing = np.full(len(self.timestamps), np.nan)
        new_missing = np.full(len(timestamps), np.nan)
        joined = {
            name: np.concatenate(
                [self.columns.get(name, old_missing), columns.get(name, new_missing)]
            )
            for name in {**self.columns, **columns}
        }
        timestamps, joined = _merge_tied_rows(np.concatenate([self.timestamps, timestamps]), joined)
        static_values = {
            name: value
            for name, value in self.static_values.items()
            if not (np.abs(columns.get(name, new_missing) - value) > 0).any()
        }
        return self._replace(timestamps=timestamps, columns=joined, static_values=static_values)

    def merge(self, new: CovariateHistory) -> CovariateHistory:
        """Return the rows and columns of both histories, with the values of ``new`` first."""
        joined = self.add_rows(new.timestamps, new.columns)
        return self.from_rows(joined.timestamps, joined.columns, max(self.end, new.end))

    def trim(self, features: Iterable[Feature], timestamp: float, unit: float) -> CovariateHistory:
        """Drop the rows that no feature needs at ``timestamp`` or later."""

        def find_last_row(bound: float) -> int:
            return max(int(np.searchsorted(self.timestamps, bound, "right")) - 1, 0)

        current_row = find_last_row(min(timestamp, self.end))
        first_row = current_row
        for feature in features:
            row = current_row
            for stage in reversed(feature.stages):
                row = find_last_row(self.timestamps[row] - max(stage.lookback, 0.0) * unit)
            first_row = min(first_row, row)
        # Imputation needs the known value before any missing ones.
        for values in self.columns.values():
            if np.isnan(values[first_row]):
                first_row = next(
                    iter(np.flatnonzero(~np.isnan(values[:first_row]))[-1:]), first_row
                )
        return self._replace(
            timestamps=self.timestamps[first_row:],
            columns={name: values[first_row:] for name, values in self.columns.items()},
        )

    def mark_skipped_rows(self) -> CovariateHistory:
        """Add a row of unknown values to each future time step that has skipped some rows."""
        is_skipped = np.diff(self.timestamps) > _SKIPPED_ROW_RATIO * self.max_step
        is_skipped &= self.timestamps[1:] > self.end
        if not self.is_regular:  # any step may lead to a row that was passed
            is_skipped &= np.any([np.isnan(values[1:]) for values in self.columns.values()], axis=0)
        if not is_skipped.any():
            return self
        return self.add_rows(self.timestamps[:-1][is_skipped] + self.max_step, {})

    def find_missing_rows(self, name: Hashable) -> Array:
        """Return a mask of the rows in which the column ``name`` is imputed."""
        return np.isnan(self.columns[name]) & (self.timestamps <= self.end)

    def impute_column(self, name: Hashable, *, is_categorical: bool = False) -> Array:
        """Return a column with its past values interpolated, or for labels carried forward."""
        values = self.columns[name]
        is_missing = self.find_missing_rows(name)
        is_known = ~np.isnan(values)
        if not (is_missing.any() and is_known.any()):
            return values
        if is_categorical:
            imputed = values[is_known][(is_known.cumsum() - 1).clip(0)]
        else:
            imputed = np.interp(self.timestamps, self.timestamps[is_known], values[is_known])
        return np.where(is_missing, imputed, values)

    def compute_covariate(
        self,
        covariate: Hashable,
        timestamps: Array,
        unit: float,
        row_columns: Mapping[Hashable, Array],
        categorical_names: Collection[Hashable] = (),
    ) -> Array:
        """Return a column or a feature at ``timestamps``, which must be among the history's.

        ``row_columns`` has each row's own values of some columns, which may differ between tied
        rows. The result is NaN where it depends on an unknown future value.
        """
        name = get_source_column(covariate)
        stages = covariate.stages if isinstance(covariate, Feature) else ()
        rows = np.searchsorted(self.timestamps, timestamps)
        values = self.impute_column(name, is_categorical=name in categorical_names)
        if not any(stage.lookback for stage in stages):
            row_values = row_columns.get(name, np.nan)
            values = np.where(np.isnan(row_values), values[rows], row_values)
            for stage in stages:
                values = _evaluate_stage(stage, timestamps / unit, values)
            return values
        is_past = self.timestamps <= self.end
        for stage in stages:
            values = _evaluate_stage(stage, self.timestamps / unit, values)
            # A past row whose lead or window is outside the history takes the nearest value.
            is_known = ~np.isnan(values)
            if is_known.any() and not is_known[is_past].all():
                nearest = np.interp(self.timestamps, self.timestamps[is_known], values[is_known])
                values = np.where(is_past, nearest, values)
        return values[rows]


def _evaluate_stage(stage: Feature, times: Array, values: Array) -> Array:
    result = np.asarray(stage.evaluate(times, values.copy()), float)
    if result.shape != times.shape:
        raise ValueError(
            f"{type(stage).__name__}.evaluate must return a value for each of the {len(times)} "
            f"times, but returned shape {result.shape}."
        )
    return result


def _merge_tied_rows(
    timestamps: Array, columns: Mapping[Hashable, Array]
) -> tuple[Array, dict[Hashable, Array]]:
    """Return the sorted distinct times, and each column's last known value at each."""
    if (timestamps[1:] > timestamps[:-1]).all():
        return timestamps, dict(columns)
    distinct, rows = np.unique(timestamps, return_inverse=True)
    merged = {}
    for name, values in columns.items():
        is_known = ~np.isnan(values)
        merged[name] = np.full(len(distinct), np.nan)
        merged[name][rows[is_known]] = values[is_known]
    return distinct, merged
