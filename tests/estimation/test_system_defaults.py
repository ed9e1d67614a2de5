import math
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs


def build_velocity_model(damping, sigma, **options):
    return cs.LinearSDE(
        lambda damping: [[0, 1], [0, -damping]],
        noise=lambda sigma: [0, math.sqrt(sigma) ** 2],
        output=[1, 0],
        named={"damping": damping, "sigma": sigma},
        **options,
    )


@pytest.mark.parametrize(("damping", "sigma"), [(1.6, 67.0), (2e-3, 5e-4), (300.0, 2e6)])
def test_named_parameters_reach_optimum_in_any_units(damping, sigma):
    rng = np.random.default_rng(0)
    times = rng.exponential(0.4 / damping, 150).cumsum()
    times[75:] += 8 / damping
    noise = cs.Gaussian(0.03 * sigma / damping**1.5)
    truth = build_velocity_model(damping, sigma, initial_mean=0, initial_cov=0, family=noise)
    y = cs.simulate(truth, times, seed=rng)["y"]
    fit = cs.fit(build_velocity_model(None, None, initial_mean=0, initial_cov=0), y)
    assert fit.loglik > cs.loglik(truth, y) - 0.5
    assert fit.params["linearsde.sigma"] == pytest.approx(sigma, 0.3)


def test_fill_extends_estimated_autoregression_backward():
    y = cs.simulate(cs.AR(1, [0.7], 1.0, family=cs.Gaussian(0.0)), np.arange(100.0), seed=0)["y"]
    model = cs.AR(1, family=cs.Gaussian(0.0))
    fit = cs.fit(model, y.mask(y.index < 2))
    expected = cs.fit(model, y.iloc[2:]).predict([0.0, 1.0])["mean"]
    assert_allclose(fit.fill().iloc[:2], expected, atol=1e-8)
    level = fit.components().iloc[5]["constant", "mean"]
    coefficient = fit.params["ar.coefficients"][0]
    assert expected.iloc[1] == pytest.approx(level + coefficient * (y.iloc[2] - level), abs=0.05)


def compute_next_state(x, u):
    return 0.8 * x + u[0]


@pytest.mark.parametrize(
    "model",
    [
        cs.LinearRecurrence(0.8, 1.0, 0.5, 1.0, initial_mean=1.0, initial_cov=4.0, step=1),
        cs.Recurrence(compute_next_state, 0.5, initial_mean=[1.0], initial_cov=4.0, step=1),
    ],
)
def test_leading_rows_match_dense_posterior(model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"u": rng.normal(size=10)}, np.arange(10.0))
    y = pd.Series(rng.normal(size=10), X.index).mask(X.index < 2)
    fit = cs.fit(model.with_family(cs.Gaussian(0.3)), y, X=X)

    powers = np.tril(0.8 ** np.subtract.outer(range(10), range(10)))
    mean = powers @ np.r_[1.0, X["u"].iloc[:-1]]
    covariance = powers @ np.diag([4.0, *[0.25] * 9]) @ powers.T
    weights = np.linalg.solve(covariance[2:, 2:] + 0.09 * np.eye(8), y.iloc[2:] - mean[2:])
    expected = mean[:2] + covariance[:2, 2:] @ weights
    assert_allclose(fit.fill().iloc[:2], expected, 1e-6)
    assert_allclose(fit.states().iloc[:2, 0], expected, 1e-6)
    assert_allclose(fit.paths([0.0, 1.0], 4000, X=X).mean(axis=1), expected, atol=0.06)
    without_leading_rows = cs.fit(fit.model, y.iloc[2:], X=X)
    assert_allclose(fit.interpolate().iloc[2:], without_leading_rows.interpolate())
    assert_allclose(pickle.loads(pickle.dumps(fit)).fill(), fit.fill())
