import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import signal

import composable_ssm as cs
from composable_ssm.panel.imputation import faults as fault_detection
from composable_ssm.panel.imputation.autoregression import Autoregression
from composable_ssm.panel.imputation.imputer import PanelImputer
from composable_ssm.panel.imputation.regression import regress_on_neighbors

HOURS = pd.date_range("2022-01-03", periods=1500, freq="h")


def make_weather_frame(seed=0):
    """Return five scaled, noisy channels of one signal; the last lags by 5 hours."""
    rng = np.random.default_rng(seed)
    common = signal.lfilter([1], [1, -0.97], rng.normal(size=1505))
    measurements = np.column_stack([*[common[5:]] * 4, common[:-5]]) + rng.normal(0, 0.3, (1500, 5))
    return pd.DataFrame(
        measurements * [1, 1, -200, 1e-3, 1] + [0, 50, 0, 1, 0], HOURS, list("abcde")
    )


def fit_suggested_model(frame):
    panel = cs.Panel(frame)
    return cs.fit(cs.suggest(panel), panel)


def test_var_imputation_matches_dense_gaussian_conditional():
    rng = np.random.default_rng(0)
    weights = np.array(
        [np.tril(rng.normal(size=(2, 2))) + 3 * np.eye(2), *rng.normal(size=(2, 2, 2))]
    )
    model = Autoregression(np.array([0, 1, 3]), weights, np.zeros((1, 2)))
    values = np.where(rng.random((15, 2)) < 0.4, np.nan, rng.normal(size=(15, 2)))
    values[0] = 0.0
    values[-1, 0] = np.nan
    whiten = sum(np.kron(np.eye(15, k=-lag), w) for lag, w in zip(model.lags, weights, strict=True))
    covariance = np.linalg.inv(whiten.T @ whiten)
    missing = np.isnan(values).ravel()
    gain = covariance[missing][:, ~missing] @ np.linalg.inv(covariance[~missing][:, ~missing])
    mean, deviations = model.sample_missing(values, np.ones((15, 1)), 40_000, rng)
    assert_allclose(mean.ravel()[missing], gain @ values.ravel()[~missing], atol=1e-7)
    expected = covariance[missing][:, missing] - gain @ covariance[~missing][:, missing]
    assert_allclose(np.cov(deviations), expected, atol=0.03 * expected.max())


@pytest.mark.parametrize("channel", ["a", "c", "d", "e"])
def test_a_long_gap_is_filled_whatever_the_units_sign_and_lag(channel, tmp_path):
    truth = make_weather_frame()
    frame = truth.copy()
    missing = HOURS[700:1000]
    frame.loc[missing, channel] = np.nan
    fit = fit_suggested_model(frame)
    assert (fit.fill() - truth).loc[missing, channel].std() < 0.12 * truth[channel].std()
    filled = fit[channel].predict(missing, level=0.8)
    assert 0.7 < truth.loc[missing, channel].between(filled["lower"], filled["upper"]).mean() < 0.9
    assert_allclose(fit[channel].paths(missing[:3], 3000).std(axis=1), filled["sd"][:3], 0.1)
    fit.save(tmp_path / "all"), fit[channel].save(tmp_path / "one")
    assert_frame_equal(cs.load(tmp_path / "all").fill(), fit.fill())
    assert_frame_equal(cs.load(tmp_path / "one").predict(missing, level=0.8), filled)


def test_imputation_handles_unaligned_timestamps():
    truth = make_weather_frame()[["a", "b"]]
    rng = np.random.default_rng(0)
    frame = truth.rename_axis("time").melt(ignore_index=False).reset_index().drop(range(700, 900))
    frame["time"] += pd.to_timedelta(rng.uniform(-3, 3, len(frame)), "min")
    panel = cs.Panel(frame, time="time", value="value", keys="variable")
    filled = cs.fit(cs.suggest(panel), panel)["a"].predict(HOURS[700:900])["mean"]
    assert (filled - truth["a"][700:900]).std() < 0.5


FAULTS = {
    "step": lambda y: y + 1.5,
    "drift": lambda y: y + np.linspace(0, 4, len(y)),
    "stuck": lambda y: 0 * y + y.iloc[0],
}


@pytest.mark.parametrize("kind", FAULTS)
def test_fault_is_attributed_to_its_sensor_and_masked_for_neighbors(kind):
    truth = make_weather_frame()
    fault_times = HOURS[600:1000]
    frame = truth.copy()
    frame.loc[fault_times, "b"] = FAULTS[kind](frame.loc[fault_times, "b"])
    frame.loc[HOURS[900:990], "a"] = np.nan
    frame.loc[HOURS[200], "e"] += 30
    fit = fit_suggested_model(frame)
    faults = fit.faults().set_index("series")
    (episode,) = faults[faults["kind"] != "spike"].itertuples()
    assert (episode.Index, episode.kind) == ("b", kind)
    assert abs(episode.start - fault_times[0]) + abs(episode.end - fault_times[-1]) < pd.Timedelta(
        "50h"
    )
    assert faults.loc[["e"]].set_index("start").loc[HOURS[200], "size"] == pytest.approx(30, abs=5)
    assert abs((fit.fill() - truth)["a"][900:990].mean()) < 0.15
    assert (fit.fill(repair=True) - truth)["b"][600:1000].abs().mean() < 0.4
    assert fit.fill()["b"].equals(frame["b"])
    assert len(fit.plot(keys=["b"]).axes[0].patches) == len(faults.loc[["b"]])
    plt.close("all")


@pytest.mark.parametrize("seed", range(3))
def test_shift_common_to_all_sensors_is_not_a_fault(seed):
    frame = make_weather_frame(seed)
    frame.iloc[800:] += 15 * np.array([1, 1, -200, 1e-3, 1])
    assert set(fit_suggested_model(frame).faults()["kind"]) <= {"spike"}


def test_neighbours_need_a_panel():
    with pytest.raises(ValueError, match="many series"):
        cs.fit(cs.Brownian() + cs.Neighbours(), make_weather_frame()["a"])


@pytest.mark.parametrize("length", [1, 3, 30])
def test_sentinel_runs_are_repaired_and_sparse_series_are_unchanged(length):
    rng = np.random.default_rng(0)
    truth = make_weather_frame()
    truth["rain"] = (rng.random(1500) < 0.1) * rng.gamma(0.5, 3, 1500).round(1)
    truth["steady"] = 3.3
    frame = truth.copy()
    frame.iloc[500 : 500 + length, 1] = -999
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = fit_suggested_model(frame)
    assert any("-999" in str(warning.message) for warning in caught) == (length > 1)
    errors = (fit.fill(repair=True) - truth).abs().max()
    assert errors[["a", "b"]].max() < 2
    assert errors["rain"] == 0
    assert_allclose(fit["steady"].forecast(12)["mean"], 3.3, 1e-4)


def test_fault_between_two_sensors_is_attributed_to_the_one_that_jumps():
    for sensor in "ab":
        frame = make_weather_frame()[["a", "b"]]
        frame.loc[HOURS[600:660], sensor] += 8
        faults = fit_suggested_model(frame).faults()
        assert faults.loc[faults["kind"] != "spike", "series"].tolist() == [sensor]


def test_late_start_is_imputed_without_false_faults():
    truth = make_weather_frame(1)
    truth.iloc[:60] += np.linspace(20, 0, 60)[:, None] * [1, 1, -200, 1e-3, 1]
    frame = truth.copy()
    frame.iloc[:80, :2] = np.nan
    fit = fit_suggested_model(frame)
    assert (fit.fill() - truth)["a"][:10].abs().max() < 2.5
    assert set(fit.faults()["kind"]) <= {"spike"}


def test_a_posterior_and_a_backtest_take_neighbours():
    frame = make_weather_frame()[["a", "b"]][:400].copy()
    frame.iloc[100:140, 0] = np.nan
    model = cs.OU() + cs.Neighbours()
    panel = cs.Panel(frame)
    missing = HOURS[110:113]
    sampled = cs.sample(model, panel, draws=50, seed=0)["a"].predict(missing)
    assert_allclose(sampled, cs.fit(model, panel)["a"].predict(missing), atol=0.1)
    assert len(cs.backtest(model, panel, 3, 2, refit=False)) == 12


def test_a_total_in_a_gap_follows_the_neighbours_beside_a_shared_term():
    frame = make_weather_frame()[["a", "b", "e"]][:400].copy()
    frame.iloc[100:140, 2] = np.nan
    fit = cs.fit(cs.OU() + cs.Shared(cs.OU()) + cs.Neighbours(), cs.Panel(frame))
    paths = fit.paths(HOURS[110:130], 2000, by=[])
    assert_allclose(paths.mean(axis=1), fit.predict(HOURS[110:130], by=[])["mean"], atol=0.1)


def simulate_humidity(rng):
    """Return six sensors of one daily cycle, each with noise of sd 2."""
    cycle = 70 + 12 * np.sin(np.arange(400) * np.pi / 12) + rng.normal(0, 0.3, 400).cumsum()
    return pd.DataFrame(cycle[:, None] + rng.normal(0, 2, (400, 6)), HOURS[:400]).round(1)


def fit_fixed_model(frame):
    return cs.fit(cs.Brownian(1.0, family=cs.Gaussian(1.0)), cs.Panel(frame), pool="none")


@pytest.mark.parametrize("limit", [100.0, 35.0])
def test_limit_reached_by_all_sensors_is_not_repaired(limit):
    frame = simulate_humidity(np.random.default_rng(0))
    frame.iloc[200:230] = limit
    assert (fit_fixed_model(frame).fill(repair=True).iloc[200:230] == limit).all(axis=None)


def test_limit_confirmed_by_neighbours_is_not_a_fault():
    frame = simulate_humidity(np.random.default_rng(0))
    frame.iloc[200:230] += 50
    frame[0] = frame[0].clip(upper=100)
    assert set(fit_fixed_model(frame).faults()["kind"]) <= {"spike"}


@pytest.mark.parametrize(("sensor_count", "value"), [(1, 100.0), (6, 70.0), (6, -999.0)])
def test_constant_run_without_shared_limit_is_stuck(sensor_count, value):
    frame = simulate_humidity(np.random.default_rng(0))
    frame.iloc[200:230, :sensor_count] = value
    with warnings.catch_warnings(action="ignore"):
        faults = fit_fixed_model(frame).faults()
    assert faults.loc[faults["kind"] == "stuck", "series"].tolist() == [*range(sensor_count)]


def test_short_panel_is_repaired_only_at_its_fault():
    rng = np.random.default_rng(0)
    changed_fractions = []
    for _ in range(5):
        values = rng.normal(size=(60, 1)).cumsum(0) + rng.normal(size=(60, 8))
        values[25, 3] += 15
        frame = pd.DataFrame(values, pd.date_range("2024", periods=60))
        is_changed = (fit_fixed_model(frame).fill(repair=True) != frame).to_numpy()
        assert is_changed[25, 3]
        changed_fractions.append(is_changed.mean())
    assert np.mean(changed_fractions) < 0.01


def test_faults_in_a_large_network_take_few_regressions(monkeypatch):
    rng = np.random.default_rng(0)
    series_count = 140  # more than one block of similarities
    clusters = rng.normal(size=(300, series_count // 10)).cumsum(axis=0)
    values = np.tile(clusters, 10) + rng.normal(0, 0.3, (300, series_count))
    values[100:160, 3] += 3.0
    values[200:230, 131] = values[200, 131]
    values[50, 77] += 5.0
    regression_calls = []

    def count_regression(*arguments):
        regression_calls.append(arguments)
        return regress_on_neighbors(*arguments)

    monkeypatch.setattr(fault_detection, "regress_on_neighbors", count_regression)
    times = np.arange(300.0)
    imputer = PanelImputer([(times, y) for y in values.T], [], 1.0, lambda t: t, 0)
    found = {
        (fault.series_index, fault.kind, fault.row_indices[0], fault.row_indices[-1])
        for fault in imputer.find_faults([times] * series_count)
        if fault.kind != "spike" or fault.p_value < 1e-12  # noise has a few small spikes
    }
    assert found == {(3, "step", 100, 159), (131, "stuck", 201, 229), (77, "spike", 50, 50)}
    assert len(regression_calls) < 2 * series_count
