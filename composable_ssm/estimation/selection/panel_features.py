"""Features of a panel, and the candidate models built from them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._types import Array
from ...data.keys import compute_group_codes
from ...data.time_points import TimePoints
from ...model.base import Model
from ...model.components.jumps import Jumps
from ...model.components.neighbours import Neighbours
from ...model.components.processes import OU, Brownian, Trend
from ...model.components.shared import Shared
from ...model.durations import Days
from ...model.families.base import Family
from ...model.tree import sum_leaves
from .candidates import build_candidates, build_seasonal_leaf, has_dense_season
from .seasons import LIKELY_EVIDENCE, Season
from .series_features import SeriesFeatures

# Numbers of series sampled for individual features, and for correlations.
_MAX_ANALYZED_SERIES = 7
_MAX_CORRELATED_SERIES = 400
# Shared terms have a fast exact solution for up to this many distinct times.
_MAX_SHARED_TIMES = 750
# Minimum (series, times) to identify a shared factor apart from the series' own components.
_MIN_SHARED_SHAPE = 4, 24
# A global factor must add this fraction to a total's variance; a group factor needs this
# correlation.
_MIN_TOTAL_VARIANCE_GAIN = 0.5
_MIN_GROUP_CORRELATION = 0.1
# Minimum observation counts to identify a short-term component, and to fit `Neighbours`.
_MIN_ROWS_SHORT_TERM = 100
_MIN_ROWS_IMPUTATION = 300
# Counts have no shared terms, so about a year of weekly rows identifies their short-term leaf.
_MIN_COUNT_ROWS_SHORT_TERM = 52
# Panels this small get the single-series candidates; larger ones get this cap on dense harmonics.
_MAX_SMALL_PANEL_SERIES = 4
_MAX_PANEL_HARMONICS = 6
# Series align if their distinct times are fewer than this multiple of the longest one's length.
_MAX_ALIGNED_TIME_RATIO = 1.5
# The z-score of a significant mean correlation. It is strict because the pairs are dependent.
_MIN_CORRELATION_Z_SCORE = 4
# Group factors cost more than a global one, so they need this multiple of the overall correlation.
_MIN_GROUP_CORRELATION_RATIO = 2.5
# `Jumps` slows the fit of every series, so more than this fraction of the sample must have jumps.
_MIN_JUMP_SERIES_FRACTION = 0.3


class PanelFeatures(NamedTuple):
    """Seasonal and correlation features of a sample of a panel's series."""

    features: SeriesFeatures  # of the series' mean, or of the longest; with the seasons of all
    sampled_features: list[SeriesFeatures]
    table: Array | None  # (times, series), standardized; None unless times align
    series_indices: Array  # the series in the columns of `table`
    series_count: int
    median_length: int  # observations per series

    @classmethod
    def from_series(
        cls, series: Sequence[tuple[TimePoints, Array]], *, in_days: bool
    ) -> PanelFeatures:
        """Compute the features from each series' time points and variance-stabilized values."""
        lengths = np.array([len(values) for _, values in series])
        sizes = [values.std() * len(values) for _, values in series]
        order = np.argsort(sizes, kind="stable")[::-1]
        # Small series are mostly noise, so sample from the larger half.
        larger = order[: max(len(order) // 2, _MAX_ANALYZED_SERIES)]
        sampled_features = [
            SeriesFeatures.from_series(*series[i], in_days=in_days)
            for i in _subsample_evenly(larger, _MAX_ANALYZED_SERIES)
        ]
        features = max(sampled_features, key=lambda series_features: len(series_features.times))
        series_indices = _subsample_evenly(order, _MAX_CORRELATED_SERIES)
        times = np.unique(np.concatenate([series[i][0].local_times for i in series_indices]))
        table = None
        detected_seasons = [
            season for series_features in sampled_features for season in series_features.seasons
        ]
        if len(times) < _MAX_ALIGNED_TIME_RATIO * lengths.max() and len(series_indices) > 1:
            table = np.full((len(times), len(series_indices)), np.nan)
            for column, (rows, values) in zip(
                table.T, (series[i] for i in series_indices), strict=True
            ):
                sd = values.std() or 1.0
                column[np.searchsorted(times, rows.local_times)] = (values - values.mean()) / sd
            rows = TimePoints(times, 1.0, times, {}, {})
            features = SeriesFeatures.from_series(rows, np.nanmean(table, axis=1), in_days=in_days)
            # A season of the mean counts as one detection in every sampled series.
            detected_seasons += features.seasons * len(sampled_features)
            if in_days and _has_annual_deviation(features, table):
                # Monthly or finer data resolve 6 annual harmonics; quarterly data resolve 2.
                detected_seasons += [
                    Season(Days("year"), 6 if features.time_step < 35 else 2, LIKELY_EVIDENCE)
                ] * len(sampled_features)
            # With this many series, a real weekly season would have strong evidence.
            detected_seasons = [
                s
                for s in detected_seasons
                if s.evidence > LIKELY_EVIDENCE
                or s.period != 7
                or len(series_indices) < _MAX_ANALYZED_SERIES
            ]
        features = features._replace(
            seasons=_select_common_seasons(detected_seasons, len(sampled_features) / 3)
        )
        return cls(
            features, sampled_features, table, series_indices, len(series), int(np.median(lengths))
        )

    def compute_group_correlation(self, groups: Array) -> float:
        """Return the mean within-group correlation of differences, or 0 if not significant."""
        assert self.table is not None
        longest = max((season.period for season in self.features.seasons), default=0.0)
        # Difference at the longest period, so that a common season is not counted as correlation.
        lag = round(longest / self.features.time_step)
        lag = lag if 0 < lag < len(self.table) / 3 else 1
        changes = self.table[lag:] - self.table[:-lag]
        # The differences are not centered, so a common drift adds to the correlation.
        changes = np.nan_to_num(changes)
        # The offset avoids 0 / 0 for a constant series.
        changes /= np.linalg.norm(changes, axis=0) + 1e-300
        groups = groups[self.series_indices]
        pairs = np.triu(np.equal.outer(groups, groups), 1)
        mean = float((changes.T @ changes)[pairs].sum() / max(pairs.sum(), 1))
        return (
            mean
            if mean * np.sqrt(pairs.sum() * len(changes) / lag) > _MIN_CORRELATION_Z_SCORE
            else 0.0
        )


def _subsample_evenly(indices: Array, max_count: int) -> Array:
    return indices[np.unique(np.linspace(0, len(indices) - 1, max_count).round().astype(int))]


def _has_annual_deviation(features: SeriesFeatures, table: Array) -> bool:
    """Return whether series spanning one to two years share a large deviation from a line."""
    # In days: one to two years of weekly to quarterly data.
    if not (360 <= features.span < 1.95 * 365 and 6 < features.time_step < 100):
        return False
    line = np.polynomial.Polynomial.fit(features.times, features.values, 1)(features.times)
    # The mean of n independent standardized series has variance 1 / n. Require four times that,
    # and a tenth of one series' variance.
    return bool(np.var(features.values - line) > max(4 / table.shape[1], 0.1))


def _select_common_seasons(
    detected_seasons: Sequence[Season], vote_threshold: float
) -> list[Season]:
    """Return seasons detected over ``vote_threshold`` times, with upper-quartile harmonics."""
    seasons = []
    for period in sorted({season.period for season in detected_seasons}):
        matches = sorted(season[:3] for season in detected_seasons if season.period == period)
        if len(matches) > vote_threshold:
            harmonics = matches[3 * len(matches) // 4][1]
            seasons.append(Season(period, harmonics, max(evidence for *_, evidence in matches)))
    if [season.period for season in seasons[:2]] == [Days("1D"), Days("7D")]:
        # Every seventh weekly harmonic is a daily one, so the weekly season omits those.
        seasons[1] = seasons[1]._replace(without=seasons[0].period)
    return seasons


def _select_shared_factors(panel_features: PanelFeatures, keys: pd.Index) -> list[Model]:
    """Return a global factor, or a per-group one if within-group correlation is far higher."""
    table = panel_features.table
    min_series, min_times = _MIN_SHARED_SHAPE
    if (
        table is None
        or panel_features.series_count < min_series
        or not min_times <= len(table) <= _MAX_SHARED_TIMES
    ):
        return []
    overall = panel_features.compute_group_correlation(np.zeros(panel_features.series_count))
    within = dict[Hashable, float]()
    for name in keys.names:
        groups = compute_group_codes(keys, [name])[1]
        # Require several groups, of `min_series` series on average, and bound groups × times.
        if (
            1
            < groups.max() + 1
            <= min(panel_features.series_count / min_series, 2 * _MAX_SHARED_TIMES / len(table))
        ):
            within[name] = panel_features.compute_group_correlation(groups)
    if within and max(within.values()) > max(
        _MIN_GROUP_CORRELATION_RATIO * overall, _MIN_GROUP_CORRELATION
    ):
        return [Shared(OU(), by=max(within, key=within.__getitem__))]
    return (
        [Shared(Trend() + OU())]
        if overall * panel_features.series_count > _MIN_TOTAL_VARIANCE_GAIN
        else []
    )


def build_panel_candidates(
    panel_features: PanelFeatures, keys: pd.Index, effects: Sequence[Model], family: Family
) -> Model:
    """Return the candidates for a panel. They are few, since each requires a full panel fit."""
    features = panel_features.features
    is_long = panel_features.median_length >= _MIN_ROWS_IMPUTATION
    shared = _select_shared_factors(panel_features, keys) if family.is_kalman_exact else []
    if panel_features.series_count <= _MAX_SMALL_PANEL_SERIES and not shared:
        model = build_candidates(features, effects, family)
    else:
        level: Model = Brownian() if shared or is_long or not family.is_kalman_exact else Trend()
        # For counts, OU prevents a run of zeros from being fitted as a permanent level shift.
        if panel_features.median_length >= (
            _MIN_ROWS_SHORT_TERM if family.is_kalman_exact else _MIN_COUNT_ROWS_SHORT_TERM
        ):
            level += OU()
        seasons = [
            season
            for season in features.seasons
            if season.evidence >= LIKELY_EVIDENCE or family.is_kalman_exact
        ]
        if has_dense_season(features):
            seasons = [
                s._replace(harmonics=min(s.harmonics, _MAX_PANEL_HARMONICS)) for s in seasons
            ]
        model = sum_leaves([level, *map(build_seasonal_leaf, seasons), *effects, *shared])
        if (
            not (shared or is_long)
            and np.mean(
                [series_features.has_jumps() for series_features in panel_features.sampled_features]
            )
            > _MIN_JUMP_SERIES_FRACTION
        ):
            model += Jumps()
    return (
        model + Neighbours()
        if is_long and family.is_kalman_exact and panel_features.series_count > 1
        else model
    )
