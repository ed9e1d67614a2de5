import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import composable_ssm as cs

DECILE = stats.norm.ppf(0.9)


@pytest.mark.parametrize(
    ("family", "make_distribution"),
    [
        (cs.Gaussian(0.8), lambda factor: stats.norm(1.0, 0.8 * factor)),
        (cs.StudentT(0.8, 5.0), lambda factor: stats.t(5.0, 1.0, 0.8 * factor)),
    ],
)
def test_stochastic_volatility_matches_grid_filter(family, make_distribution):
    model = cs.Constant(1.0, 0.0, family=family) + cs.Volatility(cs.OU(0.5, 8.0))
    t = np.random.default_rng(0).exponential(size=60).cumsum()
    y = cs.simulate(model, t, seed=1)["y"]
    exact, grid, _, smoothed = oracles.run_grid_smoother(
        t, lambda row, g: make_distribution(np.exp(g)).logpdf(y.iloc[row]), 0.0, 0.5, 8.0
    )
    fit = cs.fit(model, y)
    mean, sd = oracles.compute_grid_moments(grid, smoothed)
    assert fit.loglik == pytest.approx(exact, abs=0.3)
    assert cs.loglik(model, y, cs.Particle(4000), seed=0) == pytest.approx(exact, abs=0.2)
    assert_allclose((np.log(fit.volatility()["median"]) - mean) / sd, 0, atol=0.4)


def test_deterministic_volatility_matches_heteroscedastic_gaussian():
    t = np.arange(50.0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=50)
    y = rng.normal(size=50)
    walk = cs.Brownian(0.3, 0.0, 0.0, 1.0)
    column = cs.Volatility(cs.Regression("x", cs.Constant(0.7, 0.0)), on="observation")
    covariance = 1 + 0.09 * np.minimum.outer(t, t) + np.diag(0.25 * np.exp(1.4 * x))
    assert cs.loglik(walk.with_family(cs.Gaussian(0.5)) + column, y, t=t, X={"x": x}) == (
        pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y))
    )


def test_seasonal_volatility_has_nominal_coverage_by_day_and_night():
    index = pd.date_range("2024", periods=3600, freq="h")
    log_sd = np.cos(2 * np.pi * index.hour.to_numpy() / 24)
    y = pd.Series(np.random.default_rng(0).normal(20, np.exp(log_sd)), index)
    model = cs.Brownian() + cs.Volatility(cs.Seasonal("1D", 2, cs.Constant()))
    forecast = cs.fit(model, y.iloc[:1200]).forecast(2400, level=0.8)
    coverage = (
        y.iloc[1200:]
        .between(forecast["lower"], forecast["upper"])
        .groupby(log_sd[1200:] > 0)
        .mean()
    )
    assert coverage.between(0.76, 0.85).all()


@pytest.mark.parametrize("on", [None, "ou", "observation"])
def test_one_step_intervals_have_nominal_coverage(on):
    model = cs.OU(1.0, 4.0, family=cs.Gaussian(0.4)) + cs.Volatility(cs.OU(0.6, 20.0), on=on)
    t = np.random.default_rng(0).exponential(size=2000).cumsum()
    residuals = cs.fit(model, cs.simulate(model, t, seed=2)["y"]).residuals()
    assert 0.76 < np.mean(np.abs(residuals) < DECILE) < 0.84


def test_volatility_is_recovered_and_paths_match_forecasts():
    truth = cs.Brownian(0.3, 0.0, 0.0, 1.0, family=cs.Gaussian(1.0))
    y = cs.simulate(truth + cs.Volatility(cs.OU(0.6, 30.0)), np.arange(1500.0), seed=0)["y"]
    fit = cs.fit(cs.Brownian() + cs.Volatility(cs.OU()), y)
    assert fit.params["volatility.sd"] == pytest.approx(0.6, rel=0.25)
    forecast = fit.forecast(30, level=0.8)
    inside = fit.paths(forecast.index, 8000).apply(
        lambda path: path.between(*forecast.T.iloc[3:].values)
    )
    assert_allclose(inside.mean(axis=1), 0.8, atol=0.04)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (cs.OU() + cs.Volatility(cs.OU(), on="trend"), "cannot scale"),
        (cs.OU(family=cs.Poisson()) + cs.Volatility(cs.OU(), on="observation"), "no noise of"),
    ],
)
def test_invalid_volatility_target_raises(model, message):
    with pytest.raises(ValueError, match=message):
        cs.fit(model, pd.Series([1.0, 3, 2, 5, 4]))


def test_volatility_does_not_mask_consecutive_outliers():
    rng = np.random.default_rng(0)
    y = pd.Series(rng.normal(size=500) * np.exp(rng.normal(0, 0.3, 100).repeat(5)))
    y[[300, 301]] -= 12
    anomalies = cs.fit(cs.OU() + cs.Volatility(cs.OU()), y).anomalies()
    assert {300, 301} <= set(anomalies.index)
    assert len(anomalies) < 8
