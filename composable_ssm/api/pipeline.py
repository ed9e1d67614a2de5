"""The steps from validated data to a result, shared by `fit`, `sample` and `backtest`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from .._random import create_generator, normalize_seed
from .._types import Array
from ..data.dataset import Dataset
from ..data.keys import compute_group_codes
from ..data.panel_reader import NO_OBSERVATIONS_MESSAGE
from ..data.row_validation import warn_of_sentinel_values
from ..data.series import SeriesData
from ..estimation.executors import PredictionExecutor
from ..estimation.mcmc.batch_sampling import SamplerOptions, sample_parameters
from ..estimation.named_parameters import scale_named_priors
from ..estimation.priors.defaults import ensure_level
from ..estimation.problem import SeriesProblem
from ..estimation.search import ZERO_LIKELIHOOD_MESSAGE, Estimator, check_observation_count
from ..estimation.static_block import find_static_block
from ..inference.likelihoods import ExactLikelihood
from ..inference.options import Method
from ..inference.system.layout import Layout
from ..model.base import Model
from ..model.components.factor_loading import get_factor_column
from ..model.components.neighbours import has_neighbors, remove_neighbors
from ..model.components.processes import Constant
from ..model.components.shared import split_shared
from ..model.parameter_space import ParameterSpace
from ..model.record import validate_choice
from ..model.tree import build_tree_like
from ..panel.estimator import FailedSeriesError, PanelEstimator, SeriesFit
from ..panel.fitted.fitted_series import FittedSeries
from ..panel.fitted.panel import PanelPosterior
from ..panel.fitted.sampled_series import SampledSeries
from ..panel.new_series import find_similar_series
from ..panel.options import FitSettings, Pool, resolve_options, resolve_pool
from ..panel.problem import PanelProblem
from ..panel.static_effects import fit_static_effects
from ..results.panel import PanelResult

# Number of parameter draws in a posterior's predictions with shared factors.
_PARAMETER_SET_COUNT = 16


class FittedCandidate(NamedTuple):
    """One candidate's estimates, for the series that could be fitted."""

    specified_model: Model
    dataset: Dataset
    settings: FitSettings
    panel_estimator: PanelEstimator
    fits: list[SeriesFit]


def build_fit_settings(
    dataset: Dataset,
    estimator: Estimator,
    method: Method | None,
    pool: Pool,
    executor: Any,
    *,
    progress: bool,
    seed: int,
) -> FitSettings:
    """Validate the options of a fit for a single series or a panel, and return its settings."""
    validate_choice([pool], get_args(Pool), "There is no pool")
    validate_choice([estimator], get_args(Estimator), "There is no estimator")
    if dataset.panel is not None:
        validate_choice([estimator], ("map", "mle", "whittle"), "For a panel there is no estimator")
        return FitSettings(estimator, method, pool, executor, progress, seed)
    if pool != "partial" or executor is not None:
        name = "pool" if executor is None else "executor"
        raise ValueError(f"{name}= is for a cs.Panel of many series. Leave it out for one series.")
    return FitSettings(estimator, method, "none", None, progress, seed, is_single_series=True)


def estimate_candidate(
    specified_model: Model, dataset: Dataset, settings: FitSettings
) -> FittedCandidate:
    """Estimate every series. After a failure, exclude the series and restart the pooled fit."""
    model = ensure_level(
        specified_model if settings.is_single_series else remove_neighbors(specified_model)
    )
    for series in dataset.series.values():
        warn_of_sentinel_values(series.y)
    if settings.is_single_series and (split_shared(model)[1] or has_neighbors(model)):
        Layout(model)  # raises the error that names the panel-only leaf
    if not split_shared(model)[0]:
        model += Constant(0.0, 0.0)
    pool = resolve_pool(settings, specified_model, dataset)
    if pool == "none":
        reasons = {
            key_index: check_observation_count(specified_model, len(data.engine_data[1]))
            for key_index, data in dataset.series.items()
        }
        dataset = dataset.exclude_series(
            {key_index: reason for key_index, reason in reasons.items() if reason}
        )
    if settings.is_single_series:
        model = scale_named_priors(model, *dataset.single_series.engine_data, settings.method)
    while True:
        data = [series.engine_data for series in dataset.series.values()]
        problem = PanelProblem(model, data, settings.method)
        try:
            panel_estimator, fits = _fit_problem(problem, specified_model, dataset, settings, pool)
            break
        except FailedSeriesError as error:
            key_indices = list(dataset.series)
            dataset = dataset.exclude_series(
                {key_indices[index]: ZERO_LIKELIHOOD_MESSAGE for index in error.series_indices}
            )
    return FittedCandidate(specified_model, dataset, settings, panel_estimator, fits)


def _fit_problem(
    problem: PanelProblem,
    specified_model: Model,
    dataset: Dataset,
    settings: FitSettings,
    pool: Pool,
) -> tuple[PanelEstimator, list[SeriesFit]]:
    """Estimate every series, with any static coefficients outside the state."""
    factor_groups, groupings = _compute_groupings(problem.original_model, dataset)

    def build_estimator(problem: PanelProblem) -> PanelEstimator:
        options = resolve_options(settings, specified_model, pool, problem)
        return PanelEstimator(problem, options, factor_groups, groupings)

    is_exact = isinstance(
        problem.engine.build_likelihood(), ExactLikelihood
    ) and settings.estimator in ("map", "mle")
    if block := find_static_block(
        problem.original_model, include_fixed_priors=is_exact and settings.is_single_series
    ):
        is_pooled = settings.pool != "none" and len(problem.data) > 1
        return fit_static_effects(problem, block, build_estimator, groupings if is_pooled else None)
    estimator = build_estimator(problem)
    return estimator, estimator.fit_all_series()


def warn_of_failures(result: PanelResult) -> None:
    """Say so if some series could not be fitted."""
    for key, reason in result.failures[:1].items():
        failure_count = len(result.failures)
        message = (
            f"{failure_count} series could not be fitted: see .failures. For {key!r}: {reason}"
        )
        warnings.warn(message, stacklevel=4)


def _compute_groupings(model: Model, dataset: Dataset) -> tuple[list[Array], list[Array]]:
    """Return the series' group codes for each shared factor, and for each pooling level."""
    if dataset.panel is None:
        return [], []
    keys = dataset.panel.keys[list(dataset.series)]
    levels = [compute_group_codes(keys, [name])[1] for name in keys.names]
    return (
        [
            compute_group_codes(keys, shared_leaf.groups)[1]
            for shared_leaf in split_shared(model)[1].values()
        ],
        [codes for codes in levels if 0 < codes.max() < len(codes) / 2],
    )


def _collect_series_fits(
    fitted: FittedCandidate, factor_columns: Any
) -> list[tuple[SeriesFit, Model, SeriesData, int]]:
    """Return each series' estimates, model, data (with any ``factor_columns``) and seed."""
    settings = fitted.settings
    series_entries = []
    specified_model = (
        fitted.panel_estimator.problem.model
        if factor_columns
        else remove_neighbors(fitted.specified_model)
    )
    for index, (key_index, data) in enumerate(fitted.dataset.series.items()):
        if factor_columns:
            data = data.take_rows(data.observed_order)
            X = data.rows.X | {
                get_factor_column(name): values[index] for name, values in factor_columns.items()
            }
            data = replace(data, rows=data.rows._replace(X=X))
        seed = (
            settings.seed
            if settings.is_single_series
            else normalize_seed(create_generator(settings.seed, "series", key_index))
        )
        series_entries.append((fitted.fits[index], specified_model, data, seed))
    return series_entries


def build_fit_result(fitted: FittedCandidate) -> FittedSeries | PanelPosterior:
    """Return the result of `fit`."""
    panel_estimator = fitted.panel_estimator
    options = panel_estimator.options
    points = panel_estimator.build_parameter_points()
    keeps_sites = panel_estimator.problem.has_reusable_sites
    results = [
        FittedSeries(
            fit.model,
            specified_model,
            fit.priors,
            data,
            options.estimator,
            options.method,
            seed,
            fit.converged,
            fit.trace if fitted.settings.is_single_series else None,
            fit.sites if keeps_sites else None,
            series_points,
        )
        for (fit, specified_model, data, seed), series_points in zip(
            _collect_series_fits(fitted, panel_estimator.task.columns), points, strict=True
        )
    ]
    parameter_sets = (
        [([fit.model for fit in results], panel_estimator.factors.estimator.build_models())]
        if panel_estimator.factors
        else []
    )
    return (
        results[0]
        if fitted.settings.is_single_series
        else _build_panel_result(fitted, results, parameter_sets)
    )


def build_sample_result(
    fitted: FittedCandidate, options: SamplerOptions
) -> SampledSeries | PanelPosterior:
    """Return the result of `sample`. Population distributions are fixed at their estimates."""
    panel_estimator = fitted.panel_estimator
    settings = fitted.settings
    models = [fit.model for fit in fitted.fits]
    factors = panel_estimator.factors
    factor_columns = factors and factors.compute_columns(
        models, panel_estimator.estimates, settings.seed, use_draw=True
    )
    series_entries = _collect_series_fits(fitted, factor_columns)
    problems = [
        SeriesProblem.from_model(fit.priors, *data.engine_data)
        for fit, _, data, _ in series_entries
    ]
    if settings.pool == "complete" and panel_estimator.pooling:
        draws = [
            sample_parameters(
                (problems, series_entries[0][3]), options, panel_estimator.pooling.typical_posterior
            )
        ] * len(series_entries)
    else:
        jobs = [
            ([problem], seed) for problem, (*_, seed) in zip(problems, series_entries, strict=True)
        ]
        options = (
            options if settings.is_single_series else options._replace(workers=1, progress=False)
        )
        with panel_estimator.options.create_runner(jobs, 1) as workers:
            draws = workers.map(sample_parameters, [options] * len(jobs))
    results = [
        SampledSeries(
            specified_model, fit.priors, data, options.method, seed, *sampled, options.draws
        )
        for (fit, specified_model, data, seed), sampled in zip(series_entries, draws, strict=True)
    ]
    parameter_sets = []
    if factors:
        factor_estimator = factors.estimator
        factor_system = factors.build_posterior(
            [result.model for result in results], panel_estimator.estimates, 0
        ).factor_system
        points = factor_estimator.sample_points(factor_system, _PARAMETER_SET_COUNT, settings.seed)
        sampled = zip(
            *(
                [bound.model for bound in result.build_bound_models(_PARAMETER_SET_COUNT)]
                for result in results
            ),
            strict=True,
        )
        parameter_sets = [
            (series_models, factor_estimator.build_models(point))
            for series_models, point in zip(sampled, points, strict=False)
        ]
    return (
        results[0]
        if settings.is_single_series
        else _build_panel_result(fitted, results, parameter_sets)
    )


def _build_panel_result(
    fitted: FittedCandidate,
    results: Sequence[FittedSeries | SampledSeries],
    parameter_sets: Sequence[tuple[Sequence[Model], Sequence[Model]]],
) -> PanelPosterior:
    """Combine ``results``. Each of ``parameter_sets`` is (series models, factor models)."""
    specified_model, dataset, settings, panel_estimator, _ = fitted
    factor_series = []
    assert dataset.panel is not None
    factor_posteriors = []
    if factors := panel_estimator.factors:
        factor_posteriors = [
            factors.build_posterior(
                models, panel_estimator.estimates, settings.seed + index, factor_models
            )
            for index, (models, factor_models) in enumerate(parameter_sets)
        ]
        factor_models = zip(
            factors.leaves.items(),
            factors.estimator.build_models(),
            strict=True,
        )
        shared_leaves = {
            name: shared_leaf._replace(model=model) for (name, shared_leaf), model in factor_models
        }
        for result, data in zip(results, dataset.series.values(), strict=True):
            leaves = dict(zip(result.model.names, result.model.leaves, strict=True)) | shared_leaves
            tree = panel_estimator.problem.original_model
            factor_series.append(
                (build_tree_like(tree, [leaves[name] for name in tree.names]), data)
            )
    newcomers = {
        index: find_similar_series(dataset.panel.keys, index, np.array(list(dataset.series)))
        for index, reason in dataset.failures.items()
        if reason == NO_OBSERVATIONS_MESSAGE and settings.cold_start
    }
    return PanelPosterior(
        dataset.panel.keys,
        panel_estimator.options.pool,
        settings.seed,
        specified_model,
        {index: reason for index, reason in dataset.failures.items() if index not in newcomers},
        list(results),
        panel_estimator.pooling.summarize_population() if panel_estimator.pooling else {},
        dataset.panel.is_wide,
        factor_series,
        factor_posteriors,
        dataset.panel.create_policy(),
        uses_copula=len(ParameterSpace(panel_estimator.problem.original_model)) > 0,
        cold_start_series=newcomers,
        mean_effects=panel_estimator.pooling.compute_mean_effects()
        if panel_estimator.pooling
        else {},
        executor=PredictionExecutor(settings.executor),
    )
