"""Nonlinear systems whose dynamics are user-defined functions."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ... import _limits
from ..._types import Array
from ..leaf import DataShape
from ..parameter_roles import ROLES
from ..parameter_values import Value, validate_value
from ..params import StateLeaf
from .custom_system import CustomSystem, StepField
from .discretization import count_steps
from .user_functions import (
    FunctionSnapshot,
    compile_batched_loop,
    compile_constant_loop,
    compile_with_jacobian,
    list_required_arguments,
)


class Dynamics(NamedTuple):
    """A nonlinear system for the engines: three functions with the `BATCHED_SIGNATURE`."""

    transition: Any  # the drift, or the next state
    noise: Any  # a (states, noises) matrix, row by row
    output: Any
    noise_count: int
    is_compiled: bool
    # `compile_with_jacobian` of `transition` and of `output`, or None without a user's Jacobian.
    tangents: tuple[Any, Any] = (None, None)


def _return_state(x: Array) -> Array:
    return x


class Nonlinear(CustomSystem):
    """A system that engines propagate with the functions from `build_dynamics`."""

    is_linear: ClassVar[bool] = False

    def build_dynamics(self) -> Dynamics:
        """Return the transition, noise and output functions."""
        raise NotImplementedError

    @contextmanager
    def translate_index_errors(self) -> Iterator[None]:
        """Convert an IndexError from a user's function into a ValueError that explains it."""
        try:
            yield
        except IndexError as error:
            raise ValueError(
                f"A function of {type(self).__name__} reads beyond an array, such as the "
                f"{self.states} states or the {len(self.covariates)} inputs. Check its indexes "
                "and states=, and pass X=."
            ) from error

    def pack_parameters(self, values: Mapping[str, Any]) -> Array:
        """Return the parameter vector that the functions take, for one batch element."""
        return np.empty(0)

    def compute_substeps(self, time_steps: Array) -> tuple[Array, Array]:
        """Return the count and length of substeps per time step; length is 0 in discrete time."""
        if self.is_discrete:
            return count_steps(time_steps, self.get_argument("step") or 1.0), np.zeros(
                time_steps.shape
            )
        counts = np.ceil(time_steps / self.get_argument("max_step") * (1 - 1e-9))
        _limits.enforce_limit(
            counts.sum(), 10**8, "Euler steps", "Use a larger max_step, or a shorter span."
        )
        return counts.astype(np.int64), time_steps / np.maximum(counts, 1)

    @property
    def state_names(self) -> Sequence[str]:
        # The remainder state holds the constant term of the linearized output.
        return [*super().state_names, "_remainder", *(f"_{column}" for column in self.covariates)]

    @property
    def uses_local_time(self) -> bool:
        return True

    def advance_states(
        self,
        values: Array,
        t: float,
        time_step: float,
        states: Array,
        u: Array,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the (count, size) ``states`` at ``t + time_step``, by Euler-Maruyama for an SDE."""
        dynamics = self.build_dynamics()
        substep_count, substep_length = (
            part.item() for part in self.compute_substeps(np.array(time_step))
        )
        states = np.array(states, order="C")
        for substep in range(substep_count):
            drift = np.empty(states.shape)
            noise = np.zeros((len(states), states.shape[1] * dynamics.noise_count))
            with self.translate_index_errors():
                dynamics.transition(
                    t + substep * time_step / substep_count, states, u, values, drift
                )
                dynamics.noise(t + substep * time_step / substep_count, states, u, values, noise)
            noise_draw = np.einsum(
                "ijk,ik->ij",
                noise.reshape(*states.shape, -1),
                rng.standard_normal((len(states), dynamics.noise_count)),
            )
            states = (
                states + substep_length * drift + substep_length**0.5 * noise_draw
                if substep_length
                else drift + noise_draw
            )
        return states

    def compute_outputs(self, values: Array, t: float, states: Array, u: Array) -> Array:
        """Return the signal of the (count, size) ``states``, of shape (count, outputs)."""
        out = np.empty((len(states), self.outputs or 1))
        with self.translate_index_errors():
            self.build_dynamics().output(t, np.array(states, order="C"), u, values, out)
        return out

    def _pack_bound_parameters(self) -> Array:
        return self.pack_parameters(self._get_array_values())

    def sample_initial_state(self, rng: np.random.Generator) -> StateLeaf:
        return self._sample_gaussian_state(
            np.array(self.values["initial_mean"]), np.array(self.values["initial_cov"]), rng
        )

    def sample_next_state(
        self, state: Array, time_step: float, rng: np.random.Generator
    ) -> StateLeaf:
        return StateLeaf(
            self.base_name,
            self.advance_states(
                self._pack_bound_parameters(),
                0.0,
                time_step,
                state[None],
                np.zeros(len(self.covariates)),
                rng,
            ),
        )

    def compute_signal(self, state: Array, t: float, X: Mapping[Hashable, Array]) -> Any:
        return self.compute_outputs(
            self._pack_bound_parameters(),
            t,
            state[None],
            np.ravel([X[name] for name in self.covariates]),
        ).squeeze()


class _FunctionSystem(Nonlinear):
    """The base class of `SDE` and `Recurrence`."""

    _function_fields: ClassVar[tuple[str, str, str]]
    _default_output_count: ClassVar[int | None] = None
    _shapes: ClassVar[dict[str, tuple[str, ...]]] = {
        "initial_mean": ("states",),
        "initial_cov": ("states", "states"),
    }

    def __post_init__(self) -> None:
        dynamics_field, noise_field, _ = self._function_fields
        if not callable(self.get_argument(noise_field)):
            self._set_fields(_shapes=type(self)._shapes | {noise_field: ("states", "noises")})
        super().__post_init__()
        for label in (dynamics_field, "output"):
            if not callable(self._get_function(label)):
                raise TypeError(
                    f"{type(self).__name__} {label} must be a function, as in lambda t, x, u: -x. "
                    f"For matrices use Linear{type(self).__name__}."
                )
        if self.get_argument("output") is None:
            self._set_fields(outputs=self.states)

    def _should_use_inputs(self, columns: Sequence[Hashable]) -> bool:
        return bool(columns)

    def _get_function(self, label: str) -> Any:
        argument = self.get_argument(label)
        return _return_state if argument is None and label == "output" else argument

    def _probe_result_shape(self, label: str) -> tuple[int, ...]:
        """Call the function ``label`` once in Python, and return the shape of its result."""
        function = self._get_function(label)
        named = self.named or {}
        probe_values: dict[str, Any] = {
            "t": 0.0,
            "x": np.full(self.states or 1, 0.5),
            "u": np.full(len(self.covariates), 0.5),
        }
        unused_values = [
            value
            for name, value in probe_values.items()
            if name not in list_required_arguments(function)
        ]
        unknown_names = [
            name
            for name in list_required_arguments(function)
            if name not in named and name not in probe_values
        ]
        if unknown_names and len(unknown_names) != len(unused_values):
            raise ValueError(
                f"{label} takes {unknown_names[-1]!r}, which is not t, x, u or one of named=. Add "
                "it to named=."
            )
        probe_values |= dict(zip(unknown_names, unused_values, strict=False)) | dict.fromkeys(
            named, 0.5
        )
        with self.translate_index_errors(), np.errstate(all="ignore"):
            result = function(*(probe_values[name] for name in list_required_arguments(function)))
        return np.shape(result) or (1,)

    def adapt_to_data(self, data: DataShape) -> Self:
        resized = super().adapt_to_data(data)
        if resized.outputs:
            return resized
        return resized._replace(outputs=math.prod(resized._probe_result_shape("output")))

    @cached_property
    def _result_shapes(self) -> list[tuple[int, ...]]:
        """The result shapes of the dynamics, noise and output functions."""
        shapes = []
        size = self.states or 1
        for label, row_count in zip(self._function_fields, (size, size, self.outputs), strict=True):
            function = self._get_function(label)
            is_noise = label == self._function_fields[1]
            shapes.append(self._probe_result_shape(label) if callable(function) else function.shape)
            if shapes[-1][0] != (row_count or shapes[-1][0]) or len(shapes[-1]) > (
                2 if is_noise else 1
            ):
                hint = f" for independent noises, or ({row_count}, noises)" if is_noise else ""
                raise ValueError(
                    f"{type(self).__name__} {label} returns shape {shapes[-1]}, but must return "
                    f"({row_count},){hint}."
                )
        return shapes

    def build_dynamics(self) -> Dynamics:
        loops = []
        for label, shape in zip(self._function_fields, self._result_shapes, strict=True):
            function = self._get_function(label)
            length = math.prod(shape)
            if callable(function):
                diagonal = label == self._function_fields[1] and len(shape) == 1
                named = tuple(self.named or ())
                loops.append(
                    compile_batched_loop(
                        FunctionSnapshot.from_function(function),
                        label,
                        named,
                        length,
                        diagonal=diagonal,
                    )
                )
            else:
                loops.append(compile_constant_loop(length))
        tangents = (
            self._compile_tangent("jacobian", loops[0], self._result_shapes[0][0]),
            self._compile_tangent("output_jacobian", loops[2], self._result_shapes[2][0]),
        )
        return Dynamics(loops[0], loops[1], loops[2], self._result_shapes[1][-1], True, tangents)

    def _compile_tangent(self, label: str, loop: Any, row_count: int) -> Any:
        """Combine ``loop`` with the user's Jacobian ``label``, or return None if it is omitted."""
        function = self.get_argument(label)
        expected_shape = (row_count, self.states or 1)
        if function is None:
            return None
        shape = self._probe_result_shape(label) if callable(function) else None
        if shape != expected_shape and not (shape == expected_shape[1:] and row_count == 1):
            raise ValueError(
                f"{label} must be a function that returns a matrix of shape {expected_shape}."
            )
        named = tuple(self.named or ())
        length = math.prod(expected_shape)
        return compile_with_jacobian(
            loop,
            compile_batched_loop(
                FunctionSnapshot.from_function(function), label, named, length, diagonal=False
            ),
        )

    def pack_parameters(self, values: Mapping[str, Any]) -> Array:
        names = [*(self.named or ()), *({self._function_fields[1]} & values.keys())]
        return np.concatenate([[], *(np.ravel(values[name]) for name in names)])


class SDE(_FunctionSystem):
    """dx = drift(t, x, u) dt + diffusion(t, x, u) dW, with signal output(t, x, u).

    The functions are plain Python, compiled by numba. Each takes any of ``t``, ``x``, ``u`` and the
    ``named`` parameters, by those names. With datetimes, t is in days from 1970-01-01. As in
    Python, they see the current values of any other variables that they use.

    Parameters
    ----------
    drift : function
        Returns a value for each state.
    diffusion : function or matrix, optional
        A vector for independent noises, or a states-by-noises matrix. If omitted, it is a constant
        matrix to estimate.
    output : function, optional
        Returns one value or several; by default the whole state.
    initial_mean, initial_cov : optional
        If omitted, they are zero and the variance of the data.
    max_step : float or duration, optional
        The longest Euler-Maruyama step; by default a tenth of the data's typical time step. Errors
        in means and variances are proportional to it.
    jacobian, output_jacobian : function, optional
        The Jacobians of ``drift`` and of ``output``, with a column for each state. They save
        `Extended` 2 × states calls of each function at every step.
    """

    drift: Any
    diffusion: Value = None
    output: Any = None
    initial_mean: Value = None
    initial_cov: Value = None
    max_step: Any = None
    jacobian: Any = field(default=None, kw_only=True)
    output_jacobian: Any = field(default=None, kw_only=True)
    _function_fields: ClassVar[tuple[str, str, str]] = ("drift", "diffusion", "output")

    def __post_init__(self) -> None:
        self._set_fields(max_step=validate_value(self.max_step, ROLES["period"], "max_step"))
        super().__post_init__()


class Recurrence(_FunctionSystem):
    """x(t + step) = transition(t, x, u) + noise(t, x, u) e for standard normal e.

    ``step`` defaults to the data's typical time step. All else is as for `SDE`.
    """

    transition: Any
    noise: Value = None
    output: Any = None
    initial_mean: Value = None
    initial_cov: Value = None
    step: Any = StepField()
    jacobian: Any = field(default=None, kw_only=True)
    output_jacobian: Any = field(default=None, kw_only=True)
    _function_fields: ClassVar[tuple[str, str, str]] = ("transition", "noise", "output")
