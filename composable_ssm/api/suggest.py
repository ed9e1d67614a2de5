"""The `suggest` function: automatic choice of candidate models."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from .._progress import show_elapsed_time
from .._types import Array
from ..data.dataset import Dataset, read_without_model
from ..data.date_patterns import detect_period_starts
from ..data.observation_inputs import Inputs
from ..data.panel import Panel, as_panel
from ..data.panel_columns import list_candidate_columns
from ..data.time_points import TimePoints
from ..data.times import has_periods
from ..estimation.selection.candidates import (
    build_calendar_effects,
    build_candidates,
    join_alternatives,
)
from ..estimation.selection.covariate_effects import (
    ObservedSeries,
    apply_gate,
    select_covariate_effects,
)
from ..estimation.selection.families import (
    ObservedSupport,
    estimate_noise_exponent,
    get_required_family,
    list_scale_families,
    select_families,
    select_panel_families,
)
from ..estimation.selection.panel_features import PanelFeatures, build_panel_candidates
from ..estimation.selection.series_features import (
    SeriesFeatures,
    estimate_levels_and_errors,
    is_growth_exponential,
)
from ..estimation.validation import count_trailing_constant
from ..model.alternatives import Alternatives
from ..model.base import Model
from ..model.components.calendar_effects import Holidays
from ..model.components.regression import Regression
from ..model.families.base import Family
from ..model.families.bounded import validate_bounds
from ..model.leaf import DataShape
from ..model.optional import mark_optional

# Maximum rows × states² for which a non-Gaussian family is fast enough.
_MAX_APPROXIMATION_WORK = 1e5
# Higher harmonics cost more time than they gain beside the effects of covariates.
_MAX_HARMONICS_WITH_COVARIATES = 35


@show_elapsed_time("Suggesting models")
def suggest(
    y: Any, *, t: Any = None, bounds: Any = None, holidays: Any = None, **inputs: Unpack[Inputs]
) -> Model:
    """Return candidate models for the data, for `fit` to average. The result prints as code.

    No model is fitted. The candidates reflect detected seasonality, recurring special days, jumps,
    bounds and the mean-variance relationship, and in a panel the correlation between series.

    Parameters
    ----------
    y, t, **inputs
        As for `fit`. Every column of ``X`` gets a shrunk effect, with any lags, moving averages
        and curves that the data support. The scale, seasons and jumps are chosen given those.
    bounds : (lower, upper), optional
        The range of the observations, in their own units. Either limit may be None. By default
        the range is inferred from the data, and a later value outside it widens it.
    holidays : text, table or Holidays, optional
        A country such as ``"US"``, or any other first argument of `Holidays`.

    Returns
    -------
    Model
    """
    y = as_panel(y)
    model = _suggest_candidates(y, t, bounds, holidays, inputs)
    if not isinstance(y, Panel) or y.covariate_names is not None or inputs.get("X") is not None:
        return model
    # The table's other columns were tried, and their future values may never be known.
    readers = [mark_optional(member) for member in model.members if member.columns_read]
    if not list_candidate_columns(y, t, inputs):
        return model
    without = _suggest_candidates(y.without_optional_covariates(), t, bounds, holidays, inputs)
    return Alternatives.from_models([*readers, without])


def _suggest_candidates(
    y: Any, t: Any, bounds: Any, holidays: Any, inputs: Mapping[str, Any]
) -> Model:
    placeholder, dataset = read_without_model(y, t, inputs)
    in_days = dataset.longest_series.clock.in_days
    longest_rows = dataset.longest_series.observed[0]
    series = [
        (
            data.observed[0]._replace(local_times=data.clock.to_local_times(data.times)),
            data.observed[1],
        )
        for data in dataset.series.values()
    ]
    censoring_sides = [
        rows.observation_inputs.get("censored", np.zeros(len(values))) for rows, values in series
    ]
    all_values = np.concatenate([values for _, values in series])
    support = ObservedSupport.from_values(
        all_values, np.concatenate(censoring_sides) != 0, validate_bounds(bounds)
    )
    family = get_required_family(support, list(longest_rows.observation_inputs))
    stabilized_series = [
        (rows, _stabilize_variance(rows, values, family)) for rows, values in series
    ]
    features, panel_features = _compute_features(stabilized_series, in_days=in_days)
    holiday_leaf = _build_holidays_leaf(holidays, features)
    period_starts = detect_period_starts(_get_labels(dataset, t)) if in_days else None
    candidate_families = [family] if family else _select_families(series, support, features)

    is_exponential = is_growth_exponential(series[0][0].local_times, series[0][1])
    data_shape = DataShape(time_step=features.time_step, period_starts=period_starts)
    covariates = select_covariate_effects(
        [
            ObservedSeries(*observed, data.history)
            for observed, data in zip(series, dataset.series.values(), strict=True)
        ],
        next((leaf for leaf in placeholder.leaves if isinstance(leaf, Regression)), None),
        holiday_leaf.adapt_to_data(data_shape) if holiday_leaf and in_days else None,
        features,
        [family] if family else list_scale_families(support, is_exponential=is_exponential),
        support,
    )
    if covariates.families:
        features, panel_features = _compute_features(covariates.adjusted, in_days=in_days)
        seasons = [
            season._replace(harmonics=min(season.harmonics, _MAX_HARMONICS_WITH_COVARIATES))
            for season in features.seasons
        ]
        features = features._replace(seasons=seasons)
        if not support.is_small_count:
            candidate_families = covariates.families

    effects = list[Model]([holiday_leaf] if holiday_leaf else [])
    if in_days:
        effects = build_calendar_effects(features, holiday_leaf, period_starts)
    effects += covariates.leaves
    candidates = []
    for candidate_family in candidate_families:
        if panel_features is None or dataset.panel is None:
            model = build_candidates(features, effects, candidate_family)
            if covariates.has_gain and not count_trailing_constant(features.values):
                # The covariates explain so much that a second time model does not repay its cost.
                model = model.members[0]
        else:
            keys = dataset.panel.keys[list(dataset.series)]
            model = build_panel_candidates(panel_features, keys, effects, candidate_family)
        candidates.append(model.with_family(candidate_family))
    model = join_alternatives(candidates)
    return model if covariates.gate is None else apply_gate(model, covariates.gate)


def _compute_features(
    series: Sequence[tuple[TimePoints, Array]], *, in_days: bool
) -> tuple[SeriesFeatures, PanelFeatures | None]:
    """Return the features of one series or of a panel's typical one, and those of the panel."""
    if len(series) == 1:
        return SeriesFeatures.from_series(*series[0], in_days=in_days), None
    panel_features = PanelFeatures.from_series(series, in_days=in_days)
    return panel_features.features, panel_features


def _get_labels(dataset: Dataset, t: Any) -> Any:
    """Return the data's times, as periods if they were given as periods."""
    if dataset.panel is not None:
        return dataset.panel.longest_series_times
    labels = dataset.single_series.original_index if t is None or isinstance(t, str) else t
    return labels if has_periods(labels) else dataset.single_series.index


def _stabilize_variance(rows: TimePoints, values: Array, family: Family | None) -> Array:
    """Return ``values`` on a scale where their noise variance is roughly constant."""
    if family is not None:
        return family.bind_inputs(**rows.observation_inputs).estimate_initial_signal(values)
    return values if values.min() < 0 else np.sqrt(values)


def _build_holidays_leaf(holidays: Any, features: SeriesFeatures) -> Holidays | None:
    if isinstance(holidays, str):
        window_days = int(features.time_step < 2)
        return Holidays(holidays, before=window_days, after=window_days)
    return holidays if isinstance(holidays, Holidays | None) else Holidays(holidays)


def _select_families(
    series: Sequence[tuple[TimePoints, Array]], support: ObservedSupport, features: SeriesFeatures
) -> list[Family]:
    repeated_periods = [
        season.period for season in features.seasons if season.period < features.span / 3
    ]
    period = round(max(repeated_periods, default=0) / features.time_step)
    floor = support.floor or 0.0
    sampled_series = series[:: len(series) // 100 + 1]
    noise_exponent = estimate_noise_exponent(
        [estimate_levels_and_errors(values - floor, period) for _, values in sampled_series]
    )
    if len(series) > 1:
        return select_panel_families(support, noise_exponent[0], [values for _, values in series])
    ((rows, values),) = series
    state_count = 3 + 2 * sum(season.harmonics for season in features.seasons)
    require_exact = len(values) * state_count**2 > _MAX_APPROXIMATION_WORK
    return select_families(
        support,
        noise_exponent,
        is_exponential=is_growth_exponential(rows.local_times, values),
        require_exact=require_exact,
    )
