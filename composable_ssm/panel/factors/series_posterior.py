"""The state posterior of one series of a panel, as a view of a `CrossSeriesPosterior`."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from ...data.time_points import TimePoints, repeat_for_outputs
from ...inference.base import (
    CrossSeriesPosterior,
    CrossSeriesReference,
    GaussianMixture,
    SignalDraws,
    StatePosterior,
)
from ...inference.bound_model import Quantity
from ...inference.kalman.posterior import SmoothedPosterior
from ...inference.switching.predictive import SwitchingPredictive
from ...model.base import Model
from ...model.components.shared import split_shared
from .posterior import FactorPosterior


class PanelSeriesPosterior(StatePosterior):
    """The posterior of one series' signal, given the whole panel."""

    def __init__(self, cross_series_posterior: CrossSeriesPosterior, series_index: int) -> None:
        self.cross_series_posterior = cross_series_posterior
        self.series_index = series_index
        self.bound = cross_series_posterior.get_bound_model(series_index)

    @property
    def component_count(self) -> int:
        return 1

    def get_cross_series_posterior(self) -> CrossSeriesReference:
        return CrossSeriesReference(self.cross_series_posterior, self.series_index)

    def with_cross_series_posterior(self, posterior: CrossSeriesPosterior) -> Self:
        duplicate = copy.copy(self)
        duplicate.cross_series_posterior = posterior
        return duplicate

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        readout = self.bound.get_readout(quantity)
        # The signal includes every panel term; the series' own states and components include none.
        term_weights = np.full(
            (len(readout.vectors), self.cross_series_posterior.term_count),
            float(quantity not in ("states", "components")),
        )
        return self.cross_series_posterior.compute_marginals(
            self.series_index, query, readout, term_weights
        )

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        shared = self.cross_series_posterior.draw_shared({self.series_index: query}, count, rng)
        signal, _ = shared.draw_series_signal(
            self.series_index, query, np.arange(count), rng, with_shared_part=False
        )
        return SignalDraws(signal, np.zeros(count, np.intp))


class FactorSeriesPosterior(PanelSeriesPosterior):
    """A fitted series' posterior. Its components are the leaves of ``model``, shared or not."""

    def __init__(self, factor_posterior: FactorPosterior, series_index: int, model: Model) -> None:
        super().__init__(factor_posterior, series_index)
        self.model = model
        self.rows = factor_posterior.factor_system.rows[series_index]
        self.targets = factor_posterior.factor_system.targets[series_index]
        self.noise = factor_posterior.factor_system.noise[series_index]
        if model.family.inferred:  # the series' own data may have relaxed its range
            self.bound = replace(self.bound, model=self.bound.model.with_family(model.family))

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        if quantity != "components":
            return super().compute_marginals(query, quantity)
        leaf_selector, term_weights = (
            np.equal.outer(self.model.names, [*leaves]) * 1.0 for leaves in split_shared(self.model)
        )
        readout = self.bound.get_readout(quantity)
        readout = readout._replace(vectors=leaf_selector @ readout.vectors)
        return self.cross_series_posterior.compute_marginals(
            self.series_index, query, readout, term_weights
        )

    def compute_leave_one_out(self) -> GaussianMixture:
        """Return each observation's signal distribution given the panel's other observations."""
        mean, variance, *_ = self.compute_marginals(self.rows, "signal")
        targets = self.targets[:, None, None]
        retained_fraction = np.maximum(1 - variance / self.noise[:, None, None], 1e-12)
        return GaussianMixture.with_equal_weights(
            targets + (mean - targets) / retained_fraction, (variance / retained_fraction)[..., 0]
        )


def build_series_posterior(
    factor_posterior: FactorPosterior, series_index: int, model: Model
) -> StatePosterior:
    """Return one series' posterior given the whole panel, with future jumps and volatility."""
    posterior = FactorSeriesPosterior(factor_posterior, series_index, model)
    if not model.has_noise_multipliers:
        return posterior
    rows = posterior.rows
    bound = posterior.bound
    volatility = None
    if bound.volatility is not None and bound.noise_multipliers is not None:
        # Treat the estimated log volatility as nearly exact pseudo-observations.
        leaf_count = len(bound.layout.channels.volatility_terms)
        distinct_rows = repeat_for_outputs(
            rows.take_rows(np.searchsorted(rows.timestamps, bound.noise_multipliers.timestamps)),
            leaf_count,
        )
        targets = bound.noise_multipliers.log_volatility.reshape(1, -1, 1)
        volatility = SmoothedPosterior(
            bound.volatility, distinct_rows, targets, np.full(targets.shape[:2], 0.01)
        )
    return SwitchingPredictive(posterior, rows.timestamps[0], rows.timestamps[-1], volatility)
