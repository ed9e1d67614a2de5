"""Property checks of the model algebra and the public API, for inputs drawn from the strategies."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

from .._types import Array
from ..api.evaluate import loglik, simulate
from ..api.fit import fit
from ..data.panel import Panel
from ..inference.options import Method
from ..io.load import load
from ..model.base import Model
from ..model.components.processes import Brownian, Constant, Process
from ..model.components.regression import Seasonal
from ..model.durations import Days
from ..model.parameter_space import ParameterSpace
from ..model.params import Params
from ..model.registry import COMPONENT_CLASSES
from ..model.tree import build_tree_like, sum_leaves
from .strategies import Case, rescale_model


def assert_predictions_close(
    actual: Any, expected: Any, message: str, tolerance: float = 1e-6
) -> None:
    """Assert that two predictions agree within ``tolerance``, relative to the largest value."""
    actual, expected = (np.asarray(table, float) for table in (actual, expected))
    magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    assert_allclose(actual, expected, tolerance, tolerance * magnitude, err_msg=message)


def check_associative(a: Model, b: Model, c: Model, at: Array) -> None:
    """Check that ``+`` is exactly associative for bound models, at the times ``at``."""
    left = (a + b) + c
    right = a + (b + c)
    assert left == right, "bracketing changed equality"
    assert hash(left) == hash(right), "bracketing changed the hash"
    left_simulation = simulate(left, at, seed=0)
    right_simulation = simulate(right, at, seed=0)
    assert_array_equal(left_simulation, right_simulation, "bracketing changed a seeded simulation")
    assert loglik(left, left_simulation["y"]) == loglik(right, left_simulation["y"]), (
        "bracketing changed the likelihood"
    )


def check_binding(a: Model, b: Model, p: Params, q: Params) -> None:
    """Check that binding commutes with ``+``."""
    assert (a + b)(p + q) == a(p) + b(q), "(a + b)(p + q) is not a(p) + b(q)"


def check_flattening(model: Model, params: Params) -> None:
    """Check that a model round-trips through its leaves, names and unconstrained vector."""
    bound = model(params)
    space = ParameterSpace(model)
    assert sum_leaves(bound.leaves) == build_tree_like(bound, bound.leaves) == bound, (
        "leaves do not rebuild it"
    )
    by_name = model(dict(params)).parameters
    assert dict(by_name) == dict(bound.parameters), "binding by name differs from binding by order"
    vector = space.to_vector(params)
    round_trip = space.to_vector(space.from_vector(vector))
    assert_allclose(
        round_trip, vector, 1e-9, 1e-12, err_msg="the unconstrained vector does not round-trip"
    )


def check_alternatives(a: Model, b: Model, c: Model, at: Array) -> None:
    """Check the algebraic identities of ``|`` on bound models, by equality and by predictions."""
    y = simulate(a.members[0], at, seed=0)["y"]
    identities = {
        "| is not associative": ((a | b) | c, a | (b | c)),
        "| is not commutative": (a | b, b | a),
        "| is not idempotent": (a | a, a),
        "+ does not distribute over |": ((a | b) + c, (a + c) | (b + c)),
    }
    for message, (left, right) in identities.items():
        assert left == right, message
        assert hash(left) == hash(right), message
        assert_predictions_close(
            fit(left, y).predict(at + 1), fit(right, y).predict(at + 1), message
        )
    mixture = fit(a | b, y)
    means = [candidate.predict(at + 1)["mean"] for candidate in mixture.members]
    message = "an average's mean is not that of its members"
    assert_predictions_close(
        mixture.predict(at + 1)["mean"], mixture.weights.to_numpy() @ means, message
    )


def check_process_sum(a: Process, b: Process, at: Array) -> None:
    """Check that ``process=`` distributes over ``+``, for bound processes."""
    noise = {"observation.sd": 0.5}
    combined = Seasonal(3.0, 2, a + b)(noise)  # type: ignore[arg-type]
    separate = (Seasonal(3.0, 2, a) + Seasonal(3.0, 2, b))(noise)
    y = simulate(separate, at, seed=0)["y"]
    assert_predictions_close(
        loglik(combined, y), loglik(separate, y), "process= does not distribute over +"
    )


def slice_inputs(inputs: Mapping[str, Any], rows: Array) -> dict[str, Any]:
    """Return ``inputs`` with the covariates restricted to ``rows``."""
    return {**inputs, "X": {"x": inputs["X"]["x"][rows]}} if "X" in inputs else dict(inputs)


def _predict_signal(
    model: Model, y: pd.Series, case: Case, method: Method | None, **inputs: Any
) -> Any:
    """Fit ``model`` to ``y`` and predict the signal at the times of ``case``."""
    covariates = {name: value for name, value in case.inputs.items() if name == "X"}
    return fit(model, y, method=method, **inputs).predict(case.y.index, kind="signal", **covariates)


def check_invariance(case: Case, method: Method | None = None, tolerance: float = 1e-5) -> None:
    """Check that the signal is invariant to equivalent forms of the model and the data.

    That covers the order of leaves and rows, a zero leaf, NaN rows, the origin of time, and two
    `Brownian` leaves in place of one.
    """
    model, y, inputs = case
    rows = np.arange(len(case.y))
    leaves_without_family = [leaf._replace(family=None) for leaf in model.leaves]
    expected = _predict_signal(model, y, case, method, **inputs)
    signal_scale = float(y.std()) * model.family.is_location_family or 0.1

    def assert_same_signal(
        message: str, variant: Model, observations: pd.Series = y, **overrides: Any
    ) -> None:
        assert_predictions_close(
            _predict_signal(variant, observations, case, method, **inputs | overrides),
            expected,
            message,
            tolerance,
        )

    assert_same_signal(
        "the order of leaves matters",
        sum_leaves(leaves_without_family[::-1]).with_family(model.family),
    )
    assert_same_signal("a zero leaf matters", model + Constant(0.0, 0.0))
    # Keep tied observations in order: an approximate filter may depend on it.
    time_codes = pd.factorize(y.index)[0]
    order = np.argsort(np.random.default_rng(0).permutation(len(y))[time_codes], kind="stable")
    assert_same_signal(
        "the order of rows matters", model, y.iloc[order], **slice_inputs(inputs, order)
    )
    padded = pd.concat([y, y.iloc[1::2] * np.nan])
    assert_same_signal(
        "NaN rows matter", model, padded, **slice_inputs(inputs, np.r_[rows, rows[1::2]])
    )
    if not model.needs_local_time:
        time_shift = pd.Timedelta("1000h") if isinstance(y.index, pd.DatetimeIndex) else 64.0
        shifted_case = case._replace(y=y.set_axis(y.index + time_shift))
        assert_predictions_close(
            _predict_signal(model, shifted_case.y, shifted_case, method, **inputs),
            expected,
            "the origin matters",
            tolerance,
        )
    walks = [Brownian(sigma * signal_scale, 0.0, 0.0, 0.0) for sigma in (0.3, 0.4, 0.5)]
    expected = _predict_signal(model + walks[2], y, case, method, **inputs)
    assert_same_signal(
        "two Brownians are not one with their variances added", model + walks[0] + walks[1]
    )


def check_units(model: Model, y: pd.Series, tolerance: float = 2e-3) -> None:
    """Check that a Gaussian model's fit is equivariant to the units of y and of numeric time."""
    future_times = y.index[-1] + np.arange(3.0)
    rescaled_fit = fit(rescale_model(model, 1024.0, 16.0), (1024 * y).set_axis(16 * y.index))
    message = "a fit depends on its units"
    assert_predictions_close(
        rescaled_fit.predict(16 * future_times) / 1024,
        fit(model, y).predict(future_times),
        message,
        tolerance,
    )


def check_components(case: Case, method: Method | None = None) -> None:
    """Check that the components add up to the signal."""
    result = fit(case.model, case.y, method=method, **case.inputs)
    contributions = result.components().xs("mean", axis=1, level=1)
    signal = result.interpolate(kind="signal")
    magnitude = contributions.abs().to_numpy().max()
    assert_allclose(
        contributions.sum(axis=1),
        signal["mean"],
        0,
        1e-8 * magnitude,
        err_msg="components do not add up",
    )


def check_totals(model: Model, panel: Panel) -> None:
    """Check that series add up to their groups, in the mean and in every path."""
    result = fit(model, panel)
    at = panel.times[-1:] + 1
    key = panel.keys.names[0]
    for query in (
        lambda **by: result.predict(at, **by)["mean"],
        lambda **by: result.paths(at, 3, **by),
    ):
        assert_predictions_close(
            query(by=[key]), query().groupby(level=0).sum(), "series do not add up to totals"
        )


def check_periods(model: Model, count: int = 10) -> None:
    """Check that periods add up to longer ones, for a bound model on numeric time."""
    result = fit(model, simulate(model, np.arange(float(count)), seed=0)["y"])
    short, long = (pd.IntervalIndex.from_breaks(np.arange(4.0, 17, k), "left") for k in (2, 6))
    means = result.predict(short, aggregate="sum")["mean"].to_numpy().reshape(2, 3).sum(axis=1)
    assert_predictions_close(
        result.predict(long, aggregate="sum")["mean"], means, "periods do not add up"
    )


def check_saving(case: Case, method: Method | None = None) -> None:
    """Check that a model and its fit round-trip exactly through a file."""
    result = fit(case.model, case.y, method=method, **case.inputs)
    with tempfile.TemporaryDirectory() as directory:
        result.save(Path(directory, "fit"))
        loaded = load(Path(directory, "fit"), type(result))
    assert loaded.model == result.model, "saving changed the model"
    assert_array_equal(loaded.interpolate(), result.interpolate(), "saving changed a prediction")


def check_repr(model: Model) -> None:
    """Check that a model prints as the code that builds it."""
    namespace = {cls.__name__: cls for cls in COMPONENT_CLASSES.values()} | {
        "Days": Days,
        "inf": np.inf,
    }
    assert eval(repr(model), namespace) == model, "eval(repr(model)) is not the model"
