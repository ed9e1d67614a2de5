"""Static coefficients outside the state, shrinkage, splines, and `suggest` with covariates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import composable_ssm as cs
from composable_ssm.estimation.evidence import maximize_evidence


def simulate_regression(row_count, coefficients, seed=0):
    """Return uneven times, a Brownian motion plus noise plus X @ coefficients, and X."""
    rng = np.random.default_rng(seed)
    steps = rng.uniform(0.5, 1.5, row_count)
    X = pd.DataFrame(rng.normal(1, 1, (row_count, len(coefficients))), steps.cumsum())
    level = np.cumsum(0.4 * rng.normal(size=row_count) * np.sqrt(steps))
    y = level + X @ coefficients + rng.normal(size=row_count)
    return y, X.add_prefix("x")


def build_covariance(times, X, sigma, coefficient_sds):
    """Return the dense covariance of the signal, for a level with an initial sd of 10."""
    brownian = sigma**2 * (np.minimum.outer(times, times) - times[0])
    return 100 + brownian + (X * coefficient_sds**2) @ X.T


def test_many_columns_match_a_dense_gaussian_process():
    y, X = simulate_regression(123, np.random.default_rng(1).normal(size=40))
    model = cs.Brownian(initial_mean=0, initial_sd=10) + cs.Regression(list(X), cs.Constant(0, 2))
    fit = cs.fit(model, y.iloc[:120], X=X.iloc[:120], estimator="mle")

    def compute_loss(log_sds):
        sigma, noise_sd = np.exp(log_sds)
        signal = build_covariance(y.index.to_numpy(), X.to_numpy(), sigma, 2.0)[:120, :120]
        return -stats.multivariate_normal.logpdf(
            y.iloc[:120], cov=signal + noise_sd**2 * np.eye(120)
        )

    optimum = optimize.minimize(compute_loss, [-1.0, 0.0], method="L-BFGS-B")
    estimates = [fit.model.leaves[0].sigma, fit.model.family.sd]
    assert_allclose(estimates, np.exp(optimum.x), rtol=0.02)
    assert fit.loglik == pytest.approx(-compute_loss(np.log(estimates)), abs=1e-6)


def test_shrinkage_removes_irrelevant_columns_and_keeps_the_rest():
    y, X = simulate_regression(60, np.r_[3.0, np.zeros(24)])
    shrunk, diffuse = (
        cs.fit(cs.Brownian() + cs.Regression(list(X), shrinkage=shrinkage), y, X=X)
        .coefficients()["mean"]
        .to_numpy()
        for shrinkage in ("auto", None)
    )
    assert shrunk[0] == pytest.approx(3, abs=0.4)
    assert np.linalg.norm(shrunk[1:]) < 0.6 * np.linalg.norm(diffuse[1:])
    assert np.median(np.abs(shrunk[1:])) < 0.02


def test_pooled_evidence_matches_the_joint_normal_distribution():
    rng = np.random.default_rng(0)
    designs = rng.normal(size=(4, 6, 2))
    targets = rng.normal(size=(4, 6))
    groups = np.array([0, 0, 1, 1])
    variances = np.array([0.5, 2.0])
    posterior = maximize_evidence(
        designs.mT @ designs,
        np.vecmat(targets, designs),
        variances,
        np.array([-1, -1]),
        [groups, np.zeros(2, int), np.zeros(1, int)],
    )
    prior = np.kron(np.eye(4) + np.equal.outer(groups, groups) + 1, np.diag(variances))
    design = np.einsum("ij,irc->irjc", np.eye(4), designs).reshape(24, 8)
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design)
    assert_allclose(posterior.mean.ravel(), covariance @ design.T @ targets.ravel())
    assert_allclose(posterior.covariance[3], covariance[6:, 6:])
    marginal = stats.multivariate_normal(cov=design @ prior @ design.T + np.eye(24))
    expected = marginal.logpdf(targets.ravel()) - stats.norm.logpdf(targets).sum()
    assert posterior.log_evidence == pytest.approx(expected)


def test_spline_follows_a_curve_and_is_linear_and_less_certain_outside():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 200)
    y = pd.Series(x**2 + rng.normal(0, 0.1, 200))
    fit = cs.fit(cs.Constant() + cs.Spline("x"), y, X={"x": x})
    forecast = fit.forecast(6, X={"x": [-1.5, 0, 1, 4, 6, 8]})
    assert_allclose(forecast["mean"].iloc[:3], [2.25, 0, 1], atol=0.1)
    assert np.diff(forecast["mean"].iloc[3:], 2)[0] == pytest.approx(0, abs=1e-6)
    widths = (forecast["upper"] - forecast["lower"]).to_numpy()
    assert widths[5] > widths[3] > 1.2 * widths[1]


@pytest.mark.parametrize(
    ("build_leaf", "message"),
    [
        (lambda: cs.Spline("x", knots=[1, 1, 2]), "increasing"),
        (lambda: cs.Regression("x", shrinkage="lasso"), "no shrinkage"),
        (lambda: cs.Regression("x", cs.OU(), shrinkage="auto"), "constant effects"),
        (lambda: cs.Holidays("US", window=(-7, -1)), "named="),
        (lambda: cs.fit(cs.Brownian() + cs.Gain(), pd.Series([1.0, 3, 2, 4])), "beside a Spline"),
    ],
)
def test_invalid_arguments_are_named(build_leaf, message):
    with pytest.raises(ValueError, match=message):
        build_leaf()


def test_suggest_finds_a_lag_and_a_hidden_season(tmp_path):
    rng = np.random.default_rng(0)
    index = pd.date_range("2024-01-01", periods=334)
    X = pd.DataFrame({"spend": rng.gamma(4, 20, 334), "noise": rng.normal(size=334)}, index)
    y = 50 + 3 * X["spend"].shift(2).bfill() + 6 * (index.day_of_week == 5) + rng.normal(size=334)
    model = cs.suggest(y[:320], X=X[:320])
    assert eval(repr(model), vars(cs)) == model
    fit = cs.fit(model, y[:320], X=X[:320])
    forecast = fit.forecast(14, X=X[320:])
    assert (forecast["mean"] - y[320:]).abs().mean() < 1.5
    fit.save(tmp_path / "fit.zip")
    pd.testing.assert_frame_equal(cs.load(tmp_path / "fit.zip").forecast(14, X=X[320:]), forecast)


def test_a_product_with_one_price_gets_the_panel_elasticity():
    rng = np.random.default_rng(0)
    index = pd.date_range("2024-01-07", periods=40, freq="W")
    table = pd.MultiIndex.from_product([range(6), index], names=["item", "week"]).to_frame(False)
    ratio = np.where((rng.random(240) < 0.3) & (table["item"] > 0), 0.8, 1.0)
    table["price"] = (2 + table["item"]) * ratio
    table["sales"] = 100 * (1 + table["item"]) * ratio**-2 * rng.lognormal(0, 0.05, 240)
    panel = cs.Panel(table, time="week", value="sales", keys="item")
    model = cs.Constant(family=cs.LogNormal()) + cs.Regression(cs.Log("price"), shrinkage="auto")
    forecast = cs.fit(model, panel, progress=False).forecast(1, X={"price": 1.6})
    assert forecast["mean"].iloc[0] == pytest.approx(100 * 0.8**-2, rel=0.06)


def test_suggest_forecasts_zero_on_closed_days():
    rng = np.random.default_rng(0)
    index = pd.date_range("2024-01-01", periods=124)
    X = pd.DataFrame(
        {"open": 1.0 * (rng.random(124) > 0.2), "sale": rng.integers(2, size=124)}, index
    )
    X.iloc[-4:] = [[0, 0], [0, 1], [1, 0], [1, 1]]
    y = X["open"] * (500 + 200 * X["sale"]) * rng.lognormal(0, 0.03, 124)
    fit = cs.fit(cs.suggest(y[:120], X=X[:120]), y[:120], X=X[:120])
    assert_allclose(fit.forecast(4, X=X[120:])["mean"], [0, 0, 500, 700], atol=20)


def test_holiday_window_counts_from_the_first_day():
    dates = {"fair": ["2024-03-10", "2024-03-11"]}
    leaf = cs.Holidays(dates, named="fair", window=(-3, -1), width="1D")
    days = pd.date_range("2024-03-05", "2024-03-12")
    design = leaf.evaluate((days - pd.Timestamp(0)).days.to_numpy(float), {})
    assert list(days[design[:, 0] > 0].day) == [7, 8, 9]


def test_an_estimated_mean_does_not_absorb_an_uncentered_column():
    rng = np.random.default_rng(0)
    kelvin = rng.normal(290, 5, 100)
    y = pd.Series(2 * kelvin + rng.normal(size=100))
    model = cs.OU(mean="estimated") + cs.Regression("kelvin", shrinkage="auto")
    fit = cs.fit(model, y, X={"kelvin": kelvin})
    assert fit.coefficients()["mean"].iloc[0] == pytest.approx(2, abs=0.1)
