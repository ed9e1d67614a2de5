"""Families against scipy.stats, and their engines against a fine grid."""

import itertools
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import FAMILY_CASES, Geometric, compute_analytic_and_fd_gradients
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_grid_moments, compute_prior_moments, run_grid_smoother
from scipy import integrate, optimize, special, stats

import composable_ssm as cs
from composable_ssm import testing
from composable_ssm.inference.approximate import expectation_propagation, laplace
from composable_ssm.inference.particle.resampling import RESAMPLERS
from composable_ssm.inference.predictive.tabulated import DensityTableCache
from composable_ssm.model.families.links import LINKS

TIMES = np.cumsum(
    np.random.default_rng(0).exponential(size=30).round(1) + 0.1 * (np.arange(30) != 9)
)


def evaluate_log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


@cache
def make_case(name):
    family, inputs, distribution = FAMILY_CASES[name]
    model = cs.OU(0.8, 3.0, 0.2, family=family)
    y = cs.simulate(model, TIMES, seed=4, **inputs)["y"]
    grid = run_grid_smoother(
        TIMES, lambda row, s: evaluate_log_density(distribution(s), y.iloc[row]), 0.2, 0.8, 3.0, 301
    )
    return model, y, inputs, grid


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_densities_equal_scipy(name):
    family, inputs, distribution = FAMILY_CASES[name]
    family = family.bind_inputs(**inputs)
    signal = np.linspace(-2, 2, 40)
    y = family.sample(signal, np.random.default_rng(0))
    assert_allclose(
        family.log_density(y, signal), evaluate_log_density(distribution(signal), y), 1e-10, 1e-12
    )
    assert_allclose(family.cdf(y, signal), distribution(signal).cdf(y), 1e-10)
    testing.check_family(family)
    with np.errstate(all="ignore"):
        assert not np.isnan(family.log_density(y, np.resize([-700.0, 700.0], 40))).any()


@pytest.mark.parametrize("link", LINKS.values())
def test_builtin_links_pass_check_link(link):
    testing.check_link(link)


def test_the_checks_catch_a_wrong_density():
    class Wrong(Geometric):
        def log_density(self, y, signal):
            return super().log_density(y + 1, signal)

    with pytest.raises(AssertionError, match="log_density and cdf"):
        testing.check_family(Wrong())


@pytest.mark.parametrize("resampling", RESAMPLERS)
@pytest.mark.parametrize("proposal", ["guided", "bootstrap"])
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_particle_likelihoods_are_unbiased(name, proposal, resampling):
    model, y, inputs, (exact, *_) = make_case(name)
    method = cs.Particle(8 if proposal == "guided" else 150, proposal, resampling)
    ratios = np.exp(
        [cs.loglik(model, y, method, seed=seed, **inputs) - exact for seed in range(40)]
    )
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 40**0.5 + 1e-3


@pytest.mark.parametrize("scheme", RESAMPLERS.values())
def test_resamplers_are_unbiased(scheme):
    weights = np.tile([0.0, 0.05, 0.5, 0.0, 0.27, 0.18, 0.0], (20_000, 1))
    counts = np.bincount(scheme(weights, 7, np.random.default_rng(0)).ravel(), minlength=7)
    assert_allclose(counts / counts.sum(), weights[0], atol=4 * 0.5 / counts.sum() ** 0.5)
    assert not counts[weights[0] == 0].any()


@pytest.mark.parametrize("method", [None, cs.Particle(64)])
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_smoothing_equals_the_grid(name, method):
    model, y, inputs, (exact, grid, _, smoothed) = make_case(name)
    fit = cs.fit(model, y, method=method, **inputs)
    mean, sd = compute_grid_moments(grid, smoothed)
    actual = fit.interpolate(kind="signal")
    assert_allclose((actual["mean"] - mean) / sd, 0, atol=0.12)
    assert_allclose(actual["sd"], sd, 0.12)
    assert fit.loglik == pytest.approx(exact, abs=0.06 if method is None else 0.5)


@pytest.mark.parametrize("method", [None, cs.Particle(3000), cs.Particle(3000, "bootstrap")])
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_filtering_equals_the_grid_and_is_causal(name, method):
    model, y, inputs, (exact, grid, filtered, _) = make_case(name)
    actual = cs.filter(model, y, method, seed=0, **inputs)
    mean, sd = compute_grid_moments(grid, filtered)
    assert_allclose((actual.states["ou"]["mean"] - mean) / sd, 0, atol=0.25)
    assert_allclose(actual.states["ou"]["sd"], sd, 0.2)
    assert actual.loglik == pytest.approx(exact, abs=0.4)
    early = cs.filter(model, y.iloc[:17], method, seed=0, **inputs)
    assert_allclose(early.states, actual.states.iloc[:17], 1e-11, 1e-12)


@pytest.mark.parametrize("sd", [0.0, 0.1, 2.5])
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_predictive_quantiles_have_nominal_probabilities(name, sd):
    family, inputs, distribution = FAMILY_CASES[name]
    model = cs.OU(sd, 1.0, 0.7, family=family)
    fit = cs.fit(model, make_case(name)[1], method=cs.Laplace(), **inputs)
    actual = fit.predict([1e6], 0.9, **inputs).iloc[0][["lower", "median", "upper"]].to_numpy()
    signal = 0.7 + sd * special.ndtri((np.arange(20_000) + 0.5) / 20_000)
    cdf, left_cdf = (
        np.array([distribution(signal).cdf(y).mean() for y in ys]) for ys in (actual, actual - 1)
    )
    probabilities = np.array([0.05, 0.5, 0.95])
    if family.discrete:
        assert_array_equal(actual, actual.round())
        assert ((cdf >= probabilities) & ((left_cdf < probabilities) | (actual == 0))).all()
    else:
        assert_allclose(cdf, probabilities, atol=2e-3)


@pytest.mark.parametrize(
    "name", [name for name in FAMILY_CASES if name not in ("gaussian", "lognormal")]
)
def test_laplace_gradients_match_finite_differences(name):
    _, y, inputs, _ = make_case(name)
    family = type(FAMILY_CASES[name][0])(link=FAMILY_CASES[name][0].link)
    model = cs.Trend(family=family) + cs.Seasonal(7.0, 2, decay="estimated")
    assert_allclose(
        *compute_analytic_and_fd_gradients(model, y, laplace.compute_likelihood, **inputs),
        3e-3,
        3e-3,
    )


def test_ep_gradients_match_finite_differences():
    model = cs.OU(family=cs.NegativeBinomial()) + cs.Constant()
    assert_allclose(
        *compute_analytic_and_fd_gradients(
            model, make_case("negative")[1], expectation_propagation.compute_likelihood
        ),
        1e-2,
        1e-2,
    )


def test_laplace_equals_the_dense_approximation():
    model = cs.Trend(0.1, 0.02, 9.0, 1.0, 1.0, 0.0, 0.1, family=cs.Poisson()) + cs.Cycle(
        5.0, 0.4, 9.0
    )
    t = np.unique(TIMES)
    y = cs.simulate(model, t, seed=0)["y"].to_numpy()
    mean, covariance = compute_prior_moments(model.leaves, t[0], t, t)
    root = np.linalg.cholesky(covariance)

    def compute_cost(z):
        return z @ z / 2 - stats.poisson(np.exp(mean + root @ z)).logpmf(y).sum()

    z = optimize.root(
        lambda z: z - root.T @ (y - np.exp(mean + root @ z)), np.zeros(len(t)), tol=1e-13
    ).x
    curvature = np.eye(len(t)) + root.T * np.exp(mean + root @ z) @ root
    expected = -compute_cost(z) - np.linalg.slogdet(curvature)[1] / 2
    assert cs.loglik(model, y, cs.Laplace(), t=t) == pytest.approx(expected, abs=1e-6)


def test_default_method_corrects_laplace_bias_on_sparse_binary_data():
    t = np.arange(300.0)
    y = cs.simulate(cs.OU(2.0, 8.0, -3.0, family=cs.Bernoulli()), t, seed=2)["y"].to_numpy()

    def run_exact_smoother(sd):
        return run_grid_smoother(
            t, lambda row, s: special.log_expit((2 * y[row] - 1) * s), -3.0, sd, 8.0, 161
        )

    loglik, grid, _, smoothed = run_exact_smoother(2.0)
    mean, sd = compute_grid_moments(grid, smoothed)
    model = cs.OU(2.0, 8.0, -3.0, family=cs.Bernoulli())
    laplace_result, default_result = (
        cs.fit(model, y, t=t, method=method) for method in (cs.Laplace(), None)
    )
    assert np.abs((laplace_result.interpolate(kind="signal")["mean"] - mean) / sd).max() > 0.3
    assert_allclose((default_result.interpolate(kind="signal")["mean"] - mean) / sd, 0, atol=0.15)
    assert default_result.loglik == pytest.approx(loglik, abs=0.1)
    max_loglik = -optimize.minimize_scalar(
        lambda sd: -run_exact_smoother(sd)[0], bounds=(1, 4), options={"xatol": 0.01}
    ).fun
    laplace_result, default_result = (
        cs.fit(model({"ou.sd": None}), y, "mle", method, t=t).params["ou.sd"]
        for method in (cs.Laplace(), None)
    )
    # Half of 0.2 squared: within a fifth of a standard error of the exact estimate.
    assert (
        max_loglik - run_exact_smoother(default_result)[0]
        < 0.02
        < max_loglik - run_exact_smoother(laplace_result)[0]
    )


@pytest.mark.parametrize("method", [cs.Particle(500), cs.Particle(500, "bootstrap")])
def test_static_states_do_not_collapse(method):
    model = cs.Constant(1.0, 1.0, family=cs.Poisson()) + cs.Seasonal(7.0, 1, cs.Constant(0.0, 0.5))
    y = cs.simulate(model, np.arange(600.0), seed=0)["y"]
    fit = cs.fit(model, y, method=cs.Laplace())
    actual = cs.filter(model, y, method, seed=0).states.iloc[-1].unstack()
    expected = fit.states().iloc[-1].unstack()
    assert_allclose(actual["sd"], expected["sd"], 0.3)
    assert_allclose((actual["mean"] - expected["mean"]) / expected["sd"], 0, atol=1)
    guided = cs.fit(model, y, method=cs.Particle(32))
    assert guided.loglik == pytest.approx(fit.loglik, abs=0.1)
    assert_allclose(guided.states([0.0]).iloc[0].unstack()["sd"], expected["sd"], 0.1)


def test_particle_smoother_does_not_degenerate_at_early_times():
    model = cs.OU(1.0, 4.0, 0.0, family=cs.Poisson())
    y = cs.simulate(model, np.arange(4000.0), seed=0)["y"]
    actual = cs.fit(model, y, method=cs.Particle(32)).predict([0, 1, 3998, 3999], kind="signal")
    assert_allclose(actual["sd"], cs.fit(model, y).predict(actual.index, kind="signal")["sd"], 0.2)


def test_a_robust_fit_ignores_spikes():
    t = np.arange(300.0)
    truth = cs.simulate(cs.Matern(1.5, 2.0, 20.0, family=cs.Gaussian(0.2)), t, seed=0)
    y = truth["y"] + np.where(t % 37 == 5, [[40.0], [1e6]], 0)[(t > 200) * 1, np.arange(300)]
    fit = cs.fit(cs.Matern(1.5, family=cs.StudentT()), y)
    assert np.abs(fit.interpolate()["mean"] - truth["signal"]).max() < 0.5
    assert set(fit.anomalies().index) == set(t[t % 37 == 5])


@pytest.mark.parametrize(
    "y", [[50, 20, 5, 1, 0, 0, 0], [3e6, 3.1e6, 2.9e6, 3.3e6, 3.2e6, 3.5e6, 3.4e6]]
)
@pytest.mark.parametrize("family", [cs.Poisson(), cs.NegativeBinomial()])
def test_decaying_and_huge_counts_give_valid_forecasts(y, family):
    actual = cs.fit(cs.Trend(family=family), y, t=np.arange(7)).forecast(3)
    quantiles = actual[["lower", "median", "upper"]]
    assert np.isfinite(actual).all(axis=None)
    assert ((quantiles >= 0) & (quantiles % 1 == 0)).all(axis=None)
    assert_allclose(actual["median"], y[-1], 0.2)


@pytest.mark.parametrize(
    ("family", "value", "known"),
    [
        (cs.Poisson(), -1, {}),
        (cs.Poisson(), 2.5, {}),
        (cs.Beta(), 0, {}),
        (cs.Gamma(), 0, {}),
        (cs.Bernoulli(), 2, {}),
        (cs.Binomial(), 4, {"trials": 3}),
    ],
)
def test_value_outside_support_error_names_the_row(family, value, known):
    valid_value = 1 if family.discrete else 0.5
    with pytest.raises(ValueError, match=r"in row 2 \(time 7\)"):
        cs.fit(
            cs.OU(family=family),
            pd.Series([valid_value, valid_value, value, valid_value], [3, 5, 7, 9]),
            **known,
        )


def test_unsupported_methods_and_missing_inputs_raise():
    model = cs.OU(0.1, 1.0, family=cs.Poisson())
    y = pd.Series([1, 2, 10**6, 1], [3, 5, 7, 9])
    with pytest.raises(ValueError, match=r"cs.Laplace\(\), cs.Particle\(\)"):
        cs.loglik(model, y, cs.Kalman())
    with pytest.raises(ValueError, match="cannot filter"):
        cs.filter(model, y, cs.Laplace())
    for function in (cs.filter, cs.loglik):
        with pytest.raises(ValueError, match="observation at time 7"):
            function(model, y, cs.Particle(50, "bootstrap"))
    with pytest.raises(ValueError, match="used exposure"):
        cs.fit(model, y, exposure=1e5).forecast(1)
    with pytest.raises(ValueError, match="needs trials"):
        cs.fit(model.with_family(cs.Binomial()), y)


def test_student_t_fit_flags_consecutive_outliers():
    y = cs.datasets.temperature()[:200]
    y.iloc[[90, 91]] -= [9, 11]
    fit = cs.fit(cs.Matern(1.5, family=cs.StudentT()) + cs.Seasonal("1D", 2), y)
    assert list(fit.anomalies().index) == list(y.index[[90, 91]])


@pytest.mark.parametrize(("family", "later"), [(cs.Poisson(), 5), (cs.Bernoulli(), 1)])
def test_filter_weights_early_zeros_under_a_diffuse_prior(family, later):
    fit = cs.fit(cs.Constant(family=family), pd.Series([0] * 40 + [later] * 24))
    assert fit.stream().predict([70])["mean"].iloc[0] == pytest.approx(later * 24 / 64, rel=0.03)


def test_log_link_moments_are_exact_at_high_signal_variance():
    fit = cs.fit(cs.Brownian(1.0, 0.0, 1.5, 1.0, family=cs.Poisson()), pd.Series([5, 4, 6, 5, 5]))
    now, later, distant = fit.predict([4, 13, 10**7], kind="mean").itertuples()
    assert later.mean == pytest.approx(now.mean * np.exp(4.5), rel=1e-3)
    assert later.sd == pytest.approx(np.hypot(now.mean, now.sd) * np.exp(9), rel=1e-3)
    assert distant.sd == fit.stream().predict([10**7])["sd"].iloc[0] == np.inf


@pytest.mark.parametrize("outlier", [-999.0, 1e6])
def test_student_t_filter_ignores_extreme_outliers(outlier):
    model = cs.Constant(0.0, 0.1, family=cs.StudentT(0.3, 15.0))
    filtered = cs.filter(model, [outlier, 0.0], t=[0, 1])
    assert abs(filtered.predictions["mean"].iloc[1]) < 1e-3
    assert cs.filter(model, [outlier], t=[0]).loglik == pytest.approx(
        stats.t(15, 0, 0.3).logpdf(outlier), 1e-3
    )


def test_student_t_parameter_intervals_match_the_posterior():
    # Expected bounds come from long runs of `sample`. The Laplace likelihood is not concave at this
    # optimum.
    model = cs.Matern(1.5, family=cs.StudentT()) + cs.Seasonal("1D", 2)
    summary = cs.fit(model, cs.datasets.temperature()).summary()
    bounds = summary.loc[["matern.sd", "observation.scale"], ["lower", "upper"]]
    assert_allclose(bounds, [[2.23, 3.22], [0.214, 0.336]], 0.1)


@pytest.mark.parametrize("df", [1.0, 4.0, 200.0])
@pytest.mark.parametrize("sd", [1e-3, 0.5, 3.0, 40.0, 1e4])
def test_student_t_quantiles_match_quadrature(df, sd):
    model = cs.OU(sd, 1.0, 5.0, family=cs.StudentT(1.0, df))
    quantile_levels = [1e-6, 0.025, 0.4, 0.9]
    actual = cs.fit(model, [5.0], t=[0.0]).predict([1e3], quantiles=quantile_levels).iloc[0, -4:]
    for probability, quantile in zip(quantile_levels, actual - 5, strict=True):
        steps = np.clip(
            (quantile + np.r_[-(4.0 ** np.arange(9)), 0, 4.0 ** np.arange(9)]) / sd, -9, 9
        )
        below = integrate.quad(
            lambda z, q=quantile: stats.norm.pdf(z) * stats.t.cdf(q - sd * z, df),
            -10,
            10,
            points=steps,
            epsabs=0,
            limit=200,
        )
        assert_allclose(below[0], probability, 3e-4 if sd > 1 else 1e-6)


@pytest.mark.parametrize("family", [cs.Poisson(), cs.NegativeBinomial(50.0)])
@pytest.mark.parametrize("rate", [0.3, 20.0, 3000.0])
def test_tabulated_count_cdf_matches_quadrature(family, rate):
    z = np.linspace(-9, 9, 20_001)
    for sd, score in itertools.product([0.01, 0.1, 0.5], [-2.0, 0.0, 0.7, 2.0]):
        y = np.rint(rate * np.exp(sd * score))
        means = rate * np.exp(sd * z)
        distribution = (
            stats.poisson(means) if family == cs.Poisson() else stats.nbinom(50, 50 / (50 + means))
        )
        expected = np.trapezoid(distribution.cdf(y) * stats.norm.pdf(z), z)
        assert_allclose(
            DensityTableCache(family).compute_tail_probability(y, np.log(rate), sd**2, -1),
            expected,
            atol=2e-6,
        )
