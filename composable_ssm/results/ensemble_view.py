"""The members and weights of a model average, for series and panels alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import pandas as pd

from ..model.registry import Saveable
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.series_core import SeriesCore
from .fallback import Fallback, ResultPair


class EnsembleView[Core: (SeriesCore, PanelCore)](Saveable, ABC):
    """A result that labels the arrays of its ``core``, which is not part of the supported API."""

    core: Core
    _fallback: Fallback | None

    @classmethod
    @abstractmethod
    def _from_core(cls, core: Core) -> Self:
        """Return the view of ``core``."""

    def to_serializable(self) -> Any:
        if self._fallback is None:
            return self.core.to_serializable()
        return ResultPair(self.core.to_serializable(), self._fallback.get_result())

    def with_fallback(self, fallback: Fallback | None) -> Self:
        """Return a view of the same core that predicts with ``fallback`` if it gets no ``X``."""
        view = self._from_core(self.core)
        view._fallback = fallback
        return view

    def _update_with_fallback(
        self, update: Callable[..., Self], inputs: Mapping[str, Any], *, has_covariates: bool
    ) -> Self:
        """Return ``update(self, inputs)`` with an updated fallback, or else only the latter."""
        if self._fallback is None:
            return update(self, inputs)
        other_inputs = {name: value for name, value in inputs.items() if name != "X"}
        fallback = update(self._fallback.get_result(), other_inputs)
        if not has_covariates:
            return fallback
        return update(self, inputs).with_fallback(Fallback(result=fallback))

    @property
    def members(self) -> list[Self]:
        """The result for each retained candidate, by descending weight; or only this result."""
        return [self if core is self.core else self._from_core(core) for core in self.core.members]

    @property
    def best(self) -> Self:
        """The highest-weight candidate: the source of `params`, `states` and `components`."""
        return self.members[0]

    @property
    def weights(self) -> pd.Series:
        """Each candidate's weight, indexed by its model's repr.

        For a panel it is the mean over the series; ``result[key].weights`` has those of one.
        """
        names = [repr(candidate.specified_model) for candidate in self.core.ensemble.candidates]
        return pd.Series(self.core.mean_weights, pd.Index(names, name="member"), name="weight")
