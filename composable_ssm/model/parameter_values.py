"""Parameter values: a number, a duration, a prior, None, or a sequence of these."""

import inspect
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from .durations import DURATION_TYPES, Days
from .parameter_roles import DefaultPrior, Role

type Value = Any
# Requests estimation with the default prior, for a parameter that is not estimated if omitted.
ESTIMATED = "estimated"


class Matrix(tuple[Value, ...]):
    """A matrix's entries in row-major order, with its ``shape``. Supports `numpy.asarray`."""

    shape: tuple[int, ...]

    def __new__(cls, entries: Any, shape: tuple[int, ...] = ()) -> Matrix:
        matrix = super().__new__(cls, entries)
        matrix.shape = shape
        return matrix

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        array = np.fromiter(self, object, len(self)).reshape(self.shape)
        return array.astype(dtype or (float if is_fixed(self) else object))

    def __repr__(self) -> str:
        return format_value(np.asarray(self, object).tolist())


def is_prior(value: Value) -> bool:
    """Return whether ``value`` is a default or scipy prior, without importing scipy.stats."""
    return isinstance(value, DefaultPrior) or (hasattr(value, "dist") and hasattr(value, "logpdf"))


def is_sequence(value: Value) -> bool:
    """Return whether a validated ``value`` is a sequence, with one item per coefficient."""
    return type(value) in (tuple, Matrix)


def iter_items(value: Value) -> Iterator[Value]:
    """Iterate over the items of a validated ``value``; a scalar is one item."""
    return iter(value if is_sequence(value) else (value,))


def is_fixed(value: Value) -> bool:
    """Return whether every item of a validated ``value`` is a number."""
    return all(isinstance(item, float) for item in iter_items(value))


def validate_value(value: Value, role: Role, label: str) -> Value:
    """Validate ``value`` for ``role`` and return its canonical form. Errors name ``label``."""
    if value is None or isinstance(value, DefaultPrior):
        return value
    if type(value) is float and role.interval.low < value < role.interval.high:
        return value
    if isinstance(value, str) and value == ESTIMATED:
        return ESTIMATED
    if isinstance(value, list | tuple | pd.Series) or (
        isinstance(value, np.ndarray) and value.ndim
    ):
        validated_items = tuple(validate_value(item, role, label) for item in value)
        if not validated_items or any(map(is_sequence, validated_items)):
            raise ValueError(
                f"{label} must be one value or a flat sequence of them, not {value!r}."
            )
        return validated_items
    if is_prior(value):
        low, high = value.support()
        if np.ndim(low) or not max(low, role.interval.low) < min(high, role.interval.high):
            raise ValueError(
                f"The prior {format_value(value)} for {label} must be one distribution with some "
                f"mass in {tuple(role.interval)}. For several coefficients, pass a list of priors."
            )
        return value
    if role.is_duration and isinstance(value, (Days, *DURATION_TYPES)):
        number: float = value if isinstance(value, Days) else Days(value)
    elif isinstance(value, Real | np.ndarray) and not isinstance(value, bool):
        number = float(value)
    elif hasattr(value, "icdf"):
        raise TypeError(
            f"{label} cannot take {value!r}, one of scipy's new-style distributions. Use the "
            "frozen kind, such as scipy.stats.norm(0, 1) or scipy.stats.halfnorm(scale=2)."
        )
    else:
        raise TypeError(
            f"{label} must be a number, a frozen continuous prior such as "
            f"scipy.stats.halfnorm(scale=2), or left out to be estimated, not {value!r}."
        )
    low, high = role.interval
    if not (low < number < high or number in role.closed_ends):
        requirements = []
        if math.isfinite(low):
            requirements.append(f"{'at least' if low in role.closed_ends else 'above'} {low:g}")
        if math.isfinite(high):
            requirements.append(f"below {high:g}")
        elif high not in role.closed_ends:
            requirements.append("finite")
        raise ValueError(
            f"{label} must be {' and '.join(requirements)}, not {value!r}. Give such a value, or "
            "leave it out to have it estimated."
        )
    return number


def compute_key(value: Any) -> Any:
    """Return the hashable key of ``value`` that equality and hashing use."""
    if type(value) is float:  # first, since a matrix has hundreds
        return value
    if isinstance(value, Days):
        return "days", float(value)
    if is_sequence(value):
        return getattr(value, "shape", ()), *map(compute_key, value)
    if isinstance(value, Mapping):
        return frozenset((name, compute_key(item)) for name, item in value.items())
    if isinstance(value, np.ndarray):
        return value.shape, (value + 0.0).tobytes()
    if hasattr(value, "dist") and is_prior(value):
        # A histogram's bins and a subclass's support are stored in `dist`, not in the arguments.
        dist = value.dist
        shape = [compute_key(getattr(dist, name, None)) for name in ("a", "b", "_hbins", "_hpdf")]
        return type(dist), *shape, value.args, compute_key(value.kwds)
    return value


def format_value(value: Any) -> str:
    """Format ``value`` as the Python expression that builds it."""
    if isinstance(value, Days) and value.spelling:
        return repr(value.spelling)
    if isinstance(value, float) and math.isinf(value):
        return f"float('{float(value)}')"
    if type(value) in (tuple, list):
        return f"[{', '.join(map(format_value, value))}]"
    if type(value) is dict:
        return f"{{{', '.join(f'{name!r}: {format_value(item)}' for name, item in value.items())}}}"
    if inspect.isfunction(value):
        return value.__name__
    if isinstance(value, np.ndarray | np.generic):
        return repr(value.tolist())
    if hasattr(value, "dist") and is_prior(value):
        return format_call(f"scipy.stats.{value.dist.name}", value.args, value.kwds)
    return repr(value)


def format_call(name: str, args: Any, kwargs: Mapping[str, Any]) -> str:
    """Format a call of ``name`` as Python source."""
    arguments = [
        *map(format_value, args),
        *(f"{field}={format_value(item)}" for field, item in kwargs.items()),
    ]
    return f"{name}({', '.join(arguments)})"
