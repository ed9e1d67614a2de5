import copy
import gc
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs

TIMES = pd.Timestamp("2021-03-25", tz="Europe/London") + pd.to_timedelta(
    np.cumsum(np.random.default_rng(0).integers(0, 4, 90)), "h"
)
X = pd.DataFrame({"x": np.cos(TIMES.hour.to_numpy() ** 2)}, TIMES)
BASE_MODEL = (
    cs.Trend(0.1, 0.1, "2D", 0.5, 1.0, 0.0, 0.1)
    + cs.Seasonal("1D", 2, cs.Matern(1.5, [0.3, 0.3, 0.2, 0.1], "9D"))
    + cs.Regression("x", cs.Constant(0.2, 0.1))
)
FAMILIES = [
    cs.Gaussian(0.3),
    cs.LogNormal(0.3),
    cs.NegativeBinomial(4.0),
    cs.StudentT(0.3, 4.0),
    cs.Bernoulli(),
]


def make_case(family):
    model = BASE_MODEL.with_family(family)
    y = cs.simulate(model, TIMES, X=X, seed=0)["y"]
    return model, y.mask(np.arange(90) == 70)


@pytest.mark.parametrize("family", FAMILIES)
def test_updates_equal_the_filter(family):
    model, y = make_case(family)
    filtered = cs.filter(model, y, X=X)
    stream = cs.fit(model, y[:30], X=X[:30]).stream()
    row_updates = [
        stream.update(t, y.iloc[i], X={"x": X["x"].iloc[i]}) for i, t in enumerate(TIMES[30:75], 30)
    ]
    actual = pd.concat(
        [pd.DataFrame(row_updates), stream.update(y[75:], X=X).reset_index(drop=True)]
    )
    assert_allclose(actual[list(filtered.predictions)], filtered.predictions[30:], 1e-7, 1e-9)
    assert stream.loglik == pytest.approx(filtered.loglik, abs=1e-8)
    later = [TIMES[-1] + pd.Timedelta("5h")]
    extended_filter = cs.filter(
        model, np.r_[y, np.nan], t=[*TIMES, *later], X={"x": np.r_[X["x"], 2]}
    )
    assert_allclose(stream.predict(later, X={"x": 2}), extended_filter.predictions[-1:], 1e-7, 1e-9)


def test_p_value_is_two_sided():
    for y in (6.0, np.float32(6.0)):  # the fast path and the general path
        stream = cs.fit(cs.Constant(1.0, 0.0, family=cs.Gaussian(2.0)), [0.0], t=[0]).stream()
        update = stream.update(1, y, noise_sd=1.5)
        assert (update.mean, update.sd, update.p_value) == pytest.approx((1, 2.5, 0.04550026))


@pytest.mark.parametrize("method", [None, cs.Particle(200)])
@pytest.mark.parametrize("family", FAMILIES[:3:2])
def test_rejected_updates_and_saving_leave_the_stream_unchanged(family, method, tmp_path):
    model, y = make_case(family)
    reference_stream, restored_stream = (
        cs.fit(model, y[:30], method=method, X=X[:30]).stream() for _ in range(2)
    )
    for stream in (reference_stream, restored_stream):
        stream.update(TIMES[30], y.iloc[30], X={"x": 1.0})
    for t, value in ((TIMES[0], 1.0), (TIMES[[5, 3]], [1, 1]), (TIMES[50], np.inf), (pd.NaT, 1.0)):
        with pytest.raises(ValueError, match=r"cannot go back|finite"):
            restored_stream.update(t, value, X={"x": 1.0})
    restored_stream.save(tmp_path / "stream")
    restored_stream = cs.load(tmp_path / "stream")
    assert reference_stream.update(TIMES[31], 1.0, X={"x": 1.0}) == restored_stream.update(
        TIMES[31], 1.0, X={"x": 1.0}
    )
    assert reference_stream.update(y[32:], X=X).equals(restored_stream.update(y[32:], X=X))
    assert reference_stream.predict(TIMES[-1:], X=X).equals(
        restored_stream.predict(TIMES[-1:], X=X)
    )
    assert reference_stream.loglik == restored_stream.loglik


def test_a_posterior_streams_with_its_uncertainty():
    y = cs.datasets.nile()[:15]
    posterior = cs.sample(cs.Brownian(), y, seed=0)
    stream = posterior.stream()
    assert_allclose(stream.predict(["1900-01-01"]), posterior.predict(["1900-01-01"]), 0.15)
    assert stream.update("1886-01-01", 5000).p_value < 1e-4


def test_events_stream_as_counts_between_times():
    fit = cs.fit(cs.Constant(np.log(2), 0.0, family=cs.Events()), [1.0, 4.0], window=(0, 5))
    assert fit.stream().update(8, 5).mean == pytest.approx(6)


def test_memory_does_not_grow():
    stream = cs.fit(cs.OU(1.0, 2.0, family=cs.Gaussian(1.0)), [0.0], t=[0]).stream()
    memory_usage = []
    tracemalloc.start()
    # The first run fills whatever is cached once.
    for start in (1, 3000):
        for t in range(start, start + 2999):
            stream.update(t + 1 / (t + 1), 0.0)
        gc.collect()
        sys._clear_internal_caches()  # it holds on to names that numba looks up
        memory_usage.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert memory_usage[1] - memory_usage[0] < 3000


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))]
)
def test_copied_stream_is_independent(duplicate):
    model = cs.OU(1.0, 5.0, 0.0, family=cs.Gaussian(0.3)) + cs.Seasonal(7.0, 1, cs.OU(0.5, 50.0))
    y = cs.simulate(model, [0.0, 1.0, 2.5, 3.0, 5.0, 9.0], seed=0)["y"]
    stream = cs.fit(model, y.iloc[:2]).stream()
    stream.update(2.5, y[2.5])
    stream_copy = duplicate(stream)
    stream.update(4.0, 100.0)
    for t, value in y.iloc[3:].items():
        stream_copy.update(t, value)
    assert stream_copy.loglik == pytest.approx(cs.loglik(model, y))
    assert_allclose(stream_copy.predict([10.0]), cs.fit(model, y).predict([10.0]))


def test_threads_can_share_a_stream():
    model = cs.Constant(0.0, 10.0, family=cs.Gaussian(1.0)) + cs.OU(1.0, 5.0)
    stream = cs.fit(model, [0.0], t=[0]).stream()
    values = np.cos(np.arange(2000.0) ** 2)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:  # observations at one time may come in any order
        list(pool.map(lambda y: stream.update(1, y if y < 0.9 else np.float32(y)), values.tolist()))
    sys.setswitchinterval(interval)
    expected = cs.loglik(model, np.r_[0.0, values], t=np.r_[0, np.ones(2000)])
    assert stream.loglik == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [cs.StudentT(0.3, 3.0), cs.Poisson(), cs.NegativeBinomial(4.0)])
def test_single_row_updates_match_a_batch_update(family):
    model = cs.OU(0.6, 5.0, 2.0, family=family) + cs.Seasonal(7.0, 1, cs.OU(0.2, 50.0))
    y = cs.simulate(model, np.cumsum(np.random.default_rng(0).exponential(size=400)), seed=0)["y"]
    y.iloc[300] = 500  # an outlier, which takes the general path
    row_stream, batch_stream = (cs.fit(model, y.iloc[:200]).stream() for _ in range(2))
    row_updates = pd.DataFrame(
        [row_stream.update(t, value, 0.8) for t, value in y.iloc[200:].items()]
    )
    assert row_stream._scalar_filter is not None
    assert_allclose(
        row_updates.astype(float), batch_stream.update(y.iloc[200:], level=0.8).astype(float), 1e-4
    )
    assert row_stream.loglik == pytest.approx(batch_stream.loglik, abs=1e-7)
    if family.discrete:
        with pytest.raises(ValueError, match="whole"):
            row_stream.update(y.index[-1] + 1, 7.5)
