"""Immutable records whose fields are parameters: the base class of leaves, families and links."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

from .parameter_roles import ROLES, Role
from .parameter_values import Value, compute_key, format_call, validate_value
from .registry import Saveable, register_component


def parameter(role: str, default: Value = None, *, optional: bool = False) -> Any:
    """Declare a field of a process or a family to be a parameter.

    Parameters
    ----------
    role : str
        Determines the range, the units and the default prior: ``"sd"``, ``"noise"``,
        ``"diffusion"`` (per √time), ``"slope_diffusion"``, ``"level"``, ``"slope"``,
        ``"timescale"``, ``"damping"``, ``"period"``, ``"initial_level"``, ``"initial_sd"``,
        ``"initial_slope_sd"``, ``"precision"``, ``"df"``, ``"probability"``, ``"positive"``,
        ``"exponent"`` or ``"real"``.
    default : float, optional
        The value if the parameter is omitted. Without a default, it is estimated.
    optional : bool
        If true, a parameter that is omitted stays ``None``.
    """
    validate_choice([role], ROLES, "There is no role")
    return dataclasses.field(default=default, metadata={"role": ROLES[role], "optional": optional})


def validate_choice(
    names: Iterable[Any],
    choices: Collection[Any],
    message_prefix: str,
    error_type: type[Exception] = ValueError,
) -> None:
    """Raise for the first of ``names`` that is not in ``choices``, suggesting the closest match."""
    for name in names:
        if name not in choices:
            close_matches = difflib.get_close_matches(str(name), list(map(str, choices)), n=1)
            hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
            choice_list = ", ".join(map(str, list(choices)[:40])) or "none"
            raise error_type(f"{message_prefix} {name!r}.{hint} The choices are: {choice_list}.")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class ParameterRecord(Saveable):
    """A frozen dataclass that validates its parameters, and whose repr is its constructor call."""

    _fields: ClassVar[dict[str, dataclasses.Field[Any]]] = {}
    _roles: ClassVar[dict[str, Role]] = {}
    _optional: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        register_component(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
        cls._fields = {field.name: field for field in fields}
        cls._roles = {field.name: field.metadata["role"] for field in fields if field.metadata}
        cls._optional = frozenset(field.name for field in fields if field.metadata.get("optional"))

    def __new__(cls, *_: Any, **kwargs: Any) -> Self:
        validate_choice(kwargs, cls._fields, f"{cls.__name__} has no keyword", TypeError)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, role in self._roles.items():
            self._set_fields(
                **{
                    name: validate_value(
                        self.get_argument(name), role, f"{type(self).__name__} {name}"
                    )
                }
            )

    def _set_fields(self, **values: Any) -> None:
        """Set attributes of the frozen record. For use only during construction."""
        self.__dict__.update(values)

    def get_argument(self, name: str) -> Any:
        """Return the stored field ``name``, even if a method or a property shadows it."""
        return self.__dict__[name]

    def _get_arguments(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._fields}

    def get_saved_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments to serialize."""
        return self._get_arguments()

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._get_arguments(), **changes})

    def _replace_unchecked(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with ``values`` set without validation, so that they may be arrays."""
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__)
        clone.__dict__.update(values)
        return clone

    @property
    def roles(self) -> Mapping[str, Role]:
        """The role of each parameter."""
        return self._roles

    @property
    def values(self) -> dict[str, Value]:
        """Each parameter's value, prior or ``None``, except omitted optional parameters."""
        values = {name: self.__dict__[name] for name in self._roles}
        return {
            n: value for n, value in values.items() if value is not None or n not in self._optional
        }

    def bind(self, values: Mapping[str, Value]) -> Self:
        """Return a copy with the parameters in ``values`` set."""
        validate_choice(values, self.roles, f"{type(self).__name__} has no parameter")
        return self._replace(**values) if values else self

    def _compute_key(self) -> Any:
        return type(self), tuple(map(compute_key, self._get_arguments().values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParameterRecord) and self._compute_key() == other._compute_key()

    def __hash__(self) -> int:
        return hash(self._compute_key())

    def _get_explicit_arguments(self) -> dict[str, Any]:
        """Return the arguments that differ from their defaults."""
        defaults = {name: field.default for name, field in self._fields.items()}
        return {
            n: value
            for n, value in self._get_arguments().items()
            if compute_key(value) != compute_key(defaults[n])
        }

    def __repr__(self) -> str:
        kwargs = self._get_explicit_arguments()
        required = [n for n in kwargs if self._fields[n].default is dataclasses.MISSING]
        return format_call(type(self).__name__, [kwargs.pop(name) for name in required], kwargs)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep IPython and Hypothesis from listing every field instead."""
        printer.text(repr(self))
