"""Every cell of docs/support.md is run, and its results are compared with a reference."""

from functools import cache

import numpy as np
import oracles
import pytest
import support
from numpy.testing import assert_allclose
from scipy import special, stats

# The oracle's Monte Carlo error is then about 0.01.
PARTICLE_COUNT = 200_000
# (relative, absolute), for 40 draws of a parameter whose prior sd is a fifth of its value.
SAMPLE_TOLERANCES = 0.1, 0.06
run_cell = cache(support.run_cell)


def compute_reference(family, function_name):
    return run_cell("built-in", family, "default")[function_name]


def get_documented_cell(kind, family, method):
    lines = support.PAGE_PATH.read_text(encoding="utf-8").splitlines()
    header, *rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("|"))
    (row,) = (row for row in rows if row[:2] == [kind, family])
    return row[header.index(method)]


def run_bootstrap_filter(family, y, sizes, rng):
    """Return the log-likelihood, and predictive (mean, sd) by (observation count, time)."""
    levels = rng.normal(1.0, 0.3, PARTICLE_COUNT)
    states = rng.normal(0.0, 0.5, (11, PARTICLE_COUNT))
    moments = np.empty((len(y) + 1, len(states), 2))
    loglik = 0.0
    for count in range(len(y) + 1):
        for time in range(max(count, 1), len(states)):
            states[time] = 0.6 * states[time - 1] + 0.8 * sizes * rng.normal(size=PARTICLE_COUNT)
        means = levels + states if family == "Gaussian" else np.exp(levels + states)
        noise_variance = 0.7**2 if family == "Gaussian" else means.mean(axis=1)
        moments[count].T[:] = means.mean(axis=1), np.sqrt(means.var(axis=1) + noise_variance)
        if count == len(y):
            break
        if family == "Gaussian":
            weights = stats.norm.pdf(y[count], means[count], 0.7)
        else:
            weights = stats.poisson.pmf(y[count], means[count])
        loglik += np.log(weights.mean())
        ancestors = np.repeat(
            np.arange(PARTICLE_COUNT), rng.multinomial(PARTICLE_COUNT, weights / weights.sum())
        )
        levels = levels[ancestors]
        sizes = sizes[ancestors]
        states = states[:, ancestors]
    return loglik, moments


def compute_oracle_results(family):
    """Return each function's expected results, or for `fit` and `sample` the first four."""
    rng = np.random.default_rng(0)
    y = support.simulate_observations(family).to_numpy()
    loglik, moments = run_bootstrap_filter(family, y, np.full(PARTICLE_COUNT, 0.5), rng)
    prior_sizes = rng.lognormal(np.log(0.5), 0.2, PARTICLE_COUNT)
    predictions = run_bootstrap_filter(family, y, prior_sizes, rng)[1][-1, [3, 10]]
    return {
        "loglik": loglik,
        "filter": moments[range(len(y)), range(len(y))],
        "fit": predictions,
        "sample": predictions,
        "backtest": moments[[4, 4, 6, 6], [4, 5, 6, 7]],
    }


@pytest.mark.parametrize("method", support.METHODS)
@pytest.mark.parametrize("family", support.FAMILIES)
@pytest.mark.parametrize("kind", support.LEAF_KINDS)
def test_each_cell_is_documented_and_accurate(kind, family, method):
    results = run_cell(kind, family, method)
    assert support.format_cell(results) == get_documented_cell(kind, family, method)
    if (kind, method) == ("built-in", "default"):  # the reference for every other cell
        for function_name, expected in compute_oracle_results(family).items():
            actual = np.ravel(results[function_name])[: np.size(expected)]
            # `fit` and `sample` approximate the parameter's posterior by a few dozen points.
            tolerances = {"fit": (0.06, 0.0), "sample": SAMPLE_TOLERANCES}.get(
                function_name, (0.02, 0.02)
            )
            assert_allclose(actual, np.ravel(expected), *tolerances, err_msg=function_name)
        return
    for function_name, actual in results.items():
        assert_allclose(
            actual,
            compute_reference(family, function_name),
            *get_tolerances(kind, family, method, function_name),
            err_msg=function_name,
        )


def get_tolerances(kind, family, method, function_name):
    """Return the (relative, absolute) tolerances."""
    if function_name == "sample":
        return SAMPLE_TOLERANCES
    if method == "Particle" or function_name == "fit":  # 1,500 particles, or 500 paths
        return (0.0, 0.25) if function_name == "loglik" else (0.06, 0.06)
    if family == "Gaussian":
        return (1e-3 if kind in support.SWITCHING_LEAVES else 1e-6), 0.0
    # The Laplace approximation is off by a twentieth on counts this small.
    return (0.06, 0.0) if method == "Laplace" and function_name != "loglik" else (0.01, 0.0)


@pytest.mark.parametrize("family", support.FAMILIES)
def test_the_reference_agrees_with_a_grid_filter(family):
    """The model's level is static, so give the oracle a fine grid of levels too."""
    y = support.simulate_observations(family).to_numpy()
    levels = np.linspace(-0.5, 2.5, 41)
    make_log_density = (
        (lambda s: stats.norm(s, 0.7).logpdf)
        if family == "Gaussian"
        else (lambda s: stats.poisson(np.exp(s)).logpmf)
    )
    logliks = [
        oracles.run_grid_smoother(
            support.TIMES,
            lambda row, s: make_log_density(s)(y[row]),
            level,
            0.5,
            -1 / np.log(0.6),
            201,
        )[0]
        for level in levels
    ]
    weights = stats.norm(1.0, 0.3).pdf(levels)
    expected = special.logsumexp(logliks, b=weights / weights.sum())
    assert compute_reference(family, "loglik") == pytest.approx(
        expected, abs=1e-4 if family == "Gaussian" else 0.01
    )


def test_the_page_is_current():
    assert support.PAGE_PATH.read_text(encoding="utf-8") == support.render_page(get_documented_cell)
