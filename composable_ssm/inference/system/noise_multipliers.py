"""Per-row noise multipliers, the mechanism behind both `Jumps` and `Volatility`.

A *channel* is a noise source with one multiplier: a leaf's process noise, a spike, or the
observation noise. Given each channel's variance multiplier at each row, the model is linear and
Gaussian.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._compile import kernel
from ..._types import Array
from ...data.time_points import TimePoints
from ...model.base import Model
from ...model.components.volatility import OBSERVATION, Volatility
from ...model.discrete_latent import DiscreteLatent
from ...model.record import validate_choice
from .arrays import DifferentiableSystem, System
from .terms import Term


class NoiseChannels(NamedTuple):
    """A model's noise channels: one per leaf, then one per spike, then the observation noise."""

    jump_terms: list[Term]
    volatility_terms: list[Term]
    entry_channels: Array  # each table entry's channel, or -1 if it is not a noise covariance
    block_channels: Array
    jump_channels: Array
    spike_channels: Array
    volatility_masks: Array  # (volatility terms, channels): 1 where it applies

    @classmethod
    def from_model(cls, model: Model, terms: Sequence[Term], entry_count: int) -> NoiseChannels:
        """Assign a channel to each block and table entry of ``terms``."""
        jump_terms = [term for term in terms if isinstance(term.leaf, DiscreteLatent)]
        volatility_terms = [term for term in terms if isinstance(term.leaf, Volatility)]
        jump_channels = np.array([terms.index(term) for term in jump_terms], np.intp)
        spike_channels = len(terms) + np.arange(len(jump_terms))
        entry_channels = np.full(entry_count, -1)
        block_channels = []
        for channel, term in enumerate(terms):
            for index, (_, size, entry) in enumerate(term.list_blocks()):
                is_spike = term in jump_terms and index == 1
                block_channels.append(
                    spike_channels[jump_terms.index(term)] if is_spike else channel
                )
                entry_channels[entry + size**2 : entry + 2 * size**2] = block_channels[-1]
        scalable_channels = {
            term.name: i for i, term in enumerate(terms) if not term.leaf.scales_noise
        }
        if model.family.has_additive_noise:
            scalable_channels[OBSERVATION] = len(terms) + len(jump_terms)
        volatility_masks = np.zeros((len(volatility_terms), len(terms) + len(jump_terms) + 1))
        for row, term in zip(volatility_masks, volatility_terms, strict=True):
            names = term.leaf.get_argument("on") or scalable_channels
            if OBSERVATION in names and OBSERVATION not in scalable_channels:
                raise ValueError(
                    f"{type(model.family).__name__} observations have no noise of their own for "
                    "Volatility to scale. Add a leaf such as OU(), and name that in on=."
                )
            validate_choice(names, scalable_channels, "Volatility cannot scale")
            row[[scalable_channels[name] for name in names]] = 1.0
        blocks = np.array(block_channels, np.intp)
        return cls(
            jump_terms,
            volatility_terms,
            entry_channels,
            blocks,
            jump_channels,
            spike_channels,
            volatility_masks,
        )

    def compute_multipliers(self, jumps: Array, spikes: Array, log_volatility: Array) -> Array:
        """Return variance multipliers (..., channels) from arguments of shape (..., leaves)."""
        batch_shape = np.broadcast_shapes(jumps.shape[:-1], log_volatility.shape[:-1])
        multipliers = np.ones((*batch_shape, self.volatility_masks.shape[1]))
        if self.volatility_terms:
            multipliers *= np.exp(2 * log_volatility @ self.volatility_masks)
        multipliers[..., self.jump_channels] = jumps
        multipliers[..., self.spike_channels] = spikes
        return multipliers


class NoiseMultipliers(NamedTuple):
    """Jumps, spikes and log volatility at distinct timestamps, each (batch, times, leaves)."""

    timestamps: Array
    jumps: Array  # number of jumps in the time step before each timestamp
    spikes: Array  # 1 or 0
    log_volatility: Array

    @classmethod
    def from_rows(
        cls, timestamps: Array, jumps: Array, spikes: Array, volatility: Array
    ) -> NoiseMultipliers:
        """Build from time-ordered rows, merging those that share a timestamp."""
        first_rows = np.flatnonzero(np.diff(timestamps, prepend=-np.inf))
        if len(first_rows) == len(timestamps):
            return cls(timestamps, jumps, spikes, volatility)
        spikes = np.maximum.reduceat(spikes, first_rows, axis=1)
        return cls(timestamps[first_rows], jumps[:, first_rows], spikes, volatility[:, first_rows])

    @classmethod
    def build_neutral(cls, channels: NoiseChannels) -> NoiseMultipliers:
        """Return the multipliers with no jumps, no spikes and zero log volatility."""
        events = np.zeros((1, 1, len(channels.jump_terms)))
        return cls(np.zeros(1), events, events, np.zeros((1, 1, len(channels.volatility_terms))))

    def evaluate_at(
        self, channels: NoiseChannels, rows: TimePoints, previous_timestamp: float | None
    ) -> Array:
        """Return the multipliers (batch, rows, channels) at ``rows``, after ``previous_timestamp``.

        A row inside a stored time step gets a fraction of its jumps, in proportion to elapsed time.
        """
        timestamps = np.r_[
            rows.timestamps[0] if previous_timestamp is None else previous_timestamp,
            rows.timestamps,
        ]
        next_index = np.searchsorted(self.timestamps, timestamps).clip(0, len(self.timestamps) - 1)
        widths = np.diff(self.timestamps, prepend=-np.inf)[next_index]
        remaining_fraction = np.clip((self.timestamps[next_index] - timestamps) / widths, 0.0, 1.0)[
            :, None
        ]
        cumulative_jumps = (
            np.cumsum(self.jumps, axis=1)[:, next_index]
            - remaining_fraction * self.jumps[:, next_index]
        )
        spikes = (
            self.spikes[:, next_index[1:]]
            * (self.timestamps[next_index[1:]] == rows.timestamps)[:, None]
        )
        jumps = np.abs(np.diff(cumulative_jumps, axis=1))
        return channels.compute_multipliers(jumps, spikes, self.log_volatility[:, next_index[1:]])


@kernel
def _expand_table(system: System, entry_channels: Array, multipliers: Array, out: Array) -> None:
    for batch_index in range(len(out)):
        step_index = system.step_index[system.series_index[batch_index]]
        for row in range(out.shape[1]):
            for entry in range(len(entry_channels)):
                multiplier = (
                    1.0
                    if entry_channels[entry] < 0
                    else multipliers[batch_index, row, entry_channels[entry]]
                )
                out[batch_index, row, entry] = (
                    multiplier * system.table[batch_index, step_index[row], entry]
                )


@kernel
def _accumulate_table_gradient(
    system: System, entry_channels: Array, multipliers: Array, row_gradient: Array, out: Array
) -> None:
    for batch_index in range(len(out)):
        step_index = system.step_index[system.series_index[batch_index]]
        for row in range(row_gradient.shape[1]):
            for entry in range(len(entry_channels)):
                multiplier = (
                    1.0
                    if entry_channels[entry] < 0
                    else multipliers[batch_index, row, entry_channels[entry]]
                )
                out[batch_index, step_index[row], entry] += (
                    multiplier * row_gradient[batch_index, row, entry]
                )


def _broadcast_to_batch(system: System, multipliers: Array) -> Array:
    batch_size = len(system.series_index)
    if len(multipliers) < batch_size:
        return multipliers.repeat(batch_size, axis=0)
    return np.ascontiguousarray(multipliers)


def scale_system_noise(system: System, channels: NoiseChannels, multipliers: Array) -> System:
    """Return ``system`` with one transition per row, its noise scaled by ``multipliers``."""
    series_count, row_count = system.step_index.shape
    table = np.empty((len(system.series_index), row_count, len(channels.entry_channels)))
    _expand_table(system, channels.entry_channels, _broadcast_to_batch(system, multipliers), table)
    return system._replace(
        table=table, step_index=np.arange(row_count)[None].repeat(series_count, 0)
    )


class ScaledAssembly(NamedTuple):
    """A `DifferentiableSystem` whose noise is that of ``unscaled`` times ``multipliers``."""

    system: System
    unscaled: DifferentiableSystem
    channels: NoiseChannels
    multipliers: Array

    def compute_gradient(self, gradient: System) -> Array:
        system = self.unscaled.system
        table = np.zeros(system.table.shape)
        multipliers = _broadcast_to_batch(system, self.multipliers)
        _accumulate_table_gradient(
            system, self.channels.entry_channels, multipliers, gradient.table, table
        )
        return self.unscaled.compute_gradient(gradient._replace(table=table))
