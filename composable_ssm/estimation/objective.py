"""The function that the optimizer maximizes."""

import numpy as np

from .._types import Array
from ..inference.approximate.sites import Approximation, Sites
from .log_posterior import LogPosterior


class Objective:
    """The function to maximize for a batch of problems; problem i uses ``series_index[i]``.

    Each problem warm-starts its sites from those of its best point so far.
    """

    def __init__(
        self,
        posterior: LogPosterior,
        series_index: Array,
        approximation: Approximation | None = None,
        *,
        use_priors: bool,
        sites: Sites | None = None,
    ) -> None:
        self.posterior = posterior
        self.series_index = series_index
        self.approximation = approximation
        self.use_priors = use_priors
        self.sites = sites
        self._best_values = np.full(len(series_index), -np.inf)

    def __call__(self, points: Array, problem_indices: Array) -> tuple[Array, Array]:
        """Return the value and gradient at each point."""
        series_index = self.series_index[problem_indices]
        initial_sites = self.sites and self.sites.take(problem_indices)
        value, gradient, sites = self.posterior.compute_log_likelihood(
            points, series_index, self.approximation, gradient=True, start=initial_sites
        )
        if self.use_priors:
            prior, prior_gradient = self.posterior.log_prior(points, series_index)
            value = value + prior
            gradient = gradient + prior_gradient
        if sites is not None:
            if self.sites is None:
                self.sites = sites.take(
                    np.searchsorted(problem_indices, np.arange(len(self.series_index))).clip(
                        0, len(problem_indices) - 1
                    )
                )
            is_improved = value > self._best_values[problem_indices]
            self._best_values[problem_indices[is_improved]] = value[is_improved]
            for stored, updated in zip(self.sites, sites, strict=True):
                stored[problem_indices[is_improved]] = updated[is_improved]
        return value, gradient
