"""A series' posterior, overridden by imputed moments in its missing intervals."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...inference.base import (
    CrossSeriesPosterior,
    CrossSeriesReference,
    GaussianMixture,
    SignalDraws,
    StatePosterior,
)
from ...inference.bound_model import Quantity
from ...inference.predictive.predictor import Predictor


class ImputedMoments(NamedTuple):
    """One series' mean and variance at each grid node. Observed nodes have variance 0."""

    start: float
    step: float
    mean: Array
    variance: Array

    def interpolate_moments(self, timestamps: Array) -> tuple[Array, Array]:
        """Return the mean and variance at ``timestamps``; the variance is 0 unless imputed."""
        positions = (timestamps - self.start) / self.step
        nodes = np.arange(len(self.mean))
        variance = np.r_[0.0, self.variance, 0.0][
            np.rint(positions).clip(-1, len(nodes)).astype(int) + 1
        ]
        return np.interp(positions, nodes, self.mean), variance


class ImputedPosterior(StatePosterior):
    """Calls ``get_imputed`` only for times up to ``last_timestamp``, so forecasts skip it."""

    def __init__(
        self,
        base_posterior: StatePosterior,
        get_imputed: Callable[[], ImputedMoments],
        last_timestamp: float,
    ) -> None:
        self.base_posterior = base_posterior
        self.get_imputed = get_imputed
        self.last_timestamp = last_timestamp
        self.bound = base_posterior.bound

    @property
    def component_count(self) -> int:
        return self.base_posterior.component_count

    def get_cross_series_posterior(self) -> CrossSeriesReference | None:
        return self.base_posterior.get_cross_series_posterior()

    def with_cross_series_posterior(self, posterior: CrossSeriesPosterior) -> Self:
        duplicate = copy.copy(self)
        duplicate.base_posterior = self.base_posterior.with_cross_series_posterior(posterior)
        return duplicate

    def overlaps_query(self, query: TimePoints) -> bool:
        """Return whether any time of ``query`` is at or before ``last_timestamp``."""
        return bool((query.timestamps <= self.last_timestamp).any())

    def _compute_imputed_signal(
        self, query: TimePoints, batch_indices: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return the imputed rows, their signal mean and variance, and noise sd multipliers."""
        if not self.overlaps_query(query):
            return np.empty(0, np.intp), np.empty(0), np.empty(0), np.empty(0)
        mean, variance = self.get_imputed().interpolate_moments(query.timestamps)
        rows = np.flatnonzero(variance)
        family = self.bound.model.family
        mean = mean[rows]
        sd = np.sqrt(variance[rows])
        # The imputed moments are in the data's units; transform them to the signal's scale.
        floor = family.support[0] + (0.0 if family.includes_lower_bound else 1e-3 * sd)
        low, signal_mean, high = (
            family.gaussian_transform.to_gaussian(np.maximum(mean + k * sd, floor))
            for k in (-1, 0, 1)
        )
        variance = np.maximum((high - low) / 2, 1e-9 * np.abs(signal_mean) + 1e-150) ** 2
        # Neighbors may explain variance that the single-series model attributes to noise.
        base_noise = self.bound.get_output_family(
            batch_indices, query.take_rows(rows), 0
        ).gaussian_transform.noise_variance
        noise = np.minimum(base_noise, variance[:, None] / 2)
        return (
            rows,
            signal_mean[:, None],
            variance[:, None] - noise,
            np.sqrt(noise / (base_noise + 1e-300)),
        )

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        marginals = self.base_posterior.compute_marginals(query, quantity)
        if quantity not in ("signal", "reading"):
            return marginals
        rows, signal_mean, signal_variance, noise_factor = self._compute_imputed_signal(
            query, marginals.batch_indices
        )
        if not len(rows):
            return marginals
        mean = marginals.mean.copy()
        variance = marginals.variance + np.zeros(marginals.mean.shape)
        scale = np.ones(mean.shape[::2]) * (
            1.0 if marginals.noise_scale is None else marginals.noise_scale
        )
        mean[rows] = signal_mean[:, None]
        variance[rows] = signal_variance[:, None]
        scale[rows] = noise_factor
        return marginals._replace(mean=mean, variance=variance, noise_scale=scale)

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        return self._adjust_draws(self.base_posterior.draw_signal(query, count, rng), query)

    def add_event_noise(
        self, draws: SignalDraws, query: TimePoints, rng: np.random.Generator
    ) -> SignalDraws:
        return self._adjust_draws(self.base_posterior.add_event_noise(draws, query, rng), query)

    def _adjust_draws(self, draws: SignalDraws, query: TimePoints) -> SignalDraws:
        rows, signal_mean, signal_variance, noise_factor = self._compute_imputed_signal(
            query, draws.batch_indices
        )
        if not len(rows):
            return draws
        # Shift and rescale the base draws, which preserves their temporal dependence.
        marginals = self.base_posterior.compute_marginals(query.take_rows(rows), "signal")
        signal = draws.signal.copy()
        mean = np.vecdot(marginals.weights, marginals.mean[:, 0])[:, None]
        variance = np.vecdot(
            marginals.weights, marginals.variance[:, 0] + (marginals.mean[:, 0] - mean) ** 2
        )
        signal[rows] = signal_mean + (signal[rows] - mean) * np.sqrt(
            signal_variance / variance[:, None]
        )
        scale = np.ones(signal.shape) * (1.0 if draws.noise_scale is None else draws.noise_scale)
        scale[rows] = noise_factor
        return draws._replace(signal=signal, noise_scale=scale)


def attach_imputation(
    predictor: Predictor, get_imputed: Callable[[], ImputedMoments], last_timestamp: float
) -> Predictor:
    """Wrap each posterior of ``predictor`` with an exact family in `ImputedPosterior`."""
    posteriors = [
        ImputedPosterior(posterior, get_imputed, last_timestamp)
        if posterior.bound.model.family.is_kalman_exact
        else posterior
        for posterior in predictor.posteriors
    ]
    return Predictor(posteriors, predictor.weights)
