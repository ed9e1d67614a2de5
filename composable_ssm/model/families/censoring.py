"""Likelihoods of left- and right-censored observations."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from ..._types import Array
from .abilities import Censorable, compute_safe_log_tail
from .base import Family


def compute_censored_log_density(family: Family, y: Array, signal: Array, side: Array) -> Array:
    """Return the log density where ``side`` is 0, log P(Y ≤ y) at -1, and log P(Y ≥ y) at +1."""
    if isinstance(family, Censorable):
        return family.compute_censored_log_density(y, signal, side)
    last_below = np.where(side > 0, np.maximum(y - 1, 0), y) if family.discrete else y
    lower_tail = family.cdf(last_below, signal)
    upper_tail = np.where(family.discrete & (y <= 0), 1.0, 1 - lower_tail)
    log_density = family.log_density(y, signal)
    log_tail = compute_safe_log_tail(np.where(side < 0, lower_tail, upper_tail), log_density)
    return np.where(side == 0, log_density, log_tail)


class Censored(Family):
    """A wrapper of the family ``inner`` for rows of which some are censored.

    ``side`` is -1 for left censoring, +1 for right censoring and 0 for none. Engines use the
    wrapper in place of ``inner``. It supports likelihoods but not predictions.
    """

    inner: Family
    side: ClassVar[Any] = 0.0

    @classmethod
    def from_family(cls, inner: Family, side: Array | int) -> Censored:
        """Wrap ``inner`` with the censoring ``side`` of each row, without validation."""
        return _TEMPLATE._replace_unchecked({"inner": inner, "side": side, "link": inner.link})

    def select_rows(self, shape: tuple[int, ...], index: Any) -> Self:
        inner = self.inner.select_rows(shape, index)
        side = np.broadcast_to(self.side, shape)[index] if np.ndim(self.side) else self.side
        return self._replace_unchecked({"inner": inner, "side": side, "link": inner.link})

    @property
    def is_uniform(self) -> bool:
        return self.inner.is_uniform and not np.ndim(self.side)

    def scale_noise(self, factor: Any) -> Self:
        return self._replace_unchecked({"inner": self.inner.scale_noise(factor)})

    def log_density(self, y: Array, signal: Array) -> Array:
        return compute_censored_log_density(self.inner, y, signal, self.side)

    def compute_derivatives(self, y: Array, signal: Array) -> tuple[Array, Array]:
        if isinstance(self.inner, Censorable):
            closed_form = self.inner.compute_censored_derivatives(y, signal, self.side)
            if closed_form is not None:
                return closed_form
        # The tail probability decays over the width of the likelihood, which is tiny for a large
        # count.
        with np.errstate(divide="ignore"):
            width = (
                np.abs(self.inner.compute_derivatives(y, self.estimate_peak_signal(y))[1]) ** -0.5
            )
        return self.compute_numerical_derivatives(y, signal, width)

    def compute_tilted_moments(self, y: Array, mean: Array, variance: Array) -> Array | None:
        if not isinstance(self.inner, Censorable):
            return None
        return self.inner.compute_censored_tilted_moments(y, mean, variance, self.side)

    def estimate_initial_signal(self, y: Array) -> Array:
        return self.inner.estimate_initial_signal(y)

    def estimate_peak_signal(self, y: Array) -> Array:
        return self.inner.estimate_peak_signal(y)

    def compute_resolution(self, signal: Array) -> Any:
        return self.inner.compute_resolution(signal)

    def to_gaussian_observations(self, y: Array) -> tuple[Array, Array]:
        targets, noise = self.inner.to_gaussian_observations(y)
        return targets, np.where(self.side == 0, noise, np.nan)

    def compute_log_derivative(self, y: Array) -> Any:
        return np.where(self.side == 0, self.inner.compute_log_derivative(y), 0.0)

    @property
    def is_location_family(self) -> bool:
        return self.inner.is_location_family

    @property
    def has_data_units(self) -> bool:
        return self.inner.has_data_units

    @property
    def has_additive_noise(self) -> bool:
        return self.inner.has_additive_noise


_TEMPLATE = Censored(Family())


def build_likelihood_family(family: Family, observation_inputs: Mapping[str, Any]) -> Family:
    """Bind ``observation_inputs`` to ``family``, and wrap it if they include ``"censored"``."""
    bound_family = family.bind_inputs(**observation_inputs)
    return (
        Censored.from_family(bound_family, observation_inputs["censored"])
        if "censored" in observation_inputs
        else bound_family
    )
