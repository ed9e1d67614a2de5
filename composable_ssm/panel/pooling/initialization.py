"""The initial population model of a panel, from the series' data scales."""

from collections.abc import Sequence

import numpy as np

from ..._types import Array
from ...estimation.log_posterior import LogPosterior
from ...estimation.priors.defaults import compute_data_scales, resolve_defaults
from ...estimation.problem import SeriesProblem
from ...model.parameter_roles import SIGNAL_SCALE_COUNT, DataScales
from ..problem import PanelProblem
from . import population
from .pooling import PopulationModel
from .short_series import find_short_series


def initialize_population(
    problem: PanelProblem, groupings: Sequence[Array], *, is_partial: bool
) -> tuple[PopulationModel, DataScales]:
    """Return the population before any EM round, and the scales of a series of median size.

    ``groupings`` has each series' group code at each level of the pooling hierarchy.
    """
    family = problem.model.family
    data = problem.conditional_data
    lengths = problem.row_counts
    series_scales = np.array(
        [
            compute_data_scales(family, rows, y, exclude_jumps=problem.original_model.has_jumps)
            for rows, y in data
        ]
    )
    sizes = np.ones(len(data))
    if family.has_data_units:
        has_spread = problem.is_varying & ~find_short_series(lengths)
        sizes = population.estimate_relative_sizes(
            series_scales[:, 0], series_scales[:, 1], has_spread
        )
    pool_levels = is_partial and population.should_pool_levels(data, sizes)
    if pool_levels:
        sizes = np.ones(len(data))
    series_scales[:, :SIGNAL_SCALE_COUNT] /= sizes[:, None]
    # Scales from short series are noisy, so weight each series by its length.
    weights = lengths * (problem.is_varying + 1e-9)
    scales = DataScales(*np.quantile(series_scales, 0.5, 0, weights=weights, method="inverted_cdf"))
    rows, y = data[int(lengths.argmax())]
    X = rows.X
    if pool_levels:  # scale the coefficients by each covariate's panel-wide variation
        all_covariates = {
            name: np.concatenate([series_rows.X[name] for series_rows, _ in data]) for name in X
        }
        X = {
            name: np.quantile(all_covariates[name], np.linspace(0, 1, len(y)), method="nearest")
            for name in X
        }
    resolved = resolve_defaults(problem.model, rows._replace(X=X), y, scales)
    typical_posterior = LogPosterior([SeriesProblem(resolved, rows, y)], problem.engine)
    population_model = PopulationModel(
        problem.model,
        typical_posterior,
        sizes,
        groupings,
        [name for name, leaf in problem.shared_leaves.items() if leaf.loadings == "estimated"],
        is_partial=is_partial,
        pool_levels=pool_levels,
        is_constant=~problem.is_varying & (lengths >= population.SHORT_SERIES_LENGTH),
    )
    return population_model, scales
