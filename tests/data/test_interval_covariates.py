import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import composable_ssm as cs

INTERVALS = pd.IntervalIndex.from_tuples([(0, 1.5), (1.5, 6), (7, 7.5), (7.5, 11)], closed="left")
QUERY = pd.IntervalIndex.from_tuples([(1, 2), (10, 13), (0.5, 8), (6, 7)], closed="left")
Y = pd.Series([3.0, 12.0, 1.0, 9.0], INTERVALS)
X = pd.DataFrame(
    {
        "load": [1.0, -2.0, 0.5, 3.0, 1.0, -1.0, 2.0, 0.0],
        "shift": ["day", "night", "day", "late", "day", "night", "day", "late"],
    },
    [-1.0, 0.7, 2.0, 3.3, 5.0, 7.2, 9.0, 12.0],
)
GRID = (np.arange(650) + 0.5) / 50
LAGS = np.abs(np.subtract.outer(GRID, GRID))
HELD = X.reindex(GRID, method="ffill")
LOAD_PRODUCTS = np.outer(HELD["load"], HELD["load"])
INDICATORS = pd.get_dummies(HELD["shift"], drop_first=True, dtype=float).to_numpy()
LEAVES = {
    "constant": (cs.Regression("load", cs.Constant(0.0, 2.0)), 4 * LOAD_PRODUCTS),
    "varying": (cs.Regression("load", cs.OU(1.0, 3.0)), np.exp(-LAGS / 3) * LOAD_PRODUCTS),
    "labels": (cs.Regression("shift", cs.Constant(0.0, 2.0)), 4 * INDICATORS @ INDICATORS.T),
    "seasonal": (
        cs.Seasonal(5.0, 1, cs.OU(1.0, 9.0), when="load"),
        np.exp(-LAGS / 9) * np.cos(2 * np.pi * LAGS / 5) * LOAD_PRODUCTS,
    ),
}


@pytest.mark.parametrize(
    ("name", "aggregate"), [*((name, "sum") for name in LEAVES), ("varying", "mean")]
)
def test_integrals_with_covariates_match_dense_process(name, aggregate, tmp_path):
    leaf, kernel = LEAVES[name]
    model = cs.OU(1.0, 2.0, family=cs.Gaussian(0.2)) + leaf
    weights = np.array([(i.left < GRID) & (i.right > GRID) for i in [*INTERVALS, *QUERY]]) / 50
    if aggregate == "mean":
        weights /= weights.sum(axis=1, keepdims=True)
    covariance = weights @ (np.exp(-LAGS / 2) + kernel) @ weights.T
    observed = covariance[:4, :4] + 0.04 * np.eye(4)
    gain = covariance[4:, :4] @ np.linalg.inv(observed)

    cs.fit(model, Y.iloc[:3], aggregate=aggregate, X=X).save(tmp_path / "fit")
    fit = cs.load(tmp_path / "fit").update(Y.iloc[3:], X=X)
    actual = fit.predict(QUERY, kind="mean", aggregate=aggregate, X=X)
    assert fit.loglik == pytest.approx(stats.multivariate_normal(cov=observed).logpdf(Y), 1e-3)
    assert_allclose(actual["mean"], gain @ Y, 2e-3, 2e-3)
    expected_variance = np.diag(covariance[4:, 4:] - gain @ covariance[:4, 4:])
    assert_allclose(actual["sd"] ** 2, expected_variance, 2e-3)
    instants = fit.components(INTERVALS.left, X=X.reindex(INTERVALS.left, method="ffill"))
    assert_allclose(fit.components(), instants, atol=1e-6)


def simulate_monthly_totals():
    rng = np.random.default_rng(0)
    days = pd.date_range("2021-01-01", "2023-12-31")
    covariates = pd.DataFrame({"degree_days": rng.gamma(2, 4, len(days))}, days)
    daily = 10 + 2 * covariates["degree_days"] + rng.normal(0, 0.5, len(days))
    return daily.groupby(days.to_period("M")).sum(), covariates


def test_daily_covariate_explains_monthly_totals():
    y, covariates = simulate_monthly_totals()
    model = cs.Constant() + cs.Regression("degree_days")
    fit = cs.fit(model, y[:-2], aggregate="sum", X=covariates)
    assert fit.coefficients().loc["degree_days", "mean"] == pytest.approx(2, abs=0.05)
    forecast = fit.forecast(2, X=covariates)
    assert_allclose(forecast["mean"], y[-2:], 0.01)
    monthly = covariates.groupby(covariates.index.to_period("M")).mean()
    for equivalent in (
        covariates.to_period("D"),
        monthly,
        monthly.to_timestamp(),
        monthly.values[-2:],
    ):
        assert_frame_equal(fit.forecast(2, X=equivalent), forecast)
    run = cs.backtest(model, y, 1, 2, aggregate="sum", X=covariates)
    assert_allclose(run["mean"], run["y"], 0.01)


def test_covariate_must_cover_each_interval():
    y, covariates = simulate_monthly_totals()
    model = cs.Constant(10.0, 1.0, family=cs.Gaussian(3.0)) + cs.Regression("degree_days")
    with_nan = covariates.copy()
    with_nan.iloc[40] = np.nan
    without_month = covariates.resample("MS").mean().drop("2022-03-01")
    for incomplete in covariates[1:], covariates[:-1], with_nan, without_month:
        with pytest.raises(ValueError, match="up to the end of the interval"):
            cs.loglik(model, y, aggregate="sum", X=incomplete)
