from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy
from helpers import compute_analytic_and_fd_gradients
from numpy.testing import assert_allclose
from scipy import integrate, linalg, signal, stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
from statsmodels.tsa.statespace.sarimax import SARIMAX

import composable_ssm as cs
from composable_ssm.inference.kalman import exact

A = np.array([[-0.5, 1.0, 0.0], [-0.7, -0.2, 0.3], [0.1, 0.0, -0.9]])
B = np.array([[0.0, 0.2], [1.0, 0.0], [0.5, -1.0]])
G = np.array([[0.3, 0.0], [0.1, 0.4], [0.0, 0.2]])
C = np.array([[1.0, 0.0, 0.5], [0.0, -1.0, 2.0]])
D = np.array([[0.3, 0.0], [0.0, -0.4]])
INITIAL_STATE = {"initial_mean": [1.0, 0.0, -1.0], "initial_cov": np.diag([1.0, 2.0, 0.5])}
NOISE = np.array([0.2, 0.5])
SYSTEM = cs.LinearSDE(A, B, G, C, D, **INITIAL_STATE, family=cs.Gaussian(NOISE))


def discretize_system(time_step):
    exponential = linalg.expm(np.block([[A, B], [np.zeros((2, 5))]]) * time_step)
    noise = integrate.quad_vec(
        lambda s: linalg.expm(A * s) @ G @ G.T @ linalg.expm(A.T * s), 0, time_step, 1e-14
    )[0]
    return exponential[:3, :3], exponential[:3, 3:], noise


def run_statsmodels_smoother(t, y, u):
    """statsmodels' smoother, on matrices from quadrature."""
    steps = list(map(cache(discretize_system), np.diff(t, append=t[-1] + 1)))
    reference_model = KalmanSmoother(2, 3)
    reference_model.bind(np.array(y, order="C"))
    reference_model["design"] = C
    reference_model["obs_cov"] = np.diag(NOISE**2)
    reference_model["selection"] = np.eye(3)
    reference_model["obs_intercept"] = D @ u.T
    reference_model["transition"], reference_model["state_cov"] = (
        np.stack([matrices[i] for matrices in steps], axis=2) for i in (0, 2)
    )
    reference_model["state_intercept"] = np.array(
        [matrices[1] @ held_input for matrices, held_input in zip(steps, u, strict=True)]
    ).T
    reference_model.initialize_known(
        np.array(INITIAL_STATE["initial_mean"]), INITIAL_STATE["initial_cov"]
    )
    return reference_model.smooth()


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.exponential(size=30))
    X = pd.DataFrame(rng.normal(size=(30, 2)), t, ["push", "pull"])
    y = cs.simulate(SYSTEM, t, X=X, seed=0)["y"].set_axis(["left", "right"], axis=1)
    y.iloc[4, 0] = y.iloc[9] = y.iloc[-4:] = np.nan
    return t, y, X, run_statsmodels_smoother(t, y, X.to_numpy())


def get_statistic(frame, name):
    return frame.xs(name, axis=1, level=-1).to_numpy()


@pytest.mark.parametrize("method", [None, cs.Extended(), cs.Unscented(), cs.MovingHorizon(3)])
def test_the_filter_and_smoother_equal_statsmodels(data, method):
    t, y, X, expected = data
    actual = cs.filter(SYSTEM, y, method, X=X)
    fit = cs.fit(SYSTEM, y.iloc[:-4][::-1], method=method, X=X)
    assert_allclose([actual.loglik, fit.loglik], expected.llf_obs.sum(), 1e-9)
    assert_allclose(get_statistic(actual.states, "mean"), expected.filtered_state.T, atol=1e-8)
    assert_allclose(
        get_statistic(actual.predictions, "mean"),
        expected.predicted_state.T[:-1] @ C.T + X @ D.T,
        atol=1e-8,
    )
    states = fit.states(t, X=X)
    assert_allclose(get_statistic(states, "mean"), expected.smoothed_state.T, atol=1e-8)
    assert_allclose(
        get_statistic(states, "sd") ** 2, np.diagonal(expected.smoothed_state_cov), atol=1e-8
    )
    predicted = fit.predict(t, X=X)
    assert list(predicted.columns.unique(0)) == ["left", "right"]
    assert_allclose(
        get_statistic(predicted, "mean"), expected.smoothed_state.T @ C.T + X @ D.T, atol=1e-8
    )
    assert_allclose(
        get_statistic(predicted, "sd") ** 2,
        np.diagonal(C @ expected.smoothed_state_cov.T @ C.T, 0, 1, 2) + NOISE**2,
        1e-8,
    )


def test_steady_state_path_matches_statsmodels():
    """Regular runs, interrupted by missing outputs, a missing interval and a new time step."""
    t = np.r_[np.arange(400.0), 400 + 2 * np.arange(200.0)]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), t)
    y = cs.simulate(SYSTEM, t, X=X, seed=0)["y"].copy()
    y.iloc[100, 0] = y.iloc[170, 1] = y.iloc[250:330] = np.nan
    expected = run_statsmodels_smoother(t, y, X.to_numpy())
    actual = cs.filter(SYSTEM, y, X=X)
    smoothed = cs.fit(SYSTEM, y, X=X).states()
    assert_allclose(actual.loglik, expected.llf_obs.sum(), 1e-11)
    for states, mean, covariance in (
        (actual.states, expected.filtered_state, expected.filtered_state_cov),
        (smoothed, expected.smoothed_state, expected.smoothed_state_cov),
    ):
        assert_allclose(get_statistic(states, "mean"), mean.T, atol=1e-10)
        assert_allclose(get_statistic(states, "sd") ** 2, np.diagonal(covariance), atol=1e-10)


def test_unobserved_state_variance_keeps_growing():
    walk = cs.LinearSDE(np.diag([-1.0, -0.5, 0.0]), noise=1.0, output=[1, 1, 0], **INITIAL_STATE)
    actual = cs.filter(walk.with_family(cs.Gaussian(1.0)), np.zeros(500), t=range(500)).states
    assert_allclose(get_statistic(actual, "sd")[:, 2] ** 2, 0.5 + np.arange(500))


def test_inputs_use_zero_order_hold_and_paths_are_joint(data):
    t, y, X, _ = data
    middle = (t[11] + t[12]) / 2
    expected = run_statsmodels_smoother(
        np.insert(t, 12, middle),
        np.insert(y.to_numpy(), 12, np.nan, 0),
        np.insert(X.to_numpy(), 12, X.iloc[11], 0),
    )
    fit = cs.fit(SYSTEM, y, X=X)
    assert_allclose(
        get_statistic(fit.states([middle]), "mean")[0], expected.smoothed_state[:, 12], atol=1e-8
    )
    paths = (
        fit.paths([middle], 20_000, "signal", X=X.iloc[[11]].to_numpy()).to_numpy().reshape(2, -1)
    )
    assert_allclose(
        paths.mean(axis=1), C @ expected.smoothed_state[:, 12] + D @ X.iloc[11], atol=0.01
    )
    assert_allclose(np.cov(paths), C @ expected.smoothed_state_cov[..., 12] @ C.T, atol=0.005)


def test_result_methods_support_multiple_outputs(data, tmp_path):
    t, y, X, expected = data
    fit = cs.fit(SYSTEM, y.iloc[:15], X=X)
    assert_allclose(
        fit.fill().iloc[9],
        C @ fit.states([t[9]]).xs("mean", axis=1, level=1).iloc[0] + D @ X.iloc[9],
    )
    assert fit.residuals().count().tolist() == [13, 14]
    assert fit.anomalies().empty
    assert len(fit.plot()) == len(fit.plot_components()) == 2
    assert "linearsde.drift[1,2]" in fit.summary().index
    fit.save(tmp_path / "fit")
    stream = cs.load(tmp_path / "fit").stream()
    stream.update(t[15], y.iloc[15].to_numpy(), X=dict(X.iloc[15]))
    stream.update(y.iloc[16:20, ::-1], X=X)
    assert stream.loglik == pytest.approx(expected.llf_obs[:20].sum())
    assert_allclose(
        get_statistic(stream.predict(t[[20]], X=X), "mean")[0], expected.forecasts[:, 20]
    )
    assert list(cs.backtest(SYSTEM, y, 3.0, 2, X=X).scores("output").index) == ["left", "right"]
    assert eval(repr(fit.model), {**vars(cs), "scipy": scipy}) == fit.model


@pytest.mark.parametrize("gap", [1e-12, 800.0, 1e9])
def test_singular_stiff_and_defective_drifts_match_closed_forms(gap):
    def predict_moments(drift, noise):
        model = cs.LinearSDE(
            drift,
            noise=noise,
            output=[1.0, 0.0],
            initial_mean=[1.0, 1.0],
            initial_cov=0.0,
            family=cs.Gaussian(1.0),
        )
        actual = cs.fit(model, [0.0], t=[0.0]).predict([gap], kind="signal").iloc[0]
        return actual["mean"], actual["sd"] ** 2

    assert_allclose(predict_moments([[0, 1], [0, 0]], [0.0, 1.0]), [1 + gap, gap**3 / 3], 1e-10)
    assert_allclose(
        predict_moments([[-1e-3, 0], [5, -1e6]], [1.0, 1.0]),
        [np.exp(-gap / 1e3), -500 * np.expm1(-gap / 500)],
        1e-9,
        1e-14,
    )
    assert_allclose(
        predict_moments([[-1, 1], [0, -1]], [0.0, 2.0]),
        [(1 + gap) * np.exp(-gap), stats.gamma(3).cdf(2 * gap)],
        1e-10,
        1e-15 * (gap > 1),
    )


def test_diagonal_system_with_mixed_families_matches_separate_fits():
    """With a diagonal system, they are separate series."""
    families = [cs.Gaussian(0.3), cs.Poisson()]
    model = cs.LinearSDE(
        -0.5 * np.eye(2),
        noise=1.0,
        output=np.eye(2),
        initial_mean=0.0,
        initial_cov=1.0,
        family=families,
    ) + cs.Constant(1.0, 0.5)
    y = cs.simulate(model, np.arange(40.0), seed=0)["y"]
    separate_fits = [
        cs.fit(cs.OU(1.0, 2.0, family=item) + cs.Constant(1.0, 0.5), y[i], method=cs.Laplace())
        for i, item in enumerate(families)
    ]
    fit = cs.fit(model, y, method=cs.Laplace())
    assert fit.loglik == pytest.approx(sum(item.loglik for item in separate_fits))
    assert_allclose(fit.forecast(2), np.hstack([item.forecast(2) for item in separate_fits]), 1e-6)
    assert cs.loglik(model, y, cs.Particle(), seed=0) == pytest.approx(cs.loglik(model, y), abs=0.5)
    estimates = cs.fit(model.with_family([cs.Gaussian(), cs.NegativeBinomial()]), y).params
    assert estimates["observation.0.sd"] < 0.6 < 3 < estimates["observation.1.size"]


def test_matrix_entry_gradients_match_finite_differences(data):
    _, y, X, _ = data
    model = cs.LinearSDE(
        lambda rate: A * rate,
        inputs=["push", "pull"],
        noise=G,
        output=np.where(C == 0, np.nan, C),
        feedthrough="estimated",
        named={"rate": None},
    )
    model = cs.fit(model + cs.OU(), y, X=X).core.best.priors
    assert_allclose(
        *compute_analytic_and_fd_gradients(model, y, exact.compute_likelihood, X=X), 1e-4, 1e-4
    )


def test_named_parameters_and_free_entries_are_recovered():
    def make_spring_drift(stiffness, damping):
        return [[0, 1], [-stiffness, -damping]]

    t = np.cumsum(np.random.default_rng(0).exponential(0.3, 600))
    options = {"noise": [0.0, 1.0], "output": [1, 0], "initial_mean": 0.0, "initial_cov": 1.0}
    y = cs.simulate(
        cs.LinearSDE(make_spring_drift(4.0, 0.5), **options, family=cs.Gaussian(0.1)), t, seed=0
    )["y"]
    named = cs.fit(
        cs.LinearSDE(
            make_spring_drift, **options, named={"stiffness": stats.gamma(2), "damping": None}
        ),
        y,
        "mle",
    ).params
    entries = np.asarray(
        cs.fit(cs.LinearSDE([[0, 1], [None, None]], **options), y, "mle").params["linearsde.drift"]
    )
    assert_allclose(
        [named["linearsde.stiffness"], named["linearsde.damping"]], [4.0, 0.5], atol=0.3
    )
    assert_allclose(
        entries, make_spring_drift(named["linearsde.stiffness"], named["linearsde.damping"]), 1e-2
    )


@pytest.mark.parametrize(
    ("kind", "estimator"),
    [(cs.LinearRecurrence, "em"), (cs.LinearRecurrence, "mle"), (cs.LinearSDE, "map")],
)
def test_unknown_matrices_are_recovered_without_initial_values(kind, estimator):
    t = np.arange(400) * 0.5
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), t)
    truth = SYSTEM({"linearsde.feedthrough": 0 * D})
    y = cs.simulate(truth, t, X=X, seed=0)["y"].mask(
        np.random.default_rng(1).random((400, 2)) < 0.1
    )
    fit = cs.fit(kind(states=3), y, estimator, X=X)
    scipy_system = fit.model.to_scipy()
    rates = (
        np.linalg.eigvals(scipy_system.A)
        if kind is cs.LinearSDE
        else np.log(np.linalg.eigvals(scipy_system.A) + 0j) / 0.5
    )
    assert_allclose(np.sort_complex(rates), np.sort_complex(np.linalg.eigvals(A)), atol=0.15)
    assert fit.loglik > cs.loglik(truth, y, X=X) - 10
    assert (np.diff(fit.trace) > -1e-8).all()
    if estimator == "em":
        assert len(fit.trace) > 10
        assert fit.loglik == pytest.approx(fit.trace[-1], abs=1e-3)


def test_one_em_step_equals_the_textbook():
    from composable_ssm.estimation.em import run_em

    y = cs.datasets.nile().to_numpy() / 1000
    model = cs.LinearRecurrence(states=1, output=1.0, initial_mean=1.0, initial_cov=1.0)
    target = cs.fit(model, y, "em", t=np.arange(100)).core.best.log_posterior
    start = target.space.bind(target.center[0])
    after, *_ = run_em(target, 1)
    reference_model = KalmanSmoother(1, 1)
    reference_model.bind(y[:, None].copy())
    reference_model["design"] = [[1.0]]
    reference_model["selection"] = [[1.0]]
    reference_model["transition"] = np.asarray(start.transition)
    reference_model["state_cov"] = np.asarray(start.noise) ** 2
    reference_model["obs_cov"] = [[start.family.sd**2]]
    reference_model.initialize_known(np.ones(1), np.eye(1))
    actual = reference_model.smooth()
    x = actual.smoothed_state[0]
    square = actual.smoothed_state_cov[0, 0] + actual.smoothed_state[0] ** 2
    cross = (actual.smoothed_state_autocov[0, 0, :-1] + x[1:] * x[:-1]).sum()
    rate = cross / square[:-1].sum()
    expected = rate, (square[1:].sum() - rate * cross) / 99, np.mean(y**2 - 2 * y * x + square)
    assert_allclose([after.transition[0], after.noise[0] ** 2, after.family.sd**2], expected, 1e-8)


def test_em_fallback_to_mle_is_reported():
    fit = cs.fit(cs.Brownian(), cs.datasets.nile(), "em")
    assert fit.estimator == "mle"
    assert "MLE by Kalman" in fit.summary().heading
    # Durbin and Koopman (2012), section 2.10.3.
    assert fit.params["observation.sd"] ** 2 == pytest.approx(15099, rel=0.01)


@pytest.mark.parametrize("estimator", ["map", "em"])
def test_unknown_systems_do_not_depend_on_units_or_offsets(estimator):
    y = cs.datasets.weather().iloc[:300]
    X = y[["wind"]].ffill()
    y = y.iloc[:, :3]
    scale = np.array([1e3, 1.0, 1e-2])
    model = cs.LinearRecurrence(states=3)
    original = cs.fit(model, y - y.mean(), estimator, X=X)
    rescaled_fit = cs.fit(model, y * scale + [5e4, -300, 0], estimator, X=X * 50 + 1e4)
    assert rescaled_fit.loglik + y.count() @ np.log(scale) == pytest.approx(
        original.loglik, abs=0.5
    )
    future_times = pd.date_range(y.index[-1], periods=4, freq="h")[1:]
    sds = [
        get_statistic(fit.predict(future_times, X={"wind": u}), "sd")
        for fit, u in ((original, 3), (rescaled_fit, 10150))
    ]
    assert_allclose(sds[1] / scale, sds[0], 0.02)


def test_outputs_are_matched_by_name(tmp_path):
    model = cs.LinearRecurrence(0.9 * np.eye(2), noise=np.eye(2), output=np.eye(2), step=1)
    y = pd.DataFrame(np.random.default_rng(0).normal([2, 9], 1, (30, 2)), columns=["temp", "flow"])
    fit = cs.fit(model, y[:20])
    fit.model.save(tmp_path / "model")
    named = cs.load(tmp_path / "model")
    swapped = y[["flow", "temp"]]
    assert cs.loglik(named, swapped) == cs.loglik(named, y) == cs.loglik(named, y.values, t=y.index)
    assert cs.filter(named, swapped).predictions.equals(cs.filter(named, y).predictions)
    assert cs.fit(named, swapped).forecast(2).equals(cs.fit(named, y).forecast(2))
    assert list(cs.simulate(named, [0, 1])["y"]) == ["temp", "flow"]
    expected = fit.stream().update(y[20:21])
    for observation in ({"flow": y.flow[20], "temp": y.temp[20]}, swapped.loc[20], y.values[20]):
        assert_allclose(fit.stream().update(20, observation).astype(float), expected.astype(float))
    for mislabeled in (
        y.rename(columns={"temp": "Temp"}),
        y.assign(other=1.0),
        y.set_axis(["a", "b"], axis=1),
    ):
        for call in (lambda y: cs.loglik(named, y), fit.stream().update):
            with pytest.raises(ValueError, match="Give those names"):
                call(mislabeled[20:])


def test_moving_horizon_results_respect_bounds():
    y = pd.Series(np.random.default_rng(0).normal(0, 0.5, 40))
    model = cs.Brownian(0.5, -0.1, 0.2, 1.0, family=cs.Gaussian(0.4))
    method = cs.MovingHorizon(5, lower=0.0, upper=0.6)
    fit = cs.fit(model, y, method=method)
    at = [-2, 3.5, 20, 45, 80]
    filtered = cs.filter(model, y, method)
    columns = ["mean", "median", "lower", "upper"]
    for table in (
        fit.states(at)["brownian"][columns],
        fit.components()["brownian"][columns],
        fit.predict(at, kind="mean")[columns],
        fit.stream().forecast(30, kind="signal")[columns],
        fit.paths(at, 50, "signal"),
        filtered.states["brownian"][columns],
        filtered.predictions["mean"],
    ):
        assert np.min(table) == 0.0
        assert np.max(table) <= 0.6


def test_autoregression_equals_statsmodels():
    model = cs.AR(2, [0.6, 0.25], 1.5, family=cs.Gaussian(0.0))
    times = pd.date_range("2001-01-01", periods=200, freq="MS")
    y = cs.simulate(model, times, seed=0)["y"].mask(times.month == 3)
    reference_model = SARIMAX(y, order=(2, 0, 0)).smooth([0.6, 0.25, 2.25])
    fit = cs.fit(model, y.dropna())
    assert fit.loglik == pytest.approx(reference_model.llf)
    assert_allclose(
        fit.forecast(5)[["mean", "sd"]],
        reference_model.get_forecast(5).summary_frame()[["mean", "mean_se"]],
    )
    assert fit.predict(["2000-12-01"])["mean"].iloc[0] == pytest.approx(
        0.6 * y.iloc[0] + 0.25 * y.iloc[1]
    )
    actual = cs.fit(cs.AR(2, family=cs.Gaussian(0.0)), y + 100).params
    assert_allclose(actual["ar.coefficients"], [0.6, 0.25], atol=0.15)
    with pytest.raises(ValueError, match="moves in steps"):
        fit.predict(["2020-01-15"])


def test_arx_forecast_feeds_back_earlier_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = np.zeros(300)
    for i in range(2, 300):
        y[i] = 0.5 * y[i - 1] - 0.3 * y[i - 2] + 2 * x[i] + 0.1 * rng.normal()
    fit = cs.fit(
        cs.AR(2, inputs="x", family=cs.Gaussian(0.0)) + cs.Constant(0.0, 0.0),
        y,
        t=range(300),
        X={"x": x * (np.arange(300) > 1)},
    )
    first, second = fit.params["ar.coefficients"]
    (effect,) = fit.params["ar.effects"]
    assert_allclose([first, second, effect], [0.5, -0.3, 2], atol=0.02)
    first_step = first * y[-1] + second * y[-2] + effect
    assert_allclose(
        fit.forecast(2, X={"x": [1.0, 3.0]})["mean"],
        [first_step, first * first_step + second * y[-1] + 3 * effect],
        1e-3,  # the forecast mixes over nearby values
    )


def test_scipy_round_trip():
    round_trip = cs.LinearSDE.from_scipy(
        SYSTEM.to_scipy(), noise=G, **INITIAL_STATE, family=cs.Gaussian(NOISE)
    )
    assert round_trip == SYSTEM
    reference_model = signal.StateSpace(A, B, C, D).to_discrete(0.5)
    model = cs.LinearRecurrence.from_scipy(
        reference_model, noise=0.0, initial_mean=0.0, initial_cov=0.0, family=cs.Gaussian(0.0)
    )
    u = np.random.default_rng(0).normal(size=(20, 2))
    assert_allclose(
        cs.simulate(model, np.arange(20) / 2, X=u)["y"],
        signal.dlsim(reference_model, u)[1],
        atol=1e-12,
    )


def test_control_equals_the_riccati_solution_and_respects_bounds(data):
    t, y, X, _ = data
    fit = cs.fit(SYSTEM, y.iloc[:20], X=X)
    times = t[19] + 0.5 * np.arange(12)
    cost = np.diag([1.0, 2.0, 0.5])
    input_cost = np.array([[0.3, 0.1], [0.1, 0.2]])
    plan = cs.control(
        fit, 0.0, times, on="state", cost=cost, input_cost=input_cost, final_cost=5 * cost
    )
    transition_matrix, input_matrix, _ = discretize_system(0.5)
    value = 5 * cost
    gains = []
    for _ in range(11):
        gains.insert(
            0,
            np.linalg.solve(
                input_cost + input_matrix.T @ value @ input_matrix,
                input_matrix.T @ value @ transition_matrix,
            ),
        )
        value = cost + transition_matrix.T @ value @ (transition_matrix - input_matrix @ gains[0])
    states = plan.states.to_numpy()
    assert_allclose(plan.inputs.iloc[:-1], -np.matvec(gains, states[:-1]), atol=1e-8)
    assert plan.cost == pytest.approx(states[0] @ value @ states[0])
    bounded = cs.control(fit, [3.0, np.nan], times, bounds=(-0.5, [1.0, 0.5]))
    assert [bounded.inputs["push"].max(), bounded.inputs["pull"].min()] == pytest.approx(
        [1.0, -0.5]
    )
    assert_allclose(bounded.outputs, get_statistic(fit.predict(times, X=bounded.inputs), "mean"))


def test_moving_horizon_equals_the_bounded_optimum():
    y = np.array([0.5, -0.4, -0.9, 0.8, -0.3, 0.6])
    model = cs.Brownian(0.5, 0.0, 0.2, 1.0, family=cs.Gaussian(0.4))
    actual = cs.filter(model, y, cs.MovingHorizon(6, lower={"brownian": 0.0}), t=range(6)).states[
        "brownian"
    ]["mean"]
    for count in range(1, 7):
        design = np.vstack(
            [np.eye(1, count), np.diff(np.eye(count), axis=0) / 0.5, np.eye(count) / 0.4]
        )
        best = scipy.optimize.lsq_linear(
            design, np.r_[0.2, np.zeros(count - 1), y[:count] / 0.4], (0, np.inf), "bvls"
        ).x
        assert actual.iloc[count - 1] == pytest.approx(best[-1], abs=1e-8)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: cs.LinearSDE(A, B.T),
            r"input has shape \(2, 3\), but must be states × inputs: \(3, any\)",
        ),
        (lambda: cs.LinearSDE(B), r"drift has shape \(3, 2\)"),
        (lambda: cs.LinearSDE(A, B, G, C, np.eye(3)), r"feedthrough .* \(2, 2\)"),
        (lambda: cs.LinearSDE(lambda k: -k), "Add it to named="),
        (lambda: cs.LinearSDE(A, initial_cov=-np.eye(3)), "positive semidefinite"),
        (lambda: cs.AR(1, [1.5]), "not stationary"),
        (lambda: cs.fit(cs.LinearSDE(), cs.datasets.nile()), "Pass states="),
        (lambda: cs.simulate(SYSTEM, [0, 1]), "2 inputs"),
        (lambda: cs.fit(SYSTEM, [1.0], t=[0], X=[[1, 2]]), "y has 1 columns"),
    ],
)
def test_invalid_systems_raise_specific_errors(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_inputs_between_observations_affect_the_state(data):
    t, y, X, _ = data
    subsampled = y.iloc[:25:3]
    assert cs.loglik(SYSTEM, subsampled, X=X) == pytest.approx(
        run_statsmodels_smoother(t, subsampled.reindex(t), X.to_numpy()).llf_obs.sum()
    )
    fit = cs.fit(SYSTEM, subsampled, X=X)
    with pytest.raises(ValueError, match="which these times skip"):
        fit.predict(t[-1:], X=X)
    actual = cs.backtest(SYSTEM, subsampled, float(t[24] - t[21]), t[[21]], X=X)
    expected = cs.fit(SYSTEM, subsampled.iloc[:-1], X=X).predict(t[22:25], X=X)
    assert_allclose(actual["mean"], get_statistic(expected, "mean")[-1])


def test_control_matches_labels(data):
    t, y, X, _ = data
    fit = cs.fit(SYSTEM, y, X=X)
    times = t[-1] + np.arange(5)
    named = cs.control(
        fit, {"right": 2.0, "left": 1.0}, times, bounds=(pd.Series({"pull": -0.1}), 5)
    )
    assert named.inputs.equals(
        cs.control(fit, [1.0, 2.0], times, bounds=([-np.inf, -0.1], 5)).inputs
    )
    pairs = {"pull": (-0.1, 5), "push": (None, 5)}
    assert named.inputs.equals(cs.control(fit, [1.0, 2.0], times, bounds=pairs).inputs)


def test_business_days_need_an_explicit_step():
    with pytest.raises(ValueError, match="business days"):
        cs.fit(cs.AR(1), pd.Series(np.sin(np.arange(30)), pd.bdate_range("2000", periods=30)))


AR_MODEL = cs.AR(2, coefficients=[0.5, 0.1], sd=1.0, family=cs.Gaussian(0.3))


def test_missing_rows_do_not_change_the_step():
    sparse = pd.Series([1.0, 2.0, 0.5, 1.0], [0, 1, 4, 13])
    expected = cs.loglik(AR_MODEL._replace(step=1), sparse)
    for y in (sparse, sparse.reindex(range(14)), sparse.reindex([*range(-9, 14), 13.5, 13.6])):
        assert_allclose(cs.loglik(AR_MODEL, y), expected, 1e-14)
    even = pd.Series(np.sin(np.arange(20)), 2 * np.arange(20))
    assert cs.loglik(AR_MODEL, even.reindex([*even.index, *range(39, 99)])) == cs.loglik(
        AR_MODEL, even
    )
    with pytest.raises(ValueError, match="rows are 1 apart but the observations 2"):
        cs.loglik(AR_MODEL, even.reindex(range(39)))


def test_unobserved_output_is_predicted(data):
    t, y, X, _ = data
    y = y.assign(right=np.nan)
    fit = cs.fit(SYSTEM, y, X=X)
    expected = run_statsmodels_smoother(t, y, X.to_numpy()).smoothed_state.T @ C.T + X @ D.T
    assert_allclose(get_statistic(fit.predict(t, X=X), "mean"), expected, atol=1e-8)
    assert len(fit.plot()) == len(fit.plot_components()) == len(fit.plot_diagnostics()) == 1
    with pytest.raises(ValueError, match="no observations to plot"):
        fit["right"].plot()


def test_systems_validate_tables_like_other_leaves(data):
    _, y, X, _ = data
    days = pd.Series(np.sin(np.arange(9)), pd.date_range("2020-01-01", periods=9))
    assert cs.loglik(AR_MODEL, days.reset_index()) == cs.loglik(AR_MODEL, days)
    for message, call in {
        "y is empty": lambda: cs.loglik(AR_MODEL, days[:0]),
        "only missing": lambda: cs.loglik(AR_MODEL, days * np.nan),
        "y has no times": lambda: cs.loglik(AR_MODEL, list(days)),
        "no leaf reads it": lambda: cs.loglik(AR_MODEL, days, X=1.0),
        "two columns called 'a'": lambda: cs.loglik(SYSTEM, y.set_axis(["a", "a"], axis=1), X=X),
        "noise_sd has no column 'right'": lambda: cs.loglik(
            SYSTEM, y, X=X, noise_sd=y[["left"]] ** 2
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
