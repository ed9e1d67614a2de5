"""Values outside a family's range: missing-value codes, and evidence against an inferred range."""

import re

import numpy as np

from .._types import Array
from ..model.base import Model
from ..model.families.base import Family

# Consecutive final values outside a range that cannot be relaxed, from which they are a regime and
# not outliers. A week of daily refunds is the shortest run that is implausible as chance.
_REGIME_LENGTH = 7


class UnsupportedError(ValueError):
    """An observation is outside the support of the family."""


def looks_like_code(value: float) -> bool:
    """Return whether a value is one such as -999, which often marks a failed observation."""
    return bool(re.fullmatch(r"-\d00+|-?9{3,}(\.9+)?|-99(\.9+)?", f"{value:.12g}"))


def mask_missing_value_codes(family: Family, y: Array) -> Array:
    """Return ``y`` with NaN for each code, such as -999, that is outside an inferred range."""
    if not family.inferred:
        return y
    is_code = family.find_out_of_range(y)
    is_code[is_code] = list(map(looks_like_code, y[is_code]))
    return np.where(is_code, np.nan, y)


def relax_family(family: Family, y: Array) -> Family:
    """Return ``family`` without the inferred restrictions that ``y`` contradicts, or itself."""
    if not (family.inferred and family.find_out_of_range(y).any()):
        return family
    return family.relax_range(mask_missing_value_codes(family, y))


def relax_model(model: Model, y: Array) -> Model:
    """Return ``model`` under `relax_family`, or itself if ``y`` contradicts nothing."""
    family = relax_family(model.family, y)
    return model if family is model.family or family == model.family else model.with_family(family)


def validate_inferred_range(family: Family, y: Array) -> None:
    """Raise if a series has moved outside an inferred range that `relax_family` cannot extend."""
    if family.inferred and family.find_out_of_range(y[-_REGIME_LENGTH:]).sum() == _REGIME_LENGTH:
        raise UnsupportedError(
            f"The last {_REGIME_LENGTH} values of y, ending with {y[-1]:g}, are outside the range "
            f"that was inferred for {type(family).__name__}. Call suggest on all the data, or pass "
            "it bounds=(lower, upper)."
        )
