"""Closed-form EM for a `LinearRecurrence` whose matrices are each entirely free or fixed."""

from typing import Any

import numpy as np

from .._types import Array
from ..inference.kalman import exact, kalman
from ..inference.kalman.smoothing import sum_second_moments
from ..inference.system.arrays import System
from ..model.base import Model
from ..model.components.discretization import count_steps
from ..model.components.linear_systems import LinearRecurrence
from ..model.families.gaussian import Gaussian
from ..model.parameter_values import is_fixed, is_prior, iter_items
from .log_posterior import LogPosterior
from .problem import SeriesProblem

# EM stops after `_MAX_ITERATIONS`, or when the log-likelihood per observation improves by less than
# `_TOLERANCE`.
_MAX_ITERATIONS = 1000
_TOLERANCE = 1e-7


def has_closed_form(problem: SeriesProblem) -> bool:
    """Return whether `run_em` supports ``problem``."""
    model = problem.resolved.model
    rows = problem.rows
    leaf = model.leaves[0]
    family = model.family
    if (
        len(model.leaves) > 1
        or not isinstance(leaf, LinearRecurrence)
        or leaf.named
        or rows.observation_inputs
    ):
        return False
    free_names = {name for name, value in leaf.values.items() if not is_fixed(value)}
    are_matrices_free = all(
        is_prior(item) for name in free_names - {"noise"} for item in leaf.values[name]
    )
    if "noise" in free_names:
        are_matrices_free &= [*map(is_prior, leaf.noise)] == np.tri(
            leaf.states or 1
        ).ravel().tolist()
    time_steps = np.diff(np.unique(rows.timestamps)) / rows.unit
    is_regular = bool((count_steps(time_steps, leaf.get_argument("step")) == 1).all())
    if not (isinstance(family, Gaussian) and family.is_kalman_exact):
        return False
    is_sd_supported = (
        is_fixed(family.sd) or sum(map(is_prior, iter_items(family.sd))) == leaf.output_count
    )
    return (
        are_matrices_free
        and is_regular
        and is_sd_supported
        and not free_names & {"initial_mean", "initial_cov"}
    )


def _solve_update(gradient: Array, moments: Array, columns: Array) -> Array:
    """Return the change in a matrix's free ``columns`` that makes its ``gradient`` zero."""
    change = np.zeros(gradient.shape)
    inverse = np.linalg.pinv(moments[np.ix_(columns, columns)], 1e-14, hermitian=True)
    change[..., columns] = gradient[..., columns] @ inverse
    return change


def _compute_row_weights(system: System, is_observed: Array) -> Array:
    """Return the (rows, 1 + outputs) weights of the states' second moments.

    Each time's state counts at its last row: in column 0 for the transition from it, and in column
    1 + i for each observation of output i.
    """
    time_index = np.cumsum(system.step_index[0] >= 0)
    last_rows = np.flatnonzero(np.diff(time_index, append=time_index[-1] + 1))
    row_weights = np.zeros((len(time_index), 1 + system.loading.shape[1]))
    row_weights[last_rows[:-1], 0] = 1.0
    np.add.at(
        row_weights, (last_rows[time_index[is_observed]], 1 + system.output[is_observed]), 1.0
    )
    return row_weights


class _EMState:
    """The current EM estimates, as a system whose matrices are updated in place.

    The E-step's cross moments come from the gradient of the log-likelihood, by Fisher's identity.
    """

    def __init__(self, posterior: LogPosterior) -> None:
        self.leaf: Any = posterior.space.model.leaves[0]
        assembly, (family,), self.y = posterior.build_systems(
            np.zeros((1, len(posterior.space))), np.zeros(1, np.intp)
        )
        step = np.minimum(assembly.system.step_index, 0)
        table = assembly.system.table[:, :1].copy()
        self.system = assembly.system._replace(step_index=step, table=table, has_free_loading=True)
        self.free_names = {name for name, value in self.leaf.values.items() if not is_fixed(value)}
        self.initial_leaf = posterior.space.bind(posterior.center[0]).leaves[0]
        self.dynamics, self.noise_covariance = self._get_transition_views(self.system)
        self.loading = self.system.loading[0]
        if "input_offset" in self.initial_leaf.values:
            # The input offset stays at its initial value, since the output offset can compensate
            # for it.
            offset = np.array(self.initial_leaf.values["input_offset"])
            constant_index = self._column_counts[0]
            self.system = self.system._replace(inputs=self.system.inputs - offset)
            for matrix in (self.dynamics, self.loading):
                matrix[:, constant_index] += matrix[:, constant_index + 1 :] @ offset
        first_rows = np.unique(self.system.output, return_index=True)[1]
        self.variances = exact.transform_observations(family, self.y)[1][0, first_rows]
        self.estimates_sd = not is_fixed(posterior.space.model.family.values["sd"])
        self.row_weights = _compute_row_weights(self.system, ~np.isnan(self.y[0]))

    def _get_transition_views(self, system: System) -> tuple[Array, Array]:
        """Return views of [A B] and of the noise covariance."""
        size = system.mean.shape[1]
        states = self.leaf.states
        dynamics, noise_covariance = system.table[0, 0, : 2 * size**2].reshape(2, size, size)[
            :, :states
        ]
        return dynamics, noise_covariance[:, :states]

    @property
    def _column_counts(self) -> list[int]:
        """The numbers of columns for the states, the offset (0 or 1) and the inputs."""
        return [self.leaf.states, int(self.leaf.has_offsets), len(self.leaf.covariates)]

    def _get_free_columns(self, *names: str) -> Array:
        return np.flatnonzero(
            np.repeat([name in self.free_names for name in names], self._column_counts)
        )

    def run_e_step(self) -> float:
        """Store the gradient of the log-likelihood, and return the log-likelihood."""
        self.noise = self.variances[self.system.output][None]
        signal, variance, self.gradient = kalman.compute_gradient(self.system, self.y, self.noise)
        return kalman.compute_loglik(self.y, self.noise, signal, variance)[0]

    def run_m_step(self) -> None:
        """Take an M-step: regress on the smoothed moments, as in Shumway and Stoffer (1982)."""
        moments = sum_second_moments(self.system, self.y.T.copy(), self.noise[0], self.row_weights)
        counts = self.row_weights.sum(axis=0)
        noise_covariance = self.noise_covariance
        dynamics_gradient, covariance_gradient = self._get_transition_views(self.gradient.system)
        change = _solve_update(
            noise_covariance @ dynamics_gradient,
            moments[0],
            self._get_free_columns("transition", "", "input"),
        )
        self.dynamics += change
        if "noise" in self.free_names:
            covariance_change = (
                2 * noise_covariance @ covariance_gradient @ noise_covariance
                - change @ moments[0] @ change.T
            )
            noise_covariance += (covariance_change + covariance_change.T) / (2 * counts[0])
        for i in np.flatnonzero(counts[1:]):
            variance = self.variances[i]
            second_moment = moments[1 + i]
            gradient = variance * self.gradient.system.loading[0, i]
            change = _solve_update(
                gradient,
                second_moment,
                self._get_free_columns("output", "output_offset", "feedthrough"),
            )
            self.loading[i] += change
            if self.estimates_sd:
                variance_gradient = self.gradient.noise[0, self.system.output == i].sum()
                self.variances[i] += (
                    2 * variance**2 * variance_gradient - change @ second_moment @ change
                ) / counts[1 + i]

    def build_model(self) -> Model:
        """Return the model with these estimates."""
        values = dict(self.initial_leaf.values)
        split_indices = np.cumsum(self._column_counts[:2])
        values["transition"], _, values["input"] = np.hsplit(self.dynamics, split_indices)
        values["output"], offset, values["feedthrough"] = np.hsplit(self.loading, split_indices)
        values["output_offset"] = offset.ravel()
        if "noise" in self.free_names:
            values["noise"] = np.linalg.cholesky(
                self.noise_covariance + 1e-14 * np.diag(np.diag(self.noise_covariance))
            )
        leaf = self.leaf.bind({name: values[name] for name in self.free_names})
        sds = np.sqrt(self.variances)
        return (
            leaf({"observation.sd": sds if len(sds) > 1 else sds[0]}) if self.estimates_sd else leaf
        )


def run_em(
    posterior: LogPosterior, max_iterations: int = _MAX_ITERATIONS
) -> tuple[Model, list[float], bool]:
    """Return the model, the log-likelihood before each iteration, and whether EM converged."""
    estimates = _EMState(posterior)
    trace = []
    min_improvement = _TOLERANCE * np.count_nonzero(~np.isnan(estimates.y))
    for _ in range(max_iterations):
        trace.append(estimates.run_e_step())
        if len(trace) > 1 and trace[-1] - trace[-2] < min_improvement:
            break
        estimates.run_m_step()
    return estimates.build_model(), trace, len(trace) < max_iterations
