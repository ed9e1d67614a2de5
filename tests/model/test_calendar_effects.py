import holidays
import numpy as np
import pandas as pd
import pytest

import composable_ssm as cs
from composable_ssm.model.components.holiday_tables import load_country_table

DAYS = pd.date_range("2023-01-01", "2024-12-31")
UNIT_EFFECT = cs.Constant(1.0, 0.0)


def simulate_effect(leaf, times):
    return cs.simulate(leaf.with_family(cs.Gaussian(0.0)), times, seed=0)["y"]


@pytest.mark.parametrize(
    ("rule", "dates"),
    [
        ("Dec 25", ["2023-12-25", "2024-12-25"]),
        ("4th Thu of Nov", ["2023-11-23", "2024-11-28"]),
        ("last Mon of May", ["2023-05-29", "2024-05-27"]),
        ("Easter -2", ["2023-04-07", "2024-03-29"]),
        ("month end", DAYS[DAYS.is_month_end]),
        ("1st Fri", DAYS[(DAYS.day_of_week == 4) & (DAYS.day < 8)]),
    ],
)
def test_a_rule_marks_its_days(rule, dates):
    marked = simulate_effect(cs.Calendar(rule, UNIT_EFFECT), DAYS)
    assert list(DAYS[marked > 0]) == list(pd.DatetimeIndex(dates))


def test_weeks_and_months_count_the_days_in_them():
    weeks = simulate_effect(
        cs.Calendar("Dec 25", UNIT_EFFECT), pd.date_range("2023-12-03", periods=8, freq="W")
    )
    assert weeks.idxmax() == pd.Timestamp("2023-12-31")
    months = simulate_effect(
        cs.Calendar("Sat", UNIT_EFFECT), pd.date_range("2023-01-01", periods=4, freq="MS")
    )
    assert months.tolist() == [4, 4, 4, 5]


@pytest.mark.parametrize(
    "days", ["US", {"fourth": ["2023-07-04", "2024-07-04", "2025-07-04"]}], ids=["code", "own"]
)
def test_a_holiday_is_forecast_without_x(days):
    fourth = (DAYS.month == 7) & (DAYS.day == 4)
    y = pd.Series(100 - 50.0 * fourth + np.random.default_rng(0).normal(size=len(DAYS)), DAYS)
    forecast = cs.fit(cs.Constant() + cs.Holidays(days), y).predict(["2025-07-03", "2025-07-04"])
    assert forecast["mean"].tolist() == pytest.approx([100, 50], abs=3)


def test_invalid_country_rule_or_time_type_raises():
    with pytest.raises(ValueError, match="list_supported_countries"):
        cs.Holidays("Atlantis")
    with pytest.raises(ValueError, match="Smarch"):
        cs.Calendar("Smarch 3")
    with pytest.raises(ValueError, match="needs dates"):
        cs.fit(cs.Calendar("Easter"), [1.0, 2.0, 4.0], t=[0, 1, 2])


def test_suggest_finds_the_week_of_christmas():
    index = pd.date_range("2016-01-03", "2021-03-28", freq="W")
    dip = (index.month == 12) & (index.day >= 25)
    y = pd.Series(1000 - 600 * dip + np.random.default_rng(0).normal(0, 25, len(index)), index)
    assert cs.fit(cs.suggest(y), y).predict(["2021-12-26"])["mean"].item() < 550


def test_suggest_finds_month_ends():
    y = pd.Series(
        1000 + 600 * DAYS.is_month_end + np.random.default_rng(0).normal(0, 30, 731), DAYS
    )
    forecast = cs.fit(cs.suggest(y), y).forecast(59)["mean"]
    assert list(forecast.index[forecast > 1400].day) == [31, 28]


def simulate_level(index, effects, sd=1.0):
    return pd.Series(100 + effects + np.random.default_rng(0).normal(0, sd, len(index)), index)


def count_saturdays(first_days, last_days):
    ends = (last_days + pd.Timedelta("1D")).to_numpy("M8[D]")
    return np.busday_count(first_days.to_numpy("M8[D]"), ends, weekmask="Sat").tolist()


@pytest.mark.parametrize("freq", ["W", "W-WED", "2W", "3D", "M", "2M", "Q", "Q-NOV", "Y-JUN"])
def test_period_counts_its_own_days(freq):
    periods = pd.period_range("2011-02-07", periods=60 if "W" in freq else 12, freq=freq)
    days = pd.date_range(periods[0].start_time, (periods[-1] + 1).start_time, inclusive="left")
    period_indices = periods.start_time.searchsorted(days, side="right") - 1
    expected = np.bincount(period_indices, (days.day_of_week == 5) & (days.day < 8))
    assert (
        simulate_effect(cs.Calendar("1st Sat", UNIT_EFFECT), periods).tolist() == expected.tolist()
    )
    expected = np.bincount(period_indices, days.strftime("%m%d") == "1225")
    assert (
        simulate_effect(cs.Calendar("Dec 25", UNIT_EFFECT), periods).tolist() == expected.tolist()
    )


@pytest.mark.parametrize(
    "ends",
    [
        pd.date_range("2019-01-01", periods=13, freq="QE-JAN"),
        pd.date_range("2019-01-01", periods=13, freq="YE-MAR"),
        pd.date_range("2019-01-01", periods=30, freq="4W"),
        pd.date_range("2019-01-01", periods=30, freq="SME"),
        pd.Timestamp("2019-01-06") + pd.to_timedelta(np.cumsum([28, 28, 35] * 8), "D"),
    ],
    ids=["quarters", "years", "four weeks", "half months", "4-4-5"],
)
def test_fiscal_period_end_counts_days_since_previous_end(ends):
    expected = count_saturdays(ends[:-1] + pd.Timedelta("1D"), ends[1:])
    assert simulate_effect(cs.Calendar("Sat", UNIT_EFFECT), ends[1:]).tolist() == expected


WEEKS = pd.period_range("2018-01-01", periods=260, freq="W")
IS_CHRISTMAS_WEEK = WEEKS.isin([pd.Period(f"{year}-12-25", "W") for year in range(2018, 2023)])
WEEKLY_SALES = simulate_level(WEEKS, 50 * IS_CHRISTMAS_WEEK)


@pytest.mark.parametrize(
    "data",
    [
        WEEKLY_SALES,
        WEEKLY_SALES.reset_index(),
        cs.Panel(pd.DataFrame({"a": WEEKLY_SALES, "b": WEEKLY_SALES + 1})),
    ],
    ids=["series", "table", "panel"],
)
def test_weekly_periods_keep_their_days_when_saved(data, tmp_path):
    cs.fit(cs.Constant() + cs.Calendar("Dec 25"), data, progress=False).save(tmp_path / "fit")
    week = pd.PeriodIndex(["2024-12-25"], freq="W")
    np.testing.assert_allclose(cs.load(tmp_path / "fit").predict(week)["mean"], 150, atol=3)


def test_suggest_finds_rules_for_weekly_periods():
    scored = cs.backtest(cs.suggest, WEEKLY_SALES, 10, origins=1, progress=False)
    assert scored["mean"].iloc[-1] == pytest.approx(150, abs=5)


def test_estimated_date_has_the_effect_of_its_holiday():
    days = pd.date_range("2019", "2032-12-31")
    calendar = holidays.country_holidays("AE", years=range(2019, 2033), language="en_US")
    names = {"Eid al-Fitr", "Eid al-Fitr (estimated)"}
    is_eid = np.array([bool(names & set(calendar.get_list(day))) for day in days])
    assert "estimated" in calendar[days[is_eid][-1]]
    fit = cs.fit(cs.Constant() + cs.Holidays("AE"), simulate_level(days, 50 * is_eid)[:"2023"])
    assert fit.predict(days[is_eid][-1:])["mean"].item() == pytest.approx(150, abs=5)


@pytest.mark.parametrize(("country", "year"), [("ES", 2005), ("US", 2150), ("IN", 2060)])
def test_year_outside_the_country_range_is_rejected(country, year):
    with pytest.raises(ValueError, match=f"a time is in {year}"):
        simulate_effect(
            cs.Holidays(country, process=UNIT_EFFECT), pd.date_range(str(year), periods=5)
        )


def test_first_day_of_the_country_range_is_accepted():
    leaf = cs.Holidays("ES", process=UNIT_EFFECT, named=(), after=1)
    first_year = holidays.country_holidays("ES").start_year
    assert simulate_effect(leaf, pd.date_range(str(first_year), periods=3)).tolist() == [1, 1, 0]


def test_named_is_validated():
    assert cs.Holidays("US", named="Christmas Day").kinds == ("any", "Christmas Day")
    with pytest.raises(ValueError, match="Did you mean 'Christmas Day'"):
        cs.Holidays("US", named=["Christmas"])
    with pytest.raises(ValueError, match="unknown holiday 'fare'"):
        cs.Holidays({"fair": ["2024-05-01"]}, named=["fare"])


def test_saved_fit_is_independent_of_the_holidays_package(tmp_path, monkeypatch):
    y = simulate_level(DAYS, -50.0 * (DAYS.strftime("%m%d") == "1225"))
    fit = cs.fit(cs.Constant() + cs.Holidays("US"), y)
    expected = fit.predict(["2031-12-25"])
    fit.save(tmp_path / "fit")
    load_country_table.cache_clear()
    monkeypatch.delattr(holidays, "country_holidays")
    pd.testing.assert_frame_equal(cs.load(tmp_path / "fit").predict(["2031-12-25"]), expected)
    assert expected["mean"].item() == pytest.approx(50, abs=3)


def test_polars_holiday_table_equals_pandas():
    pl = pytest.importorskip("polars")
    columns = {"ds": ["2024-01-05", "2024-02-05"], "holiday": ["a", "b"]}
    table = pl.DataFrame(columns)
    typed = table.with_columns(pl.col("ds").str.to_date(), pl.col("holiday").cast(pl.Categorical))
    for days in table, typed, typed.lazy():
        assert cs.Holidays(days) == cs.Holidays(pd.DataFrame(columns))
    assert cs.Holidays(typed["ds"]) == cs.Holidays(columns["ds"])


JUMP_MODEL = cs.Brownian() + cs.Jumps()


@pytest.mark.parametrize("year_count", [1, 3])
def test_spikes_do_not_absorb_a_named_holiday(year_count):
    days = pd.date_range(f"{2024 - year_count}-02-01", "2024-01-31")
    y = simulate_level(days, -60.0 * (days.strftime("%m%d") == "1225"), sd=2)
    fit = cs.fit(JUMP_MODEL + cs.Holidays("US", before=1, after=1), y)
    prediction = fit.predict(["2024-11-28", "2024-12-25"])["mean"]
    assert prediction.tolist() == pytest.approx([100, 40], abs=8)


def test_jumps_do_not_absorb_a_holiday_of_several_days():
    days = pd.date_range("2020-12-01", "2024-01-10")
    y = simulate_level(days, 0.0, sd=2)
    for new_year in pd.to_datetime(["2021-02-12", "2022-02-01", "2023-01-22"]):
        y[new_year - pd.Timedelta("1D") : new_year + pd.Timedelta("5D")] -= 60
    fit = cs.fit(JUMP_MODEL + cs.Holidays("CN", before=1, after=1), y)
    prediction = fit.predict(["2024-02-10", "2024-02-13", "2024-05-04"])["mean"]
    assert prediction.tolist() == pytest.approx([40, 40, 100], abs=8)


def test_level_shifts_on_a_holiday_remain_jumps():
    days = pd.date_range("2021-02-01", "2024-01-31")
    y = simulate_level(days, 40.0 * (days.year.to_numpy() - 2021), sd=2)
    fit = cs.fit(JUMP_MODEL + cs.Holidays("US", before=1, after=1), y)
    assert fit.params["brownian.sigma"] < 0.3
    np.testing.assert_allclose(fit.forecast(360)["median"], 220, atol=5)
