import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from oracles import DenseProcess, compute_grid_moments, run_grid_smoother
from scipy import special, stats

import composable_ssm as cs
from composable_ssm.estimation.mcmc import sampler
from composable_ssm.estimation.mcmc.density import build_posterior_density
from composable_ssm.estimation.mcmc.proposal import MixtureProposal
from composable_ssm.estimation.mcmc.skew import SkewTransform
from composable_ssm.inference.approximate import expectation_propagation

TIMES = np.cumsum(np.random.default_rng(0).exponential(size=25))
SD_PRIOR = stats.lognorm(0.6, scale=0.6)


def assert_mean_within_mcse(draws, expected):
    error = draws.std() / array_stats.ess(draws, method="mean") ** 0.5
    assert abs(draws.mean() - expected) < 4 * error + 1e-3 * abs(expected)


@pytest.fixture(scope="module")
def quadrature():
    """A two-parameter Gaussian posterior on a grid, with the noise sd near zero."""
    y = cs.simulate(cs.OU(1.0, 3.0, 0.0, family=cs.Gaussian(0.1)), TIMES, seed=0)["y"]
    sd, noise = (
        grid.ravel() for grid in np.meshgrid(np.arange(0.3, 3, 0.09), np.arange(0.015, 1, 0.03))
    )
    oracles = [
        DenseProcess(cs.OU(a, 3.0, 0.0, family=cs.Gaussian(b)), TIMES, y)
        for a, b in zip(sd, noise, strict=True)
    ]
    weights = special.softmax(
        [item.loglik for item in oracles] + SD_PRIOR.logpdf(sd) + stats.halfnorm.logpdf(noise)
    )
    return (
        cs.OU(SD_PRIOR, 3.0, 0.0, family=cs.Gaussian(stats.halfnorm())),
        y,
        sd,
        noise,
        oracles,
        weights,
    )


@pytest.mark.parametrize("moves", ["both", "glides"])
def test_a_gaussian_posterior_equals_quadrature(quadrature, moves, monkeypatch):
    model, y, sd, noise, _, weights = quadrature
    if moves == "glides":
        monkeypatch.setattr(sampler, "_compute_ess_fraction", lambda _: 0.0)
        monkeypatch.setattr(
            sampler.Chains, "_run_independence_moves", lambda self, _: self.points[:, None].copy()
        )
    draws = cs.sample(model, y, 600, seed=1).draws
    for name, grid in {"ou.sd": sd, "observation.sd": noise}.items():
        assert draws[name].shape == (4, 600)
        assert_mean_within_mcse(draws[name], weights @ grid)
        assert_mean_within_mcse(draws[name] ** 2, weights @ grid**2)


def test_predictions_include_parameter_uncertainty(quadrature):
    model, y, _, noise, oracles, weights = quadrature
    at = [5.5, TIMES[-1] + 4]
    means, covariances = (
        np.array(part) for part in zip(*(item.predict(at) for item in oracles), strict=True)
    )
    sds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2) + noise[:, None] ** 2)
    posterior = cs.sample(model, y, seed=1)
    actual = posterior.predict(at)
    assert_allclose(actual["mean"], weights @ means, atol=0.02)
    assert_allclose(actual["sd"] ** 2, weights @ (sds**2 + means**2) - (weights @ means) ** 2, 0.1)
    assert_allclose(
        weights @ stats.norm.cdf(actual["upper"].to_numpy(), means, sds), 0.975, atol=0.006
    )
    assert_allclose(posterior.paths(at, 4000).std(axis=1), actual["sd"], 0.06)


@pytest.mark.parametrize("method", [None, cs.Particle(4), cs.Particle(proposal="bootstrap")])
def test_a_poisson_posterior_equals_quadrature(method):
    y = cs.simulate(cs.OU(1.2, 3.0, -0.5, family=cs.Poisson()), TIMES, seed=1)["y"].to_numpy()
    sd = np.arange(0.05, 4, 0.1)
    grid_results = [
        run_grid_smoother(
            TIMES, lambda row, s: stats.poisson.logpmf(y[row], np.exp(s)), -0.5, item, 3.0, 121
        )
        for item in sd
    ]
    weights = special.softmax([item[0] for item in grid_results] + SD_PRIOR.logpdf(sd))
    posterior = cs.sample(
        cs.OU(SD_PRIOR, 3.0, -0.5, family=cs.Poisson()), y, method=method, t=TIMES, seed=1
    )
    assert_mean_within_mcse(posterior.draws["ou.sd"], weights @ sd)
    signal = weights @ [compute_grid_moments(item[1], item[3])[0] for item in grid_results]
    assert_allclose(posterior.interpolate(kind="signal")["mean"], signal, atol=0.1)


@pytest.mark.parametrize(
    "family",
    [cs.Gaussian(SD_PRIOR), cs.NegativeBinomial(stats.gamma(4)), cs.StudentT(SD_PRIOR, 4.0)],
)
def test_ranks_are_uniform(family):
    model = cs.OU(SD_PRIOR, 3.0, 1.0, family=family) + cs.Seasonal(5.0, 1, cs.OU(0.3, 20.0))
    ranks = []
    space = cs.ParameterSpace(model)
    for seed, vector in enumerate(space.sample_prior(20, np.random.default_rng(0))):
        truth = space.bind(vector)
        y = cs.simulate(truth, TIMES[:15], seed=seed)["y"]
        draws = cs.sample(model, y, 50, seed=seed, workers=1).draws
        ranks.append([(draws[name] < truth.parameters[name]).mean() for name in space.names])
    assert stats.kstest(np.ravel(ranks), "uniform").pvalue > 0.01


@pytest.fixture(scope="module")
def counts():
    y = cs.datasets.delays()[:70]
    model = cs.OU(family=cs.NegativeBinomial()) + cs.Regression("weekend")
    return model, y, {"weekend": y.index.day_of_week > 4}


def test_draws_are_identical_for_any_worker_count(counts):
    model, y, X = counts
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    serial, parallel = (
        cs.sample(model, y, 100, X=X, seed=3, workers=workers) for workers in (1, 3)
    )
    for name in serial.draws:
        assert_array_equal(serial.draws[name], parallel.draws[name])
    assert serial.forecast(2, X={"weekend": 1}).equals(parallel.forecast(2, X={"weekend": 1}))
    assert_array_equal(before, np.random.get_state()[1])  # noqa: NPY002


@pytest.mark.parametrize("method", [None, cs.Laplace()])
def test_a_posterior_has_every_method_of_a_fit(counts, method):
    model, y, X = counts
    posterior = cs.sample(model, y, X=X, method=method, seed=0)
    fit = cs.fit(model, y, X=X)
    public = {name for name in dir(fit) if not name.startswith("_")} - {
        "estimator",
        "converged",
        "trace",
    }
    assert public <= set(dir(posterior))
    summary = posterior.summary()
    effect = posterior.coefficients().loc["weekend"]
    assert not [note for note in summary.notes if "TRUST" in note]
    assert_allclose(posterior.draws["regression[weekend]"].mean(), effect["mean"], atol=0.02)
    assert_allclose(posterior.draws["regression[weekend]"].std(), effect["sd"], 0.1)
    assert_allclose(effect["mean"], fit.coefficients().loc["weekend", "mean"], atol=0.05)
    import arviz  # In one test only: its import writes a file, for which parallel workers race.

    expected_summary = arviz.summary(posterior.to_arviz(), round_to=6)
    # The tails are the outer 5%, as published. Its summary takes them from a setting.
    tails = arviz.ess(posterior.to_arviz(), method="tail", prob=(0.05, 0.95))
    expected_summary["ess_tail"] = [float(tails[name]) for name in expected_summary.index]
    assert_allclose(
        summary.loc[expected_summary.index, ["r_hat", "ess_bulk", "ess_tail"]],
        expected_summary[["r_hat", "ess_bulk", "ess_tail"]],
        0.01,
    )
    assert np.corrcoef(posterior.residuals(), fit.residuals())[0, 1] > 0.98
    assert len(posterior.anomalies()) < 3
    assert posterior.posterior_predictive(50).mean(axis=None) == pytest.approx(y.mean(), rel=0.1)
    assert posterior.prior_predictive(50).shape == (70, 50)
    for figure in (posterior.plot_trace(), posterior.plot_pairs(), posterior.plot().figure):
        figure.canvas.draw()


def test_prior_predictive_draws_follow_the_priors():
    model = cs.OU(stats.uniform(1, 2), 1e-3, 5.0, family=cs.Gaussian(0.0))
    samples = cs.fit(model, np.arange(300.0) % 9, t=np.arange(300)).prior_predictive(200)
    assert stats.kstest(samples.std(), stats.uniform(1, 2).cdf).pvalue > 0.01


def test_the_bundled_temperatures_converge():
    model = cs.Brownian() + cs.OU() + cs.Seasonal("1D", 4)
    summary = cs.sample(model, cs.datasets.temperature(), seed=1).summary()
    assert summary["r_hat"].max() < 1.01
    assert summary[["ess_bulk", "ess_tail"]].min(axis=None) > 400


def test_interrupt_keeps_draws_and_is_reported(quadrature, monkeypatch):
    complete = cs.sample(*quadrature[:2], seed=1)
    jump = sampler.Chains._run_independence_moves
    calls = iter(range(9))

    def interrupt_second_call(self, draws):
        if next(calls):
            raise KeyboardInterrupt
        return jump(self, draws)

    monkeypatch.setattr(sampler.Chains, "_run_independence_moves", interrupt_second_call)
    truncated = cs.sample(*quadrature[:2], seed=1)
    assert_array_equal(truncated.draws["ou.sd"], complete.draws["ou.sd"][:, :100])
    assert "Interrupted after 100 of 1000" in str(truncated.summary())
    assert "DO NOT TRUST" in str(truncated.summary())


@pytest.mark.parametrize("family", [cs.Gaussian(), cs.NegativeBinomial(), cs.StudentT()])
def test_extreme_proposals_are_rejected(family):
    target = cs.fit(
        cs.Matern(1.5, family=family), cs.datasets.delays()[:30]
    ).core.best.log_posterior
    size = len(target.space)
    points = np.vstack([np.zeros(size), 700 * np.eye(size), -700 * np.eye(size)])
    density = build_posterior_density(target, 1)
    for values in (
        density.evaluate_log_density(points, np.random.default_rng(0)),
        density.evaluate_surrogate(points)[0],
    ):
        assert np.isfinite(values[0])
        assert (values[1:] == -np.inf).all()


def test_a_bound_model_is_only_conditioned(quadrature):
    model = cs.OU(1.0, 3.0, family=cs.Gaussian(0.2))
    y = quadrature[1]
    assert_allclose(
        cs.sample(model, y, seed=0).forecast(3), cs.fit(model, y).forecast(3), atol=0.01
    )


class SpikeMixtureDensity:
    """A 2-D standard normal mixed with a very narrow component of weight 0.05."""

    is_noisy = False
    location = np.array([1.0, 0.5])
    sd = 0.015

    def evaluate_surrogate(self, points):
        standardized = (points - self.location) / self.sd
        broad_log_density = np.log(0.95) - np.vecdot(points, points) / 2
        narrow_log_density = np.log(0.05 / self.sd**2) - np.vecdot(standardized, standardized) / 2
        value = np.logaddexp(broad_log_density, narrow_log_density)
        responsibility = np.exp(narrow_log_density - value)[:, None]
        return value, -(1 - responsibility) * points - responsibility * standardized / self.sd

    def evaluate_log_density(self, points, rng):
        return self.evaluate_surrogate(points)[0]

    def adapt_estimator(self, points, rng):
        pass


@pytest.mark.parametrize("seed", range(5))
def test_narrow_mode_missed_by_warm_up_gets_its_mass(seed):
    start = MixtureProposal(
        np.ones(1), np.zeros((1, 2)), np.eye(2)[None], SkewTransform.build_identity(2)
    )
    chains = sampler.Chains(SpikeMixtureDensity(), start, 4, np.random.default_rng(seed))
    assert list(chains.run(4000))[-1] == 1
    points = np.concatenate(chains.blocks, axis=1)
    assert points.shape == (4, 4000, 2)
    in_narrow_mode = (
        np.linalg.norm(points - SpikeMixtureDensity.location, axis=2) < 4 * SpikeMixtureDensity.sd
    )
    assert_allclose(
        in_narrow_mode.mean(),
        0.05 + 0.95 * 8 * SpikeMixtureDensity.sd**2 * np.exp(-0.625),
        atol=0.006,
    )


def test_independence_proposals_sample_thirty_skewed_coordinates():
    class LogGammas:
        is_noisy = False
        adapt_estimator = SpikeMixtureDensity.adapt_estimator

        def evaluate_surrogate(self, points):
            return (2 * points - np.exp(points)).sum(axis=1), 2 - np.exp(points)

        evaluate_log_density = SpikeMixtureDensity.evaluate_log_density

    start = MixtureProposal(
        np.ones(1), np.full((1, 30), 0.7), 0.75 * np.eye(30)[None], SkewTransform.build_identity(30)
    )
    chains = sampler.Chains(LogGammas(), start, 4, np.random.default_rng(0))
    list(chains.run(500))
    assert chains.tuning.block_size > 1
    for draws in np.concatenate(chains.blocks, axis=1).transpose(2, 0, 1):
        assert_mean_within_mcse(draws, special.digamma(2))
        assert_mean_within_mcse(np.exp(draws), 2)


@pytest.mark.parametrize("scale", [0.03, 0.5])
def test_heavy_tailed_particle_likelihood_is_unbiased_with_low_variance(scale):
    # With independent states, the likelihood is a product of one-dimensional integrals.
    t = 100.0 * np.arange(150)
    noise = np.random.default_rng(0).standard_t(3, 150)
    y = np.random.default_rng(1).normal(size=150) + scale * noise
    signal, step = np.linspace(-9, 9, 9001, retstep=True)
    row_likelihoods = stats.t.pdf(y[:, None], 3, signal, scale) @ stats.norm.pdf(signal) * step
    model = cs.OU(1.0, 1.0, 0.0, family=cs.StudentT(stats.lognorm(0.001, scale=scale), 3.0))
    posterior = cs.fit(model, y, t=t).core.best.log_posterior
    density = build_posterior_density(posterior, 1)
    points = np.zeros((400, 1))
    density.guide = expectation_propagation.compute_coarse_likelihood
    density.particle_count = 32
    points += posterior.to_points(np.log(scale), 0)
    prior = posterior.log_prior(points, np.zeros(400, int))[0]
    ratios = np.exp(
        density.evaluate_log_density(points, np.random.default_rng(0))
        - prior
        - np.log(row_likelihoods).sum()
    )
    assert ratios.std() < 0.7
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 20


def test_arviz_takes_any_column_name():
    y = cs.datasets.nile()
    model = cs.Constant() + cs.Regression("km/h")
    posterior = cs.sample(model, y, 20, X={"km/h": np.arange(100) % 3}, seed=0)
    assert posterior.to_arviz().posterior["regression[km\u2215h]"].shape == (4, 20)


@pytest.mark.parametrize("seed", range(4))
def test_the_first_proposal_under_heavy_tails_is_at_the_mode(seed):
    t = np.cumsum(np.random.default_rng(0).exponential(size=60))
    model = cs.OU(SD_PRIOR, stats.lognorm(1.0, scale=4.0), 1.0, family=cs.StudentT(SD_PRIOR, 4.0))
    y = cs.simulate(cs.OU(0.5, 4.0, 1.0, family=cs.StudentT(0.5, 4.0)), t, seed=seed)["y"]
    fit = cs.fit(model, y)
    posterior = fit.core.best.log_posterior
    start = build_posterior_density(posterior, 1).build_initial_proposal(np.random.default_rng(0))
    assert_allclose(
        posterior.to_vectors(start.centers[0], 0), posterior.space.to_vector(fit.params), atol=0.5
    )
