"""The evaluation of a recorded program, and its gradient by reverse-mode differentiation."""

import math
from typing import NamedTuple

from ...._compile import kernel, routine
from ...._types import Array

# Operation codes. A node is a row (code, first, second, third), whose operands are earlier nodes.
# For the first four codes, ``first`` is an index into the corresponding input.
CONSTANT, COORDINATE, SERIES_VALUE, TIME_STEP = range(4)
ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, EXP, EXPM1, LOG, LOG1P, SIN, COS = range(4, 15)
LESS, WHERE, POISSON_TAIL = range(15, 18)


class Program(NamedTuple):
    """Scalar operations in order of evaluation, and the node that each system entry takes."""

    nodes: Array  # (nodes, 4)
    # The order of evaluation. The first ``static_count`` nodes do not depend on the time step.
    order: Array
    static_count: int
    constants: Array
    series_values: Array  # (series, values): fixed parameters that differ between series
    time_steps: Array  # (series, distinct time steps)
    table_nodes: Array  # (entries,)
    static_nodes: Array  # of the flattened mean, covariance and loading


@routine
def _compute_poisson_tail(count: float, rate: float) -> tuple[float, float]:
    """Return P(Poisson(``rate``) ≥ ``count``), accurate for a small rate, and its derivative."""
    term = math.exp(-rate)
    lower_tail = 0.0
    derivative = 0.0
    k = 1.0
    while k <= count:
        lower_tail += term
        derivative = term
        term *= rate / k
        k += 1.0
    if not lower_tail > 0.99:
        return 1.0 - lower_tail, derivative
    upper_tail = 0.0
    while term > 1e-17 * upper_tail:
        upper_tail += term
        term *= rate / k
        k += 1.0
    return upper_tail, derivative


@routine
def _apply_operation(code: int, a: float, b: float, c: float) -> tuple[float, float, float]:
    """Return the result of an operation, and its derivatives with respect to ``a`` and ``b``."""
    if code == MULTIPLY:
        return a * b, b, a
    if code == ADD:
        return a + b, 1.0, 1.0
    if code == SUBTRACT:
        return a - b, 1.0, -1.0
    if code == DIVIDE:
        return a / b, 1.0 / b, -(a / b) / b
    if code == EXP:
        return math.exp(a), math.exp(a), 0.0
    if code == EXPM1:
        return math.expm1(a), math.exp(a), 0.0
    if code == POWER:
        power = math.pow(a, b)
        return power, b * math.pow(a, b - 1.0), power * math.log(a) if a > 0.0 else 0.0
    if code == LOG:
        return math.log(a), 1.0 / a, 0.0
    if code == LOG1P:
        return math.log1p(a), 1.0 / (1.0 + a), 0.0
    if code == SIN:
        return math.sin(a), math.cos(a), 0.0
    if code == COS:
        return math.cos(a), -math.sin(a), 0.0
    if code == LESS:
        return 1.0 if a < b else 0.0, 0.0, 0.0
    if code == WHERE:
        return (a, 1.0, 0.0) if c != 0.0 else (b, 0.0, 1.0)
    tail, derivative = _compute_poisson_tail(a, b)
    return tail, 0.0, derivative


@routine
def _evaluate_nodes(
    program: Program, order: Array, vector: Array, series: int, time_step: float, work: Array
) -> None:
    """Set rows 0 to 2 of ``work`` to the value and two derivatives of each node in ``order``."""
    nodes = program.nodes
    for node in order:
        code = nodes[node, 0]
        first = nodes[node, 1]
        if code > TIME_STEP:
            work[0, node], work[1, node], work[2, node] = _apply_operation(
                code, work[0, first], work[0, nodes[node, 2]], work[0, nodes[node, 3]]
            )
        elif code == CONSTANT:
            work[0, node] = program.constants[first]
        elif code == COORDINATE:
            work[0, node] = vector[first]
        elif code == SERIES_VALUE:
            work[0, node] = program.series_values[series, first]
        else:
            work[0, node] = time_step


@routine
def _propagate_adjoints(nodes: Array, order: Array, work: Array, gradient: Array) -> None:
    """Move the adjoints in row 3 of ``work`` from the nodes in ``order`` to their operands."""
    for position in range(len(order) - 1, -1, -1):
        node = order[position]
        adjoint = work[3, node]
        work[3, node] = 0.0
        # Skipping zeros keeps the NaN of a branch that WHERE rejected out of the gradient.
        if adjoint == 0.0:
            continue
        if nodes[node, 0] == COORDINATE:
            gradient[nodes[node, 1]] += adjoint
        elif nodes[node, 0] > TIME_STEP:
            for operand in range(1, 3):
                if work[operand, node] != 0.0:
                    work[3, nodes[node, operand]] += adjoint * work[operand, node]


@kernel
def run_program(
    program: Program,
    vectors: Array,
    series_index: Array,
    table: Array,
    static: Array,
    gradient: Array,
    work: Array,
) -> None:
    """Fill ``table`` and ``static`` for each row of ``vectors``, if ``gradient`` has no rows.

    Otherwise they hold a function's derivatives with respect to those entries, and its derivatives
    with respect to ``vectors`` are added to ``gradient``. ``work`` is zeros of shape (4, nodes).
    """
    static_order = program.order[: program.static_count]
    step_order = program.order[program.static_count :]
    is_reverse = len(gradient) > 0
    for element in range(len(vectors)):
        series = series_index[element]
        _evaluate_nodes(program, static_order, vectors[element], series, 0.0, work)
        for step in range(table.shape[1]):
            time_step = program.time_steps[series, step]
            _evaluate_nodes(program, step_order, vectors[element], series, time_step, work)
            for entry in range(table.shape[2]):
                if is_reverse:
                    work[3, program.table_nodes[entry]] += table[element, step, entry]
                else:
                    table[element, step, entry] = work[0, program.table_nodes[entry]]
            if is_reverse:
                _propagate_adjoints(program.nodes, step_order, work, gradient[element])
        for entry in range(static.shape[1]):
            if is_reverse:
                work[3, program.static_nodes[entry]] += static[element, entry]
            else:
                static[element, entry] = work[0, program.static_nodes[entry]]
        if is_reverse:
            _propagate_adjoints(program.nodes, static_order, work, gradient[element])
