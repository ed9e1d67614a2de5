import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import composable_ssm as cs

BASE_MODEL = (
    cs.Brownian(0.3, 0.1, 2.0, 1.0)
    + cs.OU(1.0, 2.0)
    + cs.Seasonal(5.0, 2, cs.OU(0.7, 9.0), decay=1.0)
)
OBSERVED_INTERVALS = pd.IntervalIndex.from_tuples(
    [(0, 1.5), (1.5, 6), (7, 7.5), (7.5, 11)], closed="left"
)
QUERY_INTERVALS = pd.IntervalIndex.from_tuples([(1, 2), (10, 13), (0.5, 8), (6, 7)], closed="left")
Y = pd.Series([3.0, 12.0, 1.0, 9.0], OBSERVED_INTERVALS)


def compute_dense_integral_moments(intervals, aggregate):
    """Return the mean and covariance of the signal's integrals, on a fine grid."""
    t = (np.arange(1300) + 0.5) / 100
    lag = np.abs(np.subtract.outer(t, t))
    waves = sum(np.cos(2 * np.pi * k * lag / 5) / k**2 for k in (1, 2))
    covariance = (
        1 + 0.09 * np.minimum.outer(t, t) + np.exp(-lag / 2) + 0.49 * np.exp(-lag / 9) * waves
    )
    weights = np.array([(interval.left < t) & (t < interval.right) for interval in intervals]) / 100
    weights /= weights.sum(axis=1, keepdims=True) if aggregate == "mean" else 1
    return weights @ (2 + 0.1 * t), weights @ covariance @ weights.T


@pytest.mark.parametrize("aggregate", ["sum", "mean"])
def test_integrals_are_those_of_the_dense_process(aggregate):
    model = BASE_MODEL.with_family(cs.Gaussian(0.2))
    mean, covariance = compute_dense_integral_moments(
        [*OBSERVED_INTERVALS, *QUERY_INTERVALS], aggregate
    )
    observed_covariance = covariance[:4, :4] + 0.04 * np.eye(4)
    expected = stats.multivariate_normal(mean[:4], observed_covariance).logpdf(Y)
    assert cs.loglik(model, Y, aggregate=aggregate) == pytest.approx(expected, rel=1e-3)
    gain = covariance[4:, :4] @ np.linalg.inv(observed_covariance)
    forecast = cs.fit(model, Y, aggregate=aggregate).predict(
        QUERY_INTERVALS, kind="mean", aggregate=aggregate
    )
    assert_allclose(forecast["mean"], mean[4:] + gain @ (Y - mean[:4]), 1e-3)
    assert_allclose(
        forecast["sd"] ** 2, np.diag(covariance[4:, 4:] - gain @ covariance[:4, 4:]), 1e-3
    )


def make_meter_data():
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=1500)
    daily_usage = pd.Series(
        20 + 8 * np.cos(days.day_of_year / 58.1) + rng.normal(0, 0.2, 1500).cumsum(), days
    )
    breaks = days[np.r_[0, rng.integers(10, 45, 45).cumsum()]]
    intervals = pd.IntervalIndex.from_breaks(breaks, closed="left")
    return daily_usage, pd.Series(
        np.diff(daily_usage.cumsum().shift(fill_value=0)[breaks]), intervals
    )


def test_daily_estimates_sum_to_interval_observations(tmp_path):
    daily_usage, y = make_meter_data()
    model = cs.Brownian(family=cs.Gaussian(0.0)) + cs.Seasonal("year", 1, cs.Constant())
    fit = cs.fit(model, y[:-3], aggregate="sum").update(y[-3:])
    days = fit.interpolate("1D", aggregate="sum")
    assert_allclose(days["mean"].groupby(y.index.get_indexer(days.index)).sum(), y, 1e-6)
    assert daily_usage[days.index].between(days["lower"], days["upper"]).mean() > 0.88
    assert fit.params["brownian.sigma"] == pytest.approx(0.2, 0.3)
    months = fit.forecast(2, freq="MS")
    assert (
        daily_usage.resample("MS")
        .sum()[months.index]
        .between(months["lower"], months["upper"])
        .all()
    )
    assert_allclose(
        fit.paths(days.index[:2], 2000).std(axis=1), fit.predict(days.index[:2])["sd"], 0.1
    )
    assert fit.residuals()[4:].std() == pytest.approx(1, 0.3)
    assert "OverIntervals" in str(fit.summary())
    fit.save(tmp_path / "meter")
    assert_frame_equal(cs.load(tmp_path / "meter").forecast(2), fit.forecast(2))


def test_monthly_sums_scale_with_month_length():
    months = pd.period_range("2020-01", periods=24, freq="M")
    y = pd.Series(3.0 * months.days_in_month + np.cos(np.arange(24) ** 2) / 10, months)
    forecast = cs.fit(cs.Brownian() | cs.Trend(), y, aggregate="sum").forecast(2)
    assert_allclose(forecast["mean"], [93, 84], 0.01)


def test_invalid_interval_family_or_index_raises():
    with pytest.raises(ValueError, match="exposure="):
        cs.fit(cs.Brownian(family=cs.Poisson()), Y, aggregate="sum")
    with pytest.raises(ValueError, match="overlaps"):
        cs.fit(cs.Brownian(), Y.set_axis(QUERY_INTERVALS), aggregate="sum")
    with pytest.raises(TypeError, match="IntervalIndex"):
        cs.fit(cs.Brownian(), Y.reset_index(drop=True), aggregate="sum")


def test_a_posterior_and_a_backtest_take_intervals():
    y = make_meter_data()[1][:20]
    model = cs.Brownian()
    fitted = cs.fit(model, y, aggregate="sum").forecast(1)
    sampled = cs.sample(model, y, draws=100, aggregate="sum", seed=0).forecast(1)
    assert_allclose(sampled["mean"], fitted["mean"], 0.05)
    run = cs.backtest(model, y, 2, 2, aggregate="sum")
    assert_allclose(run["mean"], run["y"], 0.15)
