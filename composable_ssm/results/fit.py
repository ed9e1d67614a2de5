"""The result of `fit`."""

from typing import cast

import pandas as pd

from .._progress import show_elapsed_time
from .._types import Array
from ..estimation.search import Estimator
from ..panel.fitted.fitted_series import FittedSeries
from .result import Result
from .summary import Summary
from .tables import build_quantile_levels


class Fit(Result, view_of=FittedSeries):
    """A model with its parameters estimated, conditioned on its data.

    On a short series, predictions are a mixture over a few likely parameter values, which widens
    the intervals. `sample` integrates over the parameters exactly, at any length.
    """

    @property
    def _fitted(self) -> FittedSeries:
        return cast(FittedSeries, self.core.best)

    @property
    def estimator(self) -> Estimator:
        """The estimator that was used."""
        return self._fitted.estimator

    @property
    def converged(self) -> bool:
        """Whether the optimizer converged."""
        return self._fitted.converged

    @property
    def trace(self) -> Array | None:
        """The best value of the objective at each iteration of the optimizer."""
        return self._fitted.trace

    @show_elapsed_time("Summarizing")
    def summary(self, level: float = 0.95) -> Summary:
        """Return a table of every parameter, with intervals, units and priors."""
        intervals = pd.DataFrame(
            self._fitted.compute_intervals(build_quantile_levels(level)[1:]),
            list(self._fitted.log_posterior.space.names),
            ["lower", "upper"],
        )
        notes = []
        estimator = self.estimator.upper() if len(intervals) else "Conditioned"
        method_description = f"{estimator} by {self._fitted.engine.name}"
        if not self.converged:
            notes.append("The optimiser did not converge, so these estimates cannot be trusted.")
        return self._build_summary(intervals, level, method_description, notes)

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r} to {len(self.core.output_data.times):,} observations>"
