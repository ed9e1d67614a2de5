"""Failure reports of property checks."""

from typing import Any

import numpy as np

from .._types import Array


class PropertyViolationError(AssertionError):
    """A process, family or link violates a required property."""

    def __init__(self, property_name: str, location: str, values: str, cause: str) -> None:
        super().__init__(f"{property_name}\n  at {location}\n  {values}\n  Usual cause: {cause}.")
        self.property_name = property_name


def assert_property(
    holds: Any, property_name: str, coordinates: dict[str, Any], values: dict[str, Any], cause: str
) -> None:
    """Raise at the first False in ``holds``; ``coordinates`` and ``values`` broadcast to it."""
    holds = np.asarray(holds)
    if holds.all():
        return
    first_failure = np.unravel_index(holds.argmin(), holds.shape)

    def format_entries(arrays: dict[str, Array]) -> list[str]:
        return [
            f"{name} {np.broadcast_to(a, holds.shape)[first_failure]:.9g}"
            for name, a in arrays.items()
        ]

    raise PropertyViolationError(
        property_name,
        ", ".join(format_entries(coordinates)),
        ", but ".join(format_entries(values)),
        cause,
    )
