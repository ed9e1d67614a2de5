"""Expectation propagation (Minka 2001), with each row's tilted moments computed by quadrature."""

from collections.abc import Sequence

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..kalman import kalman
from ..system.arrays import System
from .laplace import find_mode
from .quadrature import TiltedMoments, compute_tilted_moments
from .sites import Likelihood, Sites, make_sites, pair_perturbations, sum_observed


def make_matched_sites(family: Family, y: Array, tilted: TiltedMoments) -> Sites:
    """Return the sites that match the ``tilted`` moments, with negative curvatures clipped to 0."""
    return make_sites(family, y, tilted.mean, tilted.derivative, np.maximum(tilted.curvature, 0.0))


def compute_likelihood(
    system: System,
    family: Family,
    y: Array,
    perturbed_families: Sequence[Family] | None = None,
    initial_sites: Sites | None = None,
    max_sweeps: int = 60,
    *,
    coarse: bool = False,
) -> Likelihood:
    """Refine the Laplace sites by expectation propagation, and return the EP log-likelihood.

    Each row's importance weight is integrated exactly against its cavity distribution. The estimate
    does not degenerate as the series grows, and is smooth in the parameters.
    """
    sites = initial_sites or find_mode(system, family, y, tolerance=1e-3).sites
    damping = np.ones((len(y), 1))
    previous_change = np.full(len(y), np.inf)
    for sweep in range(max_sweeps):
        smoothed = sites.smooth_signal(system)
        variances = smoothed.compute_variances()
        variance = variances.smoothed
        cavity = smoothed.compute_leave_one_out(variances)
        approximate_moments = (smoothed.mean, variance) if coarse else None
        tilted = compute_tilted_moments(family, y, *cavity, approximate_moments)
        new_sites = make_matched_sites(family, y, tilted)
        old_sites = sites.with_center(new_sites.center)
        derivative_change = new_sites.derivative - old_sites.derivative
        curvature_change = new_sites.curvature - old_sites.curvature
        change = sum_observed(
            derivative_change**2 * variance + (curvature_change * variance) ** 2, y
        )
        if not (coarse or (change > 1e-6).any()) or sweep == max_sweeps - 1:
            break
        # Parallel updates can overshoot: damp batch elements whose change is not decreasing
        # quickly.
        damping[change > 0.7 * previous_change] *= 0.7
        damping = np.maximum(damping, 0.3)
        previous_change = change
        sites = Sites(
            new_sites.center,
            old_sites.derivative + damping * derivative_change,
            old_sites.curvature + damping * curvature_change,
        )
    terms = (
        sites.compute_log_integral(*smoothed.predicted.predictions)
        + tilted.log_mass
        - sites.compute_log_integral(*cavity)
    )
    if perturbed_families is None:
        return Likelihood(
            sum_observed(terms, y), sites=new_sites if sweep == max_sweeps - 1 else sites
        )
    # The log-likelihood is stationary in the sites, so the gradient treats them as constants.
    family_differences = [
        sum_observed(
            compute_tilted_moments(upper, y, *cavity, approximate_moments).log_mass
            - compute_tilted_moments(lower, y, *cavity, approximate_moments).log_mass,
            y,
        )
        for upper, lower in pair_perturbations(perturbed_families)
    ]
    gradient = kalman.compute_gradient(system, *sites.to_pseudo_observations())[2].system
    return Likelihood(sum_observed(terms, y), gradient, family_differences, sites)


def compute_coarse_likelihood(
    system: System,
    family: Family,
    y: Array,
    perturbed_families: Sequence[Family] | None = None,
    initial_sites: Sites | None = None,
    max_sweeps: int = 3,
) -> Likelihood:
    """Run `compute_likelihood` with few sweeps and nodes: accurate enough for a proposal."""
    return compute_likelihood(
        system,
        family,
        y,
        perturbed_families,
        initial_sites,
        max_sweeps if initial_sites else 8,
        coarse=True,
    )
