"""Observation probabilities under a Gaussian signal, from tables that avoid an expensive cdf."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ...model.families.censoring import Censored
from ..approximate.quadrature import compute_predictive_cdf
from ..approximate.tabulation import build_tables, tabulate_observations
from ..kernels.tabulated import (
    FINE_NODES,
    NODES,
    compute_log_densities,
    integrate_table,
    solve_tail_mean,
    solve_tail_means,
)

# Tail probabilities below this need the cdf itself: a table is too inaccurate.
MIN_TAIL_PROBABILITY = 1e-4
# Building a count's table costs as much as evaluating its cdf under this many signals.
_TABLE_BREAK_EVEN = 40
# Maximum cached tables per family: at most 30 MiB.
_MAX_CACHED_TABLES = 4096


class DensityTable(NamedTuple):
    """One observation's log density or log tail probability, as a function of the signal."""

    center: float
    width: float
    resolution: float
    values: Array
    side: int  # -1 for P(Y ≤ y), +1 for P(Y ≥ y), 0 for the density

    @classmethod
    def from_family(cls, family: Family, y: float, side: int) -> DensityTable:
        """Tabulate a family that is the same at all rows. Densities use the filters' nodes."""
        table_family, nodes = (
            (Censored.from_family(family, side), FINE_NODES) if side else (family, NODES)
        )
        with np.errstate(all="ignore"):
            center, width, resolution, values = build_tables(
                table_family, np.array([float(y)]), nodes
            )
        return cls(center.item(), width.item(), resolution.item(), values[0], side)

    def integrate_signal(self, mean: float, variance: float) -> tuple[float, float, float]:
        """Return `integrate_table` under N(``mean``, ``variance``), in the signal's units."""
        center, width, resolution, values, _ = self
        log_mass, derivative, precision = integrate_table(
            values, resolution, (mean - center) / width, variance / width**2
        )
        return log_mass, derivative / width, precision / width**2

    def solve_signal_mean(self, probability: float, variance: float) -> float:
        """Return the signal mean at which the tabulated tail has ``probability``."""
        center, width, resolution, values, side = self
        return center + width * solve_tail_mean(
            values, resolution, variance / width**2, probability, side
        )


def _get_nearer_tail(probability: float) -> tuple[float, int]:
    """Return the probability and side (-1 or +1) of the smaller tail at a quantile level."""
    return (probability, -1) if probability <= 0.5 else (1 - probability, 1)


def compute_location_quantiles(
    family: Family, mean: Array, variance: Array, probabilities: Array
) -> Array:
    """Return the predictive quantiles of a location family that is the same at all rows."""
    tables = {side: DensityTable.from_family(family, 0.0, side) for side in (-1, 1)}
    quantiles = np.empty((len(probabilities), len(mean)))
    for out, (tail_probability, side) in zip(
        quantiles, map(_get_nearer_tail, probabilities.tolist()), strict=True
    ):
        center, width, resolution, values, _ = tables[side]
        solve_tail_means(
            values, resolution, variance / width**2 + 0 * mean, tail_probability, side, out
        )
        out[:] = mean - (center + width * out)
    return quantiles


def compute_count_cdf(family: Family, y: Array, mean: Array, sd: Array) -> Array:
    """Return `compute_predictive_cdf` to about 1e-8; much faster if ``y`` has many repeats."""
    if not family.is_uniform or len(y) < _TABLE_BREAK_EVEN * len(np.unique(y)):
        return compute_predictive_cdf(family, y, mean, sd)
    observations, _ = tabulate_observations(Censored.from_family(family, -1), y[None], FINE_NODES)
    compute_log_densities(observations, mean, sd**2, log_cdf := np.empty(len(y)))
    return np.exp(log_cdf)


class DensityTableCache:
    """Cached tables for scalar filtering, of a time-invariant location or count family."""

    def __init__(self, family: Family) -> None:
        self.is_location_family = family.is_location_family
        self.resolution = np.ravel(family.compute_resolution(np.zeros(1)))[0]
        # for location families
        self.noise_variance = np.ravel(family.moments(np.zeros(1))[1])[0]
        self._get_table = lru_cache(_MAX_CACHED_TABLES)(
            lambda y, side: DensityTable.from_family(family, y, side)
        )

    def integrate_signal(
        self, y: float, mean: float, variance: float, side: int = 0
    ) -> tuple[float, ...]:
        """Return `DensityTable.integrate_signal` for the observation ``y``."""
        shift = y if self.is_location_family else 0.0
        return self._get_table(y - shift, side).integrate_signal(mean - shift, variance)

    def compute_tail_probability(self, y: float, mean: float, variance: float, side: int) -> float:
        """Return P(Y ≤ ``y``) if ``side`` is -1, or P(Y ≥ ``y``) if it is +1."""
        return math.exp(self.integrate_signal(y, mean, variance, side)[0])

    def compute_quantile(
        self, probability: float, mean: float, variance: float, initial_estimate: float
    ) -> float:
        """Return a predictive quantile. For counts, search outward from ``initial_estimate``."""
        if self.is_location_family:
            tail_probability, side = _get_nearer_tail(probability)
            return mean - self._get_table(0.0, side).solve_signal_mean(tail_probability, variance)
        # Invariant: low < quantile <= high.
        low = -1.0
        high = math.inf
        count = float(max(round(initial_estimate), 0))
        stride = 1
        while high - low > 1:
            if self.compute_tail_probability(count, mean, variance, -1) >= probability:
                high = count
                count = count - stride
            else:
                low = count
                count = count + stride
            count = count if low < count < high else (low + high) // 2
            stride = 2 * stride
        return high
