"""The base class of the terms of a model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from .._types import Array
from .base import DEFAULT_FAMILY, Model
from .components.recurring_dates import Recurrence
from .distributions import compute_square_root, to_dense
from .families.base import Family, FamilyAlternatives
from .families.multi_output import Families
from .parameter_roles import DataScales
from .parameter_values import Value, is_sequence
from .params import Params, ParamsLeaf, StateLeaf
from .record import ParameterRecord

RESERVED_NAMES = ("y", "signal", "observation")


class DataShape(NamedTuple):
    """The metadata of a data set that `Leaf.adapt_to_data` needs."""

    unused_columns: tuple[Hashable, ...] = ()  # columns of X that no leaf names
    # of categorical columns
    levels: tuple[tuple[Hashable, tuple[Hashable, ...]], ...] = ()
    output_count: int | None = None
    time_step: float | None = None  # the typical time step, if a leaf needs it
    in_days: bool = False
    has_level: bool = False  # whether some leaf carries the level
    period_starts: Recurrence | None = None  # the first days of the periods that the times label


class _FamilyField:
    """A descriptor that stores the explicit family or None, and returns the effective family."""

    def __get__(self, leaf: Leaf | None, owner: type) -> Any:
        return None if leaf is None else leaf.explicit_family or DEFAULT_FAMILY

    def __set__(self, leaf: Leaf, family: Family | None) -> None:
        leaf.__dict__["family"] = Families(family) if isinstance(family, list | tuple) else family


class Leaf(Model, ParameterRecord):
    """One term of a model: `coefficient_count` independent copies of a process, times a design."""

    _: KW_ONLY
    family: Any = _FamilyField()
    name: str | None = None
    on_output: int | None = None

    carries_level: ClassVar[bool] = False
    # Whether the leaf can model the level of the data, although `carries_level` is false.
    can_absorb_level: ClassVar[bool] = False
    is_linear: ClassVar[bool] = True
    is_system: ClassVar[bool] = False
    is_dated: ClassVar[bool] = False
    scales_noise: ClassVar[bool] = False
    _compute_key = ParameterRecord._compute_key
    __hash__ = Model.__hash__

    if TYPE_CHECKING:

        @property
        def process(self) -> Any:
            """The process that each coefficient follows."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Build a leaf, or `Alternatives` of leaves if an argument has alternatives."""
        all_arguments = dict(zip(cls._fields, args, strict=False)) | kwargs
        for name, value in all_arguments.items():
            if isinstance(value, (FamilyAlternatives, cls._alternatives_type)):
                candidate_arguments: list[dict[str, Any]] = [
                    all_arguments | {name: candidate} for candidate in value.members
                ]
                return cls._alternatives_type.from_models(
                    cls(**arguments) for arguments in candidate_arguments
                )
        return super().__new__(cls, *args, **kwargs)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.explicit_family, Family | None):
            raise TypeError(
                f"family= takes a family such as cs.Poisson(), not {self.explicit_family!r}."
            )
        if self.name is not None and (
            not isinstance(self.name, str)
            or not self.name
            or "." in self.name
            or self.name in RESERVED_NAMES
        ):
            raise ValueError(
                f"A leaf cannot be named {self.name!r}. Use text without a dot, other than the "
                f"reserved names {', '.join(RESERVED_NAMES)}."
            )

    @property
    def explicit_family(self) -> Family | None:
        """The family given to this leaf, if any."""
        return self.get_argument("family")

    @property
    def base_name(self) -> str:
        """The name before repeats are numbered."""
        return self.name or type(self).__name__.lower()

    def params(self, observation: Mapping[str, Value] | None = None, **values: Value) -> Params:
        """Return a parameter leaf with these values, and ``observation`` for the family's."""
        bound_values = self.bind(values).values
        return ParamsLeaf(
            self.base_name, {name: bound_values.get(name) for name in values}, observation or {}
        )

    @property
    def labels(self) -> Sequence[str]:
        """A name for each coefficient."""
        return ("",)

    @property
    def coefficient_count(self) -> int:
        """The number of coefficients."""
        return len(self.labels)

    @property
    def state_labels(self) -> list[str]:
        """The suffix of each state's name. Suffixes that contain ``._`` mark internal states."""
        state_names = self.process.state_names
        return [
            (f"[{label}]" if label else "") + (f".{state}" if len(state_names) > 1 else "")
            for label in self.labels
            for state in state_names
        ]

    def get_coefficient_labels(self, field: str) -> Sequence[str]:
        """Return a label for each item of the sequence-valued parameter ``field``."""
        return self.labels

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        """The columns of ``X`` that the design reads."""
        return ()

    @property
    def held_inputs(self) -> tuple[Hashable, ...]:
        """The `covariates` that drive the state, under a zero-order hold."""
        return ()

    @property
    def categorical_columns(self) -> Mapping[Hashable, tuple[Hashable, ...]]:
        """The levels of each categorical column among `covariates`."""
        return {}

    @property
    def signal_names(self) -> tuple[Hashable, ...] | None:
        """The names of the leaf's outputs, or None if they have not been set."""
        return None

    @property
    def uses_local_time(self) -> bool:
        """Whether the design depends on the time of day or year."""
        return False

    @property
    def signal_count(self) -> int:
        """The number of outputs that the leaf defines."""
        return 1

    @property
    def needs_time_step(self) -> bool:
        """Whether an omitted argument defaults to the typical time step of the data."""
        return False

    def get_durations(self) -> dict[str, Value]:
        """Return the arguments that are durations, by name."""
        return {name: value for name, value in self.values.items() if self.roles[name].is_duration}

    def adapt_to_data(self, data: DataShape) -> Self:
        """Return the leaf with its omitted structural arguments filled in from ``data``."""
        return self

    def fill_design(self, times: Array, X: Mapping[Hashable, Array], out: Array) -> None:
        """Write the design at the local ``times`` into ``out``, of shape (times, coefficients)."""
        out[:] = 1.0

    def compute_design_weights(self) -> Any:
        """Return the parameter-dependent factor of the design: a scalar or (coefficients, 1)."""
        return 1.0

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        """Return the scales for default priors: one for all coefficients, or one for each."""
        return (scales,)

    def compute_parameter_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> dict[str, Sequence[DataScales]]:
        """Return `compute_data_scales` for each parameter, by name."""
        return dict.fromkeys(self.roles, self.compute_data_scales(scales, X))

    def compute_leverage(self, X: Mapping[Hashable, Array]) -> float:
        """Return the sum of |mean| / sd over design columns, which widens the level's prior."""
        return 0.0

    def broadcast_process(self) -> Any:
        """Return the bound process with sequence parameters as arrays over the coefficients."""
        process = self.process
        return process._replace_unchecked(
            {name: np.array(value) for name, value in process.values.items() if is_sequence(value)}
        )

    def sample_initial_state(self, rng: np.random.Generator) -> StateLeaf:
        """Draw the leaf's state at the first time."""
        mean, covariance = to_dense(self.broadcast_process().initial())
        return self._sample_gaussian_state(mean, covariance, rng)

    def sample_next_state(
        self, state: Array, time_step: float, rng: np.random.Generator
    ) -> StateLeaf:
        """Draw the leaf's state ``time_step`` after ``state``."""
        matrix, covariance, offset = to_dense(
            self.broadcast_process().transition(np.array([time_step]))
        )
        return self._sample_gaussian_state(
            np.matvec(matrix, state.reshape(self.coefficient_count, -1)) + offset, covariance, rng
        )

    def compute_signal(self, state: Array, t: float, X: Mapping[Hashable, Array]) -> Any:
        """Return the leaf's contribution to the signal: design(t) · state."""
        design = np.empty((1, self.coefficient_count))
        self.fill_design(np.array([t]), X, design)
        return design[0] @ (
            np.ravel(self.compute_design_weights())
            * (state.reshape(self.coefficient_count, -1) @ self.process.observed)
        )

    def _sample_gaussian_state(
        self, mean: Array, covariance: Array, rng: np.random.Generator
    ) -> StateLeaf:
        normals = rng.standard_normal((self.coefficient_count, mean.shape[-1]))
        return StateLeaf(self.base_name, mean + np.matvec(compute_square_root(covariance), normals))
