"""Predictive uncertainty from unobserved events: out-of-sample jumps, spikes and volatility."""

import copy
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from ..._types import Array
from ...data.time_points import TimePoints, repeat_for_outputs
from ..approximate.quadrature import get_hermite_rule
from ..base import (
    CrossSeriesPosterior,
    CrossSeriesReference,
    GaussianMixture,
    SignalDraws,
    StatePosterior,
)
from ..bound_model import BoundModel, Quantity
from .modes import bind_jump_leaves

# Gauss-Hermite rule that approximates a lognormal scale mixture by five Gaussians.
_NODES, _NODE_WEIGHTS = (part.ravel() for part in get_hermite_rule(5))


def split_components(
    mixture: GaussianMixture,
    weights: Array,
    added_variance: Array,
    noise_scale: Array | None = None,
) -> GaussianMixture:
    """Split each component into cases, with ``weights`` and ``noise_scale`` (rows, cases).

    ``added_variance`` has shape (rows, readouts, components, cases).
    """
    row_count, readout_count, component_count = mixture.mean.shape
    case_count = weights.shape[1]
    shape = row_count, readout_count, component_count, case_count
    scale = mixture.noise_scale
    if scale is not None or noise_scale is not None:
        previous_scale = 1.0 if scale is None else scale[..., None]
        scale = np.broadcast_to(
            previous_scale * (1.0 if noise_scale is None else noise_scale[:, None]),
            shape[:1] + shape[2:],
        )
    return GaussianMixture(
        mixture.mean.repeat(case_count, axis=2),
        np.broadcast_to(mixture.variance[..., None] + added_variance, shape).reshape(
            row_count, readout_count, component_count * case_count
        ),
        (mixture.weights[..., None] * weights[:, None]).reshape(-1, component_count * case_count),
        mixture.batch_indices.repeat(case_count),
        noise_scale=None
        if scale is None
        else scale.reshape(row_count, component_count * case_count),
    )


def add_jump_variance(
    mixture: GaussianMixture,
    bound: BoundModel,
    query: TimePoints,
    quantity: Quantity,
    elapsed: Array,
) -> GaussianMixture:
    """Mix over the jumps within each row's ``elapsed`` time and, for "reading", over a spike."""
    readout = bound.get_readout(quantity)
    layout = bound.layout
    for term, leaf in zip(
        layout.channels.jump_terms, bind_jump_leaves(layout, bound.values), strict=True
    ):
        spike_probability = leaf.spike_probability.item() if quantity == "reading" else 0.0
        if not (spike_probability or elapsed.any()):
            continue
        weights, counts = _approximate_event_counts(leaf.rate.item() * elapsed, spike_probability)
        gate = np.ones(len(elapsed))
        if readout.weighted and query.output is not None and layout.output_masks is not None:
            gate = layout.output_masks[query.output, term.start]
        jump_variance = gate[:, None] * readout.vectors[:, term.start] ** 2 * leaf.size.item() ** 2
        is_possible = weights.any(axis=0)
        mixture = split_components(
            mixture,
            weights[:, is_possible],
            jump_variance[..., None, None] * counts[:, None, None, is_possible],
        )
    return mixture


def _approximate_event_counts(
    expected_jumps: Array, spike_probability: float
) -> tuple[Array, Array]:
    """Return weights and values (rows, 4) that approximate a Poisson plus a Bernoulli count.

    The first two values are 0 and 1. The other two match the mean and variance of the larger
    counts.
    """
    p_zero = np.exp(-expected_jumps) * (1 - spike_probability)
    p_one = np.exp(-expected_jumps) * (spike_probability + (1 - spike_probability) * expected_jumps)
    p_multiple = special.gammainc(2, expected_jumps) + spike_probability * expected_jumps * np.exp(
        -expected_jumps
    )
    mean = expected_jumps + spike_probability
    second_moment = expected_jumps + spike_probability * (1 - spike_probability) + mean**2
    # If P(count > 1) is tiny, its moments are lost to cancellation, and the count is almost always
    # 2.
    with np.errstate(divide="ignore", invalid="ignore"):
        center = np.where(p_multiple > 1e-6, (mean - p_one) / p_multiple, 2.0)
        sd = np.where(
            p_multiple > 1e-6,
            np.sqrt(np.fmax((second_moment - p_one) / p_multiple - center**2, 0.0)),
            0.0,
        )
    counts = np.column_stack([0 * mean, 0 * mean + 1, center - sd, center + sd])
    return np.column_stack([p_zero, p_one, p_multiple / 2, p_multiple / 2]), counts


class VolatilityMoments(NamedTuple):
    """The uncertainty of the volatility at each row."""

    noise_mean: Array  # of the log multiplier of the observation noise's sd
    noise_sd: Array
    scaled_variance: Array  # (rows, readouts, components): mean of the scaled variance
    scaled_sd: Array  # sd of the log multiplier of that variance's square root


def add_volatility_variance(
    mixture: GaussianMixture, volatility_moments: VolatilityMoments
) -> GaussianMixture:
    """Split each component by volatility node. ``mixture`` must exclude the scaled variance."""
    nodes = _NODES
    weights = _NODE_WEIGHTS
    factors = np.exp(2 * volatility_moments.scaled_sd[:, None] * nodes)
    factors /= (factors @ weights)[:, None]
    noise_scale = np.exp(
        volatility_moments.noise_mean[:, None] + volatility_moments.noise_sd[:, None] * nodes
    )
    return split_components(
        mixture,
        weights[None],
        volatility_moments.scaled_variance[..., None] * factors[:, None, None],
        noise_scale,
    )


def compute_log_volatility(
    volatility: StatePosterior, query: TimePoints, leaf_count: int
) -> tuple[Array, Array]:
    """Return each log factor's marginal mean and variance, each (rows, leaves)."""
    mixture = volatility.compute_marginals(repeat_for_outputs(query, leaf_count), "signal")
    return mixture.mean.reshape(-1, leaf_count), mixture.variance.reshape(-1, leaf_count)


class SwitchingPredictive(StatePosterior):
    """A posterior ``conditional`` on the events between two timestamps, plus unobserved events."""

    def __init__(
        self,
        conditional: StatePosterior,
        first_timestamp: float,
        last_timestamp: float,
        volatility: StatePosterior | None,
    ) -> None:
        self.conditional = conditional
        self.bound = conditional.bound
        self.volatility = volatility
        self.first_timestamp = first_timestamp
        self.last_timestamp = last_timestamp
        self.channels = conditional.bound.layout.channels

    @property
    def component_count(self) -> int:
        case_count = 4 ** len(self.channels.jump_terms) * (len(_NODES) if self.volatility else 1)
        return self.conditional.component_count * case_count

    def get_cross_series_posterior(self) -> CrossSeriesReference | None:
        return self.conditional.get_cross_series_posterior()

    def with_cross_series_posterior(self, posterior: CrossSeriesPosterior) -> Self:
        duplicate = copy.copy(self)
        duplicate.conditional = self.conditional.with_cross_series_posterior(posterior)
        return duplicate

    def _compute_elapsed_time(self, query: TimePoints) -> Array:
        return (
            np.maximum(
                np.maximum(
                    query.timestamps - self.last_timestamp, self.first_timestamp - query.timestamps
                ),
                0,
            )
            / query.unit
        )

    def _decompose_variance(
        self, query: TimePoints, quantity: Quantity
    ) -> tuple[GaussianMixture, Array, Array]:
        """Return conditional marginals, and the ``scaled_variance`` and ``scaled_sd`` to add."""
        return (
            self.conditional.compute_marginals(query, quantity),
            np.zeros((1, 1, 1)),
            np.zeros(len(query.timestamps)),
        )

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        mixture, scaled_variance, scaled_sd = self._decompose_variance(query, quantity)
        if self.volatility is not None and (
            scaled_variance.any() or quantity in ("signal", "reading")
        ):
            mean, variance = compute_log_volatility(
                self.volatility, query, len(self.channels.volatility_terms)
            )
            noise_mask = self.channels.volatility_masks[:, -1]
            mixture = add_volatility_variance(
                mixture,
                VolatilityMoments(
                    mean @ noise_mask, np.sqrt(variance @ noise_mask), scaled_variance, scaled_sd
                ),
            )
        return add_jump_variance(
            mixture, self.bound, query, quantity, self._compute_elapsed_time(query)
        )

    def compute_mean(self, query: TimePoints, quantity: Quantity) -> Array:
        # Unobserved events and volatility add only variance.
        return self.conditional.compute_mean(query, quantity)

    def _draw_volatility(self, query: TimePoints, count: int, rng: np.random.Generator) -> Array:
        """Draw the log factors, (count, rows, leaves)."""
        leaf_count = len(self.channels.volatility_terms)
        if self.volatility is None:
            return np.zeros((count, len(query.timestamps), 0))
        draws = self.volatility.draw_signal(
            repeat_for_outputs(query, leaf_count), count, rng
        ).signal
        return draws.reshape(-1, leaf_count, count).transpose(2, 0, 1)

    def _draw_conditional(
        self, query: TimePoints, count: int, rng: np.random.Generator
    ) -> tuple[SignalDraws, Array]:
        """Return draws from the conditional posterior, and each draw's log volatility."""
        return self.conditional.draw_signal(query, count, rng), self._draw_volatility(
            query, count, rng
        )

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        return self._add_events(*self._draw_conditional(query, count, rng), query, rng)

    def add_event_noise(
        self, draws: SignalDraws, query: TimePoints, rng: np.random.Generator
    ) -> SignalDraws:
        log_factors = self._draw_volatility(query, len(draws.batch_indices), rng)
        return self._add_events(draws, log_factors, query, rng)

    @property
    def log_volatility(self) -> StatePosterior | None:
        return self.volatility

    def _add_events(
        self, draws: SignalDraws, log_factors: Array, query: TimePoints, rng: np.random.Generator
    ) -> SignalDraws:
        """Add jumps, spikes and the noise multiplier to draws from the conditional posterior."""
        layout = self.bound.layout
        elapsed = self._compute_elapsed_time(query)
        shape = draws.signal.shape
        signal = draws.signal.copy()
        spikes = np.zeros(shape)
        for term, leaf in zip(
            self.channels.jump_terms, bind_jump_leaves(layout, self.bound.values), strict=True
        ):
            size = leaf.size + np.zeros((shape[0], 1))
            if query.output is not None and layout.output_masks is not None:
                size = size * layout.output_masks[query.output, term.start, None]
            for side in (
                query.timestamps > self.last_timestamp,
                query.timestamps < self.first_timestamp,
            ):
                rows = np.flatnonzero(side)[np.argsort(elapsed[side], kind="stable")]
                counts = rng.poisson(
                    leaf.rate * np.diff(elapsed[rows], prepend=0.0)[:, None], (len(rows), shape[1])
                )
                signal[rows] += size[rows] * np.cumsum(rng.normal(0.0, np.sqrt(counts)), axis=0)
            spikes += (
                size * rng.standard_normal(shape) * (rng.random(shape) < leaf.spike_probability)
            )
        noise_scale = np.exp(log_factors @ self.channels.volatility_masks[:, -1]).T
        return SignalDraws(signal, np.zeros(shape[1], np.intp), spikes, noise_scale)
