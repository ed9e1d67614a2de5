"""The backward pass of the volatility filter, against finite differences of its forward pass."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs
from composable_ssm.data.series_reader import read_series
from composable_ssm.estimation.problem import SeriesProblem
from composable_ssm.estimation.switching_posterior import SwitchingLogPosterior
from composable_ssm.inference.dispatch import select_engine
from composable_ssm.inference.switching import volatility_gradient

DAILY_VOLATILITY = cs.Seasonal(7.0, 1, cs.Constant())
MODELS = {
    "all noise": cs.Trend() + cs.Cycle() + cs.Volatility(cs.OU() + DAILY_VOLATILITY),
    "process noise": cs.Brownian() + cs.OU() + cs.Volatility(cs.Matern(1.5), on="ou"),
    "two volatilities": cs.OU(family=cs.LogNormal())
    + cs.Seasonal(7.0, 3, decay="estimated")
    + cs.Volatility(cs.OU(), on=["ou", "observation"])
    + cs.Volatility(DAILY_VOLATILITY, on="observation"),
    "jumps": cs.OU() + cs.Jumps() + cs.Volatility(cs.OU()),
}


@pytest.mark.parametrize("max_stored_floats", [10**6, 2000])
@pytest.mark.parametrize("name", MODELS)
def test_gradient_matches_finite_differences(name, max_stored_floats, monkeypatch):
    monkeypatch.setattr(volatility_gradient, "_MAX_STORED_FLOATS", max_stored_floats)
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 40, 80).round(1))  # some are repeated
    y = pd.Series(30 + rng.standard_t(3, 80) + 8.0 * (times > 25), times)
    y.iloc[[5, 6, 40]] = np.nan
    model = MODELS[name]
    inputs = {"noise_sd": rng.random(80)} if isinstance(model.family, cs.Gaussian) else {}
    data = read_series(model, y, None, inputs)
    posterior = SwitchingLogPosterior(
        [SeriesProblem.from_model(model, *data.observed)], select_engine(None, model)
    )
    size = len(posterior.space)
    points = rng.normal(0, 0.3, (2, size))
    posterior = posterior.approximate_near(points[:1])

    def compute_values(points):
        return posterior.compute_log_likelihood(points, np.zeros(len(points), int))[0]

    steps = 1e-5 * np.eye(size)
    expected = [
        (compute_values(point + steps) - compute_values(point - steps)) / 2e-5 for point in points
    ]
    expected_values = compute_values(points)
    monkeypatch.setattr(SwitchingLogPosterior, "_run_filter", None)  # no finite differences
    values, gradient, _ = posterior.compute_log_likelihood(points, np.zeros(2, int), gradient=True)
    assert_allclose(values, expected_values, rtol=1e-12)
    assert_allclose(gradient, expected, rtol=2e-4, atol=2e-4)
