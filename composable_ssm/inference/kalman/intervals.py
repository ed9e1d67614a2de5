"""Kalman inference for observations that are integrals of the signal over intervals.

Two accumulator states integrate the signal, one over the observation's interval and one over the
query's. Their transitions come from each leaf's own, by repeated doubling of a very short step.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..._types import Array
from ...data.covariate_paths import CovariatePath
from ...data.time_points import TimePoints, build_placeholder_row
from ...model.base import Model
from ...model.components.processes import Constant
from ...model.components.regression import Regression, Seasonal
from ..base import Filter, FilterOutput, GaussianMixture, SignalDraws, StatePosterior
from ..bound_model import BoundModel, Quantity
from ..system.arrays import Blocks, System, build_dense_transition
from ..system.layout import Layout
from . import kalman
from .smoothing import (
    Moments,
    Readout,
    draw_smoothed,
    get_last_state,
    smooth_readouts,
    with_initial_state,
)

# Each time step is halved this many times, leaving a trapezoidal rule error below 1e-9 (relative).
_DOUBLINGS = 16
STREAM_UNSUPPORTED_MESSAGE = "Interval observations do not stream. Use the fit's update."


def _build_design_rotations(layout: Layout, lengths: Array) -> Array:
    """Return R(length), for which the design at t + length is the design at t times R."""
    rotations = np.tile(np.eye(layout.state_count), (len(lengths), 1, 1))
    for term in layout.terms:
        if isinstance(term.leaf, Seasonal):
            pairs = np.arange(term.start, term.stop).reshape(-1, 2, term.size)
            cos = pairs[:, 0]
            sin = pairs[:, 1]
            angles = 2 * np.pi * np.outer(lengths, term.leaf.orders)[..., None] / term.leaf.period
            rotations[:, cos, cos] = rotations[:, sin, sin] = np.cos(angles)
            rotations[:, cos, sin] = np.sin(angles)
            rotations[:, sin, cos] = -np.sin(angles)
    return rotations


def _compute_integrated_transitions(
    bound: BoundModel, lengths: Array
) -> tuple[Array, Array, Array]:
    """Return the matrix, noise and offset that take x to (x, ∫ R x) over each length of time."""
    layout = bound.layout
    state_count = bound.layout.state_count
    step = lengths / 2**_DOUBLINGS
    timeline = layout.build_timeline([build_placeholder_row(0.0, 1.0, bound.model.columns_read)])
    system = layout.assemble_system(bound.values, timeline._replace(time_steps=step[None])).system
    # Use the batch axis for the lengths.
    step_indices = np.zeros((1, 1), np.intp)
    batched_system = system.repeat_batch(len(step))._replace(
        table=system.table.swapaxes(0, 1), step_index=step_indices
    )
    matrix, noise, offset = build_dense_transition(batched_system, 0, slice(None))
    identity = np.eye(state_count) + 0 * matrix
    half_step = step[:, None, None] / 2
    augmentation = np.hstack([identity, half_step * _build_design_rotations(layout, step)])
    matrix = augmentation @ matrix + np.hstack([0 * identity, half_step * identity])
    noise = augmentation @ noise @ augmentation.mT
    offset = np.matvec(augmentation, offset)
    for _ in range(_DOUBLINGS):
        rotation = np.block(
            [[identity, 0 * identity], [0 * identity, _build_design_rotations(layout, step)]]
        )
        second_half = np.concatenate(
            [rotation @ matrix, np.hstack([0 * identity, identity])], axis=2
        )
        matrix = second_half @ matrix
        noise = second_half @ noise @ second_half.mT + rotation @ noise @ rotation.mT
        offset = np.matvec(second_half, offset) + np.matvec(rotation, offset)
        step = 2 * step
    return matrix, noise, offset


def compute_interval_ends(rows: TimePoints) -> Array:
    """Return the timestamp at which each row's interval ends."""
    ends = rows.timestamps + rows.observation_inputs.get("width", 0.0) * rows.unit
    # Snap ends to nearby starts, so that rounding cannot make intervals overlap.
    starts = np.sort(rows.timestamps)
    next_starts = starts[
        np.searchsorted(starts, ends - 1e-9 * (ends - rows.timestamps)).clip(0, len(ends) - 1)
    ]
    return np.where(
        np.abs(next_starts - ends) <= 1e-9 * (ends - rows.timestamps), next_starts, ends
    )


def _select_paths(model: Model, rows: TimePoints) -> dict[Hashable, CovariatePath]:
    """Return the paths that the filter must step through.

    A numeric column with a constant effect needs none, since its mean gives the same integral.
    """
    names = set(model.column_levels)
    for leaf in model.leaves:
        if not (isinstance(leaf, Regression) and isinstance(leaf.process, Constant)):
            names.update(leaf.covariates)
    return {name: path for name, path in rows.paths.items() if name in names}


class _AugmentedSystem(NamedTuple):
    """A system with accumulator states, and the system rows of the data and of the query."""

    system: System
    data_rows: Array
    query_rows: Array


def _build_augmented_system(
    bound: BoundModel, data: TimePoints, query: TimePoints, start: float
) -> _AugmentedSystem:
    """Build the system from ``start``; intervals must not overlap within data or query."""
    layout = bound.layout
    state_count = bound.layout.state_count
    row_sets = (data, query)
    ends = [compute_interval_ends(rows) for rows in row_sets]
    paths = [_select_paths(bound.model, rows) for rows in row_sets]
    path_timestamps = np.concatenate(
        [[], *(path.timestamps for by_name in paths for path in by_name.values())]
    )
    breakpoints = np.concatenate([*ends, data.timestamps, query.timestamps])
    breakpoints = np.r_[breakpoints, np.setdiff1d(path_timestamps, breakpoints)]
    order = np.argsort(breakpoints, kind="stable")
    timestamps = np.r_[start, breakpoints[order]]
    sorted_positions = np.argsort(order)
    lengths, length_codes = np.unique(np.diff(timestamps) / data.unit, return_inverse=True)
    matrix, noise, offset = (
        part[length_codes] for part in _compute_integrated_transitions(bound, lengths)
    )
    base_system = bound.build_system(data.take_rows(slice(1)))
    design = np.zeros((len(breakpoints), state_count + 2))
    transition = np.zeros((len(breakpoints), state_count + 2, state_count + 2))
    accumulation = np.zeros((len(breakpoints), state_count + 2, 2 * state_count))
    accumulation[:, :state_count, :state_count] = np.eye(state_count)
    system_rows = np.split(
        sorted_positions[: len(data.timestamps) + len(query.timestamps)], [len(data.timestamps)]
    )
    for state, (rows, interval_ends, row_positions) in enumerate(
        zip(row_sets, ends, system_rows, strict=True), state_count
    ):
        is_interval = interval_ends > rows.timestamps
        if not is_interval.all():
            X = {name: path.values[path.first_segments] for name, path in rows.paths.items()}
            instants = rows._replace(X=rows.X | X).take_rows(~is_interval)
            design[row_positions[~is_interval], :state_count] = (
                layout.build_timeline([instants]).design[0] * base_system.loading[0]
            )
        design[row_positions[is_interval], state] = 1.0
        if not is_interval.any():
            continue
        interval_rows = np.flatnonzero(is_interval)[np.argsort(rows.timestamps[is_interval])]
        enclosing_row = interval_rows[
            (np.searchsorted(rows.timestamps[interval_rows], timestamps[:-1], "right") - 1).clip(0)
        ]
        elapsed = timestamps[:-1] - rows.timestamps[enclosing_row]
        part = rows._replace(paths={}).take_rows(enclosing_row)
        for name, path in paths[state - state_count].items():
            part.X[name] = path.take(interval_rows).get_values(timestamps[:-1])
        time_advances = np.diff(timestamps) > 0
        is_inside = (
            time_advances & (elapsed >= 0) & (timestamps[:-1] < interval_ends[enclosing_row])
        )
        weights = layout.build_timeline(
            [part._replace(local_times=part.local_times + elapsed / rows.unit)]
        ).design[0]
        if getattr(bound.model.family, "aggregate", None) == "mean":
            weights /= part.observation_inputs["width"][:, None]
        accumulation[:, state, state_count:] = is_inside[:, None] * weights * base_system.loading[0]
        # Reset an accumulator only when time advances, so that it can be observed first.
        transition[:, state, state] = ~time_advances | (is_inside & (elapsed > 0))
    transition[..., :state_count] = accumulation @ matrix
    arrays = transition, accumulation @ noise @ accumulation.mT, np.matvec(accumulation, offset)
    system = System(
        Blocks.from_rows([(0, state_count + 2, 0)]),
        base_system.series_index,
        design[None],
        np.arange(len(breakpoints))[None],
        np.zeros(len(breakpoints), np.intp),
        np.ones((1, 1, state_count + 2)),
        np.hstack([part.reshape(len(breakpoints), -1) for part in arrays])[None],
        np.pad(base_system.mean, ((0, 0), (0, 2))),
        np.pad(base_system.covariance, ((0, 0), (0, 2), (0, 2))),
        base_system.input_states,
        np.empty((1, len(breakpoints), 0)),
        has_free_loading=False,
    )
    return _AugmentedSystem(system, *system_rows)


def _build_targets_and_noise(
    bound: BoundModel, augmented: _AugmentedSystem, rows: TimePoints, y: Array
) -> tuple[Array, Array]:
    targets, noise = np.full((2, augmented.system.step_index.shape[1]), [[np.nan], [1.0]])
    targets[augmented.data_rows] = y
    noise[augmented.data_rows] = np.ravel(bound.get_family(rows).gaussian_transform.noise_variance)
    return targets, noise


@dataclass(frozen=True, eq=False)
class IntervalFilter(Filter):
    """The Gaussian state distribution at the end of the last observed interval."""

    bound: BoundModel
    timestamp: float | None = None
    state: Moments | None = None

    def filter_rows(
        self,
        rows: TimePoints,
        y: Array,
        quantity: Quantity | None = None,
        output_mask: Array | None = None,
    ) -> tuple[FilterOutput, Self]:
        if quantity is not None:
            raise ValueError("Interval observations have no filtered states. Use the fit's.")
        start = rows.timestamps[0] if self.timestamp is None else self.timestamp
        augmented = _build_augmented_system(self.bound, rows, rows.take_rows(slice(0)), start)
        targets, noise = (
            array[None] for array in _build_targets_and_noise(self.bound, augmented, rows, y)
        )
        run = kalman.run_filter(with_initial_state(augmented.system, self.state), targets, noise)
        log_densities = kalman.compute_log_densities(targets, noise, *run.predictions)[
            0, augmented.data_rows
        ]
        signal = GaussianMixture.with_equal_weights(
            run.signal.T[augmented.data_rows, None], run.variance.T[augmented.data_rows].clip(0)
        )
        updated_filter = replace(
            self, timestamp=float(compute_interval_ends(rows).max()), state=get_last_state(run)
        )
        return FilterOutput(log_densities, signal, None), updated_filter

    def get_state_moments(self) -> Moments:
        assert self.state is not None
        return Moments(self.state.mean[:-2], self.state.covariance[:-2, :-2])

    def get_posterior(self, unit: float) -> StatePosterior:
        raise ValueError(STREAM_UNSUPPORTED_MESSAGE)


@dataclass(eq=False)
class IntervalPosterior(StatePosterior):
    """The smoothing posterior. A query row with a width is also treated as an interval."""

    bound: BoundModel
    rows: TimePoints
    y: Array

    @property
    def component_count(self) -> int:
        return 1

    def _prepare_smoother_inputs(self, query: TimePoints) -> tuple[_AugmentedSystem, Array, Array]:
        if query.timestamps.min() < self.rows.timestamps[0]:
            raise ValueError(
                "Times before the first interval observation cannot be predicted. Use later times."
            )
        augmented = _build_augmented_system(self.bound, self.rows, query, self.rows.timestamps[0])
        targets, noise = _build_targets_and_noise(self.bound, augmented, self.rows, self.y)
        return augmented, targets[:, None], noise

    def compute_marginals(self, query: TimePoints, quantity: Quantity) -> GaussianMixture:
        vectors, weighted = self.bound.get_readout(quantity)
        is_signal = float(quantity in ("signal", "reading"))
        readout = Readout(np.pad(vectors, ((0, 0), (0, 2)), constant_values=is_signal), weighted)
        mean, variance = np.empty((2, len(query.timestamps), len(vectors)))
        for row_indices in _partition_disjoint_intervals(query):
            augmented, targets, noise = self._prepare_smoother_inputs(query.take_rows(row_indices))
            smoothed = smooth_readouts(
                augmented.system, targets, noise, augmented.query_rows, readout
            )
            mean[row_indices] = smoothed.mean[..., 0]
            variance[row_indices] = smoothed.variance
        return GaussianMixture.with_equal_weights(mean[..., None], variance)

    def draw_signal(self, query: TimePoints, count: int, rng: np.random.Generator) -> SignalDraws:
        if len(_partition_disjoint_intervals(query)) > 1:
            raise ValueError("Paths are drawn for periods that do not overlap. Ask for those.")
        augmented, targets, noise = self._prepare_smoother_inputs(query)
        signal_weights = np.ones_like(augmented.system.mean)
        samples = draw_smoothed(
            augmented.system,
            targets.repeat(count, 1),
            noise,
            augmented.query_rows,
            signal_weights,
            rng,
        )
        return SignalDraws(samples[0][:, 0], np.zeros(count, np.intp))


def _partition_disjoint_intervals(query: TimePoints) -> list[list[int]]:
    """Greedily partition the row indices of ``query`` into groups of disjoint intervals."""
    ends = compute_interval_ends(query)
    groups = list[list[int]]()
    for row in np.argsort(query.timestamps, kind="stable").tolist():
        available_group = next(
            (group for group in groups if ends[group[-1]] <= query.timestamps[row]), None
        )
        if available_group is None:
            groups.append([row])
        else:
            available_group.append(row)
    return groups
