"""Selection of observation families from the data's support and mean-variance relationship."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ...model.families.continuous import Beta, Gamma
from ...model.families.counts import Bernoulli, Binomial, NegativeBinomial
from ...model.families.gaussian import Gaussian
from ...model.families.power import Power
from .series_features import MIN_FLOOR_FRACTION

# An extreme value is a censoring bound if it occurs this often (count and fraction), and this many
# times as often as the adjacent value.
_MIN_BOUND_COUNT = 3
_MIN_BOUND_FRACTION = 0.01
_MIN_BOUND_RATIO = 3.0
# It must also recur in this many separate runs: a single run is a plateau, as of an idle meter.
_MIN_BOUND_RUNS = 2
# Counts with a median below this also get a count family, since a Gaussian may fit them poorly.
_SMALL_COUNT_MEDIAN = 10
# Below this mean, counts are mostly zeros and ones, which a Gaussian cannot approximate.
_SPARSE_COUNT_MEAN = 2.0
# Prior (mean, sd) of the exponent p in noise sd ∝ level^p, from real series.
_NOISE_EXPONENT_PRIOR = 0.5, 0.4
# The Box-Cox transform becomes linear above this multiple of the largest observation.
_KNEE_FACTOR = 2.0
# Gamma and Beta have no density at the ends of their support, so they censor values that are this
# many times nearer to an end than any in the data. Predictions are practically unchanged.
_MARGIN = 1000.0
# With fewer distinct values the data are discrete, and a frequent extreme value is not a bound.
_MIN_BOUND_DISTINCT_VALUES = 5
# Above this, float64 does not represent every integer, so whole values do not imply counts.
_MAX_EXACT_INTEGER = 2**53
# The spacing of candidate Box-Cox exponents. A noise exponent with a larger sd gets one candidate.
_EXPONENT_STEP = 0.25


class ObservedSupport(NamedTuple):
    """Features of the range of the observed values."""

    low: float
    high: float
    floor: float | None  # a censoring bound with a point mass
    ceiling: float | None
    is_count: bool
    is_small_count: bool
    is_binary: bool
    has_excess_zeros: bool  # often zero, and not merely small counts
    small_positive_value: float  # the 5th percentile of the positive values, or 1 if there are none
    has_explicit_bounds: bool  # whether the user gave the bounds

    @classmethod
    def from_values(
        cls, y: Array, is_censored: Array, bounds: tuple[float | None, float | None] | None
    ) -> ObservedSupport:
        """Compute the support of ``y``, sorted by time. Explicit ``bounds`` override detection."""
        values, counts = np.unique(y, return_counts=True)
        is_count = bool(
            values[0] >= 0 and not (values % 1).any() and values[-1] < _MAX_EXACT_INTEGER
        )

        def detect_bound(extreme_index: int, adjacent_index: int) -> float | None:
            threshold = max(_MIN_BOUND_COUNT, _MIN_BOUND_FRACTION * len(y))
            if (
                len(values) < _MIN_BOUND_DISTINCT_VALUES
                or is_count
                or counts[extreme_index] < max(threshold, _MIN_BOUND_RATIO * counts[adjacent_index])
            ):
                return None
            is_extreme = y == values[extreme_index]
            run_count = is_extreme[0] + np.sum(is_extreme[1:] & ~is_extreme[:-1])
            # Zero is a natural bound. A censoring limit bounds only the recorded values.
            is_plateau = run_count < _MIN_BOUND_RUNS and values[extreme_index] != 0
            return (
                None
                if is_plateau or is_censored[is_extreme].any()
                else float(values[extreme_index])
            )

        floor, ceiling = bounds or (detect_bound(0, 1), detect_bound(-1, -2))
        # Poisson counts with this mean would be expected to include more than eight 2s.
        is_binary = len(y) * np.mean(y) ** 2 / 2 > 8 and values.tolist() == [0, 1]
        is_binary &= not is_censored.any()
        has_small_median = np.median(y) < _SMALL_COUNT_MEDIAN
        positive = values[values > 0]
        small_positive_value = (
            float(np.quantile(y[y > 0], 0.05, method="lower")) if len(positive) else 1.0
        )
        has_excess_zeros = (
            values[0] == 0
            and counts[0] > MIN_FLOOR_FRACTION * len(y)
            and not (is_count and has_small_median)
        )
        flags = (
            is_count,
            bool(is_count and has_small_median),
            bool(is_binary),
            bool(has_excess_zeros),
        )
        return cls(
            float(values[0]),
            float(values[-1]),
            floor,
            ceiling,
            *flags,
            small_positive_value,
            bool(bounds),
        )


def estimate_noise_exponent(pairs: Sequence[tuple[Array, Array]]) -> tuple[float, float]:
    """Return the posterior (mean, sd) of p in error ∝ level^p, from (levels, errors) pairs."""
    mean, sd = _NOISE_EXPONENT_PRIOR
    precision = sd**-2
    weighted_sum = mean / sd**2
    for levels, errors in pairs:
        # Regress log mean error on log mean level, over 2 to 10 bins of at least 4 rows.
        is_positive = levels > 0
        if is_positive.sum() < 8:
            continue
        order = np.argsort(levels[is_positive])
        bins = np.array_split(order, min(len(order) // 4, 10))
        level, error_size = np.array(
            [(levels[is_positive][p].mean(), errors[is_positive][p].mean()) for p in bins]
        ).T
        level = np.log(level[error_size > 0])
        error_size = np.log(error_size[error_size > 0])
        if len(level) > 1:
            # Errors are autocorrelated, so cap the effective sample size of each bin.
            weight = min(len(order) / len(bins), 30.0)
            level = level - level.mean()
            precision = precision + weight * level @ level
            weighted_sum = weighted_sum + weight * level @ error_size
    return weighted_sum / precision, precision**-0.5


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _make_box_cox_family(
    exponent: float, support: ObservedSupport, *, is_exponential: bool
) -> Family:
    """Return the family that is Gaussian after a Box-Cox transform with ``exponent``."""
    low, high, floor, ceiling = support[:4]
    options: dict[str, Any] = {"whole": support.is_count}
    # The Box-Cox support already ends at the floor; omitting the bound keeps the Kalman filter
    # exact.
    ends_at_floor = floor is not None and floor <= low and not support.has_explicit_bounds
    options["bounds"] = None if ends_at_floor else floor, ceiling
    if exponent == 1 and not ends_at_floor:
        is_restricted = support.is_count or (floor, ceiling) != (None, None)
        return Gaussian(inferred=is_restricted and not support.has_explicit_bounds, **options)
    # Subtracting from 0.0 avoids a shift of -0.0.
    shift = 0.0 - floor if ends_at_floor and floor is not None else 0.0
    # The log is undefined at 0, so use a shift or, if a bound fixes the shift, the fourth root.
    if exponent == 0 and (low + shift <= 0 or support.is_count):
        if ends_at_floor or support.has_explicit_bounds:
            exponent = 0.25
        else:
            shift = 1.0 if support.is_count else _round_to_two_digits(support.small_positive_value)
    # Below 0.5 the inverse transform grows so fast that a wide forecast would have a huge mean.
    has_knee = exponent < 0.5 and not is_exponential
    knee = (
        _round_to_two_digits(high + (_KNEE_FACTOR - 1) * (high + shift))
        if has_knee and high + shift > 0
        else None
    )
    if exponent < 0.5 and low + shift > 0:
        options["lower_knee"] = _round_to_two_digits((low + shift) / _KNEE_FACTOR) - shift
    # Explicit bounds are the only restriction, so the transform must not add a lower bound.
    options["signed"] = support.has_explicit_bounds and (floor is None or floor < -shift)
    return Power(exponent, shift, knee=knee, inferred=not support.has_explicit_bounds, **options)


def get_required_family(support: ObservedSupport, input_names: Sequence[str]) -> Family | None:
    """Return the family implied by the observation inputs or by binary data, or None."""
    bounds = support.floor, support.ceiling
    if "trials" in input_names:
        return Binomial()
    if "noise_sd" in input_names:
        return Gaussian(
            bounds=bounds, inferred=bounds != (None, None) and not support.has_explicit_bounds
        )
    if "exposure" in input_names:
        if support.is_count:
            return NegativeBinomial(inferred=True)
        floor = (
            support.small_positive_value / 2
            if support.low <= 0
            else _round_to_two_digits(support.low / _MARGIN)
        )
        if not support.has_explicit_bounds:
            return Gamma(bounds=(floor, None), inferred=True)
        return Gamma(bounds=(max(floor, support.floor or 0.0), support.ceiling))
    return Bernoulli(inferred=True) if support.is_binary else None


def select_families(
    support: ObservedSupport,
    noise_exponent: tuple[float, float],
    *,
    is_exponential: bool,
    require_exact: bool,
) -> list[Family]:
    """Return the candidate families, given the (mean, sd) in ``noise_exponent``.

    ``is_exponential`` means that the level grows exponentially. ``require_exact`` limits the
    candidates to those with an exact Kalman filter, for large problems.
    """
    power, sd = noise_exponent
    exponents = [1.0]
    if support.low >= 0 or (support.floor is not None and not support.has_explicit_bounds):
        # If the noise sd ∝ level^p, the Box-Cox exponent 1 - p makes it constant.
        center = float(np.clip(1 - power, 0.0, 1.0))
        if support.is_small_count:
            center = min(center, 0.5)
        if support.has_excess_zeros:  # with no noise at zero, the noise must grow with the level
            center = min(center, 0.25)
        # Averaging two exponents around the estimate forecasts better than the estimate alone.
        half_width = 0.0 if sd > _EXPONENT_STEP else _EXPONENT_STEP
        exponents = [
            round(np.clip(center + side, 0, 1) / _EXPONENT_STEP) * _EXPONENT_STEP
            for side in (-half_width, half_width)
        ]
        # Noise that does not grow with the level suggests that y can cross zero, as °C can.
        if power + 2 * sd < 0.3 and not support.has_excess_zeros:
            exponents = [0.5, 1.0] if support.is_small_count else [1.0]
    candidates = [
        _make_box_cox_family(exponent, support, is_exponential=False) for exponent in exponents
    ]
    if is_exponential and support.low >= 0:
        candidates = [_make_box_cox_family(0.0, support, is_exponential=True), *candidates[-1:]]
    if require_exact:
        return candidates
    if support.is_small_count and not support.has_explicit_bounds:
        return [
            NegativeBinomial(inferred=True),
            _make_box_cox_family(0.5, support, is_exponential=False),
        ]
    # Values that approach both 0 and 1 without reaching either are probably proportions.
    if 0 < support.low < 0.1 and 0.9 < support.high < 1:
        margin = _round_to_two_digits(min(support.low, 1 - support.high) / _MARGIN)
        candidates.append(Beta(bounds=(margin, 1 - margin), inferred=True))
    return candidates


def list_scale_families(support: ObservedSupport, *, is_exponential: bool) -> list[Family]:
    """Return the Box-Cox scales on which the effects of covariates may add up."""
    has_floor = support.low >= 0 or (support.floor is not None and not support.has_explicit_bounds)
    return [
        _make_box_cox_family(exponent, support, is_exponential=is_exponential and not exponent)
        for exponent in ((1.0, 0.5, 0.0) if has_floor else (1.0,))
    ]


def select_panel_families(
    support: ObservedSupport, noise_exponent: float, series: Sequence[Array]
) -> list[Family]:
    """Return one family for a panel, or two if some series have excess zeros."""
    if (
        support.is_count
        and np.median([y.mean() for y in series]) < _SPARSE_COUNT_MEAN
        and not support.has_explicit_bounds
    ):
        return [NegativeBinomial(inferred=True)]
    # A square root transform biases the means of small counts, and the bias accumulates in totals.
    is_untransformed = noise_exponent < 0.2 or support.is_small_count or support.low < 0
    candidates = [
        _make_box_cox_family(1.0 if is_untransformed else 0.5, support, is_exponential=False)
    ]
    if is_untransformed and not (support.is_count or support.has_explicit_bounds):
        zero_heavy_series = [
            y for y in series if y.min() == 0 and np.mean(y == 0) > MIN_FLOOR_FRACTION
        ]
        candidates += [Power(0.5, inferred=True)] if zero_heavy_series else []
    return candidates
