"""The shortcuts that make a large panel of counts fast."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import composable_ssm as cs
from composable_ssm.inference.predictive.count_cdf import ApproximateCountCdf
from composable_ssm.inference.predictive.mixture import PredictiveMixture
from composable_ssm.panel.pooling import subsample


@pytest.mark.parametrize("size", [0.5, 30.0, 1e4])
def test_approximate_count_cdf_matches_a_dense_grid(size):
    rng = np.random.default_rng(0)
    mean = rng.uniform(-2, 6, 60)
    sd = np.geomspace(0.01, 2, 60)
    y = rng.poisson(np.exp(mean + sd * rng.normal(size=60))).astype(float)
    z_scores = np.linspace(-6, 6, 1201)[:, None]
    probabilities = size / (size + np.exp(mean + sd * z_scores))
    family = cs.NegativeBinomial(size)
    mixture = PredictiveMixture(mean[:, None], sd[:, None] ** 2, np.ones((1, 1)), family)
    cdf = ApproximateCountCdf(mixture)
    for counts in (y, y + 1, y + 4, (y - 1).clip(0), y + 20):
        terms = stats.norm.pdf(z_scores) * stats.nbinom.cdf(counts, size, probabilities)
        assert_allclose(cdf(counts, np.arange(60)), 0.01 * terms.sum(axis=0), atol=3e-4)


def test_a_subsampled_population_uses_every_series_for_its_effects(monkeypatch):
    monkeypatch.setattr(subsample, "_MIN_SAMPLE_SIZE", 12)
    rng = np.random.default_rng(0)
    series_count = 48
    frame = pd.DataFrame(
        {"key": np.arange(series_count).repeat(24), "time": np.tile(np.arange(24), series_count)}
    )
    frame["x"] = rng.normal(size=len(frame))
    frame["y"] = 0.7 * frame["x"] + rng.normal(0, 2, len(frame))
    model = cs.Constant() + cs.Regression("x")
    fit = cs.fit(model, cs.Panel(frame, time="time", value="y", keys="key"))
    centered = frame[["x", "y"]] - frame.groupby("key")[["x", "y"]].transform("mean")
    slope = centered["x"] @ centered["y"] / (centered["x"] @ centered["x"])
    standard_error = 2 / np.linalg.norm(centered["x"])
    effect = fit.coefficients(by=[]).loc["x"]
    assert effect["mean"] == pytest.approx(slope, abs=standard_error / 3)
    assert effect["sd"] == pytest.approx(standard_error, rel=0.2)
    assert fit.params["observation.sd"].median() == pytest.approx(2, rel=0.05)
