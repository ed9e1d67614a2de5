from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import composable_ssm as cs


def get_harmonics_by_period(model):
    return {
        round(float(leaf.period), 2): leaf.harmonics
        for leaf in model.leaves
        if isinstance(leaf, cs.Seasonal)
    }


@pytest.mark.parametrize(
    ("family", "level", "size"),
    [
        (cs.Gaussian(1.0), -20.0, 3.0),
        (cs.StudentT(0.5, 2.5), -20.0, 3.0),
        (cs.LogNormal(0.3), 3.0, 0.7),
        (cs.Poisson(), 1.0, 0.5),
        (cs.NegativeBinomial(1.5), 1.5, 0.5),
        (cs.Bernoulli(), 0.0, 1.0),
    ],
)
def test_the_suggestion_forecasts_nearly_as_well_as_the_truth(family, level, size):
    times = pd.date_range("2020-01-01", periods=1500, freq="h")[
        np.random.default_rng(0).random(1500) < 0.7
    ]
    truth = cs.OU(size / 3, "3D", level, family=family) + cs.Seasonal(
        "1D", 1, cs.Constant(size, 0.0)
    )
    y = cs.simulate(truth, times, seed=0)["y"]
    past = y[:-200]
    later = y[-200:]
    model = cs.suggest(past)
    assert list(get_harmonics_by_period(model)) == [1]
    assert eval(repr(model), vars(cs)) == model
    actual, optimal = (
        cs.fit(candidate, past).stream().update(later) for candidate in (model, truth)
    )
    assert (actual["mean"] - later).abs().mean() < 1.07 * (optimal["mean"] - later).abs().mean()
    assert later.between(actual["lower"], actual["upper"]).mean() > 0.9


@pytest.mark.parametrize("period", [24.0, 17.3])
def test_noncalendar_period_is_detected(period):
    t = np.arange(900.0)
    y = np.sign(np.sin(2 * np.pi * (t + 0.5) / period)) + np.random.default_rng(0).normal(
        0, 0.5, 900
    )
    ((detected_period, harmonics),) = get_harmonics_by_period(cs.suggest(y, t=t)).items()
    assert detected_period == pytest.approx(period, abs=0.02)
    assert 3 <= harmonics < period / 2


@pytest.mark.parametrize("seed", range(4))
def test_a_random_walk_gets_no_season(seed):
    y = np.random.default_rng(seed).normal(size=1200).cumsum()
    assert not get_harmonics_by_period(
        cs.suggest(y, t=pd.date_range("2020-01-01", periods=1200, freq="h"))
    )


def test_weekends_get_a_weekly_leaf_and_no_harmonic_is_shared():
    times = pd.date_range("2020-01-06", periods=24 * 42, freq="h")
    y = np.cos(2 * np.pi * times.hour / 24) * (times.day_of_week < 5) + np.random.default_rng(
        0
    ).normal(0, 0.2, len(times))
    model = cs.suggest(np.asarray(y), t=times)
    assert list(get_harmonics_by_period(model)) == [1, 7]
    assert "Aliased" not in str(cs.fit(model, np.asarray(y), t=times).summary())


def test_bundled_datasets_get_expected_seasons():
    assert get_harmonics_by_period(cs.suggest(cs.datasets.delays())) == {7: 3}
    model = cs.suggest(cs.datasets.co2())
    assert list(get_harmonics_by_period(model)) == [365.24]
    assert isinstance(cs.fit(model, cs.datasets.co2()).model.leaves[0], cs.Trend)
    assert not get_harmonics_by_period(cs.suggest(cs.datasets.nile()))


def test_suggest_uses_covariates_trials_and_exposure():
    y = cs.datasets.delays()[:60]
    model = cs.suggest(y, X={"holiday": y.index.day == 1}, trials=400)
    assert model.family == cs.Binomial()
    assert cs.Regression("holiday", shrinkage="joint") in model.leaves
    assert len(cs.backtest(cs.suggest, y, 7, 2, exposure=2.0)) == 14


@pytest.mark.parametrize("y", [[5.0] * 30, [0.0] * 30, [1.5, 2.0, -1.0]])
def test_tiny_and_constant_series_give_forecasts_in_range(y):
    assert not get_harmonics_by_period(cs.suggest(y, t=pd.date_range("2021", periods=len(y))))
    forecast = cs.fit(cs.suggest(y, t=range(len(y))), y, t=range(len(y))).forecast(2)
    assert forecast["mean"].between(min(y) - 0.5, max(y) + 0.5).all()


def test_pathological_series_give_bounded_forecasts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr("os.environ", {})  # which the benchmarks set
    from sweep import SHAPES, find_extreme_forecasts

    assert not [failure for shape in SHAPES for failure in find_extreme_forecasts(shape, seed=0)]


def test_daily_noise_seasonality_is_detected():
    by_day = np.arange(2400) % 24 >= 12
    noise = np.random.default_rng(1).normal(size=2400) * np.where(by_day, 3, 0.5)
    y = pd.Series(20 + noise, pd.date_range("2022", periods=2400, freq="h"))
    forecast = cs.fit(cs.suggest(y[:1200]), y[:1200]).forecast(1200, level=0.8)
    covered = y[1200:].between(forecast["lower"], forecast["upper"]).groupby(by_day[1200:]).mean()
    assert covered.between(0.7, 0.92).all()
