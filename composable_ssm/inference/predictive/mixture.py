"""The predictive distribution of an observation, as Gaussian signals and a family.

A predictive distribution is a sequence of `PredictiveMixture`, one per family, with total weight 1.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ...model.families.gaussian import Gaussian
from ..base import GaussianMixture

Kind = Literal["observation", "mean", "signal"]
KINDS = get_args(Kind)
# Placeholder family for predictions of the signal itself.
NO_NOISE = Gaussian(0.0)


class PredictiveMixture(NamedTuple):
    """Gaussian signals and one family, whose arrays all broadcast to (rows, components)."""

    mean: Array
    variance: Array
    weights: Array
    family: Family
    limits: Array | None = None  # (2, rows): lower and upper bounds of the signal

    @classmethod
    def from_marginals(
        cls, marginals: GaussianMixture, family: Family = NO_NOISE, readout: int = 0
    ) -> PredictiveMixture:
        """Return the mixture for index ``readout`` of ``marginals``."""
        limits = None if marginals.limits is None else marginals.limits[..., readout]
        return cls(
            marginals.mean[:, readout],
            marginals.variance[:, readout],
            marginals.weights,
            family,
            limits,
        )

    @classmethod
    def from_moments(
        cls, mean: Array, variance: Array, family: Family = NO_NOISE
    ) -> PredictiveMixture:
        """Return a single Gaussian signal for each row."""
        return cls(mean[:, None], variance[:, None], np.ones((1, 1)), family)

    @property
    def shape_key(self) -> tuple[Any, ...]:
        """A key that is equal for mixtures that can be concatenated."""
        family = self.family
        fixed = {
            name: family.get_argument(name)
            for name in family._fields.keys() - {*family.roles, "link"}
        }
        return self.mean.shape[1], type(family), type(family.link), frozenset(fixed.items())

    @classmethod
    def concatenate(cls, chunks: Sequence[PredictiveMixture]) -> PredictiveMixture:
        """Concatenate the rows of mixtures whose families differ only in numeric values."""
        family = chunks[0].family
        shapes = [chunk.mean.shape for chunk in chunks]

        def stack_rows(arrays: Iterable[Any]) -> Array:
            return np.vstack([*map(np.broadcast_to, arrays, shapes, strict=True)])

        values = {
            name: stack_rows(getattr(chunk.family, name) for chunk in chunks)
            for name in (*family.values, *family.accepts)
        }
        if family.link_knee is not None:
            family = family.replace_knee(stack_rows(chunk.family.link_knee for chunk in chunks))
        mean, variance, weights = (
            stack_rows(chunk[field] for chunk in chunks) for field in range(3)
        )
        return cls(mean, variance, weights, family._replace_unchecked(values))

    def take(self, rows: Any) -> PredictiveMixture:
        """Select rows."""
        shape = self.mean.shape
        weights = self.weights[rows] if len(self.weights) > 1 else self.weights
        variance = np.broadcast_to(self.variance, shape)[rows]
        return PredictiveMixture(
            self.mean[rows], variance, weights, self.family.select_rows(shape, rows)
        )


def transform_draws(family: Family, signal: Array, kind: Kind, rng: Any) -> Array:
    """Convert draws of the signal to draws of ``kind``: signal, mean or observation."""
    if kind == "signal":
        return signal
    return family.sample(signal, rng) if kind == "observation" else family.moments(signal)[0]


def concatenate_weights(mixtures: Sequence[PredictiveMixture]) -> Array:
    """Return the weights of all components, with shape (rows or 1, components)."""
    row_count = max(len(mixture.weights) for mixture in mixtures)
    return np.hstack([np.broadcast_to(m.weights, (row_count, m.mean.shape[1])) for m in mixtures])
