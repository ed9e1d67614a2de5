"""The base class of leaves that multiply copies of a process by a design matrix."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field
from typing import Any, Self

from ..._types import Array
from ..base import Sum
from ..leaf import Leaf
from ..parameter_roles import DataScales, Role
from ..parameter_values import Value, is_sequence
from ..record import validate_choice
from ..tree import sum_leaves
from .processes import OU, Process


class Basis(Leaf):
    """A leaf that multiplies known functions of time and covariates by coefficients.

    The coefficients are independent copies of ``process``, and share its parameters. A new basis
    declares its arguments as fields, with ``process: Process = Constant()`` among them, and defines
    `labels` and `evaluate`. It names what it reads from ``X`` in `covariates`, and overrides
    `fit_design` if it takes knots or scales from the data. Default priors suit design columns of
    about unit size.

    Parameters
    ----------
    optional : bool, default False
        Whether its covariates may be unknown in the future. Predictions that are not given ``X=``
        then come from a second fit, of the alternatives that read no column or else of the model
        without this leaf.
    """

    optional: bool = field(default=False, kw_only=True)

    @property
    def labels(self) -> Sequence[str]:
        """A name for each column of the design."""
        raise NotImplementedError(f"{type(self).__name__} must define the property labels.")

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        """The columns of ``X`` that `evaluate` reads. Features such as `Lag` give it history."""
        return ()

    @property
    def uses_local_time(self) -> bool:
        return True

    @property
    def variance_groups(self) -> Sequence[int]:
        """For each coefficient, the number of a group whose prior variance is estimated.

        It applies with ``process=Constant()``. By default it is empty, and the priors are diffuse.
        """
        return ()

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        """Return the design, of shape (times, labels).

        With datetimes, ``times`` are local times in days from 1970-01-01. ``X`` has a value at each
        time for each of `covariates`. A row of the design depends only on its own time and values.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(times, X).")

    def fit_design(self, times: Array, X: Mapping[Hashable, Array]) -> Self:
        """Return the basis with its omitted arguments, such as knots, set from the observed rows.

        It is called whenever data are read, so it must keep the arguments that are already set.
        """
        return self

    def fill_design(self, times: Array, X: Mapping[Hashable, Array], out: Array) -> None:
        out[:] = self.evaluate(times, X)

    def compute_data_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> Sequence[DataScales]:
        return (scales._replace(center=0.0),)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        for name in (kwargs.keys() & {*OU._roles, "sigma"}) - cls._fields.keys():
            raise TypeError(
                f"{name} belongs to the process: write {cls.__name__}(..., process=OU({name}=...))."
            )
        arguments = dict(zip(cls._fields, args, strict=False)) | kwargs
        if isinstance(arguments.get("process"), Sum):
            first, *others = arguments["process"].leaves
            without_family: dict[str, Any] = arguments | {"family": None}
            other_leaves = (cls(**without_family | {"process": leaf}) for leaf in others)
            return sum_leaves([cls(**arguments | {"process": first}), *other_leaves])
        return super().__new__(cls, *args, **kwargs)

    def __post_init__(self) -> None:
        super().__post_init__()
        class_name = type(self).__name__
        if not isinstance(self.process, Process):
            raise TypeError(
                f"{class_name} process= takes a leaf with no design of its own, such as OU() or "
                f"Constant(), or a sum of them, not {self.process!r}."
            )
        if self.process.explicit_family:
            raise ValueError(f"Give family= to {class_name} itself, not to its process.")
        for name, value in self.process.values.items():
            if is_sequence(value) and len(value) != self.coefficient_count:
                raise ValueError(
                    f"{class_name} has {self.coefficient_count} coefficients but {len(value)} "
                    f"values of {name}. Give one value for all, or one for each."
                )

    @property
    def roles(self) -> Mapping[str, Role]:
        return {**self.process.roles, **self._roles}

    @property
    def values(self) -> dict[str, Value]:
        return {**self.process.values, **super().values}

    def bind(self, values: Mapping[str, Value]) -> Self:
        validate_choice(values, self.roles, f"{type(self).__name__} has no parameter")
        leaf_values = {name: value for name, value in values.items() if name in self._roles}
        process_values = {name: value for name, value in values.items() if name not in leaf_values}
        return (
            self._replace(process=self.process.bind(process_values), **leaf_values)
            if values
            else self
        )

    def _replace_unchecked(self, values: Mapping[str, Any]) -> Self:
        leaf_values = {name: value for name, value in values.items() if name in self._roles}
        return super()._replace_unchecked(
            {**leaf_values, "process": self.process._replace_unchecked(values)}
        )
