"""Parameter values and states, as trees that mirror a model's."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from .._types import Array
from .parameter_values import Value, compute_key, format_call
from .record import validate_choice
from .tree import Branch, Tree, deduplicate_names


class _MappingTree[LeafType](Tree[LeafType], Mapping[str, Any]):
    """A tree that is also a read-only mapping by name."""

    def _flatten(self) -> dict[str, Any]:
        raise NotImplementedError

    @cached_property
    def _mapping(self) -> dict[str, Any]:
        return self._flatten()

    def __getitem__(self, name: str) -> Any:
        if name not in self._mapping:
            validate_choice([name], self._mapping, "There is no", KeyError)
        return self._mapping[name]

    def __contains__(self, name: object) -> bool:
        return name in self._mapping

    def get(self, name: str, default: Any = None) -> Any:
        return self._mapping.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._mapping)

    def __len__(self) -> int:
        return len(self._mapping)


class Params(_MappingTree["ParamsLeaf"]):
    """Parameter values in natural units, as a tree and as a mapping from ``<leaf>.<field>``.

    Make a leaf with ``leaf.params(...)`` and join leaves with ``+``. The leftmost leaf with
    ``observation`` values gives the names ``observation.<field>``.
    """

    def _flatten(self) -> dict[str, Value]:
        names = deduplicate_names(leaf.name for leaf in self.leaves)
        groups = {name: leaf.fields for name, leaf in zip(names, self.leaves, strict=True)}
        groups["observation"] = next((x.observation for x in self.leaves if x.observation), {})
        return {
            f"{leaf_name}.{field}": value
            for leaf_name, fields in groups.items()
            for field, value in fields.items()
        }


class ParamsLeaf(Params):
    """The values for one leaf of a model, and any for the family."""

    name: str
    _values: dict[str, Value]
    _observation: dict[str, Value]

    def __init__(
        self, name: str, fields: Mapping[str, Value], observation: Mapping[str, Value]
    ) -> None:
        self.__dict__.update(name=name, _values=dict(fields), _observation=dict(observation))

    @property
    def fields(self) -> Mapping[str, Value]:
        """The leaf's own values."""
        return MappingProxyType(self._values)

    @property
    def observation(self) -> Mapping[str, Value]:
        """The family's values."""
        return MappingProxyType(self._observation)

    def _compute_key(self) -> Hashable:
        return self.name, compute_key(self._values), compute_key(self._observation)

    def __repr__(self) -> str:
        observation = {"observation": self._observation} if self._observation else {}
        return format_call(f"{self.name}.params", (), self._values | observation)


class ParamsBranch(Branch[ParamsLeaf], Params):
    """The sum of two parameter trees."""


class State(_MappingTree["StateLeaf"]):
    """The hidden state of a model, as a tree and as a mapping from leaf name to a vector."""

    def _flatten(self) -> dict[str, Array]:
        names = deduplicate_names(leaf.name for leaf in self.leaves)
        return {name: leaf.value for name, leaf in zip(names, self.leaves, strict=True)}


class StateLeaf(State):
    """The state vector of one leaf: the states of each coefficient, concatenated."""

    name: str
    value: Array

    def __init__(self, name: str, value: Any) -> None:
        vector = np.array(value, dtype=float).ravel()
        vector.flags.writeable = False
        self.__dict__.update(name=name, value=vector)

    def _compute_key(self) -> Hashable:
        return self.name, compute_key(self.value)

    def __repr__(self) -> str:
        return f"{self.name}{self.value.tolist()}"


class StateBranch(Branch[StateLeaf], State):
    """The sum of two state trees."""


Params._branch_type = ParamsBranch
State._branch_type = StateBranch
