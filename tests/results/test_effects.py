"""Effects and components of covariates, against the truth of simulations."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs

FEATURES = [cs.Log("price"), "promotion", cs.Lag("promotion", "2D"), "weather"]
MODEL = (
    cs.Constant(family=cs.LogNormal())
    + cs.Seasonal("7D", 1, cs.Constant())
    + cs.Regression(FEATURES)
)


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(0)
    index = pd.date_range("2024-01-01", periods=280)
    X = pd.DataFrame(
        {
            "price": rng.uniform(2, 4, 280),
            "promotion": rng.random(280) < 0.2,
            "weather": rng.choice(["dry", "wet"], 280, p=[0.3, 0.7]),
        },
        index,
    )
    promotion = X["promotion"].astype(float)
    signal = 7 - 2 * np.log(X["price"]) + 0.5 * promotion - 0.2 * promotion.shift(2).fillna(0)
    signal += 0.3 * np.sin(2 * np.pi * np.arange(280) / 7) - 0.1 * (X["weather"] == "wet")
    y = np.exp(signal + rng.normal(0, 0.05, 280)).rename("sales")
    return y, X, np.exp(signal + 0.05**2 / 2), cs.fit(MODEL, y, X=X)


def test_effects_are_average_observations_in_the_units_of_y(sales):
    _, X, mean, fit = sales
    table = fit.effects("price", level=0.999)
    expected = (mean * X["price"] ** 2).mean() / table.index**2
    assert_allclose(table.index[[0, -1]], X["price"].agg(["min", "max"]))
    assert_allclose(table["mean"], expected, rtol=0.02)
    assert ((table["lower"] < expected) & (expected < table["upper"])).all()
    assert (table["sd"] < 0.01 * expected).all()
    promotion = fit.effects("promotion")["mean"]
    assert promotion[1.0] / promotion[0.0] == pytest.approx(np.exp(0.5 - 0.2), rel=0.02)
    weather = fit.effects("weather")["mean"]
    assert weather["wet"] / weather["dry"] == pytest.approx(np.exp(-0.1), rel=0.02)


def test_the_response_over_lags(sales):
    fit = sales[3]
    response = fit.effects("promotion", over="lag")["mean"]
    assert list(response.index) == list(pd.to_timedelta([0, 1, 2], "D"))
    baseline = fit.effects("promotion", 0.0)["mean"].iloc[0]
    assert_allclose(response / baseline, np.expm1([0.5, 0.0, -0.2]), atol=0.02)


def test_the_sd_of_a_linear_response_is_that_of_its_coefficient(sales):
    y, X, *_ = sales
    fit = cs.fit(cs.Constant() + cs.Regression("price"), y, X=X)
    expected = fit.coefficients().iloc[0]
    assert_allclose(fit.effects("price", over="lag").iloc[0], expected, rtol=0.1)
    table = fit.components(by_covariate=True)["price"]
    deviation = X["price"] - X["price"].quantile(0.5, "lower")
    assert_allclose(table["mean"], expected["mean"] * deviation, atol=1e-6)
    assert_allclose(table["sd"], expected["sd"] * deviation.abs(), rtol=0.15, atol=1e-6)


def test_components_by_covariate_add_up_and_ignore_units(sales):
    y, X, _, fit = sales
    table = fit.components(kind="mean", by_covariate=True)
    means = table.xs("mean", axis=1, level=1)
    assert list(means) == ["constant", "seasonal", "price", "promotion", "weather"]
    assert_allclose(means.sum(axis=1), fit.interpolate()["median"], rtol=1e-6)
    assert_allclose(means["weather"][X["weather"] == "wet"], 0.0, atol=1e-9)
    baseline = np.exp(7 - 0.1) / X["price"].median() ** 2
    assert_allclose(means["constant"], baseline, rtol=0.02)
    assert (table["constant"]["sd"] < 0.02 * baseline).all()
    in_cents = cs.fit(MODEL, y, X=X.assign(price=100 * X["price"]))
    by_leaf = in_cents.components(kind="mean").xs("mean", axis=1, level=1)
    assert_allclose(by_leaf["constant"], means["constant"], rtol=1e-3)
    assert_allclose(by_leaf["regression"], means.iloc[:, 2:].sum(axis=1), atol=0.2)


def test_plots_and_panels(sales):
    y, X, _, fit = sales
    labels = [ax.get_xlabel() for ax in fit.plot_effects().axes]
    assert labels == ["price", "promotion", "days after a change in promotion", "weather"]
    frames = [X.assign(y=scale * y).rename_axis("ds") for scale in (1, 10)]
    table = pd.concat(frames, keys=["a", "b"], names=["unique_id"]).reset_index()
    panel_fit = cs.fit(MODEL, table, pool="none")
    effects = panel_fit.effects("price", [2.0, 3.0])["mean"]
    assert_allclose(effects["b"], 10 * effects["a"], rtol=0.01)
    assert len(panel_fit.plot_effects("price").axes[0].lines) == 2
    totals = panel_fit.components(by=[], by_covariate=True)
    single = fit.components(kind="mean", by_covariate=True)
    assert_allclose(totals["price"]["mean"], 11 * single["price"]["mean"], rtol=0.01, atol=1e-6)
    plt.close("all")
    with pytest.raises(ValueError, match=r"no effect of 'prize'\. Did you mean 'price'"):
        fit.effects("prize")
