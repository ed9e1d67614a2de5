"""Property checks for a bound family and for a link."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._types import Array
from ..model.components.processes import Constant
from ..model.families.base import Family
from ..model.families.links import Link
from ..model.parameter_roles import REAL, Interval
from .errors import PropertyViolationError, assert_property

# Bound, in standard errors, that a correct sampler meets over all comparisons of many checks.
_MAX_STANDARD_ERRORS = 6.5
# The large count detects a 2% error in sd or 3% in variance; the small one only gross errors.
LARGE_DRAW_COUNT = 400_000
SMALL_DRAW_COUNT = 3000
# Positive observations with |log y| above this are not checked.
_MAX_LOG_MAGNITUDE = 200
# The relative error of a density that is allowed.
_TOLERANCE = 1e-3
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_QUANTILE_LEVELS = np.array([0.02, 0.08, 0.16, 0.3, 0.5, 0.7, 0.84, 0.92, 0.98])


def check_link(link: Link) -> None:
    """Check that a link is increasing, invertible, within ``means`` and matches its log methods."""
    signal = np.linspace(-4, 2.5, 27)
    extreme_signals = np.r_[-np.geomspace(700, 5, 9), np.geomspace(5, 700, 9)]
    coordinates = {"signal": signal}
    with np.errstate(all="ignore"):
        mean = link.inverse(signal)
        low, high = link.means
        values = {"the mean is": mean[1:], "just below it is": mean[:-1]}
        assert_property(
            np.diff(mean) > 0,
            "the inverse link does not rise",
            {"signal": signal[1:]},
            values,
            "a wrong sign",
        )
        is_in_range = (low < mean) & (mean < high)
        assert_property(
            is_in_range,
            "a mean is outside means",
            coordinates,
            {"it is": mean},
            "means was left at its default",
        )
        round_trip = link(mean)
        cause = "__call__ and inverse were written for different links"
        assert_property(
            np.abs(round_trip - signal) < 1e-8,
            "the link does not undo its inverse",
            coordinates,
            {"it gives": round_trip},
            cause,
        )
        means = link.inverse(extreme_signals)
        cause = "exp(x) / (1 + exp(x)) and the like; use scipy.special"
        is_in_range = (low <= means) & (means <= high) & np.isfinite(means)
        assert_property(
            is_in_range,
            "the inverse link overflows",
            {"signal": extreme_signals},
            {"it is": means},
            cause,
        )
        expected_logs = {"log_mean": np.log(mean)} if low >= 0 else {}
        expected_logs |= {"log_complement": np.log1p(-mean)} if math.isfinite(high) else {}
        for name, expected in expected_logs.items():
            actual = getattr(link, name)(signal)
            values = {"it is": actual, "inverse implies": expected}
            assert_property(
                np.isclose(actual, expected, 1e-8, 1e-12),
                f"{name} is wrong",
                coordinates,
                values,
                "an override that was not kept up",
            )


def _draw_sorted_sample(family: Family, signal: float, draw_count: int, seed: int) -> Array:
    """Return sorted draws, after checking that ``sample`` is determined by its generator."""

    def draw_sample(size: int, seed: int) -> Array:
        return np.asarray(family.sample(np.full(size, signal), np.random.default_rng(seed)), float)

    draws = np.sort(draw_sample(draw_count, seed))
    first_sample = draw_sample(50, seed)
    second_sample = draw_sample(50, seed)
    cause = "a generator of its own, or numpy.random or rvs() without the rng that it is given"
    values = {"one run draws": first_sample, "the next": second_sample}
    assert_property(
        ~(np.abs(first_sample - second_sample) > 0),
        "sample does not follow its seed",
        {"signal": signal},
        values,
        cause,
    )
    if len(np.unique(first_sample)) > 10:
        second_sample = draw_sample(50, seed + 1)
        values = {"two seeds both draw": first_sample[0]}
        assert_property(
            (first_sample != second_sample).any(),
            "sample does not follow its seed",
            {"signal": signal},
            values,
            cause,
        )
    return draws


def _compute_left_cdf(family: Family, y: Array, signals: Array) -> Array:
    """Return P(Y < y)."""
    if family.discrete:
        return np.where(y > 0, family.cdf(np.maximum(y - 1, 0), signals), 0.0)
    return np.where(y > family.support[0], family.cdf(np.nextafter(y, -np.inf), signals), 0.0)


def _check_sample_matches_cdf(family: Family, signal: float, draws: Array, y: Array) -> None:
    draw_count = len(draws)
    expected = family.cdf(y, 0 * y + signal)
    empirical_cdf = np.searchsorted(draws, y, "right") / draw_count
    # The arcsine square root transform stabilizes the variance of a proportion.
    distance = np.abs(np.arcsin(np.sqrt(empirical_cdf)) - np.arcsin(np.sqrt(expected.clip(0, 1))))
    assert_property(
        distance < _MAX_STANDARD_ERRORS / 2 / draw_count**0.5 + 2 / draw_count,
        "sample and cdf disagree",
        {"signal": signal, "y": y},
        {"the fraction of draws up to y is": empirical_cdf, "cdf gives": expected},
        "a variance passed as an sd, a rate as a scale, or a signal that one of them clips",
    )


def _check_density_matches_cdf(
    family: Family, signal: float, y: Array, is_point_mass: Array
) -> None:
    signals = 0 * y + signal
    cause = "a lost constant or Jacobian; log_density needs them all"
    expected = family.cdf(y, signals) - _compute_left_cdf(family, y, signals)
    actual = np.exp(family.log_density(y, signals))
    if not is_point_mass.all():
        # Away from point masses, integrate the density over a short interval on the unconstrained
        # scale.
        scale = Interval(*family.support)
        unconstrained = scale.unconstrain(y)
        steps = (
            np.nan_to_num(np.diff(unconstrained), posinf=1.0) if len(y) > 1 else np.full(1, 1e-3)
        )
        ends = (
            y,
            scale.constrain(
                unconstrained + np.minimum(steps.min(), np.abs(unconstrained) + 1) / 20
            ),
        )
        low, high = map(scale.unconstrain, ends)
        nodes = low + (high - low) * (1 + _NODES[:, None]) / 2
        log_densities = family.log_density(
            scale.constrain(nodes), signals + 0 * nodes
        ) + scale.log_jacobian(nodes)
        actual = np.where(
            is_point_mass, actual, _WEIGHTS @ np.exp(log_densities) * (high - low) / 2
        )
        expected = np.where(
            is_point_mass, expected, family.cdf(ends[1], signals) - family.cdf(y, signals)
        )
        # Skip intervals that reach a bound or contain too few floats.
        is_unreliable = (ends[1] >= family.censoring_limits[1]) | (
            ends[1] - y < 1e5 * np.spacing(np.abs(y))
        )
        expected = np.where(is_unreliable & ~is_point_mass, actual, expected)
    # `Power` treats its lower endpoint as an uncensored observation, which keeps the Kalman filter
    # exact.
    is_endpoint = family.is_kalman_exact and family.includes_lower_bound and y == family.support[0]
    assert_property(
        (np.abs(actual - expected) <= _TOLERANCE * expected + 1e-11) | is_endpoint,
        "log_density and cdf disagree",
        {"signal": signal, "y": y},
        {"the density has the mass": actual, "cdf has": expected},
        cause,
    )


def _check_moments(family: Family, signal: float, draws: Array) -> None:
    moments = [float(np.ravel(part)[0]) for part in family.moments(np.full(1, signal))]
    coordinates = {"signal": signal}
    cause = "another distribution's moments, or an sd given as the variance"
    assert_property(
        not np.isnan(moments[1]),
        "the variance is NaN",
        coordinates,
        {"it is": moments[1]},
        "overflow",
    )
    squares = (draws - draws.mean()) ** 2
    mean = draws.mean()
    # Chebyshev's bound holds whatever the tails.
    holds = (
        not abs(mean - moments[0])
        > 3000 * (moments[1] / len(draws)) ** 0.5 + 1e-9 * abs(mean) + 1e-150
    )
    values = {"the draws have": mean, "moments gives": moments[0]}
    assert_property(holds, "the mean disagrees with sample", coordinates, values, cause)
    # If rare tail values dominate the variance, the sample's standard errors are unreliable.
    radii = squares.mean() ** 0.5 * 2.0 ** np.arange(3, 20)
    low = np.floor(mean - radii)
    high = np.ceil(mean + radii)
    if not family.discrete:
        low = mean - radii
        high = mean + radii
    below = np.where(low >= family.support[0], family.cdf(low, 0 * low + signal), 0.0)
    above = np.where(high < family.support[1], 1 - family.cdf(high, 0 * high + signal), 0.0)
    tail_contribution = max(squares.max() / len(draws), np.nansum((below + above) * radii**2))
    if not tail_contribution < 0.02 * squares.mean():
        return
    for name, samples, expected in zip(
        ("mean", "variance"), (draws, squares), moments, strict=True
    ):
        tolerance = (_MAX_STANDARD_ERRORS + 1) * samples.std() / len(draws) ** 0.5 + abs(
            expected
        ) * 1e-9
        tolerance += 60 * squares.mean() / len(draws) * (name == "variance")
        values = {"the draws have": samples.mean(), "moments gives": expected}
        holds = abs(values["the draws have"] - expected) <= tolerance
        assert_property(holds, f"the {name} disagrees with sample", coordinates, values, cause)


def _check_tails(family: Family, y: float, signal: float, unit: float) -> None:
    """Check that extreme signals overflow neither the log density nor the cdf."""
    is_unbounded = family.link.means == REAL and family.means == REAL
    for side in (-1, 1):
        signals = signal + side * (
            unit * 2.0 ** np.arange(14) if is_unbounded else 2.0 ** np.arange(8)
        )
        ys = 0 * signals + y
        coordinates = {"y": y, "signal": signals}
        log_densities = family.log_density(ys, signals)
        probabilities = family.cdf(ys, signals)
        previous = np.r_[0.0, log_densities[:-1]]
        has_overflowed = (
            np.isnan(log_densities)
            | (log_densities == np.inf)
            | ((log_densities == -np.inf) & (previous > -1e10) & (previous < -30))
        )
        cause = "the log of a density that was formed first; stay in logs, with numpy.logaddexp"
        values = {"it is": log_densities, "half as far out it is": previous}
        assert_property(
            ~has_overflowed | (previous < -1e10),
            "log_density overflows in the tails",
            coordinates,
            values,
            cause,
        )
        holds = (probabilities >= 0) & (probabilities <= 1 + 1e-12)
        cause = "inf / inf; use scipy.special"
        assert_property(
            holds, "cdf overflows in the tails", coordinates, {"it is": probabilities}, cause
        )


def _check_derivatives(family: Family, signal: float, y: Array) -> None:
    signals = 0 * y + signal
    step = 1e-3 * family.compute_resolution(signals)
    log_densities = family.log_density(y, signals)
    up = family.log_density(y, signals + step)
    down = family.log_density(y, signals - step)
    differences = (up - down) / (2 * step), (2 * log_densities - up - down) / step**2
    for order, actual, expected in zip(
        (1, 2), family.compute_derivatives(y, signals), differences, strict=True
    ):
        holds = np.abs(actual - expected) <= 1e-3 * np.abs(expected) + 1e-4 * (1e-3 / step) ** order
        values = {f"derivative {order} is given as": actual, "differences give": expected}
        cause = "a sign: default_link_slopes returns the slope and minus the second derivative"
        assert_property(holds, "slopes are wrong", {"signal": signal, "y": y}, values, cause)
    # A kink, as in the Laplace density, shows as a curvature that grows as the step shrinks.
    mode = family.estimate_initial_signal(y)
    assert_property(np.isfinite(mode), "guess is not finite", {"y": y}, {"it is": mode}, "log(0)")
    fd_steps = np.array([[1e-2], [1e-3]]) * family.compute_resolution(mode) + 0 * y
    up, center, down = (
        family.log_density(y + 0 * fd_steps, mode + k * fd_steps) for k in (1, 0, -1)
    )
    coarse_curvature, fine_curvature = (2 * center - up - down) / fd_steps**2
    values = {
        "its curvature over a short step is": fine_curvature,
        "over a longer one": coarse_curvature,
    }
    holds = (
        np.abs(fine_curvature - coarse_curvature)
        <= 0.05 * np.abs(coarse_curvature) + 1e-7 / fd_steps[0] ** 2
    )
    assert_property(
        holds, "log_density must be smooth in the signal", {"y": y}, values, "abs() or a clip"
    )


def _check_broadcasting(family: Family, signal: float, y: Array) -> None:
    base_values: dict[str, Any] = family.values
    lows = {name: max(family.roles[name].interval.low, 0.0) for name in base_values}
    perturbed_values = {
        name: value + 0.1 * (value - lows[name]) * min(1, 1 - value % 1)
        for name, value in base_values.items()
    }
    batched_family = family._replace_unchecked(
        {name: np.array([[v], [perturbed_values[name]]]) for name, v in base_values.items()}
    )
    ys = np.array([y, y])
    cause = "math, float(), max() or `if` on a parameter; use NumPy"

    def evaluate_family(variant: Family, ys: Array) -> dict[str, Array]:
        signals = 0 * ys + signal
        return {
            "log_density": variant.log_density(ys, signals),
            "cdf": variant.cdf(ys, signals),
            "the variance": variant.moments(signals)[1] + 0 * ys,
        }

    try:
        batched = evaluate_family(batched_family, ys)
        shape = np.shape(batched_family.sample(0 * ys + signal, np.random.default_rng(0)))
    except (TypeError, ValueError) as error:
        raise PropertyViolationError(
            "parameters do not broadcast", "two values", repr(error), cause
        ) from error
    if shape != ys.shape:
        raise PropertyViolationError(
            "sample does not broadcast",
            f"signals of shape {ys.shape}",
            f"it gives {shape}",
            "size=len(signal); use signal.shape",
        )
    for row, variant in enumerate((family, family._replace_unchecked(perturbed_values))):
        for name, expected in evaluate_family(variant, y).items():
            values = {"in a batch it is": batched[name][row], "alone": expected}
            holds = np.isclose(batched[name][row], expected, 1e-6, 1e-12, equal_nan=True)
            assert_property(
                holds,
                f"parameters do not broadcast, in {name}",
                {"signal": signal, "y": y},
                values,
                cause,
            )


def check_family_at_signal(
    family: Family, signal: float, draw_count: int, seed: int, *, smooth: bool
) -> None:
    """Check a bound family at one ``signal``; with ``smooth``, check its derivatives too."""
    family = family.bind_inputs(trials=7.0) if "trials" in family.accepts else family
    with np.errstate(all="ignore"):
        draws = _draw_sorted_sample(family, signal, draw_count, seed)
        low, high = family.support
        assert_property(
            ~np.isnan(draws), "sample gives NaN", {"signal": signal}, {"it is": draws}, "overflow"
        )
        y = np.unique(draws[(_QUANTILE_LEVELS * draw_count).astype(int)])
        is_point_mass = (
            np.searchsorted(draws, y, "right") - np.searchsorted(draws, y) > draw_count / 100
        )
        unconstrained = np.abs(Interval(low, high).unconstrain(draws))
        # Skip distributions so wide that draws overflow or underflow.
        too_wide = (
            (unconstrained > (_MAX_LOG_MAGNITUDE if high == np.inf else 25))
            if low > -np.inf
            else unconstrained > 1e100
        )
        if (
            not family.discrete
            and (too_wide & ~(family.includes_lower_bound & (draws == low))).any()
        ):
            return
        _check_broadcasting(family, signal, y)
        _check_sample_matches_cdf(family, signal, draws, y)
        _check_density_matches_cdf(family, signal, y, is_point_mass | family.discrete)
        _check_moments(family, signal, draws)
        _check_tails(family, y[len(y) // 2], signal, float(np.ptp(y)) or 1.0)
        if smooth:
            _check_derivatives(family, signal, y)


def check_family(family: Family, signals: Sequence[float] = (-1.0, 0.2, 1.5)) -> None:
    """Check that a bound family's density, cdf, sampler, moments and derivatives are consistent.

    `check` searches the parameters and the signals too. At a point mass, such as a bound, the log
    density must be the log of that mass.
    """
    Constant(0.0, 0.0, family=family).require_bound("check_family")
    check_link(family.link)
    for signal in signals:
        check_family_at_signal(family, signal, LARGE_DRAW_COUNT // 4, 0, smooth=True)
