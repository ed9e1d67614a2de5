"""The names of regression effects."""

from collections.abc import Hashable

from ...model.base import Model
from ...model.components.processes import Constant
from ...model.components.regression import Regression


def get_effect_names(model: Model, *, static_only: bool = True) -> dict[str, Hashable]:
    """Map the state name of each regression coefficient to its effect name."""
    return {
        f"{name}[{effect}]": effect
        for name, leaf in zip(model.names, model.leaves, strict=True)
        if isinstance(leaf, Regression) and (isinstance(leaf.process, Constant) or not static_only)
        for effect in leaf.effects
    }
