"""A range that `suggest` inferred is overturned by later data, and never rejects them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import composable_ssm as cs

DAYS = pd.date_range("2024-01-01", periods=200)


def make_series(values, start=0):
    return pd.Series(np.asarray(values, float), DAYS[start : start + len(values)])


def simulate_revenue(shape):
    return np.random.default_rng(0).lognormal(3, 0.3, shape).round(2)


@pytest.mark.parametrize("exponent", [0, 0.25, 1])
def test_signed_power_is_a_normalised_extension_of_box_cox(exponent):
    family = cs.Power(exponent, sd=1.5, knee=8.0, lower_knee=0.5, signed=True)
    inside = np.linspace(0.5, 8, 9)
    assert_allclose(family.to_gaussian(inside), special.boxcox(inside, exponent), atol=1e-12)
    y = np.linspace(-100, 100, 40_001)
    assert_allclose(family.from_gaussian(family.to_gaussian(y)), y, atol=1e-9)
    assert np.trapezoid(np.exp(family.log_density(y, 0 * y)), y) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("values", "value"),
    [
        (simulate_revenue(40), -5.0),
        (simulate_revenue(40), 0.0),
        (np.random.default_rng(0).poisson(2, 40), -1.0),
        (np.random.default_rng(0).poisson(2, 40), 2.5),
        (np.random.default_rng(0).random(40) < 0.8, 2.0),
    ],
)
def test_every_suggested_family_accepts_a_later_value_outside_its_range(values, value):
    y = make_series(values)
    fit = cs.fit(cs.suggest(y), y)
    updated = fit.update(make_series([value], 40))
    assert len(updated.members) == len(fit.members)
    assert 0.25 < updated.forecast(1)["mean"].item() / y.mean() < 2.5
    assert updated.forecast(1).index[0] == DAYS[41]

    stream = fit.stream()
    assert stream.update(DAYS[40], -999).set_aside
    assert np.isfinite(stream.update(DAYS[41], value).mean)
    masked = fit.update(make_series([-999], 40)).predict(DAYS[41:42])
    assert_allclose(masked["mean"], fit.predict(DAYS[41:42])["mean"], rtol=0.02)


@pytest.mark.parametrize(
    ("family", "past", "later"),
    [
        (cs.Gaussian(0.5, bounds=(None, 10), inferred=True), [9.5, 10, 10], [11.0, 12, 13, 13]),
        (cs.Gaussian(0.5, whole=True, inferred=True), [2, 1, 0], [-1.0, -2, -3, -3]),
        (cs.Power(0.5, sd=0.5, inferred=True), [2, 1, 0.2], [-0.1, -1, -2, -3, -3]),
        (cs.Bernoulli(inferred=True), [0, 1, 1], [2.0, 3, 3, 4, 3, 3, 4, 3]),
    ],
)
def test_later_values_overturn_an_inferred_range(family, past, later):
    model = cs.Brownian(1.0, initial_mean=past[0], initial_sd=2.0, family=family)
    fit = cs.fit(model, make_series(past))
    new = make_series(later, len(past))
    stream = fit.stream()
    table = stream.update(new)
    for result in (fit.update(new), stream):
        assert result.forecast(1)["mean"].item() == pytest.approx(later[-1], abs=0.7)

    # The first contradiction is predicted within the old range, however rows are batched.
    assert table["mean"].iloc[0] == pytest.approx(fit.forecast(1)["mean"].item(), rel=0.05)
    stream = fit.stream()
    assert_allclose([stream.update(*row).mean for row in new.items()], table["mean"], rtol=1e-3)


def test_bernoulli_relaxes_to_counts_with_the_same_probability_of_zero():
    signal = np.array([-2.0, 0.0, 3.0])
    rate = cs.Bernoulli(inferred=True).relax_range(np.array([2.0])).mean(signal)
    assert_allclose(stats.poisson.sf(0, rate), special.expit(signal))


@pytest.mark.parametrize("level", [cs.Brownian(), cs.Brownian() + cs.Shared(cs.OU())])
def test_a_negative_series_relaxes_only_its_own_range_in_a_panel(level):
    wide = pd.DataFrame(simulate_revenue((40, 4)), DAYS[:40], list("abcd"))
    wide["a"] = np.linspace(20, -10, 40).round(1) + wide["a"] / 10
    wide["b"] *= np.arange(40) % 2
    wide.iloc[30, 2] = -999
    fit = cs.fit(level.with_family(cs.Power(0.5, inferred=True)), cs.Panel(wide[:25]))
    updated = fit.update(cs.Panel(wide[25:]))
    stream = fit.stream()
    assert stream.update(wide[25:]).loc[("c", DAYS[30]), "set_aside"]
    for result in (updated, stream, updated.stream()):
        forecast = result.forecast(1).droplevel(-1)
        assert forecast.loc["a", "mean"] < -2
        assert forecast.loc["b", "lower"] == 0
        assert 14 < forecast.loc["c", "mean"] < 28
        total = result.forecast(1, by=[])["mean"].item()
        assert total == pytest.approx(forecast["mean"].sum(), rel=0.03)


def test_a_regime_outside_a_range_that_cannot_be_relaxed_names_the_keyword():
    fit = cs.fit(cs.Constant(family=cs.Poisson(inferred=True)), make_series([1, 0, 2]))
    with pytest.raises(ValueError, match="bounds="):
        fit.update(make_series([-2] * 7, 3))


def test_explicit_bounds_are_not_widened():
    y = make_series(simulate_revenue(30))
    with pytest.raises(ValueError, match="at least 0"):
        cs.fit(cs.Brownian(family=cs.Power(0.5)), y).update(make_series([-5], 30))
    assert {
        candidate.family.censoring_limits for candidate in cs.suggest(y, bounds=(0, 90)).members
    } == {(0, 90)}
    assert not any(candidate.family.inferred for candidate in cs.suggest(y, bounds=(0, 90)).members)


def get_ceilings(model):
    return {candidate.family.censoring_limits[1] for candidate in model.members}


def test_a_ceiling_needs_separate_runs_and_no_censoring():
    meter = 1000 + simulate_revenue(60).cumsum()
    assert get_ceilings(cs.suggest(make_series(np.r_[meter, [meter[-1]] * 5]))) == {np.inf}
    demand = make_series(simulate_revenue(60))
    assert get_ceilings(cs.suggest(demand.clip(upper=22.5))) == {22.5}
    censored = (demand > 22.5) * 1
    assert get_ceilings(cs.suggest(demand.clip(upper=22.5), censored=censored)) == {np.inf}


def test_quantiles_of_binary_mixtures_are_binary():
    y = make_series(np.r_[np.zeros(10), np.ones(30)])
    fit = cs.fit(cs.Brownian(family=cs.Bernoulli()) + cs.Jumps(), y)
    forecast = fit.forecast(5, quantiles=[0.1, 0.9])
    assert forecast[["median", "lower", "upper", "q0.1", "q0.9"]].isin([0, 1]).all(axis=None)
