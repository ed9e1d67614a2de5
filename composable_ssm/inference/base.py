"""The interfaces that every inference method implements: a state posterior and a causal filter."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from .bound_model import BoundModel, Quantity
from .kalman.smoothing import Moments, Readout

# The rows at which each series of a panel is queried, by series index.
Queries = Mapping[int, TimePoints]


class GaussianMixture(NamedTuple):
    """A Gaussian mixture for each row and readout."""

    mean: Array  # (rows, readouts, components)
    variance: Array  # broadcasts to the shape of ``mean``
    weights: Array  # (rows or 1, components)
    batch_indices: Array  # (components,): the batch element of each component
    limits: Array | None = None  # (2, rows, readouts): lower and upper bounds
    noise_scale: Array | None = None  # (rows, components): multiplier of the noise's sd

    @classmethod
    def with_equal_weights(cls, mean: Array, variance: Array) -> GaussianMixture:
        """Return equally weighted components that share ``variance`` (rows, readouts)."""
        component_count = mean.shape[2]
        weights = np.full((1, component_count), 1 / component_count)
        return cls(mean, variance[..., None], weights, np.zeros(component_count, np.intp))

    @classmethod
    def concatenate(cls, chunks: Sequence[GaussianMixture]) -> GaussianMixture:
        """Concatenate mixtures along the row axis."""
        if len(chunks) == 1:
            return chunks[0]
        mean = np.concatenate([chunk.mean for chunk in chunks])
        variance = np.concatenate([chunk.variance for chunk in chunks])
        weights = [np.broadcast_to(chunk.weights, chunk.mean.shape[::2]) for chunk in chunks]
        untyped_chunks: list[Any] = list(chunks)
        limits = (
            None
            if chunks[0].limits is None
            else np.hstack([chunk.limits for chunk in untyped_chunks])
        )
        scale = chunks[0].noise_scale
        if scale is not None:
            scale = np.vstack([chunk.noise_scale for chunk in untyped_chunks])
        return cls(mean, variance, np.concatenate(weights), chunks[0].batch_indices, limits, scale)

    def select_top_component(self) -> GaussianMixture:
        """Keep only the highest-weight component at each row. Assumes one batch element."""
        rows = np.arange(len(self.mean))
        components = np.resize(self.weights.argmax(axis=1), len(rows))
        variance = np.broadcast_to(self.variance, self.mean.shape)[rows, :, components]
        scale = None if self.noise_scale is None else self.noise_scale[rows, components, None]
        mixture = GaussianMixture.with_equal_weights(self.mean[rows, :, components, None], variance)
        return mixture._replace(noise_scale=scale)

    def pad_components(self, component_count: int) -> GaussianMixture:
        """Pad to ``component_count`` with zero-weight components. Assumes one batch element."""
        indices = np.arange(component_count) % self.mean.shape[2]
        return GaussianMixture(
            self.mean[..., indices],
            np.broadcast_to(self.variance, self.mean.shape)[..., indices],
            np.pad(self.weights, ((0, 0), (0, component_count - self.mean.shape[2]))),
            np.zeros(component_count, np.intp),
            noise_scale=None if self.noise_scale is None else self.noise_scale[:, indices],
        )

    def take(self, rows: Array | slice) -> GaussianMixture:
        """Select rows."""
        return self._replace(
            mean=self.mean[rows],
            variance=self.variance[rows],
            weights=self.weights[rows] if len(self.weights) > 1 else self.weights,
            limits=None if self.limits is None else self.limits[:, rows],
            noise_scale=None if self.noise_scale is None else self.noise_scale[rows],
        )


class SignalDraws(NamedTuple):
    """Joint draws of the signal."""

    signal: Array  # (rows, count)
    batch_indices: Array  # (count,): the batch element of each draw
    spikes: Array | float = 0.0  # added to the signal for observations only
    noise_scale: Array | None = None  # multiplier of the observation noise's sd

    def take(self, rows: slice) -> SignalDraws:
        """Select rows."""
        spikes = self.spikes[rows] if isinstance(self.spikes, np.ndarray) else self.spikes
        scale = None if self.noise_scale is None else self.noise_scale[rows]
        return SignalDraws(self.signal[rows], self.batch_indices, spikes, scale)


class SharedDraws(Protocol):
    """Draws of what a panel's series have in common, given which they are independent."""

    def draw_series_signal(
        self,
        series_index: int,
        rows: TimePoints,
        draw_indices: Array,
        rng: np.random.Generator,
        *,
        with_shared_part: bool,
    ) -> tuple[Array, Array]:
        """Return a series' signal (rows, draws) for ``draw_indices``, and its shared part.

        The shared part has the same shape, and is meaningful only if ``with_shared_part``.
        """


class CrossSeriesPosterior(Protocol):
    """The joint posterior of a panel's series. Instances are compared and hashed by identity."""

    @property
    def term_count(self) -> int:
        """The number of panel terms that link the series."""

    def get_bound_model(self, series_index: int) -> BoundModel:
        """Return a series' model without the panel terms."""

    def prepare_queries(self, queries: Queries) -> Self:
        """Return an equivalent posterior that has done the work common to all of ``queries``."""

    def compute_marginals(
        self, series_index: int, rows: TimePoints, readout: Readout, term_weights: Array
    ) -> GaussianMixture:
        """Return the marginals of ``readout`` of a series' own states, plus its panel terms.

        ``term_weights`` (readouts, terms) multiplies each term's contribution to the series.
        """

    def draw_shared(
        self, queries: Queries, draw_count: int, rng: np.random.Generator
    ) -> SharedDraws:
        """Return the part of ``draw_count`` joint draws that is common to the series."""

    def compute_total_variance(self, queries: Queries) -> Array | None:
        """Return the variance of the sum of the series' signals, or None if it requires draws."""


class CrossSeriesReference(NamedTuple):
    """A panel's joint posterior, and the index of one series in it."""

    posterior: CrossSeriesPosterior
    series_index: int


class StatePosterior(ABC):
    """The posterior distribution of a model's states at arbitrary times."""

    bound: BoundModel

    @property
    @abstractmethod
    def component_count(self) -> int:
        """The number of Gaussian components in each marginal."""

    @abstractmethod
    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        """Return the marginal distribution of ``quantity`` at each row of ``query``."""

    @abstractmethod
    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        """Return ``count`` joint draws of the signal at the rows of ``query``."""

    def compute_mean(self, query: TimePoints, quantity: Quantity) -> Array:
        """Return the mean of the first readout of `compute_marginals`, at each row."""
        marginals = self.compute_marginals(query, quantity)
        return np.vecdot(marginals.mean[:, 0], marginals.weights)

    def add_event_noise(
        self, draws: SignalDraws, query: TimePoints, rng: np.random.Generator
    ) -> SignalDraws:
        """Add any jumps, spikes and volatility to ``draws`` of the conditionally Gaussian part."""
        return draws

    def get_cross_series_posterior(self) -> CrossSeriesReference | None:
        """Return the joint posterior that links this series to others, or None."""
        return None

    def with_cross_series_posterior(self, posterior: CrossSeriesPosterior) -> Self:
        """Return a copy that uses ``posterior`` in place of its cross-series posterior, if any."""
        return self

    @property
    def log_volatility(self) -> StatePosterior | None:
        """The posterior of the log factors, with one output per `Volatility` leaf, or None."""
        return None

    def without_bounds(self) -> StatePosterior:
        """Return the posterior without state bounds, so that its means respond to the inputs."""
        return self


class FilterOutput(NamedTuple):
    """A filter's output at each row."""

    log_density: Array  # one-step predictive log density
    signal: GaussianMixture  # predicted, before the observation
    readout: GaussianMixture | None  # filtered, at the rows in ``output_mask``
    # Gaussian pseudo-observations and noise variances, (2, rows), if the filter uses them.
    pseudo_observations: Array | None = None

    @classmethod
    def concatenate(cls, chunks: Sequence[FilterOutput]) -> FilterOutput:
        """Concatenate outputs along the row axis."""
        if len(chunks) == 1:
            return chunks[0]
        log_density, signal, readout, pseudo_observations = zip(*chunks, strict=True)
        return cls(
            np.concatenate(log_density),
            GaussianMixture.concatenate(signal),
            None if readout[0] is None else GaussianMixture.concatenate(readout),
            None if pseudo_observations[0] is None else np.hstack(pseudo_observations),
        )


class Filter(ABC):
    """An immutable causal filter at one timestamp. Filtering rows returns a new filter.

    No output depends on a later row, or on how rows are split into batches.
    """

    bound: BoundModel
    timestamp: float | None  # None before the first row
    state: Any

    @abstractmethod
    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        """Filter time-ordered ``rows``, none before `timestamp`. NaN in ``y`` is missing.

        Any ``quantity`` is read out after every row, or after those selected by ``output_mask``.
        """

    def compute_batch_logliks(self, rows: TimePoints, y: Array) -> Array:
        """Return the log-likelihood of the full series ``y`` for each batch element."""
        filters = (
            replace(self, bound=self.bound.select_batch_element(i))  # type: ignore[type-var]
            for i in range(self.bound.batch_size)
        )
        return np.array(
            [element_filter.filter_rows(rows, y)[0].log_density.sum() for element_filter in filters]
        )

    def predict_from_origins(
        self, rows: TimePoints, y: Array, origins: Array, horizon: int
    ) -> GaussianMixture:
        """Predict the signal at the ``horizon`` rows from each origin, given the rows before it.

        The one-step predictions of all rows from the first origin onward are appended.
        """
        current = self
        forecasts = []
        one_step = []
        for start_row, stop_row in zip([0, *origins], [*origins, len(y)], strict=True):
            if start_row:
                forecast_rows = rows.take_rows(slice(start_row, start_row + horizon))
                forecasts.append(
                    current.filter_rows(
                        forecast_rows, np.full(len(forecast_rows.timestamps), np.nan)
                    )[0].signal
                )
            output, current = current.filter_rows(
                rows.take_rows(slice(start_row, stop_row)), y[start_row:stop_row]
            )
            one_step.append(output.signal)
        return GaussianMixture.concatenate(
            [mixture.select_top_component() for mixture in (*forecasts, *one_step[1:])]
        )

    def shift_state(self, state_index: int, shift: float) -> Self:
        """Return a copy with one state's mean moved by ``shift`` and its variance by shift²."""
        shifted: Any = copy.deepcopy(self.state)
        if isinstance(shifted, Moments):
            means = shifted.mean.T
            covariances = shifted.covariance
        else:
            means = shifted.means
            covariances = shifted.covariances
        means[..., state_index] += shift
        covariances[..., state_index, state_index] += shift**2
        return replace(self, state=shifted)  # type: ignore[type-var]

    @abstractmethod
    def get_state_moments(self) -> Moments:
        """Return the mean and covariance of the state at `timestamp`."""

    @abstractmethod
    def get_posterior(self, unit: float) -> StatePosterior:
        """Return the posterior from `timestamp` on. ``unit`` is the model's time unit."""


class ZeroLikelihoodError(ValueError):
    """An observation has zero density. ``row`` is its index among the observed rows, in time."""

    def __init__(self, row: int) -> None:
        self.row = row


def check_finite_log_densities(log_density: Array, first_row: int = 0) -> None:
    """Raise `ZeroLikelihoodError` at the first non-finite entry; entry 0 is row ``first_row``."""
    if not np.isfinite(log_density).all():
        raise ZeroLikelihoodError(first_row + int(np.isfinite(log_density).argmin()))
