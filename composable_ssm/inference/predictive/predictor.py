"""Predictions from a weighted mixture of state posteriors, whose models and families may differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ... import _limits
from ..._types import Array
from ...data.time_points import TimePoints, repeat_for_outputs
from ..base import GaussianMixture, SignalDraws, StatePosterior
from ..bound_model import BoundModel, Quantity
from ..particle.resampling import resample_systematic
from .mixture import Kind, PredictiveMixture, transform_draws
from .summary import summarize_mixtures

# Maximum component means per chunk: 128 MiB.
_MAX_CHUNK_FLOATS = 2**24


def make_predictive_mixture(
    bound: BoundModel, signal: GaussianMixture, rows: TimePoints, output: int, weight: float = 1.0
) -> PredictiveMixture:
    """Combine the marginals of one output's ``signal`` with that output's family."""
    family = bound.get_output_family(signal.batch_indices, rows, output)
    mixture = PredictiveMixture.from_marginals(
        signal, family if signal.noise_scale is None else family.scale_noise(signal.noise_scale)
    )
    return mixture._replace(weights=weight * mixture.weights)


def transform_output_draws(
    bound: BoundModel,
    draws: SignalDraws,
    rows: TimePoints,
    output: int,
    kind: Kind,
    rng: np.random.Generator,
) -> Array:
    """Convert ``draws`` of one output's signal to draws of ``kind``."""
    family = bound.get_output_family(draws.batch_indices, rows, output)
    family = family if draws.noise_scale is None else family.scale_noise(draws.noise_scale)
    signal = draws.signal + draws.spikes if kind == "observation" else draws.signal
    return transform_draws(family, signal, family.resolve_prediction_kind(kind), rng)


def summarize_readouts(
    marginals: Sequence[GaussianMixture], weights: Array, probabilities: Sequence[float]
) -> Array:
    """Return `summarize_mixtures` for each readout, with shape (readouts, statistics, rows)."""
    row_count, readout_count, _ = marginals[0].mean.shape
    marginals = [
        marginal._replace(weights=marginal.weights * weight)
        for marginal, weight in zip(marginals, weights, strict=True)
    ]
    out = np.empty((readout_count, 2 + len(probabilities), row_count))
    # One readout at a time, so that the temporaries stay in cache.
    for index in range(readout_count):
        mixtures = [
            PredictiveMixture.from_marginals(marginal, readout=index) for marginal in marginals
        ]
        out[index] = summarize_mixtures(mixtures, "signal", probabilities)
    return out


class Predictor:
    """A weighted mixture of state posteriors, used by all fitted results and streams."""

    def __init__(self, posteriors: Sequence[StatePosterior], weights: Array | None = None) -> None:
        self.posteriors = posteriors
        self.weights = np.full(len(posteriors), 1 / len(posteriors)) if weights is None else weights
        self.component_count = sum(posterior.component_count for posterior in posteriors)
        self.output_count = posteriors[0].bound.model.output_count

    @classmethod
    def from_predictors(cls, predictors: Sequence[Predictor], weights: Array) -> Predictor:
        """Return the mixture of ``predictors`` with ``weights``."""
        scaled_weights = [
            weight * predictor.weights
            for predictor, weight in zip(predictors, weights, strict=True)
        ]
        return cls(
            [*predictor.posteriors for predictor in predictors], np.concatenate(scaled_weights)
        )

    def _iterate_chunks(
        self, query: TimePoints, output: int, readout_count: int = 1
    ) -> Iterator[TimePoints]:
        if self.output_count > 1:
            query = query._replace(output=np.full(len(query.timestamps), output))
        if (
            self.component_count == 1
            or len(query.timestamps) * readout_count * self.component_count <= _MAX_CHUNK_FLOATS
        ):
            yield query
            return
        chunk_length = max(1, _MAX_CHUNK_FLOATS // (readout_count * self.component_count))
        for start_row in range(0, len(query.timestamps), chunk_length):
            yield query.take_rows(slice(start_row, start_row + chunk_length))

    def iterate_mixtures(
        self, query: TimePoints, kind: Kind, output: int = 0
    ) -> Iterator[list[PredictiveMixture]]:
        """Yield the predictive distribution for each chunk of ``query``."""
        quantity: Quantity = "reading" if kind == "observation" else "signal"
        for rows in self._iterate_chunks(query, output):
            yield [
                make_predictive_mixture(
                    posterior.bound,
                    posterior.compute_marginals(rows, quantity),
                    rows,
                    output,
                    weight,
                )
                for posterior, weight in zip(self.posteriors, self.weights, strict=True)
            ]

    def predict(
        self,
        query: TimePoints,
        kind: Kind,
        probabilities: Sequence[float],
        rng: Any,
        output: int = 0,
    ) -> Array:
        """Return the mean, sd and quantiles, with shape (statistics, rows)."""
        results = [
            summarize_mixtures(
                mixtures, mixtures[0].family.resolve_prediction_kind(kind), probabilities, rng
            )
            for mixtures in self.iterate_mixtures(query, kind, output)
        ]
        return results[0] if len(results) == 1 else np.hstack(results)

    def predict_mean(self, query: TimePoints, kind: Kind, rng: Any, output: int = 0) -> Array:
        """Return the first row of `predict`, without the variances where it does not need them."""
        models = [posterior.bound.model for posterior in self.posteriors]
        if any(model.has_system or not model.family.is_normal for model in models):
            return self.predict(query, kind, [], rng, output)[0]
        quantity: Quantity = "reading" if kind == "observation" else "signal"
        return np.concatenate(
            [
                self.weights
                @ np.array(
                    [posterior.compute_mean(rows, quantity) for posterior in self.posteriors]
                )
                for rows in self._iterate_chunks(query, output)
            ]
        )

    def summarize_quantity(
        self, query: TimePoints, quantity: Quantity, probabilities: Sequence[float], output: int = 0
    ) -> Array:
        """Return (readouts, statistics, rows) of components or states that all posteriors share."""
        results = [
            summarize_readouts(
                [posterior.compute_marginals(rows, quantity) for posterior in self.posteriors],
                self.weights,
                probabilities,
            )
            for rows in self._iterate_chunks(
                query, output, self.posteriors[0].bound.layout.state_count
            )
        ]
        return results[0] if len(results) == 1 else np.concatenate(results, axis=2)

    def draw_paths(
        self,
        query: TimePoints,
        count: int,
        kind: Kind,
        rng: np.random.Generator,
        output: int | None = None,
    ) -> Array:
        """Return joint draws (rows, outputs × count) of ``output``, or of all outputs if None."""
        count = _limits.validate_integer(count, "n")
        float_count = count * (
            len(query.timestamps) + 2 * self.posteriors[0].bound.layout.state_count
        )
        _limits.enforce_limit(
            float_count, _limits.MAX_FLOATS, "numbers", "Ask for fewer paths or fewer times."
        )
        outputs = range(self.output_count) if output is None else [output]
        rows = query
        if self.output_count > 1:
            rows = repeat_for_outputs(query, len(outputs))._replace(
                output=np.tile(outputs, len(query.timestamps))
            )
        posterior_indices = np.zeros(count, np.intp)
        if len(self.posteriors) > 1:
            posterior_indices = rng.permutation(
                resample_systematic(self.weights[None], count, rng)[0]
            )
        out = np.empty((len(query.timestamps), len(outputs), count))
        for index in np.unique(posterior_indices):
            posterior = self.posteriors[index]
            draw_indices = np.flatnonzero(posterior_indices == index)
            draws = posterior.draw_signal(rows, len(draw_indices), rng)
            for position, output_index in enumerate(outputs):
                output_draws = draws.take(slice(position, None, len(outputs)))
                out[:, position, draw_indices] = transform_output_draws(
                    posterior.bound, output_draws, query, output_index, kind, rng
                )
        return out.reshape(len(query.timestamps), len(outputs) * count)
