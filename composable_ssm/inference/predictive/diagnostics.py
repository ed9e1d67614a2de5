"""In-sample diagnostics: leave-one-out predictions for outlier detection, and aliased harmonics."""

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...model.base import Model
from ...model.components.regression import Seasonal
from ..base import GaussianMixture
from ..bound_model import BoundModel
from ..engines import Engine
from .cdf import compute_cdf_bounds, compute_two_sided_p_value
from .predictor import make_predictive_mixture

# An observation is a gross outlier below this p-value, which a well-specified series of typical
# length does not reach.
_GROSS_OUTLIER_P_VALUE = 1e-6
# Each round excludes only the worst observation within this many rows, since it may explain the
# others.
_NEIGHBOR_RADIUS = 12
_MAX_ROUNDS = 20
# If more than this fraction of the observations are gross outliers, the model is misspecified.
_MAX_EXCLUDED_FRACTION = 0.25


def predict_leave_one_out(
    engine: Engine, bound: BoundModel, rows: TimePoints, y: Array, alpha: float
) -> GaussianMixture:
    """Return the distribution of each row's signal given the other rows.

    A gross outlier would make its neighbors look like outliers, so such rows are excluded for all
    rows.
    """
    retained_y = y.copy()
    initial_signal = bound.get_family(rows).estimate_initial_signal(y)
    scale = engine.estimate_noise_scale(bound, rows, y)
    outputs = np.zeros(len(y)) if rows.output is None else rows.output
    for _ in range(_MAX_ROUNDS):
        with np.errstate(all="ignore"):
            smoothed = engine.smooth_signal(bound, rows, retained_y)
            mean, variance = smoothed.compute_leave_one_out(smoothed.compute_variances())
            marginals = GaussianMixture.with_equal_weights(mean.T[..., None], variance.T)
            is_gross = np.zeros(len(y), bool)
            marginals = marginals._replace(noise_scale=None if scale is None else scale.T)
            for output in range(bound.model.output_count):
                indices = np.flatnonzero(outputs == output)
                mixture = make_predictive_mixture(
                    bound, marginals.take(indices), rows.take_rows(indices), output
                )
                censoring = rows.take_rows(indices).observation_inputs.get("censored")
                is_gross[indices] = compute_two_sided_p_value(
                    *compute_cdf_bounds([mixture], y[indices], censoring)
                ) < min(alpha, _GROSS_OUTLIER_P_VALUE)
            noise = np.minimum(smoothed.noise, 1e3 * variance)
            residual = (np.abs(initial_signal - mean) / np.sqrt(variance + noise))[0]
        residual = np.where(is_gross & ~np.isnan(retained_y), residual, 0.0)
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(residual, _NEIGHBOR_RADIUS), 2 * _NEIGHBOR_RADIUS + 1
        )
        is_worst = (residual > 0) & (residual == windows.max(axis=1))
        excluded_count = np.isnan(retained_y).sum() - np.isnan(y).sum() + is_worst.sum()
        if not is_worst.any() or excluded_count > _MAX_EXCLUDED_FRACTION * len(y):
            break
        retained_y[is_worst] = np.nan
    return marginals


def find_aliased_harmonics(model: Model, rows: TimePoints) -> list[str]:
    """Return descriptions of the seasonal harmonics that are nearly collinear at ``rows``."""
    times = rows.local_times[-5000:]
    waves = {
        (f"{name} harmonic {k}", leaf.when): np.exp(
            2j * np.pi * k * (times % leaf.period) / leaf.period
        )
        for index, (name, leaf) in enumerate(zip(model.names, model.leaves, strict=True))
        # A second leaf with the same period is identified by its rate of change, so skip it.
        if isinstance(leaf, Seasonal) and not any(map(leaf.has_same_pattern, model.leaves[:index]))
        for k in leaf.orders
    }

    def is_collinear(first: Array, second: Array, threshold: float = 0.98) -> bool:
        return bool(abs(np.dot(first, second)) > threshold * len(times))

    descriptions = []
    for (label, _), wave in waves.items():
        if is_collinear(wave, np.ones(len(times))):
            descriptions.append(f"{label} and the level")
        elif is_collinear(wave, wave, 0.9999):
            descriptions.append(f"the sine and cosine of {label}")
    labels = list(waves)
    wave_matrix = np.array(list(waves.values())).reshape(len(waves), len(times))
    correlation = np.maximum(
        np.abs(wave_matrix @ wave_matrix.T), np.abs(wave_matrix @ wave_matrix.conj().T)
    ) / len(times)
    for first, second in np.argwhere(np.triu(correlation > 0.98, 1)):
        if labels[first][1] == labels[second][1]:
            descriptions.append(f"{labels[first][0]} and {labels[second][0]}")
    return descriptions
