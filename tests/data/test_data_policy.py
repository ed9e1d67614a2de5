"""Absent rows, ties, ended series and key dtypes are read alike by every call."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import composable_ssm as cs

DAYS = pd.date_range("2024-01-01", periods=40, name="ds")
# Fully bound, so that a fit is quick and an update must equal a single pass.
LEVEL = cs.Brownian(0.3, initial_mean=100, initial_sd=100, family=cs.Gaussian(1.0))
PREDICTION_COLUMNS = ["mean", "sd"]


def make_wide(values):
    return pd.DataFrame(values, pd.date_range(DAYS[0], periods=len(values), name="ds"))


def make_levels():
    return make_wide(100 + np.random.default_rng(0).normal(size=(len(DAYS), 4)))


def make_long(wide):
    return wide.melt(ignore_index=False, var_name="unique_id", value_name="y").reset_index()


def make_sales(day_count=40):
    return make_wide(np.random.default_rng(0).poisson(0.7, (day_count, 8)))


def forecast_total(result):
    return result.forecast(1, by=[])["mean"].item()


def assert_later_rows_match_single_pass(past, later, expected):
    fit = cs.fit(LEVEL, past)
    stream = fit.stream(guard=None)
    stream.update(later)
    for result in (fit.update(later), stream):
        assert_allclose(result.forecast(2), cs.fit(LEVEL, expected).forecast(2))


@pytest.mark.parametrize("skipped_fraction", [0.1, 0.35])
@pytest.mark.parametrize(
    "frequencies", [[9, 24, 34, 24, 9], [20] * 5, [15, 5, 10, 20, 50], [40, 15, 10, 10, 25]]
)
def test_ratings_with_skipped_days_get_no_zeros(frequencies, skipped_fraction):
    rng = np.random.default_rng(0)
    ratings = make_wide(rng.choice(np.arange(1, 6), (60, 20), p=np.divide(frequencies, 100)))
    table = make_long(ratings).sample(frac=1 - skipped_fraction, random_state=0)
    assert cs.Panel(table)[0].min() >= 1
    with pytest.raises(ValueError, match="absent="):
        cs.fit(LEVEL, table)


@pytest.mark.parametrize("rates", [0.1, 0.7, 2.5, np.geomspace(0.2, 8, 20)])
def test_counts_without_their_zeros_get_them(rates):
    counts = make_wide(np.random.default_rng(0).poisson(rates, (100, 20)))
    assert cs.Panel(make_long(counts).query("y > 0"))[3].tolist() == counts[3].tolist()


def test_absent_zeros_continue_in_later_rows():
    sales = make_sales()
    sales.iloc[30:, 2] = 0
    sales.iloc[35] = 0
    table = make_long(sales).query("y > 0")
    is_past = table["ds"] < DAYS[30]
    past = cs.Panel(table[is_past], absent="zero")
    assert_later_rows_match_single_pass(past, table[~is_past], cs.Panel(sales))


def test_a_stream_round_has_zeros_but_keeps_nan_missing():
    sales = make_sales()[[0, 1, 2]].astype(float)
    sales.iloc[-1] = [2, np.nan, 0]
    stream = cs.fit(LEVEL, cs.Panel(sales[:-1], absent="zero")).stream(guard=None)
    stream.update(DAYS[-1], {0: 2, 1: np.nan})
    with pytest.raises(ValueError, match="one call"):
        stream.update(DAYS[-1], {2: 1})
    assert_allclose(stream.forecast(1), cs.fit(LEVEL, cs.Panel(sales)).forecast(1))


def test_absent_zeros_take_covariates_of_their_time_only():
    table = make_long(make_sales())
    table["weekend"] = (table["ds"].dt.day_of_week > 4) * 1.0
    table["price"] = np.random.default_rng(1).uniform(1, 2, len(table))
    table = table[table.groupby("ds")["y"].transform("sum") > 0]
    panel = cs.Panel(table.query("y > 0"), absent="zero")
    model = LEVEL + cs.Regression("weekend")
    assert_allclose(cs.fit(model, panel).coefficients(), cs.fit(model, table).coefficients())
    with pytest.raises(ValueError, match="'price' is unknown"):
        cs.fit(LEVEL + cs.Regression("price"), panel)


def test_ties_are_summed_in_later_rows():
    wide = make_levels()
    table = pd.concat([make_long(wide / 4), make_long(3 * wide / 4)])
    is_past = table["ds"] < DAYS[30]
    past = cs.Panel(table[is_past], ties="sum")
    assert_later_rows_match_single_pass(past, table[~is_past], cs.Panel(wide))
    untied = cs.fit(LEVEL, make_long(wide[:30]))
    with pytest.raises(ValueError, match="ties="):
        forecast_total(untied.update(table[~is_past]))


@pytest.mark.parametrize(
    ("keys", "later_keys"),
    [
        ([7, 8, 9, 10], ["7", "8", "9", "10"]),
        (["007", "008", "009", "010"], [7, 8, 9, 10]),
        (["1", "2", "3", "4"], [1.0, 2.0, 3.0, 4.0]),
        (pd.Categorical([1, 2, 3, 4]), ["1", "2", "3", "4"]),
    ],
)
def test_later_keys_are_converted_to_the_fitted_dtype(keys, later_keys):
    table = make_long(make_levels())
    is_past = table["ds"] < DAYS[30]
    past, later = (
        rows.assign(unique_id=pd.Index(labels)[rows["unique_id"]])
        for rows, labels in [(table[is_past], keys), (table[~is_past], later_keys)]
    )
    assert_later_rows_match_single_pass(past, later, cs.Panel(make_levels()))


def test_keys_that_cannot_be_converted_are_an_error():
    table = make_long(make_levels())
    with pytest.raises(ValueError, match="dtype"):
        cs.fit(LEVEL, table).update(table.tail(1).assign(unique_id="x"))


def test_a_silent_series_is_forecast_and_its_total_asks_for_ended():
    wide = make_levels()
    wide.iloc[30:, 0] = np.nan
    table = make_long(wide).dropna()
    later = table[table["ds"] >= DAYS[30]]
    first = cs.fit(LEVEL, table[table["ds"] < DAYS[30]])
    stream = first.stream()
    stream.update(later)
    fit = cs.fit(LEVEL, table)
    for result in (fit, cs.fit(LEVEL, cs.Panel(wide)), first.update(later), stream):
        assert_allclose(result.forecast(1)["mean"], 100, atol=3)
        with pytest.raises(ValueError, match="ended="):
            forecast_total(result)
    with pytest.raises(ValueError, match="ended="):
        fit.components(DAYS[-1:], by=[])
    assert_allclose(fit.predict(DAYS[:30], by=[])["mean"], 400, atol=6)
    assert forecast_total(cs.fit(LEVEL, make_long(wide))) == pytest.approx(400, abs=6)


def test_a_stream_retires_and_revives_a_series():
    wide = make_levels()
    stream = cs.fit(LEVEL, cs.Panel(wide[:-2])).stream()
    stream.update(cs.Panel(wide.iloc[[-2], 1:], ended=[0]))
    assert forecast_total(stream) == pytest.approx(300, abs=6)
    stream.update(DAYS[-1], wide.iloc[-1])
    assert forecast_total(stream) == pytest.approx(400, abs=6)


def test_totals_hold_a_series_only_from_its_start_to_its_end():
    wide = make_levels()
    wide.iloc[:10, 0] = np.nan
    wide.iloc[30:, 1] = np.nan
    wide.iloc[20, 2] = np.nan
    expected = wide.interpolate(limit_area="inside").sum(axis=1)
    fit = cs.fit(LEVEL, cs.Panel(make_long(wide).dropna(), ended=[1]))
    assert_allclose(fit.interpolate(by=[])["mean"], expected, atol=7)
    assert_allclose(fit.components(by=[]).sum(axis=1), expected, atol=7)
    assert_allclose(fit.paths(DAYS, 50, by=[]).mean(axis=1), expected, atol=7)
    january = fit.interpolate("MS", aggregate="sum", by=[])["mean"].item()
    assert january == pytest.approx(expected[:31].sum(), abs=3)
    means = cs.fit(LEVEL, cs.Panel(wide, ended=[1])).interpolate()["mean"]
    assert means[1][30:].max() == 0
    assert means[0].min() > 90


def test_a_wide_panel_is_filled_after_an_update_that_lacks_a_column():
    wide = make_levels()
    wide.iloc[-2:, 0] = np.nan
    updated = cs.fit(LEVEL, cs.Panel(wide[:-2])).update(cs.Panel(wide.iloc[-2:, 1:]))
    assert_frame_equal(updated.fill(), cs.fit(LEVEL, cs.Panel(wide)).fill(), check_freq=False)


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("ended", [True, [0]])
def test_a_backtest_ends_a_series_only_after_it_has_stopped(ended, refit):
    wide = make_levels()
    wide.iloc[30:, 0] = np.nan
    run = cs.backtest(LEVEL, cs.Panel(wide, ended=ended), 1, DAYS[[27, 29, 32]], refit, by=[])
    assert_allclose(run["mean"], [400, 400, 300], atol=6)
    assert_allclose(run["y"], wide.sum(axis=1).iloc[[28, 30, 33]])


def test_a_later_zero_does_not_change_what_absent_rows_meant_at_an_origin():
    table = make_long(make_sales(80)).query("y > 0")
    changed = table.assign(y=table["y"].mask(table["ds"] == table["ds"].max(), 0))
    expected, actual = (
        cs.backtest(LEVEL, rows, 3, ["2024-03-10"])[PREDICTION_COLUMNS] for rows in (table, changed)
    )
    assert_frame_equal(actual, expected.loc[actual.index])


@pytest.mark.parametrize("is_panel", [True, False])
def test_a_later_negative_value_rules_out_no_alternative_at_an_origin(is_panel):
    wide = make_wide(np.random.default_rng(0).lognormal(3, 1, (40, 2)))
    changed = wide.copy()
    changed.iloc[-1, 0] = -5.0
    model = cs.Constant(family=cs.Gaussian() | cs.LogNormal())
    expected, actual = (
        cs.backtest(model, cs.Panel(frame) if is_panel else frame[0], 3, 1)[PREDICTION_COLUMNS]
        for frame in (wide, changed)
    )
    assert_frame_equal(actual, expected)


def test_a_panel_backtest_cuts_positional_inputs_at_the_origin():
    X = pd.DataFrame({"x": np.cos(np.arange(len(DAYS)))}, DAYS)
    expected, actual = (
        cs.backtest(LEVEL + cs.Regression("x"), cs.Panel(make_levels()), 3, 1, X=covariates)
        for covariates in (X, X.to_numpy())
    )
    assert_frame_equal(actual, expected)


def test_a_table_of_levels_keeps_key_dtypes_in_parquet():
    table = make_long(make_levels())
    table["region"] = np.where(table["unique_id"] < 2, "north", "south")
    fit = cs.fit(LEVEL, cs.Panel(table, "ds", "y", ["region", "unique_id"]))
    expected = fit.forecast(1, by=[[], ["region"], ["unique_id"]])
    expected.to_parquet(buffer := io.BytesIO())
    actual = pd.read_parquet(buffer).reset_index()
    assert actual["region"].tolist() == ["all", "north", "south", *["all"] * 4]
    assert actual["unique_id"].fillna(-1).tolist() == [-1, -1, -1, 0, 1, 2, 3]
    assert_allclose(actual["mean"], expected["mean"])


def test_shared_terms_stream_under_a_ceiling():
    rng = np.random.default_rng(0)
    values = 100 + np.sin(np.arange(40) / 3)[:, None] + rng.normal(size=(40, 4))
    wide = make_wide(values.clip(max=100.5))
    level = LEVEL.with_family(cs.Gaussian(1.0, bounds=(None, 100.5)))
    model = level + cs.Shared(cs.OU(1.0, "5D"), loadings="equal")
    stream = cs.fit(model, cs.Panel(wide[:30])).stream()
    stream.update(wide[30:])
    expected = cs.fit(model, cs.Panel(wide)).forecast(1, kind="signal")[PREDICTION_COLUMNS]
    assert_allclose(stream.forecast(1, kind="signal")[PREDICTION_COLUMNS], expected, atol=0.1)


def test_a_stream_mixes_alternatives_with_shared_terms(tmp_path):
    rng = np.random.default_rng(0)
    values = 3 + 0.1 * rng.normal(size=(40, 1)) + rng.normal(size=(40, 4)) * [0.2, 0.2, 1, 1]
    wide = make_wide(np.c_[values[:, :2], np.exp(values[:, 2:] - 2)])
    level = cs.Constant(initial_mean=2, initial_sd=5) + cs.Shared(cs.OU(0.1, "5D"), None, "equal")
    fit = cs.fit(level.with_family(cs.Gaussian(0.2) | cs.LogNormal(1.0)), cs.Panel(wide[:-2]))
    assert len(fit.members) == 2
    stream = fit.stream(guard=None)
    stream.save(tmp_path / "stream")
    stream = cs.load(tmp_path / "stream")
    families = [type(candidate[0].model.family) for candidate in fit.members]
    weights = np.zeros((2, 4))
    for key in range(4):
        for candidate, weight in zip(fit[key].members, fit[key].weights, strict=True):
            weights[families.index(type(candidate.model.family)), key] = weight
    tables = [candidate.stream(guard=None).update(wide[-2:-1]) for candidate in fit.members]
    means, densities = ([table[name] for table in tables] for name in ("mean", "log_density"))
    actual = stream.update(wide[-2:-1])
    assert_allclose(actual["mean"], (weights * means).sum(axis=0))
    assert_allclose(np.exp(actual["log_density"]), (weights * np.exp(densities)).sum(axis=0))
    updated = fit.update(cs.Panel(wide[-2:-1]))
    assert_allclose(stream.forecast(2)["sd"], updated.forecast(2)["sd"], 0.05)
    assert forecast_total(stream) == pytest.approx(stream.forecast(1)["mean"].sum())
    with pytest.raises(ValueError, match="cannot give"):
        stream.update(DAYS[-1], {3: -1.0})
