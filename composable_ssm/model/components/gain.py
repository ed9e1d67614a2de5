"""A time-varying factor on the effects of covariates."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._types import Array
from ..parameter_roles import ROLES, DataScales, Role
from .basis import Basis
from .processes import OU, Process

# The default prior's median sd is half of this: effects that are often a quarter larger or smaller.
GAIN_SCALE = 0.5


class Gain(Basis):
    """Lets the covariates matter more at some times than at others.

    The total effect of the `Spline` and ``Regression(shrinkage="auto")`` leaves, measured from its
    mean, is multiplied by 1 + g(t). So a forecast follows how strongly the series has responded
    lately, and its interval widens where the effect is unusually large.

    Parameters
    ----------
    process : Process, default OU()
        That of g, which has no units.
    effects : Model, optional
        Those leaves, with their estimated coefficients as ``initial_mean``. `fit` sets it.
    center : float
        The mean of their total over the data. `fit` sets it.
    """

    process: Process = OU()
    effects: Any = None
    center: float = 0.0

    @property
    def roles(self) -> Mapping[str, Role]:
        return {
            name: ROLES["gain"] if role is ROLES["sd"] else role
            for name, role in super().roles.items()
        }

    @property
    def labels(self) -> Sequence[str]:
        return ("",)

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return () if self.effects is None else self.effects.columns_read

    @property
    def categorical_columns(self) -> Mapping[Hashable, tuple[Hashable, ...]]:
        return {} if self.effects is None else self.effects.column_levels

    @property
    def uses_local_time(self) -> bool:
        return self.effects is not None and self.effects.needs_local_time

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        if self.effects is None:
            raise ValueError(
                "Gain multiplies effects that cs.fit estimates. Fit it beside a Spline or a "
                "Regression(..., shrinkage='auto'), or remove it."
            )
        total: Any = sum(
            leaf.evaluate(times, X) @ np.atleast_1d(leaf.process.initial_mean)
            for leaf in self.effects.leaves
        )
        return (total - self.center)[:, None]

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        return (scales._replace(center=0.0, sd=GAIN_SCALE, diffuse_sd=GAIN_SCALE),)
