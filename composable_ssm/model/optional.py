"""Models whose covariates are optional, because their future values may be unknown."""

from .alternatives import Alternatives
from .base import Model
from .components.basis import Basis
from .components.processes import Constant
from .leaf import Leaf
from .tree import sum_leaves


def _is_optional(leaf: Leaf) -> bool:
    return isinstance(leaf, Basis) and leaf.optional


def mark_optional(model: Model) -> Model:
    """Return ``model`` with every basis that reads ``X`` optional."""
    return Alternatives.from_models(
        member.replace_leaves(
            leaf._replace(optional=True) if isinstance(leaf, Basis) and leaf.covariates else leaf
            for leaf in member.leaves
        )
        for member in model.members
    )


def split_optional(model: Model) -> tuple[Model, Model | None]:
    """Return the candidates to use with future ``X``, and those to use without it, if they differ.

    The latter are the candidates that read no column or, if there are none, all candidates less
    their optional leaves.
    """
    if not any(_is_optional(leaf) for member in model.members for leaf in member.leaves):
        return model, None
    readers = [member for member in model.members if member.columns_read]
    others = [member for member in model.members if not member.columns_read]
    return Alternatives.from_models(readers), Alternatives.from_models(
        others or map(_remove_optional_leaves, readers)
    )


def _remove_optional_leaves(model: Model) -> Model:
    leaves = [leaf for leaf in model.leaves if not _is_optional(leaf)]
    remainder: Model = sum_leaves(leaves or [Constant()])
    if remainder.columns_read:
        raise ValueError(
            f"The model has optional leaves, but also needs {list(remainder.source_columns)} of X. "
            "Pass optional=True to every leaf that reads X, or to none."
        )
    return remainder if remainder.family == model.family else remainder.with_family(model.family)
