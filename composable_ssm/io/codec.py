"""JSON encoding and decoding. Decoding constructs only registered types and runs no stored code."""

import hashlib
import io
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._types import Array
from ..model.registry import (
    COMPONENT_CLASSES,
    FUNCTIONS,
    Saveable,
    get_function_name,
    get_registered_function,
    get_stored_class_name,
)
from . import archive
from .builtin_codecs import BUILDERS, decompose_value

Builders = Mapping[str, Callable[..., Any]]


class Schema(NamedTuple):
    """The stored name, field getters and reader of one class."""

    name: str
    fields: Mapping[str, Callable[[Any], Any]]
    read: Callable[..., Any]


SCHEMAS: dict[type, Schema] = {}


def register_schema(
    name: str, cls: type, read: Callable[..., Any] | None = None, /, **fields: Any
) -> None:
    """Declare a schema. Each field is an attribute's path, or a function of the object.

    ``read`` rebuilds the object from the fields. By default they go to its class, in order.
    """
    getters = {n: attrgetter(get) if isinstance(get, str) else get for n, get in fields.items()}
    SCHEMAS[cls] = Schema(
        name,
        getters,
        read or (lambda **stored_fields: cls(*(stored_fields[field] for field in fields))),
    )


def save_object(value: Saveable, path: archive.PathLike) -> None:
    """Encode ``value`` and write it to the archive at ``path``."""
    arrays: dict[str, bytes] = {}
    archive.write_archive(path, encode_value(value, arrays), arrays)


def encode_value(value: Any, arrays: dict[str, bytes]) -> Any:
    """Return ``value`` as JSON (a scalar, list or {tag: arguments}), adding to ``arrays``."""
    cls = type(value)
    if isinstance(value, Saveable):
        cls = type(value := value.to_serializable())
    if cls in SCHEMAS:
        name, getters, _ = SCHEMAS[cls]
        return _encode_object(name, {field: get(value) for field, get in getters.items()}, arrays)
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Index([value])[0]
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else {"float": [repr(value)]}
    if isinstance(value, list):
        return [encode_value(item, arrays) for item in value]
    if COMPONENT_CLASSES.get(get_stored_class_name(cls)) is cls:
        return _encode_object(get_stored_class_name(cls), value.get_saved_arguments(), arrays)
    if isinstance(value, np.ndarray) and value.dtype != object:
        np.save(buffer := io.BytesIO(), value, allow_pickle=False)
        name = f"{hashlib.sha256(buffer.getvalue()).hexdigest()[:16]}.npy"
        arrays[name] = buffer.getvalue()
        return {"array": [name]}
    if FUNCTIONS.get(get_function_name(value)) is value:
        return {"function": [get_function_name(value)]}
    if (tagged := decompose_value(value)) is None:
        raise TypeError(
            f"{value!r} cannot be saved, since loading it would run code. Use plain values, priors "
            "from scipy.stats, named time zones, and functions defined at the top of a module."
        )
    return {tagged[0]: encode_value(list(tagged[1:]), arrays)}


def _encode_object(name: str, fields: Mapping[str, Any], arrays: dict[str, bytes]) -> Any:
    return {"object": [name, {field: encode_value(item, arrays) for field, item in fields.items()}]}


def decode_value(
    content: Any,
    load_array: Callable[[str], Array],
    object_builders: Builders,
    tag_builders: Builders,
) -> Any:
    """Invert `encode_value`, given builders for named objects and for additional tags."""
    object_builders = {**COMPONENT_CLASSES, **object_builders}
    tag_builders = {
        **BUILDERS,
        "array": load_array,
        "function": get_registered_function,
        **tag_builders,
    }

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return [decode_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, arguments),) = node.items()
        if tag != "object":
            return tag_builders[tag](*decode_node(arguments))
        name, fields = arguments
        if name not in object_builders:
            raise ValueError(
                f"The file uses {name}, which is not imported. Import it (composable_ssm.neural, "
                "for a network), then load again."
            )
        return object_builders[name](**{field: decode_node(item) for field, item in fields.items()})

    return decode_node(content)
