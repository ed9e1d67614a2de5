"""Backtest scores: forecasts compared with the actual observations."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from .._types import Array
from ..data.backtest_origins import ForecastWindow
from ..data.dataset import Dataset
from ..data.series import SeriesData
from ..data.time_points import TimePoints
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.series_core import SeriesCore
from .tables import Quantiles, build_prediction_table, build_quantile_levels
from .totals import TotalGroups, build_totals_table

# Number of draws for a CRPS that has no closed form.
_CRPS_DRAW_COUNT = 2000
# Gauss-Legendre quantile levels for integrating the pinball loss into the CRPS, and the maximum
# number of rows for which those quantiles are solved.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)
_QUANTILES = (_NODES + 1) / 2
_MAX_QUADRATURE_ROWS = 200
# The seasonal period in days, by the range of the time step in days.
_SEASON_DAYS_BY_STEP = {(0, 0.51): 1.0, (0.9, 1.1): 7.0, (6.5, 7.5): 364.0, (27, 93): 365.25}
_SCORE_COLUMNS = {
    "mae": "absolute_error",
    "rmse": "squared_error",
    "crps": "crps",
    "coverage": "covered",
}


class Backtest(pd.DataFrame):
    """A row for each origin and time: ``y``, the columns of a prediction, and its scores.

    ``horizon`` counts the times from the origin. The scores are ``absolute_error`` (of the median),
    ``squared_error`` (of the mean), ``crps`` and ``covered`` (whether the interval contains ``y``).
    """

    def scores(self, by: Any = None) -> Any:
        """Return the MAE, RMSE, CRPS and coverage: overall, or grouped as in ``by="horizon"``.

        For totals there is a row for each level, with ``bias`` (the mean error as a fraction of the
        mean absolute observation), ``wape`` (the MAE as such a fraction) and ``mase`` (the MAE over
        the in-sample MAE of the seasonal naive forecast). The ``baseline_`` columns score that
        naive forecast.
        """
        by = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        frame = pd.DataFrame({name: self[column] for name, column in _SCORE_COLUMNS.items()})
        if "baseline" not in self:
            means = (
                frame.assign(horizon=self["horizon"]).groupby(by)[list(_SCORE_COLUMNS)]
                if by
                else frame
            ).mean()
            means["rmse"] **= 0.5
            return means
        y = self["y"]
        scale = self["scale"].where(self["scale"] > 0)
        frame = frame.assign(bias=self["mean"] - y, mase=frame["mae"] / scale, size=y.abs())
        baseline_errors = (self["baseline"] - y).abs()
        frame = frame.assign(baseline_mae=baseline_errors, baseline_bias=self["baseline"] - y)
        frame = frame.assign(baseline_mase=baseline_errors / scale, horizon=self["horizon"])
        means = frame.groupby(list(dict.fromkeys(["level", *by])), sort=False).mean()
        for prefix in ("", "baseline_"):
            means[f"{prefix}bias"] /= means["size"]
            means[f"{prefix}wape"] = means[f"{prefix}mae"] / means["size"]
        means["rmse"] **= 0.5
        score_names = ["bias", "wape", "mase", *_SCORE_COLUMNS]
        return means[[*score_names, *(f"baseline_{name}" for name in score_names[:4])]]


def compute_sample_crps(draws: Array, y: Array) -> Array:
    """Return E|draw - y| - E|draw - draw'| / 2 for each row of draws."""
    draw_count = draws.shape[1]
    weights = (2 * np.arange(draw_count) + 1 - draw_count) / (draw_count * (draw_count - 1))
    error = np.sort(draws, axis=1) - y[:, None]
    return np.abs(error).mean(axis=1) - error @ weights


def _compute_quantile_crps(frame: pd.DataFrame, y: Array) -> Array:
    """Return the CRPS as twice the integrated pinball loss of ``frame``'s extra quantiles."""
    errors = y[:, None] - frame.iloc[:, 5 : 5 + len(_QUANTILES)].to_numpy()
    return np.maximum(_QUANTILES * errors, (_QUANTILES - 1) * errors) @ _WEIGHTS


def score_forecast(
    series: SeriesCore, times: pd.Index, rows: TimePoints, y: Array, level: float
) -> pd.DataFrame:
    """Predict the held-out observations ``y``, and return the predictions with their scores."""

    def predict(quantiles: Quantiles = None) -> pd.DataFrame:
        quantile_levels = build_quantile_levels(level, quantiles)
        statistics = series.predict(rows, "observation", quantile_levels)
        return build_prediction_table(statistics, times, quantile_levels)

    frame = predict()
    predictor = series.predictor
    if (
        predictor.component_count == 1
        and series.model.family.select_output(series.output or 0).is_normal
    ):
        sd = np.maximum(frame["sd"].to_numpy(), 1e-300)
        error = y - frame["mean"].to_numpy()
        z_score = np.clip(error / sd, -40, 40)
        density = np.exp(-(z_score**2) / 2) * math.sqrt(2 / math.pi)
        crps = error * special.erf(z_score / math.sqrt(2)) + sd * (density - 1 / math.sqrt(math.pi))
    elif (
        all(posterior.bound.model.family.is_kalman_exact for posterior in predictor.posteriors)
        and len(y) <= _MAX_QUADRATURE_ROWS
    ):
        crps = _compute_quantile_crps(predict(_QUANTILES), y)
    else:
        crps = compute_sample_crps(
            predictor.draw_paths(
                rows, _CRPS_DRAW_COUNT, "observation", series.create_rng("paths"), series.output
            ),
            y,
        )
    return _add_score_columns(
        frame, y, crps, np.unique(rows.timestamps, return_inverse=True)[1] + 1
    )


def score_zeros(times: pd.Index, rows: TimePoints, y: Array, level: float) -> pd.DataFrame:
    """Score the forecast of a series that has ended, as `score_forecast` does."""
    frame = pd.DataFrame(0.0, times, build_quantile_levels(level).columns)
    return _add_score_columns(
        frame, y, np.abs(y), np.unique(rows.timestamps, return_inverse=True)[1] + 1
    )


def _add_score_columns(frame: pd.DataFrame, y: Array, crps: Array, horizon: Array) -> pd.DataFrame:
    frame.insert(0, "y", y)
    return frame.assign(
        absolute_error=np.abs(y - frame["median"].to_numpy()),
        squared_error=(y - frame["mean"].to_numpy()) ** 2,
        crps=crps,
        covered=(frame["lower"].to_numpy() <= y) & (y <= frame["upper"].to_numpy()),
        horizon=horizon,
    )


def _infer_season_length(timestamps: Array, data: SeriesData) -> int:
    """Return the period of the seasonal naive forecast in steps, or 1 if there is none."""
    step = np.mean(np.diff(timestamps)) / data.clock.unit if data.clock.in_days else -1.0
    days = next(
        (days for (low, high), days in _SEASON_DAYS_BY_STEP.items() if low < step < high), step
    )
    length = round(days / step)
    return length if 0 < length < len(timestamps) else 1


def score_totals(
    core: PanelCore, dataset: Dataset, window: ForecastWindow, by: Any, level: float
) -> pd.DataFrame:
    """Score the totals in ``window``, except at times when an active series is unobserved."""
    assert dataset.panel is not None
    actual_indices = dataset.panel.keys.get_indexer(
        core.best.keys[core.metadata.predictable_indices]
    ).tolist()
    for index in set(actual_indices) & dataset.failures.keys():
        reason = dataset.failures[index]
        raise ValueError(f"Totals cannot be scored. For {dataset.panel.keys[index]!r}: {reason}")
    series_data = [dataset.series[index] for index in actual_indices]
    end_timestamps = dataset.panel.create_policy().get_ends(actual_indices)
    timestamps = np.unique(np.concatenate([data.observed[0].timestamps for data in series_data]))
    history_length = int(np.sum(timestamps <= window.start))
    timestamps = timestamps[timestamps <= window.end]
    values = np.full((len(series_data), len(timestamps)), np.nan)
    queries = {}
    index = core.metadata.clock.to_times(timestamps[history_length:])
    for i, (row, data) in enumerate(zip(values, series_data, strict=True)):
        rows, y = data.observed
        row[(timestamps < rows.timestamps[0]) | (timestamps > end_timestamps.get(i, np.inf))] = 0.0
        row[np.searchsorted(timestamps, rows.timestamps[rows.timestamps <= window.end])] = y[
            rows.timestamps <= window.end
        ]
        nearest_rows = rows.take_rows(
            np.searchsorted(rows.timestamps, timestamps[history_length:]).clip(0, len(y) - 1)
        )
        queries[i] = nearest_rows._replace(
            timestamps=timestamps[history_length:],
            local_times=core.metadata.clock.to_local_times(index),
        )
    by = by if any(isinstance(level, list | tuple) for level in by) else [by]
    totals = TotalGroups.from_keys(core.best.keys, by)
    sums = np.zeros((totals.total_count, len(timestamps)))
    for groups in totals.groups[:, core.metadata.predictable_indices]:
        np.add.at(sums, groups, values)

    frame = build_totals_table(
        core.metadata,
        core.joint_predictor,
        index,
        queries,
        by,
        build_quantile_levels(level, _QUANTILES),
        "observation",
        core.best.seed,
    )
    y = sums[:, history_length:].ravel()
    crps = _compute_quantile_crps(frame, y)
    steps = np.arange(len(index))
    season_length = _infer_season_length(timestamps[:history_length], series_data[0])
    frame = _add_score_columns(frame.iloc[:, :5], y, crps, np.tile(steps + 1, totals.total_count))
    history = pd.DataFrame(sums[:, :history_length].T)
    frame["baseline"] = (
        history.ffill().to_numpy()[history_length - season_length + steps % season_length].T.ravel()
    )
    frame["scale"] = history.diff(season_length).abs().mean().to_numpy().repeat(len(steps))
    return frame.dropna(subset=["y", "mean"])
