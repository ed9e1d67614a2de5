"""The position of one leaf in a system's arrays, and the values that it writes there."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..._types import Array
from ...model.components.custom_system import CustomSystem
from ...model.components.discretization import pad_with_zeros
from ...model.distributions import (
    Law,
    flatten_entries,
    from_dense,
    reverse_stationary_transition,
    to_dense,
)
from ...model.leaf import Leaf
from ...model.parameter_values import is_sequence
from .arrays import System


@dataclass(frozen=True)
class Term:
    """One leaf's range of states, ``start:stop``, and its offset in the transition table."""

    name: str
    leaf: Leaf
    start: int
    stop: int
    size: int  # states per coefficient
    table_offset: int
    table_count: int  # 1 if the coefficients share a transition, else one each

    @cached_property
    def entry_count(self) -> int:
        """The number of table entries in one transition: matrix, noise covariance and offset."""
        return self.size * (2 * self.size + 1)

    def list_blocks(self) -> list[tuple[int, int, int]]:
        """Return (first state, size, table offset) for each coefficient."""
        stride = self.entry_count * (self.table_count > 1)
        first_states = range(self.start, self.stop, self.size)
        return [
            (first_state, self.size, self.table_offset + i * stride)
            for i, first_state in enumerate(first_states)
        ]

    def fill_design(self, local_times: Array, X: Mapping[Hashable, Array], out: Array) -> None:
        """Write the leaf's columns of the design."""
        start = self.start
        stop = self.stop
        size = self.size
        observed = self.leaf.process.observed
        first_columns = out[:, start:stop:size]
        self.leaf.fill_design(local_times, X, first_columns)
        for i in range(size - 1, -1 + (observed[0] == 1.0), -1):
            np.multiply(first_columns, observed[i], out=out[:, start + i : stop : size])

    def compute_entries(
        self, values: Mapping[str, Any], time_steps: Array, backward: bool
    ) -> list[Any]:
        """Return the parameter-dependent arrays of the leaf, in the order of `iter_views`."""
        leaf = self.leaf._replace_unchecked(values)
        process = leaf.process
        transition = (
            process.reverse_transition(time_steps) if backward else process.transition(time_steps)
        )
        if len(transition.matrix) != self.size:
            raise ValueError(
                f"{type(process).__name__}'s transition has {len(transition.matrix)} states. Name "
                "each in state_names."
            )
        return (
            flatten_entries(transition)
            + flatten_entries(process.initial())
            + [leaf.compute_design_weights()]
        )

    def iter_views(self, system: System) -> Iterator[Array]:
        """Yield the view of ``system`` that receives each array of `compute_entries`."""
        batch_size, state_count = system.mean.shape
        start = self.start
        stop = self.stop
        size = self.size
        entry_count = self.entry_count
        for entry in range(self.table_offset, self.table_offset + entry_count):
            yield system.table.mT[
                :, entry : self.table_offset + entry_count * self.table_count : entry_count
            ]
        for i in range(start, start + size):
            yield system.mean[:, i:stop:size, None]
        flat = system.covariance.reshape(batch_size, -1, 1)
        for i in range(start, start + size):
            for j in range(start, start + size):
                yield flat[:, i * state_count + j : stop * state_count : size * (state_count + 1)]
        if system.loading.shape[1]:
            yield (
                system.loading[:, :, start:stop]
                .reshape(batch_size, -1, self.leaf.coefficient_count, size)
                .swapaxes(0, 1)
            )


class DenseTerm(Term):
    """The term of a `CustomSystem`, whose entries are (perturbations, batch, ...) matrices."""

    leaf: Any

    def fill_design(self, local_times: Array, X: Mapping[Hashable, Array], out: Array) -> None:
        # A linear system's weights are in the loading. Linearization writes a nonlinear one's
        # design.
        out[:, self.start : self.stop] = (
            self.leaf.is_linear or np.array(self.leaf.state_names) == "_remainder"
        )

    def compute_entries(
        self, values: Mapping[str, Any], time_steps: Array, backward: bool
    ) -> list[Any]:
        leaf = self.leaf
        time_steps = time_steps[:, 0]
        if leaf.is_linear:
            system = leaf.build_matrices(values)
            mean = system.mean
            covariance = system.covariance
            output = system.output
            matrix, noise = leaf.discretize_dynamics(system, time_steps)
        else:
            mean = pad_with_zeros(leaf.evaluate_matrix("initial_mean", values), (self.size,))
            covariance = pad_with_zeros(
                leaf.evaluate_matrix("initial_cov", values), (self.size, self.size)
            )
            matrix, noise, output = *np.zeros((2, 1, 1, 1, self.size, self.size)), 1.0
        if backward:
            initial = Law(
                np.moveaxis(mean, -1, 0)[..., None],
                np.moveaxis(covariance, (-2, -1), (0, 1))[..., None],
            )
            reversed_transition = (
                reverse_stationary_transition(
                    initial, from_dense(matrix, noise, 0 * matrix[..., 0])
                )
                if leaf.is_linear and not leaf.inputs
                else None
            )
            if reversed_transition is None:
                raise ValueError(
                    f"{type(leaf).__name__} has no values before the first observation. Ask for "
                    "later times."
                )
            matrix, noise, _ = to_dense(reversed_transition)
        flat = [
            array.reshape(*array.shape[:3], self.size**2).swapaxes(2, 3)
            for array in (matrix, noise)
        ]
        return [*flat, 0.0, mean[..., None], covariance, output]

    def iter_views(self, system: System) -> Iterator[Array]:
        block = slice(self.start, self.stop)
        square = self.size**2
        yield from np.split(
            system.table.mT[:, self.table_offset : self.table_offset + self.entry_count],
            [square, 2 * square],
            axis=1,
        )
        yield from (system.mean[:, block, None], system.covariance[:, block, block])
        if system.loading.shape[1]:
            yield system.loading[:, :, block]


class EmptyTerm(Term):
    """The term of a leaf that adds no states, such as `Volatility`."""

    def list_blocks(self) -> list[tuple[int, int, int]]:
        return []

    def fill_design(self, local_times: Array, X: Mapping[Hashable, Array], out: Array) -> None:
        """Write nothing."""

    def compute_entries(
        self, values: Mapping[str, Any], time_steps: Array, backward: bool
    ) -> list[Any]:
        return [1.0]

    def iter_views(self, system: System) -> Iterator[Array]:
        yield np.empty(0)


def build_term(name: str, leaf: Leaf, start: int, table_offset: int, *, backward: bool) -> Term:
    """Return the term of ``leaf``, from state index ``start`` and table entry ``table_offset``."""
    process = leaf.process
    size = len(leaf.process.state_names)
    if isinstance(leaf, CustomSystem):
        return DenseTerm(name, leaf, start, start + size, size, table_offset, 1)
    if not size:
        return EmptyTerm(name, leaf, start, start, 0, table_offset, 0)
    sequence_fields = [field for field, value in process.values.items() if is_sequence(value)]
    if sequence_fields and process is leaf:
        raise ValueError(
            f"{name}.{sequence_fields[0]} must be one value. Sequences are for the coefficients of "
            "Seasonal and Regression."
        )
    # A backward transition also depends on the initial distribution.
    transitions_differ = any(
        backward or not process.roles[field].is_initial for field in sequence_fields
    )
    table_count = leaf.coefficient_count if transitions_differ or leaf.scales_noise else 1
    return Term(
        name, leaf, start, start + size * leaf.coefficient_count, size, table_offset, table_count
    )
