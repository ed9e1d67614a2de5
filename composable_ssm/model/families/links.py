"""Link functions, which map a family's mean to the signal."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from scipy import special

from ..._types import Array
from ..parameter_roles import POSITIVE, REAL, UNIT, Interval
from ..record import ParameterRecord

# For the inverse of `BentLog`, which is nearly linear. The final error is the tolerance squared.
_MAX_NEWTON_STEPS = 8
_NEWTON_TOLERANCE = 1e-8


class Link(ParameterRecord):
    """A smooth increasing map from a mean to the signal: ``signal = link(mean)``.

    A new link sets ``means`` and defines ``__call__`` and ``inverse``. Overriding `log_mean` and
    `log_complement` keeps densities accurate where the mean rounds to 0 or 1.
    """

    means: ClassVar[tuple[float, float]] = REAL

    def __call__(self, mean: Array) -> Array:
        """Return the signal that gives this mean."""
        raise NotImplementedError

    def inverse(self, signal: Array) -> Array:
        """Return the mean that this signal gives."""
        raise NotImplementedError

    def log_mean(self, signal: Array) -> Array:
        """Return log(mean)."""
        return np.log(self.inverse(signal))

    def log_complement(self, signal: Array) -> Array:
        """Return log(1 - mean)."""
        return np.log1p(-self.inverse(signal))

    @property
    def name(self) -> str:
        """The class name in lower case."""
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        return repr(self.name) if self in LINKS.values() else super().__repr__()


def softplus(x: Array) -> Array:
    """Return log(1 + exp(x)), several times faster than `numpy.logaddexp`."""
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


class Identity(Link):
    """mean = signal."""

    def __call__(self, mean: Array) -> Array:
        return mean

    def inverse(self, signal: Array) -> Array:
        return signal


class Log(Link):
    """mean = exp(signal)."""

    means: ClassVar[Interval] = POSITIVE

    def __call__(self, mean: Array) -> Array:
        return np.log(mean)

    def inverse(self, signal: Array) -> Array:
        return np.exp(signal)

    def log_mean(self, signal: Array) -> Array:
        return signal


class BentLog(Link):
    """mean = exp(signal) up to ``knee``, and asymptotically linear in the signal above it.

    Under a log link, a signal with a large variance has a huge mean, since its upper tail is
    exponentiated. This link keeps such means near the data. Fitting substitutes it for an
    unspecified log link, with ``knee`` at the largest observation. With d = signal - log(knee) > 0,

        mean = knee × (1 + d / 5 + 1.6 tanh(d / 2) + d² exp(-2 d) / 2).

    This joins the exponential with two continuous derivatives. The derivative stays near ``knee``
    up to a mean of about 3 × ``knee``, and tends to ``knee`` / 5.

    Parameters
    ----------
    knee : float
        In the units of the mean, for an exposure of 1.
    """

    knee: Any

    means: ClassVar[Interval] = POSITIVE

    def __post_init__(self) -> None:
        if not (isinstance(self.knee, Real) and 0 < float(self.knee) < math.inf):
            raise ValueError(f"BentLog knee must be a finite number above 0, not {self.knee!r}.")
        self._set_fields(knee=float(self.knee))

    @property
    def name(self) -> str:
        return "bent log"

    def __call__(self, mean: Array) -> Array:
        ratio = np.asarray(mean / self.knee)
        signal = np.asarray(np.log(mean) + np.zeros(ratio.shape))
        if (is_above := ratio > 1).any():
            target = ratio[is_above]
            excess = target - 1
            for _ in range(_MAX_NEWTON_STEPS):
                relative_mean, derivative, _ = _evaluate_bend(excess)
                step = (relative_mean - target) / derivative
                excess = np.maximum(excess - step, 0.0)
                if not (np.abs(step) > _NEWTON_TOLERANCE).any():
                    break
            signal[is_above] = np.log(np.broadcast_to(self.knee, ratio.shape)[is_above]) + excess
        return signal

    def inverse(self, signal: Array) -> Array:
        return np.exp(self.log_mean(signal))

    def _bend_signal(self, signal: Array) -> tuple[Array, Array, Array, Array] | None:
        """Return log(mean), or None if it equals ``signal``, and the rows above the knee.

        For those rows, also return the first two derivatives of log(mean) in the signal.
        """
        excess = np.asarray(signal - np.log(self.knee))
        if not (is_above := excess > 0).any():
            return None
        log_mean = np.asarray(signal + np.zeros(excess.shape))
        excess = excess[is_above]
        relative_mean, first_derivative, second_derivative = _evaluate_bend(excess)
        log_mean[is_above] = log_mean[is_above] - excess + np.log(relative_mean)
        slope = first_derivative / relative_mean
        return log_mean, is_above, slope, second_derivative / relative_mean - slope**2

    def log_mean(self, signal: Array) -> Array:
        bent = self._bend_signal(signal)
        return signal if bent is None else bent[0]

    def apply_chain_rule(self, compute_derivatives: Callable[[Array], Any], signal: Array) -> Any:
        """Convert ``compute_derivatives`` in log(mean) to derivatives in the signal."""
        if (bent := self._bend_signal(signal)) is None:
            return compute_derivatives(signal)
        log_mean, is_above, *derivatives = bent
        first = np.ones(log_mean.shape)
        second = np.zeros(log_mean.shape)
        first[is_above], second[is_above] = derivatives
        gradient, curvature = compute_derivatives(log_mean)
        return gradient * first, curvature * first**2 - gradient * second


def _evaluate_bend(excess: Array) -> tuple[Array, Array, Array]:
    """Return `BentLog`'s mean / knee, and two derivatives, at ``excess`` = signal - log(knee)."""
    decay = np.exp(-2 * excess)
    tanh = np.tanh(excess / 2)
    relative_mean = 1 + excess / 5 + 1.6 * tanh + excess**2 * decay / 2
    first_derivative = 1 - 0.8 * tanh**2 + excess * (1 - excess) * decay
    second_derivative = (1 - 2 * excess * (2 - excess)) * decay - 0.8 * tanh * (1 - tanh**2)
    return relative_mean, first_derivative, second_derivative


class Softplus(Link):
    """mean = log(1 + exp(signal))."""

    means: ClassVar[Interval] = POSITIVE

    def __call__(self, mean: Array) -> Array:
        return mean + np.log(-np.expm1(-mean))

    def inverse(self, signal: Array) -> Array:
        return softplus(signal)

    def log_mean(self, signal: Array) -> Array:
        return np.where(signal < -36, signal, np.log(softplus(np.maximum(signal, -36))))


class Logit(Link):
    """mean = 1 / (1 + exp(-signal))."""

    means: ClassVar[Interval] = UNIT

    def __call__(self, mean: Array) -> Array:
        return special.logit(mean)

    def inverse(self, signal: Array) -> Array:
        return special.expit(signal)

    def log_mean(self, signal: Array) -> Array:
        return -softplus(-signal)

    def log_complement(self, signal: Array) -> Array:
        return -softplus(signal)


class Probit(Link):
    """mean = Φ(signal)."""

    means: ClassVar[Interval] = UNIT

    def __call__(self, mean: Array) -> Array:
        return special.ndtri(mean)

    def inverse(self, signal: Array) -> Array:
        return special.ndtr(signal)

    def log_mean(self, signal: Array) -> Array:
        return special.log_ndtr(signal)

    def log_complement(self, signal: Array) -> Array:
        return special.log_ndtr(-signal)


class Cloglog(Link):
    """mean = 1 - exp(-exp(signal))."""

    means: ClassVar[Interval] = UNIT

    def __call__(self, mean: Array) -> Array:
        return np.log(-np.log1p(-mean))

    def inverse(self, signal: Array) -> Array:
        return -np.expm1(self.log_complement(signal))

    def log_mean(self, signal: Array) -> Array:
        return np.where(signal < -36, signal, np.log(self.inverse(np.maximum(signal, -36))))

    def log_complement(self, signal: Array) -> Array:
        return -np.exp(np.minimum(signal, math.log(1e300)))


LINKS = {link.name: link for link in (Identity(), Log(), Logit(), Probit(), Cloglog(), Softplus())}
