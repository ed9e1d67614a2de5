"""The base class of observation families."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from ..._types import Array
from ..parameter_roles import POSITIVE, REAL, ROLES, UNIT
from .abilities import ClosedFormDerivatives, GaussianTransform
from .core import FamilyCore
from .links import BentLog


class Family(FamilyCore):
    """The distribution of an observation given the signal: y ~ family(inverse_link(signal)).

    A new family declares its parameters with `parameter`, sets the class attributes that differ,
    and defines `log_density`, `cdf`, `moments` and `sample` in plain NumPy. Parameters may arrive
    as arrays, so these must broadcast.

    Parameters
    ----------
    link : str or Link, optional
        ``"identity"``, ``"log"``, ``"logit"``, ``"probit"``, ``"cloglog"`` or ``"softplus"``, if it
        keeps the mean in the family's range. A fit of counts or of `Gamma` observations turns a log
        link that is left out into a `BentLog`.
    inferred : bool, default False
        Whether the range of values (the support, ``bounds`` and ``whole``) was inferred from data,
        as `suggest` does. A value outside it is then accepted, and removes the restriction that it
        contradicts from later predictions.

    Attributes
    ----------
    default_link : str
    means : (float, float)
        The range of the mean.
    discrete : bool
        Whether observations are the whole numbers from 0.
    accepts : tuple of str
        Which of ``exposure``, ``trials`` and ``noise_sd`` the family reads from itself.
    """

    def log_density(self, y: Array, signal: Array) -> Array:
        """Return log p(y | signal), with all constants."""
        raise NotImplementedError

    def cdf(self, y: Array, signal: Array) -> Array:
        """Return P(observation ≤ y | signal)."""
        raise NotImplementedError

    def moments(self, signal: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of an observation."""
        raise NotImplementedError

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        """Draw an observation for each signal."""
        raise NotImplementedError

    def mean(self, signal: Array) -> Array:
        """Return the inverse link of the signal, times any exposure."""
        return self.link.inverse(signal) * self.exposure

    def __or__(self, other: Family) -> Family:
        return (
            FamilyAlternatives.from_families([self, other])
            if isinstance(other, Family)
            else NotImplemented
        )

    @property
    def gaussian_transform(self) -> GaussianTransform:
        """The family as a `GaussianTransform`, which it is if ``is_kalman_exact``."""
        assert isinstance(self, GaussianTransform)
        return self

    # The range of observations.

    @property
    def support(self) -> tuple[float, Any]:
        """The (lower, upper) range of observations; closed only if the family is discrete."""
        return (0.0, math.inf) if self.discrete else self.means

    @property
    def includes_lower_bound(self) -> bool:
        """Whether an observation may equal the lower end of `support`."""
        return self.discrete

    @property
    def censoring_limits(self) -> tuple[float, float]:
        """The (lower, upper) limits at or beyond which an observation is censored."""
        return REAL

    def clip_to_limits(self, y: Array) -> Array:
        """Return the values that the likelihood uses: within the limits or an inferred support."""
        if self.inferred and self.discrete:
            return np.clip(y, *self.support)
        return y if self.censoring_limits == REAL else np.clip(y, *self.censoring_limits)

    def get_censoring_side(self, y: Array) -> Array:
        """Return -1 where ``y`` is at or below the lower limit, +1 for the upper, and else 0."""
        return np.where(
            y <= self.censoring_limits[0], -1.0, np.where(y >= self.censoring_limits[1], 1.0, 0.0)
        )

    def find_out_of_range(self, y: Array) -> Array:
        """Return a mask of the values of ``y`` that contradict an `inferred` range."""
        return (y < self.support[0]) | (y > self.support[1])

    def relax_range(self, y: Array) -> Family:
        """Return the family without the `inferred` restrictions that ``y`` contradicts.

        The signal keeps its scale, so parameters and filter states stay valid. A family that has
        no such extension returns itself.
        """
        return self

    # Defaults that follow from `log_density` and the link.

    def estimate_initial_signal(self, y: Array) -> Array:
        """Return a finite estimate of the signal from each ``y``, independent of the parameters."""
        y = self.clip_to_limits(y)
        if self.link.means == UNIT:
            mean = (y + 0.5) / (self.trials + 1) if self.discrete else np.clip(y, 1e-9, 1 - 1e-9)
        elif self.link.means == POSITIVE:
            floor = 1e-300 if self.means == POSITIVE else np.nanmax(np.abs(y)) * 1e-3 + 1e-300
            mean = (y + 0.5 if self.discrete else np.maximum(y, floor)) / self.exposure
        else:
            mean = y
        return self.link(mean)

    def estimate_peak_signal(self, y: Array) -> Array:
        """Approximate the signal at which the likelihood of each ``y`` peaks or levels off."""
        noise_sds = [
            self.get_argument(name) for name, role in self._roles.items() if role is ROLES["noise"]
        ]
        if noise_sds and self.means == REAL and self.link.means == POSITIVE:
            # For a small y, the likelihood is nearly flat over all means below the noise sd.
            return self.link(np.maximum(y, noise_sds[0] + 1e-300))
        return self.estimate_initial_signal(y)

    def compute_resolution(self, signal: Array) -> Any:
        """Return a signal distance over which `log_density` is nearly a low-order polynomial."""
        if self.link.name == "identity" and self.means == REAL:
            with np.errstate(invalid="ignore"):
                sd = np.sqrt(self.moments(signal)[1])
            return np.where(np.isfinite(sd), sd, 1.0)
        return np.maximum(1.0, signal / 4) if self.link.name == "softplus" else 1.0

    def compute_derivatives(self, y: Array, signal: Array) -> tuple[Array, Array]:
        """Return the first and minus the second derivative of `log_density` in the signal."""
        closed_form = None
        if isinstance(self, ClosedFormDerivatives):
            if self._has_default_link:
                closed_form = self.default_link_slopes(y, signal)
            elif self.supports_bent_link and isinstance(self.link, BentLog):
                slopes = partial(self.default_link_slopes, y)
                closed_form = self.link.apply_chain_rule(slopes, signal)
        return self.compute_numerical_derivatives(y, signal) if closed_form is None else closed_form

    def compute_numerical_derivatives(
        self, y: Array, signal: Array, max_resolution: Array | float = math.inf
    ) -> tuple[Array, Array]:
        """Return `compute_derivatives` by five-point central differences.

        The step is 0.02 times the smaller of `compute_resolution` and ``max_resolution``.
        """
        step = 0.02 * np.fmin(self.compute_resolution(signal), max_resolution)
        far_down, down, center, up, far_up = (
            self.log_density(y, signal + offset * step) for offset in range(-2, 3)
        )
        gradient = (8 * (up - down) - (far_up - far_down)) / (12 * step)
        return gradient, (30 * center - 16 * (up + down) + (far_up + far_down)) / (12 * step**2)


class FamilyAlternatives(Family):
    """The families ``a | b``. A model given these becomes `Alternatives`, one per family."""

    members: tuple[Family, ...]

    @classmethod
    def from_families(cls, families: Iterable[Family]) -> Family:
        """Return the union of ``families``, or the family itself if only one is distinct."""
        candidates = {
            candidate for family in families for candidate in getattr(family, "members", [family])
        }
        return cls(tuple(sorted(candidates, key=repr))) if len(candidates) > 1 else candidates.pop()

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.members))
