"""The most recent window of a panel, from which a stream imputes its missing sensors."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..data.times import Clock
from ..inference.predictive.predictor import Predictor
from ..panel.imputation.grid import RegularGrid
from ..panel.imputation.imputed_posterior import ImputedMoments, attach_imputation
from ..panel.imputation.imputer import FittedImputer, PanelImputer

# Nodes retained (a few times the maximum lag), and nodes imputed beyond the last one.
_WINDOW_NODES = 160
_FORECAST_NODES = 24
_MAX_RETAINED_NODES = 20 * _WINDOW_NODES


def _truncate_grid(grid: RegularGrid, imputed: Sequence[ImputedMoments]) -> RegularGrid:
    """Return the last nodes of ``grid``; the first is imputed to summarize earlier data."""
    values = grid.values[-_WINDOW_NODES:].copy()
    values[0] = [moments.mean[-len(values)] for moments in imputed]
    return RegularGrid(grid.timestamps[-len(values)], grid.step, values)


class ImputerWindow(NamedTuple):
    """A fitted imputer with the most recent nodes of its grid."""

    imputer: FittedImputer
    grid: RegularGrid

    @classmethod
    def from_imputer(cls, imputer: PanelImputer) -> ImputerWindow:
        """Keep the fitted parameters and the most recent nodes of ``imputer``."""
        return cls(
            imputer.fitted_imputer, _truncate_grid(imputer.masked_grid, imputer.imputed_moments)
        )

    def _impute_grid(self, grid: RegularGrid, clock: Clock) -> list[ImputedMoments]:
        local_time = clock.to_local_times(clock.to_times(grid.timestamps))
        return self.imputer.impute_grid(grid, local_time, np.random.default_rng(0))

    def append_observations(self, rows: TimePoints, y: Array, clock: Clock) -> ImputerWindow:
        """Return the window with ``y`` added; ``rows.series_index`` holds the series indices."""
        start, step, old_values = self.grid
        nodes = self.grid.find_nearest_nodes(rows.timestamps)
        # After a very long interruption, earlier values are uninformative.
        dropped_count = max(nodes.max(initial=0) - _MAX_RETAINED_NODES, 0)
        values = np.full(
            (max(nodes.max(initial=0) + 1, len(old_values)) - dropped_count, old_values.shape[1]),
            np.nan,
        )
        values[: len(old_values[dropped_count:])] = old_values[dropped_count:]
        is_retained = (nodes >= dropped_count) & ~np.isnan(y)
        values[nodes[is_retained] - dropped_count, rows.get_series_indices()[is_retained]] = y[
            is_retained
        ]
        grid = RegularGrid(start + step * dropped_count, step, values)
        if len(values) > 2 * _WINDOW_NODES:
            grid = _truncate_grid(grid, self._impute_grid(grid, clock))
        return self._replace(grid=grid)

    def attach_to_predictors(
        self, predictors: Sequence[Predictor], clock: Clock
    ) -> list[Predictor]:
        """Add short-range imputation to the predictors of series missing at the last node."""
        values = self.grid.values
        grid = self.grid._replace(
            values=np.pad(values, ((0, _FORECAST_NODES), (0, 0)), constant_values=np.nan)
        )

        get_imputed = cache(lambda: self._impute_grid(grid, clock))

        def get_moments(series_index: int) -> ImputedMoments:
            return get_imputed()[series_index]

        return [
            attach_imputation(predictor, partial(get_moments, i), grid.timestamps[-1])
            if is_missing
            else predictor
            for i, (predictor, is_missing) in enumerate(
                zip(predictors, np.isnan(values[-1]), strict=True)
            )
        ]
