"""A coordinate-wise transformation that removes the skewness of a posterior.

The log of a small sd has a long lower tail and a short upper one. A mixture can fit a few such
coordinates, but not dozens. This is Jones and Pewsey's sinh-arcsinh transformation, with linear
tails: point = center + scale × sinh(asinh(z) + skewness).
"""

from typing import NamedTuple

import numpy as np

from ..._types import Array

# The skewness is estimated from the median and the 5% and 95% quantiles, at ±1.645 normal sds.
_QUANTILE_Z_SCORE = 1.645
_QUANTILES = (0.05, 0.5, 0.95)
# The standard error of tanh(skewness) per normal draw. Estimates within two standard errors are
# shrunk toward 0.
_SKEWNESS_STANDARD_ERROR = 1.6
# The limit on |tanh(skewness)|, at which one tail is nine times as long as the other.
_MAX_TANH_SKEWNESS = 0.8


class SkewTransform(NamedTuple):
    """The map between points and their *deskewed* coordinates z."""

    center: Array
    scale: Array
    skewness: Array

    @classmethod
    def build_identity(cls, size: int) -> SkewTransform:
        """Return the identity transformation of ``size`` coordinates."""
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    @classmethod
    def from_points(cls, points: Array, weights: Array) -> SkewTransform:
        """Fit the map under which the weighted ``points`` have standard normal quantiles."""
        low, median, high = np.quantile(
            points, _QUANTILES, axis=0, weights=weights, method="inverted_cdf"
        )
        half_width = np.maximum((high - low) / 2, 1e-9)
        tanh_skewness = (
            ((high + low) / 2 - median)
            / half_width
            * _QUANTILE_Z_SCORE
            / (np.hypot(1, _QUANTILE_Z_SCORE) - 1)
        )
        noise_threshold = (2 * _SKEWNESS_STANDARD_ERROR) ** 2 * (weights @ weights)
        skewness = np.arctanh(
            (tanh_skewness * tanh_skewness**2 / (tanh_skewness**2 + noise_threshold)).clip(
                -_MAX_TANH_SKEWNESS, _MAX_TANH_SKEWNESS
            )
        )
        scale = half_width / (_QUANTILE_Z_SCORE * np.cosh(skewness))
        return cls(median - scale * np.sinh(skewness), scale, skewness)

    def to_points(self, z: Array) -> Array:
        """Convert deskewed coordinates ``z`` to points."""
        return self.center + self.scale * _apply_skewness(z, self.skewness)

    def to_deskewed(self, points: Array) -> Array:
        """Convert ``points`` to deskewed coordinates."""
        return _apply_skewness((points - self.center) / self.scale, -self.skewness)

    def compute_derivative(self, z: Array) -> Array:
        """Return the elementwise derivative of `to_points` at ``z``."""
        return self.scale * (
            np.cosh(self.skewness) + np.sinh(self.skewness) * z / np.sqrt(1 + z**2)
        )

    def log_jacobian(self, z: Array) -> Array:
        """Return the log Jacobian determinant of `to_points` at ``z``."""
        return np.log(self.compute_derivative(z)).sum(axis=-1)

    def transform_gradient(self, z: Array, point_gradient: Array) -> Array:
        """Convert the gradient of a log density of points to that of the log density of ``z``."""
        derivative = self.compute_derivative(z)
        return (
            point_gradient * derivative
            + self.scale * np.sinh(self.skewness) / (1 + z**2) ** 1.5 / derivative
        )


def _apply_skewness(z: Array, skewness: Array) -> Array:
    return z * np.cosh(skewness) + np.sqrt(1 + z**2) * np.sinh(skewness)
