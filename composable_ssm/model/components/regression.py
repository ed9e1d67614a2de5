"""Leaves that multiply copies of a process by known functions of time."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

from ..._types import Array
from ..leaf import DataShape, Leaf
from ..parameter_roles import ROLES, DataScales
from ..parameter_values import Value, validate_value
from ..record import parameter, validate_choice
from .basis import Basis
from .compiled_formulas import fill_harmonics
from .processes import OU, Constant, Process

# The largest |mean| / sd of a covariate. Beyond it, the filter's variances lose all precision.
_MAX_MEAN_TO_SD_RATIO = 2e5


class Seasonal(Basis):
    """A repeating pattern: the sum over k of aₖ cos(2πkt / period) + bₖ sin(2πkt / period).

    With datetimes, t is the local time in the data's time zone, in days from 1970-01-01.

    Parameters
    ----------
    period : float or duration
        A number for numeric time; ``"1D"``, ``"7D"``, ``"year"`` and the like for datetimes.
    harmonics : int
        The highest k.
    process : Process, default OU()
        Each of a₁, b₁, a₂, ... is an independent copy; ``Constant()`` gives a fixed pattern. Each
        of its parameters is one value for all coefficients, or a sequence in that order. A sum of
        processes gives a leaf for each.
    when : column name, Feature, Calendar or Holidays, optional
        A column of ``X`` that multiplies the pattern, or the days on which it applies.
    decay : float, prior or "estimated", optional
        Weights harmonic k by k^-decay, which shrinks the higher ones.
    without : float or duration, optional
        A period that divides ``period``. Its harmonics are excluded, so that another leaf can model
        them.
    """

    period: Any
    harmonics: int
    process: Process = OU()
    when: Any = None
    decay: Value = parameter("exponent", optional=True)
    without: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        count = self.harmonics
        if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
            raise ValueError(f"Seasonal harmonics must be a whole number from 1, not {count!r}.")
        period = validate_value(self.period, ROLES["period"], "Seasonal period")
        if not isinstance(period, float):
            raise ValueError("Seasonal needs a known period. To estimate one, use Cycle().")
        without = validate_value(self.without, ROLES["period"], "Seasonal without")
        ratio = period / without if isinstance(without, float) else 0.0
        if without is not None and (ratio < 2 or abs(ratio - round(ratio)) > 1e-9):
            raise ValueError(
                f"without= must go into the period 2 or more whole times, not {ratio:g}."
            )
        self._set_fields(period=period, harmonics=int(count), without=without)
        super().__post_init__()

    @property
    def coefficient_count(self) -> int:
        return 2 * (self.harmonics - self.harmonics // self._excluded_order_stride)

    @property
    def _excluded_order_stride(self) -> int:
        return self.harmonics + 1 if self.without is None else round(self.period / self.without)

    @cached_property
    def orders(self) -> Array:
        """The harmonic numbers k, except those that ``without`` excludes."""
        orders = np.arange(1, self.harmonics + 1)
        return orders[orders % self._excluded_order_stride > 0]

    @property
    def labels(self) -> Sequence[str]:
        return [f"{wave}{k}" for k in self.orders for wave in ("cos", "sin")]

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return () if self.when is None or self.is_dated else (self.when,)

    @property
    def is_dated(self) -> bool:  # type: ignore[override]
        return getattr(self.when, "is_dated", False)

    def get_durations(self) -> dict[str, Value]:
        return super().get_durations() | {"period": self.period, "without": self.without}

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        design = np.empty((len(times), self.coefficient_count))
        self.fill_design(times, X, design)
        return design

    def fill_design(self, times: Array, X: Mapping[Hashable, Array], out: Array) -> None:
        if self.without is None:
            fill_harmonics(times, self.period, out)
        else:
            fill_harmonics(
                times, self.period, all_harmonics := np.empty((len(times), 2 * self.harmonics))
            )
            out[:] = all_harmonics[:, (2 * self.orders[:, None] - [2, 1]).ravel()]
        if self.when is not None:
            out *= (self.when.multiplier(times) if self.is_dated else X[self.when])[:, None]

    def has_same_pattern(self, other: Leaf) -> bool:
        """Return whether ``other`` is a `Seasonal` with the same ``period`` and ``when``."""
        return isinstance(other, Seasonal) and (other.period, other.when) == (
            self.period,
            self.when,
        )

    def compute_design_weights(self) -> Any:
        if self.decay is None:
            return 1.0
        return self.orders.repeat(2)[:, None] ** -self.decay

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        multiplier_scale = float(np.abs(X[self.when]).max()) or 1.0 if self.covariates else 1.0
        harmonic_divisor = 1.0 if self.decay is not None else math.sqrt(self.harmonics)
        # A seasonal pattern is expected to persist for many periods.
        persistence = max(50 * self.period, 5 * scales.span)
        return (
            scales._replace(
                center=0.0,
                sd=scales.sd / multiplier_scale / harmonic_divisor,
                diffuse_sd=scales.diffuse_sd / multiplier_scale,
                span=persistence,
                timescale=persistence,
            ),
        )


class Regression(Basis):
    """The sum over columns j of βⱼ(t) Xⱼ(t).

    Parameters
    ----------
    columns : column name, Feature or sequence of them
        Columns of ``X``.
    process : Process, default Constant()
        Each βⱼ is an independent copy; any other makes the effects vary in time. Each of its
        parameters is one value for all columns or a sequence with one for each. Omitted parameters
        are scaled to each column, in signal per unit of that column.
    levels : mapping, optional
        For each categorical column, its levels. The first is the baseline, and each other one gets
        an indicator named ``column=level``. By default, text and categorical columns get the levels
        in the data, in the categories' order or else sorted.
    shrinkage : {"auto", "joint"}, optional
        ``"auto"`` estimates a prior variance for each column from its own evidence, so irrelevant
        columns vanish. ``"joint"`` estimates one for all of them, in sds of each column, for
        many weak effects. A panel pools them. By default the priors are diffuse.
    when : column name, optional
        A column that multiplies the effects, such as a 0/1 column for opening days.
    """

    columns: Any
    process: Process = Constant()
    levels: Any = None
    shrinkage: str | None = field(default=None, kw_only=True)
    when: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        is_collection = isinstance(self.columns, list | tuple | range | pd.Index | np.ndarray)
        names = self.columns if is_collection else [self.columns]
        columns = tuple(name.item() if isinstance(name, np.generic) else name for name in names)
        if not columns or len(set(columns)) < len(columns):
            raise ValueError(
                f"Regression needs one or more distinct columns, not {self.columns!r}."
            )
        validate_choice(self.levels or (), columns, "Regression levels= names no column")
        levels = {name: tuple(labels) for name, labels in (self.levels or {}).items()}
        self._set_fields(columns=columns, levels=levels or None)
        super().__post_init__()
        if self.shrinkage is not None:
            validate_choice([self.shrinkage], ("auto", "joint"), "Regression has no shrinkage")
            if type(self.process) is not Constant:
                raise ValueError(
                    f"Regression shrinkage= is for constant effects, not process={self.process!r}. "
                    "Leave one of them out."
                )

    @property
    def variance_groups(self) -> Sequence[int]:
        if self.shrinkage == "auto":
            return [self.columns.index(column) for column, _ in self.effects.values()]
        return [0] * self.coefficient_count if self.shrinkage else ()

    @cached_property
    def effects(self) -> dict[Hashable, tuple[Hashable, int | None]]:
        """Map each coefficient's name to its column and, for an indicator, its level index."""
        effects: dict[Hashable, tuple[Hashable, int | None]] = {}
        for column in self.columns:
            if levels := self.categorical_columns.get(column):
                for level_index in range(1, len(levels)) or [0]:
                    effects[f"{column}={levels[level_index]}"] = column, level_index
            else:
                effects[column] = column, None
        return effects

    @property
    def labels(self) -> Sequence[str]:
        return [str(name) for name in self.effects]

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return self.columns if self.when in (None, *self.columns) else (*self.columns, self.when)

    @property
    def categorical_columns(self) -> Mapping[Hashable, tuple[Hashable, ...]]:
        return self.levels or {}

    def adapt_to_data(self, data: DataShape) -> Self:
        levels = {name: labels for name, labels in data.levels if name in self.columns}
        return self._replace(levels=levels | dict(self.categorical_columns)) if levels else self

    def build_regressors(self, X: Mapping[Hashable, Array]) -> list[Array]:
        """Return each coefficient's design column. Categorical columns hold level indices."""
        regressors = [
            X[column] if level is None else (X[column] == level).astype(float)
            for column, level in self.effects.values()
        ]
        return regressors if self.when is None else [X[self.when] * one for one in regressors]

    @property
    def uses_local_time(self) -> bool:
        return False

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        return np.array(self.build_regressors(X)).T

    def compute_leverage(self, X: Mapping[Hashable, Array]) -> float:
        return sum(
            abs(float(values.mean())) / compute_column_scale(values)
            for values in self.build_regressors(X)
        )

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        base_scales = scales._replace(center=0.0, timescale=scales.span / 4)
        coefficient_scales = []
        for name, values in zip(self.effects, self.build_regressors(X), strict=True):
            column_scale = compute_column_scale(values)
            if (
                abs(values.mean()) > _MAX_MEAN_TO_SD_RATIO * column_scale
                and self.values.get("initial_sd", 0) is None
            ):
                raise ValueError(
                    f"X[{name!r}] varies so little beside its mean that its effect cannot be "
                    f"told from the level. Subtract {values.mean():.6g} from it, now and when "
                    "predicting."
                )
            # A constant column's coefficient is not identified, so its prior must be plausible, not
            # diffuse.
            diffuse_sd = (
                base_scales.diffuse_sd
                if np.ptp(values)
                else min(base_scales.sd, base_scales.diffuse_sd / 8)
            )
            coefficient_scales.append(
                base_scales._replace(
                    sd=base_scales.sd / column_scale, diffuse_sd=diffuse_sd / column_scale
                )
            )
        return coefficient_scales


def compute_column_scale(column: Array) -> float:
    """Return a covariate's sd, or its magnitude if it is constant, or else 1."""
    largest = float(np.abs(column).max())
    sd = float(column.std())
    return sd if sd > 1e-12 * largest else largest or 1.0
