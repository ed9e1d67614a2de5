"""The checks must accept correct components, and name the property that each planted bug breaks."""

import math

import numpy as np
import pytest
from scipy import special, stats

import composable_ssm as cs
from composable_ssm import testing
from composable_ssm.model.families.links import LINKS


def compute_decay(s, g):
    return np.exp(-g / s.timescale)


def compute_variance_fraction(s, g):
    return -np.expm1(-2 * g / s.timescale)


def make_process(
    matrix=compute_decay,
    noise=lambda s, g: s.sd**2 * compute_variance_fraction(s, g),
    offset=None,
    mean=None,
    start=None,
):
    class Mine(cs.Process):
        sd: float = cs.parameter("sd")
        timescale: float = cs.parameter("timescale")
        level: float = cs.parameter("level")

        def initial(self):
            return cs.Law(
                [mean(self) if mean else self.level], [[start(self) if start else self.sd**2]]
            )

        def transition(self, g):
            transition_offset = (
                offset(self, g) if offset else -self.level * np.expm1(-g / self.timescale)
            )
            return cs.Transition([[matrix(self, g)]], [[noise(self, g)]], [transition_offset])

    return Mine()


def make_time_warped_process(warp):
    """Return the correct process, evaluated at time steps distorted by ``warp``."""
    return make_process(
        lambda s, g: compute_decay(s, warp(s, g)),
        lambda s, g: s.sd**2 * compute_variance_fraction(s, warp(s, g)),
        lambda s, g: -s.level * np.expm1(-warp(s, g) / s.timescale),
    )


def make_trend_process(
    noise=lambda g: [[g**3 / 3, g**2 / 2], [g**2 / 2, g]], role="slope_diffusion"
):
    class Mine(cs.Process):
        sigma: float = cs.parameter(role)
        state_names = ("level", "slope")

        def initial(self):
            return cs.Law([0.0, 0.0], [[1.0, 0.0], [0.0, 1.0]])

        def transition(self, g):
            scaled = [[self.sigma**2 * entry for entry in row] for row in noise(g)]
            return cs.Transition([[1.0, g], [0.0, 1.0]], scaled, [0.0, 0.0])

    return Mine()


def compute_ou_covariance(piece, lags):
    return piece.sd**2 * np.exp(-lags / piece.timescale)


PROCESS_BUGS = {
    "Euler matrix": (make_process(lambda s, g: 1 - g / s.timescale), "one, in the matrix"),
    "Euler noise": (
        make_process(noise=lambda s, g: s.sd**2 * 2 * g / s.timescale),
        "one, in the cov",
    ),
    "Euler offset": (
        make_process(offset=lambda s, g: s.level * g / s.timescale),
        "one, in the offset",
    ),
    "lost 2": (
        make_process(noise=lambda s, g: -(s.sd**2) * np.expm1(-g / s.timescale)),
        "one, in the cov",
    ),
    "lost digits": (
        make_process(noise=lambda s, g: s.sd**2 * (1 - compute_decay(s, g) ** 2)),
        "expm1",
    ),
    "jitter": (
        make_process(noise=lambda s, g: s.sd**2 * compute_variance_fraction(s, g) + 1e-12),
        "zero gap",
    ),
    "tiny gaps dropped": (
        make_time_warped_process(lambda s, g: np.where(g < 1e-7, 0, g)),
        "two steps|units of time",
    ),
    "tiny gaps raised": (
        make_time_warped_process(lambda s, g: np.where(g > 0, np.maximum(g, 1e-8), 0)),
        "two steps",
    ),
    "huge gaps capped": (
        make_time_warped_process(lambda s, g: np.minimum(g, 1e6)),
        "two steps|units of time",
    ),
    "squared gaps": (make_time_warped_process(lambda s, g: g**2), "two steps"),
    "rate": (make_time_warped_process(lambda s, g: g * s.timescale**2), "units of time"),
    "overflow": (
        make_process(
            noise=lambda s, g: s.sd**2 * np.expm1(2 * g / s.timescale) * compute_decay(s, g) ** 2
        ),
        "covariance overflows",
    ),
    "sd for variance": (
        make_process(
            noise=lambda s, g: s.sd * compute_variance_fraction(s, g), start=lambda s: s.sd
        ),
        "units of y",
    ),
    "initial sd for variance": (make_process(start=lambda s: s.sd), "units of y"),
    "negative noise": (
        make_process(noise=lambda s, g: -(s.sd**2) * compute_variance_fraction(s, g)),
        "semidefinite",
    ),
    "initial variance doubled": (
        make_process(start=lambda s: 2 * s.sd**2),
        "covariance is not stationary",
    ),
    "initial mean zero": (make_process(mean=lambda s: 0.0), "mean is not stationary"),
    "other timescale": (make_time_warped_process(lambda s, g: 1.01 * g), "not the one given"),
    "float of a parameter": (make_process(start=lambda s: math.pow(s.sd, 2)), "do not broadcast"),
    "mean of a parameter": (make_process(start=lambda s: np.mean(s.sd) ** 2), "do not broadcast"),
    "if on gaps": (
        make_process(lambda s, g: compute_decay(s, g) if g else 1.0),
        "gaps do not broadcast",
    ),
    "floored timescale": (
        make_time_warped_process(lambda s, g: g * s.timescale / np.maximum(s.timescale, 1e-4)),
        "units|given",
    ),
}
TREND_BUGS = {
    "no cross term": (
        make_trend_process(lambda g: [[g**3 / 3, 0 * g], [0 * g, g]]),
        "one, in the cov",
    ),
    "one cross term": (
        make_trend_process(lambda g: [[g**3 / 3, g**2 / 2], [0 * g, g]]),
        "symmetric",
    ),
    "large cross term": (
        make_trend_process(lambda g: [[g**3 / 3, g**2], [g**2, g]]),
        "semidefinite",
    ),
    "wrong role": (make_trend_process(role="diffusion"), "units of time"),
}


def make_logistic_family(**overrides):
    class Mine(cs.Family):
        scale: float = cs.parameter("noise")

        def log_density(self, y, signal):
            z = np.abs(y - signal) / self.scale
            return -z - 2 * np.log1p(np.exp(-z)) - np.log(self.scale)

        def cdf(self, y, signal):
            return special.expit((y - signal) / self.scale)

        def moments(self, signal):
            return signal, (np.pi * self.scale) ** 2 / 3 + 0 * signal

        def sample(self, signal, rng):
            return rng.logistic(signal, self.scale)

    correct_methods = {
        name: getattr(Mine, name) for name in ("log_density", "cdf", "moments", "sample")
    }
    for name, override in overrides.items():
        setattr(
            Mine, name, lambda s, *args, n=name, c=override: c(s, correct_methods.get(n), *args)
        )
    return Mine()


def make_poisson_family(**overrides):
    return type("Mine", (cs.Poisson,), overrides)()


def compute_unstable_log_density(s, _, y, signal):
    odds = np.exp(-(y - signal) / s.scale)
    return np.log(odds / (1 + odds) ** 2 / s.scale)


FAMILY_BUGS = {
    "density 1%": (
        make_logistic_family(log_density=lambda s, f, y, x: f(s, y, x) + 0.01),
        "log_density and cdf",
    ),
    "no Jacobian": (
        make_logistic_family(log_density=lambda s, f, y, x: f(s, y, x) + np.log(s.scale)),
        "log_density and cdf",
    ),
    "variance 3%": (
        make_logistic_family(moments=lambda s, f, x: (x, 1.03 * f(s, x)[1])),
        "variance disagrees",
    ),
    "sd for variance": (
        make_logistic_family(moments=lambda s, f, x: (x, f(s, x)[1] ** 0.5)),
        "variance disagrees",
    ),
    "mean off": (
        make_logistic_family(moments=lambda s, f, x: (x + s.scale / 20, f(s, x)[1])),
        "mean disagrees",
    ),
    "sampler 2%": (
        make_logistic_family(sample=lambda s, f, x, r: r.logistic(x, 1.02 * s.scale)),
        "disagree",
    ),
    "fresh generator": (
        make_logistic_family(sample=lambda s, f, x, r: f(s, x, np.random.default_rng())),
        "seed",
    ),
    "fixed generator": (
        make_logistic_family(sample=lambda s, f, x, r: f(s, x, np.random.default_rng(1))),
        "seed",
    ),
    "rvs": (make_logistic_family(sample=lambda s, f, x, r: stats.logistic.rvs(x, s.scale)), "seed"),
    "density formed first": (
        make_logistic_family(log_density=compute_unstable_log_density),
        "log_density overflows",
    ),
    "cdf as a ratio": (
        make_logistic_family(
            cdf=lambda s, f, y, x: np.exp((y - x) / s.scale) / (1 + np.exp((y - x) / s.scale))
        ),
        "cdf overflows",
    ),
    "clipped signal": (
        make_logistic_family(sample=lambda s, f, x, r: f(s, x.clip(-500, 500), r)),
        "sample and cdf",
    ),
    "clipped mean": (
        make_logistic_family(moments=lambda s, f, x: f(s, x.clip(-500, 500))),
        "mean disagrees",
    ),
    "floored scale": (
        make_logistic_family(sample=lambda s, f, x, r: r.logistic(x, np.maximum(s.scale, 1e-3))),
        "sample and cdf",
    ),
    "math.log": (
        make_logistic_family(log_density=lambda s, f, y, x: f(s, y, x) + 0 * math.log(s.scale)),
        "broadcast",
    ),
    "first value": (
        make_logistic_family(cdf=lambda s, f, y, x: special.expit((y - x) / np.ravel(s.scale)[0])),
        "broadcast",
    ),
    "slope's sign": (
        make_logistic_family(
            default_link_slopes=lambda s, _, y, x: tuple(
                -d for d in s.compute_numerical_derivatives(y, x)
            )
        ),
        "slopes are wrong",
    ),
    "no factorial": (
        make_poisson_family(log_density=lambda s, y, x: y * x - np.exp(x)),
        "log_density and cdf",
    ),
    "strict cdf": (
        make_poisson_family(cdf=lambda s, y, x: stats.poisson.cdf(y - 1, np.exp(x))),
        "sample and cdf",
    ),
    "log of pmf": (
        make_poisson_family(log_density=lambda s, y, x: np.log(stats.poisson.pmf(y, np.exp(x)))),
        "overflows",
    ),
}


def make_link(forward=special.logit, inverse=special.expit, **overrides):
    methods = {"__call__": staticmethod(forward), "inverse": staticmethod(inverse), "means": (0, 1)}
    return type("Mine", (cs.Link,), methods | overrides)()


LINK_BUGS = {
    "falls": (make_link(inverse=lambda x: special.expit(-x)), "does not rise"),
    "another inverse": (make_link(inverse=special.ndtr), "does not undo"),
    "wrong range": (make_link(np.log, np.exp), "outside means"),
    "ratio": (
        make_link(lambda m: special.logit(m) / 2, lambda x: np.exp(2 * x) / (1 + np.exp(2 * x))),
        "overflows",
    ),
    "stale log": (make_link(log_mean=lambda s, x: x), "log_mean is wrong"),
}


@pytest.mark.parametrize("name", PROCESS_BUGS)
def test_check_detects_stationary_process_bug(name):
    component, message = PROCESS_BUGS[name]
    with pytest.raises(AssertionError, match=message):
        testing.check(component, stationary=True, covariance=compute_ou_covariance)


@pytest.mark.parametrize("name", TREND_BUGS | FAMILY_BUGS | LINK_BUGS)
def test_check_detects_component_bug(name):
    component, message = (TREND_BUGS | FAMILY_BUGS | LINK_BUGS)[name]
    with pytest.raises(AssertionError, match=message):
        testing.check(component)


def test_failure_message_has_values_location_and_cause():
    with pytest.raises(AssertionError) as failure:
        testing.check(PROCESS_BUGS["Euler offset"][0])
    for phrase in ("sd=2.0, timescale=2.0", "in the offset", "at gap", "one gives", "Usual cause"):
        assert phrase in str(failure.value)


class Censored(cs.Family):
    """A family of a user's own, with a point mass at 0."""

    sd: float = cs.parameter("noise")

    def log_density(self, y, signal):
        return np.where(
            y > 0, stats.norm.logpdf(y, signal, self.sd), special.log_ndtr(-signal / self.sd)
        )

    def cdf(self, y, signal):
        return np.where(y < 0, 0.0, special.ndtr((y - signal) / self.sd))

    def moments(self, signal):
        probability = special.ndtr(signal / self.sd)
        height = self.sd * stats.norm.pdf(signal / self.sd)
        mean = signal * probability + height
        return mean, (signal * (1 - probability) - height) * mean + self.sd**2 * probability

    def sample(self, signal, rng):
        return np.maximum(rng.normal(signal, self.sd), 0)

    def compute_resolution(self, signal):
        return self.sd


class Explosive(cs.Process):
    sigma: float = cs.parameter("diffusion")
    timescale: float = cs.parameter("timescale")

    def initial(self):
        return cs.Law([0.0], [[0.0]])

    def transition(self, g):
        noise = self.sigma**2 * self.timescale / 2 * np.expm1(2 * g / self.timescale)
        return cs.Transition([[np.exp(g / self.timescale)]], [[noise]], [0.0])


VALID_COMPONENTS = [*testing.PROCESSES, *testing.FAMILIES, *LINKS.values(), cs.BentLog(3.0)]
VALID_COMPONENTS += [
    make_trend_process(),
    make_logistic_family(),
    make_link(),
    Censored(),
    Explosive(),
    cs.Trend(timescale=np.inf),
]


@pytest.mark.parametrize("piece", VALID_COMPONENTS, ids=repr)
def test_check_accepts_valid_component(piece, seeds):
    for seed in seeds:
        testing.check(piece, seed=seed)


def test_stationary_processes_match_their_covariance_functions(seeds):
    def compute_matern_covariance(component, lags):
        scaled = 3**0.5 * lags / component.timescale
        return component.sd**2 * (1 + scaled) * np.exp(-scaled)

    def compute_cycle_covariance(component, lags):
        return compute_ou_covariance(component, lags) * np.cos(2 * np.pi * lags / component.period)

    for seed in seeds:
        for pair in (
            (make_process(), compute_ou_covariance),
            (cs.OU(), compute_ou_covariance),
            (cs.Matern(1.5), compute_matern_covariance),
            (cs.Cycle(), compute_cycle_covariance),
        ):
            testing.check(pair[0], stationary=True, covariance=pair[1], seed=seed)
