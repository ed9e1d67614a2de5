import types

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import run_grid_smoother
from scipy import stats

import composable_ssm as cs

A = np.array([[0.8, 0.3], [-0.4, 0.7]])
B = np.array([0.0, 1.0])
G = np.array([[0.3, 0.0], [0.1, 0.4]])
INITIAL_STATE = {"initial_mean": [1.0, 0.0], "initial_cov": 1.0, "inputs": "u"}
SEASON = cs.Seasonal(7.0, 1, cs.OU(0.5, 30.0))


def advance_linear_state(x, u):
    return A @ x + B * u[0]


def compute_linear_output(x, u):
    return x[0] - 2 * x[1] + u[0]


@pytest.mark.parametrize("method", [cs.Extended(), cs.Unscented(), cs.MovingHorizon(4)])
def test_linear_functions_give_the_kalman_answer(method, tmp_path):
    noise = cs.Gaussian(0.3)
    t = np.delete(np.arange(30), [5, 6, 17])
    linear = cs.LinearRecurrence(A, B, G, [1, -2], 1.0, **INITIAL_STATE, family=noise) + SEASON
    general = (
        cs.Recurrence(advance_linear_state, G, compute_linear_output, **INITIAL_STATE, family=noise)
        + SEASON
    )
    X = {"u": np.cos(t)}
    y = cs.simulate(linear, t, X=X, seed=0)["y"]
    actual = cs.filter(general, y, method, X=X)
    expected = cs.filter(linear, y, X=X)
    assert_allclose(actual.states, expected.states, atol=1e-7)
    assert_allclose(actual.predictions, expected.predictions, atol=1e-7)
    actual = cs.fit(general, y, method=method, X=X)
    expected = cs.fit(linear, y, X=X)
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-7)
    at = [5, 8, 30, 33]
    later = {"u": [0.0, 0.0, 1.0, 2.0]}
    assert_allclose(actual.predict(at, X=later), expected.predict(at, X=later), atol=1e-7)
    assert_allclose(actual.residuals(), expected.residuals(), atol=1e-7)
    assert_allclose(actual.anomalies(1), expected.anomalies(1), atol=1e-7)
    assert_allclose(
        actual.paths(at, 4000, X=later).std(axis=1), expected.predict(at, X=later)["sd"], 0.05
    )
    actual.stream().save(tmp_path / "stream")
    assert_allclose(
        cs.load(tmp_path / "stream").update(31, 0.5, X={"u": 1.0}),
        expected.stream().update(31, 0.5, X={"u": 1.0}),
        1e-6,
    )
    if method == cs.Extended():
        particles = cs.fit(general, y, method=cs.Particle(4000), X=X)
        assert particles.loglik == pytest.approx(expected.loglik, abs=0.7)
        assert_allclose(particles.predict(at, X=later), expected.predict(at, X=later), atol=0.35)
        plans = [
            cs.control(fit, 2.0, range(30, 36), input_cost=0.1, bounds=(-1, 1))
            for fit in (actual, expected)
        ]
        assert_allclose(plans[0].inputs, plans[1].inputs, atol=1e-4)


def advance_nonlinear_state(x):
    return np.array([x[0] + 0.3 * x[1], 0.9 * x[1] - 0.3 * np.sin(x[0])])


def compute_nonlinear_output(x):
    return np.array([np.sin(x[0]), x[0] * x[1]])


def test_the_extended_filter_is_the_textbook_one():
    start = {"initial_mean": [1.0, 0.5], "initial_cov": 0.1, "family": cs.Gaussian(0.2)}
    model = cs.Recurrence(advance_nonlinear_state, G, compute_nonlinear_output, **start)
    y = cs.simulate(model, range(40), seed=0)["y"]
    mean = np.array([1.0, 0.5])
    covariance = 0.1 * np.eye(2)
    expected = 0.0
    for observation in y.to_numpy():
        jacobian = np.array([[np.cos(mean[0]), 0], mean[::-1]])
        innovation_covariance = jacobian @ covariance @ jacobian.T + 0.04 * np.eye(2)
        expected += stats.multivariate_normal(
            compute_nonlinear_output(mean), innovation_covariance
        ).logpdf(observation)
        gain = covariance @ jacobian.T @ np.linalg.inv(innovation_covariance)
        filtered_mean = mean + gain @ (observation - compute_nonlinear_output(mean))
        jacobian = np.array([[1, 0.3], [-0.3 * np.cos(filtered_mean[0]), 0.9]])
        mean = advance_nonlinear_state(filtered_mean)
        covariance = (
            jacobian @ (covariance - gain @ innovation_covariance @ gain.T) @ jacobian.T + G @ G.T
        )
    assert cs.loglik(model, y, cs.Extended()) == pytest.approx(expected, rel=1e-7)
    states = cs.filter(model, y, cs.Extended()).states
    assert_allclose(states.xs("mean", axis=1, level=1).iloc[-1], filtered_mean, 1e-7)


def negate_state(x):
    return -x


def test_euler_steps_converge_at_first_order():
    def compute_error(step):
        model = cs.SDE(
            negate_state,
            1.0,
            initial_mean=2.0,
            initial_cov=0.0,
            max_step=step,
            family=cs.Gaussian(1.0),
        )
        actual = cs.fit(model, [2.0], t=[0.0]).predict([1.0], kind="signal").iloc[0]
        return np.array([actual["mean"] - 2 / np.e, actual["sd"] ** 2 - (1 - np.exp(-2)) / 2])

    assert_allclose(
        [compute_error(0.02) / compute_error(0.01), compute_error(0.01) / compute_error(0.005)],
        2,
        0.02,
    )


def test_unscented_filter_is_exact_for_a_quadratic_output():
    model = cs.Recurrence(negate_state, 0.0, lambda x: x[0] ** 2, 1.0, 4.0, family=cs.Gaussian(0.1))
    unscented, extended = (
        cs.filter(model, [3.0], method, t=[0]).predictions.iloc[0]
        for method in (cs.Unscented(), cs.Extended())
    )
    assert_allclose([unscented["mean"], unscented["sd"] ** 2], [5, 48.01], 1e-7)
    assert_allclose([extended["mean"], extended["sd"] ** 2], [1, 16.01], 1e-7)


@pytest.mark.parametrize("method", [None, cs.Particle(3000)])
def test_counts_from_a_nonlinear_output_equal_the_grid(method):
    rate = np.exp(-1 / 3)
    model = cs.Recurrence(
        lambda x: rate * x,
        0.8 * (1 - rate**2) ** 0.5,
        lambda x: 1 + np.sin(x[0] / 2),
        0.0,
        0.64,
        family=cs.Poisson(),
    )
    t = np.arange(40.0)
    y = cs.simulate(model, t, seed=0)["y"].to_numpy()
    exact = run_grid_smoother(
        t,
        lambda row, s: stats.poisson.logpmf(y[row], np.exp(1 + np.sin(s / 2))),
        0.0,
        0.8,
        3.0,
        201,
    )[0]
    assert cs.loglik(model, y, method, t=t, seed=0) == pytest.approx(exact, abs=0.3)


def compute_pendulum_drift(t, x, u, gravity, damping):
    return np.array([x[1], -gravity * np.sin(x[0]) - damping * x[1]])


def make_pendulum(named, **options):
    return cs.SDE(
        compute_pendulum_drift,
        [0.0, 0.5],
        lambda x: np.sin(x[0]),
        [2.0, 0.0],
        0.01,
        0.01,
        named=named,
        **options,
    )


def test_a_pendulum_is_recovered():
    t = np.cumsum(np.random.default_rng(0).uniform(0.05, 0.15, 500))
    y = cs.simulate(
        make_pendulum({"gravity": 9.8, "damping": 0.4}, family=cs.Gaussian(0.05)), t, seed=0
    )["y"]
    fit = cs.fit(make_pendulum({"gravity": stats.uniform(5, 10), "damping": stats.halfnorm()}), y)
    actual = fit.summary(0.99).loc[["sde.gravity", "sde.damping", "observation.sd"]]
    truth = [9.8, 0.4, 0.05]
    assert ((actual["lower"] < truth) & (truth < actual["upper"])).all()
    assert (actual["upper"] - actual["lower"] < [2.5, 0.8, 0.02]).all()


def make_cir_model(named, **options):
    return cs.SDE(
        lambda x, speed, level: speed * (level - x),
        lambda x, size: size * np.sqrt(np.abs(x)),
        None,
        2.0,
        0.1,
        0.1,
        named=named,
        **options,
    )


def test_a_square_root_process_is_recovered():
    y = cs.simulate(
        make_cir_model({"speed": 0.5, "level": 2.0, "size": 0.6}, family=cs.Gaussian(0.05)),
        np.arange(1200) / 2,
        seed=0,
    )["y"]
    actual = cs.fit(
        make_cir_model(
            dict.fromkeys(["speed", "level", "size"], stats.gamma(2)), family=cs.Gaussian(0.05)
        ),
        y,
    ).params
    assert_allclose(
        [actual["sde.speed"], actual["sde.level"], actual["sde.size"]], [0.5, 2.0, 0.6], 0.2
    )


def scale_state(x, rate):
    return rate * x


@pytest.mark.parametrize("method", [cs.Extended(), cs.Particle(100)])
def test_sampling_equals_the_linear_posterior(method):
    options = {
        "initial_mean": 0.0,
        "initial_cov": 1.0,
        "named": {"rate": stats.uniform()},
        "family": cs.Gaussian(0.7),
    }
    linear = cs.LinearRecurrence(lambda rate: rate, noise=1.0, output=1.0, **options)
    y = pd.Series([0.5, 1.5, 2.2, 1.4, 1.9, 0.3])
    posterior = cs.sample(cs.Recurrence(scale_state, 1.0, **options), y, 150, method=method, seed=0)
    expected = cs.sample(linear, y, 300, seed=0)
    assert_allclose(
        posterior.draws["recurrence.rate"].mean(),
        expected.draws["linearrecurrence.rate"].mean(),
        atol=0.05,
    )
    assert_allclose(posterior.forecast(1), expected.forecast(1), atol=0.25)


def test_control_drives_a_pendulum_to_its_target():
    model = cs.SDE(
        lambda x, u: np.array([x[1], u[0] - np.sin(x[0]) - x[1]]),
        0.01,
        lambda x: x[0],
        [0.0, 0.0],
        0.0,
        0.1,
        family=cs.Gaussian(0.1),
    )
    plan = cs.control(
        cs.fit(model, [0.0], t=[0.0], X={"torque": [0.0]}),
        1.0,
        np.arange(20) / 2,
        bounds=(-1.2, 1.2),
    )
    assert plan.inputs["torque"].max() == pytest.approx(1.2)
    assert plan.inputs["torque"].iloc[14] == pytest.approx(np.sin(1), abs=0.02)
    assert plan.outputs.iloc[14, 0] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("drift", "method", "message"),
    [
        (
            lambda x: np.array([stats.norm.cdf(x[0]), 0.0]),
            None,
            "drift function '<lambda>' cannot be compiled",
        ),
        (lambda x: np.ones(3), None, r"returns shape \(3,\), but must return \(2,\)"),
        (lambda x, rate: x, None, "Add it to named="),
        (lambda x, u: x * u[0], None, "pass X="),
        (negate_state, cs.Kalman(), r"nonlinear.*cs.Extended\(\), cs.Unscented\(\)"),
    ],
)
def test_invalid_functions_raise_specific_errors(drift, method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cs.loglik(
            cs.SDE(drift, 1.0, None, [0.0, 0.0], 1.0, family=cs.Gaussian(1.0)),
            np.ones((2, 2)),
            method,
            t=[0, 1],
        )


@pytest.mark.parametrize("proposal", ["guided", "bootstrap"])
def test_particle_likelihood_is_unbiased_with_a_static_state(proposal):
    start = {"initial_mean": 0.0, "initial_cov": 0.25, "family": cs.Gaussian(0.3)}
    y = pd.Series([2.4, 1.3, 0.4, 0.9, 1.5, 2.6, 1.9, 2.2])
    level = cs.Constant(1.0, 1.0)
    expected = cs.loglik(cs.LinearRecurrence(0.6, noise=0.4, output=1.0, **start) + level, y)
    model = cs.Recurrence(lambda x: 0.6 * x, 0.4, **start) + level
    method = cs.Particle(20_000, proposal)
    ratios = np.exp([cs.loglik(model, y, method, seed=seed) - expected for seed in range(30)])
    assert abs(ratios.mean() - 1) < 3.5 * stats.sem(ratios) < 0.06


RATE = 0.1
SETTINGS = types.ModuleType("settings")


@numba.njit
def scale_by_global_rate(x):
    return RATE * x


def make_sde(drift):
    return cs.SDE(drift, 0.5, initial_mean=0.0, initial_cov=1.0, family=cs.Gaussian(0.1))


WAVE = pd.Series(np.sin(np.arange(12) / 3))


def test_compiled_functions_use_current_global_and_closure_values(monkeypatch):
    enclosed = np.zeros(1)
    models = [
        make_sde(lambda x: -RATE * x),
        make_sde(lambda x: -scale_by_global_rate(x)),
        make_sde(lambda x: -SETTINGS.rate * x),
        make_sde(lambda x: -enclosed * x),
    ]
    for rate in (0.1, 3.0):
        monkeypatch.setitem(globals(), "RATE", rate)
        SETTINGS.rate = enclosed[0] = rate
        explicit_model = cs.SDE(
            lambda x, k: -k * x, 0.5, None, 0.0, 1.0, named={"k": rate}, family=cs.Gaussian(0.1)
        )
        assert_allclose(
            [cs.loglik(model, WAVE) for model in models], cs.loglik(explicit_model, WAVE)
        )


@pytest.mark.parametrize("method", [None, cs.Particle(20)])
def test_out_of_bounds_state_index_raises(method):
    with pytest.raises(ValueError, match="reads beyond"):
        cs.loglik(make_sde(lambda t, x: -x * (x[1] if t > 5 else 1.0)), WAVE, method)
    with pytest.raises(ValueError, match="same shape"):
        cs.loglik(make_sde(lambda t, x: np.zeros(2 if t > 5 else 1)), WAVE, method)


@pytest.mark.parametrize("method", [cs.Extended(), cs.Unscented(), cs.MovingHorizon(2, upper=0.5)])
def test_checks_use_the_method_of_the_fit(method):
    model = cs.Recurrence(lambda x: np.sin(2 * x), 0.7, None, 0.0, 1.0, family=cs.Gaussian(0.5))
    fit = cs.fit(model, WAVE, method=method)
    steps = cs.filter(model, WAVE, method).predictions
    assert_allclose(fit.residuals(), (WAVE - steps["mean"]) / steps["sd"], atol=1e-9)
    # the last leave-one-out prediction is causal
    if not isinstance(method, cs.MovingHorizon):
        assert fit.anomalies(1)["expected"].iloc[-1] == pytest.approx(steps["mean"].iloc[-1])


def test_explicit_jacobians_match_finite_differences():
    def make_cubic_pendulum(**jacobians):
        return cs.SDE(
            lambda x: np.array([x[1], -np.sin(x[0])]),
            [[0.0], [0.3]],
            lambda x: x[0] ** 3,
            [1.0, 0.0],
            0.1 * np.eye(2),
            states=2,
            family=cs.Gaussian(0.2),
            **jacobians,
        )

    y = cs.simulate(make_cubic_pendulum(), np.arange(30) / 3, seed=0)["y"]
    with_jacobians = make_cubic_pendulum(
        jacobian=lambda x: np.array([[0.0, 1.0], [-np.cos(x[0]), 0.0]]),
        output_jacobian=lambda x: np.array([3 * x[0] ** 2, 0.0]),
    )
    expected = cs.loglik(make_cubic_pendulum(), y, cs.Extended())
    assert cs.loglik(with_jacobians, y, cs.Extended()) == pytest.approx(expected, abs=1e-5)
    assert (
        abs(
            cs.loglik(make_cubic_pendulum(jacobian=lambda x: np.eye(2)), y, cs.Extended())
            - expected
        )
        > 1
    )
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        cs.loglik(make_cubic_pendulum(jacobian=lambda x: x), y, cs.Extended())


def test_a_function_may_use_a_lazy_import():
    scope = {}
    exec("lazy from math import sin\ndef drift(x): return -sin(x[0])", scope)
    options = {"states": 1, "initial_mean": 0.0, "initial_cov": 1.0, "family": cs.Gaussian(0.5)}
    actual, expected = (
        cs.loglik(cs.SDE(drift, 0.3, **options), [0.4, 1.0, 0.7], t=range(3))
        for drift in (scope["drift"], lambda x: -np.sin(x[0]))
    )
    assert_allclose(actual, expected)
