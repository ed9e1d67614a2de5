"""Families for systems with several outputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..._types import Array
from ..parameter_roles import Role
from ..parameter_values import Value
from ..record import validate_choice
from .abilities import Censorable, GaussianTransform
from .base import Family
from .censoring import build_likelihood_family, compute_censored_log_density


class Families(Family, GaussianTransform, Censorable):
    """One family per output, built by ``family=[...]``.

    Its parameters are named ``observation.0.sd`` and so on. With ``output`` set to the output index
    of each row, it acts as one family over the rows of all outputs.
    """

    members: Sequence[Family]
    output: ClassVar[Any] = 0

    def __post_init__(self) -> None:
        if not all(isinstance(family, Family) for family in self.members):
            raise TypeError(f"family= takes families such as cs.Poisson(), not {self.members!r}.")
        super().__post_init__()
        self._set_fields(members=tuple(self.members))

    def __repr__(self) -> str:
        return repr(list(self.members))

    @property
    def roles(self) -> Mapping[str, Role]:
        return {
            f"{i}.{name}": role
            for i, family in enumerate(self.members)
            for name, role in family.roles.items()
        }

    @property
    def values(self) -> dict[str, Value]:
        return {
            f"{i}.{name}": value
            for i, family in enumerate(self.members)
            for name, value in family.values.items()
        }

    def _split_by_output(self, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            {name: values[f"{i}.{name}"] for name in family.roles if f"{i}.{name}" in values}
            for i, family in enumerate(self.members)
        ]

    def bind(self, values: Mapping[str, Value]) -> Self:
        validate_choice(values, self.roles, "The families have no parameter")
        return self._replace(
            members=[
                family.bind(output_values)
                for family, output_values in zip(
                    self.members, self._split_by_output(values), strict=True
                )
            ]
        )

    def select_output(self, output: int, values: Mapping[str, Any] | None = None) -> Family:
        return self.members[output].select_output(0, self._split_by_output(values or {})[output])

    def validate_input_names(self, names: Iterable[str]) -> None:
        validate_choice(
            names,
            {"censored", *(name for family in self.members for name in family.accepts)},
            "No output's family takes",
        )

    def bind_inputs(self, **observation_inputs: Any) -> Self:
        families = [
            family._replace_unchecked(
                {
                    name: observation_inputs[name]
                    for name in family.accepts
                    if name in observation_inputs
                }
            )
            for family in self.members
        ]
        return self._replace_unchecked(
            {"members": families, "output": observation_inputs.get("output", 0)}
        )

    def select_rows(self, shape: tuple[int, ...], index: Any) -> Self:
        return (
            super()
            .select_rows(shape, index)
            ._replace_unchecked(
                {"members": [family.select_rows(shape, index) for family in self.members]}
            )
        )

    def _evaluate_by_output(self, evaluate: Any) -> Any:
        """Return ``evaluate(family)`` at each row, for the family of that row's output."""
        with np.errstate(all="ignore"):
            combined = evaluate(self.members[0])
            for output, family in enumerate(self.members[1:], 1):
                combined = np.where(self.output == output, evaluate(family), combined)
        return combined

    @property
    def is_kalman_exact(self) -> bool:
        return all(family.is_kalman_exact for family in self.members)

    @property
    def noise_variance(self) -> Any:
        return self._evaluate_by_output(lambda family: family.noise_variance)

    def to_gaussian(self, y: Array) -> Array:
        return (
            y
            if all(family.is_location_family for family in self.members)
            else self._evaluate_by_output(lambda family: family.to_gaussian(y))
        )

    def log_jacobian(self, y: Array) -> Any:
        return sum(
            family.log_jacobian(np.where(self.output == i, y, np.nan))
            for i, family in enumerate(self.members)
            if not family.is_location_family
        )

    def compute_log_derivative(self, y: Array) -> Any:
        return self._evaluate_by_output(lambda family: family.compute_log_derivative(y))

    def to_gaussian_observations(self, y: Array) -> tuple[Array, Array]:
        targets, noise = self._evaluate_by_output(
            lambda family: np.stack(family.to_gaussian_observations(y))
        )
        return targets, noise

    def compute_censored_log_density(self, y: Array, signal: Array, side: Array) -> Array:
        return self._evaluate_by_output(
            lambda family: compute_censored_log_density(family, y, signal, side)
        )

    def scale_noise(self, factor: Any) -> Self:
        return self._replace_unchecked(
            {"members": [family.scale_noise(factor) for family in self.members]}
        )

    @property
    def has_additive_noise(self) -> bool:
        return all(family.has_additive_noise for family in self.members)

    def estimate_initial_signal(self, y: Array) -> Array:
        return self._evaluate_by_output(lambda family: family.estimate_initial_signal(y))

    def compute_resolution(self, signal: Array) -> Any:
        return self._evaluate_by_output(lambda family: family.compute_resolution(signal))

    def log_density(self, y: Array, signal: Array) -> Array:
        return self._evaluate_by_output(lambda family: family.log_density(y, signal))

    def compute_derivatives(self, y: Array, signal: Array) -> tuple[Array, Array]:
        gradient, curvature = self._evaluate_by_output(
            lambda family: np.stack(np.broadcast_arrays(*family.compute_derivatives(y, signal)))
        )
        return gradient, curvature


def build_row_family(
    family: Family,
    output_count: int,
    observation_inputs: Mapping[str, Array],
    output: Array | None,
    values: Mapping[str, Any] | None = None,
) -> Family:
    """Return the likelihood family of rows whose output indices are ``output``.

    It has ``observation_inputs`` bound, and its parameters overridden by any ``values``.
    """
    if output_count == 1:
        return build_likelihood_family(family.select_output(0, values), observation_inputs)
    families = [family.select_output(index, values) for index in range(output_count)]
    return build_likelihood_family(
        _TEMPLATE._replace_unchecked({"members": families}),
        {**observation_inputs, "output": output},
    )


_TEMPLATE = Families(())
