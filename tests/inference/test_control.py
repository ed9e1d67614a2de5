import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, signal

import composable_ssm as cs

DRIFT = np.array([[0, 1, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1], [0, 0, 21.6, 0]])
INPUT = np.array([[0.0], [1], [0], [-2]])
START = np.array([0, 0, 0.1, 0])
TIMES = np.arange(200) * 0.05


def fit_at_start(model, output_count, input_names):
    y = np.zeros((1, output_count))
    return cs.fit(model, y, t=[0.0], X={name: [0.0] for name in input_names})


def test_unstable_plan_has_riccati_cost():
    model = cs.LinearSDE(
        DRIFT, INPUT, 0.01, np.eye(4), initial_mean=START, initial_cov=0, family=cs.Gaussian(0.1)
    )
    transition, effect, *_ = signal.cont2discrete((DRIFT, INPUT, np.eye(4), 0 * INPUT), 0.05)
    riccati = linalg.solve_discrete_are(transition, effect, np.eye(4), np.eye(1))
    fit = fit_at_start(model, 4, ["force"])
    plan = cs.control(fit, 0.0, TIMES, input_cost=1, final_cost=riccati)
    assert plan.cost == pytest.approx(START @ riccati @ START, 1e-8)

    bounded = cs.control(fit, 0.0, TIMES, input_cost=1, final_cost=riccati, bounds=(-1.5, 1.5))
    states = bounded.states.to_numpy()
    inputs = bounded.inputs.to_numpy()
    assert np.abs(inputs).max() == pytest.approx(1.5)
    assert_allclose(states[1:], states[:-1] @ transition.T + inputs[:-1] @ effect.T, atol=1e-10)
    assert plan.cost < bounded.cost < 1.5 * plan.cost


@pytest.mark.parametrize("input_cost", [0.0, 1e-8, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_bounded_plan_matches_dense_least_squares(seed, input_cost):
    rng = np.random.default_rng(seed)
    transition = rng.normal(size=(3, 3))
    transition *= 1.15 / np.abs(np.linalg.eigvals(transition)).max()
    effect = rng.normal(size=(3, 2))
    output = rng.normal(size=(2, 3))
    start = rng.normal(size=3)
    model = cs.LinearRecurrence(
        transition, effect, 0.1, output, None, start, 0, 1, family=cs.Gaussian(1.0)
    )
    fit = fit_at_start(model, 2, "ab")
    plan = cs.control(fit, [1, 2], range(20), input_cost=input_cost, bounds=(-0.3, 0.3))

    system = transition, effect, output, np.zeros((2, 2)), 1
    free = signal.dlsim(system, np.zeros((20, 2)), x0=start)[1] - [1, 2]
    responses = [signal.dlsim(system, unit.reshape(20, 2))[1].ravel() for unit in np.eye(40)]
    matrix = np.vstack([np.transpose(responses), input_cost**0.5 * np.eye(40)])
    target = np.r_[-free.ravel(), np.zeros(40)]
    expected = optimize.lsq_linear(matrix, target, (-0.3, 0.3), "bvls", 1e-14, max_iter=1000)
    assert plan.cost == pytest.approx(2 * expected.cost, 1e-6)


def compute_pendulum_drift(x, u):
    return np.array([x[1], 20 * np.sin(x[0]) + u[0]])


def test_inverted_pendulum_stays_upright():
    model = cs.SDE(
        compute_pendulum_drift, 0.01, None, [0.3, 0], 0.0, 0.025, family=cs.Gaussian(1.0)
    )
    plan = cs.control(fit_at_start(model, 2, ["torque"]), 0.0, TIMES, bounds=(-8, 8))
    assert plan.inputs["torque"].iloc[0] == pytest.approx(-8)
    assert plan.states["x0"].abs().max() == pytest.approx(0.3)
    assert_allclose(plan.states.iloc[-1], 0, atol=1e-3)


def test_plan_includes_other_leaves_and_offsets():
    system = cs.LinearSDE(-1.0, 1.0, 0.1, 1.0, 0.5, 0.0, 1.0, 2.0, 3.0, inputs="u")
    model = system + cs.Regression("z", cs.Constant(1.0, 1.0)) + cs.Brownian(0.1, 0.2, 0.0, 1.0)
    X = pd.DataFrame({"u": np.sin(np.arange(20.0)), "z": np.cos(np.arange(20.0))}, np.arange(20.0))
    fit = cs.fit(model.with_family(cs.Gaussian(0.1)), X["z"].iloc[:10] + 4, X=X)
    plan = cs.control(fit, 7.0, X.index[11:], input_cost=1e-9, X=X[["z"]])
    assert_allclose(plan.outputs, 7.0, 1e-4)
    assert_allclose(fit.predict(X.index[11:], X=plan.inputs.join(X["z"]))["mean"], 7.0, 1e-4)
