"""The family that is Gaussian on a Box-Cox scale."""

import math
from dataclasses import field
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from ..._types import Array
from ..parameter_roles import REAL
from ..parameter_values import Value
from ..record import parameter
from .gaussian import Normal
from .links import Link


class Power(Normal):
    """((y + shift)^exponent - 1) / exponent ~ N(signal, sd²): Gaussian on the Box-Cox scale.

    Noise and patterns then grow with the level, though less than in proportion. The Kalman filter
    is exact for it. It takes zeros, as ordinary observations at the end of the scale, and never
    predicts below that end. With ``bounds=(0, None)`` a zero means "zero or less" instead.

    Parameters
    ----------
    exponent : float
        From 0, the log, to 1. The square root, 0.5, suits counts.
    shift : float, default 0
        In the units of y.
    sd : float or prior, optional
        On the Box-Cox scale.
    knee : float, optional
        Above this value the scale goes on as a straight line, as `BentLog` does, so that a wide
        signal cannot give a huge mean.
    lower_knee : float, optional
        Below this value the scale is linear, so that it is finite at ``-shift`` for any exponent.
    signed : bool, default False
        Accept and predict values below ``-shift`` too, by reflecting the scale about that point.
    bounds, whole : optional
        See `Continuous` and `Normal`.
    """

    exponent: float
    shift: float = 0.0
    sd: Value = parameter("noise")
    knee: float | None = None
    lower_knee: float | None = field(default=None, kw_only=True)
    signed: bool = field(default=False, kw_only=True)

    _supports_inferred: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.exponent, Real) and 0 <= self.exponent <= 1):
            raise ValueError(
                f"Power exponent must be from 0 to 1, as in 0.5, not {self.exponent!r}."
            )
        if not (isinstance(self.shift, Real) and math.isfinite(self.shift)):
            raise ValueError(f"Power shift must be a finite number, not {self.shift!r}.")
        if not (self.knee is None or (isinstance(self.knee, Real) and self.knee + self.shift > 0)):
            raise ValueError(f"Power knee must be a number above -shift, not {self.knee!r}.")
        if self.lower_knee is not None:
            upper = math.inf if self.knee is None else self.knee
            if not (isinstance(self.lower_knee, Real) and -self.shift < self.lower_knee < upper):
                raise ValueError(
                    f"Power lower_knee must be between -shift and knee, not {self.lower_knee!r}."
                )
            self._set_fields(lower_knee=float(self.lower_knee))
        elif self.exponent == 0 and (self.signed or self.inferred):
            raise ValueError("Power with exponent=0 and signed= or inferred= requires lower_knee=.")
        self._set_fields(exponent=float(self.exponent), shift=float(self.shift))
        self._set_fields(knee=None if self.knee is None else float(self.knee))

    def _is_link_allowed(self, link: Link) -> bool:
        return link.name == "identity"

    @property
    def scale_name(self) -> str:
        return "Box-Cox"

    @property
    def has_data_units(self) -> bool:
        return self.exponent > 0

    @property
    def support(self) -> tuple[float, Any]:
        return REAL if self.signed else (0.0 - self.shift, math.inf)

    @property
    def includes_lower_bound(self) -> bool:
        return self.exponent > 0 or self.lower_knee is not None

    def relax_range(self, y: Array) -> Self:
        signed = self.signed or bool((y < -self.shift).any())
        return super().relax_range(y)._replace_unchecked({"signed": signed})

    def _get_knees(self) -> list[tuple[Any, Any, float]]:
        """Return, for each knee, the ufuncs that select its inner and outer side, and its value."""
        knees = (np.minimum, np.maximum, self.knee), (np.maximum, np.minimum, self.lower_knee)
        return [(inner, outer, at + self.shift) for inner, outer, at in knees if at is not None]

    def _transform_magnitude(self, magnitude: Any) -> Array:
        """Return the signal for ``magnitude`` = abs(y + shift)."""
        linear_part = 0.0
        for inner, outer, knee in self._get_knees():
            linear_part += outer(magnitude - knee, 0.0) * knee ** (self.exponent - 1)
            magnitude = inner(magnitude, knee)
        return special.boxcox(magnitude, self.exponent) + linear_part

    def _invert_magnitude(self, values: Array) -> Array:
        """Invert `_transform_magnitude`. Values below its range give 0."""
        linear_part = 0.0
        for inner, outer, knee in self._get_knees():
            at_knee = special.boxcox(knee, self.exponent)
            linear_part += outer(values - at_knee, 0.0) * knee ** (1 - self.exponent)
            values = inner(values, at_knee)
        if self.exponent == 0:
            magnitude = np.exp(values)
        else:
            magnitude = np.maximum(1 + self.exponent * values, 0.0) ** (1 / self.exponent)
        return np.maximum(magnitude + linear_part, 0.0)

    def to_gaussian(self, y: Array) -> Array:
        shifted = y + self.shift
        if not (self.signed or self.inferred):
            return self._transform_magnitude(np.maximum(shifted, 0.0))
        values = self._transform_magnitude(np.abs(shifted))
        return np.where(shifted < 0, 2 * self._transform_magnitude(0.0) - values, values)

    def invert_transform(self, values: Array) -> Array:
        shifted = self._invert_magnitude(values)
        if self.signed:
            shifted = shifted - self._invert_magnitude(2 * self._transform_magnitude(0.0) - values)
        return shifted - self.shift

    def compute_log_derivative(self, y: Array) -> Any:
        magnitude = np.abs(y + self.shift)
        for inner, _, knee in self._get_knees():
            magnitude = inner(magnitude, knee)
        # The derivative at magnitude 0 is infinite for any parameters, so it is omitted.
        return (self.exponent - 1) * np.log(np.where(magnitude == 0, 1.0, magnitude))

    def mean(self, signal: Array) -> Array:
        return self.invert_transform(signal)

    def estimate_initial_signal(self, y: Array) -> Array:
        return self.to_gaussian(self.clip_to_limits(y))

    def compute_resolution(self, signal: Array) -> Any:
        return np.sqrt(self.noise_variance)

    def _compute_tail_shift(self, sd: Array) -> Any:
        if self.knee is not None:
            return 0.0
        return 2 * sd if self.exponent == 0 else self.exponent**-0.5
