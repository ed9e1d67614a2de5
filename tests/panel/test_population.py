"""Series with few or no observations, and alternatives that differ in their covariates."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs

MONTHS = pd.date_range("2020-01-01", periods=48, freq="MS")
LEVELS = np.array([150.0, 220.0, 300.0, 380.0, 450.0, 260.0])
MEANS = pd.DataFrame(np.outer(1 + 0.3 * np.cos(MONTHS.month * np.pi / 6), LEVELS), MONTHS)
MODEL = cs.Trend(family=cs.LogNormal()) + cs.Seasonal("year", 1, cs.Constant())


def simulate_sales():
    return MEANS[:36] * np.random.default_rng(0).lognormal(0, 0.05, (36, len(LEVELS)))


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("pool", ["partial", "complete"])
def test_a_short_series_does_not_inflate_the_total(pool, row_count):
    sales = simulate_sales()
    sales.iloc[:-row_count, -1] = np.nan
    fitted = cs.fit(MODEL, cs.Panel(sales), pool=pool)
    updated = cs.fit(MODEL, cs.Panel(sales.iloc[:, :-1]), pool=pool).update(
        cs.Panel(sales.iloc[-row_count:, -1:]), refit=True
    )
    for result in (fitted, updated):
        # Complete pooling shares no seasonal shape, so the short series' pattern stays unknown.
        tolerance = 0.1 if pool == "partial" else 0.3
        assert_allclose(result.forecast(12, by=[])["mean"], MEANS[36:].sum(axis=1), tolerance)
        forecast = result[5].forecast(12)
        assert forecast.index.equals(MONTHS[36:])
        assert (forecast["lower"] < MEANS[5][36:]).all()
        assert (forecast["upper"] > MEANS[5][36:]).all()


def test_a_short_series_keeps_a_specified_initial_sd():
    sales = simulate_sales()
    sales.iloc[:-1, -1] = np.nan
    model = cs.Trend(initial_slope_sd=0.25)
    fitted = cs.fit(model, cs.Panel(sales))
    updated = cs.fit(model, cs.Panel(sales.iloc[:, :-1])).update(cs.Panel(sales.iloc[-1:, -1:]))
    assert fitted[5].params["trend.initial_slope_sd"] == 0.25
    # A new key's parameters are scaled to its size.
    assert updated[5].params["trend.initial_slope_sd"] == pytest.approx(0.25, rel=0.2)


def test_a_short_series_among_long_ones_is_pooled_under_alternatives():
    sales = pd.DataFrame(50 + np.random.default_rng(0).normal(size=(300, 3)))
    sales.iloc[:-1, -1] = np.nan
    fit = cs.fit(cs.Brownian() | cs.Constant(), cs.Panel(sales))
    assert_allclose(fit.forecast(2, by=[])["mean"], 100 + sales.iloc[-1, -1], atol=1)
    assert_allclose(fit[2].weights, fit.weights)


def test_a_key_with_no_observations_is_forecast_in_fit_as_in_update(tmp_path):
    sales = simulate_sales()
    sales[5] = np.nan
    fitted = cs.fit(MODEL, cs.Panel(sales))
    updated = cs.fit(MODEL, cs.Panel(sales.iloc[:, :-1])).update(cs.Panel(sales.iloc[-1:]))
    fitted.save(tmp_path / "fit")
    for result in (fitted, updated, cs.load(tmp_path / "fit")):
        assert result.failures.empty
        forecast = result.forecast(3).loc[5]
        assert_allclose(forecast["mean"], MEANS.iloc[36:39, :-1].mean(axis=1), 0.05)
        pd.testing.assert_frame_equal(
            pickle.loads(pickle.dumps(result[5])).forecast(3),
            forecast,
            check_names=False,
            check_freq=False,
        )
    fitted.stream().save(tmp_path / "stream")
    stream = cs.load(tmp_path / "stream")
    assert_allclose(stream.forecast(3)["mean"], fitted.forecast(3)["mean"], 0.01)
    total = fitted.forecast(2, by=[])["mean"]
    assert_allclose(fitted.components(total.index, by=[]).sum(axis=1), total, 0.01)
    scores = cs.backtest(cs.Brownian(), cs.Panel(sales), 2, 1, by=[])
    assert_allclose(scores["y"], sales[-2:].sum(axis=1))


@pytest.mark.parametrize("effect", [0.0, 5.0])
@pytest.mark.parametrize("is_panel", [False, True])
def test_alternatives_take_covariates_whichever_candidate_is_best(is_panel, effect, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=104)}, pd.date_range("2024-01-01", periods=104))
    walks = pd.DataFrame(rng.normal(size=(104, 2)).cumsum(axis=0), X.index)
    values = walks.add(effect * X["x"], axis=0)
    # Without an effect, the member that reads X is hopeless and would be pruned.
    model = cs.Brownian() | (cs.Brownian() if effect else cs.Constant()) + cs.Regression("x")

    def select_rows(start, stop):
        return cs.Panel(values[start:stop]) if is_panel else values[0][start:stop]

    fit = cs.fit(model, select_rows(0, 100), X=X)
    assert bool(fit.best.core.best.specified_model.columns_read) == bool(effect)
    stream = fit.stream()
    stream.update(select_rows(100, 103), X=X)
    updated = fit.update(select_rows(100, 103), X=X)
    updated.save(tmp_path / "fit")
    expected = walks.iloc[102, : 1 + is_panel] + effect
    for result in (stream, updated, cs.load(tmp_path / "fit")):
        assert_allclose(result.forecast(1, X={"x": 1.0})["mean"], expected, atol=1)
    assert np.isfinite(fit.interpolate()["mean"]).all()
    assert np.isfinite(fit.components(X.index[-1:], X=X)).all(axis=None)
    scores = cs.backtest(model, select_rows(0, 104), 1, 2, refit=False, X=X)
    assert scores["absolute_error"].max() < 4
    with pytest.raises(ValueError, match="no leaf reads it"):
        cs.fit(cs.Brownian() | cs.OU(), select_rows(0, 100), X=X)


def test_a_series_without_covariate_values_uses_the_other_candidate():
    rng = np.random.default_rng(0)
    frame = pd.MultiIndex.from_product([["a", "b"], range(40)], names=["key", "t"]).to_frame(False)
    frame["x"] = rng.normal(size=80)
    frame["y"] = 10 + 3 * frame["x"] * (frame["key"] == "a") + rng.normal(0, 0.1, 80)
    frame.loc[frame["key"] == "b", "x"] = np.nan
    model = cs.Constant() | cs.Constant() + cs.Regression("x")
    fit = cs.fit(model, cs.Panel(frame, "t", "y", "key"))
    assert_allclose(fit.forecast(1, X={"x": 1.0})["mean"], [13, 10], atol=0.2)
    assert_allclose(fit.interpolate()["mean"], frame["y"], atol=0.5)


@pytest.mark.parametrize("process", [cs.Constant(), cs.OU()])
@pytest.mark.parametrize(
    ("pool", "use_update"), [("partial", False), ("partial", True), ("none", True)]
)
def test_a_short_series_interval_allows_for_another_seasonal_shape(process, pool, use_update):
    phases = np.array([0, 1, 2, 3]) * np.pi / 2
    means = 200 + 40 * np.cos(MONTHS.month.to_numpy()[:, None] * np.pi / 6 + phases)
    sales = pd.DataFrame(means + np.random.default_rng(0).normal(0, 4, means.shape), MONTHS)
    past = sales[:36].copy()
    past.iloc[:-1, 1:] = np.nan
    model = cs.Brownian() + cs.Seasonal("year", 1, process)
    if use_update:
        fit = cs.fit(model, cs.Panel(past[[0]]), pool=pool).update(cs.Panel(past.iloc[-1:, 1:]))
    else:
        fit = cs.fit(model, cs.Panel(past), pool=pool)
    forecast = fit.forecast(12).loc[1:]
    truth = sales.iloc[36:, 1:].to_numpy().T.ravel()
    assert ((forecast["lower"] < truth) & (truth < forecast["upper"])).mean() > 0.9
    assert (forecast["upper"] - forecast["lower"]).mean() < 300


def test_spikes_do_not_absorb_a_named_holiday_under_complete_pooling():
    days = pd.date_range("2022-02-01", "2024-01-31")
    means = 100 - 60.0 * (days.strftime("%m%d") == "1225")
    sales = pd.DataFrame(means[:, None] + np.random.default_rng(0).normal(0, 2, (730, 2)), days)
    model = cs.Brownian() + cs.Jumps() + cs.Holidays("US", before=1, after=1)
    fit = cs.fit(model, cs.Panel(sales), pool="complete")
    assert_allclose(fit.predict(["2024-11-28", "2024-12-25"])["mean"], [100, 40] * 2, atol=8)


def test_a_series_with_one_row_is_forecast_at_another_covariate_value():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"key": np.arange(5).repeat(30), "time": np.tile(np.arange(30), 5)})
    frame["x"] = rng.normal(size=150)
    frame["y"] = 50 + 3 * frame["x"] + rng.normal(0, 0.3, 150)
    frame = frame[(frame["key"] < 4) | (frame["time"] == 29)]
    fit = cs.fit(cs.Constant() + cs.Regression("x"), cs.Panel(frame, "time", "y", "key"))
    assert fit[4].forecast(1, X={"x": [2.0]})["mean"].item() == pytest.approx(56, abs=1.5)
