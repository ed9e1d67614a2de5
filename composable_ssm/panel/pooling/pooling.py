"""The population distribution of a panel's parameters and coefficients, and its EM update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...estimation.batch import BatchEstimates, EstimationTask
from ...estimation.log_posterior import LogPosterior
from ...model.base import Model
from ...model.components.basis import Basis
from ...model.components.regression import Seasonal
from ...model.parameter_roles import POSITIVE, REAL, ROLES
from . import population

# With fewer series, the estimated mean would be mostly each series' own noise, treated as known.
_MIN_SERIES_COUNT = 4
# The factor by which an EM step grows while its sign is unchanged.
_STEP_GROWTH = 3.0


class _PooledLeaf(NamedTuple):
    """A leaf whose coefficients are random effects around estimated population means."""

    states: range
    mean_parameter: str  # the name of the parameter for the means
    sd_parameter: str | None  # None if the sd is an ordinary parameter
    is_loading: bool
    prior_sd: Array
    is_seasonal: bool = False


class PopulationModel:
    """The population distributions, normalized by each series' size.

    ``typical_posterior`` is that of a series of median size under ``model``, and ``loadings`` names
    the leaves that represent shared factors with estimated loadings. With ``pool_levels``, the
    initial levels are random intercepts, as in longitudinal data. Series marked ``is_constant`` do
    not take the population's seasonal pattern.
    """

    def __init__(
        self,
        model: Model,
        typical_posterior: LogPosterior,
        sizes: Array,
        groupings: Sequence[Array],
        loadings: Sequence[str],
        *,
        is_partial: bool,
        pool_levels: bool,
        is_constant: Array,
    ) -> None:
        self.typical_posterior = typical_posterior
        self.sizes = sizes[:, None]
        self.groupings = groupings
        self.is_constant = is_constant
        coordinates = typical_posterior.space.coordinates
        unpooled_roles = ROLES["level"], ROLES["initial_level"]
        self.is_pooled = np.array(
            [is_partial and parameter.role not in unpooled_roles for parameter in coordinates], bool
        )
        log_size_factor = np.array(
            [
                0 if coordinate.role.is_volatility else coordinate.role.signal_power
                for coordinate in coordinates
            ]
        ) * np.log(self.sizes)
        self.shift = typical_posterior.center + log_size_factor * [
            parameter.interval == POSITIVE for parameter in coordinates
        ]
        self.unit = typical_posterior.unit * np.exp(
            log_size_factor * [parameter.interval == REAL for parameter in coordinates]
        )
        self.prior = typical_posterior.prior_mean[0], typical_posterior.prior_sd[0]
        self.distribution = self.prior[0], np.minimum(self.prior[1], 1.0)

        # EM converges slowly on short series, so successive steps of equal sign are enlarged.
        self.is_accelerated = pool_levels
        self.step_factor = np.ones(1)
        self.step = np.zeros(1)

        self.pooled_leaves: list[_PooledLeaf] = []
        scales = typical_posterior.problems[0].resolved.scales
        for term, leaf in zip(typical_posterior.layout.terms, model.leaves, strict=True):
            if pool_levels and leaf.carries_level:
                pool_levels = False
                if leaf.get_argument("initial_mean") is leaf.get_argument("initial_sd") is None:
                    (level,) = scales[f"{term.name}.initial_mean"]
                    names = f"{term.name}.initial_mean", f"{term.name}.initial_sd"
                    prior_sd = np.array([level.diffuse_sd + 30 * abs(level.center)])
                    state = range(term.start, term.start + 1)
                    self.pooled_leaves.append(_PooledLeaf(state, *names, False, prior_sd))
            if not isinstance(leaf, Basis):
                continue
            explicit_values = {
                field: leaf.process.get_argument(field) for field in leaf.process.roles
            }
            field = "mean" if "mean" in explicit_values else "initial_mean"
            is_loading = term.name in loadings
            if is_loading or (
                is_partial
                and len(sizes) >= _MIN_SERIES_COUNT
                and explicit_values.get(field, 0) is None
                and explicit_values.get("initial_mean") is None
            ):
                is_sd_pooled = is_loading or (
                    field == "initial_mean" and explicit_values["initial_sd"] is None
                )
                prior_sd = np.resize(
                    [
                        1.0 if is_loading else coefficient.diffuse_sd
                        for coefficient in scales[f"{term.name}.{field}"]
                    ],
                    leaf.coefficient_count,
                )
                sd_parameter = f"{term.name}.initial_sd" if is_sd_pooled else None
                states = range(term.start, term.stop, term.size)
                self.pooled_leaves.append(
                    _PooledLeaf(
                        states,
                        f"{term.name}.{field}",
                        sd_parameter,
                        is_loading,
                        prior_sd,
                        isinstance(leaf, Seasonal),
                    )
                )
        self.prior_sd = np.concatenate([[], *(leaf.prior_sd for leaf in self.pooled_leaves)])
        self.is_loading = np.array(
            [leaf.is_loading for leaf in self.pooled_leaves for _ in leaf.states], bool
        )
        self.means = np.tile(self.is_loading * 1.0, (len(sizes), 1))
        self.sds = np.where(self.is_loading, 0.5, self.prior_sd / 4)
        # The conditional variances of the estimated means, which are added to each series' prior.
        self.mean_variances = np.zeros(len(self.sds))
        # The marginal sds of the estimated means, which account for their correlations.
        self.standard_errors = self.prior_sd.copy()

    def build_task(self, *, is_final: bool = False) -> EstimationTask:
        """Return each series' priors and fixed values; if ``is_final``, add ``mean_variances``."""
        mean, sd = (np.where(self.is_pooled, selection, np.nan) for selection in self.distribution)
        fixed = {}
        start = 0
        for leaf in self.pooled_leaves:
            selection = slice(start, start := start + len(leaf.states))
            fixed[leaf.mean_parameter] = self.sizes * self.means[:, selection]
            if leaf.is_seasonal:
                fixed[leaf.mean_parameter][self.is_constant] = 0.0
            if leaf.sd_parameter:
                fixed[leaf.sd_parameter] = (
                    self.sizes * np.sqrt(self.sds**2 + is_final * self.mean_variances)[selection]
                )
        return EstimationTask(
            prior=(self.shift + self.unit * mean, self.unit * sd) if self.is_pooled.any() else None,
            fixed=fixed,
            compute_curvature=bool(self.is_pooled.any()),
            pooled_states=[*leaf.states for leaf in self.pooled_leaves],
        )

    def estimate_loadings(self, estimates: BatchEstimates) -> Array:
        """Return the posterior mean loadings (series, factors with estimated loadings)."""
        return (self.sizes * (self.means + self.sds**2 * self.sizes * estimates.score))[
            :, self.is_loading
        ]

    def build_low_noise_start(self) -> Array:
        """Return a start with low process noise, so that factors absorb the common variation."""
        coordinates = self.typical_posterior.space.coordinates
        return self.shift - self.unit * [
            parameter.role.signal_power
            and parameter.owner != "observation"
            and parameter.interval == POSITIVE
            for parameter in coordinates
        ]

    def update_population(
        self, estimates: BatchEstimates, is_informative: Array, *, update_parameters: bool = True
    ) -> None:
        """Run the M-step from the ``estimates`` of the series marked ``is_informative``.

        Without ``update_parameters``, only the coefficients' distributions change.
        """
        is_valid = is_informative & np.isfinite(
            estimates.curvature.sum(axis=(1, 2)) + estimates.score.sum(axis=1)
        )
        if not is_valid.any():
            return
        if self.is_pooled.any() and update_parameters:
            self._update_parameters(estimates, is_valid)
        if self.pooled_leaves:
            self._update_coefficients(estimates, is_valid)

    def _update_parameters(self, estimates: BatchEstimates, is_valid: Array) -> None:
        """Update the population distribution of the pooled parameters."""
        unit = self.unit[is_valid][:, self.is_pooled]
        selection = np.ix_(is_valid, self.is_pooled)
        curvature = (
            estimates.curvature[np.ix_(is_valid, self.is_pooled, self.is_pooled)]
            * unit[:, None]
            * unit[..., None]
        )
        distribution, prior = (
            (pair[0][self.is_pooled], pair[1][self.is_pooled])
            for pair in (self.distribution, self.prior)
        )
        points = ((estimates.vector - self.shift) / self.unit)[selection]
        mean = self.distribution[0].copy()
        sd = self.distribution[1].copy()
        mean[self.is_pooled], sd[self.is_pooled] = population.estimate_population_distribution(
            points, estimates.gradient[selection] * unit, curvature, distribution, prior
        )
        if self.is_accelerated:
            step = mean - self.distribution[0]
            self.step_factor = np.where(step * self.step > 0, _STEP_GROWTH * self.step_factor, 1.0)
            self.step = np.where(
                self.step_factor > 1, (self.step_factor * step).clip(-0.4, 0.4), step
            )
            mean = self.distribution[0] + self.step
        self.distribution = mean, sd

    def _update_coefficients(self, estimates: BatchEstimates, is_valid: Array) -> None:
        """Update the population means and sds of the pooled states."""
        score = np.where(is_valid[:, None], estimates.score * self.sizes, 0.0)
        information = np.where(
            is_valid[:, None, None], estimates.information * self.sizes[..., None] ** 2, 0.0
        )
        self._shrink_seasonal_priors(np.diagonal(information, axis1=1, axis2=2).sum(axis=0))
        is_coefficient = ~self.is_loading
        previous_means = self.means.copy()
        if is_coefficient.any():
            self.means[:, is_coefficient] = population.estimate_group_means(
                score[:, is_coefficient],
                information[:, is_coefficient][:, :, is_coefficient],
                previous_means[:, is_coefficient],
                self.groupings,
                self.prior_sd[is_coefficient],
            )
        score -= np.matvec(information, self.means - previous_means)
        mean_precision = np.diagonal(information, axis1=1, axis2=2).sum(axis=0) + self.prior_sd**-2
        self.mean_variances = np.where(self.is_loading, 0.0, 1 / mean_precision)
        precision = information.sum(axis=0) + np.diag(self.prior_sd**-2)
        self.standard_errors = np.diagonal(np.linalg.inv(precision)) ** 0.5
        min_sd = np.where(self.is_loading, 0.05, 1e-6 * self.prior_sd)
        self.sds = np.maximum(
            population.estimate_coefficient_sd(score, information, self.sds), min_sd
        )

    def _shrink_seasonal_priors(self, information: Array) -> None:
        """Cap each seasonal prior sd at twice the information-weighted RMS coefficient."""
        start = 0
        squares = (self.means**2).mean(axis=0)
        for leaf in self.pooled_leaves:
            state_slice = slice(start, start := start + len(leaf.states))
            if leaf.is_seasonal and squares[state_slice].any() and information[state_slice].any():
                rms_coefficient = np.sqrt(
                    (information[state_slice] @ squares[state_slice] + len(leaf.states))
                    / information[state_slice].sum()
                )
                self.prior_sd[state_slice] = np.minimum(leaf.prior_sd, 2 * rms_coefficient)

    def compute_mean_effects(self) -> dict[str, list[float]]:
        """Return each pooled coefficient's mean over series and its standard error, by state."""
        states = [*leaf.states for leaf in self.pooled_leaves]
        means = (self.sizes * self.means).mean(axis=0)
        standard_errors = self.sizes.mean() * self.standard_errors
        names = self.typical_posterior.layout.all_state_names
        return {
            names[s]: [float(means[i]), float(standard_errors[i])] for i, s in enumerate(states)
        }

    def summarize_population(self) -> dict[str, list[float]]:
        """Return each pooled quantity's median, 95% range and sd, for a series of median size."""
        rows = {}
        z_scores = np.array([0.0, -1.96, 1.96])
        typical_posterior = self.typical_posterior
        for index in np.flatnonzero(self.is_pooled).tolist():
            parameter = typical_posterior.space.coordinates[index]
            sd = typical_posterior.unit[0, index] * self.distribution[1][index]
            center = (
                typical_posterior.center[0, index]
                + typical_posterior.unit[0, index] * self.distribution[0][index]
            )
            rows[parameter.name] = [*parameter.interval.constrain(center + sd * z_scores), sd]
        states = [(state, leaf) for leaf in self.pooled_leaves for state in leaf.states]
        for index, (state, pooled_leaf) in enumerate(states):
            if pooled_leaf.sd_parameter and not pooled_leaf.is_loading:
                sd = np.hypot(self.sds[index], self.means[:, index].std())
                rows[typical_posterior.layout.all_state_names[state]] = [
                    *self.means[:, index].mean() + sd * z_scores,
                    sd,
                ]
        return rows
