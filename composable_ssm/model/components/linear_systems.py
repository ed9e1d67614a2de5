"""Linear systems with user-defined matrices."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
lazy from scipy import signal

from ..._types import Array
from ..leaf import DataShape
from ..parameter_values import ESTIMATED, Matrix, Value, is_fixed
from ..params import StateLeaf
from ..record import parameter
from .custom_system import CustomSystem, StepField
from .discretization import count_steps, discretize_sde, pad_with_zeros, repeat_transition


class SystemMatrices(NamedTuple):
    """A linear system's (perturbations, batch, ...) matrices, with inputs appended as states."""

    dynamics: Array  # the drift, or one step's transition
    noise_covariance: Array
    output: Array
    mean: Array
    covariance: Array


def _concatenate_columns(*matrices: Array) -> Array:
    batch_shape = np.broadcast_shapes(*(matrix.shape[:2] for matrix in matrices))
    return np.concatenate(
        [np.broadcast_to(matrix, batch_shape + matrix.shape[2:]) for matrix in matrices], 3
    )


_OFFSETS = "input_offset", "output_offset"


class LinearSystem(CustomSystem):
    """The base class of `LinearSDE`, `LinearRecurrence` and `AR`."""

    _dynamics_field: ClassVar[str] = "drift"

    def _defaults_to_zero(self, name: str) -> bool:
        return name in ("feedthrough", *_OFFSETS) or (name == "input" and not self.inputs)

    def _should_use_inputs(self, columns: Sequence[Hashable]) -> bool:
        arguments = self._get_arguments()
        needs_inputs = (
            arguments.get(self._dynamics_field, 0) is None or arguments.get("input") is not None
        )
        return super()._should_use_inputs(columns) or (needs_inputs and bool(columns))

    @property
    def has_offsets(self) -> bool:
        """Whether the system has an input or output offset: a nonzero operating point."""
        return any(
            name in self._fields and self.get_argument(name) is not None for name in _OFFSETS
        )

    def adapt_to_data(self, data: DataShape) -> Self:
        resized = super().adapt_to_data(data)
        arguments = self._get_arguments()
        if any(arguments.get(name, 0) is not None for name in (self._dynamics_field, "output")):
            return resized
        # If the dynamics and output matrices are both unknown, estimate the operating point too.
        needs_offset = {"input_offset": bool(resized.inputs), "output_offset": not data.has_level}
        offsets = {
            name: ESTIMATED for name in _OFFSETS if needs_offset[name] and arguments[name] is None
        }
        return CustomSystem.adapt_to_data(resized._replace(**offsets), data)

    @property
    def state_names(self) -> Sequence[str]:
        # Offsets are the coefficients of a constant state equal to 1.
        constant_state = ["_one"] if self.has_offsets else []
        return [
            *super().state_names,
            *constant_state,
            *(f"_{column}" for column in self.covariates),
        ]

    def _evaluate_matrices(self, values: Mapping[str, Any]) -> list[Array]:
        """Return A, B, G, C, D and the initial mean and covariance."""
        names = (
            self._dynamics_field,
            "input",
            "noise",
            "output",
            "feedthrough",
            "initial_mean",
            "initial_cov",
        )
        return [self.evaluate_matrix(name, values) for name in names]

    def build_matrices(self, values: Mapping[str, Any]) -> SystemMatrices:
        """Return the augmented system for each perturbation and batch element of ``values``."""
        dynamics, input_matrix, noise, output, feedthrough, mean, covariance = (
            self._evaluate_matrices(values)
        )
        states = dynamics.shape[-1]
        size = len(self.state_names)
        if size == states:
            return SystemMatrices(dynamics, noise @ noise.mT, output, mean, covariance)
        square = (size, size)
        mean = pad_with_zeros(mean, (size,))
        if self.has_offsets:
            inputs, outputs = (self.evaluate_matrix(name, values)[..., None] for name in _OFFSETS)
            input_matrix = _concatenate_columns(-input_matrix @ inputs, input_matrix)
            feedthrough = _concatenate_columns(outputs - feedthrough @ inputs, feedthrough)
            mean[..., states] = 1.0
        dynamics = pad_with_zeros(_concatenate_columns(dynamics, input_matrix), square)
        if self.is_discrete:
            dynamics[..., states:, states:] = np.eye(size - states)
        output = _concatenate_columns(output, feedthrough)
        noise_covariance = pad_with_zeros(noise @ noise.mT, square)
        covariance = pad_with_zeros(covariance, square)
        return SystemMatrices(dynamics, noise_covariance, output, mean, covariance)

    def discretize_dynamics(
        self, matrices: SystemMatrices, time_steps: Array
    ) -> tuple[Array, Array]:
        """Return the transition and noise covariance, (perturbations, batch, time steps, ...)."""
        dynamics = matrices.dynamics[:, :, None]
        noise_covariance = matrices.noise_covariance[:, :, None]
        if self._dynamics_field == "drift":
            return discretize_sde(dynamics, noise_covariance, time_steps)
        return repeat_transition(
            dynamics, noise_covariance, count_steps(time_steps, self.get_argument("step") or 1.0)
        )

    def _augment_state(self, state: Array, inputs: Any) -> Array:
        return np.concatenate([state, [1.0] if self.has_offsets else [], np.ravel(inputs)])

    def sample_initial_state(self, rng: np.random.Generator) -> StateLeaf:
        system = self.build_matrices(self._get_array_values())
        size = self.states
        return self._sample_gaussian_state(
            system.mean[0, 0, :size], system.covariance[0, 0, :size, :size], rng
        )

    def sample_next_state(
        self, state: Array, time_step: float, rng: np.random.Generator
    ) -> StateLeaf:
        matrix, covariance = self.discretize_dynamics(
            self.build_matrices(self._get_array_values()), np.array([time_step])
        )
        next_mean = matrix[0, 0, 0] @ self._augment_state(state, np.zeros(len(self.covariates)))
        size = self.states
        return self._sample_gaussian_state(next_mean[:size], covariance[0, 0, 0, :size, :size], rng)

    def compute_signal(self, state: Array, t: float, X: Mapping[Hashable, Array]) -> Any:
        augmented_state = self._augment_state(state, [X[column] for column in self.covariates])
        return (
            self.build_matrices(self._get_array_values()).output[0, 0] @ augmented_state
        ).squeeze()

    def to_scipy(self) -> Any:
        """Return the bound system's A, B, C and D as a `scipy.signal.StateSpace`."""
        names = self._dynamics_field, "input", "output", "feedthrough"
        if not all(is_fixed(self.values.get(name, 0.0)) for name in (*names, *(self.named or ()))):
            self.require_bound("to_scipy")
        dynamics, input_matrix, output, feedthrough = (
            self.evaluate_matrix(name, self._get_array_values())[0, 0] for name in names
        )
        if not input_matrix.size:
            input_matrix = np.zeros((len(dynamics), 1))
            feedthrough = np.zeros((len(output), 1))
        step = (
            {}
            if self._dynamics_field == "drift"
            else {"dt": float(self.get_argument("step") or 1.0)}
        )
        return signal.StateSpace(dynamics, input_matrix, output, feedthrough, **step)

    @classmethod
    def from_scipy(cls, system: Any, **kwargs: Any) -> Self:
        """Build from a scipy system; ``kwargs`` gives other arguments, such as ``noise``."""
        model = system.to_ss()
        discrete = cls._dynamics_field != "drift"
        if (model.dt is not None) != discrete:
            raise ValueError(
                f"The scipy system is in {'continuous' if discrete else 'discrete'} time. Use "
                f"{'LinearSDE' if discrete else 'LinearRecurrence'}."
            )
        step = {"step": float(model.dt)} if discrete else {}
        return cls(
            **{
                cls._dynamics_field: model.A,
                "input": model.B,
                "output": model.C,
                "feedthrough": model.D,
                **step,
                **kwargs,
            }
        )


_SHAPES = {
    "input": ("states", "width"),
    "noise": ("states", "noises"),
    "output": ("outputs", "states"),
    "feedthrough": ("outputs", "width"),
    "initial_mean": ("states",),
    "initial_cov": ("states", "states"),
    "input_offset": ("width",),
    "output_offset": ("outputs",),
}


class LinearSDE(LinearSystem):
    """dx = (A x + B u) dt + G dW, with signal C x + D u. Transitions are exact for any time step.

    Parameters
    ----------
    drift, input, noise, output : matrix, optional
        A (per unit of time, which is the day with datetimes), B, G and C. An omitted matrix is
        estimated; if A and C both are, the search starts from a subspace fit. See `CustomSystem`
        for the other ways to give a matrix, and for ``states``, ``inputs``, ``outputs`` and
        ``named``.
    feedthrough : matrix or "estimated", optional
        D; zero if omitted.
    initial_mean, initial_cov : optional
        If omitted, they are zero and diffuse.
    input_offset, output_offset : vector or "estimated", optional
        The operating point: u is the inputs minus ``input_offset``, and ``output_offset`` is added
        to the signal. If omitted, they are zero, unless A and C are both omitted too.
    """

    drift: Value = None
    input: Value = None
    noise: Value = None
    output: Value = None
    feedthrough: Value = None
    initial_mean: Value = None
    initial_cov: Value = None
    input_offset: Value = None
    output_offset: Value = None

    _shapes: ClassVar[dict[str, tuple[str, ...]]] = {"drift": ("states", "states"), **_SHAPES}


class LinearRecurrence(LinearSystem):
    """x(t + step) = A x + B u + G e for standard normal e, with signal C x + D u.

    Parameters
    ----------
    transition : matrix, optional
        A. The other matrices are as for `LinearSDE`.
    step : float or duration, optional
        By default the data's typical time step. Times must differ by integer multiples of it.
    """

    transition: Value = None
    input: Value = None
    noise: Value = None
    output: Value = None
    feedthrough: Value = None
    initial_mean: Value = None
    initial_cov: Value = None
    step: Any = StepField()
    input_offset: Value = None
    output_offset: Value = None

    _dynamics_field: ClassVar[str] = "transition"
    _shapes: ClassVar[dict[str, tuple[str, ...]]] = {"transition": ("states", "states"), **_SHAPES}


class AR(LinearSystem):
    """An autoregression: s(t) = φ₁ s(t - step) + ... + φₚ s(t - p step) + β·u(t) + sd × e.

    With ``family=Gaussian(sd=0)`` and no other leaf, s is the observation itself: this is then a
    regression on the series' own earlier observations, with recursive forecasts and support for
    missing values.

    Parameters
    ----------
    order : int
    coefficients : sequence, optional
        φ, which must be stationary.
    sd : float or prior, optional
        Of each innovation, in the units of the signal.
    effects : sequence, optional
        β, one for each of ``inputs``. Inputs before the first observation are taken as zero.
    step : float or duration, optional
        By default the data's typical time step.
    """

    order: int
    coefficients: Value = None
    sd: Value = parameter("sd")
    effects: Value = None
    step: Any = StepField()
    _dynamics_field: ClassVar[str] = "transition"
    _shapes: ClassVar[dict[str, tuple[str, ...]]] = {
        "coefficients": ("states",),
        "effects": ("width",),
    }
    can_absorb_level: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.order, int | np.integer) or self.order < 1:
            raise ValueError(f"AR order must be a whole number from 1, not {self.order!r}.")
        self._set_fields(states=int(self.order), outputs=1)
        super().__post_init__()
        coefficients = self.coefficients
        if (
            isinstance(coefficients, Matrix)
            and is_fixed(coefficients)
            and np.abs(np.roots([1.0, *-np.array(coefficients)])).max(initial=0) >= 1
        ):
            raise ValueError(
                f"The AR coefficients {coefficients!r} are not stationary. Use Brownian or "
                "LinearRecurrence."
            )

    def _get_explicit_arguments(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super()._get_explicit_arguments().items()
            if name not in ("states", "outputs")
        }

    def _defaults_to_zero(self, name: str) -> bool:
        return name == "effects" and not self.inputs

    def _evaluate_matrices(self, values: Mapping[str, Any]) -> list[Array]:
        coefficients = self.evaluate_matrix("coefficients", values)[..., None]
        effects = self.evaluate_matrix("effects", values)[:, :, None]
        first_basis_vector = np.eye(self.order, 1)[None, None]
        dynamics = coefficients * first_basis_vector.mT + np.eye(self.order, k=1)
        noise = first_basis_vector * np.array(values["sd"], ndmin=4)
        power, covariance = repeat_transition(
            dynamics, noise @ noise.mT + 0 * dynamics, np.array(2**24)
        )
        covariance = np.where(
            np.abs(power).max(axis=(2, 3), keepdims=True) < 1e-9, covariance, np.nan
        )
        return [
            dynamics,
            coefficients @ effects,
            noise,
            first_basis_vector.mT,
            effects,
            0 * first_basis_vector[..., 0],
            covariance,
        ]
