"""The inputs of estimation for one series."""

from typing import NamedTuple

from .._types import Array
from ..data.time_points import TimePoints
from ..inference.dispatch import select_engine
from ..inference.engines import Engine
from ..inference.options import Method
from ..model.base import Model
from .priors.defaults import ResolvedModel, resolve_defaults


class SeriesProblem(NamedTuple):
    """One series' observed rows and values, and the model with defaults resolved from them."""

    resolved: ResolvedModel
    rows: TimePoints
    y: Array

    def select_engine(self, method: Method | None) -> Engine:
        """Return the engine for this model and these rows."""
        return select_engine(
            method, self.resolved.model, censored="censored" in self.rows.observation_inputs
        )

    @classmethod
    def from_model(cls, model: Model, rows: TimePoints, y: Array) -> SeriesProblem:
        """Resolve the defaults of ``model`` from ``rows`` and ``y``."""
        return cls(resolve_defaults(model, rows, y), rows, y)
