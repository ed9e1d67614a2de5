"""Smooth effects of a covariate."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..._types import Array
from ..parameter_roles import DataScales
from .basis import Basis
from .processes import Constant, Process

# Enough for a U shape or a saturating curve. More did not forecast real series better.
_KNOT_COUNT = 7


class Spline(Basis):
    """A smooth effect of one covariate: a natural cubic spline with estimated roughness.

    The prior variances of the slope and of the curvature are each estimated from the data, so the
    effect is straight, or absent, unless the data show otherwise. Beyond the outer knots it is
    linear, and its interval widens. The effect is measured from its average over the knots.

    Parameters
    ----------
    feature : column name or feature
    process : Process, default Constant()
        Each coefficient is an independent copy; any other makes the effect vary in time.
    knots : sequence of float, optional
        At least two increasing values. By default, seven from the smallest value to the largest.
    when : column name, optional
        A column that multiplies the effect, such as a 0/1 column for opening days.
    """

    feature: Any
    process: Process = Constant()
    knots: Any = None
    when: Any = None

    def __post_init__(self) -> None:
        if self.knots is not None:
            knots = np.asarray(self.knots, float)
            is_valid = knots.ndim == 1 and len(knots) > 1 and np.isfinite(knots).all()
            if not (is_valid and (np.diff(knots) > 0).all()):
                raise ValueError(
                    f"Spline knots= must be two or more increasing numbers, not {self.knots!r}."
                )
            self._set_fields(knots=tuple(knots.tolist()))
        super().__post_init__()

    @property
    def labels(self) -> Sequence[str]:
        knot_count = _KNOT_COUNT if self.knots is None else len(self.knots)
        return ["slope", *(f"curvature{index}" for index in range(1, knot_count - 1))]

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return (self.feature,) if self.when is None else (self.feature, self.when)

    @property
    def uses_local_time(self) -> bool:
        return False

    @property
    def variance_groups(self) -> Sequence[int]:
        return [0] + [1] * (self.coefficient_count - 1)

    def fit_design(self, times: Array, X: Mapping[Hashable, Array]) -> Self:
        if self.knots is not None:
            return self
        values = X[self.feature]
        # Halfway between quantiles and even spacing, so that skewed values have knots in the tail.
        quantiles = np.quantile(values, np.linspace(0, 1, _KNOT_COUNT))
        span = np.ptp(values) or abs(values[0]) or 1.0
        return self._replace(
            knots=(quantiles + values.min() + np.linspace(0, span, _KNOT_COUNT)) / 2
        )

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        if self.knots is None:
            raise ValueError("Spline has no knots. Give knots=, or let cs.fit choose them.")
        knots = np.array(self.knots)
        points = (np.r_[knots, X[self.feature]] - knots.mean()) / knots.std()
        knots = points[: len(knots)]
        # Second divided differences of truncated cubics: each one's curvature is a hat function.
        inside = np.minimum(points, knots[-1])[:, None]
        distance = np.maximum(inside - knots, 0.0)
        cubics = distance * distance * (distance + 3 * (points[:, None] - inside))
        curves = np.diff(np.diff(cubics) / np.diff(knots)) / np.sqrt(knots[2:] - knots[:-2])
        line = np.column_stack([np.ones(len(points)), points])
        curves -= line @ (line[: len(knots)].T @ curves[: len(knots)] / len(knots))
        curves /= np.linalg.norm(curves[: len(knots)]) / np.sqrt(len(knots))
        design = np.column_stack([points, curves])[len(knots) :]
        return design if self.when is None else design * X[self.when][:, None]

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        return (scales._replace(center=0.0, timescale=scales.span / 4),)
