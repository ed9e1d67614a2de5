"""Type names used everywhere."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
