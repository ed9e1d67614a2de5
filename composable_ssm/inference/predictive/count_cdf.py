"""A fast, approximate cdf of predictive counts, for the search for their quantiles."""

from collections.abc import Callable

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ...model.parameter_roles import REAL
from ..approximate.quadrature import compute_predictive_cdf, estimate_peak, get_hermite_rule
from .mixture import PredictiveMixture

# Gauss-Hermite node counts at signal sds up to each threshold, in likelihood widths. With n nodes
# and a relative sd r, the error falls as (r² / (2 + r²))ⁿ.
_NODE_COUNTS = (3, 5, 8, 14, 24, 44, 90)
_SD_THRESHOLDS = np.array([0.35, 0.7, 1.05, 1.5, 2.1, 3.0, 4.2])
# A count's probability costs about a tenth of its cdf, so this many are cheaper to add up.
_MAX_SUMMED_COUNTS = 6


class ApproximateCountCdf:
    """The weighted cdf of each row of a mixture of counts, to about 2e-4.

    It stores each row's last value. From there, the cdf at a nearby count is a sum of
    probabilities, which avoids the incomplete beta or gamma function.
    """

    def __init__(self, mixture: PredictiveMixture) -> None:
        shape = mixture.mean.shape
        self.weights = np.broadcast_to(mixture.weights, shape)
        self.family = mixture.family.select_rows(shape, np.ones(shape, bool))
        self.mean = mixture.mean.ravel()
        self.sd = np.sqrt(np.broadcast_to(mixture.variance, shape).ravel())
        self.components = np.arange(len(self.mean)).reshape(shape)
        self.rule_indices = np.zeros(len(self.mean), int)
        self.can_sum = np.zeros(shape[0], bool)
        self.last_count = np.full(shape[0], np.inf)
        self.last_value = np.zeros(shape[0])

    def __call__(self, y: Array, rows: Array) -> Array:
        """Return P(Y ≤ ``y``) at the distinct ``rows``."""
        change = y - self.last_count[rows]
        is_near = (np.abs(change) <= _MAX_SUMMED_COUNTS) & self.can_sum[rows]
        value = self.last_value[rows]
        if not is_near.all():
            self._select_rules(y[~is_near], rows[~is_near])
            value[~is_near] = self._integrate(_evaluate_cdf, y[~is_near], rows[~is_near])
        lengths = np.where(is_near, np.abs(change), 0).astype(int)
        positions = np.arange(len(y)).repeat(lengths)
        offsets = np.arange(len(positions)) - (lengths.cumsum() - lengths)[positions]
        counts = np.maximum(y, self.last_count[rows])[positions] - offsets
        probabilities = self._integrate(_evaluate_probability, counts, rows[positions])
        value += np.sign(change) * np.bincount(positions, probabilities, len(y))
        self.last_count[rows] = y
        self.last_value[rows] = value
        return value

    def _select_rules(self, y: Array, rows: Array) -> None:
        """Choose the quadrature rule of each component of ``rows``, for counts near ``y``."""
        indices = self.components[rows]
        family = self.family.select_rows(self.mean.shape, indices)
        width = estimate_peak(family, y[:, None])[1]
        # A bent link has features at about half the resolution.
        width = np.minimum(width, family.compute_resolution(self.mean[indices]) / 2)
        self.rule_indices[indices] = _SD_THRESHOLDS.searchsorted(self.sd[indices] / width)
        has_rule = (self.rule_indices[indices] < len(_NODE_COUNTS)).all(axis=1)
        self.can_sum[rows] = has_rule & (family.censoring_limits == REAL)

    def _integrate(
        self, integrand: Callable[[Family, Array, Array], Array], y: Array, rows: Array
    ) -> Array:
        """Return the expectation of ``integrand(family, y, signal)`` under each of ``rows``."""
        component_count = self.weights.shape[1]
        components = self.components[rows].ravel()
        y = y.repeat(component_count)
        rule_indices = self.rule_indices[components]
        out = np.empty(len(y))
        for rule_index in np.unique(rule_indices):
            is_selected = rule_indices == rule_index
            indices = components[is_selected]
            family = self.family.select_rows(self.mean.shape, indices)
            mean = self.mean[indices]
            sd = self.sd[indices]
            if rule_index == len(_NODE_COUNTS):  # such rows only ever need the cdf
                out[is_selected] = compute_predictive_cdf(family, y[is_selected], mean, sd)
            else:
                nodes, weights = get_hermite_rule(_NODE_COUNTS[rule_index])
                out[is_selected] = weights[:, 0] @ integrand(
                    family, y[is_selected], mean + sd * nodes
                )
        return np.vecdot(self.weights[rows], out.reshape(-1, component_count))


def _evaluate_cdf(family: Family, y: Array, signal: Array) -> Array:
    return family.cdf(y, signal)


def _evaluate_probability(family: Family, y: Array, signal: Array) -> Array:
    return np.exp(family.log_density(y, signal))
