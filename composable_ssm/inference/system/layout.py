"""The layout of the leaves in the state vector and the transition table."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ... import _limits
from ..._types import Array
from ...data.time_points import TimePoints, index_time_steps
from ...model.base import Model
from ...model.families.gaussian import Gaussian
from ...model.parameter_values import is_sequence
from ...model.record import validate_choice
from ...model.tree import sum_leaves
from .arrays import Blocks, System
from .noise_multipliers import NoiseChannels
from .terms import DenseTerm, Term, build_term

# By leaf and field: a number, or an array (perturbations, batch, coefficients or 1, 1). Index 0 of
# the first axis is the value. Any others are perturbed up, and then down, along each of the leaf's
# free coordinates, for central differences.
ParameterValues = Mapping[str, Mapping[str, Any]]
# The number of time steps whose perturbed transitions fit in the CPU cache.
TIME_STEP_CHUNK_SIZE = 4096
_SINGLE_SERIES_INDEX = np.zeros(1, np.intp)


class Timeline(NamedTuple):
    """The parameter-independent arrays of a `System`, for one or more series."""

    design: Array  # (series, rows, states)
    step_index: Array  # (series, rows)
    time_steps: Array  # (series, distinct time steps)
    output: Array  # (rows,)
    inputs: Array  # (series, rows, input states)


class Layout:
    """A model's structure, without parameter values, so that one layout serves all of them.

    With ``backward``, its transitions run backward in time, for times before the data.
    """

    def __init__(self, model: Model, *, backward: bool = False) -> None:
        self.model = model
        self.backward = backward
        self.state_count = sum(
            len(leaf.process.state_names) * leaf.coefficient_count for leaf in model.leaves
        )
        _limits.enforce_limit(
            self.state_count, _limits.MAX_STATES, "states", "Use fewer harmonics or columns."
        )
        self.terms: list[Term] = []
        start = self.entry_count = 0
        for name, leaf in zip(model.names, model.leaves, strict=True):
            self.terms.append(
                term := build_term(name, leaf, start, self.entry_count, backward=backward)
            )
            start = term.stop
            self.entry_count = term.table_offset + term.table_count * term.entry_count
        self.blocks = Blocks.from_rows([*term.list_blocks() for term in self.terms])
        # With several outputs, (outputs, states): 1 where the state contributes to the output.
        self.output_masks: Array | None = None
        if model.output_count > 1:
            outputs = range(model.output_count)
            contributes = [[leaf.on_output in (None, i) for leaf in model.leaves] for i in outputs]
            self.output_masks = np.array(contributes) @ self.leaf_masks
        dense_terms = [term for term in self.terms if isinstance(term, DenseTerm)]
        self.input_columns = [*term.leaf.covariates for term in dense_terms]
        input_ranges = (
            range(term.stop - len(term.leaf.covariates), term.stop) for term in dense_terms
        )
        self.input_states = np.array([*state_range for state_range in input_ranges], np.intp)
        nonlinear_terms = [term for term in dense_terms if not term.leaf.is_linear]
        self.nonlinear_term = nonlinear_terms[0] if nonlinear_terms else None
        if nonlinear_terms and model.has_noise_multipliers:
            raise ValueError(
                "Jumps and Volatility go beside linear leaves. Write the changing noise into the "
                "nonlinear leaf's own functions."
            )
        if len(nonlinear_terms) > 1:
            raise ValueError(
                "A model can have one nonlinear leaf. Write both systems as one, with all their "
                "states."
            )

    @cached_property
    def reversed(self) -> Layout:
        """The layout of the same states with backward transitions."""
        layout = Layout(self.model, backward=True)
        layout.output_masks = self.output_masks
        return layout

    @cached_property
    def public_states(self) -> list[int]:
        """The indices of the states that are reported to users."""
        return [index for index, name in enumerate(self.all_state_names) if "._" not in name]

    @cached_property
    def state_names(self) -> list[str]:
        """The name of each of `public_states`, such as ``trend.slope`` or ``seasonal[cos1]``."""
        return [self.all_state_names[index] for index in self.public_states]

    def broadcast_to_states(self, values: Any, fill_value: float) -> Array:
        """Expand a scalar, sequence or mapping by name to all states; others get ``fill_value``."""
        out = np.full(self.state_count, fill_value)
        if isinstance(values, Mapping):
            validate_choice(values, self.state_names, "There is no state")
            values = [values.get(name) for name in self.state_names]
        if np.shape(values) not in ((), (len(self.public_states),)):
            raise ValueError(f"Give one bound, or one for each of: {', '.join(self.state_names)}.")
        public_values = np.array(values, float)
        out[self.public_states] = np.where(np.isnan(public_values), fill_value, public_values)
        return out

    @cached_property
    def level_state(self) -> int | None:
        """The index of the state that can absorb a level shift of a single output, or None."""
        process_terms = [t for t in self.terms if t.leaf.process is t.leaf and not t.leaf.is_system]
        ranked = sorted(process_terms, key=lambda term: not term.leaf.carries_level)
        return ranked[0].start if ranked and self.output_masks is None else None

    @cached_property
    def all_state_names(self) -> list[str]:
        """The name of every state, including internal ones."""
        return [term.name + label for term in self.terms for label in term.leaf.state_labels]

    @cached_property
    def leaf_masks(self) -> Array:
        """(leaves, states): 1 at the states of each leaf."""
        states = np.arange(self.state_count)
        return np.array(
            [(term.start <= states) & (states < term.stop) for term in self.terms], float
        )

    @cached_property
    def signal_mask(self) -> Array:
        """(1, states): 1 at the states that contribute to the signal."""
        return self.signal_masks.sum(axis=0, keepdims=True)

    @cached_property
    def signal_masks(self) -> Array:
        """`leaf_masks` without the spike states, which affect only the observation."""
        masks = self.leaf_masks.copy()
        for term in self.terms:
            if term.leaf.scales_noise:
                masks[:, term.start + 1 : term.stop] = 0.0
        return masks

    @cached_property
    def channels(self) -> NoiseChannels:
        """The noise channels that `Jumps` and `Volatility` scale."""
        return NoiseChannels.from_model(self.model, self.terms, self.entry_count)

    @cached_property
    def volatility(self) -> Layout | None:
        """The joint layout of the `Volatility` leaves' models, one output each, or None."""
        volatility_leaves: list[Any] = [term.leaf for term in self.channels.volatility_terms]
        leaves = []
        outputs = []
        for output, volatility_leaf in enumerate(volatility_leaves):
            inner = volatility_leaf.build_inner_model()
            leaves += [
                leaf._replace(name=f"{output}:{name}")
                for name, leaf in zip(inner.names, inner.leaves, strict=True)
            ]
            outputs += [output] * len(inner.leaves)
        if not leaves:
            return None
        layout = Layout(sum_leaves(leaves).with_family(Gaussian(0.0)))
        layout.output_masks = (
            np.equal.outer(range(len(volatility_leaves)), outputs) @ layout.leaf_masks
        )
        return layout

    def extract_volatility_values(self, values: ParameterValues) -> ParameterValues:
        """Return the parameter values of the `volatility` layout, taken from ``values``."""
        inner_values: dict[str, dict[str, Any]] = {"observation": {"sd": 0.0}}
        for output, term in enumerate(self.channels.volatility_terms):
            volatility_leaf: Any = term.leaf
            for name, (leaf_name, _, field) in volatility_leaf.get_inner_parameters().items():
                fields = inner_values.setdefault(f"{output}:{leaf_name}", {})
                if name in values[term.name]:
                    fields[field] = values[term.name][name]
        return inner_values

    def build_timeline(
        self, series: Sequence[TimePoints], previous_timestamp: float | None = None
    ) -> Timeline:
        """Lay out the time-ordered rows of each series, padded at the end to a common length.

        The first row follows ``previous_timestamp``, or has the initial distribution if that is
        None.
        """
        lengths = [len(rows.timestamps) for rows in series]
        shape = len(series), max(lengths)
        float_count = shape[0] * shape[1] * self.state_count
        _limits.enforce_limit(
            float_count, _limits.MAX_FLOATS, "rows × states", "Use fewer times or fewer states."
        )
        design = np.empty((*shape, self.state_count))
        step_index = np.empty(shape, np.intp)
        steps_by_series = []
        inputs = np.zeros((*shape, len(self.input_states)))
        for series_index, (rows, length) in enumerate(zip(series, lengths, strict=True)):
            for term in self.terms:
                term.fill_design(rows.local_times, rows.X, design[series_index, :length])
            steps_by_series.append(
                index_time_steps(
                    rows,
                    rows.timestamps[0] if previous_timestamp is None else previous_timestamp,
                    step_index[series_index],
                )
            )
            for index, column in enumerate(self.input_columns):
                inputs[series_index, :length, index] = rows.X[column]
            if self.nonlinear_term:  # each row has a transition of its own
                steps_by_series[-1] = np.r_[steps_by_series[-1], 0.0][
                    step_index[series_index, :length]
                ]
                step_index[series_index, :length] = np.arange(length)
            if length < shape[1]:
                design[series_index, length:] = 0.0
                step_index[series_index, length:] = -1
            if (
                self.model.has_noise_multipliers
            ):  # a spike needs a transition even where no time passes
                step_index[series_index, step_index[series_index] < 0] = len(steps_by_series[-1])
                steps_by_series[-1] = np.r_[steps_by_series[-1], 0.0]
        time_steps = np.zeros((len(series), max(map(len, steps_by_series))))
        for series_index, series_steps in enumerate(steps_by_series):
            time_steps[series_index, : len(series_steps)] = series_steps
        output = series[int(np.argmax(lengths))].output
        return Timeline(
            design,
            step_index,
            time_steps,
            np.zeros(shape[1], np.intp) if output is None else output,
            inputs,
        )

    def allocate_system(
        self, timeline: Timeline, series_index: Array, step_count: int, dtype: Any = float
    ) -> System:
        """Return a batch of systems whose parameter-dependent entries are yet to be written."""
        batch_size = len(series_index)
        state_count = self.state_count
        output_count = 1 if self.output_masks is None else len(self.output_masks)
        return System(
            self.blocks,
            series_index,
            timeline.design,
            timeline.step_index,
            timeline.output,
            np.empty((batch_size, output_count, state_count), dtype),
            np.empty((batch_size, step_count, self.entry_count), dtype),
            np.empty((batch_size, state_count), dtype),
            np.zeros((batch_size, state_count, state_count), dtype),
            self.input_states,
            timeline.inputs,
            has_free_loading=False,
        )

    def assemble_system(
        self,
        values: ParameterValues,
        timeline: Timeline,
        series_index: Array = _SINGLE_SERIES_INDEX,
    ) -> Assembly:
        """Build a batch of systems, in which element b uses the series ``series_index[b]``."""
        batch_size = len(series_index)
        time_steps = (
            timeline.time_steps
            if len(timeline.time_steps) == 1
            else timeline.time_steps[series_index]
        )[:, None]
        float_count = batch_size * self.entry_count * time_steps.shape[-1]
        _limits.enforce_limit(
            float_count, _limits.MAX_FLOATS, "transition entries", "Use fewer distinct time steps."
        )
        term_entries = [
            term.compute_entries(values[term.name], time_steps, self.backward)
            for term in self.terms
        ]
        system = self.allocate_system(timeline, series_index, time_steps.shape[-1])
        if any(getattr(entries[-1], "ndim", 0) == 4 for entries in term_entries):
            system = system._replace(has_free_loading=True)
        for term, entries in zip(self.terms, term_entries, strict=True):
            for entry, view in zip(entries, term.iter_views(system), strict=True):
                view[...] = entry[0] if getattr(entry, "ndim", 0) == 4 else entry
        if self.output_masks is not None:
            system.loading[:] *= self.output_masks
        return Assembly(system, self, term_entries)

    def assemble_lazily(
        self, values: ParameterValues, timeline: Timeline, series_index: Array
    ) -> LazyAssembly:
        """Build the batch of systems, deferring perturbations until a gradient is needed."""
        unperturbed = {
            name: {
                field: value[:1] if np.ndim(value) == 4 else value
                for field, value in fields.items()
            }
            for name, fields in values.items()
        }
        system = self.assemble_system(unperturbed, timeline, series_index).system
        return LazyAssembly(system, self, values, timeline)


class Assembly(NamedTuple):
    """A system, and the perturbed entries that carry its gradient back to the parameters."""

    system: System
    layout: Layout
    term_entries: list[list[Any]]

    def compute_differences(self, gradient: System) -> dict[str, Any]:
        """Return, by leaf, the central differences (coordinates, batch) of the log-likelihood.

        ``gradient`` is with respect to the system's entries. The result is not divided by the step.
        """
        differences: dict[str, Any] = {}
        if self.layout.output_masks is not None and gradient.loading.size:
            gradient.loading[:] *= self.layout.output_masks
        for term, entries in zip(self.layout.terms, self.term_entries, strict=True):
            differences[term.name] = 0.0
            for entry, view in zip(entries, term.iter_views(gradient), strict=False):
                if getattr(entry, "ndim", 0) == 4 and len(entry) > 1:
                    if entry.shape[3] == 1:
                        view = view.sum(axis=(0, 3) if view.ndim == 4 else 2)[..., None]
                    differences[term.name] += _subtract_perturbations(
                        np.vecdot(entry, view).sum(axis=2)
                    )
        return differences


class LazyAssembly(NamedTuple):
    """An `Assembly` for many distinct time steps, which computes perturbations in chunks."""

    system: System
    layout: Layout
    values: ParameterValues
    timeline: Timeline

    def compute_differences(self, gradient: System) -> dict[str, Any]:
        differences: dict[str, Any] = {}
        time_steps = self.timeline.time_steps
        table = gradient.table
        for start in range(0, time_steps.shape[1], TIME_STEP_CHUNK_SIZE):
            chunk = np.s_[:, start : start + TIME_STEP_CHUNK_SIZE]
            timeline = self.timeline._replace(time_steps=time_steps[chunk])
            assembly = self.layout.assemble_system(self.values, timeline, self.system.series_index)
            for name, difference in assembly.compute_differences(
                gradient._replace(table=table[chunk])
            ).items():
                differences[name] = differences.get(name, 0.0) + difference
            # Gradients that do not depend on the time steps count only in the first chunk.
            gradient.mean[:] = gradient.covariance[:] = gradient.loading[:] = 0.0
        return differences


def _subtract_perturbations(perturbed: Array) -> Array:
    """Return the upward minus the downward perturbations, along the first axis."""
    half = len(perturbed) // 2
    return perturbed[1 : half + 1] - perturbed[half + 1 :]


def get_bound_values(model: Model) -> ParameterValues:
    """Return a bound model's values in the form that `Layout.assemble_system` takes."""
    return {
        name: {
            field: np.ravel(value)[:, None] if is_sequence(value) else value
            for field, value in owner.values.items()
        }
        for name, owner in model.parameter_owners.items()
    }


def get_family_values(values: ParameterValues, perturbation_index: int) -> dict[str, Any]:
    """Return the family's values at one perturbation: numbers or (batch or 1, outputs or 1)."""
    return {
        name: value
        if type(value) is float
        else np.atleast_2d((value[perturbation_index] if value.ndim == 4 else value)[..., 0])
        for name, value in values["observation"].items()
    }
