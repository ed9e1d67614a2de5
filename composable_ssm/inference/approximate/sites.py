"""Gaussian site approximations to the likelihood of non-Gaussian observations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..kalman.kalman import SmoothedSignal
from ..system.arrays import System


class Sites(NamedTuple):
    """Per-row factors exp(derivative × d - curvature × d² / 2), where d = signal - ``center``.

    ``derivative`` is NaN in rows whose observation is missing.
    """

    center: Array
    derivative: Array
    curvature: Array

    def to_pseudo_observations(self) -> tuple[Array, Array]:
        """Return the equivalent Gaussian pseudo-observations and their noise variances."""
        noise = 1.0 / self.curvature
        return self.center + self.derivative * noise, noise

    def smooth_signal(self, system: System) -> SmoothedSignal:
        """Return the smoothed signal of ``system``, conditioned on the sites."""
        return SmoothedSignal(system, *self.to_pseudo_observations())

    def evaluate_log(self, signal: Array) -> Array:
        """Return the log of each site at ``signal``."""
        offset = signal - self.center
        return offset * (self.derivative - self.curvature / 2 * offset)

    def compute_log_integral(self, mean: Array, variance: Any) -> Array:
        """Return the log of each site's expectation under N(``mean``, ``variance``)."""
        offset = mean - self.center
        variance_ratio = self.curvature * variance
        quadratic = (
            offset * (2 * self.derivative - self.curvature * offset) + variance * self.derivative**2
        )
        return (quadratic / (1 + variance_ratio) - np.log1p(variance_ratio)) / 2

    def with_center(self, center: Array) -> Sites:
        """Return the same sites, up to a constant factor, expanded about ``center``."""
        return Sites(
            center, self.derivative - self.curvature * (center - self.center), self.curvature
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Sites]) -> Sites:
        """Concatenate sites along the batch axis."""
        return batches[0] if len(batches) == 1 else cls(*np.concatenate(batches, axis=1))

    def take(self, index: Any) -> Sites:
        """Return the sites at ``index``, which selects batch elements or rows."""
        return Sites(*(field[index] for field in self))


def make_sites(
    family: Family, y: Array, center: Array, derivative: Array, curvature: Array
) -> Sites:
    """Return sites whose curvature is bounded away from 0, so that noise variances are finite."""
    min_curvature = 1e-10 / family.compute_resolution(center) ** 2
    is_missing = np.isnan(y)
    curvature = np.where(is_missing | (np.abs(curvature) < min_curvature), min_curvature, curvature)
    return Sites(center, np.where(is_missing, np.nan, derivative), curvature)


def sum_observed(terms: Array, y: Array) -> Array:
    """Sum ``terms`` along the last axis, over the rows where ``y`` is not NaN."""
    return terms.sum(axis=-1, where=~np.isnan(y))


class Likelihood(NamedTuple):
    """Each batch element's log-likelihood and, if requested, its derivatives."""

    value: Array
    gradient: System | None = None
    # For each free coordinate of the family: the log-likelihood at its upper perturbation minus
    # that at its lower.
    family_differences: Any = 0.0
    sites: Sites | None = None  # warm start for the next evaluation
    # Gaussian observations and noise variances, if they do not come from ``sites``.
    exact_observations: tuple[Array, Array] | None = None

    @property
    def pseudo_observations(self) -> tuple[Array, Array]:
        """The Gaussian pseudo-observations and noise variances that represent y."""
        if self.exact_observations is not None:
            return self.exact_observations
        assert self.sites is not None
        return self.sites.to_pseudo_observations()


# Arguments: system, family, y, perturbed families or None, initial sites or None.
Approximation = Callable[[System, Family, Array, Sequence[Family] | None, Sites | None], Likelihood]


def pair_perturbations(perturbed_families: Sequence[Family]) -> list[tuple[Family, Family]]:
    """Pair the first half of the families (upper perturbations) with the second (lower)."""
    return list(
        zip(
            perturbed_families[: len(perturbed_families) // 2],
            perturbed_families[len(perturbed_families) // 2 :],
            strict=True,
        )
    )
