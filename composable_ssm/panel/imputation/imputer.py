"""Fault detection and VAR imputation for the series of a panel."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._random import create_generator
from ..._types import Array
from .autoregression import Autoregression
from .base import Fault
from .faults import FaultEpisode, detect_faults, has_fault_candidate
from .grid import NeighborGroup, RegularGrid, group_correlated_series, interpolate_missing
from .imputed_posterior import ImputedMoments

# Lags that every autoregression has, and the longest of any.
_BASE_LAGS = (1, 2, 3, 4, 6, 12)
_MAX_LAG = 50
# A season needs this many cycles in the data, and gets at most this many harmonics.
_MIN_CYCLES = 4
_MAX_HARMONICS = 12
# Mask only faults with a p-value below this; the others are too often real events.
_MASKING_P_VALUE = 1e-15
# Masking a fault below this fraction of the sensor's sd costs more accuracy than it gains.
_MIN_MASKED_SIZE = 0.25
# Standardized values are clipped to this for the preliminary imputation.
_CLIP_THRESHOLD = 8.0
# The depth, in steps, at which the sd inflation is complete; the number of groups that calibrate
# it.
_LONG_INTERVAL_DEPTH = 12
_CALIBRATION_GROUP_COUNT = 3
# Minimum grid length to fit a VAR.
MIN_NODES = 40


class FittedImputer(NamedTuple):
    """The fitted standardization, seasonal frequencies, groups and VARs, without the data."""

    center: Array
    scale: Array
    frequencies: Array  # seasonal, in cycles per unit of local time
    groups: list[NeighborGroup]
    models: list[Autoregression]
    sd_inflation: float = 1.0  # applied inside long missing intervals

    def impute_grid(
        self, grid: RegularGrid, local_time: Array, rng: np.random.Generator
    ) -> list[ImputedMoments]:
        """Return the imputed moments of each series of ``grid``, in the data's units."""
        values = (grid.values - self.center) / self.scale
        basis = _build_fourier_basis(local_time, self.frequencies)
        mean, variance = np.zeros((2, *values.shape))
        for (series_indices, is_target, _), model in zip(self.groups, self.models, strict=True):
            moments = model.impute_moments(values[:, series_indices], basis, rng)
            mean[:, series_indices[is_target]], variance[:, series_indices[is_target]] = (
                m[:, is_target] for m in moments
            )
        variance *= 1 + (self.sd_inflation**2 - 1) * _compute_missing_depth(np.isnan(values))
        moments = (self.center + self.scale * mean).T, (self.scale**2 * variance).T
        return [ImputedMoments(grid.start, grid.step, *pair) for pair in zip(*moments, strict=True)]


def _compute_missing_depth(missing: Array) -> Array:
    """Return each node's distance from an observation, scaled and clipped to [0, 1]."""
    nodes = np.arange(len(missing))[:, None]
    since = nodes - np.maximum.accumulate(np.where(missing, -np.inf, nodes))
    until = np.minimum.accumulate(np.where(missing, np.inf, nodes)[::-1])[::-1] - nodes
    return np.clip((np.minimum(since, until) - 1) / _LONG_INTERVAL_DEPTH, 0.0, 1.0)


def _build_fourier_basis(local_time: Array, frequencies: Array) -> Array:
    angles = 2 * np.pi * np.outer(local_time, frequencies)
    return np.column_stack([np.ones(len(local_time)), np.cos(angles), np.sin(angles)])


def _fill_missing_values(values: Array, basis: Array, rng: np.random.Generator) -> Array:
    """Return standardized ``values`` with a preliminary imputation, from a VAR with few lags."""
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    # Clip error codes such as -999, which would dominate the imputation.
    clipped = values.clip(-_CLIP_THRESHOLD, _CLIP_THRESHOLD)
    model = Autoregression.from_values(clipped, basis, _BASE_LAGS[:2], rng)
    return np.where(is_missing, model.sample_missing(clipped, basis, 1, rng)[0], values)


class PanelImputer:
    """The `Imputer` of `Neighbours`: a VAR for each group of correlated series, on one grid.

    ``series`` has each series' (timestamps, values). ``periods`` are in multiples of ``unit``.
    """

    def __init__(
        self,
        series: Sequence[tuple[Array, Array]],
        periods: Sequence[float],
        unit: float,
        to_local_time: Callable[[Array], Array],
        seed: int,
    ) -> None:
        self.grid = RegularGrid.from_series(series)
        self.seed = seed
        self.local_time = to_local_time(self.grid.timestamps)
        node_count = len(self.grid.values)
        steps = {p: p * unit / self.grid.step for p in periods}
        self.steps_per_period = {
            period: n for period, n in steps.items() if 2 < n <= node_count / _MIN_CYCLES
        }

    @property
    def has_enough_data(self) -> bool:
        """Whether the grid is long enough to fit a VAR."""
        return len(self.grid.values) >= MIN_NODES

    @property
    def last_timestamp(self) -> float:
        """The time of the grid's last node."""
        return float(self.grid.timestamps[-1])

    def has_missing_values(self, series_index: int) -> bool:
        """Return whether a series lacks a value at any node."""
        return bool(np.isnan(self.grid.values[:, series_index]).any())

    @cached_property
    def _base_imputer(self) -> FittedImputer:
        """The standardization, frequencies and groups, with no VARs fitted yet."""
        values = self.grid.values
        low, center, high = np.nanquantile(values, [0.05, 0.5, 0.95], axis=0)
        scale = np.where(high > low, (high - low) / 3.3, np.nanstd(values, axis=0))
        scale[scale == 0] = 1.0
        harmonics = [
            np.arange(1, min(n / 2, _MAX_HARMONICS + 1)) / p
            for p, n in self.steps_per_period.items()
        ]
        frequencies = np.unique(np.concatenate([[], *harmonics]).round(9))
        basis = _build_fourier_basis(self.local_time, frequencies)
        standardized = (values - center) / scale
        seasonal_mean = basis @ np.linalg.lstsq(basis, interpolate_missing(standardized))[0]
        return FittedImputer(
            center, scale, frequencies, group_correlated_series(standardized - seasonal_mean), []
        )

    def _select_lags(self, group: NeighborGroup) -> list[int]:
        lags = {*_BASE_LAGS, *(lead + offset for lead in group.leads for offset in (0, 1))}
        for period in map(round, list(self.steps_per_period.values())[:1]):
            lags |= {period - 1, period, period + 1, 2 * period}
        # Each lag adds one coefficient per series, so limit the lags of short records.
        node_count = len(self.grid.values)
        usable = sorted(lag for lag in lags if 0 < lag <= min(_MAX_LAG, node_count / 8))
        return usable[: max(node_count // (6 * len(group.series_indices)), 2)]

    def _standardize_values(self, values: Array) -> Array:
        return (values - self._base_imputer.center) / self._base_imputer.scale

    def _fit_imputer(self, values: Array, groups: slice = slice(None)) -> FittedImputer:
        base_imputer = self._base_imputer._replace(groups=self._base_imputer.groups[groups])
        rng = create_generator(self.seed, "network")
        basis = _build_fourier_basis(self.local_time, base_imputer.frequencies)
        values = self._standardize_values(values)
        models = [
            Autoregression.from_values(
                values[:, group.series_indices], basis, self._select_lags(group), rng
            )
            for group in base_imputer.groups
        ]
        return base_imputer._replace(models=models)

    @cached_property
    def faults(self) -> list[FaultEpisode]:
        """Every series' faults, with sizes in its own units."""
        base_imputer = self._base_imputer
        rng = create_generator(self.seed, "faults")
        episodes = []
        basis = _build_fourier_basis(self.local_time, base_imputer.frequencies)
        standardized = self._standardize_values(self.grid.values)
        for series_indices, is_target, _ in base_imputer.groups:
            values = standardized[:, series_indices]
            filled = _fill_missing_values(values, basis, rng)
            targets = np.flatnonzero(is_target).tolist()
            if not any(has_fault_candidate(target, values, filled, basis) for target in targets):
                continue
            for episode in detect_faults(
                self.grid.values[:, series_indices], values, filled, basis
            ):
                if is_target[episode.series_index]:
                    series_index = series_indices[episode.series_index]
                    episodes.append(
                        episode._replace(
                            series_index=series_index,
                            size=episode.size * base_imputer.scale[series_index],
                        )
                    )
        return sorted(episodes)

    def find_faults(self, timestamps: Sequence[Array]) -> list[Fault]:
        """Return the faults that include any of the ``timestamps`` of their series."""
        faults = []
        for series_index, first_node, last_node, kind, size, p_value in self.faults:
            nodes = self.grid.find_nearest_nodes(timestamps[series_index])
            row_indices = np.flatnonzero((first_node <= nodes) & (nodes <= last_node))
            if len(row_indices):
                faults.append(Fault(series_index, row_indices, kind, size, p_value))
        return faults

    def _mask_episodes(self, episodes: Sequence[FaultEpisode]) -> Array:
        values = self.grid.values.copy()
        for series, first, last, *_ in episodes:
            values[first : last + 1, series] = np.nan
        return values

    @cached_property
    def _masked_faults(self) -> list[FaultEpisode]:
        min_sizes = _MIN_MASKED_SIZE * self._base_imputer.scale
        return [
            episode
            for episode in self.faults
            if episode.kind == "stuck"
            or (
                episode.p_value < _MASKING_P_VALUE
                and abs(episode.size) > min_sizes[episode.series_index]
            )
        ]

    @cached_property
    def masked_grid(self) -> RegularGrid:
        """The grid with stuck runs and large, significant faults set to NaN."""
        return self.grid._replace(values=self._mask_episodes(self._masked_faults))

    @cached_property
    def fitted_imputer(self) -> FittedImputer:
        """The imputer fitted to `masked_grid`."""
        return self._fit_imputer(self.masked_grid.values)._replace(
            sd_inflation=self._calibrate_sd_inflation()
        )

    def _calibrate_sd_inflation(self) -> float:
        """Hold out long blocks; return the sd factor (1 to 3) that gives them 80% coverage."""
        values = self.masked_grid.values
        rng = create_generator(self.seed, "trial")
        length = min(6 * _LONG_INTERVAL_DEPTH, len(values) // 8)
        is_held_out = (rng.random((len(values) // length + 1, values.shape[1])) < 0.15).repeat(
            length, 0
        )
        is_held_out = is_held_out[: len(values)] & ~np.isnan(values)
        training_grid = self.masked_grid._replace(values=np.where(is_held_out, np.nan, values))
        # A few groups suffice for calibration.
        imputer = self._fit_imputer(training_grid.values, slice(_CALIBRATION_GROUP_COUNT))
        imputed = imputer.impute_grid(training_grid, self.local_time, rng)
        mean, variance = (
            np.transpose([moments[field_index] for moments in imputed]) for field_index in (2, 3)
        )
        is_scored = is_held_out & (_compute_missing_depth(is_held_out) > 0.5) & (variance > 0)
        scores = np.abs(values - mean)[is_scored] / np.sqrt(variance[is_scored])
        return float(np.clip(np.quantile(scores, 0.8) / 1.28, 1, 3)) if len(scores) else 1.0

    @cached_property
    def imputed_moments(self) -> list[ImputedMoments]:
        """Each series' imputed moments, given `masked_grid`."""
        return self.fitted_imputer.impute_grid(
            self.masked_grid, self.local_time, create_generator(self.seed, "gaps")
        )

    @cached_property
    def repaired_moments(self) -> list[ImputedMoments]:
        """Each series' imputed moments, with every detected fault masked."""
        grid = self.grid._replace(values=self._mask_episodes(self.faults))
        return self.fitted_imputer.impute_grid(
            grid, self.local_time, create_generator(self.seed, "gaps")
        )

    def repair_values(self, series_index: int, timestamps: Array) -> Array:
        """Return a series' repaired means, which are non-negative if its valid values are."""
        mean, _ = self.repaired_moments[series_index].interpolate_moments(timestamps)
        is_non_negative = np.nanmin(self.masked_grid.values[:, series_index]) >= 0
        return mean.clip(0) if is_non_negative else mean

    def impute_series(self, series_index: int) -> ImputedMoments:
        """Return one series' imputed moments, offset to meet even its faulty observations."""
        imputed = self.imputed_moments[series_index]
        observed = self.grid.values[:, series_index]
        missing = np.isnan(observed)
        spikes = [e.first_node for e in self._masked_faults if e[::3] == (series_index, "spike")]
        offsets = observed - imputed.mean
        offsets[spikes] = np.nan
        mean = np.where(
            missing, imputed.mean + interpolate_missing(offsets[:, None])[:, 0], observed
        )
        return imputed._replace(mean=mean, variance=imputed.variance * missing)
