"""The optimizer: its optimum against SciPy's, and its sensitivity to rounding."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import composable_ssm as cs
from composable_ssm.estimation.optimizer import compute_curvature, find_best_restarts, maximize


def evaluate_rosenbrock(points, _):
    return -optimize.rosen(points.T), -optimize.rosen_der(points.T).T


@pytest.mark.parametrize("upper_bound", [5.0, 0.5])
def test_optimum_matches_scipy(upper_bound):
    starts = np.random.default_rng(0).uniform(0, 0.5, (8, 4))
    lower = np.full(starts.shape, -5.0)
    upper = np.full(starts.shape, upper_bound)
    actual = maximize(evaluate_rosenbrock, starts, (lower, upper), tolerance=1e-10)
    expected = optimize.minimize(
        optimize.rosen, starts[0], jac=optimize.rosen_der, bounds=[(-5, upper_bound)] * 4, tol=1e-14
    )
    assert actual.converged.all()
    assert_allclose(actual.point, np.tile(expected.x, (8, 1)), atol=1e-4)


def test_forecast_is_insensitive_to_rounding():
    rng = np.random.default_rng(0)
    level = np.exp(rng.normal(0, 0.05, 730).cumsum())
    values = level * (3 + np.sin(np.arange(730) * 2 * np.pi / 7)) * rng.lognormal(0, 0.2, 730)
    y = pd.Series(values, pd.date_range("2022", periods=730))
    # Leaves with overlapping roles make the posterior ill-conditioned.
    model = cs.Brownian() + cs.OU() + cs.OU() + cs.Seasonal("7D", 3, decay="estimated")
    model |= model + cs.Matern(1.5)
    expected = cs.fit(model, y).forecast(14)
    actual = cs.fit(model, y * (1 + 1e-13)).forecast(14)
    assert_allclose(actual, expected, 0, 1e-6 * (expected["upper"] - expected["lower"]).mean())


def test_singular_gradient_does_not_stop_the_search():
    call_count = 0

    def evaluate_with_singularity(points, indices):
        nonlocal call_count
        call_count += 1
        values, gradients = evaluate_rosenbrock(points, indices)
        if call_count == 6:  # a rejected step, whose gradient is far out of scale
            return np.minimum(values, best_values[indices]) - 1e-3, gradients + 1e18 * np.array(
                [1, -2, 3, 1]
            )
        best_values[indices] = np.maximum(best_values[indices], values)
        return values, gradients

    starts = np.random.default_rng(0).uniform(0, 0.5, (8, 4))
    best_values = np.full(8, -np.inf)
    bounds = np.full(starts.shape, -5.0), np.full(starts.shape, 5.0)
    actual = maximize(evaluate_with_singularity, starts, bounds, tolerance=1e-10)
    assert_allclose(actual.point, 1.0, atol=1e-4)


def make_quadratic_problems(count=5, size=4):
    """Return a batch objective, with its maximizers and precision matrices (condition 1e4)."""
    rng = np.random.default_rng(0)
    maximizers = rng.normal(0, 3, (count, size))
    rotations = np.linalg.qr(rng.normal(size=(count, size, size))).Q
    precisions = rotations * np.geomspace(0.1, 1000, size) @ rotations.mT

    def evaluate_quadratics(points, indices):
        offsets = points - maximizers[indices]
        gradients = -np.matvec(precisions[indices], offsets)
        return np.vecdot(offsets, gradients) / 2, gradients

    return evaluate_quadratics, maximizers, precisions


def maximize_in_box(objective, starts, half_width=20.0, **options):
    bounds = np.full(starts.shape, -half_width), np.full(starts.shape, half_width)
    return maximize(objective, starts, bounds, tolerance=1e-12, **options)


@pytest.mark.parametrize("half_width", [20.0, 1.5])
def test_each_quadratic_in_a_batch_matches_bounded_least_squares(half_width):
    objective, maximizers, precisions = make_quadratic_problems()
    actual = maximize_in_box(objective, np.zeros(maximizers.shape), half_width)
    expected = [
        optimize.lsq_linear(root, root @ maximizer, (-half_width, half_width), "bvls").x
        for root, maximizer in zip(np.linalg.cholesky(precisions).mT, maximizers, strict=True)
    ]
    assert_allclose(actual.point, expected, atol=1e-4)


def test_trace_never_decreases_and_the_iteration_limit_is_reported():
    trace = []
    actual = maximize_in_box(evaluate_rosenbrock, np.zeros((1, 4)), max_iterations=10, trace=trace)
    assert len(trace) == 10
    assert (np.diff(trace, axis=0) >= 0).all()
    assert trace[-1] > trace[0]
    assert not actual.converged.any()


def test_restarts_find_the_higher_mode_and_skip_nan_starts():
    def evaluate_double_well(points, _):
        assert np.isfinite(points).all()
        return (points - 5 * (points**2 - 1) ** 2)[:, 0], 1 - 20 * points * (points**2 - 1)

    starts = np.array([[-1.0], [np.nan], [2.5], [-1.0], [-2.0], [np.nan]])
    actual = maximize_in_box(evaluate_double_well, starts, start_count=3)
    lower_mode, _, higher_mode = np.sort(np.roots([-20, 0, 20, 1]))
    best_points = actual.point[find_best_restarts(actual.value, 3), 0]
    assert_allclose(best_points, [higher_mode, lower_mode], atol=1e-5)


def test_steps_into_a_nan_region_are_rejected():
    def evaluate_log_gamma(points, _):
        with np.errstate(invalid="ignore"):
            return (np.log(points) - 50 * points)[:, 0], 1 / points - 50

    actual = maximize_in_box(evaluate_log_gamma, np.array([[0.3], [-1.0]]))
    assert actual.point[0, 0] == pytest.approx(1 / 50, rel=1e-4)
    assert actual.converged.tolist() == [True, False]


def test_curvature_matches_the_analytic_hessian():
    points = np.random.default_rng(0).normal(size=(3, 4))
    expected = [optimize.rosen_hess(point) for point in points]
    assert_allclose(compute_curvature(evaluate_rosenbrock, points), expected, atol=1e-3)
