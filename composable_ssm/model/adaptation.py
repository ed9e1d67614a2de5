"""Completing and validating a model's structure from the shape of its data."""

from collections.abc import Hashable
from functools import lru_cache

from .base import Model
from .durations import Days
from .families.multi_output import Families
from .leaf import DataShape, Leaf
from .parameter_values import is_sequence
from .tree import build_tree_like


def validate_time_units(model: Model, *, in_days: bool) -> None:
    """Raise ValueError for numeric durations with datetimes, or `Days` with numeric times."""
    for leaf in () if in_days else model.leaves:
        if leaf.is_dated:
            raise ValueError(
                f"The times are numbers, but {type(leaf).__name__} needs dates. Convert them with "
                "pd.to_datetime(times, unit=...)."
            )
    feature_durations = [
        (f"{type(stage).__name__} {name}", duration)
        for feature in model.features
        for stage in feature.stages
        for name, duration in stage.get_durations().items()
    ]
    for name, duration in model.durations + feature_durations:
        if in_days and not isinstance(duration, Days):
            raise ValueError(
                f"The times are dates, so {name}={duration:g} could mean hours or days. Write a "
                f"duration, such as '{duration:g}h', '{duration:g}D' or 'year'."
            )
        if not in_days and isinstance(duration, Days):
            raise ValueError(
                f"The times are numbers, so {name} cannot be the duration "
                f"{duration.spelling or duration!r}. Write a number in the times' own unit, or "
                "convert the times with pd.to_datetime(times, unit=...)."
            )


def adapt_model(
    model: Model, data: DataShape, output_names: tuple[Hashable, ...] | None = None
) -> Model:
    """Adapt each leaf to ``data``, and copy single-output leaves for each output."""
    return _adapt_model_cached(model, id(model), data, output_names)


# Cached, because validating the matrices again costs more than filtering. `model_id` separates
# equal models, whose tree structure or duration strings may differ.
@lru_cache(maxsize=32)
def _adapt_model_cached(
    model: Model, model_id: int, data: DataShape, output_names: tuple[Hashable, ...] | None
) -> Model:
    leaves = [leaf.adapt_to_data(data) for leaf in model.leaves]
    column_count = data.output_count
    output_count = max(leaf.output_count for leaf in leaves)
    if column_count not in (None, output_count) or any(
        leaf.output_count not in (1, output_count) for leaf in leaves
    ):
        raise ValueError(
            "The systems have "
            f"{[leaf.output_count for leaf in leaves if leaf.is_system]} outputs, but y "
            f"has {column_count or output_count} columns. Give a column for each output, NaN where "
            "it was not read."
        )

    def copy_for_outputs(leaf: Leaf, name: str) -> Model:
        if output_names and leaf.output_count == output_count > 1:
            return leaf._replace(output_names=leaf.signal_names or output_names)
        if leaf.output_count == output_count or leaf.on_output is not None:
            return leaf
        return sum(
            leaf._replace(
                name=f"{name}_{i}", on_output=i, family=None if i else leaf.explicit_family
            )
            for i in range(output_count)
        )  # type: ignore[return-value]

    model = build_tree_like(model, map(copy_for_outputs, leaves, model.names, strict=True))
    family = model.family
    sizes = (
        [len(family.members)]
        if isinstance(family, Families)
        else [len(value) for value in family.values.values() if is_sequence(value)]
    )
    if any(size != output_count for size in sizes):
        raise ValueError(
            f"There are {output_count} outputs, so the family {family!r} needs one value for all, "
            f"or {output_count}."
        )
    return model
