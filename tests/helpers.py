"""Models and functions that several test modules use."""

import numpy as np
import scipy.stats
from scipy import special, stats

import composable_ssm as cs
from composable_ssm.data.series_reader import read_series
from composable_ssm.estimation.log_posterior import LogPosterior
from composable_ssm.estimation.objective import Objective
from composable_ssm.estimation.problem import SeriesProblem
from composable_ssm.inference.dispatch import select_engine


def compute_analytic_and_fd_gradients(model, y, approximation, **extras):
    log_posterior = LogPosterior(
        [SeriesProblem.from_model(model, *read_series(model, y, None, extras).observed)],
        select_engine(None, model),
    )
    parameter_count = len(log_posterior.space)
    point = np.random.default_rng(2).normal(0, 0.3, (1, parameter_count))
    fd_steps = 1e-4 * np.eye(parameter_count)

    def evaluate(points):
        return Objective(log_posterior, np.zeros(len(points), int), approximation, use_priors=True)(
            points, np.arange(len(points))
        )

    return evaluate(point)[1][0], (
        evaluate(point + fd_steps)[0] - evaluate(point - fd_steps)[0]
    ) / 2e-4


class Geometric(cs.Family):
    """A user's own family."""

    default_link = "log"
    means = (0, np.inf)
    discrete = True

    def log_density(self, y, signal):
        return y * self.link.log_mean(signal) - (y + 1) * np.log1p(self.mean(signal))

    def cdf(self, y, signal):
        return 1 - (1 + 1 / self.mean(signal)) ** -(y + 1)

    def moments(self, signal):
        return self.mean(signal), self.mean(signal) * (1 + self.mean(signal))

    def sample(self, signal, rng):
        return rng.geometric(1 / (1 + self.mean(signal))) - 1


class Cauchit(cs.Link):
    """A user's own link."""

    means = (0, 1)

    def __call__(self, mean):
        return np.tan(np.pi * (mean - 0.5))

    def inverse(self, signal):
        return 0.5 + np.arctan(signal) / np.pi


class ZeroInflatedReference:
    def __init__(self, rate):
        self.poisson = stats.poisson(rate)

    def logpmf(self, y):
        return np.log(0.7 * self.poisson.pmf(y) + 0.3 * (y == 0) + 1e-300)

    def cdf(self, y):
        return 0.3 + 0.7 * self.poisson.cdf(y)


expit = special.expit


FAMILY_CASES = {
    "gaussian": (cs.Gaussian(0.7), {}, lambda s: stats.norm(s, 0.7)),
    "gaussian log": (cs.Gaussian(0.7, link="log"), {}, lambda s: stats.norm(np.exp(s), 0.7)),
    "student": (cs.StudentT(0.7, 5.0), {}, lambda s: stats.t(5, s, 0.7)),
    "lognormal": (cs.LogNormal(0.5), {}, lambda s: stats.lognorm(0.5, scale=np.exp(s))),
    "gamma": (cs.Gamma(3.0), {"exposure": 2.0}, lambda s: stats.gamma(3, scale=2 * np.exp(s) / 3)),
    "beta": (cs.Beta(9.0), {}, lambda s: stats.beta(9 * expit(s), 9 * expit(-s))),
    "poisson": (cs.Poisson(), {"exposure": 0.5}, lambda s: stats.poisson(np.exp(s) / 2)),
    "softplus": (cs.Poisson(link="softplus"), {}, lambda s: stats.poisson(np.logaddexp(0, s))),
    "negative": (
        cs.NegativeBinomial(2.5),
        {},
        lambda s: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(s))),
    ),
    "inflated": (
        cs.ZeroInflatedPoisson(0.3),
        {"exposure": 3.0},
        lambda s: ZeroInflatedReference(3 * np.exp(s)),
    ),
    "bernoulli": (cs.Bernoulli(), {}, lambda s: stats.bernoulli(expit(s))),
    "probit": (cs.Bernoulli(link="probit"), {}, lambda s: stats.bernoulli(stats.norm.cdf(s))),
    "cloglog": (
        cs.Binomial(link="cloglog"),
        {"trials": 6},
        lambda s: stats.binom(6, -np.expm1(-np.exp(s))),
    ),
    "cauchit": (
        cs.Binomial(link=Cauchit()),
        {"trials": 6},
        lambda s: stats.binom(6, stats.cauchy.cdf(s)),
    ),
    "volatility": (cs.StochasticVolatility(), {}, lambda s: stats.norm(0, np.exp(s / 2))),
    "geometric": (Geometric(), {}, lambda s: stats.nbinom(1, expit(-s))),
}


class Spiral(cs.Process):
    """A user's own process, with an asymmetric drift."""

    sd: float = cs.parameter("sd")
    timescale: float = cs.parameter("timescale")
    state_names = ("outer", "inner")

    def initial(self):
        return cs.Law([0.0, 0.0], [[self.sd**2 / 2, self.sd**2 / 2], [self.sd**2 / 2, self.sd**2]])

    def transition(self, gaps):
        x = gaps / self.timescale
        decay = np.exp(-x)

        def compute_tail(k):
            return scipy.special.gammainc(k, 2 * x) * self.sd**2

        noise = [[compute_tail(3) / 2, compute_tail(2) / 2], [compute_tail(2) / 2, compute_tail(1)]]
        return cs.Transition([[decay, x * decay], [0.0, decay]], noise, [0.0, 0.0])
