"""Linearization of a nonlinear leaf by the extended or the unscented Kalman filter.

The leaf's transition and design at each row are written into a `System`. The Kalman kernels then
give its likelihood, smoother and draws, jointly with any linear leaves. The loop is compiled if the
user's functions are, and otherwise runs as Python, as for a neural network.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from ..._compile import helper, inlined, kernel
from ..._types import Array
from ...model.components.user_functions import BATCHED_SIGNATURE
from ..system.arrays import System
from .filter_run import FilterRun
from .forward import filter_elements
from .linalg import add_scaled, copy_vector, dot, factorize_cholesky, fill_zeros


class AffineFit(NamedTuple):
    """A function's values at the sigma points, and the affine approximation fitted to them."""

    values: Array  # (points, width)
    jacobian: Array  # (states, width)
    center: Array
    residual_covariance: Array  # of the fit's residuals
    has_jacobian: bool  # whether the function returns its value and Jacobian at one point


class LinearizationWorkspace(NamedTuple):
    """A leaf's mean and covariance within one time step, and the transition accumulated so far."""

    first_state: int  # index in the state vector
    entry: int  # offset in a row of the transition table
    block_size: int  # the states, plus the linearization remainder and the held inputs
    unscented: bool
    mean: Array
    covariance: Array
    matrix: Array
    noise: Array
    cholesky_factor: Array
    points: Array
    noise_loadings: Array  # (2, states × noises): the latest, and those last cached
    noise_covariance: Array  # computed from the cached loadings
    motion_fit: AffineFit
    output_fit: AffineFit
    scratch: Array


def allocate_linearization_workspace(
    location: tuple[int, int, int],
    size: int,
    noise_count: int,
    output_count: int,
    has_jacobian: tuple[bool, bool],
    *,
    unscented: bool,
) -> LinearizationWorkspace:
    """Allocate the workspace of a leaf whose ``location`` is (first state, entry, block size)."""
    point_count = 2 * size + 1
    motion_fit, output_fit = (
        AffineFit(
            np.empty((point_count, n)),
            np.empty((size, n)),
            np.empty(n),
            np.zeros((n, n)),
            is_analytic,
        )
        for n, is_analytic in zip((size, output_count), has_jacobian, strict=True)
    )
    covariance, matrix, noise, cholesky_factor, noise_covariance = np.zeros((5, size, size))
    points = np.empty((point_count, size))
    noise_loadings = np.zeros((2, size * noise_count))
    arrays = (
        np.empty(size),
        covariance,
        matrix,
        noise,
        cholesky_factor,
        points,
        noise_loadings,
        noise_covariance,
    )
    return LinearizationWorkspace(
        *location, unscented, *arrays, motion_fit, output_fit, np.empty((3 * size, size))
    )


@inlined
def _start_time_step(
    workspace: LinearizationWorkspace, mean: Array, covariance: Array, is_identity: bool
) -> None:
    """Load the filtered moments and, if ``is_identity``, set the identity transition."""
    copy_vector(mean[workspace.first_state :], workspace.mean)
    for i in range(len(workspace.mean)):
        if workspace.unscented:
            copy_vector(
                covariance[workspace.first_state + i, workspace.first_state :],
                workspace.covariance[i],
            )
        workspace.covariance[i, i] = covariance[
            workspace.first_state + i, workspace.first_state + i
        ]
        if is_identity:
            fill_zeros(workspace.noise[i])
            fill_zeros(workspace.matrix[i])
            workspace.matrix[i, i] = 1.0


@inlined
def _set_sigma_points(workspace: LinearizationWorkspace, fit: AffineFit) -> None:
    """Set the points to the mean, and the mean ± each column of the scaled Cholesky factor."""
    mean = workspace.mean
    covariance = workspace.covariance
    cholesky_factor = workspace.cholesky_factor
    points = workspace.points
    size = len(mean)
    unscented = workspace.unscented
    copy_vector(mean, points[0])
    if fit.has_jacobian:
        return
    for i in range(size):
        # A minimum step keeps the Jacobian estimable even if a state has zero variance.
        min_step = 1e-5 * (abs(mean[i]) + min(math.sqrt(abs(covariance[i, i])), 1.0) + 1e-3)
        for j in range(i + 1 if unscented else 0):
            cholesky_factor[i, j] = max(size, 3) * covariance[i, j]
        cholesky_factor[i, i] = (
            cholesky_factor[i, i] * (1 + 1e-10) + min_step * min_step if unscented else min_step
        )
    if unscented:
        factorize_cholesky(cholesky_factor, size)
    for j in range(size):
        for i in range(size):
            step = cholesky_factor[i, j] if i == j or (unscented and i > j) else 0.0
            points[1 + j, i] = mean[i] + step
            points[1 + size + j, i] = mean[i] - step


@helper
def _fit_affine(workspace: LinearizationWorkspace, fit: AffineFit) -> None:
    """Fit the affine approximation to ``fit.values``, the function's values at the sigma points."""
    values, jacobian, center, residual_covariance, has_jacobian = fit
    cholesky_factor = workspace.cholesky_factor
    unscented = workspace.unscented
    size, width = jacobian.shape
    copy_vector(values[0], center)
    if has_jacobian:
        copy_vector(values[1:].reshape(-1), jacobian.reshape(-1))
        return
    for j in range(size - 1, -1, -1):
        for i in range(width):
            jacobian[j, i] = (values[1 + j, i] - values[1 + size + j, i]) / 2
        for k in range(j + 1, size if unscented else 0):
            add_scaled(-cholesky_factor[k, j], jacobian[k], jacobian[j])
        scale = 1.0 / cholesky_factor[j, j]
        for i in range(width):
            jacobian[j, i] *= scale
    if unscented:
        fill_zeros(residual_covariance.reshape(-1))
        point_weight = 1.0 / max(size, 3)
        for j in range(size):
            for i in range(width):
                values[1 + j, i] = (values[1 + j, i] + values[1 + size + j, i]) / 2
                center[i] += point_weight * (values[1 + j, i] - values[0, i])
        for j in range(size + 1):
            add_scaled(-1.0, center, values[j])
            for i in range(width):
                add_scaled(
                    (point_weight if j else 1.0 - point_weight * size) * values[j, i],
                    values[j],
                    residual_covariance[i],
                )


@helper
def _propagate_covariance(matrix: Array, covariance: Array, noise: Array, scratch: Array) -> None:
    """Set ``covariance`` to ``matrix @ covariance @ matrix.T + noise``."""
    size = len(matrix)
    half_product = scratch[:size]
    for i in range(size):
        for j in range(size):
            half_product[i, j] = dot(matrix[i], covariance[j])
    for i in range(size):
        for j in range(i + 1):
            covariance[i, j] = covariance[j, i] = noise[i, j] + dot(half_product[i], matrix[j])


@helper
def _update_noise_covariance(workspace: LinearizationWorkspace) -> None:
    """Recompute the noise covariance from the noise loadings, if they have changed."""
    noise_loadings = workspace.noise_loadings[0]
    cached_loadings = workspace.noise_loadings[1]
    size = len(workspace.mean)
    change = 0.0
    noise_count = len(noise_loadings) // size
    for i in range(len(noise_loadings)):
        change += abs(noise_loadings[i] - cached_loadings[i])
    if change != 0.0:
        copy_vector(noise_loadings, cached_loadings)
        for i in range(size):
            for j in range(i + 1):
                value = dot(
                    noise_loadings[i * noise_count :][:noise_count],
                    noise_loadings[j * noise_count :],
                )
                workspace.noise_covariance[i, j] = workspace.noise_covariance[j, i] = value


@inlined
def _apply_substep(workspace: LinearizationWorkspace, step_size: float, is_first: bool) -> None:
    """Append an Euler step of ``step_size`` to the transition, or a discrete step if it is 0."""
    _fit_affine(workspace, workspace.motion_fit)
    _update_noise_covariance(workspace)
    _, jacobian, center, residual_covariance, _ = workspace.motion_fit
    size = len(center)
    weight = step_size if step_size else 1.0
    identity_weight = 1.0 if step_size else 0.0
    # The Cholesky factor is no longer needed, so reuse its buffer.
    step_matrix, step_noise = (
        (workspace.matrix, workspace.noise)
        if is_first
        else (workspace.cholesky_factor, workspace.scratch[size:])
    )
    for i in range(size):
        workspace.mean[i] = identity_weight * workspace.mean[i] + weight * center[i]
        for j in range(size):
            step_matrix[i, j] = weight * jacobian[j, i]
        for j in range(size):
            step_noise[i, j] = weight * (
                workspace.noise_covariance[i, j] + weight * residual_covariance[i, j]
            )
        step_matrix[i, i] += identity_weight
    if workspace.unscented:
        _propagate_covariance(step_matrix, workspace.covariance, step_noise, workspace.scratch)
    if not is_first:
        _propagate_covariance(step_matrix, workspace.noise, step_noise, workspace.scratch)
        for i in range(size):
            for j in range(size):
                workspace.scratch[i, j] = workspace.matrix[j, i]
        for i in range(size):
            for j in range(size):
                workspace.matrix[i, j] = dot(step_matrix[i], workspace.scratch[j])


@inlined
def _fit_output(workspace: LinearizationWorkspace) -> None:
    """Fit the output function, and convert the fit's center to its intercept at the zero state."""
    _fit_affine(workspace, workspace.output_fit)
    for i in range(len(workspace.mean)):
        add_scaled(
            -workspace.mean[i], workspace.output_fit.jacobian[i], workspace.output_fit.center
        )


@inlined
def _write_row(
    workspace: LinearizationWorkspace,
    previous_mean: Array,
    output: int,
    design: Array,
    transition: Array,
) -> None:
    """Write one row's design, and its transition linearized at ``previous_mean``."""
    size = len(workspace.mean)
    block_size = workspace.block_size
    first = workspace.first_state
    matrix = transition[workspace.entry :]
    noise = matrix[block_size * block_size :]
    offset = matrix[2 * block_size * block_size :]
    for i in range(size):
        design[first + i] = workspace.output_fit.jacobian[i, output]
        offset[i] = workspace.mean[i] - dot(workspace.matrix[i], previous_mean[first:])
        copy_vector(workspace.matrix[i], matrix[i * block_size :][:size])
        copy_vector(workspace.noise[i], noise[i * block_size :][:size])
    noise[size * block_size + size] = workspace.output_fit.residual_covariance[output, output]
    offset[size] = workspace.output_fit.center[output]


def _run_linearizing_filter(
    motion: Any,
    noise: Any,
    output: Any,
    system: System,
    workspace: LinearizationWorkspace,
    values: Array,
    times: Array,
    substep_counts: Array,
    substep_sizes: Array,
    inputs: Array,
    run: FilterRun,
) -> None:
    """Filter each batch element, writing the leaf's linearization into ``system``.

    The elements share one design array, which ends up as the last element's. ``times`` and
    ``inputs`` have an extra leading entry, for the time before the first row.
    """
    for batch_index in range(len(values)):
        mean = run.mean[batch_index]
        covariance = run.covariance[batch_index]
        parameters = values[batch_index]
        for row in range(len(substep_counts)):
            _start_time_step(workspace, mean, covariance, substep_counts[row] == 0)
            for substep in range(substep_counts[row]):
                t = times[row] + (times[row + 1] - times[row]) * substep / substep_counts[row]
                _set_sigma_points(workspace, workspace.motion_fit)
                motion(t, workspace.points, inputs[row], parameters, workspace.motion_fit.values)
                noise(
                    t, workspace.points[:1], inputs[row], parameters, workspace.noise_loadings[:1]
                )
                _apply_substep(workspace, substep_sizes[row], substep == 0)
            # The extended filter uses one Jacobian for all outputs that share a timestamp.
            is_new_time = (
                row == 0 or substep_counts[row] > 0 or system.output[row] <= system.output[row - 1]
            )
            if is_new_time or workspace.unscented:
                _set_sigma_points(workspace, workspace.output_fit)
                output(
                    times[row + 1],
                    workspace.points,
                    inputs[row + 1],
                    parameters,
                    workspace.output_fit.values,
                )
                _fit_output(workspace)
            output_index = system.output[row] % len(workspace.output_fit.center)
            step = system.step_index[0, row]
            _write_row(
                workspace,
                mean,
                output_index,
                system.design[0, row],
                system.table[batch_index, step],
            )
            filter_elements(system, run, batch_index, batch_index + 1, row, row + 1)


@cache
def _compile_filter(argument_types: tuple[Any, ...]) -> Any:
    # An explicit function type lets one cached compilation serve all user functions.
    return kernel(
        _run_linearizing_filter, (numba.types.FunctionType(BATCHED_SIGNATURE),) * 3 + argument_types
    )


def filter_and_linearize(*arguments: Any, compiled: bool) -> None:
    """Run `_run_linearizing_filter`, compiled if its three function arguments are ``compiled``."""
    (
        _compile_filter(tuple(map(numba.typeof, arguments[3:])))
        if compiled
        else _run_linearizing_filter
    )(*arguments)
