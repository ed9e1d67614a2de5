"""Predictions for many series at once, and for their totals."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import batched

import numpy as np

from ..._parallel import map_in_threads
from ..._types import Array
from ...data.time_points import TimePoints
from ...estimation.executors import MIN_BATCH_COUNT, PredictionExecutor, split_into_batches
from ...inference.base import CrossSeriesPosterior, Queries
from ...inference.predictive.mixture import Kind, PredictiveMixture
from ...inference.predictive.predictor import Predictor
from ...inference.predictive.quantiles import summarize_draws
from ...inference.predictive.summary import summarize_mixtures
from ..factors.cross_series import (
    PosteriorLocation,
    PreparedPosteriors,
    group_by_cross_series_posterior,
    prepare_links,
    replace_links,
    select_queries,
)
from ..imputation.imputed_posterior import ImputedPosterior
from .dependence import ResidualCopula
from .paths import MIN_DRAWS, JointPathSampler, PeriodFunction, TotalsBatch

# Rows × mixture components per vectorized family call: enough to amortize Python overhead.
_MAX_BATCH_ENTRIES = 4000
# Draws for the quantiles of a non-Gaussian total, reduced to stay within the float budget.
_MAX_DRAWS = 2000
_MAX_DRAW_FLOATS = 3e7


def _predict_batch(
    predictors: Sequence[Predictor],
    request: tuple[Queries, Kind, Sequence[float], np.random.Generator],
) -> Array:
    """Return the predictive statistics (statistics, series, times) of a batch of series."""
    queries, kind, quantile_levels, rng = request
    time_count = len(next(iter(queries.values())).timestamps)
    out = np.empty((2 + len(quantile_levels), len(queries), time_count))
    # Series with equal mixture shapes are summarized in one call, with parameters as columns.
    mixtures_by_shape: dict[tuple[object, ...], list[tuple[int, list[PredictiveMixture]]]] = {}
    for index, (series_index, rows) in enumerate(queries.items()):
        predictor = predictors[series_index]
        if not 0 < time_count * predictor.component_count <= _MAX_BATCH_ENTRIES:
            out[:, index] = predictor.predict(rows, kind, quantile_levels, rng)
            continue
        (mixtures,) = predictor.iterate_mixtures(rows, kind)
        mixtures_by_shape.setdefault(tuple(mixture.shape_key for mixture in mixtures), []).append(
            (index, mixtures)
        )
    chunks: list[Sequence[tuple[int, list[PredictiveMixture]]]] = []
    for entries in mixtures_by_shape.values():
        chunk_size = _MAX_BATCH_ENTRIES // sum(mixture.mean.size for mixture in entries[0][1]) or 1
        chunks += batched(entries, chunk_size, strict=False)
    chunk_rngs = rng.spawn(len(chunks))

    def summarize_chunk(chunk_index: int) -> None:
        indices, series_mixtures = zip(*chunks[chunk_index], strict=True)
        stacked = [
            PredictiveMixture.concatenate(same_components)
            for same_components in zip(*series_mixtures, strict=True)
        ]
        statistics = summarize_mixtures(stacked, kind, quantile_levels, chunk_rngs[chunk_index])
        out[:, indices] = statistics.reshape(len(out), len(indices), time_count)

    map_in_threads(summarize_chunk, range(len(chunks)))
    return out


def _split_queries(queries: Queries, min_batch_count: int) -> list[tuple[Array, Queries]]:
    """Return each batch's indices and queries. The split does not depend on the executor."""
    items = list(queries.items())
    batches = split_into_batches(
        np.array([len(rows.timestamps) or 1 for _, rows in items]), min_batch_count
    )
    return [(indices, dict(items[index] for index in indices)) for indices in batches]


def _sum_by_total(values: Array, groups: Array) -> Array:
    """Sum ``values`` (series, columns) into (totals, columns). ``groups`` is (levels, series)."""
    sums = np.zeros((groups.max() + 1, values.shape[1]))
    for level in groups:
        np.add.at(sums, level, values)
    return sums


class JointPredictor:
    """Each series' predictor, by index, and the dependence between them.

    ``get_residuals`` returns the timestamps and residuals of the first ``fitted_count`` series,
    which have data. A series is zero after its entry in ``end_timestamps``, if any.
    """

    def __init__(
        self,
        predictors: Sequence[Predictor],
        fitted_count: int,
        get_residuals: Callable[[], Sequence[tuple[Array, Array]]] | None,
        end_timestamps: Mapping[int, float],
        cluster: PredictionExecutor,
    ) -> None:
        self.predictors = predictors
        self.fitted_count = fitted_count
        self.get_residuals = get_residuals
        self.end_timestamps = end_timestamps
        self.cluster = cluster

    @cached_property
    def copula(self) -> ResidualCopula | None:
        """The residual dependence beyond any shared factors, or None if it is insignificant."""
        copula = (
            ResidualCopula(self.get_residuals())
            if self.get_residuals and self.fitted_count > 1
            else None
        )
        return copula if copula and copula.weight else None

    def _group_by_cross_series_posterior(
        self, queries: Queries
    ) -> dict[CrossSeriesPosterior, dict[int, PosteriorLocation]]:
        return group_by_cross_series_posterior(self.predictors[: self.fitted_count], queries)

    def prepare_queries(self, queries: Queries) -> PreparedPosteriors:
        """Run any imputation that ``queries`` need, and solve each cross-series posterior once."""
        for series_index, rows in queries.items():
            for posterior in self.predictors[series_index].posteriors:
                if isinstance(posterior, ImputedPosterior) and posterior.overlaps_query(rows):
                    posterior.get_imputed()
        return prepare_links(self.predictors[: self.fitted_count], queries)

    def _prepare_predictors(self, queries: Queries) -> list[Predictor]:
        links = self.prepare_queries(queries)
        return [replace_links(predictor, links) for predictor in self.predictors]

    def predict_series(
        self,
        queries: Queries,
        kind: Kind,
        quantile_levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Array:
        """Return (statistics, series, times), for queries that have the same length."""
        predictors = self._prepare_predictors(queries)
        requests = [
            (batch_queries, kind, quantile_levels, rng.spawn(1)[0])
            for _, batch_queries in _split_queries(queries, MIN_BATCH_COUNT)
        ]
        out = np.hstack([*self.cluster.map(_predict_batch, predictors, requests)])
        for index, (series_index, rows) in enumerate(queries.items()):
            if series_index in self.end_timestamps:
                out[:, index, rows.timestamps > self.end_timestamps[series_index]] = 0.0
        return out

    def iter_total_draws(
        self,
        queries: Queries,
        groups: Array,
        draw_count: int,
        kind: Kind,
        rng: np.random.Generator,
        aggregate_periods: PeriodFunction | None = None,
    ) -> Iterator[tuple[int, Array]]:
        """Yield each total in ``groups`` with its joint draws, as soon as they are complete."""
        predictors = self._prepare_predictors(queries)
        copula = self.copula if len(next(iter(queries.values())).timestamps) else None
        sampler = JointPathSampler(
            predictors,
            self.fitted_count,
            self.end_timestamps,
            copula,
            queries,
            draw_count,
            kind,
            aggregate_periods,
            rng,
        )
        # The first batch reuses ``rng``, which is not used again here.
        batches = [
            TotalsBatch(
                batch_queries, list(groups.T[indices]), rng.spawn(1)[0] if indices[0] else rng
            )
            for indices, batch_queries in _split_queries(queries, 1)
        ]
        remaining_counts = np.bincount(groups.ravel())
        sums = dict[int, Array]()
        results = self.cluster.map(
            JointPathSampler.sum_batch_draws, sampler, batches, use_threads=True
        )
        for batch, batch_sums in zip(batches, results, strict=True):
            np.subtract.at(remaining_counts, np.ravel(batch.totals), 1)
            for total, draws in batch_sums.items():
                sums[total] = sums.get(total, 0.0) + draws
                if not remaining_counts[total]:
                    yield total, sums.pop(total)

    def predict_totals(
        self,
        queries: Queries,
        groups: Array,
        kind: Kind,
        quantile_levels: Sequence[float],
        rng: np.random.Generator,
        aggregate_periods: PeriodFunction | None = None,
    ) -> Array:
        """Return (statistics, totals, times or periods). Means are exact sums of the series' means.

        ``groups`` is (levels, series), and indexes the totals of all levels in one sequence.
        """
        sizes = np.bincount(groups.ravel())
        is_singleton = (sizes == 1) & (aggregate_periods is None)
        series_statistics = self.predict_series(
            queries, kind, quantile_levels if is_singleton.any() else [], rng
        )
        means = (
            np.array(
                [
                    aggregate_periods(i, m[:, None])[:, 0]
                    for i, m in zip(queries, series_statistics[0], strict=True)
                ]
            )
            if aggregate_periods
            else series_statistics[0]
        )
        out = np.zeros((2 + len(quantile_levels), len(sizes), means.shape[1]))
        out[0] = _sum_by_total(means, groups)
        variance = (
            None
            if aggregate_periods or is_singleton.all()
            else self._compute_gaussian_variance(queries, groups, kind, series_statistics[1])
        )
        if variance is not None:
            mixture = PredictiveMixture.from_moments(out[0].ravel(), variance.ravel())
            out = summarize_mixtures([mixture], "signal", quantile_levels).reshape(out.shape)
        elif not is_singleton.all():
            draw_count = int(
                np.clip(
                    _MAX_DRAW_FLOATS / series_statistics[0].size if series_statistics.size else 0,
                    MIN_DRAWS,
                    _MAX_DRAWS,
                )
            )
            # A total of one series reuses that series' statistics, so it needs no draws.
            sampled_groups = groups[~is_singleton[groups].all(axis=1)]
            for total, draws in self.iter_total_draws(
                queries, sampled_groups, draw_count, kind, rng, aggregate_periods
            ):
                out[1:, total] = summarize_draws(draws, quantile_levels)
            if not (
                aggregate_periods or self.copula or self._group_by_cross_series_posterior(queries)
            ):
                out[1] = np.sqrt(_sum_by_total(series_statistics[1] ** 2, groups))
        for level in groups if is_singleton.any() else ():
            out[:, level[is_singleton[level]]] = series_statistics[:, is_singleton[level]]
        return out

    def _compute_gaussian_variance(
        self, queries: Queries, groups: Array, kind: Kind, sds: Array
    ) -> Array | None:
        """Return each total's variance if it is Gaussian and needs no draws, or None."""
        for predictor in (self.predictors[series] for series in queries):
            is_normal = kind == "signal" or predictor.posteriors[0].bound.model.family.is_normal
            if predictor.component_count > 1 or not is_normal:
                return None
        factor_groups = self._group_by_cross_series_posterior(queries)
        if (
            self.copula
            or len(factor_groups) > 1
            or (factor_groups and (self.end_timestamps or max(queries) >= self.fitted_count))
        ):
            return None
        out = _sum_by_total(sds**2, groups)
        for posterior, users in factor_groups.items():
            indices = {user.predictor_index: index for index, user in users.items()}
            prepared = posterior.prepare_queries(select_queries(queries, users))
            queries_by_total: list[dict[int, TimePoints]] = [{} for _ in out]
            for predictor_index, totals in zip(queries, groups.T, strict=True):
                for total in totals:
                    queries_by_total[total][indices[predictor_index]] = queries[predictor_index]
            for total, total_queries in enumerate(queries_by_total):
                if (variance := prepared.compute_total_variance(total_queries)) is None:
                    return None
                out[total] = variance
                for index, rows in total_queries.items() if kind == "observation" else ():
                    out[total] += (
                        posterior.get_bound_model(index)
                        .get_family(rows)
                        .gaussian_transform.noise_variance
                    )
        return out
