"""Forecast and backtest times follow the calendar inferred from the data."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import composable_ssm as cs

HOURS = pd.date_range("2024-02-05", periods=168 * 12, freq="h", tz="Europe/London")
DAYS = pd.date_range("2024-01-01", periods=140)
LAST_THURSDAY = pd.offsets.LastWeekOfMonth(weekday=3)
OFFICE = HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17) & (HOURS.day_of_week < 5)]
SHOP = (HOURS.hour >= 8) & (HOURS.hour < np.where(HOURS.day_of_week == 5, 13, 20))
SCHEDULES = {
    "office": OFFICE,
    "short Saturdays": HOURS[SHOP & (HOURS.day_of_week < 6)],
    "daylight": HOURS[(HOURS.hour > 5) & (HOURS.hour < 21)],
    "meals": HOURS[HOURS.hour.isin([8, 12, 19])],
    "closed on Mondays": DAYS[DAYS.day_of_week > 0],
    "three a week": DAYS[DAYS.day_of_week.isin([0, 2, 4])],
    **{
        str(freq): pd.DatetimeIndex(list(pd.date_range("2001-01-01", periods=60, freq=freq)))
        for freq in ("BMS", "BQE", "WOM-3FRI", LAST_THURSDAY, "2W-TUE", "4W-FRI", "5h", "36h", "2D")
    },
}


def fit_on_index(index):
    return cs.fit(cs.Brownian(), pd.Series(np.cos(np.arange(len(index)) ** 2), index))


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("missing", [0.0, 0.1])
def test_calendar_is_inferred_from_times(name, missing):
    past = SCHEDULES[name][:-20]
    future = SCHEDULES[name][-20:]
    is_retained = np.random.default_rng(0).random(len(past)) >= missing
    is_retained[-1] = True
    assert list(fit_on_index(past[is_retained]).forecast(20).index) == list(future)


@pytest.mark.parametrize("seed", range(20))
def test_randomly_missing_rows_do_not_imply_a_schedule(seed):
    rng = np.random.default_rng(seed)
    for times in (HOURS[: rng.integers(30, 600)], DAYS[: rng.integers(10, 60)]):
        is_retained = rng.random(len(times)) > rng.uniform(0.05, 0.3)
        forecast_times = fit_on_index(times[is_retained]).forecast(200).index
        assert (forecast_times[1:] - forecast_times[:-1]).nunique() == 1


def test_an_index_keeps_its_own_frequency():
    freq = pd.offsets.CustomBusinessDay(weekmask="Mon Tue Wed Sun", holidays=["2019-02-05"])
    index = pd.date_range("2019-01-02", periods=30, freq=freq)
    assert list(fit_on_index(index[:8]).forecast(22).index) == list(index[8:])


def test_horizon_durations_and_frequencies_give_expected_times():
    fit = fit_on_index(pd.date_range("2020-01-01", periods=40, freq="B"))
    assert len(fit.forecast("year")) == 262
    assert fit.forecast(1, "5m").index[0] == pd.Timestamp("2020-02-25 00:05")
    centuries = fit_on_index(pd.date_range("1700-01-01", periods=320, freq="YS").as_unit("ns"))
    assert len(centuries.interpolate("MS")) == 319 * 12 + 1


@pytest.mark.parametrize("horizon", [1, 4, 8, 50, "1D"])
def test_backtest_on_a_schedule_has_the_requested_origin_count(horizon):
    y = pd.Series(np.cos(np.arange(len(OFFICE)) ** 2), OFFICE)
    rows_per_origin = cs.backtest(cs.Brownian(), y, horizon, origins=5).groupby("origin").size()
    assert len(rows_per_origin) == 5
    assert isinstance(horizon, str) or (rows_per_origin == horizon).all()


def test_origins_avoid_long_gaps():
    times = np.r_[np.arange(30), 100 + np.arange(3), 200 + np.arange(3)]
    y = pd.Series(np.cos(times**2), times)
    assert len(cs.backtest(cs.Brownian(), y, 2, origins=6).groupby("origin")) == 6


def build_fiscal_months(week_counts, first_year, year_count):
    """Return month ends of a retail year that ends on the Saturday nearest to January 31."""
    year_end = pd.offsets.FY5253(weekday=5, startingMonth=1, variation="nearest")
    ends = pd.date_range(f"{first_year}-01-01", periods=year_count + 1, freq=year_end)
    offsets = pd.to_timedelta(7 * np.cumsum(week_counts * 4)[:-1], "D")
    return pd.DatetimeIndex([day for a, b in pairwise(ends) for day in (*(a + offsets), b)])


DECADE = pd.date_range("2015-01-01", "2024-12-31")
DATE_PATTERNS = {
    "4-4-5": pd.Timestamp("2019-01-06") + pd.to_timedelta(np.cumsum([28, 28, 35] * 20), "D"),
    "5-4-4": pd.Timestamp("2020-03-03 09:30") + pd.to_timedelta(np.cumsum([35, 28, 28] * 20), "D"),
    "4-5-4 with 53 weeks": build_fiscal_months([4, 5, 4], 2014, 11),
    "4-4-5 starts with 53 weeks": build_fiscal_months([4, 4, 5], 2014, 11) + pd.Timedelta("1D"),
    "10th and 25th": DECADE[DECADE.day.isin([10, 25])],
    "1st and 16th": DECADE[DECADE.day.isin([1, 16])],
    "dekads": DECADE[DECADE.day.isin([10, 20]) | DECADE.is_month_end],
    "30th": DECADE[DECADE.day == np.minimum(30, DECADE.days_in_month)],
    "twice in a week": DECADE[DECADE.day.isin([1, 3])],
}


@pytest.mark.parametrize("name", DATE_PATTERNS)
@pytest.mark.parametrize("missing_fraction", [0.0, 0.1])
def test_forecast_continues_date_pattern(name, missing_fraction):
    past = DATE_PATTERNS[name][:-22]
    is_present = np.random.default_rng(0).random(len(past)) >= missing_fraction
    is_present[-1] = True
    assert list(fit_on_index(past[is_present]).forecast(22).index) == list(
        DATE_PATTERNS[name][-22:]
    )


def test_fixed_step_is_not_taken_for_days_of_the_month():
    index = pd.DatetimeIndex(list(pd.date_range("2023-04-01", periods=10, freq="30D")))
    assert list(fit_on_index(index[:4]).forecast(6).index) == list(index[4:])


def add_jitter(times, min_seconds, max_seconds, seed=0):
    seconds = np.random.default_rng(seed).integers(min_seconds, max_seconds, len(times))
    return times + pd.to_timedelta(seconds, "s")


@pytest.mark.parametrize("name", ["office", "short Saturdays", "meals", "closed on Mondays"])
@pytest.mark.parametrize("seconds", [(-2, 3), (0, 90), (-240, -1), (-300, 300)])
def test_forecast_continues_jittered_opening_hours(name, seconds):
    past = add_jitter(SCHEDULES[name][:-20], *seconds)
    assert list(fit_on_index(past).forecast(20).index) == list(SCHEDULES[name][-20:])


def test_jitter_does_not_change_the_step_of_continuous_data():
    index = fit_on_index(add_jitter(HOURS[:200], -60, 60)).forecast(50).index
    assert set(index[1:] - index[:-1]) == {pd.Timedelta("1h")}


def test_backtest_scores_full_horizon_under_jitter():
    y = pd.Series(np.cos(np.arange(len(OFFICE)) ** 2), add_jitter(OFFICE, -90, 90))
    assert cs.backtest(cs.Brownian(), y, 4, origins=6).groupby("origin").size().tolist() == [4] * 6


@pytest.mark.parametrize(
    "times", [DATE_PATTERNS[name] for name in ("4-4-5", "4-5-4 with 53 weeks", "dekads")] + [OFFICE]
)
def test_saved_stream_keeps_its_schedule(times, tmp_path):
    past = add_jitter(times[:-5], -60, -1) if times is OFFICE else times[:-5]
    fit_on_index(past).stream().save(tmp_path / "stream")
    assert list(cs.load(tmp_path / "stream").forecast(5).index) == list(times[-5:])


@pytest.mark.parametrize(
    ("zone", "skip_date", "hour"),
    [
        ("Africa/Cairo", "2024-04-26", 0),
        ("America/Santiago", "2023-09-03", 0),
        ("Europe/Berlin", "2024-03-31", 2),
    ],
)
@pytest.mark.parametrize("days_after_skip", [-3, 0, 30])
def test_forecast_keeps_local_time_after_skipped_hour(zone, skip_date, hour, days_after_skip):
    start = pd.Timestamp(skip_date) + pd.Timedelta(days=days_after_skip - 59, hours=hour)
    local_times = pd.date_range(start, periods=310)
    times = local_times.tz_localize(zone, np.ones(310, bool), nonexistent="shift_forward")
    assert list(fit_on_index(times[:60]).forecast(250).index) == list(times[60:])


def test_daily_periods_include_a_skipped_midnight():
    hours = pd.date_range("2024-04-23", "2024-04-28 23:00", freq="h", tz="Africa/Cairo")
    expected = pd.Series(np.cos(np.arange(len(hours)) ** 2), hours).resample("D").sum()
    actual = fit_on_index(hours).predict(pd.period_range("2024-04-23", periods=6), aggregate="sum")
    assert list(actual.index) == list(expected.index)
    np.testing.assert_allclose(actual["mean"], expected)
    assert fit_on_index(hours[:80]).forecast(1, "D", aggregate="sum").index[0] == expected.index[3]


@pytest.mark.parametrize(
    ("freq", "pandas_freq"),
    [("W", "W"), ("W-WED", "W-WED"), ("M", "ME"), ("Q-NOV", "QE-NOV"), ("BME", "BME")],
)
def test_aggregated_periods_match_resample(freq, pandas_freq):
    days = pd.date_range("2024-01-03", "2024-10-10")
    sums = pd.Series(np.cos(np.arange(len(days)) ** 2), days).resample(pandas_freq).sum()
    actual = fit_on_index(days).interpolate(freq, aggregate="sum")["mean"]
    assert list(actual.index) == list(sums.index[:-2] + pd.Timedelta("1D"))
    np.testing.assert_allclose(actual, sums.iloc[1:-1])
    assert (
        fit_on_index(days).forecast(1, freq, aggregate="sum").index[0] == sums.index[-2] + DAYS.freq
    )
