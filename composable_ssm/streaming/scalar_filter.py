"""The fast path for scalar stream updates: no pandas, and arrays updated in place."""

import math
from collections.abc import Hashable
from functools import cache

import numpy as np
from scipy import special

from .._types import Array
from ..data.time_points import build_placeholder_row
from ..inference.approximate.moment_matching import make_sites_from_updates
from ..inference.approximate.quadrature import choose_node_counts, get_hermite_rule
from ..inference.base import Filter
from ..inference.kalman import kalman
from ..inference.kalman.gaussian_filter import GaussianFilter
from ..inference.kalman.smoothing import Moments, with_initial_state
from ..inference.kernels.forward import filter_rows
from ..inference.predictive.tabulated import MIN_TAIL_PROBABILITY, DensityTableCache
from ..model.distributions import flatten_entries
from ..model.parameter_roles import REAL

# Density tables cover counts up to this. Larger counts use the general path.
_MAX_TABULATED_COUNT = 1e4


@cache
def _compute_z_score(probability: float) -> float:
    return float(special.ndtri(probability))


class ScalarFilter:
    """A mutable `GaussianFilter` for one output and built-in leaves, updated one row at a time."""

    @staticmethod
    def supports_filter(initial_filter: Filter) -> bool:
        """Return whether the fast path supports the model and family of ``initial_filter``."""
        family = initial_filter.bound.model.family
        if not isinstance(initial_filter, GaussianFilter) or initial_filter.bound.model.has_system:
            return False
        if family.is_kalman_exact:
            return family.is_normal and family.gaussian_transform.noise_variance > 0
        is_count = family.discrete and family.support[1] == math.inf and not family.derived_inputs
        return initial_filter.initial_observations is None and (
            is_count or (family.is_location_family and family.censoring_limits == REAL)
        )

    def __init__(self, initial_filter: Filter, tables: DensityTableCache) -> None:
        assert isinstance(initial_filter, GaussianFilter)
        assert initial_filter.timestamp is not None
        assert initial_filter.state is not None
        bound = self.bound = initial_filter.bound
        self.family = bound.model.family
        self.tables = tables
        self.noise_variance = (
            self.family.gaussian_transform.noise_variance if self.family.is_kalman_exact else None
        )
        self.timestamp = initial_filter.timestamp
        self.local_time = np.zeros(1)
        self.time_step = -1.0
        system = bound.build_system(build_placeholder_row(1.0, 1.0, bound.model.columns_read), 0.0)
        self.system = with_initial_state(system, initial_filter.state)
        self.run = kalman.create_run(self.system, np.empty((1, 1)), np.empty((1, 1)))
        terms = bound.layout.terms
        design = self.system.design[0]
        self.designs = [(term, design) for term in terms if term.leaf.process is not term.leaf]
        self.transitions = [
            (
                term.leaf._replace_unchecked(bound.values[term.name]).process,
                list(term.iter_views(system)),
            )
            for term in terms
        ]

    def prepare_step(
        self, timestamp: float, local_time: float, unit: float, X: dict[Hashable, Array]
    ) -> None:
        """Write the transition and design of the next row into ``system``."""
        time_step = timestamp - self.timestamp
        self._next_timestamp = timestamp
        if time_step != self.time_step:
            self.time_step = time_step
            self.system.step_index[0, 0] = 0 if time_step else -1
            for process, views in self.transitions:
                transition = process.transition(np.float64(time_step / unit))
                for entry, view in zip(flatten_entries(transition), views, strict=False):
                    view[...] = entry
        self.local_time[0] = local_time
        for term, design in self.designs:
            term.fill_design(self.local_time, X, design)

    def update(
        self,
        y: float,
        noise_sd: float,
        quantile_levels: tuple[float, ...],
        suspect_threshold: float,
    ) -> tuple[float, ...] | None:
        """Assimilate ``y`` at the prepared row, and return its row of `score_observations`.

        Returns None and leaves the state unchanged if the p-value is below ``suspect_threshold``,
        or if the density tables do not cover ``y``.
        """
        previous_state = self.run.mean.copy(), self.run.covariance.copy()
        if self.noise_variance is None:
            scores = self._update_tabulated(y, quantile_levels, previous_state)
        else:
            scores = self._update_gaussian(y, self.noise_variance + noise_sd**2, quantile_levels)
        if scores is None or scores[-2] < suspect_threshold:
            self.run.mean[:], self.run.covariance[:] = previous_state
            return None
        self.timestamp = self._next_timestamp
        return scores

    def _run_kalman_step(self, y: float, noise_variance: float) -> tuple[float, float]:
        """Assimilate a Gaussian observation; return the predicted signal's mean and variance."""
        run = self.run
        run.y[0, 0] = y
        run.noise[0, 0] = noise_variance
        filter_rows(self.system, run, 0, 1)
        return run.signal.item(), max(run.variance.item(), 0.0)

    def _update_gaussian(
        self, y: float, noise_variance: float, quantile_levels: tuple[float, ...]
    ) -> tuple[float, ...]:
        mean, variance = self._run_kalman_step(y, noise_variance)
        sd = math.sqrt(variance + noise_variance)
        z_score = abs(y - mean) / sd
        half_width = _compute_z_score(quantile_levels[2]) * sd
        log_density = -z_score * z_score / 2 - math.log(sd * math.sqrt(2 * math.pi))
        p_value = math.erfc(z_score / math.sqrt(2))
        return y, mean, mean, sd, mean - half_width, mean + half_width, p_value, log_density

    def _update_tabulated(
        self, y: float, quantile_levels: tuple[float, ...], previous_state: tuple[Array, Array]
    ) -> tuple[float, ...] | None:
        tables = self.tables
        signal, variance = self._run_kalman_step(math.nan, 1.0)
        mean, sd = self._compute_observation_moments(signal, variance)
        is_small_count = y >= 0 and y % 1 == 0 and mean + sd < _MAX_TABULATED_COUNT
        if quantile_levels[1] < MIN_TAIL_PROBABILITY or not (
            tables.is_location_family or is_small_count
        ):
            return None
        lower_tail, upper_tail = (
            tables.compute_tail_probability(y, signal, variance, side) for side in (-1, 1)
        )
        if not min(lower_tail, upper_tail) > MIN_TAIL_PROBABILITY:
            return None
        median, lower, upper = (
            tables.compute_quantile(p, signal, variance, mean + sd * _compute_z_score(p))
            for p in quantile_levels
        )
        log_density, derivative, precision = tables.integrate_signal(y, signal, variance)
        min_curvature = 1e-10 / tables.resolution**2
        self.run.mean[:], self.run.covariance[:] = previous_state
        self._run_kalman_step(
            *map(
                float,
                make_sites_from_updates(
                    signal, variance, derivative, precision, min_curvature
                ).to_pseudo_observations(),
            )
        )
        return (
            y,
            mean,
            median,
            sd,
            lower,
            upper,
            min(2 * min(lower_tail, upper_tail), 1.0),
            log_density,
        )

    def _compute_observation_moments(self, signal: float, variance: float) -> tuple[float, float]:
        """Return the predictive mean and sd of an observation, given those of its signal."""
        if self.tables.is_location_family:
            return signal, math.sqrt(variance + self.tables.noise_variance)
        nodes, weights = get_hermite_rule(int(choose_node_counts(math.sqrt(variance))))
        with np.errstate(all="ignore"):
            means, variances = self.family.moments(signal + math.sqrt(variance) * nodes[:, 0])
            mean = means @ weights[:, 0]
            return float(mean), math.sqrt((variances + (means - mean) ** 2) @ weights[:, 0])

    def to_gaussian_filter(self) -> GaussianFilter:
        """Return an immutable copy of the current state."""
        state = Moments(self.run.mean.T.copy(), self.run.covariance[0].copy())
        return GaussianFilter(self.bound, self.timestamp, state)
