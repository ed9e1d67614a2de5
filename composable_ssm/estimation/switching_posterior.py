"""The log posterior of a model with `Jumps` or `Volatility`, and the events that it infers."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from ..data.time_points import repeat_for_outputs
from ..inference.approximate.sites import Approximation, Sites
from ..inference.kalman import exact, kalman
from ..inference.kernels.gaussian_sum_arrays import GaussianSumState, GaussianSumTrace
from ..inference.switching import gaussian_sum, volatility_gradient
from ..inference.switching.gaussian_sum import TraceOptions
from ..inference.switching.gaussian_sum_filter import SEARCH_CAPACITY
from ..inference.switching.modes import Branches, build_branch_spec, count_branches
from ..inference.system.arrays import DifferentiableSystem, System
from ..inference.system.layout import Timeline
from ..inference.system.noise_multipliers import (
    NoiseMultipliers,
    ScaledAssembly,
    scale_system_noise,
)
from ..model.families.base import Family
from .log_posterior import FD_STEP, LogPosterior

# Finite-difference steps. Merging components makes the likelihood slightly nonsmooth, so the
# Gaussian-sum filter needs a larger step.
_FD_STEP = 1e-4
_MIXTURE_FD_STEP = 1e-2


class JumpEvents(NamedTuple):
    """The jumps, spikes and volatility that the filter inferred for each series."""

    value: Array  # the log-likelihood, with everything integrated out
    paths: Array  # (series, rows): the most probable branch
    jumps: Array  # (series, rows, leaves), along `paths`
    spikes: Array
    counts: Array  # (series, distinct time steps, branches): expected counts
    log_volatility: Array  # (series, rows, leaves), smoothed

    def merge_where(self, mask: Array, other: JumpEvents) -> JumpEvents:
        """Return this object's events for the series where ``mask`` is true, else ``other``'s."""
        pairs = zip(self, other, strict=True)
        return JumpEvents(
            *(np.where(mask, array.T, other_array.T).T for array, other_array in pairs)
        )


class SwitchingLogPosterior(LogPosterior):
    """The log posterior with noise multipliers integrated out, or conditioned on ``events``."""

    events: JumpEvents | None = None
    _multipliers: Array
    # Whether the volatility is integrated out; otherwise it is fixed at `events.log_volatility`.
    integrates_volatility = True
    curvature_step = 0.03

    def condition_on(
        self, events: JumpEvents, *, integrate_volatility: bool
    ) -> SwitchingLogPosterior:
        """Return the log posterior of the parameters given ``events``."""
        clone = copy.copy(self)
        clone.events = events
        clone.integrates_volatility = integrate_volatility and bool(
            self.layout.channels.volatility_terms
        )
        log_volatility = (
            0 * events.log_volatility if clone.integrates_volatility else events.log_volatility
        )
        clone._multipliers = self.layout.channels.compute_multipliers(
            events.jumps, events.spikes, log_volatility
        )
        return clone

    def build_empty_events(self) -> JumpEvents:
        """Return events with no jumps, no spikes and zero log volatility."""
        channels = self.layout.channels
        series_count, row_count = self.y.shape
        events = np.zeros((series_count, row_count, len(channels.jump_terms)))
        counts = np.zeros((*self.timeline.time_steps.shape, count_branches(self.layout)))
        log_volatility = np.zeros((series_count, row_count, len(channels.volatility_terms)))
        return JumpEvents(
            np.zeros(series_count), 0 * self.y, events, events, counts, log_volatility
        )

    def approximate_near(self, points: Array) -> SwitchingLogPosterior:
        return self.condition_on(self.find_events(points), integrate_volatility=True)

    def fix_noise_multipliers(
        self, points: Array
    ) -> tuple[LogPosterior, Sequence[NoiseMultipliers | None]]:
        events = self.find_events(points)
        series_multipliers = []
        for index, (_, rows, _) in enumerate(self.problems):
            arrays = events.jumps, events.spikes, events.log_volatility
            series_arrays = (array[index : index + 1, : len(rows.timestamps)] for array in arrays)
            series_multipliers.append(NoiseMultipliers.from_rows(rows.timestamps, *series_arrays))
        return self.condition_on(events, integrate_volatility=False), series_multipliers

    def build_systems(
        self, points: Array, series_index: Array, *, perturb: bool = False
    ) -> tuple[DifferentiableSystem, list[Family], Array]:
        assembly, families, y = super().build_systems(points, series_index, perturb=perturb)
        if self.events is None:
            return assembly, families, y
        channels = self.layout.channels
        multipliers = self._multipliers[series_index]
        if channels.volatility_terms and not self.integrates_volatility:
            families = [family.scale_noise(np.sqrt(multipliers[..., -1])) for family in families]
        system = scale_system_noise(assembly.system, channels, multipliers)
        return ScaledAssembly(system, assembly, channels, multipliers), families, y

    @cached_property
    def _volatility_timeline(self) -> Timeline:
        assert self.layout.volatility is not None
        volatility_count = len(self.layout.channels.volatility_terms)
        return self.layout.volatility.build_timeline(
            [repeat_for_outputs(rows, volatility_count) for _, rows, _ in self.problems]
        )

    def _run_filter(
        self, points: Array, series_index: Array, outputs: TraceOptions
    ) -> tuple[GaussianSumTrace, GaussianSumState, Branches | None, System | None]:
        layout = self.layout
        values = self.compute_values(points, series_index)
        assembly, (family,), y = self.build_systems(points, series_index)
        branches = volatility = None
        if self.events is None:
            branches = Branches.from_time_steps(
                layout, values, self.timeline.time_steps[series_index]
            )
        if layout.volatility is not None:
            volatility_values = layout.extract_volatility_values(values)
            volatility = layout.volatility.assemble_system(
                volatility_values, self._volatility_timeline, series_index
            ).system
        plan = build_branch_spec(layout, values, assembly.system, branches)
        state = gaussian_sum.make_initial_state(
            assembly.system, volatility, SEARCH_CAPACITY if len(plan.jump_state) > 1 else 1
        )
        record = gaussian_sum.run_filter(
            assembly.system, volatility, plan, family, y, state, outputs
        )
        return record, state, branches, volatility

    def find_events(self, points: Array) -> JumpEvents:
        """Infer the events by running the filter at ``points``, one point per series."""
        unconditioned = copy.copy(self)
        all_indices = np.arange(len(points))
        unconditioned.events = None
        with np.errstate(all="ignore"):
            record, state, branches, volatility = unconditioned._run_filter(
                points, all_indices, TraceOptions(lattice=True)
            )
        assert branches is not None
        log_volatility = np.zeros((*self.y.shape, 0))
        if volatility is not None:
            smoothed = kalman.SmoothedSignal(
                volatility, *gaussian_sum.make_volatility_observations(record)
            )
            log_volatility = smoothed.mean.reshape(*self.y.shape, -1)
        paths = np.vstack(
            [
                gaussian_sum.trace_branch_paths(record, state, series_index)
                for series_index in range(len(points))
            ]
        )
        counts = np.zeros_like(branches.log_prior)
        step_index = self.timeline.step_index
        for series_index, (_, rows, _) in enumerate(self.problems):
            probabilities = gaussian_sum.compute_branch_probabilities(record, state, series_index)[
                : len(rows.timestamps)
            ]
            for branch, column in enumerate(probabilities.T):
                counts[series_index, :, branch] = np.bincount(
                    step_index[series_index, : len(column)], column, counts.shape[1]
                )
        jumps, spikes = branches.get_path_events(all_indices[:, None], step_index, paths)
        return JumpEvents(
            record.log_density.sum(axis=1), paths, jumps, spikes, counts, log_volatility
        )

    def _compute_event_log_prior(self, points: Array, series_index: Array) -> Array:
        """Return the expected log probability of the branches."""
        jump_terms = self.layout.channels.jump_terms
        if self.events is None or not jump_terms:
            return np.zeros(len(points))
        branches = Branches.from_time_steps(
            self.layout,
            self.compute_values(points, series_index, [term.name for term in jump_terms]),
            self.timeline.time_steps[series_index],
            merge_rare=False,
        )
        counts = self.events.counts[series_index]
        return np.where(counts > 0, counts * branches.log_prior.clip(-700), 0.0).sum(axis=(1, 2))

    @np.errstate(all="ignore")
    def _differentiate_filter(self, points: Array, series_index: Array) -> tuple[Array, Array]:
        """Return the log-likelihood with the volatility integrated out, and its gradient."""
        layout = self.layout
        assert layout.volatility is not None
        volatility_names = [term.name for term in layout.channels.volatility_terms]
        value = np.empty(len(points))
        gradient = np.empty(points.shape)
        for chunk in self.iter_chunks(len(points)):
            indices = series_index[chunk]
            assembly, families, y = self.build_systems(points[chunk], indices, perturb=True)
            values = self.compute_values(points[chunk], indices, volatility_names, perturb=True)
            volatility = layout.volatility.assemble_system(
                layout.extract_volatility_values(values), self._volatility_timeline, indices
            )
            branch_spec = build_branch_spec(layout, values, assembly.system, None)
            result = volatility_gradient.compute_likelihood(
                assembly.system, volatility.system, branch_spec, families[0], y
            )
            value[chunk] = result.value
            gradient[chunk] = assembly.compute_gradient(result.system) * self.unit[indices]
            differences: dict[str, Any] = dict.fromkeys(volatility_names, 0.0)
            for name, difference in volatility.compute_differences(result.volatility).items():
                differences[volatility_names[int(name.partition(":")[0])]] += difference
            differences["observation"] = exact.compute_noise_differences(families[1:], result.noise)
            for owner, difference in differences.items():
                if self.free_indices[owner]:
                    gradient[chunk, self.free_indices[owner]] = np.transpose(difference) / (
                        2 * FD_STEP
                    )
        return value, gradient

    def compute_log_likelihood(
        self,
        points: Array,
        series_index: Array,
        approximation: Approximation | None = None,
        *,
        gradient: bool = False,
        start: Sites | None = None,
    ) -> tuple[Array, Array, Sites | None]:
        count, size = points.shape
        is_conditional = self.events is not None and not self.integrates_volatility
        if is_conditional and not self.layout.channels.jump_terms:
            return super().compute_log_likelihood(
                points, series_index, approximation, gradient=gradient, start=start
            )
        has_one_branch = self.events is not None or not self.layout.channels.jump_terms
        is_gaussian = exact.compute_likelihood in self.likelihood.approximations
        has_gradient = is_conditional or (gradient and has_one_branch and is_gaussian)
        fd_indices = np.arange(size if gradient else 0)
        if has_gradient:  # only the rates need finite differences
            fd_indices = np.array(
                [i for i in fd_indices if self.space.coordinates[i].role.time_power == -1], np.intp
            )
        step = _FD_STEP if has_one_branch else _MIXTURE_FD_STEP
        perturbed = points + step * np.vstack([np.zeros(size), np.eye(size)[fd_indices]])[:, None]
        perturbed = perturbed.reshape(-1, size)
        repeated_index = np.tile(series_index, 1 + len(fd_indices))
        with np.errstate(all="ignore"):
            values = self._compute_event_log_prior(perturbed, repeated_index)
            for chunk in () if has_gradient else self.iter_chunks(len(perturbed)):
                values[chunk] += self._run_filter(
                    perturbed[chunk], repeated_index[chunk], TraceOptions()
                )[0].log_density.sum(axis=1)
            values = values.reshape(-1, count)
            total_gradient = np.zeros(points.shape)
            sites = None
            total_gradient[:, fd_indices] = (values[1:] - values[0]).T / step
        if has_gradient:
            if is_conditional:
                value, conditional_gradient, sites = super().compute_log_likelihood(
                    points, series_index, approximation, gradient=gradient, start=start
                )
            else:
                value, conditional_gradient = self._differentiate_filter(points, series_index)
            values[0] = values[0] + value
            total_gradient = total_gradient + conditional_gradient
        return np.where(np.isfinite(values[0]), values[0], -np.inf), total_gradient, sites
