"""Updating a fitted panel with later rows, revised rows and new keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...data.covariates import Continuation
from ...data.imputed_rows import merge_series
from ...data.missing_data import PanelDataPolicy
from ...data.panel import Panel
from ...data.panel_reader import NO_OBSERVATIONS_MESSAGE, read_panel_series
from ...data.series import SeriesData, align_optional_inputs
from ...model.alternatives import select_inputs
from ...model.base import Model
from ...model.components.shared import split_shared
from ..new_series import find_similar_series
from ..options import EstimatorOptions
from ..update import update_panel
from ..warm_start import WarmStart
from .ensemble import Ensemble
from .fitted_series import FittedSeries
from .panel import PanelPosterior
from .panel_core import PanelCore


def _merge_keys(old: pd.Index, new: pd.Index) -> pd.Index:
    """Return ``old`` followed by the keys of ``new`` that it lacks."""
    if list(new.names) != list(old.names):
        raise ValueError(f"The new rows' keys are {list(new.names)}. Make them {list(old.names)}.")
    return old.append(new[~new.isin(old)]) if not new.isin(old).all() else old


def _merge_series_data(
    candidate: PanelPosterior, new: Panel, keys: pd.Index, inputs: Mapping[str, Any]
) -> tuple[dict[int, SeriesData], dict[int, str]]:
    """Return the merged data and the errors for rejected new rows, both by index in ``keys``."""
    series = {key_index: posterior.data for key_index, posterior in candidate.series.items()}
    model = candidate.specified_model
    key_indices = keys.get_indexer(new.keys).tolist()
    continuations = {
        index: Continuation(series[key_index].history)
        for index, key_index in enumerate(key_indices)
        if key_index in series and model.columns_read
    }
    new_series, failures = read_panel_series(new, model, inputs, continuations)
    for index, data in new_series.items():
        old = series.get(key_indices[index])
        series[key_indices[index]] = data if old is None else merge_series(model, old, data)
    series = align_optional_inputs(series)
    rejected = {
        key_indices[index]: reason
        for index, reason in failures.items()
        if reason != NO_OBSERVATIONS_MESSAGE
    }
    return dict(sorted(series.items())), rejected


def _compute_updated_fields(
    candidate: PanelPosterior, keys: pd.Index, series: Mapping[int, SeriesData], *, refit: bool
) -> dict[str, Any]:
    """Return the fields of ``candidate`` that change with the data ``series``."""
    if not all(isinstance(state, FittedSeries) for state in candidate.conditional_fits):
        raise ValueError("A sampled panel cannot be updated. Sample it again, or update a fit.")
    fits_by_key: dict[int, Any] = dict(
        zip(candidate.fitted_indices.tolist(), candidate.conditional_fits, strict=True)
    )
    models_by_key: dict[int, Model] = dict(
        zip(fits_by_key, (m[0] for m in candidate.factor_series), strict=False)
    )
    fitted = {
        key_index: WarmStart(
            fit.specified_model,
            fit.priors,
            fit.model,
            fit.points,
            *series[key_index].engine_data,
            refit,
        )
        for key_index, fit in fits_by_key.items()
    }
    first_fit = next(iter(fits_by_key.values()))
    warm_starts, template_indices, factor_posterior = update_panel(
        candidate.specified_model,
        keys,
        fitted,
        series,
        next(iter(candidate.factor_posteriors), None),
        EstimatorOptions(first_fit.estimator, first_fit.method),
        is_pooled=bool(candidate.population),
    )

    conditional_fits = []
    factor_series = []
    for state, template_index, data in zip(
        warm_starts, template_indices, series.values(), strict=True
    ):
        if factor_posterior:
            tree = models_by_key[template_index]
            series_leaves = state.model.leaves
            leaves = (
                dict(zip(state.model.names, series_leaves, strict=True)) | split_shared(tree)[1]
            )
            factor_series.append((tree.replace_leaves(leaves[name] for name in tree.names), data))
            data = replace(data.take_rows(data.observed_order), rows=state.rows)
        changes = {"data": data, "sites": state.sites, "points": state.points}
        conditional_fits.append(
            replace(fits_by_key[template_index], model=state.model, priors=state.priors, **changes)
        )
    return {
        "conditional_fits": conditional_fits,
        "factor_series": factor_series,
        "factor_posteriors": [factor_posterior] if factor_posterior else [],
    }


def update_panel_core(
    core: PanelCore, new: Panel, inputs: Mapping[str, Any], *, refit: bool
) -> PanelCore:
    """Return a core that also has the rows of ``new``. See `PanelResult.update`."""
    frequency = core.longest_series.get_metadata().frequency
    new = core.metadata.apply_policy(new, core.time_range[1], frequency)
    keys = _merge_keys(core.best.keys, new.keys)
    policy = new.extend_policy(core.get_complete_policy(), keys)
    models = core.specified_models
    candidate_data = [
        _merge_series_data(
            candidate, new, keys, select_inputs(candidate.specified_model, models, inputs)
        )
        for candidate in core.ensemble.candidates
    ]
    return _update_candidates(core, keys, candidate_data, policy, refit=refit)


def _update_candidates(
    core: PanelCore,
    keys: pd.Index,
    candidate_data: Sequence[tuple[Mapping[int, SeriesData], Mapping[int, str]]],
    policy: PanelDataPolicy,
    *,
    refit: bool,
) -> PanelCore:
    """Update each candidate; give it weight 0 for series whose new rows it rejected."""
    weights = np.tile(core.mean_weights, (len(keys), 1))
    fitted_indices = core.metadata.fitted_indices
    weights[fitted_indices] = core.ensemble.weights[fitted_indices]
    for column, (series, rejected) in zip(weights.T, candidate_data, strict=True):
        column[
            [key_index not in series or key_index in rejected for key_index in range(len(keys))]
        ] = 0.0
    for key_index, reason in (item for _, rejected in candidate_data for item in rejected.items()):
        if not weights[key_index].any():
            raise ValueError(f"Nothing was updated. For {keys[key_index]!r}: {reason}")
    observed_indices = {index for series, _ in candidate_data for index in series}
    cold_start_indices = {
        *core.best.cold_start_series,
        *range(len(core.best.keys), len(keys)),
    } - observed_indices
    candidates = []
    for candidate, (series, _) in zip(core.ensemble.candidates, candidate_data, strict=True):
        failed_indices = set(range(len(keys))) - series.keys() - cold_start_indices
        candidates.append(
            replace(
                candidate,
                keys=keys,
                failure_reasons={
                    index: candidate.failure_reasons.get(index, "It cannot be read.")
                    for index in sorted(failed_indices)
                },
                policy=policy,
                cold_start_series={
                    index: find_similar_series(keys, index, np.array(list(series)))
                    for index in sorted(cold_start_indices)
                },
                **_compute_updated_fields(candidate, keys, series, refit=refit),
            )
        )
    return PanelCore(Ensemble.from_weights(candidates, weights))
