"""Continuous-time state space models that compose with ``+``."""

from . import datasets
from .api.backtest import backtest
from .api.control import control
from .api.evaluate import filter, loglik, simulate  # noqa: A004
from .api.fit import fit
from .api.sample import sample
from .api.suggest import suggest
from .data.observation_inputs import Inputs
from .data.panel import Panel
from .inference.options import Extended, Kalman, Laplace, MovingHorizon, Particle, Unscented
from .io.load import load
from .model.alternatives import Alternatives
from .model.base import Model
from .model.components.basis import Basis
from .model.components.calendar_effects import Calendar, Holidays
from .model.components.gain import Gain
from .model.components.jumps import Jumps
from .model.components.linear_systems import AR, LinearRecurrence, LinearSDE
from .model.components.neighbours import Neighbours
from .model.components.nonlinear_systems import SDE, Recurrence
from .model.components.processes import OU, Brownian, Constant, Cycle, Matern, Process, Trend
from .model.components.regression import Regression, Seasonal
from .model.components.shared import Shared
from .model.components.spline import Spline
from .model.components.volatility import Volatility
from .model.distributions import Law, Transition
from .model.durations import Days
from .model.families.base import Family
from .model.families.continuous import Beta, Gamma, StochasticVolatility, StudentT
from .model.families.counts import (
    Bernoulli,
    Binomial,
    Events,
    NegativeBinomial,
    Poisson,
    ZeroInflatedPoisson,
)
from .model.families.gaussian import Gaussian, LogNormal, OverIntervals
from .model.families.links import BentLog, Link
from .model.families.power import Power
from .model.features import EWMA, Feature, Lag, Log
from .model.parameter_space import ParameterSpace
from .model.params import Params, State
from .model.record import parameter
from .results.backtest import Backtest
from .results.filtered import Filtered
from .results.fit import Fit
from .results.panel import PanelResult
from .results.panel_stream import PanelStream
from .results.posterior import Posterior
from .results.stream import Stream

__all__ = [
    "AR",
    "EWMA",
    "OU",
    "SDE",
    "Alternatives",
    "Backtest",
    "Basis",
    "BentLog",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Brownian",
    "Calendar",
    "Constant",
    "Cycle",
    "Days",
    "Events",
    "Extended",
    "Family",
    "Feature",
    "Filtered",
    "Fit",
    "Gain",
    "Gamma",
    "Gaussian",
    "Holidays",
    "Inputs",
    "Jumps",
    "Kalman",
    "Lag",
    "Laplace",
    "Law",
    "LinearRecurrence",
    "LinearSDE",
    "Link",
    "Log",
    "LogNormal",
    "Matern",
    "Model",
    "MovingHorizon",
    "NegativeBinomial",
    "Neighbours",
    "OverIntervals",
    "Panel",
    "PanelResult",
    "PanelStream",
    "ParameterSpace",
    "Params",
    "Particle",
    "Poisson",
    "Posterior",
    "Power",
    "Process",
    "Recurrence",
    "Regression",
    "Seasonal",
    "Shared",
    "Spline",
    "State",
    "StochasticVolatility",
    "Stream",
    "StudentT",
    "Transition",
    "Trend",
    "Unscented",
    "Volatility",
    "ZeroInflatedPoisson",
    "backtest",
    "control",
    "datasets",
    "filter",
    "fit",
    "load",
    "loglik",
    "parameter",
    "sample",
    "simulate",
    "suggest",
]
__version__ = "0.2.0"
