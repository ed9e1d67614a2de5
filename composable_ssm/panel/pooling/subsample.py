"""A subsample of a large panel, on which the population's EM rounds run."""

from typing import Any

import numpy as np

from ..._types import Array
from ...estimation.batch import BatchEstimates
from ..problem import PanelProblem
from .population import SHORT_SERIES_LENGTH

# The error of a population mean from this many series adds about 1% to a series' prior variance.
_MIN_SAMPLE_SIZE = 128
# A larger panel can afford a larger sample, at a fixed fraction of the cost.
_SAMPLE_FRACTION = 1 / 8


def select_subsample(problem: PanelProblem) -> Array | None:
    """Return the indices of series stratified by their means, or None if all are needed.

    Short series are each too uninformative for a sample of them to determine the population.
    """
    candidates = np.flatnonzero(problem.is_varying)
    size = max(_MIN_SAMPLE_SIZE, int(_SAMPLE_FRACTION * len(candidates)))
    if len(candidates) < 2 * size or np.median(problem.row_counts) < 2 * SHORT_SERIES_LENGTH:
        return None
    means = np.array([y.mean() for _, y in problem.data])
    order = np.argsort(means[candidates], kind="stable")
    ranks = ((np.arange(size) + 0.5) * len(candidates) / size).astype(int)
    return np.sort(candidates[order[ranks]])


def expand_estimates(estimates: BatchEstimates, indices: Array, count: int) -> BatchEstimates:
    """Return the M-step's statistics for ``count`` series: zeros, except at ``indices``."""
    expanded: dict[str, Any] = {}
    for name in ("vector", "gradient", "curvature", "score", "information"):
        values = getattr(estimates, name)
        expanded[name] = np.zeros((count, *values.shape[1:]))
        expanded[name][indices] = values
    return estimates._replace(**expanded)
