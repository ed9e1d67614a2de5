"""The declaration of the per-row inputs that accompany observations or prediction times."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np

from .._types import Array
from ..model.record import validate_choice


class Inputs(TypedDict, total=False):
    """The keyword arguments for per-row inputs. Pandas inputs align by time.

    Attributes
    ----------
    X : DataFrame, mapping or array
        Covariates.
    exposure : array-like or float
        Multiplies the mean of a count or `Gamma` family. A row where it is 0 has no information.
    trials : array-like or int
        The number of trials, for `Binomial`.
    noise_sd : array-like or float
        The known error sd of each `Gaussian` or `StudentT` observation. Its square is added to the
        family's noise variance.
    censored : array-like
        Only with observations: -1 where the true value is at most ``y``, as at a detection limit,
        and +1 where it is at least ``y``, as in a stock-out. Otherwise 0.
    width : array-like or float
        Under `OverIntervals`, the length of each row's interval. ``aggregate=`` computes it.
    """

    X: Any
    exposure: Any
    trials: Any
    noise_sd: Any
    censored: Any
    width: Any


class InputSpec(NamedTuple):
    """The validation rule and default value of one observation input."""

    requirement: str
    is_valid: Callable[[Array], Array]
    # The value for a new observation if none is passed; None if it is required.
    default: float | None


INPUT_SPECS = {
    "exposure": InputSpec("at least 0", lambda values: values >= 0, None),
    "trials": InputSpec("a whole number from 0", lambda n: (n >= 0) & (n % 1 == 0), None),
    "noise_sd": InputSpec("at least 0", lambda values: values >= 0, 0.0),
    "width": InputSpec("at least 0", lambda values: values >= 0, 0.0),
    "censored": InputSpec("-1, 0 or 1", lambda sides: np.isin(sides, (-1, 0, 1)), 0.0),
}


def normalize_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``inputs`` without None values; raise TypeError for an unknown keyword."""
    validate_choice(inputs, Inputs.__annotations__, "There is no keyword", TypeError)
    return {name: value for name, value in inputs.items() if value is not None}
