"""The estimates of a fitted panel after later rows, revised rows and new keys."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..data.keys import compute_group_codes
from ..data.series import SeriesData
from ..model.base import Model
from ..model.components.factor_loading import get_factor_column, remove_factor_loadings
from ..model.components.shared import split_shared
from .factors.posterior import FactorPosterior
from .factors.terms import SharedFactor
from .new_series import adapt_short_series, find_nearest_keys, transfer_estimates
from .options import EstimatorOptions
from .shared_factors import build_factor_system, has_common_start
from .warm_start import WarmStart, build_estimator, extract_vectors, optimize_series


class PanelUpdate(NamedTuple):
    """The new estimates of every series, in key order."""

    series: list[WarmStart]
    # The key index of the fitted series that each started from: its own, unless it is new.
    template_indices: list[int]
    factor_posterior: FactorPosterior | None


def update_panel(
    specified_model: Model,
    keys: pd.Index,
    fitted: Mapping[int, WarmStart],
    all_data: Mapping[int, SeriesData],
    previous_posterior: FactorPosterior | None,
    options: EstimatorOptions,
    *,
    is_pooled: bool,
) -> PanelUpdate:
    """Return the estimates for ``all_data``, which has the old and new series by index in ``keys``.

    ``fitted`` has the old series' estimates with their new rows. The population distribution, and
    the parameters and loadings of shared factors, stay as they are.
    """
    sizes = {index: np.abs(data.observed[1]).mean() for index, data in all_data.items()}
    series = []
    template_indices = []
    size_ratios = []
    for key_index, data in all_data.items():
        if key_index in fitted:
            template_index = key_index
            state = fitted[key_index]
            ratio = 1.0
        else:
            nearest = find_nearest_keys(keys, key_index, np.array(list(fitted))).tolist()
            template_index = min(nearest, key=lambda index: abs(sizes[index] - sizes[key_index]))
            state, ratio = transfer_estimates(fitted[template_index], *data.engine_data)
        series.append(state)
        template_indices.append(template_index)
        size_ratios.append(ratio)
    series = adapt_short_series(series, np.array([index not in fitted for index in all_data]))
    if previous_posterior is None:
        series = optimize_series(series, options, is_pooled=is_pooled)
        return PanelUpdate(_attach_sites(series, options), template_indices, None)

    template_positions = pd.Index(list(fitted)).get_indexer(pd.Index(template_indices))
    shared_leaves = split_shared(specified_model)[1].values()
    factors = [
        SharedFactor(
            factor.name,
            factor.get_factor_model(),
            compute_group_codes(keys[list(all_data)], leaf.groups)[1],
            factor.get_loadings().sum(axis=1)[template_positions] * size_ratios,
        )
        for factor, leaf in zip(
            previous_posterior.factor_system.factors, shared_leaves, strict=True
        )
    ]
    series, posterior = _update_with_factors(
        series, factors, previous_posterior, options, is_pooled=is_pooled
    )
    return PanelUpdate(series, template_indices, posterior)


def _attach_sites(series: list[WarmStart], options: EstimatorOptions) -> list[WarmStart]:
    """Return ``series`` with their sites, if results store those."""
    estimator = build_estimator(series, options)
    if not estimator.problem.has_reusable_sites:
        return series
    all_sites = estimator.compute_sites(extract_vectors(series)).sites
    return [state._replace(sites=sites) for state, sites in zip(series, all_sites, strict=True)]


def _update_with_factors(
    series: list[WarmStart],
    factors: Sequence[SharedFactor],
    previous_posterior: FactorPosterior,
    options: EstimatorOptions,
    *,
    is_pooled: bool,
) -> tuple[list[WarmStart], FactorPosterior]:
    """Return ``series`` conditional on the factors' new mean, and the factors' posterior."""
    model = series[0].priors
    problem = build_estimator(series, options).problem
    # Sites and jumps depend on the factors, so these models alternate between the two.
    extra_round_count = (
        problem.engine.build_likelihood().alternation_count - 1 + model.has_noise_multipliers
    )
    covariate_names = remove_factor_loadings(model).columns_read
    rows = [
        state.rows._replace(X={name: state.rows.X[name] for name in covariate_names})
        for state in series
    ]
    allow_joint_state = previous_posterior.allow_joint_state and (
        has_common_start(rows) or len(series) == len(previous_posterior.factor_system.models)
    )

    def build_posterior(series: list[WarmStart]) -> FactorPosterior:
        if extra_round_count:
            estimates = build_estimator(series, options).compute_sites(extract_vectors(series))
            sites = estimates.sites
            noise_multipliers = estimates.noise_multipliers
        else:
            sites = [
                state.model.family.bind_inputs(
                    **state.rows.observation_inputs
                ).to_gaussian_observations(state.y)
                for state in series
            ]
            noise_multipliers = None
        models = [state.model for state in series]
        system = build_factor_system(models, rows, sites, factors, noise_multipliers)
        return FactorPosterior(system, previous_posterior.seed, allow_joint_state)

    def set_columns(series: list[WarmStart], values: Sequence[Array]) -> list[WarmStart]:
        """Return ``series`` with the factors' ``values`` (rows, factors) as columns of ``X``."""
        names = [get_factor_column(factor.name) for factor in factors]
        return [
            state._replace(
                rows=state.rows._replace(X=state.rows.X | dict(zip(names, columns.T, strict=True)))
            )
            for state, columns in zip(series, values, strict=True)
        ]

    series = set_columns(series, [np.zeros((len(state.y), len(factors))) for state in series])
    posterior = build_posterior(series)
    for _ in range(extra_round_count):
        series = set_columns(series, posterior.compute_factor_values(use_draw=False))
        posterior = build_posterior(series)
    if any(state.should_optimize for state in series):
        # Use a draw: the factors' mean would absorb the series' own noise.
        series = set_columns(series, posterior.compute_factor_values(use_draw=True))
        series = optimize_series(series, options, is_pooled=is_pooled, build_points=False)
        series = set_columns(series, posterior.compute_factor_values(use_draw=False))
        posterior = build_posterior(series)
    if problem.has_reusable_sites:
        all_sites = zip(posterior.factor_system.targets, posterior.factor_system.noise, strict=True)
        series = [
            state._replace(sites=sites) for state, sites in zip(series, all_sites, strict=True)
        ]
    return set_columns(series, posterior.compute_factor_values(use_draw=False)), posterior
