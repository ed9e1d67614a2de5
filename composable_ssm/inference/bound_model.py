"""A model with numeric parameter values, from which systems are built for any time points."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..model.base import Model
from ..model.families.base import Family
from ..model.families.multi_output import build_row_family
from ..model.parameter_space import ParameterSpace
from .kalman.kalman import create_run
from .kalman.smoothing import (
    Moments,
    Readout,
    center_system,
    draw_prior,
    draw_state,
    get_initial_state,
)
from .kernels.filter_run import FilterRun
from .kernels.linearization import allocate_linearization_workspace, filter_and_linearize
from .system.arrays import System
from .system.layout import Layout, ParameterValues, get_bound_values, get_family_values
from .system.noise_multipliers import NoiseMultipliers, scale_system_noise

# "reading" is the signal plus any spike: what an observation measures.
Quantity = Literal["signal", "reading", "components", "states"]


class LinearizationPoint(NamedTuple):
    """Inputs of the filter along whose trajectory a nonlinear leaf is linearized."""

    y: Array  # Gaussian observations: (rows,), or (batch, rows)
    noise: Array  # their variances
    start: Moments | None = None  # None for the model's initial distribution

    @classmethod
    def without_observations(cls, row_count: int, start: Moments | None) -> LinearizationPoint:
        """Return inputs with every observation missing, so that the filter only predicts."""
        return cls(np.full(row_count, np.nan), np.ones(row_count), start)


@dataclass(frozen=True, eq=False)
class BoundModel:
    """A model's structure, with one set of parameter values per batch element."""

    model: Model
    layout: Layout
    values: ParameterValues
    batch_size: int = 1
    unscented: bool = False  # how a nonlinear leaf is linearized
    noise_multipliers: NoiseMultipliers | None = None  # realized `Jumps` and `Volatility`, if any

    @staticmethod
    @lru_cache(maxsize=32)
    def from_model(model: Model, layout: Layout | None = None) -> BoundModel:
        """Bind a fully specified model. Cached: a layout costs as much as filtering 1,000 rows."""
        model = model.fill_initial_values()
        return BoundModel(model, layout or Layout(model), get_bound_values(model))

    def with_parameters(self, space: ParameterSpace, vectors: Array) -> BoundModel:
        """Return a copy with one batch element per row of the unconstrained ``vectors``."""
        values = {owner: dict(fields) for owner, fields in self.values.items()}
        for parameter, column in zip(space.coordinates, vectors.T, strict=True):
            fields = values[parameter.owner]
            if np.ndim(current := fields[parameter.field]) < 4:
                fields[parameter.field] = np.tile(current, (1, len(vectors), 1, 1))
            constrained = parameter.interval.constrain(column)
            fields[parameter.field][0, :, parameter.item_index, 0] = constrained
        return replace(self, values=values, batch_size=len(vectors))

    def select_batch_element(self, index: int) -> BoundModel:
        """Return a copy with only batch element ``index``."""

        def select_element(value: Any) -> Any:
            return value[..., index : index + 1, :, :] if np.ndim(value) > 2 else value

        values = {
            owner: {name: select_element(value) for name, value in fields.items()}
            for owner, fields in self.values.items()
        }
        return replace(self, values=values, batch_size=1)

    def with_linearization(self, *, unscented: bool) -> BoundModel:
        """Return the model with unscented or, if not ``unscented``, extended linearization."""
        return self if unscented == self.unscented else replace(self, unscented=unscented)

    def with_noise_multipliers(self, noise_multipliers: NoiseMultipliers | None) -> BoundModel:
        """Return a copy with ``noise_multipliers`` replaced."""
        return replace(self, noise_multipliers=noise_multipliers)

    @cached_property
    def volatility(self) -> BoundModel | None:
        """The inner models of any `Volatility` leaves, bound as one model with an output each."""
        if not self.model.has_noise_multipliers or (layout := self.layout.volatility) is None:
            return None
        values = self.layout.extract_volatility_values(self.values)
        return BoundModel(layout.model, layout, values, self.batch_size)

    def get_noise_scale(self, rows: TimePoints) -> Array | None:
        """Return the multiplier (batch or 1, rows) of the observation noise's sd, or None."""
        if self.noise_multipliers is None or self.volatility is None:
            return None
        return np.sqrt(
            self.noise_multipliers.evaluate_at(self.layout.channels, rows, None)[..., -1]
        )

    @cached_property
    def _family_values(self) -> dict[str, Any]:
        return get_family_values(self.values, 0)

    def get_family(self, rows: TimePoints) -> Family:
        """Return the family at ``rows``, with arrays that broadcast to (batch, rows)."""
        model = self.model
        scale = self.get_noise_scale(rows)
        family = build_row_family(
            model.family,
            model.output_count,
            rows.observation_inputs,
            rows.output,
            self._family_values,
        )
        return family if scale is None else family.scale_noise(scale)

    def get_output_family(self, batch_indices: Array, rows: TimePoints, output: int) -> Family:
        """Return the family of ``output``; its arrays broadcast to (rows, ``batch_indices``)."""
        family = self.model.family.select_output(output, self._family_values)
        values = {
            name: value[batch_indices % len(value), 0]
            for name, value in family.values.items()
            if isinstance(value, np.ndarray)
        }
        observation_inputs = {
            name: rows.observation_inputs[name][:, None]
            for name in family.accepts
            if name in rows.observation_inputs
        }
        return family._replace_unchecked(values | observation_inputs)

    def build_linear_system(
        self, rows: TimePoints, previous_timestamp: float | None = None, *, backward: bool = False
    ) -> System:
        """Return the system over ``rows``, with the entries of any nonlinear leaf left at 0."""
        layout = self.layout.reversed if backward else self.layout
        timeline = layout.build_timeline([rows], previous_timestamp)
        system = layout.assemble_system(
            self.values, timeline, np.zeros(self.batch_size, np.intp)
        ).system
        if not self.model.has_noise_multipliers:
            return system
        noise_multipliers = self.noise_multipliers or NoiseMultipliers.build_neutral(
            layout.channels
        )
        return scale_system_noise(
            system,
            layout.channels,
            noise_multipliers.evaluate_at(layout.channels, rows, previous_timestamp),
        )

    def build_system(
        self,
        rows: TimePoints,
        previous_timestamp: float | None = None,
        linearization_point: LinearizationPoint | None = None,
    ) -> System:
        """Return the system over ``rows``. ``previous_timestamp`` is None at the series' start."""
        system = self.build_linear_system(rows, previous_timestamp)
        if self.layout.nonlinear_term:
            assert linearization_point is not None
            self._linearize_system(system, rows, previous_timestamp, linearization_point)
        return system

    def run_linearizing_filter(
        self,
        rows: TimePoints,
        previous_timestamp: float | None,
        linearization_point: LinearizationPoint,
    ) -> FilterRun:
        """Run only the linearizing filter. Equal time steps share a table row, to save memory."""
        timeline = self.layout.build_timeline([rows], previous_timestamp)
        time_steps, step = np.unique(timeline.time_steps[0], return_inverse=True)
        timeline = timeline._replace(step_index=step[None], time_steps=time_steps[None])
        system = self.layout.assemble_system(
            self.values, timeline, np.zeros(self.batch_size, np.intp)
        ).system
        return self._linearize_system(system, rows, previous_timestamp, linearization_point)

    def _linearize_system(
        self,
        system: System,
        rows: TimePoints,
        previous_timestamp: float | None,
        linearization_point: LinearizationPoint,
    ) -> FilterRun:
        term = self.layout.nonlinear_term
        assert term is not None
        leaf = term.leaf
        y, noise = (np.array(array, ndmin=2) for array in linearization_point[:2])
        run = create_run(system, y, noise)
        if linearization_point.start:
            run.mean[:] = linearization_point.start.mean[:, 0]
            run.covariance[:] = linearization_point.start.covariance
        time_steps = np.diff(
            rows.timestamps,
            prepend=rows.timestamps[0] if previous_timestamp is None else previous_timestamp,
        )
        time_steps /= rows.unit
        inputs = np.empty((len(time_steps) + 1, len(leaf.covariates)))
        for i, name in enumerate(leaf.covariates):
            inputs[0, i] = run.mean[0, term.start + leaf.states + 1 + i]
            inputs[1:, i] = rows.X[name]
        dynamics = leaf.build_dynamics()
        motion, output = (None, None) if self.unscented else dynamics.tangents
        sizes = leaf.states, dynamics.noise_count, leaf.output_count, (bool(motion), bool(output))
        values = [
            leaf.pack_parameters(self.select_batch_element(i).values[term.name])
            for i in range(self.batch_size)
        ]
        with leaf.translate_index_errors():
            filter_and_linearize(
                motion or dynamics.transition,
                dynamics.noise,
                output or dynamics.output,
                system,
                allocate_linearization_workspace(
                    (term.start, term.table_offset, term.size), *sizes, unscented=self.unscented
                ),
                np.array(values),
                np.concatenate([rows.local_times[:1] - time_steps[0], rows.local_times]),
                *leaf.compute_substeps(time_steps),
                inputs,
                run,
                compiled=dynamics.is_compiled,
            )
        return run

    def get_readout(self, quantity: Quantity) -> Readout:
        """Return the readout of ``quantity``: the signal, leaf contributions or states."""
        layout = self.layout
        if quantity == "states":
            return Readout(np.eye(layout.state_count)[layout.public_states], weighted=False)
        if quantity == "components":
            return Readout(layout.signal_masks, weighted=True)
        return Readout(layout.signal_mask, weighted=True)

    def draw_components(self, rows: TimePoints, count: int, rng: np.random.Generator) -> Array:
        """Draw leaf contributions (rows, leaves, count) from the prior, at sorted ``rows``."""
        system = self.build_linear_system(rows)
        term = self.layout.nonlinear_term
        state = draw_state(get_initial_state(system, count), rng)
        initial_states = state.copy()
        contributions = draw_prior(system, state, self.layout.signal_masks, rng)
        if term:
            leaf = term.leaf
            leaf_index = self.layout.terms.index(term)
            values = leaf.pack_parameters(self.values[term.name])
            states = initial_states[term.start :][: leaf.states].T
            columns = [rows.X[name] for name in leaf.covariates]
            inputs = np.reshape(columns, (-1, len(contributions))).T.copy()
            for row, time_step in enumerate(
                np.diff(rows.timestamps, prepend=rows.timestamps[0]) / rows.unit
            ):
                time = rows.local_times[row]
                states = leaf.advance_states(
                    values, time - time_step, time_step, states, inputs[row - 1], rng
                )
                signals = leaf.compute_outputs(values, time, states, inputs[row])
                contributions[row, leaf_index] = signals[:, system.output[row] % signals.shape[1]]
        return contributions

    def draw_centered_signal(self, rows: TimePoints, count: int, rng: np.random.Generator) -> Array:
        """Draw the signal's deviation (rows, count) from its prior mean, including spikes."""
        if not count:
            return np.empty((len(rows.timestamps), 0))
        system = center_system(self.build_system(rows))
        state = draw_state(get_initial_state(system, count), rng)
        return draw_prior(system, state, np.ones((1, self.layout.state_count)), rng)[:, 0]
