"""Dense systems beside statsmodels and dynamax, after compiling.

Complete data let our filter and statsmodels' stop updating covariances once they settle, so both
also run with every tenth time missing. dynamax takes no gaps, and is timed on complete data.
"""

from common import measure_min_seconds, main  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import composable_ssm as cs
from composable_ssm.data.dataset import adapt_to_inputs
from composable_ssm.estimation.em import run_em
from composable_ssm.estimation.log_posterior import LogPosterior
from composable_ssm.estimation.problem import SeriesProblem
from composable_ssm.inference.dispatch import select_engine

jax.config.update("jax_enable_x64", True)
ROWS = 5000
OUTPUTS = 2


def make_system(states):
    rng = np.random.default_rng(0)
    transition = 0.9 * np.linalg.qr(rng.normal(size=(states, states)))[0]
    output = rng.normal(size=(OUTPUTS, states))
    start = {"initial_mean": 0.0, "initial_cov": 1.0, "family": cs.Gaussian(0.5)}
    model = cs.LinearRecurrence(transition, noise=0.3, output=output, **start)
    return transition, output, start, model, cs.simulate(model, np.arange(ROWS), seed=0)["y"]


def print_timing(name, states, elapsed, **peers):
    ratios = ", ".join(f"{seconds / elapsed:.2f}x {peer}" for peer, seconds in peers.items())
    print(f"{name:<20}{states:>3} states {elapsed / ROWS * 1e6:6.2f} µs a time: {ratios}")


def time_jitted_call(call, *arguments):
    call = jax.jit(call)
    return measure_min_seconds(lambda: jax.block_until_ready(call(*arguments)))


def make_statsmodels_smoother(transition, output, y):
    eye = np.eye(len(transition))
    peer = KalmanSmoother(OUTPUTS, len(transition))
    peer.bind(np.array(y, order="C"))
    peer["design"] = output
    peer["obs_cov"] = 0.25 * np.eye(OUTPUTS)
    peer["transition"] = transition
    peer["selection"] = eye
    peer["state_cov"] = 0.09 * eye
    peer.initialize_known(np.zeros(len(transition)), eye)
    return peer


def time_dynamax(transition, output, y):
    """Return the likelihood, and the seconds that each job takes."""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    states = len(transition)
    values = jnp.asarray(y)
    peer = LinearGaussianSSM(states, OUTPUTS, has_dynamics_bias=False, has_emissions_bias=False)
    params, free = peer.initialize(
        jax.random.key(0),
        dynamics_weights=transition,
        dynamics_covariance=0.09 * np.eye(states),
        emission_weights=output,
        emission_covariance=0.25 * np.eye(OUTPUTS),
    )

    def step(argument):
        statistics, _ = jax.vmap(lambda sequence: peer.e_step(argument, sequence))(values[None])
        return peer.m_step(argument, free, statistics, None)

    return peer.filter(params, values).marginal_loglik, {
        "loglik": time_jitted_call(
            lambda argument: peer.filter(params, argument).marginal_loglik, values
        ),
        "filter": time_jitted_call(peer.filter, params, values),
        "smoother": time_jitted_call(peer.smoother, params, values),
        "EM round": time_jitted_call(step, params),
    }


def benchmark_linear():
    for states in (4, 20):
        transition, output, _, model, complete = make_system(states)
        value, dynamax = time_dynamax(transition, output, complete)
        assert np.isclose(cs.loglik(model, complete), value, rtol=1e-6)
        incomplete = complete.mask(complete.index.to_series() % 10 == 5, axis=0)
        for label, y in (("", complete), (", gaps", incomplete)):
            peer = make_statsmodels_smoother(transition, output, y)
            assert np.isclose(cs.loglik(model, y), peer.loglike(), rtol=1e-6)
            jobs = {
                "loglik": (lambda: cs.loglik(model, y), peer.loglike),
                "filter": (lambda: cs.filter(model, y).states, peer.filter),
                "smoother": (lambda: cs.fit(model, y).states(), peer.smooth),
            }
            for name, (library_call, peer_call) in jobs.items():
                peers = {"dynamax": dynamax[name], "statsmodels": measure_min_seconds(peer_call)}
                print_timing(name + label, states, measure_min_seconds(library_call), **peers)
            unknown = adapt_to_inputs(cs.LinearRecurrence(states=states), None, y)
            target = LogPosterior(
                [SeriesProblem.from_model(unknown, *cs.fit(model, y).core.data.engine_data)],
                select_engine(None, unknown),
            )
            seconds = measure_min_seconds(lambda: run_em(target, 3)) / 3
            print_timing("EM round" + label, states, seconds, dynamax=dynamax["EM round"])


def compute_transition_jacobian(x):
    jacobian = np.zeros((len(x), len(x)))
    for i in range(len(x)):
        jacobian[i, i] = 0.5
        jacobian[i, -1 - i] = 0.4 * np.cos(x[-1 - i])
    return jacobian


def compute_output_jacobian(x):
    jacobian = np.zeros((OUTPUTS, len(x)))
    for i in range(OUTPUTS):
        jacobian[i, i] = 3 * x[i] ** 2
    return jacobian


def benchmark_extended():
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    for states in (4, 20):
        _, _, start, _, _ = make_system(states)
        model, with_jacobians = (
            cs.Recurrence(
                lambda x: 0.5 * x + 0.4 * np.sin(x[::-1]),
                0.3,
                lambda x: x[:OUTPUTS] ** 3,
                **start,
                states=states,
                **jacobians,
            )
            for jacobians in (
                {},
                {
                    "jacobian": compute_transition_jacobian,
                    "output_jacobian": compute_output_jacobian,
                },
            )
        )
        y = pd.DataFrame(np.random.default_rng(0).normal(0, 0.5, (ROWS, OUTPUTS)))
        params = ParamsNLGSSM(
            jnp.zeros(states),
            jnp.eye(states),
            lambda x: 0.5 * x + 0.4 * jnp.sin(x[::-1]),
            0.09 * jnp.eye(states),
            lambda x: x[:OUTPUTS] ** 3,
            0.25 * jnp.eye(OUTPUTS),
        )
        peer_seconds = time_jitted_call(
            lambda argument: extended_kalman_filter(params, argument).marginal_loglik,
            jnp.asarray(y),
        )
        for name, variant in {"extended": model, "with jacobians": with_jacobians}.items():
            print_timing(
                name,
                states,
                measure_min_seconds(lambda: cs.loglik(variant, y, cs.Extended())),
                dynamax=peer_seconds,
            )


if __name__ == "__main__":
    main(benchmark_linear, benchmark_extended)
