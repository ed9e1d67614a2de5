"""Conversion of observations for compiled filters: non-Gaussian rows become density tables."""

from collections.abc import Iterator

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..kernels.tabulated import (
    DERIVATIVE,
    LOG_DENSITY_FLOOR,
    NODE,
    NODES,
    SECOND_DERIVATIVE,
    VALUE,
    TabulatedObservations,
)
from .quadrature import estimate_peak

# Rows × batch elements per chunk: few enough that one table each stays in cache, and more if tables
# are shared or not needed.
_CHUNK_SIZE = 2**10
_SHARED_TABLE_CHUNK_SIZE = 2**16


def build_tables(
    family: Family, y: Array, nodes: Array = NODES
) -> tuple[Array, Array, Array, Array]:
    """Return each observation's center, width, resolution (in widths) and log density table."""
    center, width = estimate_peak(family, y)
    signals = center + width * nodes[:, None]
    tables = np.empty((len(y), 4, len(nodes)))
    derivative, curvature = family.compute_derivatives(y, signals)
    tables[:, VALUE] = np.fmax(family.log_density(y, signals), LOG_DENSITY_FLOOR).T
    tables[:, NODE] = nodes
    tables[:, DERIVATIVE] = (derivative * width).T
    tables[:, SECOND_DERIVATIVE] = (-curvature * width**2).T
    if not np.isfinite(tables).all():
        np.nan_to_num(tables, copy=False, posinf=-LOG_DENSITY_FLOOR, neginf=LOG_DENSITY_FLOOR)
    resolution = family.compute_resolution(center) / width
    # A tail probability falls from flat within one width, however smooth the density is.
    is_tail = getattr(family, "side", 0.0) != 0
    return center, width, np.where(is_tail, np.minimum(resolution, 1.0), resolution), tables


def tabulate_observations(
    family: Family, y: Array, nodes: Array = NODES
) -> tuple[TabulatedObservations, Array]:
    """Return ``y`` (batch, rows) in the kernels' form, and the log Jacobian that they omit."""
    targets, noise = family.to_gaussian_observations(y)
    needs_table = np.isnan(noise) & ~np.isnan(y)
    table_family = family.select_rows(y.shape, needs_table)
    values = y[needs_table]
    shifts = values if family.is_uniform and family.is_location_family else np.zeros(1)
    table_indices = np.full(y.shape, -1)
    targets = targets.copy()
    table_indices[needs_table] = np.arange(len(values))
    if family.is_uniform:
        # Observations share a table if they are equal, or differ only by a location shift.
        values, table_indices[needs_table] = np.unique(values - shifts, return_inverse=True)
    width, resolution, is_density = np.empty((3, len(values)))
    tables = np.empty((0, 4, len(nodes)))
    if len(values):
        center, width[:], resolution[:], tables = build_tables(table_family, values, nodes)
        targets[needs_table] = center[table_indices[needs_table]] + shifts
        is_density[:] = getattr(table_family, "side", 0.0) == 0
    unscaled_noise = np.nan_to_num(family.scale_noise(0.0).to_gaussian_observations(y)[1])
    log_jacobian = np.where(np.isnan(noise) | np.isnan(y), 0.0, family.compute_log_derivative(y))
    return TabulatedObservations(
        targets, noise, unscaled_noise, table_indices, width, resolution, is_density, tables
    ), log_jacobian


def iterate_tabulated_chunks(
    family: Family, y: Array
) -> Iterator[tuple[slice, TabulatedObservations, Array]]:
    """Yield the slice of each chunk of rows, followed by its `tabulate_observations` result."""
    has_few_tables = family.is_kalman_exact or (
        family.is_uniform and (family.is_location_family or family.discrete)
    )
    chunk_length = max(16, (_SHARED_TABLE_CHUNK_SIZE if has_few_tables else _CHUNK_SIZE) // len(y))
    for start_row in range(0, y.shape[1], chunk_length):
        chunk = np.s_[:, start_row : start_row + chunk_length]
        with np.errstate(all="ignore"):
            observations, log_jacobian = tabulate_observations(
                family.select_rows(y.shape, chunk), np.ascontiguousarray(y[chunk])
            )
        yield chunk[1], observations, log_jacobian
