"""Bounds, censoring, Box-Cox transforms, and limits on forecast means."""

import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import composable_ssm as cs

TIMES = np.random.default_rng(0).exponential(size=30).cumsum()
FAMILY_CASES = {
    "gaussian": (cs.Gaussian(0.5), lambda s: stats.norm(s, 0.5)),
    "t": (cs.StudentT(0.5, 4.0), lambda s: stats.t(4.0, s, 0.5)),
    "lognormal": (cs.LogNormal(0.4), lambda s: stats.lognorm(0.4, scale=np.exp(s))),
    "gamma": (cs.Gamma(6.0), lambda s: stats.gamma(6.0, scale=np.exp(s) / 6)),
    "poisson": (cs.Poisson(), lambda s: stats.poisson(np.exp(s))),
}


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_censored_observations_match_grid_smoother(name):
    family, distribution = FAMILY_CASES[name]
    model = cs.OU(0.7, 3.0, 1.5, family=family)
    truth = cs.simulate(model, TIMES, seed=0)["y"].to_numpy()
    low, high = np.quantile(truth, [0.25, 0.8], method="lower")
    y = truth.clip(low, high)
    side = 1 * (truth >= high) - 1 * (truth <= low)

    def log_density(row, s):
        if side[row]:
            return (
                distribution(s).logcdf(low)
                if side[row] < 0
                else distribution(s).logsf(high - family.discrete)
            )
        return distribution(s).logpmf(y[row]) if family.discrete else distribution(s).logpdf(y[row])

    exact, grid, _, smoothed = oracles.run_grid_smoother(TIMES, log_density, 1.5, 0.7, 3.0)
    fit = cs.fit(model, y, t=TIMES, censored=side)
    mean, sd = oracles.compute_grid_moments(grid, smoothed)
    assert fit.loglik == pytest.approx(exact, abs=0.06)
    assert cs.filter(model, y, t=TIMES, censored=side).loglik == pytest.approx(exact, abs=0.3)
    assert_allclose((fit.interpolate(kind="signal")["mean"] - mean) / sd, 0, atol=0.12)
    if not family.discrete:
        bounded = model.with_family(family._replace(bounds=(low, high)))
        assert cs.loglik(bounded, truth, t=TIMES) == pytest.approx(exact, abs=0.06)


def test_a_detection_limit_leaves_estimates_unbiased():
    truth = cs.OU(1.0, 5.0, 3.0, family=cs.Gaussian(0.5))
    y = cs.simulate(truth, np.arange(4000.0), seed=0)["y"]
    limit = y.quantile(1 / 3)
    model = cs.OU(mean="estimated")
    uncensored_params = cs.fit(model, y).params
    censored_params = cs.fit(model, y.clip(limit), censored=-1 * (y <= limit)).params
    assert_allclose(
        list(censored_params.values()), list(uncensored_params.values()), 0.1
    )  # their sds are 3 to 9%


@pytest.mark.parametrize(
    "family",
    [
        cs.Gaussian(0.6, bounds=(0, 2)),
        cs.StudentT(0.6, 5.0, bounds=(0, 2)),
        cs.Gamma(3.0, bounds=(None, 2)),
        cs.Power(0.5, sd=0.6, bounds=(0, None)),
        cs.Gaussian(0.6, whole=True, bounds=(0, None)),
    ],
)
def test_predictions_respect_bounds_and_residuals_are_normal(family):
    model = cs.OU(0.8, 3.0, 0.3, family=family)
    y = cs.simulate(model, np.arange(1500.0), seed=0)["y"]
    fit = cs.fit(model, y.mask(y.index % 50 == 7))
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.001
    forecast = fit.forecast(3, level=0.999)
    lower, upper = family.censoring_limits
    paths = fit.paths(forecast.index, 20_000)
    for values in (forecast.drop(columns="sd"), fit.fill(), paths):
        assert lower <= values.to_numpy().min() <= values.to_numpy().max() <= upper
    assert_allclose(forecast["mean"], paths.mean(axis=1), atol=0.05)


@pytest.mark.parametrize("exponent", [0.0, 0.3, 0.5, 1.0])
def test_power_is_gaussian_on_the_box_cox_scale(exponent):
    y = np.random.default_rng(0).gamma(4.0, size=30)
    walk = cs.Brownian(0.2, 0.0, 1.0, 2.0, family=cs.Power(exponent, 1.0, 0.3))
    covariance = 4 + 0.04 * (np.minimum.outer(TIMES, TIMES) - TIMES[0]) + 0.09 * np.eye(30)
    distribution = stats.multivariate_normal(np.ones(30), covariance)
    expected = (
        distribution.logpdf(special.boxcox(y + 1, exponent)) + (exponent - 1) * np.log1p(y).sum()
    )
    fit = cs.fit(walk, y, t=TIMES)
    assert fit.loglik == pytest.approx(expected)
    signal_mean, sd = fit.predict([40.0], kind="signal").iloc[0][["mean", "sd"]]
    normal = stats.norm(signal_mean, np.hypot(sd, 0.3))
    mean = integrate.quad(
        lambda z: np.nan_to_num(special.inv_boxcox(z, exponent)) * normal.pdf(z), -10, 20
    )[0]
    assert fit.predict([40.0])["mean"].item() == pytest.approx(mean - 1, 1e-4)


def test_zero_exposure_rows_are_ignored():
    y = pd.Series([3.0, 0, 5, 4, 0, 6])
    model = cs.OU(0.3, 2.0, 1.4, family=cs.Poisson())
    fit = cs.fit(model, y, exposure=1.0 * (y > 0))
    assert fit.loglik == pytest.approx(cs.loglik(model, y[y > 0]))
    assert not fit.forecast(1, exposure=0.0).to_numpy().any()


def test_student_t_scale_includes_noise_sd():
    model = cs.Constant(0.0, 0.0, family=cs.StudentT(0.3, 4.0))
    y = np.array([0.5, -2.0])
    expected = stats.t(4.0, 0.0, np.hypot(0.3, [0.4, 1.0])).logpdf(y).sum()
    assert cs.loglik(model, y, t=[0, 1], noise_sd=[0.4, 1.0]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [cs.Poisson(), cs.NegativeBinomial(), cs.Gamma()])
@pytest.mark.parametrize("leaf", [cs.Brownian, cs.Trend])
@pytest.mark.parametrize(
    "y", [[20, 25, 17, 22] * 10 + [0] * 20, [0] * 45 + [20] * 15, [0, 0, 0, 200]]
)
def test_default_link_limits_forecast_means(y, leaf, family):
    y = pd.Series(y) + (0 if family.discrete else 0.01)
    fit = cs.fit(leaf(family=family), y)
    assert fit.model.family.link == cs.BentLog(y.max())
    assert eval(repr(fit.model), vars(cs)) == fit.model
    assert fit.forecast(28)["mean"].max() < 10 * y.max()


def test_explicit_log_link_extrapolates_exponentially():
    y = pd.Series(np.random.default_rng(0).poisson(5 * 1.15 ** np.arange(40)))
    fit = cs.fit(cs.Trend(family=cs.Poisson(link="log")), y)
    assert fit.forecast(10)["median"].iloc[-1] == pytest.approx(5 * 1.15**49, rel=0.25)


def test_nearly_constant_covariates_do_not_explode_forecasts():
    y = pd.Series(np.random.default_rng(0).poisson(5, 120))
    model = cs.Brownian(family=cs.Poisson())
    price = np.where(y.index % 40 == 10, 49.8, 49.9)
    fit = cs.fit(model + cs.Regression("price"), y, X={"price": price})
    with pytest.raises(ValueError, match=r"X\['price'\] is 65.9 here"):
        fit.forecast(1, X={"price": [65.9]})
    fit = cs.fit(model + cs.Regression("flag"), y, X={"flag": 0.0})
    assert 3 < fit.forecast(1, X={"flag": [1.0]})["mean"].item() < 8


def test_weekly_zeros_are_forecast_near_zero():
    week = np.tile([1, 1, 1, 1.1, 1.3, 1.5, 0], 40)
    sales = 2000 * week * np.random.default_rng(3).lognormal(0, 0.15, 280)
    y = pd.Series(sales.round(2), pd.date_range("2022-01-03", periods=280))
    forecast = cs.fit(cs.suggest(y), y).forecast(7)
    assert forecast["upper"].iloc[-1] < 100 < 1000 < forecast["lower"].iloc[:-1].min()
