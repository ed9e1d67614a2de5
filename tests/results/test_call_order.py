"""Results pickle at any time, and no answer depends on earlier calls."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import composable_ssm as cs
from composable_ssm.panel.factors import solver


def simulate_panel():
    rng = np.random.default_rng(0)
    values = 100 + rng.normal(size=(20, 1)).cumsum(axis=0) + rng.normal(size=(20, 3))
    values[0, 0] = np.nan
    values[8] = np.nan
    return pd.DataFrame(values, np.arange(20.0), ["a", "b", "c"])


def fit_with_jumps():
    return cs.fit(cs.Brownian() + cs.Jumps(), simulate_panel()["a"])


def fit_with_shared_term():
    model = cs.Shared(cs.OU(2.0, 8.0), loadings="equal") + cs.Brownian(0.1, 0.0, 100.0, 5.0)
    values = simulate_panel()
    fit = cs.fit(model.with_family(cs.Gaussian(1.0)), cs.Panel(values.iloc[:-1]))
    return fit.update(cs.Panel(values.iloc[-1:]))


RESULTS = {
    "fit": fit_with_jumps,
    "average": lambda: cs.fit(cs.Brownian() | cs.Brownian() + cs.Jumps(), simulate_panel()["a"]),
    "posterior": lambda: cs.sample(cs.Brownian(), simulate_panel()["a"], 20, seed=0),
    "stream": lambda: fit_with_jumps().stream(),
    "panel": lambda: cs.fit(cs.Brownian() + cs.Jumps(), cs.Panel(simulate_panel())),
    "member": lambda: fit_with_shared_term()["b"],
    "panel stream": lambda: fit_with_shared_term().stream(),
}


@pytest.mark.filterwarnings("ignore:DO NOT TRUST")
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_pickles_after_predictions(name):
    result = RESULTS[name]()
    expected_forecast = result.forecast(2)
    expected_paths = result.paths([21.0, 22.0], 3)
    for duplicate in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert duplicate.paths([21.0, 22.0], 3).equals(expected_paths)
        assert duplicate.forecast(2).equals(expected_forecast)


CALLS = [
    lambda fit: fit.interpolate(),
    lambda fit: fit.forecast(6, by=[]),
    lambda fit: fit.forecast(2, by=[]),
    lambda fit: fit.paths([21.0], 3, by=[]),
    lambda fit: fit["a"].paths([21.0], 3),
    lambda fit: fit["b"].forecast(1),
    lambda fit: fit.residuals(),
    lambda fit: pd.Series([fit.loglik]),
]


# The data have 19 nodes, so with a limit of 22 only the longest forecast is solved iteratively.
@pytest.mark.parametrize("dense_limit", [0, 22, 1500])
def test_shared_terms_give_the_same_answers_in_any_order(dense_limit, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_DENSE_NODES", dense_limit)
    expected = [call(fit_with_shared_term()) for call in CALLS]
    fit = fit_with_shared_term()
    for index in [*range(len(CALLS)), *reversed(range(len(CALLS)))]:
        actual = CALLS[index](fit)
        assert np.isfinite(actual.to_numpy()).all()
        assert actual.equals(expected[index])
