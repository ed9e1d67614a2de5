"""The map between a model's free parameters and an unconstrained vector."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from .base import Model
from .durations import Days
from .leaf import Leaf
from .parameter_roles import DefaultPrior, Interval, Role
from .parameter_values import Matrix, Value, is_prior, is_sequence, iter_items
from .params import Params


class Coordinate(NamedTuple):
    """One scalar to estimate: an entry of the unconstrained vector."""

    name: str
    owner: str
    field: str
    item_index: int  # within a sequence, or 0
    role: Role
    prior: Any
    interval: Interval


class ParameterSpace:
    """A model's free parameters as a vector of real numbers.

    A positive value is represented by its log, one with two bounds by a logit, and any other by
    itself. A prior's support narrows the bounds. Omitted initial values are not in the vector,
    since they come from the data.

    Parameters
    ----------
    model : Model

    Attributes
    ----------
    names : tuple of str
        The name of each entry of the vector.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.coordinates: list[Coordinate] = []
        for name, owner in model.parameter_owners.items():
            for field, value in owner.values.items():
                role = owner.roles[field]
                for item_index, item in enumerate(iter_items(value)):
                    if isinstance(item, float) or (item is None and role.is_initial):
                        continue
                    label = f"{name}.{field}"
                    label += format_item_label(owner, field, value, item_index)
                    interval = _compute_support(role, item)
                    self.coordinates.append(
                        Coordinate(label, name, field, item_index, role, item, interval)
                    )
        self.names = tuple(coordinate.name for coordinate in self.coordinates)

    def __len__(self) -> int:
        return len(self.names)

    def to_vector(self, params: Mapping[str, Value]) -> Array:
        """Return the unconstrained vector for values in natural units."""
        return self.extract_vector(self.model(params))

    def extract_vector(self, bound_model: Model) -> Array:
        """Return the unconstrained vector of the values in ``bound_model``."""
        vector = []
        for coordinate in self.coordinates:
            current_value = bound_model._parameters[f"{coordinate.owner}.{coordinate.field}"][0]
            value = (
                current_value[coordinate.item_index]
                if is_sequence(current_value)
                else current_value
            )
            if (
                not isinstance(value, float)
                or not coordinate.interval.low <= value <= coordinate.interval.high
            ):
                raise ValueError(
                    f"{coordinate.name} needs a value in {tuple(coordinate.interval)}, not "
                    f"{value!r}."
                )
            vector.append(coordinate.interval.unconstrain(value))
        return np.array(vector, float)

    def sample_prior(self, count: int, rng: np.random.Generator) -> Array:
        """Draw ``count`` vectors from the priors, which every free parameter must have."""
        vectors = np.empty((count, len(self)))
        for column, coordinate in zip(vectors.T, self.coordinates, strict=True):
            if isinstance(coordinate.prior, DefaultPrior):
                column[:] = rng.normal(
                    coordinate.interval.unconstrain(coordinate.prior.median),
                    coordinate.prior.width,
                    count,
                )
            elif is_prior(coordinate.prior):
                probabilities = rng.uniform(
                    coordinate.prior.cdf(coordinate.interval.low),
                    coordinate.prior.cdf(coordinate.interval.high),
                    count,
                )
                column[:] = coordinate.interval.unconstrain(coordinate.prior.ppf(probabilities))
            else:
                raise ValueError(
                    f"{coordinate.name} has no prior until it meets data. Give it one."
                )
        return vectors

    def from_vector(self, vector: Any, *, days: bool = False) -> Params:
        """Return the parameter tree for a vector. With ``days``, durations are `Days`."""
        return self.bind(vector, days=days).parameters

    def bind(self, vector: Any, *, days: bool = False) -> Model:
        """Return the model with the vector's values."""
        if np.shape(vector) != (len(self),):
            raise ValueError(f"The vector needs one number for each of {self.names}.")
        return self.model(self.group_by_parameter(self.to_natural_values(vector, days=days)))

    def to_natural_values(self, vector: Any, *, days: bool = False) -> list[float]:
        """Return each coordinate's value in natural units."""
        return [
            (Days if days and coordinate.role.is_duration else float)(
                coordinate.interval.constrain(unconstrained)
            )
            for coordinate, unconstrained in zip(self.coordinates, vector, strict=True)
        ]

    def group_by_parameter(self, coordinate_values: Sequence[Value]) -> dict[str, Value]:
        """Return parameter values by name, with ``coordinate_values`` at the coordinates."""
        values: dict[str, Value] = {}
        for coordinate, item in zip(self.coordinates, coordinate_values, strict=True):
            name = f"{coordinate.owner}.{coordinate.field}"
            current_value: Value = values.get(name, self.model._parameters[name][0])
            if is_sequence(current_value):
                item = (
                    *current_value[: coordinate.item_index],
                    item,
                    *current_value[coordinate.item_index + 1 :],
                )
            values[name] = item
        return values


def format_item_label(owner: Any, field: str, value: Value, item_index: int) -> str:
    """Return the suffix, such as ``[cos1]``, that identifies an item of a parameter."""
    if isinstance(value, Matrix):
        return f"[{','.join(map(str, np.unravel_index(item_index, value.shape)))}]"
    if not is_sequence(value):
        return ""
    if isinstance(owner, Leaf):
        return f"[{owner.get_coefficient_labels(field)[item_index]}]"
    return f"[{item_index}]"


def _compute_support(role: Role, prior: Value) -> Interval:
    if isinstance(prior, DefaultPrior):
        return prior.interval
    if not is_prior(prior):
        return role.interval
    low, high = map(float, prior.support())
    return Interval(max(low, role.interval.low), min(high, role.interval.high))
