"""Symbolic scalars, which record the NumPy operations that a process applies to them."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import special

from . import interpreter as ops


class Tape:
    """A list of recorded operations, without duplicates. Node 0 is the constant 0."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int, int, int], int] = {}
        self.constants: dict[float, int] = {}
        self.is_time_dependent: list[bool] = []
        self.get_node(0.0)

    def _add_node(self, key: tuple[int, int, int, int], *, is_time_dependent: bool) -> int:
        node = self.nodes.setdefault(key, len(self.nodes))
        if node == len(self.is_time_dependent):
            self.is_time_dependent.append(is_time_dependent)
        return node

    def get_node(self, value: Any) -> int:
        """Return the node of an `Expression` or of a number."""
        if type(value) is Expression:
            return value.node
        index = self.constants.setdefault(float(value), len(self.constants))
        return self._add_node((ops.CONSTANT, index, 0, 0), is_time_dependent=False)

    def create_input(self, code: int, index: int = 0) -> Expression:
        """Return input ``index`` of the kind ``code``."""
        node = self._add_node((code, index, 0, 0), is_time_dependent=code == ops.TIME_STEP)
        return Expression(self, node)

    def record(self, code: int, first: Any, second: Any = 0.0, third: Any = 0.0) -> Any:
        """Return the result of an operation: an `Expression`, or an object array for arrays."""
        if np.ndarray in (type(first), type(second), type(third)):
            record_item = np.frompyfunc(lambda *items: self.record(code, *items), 3, 1)
            return record_item(*(np.array(item, object) for item in (first, second, third)))
        a = self.get_node(first)
        b = self.get_node(second)
        c = self.get_node(third)
        flags = self.is_time_dependent
        node = self._add_node((code, a, b, c), is_time_dependent=flags[a] or flags[b] or flags[c])
        return Expression(self, node)


def _record_power(tape: Tape, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent == 2:
        return tape.record(ops.MULTIPLY, base, base)
    return tape.record(ops.POWER, base, exponent)


def _record_maximum(tape: Tape, a: Any, b: Any) -> Any:
    return tape.record(ops.WHERE, b, a, tape.record(ops.LESS, a, b))


def _record_poisson_tail(tape: Tape, count: Any, rate: Any) -> Any:
    if not isinstance(count, int):
        raise TypeError("gammainc is recorded only for an integer first argument.")
    return tape.record(ops.POISSON_TAIL, count, rate)


def _make_recorder(code: int) -> Callable[..., Any]:
    return lambda tape, *operands: tape.record(code, *operands)


_RECORDERS: dict[Any, Callable[..., Any]] = {
    np.add: _make_recorder(ops.ADD),
    np.subtract: _make_recorder(ops.SUBTRACT),
    np.multiply: _make_recorder(ops.MULTIPLY),
    np.divide: _make_recorder(ops.DIVIDE),
    np.exp: _make_recorder(ops.EXP),
    np.expm1: _make_recorder(ops.EXPM1),
    np.log: _make_recorder(ops.LOG),
    np.log1p: _make_recorder(ops.LOG1P),
    np.sin: _make_recorder(ops.SIN),
    np.cos: _make_recorder(ops.COS),
    np.less: _make_recorder(ops.LESS),
    np.power: _record_power,
    np.maximum: _record_maximum,
    np.minimum: lambda tape, a, b: tape.record(ops.WHERE, b, a, tape.record(ops.LESS, b, a)),
    np.greater: lambda tape, a, b: tape.record(ops.LESS, b, a),
    np.negative: lambda tape, a: tape.record(ops.MULTIPLY, a, -1.0),
    np.square: lambda tape, a: _record_power(tape, a, 2),
    np.sqrt: lambda tape, a: _record_power(tape, a, 0.5),
    np.absolute: lambda tape, a: _record_maximum(tape, a, -a),
    np.where: lambda tape, condition, a, b: tape.record(ops.WHERE, a, b, condition),
    special.expit: lambda tape, a: 1 / (1 + np.exp(-a)),
    special.gammainc: _record_poisson_tail,
}


def _make_operator(function: Any, *, is_reflected: bool = False) -> Callable[..., Any]:
    record = _RECORDERS[function]
    if is_reflected:
        return lambda self, other: record(self.tape, other, self)
    return lambda self, *others: record(self.tape, self, *others)


class Expression:
    """A scalar on a `Tape`. Any operation that cannot be recorded raises an exception."""

    __slots__ = ("node", "tape")

    def __init__(self, tape: Tape, node: int) -> None:
        self.tape = tape
        self.node = node

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        return self.__array_function__(ufunc, (), inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function is np.size:
            return 1
        if options or function not in _RECORDERS:
            return NotImplemented
        return _RECORDERS[function](self.tape, *inputs)

    def __bool__(self) -> NoReturn:
        raise TypeError("A condition on a parameter or a time step cannot be recorded.")

    def __eq__(self, other: object) -> NoReturn:
        # The default would compare identities, and record the wrong branch without any error.
        raise TypeError("An equality test cannot be recorded.")

    __hash__ = None  # type: ignore[assignment]
    __add__ = _make_operator(np.add)
    __radd__ = _make_operator(np.add, is_reflected=True)
    __sub__ = _make_operator(np.subtract)
    __rsub__ = _make_operator(np.subtract, is_reflected=True)
    __mul__ = _make_operator(np.multiply)
    __rmul__ = _make_operator(np.multiply, is_reflected=True)
    __truediv__ = _make_operator(np.divide)
    __rtruediv__ = _make_operator(np.divide, is_reflected=True)
    __pow__ = _make_operator(np.power)
    __rpow__ = _make_operator(np.power, is_reflected=True)
    __lt__ = _make_operator(np.less)
    __gt__ = _make_operator(np.greater)
    __neg__ = _make_operator(np.negative)
    __abs__ = _make_operator(np.absolute)
    # On an object array, a ufunc calls each item's method of the same name.
    exp = _make_operator(np.exp)
    expm1 = _make_operator(np.expm1)
    sqrt = _make_operator(np.sqrt)
