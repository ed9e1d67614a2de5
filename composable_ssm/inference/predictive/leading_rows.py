"""Predictions at the rows of ``y`` that come before a general system's first observation.

Such a system has no transition back in time. Those rows are predicted by a second smoother, whose
initial values hold at the first row. All later times keep the fit's own distribution.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ..bound_model import Quantity
from .mixture import Kind
from .predictor import Predictor


class LeadingRowsPredictor(Predictor):
    """Answers before ``first_timestamp`` from ``get_extended()``, and from ``main`` otherwise."""

    def __init__(
        self, main: Predictor, first_timestamp: float, get_extended: Callable[[], Predictor]
    ) -> None:
        super().__init__(main.posteriors, main.weights)
        self.main = main
        self.first_timestamp = first_timestamp
        self.get_extended = get_extended

    def _split_query(
        self, query: TimePoints, compute: Callable[[Predictor, TimePoints], Array]
    ) -> Array:
        """Return statistics with the rows on the last axis, each from its own predictor."""
        is_leading = query.timestamps < self.first_timestamp
        if not is_leading.any():
            return compute(self.main, query)
        leading = compute(self.get_extended(), query.take_rows(is_leading))
        statistics = np.empty((*leading.shape[:-1], len(is_leading)))
        statistics[..., is_leading] = leading
        if not is_leading.all():
            statistics[..., ~is_leading] = compute(self.main, query.take_rows(~is_leading))
        return statistics

    def predict(
        self,
        query: TimePoints,
        kind: Kind,
        probabilities: Sequence[float],
        rng: Any,
        output: int = 0,
    ) -> Array:
        return self._split_query(
            query, lambda predictor, rows: predictor.predict(rows, kind, probabilities, rng, output)
        )

    def summarize_quantity(
        self, query: TimePoints, quantity: Quantity, probabilities: Sequence[float], output: int = 0
    ) -> Array:
        return self._split_query(
            query,
            lambda predictor, rows: predictor.summarize_quantity(
                rows, quantity, probabilities, output
            ),
        )

    def draw_paths(
        self,
        query: TimePoints,
        count: int,
        kind: Kind,
        rng: np.random.Generator,
        output: int | None = None,
    ) -> Array:
        # Joint draws must come from one distribution.
        predictor = (
            self.get_extended() if (query.timestamps < self.first_timestamp).any() else self.main
        )
        return predictor.draw_paths(query, count, kind, rng, output)
