"""Heavier tails for the guided particle proposal.

A Gaussian proposal rarely draws the extreme signals that a heavy-tailed family allows, and gives
them very large weights. Each standard normal therefore first passes through an increasing
piecewise-linear map, which gives it the signal's standardized distribution at a typical row.
"""

import numpy as np
from scipy import special

from ..._types import Array
from ...model.families.base import Family
from ..approximate.sites import Sites
from ..kernels.sampling import KNOTS

# Number of rows whose standardized distributions are averaged.
_SAMPLED_ROW_COUNT = 24
# Evaluation nodes, in sds of the proposal: sinh-spaced, out to 100.
_NODE_SPACING = 0.17
_NODES = np.sinh(_NODE_SPACING * np.arange(-31, 32))


def fit_tail_maps(family: Family, y: Array, sites: Sites, mean: Array, sd: Array) -> Array:
    """Return each batch element's map at `KNOTS`, given the proposal's ``mean`` and ``sd``."""
    index = np.s_[:, :: -(-y.shape[1] // _SAMPLED_ROW_COUNT), None]
    signals = mean[index] + sd[index] * _NODES
    log_weights = family.select_rows(y.shape, index).log_density(y[index], signals)
    log_weights -= sites.take(index).evaluate_log(signals)
    log_weights = np.where(
        np.isfinite(log_weights).any(axis=2, keepdims=True), np.fmax(log_weights, -np.inf), 0.0
    )
    masses = special.softmax(log_weights + np.log1p(_NODES**2) / 2 - _NODES**2 / 2, axis=2).mean(
        axis=1
    )
    z_scores = special.ndtri(masses.cumsum(axis=1).clip(1e-15, 1 - 1e-15))
    edges = np.arcsinh(_NODES) + _NODE_SPACING / 2
    tail_maps = np.sinh([np.interp(KNOTS, element_scores, edges) for element_scores in z_scores])
    # The map must be strictly increasing, so that the proposal has full support.
    return tail_maps + 1e-3 * KNOTS
