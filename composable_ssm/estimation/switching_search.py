"""Parameter estimation for a model with `Jumps` or `Volatility`.

The Gaussian-sum filter finds the most probable jumps and spikes. Given those, the likelihood and
its gradient are the standard ones, and the two steps alternate (hard EM). The filter integrates out
the volatility, and its gradient comes from finite differences.
"""

import copy

import numpy as np

from .._types import Array
from ..inference.approximate.sites import Sites
from ..inference.switching.modes import bind_jump_leaves
from ..model.parameter_roles import ROLES
from .calendar_events import DatedEffects, find_dated_effects
from .log_posterior import LogPosterior
from .optimizer import Optimum
from .search import Estimator, OptimizerOptions, estimate_parameters
from .switching_posterior import JumpEvents, SwitchingLogPosterior
from .volatility import fit_to_errors, has_observation_volatility

# The maximum number of alternations between optimization and jump detection.
_MAX_EM_ROUNDS = 3
# A finite-difference gradient cannot locate an optimum more precisely than this.
_TOLERANCE = 5e-3
# The log posterior margin by which a restart with more jumps must win. Its mode is narrow, so it
# has less mass than its height suggests.
_RESTART_MARGIN = 2.0
# By role, that restart's offset to the log of the process noise, so that shifts appear as jumps.
_LOW_NOISE_OFFSETS = {"diffusion": -1.5, "slope_diffusion": -1.5, "sd": -0.5}
# The sd of dated effects, as a fraction of the jump size, from which the filter takes a holiday's
# first occurrence for its effect. It decides once, so the later occurrences cannot correct it.
_MIN_EFFECT_SD = 0.5


def _fit_volatility(posterior: SwitchingLogPosterior, events: JumpEvents, best: Optimum) -> Optimum:
    """Update the volatility parameters of ``best`` from the one-step errors given ``events``."""
    multipliers = np.exp(events.log_volatility.sum(axis=2))
    conditional_posterior = posterior.condition_on(events, integrate_volatility=False)
    return best._replace(point=fit_to_errors(conditional_posterior, best.point, multipliers))


def get_event_rows(events: JumpEvents) -> Array:
    """Return (series, rows): whether the row has a jump or a spike."""
    return (events.jumps + events.spikes).any(axis=2)


def bound_effect_sd[Posterior: LogPosterior](
    posterior: Posterior, points: Array, effects: DatedEffects, is_selected: Array
) -> Posterior:
    """Return a copy in which the selected series' ``effects`` can be as large as their jumps."""
    all_indices = np.arange(len(points))
    leaves = bind_jump_leaves(posterior.layout, posterior.compute_values(points, all_indices))
    jump_size = np.max([np.broadcast_to(leaf.size, (len(points), 1)) for leaf in leaves], axis=0)
    interval = posterior.space.coordinates[effects.sd_index].interval
    with np.errstate(all="ignore"):  # an sd outside a bounded prior gives NaN, which fmax ignores
        minimum = posterior.to_points(interval.unconstrain(_MIN_EFFECT_SD * jump_size), all_indices)
    is_bounded = is_selected[:, None] & (np.arange(points.shape[1]) == effects.sd_index)
    lower, upper = posterior.bounds
    bounded = copy.copy(posterior)
    bounded.bounds = np.where(is_bounded, np.fmax(lower, minimum), lower).clip(max=upper), upper
    return bounded


def _compute_score(
    posterior: SwitchingLogPosterior, events: JumpEvents, best: Optimum, estimator: Estimator
) -> Array:
    """Return each series' objective at ``best``, with the events integrated out."""
    all_indices = np.arange(len(best.point))
    prior = posterior.log_prior(best.point, all_indices)[0] if estimator == "map" else 0.0
    return np.nan_to_num(events.value + prior, nan=-np.inf)


def _select_optimum(is_first: Array, first: Optimum, second: Optimum) -> Optimum:
    return Optimum(*(np.where(is_first, a.T, b.T).T for a, b in zip(first, second, strict=True)))


def _prefer_dated_effects(
    posterior: SwitchingLogPosterior,
    events: JumpEvents,
    best: Optimum,
    estimator: Estimator,
    options: OptimizerOptions | None,
) -> tuple[SwitchingLogPosterior, JumpEvents, Optimum]:
    """Replace events that recur on a `DateEffect` leaf's days with its effects, where those fit.

    The returned posterior has the bounds that keep them. Without ``options``, only their sd
    changes.
    """
    for effects in find_dated_effects(posterior):
        absorbed_count = effects.count_absorbed(get_event_rows(events))
        if not absorbed_count.any():
            continue
        bounded = bound_effect_sd(posterior, best.point, effects, absorbed_count > 0)
        candidate = best._replace(point=best.point.clip(*bounded.bounds))
        new_events = bounded.find_events(candidate.point)
        if options is not None:
            given = bounded.condition_on(new_events, integrate_volatility=False)
            start = candidate.point
            candidate = estimate_parameters(
                given, estimator, options, start, best.covariance, refine=False
            )[0]
            new_events = bounded.find_events(candidate.point)
        loss = _compute_score(posterior, events, best, estimator)
        loss -= _compute_score(posterior, new_events, candidate, estimator)
        log_sd_change = ((candidate.point - best.point) * posterior.unit)[:, effects.sd_index]
        is_better = loss < effects.compute_max_loss(log_sd_change)
        is_better &= effects.count_absorbed(get_event_rows(new_events)) < absorbed_count
        posterior = bound_effect_sd(posterior, best.point, effects, is_better)
        events = new_events.merge_where(is_better, events)
        best = _select_optimum(is_better, candidate, best)
    return posterior, events, best


def estimate_with_multipliers(
    posterior: SwitchingLogPosterior,
    estimator: Estimator,
    options: OptimizerOptions | None,
    start: Array | None = None,
    covariance: Array | None = None,
    *,
    refine: bool = True,
) -> tuple[Optimum, Sites | None, Array]:
    """Return each series' optimum, any sites there, and the trace of the last optimization."""
    channels = posterior.layout.channels
    all_indices = np.arange(len(posterior.problems))
    if options is None or not len(posterior.space):
        return estimate_parameters(posterior, estimator, None, start)
    use_errors = has_observation_volatility(posterior)
    if estimator == "whittle":
        best = estimate_parameters(posterior, estimator, options, start)[0]
        if channels.jump_terms or use_errors:
            empty_events = posterior.build_empty_events()
            events = posterior.find_events(best.point) if channels.jump_terms else empty_events
            if channels.jump_terms:
                _, events, best = _prefer_dated_effects(posterior, events, best, estimator, None)
            events = events._replace(log_volatility=empty_events.log_volatility)
            best = _fit_volatility(posterior, events, best) if use_errors else best
        return best, None, np.empty((0, len(all_indices)))
    coarse_options = options._replace(tolerance=max(options.tolerance, 0.02))

    def optimize_conditional(events: JumpEvents, best: Optimum) -> Optimum:
        conditional_posterior = posterior.condition_on(events, integrate_volatility=False)
        return estimate_parameters(
            conditional_posterior,
            estimator,
            coarse_options,
            best.point,
            best.covariance,
            refine=False,
        )[0]

    def compute_score(events: JumpEvents, best: Optimum) -> Array:
        return _compute_score(posterior, events, best, estimator)

    events = posterior.find_events(0 * posterior.center if start is None else start)
    conditional_posterior = posterior.condition_on(events, integrate_volatility=False)
    best = estimate_parameters(
        conditional_posterior, estimator, coarse_options, start, covariance, refine=False
    )[0]
    if channels.jump_terms:
        previous_events = events
        events = posterior.find_events(best.point)

        def try_restart(
            restart_events: JumpEvents, point: Array, margin: float
        ) -> tuple[JumpEvents, JumpEvents, Optimum]:
            restart_optimum = optimize_conditional(restart_events, best._replace(point=point))
            updated_events = posterior.find_events(restart_optimum.point)
            is_better = (
                compute_score(updated_events, restart_optimum)
                > compute_score(events, best) + margin
            )
            merged = _select_optimum(is_better, restart_optimum, best)
            return (
                restart_events.merge_where(is_better, previous_events),
                updated_events.merge_where(is_better, events),
                merged,
            )

        if start is None:
            # A large process noise can hide a level shift, so also try a smaller one.
            offsets_by_role = {ROLES[name]: shift for name, shift in _LOW_NOISE_OFFSETS.items()}
            low_noise_offsets = [
                offsets_by_role.get(coordinate.role, 0.0)
                for coordinate in posterior.space.coordinates
            ]
            restart_events = posterior.find_events(best.point + low_noise_offsets)
            if (restart_events.paths != previous_events.paths).any():
                previous_events, events, best = try_restart(
                    restart_events, best.point + low_noise_offsets, _RESTART_MARGIN
                )
        for _ in range(_MAX_EM_ROUNDS):
            if (events.paths == previous_events.paths).all():
                break
            best = optimize_conditional(events, best)
            previous_events = events
            events = posterior.find_events(best.point)
        if start is None and events.jumps.any():
            # Too small a process noise mistakes diffusion for jumps, so also try without jumps.
            jump_free_events = events._replace(jumps=0 * events.jumps)
            previous_events, events, best = try_restart(jump_free_events, best.point, 0.0)
        posterior, events, best = _prefer_dated_effects(
            posterior, events, best, estimator, coarse_options
        )
    if use_errors:
        best = _fit_volatility(posterior, events, best)
        if options.allow_approximate:
            return best, None, np.empty((0, len(all_indices)))
    conditional_posterior = posterior.condition_on(events, integrate_volatility=True)
    if conditional_posterior.integrates_volatility:
        options = options._replace(tolerance=max(options.tolerance, _TOLERANCE))
        refine = False
    return estimate_parameters(
        conditional_posterior, estimator, options, best.point, best.covariance, refine=refine
    )
