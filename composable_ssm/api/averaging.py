"""Model averaging: fitting and weighting the candidates of `Alternatives`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from ..data.covariates import UnusedCovariatesError
from ..data.dataset import Dataset, NoSeriesError, read_dataset, require_model
from ..data.panel import as_panel
from ..data.parse_cache import ParseCache
from ..data.ranges import UnsupportedError
from ..estimation.validation import compute_ensemble_weights
from ..model.alternatives import select_inputs, split_family
from ..model.base import Model
from ..panel.fitted.cores import create_core
from ..panel.options import FitSettings
from ..panel.pooling.short_series import find_short_series
from ..results.panel import PanelResult
from ..results.views import create_view
from .pipeline import FittedCandidate, estimate_candidate, warn_of_failures

# A candidate with less weight than this, relative to the best, barely changes any quantile.
_MIN_RELATIVE_WEIGHT = 0.1
# Two trees whose log weights are within this are assumed to favor the same family.
_MAX_SCORE_DIFFERENCE = 8.0
# The weight of a candidate that is kept only for its inputs. It changes no prediction visibly.
_NEGLIGIBLE_WEIGHT = 1e-12


class Candidate(NamedTuple):
    """A candidate model, with the data validated for it."""

    model: Model
    dataset: Dataset


def read_candidates(
    model: Model, y: Any, t: Any, inputs: Mapping[str, Any], window: Any = None
) -> list[Candidate]:
    """Parse the data, and validate them for each candidate. Drop any that does not support them.

    ``X`` is an error only if no candidate reads it.
    """
    require_model(model)
    read = partial(read_dataset, y=as_panel(y), t=t, window=window, cache=ParseCache())
    candidates = []
    errors = []
    unused_errors = []
    for candidate in model.members:
        # What a general system reads of X is known only once it has seen the data.
        selected = (
            inputs if candidate.has_system else select_inputs(candidate, model.members, inputs)
        )
        try:
            try:
                candidates.append(Candidate(*read(candidate, inputs=selected)))
            except UnusedCovariatesError as error:
                unused_errors.append(error)
                without_X = {name: value for name, value in inputs.items() if name != "X"}
                candidates.append(Candidate(*read(candidate, inputs=without_X)))
        except (UnsupportedError, NoSeriesError) as error:
            errors.append(error)
    if len(unused_errors) == len(model.members):
        raise unused_errors[0]
    if not candidates:
        raise errors[0]
    return candidates


def _predict_candidate_scores(model: Model, scores: Mapping[Model, Array]) -> Array | None:
    """Predict the per-series scores of ``model``, assuming additive tree and family effects.

    Returns None if the required combinations have not been fitted. A score is inf where the
    prediction is unreliable.
    """
    tree, family = split_family(model)
    scores_by_pair = {split_family(m): s for m, s in scores.items()}
    for (other_tree, other_family), reference_scores in scores_by_pair.items():
        if (tree, other_family) in scores_by_pair and (other_tree, family) in scores_by_pair:
            with np.errstate(invalid="ignore"):
                predicted = (
                    scores_by_pair[tree, other_family]
                    + scores_by_pair[other_tree, family]
                    - reference_scores
                )
                # A tree with a very different score does not predict the best family for this one.
                is_comparable = (
                    np.abs(scores_by_pair[tree, other_family] - reference_scores)
                    < _MAX_SCORE_DIFFERENCE
                )
            return np.where(np.isfinite(predicted) & is_comparable, predicted, np.inf)
    return None


def _pool_short_series_weights(
    weights: Array, is_fitted: Array, fitted: Sequence[FittedCandidate]
) -> Array:
    """Give short series the other series' mean weights, since their own scores are noise.

    ``weights`` and ``is_fitted`` are (series, candidates).
    """
    row_counts = np.zeros(len(weights), int)
    for candidate in fitted:
        for index, data in candidate.dataset.series.items():
            row_counts[index] = len(data.observed[1])
    is_short = find_short_series(row_counts)
    pooled = weights[~is_short].mean(axis=0) * is_fitted
    totals = pooled.sum(axis=1, keepdims=True)
    return np.divide(pooled, totals, out=weights.copy(), where=is_short[:, None] & (totals > 0))


def _retain_covariate_candidate(
    weights: Array, scores: Array, fitted: Sequence[FittedCandidate]
) -> Array:
    """Keep each series' best candidate that reads ``X``, so that X= is valid at any weights."""
    reads_X = np.array([bool(candidate.specified_model.columns_read) for candidate in fitted])
    scores = np.where(reads_X, scores, -np.inf)
    indices = np.flatnonzero(np.isfinite(scores).any(axis=1) & ~weights[:, reads_X].any(axis=1))
    weights = weights.copy()
    weights[indices] *= 1 - _NEGLIGIBLE_WEIGHT
    weights[indices, scores[indices].argmax(axis=1)] = _NEGLIGIBLE_WEIGHT
    return weights


def _fit_candidates(
    candidates: Sequence[Candidate], settings: FitSettings
) -> tuple[list[FittedCandidate], Array]:
    """Fit the candidates not predicted to lose; return those with weight, and the weights.

    The weights have shape (series, retained candidates).
    """
    scores: dict[Model, Array] = {}
    fitted = list[FittedCandidate]()
    errors = []
    for model, dataset in candidates:
        expected = _predict_candidate_scores(model, scores)
        if expected is not None:
            is_dominated = expected < np.max([*scores.values()], axis=0) + np.log(
                _MIN_RELATIVE_WEIGHT
            )
            if is_dominated.mean() > 0.9:
                continue
        try:
            fitted.append(estimate_candidate(model, dataset, settings._replace(is_ensemble=True)))
        except NoSeriesError as error:
            errors.append(error)
            continue
        scores[model] = np.full(len(dataset.series) + len(dataset.failures), -np.inf)
        # For each series, any successful fit outranks a failed one, whatever its score.
        scores[model][list(fitted[-1].dataset.series)] = np.fmax(
            fitted[-1].panel_estimator.compute_scores(), -1e200
        )
    if not fitted:
        raise errors[0]
    score_matrix = np.column_stack([*scores.values()])
    weights = np.where(
        np.isinf(score_matrix), 0.0, compute_ensemble_weights(score_matrix, _MIN_RELATIVE_WEIGHT)
    )
    is_fitted = np.isfinite(score_matrix)
    weights = _pool_short_series_weights(weights, is_fitted, fitted)
    weights = _retain_covariate_candidate(weights, score_matrix, fitted)
    retained = np.flatnonzero(weights.any(axis=0))
    return [fitted[index] for index in retained], weights[:, retained]


def fit_ensemble(
    candidates: Sequence[Candidate],
    settings: FitSettings,
    build_result: Callable[[FittedCandidate], Any],
) -> Any:
    """Fit ``candidates`` and return their average. ``build_result`` wraps each one's estimates."""
    if len(candidates) == 1:
        result = create_view(build_result(estimate_candidate(*candidates[0], settings)))
    else:
        fitted, weights = _fit_candidates(candidates, settings)
        posteriors = [build_result(estimates) for estimates in fitted]
        result = create_view(
            create_core(posteriors, weights[0] if candidates[0].dataset.panel is None else weights)
        )
    if isinstance(result, PanelResult):
        warn_of_failures(result)
    return result
