"""The quantile solver, against SciPy's inverse distribution functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from composable_ssm.inference.predictive.quantiles import Bracket, invert_cdf, summarize_draws
from composable_ssm.model.parameter_roles import POSITIVE, REAL, UNIT, Interval

PROBABILITIES = np.array([1e-6, 0.025, 0.31, 0.52, 0.9, 0.975, 1 - 1e-6])


def solve_quantiles(cdf, scale, *, start=0.0, probit_scale=1.0, is_integer=False):
    """Invert ``cdf(y, rows)`` at PROBABILITIES, bracketed only by the interval ``scale``."""
    low, high, start, probit_scale = (
        np.full(len(PROBABILITIES), value) for value in (*scale, start, probit_scale)
    )
    bracket = Bracket(low, high, scale, start, probit_scale)
    with np.errstate(all="ignore"):
        return invert_cdf(cdf, PROBABILITIES, bracket, is_integer=is_integer)


@pytest.mark.parametrize(("start", "probit_scale"), [(0.0, 1.0), (8.0, 1e-3), (-8.0, 30.0)])
@pytest.mark.parametrize(
    ("distribution", "scale"),
    [
        (stats.norm(1e4, 0.5), REAL),
        (stats.t(2), REAL),
        (stats.gamma(0.3, scale=50), POSITIVE),
        (stats.lognorm(3), POSITIVE),
        (stats.beta(0.7, 4), UNIT),
    ],
    ids=["normal", "t", "gamma", "lognormal", "beta"],
)
def test_continuous_quantiles_match_scipy(distribution, scale, start, probit_scale):
    actual = solve_quantiles(
        lambda y, _: distribution.cdf(y), scale, start=start, probit_scale=probit_scale
    )
    assert_allclose(actual, distribution.ppf(PROBABILITIES), rtol=1e-6)


@pytest.mark.parametrize("start", [0.0, 12.0])
@pytest.mark.parametrize(
    "distribution",
    [stats.poisson(0.01), stats.poisson(4), stats.poisson(1e6), stats.nbinom(0.2, 0.001)],
    ids=["sparse", "small", "large", "overdispersed"],
)
def test_integer_quantiles_are_exact(distribution, start):
    actual = solve_quantiles(
        lambda y, _: distribution.cdf(y), Interval(-1.0), start=start, is_integer=True
    )
    assert_array_equal(actual, distribution.ppf(PROBABILITIES))


def test_each_row_uses_its_distribution_after_other_rows_converge():
    shapes = np.geomspace(0.5, 500, len(PROBABILITIES))
    actual = solve_quantiles(lambda y, rows: stats.gamma.cdf(y, shapes[rows]), POSITIVE)
    assert_allclose(actual, stats.gamma.ppf(PROBABILITIES, shapes), rtol=1e-6)


def test_bimodal_quantiles_match_brent():
    def compute_cdf(y, _=None):
        return 0.5 * stats.norm.cdf(y, -40, 0.1) + 0.5 * stats.norm.cdf(y, 60, 3)

    expected = [
        optimize.brentq(lambda y, p=probability: compute_cdf(y) - p, -100, 100)
        for probability in PROBABILITIES
    ]
    assert_allclose(solve_quantiles(compute_cdf, REAL), expected, rtol=1e-7)


def test_quantiles_inside_a_point_mass_equal_its_location():
    actual = solve_quantiles(lambda y, _: 0.5 * stats.norm.cdf(y) + 0.5 * (y >= 0.2), REAL)
    assert_allclose(actual[2:4], 0.2, rtol=1e-10)
    assert actual[4] == pytest.approx(stats.norm.ppf(0.8))


def test_a_normal_quantile_takes_three_evaluations():
    """The probit of a normal cdf is linear, so the first secant step is exact."""
    evaluated_points = []

    def compute_cdf(y, _):
        evaluated_points.append(y)
        return stats.norm.cdf(y, 0.3, 2.0)

    solve_quantiles(compute_cdf, REAL)
    assert len(evaluated_points) <= 3


def test_sample_summaries_match_numpy():
    draws = np.random.default_rng(0).gamma(2, size=(3, 997))
    expected = np.quantile(draws, PROBABILITIES, axis=1, method="inverted_cdf")
    assert_allclose(summarize_draws(draws, PROBABILITIES), [draws.std(axis=1), *expected])
