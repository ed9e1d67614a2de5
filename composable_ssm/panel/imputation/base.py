"""The protocol of models that impute a panel's series from each other, and find their faults."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..._types import Array
from .imputed_posterior import ImputedMoments


class Fault(NamedTuple):
    """Observations of one series that contradict the other series."""

    series_index: int
    row_indices: Array
    kind: str  # "step", "drift", "spike" or "stuck"
    size: float  # in the series' own units
    p_value: float


class Imputer(Protocol):
    """A model of all series of a panel. It is given their observations, and fits on first use."""

    @property
    def has_enough_data(self) -> bool:
        """Whether the series are long enough for imputation and fault detection."""

    @property
    def last_timestamp(self) -> float:
        """The last time at which values are imputed."""

    def has_missing_values(self, series_index: int) -> bool:
        """Return whether a series has any value to impute."""

    def impute_series(self, series_index: int) -> ImputedMoments:
        """Return a series' mean and variance, given all valid observations of the panel."""

    def find_faults(self, timestamps: Sequence[Array]) -> list[Fault]:
        """Return the faults, with row indices into the ``timestamps`` of their series."""

    def repair_values(self, series_index: int, timestamps: Array) -> Array:
        """Return a series' expected values at ``timestamps``, with every fault removed."""
