"""The Gaussian engine against a dense Gaussian process."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from helpers import compute_analytic_and_fd_gradients
from hypothesis import given
from numpy.testing import assert_allclose
from oracles import DenseProcess
from scipy import stats

import composable_ssm as cs
from composable_ssm import testing
from composable_ssm.inference.kalman import exact, kalman

NOISE = cs.Gaussian(sd=0.3)
ALL_LEAF_MODEL = (
    cs.Trend(0.2, 0.05, 4.0, 1.0, 2.0, 0.1, 0.3, family=NOISE)
    + cs.OU(0.5, 2.0, 0.3, initial_mean=1.0, initial_sd=0.2)
    + cs.Seasonal(3.3, 2, cs.Matern(2.5, sd=[0.5, 0.4, 0.3, 0.0], timescale=9.0), when="flag")
    + cs.Seasonal(7.0, 3, cs.OU(0.4, 20.0), decay=1.2)
    + cs.Regression(["a", "b"], cs.Brownian([0.1, 0.2], 0.01, [1.0, -1.0], 0.5))
    + cs.Cycle(2.5, 0.4, 6.0)
)


def make_covariates(count, rng):
    columns = rng.normal(size=count), rng.normal(size=count), rng.integers(2, size=count)
    return dict(zip(["a", "b", "flag"], columns, strict=True))


def assert_moments_match(frame, mean, covariance, noise=0.0):
    variance = np.diag(covariance) + noise**2
    assert_allclose(frame["mean"], mean, 1e-8, 1e-8)
    assert_allclose(frame["sd"] ** 2, variance, 1e-8, 1e-8)


@given(testing.models(), testing.times())
def test_random_trees_equal_the_dense_process(model, t):
    y = cs.simulate(model, t, seed=1)["y"]
    oracle = DenseProcess(model, t, y)
    fit = cs.fit(model, y)
    assert_allclose(cs.loglik(model, y), oracle.loglik, 1e-8, 1e-8)
    at = np.r_[t[-1] + 3, t[::2], (t[0] + t[-1]) / 2, t[0], t[-1] + 0.5]
    assert_moments_match(fit.predict(at), *oracle.predict(at), model.family.sd)
    components = fit.components(at)
    for name, leaf in zip(model.names, model.leaves, strict=True):
        assert_moments_match(components[name], *oracle.predict(at, [leaf]))


@pytest.mark.parametrize("cached", [kalman._CACHE_FLOATS, 1])
def test_covariates_and_noise_sd_match_dense_process_across_checkpoints(cached, monkeypatch):
    monkeypatch.setattr(kalman, "_CACHE_FLOATS", cached)
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 30, 60))
    at = rng.uniform(3, 35, 20)
    X = make_covariates(60, rng)
    future = make_covariates(20, rng)
    errors = rng.uniform(0, 1, 60)
    y = cs.simulate(ALL_LEAF_MODEL, t, X=X, noise_sd=errors, seed=1)["y"]
    oracle = DenseProcess(ALL_LEAF_MODEL, t, y, X, errors)
    fit = cs.fit(ALL_LEAF_MODEL, y, X=X, noise_sd=errors)
    assert_allclose(fit.loglik, oracle.loglik, 1e-10)
    assert_moments_match(fit.predict(at, X=future), *oracle.predict(at, X=future), 0.3)
    assert_moments_match(fit.interpolate(kind="mean"), *oracle.predict(t, X=X))
    new_covariates = make_covariates(60, rng)
    assert_moments_match(
        fit.predict(t, X=new_covariates, noise_sd=0.4), *oracle.predict(t, X=new_covariates), 0.5
    )


@given(testing.models(bound=False), testing.times(min_size=5))
def test_gradients_equal_finite_differences(model, t):
    y = pd.Series(np.random.default_rng(0).normal(size=len(t)), t)
    assert_allclose(
        *compute_analytic_and_fd_gradients(model, y, exact.compute_likelihood), 1e-4, 1e-4
    )


@pytest.mark.parametrize("in_pieces", [False, True])
def test_gradients_of_every_parameter_role_match_finite_differences(in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(kalman, "_CACHE_FLOATS", 1)
        monkeypatch.setattr("composable_ssm.inference.system.layout.TIME_STEP_CHUNK_SIZE", 3)
        monkeypatch.setattr("composable_ssm.estimation.parameter_map.TIME_STEP_CHUNK_SIZE", 3)
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 30, 80).round(1))
    X = make_covariates(80, rng)
    y = cs.simulate(ALL_LEAF_MODEL, t, X=X, seed=1)["y"]
    model = (
        cs.Trend(initial_mean=stats.norm(0, 2), initial_slope="estimated")
        + cs.OU(sd=stats.uniform(0.1, 2), mean="estimated", initial_sd=stats.halfnorm())
        + cs.Seasonal(7.0, 3, decay="estimated")
        + cs.Seasonal(3.3, 1, cs.Matern(2.5, sd=[None, 0.3]), when="flag")
        + cs.Regression(["a", "b"], cs.Brownian())
    )
    actual = compute_analytic_and_fd_gradients(
        model, y, exact.compute_likelihood, X=X, noise_sd=rng.random(80)
    )
    assert_allclose(*actual, 1e-5, 1e-6)


def test_diffuse_initial_state_loses_no_precision():
    """Compare with exact arithmetic, for an initial sd of 1e4 and a late intervention."""
    rng = np.random.default_rng(0)
    t = np.arange(12)
    intervention = np.r_[np.zeros(9), np.ones(3)]
    y = rng.integers(-5, 5, 12)
    model = cs.Brownian(1.0, 0.0, 0.0, 1e4, family=cs.Gaussian(1.0)) + cs.OU(1.0, 1 / np.log(2))
    model += cs.Regression("law", cs.Constant(0.0, 1e4))
    level = np.array([[Fraction(10**8 + min(i, j)) for j in range(12)] for i in range(12)])
    effect = np.outer(intervention, intervention).astype(int).astype(object) * 10**8
    ou_covariance = np.array([[Fraction(1, 2 ** abs(i - j)) for j in range(12)] for i in range(12)])
    augmented = np.hstack(
        [level + effect + ou_covariance + np.eye(12, dtype=int), np.eye(12, dtype=int)]
    )
    for i in range(12):
        augmented[i] /= augmented[i, i]
        augmented -= np.outer(augmented[:, i] * (np.arange(12) != i), augmented[i])
    inverse = augmented[:, 12:]
    fit = cs.fit(model, y, t=t, X={"law": intervention})
    for name, prior in {"brownian": level, "ou": ou_covariance, "regression": effect}.items():
        actual = fit.components()[name]
        assert_allclose(actual["mean"], (prior @ inverse @ y).astype(float), atol=1e-7)
        assert_allclose(
            actual["sd"] ** 2, np.diag(prior - prior @ inverse @ prior).astype(float), 1e-6
        )
    assert_allclose(
        fit.states()["regression[law]"]["sd"], fit.coefficients().loc["law", "sd"], 1e-6
    )


@pytest.mark.parametrize("gap", [1e-12, 800.0, 1e9])
@pytest.mark.parametrize(
    "leaf", [cs.OU(2, 1), cs.Matern(1.5, 2, 1), cs.Matern(2.5, 2, 1), cs.Cycle(3, 2, 1)]
)
def test_extreme_time_steps_match_dense_process(leaf, gap):
    model = leaf.with_family(NOISE)
    t = np.array([0, gap, 2 * gap])
    y = [0.5, 0.6, 0.4]
    assert_allclose(cs.loglik(model, y, t=t), DenseProcess(model, t, y).loglik, 1e-10)
    assert_allclose(
        cs.fit(model, y, t=t).predict([2e10], kind="mean")[["mean", "sd"]], [[0, 2]], atol=1e-12
    )


@pytest.mark.parametrize("level", [cs.Brownian(1, 0, 0, 5), cs.Trend(1, 1, np.inf, 0, 5, 0, 1)])
def test_huge_time_step_makes_segments_independent(level):
    model = level.with_family(NOISE) + cs.OU(1, 2)
    y = np.random.default_rng(0).normal(size=12)
    t = np.r_[np.arange(6), 1e9 + np.arange(6)]
    diffuse_params = {
        name: 1e4 for name in model.parameters if name.endswith(("initial_sd", "slope_sd"))
    }
    expected = cs.fit(model(diffuse_params), y[6:], t=t[6:]).components()
    assert_allclose(cs.fit(model, y, t=t).components().iloc[6:], expected, atol=1e-4)


def test_zero_noise_interpolates():
    model = cs.Matern(1.5, 1.0, 2.0, family=cs.Gaussian(0.0)) + cs.Constant(2.0, 0.0)
    t = np.arange(8.0)
    y = cs.simulate(model, t, seed=0)["y"]
    fit = cs.fit(model, y)
    oracle = DenseProcess(model, t, y)
    assert_allclose(fit.loglik, oracle.loglik)
    assert_moments_match(fit.predict(t / 2), *oracle.predict(t / 2))


def test_backcasts_match_dense_process():
    model = (
        cs.Brownian(0.4, 0.2, 1.0, 2.0, family=NOISE)
        + cs.Cycle(3.0, 1.0, 5.0)
        + cs.Matern(2.5, 1.0, 2.0)
    )
    model += cs.Seasonal(4.0, 1, cs.OU(0.5, 3.0, 0.2))
    t = np.arange(10.0)
    at = np.array([-0.3, -4.0, 2.5, -1.0])
    y = cs.simulate(model, t, seed=0)["y"]
    assert_moments_match(
        cs.fit(model, y).predict(at, kind="mean"), *DenseProcess(model, t, y).predict(at)
    )


def test_trend_backcast_equals_forecast_with_negated_slope():
    def fit_with_slope(slope):
        return cs.fit(cs.Trend(0.3, 0.2, 5.0, 1.0, 2.0, slope, 0.5, family=NOISE), [1.5], t=[0.0])

    assert_allclose(
        fit_with_slope(0.4).predict([-1.0, -7.0]), fit_with_slope(-0.4).predict([1.0, 7.0])
    )


def test_backcast_with_explicit_initial_state_raises():
    fit = cs.fit(cs.OU(1.0, 2.0, initial_mean=3.0, family=NOISE), [1.0, 2.0], t=[0, 1])
    with pytest.raises(ValueError, match="before the first observation"):
        fit.predict([-1])


@pytest.mark.parametrize("at", [[-2.0, -0.5, 3.3, 3.3, 7.0, 12.0], [14.0, 10.0]])
def test_paths_match_the_joint_posterior(at):
    model = cs.Brownian(0.4, 0.2, 1.0, 2.0, family=NOISE) + cs.Cycle(3.0, 1.0, 5.0)
    t = np.arange(10.0)
    y = cs.simulate(model, t, seed=0)["y"]
    mean, covariance = DenseProcess(model, t, y).predict(at)
    covariance += 0.09 * np.eye(len(at))
    paths = cs.fit(model, y).paths(at, 20_000).to_numpy()
    sd = np.sqrt(np.diag(covariance))
    assert_allclose((paths.mean(axis=1) - mean) / sd, 0, atol=4 / 20_000**0.5)
    assert_allclose(
        (np.cov(paths) - covariance) / np.outer(sd, sd), 0, atol=4 * (2 / 20_000) ** 0.5
    )


def test_simulated_series_match_the_prior():
    model = cs.Trend(0.2, 0.3, 4.0, 1.0, 0.5, 0.4, 0.3, family=NOISE) + cs.Matern(2.5, 1.0, 2.0)
    t = np.cumsum(np.random.default_rng(0).exponential(size=400))
    oracle = DenseProcess(model, t, cs.simulate(model, t, seed=3)["y"])
    whitened = np.linalg.solve(np.triu(oracle.factor[0]).T, oracle.error)
    assert stats.kstest(whitened, "norm").pvalue > 0.01


def test_the_filter_uses_only_earlier_rows():
    model = cs.Brownian(0.4, 0.2, 1.0, 2.0, family=NOISE) + cs.Cycle(3.0, 1.0, 5.0)
    t = np.arange(8.0) ** 1.3
    y = cs.simulate(model, t, seed=0)["y"]
    actual = cs.filter(model, y)
    assert_allclose(actual.loglik, DenseProcess(model, t, y).loglik)
    for row in range(1, 8):
        before, upto = (DenseProcess(model, t[:n], y.iloc[:n]) for n in (row, row + 1))
        assert_moments_match(actual.predictions.iloc[[row]], *before.predict([t[row]]), 0.3)
        assert_moments_match(
            actual.states["cycle.value"].iloc[[row]], *upto.predict([t[row]], [model.right])
        )


def test_lognormal_is_gaussian_on_logs():
    model = cs.OU(0.5, 3.0, 1.0, family=cs.LogNormal(0.2))
    t = np.arange(20.0)
    y = cs.simulate(model, t, seed=0)["y"]
    oracle = DenseProcess(model, t, np.log(y))
    fit = cs.fit(model, y)
    assert_allclose(fit.loglik, oracle.loglik - np.log(y).sum())
    mean, covariance = oracle.predict([21.0])
    distribution = stats.lognorm(np.sqrt(covariance[0, 0] + 0.04), scale=np.exp(mean[0]))
    assert_allclose(
        fit.predict([21.0]).iloc[0],
        [
            distribution.mean(),
            distribution.median(),
            distribution.std(),
            *distribution.interval(0.95),
        ],
    )
