import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import DenseProcess
from scipy import optimize, stats

import composable_ssm as cs

DAILY = cs.Brownian() + cs.OU() + cs.Seasonal("1D", harmonics=4)


@pytest.fixture(scope="module")
def fit():
    return cs.fit(DAILY, cs.datasets.temperature())


def test_nile_variances_match_published_estimates():
    y = cs.datasets.nile()
    actual = cs.fit(cs.Brownian(), y.to_numpy(), t=y.index.year, estimator="mle").params
    assert actual["observation.sd"] ** 2 == pytest.approx(15099, rel=0.01)
    assert actual["brownian.sigma"] ** 2 == pytest.approx(1469.1, rel=0.01)


def test_explicit_prior_gives_the_dense_mode_and_curvature():
    t = np.arange(15.0)
    prior = stats.gamma(3, scale=0.2)
    y = cs.simulate(cs.OU(2.0, 3.0, 0.0, family=cs.Gaussian(0.5)), t, seed=0)["y"]

    def compute_cost(log_sd):
        model = cs.OU(np.exp(log_sd), 3.0, 0.0, family=cs.Gaussian(0.5))
        return -DenseProcess(model, t, y).loglik - prior.logpdf(np.exp(log_sd)) - log_sd

    best = optimize.minimize_scalar(compute_cost).x
    sd = (
        (compute_cost(best + 1e-3) - 2 * compute_cost(best) + compute_cost(best - 1e-3)) / 1e-6
    ) ** -0.5
    row = cs.fit(cs.OU(prior, 3.0, 0.0, family=cs.Gaussian(0.5)), y).summary().loc["ou.sd"]
    assert_allclose(
        row[["estimate", "lower", "upper"]].astype(float),
        np.exp(best + sd * np.array([0, -1.96, 1.96])),
        2e-3,
    )


@pytest.mark.parametrize("period", [3.7, 23.0, 140.0])
def test_cycle_period_is_recovered_without_an_initial_value(period):
    t = np.cumsum(np.random.default_rng(0).exponential(size=800))
    truth = cs.Cycle(period, 1.0, 30 * period, family=cs.Gaussian(1.0)) + cs.Brownian(
        0.1, 0, 50.0, 0.0
    )
    actual = cs.fit(cs.Cycle() + cs.Brownian(), cs.simulate(truth, t, seed=1)["y"])
    assert actual.params["cycle.period"] == pytest.approx(period, rel=0.08)


def test_exactly_one_leaf_gets_the_level_offset():
    y = cs.datasets.temperature()
    model = cs.OU() + cs.Seasonal("1D", 2)
    original = cs.fit(model, y)
    shifted = cs.fit(model, y + 1e6)
    assert shifted.model.names == ("ou", "seasonal", "constant")
    assert "Constant was appended" in str(shifted.summary())
    assert_allclose(shifted.forecast(5)["mean"] - 1e6, original.forecast(5)["mean"], atol=1e-4)
    assert cs.fit(cs.OU(mean=20.0), y).model.names == ("ou",)
    params = cs.fit(cs.Constant() + cs.Brownian(), y).params
    assert (params["brownian.initial_mean"], params["brownian.initial_sd"]) == (0, 0)


def test_fitted_params_rebuild_the_fitted_model(fit):
    assert fit.model.is_bound
    assert DAILY(fit.params) == DAILY(dict(fit.params)) == fit.model
    assert isinstance(fit.params["ou.timescale"], cs.Days)
    assert cs.loglik(fit.model, cs.datasets.temperature()) == fit.loglik


def test_any_subset_may_be_fixed(fit):
    fixed_params = {
        "ou.timescale": fit.params["ou.timescale"],
        "observation.sd": fit.params["observation.sd"],
    }
    refit = cs.fit(DAILY(fixed_params), cs.datasets.temperature())
    assert refit.params["ou.timescale"] == fixed_params["ou.timescale"]
    assert refit.params["ou.sd"] == pytest.approx(fit.params["ou.sd"], rel=0.01)


def test_result_tables_are_mutually_consistent(fit):
    y = cs.datasets.temperature()
    signal = fit.interpolate(kind="mean")
    components = fit.components()
    assert_allclose(components.xs("mean", axis=1, level=1).sum(axis=1), signal["mean"])
    assert_allclose(fit.states()["ou"], components["ou"])
    filled = fit.fill()
    assert filled[y.notna()].equals(y.dropna())
    assert_allclose(filled[y.isna()], signal["mean"][y.isna()])
    actual = fit.forecast("2D", level=0.8, quantiles=[0.9])
    assert list(actual) == ["mean", "median", "sd", "lower", "upper", "q0.9"]
    assert_allclose(actual["q0.9"], actual["upper"])
    assert actual.index.equals(pd.date_range("2013-09-09", periods=48, freq="h"))
    assert (fit.interpolate("10min").index.minute % 10 == 0).all()
    assert fit.predict([]).shape == (0, 5)


def test_coefficients_equal_least_squares():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(1000, 1, 200), "law": np.arange(200) > 150})
    y = 3 * X["a"] - 2 * X["law"] + rng.normal(size=200)
    fit = cs.fit(cs.Regression(["a", "law"], family=cs.Gaussian(1.0)) + cs.Constant(), y, X=X)
    design = np.c_[X.astype(float), np.ones(200)]
    assert_allclose(fit.coefficients()["mean"], np.linalg.lstsq(design, y)[0][:2], 1e-3)
    assert_allclose(
        fit.coefficients()["sd"], np.diag(np.linalg.inv(design.T @ design))[:2] ** 0.5, 1e-3
    )
    assert fit.summary().loc["regression[law]", "estimate"] == fit.coefficients().loc["law", "mean"]
    high, low = (fit.forecast(3, X={"a": a, "law": 1})["mean"] for a in (1002, 1000))
    assert_allclose(high - low, 2 * fit.coefficients().loc["a", "mean"])
    with pytest.raises(ValueError, match="Pass X="):
        fit.forecast(3)
    with pytest.raises(ValueError, match=r"X\['a'\] is missing in row 0"):
        fit.forecast(3, X=X)


def test_aliased_harmonics_are_named():
    fit = cs.fit(cs.Brownian() + cs.Seasonal("7D", 4), cs.datasets.delays())
    assert "seasonal harmonic 3 and seasonal harmonic 4" in str(fit.summary())
    unaliased = cs.fit(cs.Brownian() + cs.Seasonal("7D", 3), cs.datasets.delays())
    assert "Aliased" not in str(unaliased.summary())
    assert_allclose(fit.forecast(7)["mean"], unaliased.forecast(7)["mean"], 0.1)


def test_plots_match_the_result_and_escape_user_text():
    y = cs.datasets.temperature().rename(r"$\oops <b>$")
    fit = cs.fit(cs.OU(name="$x^$<i>"), y)
    ax = fit.plot("1D")
    assert_allclose(ax.lines[0].get_ydata(), y.dropna()[y.index[-1] - pd.Timedelta("7D") :])
    assert_allclose(ax.lines[2].get_ydata(), fit.forecast("1D")["mean"])
    assert fit.plot(ax=ax) is ax
    for figure, panels in ((ax.figure, 1), (fit.plot_components(), 2), (fit.plot_diagnostics(), 4)):
        figure.canvas.draw()
        assert len(figure.axes) == panels
    assert "<i>" not in fit.summary()._repr_html_()
