"""The model and data of one estimation, divided into batches of series."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..estimation.batch import EstimationTask, SeriesBatch
from ..estimation.executors import BatchRunner, split_into_batches
from ..inference.dispatch import select_engine
from ..inference.engines import SiteEngine
from ..inference.options import Method
from ..model.base import Model
from ..model.components.factor_loading import condition_on_factors, get_factor_column
from ..model.components.shared import split_shared


class PanelProblem:
    """One model and the rows of any number of series.

    ``model`` is ``original_model`` conditional on its shared factors. ``priors`` has each series'
    model with the priors of an earlier fit; by default, priors follow each series' own data.
    """

    def __init__(
        self,
        original_model: Model,
        data: Sequence[tuple[TimePoints, Array]],
        method: Method | None,
        priors: Sequence[Model] = (),
    ) -> None:
        self.original_model = original_model
        self.model = condition_on_factors(original_model)
        self.shared_leaves = split_shared(original_model)[1]
        self.data = data
        self.row_counts = np.array([len(y) for _, y in data])
        # The factors' values are set in each round, so their columns start as zeros.
        columns = list(map(get_factor_column, self.shared_leaves))
        self.conditional_data = [
            (rows._replace(X=rows.X | dict.fromkeys(columns, 0 * y)) if columns else rows, y)
            for rows, y in data
        ]
        self.engine = select_engine(
            method, self.model, censored="censored" in data[0][0].observation_inputs
        )
        self.batch_series_indices = split_into_batches(self.row_counts)
        self.batches = [
            SeriesBatch(
                self.model,
                method,
                [self.conditional_data[index] for index in indices],
                [priors[index] for index in indices] if priors else (),
            )
            for indices in self.batch_series_indices
        ]

    @cached_property
    def is_varying(self) -> Array:
        """A mask of the series that have a scale. A constant continuous series has none."""
        return np.array([self.model.family.discrete or np.ptp(y) > 0 for _, y in self.data])

    @property
    def has_reusable_sites(self) -> bool:
        """Whether the states' posterior follows from sites that are expensive to compute again."""
        return isinstance(self.engine, SiteEngine)

    def supports_whittle(self) -> bool:
        """Return whether the Whittle likelihood can replace every series' exact likelihood."""
        return all(map(SeriesBatch.supports_whittle, self.batches))

    def map_batches(self, runner: BatchRunner, function: Any, task: EstimationTask) -> Any:
        """Run ``function`` on every batch, and return its results in series order."""
        tasks = [task.take_series(indices) for indices in self.batch_series_indices]
        results = runner.map(function, tasks)
        order = np.argsort(np.concatenate(self.batch_series_indices))

        def merge_results(batch_results: Sequence[Any]) -> Any:
            if isinstance(batch_results[0], np.ndarray):
                return np.concatenate(batch_results)[order]
            flat = [*batch_result for batch_result in batch_results]
            return [flat[index] for index in order]

        if isinstance(results[0], list):
            return merge_results(results)
        return [merge_results(batch_results) for batch_results in zip(*results, strict=True)]
