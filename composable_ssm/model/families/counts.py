"""Families for counts and events."""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import special

from ..._types import Array
from ..parameter_roles import POSITIVE, UNIT
from ..parameter_values import Value
from ..record import parameter
from .base import Family
from .links import Link, softplus

# Events in the window that estimates a count's largest rate, which is then accurate to about 20%.
_WINDOW_EVENT_COUNT = 25
# The largest single rate over the lowest knee. `BentLog` resolves rates up to about this multiple,
# so that brief peaks, such as those of a promotion, can still be fitted.
_MAX_PEAK_RATIO = 4.0
# The chance below which a run of zeros is no accident of Poisson counts at the mean rate.
_ZERO_RUN_P_VALUE = 0.05


def _has_zero_run(y: Array) -> bool:
    """Tell whether ``y`` has a run of zeros that is too long for its mean, as after a stock-out."""
    y = y[~np.isnan(y)].clip(0)
    longest = np.diff(np.flatnonzero(np.r_[1, y, 1])).max() - 1
    return bool(longest * y.mean() > math.log(len(y) / _ZERO_RUN_P_VALUE))


def _draw_poisson(mean: Array, rng: np.random.Generator) -> Array:
    # NumPy raises for means near 2**63. From 1e17, a count equals its mean to 8 digits.
    return np.where(mean < 1e17, rng.poisson(np.fmin(mean, 1e17)), np.round(mean))


class Counts(Family):
    """Unbounded counts whose mean is ``exposure × inverse_link(signal)``."""

    default_link: ClassVar[str] = "log"
    means: ClassVar[tuple[float, float]] = POSITIVE
    discrete: ClassVar[bool] = True
    accepts: ClassVar[tuple[str, ...]] = ("exposure",)
    supports_bent_link: ClassVar[bool] = True
    _supports_inferred: ClassVar[bool] = True

    def _estimate_knee(self, y: Array) -> float:
        """Return the largest rate, which an `inferred` family averages if it has runs of zeros.

        Such runs make the signal volatile, so its forecast mean rises toward the knee with the
        horizon. The largest of many small counts is several times their rate, which is too high.
        """
        peak = super()._estimate_knee(y)
        if not (self.inferred and _has_zero_run(y)):
            return peak
        is_observed = ~np.isnan(y)
        columns = np.array(np.broadcast_arrays(self.clip_to_limits(y), self.exposure))[
            :, is_observed
        ]
        width = min(math.ceil(_WINDOW_EVENT_COUNT / columns[0].mean()), columns.shape[1])
        totals = np.pad(columns.cumsum(axis=1), ((0, 0), (1, 0)))
        counts, exposures = totals[:, width:] - totals[:, :-width]
        return max(float(np.max(counts / exposures)), peak / _MAX_PEAK_RATIO)

    def log_mean(self, signal: Array) -> Array:
        """Return log(mean), accurate where the mean would underflow."""
        return self.link.log_mean(signal) + np.log(self.exposure)


class Poisson(Counts):
    """Counts with variance equal to their mean, ``exposure × exp(signal)`` by default."""

    def log_density(self, y: Array, signal: Array) -> Array:
        y = self.clip_to_limits(y)
        log_mean = self.log_mean(signal)
        return y * log_mean - np.exp(log_mean) - special.gammaln(y + 1)

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        mean = self.exposure * np.exp(signal)
        return self.clip_to_limits(y) - mean, mean

    def cdf(self, y: Array, signal: Array) -> Array:
        return special.gammaincc(y + 1, self.mean(signal))

    def moments(self, signal: Array) -> tuple[Array, Array]:
        mean = self.mean(signal)
        return mean, mean

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        return _draw_poisson(self.mean(signal), rng)


class NegativeBinomial(Counts):
    """Counts with mean μ = ``exposure × exp(signal)`` and variance μ + μ² / size.

    Parameters
    ----------
    size : float or prior, optional
        Large values approach the Poisson distribution.
    """

    size: Value = parameter("precision")

    def log_density(self, y: Array, signal: Array) -> Array:
        y = self.clip_to_limits(y)
        log_odds = self.log_mean(signal) - np.log(self.size)
        constant = special.betaln(y + 1, self.size) + np.log(y + self.size)
        return y * log_odds - (y + self.size) * softplus(log_odds) - constant

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        y = self.clip_to_limits(y)
        mean = self.exposure * np.exp(signal)
        success_probability = self.size / (self.size + mean)
        return (y - mean) * success_probability, (
            y + self.size
        ) * success_probability**2 * mean / self.size

    def cdf(self, y: Array, signal: Array) -> Array:
        return special.betainc(self.size, y + 1, self.size / (self.size + self.mean(signal)))

    def moments(self, signal: Array) -> tuple[Array, Array]:
        mean = self.mean(signal)
        return mean, mean + mean**2 / self.size

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        return _draw_poisson(rng.gamma(self.size, self.mean(signal) / self.size), rng)


class ZeroInflatedPoisson(Poisson):
    """Zero with probability ``zero_probability``, and otherwise Poisson(exposure × exp(signal)).

    Parameters
    ----------
    zero_probability : float or prior, optional
    """

    zero_probability: Value = parameter("probability")

    _supports_inferred: ClassVar[bool] = False

    def _compute_log_zero_probability(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.zero_probability)

    def log_density(self, y: Array, signal: Array) -> Array:
        poisson_log_density = super().log_density(y, signal) + np.log1p(-self.zero_probability)
        return np.where(
            y == 0,
            np.logaddexp(poisson_log_density, self._compute_log_zero_probability()),
            poisson_log_density,
        )

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        mean = self.exposure * np.exp(signal)
        log_odds = np.log1p(-self.zero_probability) - self._compute_log_zero_probability() - mean
        poisson_weight = np.where(y == 0, special.expit(log_odds), 1.0)
        return y - poisson_weight * mean, poisson_weight * mean * (1 - (1 - poisson_weight) * mean)

    def cdf(self, y: Array, signal: Array) -> Array:
        return self.zero_probability + (1 - self.zero_probability) * super().cdf(y, signal)

    def moments(self, signal: Array) -> tuple[Array, Array]:
        rate = self.mean(signal)
        mean = (1 - self.zero_probability) * rate
        return mean, mean * (1 + self.zero_probability * rate)

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        counts = super().sample(signal, rng)
        return counts * (rng.random(counts.shape) >= self.zero_probability)


class Binomial(Family):
    """Successes out of ``trials=``, each with probability ``inverse_link(signal)``; logit link."""

    default_link: ClassVar[str] = "logit"
    means: ClassVar[tuple[float, float]] = UNIT
    discrete: ClassVar[bool] = True
    accepts: ClassVar[tuple[str, ...]] = ("trials",)

    @property
    def support(self) -> tuple[float, Any]:
        return 0.0, self.trials

    def log_density(self, y: Array, signal: Array) -> Array:
        y = self.clip_to_limits(y)
        failures = self.trials - y
        constant = special.betaln(y + 1, failures + 1) + np.log1p(self.trials)
        return (
            y * self.link.log_mean(signal) + failures * self.link.log_complement(signal) - constant
        )

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        y = self.clip_to_limits(y)
        probability = special.expit(signal)
        complement = special.expit(-signal)
        return y * complement - (
            self.trials - y
        ) * probability, self.trials * probability * complement

    def cdf(self, y: Array, signal: Array) -> Array:
        lower_tail = special.betaincc(y + 1, np.maximum(self.trials - y, 1), self.mean(signal))
        return np.where(y >= self.trials, 1.0, lower_tail)

    def moments(self, signal: Array) -> tuple[Array, Array]:
        probability = self.mean(signal)
        return self.trials * probability, self.trials * probability * (1 - probability)

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        return np.asarray(rng.binomial(np.asarray(self.trials, int), self.mean(signal)), float)


class Bernoulli(Binomial):
    """Observations of 0 or 1, with P(1) = ``inverse_link(signal)``; logit link."""

    accepts: ClassVar[tuple[str, ...]] = ()
    _supports_inferred: ClassVar[bool] = True

    def relax_range(self, y: Array) -> Family:
        # Under the softplus link, a Poisson count exceeds 0 with probability expit(signal).
        return Poisson(link="softplus", inferred=True) if (y > 1).any() else self


class Events(Poisson):
    """A log-Gaussian Cox process: the data are event times, and the rate is exp(signal).

    The log-likelihood is Σ signal(tᵢ) - ∫ exp(signal) dt. The integral uses the trapezoid rule on a
    regular grid over the window. Each event is split between the two adjacent grid points, which is
    equivalent to interpolating the signal linearly.

    Parameters
    ----------
    window : (start, end), optional
        The observation period. Pass it here or to the function that takes the data, such as `fit`.
    cells : int, optional
        The number of grid cells. By default 4 for each event, at least 512, and at least 16 for
        each cycle of the fastest seasonal harmonic.

    Notes
    -----
    Rates are per unit of time: per day with datetimes.
    """

    window: Any = None
    cells: int | None = None

    supports_bent_link: ClassVar[bool] = False
    _supports_inferred: ClassVar[bool] = False
    derived_inputs: ClassVar[tuple[str, ...]] = ("exposure",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window is not None:
            self._set_fields(window=tuple(self.window))
        if self.cells is not None and not (isinstance(self.cells, int) and self.cells > 0):
            raise ValueError(f"Events cells must be a whole number above 0, not {self.cells!r}.")

    def _is_link_allowed(self, link: Link) -> bool:
        return link.name == "log"

    def resolve_prediction_kind(self, kind: Any) -> Any:
        # A point process has a rate at each instant, but no observation.
        return "mean" if kind == "observation" else kind

    def derive_inputs(self, time_steps: Array) -> dict[str, Array]:
        return {"exposure": time_steps + 1e-300}

    def round_observations(self, y: Array) -> Array:
        # Events were split between adjacent grid points, and quantiles need integer counts.
        return np.diff(np.rint(np.cumsum(y)), prepend=0.0)

    def log_density(self, y: Array, signal: Array) -> Array:
        return y * signal - self.mean(signal)
