"""Outlier gating, with a level restart when consecutive outliers confirm a shift."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from .._types import Array
from ..data.ranges import looks_like_code
from ..data.time_points import TimePoints, concatenate_rows
from ..inference.base import check_finite_log_densities
from ..inference.predictive.cdf import compute_cdf_bounds, compute_two_sided_p_value
from ..inference.predictive.mixture import PredictiveMixture
from ..inference.predictive.summary import summarize_mixtures

UPDATE_COLUMNS = (
    "y",
    "mean",
    "median",
    "sd",
    "lower",
    "upper",
    "p_value",
    "log_density",
    "set_aside",
)
_MEDIAN, _P_VALUE, _LOG_DENSITY = map(UPDATE_COLUMNS.index, ("median", "p_value", "log_density"))
# A level shift is this many consecutive suspect observations, with errors of equal sign and within
# this ratio.
_SHIFT_RUN_LENGTH = 3
_MAX_ERROR_RATIO = 3.0
# Chunk size after an outlier or shift. It is small because outliers cluster.
_CHUNK_ROWS_AFTER_OUTLIER = 16


class ObservationBatch(NamedTuple):
    """Observations in time order, of one series or of several."""

    rows: TimePoints
    y: Array

    @property
    def channel_indices(self) -> Array | None:
        """Each row's series index in a panel, or else its output index; None for one output."""
        return self.rows.output if self.rows.series_index is None else self.rows.series_index

    def take_rows(self, selection: Array | slice) -> ObservationBatch:
        """Return the rows at ``selection``."""
        return ObservationBatch(self.rows.take_rows(selection), self.y[selection])

    @classmethod
    def concatenate(cls, batches: Sequence[ObservationBatch]) -> ObservationBatch:
        """Return the concatenation of ``batches``."""
        return cls(
            concatenate_rows([batch.rows for batch in batches]), np.hstack([p.y for p in batches])
        )


class FilterBank(Protocol):
    """The immutable filters of one series or many. Filtering returns a new instance."""

    @property
    def timestamp(self) -> float:
        """The timestamp of the last row."""

    def filter_batch(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, Self]:
        """Filter ``batch``; return its `UPDATE_COLUMNS` except ``set_aside``, and the new bank."""

    def restart_level(self, batch: ObservationBatch, is_shifted: Array) -> Self:
        """Return a bank with the level reset to match the ``is_shifted`` rows, all at one time."""


def score_observations(
    mixtures: Sequence[PredictiveMixture],
    batch: ObservationBatch,
    log_density: Array,
    quantile_levels: Sequence[float],
    rng: object,
) -> Array:
    """Return the table of `FilterBank.filter_batch`, from the predictive ``mixtures``."""
    mean, sd, median, lower, upper = summarize_mixtures(
        mixtures, "observation", quantile_levels, rng
    )
    p_value = compute_two_sided_p_value(
        *compute_cdf_bounds(mixtures, batch.y, batch.rows.observation_inputs.get("censored"))
    )
    return np.column_stack([batch.y, mean, median, sd, lower, upper, p_value, log_density])


def compute_suspect_threshold(guard: float) -> float:
    """Return the p-value below which an observation counts toward a level shift."""
    return guard ** (1 / _SHIFT_RUN_LENGTH)


class OutlierGate(NamedTuple):
    """A filter bank, its log-likelihood, and each series' current run of suspect errors."""

    bank: FilterBank
    loglik: float
    suspect_errors: Mapping[int, tuple[float, ...]] = frozendict()

    def update(
        self, batch: ObservationBatch, quantile_levels: Sequence[float], guard: float | None
    ) -> tuple[Array, OutlierGate]:
        """Assimilate ``batch``, which has no late row; return its `UPDATE_COLUMNS` and the gate."""
        bank, loglik, suspect_errors = self
        row_count = len(batch.y)
        # Outputs and series observed at the same time are predicted together.
        time_keys = np.arange(row_count) if batch.channel_indices is None else batch.rows.timestamps
        out = np.zeros((row_count, len(UPDATE_COLUMNS)))
        chunk_start = 0
        chunk_size = row_count
        log_densities = np.zeros(row_count)
        while chunk_start < row_count:
            end = int(
                np.searchsorted(
                    time_keys, time_keys[min(chunk_start + chunk_size, row_count) - 1], "right"
                )
            )
            chunk = batch.take_rows(slice(chunk_start, end))
            out[chunk_start:end, :-1], updated_bank = bank.filter_batch(chunk, quantile_levels)
            suspect_errors, is_outlier, is_shifted = _detect_outliers(
                suspect_errors, chunk, time_keys[chunk_start:end], out[chunk_start:end], guard
            )
            log_densities[chunk_start:end] = out[chunk_start:end, _LOG_DENSITY]
            chunk_size = 2 * chunk_size
            if (is_event := is_outlier | is_shifted).any():
                event_key = time_keys[chunk_start + is_event.argmax()]
                start, end = (
                    int(np.searchsorted(time_keys, event_key, s)) for s in ("left", "right")
                )
                if start > chunk_start:
                    bank = bank.filter_batch(
                        batch.take_rows(slice(chunk_start, start)), quantile_levels
                    )[1]
                event_batch = batch.take_rows(slice(start, end))
                event_rows = slice(start - chunk_start, end - chunk_start)
                bank = (
                    bank.restart_level(event_batch, is_shifted[event_rows])
                    if is_shifted.any()
                    else bank
                )
                table, updated_bank = bank.filter_batch(
                    event_batch._replace(y=np.where(is_outlier[event_rows], np.nan, event_batch.y)),
                    quantile_levels,
                )
                log_densities[start:end] = table[:, _LOG_DENSITY]
                out[start:end, -1] = is_outlier[event_rows]
                chunk_size = _CHUNK_ROWS_AFTER_OUTLIER
            check_finite_log_densities(log_densities[chunk_start:end], chunk_start)
            bank = updated_bank
            chunk_start = end
        return out, OutlierGate(bank, loglik + float(log_densities.sum()), suspect_errors)


def _detect_outliers(
    suspect_errors: Mapping[int, tuple[float, ...]],
    batch: ObservationBatch,
    time_keys: Array,
    table: Array,
    guard: float | None,
) -> tuple[Mapping[int, tuple[float, ...]], Array, Array]:
    """Scan the rows up to the first time with an outlier or a confirmed shift.

    Returns the updated ``suspect_errors``, and row masks of the outliers and the shifts.
    """
    is_outlier, is_shifted = np.zeros((2, len(time_keys)), bool)
    if guard is None:
        return suspect_errors, is_outlier, is_shifted
    p_values = table[:, _P_VALUE]
    suspect_errors = dict(suspect_errors)
    event_key = np.inf
    series_indices = (
        np.zeros(len(time_keys), int) if batch.channel_indices is None else batch.channel_indices
    )
    is_suspect = p_values < compute_suspect_threshold(guard)
    is_tracked = np.isin(
        series_indices, [*suspect_errors, *series_indices[is_suspect]]
    ) & ~np.isnan(batch.y)
    for row in np.flatnonzero(is_tracked).tolist():
        if time_keys[row] > event_key:
            break
        previous_errors = suspect_errors.pop(int(series_indices[row]), ())
        if not is_suspect[row]:
            continue
        if p_values[row] < guard and looks_like_code(batch.y[row]):
            previous_errors = ()  # a run of sentinels is not a level shift
        errors = (*previous_errors, float(batch.y[row] - table[row, _MEDIAN]))[-_SHIFT_RUN_LENGTH:]
        is_consistent = min(errors) * max(errors) > 0 and max(
            map(abs, errors)
        ) < _MAX_ERROR_RATIO * min(map(abs, errors))
        is_shifted[row] = len(errors) == _SHIFT_RUN_LENGTH and is_consistent
        if not is_shifted[row]:
            suspect_errors[int(series_indices[row])] = errors
            is_outlier[row] = p_values[row] < guard
        event_key = time_keys[row] if is_outlier[row] or is_shifted[row] else event_key
    return suspect_errors, is_outlier, is_shifted
