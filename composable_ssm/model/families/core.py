"""The part of a family that engines use and that no user overrides."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, ClassVar, Self

import numpy as np

from ..._types import Array
from ..parameter_roles import REAL, ROLES
from ..parameter_values import is_sequence
from ..record import ParameterRecord, validate_choice
from .links import LINKS, BentLog, Link


class FamilyCore(ParameterRecord):
    """A family's link, its observation inputs, and its copies for batches of rows and outputs."""

    link: Any = field(default=None, kw_only=True)
    inferred: bool = field(default=False, kw_only=True)

    default_link: ClassVar[str] = "identity"
    means: ClassVar[tuple[float, float]] = REAL
    discrete: ClassVar[bool] = False
    accepts: ClassVar[tuple[str, ...]] = ()
    # Observation inputs that `derive_inputs` computes from the times; users do not pass them.
    derived_inputs: ClassVar[tuple[str, ...]] = ()

    # Whether an observation whose covariates were imputed counts for less.
    discounts_imputed_rows: ClassVar[bool] = True

    # Whether the likelihood is defined outside the range of values, which `inferred` requires.
    _supports_inferred: ClassVar[bool] = False
    # Whether fitting replaces an unspecified log link with a `BentLog`.
    supports_bent_link: ClassVar[bool] = False
    # False if the user specified a link that fitting would otherwise replace.
    _is_link_unspecified: ClassVar[bool] = True

    # Observation inputs, as scalars or one value per row; `bind_inputs` sets them.
    exposure: ClassVar[Any] = 1.0
    trials: ClassVar[Any] = 1.0
    noise_sd: ClassVar[Any] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inferred and not self._supports_inferred:
            raise ValueError(f"{type(self).__name__} does not support inferred=True. Omit it.")
        link = self.link or self.default_link
        if not isinstance(link, Link):
            validate_choice([link], LINKS, "There is no link")
            link = LINKS[link]
        if not self._is_link_allowed(link):
            valid_names = ", ".join(
                name for name, candidate in LINKS.items() if self._is_link_allowed(candidate)
            )
            raise ValueError(
                f"{type(self).__name__} cannot take the {link.name} link. Use {valid_names}."
            )
        self._set_fields(
            link=link, _is_link_unspecified=self.link is None or not self.supports_bent_link
        )

    def _is_link_allowed(self, link: Link) -> bool:
        return self.means in (REAL, link.means)

    def _get_arguments(self) -> dict[str, Any]:
        is_link_omitted = self._is_link_unspecified and self._has_default_link
        return super()._get_arguments() | ({"link": None} if is_link_omitted else {})

    def fit_link_threshold(self, y: Array) -> Self:
        """Replace an unspecified log link with a `BentLog` whose knee is max(y / exposure)."""
        if not (self.supports_bent_link and self._is_link_unspecified):
            return self
        return self._replace(link=BentLog(self._estimate_knee(y)))

    def _estimate_knee(self, y: Array) -> float:
        """Return the largest rate, ``y / exposure``."""
        # If every count is zero, use the rate of one count at the mean exposure.
        return float(np.nanmax(y / self.exposure, initial=0.0) or 1 / np.mean(self.exposure))

    @property
    def _has_default_link(self) -> bool:
        return type(self.link) is type(LINKS[self.default_link])

    def validate_input_names(self, names: Iterable[str]) -> None:
        """Raise ValueError if a user has passed an observation input that the family ignores."""
        for name in set(names) - {*self.accepts, "censored"}:
            hint = f" It takes {' and '.join(self.accepts)}." if self.accepts else ""
            raise ValueError(f"{type(self).__name__} has no use for {name}=. Omit it.{hint}")

    def bind_inputs(self, **observation_inputs: Any) -> Self:
        """Return a copy with observation inputs (``exposure``, ``trials``, ``noise_sd``) set."""
        return self._replace_unchecked(observation_inputs) if observation_inputs else self

    def select_output(self, output: int, values: Mapping[str, Any] | None = None) -> Any:
        """Return the family of the output with index ``output``.

        ``values`` overrides parameters with scalars or arrays of shape (batch, outputs or 1).
        """
        overrides = {
            name: value[output] for name, value in self.values.items() if is_sequence(value)
        }
        for name, value in (values or {}).items():
            if isinstance(value, np.ndarray):
                value = value[:, [output]] if value.shape[1] > 1 else value
                value = value.flat[0] if value.size == 1 else value
            overrides[name] = value
        return self._replace_unchecked(overrides) if overrides else self

    def select_rows(self, shape: tuple[int, ...], index: Any) -> Self:
        """Return a copy with its arrays broadcast to ``shape`` and indexed by ``index``."""
        arrays = {
            name: value for name, value in self.__dict__.items() if isinstance(value, np.ndarray)
        }
        selected_arrays = {
            name: np.broadcast_to(value, shape)[index] for name, value in arrays.items()
        }
        if isinstance(knee := self.link_knee, np.ndarray):
            return self._replace_unchecked(selected_arrays).replace_knee(
                np.broadcast_to(knee, shape)[index]
            )
        return self._replace_unchecked(selected_arrays)

    @property
    def is_uniform(self) -> bool:
        """Whether the family is the same for every row, because no attribute is an array."""
        attributes = *self.__dict__.values(), self.link_knee
        return not any(isinstance(value, np.ndarray) for value in attributes)

    @property
    def link_knee(self) -> Any:
        """The knee of a `BentLog` link, or None for any other link."""
        return self.link.knee if isinstance(self.link, BentLog) else None

    def replace_knee(self, knee: Array) -> Self:
        """Return an unvalidated copy whose `BentLog` link has the array ``knee``."""
        return self._replace_unchecked({"link": self.link._replace_unchecked({"knee": knee})})

    def scale_noise(self, factor: Any) -> Self:
        """Return an unvalidated copy with each noise parameter multiplied by ``factor``."""
        noise_names = [name for name, role in self._roles.items() if role is ROLES["noise"]]
        return self._replace_unchecked(
            {name: self.get_argument(name) * factor for name in noise_names}
        )

    def resolve_prediction_kind(self, kind: Any) -> Any:
        """Return the kind of prediction to compute when the user requests ``kind``."""
        return kind

    def derive_inputs(self, time_steps: Array) -> dict[str, Array]:
        """Return the `derived_inputs` of observations that each cover the preceding time step."""
        return {}

    def round_observations(self, y: Array) -> Array:
        """Round the preprocessed observations ``y`` of a fit to values in the family's support."""
        return y

    @property
    def is_kalman_exact(self) -> bool:
        """Whether the family is a `GaussianTransform` whose link lets the filter use it."""
        return False

    @property
    def is_location_family(self) -> bool:
        """Whether adding a constant to the signal adds it to the observations."""
        return False

    @property
    def is_normal(self) -> bool:
        """Whether an observation is the signal plus Gaussian noise."""
        return False

    @property
    def has_additive_noise(self) -> bool:
        """Whether noise is additive on some scale, so that `scale_noise` only rescales it."""
        return False

    @property
    def has_data_units(self) -> bool:
        """Whether the signal has the units of the observations, or a power of them."""
        return self.link.name == "identity"

    @property
    def scale_name(self) -> str:
        """The display name of the signal's scale, such as ``"log"``."""
        return self.link.name

    def to_gaussian_observations(self, y: Array) -> tuple[Array, Array]:
        """Return ``to_gaussian(y)`` and its noise variance, which is NaN for non-Gaussian rows."""
        return y, np.full(y.shape, np.nan)

    def compute_log_derivative(self, y: Array) -> Any:
        """Return the log of the derivative of `to_gaussian` at each ``y``."""
        return 0.0

    def log_jacobian(self, y: Array) -> Any:
        """Return `compute_log_derivative` summed over the last axis."""
        return 0.0

    def compute_tilted_moments(self, y: Array, mean: Array, variance: Array) -> Array | None:
        """Return the tilted moments of ``y`` under N(``mean``, ``variance``), in closed form.

        The result stacks the log normalizer, the tilted mean, and the gradient and curvature of the
        Gaussian site. It is None if there is no closed form.
        """
        return None
