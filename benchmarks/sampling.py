"""cs.sample: calibration, a published posterior, and effective draws a second beside peers."""

from common import main, read_dataset, time_call  # isort: skip

import numpy as np
from arviz_stats.base import array_stats
from families import make_peer_model, simulate_counts
from gaussian import compute_celerite_loglik, make_ou_seasonal_model, simulate_irregular_series
from scipy import stats

import composable_ssm as cs


def report_sampling_speed(name, call):
    seconds, posterior = time_call(call)
    summary = posterior.summary()
    ess = summary["ess_bulk"].min()
    print(
        f"{name:<26}{seconds:6.2f} s  bulk ESS {ess:5.0f}  tail {summary['ess_tail'].min():5.0f}  "
        f"R-hat {summary['r_hat'].max():.3f}  {ess / seconds:.0f} a second  particles "
        f"{posterior.core.best.particle_count}"
    )
    return ess / seconds


def make_lognormal_prior(value):
    return stats.lognorm(1.0, scale=value)


def benchmark_gaussian():
    import emcee

    y = simulate_irregular_series(make_ou_seasonal_model(4), 2000)
    truth = np.array([1.0, 5.0, 0.5, 200.0, 0.3])
    priors = [make_lognormal_prior(value) for value in truth]
    model = cs.OU(*priors[:2], 0.0, family=cs.Gaussian(priors[4])) + cs.Seasonal(
        24.0, 4, cs.OU(*priors[2:4])
    )
    cs.sample(model, y, 10, progress=False)
    ess_rate = report_sampling_speed(
        "ours, one thread", lambda: cs.sample(model, y, seed=1, workers=1, progress=False)
    )
    t = y.index.to_numpy().copy()
    values = y.to_numpy().copy()

    def compute_log_density(logs):
        return (
            compute_celerite_loglik(4, t, values, np.exp(logs))
            - ((logs - np.log(truth)) ** 2).sum() / 2
        )

    peer = emcee.EnsembleSampler(16, 5, compute_log_density)
    start = np.log(truth) + 0.05 * np.random.default_rng(0).standard_normal((16, 5))
    seconds, _ = time_call(lambda: peer.run_mcmc(start, 2000))
    peer_ess_rate = (
        min(array_stats.ess(chain, method="bulk") for chain in peer.get_chain(discard=200).T)
        / seconds
    )
    print(f"emcee on celerite2 {peer_ess_rate:.1f} a second: {ess_rate / peer_ess_rate:.0f}x")


def benchmark_poisson():
    from particles import distributions, mcmc

    _, y = simulate_counts(500, 1)
    names = ["sd", "timescale", "seasonal_sd"]
    truth = [0.3, 5.0, 0.2]
    priors = [make_lognormal_prior(value) for value in truth]
    model = cs.OU(*priors[:2], 2.0, family=cs.Poisson()) + cs.Seasonal(
        24.0, 1, cs.OU(priors[2], 200.0)
    )
    cs.sample(model, y, 10, progress=False)
    ess_rate = report_sampling_speed(
        "ours, one thread", lambda: cs.sample(model, y, seed=1, workers=1, progress=False)
    )
    prior_distributions = {
        name: distributions.Normal(np.log(value), 1.0)
        for name, value in zip(names, truth, strict=True)
    }

    class Peer(mcmc.PMMH):
        def compute_post(self):
            # As in the original, which assigns an array to an element: NumPy 2.4 refuses that.
            logs = {name: self.prop.theta[name][0] for name in names}
            run = self.alg_instance(logs)
            run.run()
            self.prop.lpost[0] = self.prior.logpdf(self.prop.theta)[0] + run.logLt

    peer = Peer(
        niter=3000,
        ssm_cls=lambda **logs: [*np.exp([logs[name] for name in names]), 200.0],
        fk_cls=lambda ssm, data: make_peer_model(y, 1, ssm),
        prior=distributions.StructDist(prior_distributions),
        theta0=np.array([tuple(np.log(truth))], dtype=[(name, float) for name in names]),
        rw_cov=0.03 * np.eye(3),
        Nx=500,
    )
    seconds, _ = time_call(peer.run)
    chains = (peer.chain.theta[name][300:].reshape(2, -1) for name in names)
    peer_ess_rate = min(array_stats.ess(chain, method="bulk") for chain in chains) / seconds
    print(f"PMMH of particles {peer_ess_rate:.2f} a second: {ess_rate / peer_ess_rate:.0f}x")


def compute_pendulum_drift(x, gravity, drag):
    return np.array([x[1], -gravity * np.sin(x[0]) - drag * x[1]])


def make_pendulum(noise_sd, gravity, drag, **options):
    start = {"initial_mean": [1.5, 0.0], "initial_cov": 0.1, "max_step": 0.01}
    named = {"gravity": gravity, "drag": drag}
    return cs.SDE(
        compute_pendulum_drift, [[0], [noise_sd]], lambda x: x[0], named=named, **start, **options
    )


def benchmark_defaults():
    temperature = cs.datasets.temperature()
    delays = cs.datasets.delays()
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 36))
    wide = cs.OU() + cs.Regression(range(36), cs.Brownian())
    cases = {
        "temperature": (cs.Brownian() + cs.OU() + cs.Seasonal("1D", 4), temperature, {}),
        "delays": (cs.Trend(family=cs.NegativeBinomial()) + cs.Seasonal("7D", 3), delays, {}),
        "two OU leaves": (cs.OU() + cs.OU(), temperature, {}),
        "Student-t": (cs.Matern(1.5, family=cs.StudentT()) + cs.Seasonal("1D", 2), temperature, {}),
        "a variance near zero": (
            cs.Brownian(stats.halfnorm()),
            rng.normal(size=300),
            {"t": range(300)},
        ),
        "39 parameters": (wide, X.sum(axis=1) + rng.normal(size=300), {"t": range(300), "X": X}),
    }
    simulation = cs.simulate(
        make_pendulum(0.5, 9.8, 0.3, family=cs.Gaussian(0.1)), np.arange(300) / 10, seed=0
    )
    cases["a pendulum"] = (
        make_pendulum(stats.halfnorm(), make_lognormal_prior(8.0), make_lognormal_prior(0.3)),
        simulation["y"],
        {},
    )
    for name, (model, y, extras) in cases.items():
        cs.sample(model, y[:20], 5, progress=False, **{k: v[:20] for k, v in extras.items()})
        report_sampling_speed(name, lambda: cs.sample(model, y, seed=1, progress=False, **extras))


def benchmark_calibration(replicates=200):
    """Ranks of the true values among the draws, which are uniform if the sampler is right."""
    t = np.cumsum(np.random.default_rng(0).exponential(size=60))
    sd_prior = stats.lognorm(0.5, scale=0.5)
    tree = cs.OU(sd_prior, make_lognormal_prior(4.0), 1.0) + cs.Seasonal(
        7.0, 1, cs.OU(sd_prior, 50.0)
    )
    for family in (
        cs.Gaussian(sd_prior),
        cs.NegativeBinomial(make_lognormal_prior(5.0)),
        cs.StudentT(sd_prior, 4.0),
    ):
        model = tree.with_family(family)
        ranks = []
        space = cs.ParameterSpace(model)
        for seed, vector in enumerate(space.sample_prior(replicates, np.random.default_rng(1))):
            truth = space.bind(vector)
            draws = cs.sample(
                model, cs.simulate(truth, t, seed=seed)["y"], 250, seed=seed, progress=False
            ).draws
            ranks.append([(draws[name] < truth.parameters[name]).mean() for name in space.names])
        p_values = [
            f"{stats.kstest(parameter_ranks, 'uniform').pvalue:.2f}"
            for parameter_ranks in np.transpose(ranks)
        ]
        print(f"{type(family).__name__}: Kolmogorov-Smirnov p-values {', '.join(p_values)}")


def benchmark_volatility(data):
    """Kim, Shephard and Chib's priors are on phi and sigma, and ours on sd and timescale.

    So sample under the nearest such priors, and then weigh the draws by the ratio to theirs.
    """
    returns = read_dataset(data, "pound_dollar")["return_pct"]
    sd_prior = stats.lognorm(0.7, scale=0.5)
    time_prior = stats.lognorm(1.0, scale=40)
    model = cs.OU(sd_prior, time_prior, stats.norm(0, 10**0.5), family=cs.StochasticVolatility())
    draws = cs.sample(model, returns - returns.mean(), seed=1, progress=False).draws
    sd = draws["ou.sd"]
    timescale = draws["ou.timescale"]
    phi = np.exp(-1 / timescale)
    sigma = sd * np.sqrt(1 - phi**2)
    published_prior = stats.beta(20, 1.5).pdf((phi + 1) / 2) * stats.invgamma(2.5, scale=0.025).pdf(
        sigma**2
    )
    jacobian = phi / timescale**2 * sigma**2 / sd
    weights = published_prior * jacobian / (sd_prior.pdf(sd) * time_prior.pdf(timescale))
    print("published: phi 0.978, sigma 0.159")
    for name, importance_weights in {"our priors": None, "reweighted to theirs": weights}.items():
        print(
            f"{name}: phi {np.average(phi, weights=importance_weights):.4f}, sigma "
            f"{np.average(sigma, weights=importance_weights):.4f}"
        )


if __name__ == "__main__":
    main(
        benchmark_gaussian,
        benchmark_poisson,
        benchmark_defaults,
        benchmark_calibration,
        benchmark_volatility,
    )
