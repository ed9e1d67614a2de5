import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import composable_ssm as cs

TIMES = np.array([0.0, 0.7, 2.0, 2.4, 5.0, 6.1, 7.0])
SHORT_SERIES_MODEL = cs.Brownian(0.2, 0.0, 0.0, 2.0, family=cs.Gaussian(0.5)) + cs.Jumps(
    0.03, 4.0, 0.1, 1.0
)
SHAPES = {
    "calm": [0.1, -0.3, 0.4, 0.2, -0.1, 0.5, 0.0],
    "step": [0.1, -0.3, 0.4, 0.2, 5.1, 5.5, 4.8],
    "spike": [0.1, -0.3, 6.0, 0.2, -0.1, 0.5, 0.0],
    "last": [0.1, -0.3, 0.4, 0.2, -0.1, 0.5, 6.0],
    "doubtful": [0.1, -0.3, 0.4, 1.5, 2.3, 2.0, 2.6],
}


def compute_exact_posterior(y):
    return oracles.enumerate_jump_posterior(
        TIMES, np.array(y), 2.0, 0.2, 0.5, 0.03, 4.0, 1 - np.exp(-0.1)
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_short_series_agree_with_enumeration(shape):
    y = pd.Series(SHAPES[shape], TIMES)
    loglik, jump_probabilities, level = compute_exact_posterior(SHAPES[shape])
    fit = cs.fit(SHORT_SERIES_MODEL, y)
    assert fit.loglik == pytest.approx(loglik, abs=0.02)
    assert cs.loglik(SHORT_SERIES_MODEL, y, cs.Particle(4000), seed=0) == pytest.approx(
        loglik, abs=0.1
    )
    assert_allclose(fit.interpolate(kind="signal")["mean"], level, atol=0.05)
    assert_allclose(
        cs.filter(SHORT_SERIES_MODEL, y).states.iloc[-1, ::5].sum(), level[-1], atol=0.03
    )
    changes = fit.changepoints(0.3)
    for change in changes.itertuples():
        spanned = (change.earliest < TIMES[1:]) & (change.latest >= TIMES[1:])
        assert change.probability == pytest.approx(jump_probabilities[spanned].sum(), abs=0.05)
    assert list(changes["time"]) == (
        [TIMES[1:][jump_probabilities.argmax()]] if jump_probabilities.sum() > 0.4 else []
    )


def test_nile_changepoint_is_in_1899():
    fit = cs.fit(cs.Brownian() + cs.Jumps(), cs.datasets.nile())
    (change,) = fit.changepoints().itertuples()
    assert (change.time.year, change.probability > 0.9) == (1899, True)
    assert -300 < change.size < -200
    assert fit.params["brownian.sigma"] < cs.fit(cs.Brownian(), cs.datasets.nile()).model.sigma / 2


def test_changepoint_bounds_span_the_missing_interval():
    t = np.r_[np.arange(40.0), np.arange(70.0, 110)]
    y = np.random.default_rng(0).normal(size=80) + 12 * (t > 50)
    fit = cs.fit(cs.Brownian() + cs.Jumps(), y, t=t)
    (change,) = fit.changepoints().itertuples()
    assert (change.earliest, change.latest) == (39, 70)
    assert fit.predict([54.5])["mean"].item() == pytest.approx(6, abs=1)


@pytest.mark.parametrize(
    ("family", "level", "shift"),
    [
        (cs.Gaussian(0.3), 5.0, 3.0),
        (cs.StudentT(0.3, 4.0), 5.0, 9.0),
        (cs.Poisson(), 4.0, 1.4),
        (cs.Gamma(100.0), 1.0, -1.0),
        (cs.Power(0.5, sd=0.3), 5.0, 3.0),
    ],
)
def test_single_outlier_is_a_spike_and_several_are_a_jump(family, level, shift):
    rng = np.random.default_rng(1)
    t = np.arange(210.0)
    signal = level + shift * ((t == 202) | (t >= 205))
    y = pd.Series(family.sample(signal, rng), t)
    unbound_family = family.bind(dict.fromkeys(family.roles))
    stream = cs.fit(cs.Brownian(family=unbound_family) + cs.Jumps(), y[:199.0]).stream()
    stream.update(y[200.0:202.0])
    assert stream.predict([203], kind="signal")["median"].item() == pytest.approx(
        level, abs=abs(shift) / 10
    )
    stream.update(y[203.0:])
    estimated_signal = family.estimate_initial_signal(
        stream.predict([210], kind="mean")["median"].to_numpy()
    )
    assert estimated_signal.item() == pytest.approx(level + shift, abs=abs(shift) / 5)


def test_changepoint_false_positive_rate_is_low():
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(120, 60)).cumsum(axis=0) * rng.uniform(0, 1, 60)
    panel = cs.Panel(pd.DataFrame(walks + rng.normal(size=walks.shape)))
    fit = cs.fit(cs.Brownian() + cs.Jumps(), panel, pool="none")
    assert len(fit.changepoints(0.9).index.unique(0)) <= 3


JUMP_MODEL = cs.OU(0.3, 5.0, 2.0) + cs.Jumps(0.02, 1.0, 0.06, 1.0)


@pytest.mark.parametrize("family", [cs.Gaussian(0.2), cs.Poisson()])
def test_one_step_intervals_have_nominal_coverage(family):
    model = JUMP_MODEL.with_family(family)
    t = np.random.default_rng(0).exponential(size=300).cumsum()
    residuals = [
        cs.fit(model, cs.simulate(model, t, seed=seed)["y"]).residuals() for seed in range(5)
    ]
    assert 0.76 < np.mean(np.abs(residuals) < stats.norm.ppf(0.9)) < 0.84


def test_forecast_distribution_includes_future_jumps():
    model = cs.Constant(0.0, 0.0, family=cs.Gaussian(0.1)) + cs.Jumps(0.05, 2.0, 0.0, 1.0)
    fit = cs.fit(model, pd.Series([0.0], [0.0]))
    forecast = fit.predict([2.0, 40.0], level=0.9)
    paths = fit.paths([2.0, 40.0], 40_000)
    assert_allclose(forecast["sd"] ** 2, 0.01 + 4 * 0.05 * np.array([2, 40]), 1e-6)
    counts = np.arange(30)[:, None]
    below = stats.norm(0, np.sqrt(0.01 + 4 * counts)).cdf(forecast["upper"])
    assert_allclose((stats.poisson([0.1, 2.0]).pmf(counts) * below).sum(axis=0), 0.95, atol=0.002)
    assert_allclose(paths.lt(forecast["upper"], axis=0).mean(axis=1), 0.95, atol=0.006)


def test_streams_equal_the_filter_across_a_save(tmp_path):
    model = JUMP_MODEL.with_family(cs.Gaussian(0.2)) + cs.Volatility(cs.OU(0.4, 9.0))
    y = cs.simulate(model, np.arange(80.0), seed=3)["y"]
    fit = cs.fit(model, y.iloc[:50])
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(cs.load(tmp_path / "fit").forecast(3), fit.forecast(3))
    stream = fit.stream()
    stream.update(y.iloc[50:60])
    stream.save(tmp_path / "stream")
    later = cs.load(tmp_path / "stream").update(y.iloc[60:])
    filtered = cs.filter(model, y)
    assert_allclose(later[filtered.predictions.columns], filtered.predictions.iloc[60:], 1e-7)


def test_sampling_agrees_with_enumeration():
    prior = stats.lognorm(0.6, scale=3.0)
    y = np.array(SHAPES["step"][2:])
    sizes = prior.ppf((np.arange(60) + 0.5) / 60)
    logs = [
        oracles.enumerate_jump_posterior(TIMES[2:], y, 2.0, 0.2, 0.5, 0.03, s, 0.095)[0]
        for s in sizes
    ]
    model = SHORT_SERIES_MODEL({"jumps.size": prior})
    draws = cs.sample(model, y, t=TIMES[2:], draws=600, seed=0, progress=False).draws["jumps.size"]
    expected = np.average(np.log(sizes), weights=np.exp(logs))
    assert np.log(draws).mean() == pytest.approx(expected, abs=0.06)


def test_a_jump_in_one_series_stays_out_of_a_shared_term():
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(np.sin(np.arange(80) / 5)[:, None] + rng.normal(0, 0.2, (80, 5)))
    wide.loc[40:, 2] += 5
    fit = cs.fit(cs.Constant() + cs.Jumps() + cs.Shared(cs.Matern()), cs.Panel(wide))
    changes = fit.changepoints(0.5)
    assert (list(changes.index.get_level_values(0)), list(changes["time"])) == ([2], [40])
    assert fit.forecast(1, by=[])["mean"].item() == pytest.approx(5 + 5 * np.sin(16), abs=1.5)


def test_changepoints_need_jumps():
    with pytest.raises(ValueError, match=r"Add cs.Jumps"):
        cs.fit(cs.Brownian(), cs.datasets.nile()).changepoints()
