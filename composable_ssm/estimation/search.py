"""Multistart optimization of the parameters, without user-supplied initial values."""

from typing import Literal, NamedTuple

import numpy as np

from .._types import Array
from ..inference.approximate.sites import Sites
from ..model.base import Model
from ..model.families.multi_output import build_row_family
from ..model.parameter_roles import ROLES
from ..model.parameter_space import ParameterSpace
from .em import run_em
from .log_posterior import LogPosterior
from .objective import Objective
from .optimizer import Optimum, find_best_restarts, maximize
from .priors.defaults import estimate_robust_signal
from .problem import SeriesProblem
from .spectrum import find_dominant_periods
from .whittle import maximize_whittle

Estimator = Literal["map", "mle", "em", "whittle"]

# By role, the log offset of each of three starts. Local optima differ in which component explains
# the high-frequency variation. So besides the default center, start once with short timescales and
# little noise, and once with long timescales.
_START_OFFSETS = {
    "timescale": (0.0, -2.5, 2.0),
    "damping": (0.0, -3.0, -1.0),
    "diffusion": (0.0, -1.0, 2.0),
    "slope_diffusion": (0.0, 4.0, -1.0),
    "noise": (0.0, -1.0, 0.3),
    "sd": (0.0, 0.0, -1.0),
}
# The number of periodogram peaks from which each unknown period starts.
_PEAK_COUNT = 4
# The minimum size of the subsample on which most iterations run for a long series.
_MIN_SUBSAMPLE_ROWS = 400
# Rows × states² from which a gradient takes over a tenth of a second.
_EXPENSIVE_GRADIENT_WORK = 3e7
# Rows × states² below which a restart costs less than an iteration's fixed overhead. Above it, an
# ensemble's candidate has one start: others raise its log posterior by about 1, at twice the cost.
_CHEAP_GRADIENT_WORK = 1e4
# A more accurate likelihood has a nearby optimum and slow iterations, so limit them.
_MIN_REFINEMENT_TOLERANCE = 2e-3
_MAX_REFINEMENT_ITERATIONS = 60
ZERO_LIKELIHOOD_MESSAGE = (
    "The data have no density under the model at any starting point. Check the units of the fixed "
    "values and the priors, and that a noise sd of 0 is not asked to explain observations that "
    "differ."
)


class OptimizerOptions(NamedTuple):
    """The tolerance and restart policy of an optimization."""

    tolerance: float  # convergence threshold on the predicted improvement
    # Whether to use several starts even if each evaluation must iterate to find sites.
    force_restarts: bool = False
    # Whether an approximate optimum suffices, as for a candidate in a model average.
    allow_approximate: bool = False


def check_observation_count(specified_model: Model, observation_count: int) -> str:
    """Return an error message if there are too few observations for default priors, or else ""."""
    if observation_count >= 3 or all(
        coordinate.prior is not None for coordinate in ParameterSpace(specified_model).coordinates
    ):
        return ""
    return (
        f"Estimating parameters takes at least 3 observations, and there are {observation_count}. "
        "Give more data, or a value or a prior for every parameter."
    )


def build_starting_points(posterior: LogPosterior) -> Array:
    """Return the standardized starting points, of shape (series, starts, coordinates)."""
    coordinates = posterior.space.coordinates
    offsets_by_role = {ROLES[name]: role_offsets for name, role_offsets in _START_OFFSETS.items()}
    offsets = np.array(
        [offsets_by_role.get(coordinate.role, (0.0,) * 3) for coordinate in coordinates]
    ).T
    # A narrow prior leaves less room for another optimum.
    starts = offsets * np.minimum(1.0, posterior.prior_sd)[:, None]
    if sum(coordinate.role is ROLES["entry"] for coordinate in coordinates) > 8:
        return starts[:, :1]  # the initial matrices matter far more than restarts
    period_indices = [
        i for i, coordinate in enumerate(coordinates) if coordinate.role is ROLES["period"]
    ]
    if not period_indices:
        return starts
    starts = np.concatenate([starts[:, :1], *[starts[:, :2]] * _PEAK_COUNT], axis=1)
    for series_index, (_, rows, y) in enumerate(posterior.problems):
        signal_estimate = estimate_robust_signal(
            build_row_family(
                posterior.family,
                posterior.space.model.output_count,
                rows.observation_inputs,
                rows.output,
            ),
            y,
        )
        is_observed = ~np.isnan(y)
        peaks = [
            period
            for period, _ in find_dominant_periods(
                rows.timestamps[is_observed] / rows.unit, signal_estimate[is_observed], 12
            )
        ]
        for slot, index in enumerate(period_indices):
            coordinate = coordinates[index]
            valid_periods = [
                period
                for period in peaks
                if coordinate.interval.low < period < coordinate.interval.high
            ]
            for restart in range(2 * _PEAK_COUNT if valid_periods else 0):
                period = valid_periods[(restart // 2 + slot) % len(valid_periods)]
                initial_values = {"period": period, "timescale": 5 * period}
                for i, other in enumerate(coordinates):
                    value = (
                        initial_values.get(other.field, np.nan)
                        if other.owner == coordinate.owner
                        else np.nan
                    )
                    if other.interval.low < value < other.interval.high:
                        unconstrained = other.interval.unconstrain(value)
                        starts[series_index, 1 + restart, i] = (
                            unconstrained - posterior.center[series_index, i]
                        )
    return starts


def _subsample_problem(problem: SeriesProblem) -> SeriesProblem:
    """Keep 8 evenly spaced segments of a long series, which retain fast and slow variation."""
    row_count = len(problem.y)
    segment_length = max(_MIN_SUBSAMPLE_ROWS, row_count // 10) // 8
    row_indices = np.unique(
        np.linspace(0, max(row_count - segment_length, 0), 8, dtype=int)[:, None]
        + np.arange(min(segment_length, row_count))
    )
    return SeriesProblem(
        problem.resolved, problem.rows.take_rows(row_indices), problem.y[row_indices]
    )


def estimate_parameters(
    posterior: LogPosterior,
    estimator: Estimator,
    options: OptimizerOptions | None,
    start: Array | None = None,
    covariance: Array | None = None,
    *,
    refine: bool = True,
) -> tuple[Optimum, Sites | None, Array]:
    """Return each series' optimum, any sites there, and the objective's trace (iterations, series).

    If ``start`` is None, several starting points are tried. If ``options`` is None, the start is
    returned without optimization. With ``refine``, optimization continues under each of the
    engine's later approximations.
    """
    count, size = posterior.center.shape
    use_priors = estimator == "map"
    all_indices = np.arange(count)
    trace = list[Array]()
    if options is None or not size:
        point = np.zeros((count, size)) if start is None else start
        identity = np.tile(np.eye(size), (count, 1, 1))
        return (
            Optimum(point, np.zeros(count), identity, np.ones(count, bool)),
            None,
            np.empty((0, count)),
        )
    if estimator == "em":
        model, values, converged = run_em(posterior)
        point = posterior.to_points(posterior.space.to_vector(model.parameters)[None], 0)
        best = Optimum(point, np.array(values[-1:]), np.eye(size)[None], np.array([converged]))
        return best, None, np.array(values)[:, None]
    if estimator == "whittle":
        starts = build_starting_points(posterior) if start is None else start[:, None]
        return maximize_whittle(posterior, starts), None, np.empty((0, count))
    if start is None:
        best, sites = _run_multistart(posterior, options, trace, use_priors=use_priors)
    else:
        objective = Objective(posterior, all_indices, use_priors=use_priors)
        best = maximize(
            objective,
            start,
            posterior.bounds,
            covariance=covariance,
            tolerance=options.tolerance,
            trace=trace,
        )
        sites = objective.sites
    for approximation in posterior.likelihood.approximations[1:] if refine else ():
        objective = Objective(
            posterior, all_indices, approximation, use_priors=use_priors, sites=sites
        )
        refined = maximize(
            objective,
            best.point,
            posterior.bounds,
            covariance=best.covariance,
            tolerance=max(options.tolerance, _MIN_REFINEMENT_TOLERANCE),
            max_iterations=_MAX_REFINEMENT_ITERATIONS,
        )
        point = np.where(np.isfinite(refined.value)[:, None], refined.point, best.point)
        best = best._replace(point=point)
        sites = objective.sites
    return best, sites, np.array(trace)


def _are_restarts_worthwhile(posterior: LogPosterior, options: OptimizerOptions) -> bool:
    """Return whether to optimize from every starting point, or only from the first."""
    if options.force_restarts:
        return True
    if posterior.likelihood.alternation_count > 1:
        return False
    work = posterior.y.shape[1] * posterior.layout.state_count**2
    has_free_period = any(c.role is ROLES["period"] for c in posterior.space.coordinates)
    return not options.allow_approximate or has_free_period or work < _CHEAP_GRADIENT_WORK


def _run_multistart(
    posterior: LogPosterior, options: OptimizerOptions, trace: list[Array], *, use_priors: bool
) -> tuple[Optimum, Sites | None]:
    """Maximize each series' objective from several starts; return the optima and any sites."""
    starts = build_starting_points(posterior)
    if not _are_restarts_worthwhile(posterior, options):
        starts = starts[:, :1]
    start_count = starts.shape[1]
    series_index = np.repeat(np.arange(len(starts)), start_count)
    points = starts.reshape(len(series_index), -1)
    covariance = None
    bounds = posterior.bounds[0][series_index], posterior.bounds[1][series_index]
    if posterior.y.shape[1] >= 4 * _MIN_SUBSAMPLE_ROWS and not posterior.space.model.has_system:
        subsample_posterior = LogPosterior(
            [*map(_subsample_problem, posterior.problems)], posterior.engine
        )
        points, value, covariance, _ = maximize(
            Objective(subsample_posterior, series_index, use_priors=use_priors),
            points,
            bounds,
            start_count=start_count,
            tolerance=0.02,
        )
        # A start that is worse on the subsample is worse still on the full series, where iterations
        # are expensive, so drop it.
        margin = (
            1.0
            if posterior.timeline.design[0].size * posterior.layout.state_count
            < _EXPENSIVE_GRADIENT_WORK
            else 0.0
        )
        points[
            value < np.repeat(value[find_best_restarts(value, start_count)], start_count) - margin
        ] = np.nan
        covariance = covariance / 3
    objective = Objective(posterior, series_index, use_priors=use_priors)
    optima = maximize(
        objective,
        points,
        bounds,
        start_count=start_count,
        covariance=covariance,
        tolerance=options.tolerance,
        max_iterations=400 + 20 * points.shape[1],
        trace=trace,
    )
    best_indices = find_best_restarts(optima.value, start_count)
    return optima.take_problems(best_indices), objective.sites and objective.sites.take(
        best_indices
    )
