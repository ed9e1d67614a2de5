"""The leaf that imputes a series' missing values from other series of its panel."""

from typing import Any

from ..base import Model
from ..leaf import Leaf
from ..tree import sum_leaves


class Neighbours(Leaf):
    """Impute missing values from other series of a panel, whatever their units, signs and lags.

    Each series and the few most correlated with it form a vector autoregression on a common grid:
    y(t) = pattern(t) + Σₖ Aₖ y(t - k steps) + e(t), with e(t) correlated across series. Within a
    missing interval, predictions come from that model, given all valid observations before and
    after. At other times, forecasts included, they come from the rest of the model. It has no
    parameters to specify.
    """

    @property
    def process(self) -> Any:
        """Raise ValueError: this leaf has no process within a single series."""
        raise ValueError(
            "Neighbours is for many series. Fit a cs.Panel, or leave Neighbours() out of the model."
        )


def has_neighbors(model: Model) -> bool:
    """Return whether ``model`` has a `Neighbours` leaf."""
    return any(isinstance(leaf, Neighbours) for leaf in model.leaves)


def remove_neighbors(model: Model) -> Model:
    """Return ``model`` without its `Neighbours` leaves, keeping its family."""
    if not has_neighbors(model):
        return model
    other_leaves = [leaf for leaf in model.leaves if not isinstance(leaf, Neighbours)]
    if not other_leaves:
        raise ValueError("Neighbours() only fills gaps. Add it to a model, such as cs.Brownian().")
    tree: Model = sum_leaves(other_leaves)
    return tree if tree.family == model.family else tree.with_family(model.family)
