"""The binary tree behind models, parameters and states."""

from collections.abc import Hashable, Iterable, Iterator
from functools import reduce
from operator import add
from typing import Any, ClassVar, Self


class Tree[LeafType]:
    """An immutable binary tree that is identified by its sequence of leaves.

    ``a + b`` is a branch with ``left`` and ``right``. Equality and hashing ignore the bracketing.
    """

    # The branch class of this kind of tree. Two trees can be added only if it is the same.
    _branch_type: ClassVar[Any]

    @property
    def leaves(self) -> tuple[LeafType, ...]:
        """The leaves, from left to right."""
        return (self,)  # type: ignore[return-value]

    def _compute_key(self) -> Hashable:
        """Return the hashable key that identifies a leaf."""
        raise NotImplementedError

    def _compute_leaf_keys(self) -> tuple[Hashable, ...]:
        return tuple(leaf._compute_key() for leaf in self.leaves)  # type: ignore[attr-defined]

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Tree) or other._branch_type is not self._branch_type:
            return NotImplemented
        return self._branch_type(self, other)

    def __radd__(self, other: int) -> Self:
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tree):
            return NotImplemented
        return (
            self._branch_type is other._branch_type
            and self._compute_leaf_keys() == other._compute_leaf_keys()
        )

    def __hash__(self) -> int:
        return hash(self._compute_leaf_keys())

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: build a new one instead.")


class Branch[LeafType](Tree[LeafType]):
    """The sum of two trees."""

    left: Any
    right: Any
    _leaves: tuple[LeafType, ...]

    def __init__(self, left: Tree[LeafType], right: Tree[LeafType]) -> None:
        self.__dict__.update(left=left, right=right, _leaves=left.leaves + right.leaves)

    @property
    def leaves(self) -> tuple[LeafType, ...]:
        """The leaves, from left to right."""
        return self._leaves

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.leaves))


def iter_postfix(tree: Tree[Any]) -> Iterator[Any]:
    """Yield the nodes in postfix order, with None for each ``+``."""
    stack: list[Any] = [tree]
    while stack:  # iterative, since sum() builds trees of linear depth
        node = stack.pop()
        if isinstance(node, Branch):
            stack += [None, node.right, node.left]
        else:
            yield node


def from_postfix(nodes: Iterable[Any]) -> Any:
    """Build a tree from the output of `iter_postfix`."""
    stack: list[Any] = []
    for node in nodes:
        if node is None:
            stack[-2:] = [stack[-2] + stack[-1]]
        else:
            stack.append(node)
    return stack[0]


def build_tree_like(tree: Tree[Any], leaves: Iterable[Any]) -> Any:
    """Build a tree with the structure of ``tree`` from ``leaves``, which may be of any kind."""
    leaf_iterator = iter(leaves)
    return from_postfix(
        None if node is None else next(leaf_iterator) for node in iter_postfix(tree)
    )


def sum_leaves(leaves: Iterable[Any]) -> Any:
    """Add leaves from left to right."""
    return reduce(add, leaves)


def deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    """Make names distinct: ``ou, ou`` becomes ``ou, ou_2``."""
    base_names = list(names)
    reserved = set(base_names)
    counts = dict.fromkeys(base_names, 0)
    unique_names = []
    for name in base_names:
        counts[name] += 1
        while counts[name] > 1 and f"{name}_{counts[name]}" in reserved:
            counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return tuple(unique_names)
