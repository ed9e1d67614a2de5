"""Families that are Gaussian after a transformation, for which the Kalman filter is exact."""

import math
from dataclasses import field
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from ..._types import Array
from ..parameter_roles import POSITIVE, REAL
from ..parameter_values import Value
from ..record import parameter, validate_choice
from .abilities import GaussianTransform
from .bounded import Continuous, validate_bounds
from .links import Link

LOG_TWO_PI = math.log(2 * math.pi)
# Gauss-Legendre quadrature over the z-scores between the bounds, truncated at `_MAX_Z_SCORE`.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_MAX_Z_SCORE = 7.0


class Normal(Continuous, GaussianTransform):
    """A family in which ``to_gaussian(y)`` is the signal plus Gaussian noise.

    Parameters
    ----------
    whole : bool
        Round predictions to nonnegative integers. This suits counts that are large, or
        underdispersed relative to Poisson.
    """

    whole: bool = field(default=False, kw_only=True)

    def _compute_location(self, signal: Array) -> Array:
        return signal

    def invert_transform(self, values: Array) -> Array:
        """Invert `to_gaussian`, without rounding or clipping."""
        return values

    @property
    def is_kalman_exact(self) -> bool:
        return True

    @property
    def has_additive_noise(self) -> bool:
        return self.is_kalman_exact

    @property
    def is_normal(self) -> bool:
        return self.is_location_family and self.bounds is None and not self.whole

    @property
    def noise_variance(self) -> Any:
        return self.get_argument("sd") ** 2 + self.noise_sd**2

    @property
    def prediction_range(self) -> tuple[float, float]:
        """The (minimum, maximum) of predicted observations."""
        lower, upper = self.censoring_limits
        return max(lower, self.support[0], 0.0 if self.whole else -math.inf), upper

    def clip_to_limits(self, y: Array) -> Array:
        return y if self.inferred else super().clip_to_limits(y)

    def get_censoring_side(self, y: Array) -> Array:
        if not self.inferred:
            return super().get_censoring_side(y)
        # A value beyond an inferred bound is an exact observation.
        return (y == self.censoring_limits[1]) * 1.0 - (y == self.censoring_limits[0])

    def find_out_of_range(self, y: Array) -> Array:
        lower, upper = self.prediction_range
        return (y < lower) | (y > upper) | (self.whole & (np.floor(y) < y))

    def relax_range(self, y: Array) -> Self:
        lower, upper = self.censoring_limits
        bounds = None if (y < lower).any() else lower, None if (y > upper).any() else upper
        whole = self.whole and not ((y < 0) | (np.floor(y) < y)).any()
        return self._replace_unchecked({"bounds": validate_bounds(bounds), "whole": whole})

    def from_gaussian(self, values: Array) -> Array:
        observations = self.invert_transform(values)
        if self.bounds is None and not self.whole:
            return observations
        return np.clip(
            np.rint(observations) if self.whole else observations, *self.prediction_range
        )

    def compute_thresholds(self, y: Array) -> tuple[Array, Array]:
        lower, upper = self.prediction_range
        lower_threshold, upper_threshold = (
            (np.ceil(y) - 0.5, np.floor(y) + 0.5) if self.whole else (y, y)
        )
        lower_threshold = self.to_gaussian(lower_threshold)
        upper_threshold = self.to_gaussian(upper_threshold)
        if (lower, upper) == REAL:
            return lower_threshold, upper_threshold
        lower_threshold = np.where(
            y <= lower, -np.inf, np.where(y > upper, np.inf, lower_threshold)
        )
        return lower_threshold, np.where(
            y < lower, -np.inf, np.where(y >= upper, np.inf, upper_threshold)
        )

    def log_jacobian(self, y: Array) -> Any:
        log_derivatives = self.compute_log_derivative(y)
        return np.nansum(log_derivatives, axis=-1) if np.ndim(log_derivatives) else 0.0

    def to_gaussian_observations(self, y: Array) -> tuple[Array, Array]:
        if not self.is_kalman_exact:
            return super().to_gaussian_observations(y)
        return self.to_gaussian(self.clip_to_limits(y)), np.full(
            y.shape, self.noise_variance, float
        )

    def _compute_z_score(self, y: Array, signal: Array) -> Array:
        return (self.to_gaussian(y) - self._compute_location(signal)) / np.sqrt(self.noise_variance)

    def compute_uncensored_log_density(self, y: Array, signal: Array) -> Array:
        squares = self._compute_z_score(y, signal) ** 2 + np.log(self.noise_variance) + LOG_TWO_PI
        return self.compute_log_derivative(y) - squares / 2

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        gradient = (self.to_gaussian(y) - signal) / self.noise_variance
        return gradient, np.ones_like(gradient) / self.noise_variance

    def compute_log_tail(self, y: Array, signal: Array, side: Array) -> Array:
        return special.log_ndtr(
            -side * self._compute_z_score(self._get_tail_boundary(y, side), signal)
        )

    def _get_tail_boundary(self, y: Array, side: Array) -> Array:
        """Return where the censored tail starts: ``y``, or half a unit inward if ``whole``."""
        return y - side / 2 if self.whole else y

    def compute_censored_derivatives(
        self, y: Array, signal: Array, side: Array
    ) -> tuple[Array, Array] | None:
        if not self.is_kalman_exact:
            return None
        _, gradient, precision = self._compute_censored_normal_terms(
            y, signal, self.noise_variance, side
        )
        return gradient, precision

    def compute_censored_tilted_moments(
        self, y: Array, mean: Array, variance: Array, side: Array
    ) -> Array | None:
        if not self.is_kalman_exact:
            return None
        total_variance = variance + self.noise_variance
        log_mass, gradient, precision = self._compute_censored_normal_terms(
            y, mean, total_variance, side
        )
        curvature = precision / np.maximum(
            1 - precision * variance, self.noise_variance / total_variance
        )
        return np.array([log_mass, mean + variance * gradient, gradient, curvature])

    def _compute_censored_normal_terms(
        self, y: Array, mean: Array, variance: Any, side: Array
    ) -> tuple[Array, ...]:
        """Return the censored log-likelihood of ``y`` under N(``mean``, ``variance``).

        Its first and minus its second derivative with respect to ``mean`` are returned too.
        """
        y = self._get_tail_boundary(self.clip_to_limits(y), side)
        sd = np.sqrt(variance)
        z_score = (self.to_gaussian(y) - mean) / sd
        tail_z_score = -side * z_score
        # The inverse Mills ratio, computed with erfcx to stay accurate far into the tail.
        hazard = math.sqrt(2 / math.pi) / special.erfcx(-tail_z_score / math.sqrt(2))
        uncensored_log_density = (
            self.compute_log_derivative(y) - (z_score**2 + LOG_TWO_PI) / 2 - np.log(sd)
        )
        return (
            np.where(side == 0, uncensored_log_density, special.log_ndtr(tail_z_score)),
            np.where(side == 0, z_score, side * hazard) / sd,
            np.where(side == 0, 1.0, np.clip(hazard * (hazard + tail_z_score), 0.0, 1.0))
            / variance,
        )

    def cdf(self, y: Array, signal: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            error = self.compute_thresholds(y)[1] - self._compute_location(signal)
            return special.ndtr(np.where(error == 0, np.inf, error) / np.sqrt(self.noise_variance))

    def compute_uncensored_cdf(self, y: Array, signal: Array) -> Array:
        return special.ndtr(self._compute_z_score(y, signal))

    def sample(self, signal: Array, rng: np.random.Generator) -> Array:
        return self.from_gaussian(
            rng.normal(self._compute_location(signal), np.sqrt(self.noise_variance))
        )

    def moments(self, signal: Array) -> tuple[Array, Array]:
        return self.transform_normal_moments(
            self._compute_location(signal), self.noise_variance + 0 * signal
        )

    def transform_normal_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Integrate between the bounds, and add the point masses at them. Rounding is ignored."""
        with np.errstate(all="ignore"):
            sd = np.maximum(np.sqrt(variance), 1e-300)
            lower, upper = self.prediction_range
            max_score = _MAX_Z_SCORE + self._compute_tail_shift(sd)
            low, high = ((self.to_gaussian(np.array(end)) - mean) / sd for end in (lower, upper))
            low = np.clip(low, -_MAX_Z_SCORE, max_score)
            high = np.clip(high, -_MAX_Z_SCORE, max_score)
            axes = (slice(None), *[None] * np.ndim(low))
            z_scores = low + (high - low) * (1 + _NODES[axes]) / 2
            masses = (high - low) / 2 * _WEIGHTS[axes] * np.exp(-(z_scores**2 + LOG_TWO_PI) / 2)
            z_scores = np.concatenate([[low], z_scores, [high]])
            masses = np.concatenate([[special.ndtr(low)], masses, [special.ndtr(-high)]])
            masses /= masses.sum(axis=0)
            values = np.clip(self.invert_transform(mean + sd * z_scores), lower, upper)
            center = np.clip((masses * values).sum(axis=0), lower, upper)
            return center, (masses * (values - center) ** 2).sum(axis=0)

    def _compute_tail_shift(self, sd: Array) -> Any:
        """Return how many sds the transform shifts the second moment's integrand upward."""
        return 0.0


class Gaussian(Normal):
    """y ~ N(mean, sd² + noise_sd²), where ``noise_sd`` is the known error sd of each observation.

    Parameters
    ----------
    sd : float or prior, optional
        In the units of y. Zero is valid.
    bounds, whole : optional
        See `Continuous` and `Normal`.
    """

    sd: Value = parameter("noise")

    accepts: ClassVar[tuple[str, ...]] = ("noise_sd",)
    _supports_inferred: ClassVar[bool] = True

    @property
    def is_kalman_exact(self) -> bool:
        return self._has_default_link

    is_location_family = is_kalman_exact

    def _compute_location(self, signal: Array) -> Array:
        return self.mean(signal)

    def compute_resolution(self, signal: Array) -> Any:
        return (
            np.sqrt(self.noise_variance)
            if self._has_default_link
            else super().compute_resolution(signal)
        )

    def transform_normal_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        return (
            (mean, variance)
            if self.prediction_range == REAL
            else super().transform_normal_moments(mean, variance)
        )


class OverIntervals(Gaussian):
    """The `Gaussian` family under ``aggregate=``: y ~ N(∫ signal dt, sd²) over each interval.

    Parameters
    ----------
    sd : float or prior, optional
        In the units of y.
    aggregate : {"sum", "mean"}
        A sum is the integral, with time in days for datetimes. A mean divides it by the width.
    """

    aggregate: str = "sum"

    accepts: ClassVar[tuple[str, ...]] = ("noise_sd", "width")
    # The interval width of each row. A row of width 0 is an instant, and is not observed.
    width: ClassVar[Any] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice([self.aggregate], ("sum", "mean"), "There is no aggregate")

    @property
    def noise_variance(self) -> Any:
        return super().noise_variance * (self.width > 0)

    def estimate_initial_signal(self, y: Array) -> Array:
        return y / self.width if self.aggregate == "sum" else y


class LogNormal(Normal):
    """log y ~ N(signal, sd²), so that leaves multiply. The Kalman filter is exact for it.

    Parameters
    ----------
    sd : float or prior, optional
        Of log y: 0.1 is an error of about 10%.
    bounds, whole : optional
        See `Continuous` and `Normal`.
    """

    sd: Value = parameter("noise")

    default_link: ClassVar[str] = "log"
    means: ClassVar[tuple[float, float]] = POSITIVE

    def _is_link_allowed(self, link: Link) -> bool:
        return link.name == "log"

    def to_gaussian(self, y: Array) -> Array:
        return np.log(y)

    def invert_transform(self, values: Array) -> Array:
        return np.exp(values)

    def compute_log_derivative(self, y: Array) -> Any:
        return -np.log(y)

    def compute_resolution(self, signal: Array) -> Any:
        return np.sqrt(self.noise_variance)

    def transform_normal_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        if self.bounds is not None:
            return super().transform_normal_moments(mean, variance)
        center = np.exp(mean + variance / 2)
        return center, center**2 * np.expm1(variance)

    def _compute_tail_shift(self, sd: Array) -> Any:
        return 2 * sd
