"""Features: transformations of a column of ``X`` that go wherever a column name does."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np

from .._compile import kernel
from .._types import Array
from .durations import DURATION_TYPES, Days
from .parameter_roles import ROLES
from .parameter_values import validate_value
from .record import ParameterRecord

# After this many timescales, a value's weight in an `EWMA` is below 1e-13.
_EWMA_LOOKBACK_TIMESCALES = 30
# Times that differ by less than this fraction of a time step differ only by rounding.
_ROUNDING_FRACTION = 1e-6
# In days, the most by which a change of the clocks moves a time.
_CLOCK_CHANGE = 1 / 24
# In days, the shortest month, and the most by which months, quarters or years differ in length.
_SHORTEST_MONTH = 27
_MONTH_VARIATION = 4


class Feature(ParameterRecord):
    """A column computed from another column of ``X``, or from another feature.

    A new feature declares any further arguments as fields, and defines `evaluate`. If it reads
    earlier values, it sets `lookback`, so that forecasts, updates and streams keep them.

    Parameters
    ----------
    column : column name or Feature
    """

    column: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.column, np.generic):
            self._set_fields(column=self.column.item())
        if self.column is None or not isinstance(self.column, Hashable):
            raise TypeError(
                f"{type(self).__name__} takes one column name or feature, not "
                f"{type(self.column).__name__}. Pass the values in X=."
            )

    @property
    def lookback(self) -> float:
        """How far before a time `evaluate` reads, in days with datetimes.

        Zero means that it reads only the row itself, and a negative value that it reads ahead.
        """
        return 0.0

    def evaluate(self, times: Array, values: Array) -> Array:
        """Return the feature at each of ``times``, from the column's ``values`` at those times.

        With datetimes, ``times`` are elapsed days. They are increasing unless `lookback` is zero.
        An unknown future value is NaN, and so must be any result that depends on it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(times, values).")

    def get_durations(self) -> dict[str, float]:
        """Return the arguments that must be durations with datetimes, and numbers otherwise."""
        return {}

    @property
    def stages(self) -> tuple[Feature, ...]:
        """The nested features, from the one that reads the column to this one."""
        return (*self.column.stages, self) if isinstance(self.column, Feature) else (self,)

    @property
    def is_pointwise(self) -> bool:
        """Whether the value in a row depends on no other row."""
        return not any(stage.lookback for stage in self.stages)


def get_source_column(covariate: Hashable) -> Hashable:
    """Return the column of ``X`` that a feature is computed from, or a column name itself."""
    return covariate.stages[0].column if isinstance(covariate, Feature) else covariate


class Lag(Feature):
    """The column ``delay`` earlier: its value in the last row of ``X`` at or before that time.

    A forecast no longer than ``delay`` needs no future values of the column. Before the first row
    of ``X`` its first value is used, so pass earlier rows if you have them.

    Parameters
    ----------
    column : column name or Feature
    delay : float or duration
        A negative delay is a lead. Daily and monthly rows are matched despite changes of the clocks
        and the lengths of months, so ``"30D"`` is the previous row of monthly data.
    """

    delay: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        delay = Days(self.delay) if isinstance(self.delay, DURATION_TYPES) else self.delay
        is_number = isinstance(delay, int | float | np.number) and not isinstance(delay, bool)
        if not (is_number and math.isfinite(delay)):
            raise ValueError(
                f"Lag delay must be a duration such as '2D', or a finite number, not {delay!r}."
            )
        self._set_fields(delay=delay if isinstance(delay, Days) else float(delay))

    @property
    def lookback(self) -> float:
        return float(self.delay)

    def get_durations(self) -> dict[str, float]:
        return {"delay": self.delay}

    def evaluate(self, times: Array, values: Array) -> Array:
        targets = times - self.delay
        # Each row's value starts to apply slightly early, by the tolerance of the step before it.
        tolerances = self._compute_tolerances(np.diff(times))
        starts = times[1:] - tolerances
        lagged = values[np.searchsorted(starts, targets, "right")]
        return np.where(targets > times[-1] + tolerances[-1:].sum(), np.nan, lagged)

    def _compute_tolerances(self, time_steps: Array) -> Array:
        """Return how long before the end of each time step a time still counts as its end."""
        tolerances = _ROUNDING_FRACTION * time_steps
        if not isinstance(self.delay, Days):
            return tolerances
        days = np.rint(time_steps)
        remainders = np.abs(time_steps - days)
        is_whole_days = np.minimum(remainders, np.abs(remainders - _CLOCK_CHANGE)) <= tolerances
        length = np.minimum(days, abs(self.delay))
        calendar = _CLOCK_CHANGE * (length >= 1) + _MONTH_VARIATION * (length >= _SHORTEST_MONTH)
        return tolerances + is_whole_days * calendar


@kernel
def _compute_weighted_means(weights: Array, values: Array, means: Array) -> None:
    means[0] = values[0]
    for row in range(1, len(values)):
        means[row] = means[row - 1] + weights[row - 1] * (values[row] - means[row - 1])


class EWMA(Feature):
    """The exponentially weighted mean of the column: thermal mass, run-off or carry-over.

    It starts at the first value. After a time step dt it moves the fraction 1 - exp(-dt /
    timescale) of the way to the new value, which is exact for any spacing of the times if each
    value applies to the step that it ends.

    Parameters
    ----------
    column : column name or Feature
    timescale : float or duration
        The time over which a value's weight falls by a factor of e.
    """

    timescale: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        is_known = isinstance(self.timescale, (int, float, np.number, *DURATION_TYPES))
        value = is_known and validate_value(self.timescale, ROLES["period"], "EWMA timescale")
        if not isinstance(value, float):
            raise ValueError(
                f"EWMA timescale must be a duration such as '12h', or a number, not "
                f"{self.timescale!r}. To compare timescales, use a feature for each."
            )
        self._set_fields(timescale=value)

    @property
    def lookback(self) -> float:
        return _EWMA_LOOKBACK_TIMESCALES * self.timescale

    def get_durations(self) -> dict[str, float]:
        return {"timescale": self.timescale}

    def evaluate(self, times: Array, values: Array) -> Array:
        means = np.empty(len(values))
        weights = -np.expm1(-np.diff(times) / self.timescale)
        _compute_weighted_means(weights, np.array(values, float), means)
        return means


class Log(Feature):
    """The natural logarithm of the column. With a log link, its coefficient is an elasticity.

    Parameters
    ----------
    column : column name or Feature
        Its values must be positive.
    """

    _stored_name: ClassVar[str] = "Log feature"  # in files, "Log" is the link

    def evaluate(self, times: Array, values: Array) -> Array:
        if (values <= 0).any():
            raise ValueError(
                f"{self!r} needs positive values, but X[{self.column!r}] is "
                f"{np.nanmin(values):g} in some row. Set such values to NaN if they are missing, "
                "or use the column without Log."
            )
        return np.log(values)
