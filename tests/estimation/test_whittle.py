"""The debiased Whittle likelihood, against its definition by dense covariance matrices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal

import composable_ssm as cs
from composable_ssm.data.series_reader import read_series
from composable_ssm.estimation.log_posterior import LogPosterior
from composable_ssm.estimation.problem import SeriesProblem
from composable_ssm.estimation.whittle import WhittleObjective, maximize_whittle
from composable_ssm.inference.dispatch import select_engine

# Prewhitening drops one row, which leaves 10 complete periods.
TIMES = 0.5 * np.arange(81)
LAGS = np.abs(TIMES[:, None] - TIMES)
PERIOD = 4.0
FIRST_SERIES = np.zeros(1, int)
MODELS = {
    "stationary": cs.OU(mean=0.0),
    "random walk": cs.Brownian() + cs.OU(mean=0.0),
    "seasonal": cs.OU(mean=0.0) + cs.Seasonal(PERIOD, 2, cs.OU(mean=0.0)),
}


def simulate_autoregression(rng, size, coefficient=0.8):
    """Return an AR(1) series with stationary sd 1."""
    noise = rng.normal(0, np.sqrt(1 - coefficient**2), size)
    return signal.lfilter([1], [1, -coefficient], noise)


def simulate_series():
    rng = np.random.default_rng(0)
    values = simulate_autoregression(rng, len(TIMES)) + rng.normal(0, 0.5, len(TIMES))
    return pd.Series(values + np.sin(2 * np.pi * TIMES / PERIOD), TIMES)


def build_posterior(model, y):
    problem = SeriesProblem.from_model(model, *read_series(model, y, None, {}).observed)
    return LogPosterior([problem], select_engine(None, model))


def compute_covariance(parameters):
    covariance = parameters["observation.sd"] ** 2 * np.eye(len(TIMES))
    covariance += parameters["ou.sd"] ** 2 * np.exp(-LAGS / parameters["ou.timescale"])
    covariance += parameters.get("brownian.sigma", 0.0) ** 2 * np.minimum.outer(TIMES, TIMES)
    if "seasonal.sd" in parameters:
        waves = np.cos(2 * np.pi * LAGS / PERIOD) + np.cos(4 * np.pi * LAGS / PERIOD)
        decay = np.exp(-LAGS / parameters["seasonal.timescale"])
        covariance += parameters["seasonal.sd"] ** 2 * decay * waves
    return covariance


def make_dense_log_posterior(objective, y):
    """Return the oracle. It takes only the prior and the prewhitening from ``objective``."""
    posterior = objective.posterior
    identity = np.eye(len(y))
    prewhitening = identity[1:] - objective.periodograms[0].whitening * identity[:-1]
    transform = np.fft.rfft(prewhitening, axis=0, norm="ortho")[1:]
    power = np.abs(transform @ y.to_numpy()) ** 2

    def compute_log_posterior(point):
        vector = posterior.to_vectors(point[None], FIRST_SERIES)[0]
        covariance = compute_covariance(dict(posterior.space.from_vector(vector)))
        expected_power = np.vecdot(transform, transform @ covariance).real
        log_prior = posterior.log_prior(point[None], FIRST_SERIES)[0][0]
        return log_prior - np.sum(np.log(expected_power) + power / expected_power)

    return compute_log_posterior


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradient_match_the_dense_definition(name):
    y = simulate_series()
    objective = WhittleObjective(build_posterior(MODELS[name], y), FIRST_SERIES)
    compute_expected = make_dense_log_posterior(objective, y)
    point = np.random.default_rng(1).normal(0, 0.5, len(objective.posterior.space))
    value, gradient, _ = objective.evaluate_points(point[None], FIRST_SERIES)
    assert value[0] == pytest.approx(compute_expected(point), rel=1e-9)
    assert_allclose(gradient[0], optimize.approx_fprime(point, compute_expected), atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_optimum_is_near_scipy(name):
    y = simulate_series()
    posterior = build_posterior(MODELS[name], y)
    compute_expected = make_dense_log_posterior(WhittleObjective(posterior, FIRST_SERIES), y)
    start = np.full(len(posterior.space), 1.5)
    actual = maximize_whittle(posterior, start[None, None]).point[0]
    maximum = -optimize.minimize(lambda point: -compute_expected(point), actual).fun
    assert compute_expected(start) < maximum - 10
    assert compute_expected(actual) > maximum - 1


@pytest.mark.parametrize("missing_fraction", [0.0, 0.05])
def test_estimates_recover_the_simulated_parameters(missing_fraction):
    rng = np.random.default_rng(0)
    y = pd.Series(100 + simulate_autoregression(rng, 6000, 0.9) + rng.normal(0, 0.5, 6000))
    y[rng.random(len(y)) < missing_fraction] = np.nan
    estimates = cs.fit(cs.OU(), y, "whittle").params
    actual = [estimates[name] for name in ("ou.sd", "ou.timescale", "observation.sd")]
    assert_allclose(actual, [1.0, -1 / np.log(0.9), 0.5], rtol=0.2)
