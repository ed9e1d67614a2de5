"""A `PanelTerm` whose series load on several factors, against a dense Gaussian process."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

import composable_ssm as cs
from composable_ssm.data.time_points import TimePoints
from composable_ssm.panel.factors import solver
from composable_ssm.panel.factors.posterior import FactorPosterior
from composable_ssm.panel.factors.series_posterior import PanelSeriesPosterior
from composable_ssm.panel.factors.system import FactorSystem
from composable_ssm.streaming.outlier_gate import ObservationBatch
from composable_ssm.streaming.panel_filter import JointFilterBank
from composable_ssm.streaming.stacked_models import StackedModels

# The third factor has no series, and the last series loads on all the others.
LOADINGS = np.array([[1.0, 0, 0, 0], [0.6, -0.8, 0, 0], [0, 0.5, 0, 1.5], [0.3, 0.4, 0, -0.7]])
NOISE_SD = 0.3
TIMES = [np.r_[0.0, np.sort(np.random.default_rng(i).uniform(0, 9, 6 + i))] for i in range(4)]
VALUES = [np.random.default_rng(i).normal(size=len(times)) for i, times in enumerate(TIMES)]


class MatrixTerm(NamedTuple):
    name: str = "field"
    model: Any = cs.OU(0.8, 4.0, 0.0)

    def get_factor_model(self):
        return self.model

    def get_loadings(self):
        return sparse.csr_array(LOADINGS)


def make_rows(times):
    return TimePoints(times, 1.0, times, {}, {})


def compute_dense_posterior(query_times, series_sd):
    """Return the signals' mean (series, times) and covariance, and the log-likelihood."""
    times = np.concatenate([*TIMES, *[query_times] * 4])
    series = np.repeat([*range(4)] * 2, [*map(len, TIMES), *[len(query_times)] * 4])
    lags = np.abs(times[:, None] - times)
    prior = (LOADINGS @ LOADINGS.T)[np.ix_(series, series)] * 0.8**2 * np.exp(-lags / 4)
    prior += (series[:, None] == series) * series_sd**2 * np.exp(-lags / 2)
    y = np.concatenate(VALUES)
    count = len(y)
    observed = prior[:count, :count] + NOISE_SD**2 * np.eye(count)
    gain = np.linalg.solve(observed, prior[:count, count:]).T
    covariance = prior[count:, count:] - gain @ prior[:count, count:]
    loglik = stats.multivariate_normal(cov=observed).logpdf(y)
    return (gain @ y).reshape(4, -1), covariance, loglik


def check_posterior(posteriors, query_times, series_sd, variance_tolerance):
    mean, covariance, _ = compute_dense_posterior(query_times, series_sd)
    rows = make_rows(query_times)
    marginals = [posterior.compute_marginals(rows, "signal") for posterior in posteriors]
    assert_allclose([marginal.mean.ravel() for marginal in marginals], mean, atol=1e-5)
    variances = np.ravel([marginal.variance for marginal in marginals])
    assert_allclose(variances, np.diag(covariance), variance_tolerance)

    rng = np.random.default_rng(0)
    joint = posteriors[0].get_cross_series_posterior().posterior
    shared = joint.draw_shared(dict.fromkeys(range(4), rows), 4000, rng)
    draws = [
        shared.draw_series_signal(index, rows, np.arange(4000), rng, with_shared_part=False)[0]
        for index in range(4)
    ]
    sds = np.sqrt(np.diag(covariance))
    errors = (np.cov(np.vstack(draws)) - covariance) / np.outer(sds, sds)
    assert np.abs(errors).max() < max(variance_tolerance, 0.08)


@pytest.mark.parametrize("method", ["dense", "joint", "iterative"])
def test_factor_posterior_equals_the_dense_calculation(method, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_DENSE_NODES", 1500 * (method == "dense"))
    system = FactorSystem(
        [cs.OU(0.5, 2.0, 0.0, family=cs.Gaussian(NOISE_SD))] * 4,
        list(map(make_rows, TIMES)),
        VALUES,
        [np.full(len(y), NOISE_SD**2) for y in VALUES],
        [MatrixTerm()],
    )
    posterior = FactorPosterior(system, 0, allow_joint_state=method == "joint")
    query_times = np.array([3.3, 11.0])
    # An iterative solution has 200 draws, so the sd of a variance is a tenth of it.
    tolerance = 0.3 if method == "iterative" else 1e-8
    check_posterior(
        [PanelSeriesPosterior(posterior, i) for i in range(4)], query_times, 0.5, tolerance
    )
    if method != "iterative":
        assert_allclose(posterior.compute_loglik(), compute_dense_posterior(query_times, 0.5)[2])
    values = posterior.compute_factor_values(use_draw=False)
    assert [series_values.shape[1] for series_values in values] == [1, 2, 2, 3]
    assert_allclose(values[3][0], [values[0][0, 0], values[1][0, 1], values[2][0, 1]])


def test_joint_filter_equals_the_dense_calculation():
    # The filter is exact if the series have no uncertain states of their own.
    models = [cs.Constant(0.0, 0.0, family=cs.Gaussian(NOISE_SD))] * 4
    batch = ObservationBatch.concatenate(
        [ObservationBatch(make_rows(TIMES[i]).with_series_index(i), VALUES[i]) for i in range(4)]
    )
    bank = JointFilterBank.from_initial_state(StackedModels(models, [MatrixTerm()], 1.0), 0.0)
    bank = bank.filter_signals(batch.take_rows(np.argsort(batch.rows.timestamps)))[2]
    check_posterior([bank.create_posterior(i) for i in range(4)], np.array([9.5, 11.0]), 0.0, 1e-8)
