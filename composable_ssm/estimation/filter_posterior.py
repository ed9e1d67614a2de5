"""The log posterior for an engine whose likelihood comes from a filter, and has no gradient."""

import numpy as np

from .._parallel import map_in_threads
from .._types import Array
from ..inference.approximate.sites import Approximation, Sites
from .log_posterior import LogPosterior

# Larger than for exact gradients, since the linearization adds rounding error.
_FD_STEP = 1e-4
# Limits for one filter call: the number of points, and of floats in their transition tables.
_MAX_BATCH_SIZE = 16
_MAX_TABLE_FLOATS = 2**23


class FilterLogPosterior(LogPosterior):
    """A log posterior differentiated numerically, as the linearization depends on parameters."""

    def _compute_logliks(self, points: Array) -> Array:
        _, rows, y = self.problems[0]

        def filter_batch(batch: Array) -> Array:
            try:
                with np.errstate(all="ignore"):
                    return self.engine.create_base_filter(
                        self.bind_points(batch)
                    ).compute_batch_logliks(rows, y)
            except OverflowError:  # does not identify the point, so retry each separately
                return np.hstack(
                    [*map(filter_batch, batch[:, None])] if len(batch) > 1 else [-np.inf]
                )

        batch_size = min(
            _MAX_BATCH_SIZE, max(1, _MAX_TABLE_FLOATS // (len(y) * self.layout.entry_count))
        )
        batches = np.split(points, range(batch_size, len(points), batch_size))
        return np.fmax(np.hstack(map_in_threads(filter_batch, batches)), -np.inf)

    def compute_log_likelihood(
        self,
        points: Array,
        series_index: Array,
        approximation: Approximation | None = None,
        *,
        gradient: bool = False,
        start: Sites | None = None,
    ) -> tuple[Array, Array, None]:
        perturbations = _FD_STEP * np.eye(points.shape[1])
        differences = np.zeros(points.shape)
        value = self._compute_logliks(points)
        if gradient and points.size and (is_finite := np.isfinite(value)).any():
            perturbed = points[is_finite, None] + np.vstack([perturbations, -perturbations])
            values = self._compute_logliks(perturbed.reshape(-1, points.shape[1])).reshape(
                len(perturbed), 2, -1
            )
            with np.errstate(invalid="ignore"):
                differences[is_finite] = values[:, 0] - values[:, 1]
        return value, differences / (2 * _FD_STEP), None
