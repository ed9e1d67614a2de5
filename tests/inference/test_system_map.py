"""The recorded map from parameters to systems, against finite differences of `cs.loglik`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import composable_ssm as cs
from composable_ssm.data.series_reader import read_series
from composable_ssm.estimation.dispatch import build_log_posterior
from composable_ssm.estimation.problem import SeriesProblem
from composable_ssm.inference.base import Filter
from composable_ssm.inference.bound_model import BoundModel
from composable_ssm.inference.switching.gaussian_sum_filter import GaussianSumFilter

RNG = np.random.default_rng(0)
Y = pd.Series(RNG.normal(size=60).cumsum(), RNG.choice([0.01, 1.0, 7.0], 60).cumsum())


class TraceableDecay(cs.Process):
    sd: float = cs.parameter("sd")
    timescale: float = cs.parameter("timescale")

    def initial(self):
        return cs.Law([0.0], [[self.sd**2]])

    def compute_decay(self, gaps):
        # The rejected branch is NaN, which must not reach the gradient.
        return np.where(gaps > -1, np.sqrt(np.exp(-2 * gaps / self.timescale)), np.log(-self.sd))

    def transition(self, gaps):
        with np.errstate(invalid="ignore"):
            decay = self.compute_decay(gaps)
        return cs.Transition([[decay]], [[self.sd**2 * (1 - decay**2)]], [0.0])


class DecayWithEqualityTest(TraceableDecay):
    def compute_decay(self, gaps):
        return np.where(gaps != 1.0, np.exp(-gaps / self.timescale), 0.1)


class DecayWithArrayMethod(TraceableDecay):
    def compute_decay(self, gaps):
        return np.exp(-gaps / self.timescale).clip(0.0, 1.0)


@pytest.mark.parametrize(
    ("model", "is_traced"),
    [
        (cs.Trend() + cs.Matern(2.5) + cs.Cycle(stats.uniform(5, 10)), True),
        (cs.Brownian(drift="estimated") + cs.Seasonal(12.0, 2, decay="estimated"), True),
        (cs.Constant() + cs.Seasonal(12.0, 1, cs.OU(sd=[None, 0.5], timescale=[None, None])), True),
        (cs.Constant() + TraceableDecay(), True),
        (cs.Constant() + DecayWithEqualityTest(), False),
        (cs.Constant() + DecayWithArrayMethod(), False),
    ],
)
def test_value_and_gradient_match_loglik(model, is_traced):
    problem = SeriesProblem.from_model(model, *read_series(model, Y, None, {}).observed)
    posterior = build_log_posterior([problem], problem.select_engine(None))
    point = np.random.default_rng(1).normal(0.0, 0.3, posterior.center.shape)
    value, gradient, _ = posterior.compute_log_likelihood(point, np.zeros(1, int), gradient=True)

    def compute_loglik(point):
        return cs.loglik(posterior.space.bind(posterior.to_vectors(point[0], 0)), Y)

    steps = 1e-4 * np.eye(point.size)
    expected = [(compute_loglik(point + h) - compute_loglik(point - h)) / 2e-4 for h in steps]
    assert (posterior.parameter_map.system_map is not None) == is_traced
    assert value[0] == pytest.approx(compute_loglik(point), abs=1e-7)
    assert_allclose(gradient[0], expected, rtol=1e-4, atol=1e-4)


def test_batched_forecasts_from_origins_match_separate_filter_runs():
    model = cs.OU(1.0, 9.0, 0.0, family=cs.Gaussian(0.3)) + cs.Volatility(cs.OU(0.4, 20.0))
    rows, y = read_series(model, Y, None, {}).observed
    initial_filter = GaussianSumFilter(BoundModel.from_model(model))
    origins = np.array([20, 21, 40, 57])
    actual = initial_filter.predict_from_origins(rows, y, origins, 6)
    expected = Filter.predict_from_origins(initial_filter, rows, y, origins, 6)
    assert_allclose(actual.mean, expected.mean, rtol=1e-9)
    assert_allclose(actual.noise_scale, expected.noise_scale, rtol=1e-9)
    # The separate runs normalize the volatility's five nodes to their exact mean.
    assert_allclose(actual.variance, expected.variance, rtol=1e-3)
