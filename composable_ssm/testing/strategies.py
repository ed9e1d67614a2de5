"""Hypothesis strategies for models and their data. Each also accepts user-defined components."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from hypothesis import strategies as st

from .._types import Array
from ..api.evaluate import simulate
from ..data.panel import Panel
from ..model.alternatives import Alternatives
from ..model.base import Model
from ..model.components.calendar_effects import Calendar, Holidays
from ..model.components.jumps import Jumps
from ..model.components.linear_systems import LinearSDE
from ..model.components.processes import OU, Brownian, Constant, Cycle, Matern, Process, Trend
from ..model.components.regression import Regression, Seasonal
from ..model.components.shared import Shared
from ..model.components.volatility import Volatility
from ..model.durations import Days
from ..model.families.base import Family
from ..model.families.continuous import Beta, Gamma, StochasticVolatility, StudentT
from ..model.families.counts import (
    Bernoulli,
    Binomial,
    NegativeBinomial,
    Poisson,
    ZeroInflatedPoisson,
)
from ..model.families.gaussian import Gaussian, LogNormal
from ..model.families.power import Power
from ..model.leaf import Leaf
from ..model.parameter_roles import ROLES, Role
from ..model.params import Params

PROCESSES = (Constant(), Brownian(drift=None), OU(), Trend(), Matern(1.5), Matern(2.5), Cycle())
FAMILIES = (
    Gaussian(),
    Gaussian(bounds=(-1, 2)),
    LogNormal(),
    Power(0.5),
    StudentT(),
    Gamma(),
    Beta(),
    StochasticVolatility(),
    Poisson(),
    NegativeBinomial(),
    ZeroInflatedPoisson(),
    Bernoulli(),
    Binomial(),
)
_ZONES = None, "UTC", "Europe/London", "America/St_Johns"


class Case(NamedTuple):
    """A bound model, observations simulated from it, and the keyword arguments to fit them."""

    model: Model
    y: pd.Series
    inputs: dict[str, Any]


def _make_value_strategy(role: Role) -> st.SearchStrategy[float]:
    return st.integers(-150, 150).map(
        lambda percent: float((role.prior_interval or role.interval).constrain(percent / 100))
    )


@st.composite
def leaves(draw: st.DrawFn, processes: Sequence[Process] = PROCESSES) -> Leaf:
    """Draw an unbound leaf for numeric time: one of ``processes``, alone or under `Seasonal`."""
    process = draw(st.sampled_from(processes))
    if draw(st.integers(0, 3)):
        return process
    return Seasonal(draw(st.integers(10, 90)) / 9, draw(st.integers(1, 3)), process)


@st.composite
def parameters(draw: st.DrawFn, model: Model) -> Params:
    """Draw values near 1 for every unbound parameter of ``model``."""
    values = {
        name: draw(_make_value_strategy(role))
        for name, (v, role) in model._parameters.items()
        if v is None
    }
    return model(values).parameters


@st.composite
def models(
    draw: st.DrawFn,
    processes: Sequence[Process] = PROCESSES,
    max_leaves: int = 4,
    *,
    bound: bool = True,
) -> Model:
    """Draw a Gaussian model of up to ``max_leaves`` leaves, bracketed at random."""
    operands: list[Model] = list(draw(st.lists(leaves(processes), min_size=1, max_size=max_leaves)))
    while len(operands) > 1:
        index = draw(st.integers(0, len(operands) - 2))
        operands[index : index + 2] = [operands[index] + operands[index + 1]]
    return operands[0](draw(parameters(operands[0]))) if bound else operands[0]


def times(
    min_size: int = 2, max_size: int = 25, longest_gap: float = 20.0
) -> st.SearchStrategy[Array]:
    """Draw nondecreasing, irregular times with ties and both tiny and long time steps."""
    typical_steps = st.integers(1, 2000).map(lambda count: count / 1000)
    time_steps = st.one_of(
        typical_steps, typical_steps, st.sampled_from([0.0, 1e-9, 1.0, longest_gap])
    )
    return st.lists(time_steps, min_size=min_size, max_size=max_size).map(np.cumsum)


def datetimes(min_size: int = 2, max_size: int = 25) -> st.SearchStrategy[pd.DatetimeIndex]:
    """Draw `times` as naive or zoned datetimes that may cross a daylight saving transition."""

    def to_datetimes(days: Array, zone: str | None) -> pd.DatetimeIndex:
        return pd.Timestamp("2021-03-12", tz=zone) + pd.to_timedelta(np.rint(days * 86400), "s")

    return st.builds(to_datetimes, times(min_size, max_size), st.sampled_from(_ZONES))


@st.composite
def families(draw: st.DrawFn, among: Sequence[Family] = FAMILIES) -> Family:
    """Draw a bound family."""
    family = draw(st.sampled_from(among))
    # Keep precisions and degrees of freedom away from values at which draws overflow.
    shift = {ROLES["precision"]: 4.0, ROLES["df"]: 2.0}
    roles = {name: family.roles[name] for name, value in family.values.items() if value is None}
    return family.bind(
        {n: draw(_make_value_strategy(role)) + shift.get(role, 0.0) for n, role in roles.items()}
    )


@st.composite
def systems(draw: st.DrawFn, max_states: int = 3) -> Model:
    """Draw a bound, stable `LinearSDE` with one output."""
    state_count = draw(st.integers(1, max_states))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    rotation, noise = rng.normal(size=(2, state_count, state_count))
    return LinearSDE(
        drift=rotation - rotation.T - np.eye(state_count),
        noise=noise,
        output=rng.normal(size=(1, state_count)),
        initial_mean=np.zeros(state_count),
        initial_cov=np.eye(state_count),
    )


@st.composite
def alternatives(draw: st.DrawFn, processes: Sequence[Process] = PROCESSES) -> Model:
    """Draw ``a | b`` of up to three bound Gaussian models."""
    return Alternatives.from_models(draw(st.lists(models(processes, 2), min_size=1, max_size=3)))


def _convert_to_days(model: Model) -> Model:
    """Convert the durations of a bound model from numeric time to `Days`."""
    dated_leaves = [
        leaf._replace(period=Days(leaf.period)) if isinstance(leaf, Seasonal) else leaf
        for leaf in model.leaves
    ]
    durations = {n: Days(v) for n, (v, role) in model._parameters.items() if role.is_duration}
    return model.replace_leaves(dated_leaves)(durations)


def rescale_model(model: Model, y: float, time: float = 1.0) -> Model:
    """Rescale a numeric-time model's parameters for units multiplied by ``y`` and ``time``."""
    values = {
        name: value * (1.0 if role.is_volatility else y**role.signal_power) * time**role.time_power
        for name, (value, role) in model._parameters.items()
        if isinstance(value, float)
    }
    scaled_model = model(values)
    return scaled_model.replace_leaves(
        leaf._replace(period=leaf.period * time) if isinstance(leaf, Seasonal) else leaf
        for leaf in scaled_model.leaves
    )


@st.composite
def cases(
    draw: st.DrawFn,
    processes: Sequence[Process] = PROCESSES,
    among: Sequence[Family] = FAMILIES,
    *,
    scales: bool = True,
) -> Case:
    """Draw a bound model of any leaves and family, with simulated observations.

    Times are numbers or dates, some observations are missing, and Gaussian units may be 1e±9.
    With ``scales``, the model may have `Jumps` or `Volatility`.
    """
    model = draw(models(processes, 2, bound=False))
    family = draw(families(among))
    is_dated = draw(st.booleans())
    inputs = dict[str, Any]()
    at = draw(datetimes(6, 14) if is_dated else times(6, 14, 3.0))
    extras: list[Leaf] = [Regression("x"), Regression("x", OU()), Constant()]
    extras += (
        [Jumps(0.1, 1.0, width="1D" if is_dated else 1.0), Volatility(OU(0.3))]
        if scales and family.has_additive_noise
        else []
    )
    extras += [Calendar("weekend", process=Constant(), width="1D")] if is_dated else []
    extras += [Holidays("IE", process=Constant(), width="1D", named=())] if is_dated else []
    model = (model + draw(st.sampled_from(extras))).with_family(family)
    model = model(draw(parameters(model)))
    if model.columns_read:
        inputs["X"] = {"x": np.cos(np.arange(len(at)) ** 2)}
    if "trials" in family.accepts:
        inputs["trials"] = 5.0
    if type(family) is Gaussian and family.is_normal:
        model = rescale_model(model, draw(st.sampled_from([1.0, 1e-9, 1e9])))
    elif not family.is_location_family:  # a high-variance signal would overflow through the link
        model = rescale_model(model, 0.02).with_family(family)
    model = _convert_to_days(model) if is_dated else model
    y = simulate(model, at, seed=draw(st.integers(0, 99)), **inputs)["y"]
    missing = draw(st.sets(st.integers(1, len(at) - 2), max_size=2))
    return Case(model, y.mask(np.isin(np.arange(len(y)), list(missing))), inputs)


@st.composite
def panels(draw: st.DrawFn, processes: Sequence[Process] = PROCESSES) -> tuple[Model, Panel]:
    """Draw a bound Gaussian model, perhaps with `Shared`, and a panel keyed by group and name."""
    model = draw(models(processes, 2))
    at = draw(times(4, 10, 3.0))
    keys = [(f"g{i % 2}", i) for i in range(draw(st.integers(2, 5)))]
    series_by_key = {
        key: simulate(model, at[: len(at) - key[1] % 2], seed=key[1])["y"] for key in keys
    }
    frame = pd.concat(series_by_key, names=["group", "name", "time"]).reset_index()
    if draw(st.booleans()):
        shared = OU(
            draw(_make_value_strategy(ROLES["sd"])), draw(_make_value_strategy(ROLES["timescale"]))
        )
        model += Shared(shared, draw(st.sampled_from([None, "group"])), "equal")
    return model, Panel(frame, "time", "y", ["group", "name"], ties="repeats", ended=False)
