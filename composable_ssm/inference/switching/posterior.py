"""The state posterior under `Jumps` and `Volatility`, given all the data.

The Gaussian-sum filter's trace gives probable paths of jumps and spikes, and the smoothed
volatility. Conditional on those the model is linear, and the standard engine smooths it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints, repeat_for_outputs
from ..base import GaussianMixture, SignalDraws, StatePosterior
from ..bound_model import BoundModel, Quantity
from ..kalman.posterior import SmoothedPosterior
from ..system.noise_multipliers import NoiseMultipliers
from . import gaussian_sum
from .gaussian_sum import TraceOptions
from .gaussian_sum_filter import (
    GaussianSumResult,
    SwitchingForecast,
    choose_capacity,
    run_gaussian_sum,
)
from .modes import get_branch_slices
from .predictive import SwitchingPredictive, compute_log_volatility

# Budgets in rows × states², summed over the smoothed paths and over the filtered components.
_PATH_BUDGET = 2e5
_FILTER_BUDGET = 2e4
_MAX_PATHS = 256
_MAX_COMPONENTS = 64
_MAX_DRAWS = 4096
# With a budget for fewer paths than this, the most probable path is more accurate than a random
# sample.
_MIN_PATHS = 8
# A row joins an adjacent changepoint if it has this fraction of the peak's probability, up to this
# width in rows. More diffuse probability does not identify a time.
_MIN_PEAK_FRACTION = 0.02
_MAX_PEAK_WIDTH = 12


class SwitchingPosterior(StatePosterior):
    """The state posterior as a mixture over paths of jumps and spikes.

    ``smooth_conditional`` returns the posterior of a model with known noise multipliers, and is as
    expensive as ``cost`` Kalman smoothers.
    """

    def __init__(
        self,
        bound: BoundModel,
        rows: TimePoints,
        y: Array,
        smooth_conditional: Callable[[BoundModel], SmoothedPosterior],
        cost: float,
    ) -> None:
        self.bound = bound
        self.rows = rows
        self.y = y
        self.smooth_conditional = smooth_conditional
        self.smoothing_cost = len(y) * (bound.layout.state_count**2 + 30) * cost

    @cached_property
    def filter_result(self) -> GaussianSumResult:
        """The filter's result on the data. Shorter series get more components."""
        capacity = choose_capacity(self.bound)
        if capacity > 1:
            capacity = int(
                np.clip(10 * _FILTER_BUDGET / self.smoothing_cost, capacity, _MAX_COMPONENTS)
            )
        return run_gaussian_sum(
            self.bound, self.rows, self.y, TraceOptions(lattice=True), None, capacity
        )

    @cached_property
    def log_volatility(self) -> SmoothedPosterior | None:
        if self.bound.volatility is None:
            return None
        targets, noise = gaussian_sum.make_volatility_observations(self.filter_result.trace)
        rows = repeat_for_outputs(self.rows, len(self.bound.layout.channels.volatility_terms))
        return SmoothedPosterior(self.bound.volatility, rows, targets[..., None], noise)

    @cached_property
    def most_probable_path(self) -> Array:
        """The most probable branch at each row, with shape (1, rows)."""
        return gaussian_sum.trace_branch_paths(*self.filter_result[:2])

    def condition_on_paths(self, paths: Array) -> BoundModel:
        """Return the model with one batch element per branch path, at the smoothed volatility."""
        events = self.filter_result.branches.get_path_events(
            0, self.filter_result.system.step_index[0], paths
        )
        log_factors = np.zeros((len(self.y), 0))
        if self.log_volatility is not None:
            leaf_count = len(self.bound.layout.channels.volatility_terms)
            log_factors = compute_log_volatility(self.log_volatility, self.rows, leaf_count)[0]
        noise_multipliers = NoiseMultipliers.from_rows(
            self.rows.timestamps, *events, log_factors[None]
        )
        return replace(self.bound, batch_size=len(paths), noise_multipliers=noise_multipliers)

    @cached_property
    def _in_sample(self) -> StatePosterior:
        paths = self.most_probable_path
        weights = np.ones(1)
        max_paths = min(int(_PATH_BUDGET / self.smoothing_cost), _MAX_PATHS)
        if max_paths >= _MIN_PATHS and self.bound.layout.channels.jump_terms:
            draws = min(_MAX_DRAWS, 32 * max_paths), np.random.default_rng(0)
            sampled_paths = gaussian_sum.trace_branch_paths(*self.filter_result[:2], 0, draws)
            paths, counts = np.unique(sampled_paths, axis=0, return_counts=True)
            # thin systematically; sorting keeps similar paths adjacent
            if len(paths) > max_paths:
                indices = np.searchsorted(
                    counts.cumsum(), (np.arange(max_paths) + 0.5) / max_paths * len(sampled_paths)
                )
                indices, counts = np.unique(indices, return_counts=True)
                paths = paths[indices]
            weights = counts / counts.sum()
        conditional = replace(
            self.smooth_conditional(self.condition_on_paths(paths)), weights=weights
        )
        return SwitchingPredictive(
            conditional, self.rows.timestamps[0], self.rows.timestamps[-1], self.log_volatility
        )

    @cached_property
    def _out_of_sample(self) -> StatePosterior:
        return SwitchingForecast(
            self.bound, self.rows.timestamps[-1], self.rows.unit, self.filter_result.sum_state
        )

    @property
    def component_count(self) -> int:
        return self._out_of_sample.component_count

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        is_future = query.timestamps >= self.rows.timestamps[-1]
        if is_future.all():
            return self._out_of_sample.compute_marginals(query, quantity)
        if not is_future.any():
            return self._in_sample.compute_marginals(query, quantity)
        past = self._in_sample.compute_marginals(query.take_rows(~is_future), quantity)
        future = self._out_of_sample.compute_marginals(query.take_rows(is_future), quantity)
        component_count = max(past.mean.shape[2], future.mean.shape[2])
        order = np.argsort(np.argsort(is_future, kind="stable"))
        return GaussianMixture.concatenate(
            [past.pad_components(component_count), future.pad_components(component_count)]
        ).take(order)

    def compute_mean(self, query: TimePoints, quantity: Quantity) -> Array:
        is_future = query.timestamps >= self.rows.timestamps[-1]
        mean = np.empty(len(is_future))
        if is_future.any():
            mean[is_future] = self._out_of_sample.compute_mean(query.take_rows(is_future), quantity)
        if not is_future.all():
            mean[~is_future] = self._in_sample.compute_mean(query.take_rows(~is_future), quantity)
        return mean

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        posterior = (
            self._out_of_sample
            if (query.timestamps >= self.rows.timestamps[-1]).all()
            else self._in_sample
        )
        return posterior.draw_signal(query, count, rng)

    def find_changepoints(
        self, min_probability: float
    ) -> list[tuple[int, int, float, float, int, int]]:
        """Return (leaf, row, probability, size, first row, last row) for each probable jump.

        Adjacent rows that are alternative locations of one jump have their probabilities summed.
        """
        layout = self.bound.layout
        trace, sum_state, branches, *_ = self.filter_result
        probabilities = gaussian_sum.compute_branch_probabilities(trace, sum_state)
        path = self.most_probable_path.copy()
        has_jump = branches.jumps[0].any(axis=0)
        peaks = []
        for leaf, leaf_branches in enumerate(get_branch_slices(layout)):
            for row, probability, first, last in _find_peaks(
                probabilities @ has_jump[:, leaf], min_probability
            ):
                window = path[0, first : last + 1]
                window[has_jump[window, leaf]] = 0
                path[0, row] = leaf_branches.start + has_jump[leaf_branches, leaf].argmax()
                peaks.append((leaf, row, probability, first, last))
        if not peaks:
            return []
        leaves, rows = np.array([peak[:2] for peak in peaks]).T
        states = [
            layout.public_states.index(layout.channels.jump_terms[leaf].start) for leaf in leaves
        ]
        levels = self.smooth_conditional(self.condition_on_paths(path)).compute_marginals(
            self.rows.take_rows(np.r_[rows, rows - 1]), "states"
        )
        means = np.vecdot(levels.mean, levels.weights[:, None]).reshape(2, len(peaks), -1)
        sizes = (means[0] - means[1])[np.arange(len(peaks)), states]
        return [(*peak[:3], size, *peak[3:]) for peak, size in zip(peaks, sizes, strict=True)]


def _find_peaks(probabilities: Array, min_probability: float) -> list[tuple[int, float, int, int]]:
    """Return (row, total probability, first row, last row) of each peak; totals are at most 1."""
    remaining = probabilities.copy()
    peaks = []
    for row in np.argsort(-probabilities, kind="stable"):
        if probabilities[row] < min_probability / 10:
            break
        if remaining[row] == 0:
            continue
        first = last = int(row)
        total = remaining[row]
        threshold = _MIN_PEAK_FRACTION * remaining[row]
        remaining[row] = 0.0
        while True:
            left_neighbor = remaining[first - 1] if first else 0.0
            right_neighbor = remaining[last + 1 : last + 2].sum()
            if (
                max(left_neighbor, right_neighbor) <= threshold
                or total + max(left_neighbor, right_neighbor) > 1.05
            ):
                break
            if last - first >= _MAX_PEAK_WIDTH:
                break
            first, last = (first - 1, last) if left_neighbor > right_neighbor else (first, last + 1)
            total = total + max(left_neighbor, right_neighbor)
            remaining[first : last + 1] = 0.0
        if total >= min_probability:
            peaks.append((int(row), min(float(total), 1.0), first, last))
    return sorted(peaks)
