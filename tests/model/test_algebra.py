import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import Spiral
from hypothesis import find, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import compute_prior_moments

import composable_ssm as cs
from composable_ssm import testing


@given(testing.models(), testing.models(), testing.models(), testing.times())
def test_addition_is_associative(a, b, c, t):
    testing.check_associative(a, b, c, t)


@given(testing.models(bound=False), testing.models(bound=False), st.data())
def test_binding_commutes_and_round_trips(a, b, data):
    p = data.draw(testing.parameters(a))
    q = data.draw(testing.parameters(b))
    testing.check_binding(a, b, p, q)
    testing.check_flattening(a + b, p + q)


@given(st.sampled_from([*testing.PROCESSES, Spiral(), cs.Trend(timescale=np.inf)]), st.data())
def test_processes_satisfy_required_properties(process, data):
    testing.check_process(process(data.draw(testing.parameters(process))))


def test_check_process_rejects_an_euler_step():
    class Euler(cs.OU):
        def transition(self, gaps):
            return cs.Transition([[1 - gaps / self.timescale]], [[self.sd**2 * gaps]], [0.0])

    with pytest.raises(AssertionError, match="two steps"):
        testing.check_process(Euler(1.0, 2.0))


def test_model_strategy_generates_balanced_trees():
    model = find(testing.models(), lambda m: len(m.leaves) == 4 and len(m.left.leaves) == 2)
    assert len(model.right.leaves) == 2


def test_custom_process_matches_equivalent_matern():
    t = np.sort(np.random.default_rng(0).uniform(0, 40, 50))
    matern = cs.Matern(1.5, 0.5**0.5, 2 * 3**0.5, family=cs.Gaussian(0.2))
    y = cs.simulate(matern, t, seed=0)["y"]
    custom = Spiral(1.0, 2.0, family=cs.Gaussian(0.2))
    assert_allclose(cs.fit(custom, y).predict([-3, 5, 44]), cs.fit(matern, y).predict([-3, 5, 44]))
    assert cs.fit(Spiral(), y).loglik == pytest.approx(cs.fit(cs.Matern(1.5), y).loglik, abs=0.5)


def test_sum_structure_naming_and_immutability():
    a = cs.OU()
    b = cs.Brownian()
    assert ((a + b).left, (a + b).right, (a + (b + a)).leaves) == (a, b, (a, b, a))
    assert a + b != b + a
    assert sum([a] * 1500).names[-1] == "ou_1500"
    assert (a + cs.OU(name="ou_2") + a).names == ("ou", "ou_2", "ou_3")
    assert pickle.loads(pickle.dumps(a + b)) == a + b
    with pytest.raises(AttributeError):
        (a + b).left = b
    with pytest.raises(AttributeError):
        a.sd = 1
    with pytest.raises(TypeError):
        a + a.params(sd=1)


def test_leftmost_explicit_family_takes_precedence():
    model = (
        cs.Seasonal(7, 1) + cs.Brownian(family=cs.NegativeBinomial()) + cs.OU(family=cs.Gaussian())
    )
    assert model.family == cs.NegativeBinomial()
    assert [name for name in model.parameters if name.startswith("obs")] == ["observation.size"]
    assert "overrides Gaussian()" in repr(model)
    assert model.with_family(cs.Poisson()).family == cs.Poisson()
    assert cs.OU().family == cs.Gaussian()
    counts = cs.OU() + cs.OU(family=cs.NegativeBinomial())
    bound = counts(cs.OU().params(observation={"size": 3}) + cs.OU().params())
    assert bound.family == cs.NegativeBinomial(3)


def test_parameters_read_as_a_mapping():
    leaf = cs.OU()
    tree = leaf.params(sd=1, observation={"sd": 2}) + leaf.params(
        timescale=5, observation={"sd": 3}
    )
    assert dict(tree) == {"ou.sd": 1, "ou_2.timescale": 5, "observation.sd": 2}
    assert (leaf + leaf)(dict(tree)) == cs.OU(sd=1, family=cs.Gaussian(2)) + cs.OU(timescale=5)


@given(testing.models())
def test_the_repr_rebuilds_the_model(model):
    model += cs.Trend(
        scipy.stats.halfnorm(scale=2), timescale=np.inf, family=cs.Poisson(link="softplus")
    )
    model += cs.Regression(["a", 3], cs.OU([1, None], cs.Days(0.1)), name="it's")
    model += cs.Seasonal("year", 2, when="holiday", decay="estimated")
    assert eval(repr(model), {**vars(cs), "scipy": scipy}) == model


def test_duration_strings_equal_timedeltas():
    assert (
        cs.OU(timescale="3h")
        == cs.OU(timescale=pd.Timedelta(minutes=180))
        != cs.OU(timescale=0.125)
    )
    assert cs.Seasonal("year", 1).period == 365.2425


def test_manual_stepping_matches_prior_moments():
    model = cs.Trend(0.2, 0.3, 4.0, 1.0, 0.5, 0.4, 0.3) + cs.Seasonal(
        5.0, 1, cs.OU([1.0, 2.0], 3.0, 0.5)
    )
    rng = np.random.default_rng(0)
    signals = []
    for _ in range(1500):
        state = model.initial_state(rng)
        signals.append([model.signal(state, 1.0), model.signal(model.step(state, 1.5, rng), 2.5)])
    mean, covariance = compute_prior_moments(model.leaves, 1.0, *[np.array([1.0, 2.5])] * 2)
    assert_allclose(np.mean(signals, axis=0), mean, atol=4 * (covariance.max() / 1500) ** 0.5)
    assert_allclose(
        np.cov(np.transpose(signals)), covariance, atol=4 * covariance.max() * (2 / 1500) ** 0.5
    )
    assert state.left + state.right == state
    assert list(state) == ["trend", "seasonal"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cs.OU(sdd=1), "Did you mean 'sd'"),
        (lambda: cs.OU(sd=-1), "at least 0"),
        (lambda: cs.OU(sd=np.nan), "at least 0"),
        (lambda: cs.OU(sd="1"), "must be a number"),
        (lambda: cs.OU(timescale="1MS"), "calendar alias"),
        (lambda: cs.OU(timescale="24"), "no unit"),
        (lambda: cs.OU(sd=scipy.stats.uniform(-2, 1)), "some mass"),
        (lambda: cs.OU(name="signal"), "reserved"),
        (lambda: cs.OU(family=cs.Poisson), "such as cs.Poisson"),
        (lambda: cs.OU()({"ou.timescal": 1}), "Did you mean 'ou.timescale'"),
        (lambda: cs.OU()(cs.OU().params() + cs.OU().params()), "1 leaves"),
        (lambda: cs.Seasonal(7, 0), "whole number"),
        (lambda: cs.Seasonal(7, 1, sd=1), "process=OU"),
        (lambda: cs.Seasonal(7, 1, cs.Seasonal(3, 1)), "no design of its own"),
        (lambda: cs.Seasonal(7, 1, cs.OU([1, 2, 3])), "2 coefficients"),
        (lambda: cs.Matern(2), "1.5 or 2.5"),
        (lambda: cs.Poisson(link="identity"), "Use log, softplus"),
        (lambda: cs.Particle(resampling="sytematic"), "Did you mean"),
        (lambda: cs.simulate(cs.OU(), [0, 1]), "ou.sd, ou.timescale, observation.sd"),
    ],
)
def test_invalid_models_raise_actionable_errors(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_ou_transition_is_accurate_on_long_time_step_arrays():
    time_steps = np.r_[
        0.0, np.geomspace(1e-300, 1e300, 600), np.linspace(0, 200, 1000), np.inf, np.nan
    ]
    transition = cs.OU(1.0, 3.0).transition(time_steps)
    assert_allclose(transition.covariance[0][0], -np.expm1(-2 * time_steps / 3), 2e-15)
    assert_allclose(transition.matrix[0][0], np.exp(-time_steps / 3), 0, 5e-16)
    assert np.nanmin(transition.matrix[0][0]) == 0
