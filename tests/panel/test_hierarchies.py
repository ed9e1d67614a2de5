import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import composable_ssm as cs

DAYS = pd.date_range("2022-01-03", periods=120, name="time")
KEYS = ["region", "shop"]


def make_shop_frame(seed=0, days=DAYS):
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(len(days), 1)).cumsum(0)
    values = 100 + common + rng.normal(0, 0.3, (len(days), 6)).cumsum(0)
    columns = pd.MultiIndex.from_product([["north", "south"], [1, 2, 3]], names=KEYS)
    wide = pd.DataFrame(values + rng.normal(size=values.shape), days, columns)
    return wide.melt(ignore_index=False, value_name="y").reset_index()


def make_panel(frame, keys=KEYS, **options):
    return cs.Panel(frame, time="time", value="y", keys=keys, **options)


def make_subject_frame(seed, count=300, visits=6):
    rng = np.random.default_rng(seed)
    times = np.arange(float(visits))[:, None]
    lines = rng.normal(0.5, 1, count) + times * rng.normal(0.15, 0.15, count)
    walks = 0.25 * rng.normal(size=(visits, count)).cumsum(0)
    wide = pd.DataFrame(lines + walks + rng.normal(0, 0.25, walks.shape), times[:, 0])
    return wide.rename_axis("time").reset_index().melt("time", var_name="id", value_name="y")


MODELS = [
    cs.Brownian(),
    cs.Brownian() + cs.Shared(cs.Brownian()),
    (cs.Brownian() | cs.Trend()).with_family(cs.Gaussian() | cs.LogNormal()),
]


@pytest.mark.parametrize("model", [cs.Brownian(), None])
def test_total_sd_reflects_correlation_between_series(model):
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(60, 1)).cumsum(0) + rng.normal(size=(60, 40)).cumsum(0)
    panel = cs.Panel(pd.DataFrame(100 + walks + rng.normal(size=(60, 40)), DAYS[:60]))
    sd = cs.fit(model or cs.suggest(panel), panel).forecast(12, by=[])["sd"].iloc[-1]
    assert 0.6 < sd / np.sqrt(12 * 40**2 + 13 * 40) < 1.6


def test_multilevel_forecast_is_coherent():
    fit = cs.fit(MODELS[2], make_panel(make_shop_frame()))
    table = fit.forecast(3, by=[[], ["region"], KEYS], level=[0.8, 0.95])
    assert {"lower_80", "upper_95"} < set(table)
    sums = table["mean"].groupby(["level", "time"]).sum().unstack("level")
    assert_allclose(sums, sums[["total"] * 3])
    assert_allclose(table.loc["region / shop", "mean"], fit.forecast(3)["mean"])


@pytest.mark.parametrize("model", MODELS)
def test_panel_update_is_idempotent_correctable_and_saveable(model, tmp_path):
    frame = make_shop_frame()
    past = frame[frame["time"] < DAYS[-2]]
    new_rows = frame[frame["time"] >= DAYS[-2]]
    old = cs.fit(model, make_panel(past))
    new = old.update(make_panel(new_rows))
    forecast = new.forecast(2)
    assert forecast.index[0][-1] == DAYS[-1] + pd.Timedelta("1D")
    assert_frame_equal(new.params, old.params)
    assert_frame_equal(new.update(make_panel(new_rows)).forecast(2), forecast)
    wrong = old.update(make_panel(new_rows.assign(y=500.0)))
    assert_frame_equal(wrong.update(make_panel(new_rows)).forecast(2), forecast)
    refitted = cs.fit(model, make_panel(frame)).forecast(2)
    for result in (new, old.update(make_panel(new_rows), refit=True)):
        assert_allclose(result.forecast(2)["mean"], refitted["mean"], atol=0.35)
    new.save(tmp_path / "night")
    assert_frame_equal(cs.load(tmp_path / "night").forecast(2, by=[]), new.forecast(2, by=[]))


def test_an_update_of_a_bound_model_is_conditioning_on_all_rows():
    level = cs.Brownian(0.3, initial_mean=100, initial_sd=5, family=cs.Gaussian(1.0))
    model = level + cs.Shared(cs.Brownian(1.0), loadings="equal")
    frame = make_shop_frame()
    later = frame["time"] > DAYS[100]
    updated = cs.fit(model, make_panel(frame[~later])).update(make_panel(frame[later]))
    assert_frame_equal(updated.forecast(3), cs.fit(model, make_panel(frame)).forecast(3))
    y = frame["y"][:120].set_axis(DAYS)
    assert_frame_equal(
        cs.fit(level, y[:90]).update(y[80:]).forecast(3), cs.fit(level, y).forecast(3)
    )


@pytest.mark.parametrize("model", MODELS)
def test_new_series_is_initialized_from_its_group(model):
    frame = make_shop_frame()
    frame.loc[frame["region"] == "south", "y"] += 100
    new = pd.DataFrame({"time": DAYS[-1], "region": "south", "shop": [4, 5], "y": [150.0, np.nan]})
    forecast = (
        cs.fit(model, make_panel(frame)).update(make_panel(new)).forecast(1)["mean"].droplevel(-1)
    )
    assert forecast["south", 4] == pytest.approx(150, abs=6)
    assert 150 < forecast["south", 5] < 215


def test_monthly_totals_combine_observed_and_forecast_days():
    frame = make_shop_frame(days=DAYS[:100])  # to 12 April
    fit = cs.fit(cs.Brownian(), make_panel(frame))
    months = fit.forecast(2, freq="MS", aggregate="sum", by=[])
    days = fit.forecast(49, by=[])["mean"]
    observed_total = frame.loc[frame["time"] >= "2022-04-01", "y"].sum()
    assert_allclose(months["mean"], days.resample("MS").sum() + np.array([observed_total, 0]))
    paths = fit.paths(days.index, 4000, by=[]).resample("MS").sum()
    assert_allclose(months["sd"], paths.std(axis=1), 0.1)
    single_series = fit["north", 1].interpolate("MS", aggregate="mean")
    y = frame["y"][:100].set_axis(DAYS[:100])
    assert_allclose(single_series["mean"], y["2022-02":"2022-03"].resample("MS").mean())


@pytest.mark.parametrize("refit", [True, False])
def test_a_backtest_scores_each_level_beside_a_naive_forecast(refit):
    frame = make_shop_frame()
    run = cs.backtest(cs.suggest, make_panel(frame), 7, 2, refit, by=[[], ["region"]])
    scores = run.scores()
    assert list(scores.index) == ["total", "region"]
    total = frame.groupby("time")["y"].sum()
    naive = (total - total.shift(7)).abs()[-14:].mean()
    assert scores.loc["total", "baseline_mae"] == pytest.approx(naive)
    assert len(run.scores(by="horizon")) == 14


def test_ended_series_is_excluded_from_totals():
    frame = make_shop_frame()
    frame = frame[(frame["shop"] != 1) | (frame["time"] < DAYS[40])]
    last = frame.loc[frame["time"] == DAYS[-1], "y"].sum()
    ended, missing = (cs.fit(cs.Brownian(), make_panel(frame, ended=e)) for e in (True, False))
    assert ended.forecast(1, by=[])["mean"].item() == pytest.approx(last, rel=0.02)
    assert missing.forecast(1, by=[])["mean"].item() > 1.4 * last
    for rows in (frame, frame.sample(frac=0.8, random_state=0)):
        with pytest.raises(ValueError, match="ended="):
            cs.fit(cs.Brownian(), make_panel(rows)).forecast(1, by=[])


def test_absent_count_rows_are_treated_as_zeros():
    sales = pd.DataFrame(np.random.default_rng(0).poisson(0.7, (120, 20)), DAYS)
    frame = sales.melt(ignore_index=False, var_name="id", value_name="y").reset_index()
    panel = make_panel(frame[frame["y"] > 0], "id")
    total = cs.fit(cs.suggest(panel), panel).forecast(3, by=[])["mean"]
    assert_allclose(total, 14, 0.1)


def test_duplicate_times_error_names_the_omitted_key():
    frame = make_shop_frame().astype({"shop": str})
    with pytest.raises(ValueError, match=r"'shop'.*ties="):
        make_panel(frame, "region")
    north = frame[frame["region"] == "north"].groupby("time")["y"].sum()
    assert_allclose(make_panel(frame, "region", ties="sum")["north"], north)


def test_annual_season_is_detected_across_short_series():
    rng = np.random.default_rng(0)
    index = pd.date_range("2022-01-01", periods=26, freq="MS")
    mean = np.outer(1 + 0.3 * np.cos(index.month * np.pi / 6), rng.uniform(50, 500, 40))
    panel = cs.Panel(pd.DataFrame(mean * rng.lognormal(0, 0.1, mean.shape), index)[:14])
    forecast = cs.fit(cs.suggest(panel), panel).forecast(12, by=[])["mean"]
    assert_allclose(forecast, mean[14:].sum(axis=1), 0.12)


def test_drifts_are_integrated_out():
    fit = cs.fit(cs.Brownian(drift="estimated"), make_panel(make_subject_frame(0), "id"))
    assert 0.16 < fit.population.loc["brownian.sigma", "median"] < 0.34


def test_effects_between_subjects_agree_with_a_mixed_model():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(150).repeat(5), "time": np.tile(np.arange(5.0), 150)})
    frame = frame.assign(treated=frame["id"] % 2 * 1.0, dose=rng.normal(size=750))
    noise = rng.normal(size=150).repeat(5) + rng.normal(0, 0.5, 750)
    frame["y"] = 20 + frame["treated"] + 0.3 * frame["dose"] + noise
    fit = cs.fit(cs.Constant() + cs.Regression(["treated", "dose"]), make_panel(frame, "id"))
    actual = fit.coefficients(by=[])
    mixed = smf.mixedlm("y ~ treated + dose", frame, groups="id").fit()
    assert_allclose(actual["mean"], mixed.params[actual.index], atol=0.02)
    assert_allclose(actual["sd"], mixed.bse[actual.index], 0.15)


def test_group_components_and_plots_match_totals():
    frame = make_shop_frame()
    model = cs.Seasonal("7D", 1) + cs.Brownian()
    fit = cs.fit(model.with_family(cs.LogNormal()), make_panel(frame))
    components = fit.components(DAYS[-3:], by=["region"])
    assert_allclose(components.sum(axis=1), fit.predict(DAYS[-3:], by=["region"])["mean"], 1e-3)
    assert components["seasonal", "mean"].abs().max() < 3
    north, south = fit.plot(5, by=["region"]).axes
    assert (north.get_title(), south.get_title()) == ("north", "south")
    past = frame[frame["region"] == "north"].groupby("time")["y"].sum()
    assert_allclose(north.lines[0].get_ydata(), past[-100:])
    plt.close("all")


def test_update_ends_a_series_and_later_rows_resume_it():
    frame = make_shop_frame()
    fit = cs.fit(cs.Brownian(), make_panel(frame[frame["time"] < DAYS[-2]]))
    new_rows = frame[(frame["time"] == DAYS[-2]) & (frame["shop"] != 1)]
    fit = fit.update(make_panel(new_rows, ended=[("north", 1)]))
    forecast = fit.forecast(1)["mean"].droplevel(-1)
    assert forecast["north", 1] == 0 < forecast["south", 1]
    assert fit.update(make_panel(frame[frame["time"] == DAYS[-1]])).forecast(1)["mean"].min() > 50
    with pytest.raises(KeyError, match="ended="):
        fit.update(make_panel(new_rows, ended=[("west", 1)]))


def test_monthly_forecast_of_quarterly_data_has_no_spurious_season():
    rng = np.random.default_rng(0)
    quarters = pd.date_range("2005-03", periods=48, freq="QS-DEC")
    frame = pd.DataFrame(500 + rng.normal(5, 10, (48, 12)).cumsum(0), quarters)
    fit = cs.fit(cs.Trend() + cs.Seasonal("year", 2, decay="estimated"), cs.Panel(frame))
    total = fit.forecast(6, freq="MS", by=[])["mean"]
    assert total.diff().abs().max() < 100
