"""The base class of leaves that wrap a model."""

from collections.abc import Mapping, Sequence
from typing import Self

from ..base import Model
from ..leaf import DataShape, Leaf
from ..parameter_roles import Role
from ..parameter_values import Value
from ..record import validate_choice


class CompositeLeaf(Leaf):
    """A leaf whose parameters are those of the model that it wraps.

    That model never carries the level: omitted initial means and sds of its `Constant`, `Brownian`
    and `Trend` leaves are zero. Its parameters are named ``<leaf>.sd`` and so on or, if it has
    several leaves, ``<leaf>.ou.sd``.
    """

    model: Model

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.model, Model):
            raise TypeError(
                f"{type(self).__name__} takes a model, such as cs.OU(), not {self.model!r}."
            )

    @property
    def uses_local_time(self) -> bool:
        return self.model.needs_local_time

    @property
    def is_dated(self) -> bool:  # type: ignore[override]
        return any(leaf.is_dated for leaf in self.model.leaves)

    @property
    def needs_time_step(self) -> bool:
        return any(leaf.needs_time_step for leaf in self.model.leaves)

    def adapt_to_data(self, data: DataShape) -> Self:
        leaves = (leaf.adapt_to_data(data) for leaf in self.model.leaves)
        return self._replace(model=self.model.replace_leaves(leaves))

    def get_durations(self) -> dict[str, Value]:
        return dict(self.model.durations)

    def get_inner_parameters(self) -> dict[str, tuple[str, Leaf, str]]:
        """Map each parameter's name to its (leaf name, leaf, field) in the wrapped model."""
        has_multiple_leaves = len(self.model.leaves) > 1
        return {
            f"{name}.{field}" if has_multiple_leaves else field: (name, leaf, field)
            for name, leaf in zip(self.model.names, self.model.leaves, strict=True)
            for field in leaf.roles
        }

    @property
    def roles(self) -> Mapping[str, Role]:
        return {
            name: leaf.roles[field]
            for name, (_, leaf, field) in self.get_inner_parameters().items()
        }

    @property
    def values(self) -> dict[str, Value]:
        values = {}
        for name, (_, leaf, field) in self.get_inner_parameters().items():
            if field in leaf.values:
                defaults_to_zero = leaf.carries_level and field in ("initial_mean", "initial_sd")
                values[name] = (
                    0.0 if defaults_to_zero and leaf.values[field] is None else leaf.values[field]
                )
        return values

    def bind(self, values: Mapping[str, Value]) -> Self:
        inner = self.get_inner_parameters()
        validate_choice(values, inner, f"{type(self).__name__} has no parameter")
        renamed = {f"{inner[name][0]}.{inner[name][2]}": value for name, value in values.items()}
        return self._replace(model=self.model(renamed))

    def build_inner_model(self) -> Model:
        """Return the wrapped model with its omitted initial values set to zero."""
        return self.bind(self.values).model

    def get_coefficient_labels(self, field: str) -> Sequence[str]:
        return self.get_inner_parameters()[field][1].labels
