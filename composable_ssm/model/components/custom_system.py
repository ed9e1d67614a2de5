"""The base class of systems with user-defined dynamics."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from ..._types import Array
from ..durations import Days
from ..leaf import DataShape, Leaf
from ..parameter_roles import ROLES, DefaultPrior, Role
from ..parameter_values import ESTIMATED, Matrix, Value, is_fixed, validate_value
from ..record import validate_choice
from ..registry import register_function
from .user_functions import list_required_arguments

Shape = tuple[int | None, ...]

# Rounding can make a singular covariance's eigenvalue negative, by this fraction of its entries.
_EIGENVALUE_TOLERANCE = 1e-10
# The default ``max_step`` divides the data's time step by this, to limit the discretization error.
_DEFAULT_SUBSTEP_COUNT = 10


def _to_object_array(value: Any) -> Array:
    """Convert nested sequences to an object array, keeping each prior as one element."""
    if type(value) not in (list, tuple):
        return np.asarray(value, object)
    rows = [
        _to_object_array(row)
        if not isinstance(row, DefaultPrior)
        else Matrix([row]).__array__(object)
        for row in value
    ]
    if len({row.shape for row in rows}) != 1:
        raise ValueError(f"The rows of {value!r} differ in length. Give a full matrix.")
    return np.stack(rows)


def _is_nan(item: Any) -> bool:
    return isinstance(item, float) and math.isnan(item)


def _is_covariance(matrix: Matrix) -> bool:
    array = np.asarray(matrix)
    return (
        np.allclose(array, array.T)
        and np.linalg.eigvalsh(array)[0] >= -_EIGENVALUE_TOLERANCE * np.abs(array).max()
    )


class CustomSystem(Leaf):
    """A system with dense states, inputs from ``X``, and any number of outputs.

    Its matrices are parameters. Each is given in full, or with ``None``, NaN or a prior in the
    entries to estimate, or as a function whose arguments are among the ``named`` parameters.

    Parameters
    ----------
    states : int, optional
        The number of states, if no matrix determines it.
    inputs : column names, optional
        The columns of ``X`` that form u, under a zero-order hold. By default, all.
    outputs : int, optional
        By default, as many as ``y`` has columns.
    output_names : sequence, optional
        The columns of ``y``, in the system's order. A fit sets them, so that later data are
        matched by name.
    named : mapping, optional
        Each named parameter's value, prior or ``None``.
    """

    _: KW_ONLY
    states: int | None = None
    inputs: Any = None
    outputs: int | None = None
    output_names: Any = None
    named: Any = None

    # The dimensions of each matrix, as the names of the attributes that give their sizes.
    # "noises", the number of columns of a noise factor, has no attribute and may be any size.
    _shapes: ClassVar[dict[str, tuple[str, ...]]] = {}
    can_absorb_level: ClassVar[bool] = True
    is_system: ClassVar[bool] = True
    # The number of inputs, if a matrix or ``inputs`` determines it.
    width: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        class_name = type(self).__name__
        if self.inputs is not None:
            is_collection = isinstance(self.inputs, list | tuple | range | pd.Index)
            self._set_fields(inputs=tuple(self.inputs) if is_collection else (self.inputs,))
        if self.output_names is not None:
            self._set_fields(output_names=tuple(self.output_names), outputs=len(self.output_names))
        named = dict(self.named or {})
        if conflicts := named.keys() & self._fields.keys():
            raise ValueError(
                f"A named parameter cannot be called {conflicts.pop()!r}, as {class_name}'s own "
                "argument is."
            )
        for name, value in named.items():
            named[name] = validate_value(value, ROLES["entry"], f"{class_name} {name}")
        self._set_fields(named=named or None)
        for function in filter(callable, self._get_arguments().values()):
            register_function(function)
        self._check_matrices()
        initial_covariance = self._get_arguments().get("initial_cov")
        if (
            isinstance(initial_covariance, Matrix)
            and is_fixed(initial_covariance)
            and not _is_covariance(initial_covariance)
        ):
            raise ValueError(
                f"{class_name} initial_cov must be symmetric and positive semidefinite, as a "
                "covariance is."
            )

    def _check_matrices(self) -> None:
        """Validate and reshape each matrix, and infer the numbers of states, outputs and inputs."""
        width = self.inputs and len(self.inputs)
        sizes = {"states": self.states, "outputs": self.outputs, "width": width}
        # A scalar fits a matrix of any size, so process scalars last.
        for name in sorted(self._shapes, key=lambda name: np.isscalar(self.get_argument(name))):
            value = self.get_argument(name)
            dimensions = self._shapes[name]
            label = f"{type(self).__name__} {name}"
            if value is None or isinstance(value, str):
                self._set_fields(**{name: validate_value(value, ROLES["entry"], label)})
                continue
            array = _to_object_array(
                self._probe_matrix_function(name) if callable(value) else value
            )
            array = self._reshape_matrix(name, array, tuple(map(sizes.get, dimensions)))
            sizes |= dict(zip(dimensions, array.shape, strict=True))
            if not callable(value):
                entries = [None if _is_nan(item) else item for item in array.flat]
                self._set_fields(
                    **{name: Matrix(validate_value(entries, ROLES["entry"], label), array.shape)}
                )
        self._set_fields(states=sizes["states"], outputs=sizes["outputs"], width=sizes["width"])

    def _probe_matrix_function(self, name: str) -> Any:
        """Call the function for the matrix ``name`` with every argument at 1, to find its shape."""
        function = self.get_argument(name)
        validate_choice(
            list_required_arguments(function),
            self.named or (),
            f"Add it to named=: {name} takes the parameter",
        )
        return function(**dict.fromkeys(list_required_arguments(function), 1.0))

    def _reshape_matrix(self, name: str, array: Array, expected_shape: Shape) -> Array:
        """Reshape ``array`` to ``expected_shape``; a vector becomes a row, column or diagonal."""
        dimensions = self._shapes[name]
        if array.ndim < 2 == len(expected_shape):
            flat = array.ravel()
            if dimensions[1] == "noises" or dimensions[0] == dimensions[1]:
                # A noise factor or a square matrix is diagonal; a scalar fills the diagonal.
                flat = (
                    np.resize(flat, expected_shape[0])
                    if len(flat) == 1 and expected_shape[0]
                    else flat
                )
                array = np.where(np.eye(len(flat), dtype=bool), flat, 0.0)
            else:
                array = (
                    flat[None]
                    if dimensions[1] == "states" or expected_shape[0] == 1
                    else flat[:, None]
                )
        elif array.ndim == 0:
            array = np.resize(array, expected_shape[0] or 1)
        if len(set(dimensions)) < len(dimensions):  # must be square, even if the size is unknown
            expected_shape = (expected_shape[0] or len(array),) * 2
        if array.ndim != len(expected_shape) or any(
            expected not in (None, actual)
            for expected, actual in zip(expected_shape, array.shape, strict=True)
        ):
            dimension_text = " × ".join(dimensions).replace("width", "inputs")
            shape_text = ", ".join(str(expected or "any") for expected in expected_shape)
            raise ValueError(
                f"{type(self).__name__} {name} has shape {array.shape}, but must be "
                f"{dimension_text}: ({shape_text})."
            )
        return array

    @property
    def roles(self) -> Mapping[str, Role]:
        matrix_roles = {
            name: ROLES["initial_entry" if name.startswith("initial") else "entry"]
            for name in self._shapes
        }
        explicit_roles = {
            name: role
            for name, role in matrix_roles.items()
            if not callable(self.get_argument(name))
        }
        return explicit_roles | self._roles | dict.fromkeys(self.named or (), ROLES["entry"])

    @property
    def values(self) -> dict[str, Value]:
        all_arguments = self._get_arguments() | (self.named or {})
        return {
            name: all_arguments[name]
            for name in self.roles
            if all_arguments[name] is not None or not self._defaults_to_zero(name)
        }

    def _defaults_to_zero(self, name: str) -> bool:
        """Return whether the matrix ``name`` is zero if omitted, rather than estimated."""
        return False

    def bind(self, values: Mapping[str, Value]) -> Self:
        validate_choice(values, self.roles, f"{type(self).__name__} has no parameter")
        changes = {name: value for name, value in values.items() if name in self._fields}
        for name, value in changes.items():
            current_value = self.get_argument(name)
            if (
                isinstance(current_value, Matrix)
                and type(value) in (tuple, list)
                and len(value) == len(current_value)
                and not any(type(item) in (tuple, list, np.ndarray) for item in value)
            ):
                # A flat sequence lists the matrix's entries, so it takes the current shape.
                changes[name] = Matrix(value, current_value.shape)
        named = {name: values.get(name, value) for name, value in (self.named or {}).items()}
        return self._replace(**changes, named=named) if values else self

    def _get_explicit_arguments(self) -> dict[str, Any]:
        # Omit the sizes that other arguments imply.
        has_matrix = any(isinstance(self.get_argument(name), Matrix) for name in self._shapes)
        is_shown = {"states": not has_matrix, "outputs": self.output_names is None}
        return {
            name: value
            for name, value in super()._get_explicit_arguments().items()
            if is_shown.get(name, True)
        }

    @property
    def process(self) -> Self:
        """The system itself."""
        return self

    @property
    def is_discrete(self) -> bool:
        """Whether the system is in discrete time."""
        return "step" in self._fields

    @property
    def needs_time_step(self) -> bool:
        return None in self._step_arguments.values()

    @property
    def _step_arguments(self) -> dict[str, Any]:
        return {
            name: self.get_argument(name) for name in ("step", "max_step") if name in self._fields
        }

    def get_durations(self) -> dict[str, Value]:
        return super().get_durations() | self._step_arguments

    @property
    def signal_count(self) -> int:
        return self.outputs or 1

    @property
    def signal_names(self) -> tuple[Hashable, ...] | None:
        return self.output_names

    @property
    def held_inputs(self) -> tuple[Hashable, ...]:
        return self.covariates

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return self.inputs or ()

    @property
    def state_names(self) -> Sequence[str]:
        """A name for each state. A leading underscore marks an internal state."""
        return [f"x{index}" for index in range(self.states or 0)]

    @property
    def observed(self) -> tuple[float, ...]:
        """A design weight of 1 for every state; the output matrix gives the loadings."""
        return (1.0,) * len(self.state_names)

    def evaluate_matrix(self, name: str, values: Mapping[str, Any]) -> Array:
        """Return the matrix ``name`` at ``values``, of shape (perturbations, batch, ...).

        Each of ``values`` broadcasts to (perturbations, batch, entries, 1).
        """
        argument = self.get_argument(name)
        if callable(argument):
            names = list_required_arguments(argument)
            *columns, broadcast_template = np.broadcast_arrays(
                *(values[parameter_name] for parameter_name in names), np.empty((1, 1, 1, 1))
            )
            shape = self._reshape_matrix(
                name,
                _to_object_array(self._probe_matrix_function(name)),
                self._get_expected_shape(name),
            ).shape
            stack = np.empty((broadcast_template.size, *shape))
            # An optimizer, which passes 4-D values, may leave the function's domain, as in
            # math.sqrt(-1). A NaN matrix then rejects that point instead of raising.
            is_search = any(np.ndim(values[parameter_name]) == 4 for parameter_name in names)
            for i in range(broadcast_template.size):
                kwargs = {
                    parameter_name: column.flat[i]
                    for parameter_name, column in zip(names, columns, strict=True)
                }
                try:
                    entries = argument(**kwargs)
                except ValueError, ArithmeticError:
                    if not is_search:
                        raise
                    entries = np.full(shape, np.nan)
                stack[i] = self._reshape_matrix(name, np.array(entries, float), shape)
            return stack.reshape(*broadcast_template.shape[:2], *shape)
        if argument is None:
            return np.zeros((1, 1, *(size or 0 for size in self._get_expected_shape(name))))
        stack = np.array(values.get(name, 0.0), ndmin=4, copy=None)
        return stack.reshape(*stack.shape[:2], *argument.shape)

    def _get_array_values(self) -> dict[str, Any]:
        """Return the bound values as column arrays, the form that `evaluate_matrix` takes."""
        return {name: np.ravel(value)[:, None] for name, value in self.values.items()}

    def _get_expected_shape(self, name: str) -> Shape:
        return tuple(getattr(self, dimension, None) for dimension in self._shapes[name])

    def adapt_to_data(self, data: DataShape) -> Self:
        if self.states is None:
            raise ValueError(
                f"{type(self).__name__} does not show how many states it has. Pass states=."
            )
        changes: dict[str, Any] = {
            "outputs": self.outputs or data.output_count or self._default_output_count
        }
        if self.inputs is None and self._should_use_inputs(columns := data.unused_columns):
            if self.width and len(columns) != self.width:
                raise ValueError(
                    f"{type(self).__name__} has {self.width} inputs, but X has the columns "
                    f"{list(columns)}. Pass X= with that many, or choose among them with inputs=."
                )
            changes["inputs"] = columns
        if self.needs_time_step and data.time_step is not None:
            name, time_step = (
                ("step", data.time_step)
                if self.is_discrete
                else ("max_step", data.time_step / _DEFAULT_SUBSTEP_COUNT)
            )
            changes[name] = Days(time_step) if data.in_days else time_step
        resized = self._replace(**changes)
        free_matrices = {
            name: resized._build_free_matrix(name)
            for name, value in resized.values.items()
            if name in self._shapes and not isinstance(value, Matrix)
        }
        return resized._replace(**free_matrices) if free_matrices else resized

    # The number of outputs if neither the system nor the data determines it.
    _default_output_count: ClassVar[int | None] = 1

    def _should_use_inputs(self, columns: Sequence[Hashable]) -> bool:
        """Return whether the unused ``columns`` of ``X`` become the inputs, if none are named."""
        return bool(self.width)

    def _build_free_matrix(self, name: str) -> Any:
        """Return a matrix with every entry to be estimated; lower triangular for a noise factor."""
        shape: Any = tuple(size or self.states for size in self._get_expected_shape(name))
        array = np.full(shape, ESTIMATED if self.get_argument(name) == ESTIMATED else None, "O")
        return (
            np.where(np.tri(len(array), dtype=bool), array, 0.0)
            if self._shapes[name][-1] == "noises"
            else array
        )


class StepField:
    """A descriptor for the field ``step=``, which `Model.step` shadows; use `get_argument`."""

    def __get__(self, leaf: Any, owner: type) -> Any:
        return None if leaf is None else Leaf.step.__get__(leaf)

    def __set__(self, leaf: Any, value: Any) -> None:
        leaf._set_fields(step=validate_value(value, ROLES["period"], "step"))
