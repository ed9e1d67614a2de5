"""Forecasts from the state of a panel's joint filter."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..inference.base import GaussianMixture, Queries
from ..inference.bound_model import BoundModel
from ..inference.kalman.posterior import SmoothedPosterior
from ..inference.kalman.smoothing import Moments, Readout
from ..model.distributions import compute_square_root
from ..panel.factors.terms import FactorLink, iter_factor_links
from .stacked_models import PanelState, StackedModels


@dataclass(frozen=True, eq=False)
class FilteredPanelPosterior:
    """The `CrossSeriesPosterior` of a panel's stream, at times from ``timestamp`` on.

    ``shifts`` (factor states, columns) are deviations of the factors' state from its mean.
    """

    stack: StackedModels
    timestamp: float
    state: PanelState

    @property
    def term_count(self) -> int:
        """The number of panel terms."""
        return len(self.stack.factors)

    def get_bound_model(self, series_index: int) -> BoundModel:
        """Return a series' model without the panel terms."""
        return self.stack.bound_models[series_index]

    @cached_property
    def _factor_covariance_root(self) -> Array:
        return (
            compute_square_root(self.state.shared_covariance)
            if self.stack.factor_state_count
            else np.empty((0, 0))
        )

    def _build_posterior(
        self, bound: BoundModel, means: Array, covariance: Array
    ) -> SmoothedPosterior:
        return SmoothedPosterior.from_states(
            bound, self.timestamp, self.stack.unit, [Moments(means, covariance)]
        )

    def condition_series(self, series_index: int, shifts: Array) -> SmoothedPosterior:
        """Return the posterior of a series' own states, given each column of ``shifts``."""
        state = self.state
        means = state.means[series_index, :, None] + state.coefficients[series_index] @ shifts
        return self._build_posterior(
            self.get_bound_model(series_index), means, state.covariances[series_index]
        )

    def _condition_factor(self, link: FactorLink, shifts: Array) -> SmoothedPosterior:
        """Return the posterior of the factor of ``link``, given each column of ``shifts``."""
        state_indices = self.stack.factor_state_indices[link.term_index][link.factor_index]
        return self._build_posterior(
            self.stack.factor_models[link.term_index],
            self.state.shared_mean[state_indices, None] + shifts[state_indices],
            np.zeros((len(state_indices),) * 2),
        )

    def compute_marginals(
        self, series_index: int, rows: TimePoints, readout: Readout, term_weights: Array
    ) -> GaussianMixture:
        """Return the marginals of a series' ``readout`` plus its weighted panel terms."""
        # Column 0 gives the mean, and the others the variance that is due to the factors' state.
        shifts = np.pad(self._factor_covariance_root, ((0, 0), (1, 0)))
        marginals = self.condition_series(series_index, shifts).compute_readout(rows, readout)
        means = marginals.mean
        variance = marginals.variance[..., 0]
        for link in iter_factor_links(self.stack.loading_matrices, series_index):
            weights = link.loading * term_weights[:, link.term_index]
            marginals = self._condition_factor(link, shifts).compute_marginals(rows, "signal")
            means = means + weights[:, None] * marginals.mean
            variance = variance + weights**2 * marginals.variance[..., 0]
        return GaussianMixture.with_equal_weights(
            means[..., :1], variance + ((means - means[..., :1]) ** 2).sum(axis=2)
        )

    def prepare_queries(self, queries: Queries) -> Self:
        """Return this posterior unchanged: no series needs the others."""
        return self

    def compute_total_variance(self, queries: Queries) -> Array | None:
        """Return None, so that totals are computed from draws."""
        return None

    def draw_shared(
        self, queries: Queries, draw_count: int, rng: np.random.Generator
    ) -> FilteredFactorDraws:
        """Draw the factors' state and signals. All series must have the same query times."""
        shifts = self._factor_covariance_root @ rng.standard_normal(
            (self.stack.factor_state_count, draw_count)
        )
        signals = {}
        for series_index, rows in queries.items():
            for link in iter_factor_links(self.stack.loading_matrices, series_index):
                if (key := (link.term_index, link.factor_index)) not in signals:
                    factor = self._condition_factor(link, shifts)
                    signals[key] = factor.draw_from_components(
                        rows, np.arange(draw_count), rng
                    ).signal
        return FilteredFactorDraws(self, shifts, signals)


class FilteredFactorDraws(NamedTuple):
    """The `SharedDraws` of a stream: draws of the factors' state and future signals."""

    posterior: FilteredPanelPosterior
    shifts: Array
    signals: Mapping[tuple[int, int], Array]  # (rows, draws), by (term index, factor index)

    def draw_series_signal(
        self,
        series_index: int,
        rows: TimePoints,
        draw_indices: Array,
        rng: np.random.Generator,
        *,
        with_shared_part: bool,
    ) -> tuple[Array, Array]:
        """See `SharedDraws`. The shared part is the sum of the series' panel terms."""
        shared_signal = np.zeros((len(rows.timestamps), len(draw_indices)))
        for link in iter_factor_links(self.posterior.stack.loading_matrices, series_index):
            factor_signal = self.signals[link.term_index, link.factor_index]
            shared_signal += link.loading * factor_signal[:, draw_indices]
        conditional = self.posterior.condition_series(series_index, self.shifts)
        own_signal = conditional.draw_from_components(rows, draw_indices, rng).signal
        return own_signal + shared_signal, shared_signal
