"""The values of ``method=``."""

from typing import Any

import numpy as np

from .._limits import validate_integer
from ..model.record import ParameterRecord, validate_choice
from .particle.resampling import RESAMPLERS


class Method(ParameterRecord):
    """An algorithm that integrates out the states. If omitted, the best valid one is selected."""


class Kalman(Method):
    """The Kalman filter and smoother: exact for linear models of Gaussian or LogNormal data."""


class Laplace(Method):
    """A Gaussian approximation at the mode of the signal, with no correction.

    It is the fastest method for non-Gaussian families, and accurate unless counts are very small.
    The default method starts from this approximation and corrects it.
    """


class Particle(Method):
    """A particle filter, whose likelihood estimate is unbiased.

    Parameters
    ----------
    n : int, optional
        Number of particles. By default 64 when guided by all the data and 1000 otherwise. In
        `sample`, a pilot run chooses it.
    proposal : {"guided", "bootstrap"}
        Guided particles are drawn from a Gaussian approximation given all the data or, in `filter`
        and in streams, given the current observation. Bootstrap particles are drawn from the prior.
    resampling : {"systematic", "stratified", "residual", "multinomial"}
        The scheme used whenever the effective sample size falls below half of ``n``.
    """

    n: int | None = None
    proposal: str = "guided"
    resampling: str = "systematic"

    def __post_init__(self) -> None:
        if self.n is not None:
            self._set_fields(n=validate_integer(self.n, "Particle n", 2))
        validate_choice([self.proposal], ("guided", "bootstrap"), "There is no proposal")
        validate_choice([self.resampling], RESAMPLERS, "There is no resampling")


class Extended(Method):
    """The extended Kalman filter and smoother: each step is linearized at the current mean."""


class Unscented(Method):
    """The unscented filter and smoother, the default for nonlinear leaves.

    Each step is linearized by regression on 2 × states + 1 sigma points, and the residual
    covariance is added to the noise.
    """


class MovingHorizon(Method):
    """A filter for Gaussian observations whose most recent states must lie within bounds.

    Parameters
    ----------
    window : int
        The number of timestamps whose states are estimated jointly.
    lower, upper : number, sequence or mapping, optional
        One bound for all states, one per state in the order of `Fit.states`, or bounds by name.
    """

    window: int = 10
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        self._set_fields(window=validate_integer(self.window, "MovingHorizon window"))
        for name in ("lower", "upper"):
            if isinstance(limits := self.get_argument(name), list | np.ndarray):
                self._set_fields(**{name: tuple(limits)})
