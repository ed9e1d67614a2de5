"""Backtests, residuals and anomalies."""

import numpy as np
import pandas as pd
import pytest
from helpers import FAMILY_CASES
from numpy.testing import assert_allclose
from oracles import DenseProcess
from scipy import integrate, stats

import composable_ssm as cs

MODEL = cs.Brownian() + cs.Seasonal("7D", 2)
Y = cs.datasets.delays()[:120].astype(float)


@pytest.mark.parametrize("refit", [True, False])
def test_backtest_uses_no_data_after_the_origin(refit):
    actual = cs.backtest(MODEL, Y, 7, 3, refit)
    origins = actual.index.unique("origin")
    assert list(origins) == list(Y.index[[-22, -15, -8]])
    first_fit = cs.fit(MODEL, Y[: origins[0]])
    for origin in origins:
        expected = (cs.fit(MODEL, Y[:origin]) if refit else first_fit.update(Y[:origin])).forecast(
            7
        )
        assert_allclose(actual.loc[origin, list(expected)], expected, 1e-12)
    corrupted = cs.backtest(MODEL, Y.mask(Y.index > origins[1], 1e6), "7D", origins, refit)
    assert_allclose(corrupted["upper"][:14], actual["upper"][:14], 1e-12)


def test_backtest_scores_match_their_definitions():
    actual = cs.backtest(cs.fit(MODEL, Y).model, Y, 7, level=0.8)
    row = actual.iloc[3]
    distribution = stats.norm(row["mean"], row["sd"])
    crps = (
        integrate.quad(lambda x: distribution.cdf(x) ** 2, -1e3, row["y"])[0]
        + integrate.quad(lambda x: distribution.sf(x) ** 2, row["y"], 1e3)[0]
    )
    assert row["crps"] == pytest.approx(crps)
    error = actual["y"] - actual["mean"]
    inside = error.abs() <= stats.norm.ppf(0.9) * actual["sd"]
    assert_allclose(
        actual.scores(),
        [error.abs().mean(), (error**2).mean() ** 0.5, actual["crps"].mean(), inside.mean()],
    )
    assert len(actual.scores("origin")) == 5


def test_count_crps_matches_its_definition():
    y = pd.Series([3, 0, 9, 4, 5, 1, 7, 2], pd.date_range("2020-01-01", periods=8, freq="MS"))
    actual = cs.backtest(cs.Constant(np.log(2), 0.0, family=cs.Poisson()), y, 2, 2, exposure=2)
    counts = np.arange(60)[:, None]
    assert_allclose(
        actual["crps"],
        ((stats.poisson.cdf(counts, 4) - (counts >= y[4:].to_numpy())) ** 2).sum(axis=0),
        0.08,
    )
    with pytest.raises(ValueError, match="too short"):
        cs.backtest(MODEL, Y, 110)


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_a_true_model_has_normal_residuals_and_few_anomalies(name):
    family, inputs, _ = FAMILY_CASES[name]
    model = cs.OU(0.5, 9.0, 0.5, family=family)
    fit = cs.fit(model, cs.simulate(model, np.arange(600.0), seed=2, **inputs)["y"], **inputs)
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.005
    assert len(fit.anomalies(0.01)) < 15


def test_anomalies_use_leave_one_out_predictions():
    model = cs.Matern(1.5, 3.0, 5.0, family=cs.Gaussian(0.1))
    t = np.arange(40.0)
    y = cs.simulate(model, t, seed=0)["y"]
    y.iloc[20] += 30
    mean, variance = DenseProcess(model, np.delete(t, 20), y.drop(20.0)).predict([20.0])
    actual = cs.fit(model, y).anomalies()
    assert list(actual.index) == [20]
    assert actual["expected"].iloc[0] == pytest.approx(mean[0])
    y.iloc[20] = mean[0] - 2 * np.sqrt(variance[0, 0] + 0.01)
    assert cs.fit(model, y).anomalies(0.1).loc[20, "p_value"] == pytest.approx(
        2 * stats.norm.cdf(-2)
    )
