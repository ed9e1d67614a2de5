"""Smoothed states, readouts and joint draws for one linear Gaussian system.

``targets`` is (rows, columns): observation sequences that share ``noise`` and their missing rows.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...model.distributions import compute_square_root
from ..kernels.filter_run import FilterRun
from ..kernels.forward import filter_rows
from ..kernels.sampling import draw_prior_rows
from ..kernels.smoother import (
    BackwardState,
    ColumnData,
    SmootherOutputs,
    filter_columns,
    smooth_rows,
)
from ..system.arrays import System
from .kalman import (
    allocate_workspace,
    choose_segment_length,
    compute_precisions,
    create_run,
    disable_state_storage,
)


class Moments(NamedTuple):
    """A Gaussian state with a mean for each column of the targets."""

    mean: Array  # (states, columns)
    covariance: Array


class Readout(NamedTuple):
    """Vectors that each select a state or, if ``weighted`` by the design, part of the signal."""

    vectors: Array
    weighted: bool


class SmootherResult(NamedTuple):
    """Readouts at the output rows, and the full state at the first and last rows."""

    mean: Array  # (output rows, readouts, columns)
    variance: Array  # (output rows, readouts)
    first: Moments
    last: Moments
    run: FilterRun  # of the first column


def get_initial_state(system: System, column_count: int) -> Moments:
    """Return the initial distribution of ``system``, with ``column_count`` copies of the mean."""
    return Moments(np.repeat(system.mean.T, column_count, axis=1), system.covariance[0])


def with_initial_state(system: System, state: Moments | None) -> System:
    """Return ``system`` with ``state`` as its initial distribution; unchanged if that is None."""
    if state is None:
        return system
    return system._replace(mean=state.mean.T.copy(), covariance=state.covariance[None].copy())


def get_last_state(run: FilterRun) -> Moments:
    """Return the current state of the first batch element of ``run``."""
    return Moments(run.mean[:1].T, run.covariance[0])


class _SegmentedFilter:
    """A Kalman filter that runs one checkpoint segment at a time."""

    def __init__(self, system: System, targets: Array, noise: Array, *, causal: bool) -> None:
        row_count, column_count = targets.shape
        state_count = system.mean.shape[1]
        # Smoothing refilters each segment unless there is only one, so use longer segments for it.
        floats_per_row = state_count * (state_count + column_count) // (1 if causal else 8) + 1
        self.system = system
        self.segment_length = choose_segment_length(row_count, state_count, floats_per_row)
        self.segments = [
            (row, min(row_count, row + self.segment_length))
            for row in range(0, row_count, self.segment_length)
        ]
        y = np.ascontiguousarray(targets[:, 0])[None]
        stored_state_count = self.segment_length + 1
        self.run = create_run(
            system, y, noise[None], store_gains=True, stored_state_count=stored_state_count
        )
        means = (
            self.run.means[0, ..., None]
            if column_count == 1
            else np.empty((stored_state_count, state_count, column_count))
        )
        self.column_data = ColumnData(
            targets, np.empty(row_count), np.empty((self.segment_length, column_count)), means
        )

    def filter_segment(
        self, segment: tuple[int, int], state: Moments, *, store_states: bool
    ) -> Moments:
        """Return the state after ``segment``; ``store_states`` keeps each row's for readouts."""
        run = self.run
        rows = np.s_[0, slice(*segment)]
        mean = state.mean.copy()
        self.set_state(state)
        filter_rows(self.system, run if store_states else disable_state_storage(run), *segment)
        self.column_data.precision[rows[1]] = compute_precisions(
            run.y[rows], run.noise[rows], run.variance[rows]
        )
        if mean.shape[1] == 1:
            mean[:, 0] = run.mean[0]
            self.column_data.errors[: segment[1] - segment[0], 0] = run.y[rows] - run.signal[rows]
        else:
            filter_columns(self.system, run, self.column_data, *segment, mean, np.empty(mean.shape))
        return Moments(mean, run.covariance[0].copy())

    def set_state(self, state: Moments) -> None:
        """Set the run's current state to the first column of ``state``."""
        self.run.mean[0] = state.mean[:, 0]
        self.run.covariance[0] = state.covariance


def _allocate_outputs(
    shape: tuple[int, ...],
    output_rows: Array,
    readout: Readout,
    accumulator: tuple[Array, Array] | None,
) -> SmootherOutputs:
    readout_count, state_count = readout.vectors.shape
    output_indices = np.full(shape[0], -1)
    output_indices[output_rows] = np.arange(len(output_rows))
    masks = readout.vectors[: readout_count if readout.weighted else 0]
    state_indices = readout.vectors[len(masks) :].argmax(axis=1)
    mean = np.empty((len(output_rows), readout_count, shape[1]))
    variance = np.empty((len(output_rows), readout_count))
    moment_weights, moments = accumulator or (np.empty((0, 0)), None)
    return SmootherOutputs(
        output_indices,
        state_indices,
        masks,
        mean,
        variance,
        np.empty((2, readout_count, state_count)),
        moment_weights,
        moments,
    )


def smooth_readouts(
    system: System,
    targets: Array,
    noise: Array,
    output_rows: Array,
    readout: Readout,
    *,
    start: Moments | None = None,
    causal: bool = False,
    accumulator: tuple[Array, Array] | None = None,
) -> SmootherResult:
    """Return ``readout`` at the distinct ``output_rows``: smoothed, or filtered if ``causal``."""
    column_count = targets.shape[1]
    state_count = system.mean.shape[1]
    forward_filter = _SegmentedFilter(system, targets, noise, causal=causal)
    outputs = _allocate_outputs(targets.shape, output_rows, readout, accumulator)
    backward_state = BackwardState(
        np.zeros((4, state_count, column_count)),
        np.zeros((6, state_count, state_count)),
        allocate_workspace(system),
    )
    run_backward = partial(
        smooth_rows, system, forward_filter.run, forward_filter.column_data, outputs, backward_state
    )
    last = start or get_initial_state(system, column_count)
    checkpoints = []
    has_smoothed_state = False
    for segment in forward_filter.segments:
        if not causal:
            checkpoints.append((segment, last))
        store_states = len(output_rows) > 0 if causal else segment == forward_filter.segments[-1]
        last = forward_filter.filter_segment(segment, last, store_states=store_states)
        if causal and len(output_rows):
            run_backward(*segment, causal=True, has_smoothed_state=False)
    for segment, state in reversed(checkpoints):
        if segment != forward_filter.segments[-1]:
            forward_filter.filter_segment(segment, state, store_states=True)
        has_smoothed_state = run_backward(
            *segment, causal=False, has_smoothed_state=has_smoothed_state
        )
    forward_filter.set_state(last)
    first = Moments(backward_state.columns[1], backward_state.matrices[1])
    return SmootherResult(
        outputs.mean,
        outputs.variance.clip(0, out=outputs.variance),
        first,
        last,
        forward_filter.run,
    )


def sum_second_moments(
    system: System, targets: Array, noise: Array, moment_weights: Array
) -> Array:
    """Return the sum over rows of E[x x'], weighted by each column of ``moment_weights``."""
    moments = np.zeros((moment_weights.shape[1], *system.covariance.shape[1:]))
    smooth_readouts(
        system,
        targets,
        noise,
        np.empty(0, np.intp),
        Readout(system.mean, weighted=False),
        accumulator=(moment_weights, moments),
    )
    return moments


def draw_state(state: Moments, rng: np.random.Generator) -> Array:
    """Draw one state for each column of the mean."""
    return state.mean + compute_square_root(state.covariance) @ rng.standard_normal(
        state.mean.shape
    )


def draw_prior(system: System, state: Array, vectors: Array, rng: np.random.Generator) -> Array:
    """Simulate ``state`` over all rows in place; return contributions (rows, readouts, columns)."""
    row_count = system.step_index.shape[1]
    state_count, column_count = state.shape
    out = np.empty((row_count, len(vectors), column_count))
    work = allocate_workspace(system)
    scratch = np.empty(state.shape)
    segment_length = choose_segment_length(row_count, 1, state.size)
    for start_row in range(0, row_count, segment_length):
        normals = rng.standard_normal(
            (min(segment_length, row_count - start_row), state_count, column_count)
        )
        draw_prior_rows(system, start_row, normals, state, vectors, out, work, scratch)
    return out


def draw_smoothed(
    system: System,
    targets: Array,
    noise: Array,
    output_rows: Array,
    masks: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """Draw signal contributions at ``output_rows``, and the first and last states, for each column.

    This is Durbin and Koopman's (2002) simulation smoother: a draw from the prior, corrected by
    smoothing its difference from ``targets``.
    """
    first = draw_state(get_initial_state(system, targets.shape[1]), rng)
    last = first.copy()
    contributions = draw_prior(system, last, np.vstack([np.ones_like(system.mean), masks]), rng)
    difference = (
        targets - contributions[:, 0] - np.sqrt(noise)[:, None] * rng.standard_normal(targets.shape)
    )
    correction = smooth_readouts(
        center_system(system),
        difference,
        noise,
        output_rows,
        Readout(masks, weighted=True),
    )
    return (
        contributions[output_rows, 1:] + correction.mean,
        first + correction.first.mean,
        last + correction.last.mean,
    )


def center_system(system: System) -> System:
    """Return ``system`` with zero initial mean, offsets and inputs, so that its prior mean is 0."""
    table = system.table.copy()
    for _, size, entry in system.blocks.all_blocks:
        table[..., entry + 2 * size * size : entry + 2 * size * size + size] = 0.0
    return system._replace(
        table=table, mean=np.zeros_like(system.mean), inputs=np.zeros_like(system.inputs)
    )
