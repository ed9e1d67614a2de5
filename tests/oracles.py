"""Slow reference implementations. They import nothing from the package, and read public fields."""

import itertools
from dataclasses import fields

import numpy as np
from scipy import linalg, special, stats


def _compute_trend_moments(params, s, t):
    """Return a damped trend's moments, from the matrix exponential of its moment equations."""
    drift = np.array([[0, 1], [0, -1 / params["timescale"]]])
    system = np.zeros((5, 5))
    system[:4, :4] = np.kron(drift, np.eye(2)) + np.kron(np.eye(2), drift)
    system[:4, 4] = [params["sigma"] ** 2, 0, 0, params["slope_sigma"] ** 2]
    start = [params["initial_sd"] ** 2, 0, 0, params["initial_slope_sd"] ** 2, 1]
    moments_by_time = {u: (linalg.expm(system * u) @ start)[[0, 2]] for u in np.r_[s, t]}

    def compute_slope_effect(lag):
        return lag * special.exprel(-lag / params["timescale"])

    earlier_times = np.minimum.outer(s, t)
    level_variance, cross_covariance = np.array(
        [moments_by_time[u] for u in earlier_times.ravel()]
    ).T.reshape(2, *earlier_times.shape)
    mean = params["initial_mean"] + params["initial_slope"] * compute_slope_effect(s)
    return mean, level_variance + cross_covariance * compute_slope_effect(
        np.abs(np.subtract.outer(s, t))
    )


def compute_process_moments(process_name, params, s, t):
    """Return the mean at ``s`` and the covariance of ``s`` and ``t``, timed from the first row."""
    lag = np.abs(np.subtract.outer(s, t))
    earlier_times = np.minimum.outer(s, t)
    zero = np.zeros(len(s))
    if process_name == "Constant":
        return zero + params["initial_mean"], 0 * lag + params["initial_sd"] ** 2
    if process_name == "Brownian":
        shared = np.minimum.outer(abs(s), abs(t)) * (np.outer(s, t) > 0)
        return params["initial_mean"] + params["drift"] * s, params["initial_sd"] ** 2 + params[
            "sigma"
        ] ** 2 * shared
    if process_name == "Trend":
        return _compute_trend_moments(params, s, t)
    decay = np.exp(-lag / params["timescale"])
    if process_name == "OU":
        mean = params["mean"] or 0.0
        if params["initial_mean"] is None and params["initial_sd"] is None:
            return zero + mean, params["sd"] ** 2 * decay
        initial_fraction = np.exp(-2 * earlier_times / params["timescale"])
        variance = (
            params["sd"] ** 2 * (1 - initial_fraction)
            + params["initial_sd"] ** 2 * initial_fraction
        )
        return mean + (params["initial_mean"] - mean) * np.exp(
            -s / params["timescale"]
        ), variance * decay
    if process_name == "Cycle":
        return zero, params["sd"] ** 2 * decay * np.cos(2 * np.pi * lag / params["period"])
    x = np.sqrt(2 * params["order"]) * lag / params["timescale"]
    return zero, params["sd"] ** 2 * (1 + x + (params["order"] == 2.5) * x**2 / 3) * np.exp(-x)


def _build_design(leaf, t, X):
    leaf_type = type(leaf).__name__
    if leaf_type == "Regression":
        return [np.asarray(X[column], float) for column in leaf.columns]
    if leaf_type != "Seasonal":
        return [np.ones(len(t))]
    factor = 1 if leaf.when is None else np.asarray(X[leaf.when], float)
    return [
        factor * wave(2 * np.pi * k * t / leaf.period) / k ** (leaf.decay or 0)
        for k in range(1, leaf.harmonics + 1)
        for wave in (np.cos, np.sin)
    ]


def compute_leaf_moments(leaf, origin, s, t, Xs=None, Xt=None):
    mean = 0.0
    covariance = 0.0
    for i, (left, right) in enumerate(
        zip(_build_design(leaf, s, Xs), _build_design(leaf, t, Xt), strict=True)
    ):
        params = {field.name: getattr(leaf.process, field.name) for field in fields(leaf.process)}
        params = {
            name: value[i] if isinstance(value, tuple) else value for name, value in params.items()
        }
        process_result = compute_process_moments(
            type(leaf.process).__name__, params, s - origin, t - origin
        )
        mean = mean + left * process_result[0]
        covariance = covariance + np.outer(left, right) * process_result[1]
    return mean, covariance


def compute_prior_moments(leaves, origin, s, t, Xs=None, Xt=None):
    leaf_results = [compute_leaf_moments(leaf, origin, s, t, Xs, Xt) for leaf in leaves]
    return sum(leaf_result[0] for leaf_result in leaf_results), sum(
        leaf_result[1] for leaf_result in leaf_results
    )


class DenseProcess:
    """A Gaussian process with the model's mean and covariance functions."""

    def __init__(self, model, t, y, X=None, noise_sd=0.0):
        self.model = model
        self.t = np.asarray(t, float)
        self.X = X
        self.origin = self.t.min()
        mean, covariance = compute_prior_moments(model.leaves, self.origin, self.t, self.t, X, X)
        covariance = covariance + np.eye(len(t)) * (model.family.sd**2 + noise_sd**2)
        self.factor = linalg.cho_factor(covariance)
        self.error = np.asarray(y) - mean
        quadratic_form = self.error @ linalg.cho_solve(self.factor, self.error)
        self.loglik = (
            -np.log(np.diag(self.factor[0])).sum()
            - (quadratic_form + len(t) * np.log(2 * np.pi)) / 2
        )

    def predict(self, s, leaves=None, X=None):
        leaves = leaves or self.model.leaves
        s = np.asarray(s, float)
        mean, cross = compute_prior_moments(leaves, self.origin, s, self.t, X, self.X)
        prior = compute_prior_moments(leaves, self.origin, s, s, X, X)[1]
        weights = linalg.cho_solve(self.factor, cross.T).T
        return mean + weights @ self.error, prior - weights @ cross.T


def run_grid_smoother(t, log_density, mean, sd, timescale, grid_size=601, half_width=7.0):
    """Filter and smooth a stationary OU on a grid, given ``log_density(row, signals)``.

    Returns the log-likelihood, the grid, and the filtered and smoothed probabilities on it.
    """
    grid = mean + sd * np.linspace(-half_width, half_width, grid_size)
    probabilities = stats.norm.pdf(grid, mean, sd)
    probabilities /= probabilities.sum()
    loglik = 0.0
    filtered = []
    kernels = []
    for row, time_step in enumerate(np.diff(t, prepend=t[0])):
        kernel = np.eye(grid_size)
        decay = np.exp(-time_step / timescale)
        if decay < 1:
            means = mean + decay * (grid[:, None] - mean)
            kernel = np.exp(-((grid - means) ** 2) / (2 * sd**2 * (1 - decay**2)))
            kernel /= kernel.sum(axis=1, keepdims=True)
        probabilities = probabilities @ kernel * np.exp(log_density(row, grid))
        loglik += np.log(probabilities.sum())
        probabilities = probabilities / probabilities.sum()
        filtered.append(probabilities)
        kernels.append(kernel)
    smoothed = [filtered[-1]]
    backward_message = np.ones(grid_size)
    for row in range(len(t) - 1, 0, -1):
        backward_message = kernels[row] @ (backward_message * np.exp(log_density(row, grid)))
        backward_message /= backward_message.max()
        smoothed.append(
            filtered[row - 1] * backward_message / (filtered[row - 1] @ backward_message)
        )
    return loglik, grid, np.array(filtered), np.array(smoothed[::-1])


def compute_grid_moments(grid, probabilities):
    mean = probabilities @ grid
    return mean, np.sqrt(probabilities @ grid**2 - mean**2)


def enumerate_jump_posterior(
    t, y, prior_sd, sigma, noise, rate, jump_sd, spike_probability, count_limit=3
):
    """Enumerate the jump counts of each time step and the sets of spikes, under a random walk.

    Returns the log-likelihood, each step's jump probability, and the level's mean at each time.
    """
    n = len(t)
    time_steps = np.diff(t)
    walk = prior_sd**2 + sigma**2 * (np.minimum.outer(t, t) - t[0])
    counts = np.array(list(itertools.product(range(count_limit), repeat=n - 1)))
    cumulative_counts = np.cumsum(np.pad(counts, ((0, 0), (1, 0))), axis=1)
    level = walk + jump_sd**2 * cumulative_counts[:, np.minimum.outer(range(n), range(n))]
    log_joints = []
    means = []
    for spikes in map(np.array, itertools.product((0, 1), repeat=n)):
        covariance = level + np.diag(noise**2 + jump_sd**2 * spikes)
        solved = np.linalg.solve(covariance, y[:, None])[..., 0]
        log_joints.append(
            stats.poisson(rate * time_steps).logpmf(counts).sum(axis=1)
            + stats.bernoulli(spike_probability).logpmf(spikes).sum()
            - (solved @ y + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
        )
        means.append(np.einsum("kij,kj->ki", level, solved))
    total = special.logsumexp(log_joints)
    weights = np.exp(log_joints - total)
    return total, weights.sum(axis=0) @ (counts > 0), np.einsum("sk,ski->i", weights, means)
