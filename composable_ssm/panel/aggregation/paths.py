"""Joint draws of many series: the common part is drawn first, and then each batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...inference.base import Queries, SignalDraws
from ...inference.predictive.mixture import Kind
from ...inference.predictive.predictor import Predictor, transform_output_draws
from ..factors.cross_series import group_by_cross_series_posterior, select_queries
from .dependence import ResidualCopula

# Minimum number of draws from which a series' serial dependence can be estimated.
MIN_DRAWS = 400

# Maps a series index and its (times, columns) values to (periods, columns).
PeriodFunction = Callable[[int, Array], Array]


class TotalsBatch(NamedTuple):
    """A batch of series' queries, with the indices of the totals that include each series."""

    queries: Queries
    totals: Sequence[Array]
    rng: np.random.Generator


class JointPathSampler:
    """The random state common to all series' draws. The first ``fitted_count`` have data."""

    def __init__(
        self,
        predictors: Sequence[Predictor],
        fitted_count: int,
        end_timestamps: Mapping[int, float],
        copula: ResidualCopula | None,
        queries: Queries,
        draw_count: int,
        kind: Kind,
        aggregate_periods: PeriodFunction | None,
        rng: np.random.Generator,
    ) -> None:
        self.predictors = predictors
        self.fitted_count = fitted_count
        self.end_timestamps = end_timestamps
        self.copula = copula
        self.draw_count = draw_count
        self.kind = kind
        self.aggregate_periods = aggregate_periods
        self.generated_count = max(draw_count, MIN_DRAWS) if copula else draw_count
        # One uniform per draw selects every series' mixture component, so that a draw involves few
        # cross-series posteriors.
        self.uniforms = (np.arange(self.generated_count) + 0.5) / self.generated_count
        self.multipliers = np.empty(0)
        if copula:
            self.uniforms = rng.permutation(self.uniforms)
            time_count = len(next(iter(queries.values())).timestamps)
            self.multipliers = copula.draw_multipliers(time_count, self.generated_count, rng)
        # For each cross-series posterior, a mask of the draws that use it, and their shared part.
        self.shared_draws = {}
        groups = group_by_cross_series_posterior(predictors[:fitted_count], queries)
        for posterior, users in groups.items():
            is_used = np.any(
                [
                    self._select_posteriors(user.predictor_index) == user.posterior_index
                    for user in users.values()
                ],
                axis=0,
            )
            self.shared_draws[posterior] = (
                is_used,
                posterior.draw_shared(select_queries(queries, users), int(is_used.sum()) or 1, rng),
            )

    def _select_posteriors(self, series_index: int) -> Array:
        """Return the index of the series' posterior that each draw uses."""
        return np.searchsorted(self.predictors[series_index].weights.cumsum()[:-1], self.uniforms)

    def sum_batch_draws(self, batch: TotalsBatch) -> dict[int, Array]:
        """Return the contribution of ``batch`` to each of its totals, (times or periods, draws)."""
        sums: dict[int, Array] = {}
        for (series_index, rows), totals in zip(batch.queries.items(), batch.totals, strict=True):
            draws = self._draw_series(series_index, rows, batch.rng)
            for total in totals.tolist():
                sums[total] = sums.get(total, 0.0) + draws
        return sums

    def _draw_series(self, series_index: int, rows: TimePoints, rng: np.random.Generator) -> Array:
        """Return a series' draws after the copula, its end time and any period aggregation."""
        drawn, shared_signal = self._draw_from_model(series_index, rows, rng)
        if self.copula and series_index < self.fitted_count:
            order = np.argsort(rows.timestamps, kind="stable")
            shared_signal = None if shared_signal is None else shared_signal[order]
            drawn[order] = self.copula.reorder_draws(
                series_index, drawn[order], shared_signal, self.multipliers, rng
            )
        drawn[rows.timestamps > self.end_timestamps.get(series_index, np.inf)] = 0.0
        drawn = drawn[:, : self.draw_count]
        return self.aggregate_periods(series_index, drawn) if self.aggregate_periods else drawn

    def _draw_from_model(
        self, series_index: int, rows: TimePoints, rng: np.random.Generator
    ) -> tuple[Array, Array | None]:
        """Return a series' draws, and the standardized shared part of its signal or None."""
        predictor = self.predictors[series_index]
        if series_index >= self.fitted_count or not any(
            posterior.get_cross_series_posterior() for posterior in predictor.posteriors
        ):
            return predictor.draw_paths(rows, self.generated_count, self.kind, rng), None
        drawn, shared_signal = np.zeros((2, len(rows.timestamps), self.generated_count))
        posterior_indices = self._select_posteriors(series_index)
        for index in np.unique(posterior_indices):
            posterior = predictor.posteriors[index]
            is_selected = posterior_indices == index
            if reference := posterior.get_cross_series_posterior():
                is_used, shared_draws = self.shared_draws[reference.posterior]
                signal, shared_part = shared_draws.draw_series_signal(
                    reference.series_index,
                    rows,
                    np.flatnonzero(is_selected[is_used]),
                    rng,
                    with_shared_part=bool(self.copula),
                )
                draws = posterior.add_event_noise(
                    SignalDraws(signal, np.zeros(is_selected.sum(), np.intp)), rows, rng
                )
                shared_signal[:, is_selected] = (
                    _standardize_draws(shared_part) if is_selected.sum() > 1 else 0.0
                )
            else:
                draws = posterior.draw_signal(rows, int(is_selected.sum()), rng)
            drawn[:, is_selected] = transform_output_draws(
                posterior.bound, draws, rows, 0, self.kind, rng
            )
        return drawn, shared_signal


def _standardize_draws(draws: Array) -> Array:
    return (draws - draws.mean(axis=1, keepdims=True)) / (draws.std(axis=1, keepdims=True) + 1e-300)
