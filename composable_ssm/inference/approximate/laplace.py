"""The Laplace approximation: Newton's method for the signal's mode, by repeated smoothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..kalman import kalman
from ..system.arrays import System
from .sites import Likelihood, Sites, make_sites, pair_perturbations, sum_observed

# Maximum Newton iterations, and the iteration after which a negligible improvement stops the
# search.
_MAX_ITERATIONS = 100
_EARLY_STOP_ITERATION = 20
# Newton steps below this, in resolutions, need no line search if the log density is concave.
_QUADRATIC_STEP = 0.1


class Mode(NamedTuple):
    """The Laplace approximation at the mode.

    Where the log density is convex, ``sites`` have their curvature clipped to about 0. This keeps
    them a proper distribution for sampling, and the likelihood finite where a mode is about to
    bifurcate.
    """

    sites: Sites
    smoothed: kalman.SmoothedSignal
    curvature: Array  # unclipped, so it may be negative
    loglik: Array


def _compute_running_median(y: Array) -> Array:
    """Return the 7-row running median: an initial signal that is robust to bursts of outliers."""
    padded = np.pad(y, ((0, 0), (3, 3)), constant_values=np.nan)
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(padded, 7, axis=1))
    middle = (~np.isnan(windows)).sum(axis=2, keepdims=True) // 2
    return np.take_along_axis(windows, middle, axis=2)[..., 0]


def find_mode(
    system: System,
    family: Family,
    y: Array,
    initial_sites: Sites | None = None,
    tolerance: float = 1e-7,
) -> Mode:
    """Find the signal's mode by Newton's method, starting from ``initial_sites`` or from ``y``."""
    is_observed = ~np.isnan(y)
    if initial_sites is None:
        initial_signal = family.estimate_initial_signal(y)
        if family.is_location_family and not family.is_kalman_exact:
            initial_signal = _compute_running_median(initial_signal)
        derivative, curvature = family.compute_derivatives(y, initial_signal)
        initial_sites = make_sites(family, y, initial_signal, derivative, np.abs(curvature))
    smoothed = initial_sites.smooth_signal(system)
    # The log prior's gradient is minus the smoothing error, so the line search needs no smoothing.
    signal = smoothed.mean
    smoothing_error = smoothed.smoothing_error
    log_density = None  # at ``signal``; computed only when it is needed
    is_near_mode = np.zeros((len(y), 1), bool)
    improvement = np.full(len(y), np.inf)
    for iteration in range(_MAX_ITERATIONS):
        derivative, curvature = family.compute_derivatives(y, signal)
        # Negative curvature speeds up convergence near the mode, but elsewhere gives a descent
        # direction.
        sites = make_sites(
            family, y, signal, derivative, np.where(is_near_mode, curvature, np.abs(curvature))
        )
        smoothed = sites.smooth_signal(system)
        direction = smoothed.mean - signal
        error_change = smoothed.smoothing_error - smoothing_error
        # Ignore steps below the rounding error of a large signal.
        relative_step = (np.abs(direction) - 1e-14 * np.abs(signal)) / family.compute_resolution(
            signal
        )
        max_step = relative_step.max(axis=1, where=is_observed, initial=0.0)
        # With many outliers, some row is always near a second mode, where the improvement is
        # negligible.
        converged = ~(max_step > tolerance) | (
            (iteration > _EARLY_STOP_ITERATION) & (improvement < 1e-3)
        )
        if converged.all() or iteration == _MAX_ITERATIONS - 1:
            break
        is_quadratic = (max_step < _QUADRATIC_STEP).all() and not (curvature < 0).any()
        if is_quadratic and iteration < _EARLY_STOP_ITERATION // 2:
            signal = smoothed.mean
            smoothing_error = smoothed.smoothing_error
            log_density = None
            is_near_mode[:] = True
            continue
        if log_density is None:
            log_density = sum_observed(family.log_density(y, signal), y)
        linear_term = np.vecdot(smoothing_error, direction)
        quadratic_term = np.vecdot(error_change, direction) / 2
        is_ascent = (sum_observed(derivative * direction, y) > linear_term) | (max_step < 1e-4)
        step_size = np.where(is_ascent & ~converged, 1.0, 0.0)
        for _ in range(40):
            new_log_density = sum_observed(
                family.log_density(y, signal + step_size[:, None] * direction), y
            )
            improvement = (
                new_log_density
                - log_density
                - step_size * (linear_term + step_size * quadratic_term)
            )
            is_worse = ~(improvement >= 0) & (step_size * max_step > 1e-4)
            if not is_worse.any():
                break
            step_size[is_worse] /= 4
        signal = signal + step_size[:, None] * direction
        log_density = new_log_density
        smoothing_error = smoothing_error + step_size[:, None] * error_change
        is_near_mode[:, 0] = converged | ((step_size == 1) & (max_step < 0.3))
    if log_density is None:
        log_density = sum_observed(family.log_density(y, signal), y)
    if (curvature < 0).any():
        sites = make_sites(family, y, signal, derivative, np.maximum(curvature, 0.0))
        smoothed = sites.smooth_signal(system)
    loglik = log_density + sum_observed(
        sites.compute_log_integral(*smoothed.predicted.predictions), y
    )
    return Mode(
        sites, smoothed, curvature, np.where(converged | (improvement < 1), loglik, -np.inf)
    )


def _compute_log_det_gradient(family: Family, y: Array, mode: Mode, variance: Array) -> Array:
    """Return the derivative of the log determinant term with respect to each row's signal."""
    signal = mode.sites.center
    fd_step = 1e-3 * family.compute_resolution(signal)
    upper, lower = (
        np.maximum(family.compute_derivatives(y, signal + offset)[1], 0.0)
        for offset in (fd_step, -fd_step)
    )
    return np.where(np.isnan(y), 0.0, variance * (lower - upper) / (4 * fd_step))


def compute_likelihood(
    system: System,
    family: Family,
    y: Array,
    perturbed_families: Sequence[Family] | None = None,
    initial_sites: Sites | None = None,
) -> Likelihood:
    """Return the Laplace log-likelihood, with derivatives unless ``perturbed_families`` is None."""
    mode = find_mode(system, family, y, initial_sites)
    sites = mode.sites
    if perturbed_families is None:
        return Likelihood(mode.loglik, sites=sites)
    variance = mode.smoothed.compute_variances().smoothed
    log_det_gradient = _compute_log_det_gradient(family, y, mode, variance)
    # The mode depends on the parameters, and the log determinant on the mode. That implicit term is
    # the derivative of the Gaussian gradient as the sites' derivatives shift along
    # ``log_det_gradient``. The gradient is quadratic in them, so two small shifts give both it and
    # that term.
    fd_step = 1e-4
    is_clipped = bool((mode.curvature < 0).any())
    unclipped_sites = (
        make_sites(family, y, sites.center, sites.derivative, mode.curvature)
        if is_clipped
        else sites
    )
    upper_sites, lower_sites = (
        unclipped_sites._replace(derivative=unclipped_sites.derivative + offset * log_det_gradient)
        for offset in (fd_step, -fd_step)
    )
    if is_clipped:
        weighted_sites = [(0.5 / fd_step, upper_sites), (-0.5 / fd_step, lower_sites), (1.0, sites)]
    else:
        weighted_sites = [(0.5 + 0.5 / fd_step, upper_sites), (0.5 - 0.5 / fd_step, lower_sites)]
    gradients = [
        (weight, kalman.compute_gradient(system, *shifted.to_pseudo_observations())[2].system)
        for weight, shifted in weighted_sites
    ]
    summed: dict[str, Any] = {
        name: sum(weight * getattr(gradient, name) for weight, gradient in gradients)
        for name in ("loading", "table", "mean", "covariance")
    }
    total_gradient = gradients[0][1]._replace(**summed)
    family_differences = []
    if perturbed_families:
        mode_shift = (
            upper_sites.smooth_signal(system).mean
            - (unclipped_sites.smooth_signal(system) if is_clipped else mode.smoothed).mean
        )

        def evaluate_objective(perturbed: Family) -> Array:
            derivative, curvature = perturbed.compute_derivatives(y, sites.center)
            log_det_term = variance * np.maximum(curvature, 0.0) / 2
            return (
                perturbed.log_density(y, sites.center)
                - log_det_term
                + derivative * mode_shift / fd_step
            )

        family_differences = [
            sum_observed(evaluate_objective(upper) - evaluate_objective(lower), y)
            for upper, lower in pair_perturbations(perturbed_families)
        ]
    return Likelihood(mode.loglik, total_gradient, family_differences, sites)
