"""The classes and functions that a saved file may name, and the base class of saved objects."""

import os
from typing import Any

# The only upward import: the file format describes every layer, so it is resolved on first use.
lazy from ..io import codec

# Leaves, families and the like, whose public arguments are their schema.
COMPONENT_CLASSES: dict[str, Any] = {}
FUNCTIONS: dict[str, Any] = {}


def get_stored_class_name(cls: type) -> str:
    """Return the bare name of a library class, so it can move, or a user class's full name."""
    is_builtin = cls.__module__.partition(".")[0] == "composable_ssm"
    if is_builtin:
        return vars(cls).get("_stored_name", cls.__name__)
    return f"{cls.__module__}.{cls.__qualname__}"


def register_component(cls: type) -> None:
    """Let a class be saved as the call that builds it, from its ``get_saved_arguments()``."""
    COMPONENT_CLASSES[get_stored_class_name(cls)] = cls


def register_function(function: Any) -> None:
    """Let a user's function be named in a file. `load` finds only those that a model has used."""
    if "<" not in (name := get_function_name(function)):
        FUNCTIONS[name] = function


def get_function_name(function: Any) -> str:
    """Return the qualified name under which a file refers to ``function``."""
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '<object>')}"


def get_registered_function(name: str) -> Any:
    """Return the function that `register_function` stored under ``name``."""
    if name not in FUNCTIONS:
        raise ValueError(
            f"The file uses the function {name}. Build any model with it, then load again."
        )
    return FUNCTIONS[name]


class Saveable:
    """An object that round-trips exactly through `save` and `load`."""

    def to_serializable(self) -> Any:
        """Return the object to serialize instead of this one."""
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `load` atomically: on failure, a file at ``path`` is unchanged."""
        codec.save_object(self, path)
