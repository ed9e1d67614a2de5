"""The Gaussian-sum filter for a batch of systems, and smoothing from its trace."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..approximate.moment_matching import make_sites_from_updates
from ..approximate.tabulation import iterate_tabulated_chunks
from ..kalman import kalman
from ..kalman.smoothing import Readout
from ..kernels import lattice
from ..kernels.gaussian_sum import filter_gaussian_sum
from ..kernels.gaussian_sum_arrays import (
    HYPOTHESIS_FIELD_COUNT,
    BranchSpec,
    GaussianSumState,
    GaussianSumTrace,
    GaussianSumWorkspace,
)
from ..kernels.tabulated import TabulatedObservations
from ..particle.resampling import resample_systematic
from ..system.arrays import System, build_single_row_system

# Placeholder system for models without volatility.
_NO_VOLATILITY = build_single_row_system(np.zeros(1), np.zeros((1, 1)), np.zeros(1))


class TraceOptions(NamedTuple):
    """Which outputs to record besides the log densities."""

    predictions: bool = False
    lattice: bool = False  # which hypothesis merged into which component
    readout: Readout | None = None
    moments: bool = False  # the states before each row, for the gradient


class Checkpoints(NamedTuple):
    """Rows of a batch of one, and a list that receives a copy of the state before each."""

    rows: list[int]
    states: list[GaussianSumState]


def make_default_branch_spec(system: System) -> BranchSpec:
    """Return a `BranchSpec` with one branch, and no jumps, spikes or volatility."""
    zeros = np.zeros((len(system.series_index), 1, 1))
    block_count = len(system.blocks.all_blocks)
    level_mask = np.zeros(system.mean.shape[1])
    scaled_by = np.zeros((0, block_count + 1))
    return BranchSpec(
        zeros, zeros, zeros, np.zeros(1, np.intp), np.ones(block_count), scaled_by, level_mask
    )


def make_initial_state(
    system: System, volatility: System | None, capacity: int
) -> GaussianSumState:
    """Return each batch element's initial distribution, with space for ``capacity`` components."""
    batch_size, state_count = system.mean.shape
    volatility = volatility or _NO_VOLATILITY
    weights = np.zeros((batch_size, capacity))
    means = np.zeros((batch_size, capacity, state_count))
    covariances = np.zeros((batch_size, capacity, state_count, state_count))
    weights[:, 0] = 1.0
    means[:, 0] = system.mean
    covariances[:, 0] = system.covariance
    return GaussianSumState(
        weights, means, covariances, volatility.mean.copy(), volatility.covariance.copy()
    )


def allocate_trace(
    shape: tuple[int, ...],
    branch_spec: BranchSpec,
    sum_state: GaussianSumState,
    options: TraceOptions,
) -> GaussianSumTrace:
    """Return a trace for ``shape`` (batch, rows), with space for the outputs in ``options``."""
    batch_size, row_count = shape
    _, capacity, state_count = sum_state.means.shape
    prediction_shape = (batch_size, row_count if options.predictions else 0)
    lattice_shape = (batch_size, row_count if options.lattice else 0)
    vectors, weighted = options.readout or (np.empty((0, state_count)), False)
    hypothesis_count = capacity * len(branch_spec.jump_state)
    moments_shape = (batch_size, row_count if options.moments else 0)
    volatility_state_count = sum_state.volatility_mean.shape[1]
    return GaussianSumTrace(
        np.full(shape, -np.inf),
        np.zeros((*prediction_shape, 3, capacity)),
        np.zeros((*prediction_shape, 2)),
        np.zeros((batch_size, row_count if any(options[:2]) else 0, len(branch_spec.scaled_by), 4)),
        np.full((*lattice_shape, hypothesis_count), -1, np.int16),
        np.zeros((*lattice_shape, hypothesis_count), np.float32),
        np.ascontiguousarray(vectors),
        weighted,
        np.zeros((batch_size, row_count if options.readout else 0, capacity, 1 + 2 * len(vectors))),
        np.empty((*moments_shape, 1 + state_count, state_count)),
        np.empty((*moments_shape, 1 + volatility_state_count, volatility_state_count)),
    )


def allocate_workspace(
    system: System, volatility: System, branch_spec: BranchSpec, capacity: int
) -> GaussianSumWorkspace:
    """Return the filter's scratch arrays for ``capacity`` components."""
    state_count = system.mean.shape[1]
    leaf_count = len(branch_spec.scaled_by)
    return GaussianSumWorkspace(
        kalman.allocate_workspace(system),
        kalman.allocate_workspace(volatility),
        np.empty((2, len(branch_spec.base_factors))),
        np.empty((leaf_count, 3)),
        np.empty((leaf_count, volatility.mean.shape[1])),
        np.empty((capacity, state_count)),
        np.zeros((capacity * len(branch_spec.jump_state), HYPOTHESIS_FIELD_COUNT)),
        np.empty((capacity, state_count)),
        np.empty((capacity, state_count, state_count)),
        np.empty(capacity),
        np.empty(capacity),
    )


_TRACE_ROW_FIELDS = [
    name for name in GaussianSumTrace._fields if name not in ("readouts", "weighted")
]
_OBSERVATION_ROW_FIELDS = TabulatedObservations._fields[:4]


def _slice_rows(arrays: Any, fields: Sequence[str], rows: slice) -> Any:
    """Return the named tuple ``arrays`` with views of ``rows`` in its (batch, rows) ``fields``."""
    return arrays._replace(**{name: getattr(arrays, name)[:, rows] for name in fields})


def run_filter(
    system: System,
    volatility: System | None,
    branch_spec: BranchSpec,
    family: Family,
    y: Array,
    sum_state: GaussianSumState,
    options: TraceOptions,
    checkpoints: Checkpoints | None = None,
) -> GaussianSumTrace:
    """Filter ``y`` (batch, rows), updating ``sum_state`` and ``checkpoints``; return the trace."""
    volatility = volatility or _NO_VOLATILITY
    leaf_count = len(branch_spec.scaled_by)
    scratch = allocate_workspace(system, volatility, branch_spec, sum_state.weights.shape[1])
    checkpoints = checkpoints or Checkpoints([], [])
    traces = []
    for chunk, observations, log_jacobian in iterate_tabulated_chunks(family, y):
        trace = allocate_trace(observations.y.shape, branch_spec, sum_state, options)
        chunk_stop = chunk.start + observations.y.shape[1]
        inner_rows = [row for row in checkpoints.rows if chunk.start < row < chunk_stop]
        for start, stop in pairwise([chunk.start, *inner_rows, chunk_stop]):
            if start in checkpoints.rows:
                checkpoints.states.append(GaussianSumState(*(part.copy() for part in sum_state)))
            segment = slice(start - chunk.start, stop - chunk.start)
            filter_gaussian_sum(
                system.take_rows(slice(start, stop)),
                volatility.take_rows(slice(start * leaf_count, stop * leaf_count)),
                branch_spec,
                _slice_rows(observations, _OBSERVATION_ROW_FIELDS, segment),
                sum_state,
                _slice_rows(trace, _TRACE_ROW_FIELDS, segment),
                scratch,
            )
        trace.log_density[:] += log_jacobian
        traces.append(trace)
    if len(traces) == 1:
        return traces[0]
    concatenated: dict[str, Any] = {
        name: np.hstack([getattr(chunk, name) for chunk in traces]) for name in _TRACE_ROW_FIELDS
    }
    return traces[0]._replace(**concatenated)


def make_volatility_observations(trace: GaussianSumTrace) -> tuple[Array, Array]:
    """Return Gaussian pseudo-observations and variances that reproduce the volatility updates."""
    batch_size = len(trace.volatility)
    mean, variance, derivative, precision = trace.volatility.reshape(batch_size, -1, 4).transpose(
        2, 0, 1
    )
    return make_sites_from_updates(
        mean, variance, derivative, precision, np.array(1e-6)
    ).to_pseudo_observations()


def compute_branch_probabilities(
    trace: GaussianSumTrace, sum_state: GaussianSumState, batch_index: int = 0
) -> Array:
    """Return each branch's smoothed probability (rows, branches) for one batch element."""
    weights = sum_state.weights[batch_index].copy()
    assignments = trace.assignments[batch_index]
    probabilities = np.zeros((len(assignments), assignments.shape[1] // len(weights)))
    lattice.smooth_branch_probabilities(
        assignments,
        trace.weight_fractions[batch_index],
        weights,
        np.empty(len(weights)),
        probabilities,
    )
    return probabilities


def trace_branch_paths(
    trace: GaussianSumTrace,
    sum_state: GaussianSumState,
    batch_index: int = 0,
    draws: tuple[int, np.random.Generator] | None = None,
) -> Array:
    """Return branch indices (paths, rows): the highest-weight path, or ``draws`` = (count, rng)."""
    weights = sum_state.weights[batch_index]
    assignments = trace.assignments[batch_index]
    final_components = weights.argmax()[None]
    uniforms = np.empty((0, len(assignments)))
    if draws is not None:
        final_components = resample_systematic(weights[None], *draws)[0]
        uniforms = draws[1].random((draws[0], len(assignments)))
    paths = np.empty((len(final_components), len(assignments)), np.int8)
    branch_count = assignments.shape[1] // len(weights)
    lattice.trace_branches(
        assignments,
        trace.weight_fractions[batch_index],
        branch_count,
        final_components,
        uniforms,
        paths,
    )
    return paths
