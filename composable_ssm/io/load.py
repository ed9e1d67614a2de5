"""Loading of saved models and results."""

import os
from typing import Any, overload

from ..results.views import create_view
from . import archive, codec, schemas, version1, version2  # noqa: F401  # importing the schemas declares them


@overload
def load(path: archive.PathLike) -> Any: ...
@overload
def load[Saved](path: archive.PathLike, kind: type[Saved]) -> Saved: ...
def load(path: archive.PathLike, kind: type = object) -> Any:
    """Read the model, fit, posterior or stream that ``save`` wrote, in this or an earlier release.

    The file is not a pickle and names no code to run. A class of your own must be imported first.

    Parameters
    ----------
    path : str or path
    kind : type, optional
        The expected class, such as `Fit`. It is checked, and gives type checkers the return type.
    """
    with archive.open_archive(path) as (version, content, load_array):
        if version == 1:
            loaded = codec.decode_value(
                content, load_array, version1.OBJECT_BUILDERS, version1.TAG_BUILDERS
            )
        else:
            readers = {schema.name: schema.read for schema in codec.SCHEMAS.values()}
            if version == 2:
                readers |= version2.OBJECTS
            loaded = codec.decode_value(content, load_array, readers, {})
    loaded = create_view(loaded)
    if not isinstance(loaded, kind):
        raise TypeError(
            f"{os.fspath(path)!r} holds a {type(loaded).__name__}, not a {kind.__name__}."
        )
    return loaded
