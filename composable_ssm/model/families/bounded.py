"""The base class of continuous families, with optional censoring bounds."""

import math
from dataclasses import field
from numbers import Real
from typing import Any

import numpy as np

from ..._types import Array
from .abilities import Censorable, compute_safe_log_tail
from .base import Family

# By Mills' ratio, a normal tail beyond this z-score is about the density times sd / z-score.
_EXTREME_Z_SCORE = 7


class Continuous(Family, Censorable):
    """A continuous family. Subclasses define the distribution in the ``uncensored`` methods.

    Parameters
    ----------
    bounds : (lower, upper), optional
        Either may be None. An observation at or beyond a bound is censored there. Predictions stay
        within the bounds, with a point mass at each.
    """

    bounds: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(bounds=validate_bounds(self.bounds))

    @property
    def censoring_limits(self) -> tuple[float, float]:
        lower, upper = self.bounds or (None, None)
        return -math.inf if lower is None else lower, math.inf if upper is None else upper

    def compute_uncensored_log_density(self, y: Array, signal: Array) -> Array:
        """Return log p(y | signal), ignoring ``bounds``."""
        raise NotImplementedError

    def compute_uncensored_cdf(self, y: Array, signal: Array) -> Array:
        """Return P(Y ≤ y | signal), ignoring ``bounds``."""
        raise NotImplementedError

    def compute_uncensored_moments(self, signal: Array) -> tuple[Array, Array]:
        """Return the mean and the variance, ignoring ``bounds``."""
        raise NotImplementedError

    def sample_uncensored(self, signal: Array, rng: np.random.Generator) -> Array:
        """Draw an observation for each signal, ignoring ``bounds``."""
        raise NotImplementedError

    def compute_partial_moments(self, y: float, signal: Array) -> tuple[Array, Array]:
        """Return E[d; Y ≤ y] and E[d²; Y ≤ y] for the uncensored Y, where d = Y - `mean`."""
        raise NotImplementedError

    def log_density(self, y: Array, signal: Array) -> Array:
        if self.bounds is None:
            return self.compute_uncensored_log_density(y, signal)
        return self.compute_censored_log_density(y, signal, self.get_censoring_side(y))

    def compute_derivatives(self, y: Array, signal: Array) -> tuple[Array, Array]:
        if self.bounds is None or not (side := self.get_censoring_side(y)).any():
            return super().compute_derivatives(y, signal)
        return self.compute_censored_derivatives(
            y, signal, side
        ) or self.compute_numerical_derivatives(y, signal)

    def compute_censored_log_density(self, y: Array, signal: Array, side: Array) -> Array:
        y = self.clip_to_limits(y)
        return np.where(
            side == 0,
            self.compute_uncensored_log_density(y, signal),
            self.compute_log_tail(y, signal, side),
        )

    def compute_tail_probability(self, y: Array, signal: Array, side: Array) -> Array:
        """Return P(Y ≤ y | signal) where ``side`` is -1, and P(Y ≥ y | signal) elsewhere."""
        lower_tail = self.compute_uncensored_cdf(y, signal)
        return np.where(side < 0, lower_tail, 1 - lower_tail)

    def compute_log_tail(self, y: Array, signal: Array, side: Array) -> Array:
        """Return the log of `compute_tail_probability`, from the density in extreme tails."""
        tail_width = np.sqrt(self.compute_uncensored_moments(signal)[1]) / _EXTREME_Z_SCORE
        return compute_safe_log_tail(
            self.compute_tail_probability(y, signal, side),
            self.compute_uncensored_log_density(y, signal) + np.log(tail_width),
        )

    def cdf(self, y: Array, signal: Array) -> Array:
        if self.bounds is None:
            return self.compute_uncensored_cdf(y, signal)
        lower, upper = self.censoring_limits
        uncensored_cdf = self.compute_uncensored_cdf(self.clip_to_limits(y), signal)
        return np.where(y < lower, 0.0, np.where(y >= upper, 1.0, uncensored_cdf))

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        return self.clip_to_limits(self.sample_uncensored(signal, rng))

    def moments(self, signal: Array) -> tuple[Array, Array]:
        center, variance = self.compute_uncensored_moments(signal)
        if self.bounds is None:
            return center, variance
        # Moments about the uncensored mean: the part between the bounds, plus the point masses at
        # them.
        first_moment = np.zeros(np.shape(center))
        second_moment = variance
        lower, upper = self.censoring_limits
        support_lower, support_upper = self.support
        if upper < support_upper:
            first_moment, second_moment = self.compute_partial_moments(upper, signal)
            upper_mass = self.compute_tail_probability(np.array(upper), signal, np.ones(1))
            first_moment = first_moment + upper_mass * (upper - center)
            second_moment = second_moment + upper_mass * (upper - center) ** 2
        if lower > support_lower:
            lower_moments = self.compute_partial_moments(lower, signal)
            lower_mass = self.compute_uncensored_cdf(np.array(lower), signal)
            first_moment = first_moment - lower_moments[0] + lower_mass * (lower - center)
            second_moment = second_moment - lower_moments[1] + lower_mass * (lower - center) ** 2
        return self.clip_to_limits(center + first_moment), np.maximum(
            second_moment - first_moment**2, 0.0
        )


def validate_bounds(bounds: Any) -> tuple[float | None, float | None] | None:
    """Validate ``bounds=`` and return (lower, upper) with None for an open end, or None."""
    if bounds is None:
        return None
    ends = list(bounds) if isinstance(bounds, tuple | list | np.ndarray) else []
    if len(ends) == 2 and all(end is None or isinstance(end, Real) for end in ends):
        lower = -math.inf if ends[0] is None else float(ends[0])
        upper = math.inf if ends[1] is None else float(ends[1])
        if lower < upper:
            pair = (lower if lower > -math.inf else None), (upper if upper < math.inf else None)
            return None if pair == (None, None) else pair
    raise ValueError(
        f"bounds must be (lower, upper) with the lower one below the upper, not {bounds!r}. Use "
        "None for an open end, as in (0, None)."
    )
