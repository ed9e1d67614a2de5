"""The exact likelihood of Gaussian and log-normal observations."""

from collections.abc import Sequence

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..approximate.sites import Likelihood, Sites, pair_perturbations
from ..kernels.filter_run import FilterRun
from ..system.arrays import System
from . import kalman


def transform_observations(family: Family, y: Array) -> tuple[Array, Array]:
    """Return ``y`` on the family's Gaussian scale, and the observation noise variances."""
    return family.gaussian_transform.to_gaussian(y), np.full(
        y.shape, family.gaussian_transform.noise_variance, float
    )


def compute_log_densities(family: Family, y: Array, run: FilterRun) -> Array:
    """Return the one-step predictive log density of each observation of one series."""
    gaussian_log_densities = kalman.compute_log_densities(run.y, run.noise, *run.predictions)
    return gaussian_log_densities + family.select_rows(y.shape, np.s_[:, None]).log_jacobian(
        y[:, None]
    )


def compute_noise_differences(
    perturbed_families: Sequence[Family], noise_gradient: Array
) -> list[Array]:
    """Return `Likelihood.family_differences`, given the gradient in each row's noise variance."""
    return [
        (
            (upper.gaussian_transform.noise_variance - lower.gaussian_transform.noise_variance)
            * noise_gradient
        ).sum(axis=1)
        for upper, lower in pair_perturbations(perturbed_families)
    ]


def compute_likelihood(
    system: System,
    family: Family,
    y: Array,
    perturbed_families: Sequence[Family] | None = None,
    initial_sites: Sites | None = None,
) -> Likelihood:
    """Return the log-likelihood, with derivatives unless ``perturbed_families`` is None."""
    likelihood = compute_gaussian_likelihood(
        system, family, family.gaussian_transform.to_gaussian(y), perturbed_families
    )
    return likelihood._replace(value=likelihood.value + family.log_jacobian(y))


def compute_gaussian_likelihood(
    system: System, family: Family, targets: Array, perturbed_families: Sequence[Family] | None
) -> Likelihood:
    """Return `compute_likelihood` for ``targets`` on the Gaussian scale, without the Jacobian."""
    noise = np.full(targets.shape, family.gaussian_transform.noise_variance, float)
    if perturbed_families is None:
        signal, variance = kalman.run_filter(system, targets, noise).predictions
        gradient = None
        family_differences = []
    else:
        signal, variance, (gradient, noise_gradient) = kalman.compute_gradient(
            system, targets, noise
        )
        family_differences = compute_noise_differences(perturbed_families, noise_gradient)
    loglik = kalman.compute_loglik(targets, noise, signal, variance)
    return Likelihood(loglik, gradient, family_differences, exact_observations=(targets, noise))
