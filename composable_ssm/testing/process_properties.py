"""Property checks for a bound process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._types import Array
from ..model.components.processes import Process
from ..model.distributions import to_dense
from ..model.families.gaussian import Gaussian
from ..model.parameter_roles import ROLES
from .errors import PropertyViolationError, assert_property

Covariance = Callable[[Any, Array], Any]

_TRANSITION_FIELDS = "matrix", "covariance", "offset"
# Relative errors: the tolerance for a correct formula, and the allowance for rounding alone.
_TOLERANCE = 1e-6
_ROUNDING_ERROR = 1e-11
# Larger values are close to overflow when squared, and are not checked.
_MAX_MAGNITUDE = 1e150
# Rescaling by a power of 4 is exact in floating point, and so is its square root.
_UNIT_FACTOR = 4.0


def _compute_dense_transition(process: Process, time_steps: Any) -> list[Array]:
    return to_dense(process.transition(np.asarray(time_steps, float)), np.shape(time_steps))


def _compose_transitions(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    a, q, c = first
    later_a, later_q, later_c = second
    return [later_a @ a, later_a @ q @ later_a.mT + later_q, np.matvec(later_a, c) + later_c]


def _is_within_float_range(transition: Sequence[Array]) -> Array:
    return np.all(
        [
            (np.abs(array) < _MAX_MAGNITUDE).reshape(len(array), -1).all(axis=1)
            for array in transition
        ],
        0,
    )


def _get_entry_coordinates(time_steps: Array, array: Array) -> dict[str, Any]:
    indexes = np.indices(array.shape[1:]) if array[0].size > 1 else ()
    return {
        "gap": time_steps.reshape(-1, *[1] * (array.ndim - 1)),
        **dict(zip(("row", "column"), indexes, strict=False)),
    }


def _compute_error_scales(transition: Sequence[Array]) -> list[Array]:
    """Return the magnitude of each transition entry, against which its error is measured."""
    sd = np.sqrt(np.abs(np.diagonal(transition[1], axis1=1, axis2=2)))
    ratios = np.nan_to_num(sd[:, :, None] / sd[:, None], nan=1.0, posinf=1.0)
    floor = _ROUNDING_ERROR / _TOLERANCE
    return [
        np.abs(transition[0]) + floor * ratios,
        sd[:, :, None] * sd[:, None],
        np.abs(transition[2]) + floor * sd,
    ]


def _check_zero_step(process: Process) -> None:
    state_count = len(process.state_names)
    transition = _compute_dense_transition(process, [0.0])
    if transition[0].shape != (1, state_count, state_count):
        raise PropertyViolationError(
            "the transition has one row for each state",
            "gap 0",
            f"its matrix is {transition[0].shape[1:]}, but there are {state_count} state_names",
            "a state that state_names lacks",
        )
    for name, array, expected in zip(
        _TRANSITION_FIELDS, transition, (np.eye(state_count), 0.0, 0.0), strict=True
    ):
        assert_property(
            np.abs(array - expected) <= 1e-14 * (name == "matrix"),
            f"a zero gap is not the identity, in the {name}",
            _get_entry_coordinates(np.zeros(1), array),
            {"it is": array, "should be": expected},
            "a term that does not vanish with the gap, such as jitter; or 0 / 0",
        )


def _check_no_overflow(process: Process, time_steps: Array) -> None:
    """Check for overflow, except where composed short steps show that the process explodes."""
    full_step = _compute_dense_transition(process, time_steps)
    if all(np.isfinite(array).all() for array in full_step):
        return
    composed = _compute_dense_transition(process, time_steps / 2.0**60)
    for _ in range(60):
        composed = _compose_transitions(composed, composed)
    for name, array, expected in zip(_TRANSITION_FIELDS, full_step, composed, strict=True):
        is_explosive = ~_is_within_float_range(composed) & _is_within_float_range(
            _compute_dense_transition(process, time_steps / 2.0**60)
        )
        assert_property(
            (np.isfinite(array).T | is_explosive).T,
            f"the {name} overflows",
            _get_entry_coordinates(time_steps, array),
            {"it is": array, "short steps give": expected},
            "exp of a large number that is later divided out; use exp(-x), or numpy.expm1",
        )


def _diagnose_failure(
    name: str, longest_failed_step: float, time_steps: Array, holds: Array
) -> str:
    """Return the likely cause of a semigroup failure, from the time steps that fail."""
    step_passes: Any = holds.reshape(len(time_steps), -1).all(axis=1)
    if (time_steps > 1e3 * longest_failed_step).any():
        return "an Euler step, lost digits as in 1 - exp(-x) (use numpy.expm1), or a floor"
    if step_passes[: len(time_steps) // 2].all():
        return "an Euler step, or a cap or a branch for long gaps"
    return {
        "matrix": "an Euler step or a wrong sign; the matrix must be expm(drift × gap)",
        "covariance": "noise that does not match the matrix: a lost factor of 2, or a cross term",
        "offset": "an offset that ignores the decay; for a mean, it is (1 - matrix) × mean",
    }[name]


def _check_semigroup(process: Process, time_steps: Array) -> None:
    """Check the Chapman-Kolmogorov identity: two consecutive steps equal one combined step."""
    full_step = _compute_dense_transition(process, time_steps)
    # Skip time steps so long that their last bit changes the phase of a rotation.
    nearby = [
        _compute_dense_transition(process, time_steps * (1 + k * 2.0**-49))[0] for k in (1, 3, 7)
    ]
    is_well_conditioned = (
        np.abs(np.array(nearby) - full_step[0])
        <= _compute_error_scales(full_step)[0].max(axis=2, keepdims=True) * 1e-9
    )
    for fraction in (0.5, 0.3, 0.001):
        first = _compute_dense_transition(process, fraction * time_steps)
        second = _compute_dense_transition(process, time_steps - fraction * time_steps)
        error_scales = _compose_transitions(
            _compute_error_scales(first), _compute_error_scales(second)
        )
        is_checked = _is_within_float_range(
            [*first, *second, *full_step]
        ) & is_well_conditioned.all(axis=(0, 2, 3))
        for name, two_steps, one_step, error_scale in zip(
            _TRANSITION_FIELDS,
            _compose_transitions(first, second),
            full_step,
            error_scales,
            strict=True,
        ):
            holds = (
                (np.abs(two_steps - one_step) <= _TOLERANCE * error_scale + 1e-300).T | ~is_checked
            ).T
            failed = time_steps[~holds.reshape(len(time_steps), -1).all(axis=1)]
            assert_property(
                holds,
                f"two steps do not equal one, in the {name}",
                _get_entry_coordinates(time_steps, one_step),
                {"two steps give": two_steps, "one gives": one_step},
                _diagnose_failure(name, failed.max(initial=0.0), time_steps, holds),
            )


def _check_covariances(process: Process, time_steps: Array) -> None:
    transition = _compute_dense_transition(process, time_steps)
    is_checked = _is_within_float_range(transition)
    covariances = np.concatenate([to_dense(process.initial())[1][None], transition[1][is_checked]])
    checked_steps = np.r_[0.0, time_steps[is_checked]]
    sd = np.sqrt(np.abs(np.diagonal(covariances, axis1=1, axis2=2)))
    scaled = covariances / np.where(sd > 0, sd, 1.0)[:, None] / np.where(sd > 0, sd, 1.0)[..., None]
    assert_property(
        np.abs(scaled - scaled.mT) <= _TOLERANCE,
        "a covariance is not symmetric (gap 0 is the initial distribution)",
        _get_entry_coordinates(checked_steps, covariances),
        {"it is": covariances, "its mirror is": covariances.mT},
        "a cross term that is written on one side only",
    )
    min_eigenvalues = np.linalg.eigvalsh(scaled)[:, 0]
    assert_property(
        min_eigenvalues >= -_TOLERANCE,
        "a covariance is not positive semidefinite (gap 0 is the initial distribution)",
        {"gap": checked_steps},
        {"its least scaled eigenvalue is": min_eigenvalues, "should be at least": 0.0},
        "a wrong sign, a cross term that is too large, or digits lost by subtraction",
    )


def _compute_signal_moments(process: Process, time_steps: Array) -> dict[str, tuple[Array, int]]:
    """Return moments of the signal by name, each with the power of y's unit that it has."""
    loading = np.array(process.observed)
    matrix, noise, offset = _compute_dense_transition(process, time_steps)
    mean, covariance = to_dense(process.initial())
    propagated_loading = loading @ matrix
    return {
        "covariance": (loading @ noise @ loading, 2),
        "offset": (offset @ loading, 1),
        "matrix": (np.vecdot(propagated_loading, noise @ loading), 2),
        "initial covariance": (np.vecdot(propagated_loading, propagated_loading @ covariance), 2),
        "initial mean": (propagated_loading @ mean, 1),
    }


def _check_units(process: Process, time_steps: Array) -> None:
    roles = {name: process.roles[name] for name in process.values}
    before = _compute_signal_moments(process, time_steps)
    has_unitless_role = any(role in (ROLES["positive"], ROLES["real"]) for role in roles.values())
    for unit, y, time in (("y", _UNIT_FACTOR, 1.0), ("time", 1.0, _UNIT_FACTOR)):
        factors = {
            name: y**role.signal_power * time**role.time_power for name, role in roles.items()
        }
        if set(factors.values()) <= {1.0} and (has_unitless_role or unit == "y"):
            continue  # no role says how anything scales
        rescaled_process = process._replace_unchecked(
            {name: v * factors[name] for name, v in process.values.items()}
        )
        # Do not check an initial distribution that depends on no parameter.
        is_initial_fixed = all(
            map(
                np.array_equal,
                to_dense(process.initial()),
                to_dense(rescaled_process.initial()),
                strict=True,
            )
        )
        for name, (after, power) in _compute_signal_moments(
            rescaled_process, time * time_steps
        ).items():
            if (
                name.startswith("initial")
                and is_initial_fixed
                and (unit == "y" or len(process.observed) > 1)
            ):
                continue
            expected = before[name][0] * y**power
            scale = np.abs(expected) + 1e-3 * (np.abs(before["covariance"][0]) ** (power / 2))
            assert_property(
                ~(np.abs(after - expected) > _TOLERANCE * scale + 1e-300)
                | ~(scale < _MAX_MAGNITUDE),
                f"the {name} does not follow the units of {unit}",
                {"gap": time_steps},
                {f"with {unit} × 4 the signal's is": after, "the roles imply": expected},
                "a wrong power of a size, as in sd for sd²"
                if unit == "y"
                else "a rate used as a timescale, or a parameter with the wrong role",
            )


def _check_stationarity(process: Process, time_steps: Array) -> None:
    mean, covariance = to_dense(process.initial())
    matrix, noise, offset = _compute_dense_transition(process, time_steps)
    sd = np.sqrt(np.diagonal(covariance))
    propagated = np.matvec(matrix, mean) + offset, matrix @ covariance @ matrix.mT + noise
    error_scales = sd + np.abs(mean), np.outer(sd, sd)
    for name, array, expected, error_scale in zip(
        ("mean", "covariance"), propagated, (mean, covariance), error_scales, strict=True
    ):
        assert_property(
            np.abs(array - expected) <= _TOLERANCE * error_scale,
            f"the initial {name} is not stationary",
            _get_entry_coordinates(time_steps, array),
            {"it becomes": array, "starts at": expected},
            "an initial distribution that is not the transition's limit for long time steps",
        )


def _check_covariance_function(process: Process, time_steps: Array, formula: Covariance) -> None:
    lags = np.r_[0.0, time_steps]
    loading = np.array(process.observed)
    cross_covariance = to_dense(process.initial())[1] @ loading
    actual, nearby = (
        loading @ _compute_dense_transition(process, lags * k)[0] @ cross_covariance
        for k in (1, 1 + 2.0**-46)
    )
    expected = np.broadcast_to(formula(process, lags), lags.shape)
    # Skip lags at which the formula overflows or the last bit changes a phase.
    is_unreliable = ~np.isfinite(expected) | (np.abs(nearby - actual) > 1e-8 * actual[0])
    is_unreliable |= lags > lags[is_unreliable].min(initial=np.inf)
    assert_property(
        (np.abs(actual - expected) <= _TOLERANCE * actual[0]) | is_unreliable,
        "the covariance function is not the one given",
        {"lag": lags},
        {"the process has": actual, "the formula gives": expected},
        "a constant such as √3 or 2π that only one of them has",
    )


def _check_broadcasting(process: Process, time_steps: Array) -> None:
    values = {name: value for name, value in process.values.items() if np.isfinite(value)}
    lows = {name: max(process.roles[name].interval.low, 0.0) for name in values}
    perturbed_values = {
        name: lows[name] + 0.7 * (value - lows[name]) for name, value in values.items()
    }
    batched_process = process._replace_unchecked(
        {name: np.array([[v], [perturbed_values[name]]]) for name, v in values.items()}
    )
    cause = "math, float(), max() or `if` on a parameter, or a reduction over it; use NumPy"
    try:
        batched = [
            *_compute_dense_transition(batched_process, [time_steps, time_steps]),
            *to_dense(batched_process.initial(), (2, len(time_steps))),
        ]
    except (TypeError, ValueError) as error:
        raise PropertyViolationError(
            "parameters do not broadcast", "two values", repr(error), cause
        ) from error
    for row, variant in enumerate((process, process._replace_unchecked(perturbed_values))):
        unbatched = [
            *_compute_dense_transition(variant, time_steps),
            *to_dense(variant.initial(), time_steps.shape),
        ]
        error_scales = [*_compute_error_scales(unbatched[:3]), *map(np.abs, unbatched[3:])]
        names = *_TRANSITION_FIELDS, "initial mean", "initial covariance"
        for name, batched_array, expected, scale in zip(
            names, batched, unbatched, error_scales, strict=True
        ):
            assert_property(
                ~(np.abs(batched_array[row] - expected) > _TOLERANCE * scale + 1e-300),
                f"parameters do not broadcast, in the {name}",
                _get_entry_coordinates(time_steps, expected),
                {"in a batch it is": batched_array[row], "alone": expected},
                cause,
            )


def check_process(
    process: Process,
    gaps: Sequence[float] | Array = (1e-9, 0.01, 0.3, 1.0, 7.0, 800.0),
    *,
    stationary: bool = False,
    covariance: Covariance | None = None,
) -> None:
    """Check a bound process at the time steps ``gaps``. `check` also searches the parameters.

    A zero step must be the identity, nothing may overflow, two steps must equal one, covariances
    must be symmetric and positive semidefinite, and parameters must broadcast and scale as their
    roles say.
    """
    process.with_family(Gaussian(1.0)).require_bound("check_process")
    # As NumPy numbers, values overflow to inf and do not raise.
    process = process._replace_unchecked(
        {name: np.float64(v) for name, v in process.values.items()}
    )
    time_steps = np.sort(np.asarray(gaps, float))
    with np.errstate(all="ignore"):
        try:
            _compute_dense_transition(process, time_steps)
        except (TypeError, ValueError) as error:
            cause = "math or `if` on the gaps; use NumPy and numpy.where"
            raise PropertyViolationError(
                "gaps do not broadcast", "several gaps", repr(error), cause
            ) from error
        _check_zero_step(process)
        for check_property in (
            _check_no_overflow,
            _check_covariances,
            _check_semigroup,
            _check_units,
            _check_broadcasting,
        ):
            check_property(process, time_steps)
        if stationary:
            _check_stationarity(process, time_steps)
        if covariance is not None:
            _check_covariance_function(process, time_steps, covariance)
