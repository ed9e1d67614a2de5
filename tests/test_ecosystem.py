import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sktime.utils.estimator_checks import check_estimator

import composable_ssm as cs
from composable_ssm.sktime import ComposableForecaster


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_table_with_unique_id_is_a_panel(kind):
    frame = cs.datasets.firms().rename(columns={"firm": "unique_id", "time": "ds", "invest": "y"})
    past = frame[frame["ds"] < "1954"]
    last = frame[frame["ds"] >= "1954"]
    panel = cs.Panel(past, time="ds", value="y", keys="unique_id")
    assert cs.suggest(kind(past)) == cs.suggest(panel)
    fit = cs.fit(cs.Brownian(), kind(past))
    assert_frame_equal(
        fit.forecast(2), cs.fit(cs.Brownian(), panel).forecast(2), check_index_type=False
    )
    assert fit.update(kind(last)).forecast(1).index[0][1] == pd.Timestamp("1955")


def test_sktime_forecaster_matches_fit():
    y = cs.datasets.nile().to_period("Y")
    forecaster = ComposableForecaster(cs.Brownian()).fit(y[:90]).update(y[90:], update_params=False)
    expected = cs.fit(cs.Brownian(), y[:90]).update(y[90:]).forecast(2, quantiles=[0.1])
    assert_allclose(forecaster.predict([1, 2]), expected["mean"])
    assert_allclose(np.ravel(forecaster.predict_quantiles([1, 2], alpha=0.1)), expected["q0.1"])


def test_sktime_variance_of_small_counts_is_their_rate():
    y = pd.Series(np.arange(200) % 10 == 0, pd.period_range("2020-01-01", periods=200), float)
    forecaster = ComposableForecaster(cs.Constant(family=cs.Poisson())).fit(y)
    assert_allclose(forecaster.predict_var([1, 2]), 0.1, 0.1)


def test_sktime_accepts_the_forecaster():
    results = check_estimator(ComposableForecaster(cs.Brownian()), verbose=False)
    assert len(results) > 100
    assert {name: result for name, result in results.items() if result != "PASSED"} == {}


def test_html_repr_escapes_user_text():
    y = cs.datasets.nile()
    model = cs.Brownian(name="<b>flow")
    for result in (cs.fit(model, y), cs.fit(model, cs.Panel(y.to_frame()))):
        assert "&lt;b&gt;flow" in result._repr_html_()
        assert "<b>flow" not in result._repr_html_()
