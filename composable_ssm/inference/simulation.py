"""Simulation of a full series from a model."""

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints, repeat_for_outputs
from .bound_model import BoundModel
from .switching.modes import bind_jump_leaves
from .system.noise_multipliers import NoiseMultipliers


def _draw_noise_multipliers(
    bound: BoundModel, rows: TimePoints, rng: np.random.Generator
) -> tuple[BoundModel, Array]:
    """Return the model with sampled jumps and volatility, and sampled spikes (rows, leaves)."""
    channels = bound.layout.channels
    leaves = bind_jump_leaves(bound.layout, bound.values)
    time_steps = np.diff(rows.timestamps, prepend=rows.timestamps[0]) / rows.unit
    jumps, spikes = np.zeros((2, len(time_steps), len(leaves)))
    for index, leaf in enumerate(leaves):
        jumps[:, index] = rng.poisson(leaf.rate * time_steps)
        spikes[:, index] = rng.normal(
            0.0, leaf.size * (rng.random(len(time_steps)) < leaf.spike_probability)
        )
    log_factors = np.zeros((len(time_steps), 0))
    if bound.volatility is not None:
        contributions = bound.volatility.draw_components(
            repeat_for_outputs(rows, len(channels.volatility_terms)), 1, rng
        )
        log_factors = contributions.sum(axis=(1, 2)).reshape(len(time_steps), -1)
    noise_multipliers = NoiseMultipliers.from_rows(
        rows.timestamps, jumps[None], 0 * jumps[None], log_factors[None]
    )
    return bound.with_noise_multipliers(noise_multipliers), spikes


def simulate_rows(
    bound: BoundModel, rows: TimePoints, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return simulated observations and each leaf's signal contribution, at sorted ``rows``."""
    outputs = np.zeros(len(rows.timestamps), np.intp) if rows.output is None else rows.output
    spike_offsets = np.zeros(len(outputs))
    layout = bound.layout
    if bound.model.has_noise_multipliers:
        bound, spikes = _draw_noise_multipliers(bound, rows, rng)
        states = [term.start for term in layout.channels.jump_terms]
        gates = 1.0 if layout.output_masks is None else layout.output_masks[outputs][:, states]
        spike_offsets = (gates * spikes).sum(axis=1)
    contributions = bound.draw_components(rows, 1, rng)[..., 0]
    scale = bound.get_noise_scale(rows)
    y = np.empty(len(outputs))
    signal = (contributions.sum(axis=1) + spike_offsets)[:, None]
    for output in range(bound.model.output_count):
        is_output = outputs == output
        family = bound.get_output_family(np.zeros(1, np.intp), rows.take_rows(is_output), output)
        family = family if scale is None else family.scale_noise(scale.T[is_output])
        y[is_output] = family.sample(signal[is_output], rng)[:, 0]
    return y, contributions
