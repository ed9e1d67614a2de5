"""The branches of the Gaussian-sum filter in each row, from the `DiscreteLatent` leaves' modes."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..._types import Array
from ..kernels.gaussian_sum_arrays import BranchSpec
from ..system.arrays import System
from ..system.layout import Layout, ParameterValues
from . import gaussian_sum


def bind_jump_leaves(layout: Layout, values: ParameterValues) -> list[Any]:
    """Return each `Jumps` leaf, with parameter values of shape (batch, 1)."""
    return [
        term.leaf._replace_unchecked(
            {name: np.reshape(value, (-1, 1)) for name, value in values[term.name].items()}
        )
        for term in layout.channels.jump_terms
    ]


def _count_event_modes(layout: Layout) -> list[int]:
    """Return each `DiscreteLatent` leaf's number of modes, excluding mode 0."""
    leaves: list[Any] = [term.leaf for term in layout.channels.jump_terms]
    return [leaf.mode_count - 1 for leaf in leaves]


def count_branches(layout: Layout) -> int:
    """Return the number of branches. In each, at most one leaf is in a mode other than 0."""
    return 1 + sum(_count_event_modes(layout))


def get_branch_slices(layout: Layout) -> list[slice]:
    """Return, for each `DiscreteLatent` leaf, the branches of its modes 1, 2 and so on."""
    boundaries = accumulate(_count_event_modes(layout), initial=1)
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


class Branches(NamedTuple):
    """Arrays (batch, time steps, branches); ``jumps`` and ``spikes`` have a further leaf axis."""

    log_prior: Array
    jumps: Array  # expected count, given the branch
    spikes: Array

    @classmethod
    def from_time_steps(
        cls, layout: Layout, values: ParameterValues, time_steps: Array, *, merge_rare: bool = True
    ) -> Branches:
        """Return the branches for ``time_steps`` (batch, steps). At most one leaf acts per row."""
        leaves = bind_jump_leaves(layout, values)
        branch_slices = get_branch_slices(layout)
        shape = *time_steps.shape, count_branches(layout)
        branch_log_odds = np.zeros(shape)
        jumps, spikes = np.zeros((2, *shape, len(leaves)))
        for index, (leaf, branches) in enumerate(zip(leaves, branch_slices, strict=True)):
            log_prior = leaf.compute_log_transition(time_steps, merge_rare=merge_rare).squeeze(-2)
            branch_log_odds[..., branches] = log_prior[..., 1:] - log_prior[..., :1]
            effects = leaf.compute_mode_effects(time_steps)
            jumps[..., branches, index] = effects.jumps[..., 1:]
            spikes[..., branches, index] = effects.spikes[..., 1:]
        return cls(
            branch_log_odds - np.logaddexp.reduce(branch_log_odds, axis=-1, keepdims=True),
            jumps,
            spikes,
        )

    def get_path_events(
        self, batch_index: int | Array, steps: Array, paths: Array
    ) -> tuple[Array, Array]:
        """Return the jump and spike counts (paths, rows, leaves) along the branch ``paths``."""
        return self.jumps[batch_index, steps, paths], self.spikes[batch_index, steps, paths]


def build_branch_spec(
    layout: Layout, values: ParameterValues, system: System, branches: Branches | None
) -> BranchSpec:
    """Return the filter's `BranchSpec`. If ``branches`` is None, ``system`` includes the jumps."""
    channels = layout.channels
    branch_spec = gaussian_sum.make_default_branch_spec(system)
    scaled_by = np.ascontiguousarray(channels.volatility_masks[:, [*channels.block_channels, -1]])
    branch_spec = branch_spec._replace(scaled_by=scaled_by)
    if branches is None or not channels.jump_terms:
        return branch_spec
    jump_variances = np.hstack(
        [leaf.size**2 + 0 * system.mean[:, :1] for leaf in bind_jump_leaves(layout, values)]
    )
    event_channels = [*channels.jump_channels, *channels.spike_channels]
    level_states = [
        term.start
        for term in layout.terms
        if term.leaf.carries_level or term in channels.jump_terms
    ]
    branch_spec.level_mask[level_states] = 1.0
    return branch_spec._replace(
        log_prior=branches.log_prior,
        jump_variance=np.vecdot(branches.jumps, jump_variances[:, None, None]),
        spike_variance=np.vecdot(branches.spikes, jump_variances[:, None, None]),
        jump_state=np.array(
            [
                0,
                *np.repeat(
                    [term.start for term in channels.jump_terms], _count_event_modes(layout)
                ),
            ],
            np.intp,
        ),
        base_factors=np.where(np.isin(channels.block_channels, event_channels), 0.0, 1.0),
    )
