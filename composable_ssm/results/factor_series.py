"""The result for one series of a panel with shared factors."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from .._types import Array
from ..model.components.shared import split_shared
from ..panel.fitted.factor_series import FactorSeries
from ..panel.fitted.series_core import SeriesCore
from .result import Result, create_series_view
from .summary import Summary


class FactorSeriesResult(Result, view_of=FactorSeries):
    """A series given the whole panel: an ordinary result, except that it cannot stream separately.

    `states` lists its own states, and `residuals` are leave-one-out, so they use later observations
    too.
    """

    @property
    def _conditional_result(self) -> Any:
        return create_series_view(SeriesCore.from_candidate(self.core.best.conditional_posterior))

    @property
    def draws(self) -> Mapping[str, Array]:
        """After `sample`, the draws of the series' own parameters."""
        return self._conditional_result.draws

    def summary(self, level: float = 0.95) -> Summary:
        """Return the series' own parameters and its loadings, given the shared factors."""
        conditional_summary = self._conditional_result.summary(level)
        shared_leaves = split_shared(self.model)[1]
        is_factor_row = [
            name.partition(".")[0].partition("[")[0] in shared_leaves
            for name in conditional_summary.index
        ]
        series = cast(FactorSeries, self.core.best)
        loadings = {
            f"{factor.name}.loading": factor.get_loadings()[series.series_index].sum()
            for factor in series.factor_posteriors[0].factor_system.factors
        }
        frame = pd.concat(
            [conditional_summary[~np.array(is_factor_row)], pd.DataFrame({"estimate": loadings})]
        )
        heading = "\n".join([repr(self.model), *conditional_summary.heading.splitlines()[1:]])
        notes = [*conditional_summary.notes, "All of this takes the shared terms as known."]
        return Summary.from_frame(frame, heading, notes)

    def __repr__(self) -> str:
        return f"<One series of a panel under {self.model!r}>"
