"""The optional abilities of a family. Engines have a slower general route for each."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..._types import Array

# Below this tail probability, 1 - cdf has too few significant digits to differentiate.
_MIN_TAIL_PROBABILITY = 1e-9


@runtime_checkable
class ClosedFormDerivatives(Protocol):
    """A family whose derivatives need no finite differences. Defining the method is enough."""

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array] | None:
        """Return the first and minus the second derivative of `log_density` in the signal.

        It is used only with the default link. None selects finite differences.
        """


class GaussianTransform:
    """A family in which ``to_gaussian(y)`` is the signal plus Gaussian noise.

    Engines use these members where the family's ``is_kalman_exact`` is true.
    """

    @property
    def noise_variance(self) -> Any:
        """The variance of the Gaussian noise, if `is_kalman_exact`."""
        raise NotImplementedError

    def to_gaussian(self, y: Array) -> Array:
        """Transform ``y`` to the scale on which an `is_kalman_exact` family is Gaussian."""
        return y

    def from_gaussian(self, values: Array) -> Array:
        """Transform ``values`` from the Gaussian scale to observations."""
        return values

    def compute_thresholds(self, y: Array) -> tuple[Array, Array]:
        """Return the Gaussian-scale thresholds of the events Y < y and Y ≤ y."""
        raise NotImplementedError

    def transform_normal_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the mean and variance of `from_gaussian` of a N(mean, variance) variable."""
        raise NotImplementedError


class Censorable:
    """A family that computes its own censored likelihood. Others are censored through ``cdf``.

    Throughout, ``side`` is -1 for left censoring, +1 for right censoring and 0 for none.
    """

    def compute_censored_log_density(self, y: Array, signal: Array, side: Array) -> Array:
        """Return the log density where ``side`` is 0, and the log tail probability elsewhere."""
        raise NotImplementedError

    def compute_censored_derivatives(
        self, y: Array, signal: Array, side: Array
    ) -> tuple[Array, Array] | None:
        """Return `compute_derivatives` under censoring, or None if there is no closed form."""
        return None

    def compute_censored_tilted_moments(
        self, y: Array, mean: Array, variance: Array, side: Array
    ) -> Array | None:
        """Return `compute_tilted_moments` under censoring, or None if there is no closed form."""
        return None


def compute_safe_log_tail(probability: Array, approximate_log: Array) -> Array:
    """Return the log of a tail ``probability``, or ``approximate_log`` where it has no digits."""
    return np.where(
        probability > _MIN_TAIL_PROBABILITY,
        np.log(np.fmax(probability, _MIN_TAIL_PROBABILITY)),
        approximate_log,
    )
