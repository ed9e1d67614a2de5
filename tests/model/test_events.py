import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import composable_ssm as cs

EVENTS = np.r_[np.random.default_rng(0).beta(2, 4, 60) * 10, 2.0, 2.0, 0.0]


def test_the_integral_converges_at_second_order():
    exact = (0.5 + 0.3 * EVENTS).sum() - integrate.quad(lambda t: np.exp(0.5 + 0.3 * t), 0, 10)[0]
    errors = [
        cs.loglik(
            cs.Brownian(0.0, 0.3, 0.5, 0.0, family=cs.Events(cells=cells)), EVENTS, window=(0, 10)
        )
        - exact
        for cells in (20, 40, 80)
    ]
    assert_allclose(np.divide(errors[:2], errors[1:]), 4, 0.01)


def test_a_random_rate_converges_as_the_grid_is_refined():
    default, fine, finer = (
        cs.loglik(cs.OU(1.0, 3.0, 1.0, family=cs.Events((0, 10), cells)), EVENTS, cs.Laplace())
        for cells in (None, 4000, 16000)
    )
    assert abs(fine - finer) < 0.01
    assert abs(default - finer) < 0.1


def test_a_constant_rate_has_the_gamma_posterior():
    start = pd.Timestamp("2020-01-01")
    fit = cs.fit(
        cs.Constant(0.0, 30.0, family=cs.Events()),
        start + pd.to_timedelta(EVENTS, "D"),
        window=(start, "2020-01-21"),
    )
    rate = stats.gamma(len(EVENTS), scale=1 / 20)
    assert_allclose(
        fit.forecast(1).iloc[0][["mean", "lower", "upper"]],
        [rate.mean(), *rate.interval(0.95)],
        0.02,
    )
    counts = fit.counts(["2020-02-01", "2020-02-11", "2020-02-12"]).iloc[0]
    distribution = stats.nbinom(len(EVENTS), 20 / 30)
    assert_allclose(counts[["mean", "sd"]], [distribution.mean(), distribution.std()], 0.02)
    assert_allclose(counts[["lower", "upper"]], distribution.interval(0.95), atol=1)


def test_a_fitted_rate_follows_the_events():
    fit = cs.fit(cs.Matern(1.5, family=cs.Events()), EVENTS, window=(0, 10))
    assert_allclose(fit.counts([0, 5, 10])["mean"], np.histogram(EVENTS, [0, 5, 10])[0], atol=5)
    assert len(fit.plot().lines) == 1
    assert abs(fit.residuals().std() - 1) < 0.15
    assert cs.filter(fit.model, EVENTS, window=(0, 10)).loglik == pytest.approx(fit.loglik, abs=1)


def test_window_is_required_and_must_contain_every_event():
    with pytest.raises(ValueError, match="needs window"):
        cs.fit(cs.OU(family=cs.Events()), EVENTS)
    with pytest.raises(ValueError, match="outside the window"):
        cs.fit(cs.OU(family=cs.Events()), EVENTS, window=(0, 3))
