"""A weighted average of candidate models, for a series or for a panel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...data.ranges import UnsupportedError

# Weights whose sum is this close to 1 are not rescaled, so that they load exactly as saved.
_SUM_TOLERANCE = 1e-9


class Ensemble[Candidate](NamedTuple):
    """The candidates of a model average, by descending total weight.

    A single model is an ensemble of one candidate.
    """

    candidates: list[Candidate]
    weights: Array  # (candidates,), or (keys, candidates) for a panel

    @staticmethod
    def from_weights[Item](candidates: Sequence[Item], weights: Array) -> Ensemble[Item]:
        """Sort ``candidates``, and scale each nonzero row of ``weights`` to sum to 1."""
        totals = weights.sum(axis=-1, keepdims=True)
        weights = weights / np.where(
            (np.abs(totals - 1) < _SUM_TOLERANCE) | (totals == 0), 1, totals
        )
        order = np.argsort(-np.atleast_2d(weights).sum(axis=0), kind="stable")
        return Ensemble([candidates[index] for index in order], weights[..., order])

    @property
    def best(self) -> Candidate:
        """The candidate with the highest total weight."""
        return self.candidates[0]

    def map_candidates(self, function: Callable[[Candidate], Candidate]) -> Ensemble[Candidate]:
        """Apply ``function`` to each candidate, and drop those that raise `UnsupportedError`.

        If no candidate remains, the first error is raised.
        """
        mapped = {}
        errors = []
        for index, candidate in enumerate(self.candidates):
            try:
                mapped[index] = function(candidate)
            except UnsupportedError as error:
                errors.append(error)
        if not mapped:
            raise errors[0]
        return self.from_weights(list(mapped.values()), self.weights[..., list(mapped)])

    def to_serializable(self) -> Any:
        """Return the object to save: the only candidate, or else the ensemble."""
        return self.best if len(self.candidates) == 1 else self
