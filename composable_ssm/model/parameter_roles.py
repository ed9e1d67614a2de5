"""Parameter roles, which determine a parameter's range, units and default prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from .._types import Array


class DataScales(NamedTuple):
    """Statistics of the data that scale the default priors: of the signal, and of time."""

    center: float
    sd: float
    roughness: float  # mean absolute difference between consecutive observations
    diffuse_sd: float  # sd of a diffuse prior, which the data dominate
    jump_size: float  # typical size of a jump
    time_step: float
    span: float
    timescale: float


# The number of leading fields of `DataScales` that are in the units of the signal.
SIGNAL_SCALE_COUNT = 5


class Interval(NamedTuple):
    """A range of values and its map to the real line: the identity, a log or a logit."""

    low: float = -math.inf
    high: float = math.inf

    def constrain(self, unconstrained: Any) -> Any:
        """Map real numbers into the interval."""
        if self.high == math.inf:
            return unconstrained if self.low == -math.inf else self.low + np.exp(unconstrained)
        if self.low == -math.inf:
            return self.high - np.exp(-unconstrained)
        return self.low + (self.high - self.low) * special.expit(unconstrained)

    def unconstrain(self, value: Any) -> Any:
        """Invert `constrain`."""
        with np.errstate(divide="ignore"):
            log_lower_distance = 0.0 if self.low == -math.inf else np.log(value - self.low)
            log_upper_distance = 0.0 if self.high == math.inf else np.log(self.high - value)
        return value if self == REAL else log_lower_distance - log_upper_distance

    def log_jacobian(self, unconstrained: Array) -> Array:
        """Return the log of the derivative of `constrain`."""
        if math.isfinite(self.high - self.low):
            return (
                math.log(self.high - self.low)
                + special.log_expit(unconstrained)
                + special.log_expit(-unconstrained)
            )
        return unconstrained * (math.isfinite(self.low) - math.isfinite(self.high))


REAL = Interval()
POSITIVE = Interval(0.0)
UNIT = Interval(0.0, 1.0)


class DefaultPrior(NamedTuple):
    """A prior that is normal on the unconstrained scale: lognormal for positive values."""

    median: float
    width: float
    interval: Interval

    def __repr__(self) -> str:
        distribution_name = {0: "normal", 1: "lognormal", 2: "logit-normal"}[
            sum(map(math.isfinite, self.interval))
        ]
        return f"{distribution_name}(median={self.median:.3g}, width={self.width:.3g})"


@dataclass(frozen=True)
class Role:
    """A kind of parameter, whose units are signal^``signal_power`` × time^``time_power``."""

    interval: Interval
    signal_power: int
    time_power: float
    # Maps the data scales to the default prior's median and width.
    compute_prior_moments: Callable[[DataScales], tuple[float, float]]
    # Ends of the interval that are valid as fixed values.
    closed_ends: tuple[float, ...] = ()
    # Whether this is an initial value: if omitted, it is fixed at the prior median, not estimated.
    is_initial: bool = False
    # The support of the default prior, if it is narrower than `interval`.
    prior_interval: Interval | None = None
    # For an unbounded parameter, the default prior's width in the optimizer's units.
    units_per_width: float = 1.0
    # Whether the parameter is inside `Volatility`, whose signal is a dimensionless log multiplier.
    is_volatility: bool = False

    @property
    def is_duration(self) -> bool:
        """Whether values are lengths of time."""
        return self.signal_power == 0 and self.time_power == 1

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_role, (next(name for name, role in ROLES.items() if role is self),)

    def build_default_prior(self, scales: DataScales) -> DefaultPrior:
        """Return the weakly informative prior for data with these ``scales``."""
        median, width = self.compute_prior_moments(scales)
        return DefaultPrior(float(median), float(width), self.prior_interval or self.interval)


def _get_role(name: str) -> Role:
    return ROLES[name]


def _build_scale_role(
    time_power: float, median: Callable[[DataScales], float], width: float, **kwargs: Any
) -> Role:
    """Return the role of a nonnegative scale parameter, in signal × time^``time_power``."""
    return Role(POSITIVE, 1, time_power, lambda s: (median(s), width), closed_ends=(0.0,), **kwargs)


def _compute_slope_span(scales: DataScales) -> float:
    """Return the span, at least 12 time steps, so that one large step does not imply a trend."""
    return max(scales.span, 12 * scales.time_step)


ROLES = {
    "sd": _build_scale_role(0, lambda s: s.sd / 2, 1.5),
    "noise": _build_scale_role(0, lambda s: s.roughness / 2, 1.5),
    "diffusion": _build_scale_role(-0.5, lambda s: s.sd / 2 / s.span**0.5, 1.5),
    "slope_diffusion": _build_scale_role(
        -1.5, lambda s: s.diffuse_sd / 12 / _compute_slope_span(s) / s.timescale**0.5, 1.5
    ),
    "level": Role(REAL, 1, 0, lambda s: (s.center, s.diffuse_sd), units_per_width=10),
    "slope": Role(REAL, 1, -1, lambda s: (0.0, s.diffuse_sd / s.span), units_per_width=10),
    "timescale": Role(POSITIVE, 0, 1, lambda s: (s.timescale, 2.0), closed_ends=(math.inf,)),
    "damping": Role(POSITIVE, 0, 1, lambda s: (s.span, 1.5), closed_ends=(math.inf,)),
    "period": Role(POSITIVE, 0, 1, lambda s: ((2 * s.time_step * s.span) ** 0.5, 2.0)),
    "initial_level": Role(
        REAL, 1, 0, lambda s: (s.center, s.diffuse_sd), is_initial=True, units_per_width=10
    ),
    "initial_sd": _build_scale_role(0, lambda s: s.diffuse_sd, 1.5, is_initial=True),
    "initial_slope_sd": _build_scale_role(
        -1, lambda s: s.diffuse_sd / _compute_slope_span(s), 1.5, is_initial=True
    ),
    # The prior medians give 0.5 jumps and 2 spikes over the span of the data.
    "rate": Role(POSITIVE, 0, -1, lambda s: (0.5 / s.span, 1.2), closed_ends=(0.0,)),
    "spike_rate": Role(POSITIVE, 0, -1, lambda s: (2 / s.span, 1.5), closed_ends=(0.0,)),
    "jump": _build_scale_role(0, lambda s: s.jump_size, 0.5),
    "precision": Role(POSITIVE, 0, 0, lambda s: (4 / s.roughness**2, 2.0)),
    # Above 2 by default, so that predictions have a variance.
    "df": Role(POSITIVE, 0, 0, lambda s: (6.0, 1.0), prior_interval=Interval(2.0)),
    "probability": Role(UNIT, 0, 0, lambda s: (0.2, 1.5), closed_ends=(0.0,)),
    "positive": Role(POSITIVE, 0, 0, lambda s: (1.0, 2.0)),
    "exponent": Role(REAL, 0, 0, lambda s: (1.0, 0.7)),
    "entry": Role(REAL, 0, 0, lambda s: (1.0, 100.0), units_per_width=100),
    "initial_entry": Role(REAL, 0, 0, lambda s: (0.0, 100.0), is_initial=True, units_per_width=100),
    "real": Role(REAL, 0, 0, lambda s: (0.0, 2.0)),
}
# A larger factor on the covariates' effects would often reverse their sign.
ROLES["gain"] = replace(ROLES["sd"], signal_power=0, prior_interval=Interval(0.0, 0.6))
ROLES |= {f"{name} of noise": replace(role, is_volatility=True) for name, role in ROLES.items()}
# Exactly repeated observations would drive this sd to infinity. At 1.5, the noise sd already varies
# by a factor of 400.
ROLES["sd of noise"] = replace(ROLES["sd of noise"], prior_interval=Interval(0.0, 1.5))
_VOLATILITY_ROLES = {role: ROLES.get(f"{name} of noise", role) for name, role in ROLES.items()}


def get_volatility_role(role: Role) -> Role:
    """Return the role that a parameter has inside `Volatility`."""
    return _VOLATILITY_ROLES[role]
