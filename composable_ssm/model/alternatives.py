"""``a | b``: a set of candidate models, to be averaged."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from .. import _limits
from .base import Model
from .families.base import Family, FamilyAlternatives
from .leaf import Leaf
from .parameter_values import Value
from .params import Params
from .record import validate_choice

LeafTuple = tuple[Leaf, ...]


class Alternatives(Model):
    """A set of models, of which `fit` averages those that predict well.

    ``|`` is associative, commutative and idempotent, and ``+`` distributes over it: ``(a | b) + c
    == (a + c) | (b + c)``. Each member determines its own names, level and family.

    Attributes
    ----------
    members : tuple of Model
    """

    _members: tuple[Model, ...]

    def __init__(self, members: Iterable[Model]) -> None:
        # Sorted, so that equal sets give equal results.
        self.__dict__["_members"] = tuple(
            sorted(members, key=lambda candidate: (len(candidate.leaves), repr(candidate)))
        )

    @classmethod
    def from_models(cls, models: Iterable[Model]) -> Model:
        """Return the union of the candidates of ``models``; a single one is returned as is."""
        candidates = dict.fromkeys(candidate for model in models for candidate in model.members)
        _limits.enforce_limit(
            len(candidates), _limits.MAX_CANDIDATES, "alternatives", "Use fewer of |."
        )
        return cls(candidates) if len(candidates) > 1 else next(iter(candidates))

    @property
    def members(self) -> tuple[Model, ...]:
        return self._members

    @cached_property
    def leaves(self) -> LeafTuple:
        """The distinct leaves, without their families if the members' families differ."""
        candidates = self.members
        if len({candidate.family for candidate in candidates}) > 1:
            return tuple(
                dict.fromkeys(leaf for model in candidates for leaf in split_family(model)[0])
            )
        return tuple(dict.fromkeys(leaf for candidate in candidates for leaf in candidate.leaves))

    def _compute_leaf_keys(self) -> Any:
        return frozenset(self.members)

    @property
    def family(self) -> Family:
        """The members' families, as alternatives if they differ."""
        return FamilyAlternatives.from_families(candidate.family for candidate in self.members)

    def with_family(self, family: Family) -> Model:
        return self.from_models(candidate.with_family(family) for candidate in self.members)

    def __call__(self, params: Params | Mapping[str, Value]) -> Model:
        """Bind values by name, in each member that has that name."""
        if isinstance(params, Params):
            self.require_single_model("Binding a tree of values")
        names_by_candidate = [
            {
                f"{name}.{field}"
                for name, owner in candidate.parameter_owners.items()
                for field in owner.roles
            }
            for candidate in self.members
        ]
        validate_choice(
            params, sorted(set().union(*names_by_candidate)), "The model has no parameter"
        )
        return self.from_models(
            candidate({name: params[name] for name in names & params.keys()})
            for candidate, names in zip(self.members, names_by_candidate, strict=True)
        )

    @cached_property
    def unbound(self) -> tuple[str, ...]:
        """The parameters that have no value in some member."""
        return tuple(
            dict.fromkeys(name for candidate in self.members for name in candidate.unbound)
        )

    @property
    def parameter_owners(self) -> NoReturn:
        self.require_single_model("Listing parameters")

    @property
    def parameters(self) -> NoReturn:
        self.require_single_model("Listing parameters")

    def _get_bound_leaves(self) -> NoReturn:
        self.require_single_model("Running a model")

    def require_single_model(self, purpose: str) -> NoReturn:
        raise ValueError(
            f"{purpose} takes one member, but this model has {len(self.members)} alternatives. "
            "Use one of model.members, or the best one from cs.fit(model, y).model."
        )

    def __repr__(self) -> str:
        trees_by_family: dict[Family | None, list[LeafTuple]] = {}
        for terms, family in map(split_family, self.members):
            trees_by_family.setdefault(family, []).append(terms)
        families: dict[frozenset[LeafTuple], list[Family]] = {}
        expressions = (
            [_format_factored(trees_by_family.pop(None))] if None in trees_by_family else []
        )
        for family, trees in trees_by_family.items():
            assert family is not None
            families.setdefault(frozenset(trees), []).append(family)
        for family_group in families.values():
            trees = trees_by_family[family_group[0]]
            text = _format_factored(trees)
            text = text if len(trees) == len(trees[0]) == 1 else f"({text})"
            expressions.append(
                f"{text}.with_family({FamilyAlternatives.from_families(family_group)!r})"
            )
        return " | ".join(expressions)


def merge_input_leaves(models: Sequence[Model]) -> Model:
    """Return ``models[0]`` plus the others' leaves that need more covariates or the local time."""
    merged = models[0]
    for leaf in (leaf for model in models[1:] for leaf in model.leaves):
        if (
            set(leaf.covariates) - set(merged.columns_read)
            or leaf.uses_local_time > merged.needs_local_time
        ):
            merged += leaf._replace(family=None)
    return merged


def select_inputs(
    candidate: Model, members: Sequence[Model], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return ``inputs`` for ``candidate``: without ``X``, if only other ``members`` read it."""
    if candidate.columns_read or not any(other.columns_read for other in members):
        return dict(inputs)
    return {name: value for name, value in inputs.items() if name != "X"}


def split_family(candidate: Model) -> tuple[LeafTuple, Family | None]:
    """Return ``candidate``'s leaves and the family that `with_family` would restore, or None."""
    first, *others = candidate.leaves
    if first.explicit_family is None or any(leaf.explicit_family for leaf in others):
        return candidate.leaves, None
    return (first._replace(family=None), *others), first.explicit_family


def _format_factored(sums: Sequence[LeafTuple], *, bracket: bool = False) -> str:
    """Format the alternatives ``sums`` as code, factoring out common prefixes and suffixes."""
    if len(sums) == 1:
        return " + ".join(map(repr, sums[0]))
    shortest = min(sums, key=len)
    for split_index in range(1, len(shortest)):
        head = shortest[:split_index]
        tail = shortest[split_index:]
        heads = [
            terms[: -len(tail)] for terms in sums if terms[-len(tail) :] == tail and terms != tail
        ]
        tails = [
            terms[split_index:] for terms in sums if terms[:split_index] == head and terms != head
        ]
        # A prefix or suffix may match by coincidence, so try filtering each side by the other.
        for left, right in (
            (
                heads,
                [suffix for suffix in tails if all(prefix + suffix in sums for prefix in heads)],
            ),
            (
                [prefix for prefix in heads if all(prefix + suffix in sums for suffix in tails)],
                tails,
            ),
        ):
            if {prefix + suffix for prefix in left for suffix in right} == set(sums):
                return " + ".join(_format_factored(side, bracket=True) for side in (left, right))
    groups = [
        [terms for terms in sums if terms[0] == first]
        for first in dict.fromkeys(terms[0] for terms in sums)
    ]
    if len(groups) == 1:
        groups = [[shortest], [terms for terms in sums if terms != shortest]]
    text = " | ".join(map(_format_factored, groups))
    return f"({text})" if bracket else text


Model._alternatives_type = Alternatives
