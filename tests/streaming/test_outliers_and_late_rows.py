import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import composable_ssm as cs

HOURS = pd.date_range("2022-01-03", periods=700, freq="h")
MODELS = [
    cs.Brownian(),
    cs.OU(),
    cs.Brownian(family=cs.StudentT()),
    cs.Brownian() + cs.Jumps(),
    (cs.Brownian() | cs.Trend()) + cs.Volatility(cs.OU()),
]


def make_sensor_data(seed=0):
    rng = np.random.default_rng(seed)
    y = pd.Series(20 + rng.normal(0, 0.02, 700).cumsum() + rng.normal(0, 0.3, 700), HOURS)
    return y[:600], y[600:].copy()


def update_row_by_row(stream, y):
    return pd.DataFrame([stream.update(t, value) for t, value in y.items()], y.index)


def make_panel_data(count=6, seed=0):
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(700, 1)).cumsum(0) * rng.uniform(0.8, 1.2, count)
    frame = pd.DataFrame(100 + common + rng.normal(0, 0.2, common.shape), HOURS)
    return frame[:600], frame[600:].copy()


@pytest.mark.parametrize("model", MODELS)
def test_outlier_is_treated_as_missing(model):
    past, later = make_sensor_data()
    fit = cs.fit(model, past)
    clean = fit.stream().update(later.mask(later.index == HOURS[605]))
    later.iloc[5] = -999_999
    for table in (fit.stream().update(later), update_row_by_row(fit.stream(), later)):
        assert list(table.index[table["set_aside"]]) == [HOURS[605]]
        assert_allclose(table["mean"], clean["mean"], 1e-7)
    assert not fit.stream(guard=None).update(later)["set_aside"].any()


@pytest.mark.parametrize("model", MODELS)
def test_three_consistent_outliers_reset_the_level(model):
    past, later = make_sensor_data()
    fit = cs.fit(model, past)
    table = fit.stream().update(later + 30)
    assert (table["median"] - later - 30)[3:8].abs().max() < 1.5
    assert_allclose(update_row_by_row(fit.stream(), later + 30)["mean"], table["mean"], 1e-7)


def test_misdated_rows_do_not_affect_valid_rows():
    past, later = make_sensor_data()
    fit = cs.fit(cs.Brownian(), past)
    expected = fit.stream().update(later)
    stream = fit.stream()
    assert stream.update("2099-01-01", 20.0).set_aside
    misdated = pd.Series(20.0, [HOURS[3], pd.Timestamp("2202-01-01")])
    table = stream.update(pd.concat([later[:50], misdated]))
    assert list(table.index[table["set_aside"]]) == list(misdated.index)
    assert_frame_equal(stream.update(later[50:]), expected[50:], check_freq=False)


def test_distant_timestamp_is_accepted_after_confirmation():
    fit = cs.fit(cs.Brownian(), make_sensor_data()[0])
    far = pd.Series([25.0, 25.2], HOURS[:2] + pd.Timedelta("900D"))
    stream = fit.stream()
    unguarded = fit.stream(guard=None)
    assert update_row_by_row(stream, far)["set_aside"].tolist() == [True, False]
    unguarded.update(far)
    assert_allclose(stream.forecast(1), unguarded.forecast(1))


@pytest.mark.parametrize("model", MODELS[::2])
def test_late_rows_give_the_same_state_as_ordered_rows(model, tmp_path):
    past, later = make_sensor_data()
    later.iloc[20] = -999_999
    fit = cs.fit(model, past)
    ordered = fit.stream()
    stream = fit.stream(lateness="5h")
    ordered.update(later[:40])
    arrivals = later.iloc[np.argsort(np.arange(40) + np.random.default_rng(0).uniform(0, 5, 40))]
    update_row_by_row(stream, arrivals[:22])
    stream.save(tmp_path / "stream")
    update_row_by_row(stream := cs.load(tmp_path / "stream"), arrivals[22:])
    assert_allclose(stream.forecast(2), ordered.forecast(2), 1e-9)
    assert stream.loglik == pytest.approx(ordered.loglik)
    assert len(stream._buffer.buffered.y) <= 6
    with pytest.raises(ValueError, match="lateness="):
        stream.update(HOURS[620], 20.0)


@pytest.mark.parametrize("options", [{"guard": 5}, {"lateness": 3}, {"lateness": "-1h"}])
def test_invalid_stream_option_error_names_the_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cs.fit(cs.Brownian(), make_sensor_data()[0]).stream(**options)


@pytest.mark.parametrize(
    "model",
    [cs.Trend(family=cs.LogNormal()) + cs.Seasonal("1D", 1), cs.Brownian() | cs.Trend()],
)
def test_panel_stream_matches_per_series_streams(model):
    past, later = make_panel_data(3)
    later.iloc[10:, 2] = later.iloc[10:, 2] + 50
    later.iloc[4, 1] = 9999.0
    fit = cs.fit(model, cs.Panel(past))
    stream = fit.stream()
    rounds = [stream.update(t, row) for t, row in later[:8].iterrows()]
    table = pd.concat([*rounds, stream.update(later[8:])])
    assert table.loc[(1, HOURS[604]), "set_aside"]
    for key in later:
        single_stream = fit[key].stream()
        assert_allclose(
            table.loc[key].astype(float),
            single_stream.update(later[key]).astype(float),
            1e-6,
            1e-12,
        )
        assert_allclose(stream.forecast(2).loc[key], single_stream.forecast(2), 1e-6)


@pytest.mark.parametrize("term", [cs.Shared(cs.Brownian()), cs.Neighbours()])
def test_stream_imputes_a_missing_sensor_from_neighbors(term, tmp_path):
    past, later = make_panel_data()
    stream = cs.fit(cs.Brownian() + term, cs.Panel(past, ended=False)).stream()
    stream.update(later[:30].drop(columns=0))
    stream.save(tmp_path / "stream")
    loaded = cs.load(tmp_path / "stream")
    for current_stream in (stream, loaded):
        current_stream.update(later[30:].drop(columns=0))
    now = stream.predict(HOURS[-1:], level=0.999).loc[0].iloc[0]
    assert now["lower"] < later.iloc[-1, 0] < now["upper"] < now["lower"] + 10
    assert_frame_equal(loaded.forecast(3, by=[]), stream.forecast(3, by=[]))


def test_a_stream_with_shared_terms_is_close_to_conditioning_on_all_rows():
    past, later = make_panel_data()
    level = cs.OU(0.5, "6h", 100.0, family=cs.Gaussian(0.2))
    model = level + cs.Shared(cs.Brownian(5.0), loadings="equal")
    past, later = (frame.apply(lambda y, f=frame: f[0] + y.name / 9) for frame in (past, later))
    stream = cs.fit(model, cs.Panel(past)).stream()
    stream.update(later)
    exact = cs.fit(model, cs.Panel(pd.concat([past, later])))
    assert_allclose(stream.forecast(3), exact.forecast(3), atol=0.1)
    assert_allclose(stream.forecast(3, by=[])["sd"], exact.forecast(3, by=[])["sd"], 0.06)
    with pytest.raises(KeyError, match="no series 9"):
        stream.update(HOURS[-1], {9: 1.0})


def test_run_of_sentinel_values_does_not_reset_the_level():
    past, later = make_sensor_data()
    later.iloc[5:12] = -999
    table = cs.fit(cs.Brownian(), past).stream().update(later)
    assert table["set_aside"].equals(later == -999)


def test_stream_imputes_a_sensor_through_a_long_outage():
    past, later = make_panel_data()
    truth = later.iloc[-1, 0]
    past.iloc[150:, 0] = np.nan
    past[6] = np.nan
    fit = cs.fit(cs.Brownian() + cs.Neighbours(), cs.Panel(past[:200], ended=False))
    stream = fit.stream()
    stream.update(past[200:])
    with pytest.warns(UserWarning, match="never fitted"):
        stream.update(later.rename(columns={0: 6}))
    now = stream.predict([stream.time], level=0.999).loc[0].iloc[0]
    assert now["lower"] < truth < now["upper"] < now["lower"] + 15


@pytest.mark.parametrize("delay", ["3h", "2D", "100D"])
@pytest.mark.parametrize("lateness", [None, "1h"])
@pytest.mark.parametrize("is_in_batch", [False, True])
def test_one_wrong_time_is_rolled_back(delay, lateness, is_in_batch, tmp_path):
    past, later = make_sensor_data()
    fit = cs.fit(cs.Brownian(0.1, family=cs.Gaussian(0.3)), past)
    reference = fit.stream()
    expected = reference.update(later)
    stream = fit.stream(lateness=lateness)
    rows = pd.concat([later[:3], pd.Series(20.0, [later.index[2] + pd.Timedelta(delay)])])
    if is_in_batch:
        stream.update(rows)
    else:
        update_row_by_row(stream, rows)
    stream.save(tmp_path / "stream")
    for candidate, scalar_count in ((stream, 0), (cs.load(tmp_path / "stream"), 3)):
        start = 3 + scalar_count
        update_row_by_row(candidate, later[3:start])
        actual = candidate.update(later[start:])
        assert_allclose(actual.astype(float), expected[start:].astype(float), 1e-9)
        assert candidate.loglik == pytest.approx(reference.loglik)


def test_late_row_after_a_real_gap_loses_no_observation():
    past, later = make_sensor_data()
    fit = cs.fit(cs.Brownian(0.1, family=cs.Gaussian(0.3)), past)
    reference = fit.stream(guard=None)
    reference.update(later.iloc[[0, 1, 50, 51, 52]])
    stream = fit.stream()
    assert not update_row_by_row(stream, later.iloc[[0, 50, 1, 51, 52]])["set_aside"].any()
    assert stream.loglik == pytest.approx(reference.loglik)
    with pytest.raises(ValueError, match="cannot go back"):
        stream.update(later.index[2], 20.0)


@pytest.mark.parametrize(
    ("model", "absent"), [(cs.Brownian() + cs.Neighbours(), "missing"), (cs.OU(), "zero")]
)
def test_one_wrong_time_in_a_panel_stream_is_rolled_back(model, absent, tmp_path):
    past, later = make_panel_data(3)
    fit = cs.fit(model, cs.Panel(past[-100:], absent=absent))
    reference = fit.stream()
    stream = fit.stream()
    stream.update(later.index[0] + pd.Timedelta("15D" if absent == "missing" else "9h"), {1: 100.0})
    stream.save(tmp_path / "stream")
    stream = cs.load(tmp_path / "stream")
    for time, row in later[:3].drop(columns=0).iterrows():
        assert_frame_equal(stream.update(time, row), reference.update(time, row))
    assert_frame_equal(stream.forecast(2), reference.forecast(2))
    assert_frame_equal(stream.forecast(2, by=[]), reference.forecast(2, by=[]))
