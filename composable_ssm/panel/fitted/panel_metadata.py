"""Which keys of a panel can be predicted, and how their rows and queries are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd

from ... import _limits
from ..._types import Array
from ...data.keys import split_inputs_by_key
from ...data.missing_data import PanelDataPolicy
from ...data.observation_inputs import normalize_inputs
from ...data.panel import Panel
from ...data.time_points import TimePoints
from ...data.times import Clock
from ...estimation.executors import PredictionExecutor
from ...inference.predictive.mixture import KINDS, Kind
from ...inference.predictive.predictor import Predictor
from ...model.record import validate_choice
from ..aggregation.paths import PeriodFunction
from ..aggregation.totals import JointPredictor

type QueryReader = Callable[[Any, Mapping[str, Any], Kind], tuple[pd.Index, TimePoints]]


def _mask_and_aggregate(
    masks: Mapping[int, Array], aggregate_periods: PeriodFunction | None, index: int, values: Array
) -> Array:
    if index in masks:
        values = np.where(masks[index][:, None], 0.0, values)
    return aggregate_periods(index, values) if aggregate_periods else values


@dataclass(frozen=True, eq=False)
class PanelMetadata:
    """The description of a panel that its result and its stream have in common."""

    keys: pd.Index
    fitted_indices: Array  # the indices in ``keys`` of the series that have observations
    cold_start_series: dict[int, list[int]]  # for each key with none, the indices of similar keys
    policy: PanelDataPolicy
    clock: Clock
    time_name: Any  # the name of the time index

    @cached_property
    def predictable_indices(self) -> Array:
        """The indices in ``keys`` of the fitted series, and then of the cold-start series."""
        return np.r_[self.fitted_indices, list(self.cold_start_series)].astype(int)

    def apply_policy(
        self, new: Panel, last_time: Any, spacing: Any, max_timestamp: float = np.inf
    ) -> Panel:
        """Read new rows as the fitted ones were read. The data so far end at ``last_time``."""
        new = new.apply_policy(self.policy, self.keys, self.clock)
        if new.absent != "zero":
            return new
        is_active = np.isin(np.arange(len(self.keys)), self.fitted_indices)
        is_active[list(self.policy.ends)] = False
        return new.insert_later_zeros(self.keys[is_active], last_time, spacing, max_timestamp)

    def _add_cold_start_predictors(self, predictors: Sequence[Predictor]) -> list[Predictor]:
        """Return the fitted series' ``predictors``, then a mixture for each cold-start key."""
        mixtures = []
        for indices in self.cold_start_series.values():
            similar = [
                predictors[position] for position in np.searchsorted(self.fitted_indices, indices)
            ]
            mixtures.append(
                Predictor.from_predictors(similar, np.full(len(similar), 1 / len(similar)))
            )
        return [*predictors, *mixtures]

    def exclude_before_start(
        self, by: Any, queries: Mapping[int, TimePoints], aggregate_periods: PeriodFunction | None
    ) -> PeriodFunction | None:
        """Extend ``aggregate_periods`` so that a series adds 0 to a total before it starts."""
        starts = {} if by is None else self.policy.get_starts(self.predictable_indices.tolist())
        masks = {index: queries[index].timestamps < start for index, start in starts.items()}
        masks = {index: mask for index, mask in masks.items() if mask.any()}
        return (
            partial(_mask_and_aggregate, masks, aggregate_periods) if masks else aggregate_periods
        )

    def create_joint_predictor(
        self,
        predictors: Sequence[Predictor],
        get_residuals: Callable[[], list[tuple[Array, Array]]] | None,
        executor: PredictionExecutor,
    ) -> JointPredictor:
        """Return the predictor of all predictable series, from those of the fitted series."""
        return JointPredictor(
            self._add_cold_start_predictors(predictors),
            len(predictors),
            get_residuals,
            self.policy.get_ends(self.predictable_indices.tolist()),
            executor,
        )

    def read_queries(
        self, readers: Sequence[QueryReader], times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, dict[int, TimePoints]]:
        """Return ``times`` as an index, and each predictable series' query from its reader."""
        index = self.clock.convert_times(times)
        inputs = normalize_inputs(inputs)
        _limits.enforce_limit(
            len(index) * len(self.keys), _limits.MAX_TIMES, "rows", "Ask for fewer times."
        )
        validate_choice([kind], KINDS, "There is no kind")
        keys = self.keys[self.predictable_indices]

        def read_series_query(series_index: int, series_inputs: Mapping[str, Any]) -> TimePoints:
            try:
                return readers[series_index](index, series_inputs, kind)[1]
            except ValueError as error:
                raise ValueError(
                    f"For the series {keys.tolist()[series_index]!r}: {error}"
                ) from None

        if not inputs and not (rows := readers[0](index, {}, kind)[1]).X:
            rows = rows._replace(local_times=self.clock.to_local_times(index))
            return index, dict.fromkeys(range(len(readers)), rows)
        inputs_by_series = split_inputs_by_key(inputs, keys, self.time_name)
        return index, dict(enumerate(starmap(read_series_query, enumerate(inputs_by_series))))
