"""The map from unconstrained parameter vectors to a batch of systems, prepared once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._types import Array
from ....model.parameter_space import Coordinate
from ..arrays import System
from ..layout import Layout, ParameterValues, Timeline
from ..terms import DenseTerm
from . import interpreter
from .expression import Tape
from .interpreter import Program, run_program

# The program runs once for each distinct time step. With more of them than this, NumPy's vectorized
# evaluation is faster, in spite of its finite differences.
_MAX_TIME_STEPS = 256


class SystemMap(NamedTuple):
    """A recorded `Layout.assemble_system`, with exact derivatives."""

    program: Program
    template: System  # its parameter-dependent arrays have a batch size of 1

    def assemble_system(self, vectors: Array, series_index: Array) -> TracedAssembly:
        """Build one system for each row of ``vectors``, on the series ``series_index``."""
        program = self.program
        template = self.template
        batch_size = len(vectors)
        state_count = template.mean.shape[1]
        table = np.empty((batch_size, program.time_steps.shape[1], len(program.table_nodes)))
        static = np.empty((batch_size, len(program.static_nodes)))
        work = np.zeros((4, len(program.nodes)))
        run_program(program, vectors, series_index, table, static, np.empty((0, 0)), work)
        loading_start = state_count * (state_count + 1)
        covariance = static[:, state_count:loading_start].copy()
        system = template._replace(
            series_index=series_index,
            table=table,
            mean=static[:, :state_count].copy(),
            covariance=covariance.reshape(batch_size, state_count, state_count),
            loading=static[:, loading_start:].copy().reshape(batch_size, -1, state_count),
        )
        return TracedAssembly(system, program, vectors)


class TracedAssembly(NamedTuple):
    """A `DifferentiableSystem` that runs ``program`` in reverse."""

    system: System
    program: Program
    vectors: Array

    def compute_gradient(self, gradient: System) -> Array:
        batch_size = len(self.vectors)
        # ``gradient.loading`` is empty unless it is needed, and is last for that reason.
        arrays = gradient.mean, gradient.covariance, gradient.loading
        static = np.concatenate([array.reshape(batch_size, -1) for array in arrays], axis=1)
        out = np.zeros(self.vectors.shape)
        work = np.zeros((4, len(self.program.nodes)))
        series_index = self.system.series_index
        run_program(self.program, self.vectors, series_index, gradient.table, static, out, work)
        return out


def _create_symbolic_values(
    tape: Tape, coordinates: Sequence[Coordinate], fixed_values: ParameterValues
) -> tuple[Mapping[str, Mapping[str, Any]], list[Array]]:
    """Return the parameters as scalars or (coefficients, 1), and the columns that they read."""
    columns: list[Array] = []
    items: dict[tuple[str, str], list[Any]] = {}
    for owner, fields in fixed_values.items():
        for field, value in fields.items():
            if type(value) is float:
                items[owner, field] = [value]
                continue
            items[owner, field] = [
                tape.create_input(interpreter.SERIES_VALUE, len(columns) + index)
                for index in range(value.shape[1])
            ]
            columns.extend(value[..., 0].T)
    for index, coordinate in enumerate(coordinates):
        unconstrained = tape.create_input(interpreter.COORDINATE, index)
        field_items = items[coordinate.owner, coordinate.field]
        field_items[coordinate.item_index] = coordinate.interval.constrain(unconstrained)
    values: dict[str, dict[str, Any]] = {owner: {} for owner in fixed_values}
    for (owner, field), field_items in items.items():
        is_scalar = len(field_items) == 1
        values[owner][field] = (
            field_items[0] if is_scalar else np.array(field_items, object)[:, None]
        )
    return values, columns


def _record_entries(tape: Tape, layout: Layout, values: ParameterValues, nodes: System) -> None:
    """Record every term, and write each entry's node into the arrays of ``nodes``."""
    time_step: Any = tape.create_input(interpreter.TIME_STEP)
    get_nodes = np.frompyfunc(tape.get_node, 1, 1)
    for term in layout.terms:
        entries = term.compute_entries(values[term.name], time_step, layout.backward)
        for entry, view in zip(entries, term.iter_views(nodes), strict=True):
            view[...] = get_nodes(entry) if type(entry) is np.ndarray else tape.get_node(entry)
    if layout.output_masks is not None:
        nodes.loading[:] *= layout.output_masks.astype(np.intp)


def trace_system_map(
    layout: Layout,
    timeline: Timeline,
    coordinates: Sequence[Coordinate],
    fixed_values: ParameterValues,
) -> SystemMap | None:
    """Record the map, or return None if `Layout.assemble_system` must be used instead.

    Each of ``fixed_values`` is a float or an array (series, items, 1). ``coordinates`` replace
    their items.
    """
    has_dense_term = any(isinstance(term, DenseTerm) for term in layout.terms)
    # A mask selects nodes. The joint system of shared factors has loadings in place of masks.
    masks = layout.output_masks
    has_output_weights = masks is not None and not np.isin(masks, (0, 1)).all()
    if has_dense_term or has_output_weights or timeline.time_steps.shape[1] > _MAX_TIME_STEPS:
        return None
    tape = Tape()
    values, columns = _create_symbolic_values(tape, coordinates, fixed_values)
    nodes = layout.allocate_system(timeline, np.zeros(1, np.intp), 1, np.intp)
    try:
        _record_entries(tape, layout, values, nodes)
    except Exception:
        # A user's process may apply any function to its arguments. If the error is not caused by
        # the symbolic values, the direct evaluation raises it again.
        return None
    operations = np.array([*tape.nodes], np.intp)
    has_free_loading = bool((operations[nodes.loading, 0] != interpreter.CONSTANT).any())
    program = Program(
        operations,
        np.argsort(tape.is_time_dependent, kind="stable"),
        tape.is_time_dependent.count(False),
        np.array([*tape.constants], float),
        np.reshape(columns, (-1, len(timeline.time_steps))).T.astype(float, order="C"),
        timeline.time_steps,
        nodes.table.ravel(),
        np.concatenate([nodes.mean, nodes.covariance, nodes.loading], axis=None),
    )
    return SystemMap(program, nodes._replace(has_free_loading=has_free_loading))
