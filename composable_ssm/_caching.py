"""Pickling of objects that cache derived values."""

from functools import cached_property
from typing import Any, Self


class TransientCache:
    """A mixin whose `cached_property` values are recomputed after pickling or a deep copy.

    A cached value may hold closures, and which values are cached depends on earlier calls. Without
    them the pickled state is the same at any time. A shallow copy shares the cached values.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate
