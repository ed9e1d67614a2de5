"""`check`: a search for parameter values at which a component violates a property."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..model.components.processes import Process
from ..model.families.base import Family
from ..model.families.links import Link
from ..model.parameter_roles import REAL, ROLES, Role
from .errors import PropertyViolationError
from .family_properties import (
    LARGE_DRAW_COUNT,
    SMALL_DRAW_COUNT,
    check_family_at_signal,
    check_link,
)
from .process_properties import Covariance, check_process

# Maps each parameter to a position in [-1, 1] of its range; 0 is the baseline value.
SearchPoint = Mapping[str, float]
# Orders of magnitude searched around 1: for parameters, and for signals under an identity link.
_DECADES = 6
_SIGNAL_DECADES = 4
# Under other links, this signal gives a mean of about 1e6 or a probability of about 1e-6.
_MAX_LINKED_SIGNAL = 14.0
_RANDOM_POINT_COUNT = 40


def _map_position_to_value(role: Role, position: float) -> float:
    if role in (ROLES["exponent"], ROLES["real"]):
        return 0.5 + 2.5 * position
    if role.interval == REAL:
        return float(np.sign(position + 1e-9) * 10 ** (_DECADES * abs(position)))
    if role is ROLES["df"]:
        return 2 + 4 * 10 ** (_DECADES * position)
    # Center on 2: at 1, a wrong power of the parameter would go undetected.
    return float(f"{role.interval.constrain(np.log(2 * 10 ** (_DECADES * position))):.12g}")


def _generate_points(names: list[str], rng: np.random.Generator) -> Iterator[SearchPoint]:
    """Yield the baseline point, then one-parameter sweeps, then random points."""
    baseline = dict.fromkeys(names, 0.0)
    yield baseline
    for position in (-1 / 6, 1 / 6, -0.5, 0.5, -1.0, 1.0):
        yield from (baseline | {name: position} for name in names)
    for _ in range(_RANDOM_POINT_COUNT):
        yield dict(zip(names, rng.uniform(-1, 1, len(names)), strict=True))


def _search_for_violation(
    names: list[str],
    seed: int,
    check_point: Callable[[SearchPoint], None],
    bind_point: Callable[[SearchPoint], object],
) -> None:
    for point in _generate_points(names, np.random.default_rng(seed)):
        try:
            check_point(point)
        except PropertyViolationError as error:
            point, minimal_error = _shrink_point(point, error, check_point)
            raise AssertionError(
                f"{bind_point(point)!r}: {minimal_error}"
            ) from minimal_error.__cause__


def _shrink_point(
    point: SearchPoint, error: PropertyViolationError, check_point: Callable[[SearchPoint], None]
) -> tuple[SearchPoint, PropertyViolationError]:
    """Move each parameter to the decade nearest the baseline that still shows the violation."""
    for name, position in point.items():
        for decade in range(int(abs(position) * _DECADES + 1 - 1e-9)):
            candidate = {**point, name: np.sign(position) * decade / _DECADES}
            try:
                check_point(candidate)
            except PropertyViolationError as candidate_error:
                if candidate_error.property_name == error.property_name:
                    point = candidate
                    error = candidate_error
                    break
    return point, error


def check(
    piece: Process | Family | Link,
    stationary: bool = False,
    covariance: Covariance | None = None,
    *,
    seed: int = 0,
) -> None:
    """Check every property of a process, family or link, over its unbound parameters.

    Parameters range from about 1e-6 to 1e6, time steps from 1e-9 to 1e9, and signals to ±1e4 under
    an identity link and ±14 under any other, wherever the component's formulas stay finite.

    Parameters
    ----------
    piece : Process, Family or Link
    stationary : bool
        Whether to check that a process starts in its stationary distribution.
    covariance : callable, optional
        ``covariance(piece, lags)``: your own formula for a stationary process, from its values.
    seed : int

    Raises
    ------
    AssertionError
        With the simplest failing parameters, the two values that differ and the usual cause.
    """
    if not isinstance(piece, Process | Family | Link):
        raise TypeError(f"check takes a process, family or link, such as cs.OU(), not {piece!r}.")
    if (stationary or covariance) and not isinstance(piece, Process):
        raise TypeError("stationary= and covariance= are for a process. Leave them out.")
    if isinstance(piece, Link):
        return check_link(piece)
    roles = {
        name: piece.roles[name] for name, v in piece.values.items() if not isinstance(v, float)
    }

    def bind_point(point: SearchPoint) -> Process | Family:
        return piece.bind(
            {name: _map_position_to_value(role, point[name]) for name, role in roles.items()}
        )

    if isinstance(piece, Process):
        time_steps = np.r_[
            10.0 ** np.arange(-9, 10), 10 ** np.random.default_rng(seed).uniform(-9, 9, 25)
        ]

        def check_process_point(point: SearchPoint) -> None:
            process = bind_point(point)
            assert isinstance(process, Process)
            check_process(process, time_steps, stationary=stationary, covariance=covariance)

        return _search_for_violation(list(roles), seed, check_process_point, bind_point)

    def check_point(point: SearchPoint) -> None:
        position = point[" signal"]
        family = bind_point(point)
        assert isinstance(family, Family)
        signal = np.sign(position) * (10 ** (_SIGNAL_DECADES * abs(position)) - 1) + 0.2
        is_near_baseline = max(map(abs, point.values())) < 0.2
        if not (family.link.means == REAL and family.has_data_units):
            signal = _MAX_LINKED_SIGNAL * position + 0.2
        check_family_at_signal(
            family,
            signal,
            LARGE_DRAW_COUNT if is_near_baseline else SMALL_DRAW_COUNT,
            seed,
            smooth=is_near_baseline,
        )

    check_link(piece.link)
    return _search_for_violation([*roles, " signal"], seed, check_point, bind_point)
