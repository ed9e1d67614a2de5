"""The map from unconstrained vectors to parameter values and systems, for a batch of series."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from ..inference.system.arrays import DifferentiableSystem, System
from ..inference.system.layout import (
    TIME_STEP_CHUNK_SIZE,
    Assembly,
    Layout,
    LazyAssembly,
    ParameterValues,
    Timeline,
)
from ..inference.system.tracing.system_map import SystemMap, trace_system_map
from ..model.parameter_space import Coordinate


class _PerturbedAssembly(NamedTuple):
    """A `DifferentiableSystem` that uses central differences with ``steps`` (batch, size)."""

    assembly: Assembly | LazyAssembly
    free_indices: Mapping[str, list[int]]
    steps: Array | None

    @property
    def system(self) -> System:
        return self.assembly.system

    def compute_gradient(self, gradient: System) -> Array:
        assert self.steps is not None
        differences = np.zeros(self.steps.shape)
        for owner, difference in self.assembly.compute_differences(gradient).items():
            differences[:, self.free_indices[owner]] = np.transpose(difference)
        return differences / (2 * self.steps)


class ParameterMap:
    """What stays constant between evaluations: the structure, the times and the fixed values.

    Each of ``fixed_values`` is a float or an array (series, items, 1), in which ``coordinates``
    replace their items.
    """

    def __init__(
        self,
        layout: Layout,
        timeline: Timeline,
        coordinates: Sequence[Coordinate],
        fixed_values: ParameterValues,
    ) -> None:
        self.layout = layout
        self.timeline = timeline
        self.coordinates = coordinates
        self.fixed_values = fixed_values
        self.free_indices = {
            owner: [i for i, coordinate in enumerate(coordinates) if coordinate.owner == owner]
            for owner in fixed_values
        }

    @cached_property
    def system_map(self) -> SystemMap | None:
        """The recorded map to the system's arrays, or None if it cannot be recorded."""
        return trace_system_map(self.layout, self.timeline, self.coordinates, self.fixed_values)

    def compute_values(
        self,
        vectors: Array,
        series_index: Array,
        steps: Array | None = None,
        owners: Iterable[str] | None = None,
    ) -> ParameterValues:
        """Return the values of ``owners`` (by default all) at ``vectors``, in natural units.

        With ``steps``, shaped like ``vectors``, they include perturbations for central differences.
        """
        by_owner = {}
        for owner in self.fixed_values if owners is None else owners:
            free_indices = self.free_indices[owner]
            fields = {
                field: value if type(value) is float else value[series_index]
                for field, value in self.fixed_values[owner].items()
            }
            perturbation_count = 1 if steps is None else 1 + 2 * len(free_indices)
            for slot, index in enumerate(free_indices):
                coordinate = self.coordinates[index]
                perturbed = vectors[None, :, index].repeat(perturbation_count, axis=0)
                if steps is not None:
                    perturbed[1 + slot] += steps[:, index]
                    perturbed[1 + slot + len(free_indices)] -= steps[:, index]
                natural = coordinate.interval.constrain(perturbed)
                field_value: Any = fields[coordinate.field]
                if isinstance(field_value, float):
                    fields[coordinate.field] = natural[:, :, None, None]
                    continue
                if field_value.ndim == 3:
                    field_value = field_value[None].repeat(perturbation_count, axis=0)
                    fields[coordinate.field] = field_value
                field_value[:, :, coordinate.item_index, 0] = natural
            by_owner[owner] = fields
        return by_owner

    def assemble_system(
        self, vectors: Array, series_index: Array, steps: Array | None = None
    ) -> DifferentiableSystem:
        """Build the systems at ``vectors``. A gradient may need the finite-difference ``steps``."""
        if self.system_map is not None:
            return self.system_map.assemble_system(vectors, series_index)
        values = self.compute_values(vectors, series_index, steps)
        is_lazy = steps is not None and self.timeline.time_steps.shape[1] > 2 * TIME_STEP_CHUNK_SIZE
        assemble = self.layout.assemble_lazily if is_lazy else self.layout.assemble_system
        assembly = assemble(values, self.timeline, series_index)
        return _PerturbedAssembly(assembly, self.free_indices, steps)
