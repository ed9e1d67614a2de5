"""Continuous families that no transformation makes Gaussian."""

from typing import Any, ClassVar

import numpy as np
from scipy import special

from ..._types import Array
from ..parameter_roles import POSITIVE, UNIT
from ..parameter_values import Value
from ..record import parameter
from .base import Family
from .bounded import Continuous
from .gaussian import LOG_TWO_PI
from .links import Link


class StudentT(Continuous):
    """y = mean + √(scale² + noise_sd²) × t(df): heavy-tailed noise that is robust to outliers.

    Parameters
    ----------
    scale : float or prior, optional
        In the units of y.
    df : float or prior, optional
        Degrees of freedom. The default prior keeps them above 2, so that the sd is finite.
    bounds : (lower, upper), optional
        See `Continuous`.
    """

    scale: Value = parameter("noise")
    df: Value = parameter("df")

    accepts: ClassVar[tuple[str, ...]] = ("noise_sd",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale == 0:
            raise ValueError(
                "StudentT scale must be above 0. For exact observations use Gaussian(sd=0)."
            )

    @property
    def _total_scale(self) -> Any:
        return np.sqrt(self.scale**2 + self.noise_sd**2)

    def compute_uncensored_log_density(self, y: Array, signal: Array) -> Array:
        scaled_df = self.df * self._total_scale**2
        constant = special.betaln(self.df / 2, 0.5) + np.log(scaled_df) / 2
        return -(self.df + 1) / 2 * np.log1p((y - self.mean(signal)) ** 2 / scaled_df) - constant

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        error = y - signal
        scaled_df = self.df * self._total_scale**2
        denominator = scaled_df + error**2
        return (self.df + 1) * error / denominator, (self.df + 1) * (
            2 * scaled_df / denominator - 1
        ) / denominator

    @property
    def is_location_family(self) -> bool:
        return self._has_default_link

    has_additive_noise = is_location_family

    def compute_resolution(self, signal: Array) -> Any:
        return self._total_scale if self._has_default_link else super().compute_resolution(signal)

    def compute_uncensored_cdf(self, y: Array, signal: Array) -> Array:
        return special.stdtr(self.df, (y - self.mean(signal)) / self._total_scale)

    def compute_log_tail(self, y: Array, signal: Array, side: Array) -> Array:
        return np.log(special.stdtr(self.df, side * (self.mean(signal) - y) / self._total_scale))

    def compute_uncensored_moments(self, signal: Array) -> tuple[Array, Array]:
        with np.errstate(divide="ignore"):
            variance = self._total_scale**2 * self.df / np.maximum(self.df - 2, 0.0)
        return self.mean(signal), variance + np.zeros_like(signal)

    def compute_partial_moments(self, y: float, signal: Array) -> tuple[Array, Array]:
        # At df = 1 or 2 a partial moment diverges, although differences between two are finite, so
        # perturb df.
        df = self.df + 1e-7 * np.isin(self.df, (1, 2))
        scale = self._total_scale
        t_score = (y - self.mean(signal)) / scale
        log_density = self._replace_unchecked({"df": df}).compute_uncensored_log_density
        weighted_density = (df + t_score**2) * scale * np.exp(log_density(np.array(y), signal))
        second_moment = (df * special.stdtr(df, t_score) - t_score * weighted_density) / (df - 2)
        return -scale * weighted_density / (df - 1), scale**2 * second_moment

    def sample_uncensored(self, signal: Array, rng: np.random.Generator) -> Array:
        return self.mean(signal) + self._total_scale * rng.standard_t(
            self.df + np.zeros_like(signal)
        )


class Gamma(Continuous):
    """Positive observations with variance mean² / shape. The default link is the log.

    Parameters
    ----------
    shape : float or prior, optional
    bounds : (lower, upper), optional
        See `Continuous`.
    """

    shape: Value = parameter("precision")
    default_link: ClassVar[str] = "log"
    means: ClassVar[tuple[float, float]] = POSITIVE
    accepts: ClassVar[tuple[str, ...]] = ("exposure",)
    supports_bent_link: ClassVar[bool] = True
    _supports_inferred: ClassVar[bool] = True

    def compute_uncensored_log_density(self, y: Array, signal: Array) -> Array:
        log_ratio = np.log(y / self.exposure) - self.link.log_mean(signal)
        constant = self.shape * (np.log(self.shape) - 1) - special.gammaln(self.shape) - np.log(y)
        return self.shape * (log_ratio - np.expm1(log_ratio)) + constant

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        curvature = self.shape * y / (self.exposure * np.exp(signal))
        return curvature - self.shape, curvature

    def compute_uncensored_cdf(self, y: Array, signal: Array) -> Array:
        return special.gammainc(self.shape, self.shape * y / self.mean(signal))

    def compute_uncensored_moments(self, signal: Array) -> tuple[Array, Array]:
        mean = self.mean(signal)
        return mean, mean**2 / self.shape

    def compute_partial_moments(self, y: float, signal: Array) -> tuple[Array, Array]:
        mean = self.mean(signal)
        shape = self.shape
        mass, first_cdf, second_cdf = (
            special.gammainc(shape + k, shape * y / mean) for k in range(3)
        )
        return mean * (first_cdf - mass), mean**2 * (
            second_cdf * (1 + 1 / shape) - 2 * first_cdf + mass
        )

    def sample_uncensored(self, signal: Array, rng: np.random.Generator) -> Array:
        return np.maximum(rng.gamma(self.shape, self.mean(signal) / self.shape), 1e-300)


class Beta(Continuous):
    """Proportions in (0, 1) with variance mean (1 - mean) / (1 + precision); logit link.

    Parameters
    ----------
    precision : float or prior, optional
        The sum α + β of the two shape parameters.
    bounds : (lower, upper), optional
        See `Continuous`. Observations of 0 or 1 require bounds, such as (0.001, 0.999).
    """

    precision: Value = parameter("precision")
    default_link: ClassVar[str] = "logit"
    means: ClassVar[tuple[float, float]] = UNIT
    _supports_inferred: ClassVar[bool] = True

    def _compute_shapes(self, signal: Array) -> tuple[Array, Array]:
        log_fractions = self.link.log_mean(signal), self.link.log_complement(signal)
        alpha, beta = (
            self.precision * np.exp(np.maximum(log_fraction, -690))
            for log_fraction in log_fractions
        )
        return alpha, beta

    def compute_uncensored_log_density(self, y: Array, signal: Array) -> Array:
        alpha, beta = self._compute_shapes(signal)
        return (alpha - 1) * np.log(y) + (beta - 1) * np.log1p(-y) - special.betaln(alpha, beta)

    def compute_uncensored_cdf(self, y: Array, signal: Array) -> Array:
        return special.betainc(*self._compute_shapes(signal), y)

    def compute_uncensored_moments(self, signal: Array) -> tuple[Array, Array]:
        mean = self.mean(signal)
        return mean, mean * (1 - mean) / (1 + self.precision)

    def compute_partial_moments(self, y: float, signal: Array) -> tuple[Array, Array]:
        mean = self.mean(signal)
        a, b = self._compute_shapes(signal)
        mass, first_cdf, second_cdf = (special.betainc(a + k, b, y) for k in range(3))
        raw_second_moment = second_cdf * mean * (a + 1) / (a + b + 1)
        return mean * (first_cdf - mass), raw_second_moment - mean**2 * (2 * first_cdf - mass)

    def sample_uncensored(self, signal: Array, rng: np.random.Generator) -> Array:
        return np.clip(rng.beta(*self._compute_shapes(signal)), 1e-300, 1 - 2**-53)


class StochasticVolatility(Family):
    """y ~ N(0, exp(signal)): the signal is the log variance of returns."""

    default_link: ClassVar[str] = "log"

    def _is_link_allowed(self, link: Link) -> bool:
        return link.name == "log"

    def estimate_initial_signal(self, y: Array) -> Array:
        return np.log(
            np.where(
                y == 0,
                np.nansum(y**2) / max(np.isfinite(y).sum(), 1) * 1e-2 + 1e-300,
                y**2 + 1e-300,
            )
        )

    def log_density(self, y: Array, signal: Array) -> Array:
        return -0.5 * (y**2 * np.exp(-np.maximum(signal, -700)) + signal + LOG_TWO_PI)

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        curvature = y**2 * np.exp(-signal) / 2
        return curvature - 0.5, curvature

    def cdf(self, y: Array, signal: Array) -> Array:
        return special.ndtr(y * np.exp(-signal / 2))

    def moments(self, signal: Array) -> tuple[Array, Array]:
        return np.zeros_like(signal), np.exp(signal)

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        return rng.normal(0.0, np.exp(signal / 2))
