"""Every result method works on any tree, family and pattern of missing rows."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import composable_ssm as cs
from composable_ssm import testing

FAMILIES = [cs.Gaussian(), cs.LogNormal(), cs.StudentT(), cs.Gamma(), cs.NegativeBinomial()]
EFFECTS = [cs.Constant(), cs.OU(), cs.Brownian()]


@settings(max_examples=25)
@given(
    testing.models(max_leaves=2, bound=False),
    st.sampled_from(FAMILIES),
    st.sampled_from(EFFECTS),
    st.sets(st.integers(0, 15), max_size=5),
    st.booleans(),
)
def test_every_method_gives_finite_and_consistent_tables(tree, family, effect, missing, late):
    rng = np.random.default_rng(len(missing))
    times = np.cumsum(rng.exponential(size=16))
    X = pd.DataFrame({"a": rng.normal(size=16), "b": 3 * rng.normal(size=16)}, times)
    y = pd.Series(1.0 + rng.poisson(9, 16), times)
    y.iloc[[*missing, *([0] if late else [])]] = np.nan
    fit = cs.fit((tree + cs.Regression(["a", "b"], effect)).with_family(family), y, X=X)
    future_times = times[-1] + np.arange(1, 3)
    future_covariates = {"a": 0.5, "b": -1.0}
    for table in (
        fit.fill(),
        fit.interpolate(),
        fit.forecast(2, X=future_covariates),
        fit.paths(future_times, 5, X=future_covariates),
        fit.states(),
        fit.coefficients(),
        fit.residuals(),
        fit.anomalies(1),
        fit.posterior_predictive(2),
        fit.summary()["estimate"],
        fit.stream().update(future_times, [8.0, 11.0], X=future_covariates),
    ):
        assert np.isfinite(table.to_numpy(float)).all()
    assert_allclose(fit.fill()[y.notna()], y.dropna())
    component_sum = fit.components().xs("mean", axis=1, level=1).sum(axis=1)
    assert_allclose(component_sum, fit.interpolate(kind="signal")["mean"], 1e-6, 1e-6)
    assert fit.plot(2, X=future_covariates, ax=Figure().subplots()).lines
