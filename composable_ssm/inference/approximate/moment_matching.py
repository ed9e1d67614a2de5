"""Assumed-density filtering: sites that match each row's moments, given the earlier rows."""

from typing import Any

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..kalman import kalman
from ..kernels.moment_matching import match_row_moments
from ..system.arrays import System
from .sites import Sites
from .tabulation import iterate_tabulated_chunks


def make_sites_from_updates(
    mean: Any, variance: Any, derivative: Any, precision: Any, min_curvature: Any
) -> Sites:
    """Return sites that update N(``mean``, ``variance``) by ``derivative`` and ``precision``.

    Those are the first and negated second derivatives of the log predictive density in ``mean``.
    """
    curvature = precision / np.maximum(1 - precision * variance, 1e-14)
    return Sites(mean + variance * derivative, derivative, np.maximum(curvature, min_curvature))


def compute_causal_sites(system: System, family: Family, y: Array) -> tuple[Sites, Array]:
    """Return the sites and one-step predictive log densities of one batch element."""
    run = kalman.create_run(system, np.full(y.shape, np.nan), np.ones(y.shape), store_gains=True)
    out = np.empty((3, y.shape[1]))
    for chunk, observations, log_jacobian in iterate_tabulated_chunks(family, y):
        match_row_moments(system, run, observations, chunk.start, out)
        out[0, chunk] += log_jacobian[0]
    derivative = np.where(np.isnan(y), np.nan, out[1])
    min_curvature = 1e-10 / family.compute_resolution(run.signal) ** 2
    sites = make_sites_from_updates(
        run.signal, run.variance.clip(0), derivative, out[2], min_curvature
    )
    targets, noise = family.to_gaussian_observations(y)
    exact_sites = Sites(targets, 0 * targets, 1 / noise)
    return Sites(*np.where(np.isnan(noise), sites, exact_sites)), np.fmax(out[:1], -np.inf)
