import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs
from composable_ssm.inference.predictive.predictor import Predictor

HOURS = pd.date_range(end="2022-12-31 23:00", periods=48, freq="h")
MONTHS = pd.period_range("2023-01", periods=2, freq="M")
MONTH_ROWS = [slice(0, 31 * 24), slice(31 * 24, 59 * 24)]


def compute_ou_covariance(sd, timescale_hours):
    """Return the covariance of the forecast hours, given the exact value of the last one."""
    hours = np.arange(1, 59 * 24 + 1)
    decay = np.exp(-hours / timescale_hours)
    lags = np.abs(hours[:, None] - hours)
    return sd**2 * (np.exp(-lags / timescale_hours) - np.outer(decay, decay))


@pytest.mark.parametrize(
    ("family", "timescale_hours", "is_subsampled"),
    [(cs.Gaussian(0.0), 240, True), (cs.LogNormal(0.0), 240, True), (cs.Gaussian(0.0), 1, False)],
)
def test_monthly_sums_have_the_exact_moments(family, timescale_hours, is_subsampled, monkeypatch):
    draw_sizes = []
    draw_paths = Predictor.draw_paths

    def record_draw_size(self, query, count, *args):
        draw_sizes.append(len(query.timestamps) * count)
        return draw_paths(self, query, count, *args)

    monkeypatch.setattr(Predictor, "draw_paths", record_draw_size)
    is_log = isinstance(family, cs.LogNormal)
    model = cs.OU(0.3, f"{timescale_hours}h", 0.0, family=family)
    sums = cs.fit(model, pd.Series(float(is_log), HOURS)).predict(MONTHS, aggregate="sum")
    covariance = compute_ou_covariance(0.3, timescale_hours)
    mean = np.zeros(len(covariance))
    if is_log:
        mean = np.exp(np.diag(covariance) / 2)
        covariance = np.outer(mean, mean) * np.expm1(covariance)
    assert_allclose(sums["mean"], [mean[rows].sum() for rows in MONTH_ROWS], atol=1e-3)
    expected_sd = [covariance[rows, rows].sum() ** 0.5 for rows in MONTH_ROWS]
    assert_allclose(sums["sd"], expected_sd, rtol=0.04)
    assert (sum(draw_sizes) < 1e6) == is_subsampled
    assert max(draw_sizes) <= 2**21


def test_period_means_with_volatility_and_jumps_add_up_the_predictions():
    y = pd.Series(np.random.default_rng(0).normal(5, 1, 48), HOURS).drop(HOURS[[30, 40]])
    model = cs.OU(1.0, "6h", 4.0, family=cs.Gaussian(0.3)) + cs.Jumps(0.2, 3.0, 0.01)
    fit = cs.fit(model + cs.Volatility(cs.OU(0.3, "1D", 0.0)), y)
    hours = pd.date_range("2022-12-31", periods=48, freq="h")
    expected = y.reindex(hours).fillna(fit.predict(hours)["mean"]).resample("D").sum()
    actual = fit.predict(pd.period_range("2022-12-31", periods=2), aggregate="sum")["mean"]
    assert_allclose(actual, expected)
