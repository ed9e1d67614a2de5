"""Linear Gaussian processes, each with its exact transition over any time step."""

import math
from typing import Any, ClassVar, Self

import numpy as np

from ..._types import Array
from ..distributions import Law, Transition, reverse_stationary_transition
from ..leaf import Leaf
from ..parameter_values import Value
from ..record import parameter
from .compiled_formulas import compute_decay_minus_one, compute_poisson_tail


class Process(Leaf):
    """A linear Gaussian process in continuous time, and the leaf that observes it.

    A new process declares its parameters with `parameter`, names its states, and defines `initial`
    and `transition` in plain NumPy. Parameters may arrive as arrays that broadcast with the time
    steps, so use `numpy.where` and not ``if`` on them. Derivatives are computed
    automatically.

    Parameters
    ----------
    family : Family, optional
    name : str, optional
        The prefix of the parameters' names; by default the class name in lower case.
    on_output : int, optional
        In a model with several outputs, the index of the output to add to. By default the leaf is
        copied for each output.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.observed) != len(self.state_names):
            raise ValueError(
                f"{type(self).__name__}.observed needs a weight for each of state_names."
            )

    @property
    def state_names(self) -> tuple[str, ...]:
        """A name for each state."""
        return ("value",)

    @property
    def observed(self) -> tuple[float, ...]:
        """The weight of each state in the signal: by default 1 for the first and 0 for others."""
        return (1.0,) + (0.0,) * (len(self.state_names) - 1)

    @property
    def process(self) -> Self:
        """The process itself."""
        return self

    def initial(self) -> Law:
        """Return the distribution of the state at the first observed time."""
        raise NotImplementedError

    def transition(self, gaps: Array) -> Transition:
        """Return the transition of the state over each time step in ``gaps``."""
        raise NotImplementedError

    def reverse_transition(self, time_steps: Array) -> Transition:
        """Return the backward transition, for times before the data. Requires stationarity."""
        reversed_transition = reverse_stationary_transition(
            self.initial(), self.transition(time_steps)
        )
        if reversed_transition is None:
            raise ValueError(
                f"{type(self).__name__} does not start in a stationary distribution, so it has no "
                "values before the first observation. Use later times, or omit its initial values."
            )
        return reversed_transition


class Constant(Process):
    """A constant level: x ~ N(initial_mean, initial_sd²).

    Parameters
    ----------
    initial_mean, initial_sd : float or prior, optional
        In the units of the signal. If omitted, they are set from the data and are diffuse.
    """

    initial_mean: Value = parameter("initial_level")
    initial_sd: Value = parameter("initial_sd")
    carries_level: ClassVar[bool] = True

    def initial(self) -> Law:
        return Law([self.initial_mean], [[self.initial_sd**2]])

    def transition(self, gaps: Array) -> Transition:
        return Transition([[1.0]], [[0.0]], [0.0])


class Brownian(Process):
    """A random walk: dx = drift dt + sigma dW.

    Parameters
    ----------
    sigma : float or prior, optional
        Signal per √time (per √day with datetimes).
    drift : float, prior or "estimated", default 0
        Signal per unit of time.
    initial_mean, initial_sd : float or prior, optional
        If omitted, they are set from the data and are diffuse.
    """

    sigma: Value = parameter("diffusion")
    drift: Value = parameter("slope", 0.0)
    initial_mean: Value = parameter("initial_level")
    initial_sd: Value = parameter("initial_sd")
    carries_level: ClassVar[bool] = True

    def initial(self) -> Law:
        return Law([self.initial_mean], [[self.initial_sd**2]])

    def transition(self, gaps: Array) -> Transition:
        return Transition([[1.0]], [[self.sigma**2 * gaps]], [self.drift * gaps])

    def reverse_transition(self, time_steps: Array) -> Transition:
        return self.transition(time_steps)._replace(offset=[-self.drift * time_steps])


class OU(Process):
    """An Ornstein-Uhlenbeck process, with covariance sd² exp(-|lag| / timescale).

    Parameters
    ----------
    sd : float or prior, optional
        The stationary sd, in the units of the signal.
    timescale : float, duration or prior, optional
    mean : float, prior or "estimated", optional
        The long-run mean. If omitted, it is 0, and another leaf carries the level of the data.
    initial_mean, initial_sd : float or prior, optional
        If omitted, they are ``mean`` and ``sd``: the process starts stationary.
    """

    sd: Value = parameter("sd")
    timescale: Value = parameter("timescale")
    mean: Value = parameter("level", optional=True)
    initial_mean: Value = parameter("initial_level", optional=True)
    initial_sd: Value = parameter("initial_sd", optional=True)

    @property
    def can_absorb_level(self) -> bool:  # type: ignore[override]
        return self.mean is not None

    def initial(self) -> Law:
        mean = next(value for value in (self.initial_mean, self.mean, 0.0) if value is not None)
        return Law([mean], [[(self.sd if self.initial_sd is None else self.initial_sd) ** 2]])

    def transition(self, gaps: Array) -> Transition:
        change = compute_decay_minus_one(gaps, self.timescale)
        decay = 1 + change
        offset = 0.0 if self.mean is None else -self.mean * change
        return Transition([[decay]], [[(1 + decay) * change * -(self.sd**2)]], [offset])


class Trend(Process):
    """A level x with a slope v: dx = v dt + sigma dW₁ and dv = -v / timescale dt + slope_sigma dW₂.

    Parameters
    ----------
    sigma : float or prior, optional
        Signal per √time. Zero gives a smooth trend.
    slope_sigma : float or prior, optional
        Signal per time^1.5.
    timescale : float, duration or prior, optional
        The decay time of the slope; ``inf`` is undamped.
    initial_mean, initial_sd, initial_slope_sd : float or prior, optional
        If omitted, they are set from the data and are diffuse.
    initial_slope : float or prior, default 0
        Signal per unit of time.
    """

    sigma: Value = parameter("diffusion")
    slope_sigma: Value = parameter("slope_diffusion")
    timescale: Value = parameter("damping")
    initial_mean: Value = parameter("initial_level")
    initial_sd: Value = parameter("initial_sd")
    initial_slope: Value = parameter("slope", 0.0)
    initial_slope_sd: Value = parameter("initial_slope_sd")
    carries_level: ClassVar[bool] = True

    @property
    def state_names(self) -> tuple[str, ...]:
        return "level", "slope"

    def initial(self) -> Law:
        covariance = [[self.initial_sd**2, 0.0], [0.0, self.initial_slope_sd**2]]
        return Law([self.initial_mean, self.initial_slope], covariance)

    def transition(self, gaps: Array) -> Transition:
        x = np.maximum(gaps / self.timescale, 1e-100)
        decayed_fraction = -compute_decay_minus_one(x, 1.0)
        slope_gain = gaps * (decayed_fraction / x)
        # The slope's contribution to the level's variance cancels for small x, so use its Taylor
        # series.
        clipped_x = np.minimum(x, 0.04)
        series: Any = 127 / 181440
        for coefficient in (1 / 320, 31 / 2520, 1 / 24, 7 / 60, 1 / 4, 1 / 3):
            series = coefficient - clipped_x * series
        variance_factor = np.where(
            x < 0.04, series, (x - decayed_fraction * (1 + decayed_fraction / 2)) / (x * x * x)
        )
        slope_rate = self.slope_sigma**2
        level_variance = gaps * (self.sigma**2 + slope_rate * gaps * gaps * variance_factor)
        cross_covariance = slope_rate / 2 * slope_gain * slope_gain
        slope_variance = slope_rate * slope_gain * (1 - decayed_fraction / 2)
        return Transition(
            [[1.0, slope_gain], [0.0, 1 - decayed_fraction]],
            [[level_variance, cross_covariance], [cross_covariance, slope_variance]],
            [0.0, 0.0],
        )

    def reverse_transition(self, time_steps: Array) -> Transition:
        (
            ((_, slope_gain), slope_row),
            ((level_variance, cross_covariance), (_, slope_variance)),
            offset,
        ) = self.transition(time_steps)
        return Transition(
            [[1.0, -slope_gain], slope_row],
            [[level_variance, -cross_covariance], [-cross_covariance, slope_variance]],
            offset,
        )


class Matern(Process):
    """A smooth stationary Matérn process, which is differentiable floor(``order``) times.

    With x = √(2 order) |lag| / timescale, the covariance is sd² (1 + x) exp(-x) for order 1.5 and
    sd² (1 + x + x²/3) exp(-x) for order 2.5.

    Parameters
    ----------
    order : {1.5, 2.5}
    sd : float or prior, optional
        In the units of the signal.
    timescale : float, duration or prior, optional
        The length scale of the Matérn kernel.
    """

    order: float = 1.5
    sd: Value = parameter("sd")
    timescale: Value = parameter("timescale")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order not in (1.5, 2.5):
            raise ValueError(f"Matern order is 1.5 or 2.5, not {self.order!r}. For 0.5 use OU().")

    def _get_explicit_arguments(self) -> dict[str, Any]:
        return {"order": self.order, **super()._get_explicit_arguments()}

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("value", "slope", "curvature")[: int(self.order + 0.5)]

    @property
    def _rate(self) -> Any:
        return math.sqrt(2 * self.order) / np.minimum(self.timescale, 1e60)

    def _convert_to_time_units(self, matrix: Any, factor: Any, sign: int) -> list[list[Any]]:
        """Scale entry (i, j) by ``factor`` × rate^(i + sign × j), from x to time derivatives."""
        rate = self._rate
        return [
            [entry * (factor * rate ** (i + sign * j)) for j, entry in enumerate(row)]
            for i, row in enumerate(matrix)
        ]

    def initial(self) -> Law:
        unit_covariance = (
            [[1, 0], [0, 1]]
            if self.order == 1.5
            else [[1, 0, -1 / 3], [0, 1 / 3, 0], [-1 / 3, 0, 1]]
        )
        return Law(
            [0.0] * len(unit_covariance),
            self._convert_to_time_units(unit_covariance, self.sd**2, 1),
        )

    def transition(self, gaps: Array) -> Transition:
        x = np.minimum(gaps * self._rate, 1e3)
        decay = np.exp(-x)
        decay_squared = decay * decay
        x_decay = x * decay
        tail = compute_poisson_tail(int(2 * self.order), 2 * x, decay_squared)
        if self.order == 1.5:
            matrix = [[decay + x_decay, x_decay], [-x_decay, decay - x_decay]]
            cross_covariance = 2 * x_decay * x_decay
            noise = [[tail, cross_covariance], [cross_covariance, tail + 4 * x * decay_squared]]
        else:
            # The impulse response and its first two derivatives.
            response = x * x_decay / 2
            response_d1 = x_decay - response
            response_d2 = decay - 2 * x_decay + response
            matrix = [
                [decay + x_decay + response, x_decay + 2 * response, response],
                [-response, decay + x_decay - 2 * response, response_d1],
                [-response_d1, 2 * response - 3 * x_decay, response_d2],
            ]
            q11 = (tail + 8 * x_decay * response * (4 - x) / 3) / 3
            q01 = 8 / 3 * response**2
            q02 = 16 / 3 * response * response_d1 - q11
            q12 = 8 / 3 * response_d1**2
            q22 = tail + 16 / 3 * x * decay_squared * (1 - x + x * x)
            noise = [[tail, q01, q02], [q01, q11, q12], [q02, q12, q22]]
        return Transition(
            self._convert_to_time_units(matrix, 1.0, -1),
            self._convert_to_time_units(noise, self.sd**2, 1),
            [0.0] * len(noise),
        )


class Cycle(Process):
    """A stochastic cycle, with covariance sd² exp(-|lag| / timescale) cos(2π lag / period).

    Parameters
    ----------
    period : float, duration or prior, optional
        If omitted, it is estimated, starting from the peaks of the periodogram.
    sd : float or prior, optional
        In the units of the signal.
    timescale : float, duration or prior, optional
        The correlation time of the phase and amplitude.
    """

    period: Value = parameter("period")
    sd: Value = parameter("sd")
    timescale: Value = parameter("timescale")

    @property
    def state_names(self) -> tuple[str, ...]:
        return "value", "quadrature"

    def initial(self) -> Law:
        return Law([0.0, 0.0], [[self.sd**2, 0.0], [0.0, self.sd**2]])

    def transition(self, gaps: Array) -> Transition:
        change = compute_decay_minus_one(gaps, self.timescale)
        angle = gaps * (2 * math.pi / self.period)
        cos = (1 + change) * np.cos(angle)
        sin = (1 + change) * np.sin(angle)
        noise = -(self.sd**2) * change * (2 + change)
        return Transition([[cos, sin], [-sin, cos]], [[noise, 0.0], [0.0, noise]], [0.0, 0.0])
