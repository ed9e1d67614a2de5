"""Series and their shared factors in one state vector: exact for any number of distinct times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints, concatenate_rows
from ...inference.system.layout import Layout
from ...model.base import Model
from ...model.families.gaussian import Gaussian
from ...model.leaf import Leaf
from ...model.tree import sum_leaves
from .system import FactorSystem

# Maximum state dimension for which the joint filter is fast.
MAX_JOINT_STATES = 120


class JointSystem(NamedTuple):
    """The joint model and its rows in time order. It has one output for each series."""

    model: Model
    layout: Layout
    rows: TimePoints
    targets: Array
    series_slices: list[slice]  # of each series' own states
    factor_masks: dict[tuple[int, int], Array]  # state masks, by (term index, factor index)


def count_joint_states(factor_system: FactorSystem, series_indices: Sequence[int]) -> int:
    """Return the state dimension of the series at ``series_indices`` and their factors."""
    state_count = len(series_indices) * Layout(factor_system.models[0]).state_count
    for term, loadings in zip(factor_system.factors, factor_system.loading_matrices, strict=True):
        factor_count = len(np.unique(loadings[series_indices].indices))
        state_count += factor_count * Layout(term.get_factor_model()).state_count
    return state_count


def build_joint_system(factor_system: FactorSystem, series_indices: Sequence[int]) -> JointSystem:
    """Return the joint system of the series at ``series_indices``, with a common start time.

    Shared leaves are named ``term<term index>:<factor index>:<leaf>``.
    """
    leaves: list[Leaf] = []
    columns: list[Array] = []  # each leaf's loading on each series
    factor_leaves: dict[tuple[int, int], slice] = {}

    def add_leaves(model: Model, prefix: str, loadings: Array) -> slice:
        start = len(leaves)
        for name, leaf in zip(model.names, model.leaves, strict=True):
            leaves.append(leaf._replace(name=f"{prefix}:{name}", family=None))
            columns.append(loadings)
        return slice(start, len(leaves))

    for output, series_index in enumerate(series_indices):
        add_leaves(
            factor_system.models[series_index].fill_initial_values(),
            str(output),
            np.arange(len(series_indices)) == output,
        )
    for term_index, term in enumerate(factor_system.factors):
        loadings = factor_system.loading_matrices[term_index][series_indices]
        for factor_index in np.unique(loadings.indices).tolist():
            factor_leaves[term_index, factor_index] = add_leaves(
                term.get_factor_model(),
                f"term{term_index}:{factor_index}",
                loadings[:, factor_index].toarray(),
            )
    model = sum_leaves(leaves).with_family(Gaussian(0.0))
    layout = Layout(model)
    layout.output_masks = np.transpose(columns) @ layout.leaf_masks
    series_rows = [
        factor_system.rows[series_index]._replace(
            observation_inputs={"noise_sd": np.sqrt(factor_system.noise[series_index])},
            output=np.full(len(factor_system.noise[series_index]), output),
        )
        for output, series_index in enumerate(series_indices)
    ]
    rows = concatenate_rows(series_rows)
    targets = np.concatenate(
        [factor_system.targets[series_index] for series_index in series_indices]
    )
    order = np.argsort(rows.timestamps, kind="stable")
    state_count = Layout(factor_system.models[0]).state_count
    series_slices = [
        slice(output * state_count, (output + 1) * state_count)
        for output in range(len(series_indices))
    ]
    factor_masks = {
        key: layout.leaf_masks[indices].sum(axis=0) for key, indices in factor_leaves.items()
    }
    return JointSystem(
        model, layout, rows.take_rows(order), targets[order], series_slices, factor_masks
    )
