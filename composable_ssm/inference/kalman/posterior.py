"""The state posterior given Gaussian observations, computed by the Kalman smoother."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._parallel import map_in_threads
from ..._types import Array
from ...data.time_points import TimePoints, concatenate_rows
from ...model.distributions import compute_square_root
from ..base import GaussianMixture, SignalDraws, StatePosterior
from ..bound_model import BoundModel, LinearizationPoint, Quantity
from ..particle.resampling import resample_systematic
from ..system.arrays import System
from . import kalman
from .smoothing import Moments, Readout, draw_prior, draw_smoothed, smooth_readouts

# Maximum columns and total floats per smoothing pass, so that the means stay in cache.
_MAX_COLUMNS = 256
_CACHE_FLOATS = 2**22
# Below this many rows, Python overhead dominates and threads give no speedup.
_MIN_THREADED_ROWS = 1000


class _MergedRows(NamedTuple):
    """The data, with a query's rows inserted as missing observations."""

    system: System
    targets: Array
    noise: Array
    output_rows: Array  # the distinct rows to read out
    output_indices: Array  # each query row's index in ``output_rows``


@dataclass(frozen=True, eq=False)
class SmoothedPosterior(StatePosterior):
    """A Gaussian posterior for each batch element of ``bound`` and each column of ``targets``.

    A column holds the observations, their Gaussian pseudo-observations, or a sampled signal path.
    """

    bound: BoundModel
    rows: TimePoints
    targets: Array  # (batch, rows, columns)
    noise: Array  # (batch, rows)
    weights: Array | None = None  # of the batch elements; None if equal
    final_state_overrides: Sequence[Moments] | None = None  # None to forecast from the smoother's

    @classmethod
    def from_states(
        cls,
        bound: BoundModel,
        timestamp: float,
        unit: float,
        states: Sequence[Moments],
        weights: Array | None = None,
    ) -> SmoothedPosterior:
        """Return the forecast distribution from ``states`` at ``timestamp``, one per batch element.

        ``bound`` may instead have one batch element, whose parameter values all ``states`` share.
        """
        timestamps = np.array([timestamp])
        targets = np.empty((len(states), 1, states[0].mean.shape[1]))
        rows = TimePoints(timestamps, unit, timestamps, {}, {})
        return cls(bound, rows, targets, np.ones((len(states), 1)), weights, states)

    @property
    def component_count(self) -> int:
        return self.targets.shape[0] * self.targets.shape[2]

    @cached_property
    def _component_weights(self) -> Array:
        """The weight of each mixture component."""
        batch_size, _, column_count = self.targets.shape
        weights = np.full(batch_size, 1 / batch_size) if self.weights is None else self.weights
        return np.repeat(weights / column_count, column_count)

    @cached_property
    def system(self) -> System:
        """The system over the data's rows."""
        return self.bound.build_system(
            self.rows, linearization_point=LinearizationPoint(self.targets[0, :, 0], self.noise[0])
        )

    @cached_property
    def final_states(self) -> Sequence[Moments]:
        """Each batch element's state at the last row."""
        if self.final_state_overrides:
            return self.final_state_overrides
        if self.targets.shape[2] == 1:
            run = kalman.run_filter(self.system, self.targets[..., 0].copy(), self.noise.copy())
            return [
                Moments(*state) for state in zip(run.mean[..., None], run.covariance, strict=True)
            ]
        empty_request = np.empty(0, np.intp), self.bound.get_readout("signal")
        return [
            smooth_readouts(
                self.system.select_batch_element(batch_index),
                targets,
                noise,
                *empty_request,
                causal=True,
            ).last
            for batch_index, (targets, noise) in enumerate(
                zip(self.targets, self.noise, strict=True)
            )
        ]

    @cached_property
    def _final_covariance_roots(self) -> Array:
        """A square root of each covariance in `final_states`, from one batched decomposition."""
        return compute_square_root(np.array([state.covariance for state in self.final_states]))

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        return self.compute_readout(query, self.bound.get_readout(quantity))

    def compute_readout(self, query: TimePoints, readout: Readout) -> GaussianMixture:
        """Return the marginal distribution of ``readout`` at each row of ``query``."""
        batch_size, _, column_count = self.targets.shape
        mean = np.empty((len(query.timestamps), len(readout.vectors), batch_size, column_count))
        variance = np.empty(mean.shape[:3])
        before, inside, after = self._partition_query(query)
        merged = self._merge_query(query.take_rows(inside)) if len(inside) or len(before) else None
        extensions = list(self._iterate_extensions(query, before, after))
        final_states = self.final_states if self.final_state_overrides or merged is None else None
        is_signal = readout.vectors is self.bound.layout.signal_mask
        if (
            is_signal
            and merged is None
            and final_states
            and extensions
            and batch_size > 1
            and column_count == 1
        ):
            return self._forecast_signal(extensions, final_states)

        def smooth_element(batch_index: int) -> None:
            end_states = [final_states[batch_index]] * 2 if final_states else []
            if merged is not None:
                means, variances, end_states = _smooth_merged(merged, batch_index, readout)
                mean[inside, :, batch_index] = means
                variance[inside, :, batch_index] = variances
            for query_indices, system in extensions:
                start = (
                    end_states[0]
                    if query_indices is before
                    else final_states[batch_index]
                    if final_states
                    else end_states[1]
                )
                missing = (
                    np.full((len(query_indices), column_count), np.nan),
                    np.ones(len(query_indices)),
                )
                rows = np.arange(len(query_indices))
                system = system.select_batch_element(batch_index)
                forecast = smooth_readouts(
                    system, *missing, rows, readout, start=start, causal=True
                )
                mean[query_indices, :, batch_index] = forecast.mean
                variance[query_indices, :, batch_index] = forecast.variance

        row_count = len(query.timestamps) + (0 if merged is None else self.noise.shape[1])
        map_in_threads(
            smooth_element, range(batch_size), None if row_count > _MIN_THREADED_ROWS else 1
        )
        if batch_size > 1 and column_count > 1:
            variance = variance.repeat(column_count, axis=2)
        component_means = mean.reshape(*mean.shape[:2], self.component_count)
        return GaussianMixture(
            component_means,
            variance,
            self._component_weights[None],
            np.arange(batch_size).repeat(column_count),
        )

    def _forecast_signal(
        self, extensions: Sequence[tuple[Array, System]], final_states: Sequence[Moments]
    ) -> GaussianMixture:
        """Forecast the signal of all batch elements in one call to the filter."""
        ((query_indices, system),) = extensions
        batch_indices = np.arange(len(final_states))
        system = system if len(system.series_index) > 1 else system.repeat_batch(len(final_states))
        means, covariances = map(np.array, zip(*final_states, strict=True))
        system = system._replace(mean=means[..., 0].copy(), covariance=covariances)
        missing = np.full((len(final_states), len(query_indices)), np.nan)
        run = kalman.run_filter(system, missing, np.ones(missing.shape))
        order = np.argsort(query_indices)
        mean = run.signal.T[order, None]
        variance = run.variance.T[order, None].clip(0)
        return GaussianMixture(mean, variance, self._component_weights[None], batch_indices)

    def compute_designs(self, query: TimePoints) -> Array:
        """Return each state's weight in the first batch element's signal, (rows, states)."""
        designs = np.empty((len(query.timestamps), self.bound.layout.state_count))
        before, inside, after = self._partition_query(query)
        if len(inside):
            merged = self._merge_query(query.take_rows(inside))
            designs[inside] = merged.system.compute_signal_weights()[
                merged.output_rows[merged.output_indices]
            ]
        for query_indices, system in self._iterate_extensions(query, before, after):
            designs[query_indices] = system.compute_signal_weights()
        return designs

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        components = np.zeros(count, np.intp)
        if self.component_count > 1:
            components = rng.permutation(
                resample_systematic(self._component_weights[None], count, rng)[0]
            )
        return self.draw_from_components(query, components, rng)

    def draw_from_components(
        self, query: TimePoints, components: Array, rng: np.random.Generator
    ) -> SignalDraws:
        """Return one joint draw of the signal from each of the mixture ``components``."""
        batch_indices, columns = np.divmod(components, self.targets.shape[2])
        out = np.empty((len(query.timestamps), len(components)))
        mask = self.bound.layout.signal_mask
        before, inside, after = self._partition_query(query)
        merged = self._merge_query(query.take_rows(inside)) if len(inside) or len(before) else None
        extensions = list(self._iterate_extensions(query, before, after))
        # Draws are generated by batch element, so that each fills a contiguous block of ``out``.
        order = np.argsort(batch_indices, kind="stable")
        columns = columns[order]
        counts = np.bincount(batch_indices)
        stops = counts.cumsum()
        for batch_index in np.flatnonzero(counts).tolist():
            block = slice(stops[batch_index] - counts[batch_index], stops[batch_index])
            if merged is None:
                means = self.final_states[batch_index].mean[:, columns[block]]
                root = self._final_covariance_roots[batch_index]
                first = last = means + root @ rng.standard_normal(means.shape)
            else:
                signal, first, last = _draw_merged(merged, batch_index, columns[block], mask, rng)
                out[inside, block] = signal
            for query_indices, system in extensions:
                start = first if query_indices is before else last
                out[query_indices, block] = draw_prior(
                    system.select_batch_element(batch_index), start, mask, rng
                )[:, 0]
        if len(counts) > 1:
            out = out.take(np.argsort(order), axis=1)
        return SignalDraws(out, batch_indices)

    def compute_contributions(self, masks: Array, rng: np.random.Generator | None) -> Array:
        """Return each mask's signal contribution: one draw, or the mean if ``rng`` is None."""
        args = self.system, self.targets[0], self.noise[0], np.arange(self.noise.shape[1])
        if rng is None:
            return smooth_readouts(*args, Readout(masks, weighted=True)).mean[..., 0]
        return draw_smoothed(*args, masks, rng)[0][..., 0]

    def _partition_query(self, query: TimePoints) -> tuple[Array, Array, Array]:
        """Return query indices before, within and after the data, ordered away from the data."""
        order = np.argsort(query.timestamps, kind="stable")
        start, stop = np.searchsorted(query.timestamps[order], self.rows.timestamps[[0, -1]])
        return order[:start][::-1], order[start:stop], order[stop:]

    def _iterate_extensions(
        self, query: TimePoints, before: Array, after: Array
    ) -> Iterator[tuple[Array, System]]:
        """Yield (query indices, system) for the backcast and for the forecast, where needed."""
        first, last = self.rows.timestamps[[0, -1]]
        if len(before):
            yield (
                before,
                self.bound.build_linear_system(query.take_rows(before), first, backward=True),
            )
        if len(after):
            nonlinear = self.bound.layout.nonlinear_term
            linearization_point = (
                LinearizationPoint.without_observations(len(after), self.final_states[0])
                if nonlinear
                else None
            )
            yield after, self.bound.build_system(query.take_rows(after), last, linearization_point)

    def _merge_query(self, query: TimePoints) -> _MergedRows:
        """Insert the sorted rows of ``query`` into the data, except those that it already has."""
        data = self.rows
        insertion_index = np.searchsorted(data.timestamps, query.timestamps)
        # Within the data's time range, the system's inputs come from the data.
        latest_row = np.searchsorted(data.timestamps, query.timestamps, side="right") - 1
        held_inputs = {name: data.X[name][latest_row] for name in self.bound.layout.input_columns}
        query = query._replace(X=query.X | held_inputs)
        is_new = data.timestamps[insertion_index] != query.timestamps
        if data.output is not None:
            is_new |= data.output[insertion_index] != query.output
        # The query may also have columns that only other members of an average read.
        for name in query.X.keys() & data.X.keys():
            is_new |= data.X[name][insertion_index] != query.X[name]
        # A new row is inserted before the first data row at or after its timestamp.
        inserted = insertion_index[is_new] + np.arange(is_new.sum())
        is_data = np.ones(len(data.timestamps) + len(inserted), bool)
        is_data[inserted] = False
        data_positions = np.flatnonzero(is_data)
        order = np.empty(len(is_data), np.intp)
        order[np.r_[data_positions, inserted]] = np.arange(len(order))
        rows = (
            concatenate_rows([data, query.take_rows(is_new)]).take_rows(order)
            if len(inserted)
            else data
        )
        batch_size, _, column_count = self.targets.shape
        targets = np.full((batch_size, len(order), column_count), np.nan)
        noise = np.ones((batch_size, len(order)))
        targets[:, data_positions] = self.targets
        noise[:, data_positions] = self.noise
        positions = data_positions[insertion_index]
        positions[is_new] = inserted
        system = self.bound.build_system(
            rows, linearization_point=LinearizationPoint(targets[0, :, 0], noise[0])
        )
        return _MergedRows(system, targets, noise, *np.unique(positions, return_inverse=True))


def _smooth_merged(
    merged: _MergedRows, batch_index: int, readout: Readout
) -> tuple[Array, Array, list[Moments]]:
    """Return one batch element's moments at the query, and its first and last states."""
    system = merged.system.select_batch_element(batch_index)
    targets = merged.targets[batch_index]
    noise = merged.noise[batch_index]
    results = [
        smooth_readouts(
            system,
            np.ascontiguousarray(targets[:, start_column:][:, :_MAX_COLUMNS]),
            noise,
            merged.output_rows,
            readout,
        )
        for start_column in range(0, targets.shape[1], _MAX_COLUMNS)
    ]
    mean = (
        results[0].mean
        if len(results) == 1
        else np.concatenate([result.mean for result in results], axis=2)
    )
    first = Moments(
        np.hstack([result.first.mean for result in results]), results[0].first.covariance
    )
    last = Moments(np.hstack([result.last.mean for result in results]), results[0].last.covariance)
    return mean[merged.output_indices], results[0].variance[merged.output_indices], [first, last]


def _draw_merged(
    merged: _MergedRows, batch_index: int, columns: Array, mask: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Draw one batch element's signal at the query, and its first and last states, per column."""
    system = merged.system.select_batch_element(batch_index)
    targets = merged.targets[batch_index]
    noise = merged.noise[batch_index]
    chunk_size = int(np.clip(_CACHE_FLOATS // len(noise), 1, _MAX_COLUMNS))
    results = [
        draw_smoothed(
            system, np.ascontiguousarray(targets[:, chunk]), noise, merged.output_rows, mask, rng
        )
        for chunk in np.split(columns, range(chunk_size, len(columns), chunk_size))
    ]
    signal, first, last = (np.concatenate(arrays, axis=-1) for arrays in zip(*results, strict=True))
    return signal[merged.output_indices, 0], first, last
