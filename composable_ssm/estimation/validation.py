"""Rolling-origin forecast scores, and the ensemble weights derived from them."""

import numpy as np
from scipy import special

from .._types import Array
from ..data.time_points import TimePoints
from ..inference.base import Filter
from ..inference.predictive.predictor import make_predictive_mixture
from ..inference.predictive.summary import summarize_mixtures

# Quantile levels of the pinball loss. Unlike a log density, it is comparable across families.
_QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9])
# Number of origins for multistep forecasts, and their maximum horizon in rows.
_ORIGIN_COUNT = 16
_MAX_HORIZON = 48
# Number of most recent observations that are scored, and of earlier ones that warm up the filter.
_MAX_SCORED_ROWS = 700
_MAX_WARMUP_ROWS = 2000
# The oldest scored observation has exp(-this) times the weight of the latest.
_RECENCY_DECAY = 3.0
# Losses are autocorrelated, so n of them have an effective sample size of n^power / unit. With a
# few dozen observations the weights stay nearly equal, which forecasts better than selecting one
# model.
_EVIDENCE_POWER = 0.8
_EVIDENCE_UNIT = 7.0


def count_trailing_constant(y: Array) -> int:
    """Return the length of the final run of equal values if it far exceeds earlier runs, else 0."""
    run_lengths = np.diff(np.flatnonzero(np.r_[True, np.diff(y) != 0, True]))
    return (
        int(run_lengths[-1])
        if len(run_lengths) > 1 and run_lengths[-1] >= max(6, 2 * run_lengths[:-1].max())
        else 0
    )


def compute_predictive_score(initial_filter: Filter, rows: TimePoints, y: Array) -> float:
    """Return an unnormalized log weight, from the losses of one-step and multistep forecasts."""
    output_count = initial_filter.bound.model.output_count
    recent_rows = slice(-(_MAX_SCORED_ROWS + _MAX_WARMUP_ROWS), None)
    if not initial_filter.bound.model.has_system:
        rows = rows.take_rows(recent_rows)
        y = y[recent_rows]
    row_count = len(y)
    first_scored_row = max(row_count // 3, row_count - _MAX_SCORED_ROWS, 2)
    if constant_count := count_trailing_constant(y):  # earlier rows say little about the future
        first_scored_row = max(first_scored_row, row_count - constant_count + constant_count // 3)
    if first_scored_row >= row_count:
        return 0.0
    # Longer series are typically forecast further ahead.
    horizon = min(round(1.3 * row_count**0.5), _MAX_HORIZON)
    origins = np.unique(np.linspace(first_scored_row, row_count - 1, _ORIGIN_COUNT).astype(int))
    multistep_rows = np.concatenate([np.arange(origin, row_count)[:horizon] for origin in origins])
    scored_rows = np.r_[multistep_rows, first_scored_row:row_count]
    with np.errstate(all="ignore"):
        marginals = initial_filter.predict_from_origins(rows, y, origins, horizon)
        rows = rows.take_rows(scored_rows)
        y = y[scored_rows]
    score = 0.0
    is_multistep = np.arange(len(scored_rows)) < len(multistep_rows)
    for output in range(output_count):
        indices = np.flatnonzero(~np.isnan(y) & (rows.output is None or rows.output == output))
        mixture = make_predictive_mixture(
            initial_filter.bound, marginals.take(indices), rows.take_rows(indices), output
        )
        quantiles = summarize_mixtures(
            [mixture],
            mixture.family.resolve_prediction_kind("observation"),
            _QUANTILE_LEVELS.tolist(),
        )
        errors = (mixture.family.clip_to_limits(y[indices]) - quantiles[2:]).T
        # no loss beyond a censoring limit
        if (side := rows.observation_inputs.get("censored")) is not None:
            errors[side[indices, None] * errors < 0] = 0.0
        # Integer quantiles may all have zero loss, so the mean's error breaks ties.
        losses = np.maximum(_QUANTILE_LEVELS * errors, (_QUANTILE_LEVELS - 1) * errors).mean(axis=1)
        losses += 0.01 * np.abs(y[indices] - quantiles[0]) + 1e-300
        recency_weights = np.exp(
            _RECENCY_DECAY * (scored_rows[indices] - row_count) / (row_count - first_scored_row)
        )
        for mask in (is_multistep[indices], ~is_multistep[indices]):
            score -= (
                np.log(np.average(losses[mask], weights=recency_weights[mask]))
                if mask.any()
                else 0.0
            )
    effective_count = (
        (row_count - first_scored_row) ** _EVIDENCE_POWER / _EVIDENCE_UNIT / output_count**0.5
    )
    return float(np.nan_to_num(score * effective_count, nan=-np.inf, neginf=-np.inf))


def compute_ensemble_weights(scores: Array, min_relative_weight: float) -> Array:
    """Return the softmax of ``scores``, pruned below ``min_relative_weight`` × the maximum."""
    weights = special.softmax(np.nan_to_num(scores, nan=-1e300, neginf=-1e300), axis=-1)
    weights[(weights < min_relative_weight * weights.max(axis=-1, keepdims=True))] = 0.0
    return weights / weights.sum(axis=-1, keepdims=True)
