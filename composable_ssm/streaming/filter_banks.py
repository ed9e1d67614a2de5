"""Filter banks for one series, and for independent series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._random import create_generator
from .._types import Array
from ..data.ranges import mask_missing_value_codes, relax_model
from ..data.row_validation import is_outside_support
from ..data.series_reader import mark_censored_rows
from ..data.time_points import TimePoints
from ..inference.base import Filter, GaussianMixture
from ..inference.predictive.predictor import Predictor, make_predictive_mixture
from .outlier_gate import UPDATE_COLUMNS, ObservationBatch, score_observations
from .segments import run_segments


class OneStepResult(NamedTuple):
    """A filter mixture's one-step log densities and signal predictions, and its final filters."""

    log_density: Array
    signals: list[GaussianMixture]
    filters: list[Filter]


def run_filter_mixture(
    filters: Sequence[Filter],
    weights: Array,
    rows: TimePoints,
    y: Array,
    *,
    predict_from_earlier_times: bool,
) -> OneStepResult:
    """Run ``filters`` over the sorted observations ``y``.

    With ``predict_from_earlier_times``, outputs observed at one time are not conditioned on each
    other. That doubles the number of rows.
    """
    output_count = filters[0].bound.model.output_count
    observation_rows: Array | slice = slice(None)
    prediction_rows = observation_rows
    if output_count > 1 and predict_from_earlier_times:
        doubled_rows = np.tile(np.arange(len(y)).reshape(-1, output_count), 2).ravel()
        observation_rows = np.arange(len(doubled_rows)) // output_count % 2 == 1
        rows = rows.take_rows(doubled_rows)
        y = np.where(observation_rows, y[doubled_rows], np.nan)
        prediction_rows = ~observation_rows
    runs = []
    support_masks = np.ones((len(filters), len(y)), bool)
    for initial_filter, is_supported in zip(filters, support_masks, strict=True):
        family = initial_filter.bound.model.family
        censored_rows = rows
        if (len(filters) > 1 or family.inferred) and output_count == 1:
            # Candidates differ in support, so each treats values outside its own as missing.
            is_supported[:] = ~is_outside_support(family.bind_inputs(**rows.observation_inputs), y)
            censored_rows = mark_censored_rows(rows, family, y)
        values = mask_missing_value_codes(family, y)
        runs.append(
            initial_filter.filter_rows(censored_rows, np.where(is_supported, values, np.nan))
        )
    outputs, final_filters = zip(*runs, strict=True)
    log_densities = outputs[0].log_density[observation_rows]
    if len(outputs) > 1:
        filter_log_densities = np.where(
            support_masks, [run.log_density for run in outputs], -np.inf
        )[:, observation_rows]
        log_densities = np.logaddexp.reduce(filter_log_densities + np.log(weights)[:, None])
    return OneStepResult(
        log_densities, [run.signal.take(prediction_rows) for run in outputs], list(final_filters)
    )


def _relax_filter(latest: Filter, y: Array) -> Filter:
    """Return a filter without the inferred restrictions that ``y`` contradicts."""
    model = relax_model(latest.bound.model, y)
    if model is latest.bound.model:
        return latest
    return replace(latest, bound=replace(latest.bound, model=model))  # type: ignore[type-var]


class FilterMixture(NamedTuple):
    """A `FilterBank` for one series: a weighted mixture of filters."""

    filters: list[Filter]
    weights: Array
    seed: int

    @property
    def timestamp(self) -> float:
        """The timestamp of the last row."""
        timestamp = self.filters[0].timestamp
        assert timestamp is not None
        return timestamp

    def _add_derived_inputs(self, rows: TimePoints) -> TimePoints:
        time_steps = np.diff(rows.timestamps, prepend=self.timestamp) / rows.unit
        return rows._replace(
            observation_inputs=rows.observation_inputs
            | self.filters[0].bound.model.family.derive_inputs(time_steps)
        )

    def filter_batch(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, FilterMixture]:
        return run_segments(self, batch, quantile_levels)

    def find_out_of_range(self, batch: ObservationBatch) -> Array:
        is_outside = np.zeros(len(batch.y), bool)
        for latest in self.filters:
            if (family := latest.bound.model.family).inferred:
                is_outside |= family.find_out_of_range(batch.y)
        return is_outside

    def run_segment(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, FilterMixture]:
        batch = batch._replace(rows=self._add_derived_inputs(batch.rows))
        y = np.where(batch.rows.observation_inputs.get("exposure", 1.0) == 0, np.nan, batch.y)
        logs, signals, after = run_filter_mixture(
            self.filters, self.weights, batch.rows, y, predict_from_earlier_times=True
        )
        out = np.empty((len(y), len(UPDATE_COLUMNS) - 1))
        count = after[0].bound.model.output_count
        for output in range(count):
            part = batch.take_rows(where := slice(output, None, count))
            mixtures = [
                make_predictive_mixture(last.bound, signal.take(where), part.rows, output, weight)
                for signal, last, weight in zip(signals, after, self.weights, strict=True)
            ]
            out[where] = score_observations(
                mixtures, part, logs[where], quantile_levels, create_generator(self.seed)
            )
        return out, self._replace(filters=[_relax_filter(last, y) for last in after])

    def restart_level(self, batch: ObservationBatch, is_shifted: Array) -> FilterMixture:
        rows = self._add_derived_inputs(batch.rows)
        filters = []
        for current_filter in self.filters:
            if (level_state := current_filter.bound.layout.level_state) is not None:
                signal = (
                    current_filter.filter_rows(rows, batch.y * np.nan)[0]
                    .signal.select_top_component()
                    .mean.item()
                )
                with np.errstate(all="ignore"):
                    shift = (
                        np.ravel(
                            current_filter.bound.get_family(rows).estimate_initial_signal(batch.y)
                        )[0]
                        - signal
                    )
                current_filter = (
                    current_filter.shift_state(level_state, shift)
                    if np.isfinite(shift)
                    else current_filter
                )
            filters.append(current_filter)
        return self._replace(filters=filters)

    def build_predictor(self, unit: float) -> Predictor:
        """Return the predictor for times from the last timestamp on."""
        return Predictor(
            [current_filter.get_posterior(unit) for current_filter in self.filters], self.weights
        )


class IndependentFilterBank(NamedTuple):
    """A `FilterBank` for series that each have an independent `FilterMixture`."""

    series: list[FilterMixture]
    timestamp: float

    def split_by_series(self, batch: ObservationBatch) -> list[tuple[int, Array, ObservationBatch]]:
        """Return (series index, row indices, unlabeled rows) for each series present."""
        series_indices = batch.rows.get_series_indices()
        unlabeled_batch = batch._replace(rows=batch.rows._replace(series_index=None))
        order = np.argsort(series_indices, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(series_indices[order])) + 1)
        return [
            (int(series_indices[rows[0]]), rows, unlabeled_batch.take_rows(rows))
            for rows in groups
            if len(rows)
        ]

    def filter_batch(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, IndependentFilterBank]:
        out = np.empty((len(batch.y), len(UPDATE_COLUMNS) - 1))
        series = list(self.series)
        for index, rows, series_batch in self.split_by_series(batch):
            out[rows], series[index] = series[index].filter_batch(series_batch, quantile_levels)
        return out, IndependentFilterBank(series, float(batch.rows.timestamps[-1]))

    def restart_level(self, batch: ObservationBatch, is_shifted: Array) -> IndependentFilterBank:
        series = list(self.series)
        for index, _, series_batch in self.split_by_series(batch.take_rows(is_shifted)):
            series[index] = series[index].restart_level(
                series_batch.take_rows(slice(1)), np.ones(1, bool)
            )
        return self._replace(series=series)
