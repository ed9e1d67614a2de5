"""The state behind the result for a panel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from ..._caching import TransientCache
from ..._types import Array
from ...data.missing_data import PanelDataPolicy, RowTimes
from ...data.series import SeriesData
from ...data.time_points import TimePoints
from ...estimation.executors import split_into_batches
from ...inference.predictive.cdf import compute_quantile_residuals
from ...inference.predictive.mixture import Kind
from ...model.alternatives import select_inputs
from ...model.base import Model
from ...model.components.neighbours import has_neighbors
from ...model.components.regression import Seasonal
from ...model.components.shared import split_shared
from ...model.durations import Days
from ..aggregation.totals import JointPredictor
from ..imputation.base import Imputer
from ..imputation.imputer import PanelImputer
from .ensemble import Ensemble
from .panel import PanelPosterior
from .panel_metadata import PanelMetadata, QueryReader
from .queries import read_series_query
from .series import SeriesPosterior
from .series_core import Imputation, SeriesCore
from .time_axis import TimeAxis


def _compute_copula_residuals(series: SeriesPosterior) -> tuple[Array, Array]:
    """Return the timestamps and one-step quantile residuals of a series' observations."""
    rows, y = series.data.observed
    return rows.timestamps, compute_quantile_residuals(
        series.approximate_one_step_predictions(),
        series.model.family.round_observations(y),
        rows.observation_inputs.get("censored"),
        series.create_rng("residuals"),
    )


def _compute_batch_residuals(
    series: Sequence[SeriesPosterior], indices: Array
) -> list[tuple[Array, Array]]:
    return [_compute_copula_residuals(series[index]) for index in indices]


@dataclass(eq=False, repr=False)
class PanelCore(TransientCache):
    """A panel under an ensemble of candidates. `PanelResult` is a view of it."""

    ensemble: Ensemble[PanelPosterior]

    @classmethod
    def from_candidate(cls, candidate: PanelPosterior) -> Self:
        """Return the core whose only candidate is ``candidate``."""
        weights = np.zeros((len(candidate.keys), 1))
        weights[candidate.fitted_indices] = 1.0
        return cls(Ensemble([candidate], weights))

    def to_serializable(self) -> Any:
        """Return the object to save."""
        return self.ensemble.to_serializable()

    @property
    def best(self) -> PanelPosterior:
        """The candidate with the highest total weight."""
        return self.ensemble.best

    @property
    def members(self) -> list[PanelCore]:
        """A core for each candidate alone, by descending weight."""
        return [self] if len(self.ensemble.candidates) == 1 else self._candidate_cores

    @cached_property
    def _candidate_cores(self) -> list[PanelCore]:
        return [self.from_candidate(candidate) for candidate in self.ensemble.candidates]

    @property
    def mean_weights(self) -> Array:
        """Each candidate's mean weight over the fitted series."""
        return self.ensemble.weights[self.metadata.fitted_indices].mean(axis=0)

    @property
    def specified_models(self) -> list[Model]:
        """Each candidate's model, as the user wrote it."""
        return [candidate.specified_model for candidate in self.ensemble.candidates]

    @cached_property
    def failure_reasons(self) -> dict[int, str]:
        """The error message for each series that no candidate fits, by its index in the keys."""
        return {
            key_index: reason
            for key_index, reason in self.best.failure_reasons.items()
            if not self.ensemble.weights[key_index].any()
        }

    @cached_property
    def metadata(self) -> PanelMetadata:
        """The keys, which of them can be predicted, and the time axis."""
        best = self.best
        fitted_indices = np.flatnonzero(self.ensemble.weights.any(axis=1))
        data = best.conditional_fits[0].data
        return PanelMetadata(
            best.keys,
            fitted_indices,
            best.cold_start_series,
            best.policy,
            data.clock,
            data.index.name,
        )

    @cached_property
    def _unimputed_series(self) -> list[SeriesCore]:
        candidates, weights = self.ensemble
        if len(candidates) == 1:
            return [SeriesCore.from_candidate(series) for series in self.best.series.values()]
        cores = []
        for key_index in self.metadata.fitted_indices.tolist():
            retained = np.flatnonzero(weights[key_index])
            series = [candidates[index].series[key_index] for index in retained]
            cores.append(SeriesCore(Ensemble.from_weights(series, weights[key_index, retained])))
        return cores

    @cached_property
    def series(self) -> list[SeriesCore]:
        """The core of each fitted series, with its own weights and any imputation."""
        if not self.uses_imputer:
            return self._unimputed_series
        imputer: Imputer = self.imputer
        last_timestamp = imputer.last_timestamp
        return [
            SeriesCore(
                core.ensemble, Imputation(partial(imputer.impute_series, index), last_timestamp)
            )
            if imputer.has_missing_values(index)
            else core
            for index, core in enumerate(self._unimputed_series)
        ]

    def get_series(self, key_index: int) -> SeriesCore:
        """Return the core of the fitted series with index ``key_index`` in the keys."""
        return self.series[int(np.searchsorted(self.metadata.fitted_indices, key_index))]

    @property
    def series_data(self) -> list[SeriesData]:
        """The data of each fitted series."""
        return [core.data for core in self._unimputed_series]

    @cached_property
    def longest_series(self) -> SeriesData:
        """The data of the series with the most observations."""
        return max(self.series_data, key=lambda data: len(data.observed[1]))

    @cached_property
    def time_range(self) -> tuple[Any, Any]:
        """The times of the first and the last observation of any series."""
        earliest = min(self.series_data, key=lambda data: data.observed[0].timestamps[0])
        latest = max(self.series_data, key=lambda data: data.observed[0].timestamps[-1])
        return earliest.times[0], latest.times[-1]

    @property
    def time_axis(self) -> TimeAxis:
        """The times at which to forecast and to interpolate."""
        return TimeAxis(
            self.metadata.clock,
            self.metadata.time_name,
            self.time_range[1],
            lambda: self.longest_series.frequency,
            lambda: self.time_range,
        )

    def get_all_times(self) -> pd.Index:
        """Return the sorted times at which any series has a row."""
        first, *others = (data.index for data in self.series_data)
        return first.append(others).unique().sort_values()

    @property
    def needs_inputs(self) -> bool:
        """Whether a prediction at a time with no row needs ``X``, ``exposure`` or the like."""
        input_names = self.longest_series.rows.observation_inputs.keys() - {"censored"}
        return bool(self.best.specified_model.columns_read or input_names)

    @property
    def uses_imputer(self) -> bool:
        """Whether missing values are imputed from neighboring series."""
        return has_neighbors(self.best.specified_model) and self.imputer.has_enough_data

    @cached_property
    def imputer(self) -> PanelImputer:
        """The imputer of these series, with the model's seasonal periods and one day."""
        clock = self.metadata.clock
        specified_model = self.best.specified_model
        leaves = [
            *specified_model.leaves,
            *(
                inner_leaf
                for shared_leaf in split_shared(specified_model)[1].values()
                for inner_leaf in shared_leaf.model.leaves
            ),
        ]
        periods = {leaf.period for leaf in leaves if isinstance(leaf, Seasonal)}
        periods |= {Days("1D")} if clock.in_days else set()
        values = [(data.observed[0].timestamps, data.observed[1]) for data in self.series_data]
        return PanelImputer(
            values,
            sorted(periods),
            clock.unit,
            lambda t: clock.to_local_times(clock.to_times(t)),
            self.best.seed,
        )

    @cached_property
    def joint_predictor(self) -> JointPredictor:
        """The predictor of all predictable series and their totals."""
        return self.metadata.create_joint_predictor(
            [core.predictor for core in self.series],
            self.compute_residuals if self.best.uses_copula else None,
            self.best.executor,
        )

    @property
    def query_readers(self) -> list[QueryReader]:
        """The reader of prediction times and inputs for each predictable series."""
        models = self.specified_models

        def read(
            core: SeriesCore,
            times: Any,
            inputs: Mapping[str, Any],
            kind: Kind,
            *,
            use_history: bool = True,
        ) -> tuple[pd.Index, TimePoints]:
            # A series whose covariates are missing has only the candidates that read none.
            return read_series_query(
                core,
                times,
                select_inputs(core.input_model, models, inputs),
                kind,
                use_history=use_history,
            )

        templates = [
            self.get_series(similar[0]) for similar in self.best.cold_start_series.values()
        ]
        return [
            *(partial(read, core) for core in self.series),
            *(partial(read, core, use_history=False) for core in templates),
        ]

    def prepare_series(self, queries: Sequence[TimePoints]) -> list[SeriesCore]:
        """Return `series`, with any shared factors solved once for all ``queries``."""
        prepared = self.joint_predictor.prepare_queries(dict(enumerate(queries)))
        return [core.with_prepared_factors(prepared) for core in self.series]

    def compute_residuals(self) -> list[tuple[Array, Array]]:
        """Return each series' timestamps and one-step residuals, given any shared factors."""
        series = [core.best.conditional_posterior for core in self.series]
        batches = split_into_batches(np.ones(len(series), int))
        return [
            *residuals
            for residuals in self.best.executor.map(_compute_batch_residuals, series, batches)
        ]

    def get_complete_policy(self) -> PanelDataPolicy:
        """Return the policy with the times of the rows, which files before version 3 lack."""
        if len(self.best.policy.last_observed_timestamps):
            return self.best.policy
        timestamps_by_series = [data.observed[0].timestamps for data in self.series_data]
        series_indices = self.metadata.fitted_indices.repeat(
            [len(timestamps) for timestamps in timestamps_by_series]
        )
        rows = RowTimes(
            series_indices, np.concatenate(timestamps_by_series), np.ones(len(series_indices), bool)
        )
        return self.best.policy.add_rows(self.best.keys, rows)
