"""Forecasts and effects under the families that `suggest` returns."""

import numpy as np
import pandas as pd
import pytest

import composable_ssm as cs


def test_the_mean_of_counts_stays_near_their_rate_after_runs_of_zeros():
    weeks = pd.date_range("2019-01-06", periods=104, freq="W")
    counts = np.random.default_rng(0).poisson(1.5, (104, 5)) * ~weeks.month.isin([6, 7, 8])[:, None]
    wide = pd.DataFrame(counts, weeks)
    for y in (cs.Panel(wide), wide[0]):
        mean = (
            cs.fit(cs.suggest(y), y, progress=False).forecast(12)["mean"].groupby(level=-1).mean()
        )
        assert mean.between(1.0, 2.0).all()


def test_a_brief_peak_of_sparse_counts_is_still_fitted():
    is_promoted = np.arange(300) % 30 == 0
    y = pd.Series(np.random.default_rng(0).poisson(np.where(is_promoted, 10, 0.2)))
    model = cs.Constant(family=cs.Poisson(inferred=True)) + cs.Regression("promoted")
    forecast = cs.fit(model, y, X={"promoted": is_promoted}).forecast(2, X={"promoted": [0, 1]})
    expected = y.groupby(is_promoted).mean().tolist()
    assert forecast["mean"].tolist() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_coefficients_under_power_are_in_the_units_of_y(exponent):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"promoted": np.arange(300) % 5 == 0, "price": rng.normal(50, 1, 300)}) * 1.0
    mean = 100 + 100 * X["promoted"] - 4 * (X["price"] - 50)
    wide = pd.DataFrame(mean.to_numpy()[:, None] + rng.normal(0, 3, (300, 3)))
    model = cs.Constant(family=cs.Power(exponent)) + cs.Regression(["promoted", "price"])
    panel_fit = cs.fit(model, cs.Panel(wide), X=X)
    for effects in (cs.fit(model, wide[0], X=X).coefficients(), panel_fit.coefficients(by=[])):
        assert effects.loc["promoted", "mean"] == pytest.approx(100, rel=0.03)
        assert effects.loc["price", "mean"] == pytest.approx(-4, rel=0.2)
        width = effects["upper"] - effects["lower"]
        assert (width / effects["sd"]).tolist() == pytest.approx([3.92, 3.92], rel=0.01)


def test_volatility_is_estimated_from_censored_rows_too():
    demand = pd.Series(np.random.default_rng(0).normal(30, 5, 200))
    demand[0] = 40.0
    model = cs.Constant() + cs.Volatility(cs.OU())
    fit = cs.fit(model, demand.clip(upper=32), censored=(demand > 32) * 1)
    forecast = fit.forecast(1).iloc[0]
    assert forecast["mean"] == pytest.approx(30, abs=1)
    assert forecast["sd"] == pytest.approx(5, rel=0.25)
