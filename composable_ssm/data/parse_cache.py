"""The arrays parsed from one set of data, which the candidates of a fit share."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..model.base import Model


class ParseCache:
    """Memoizes the steps of parsing one ``y`` and its inputs. Its values must not be modified."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value for ``key``, from ``compute()`` the first time."""
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]


def get_input_key(model: Model, inputs: Mapping[str, Any]) -> Hashable:
    """Return a key that is equal for models that parse the same ``inputs`` in the same way."""
    leaves = tuple(leaf for leaf in model.leaves if leaf.covariates)
    return leaves, frozenset(inputs), model.needs_local_time
