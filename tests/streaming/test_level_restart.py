import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs


@pytest.mark.parametrize("window", [1, 4])
def test_moving_horizon_restarts_the_level_as_the_kalman_filter_does(window):
    y = pd.Series(20 + np.random.default_rng(0).normal(0, 0.3, 42))
    y[30:] += 50
    model = cs.Brownian(0.02, initial_mean=20, initial_sd=1, family=cs.Gaussian(0.3))
    model += cs.OU(0.1, 3.0)
    tables = []
    # The bound is never reached, so the two filters have the same states.
    for method in (cs.Kalman(), cs.MovingHorizon(window, lower=-1000)):
        stream = cs.fit(model, y[:30], method=method).stream()
        tables.append(pd.DataFrame([stream.update(t, value) for t, value in y[30:].items()]))
        assert stream.forecast(1)["mean"].item() == pytest.approx(70, abs=0.5)
    assert not tables[1]["set_aside"][3:].any()
    assert_allclose(tables[1][["mean", "sd"]], tables[0][["mean", "sd"]], rtol=1e-6)
