"""Compilation of a user's Python function into a loop over many states."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CellType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import is_jitted

from ..._types import Array

# (t, states (count, size), inputs, parameters, out), where `out` has a row for each state vector.
BATCHED_SIGNATURE = types.void(
    types.float64,
    types.float64[:, ::1],
    types.float64[::1],
    types.float64[::1],
    types.float64[:, ::1],
)

_LOOP_TEMPLATE = """
def loop(t, states, u, values, out):
    for i in range(len(states)):
        result = np.asarray(function({arguments})).ravel()
        if len(result) != {length}:
            raise ValueError("The {label} function must always return the same shape.")
        for j in range(len(result)):
            out[i, {index}] = result[j]
"""


def _unwrap_jitted(function: Any) -> Any:
    return function.py_func if is_jitted(function) else function


def list_required_arguments(function: Callable[..., Any]) -> list[str]:
    """List the arguments of a user's function that have no default."""
    parameters = inspect.signature(_unwrap_jitted(function)).parameters
    return [name for name, parameter in parameters.items() if parameter.default is parameter.empty]


@cache
def _list_referenced_names(code: CodeType) -> tuple[str, ...]:
    """List the global and attribute names in ``code``, including its nested functions."""
    nested = [
        name
        for inner in code.co_consts
        if inspect.iscode(inner)
        for name in _list_referenced_names(inner)
    ]
    return (*code.co_names, *nested)


def _get_referenced_globals(function: Any) -> dict[str, Any]:
    """Return the globals that ``function`` references, resolving lazy imports for numba."""
    scope = function.__globals__
    referenced = {
        name: scope[name] for name in _list_referenced_names(function.__code__) if name in scope
    }
    return {
        name: value.resolve() if isinstance(value, LazyImportType) else value
        for name, value in referenced.items()
    }


def _compute_cache_key(function: Any, callers: tuple[Any, ...] = ()) -> Hashable:
    """Return a hashable key of a function's code and its current globals, closure and defaults."""
    function = _unwrap_jitted(function)
    if not inspect.isfunction(function) or function in callers:
        return function
    names = _list_referenced_names(function.__code__)

    def freeze_value(value: Any, modules: tuple[ModuleType, ...] = ()) -> Hashable:
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, tuple):
            return tuple(map(freeze_value, value))
        if is_jitted(value):
            return _compute_cache_key(value, (*callers, function))
        if isinstance(value, ModuleType) and value not in modules:
            referenced = [name for name in names if name in value.__dict__]
            return value, *(
                freeze_value(getattr(value, name), (*modules, value)) for name in referenced
            )
        return (type(value), value) if isinstance(value, Hashable) else id(value)

    global_values = _get_referenced_globals(function).values()
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, freeze_value((*global_values, *closure_values, function.__defaults__))


@dataclass(frozen=True)
class FunctionSnapshot:
    """A function and its current globals: the compilation cache key, as numba freezes globals."""

    function: Callable[..., Any] = field(compare=False)
    cache_key: Hashable

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> FunctionSnapshot:
        """Capture the current state of ``function``."""
        return cls(function, _compute_cache_key(function))


def _recompile_function(function: Any, callers: tuple[Any, ...] = ()) -> Any:
    """Compile ``function`` and the jitted helpers that it calls, with bounds checking."""
    if function in callers:
        return function
    source = _unwrap_jitted(function)

    def recompile_value(value: Any) -> Any:
        return _recompile_function(value, (*callers, function)) if is_jitted(value) else value

    if inspect.isfunction(source):
        referenced = {
            name: recompile_value(value) for name, value in _get_referenced_globals(source).items()
        }
        scope = source.__globals__ | referenced
        cells = tuple(
            CellType(recompile_value(cell.cell_contents)) for cell in source.__closure__ or ()
        )
        source = FunctionType(source.__code__, scope, source.__name__, source.__defaults__, cells)
    return numba.njit(source, error_model="numpy", boundscheck=True)


@lru_cache(maxsize=256)
def compile_batched_loop(
    snapshot: FunctionSnapshot, label: str, named: tuple[str, ...], length: int, *, diagonal: bool
) -> Any:
    """Compile a `BATCHED_SIGNATURE` loop for a function that returns ``length`` numbers.

    With ``diagonal`` they are written to the diagonal of a square matrix.
    """
    function = snapshot.function
    expressions = {"t": "t", "x": "states[i]", "u": "u"}
    positional_names = iter(
        [name for name in expressions if name not in list_required_arguments(function)]
    )
    call_arguments = [
        f"values[{named.index(name)}]"
        if name in named
        else expressions[name if name in expressions else next(positional_names)]
        for name in list_required_arguments(function)
    ]
    scope = {"np": np, "function": _recompile_function(function)}
    index_expression = f"j * {length + 1}" if diagonal else "j"
    # numba cannot pass arguments by name, so generate the source of the call.
    exec(
        _LOOP_TEMPLATE.format(
            arguments=", ".join(call_arguments), length=length, label=label, index=index_expression
        ),
        scope,
    )
    try:
        return numba.njit(BATCHED_SIGNATURE, nogil=True)(scope["loop"])
    except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
        lines = filter(str.strip, str(error).splitlines())
        cause = next(line for line in lines if not line.startswith("Failed in"))
        raise TypeError(
            f"The {label} function {function.__name__!r} cannot be compiled by numba: {cause} "
            "Use only arithmetic, math and NumPy on floats, return np.array([...]), and put "
            "@numba.njit on any function that it calls."
        ) from error


@cache
def compile_constant_loop(length: int) -> Any:
    """Compile a loop that writes the last ``length`` parameters to each row of ``out``."""

    @numba.njit(BATCHED_SIGNATURE, nogil=True)
    def fill_constants(t: float, states: Array, u: Array, values: Array, out: Array) -> None:
        constants = values[len(values) - length :]
        for i in range(len(states)):
            for j in range(length):  # several times faster than slice assignment
                out[i, j] = constants[j]

    return fill_constants


@lru_cache(maxsize=256)
def compile_with_jacobian(function: Any, jacobian: Any) -> Any:
    """Compile a `BATCHED_SIGNATURE` loop that evaluates ``function`` and ``jacobian`` at one state.

    For ``states[0]``, ``out[0]`` receives the value and ``out[1 + j]`` its derivative in state j.
    """

    @numba.njit(BATCHED_SIGNATURE, nogil=True)
    def evaluate_tangent(t: float, states: Array, u: Array, values: Array, out: Array) -> None:
        size = states.shape[1]
        width = out.shape[1]
        function(t, states[:1], u, values, out[:1])
        flat_jacobian = out[1 + size :].reshape((1, width * size))  # scratch rows
        jacobian(t, states[:1], u, values, flat_jacobian)
        for row in range(width):
            for column in range(size):
                out[1 + column, row] = flat_jacobian[0, row * size + column]

    return evaluate_tangent
