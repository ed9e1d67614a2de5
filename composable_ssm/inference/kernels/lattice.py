"""Backward passes over the Gaussian-sum filter's lattice of hypothesis-to-component merges."""

from ..._compile import kernel
from ..._types import Array
from .linalg import copy_vector, fill_zeros


@kernel
def smooth_branch_probabilities(
    assignments: Array, weight_fractions: Array, weights: Array, previous_weights: Array, out: Array
) -> None:
    """Add each branch's smoothed probability to ``out``, given the final ``weights``."""
    branch_count = out.shape[1]
    for row in range(len(assignments) - 1, -1, -1):
        fill_zeros(previous_weights)
        for hypothesis in range(assignments.shape[1]):
            if assignments[row, hypothesis] >= 0:
                probability = (
                    weights[assignments[row, hypothesis]] * weight_fractions[row, hypothesis]
                )
                out[row, hypothesis % branch_count] += probability
                previous_weights[hypothesis // branch_count] += probability
        copy_vector(previous_weights, weights)


@kernel
def trace_branches(
    assignments: Array,
    weight_fractions: Array,
    branch_count: int,
    final_components: Array,
    uniforms: Array,
    out: Array,
) -> None:
    """Sample a branch path backward from each of ``final_components`` into ``out`` (paths, rows).

    If ``uniforms`` is empty, follow the highest-weight hypothesis at each row.
    """
    for path in range(len(out)):
        component = final_components[path]
        for row in range(len(assignments) - 1, -1, -1):
            chosen = 0
            max_fraction = 0.0
            remaining = uniforms[path, row] if len(uniforms) else 0.0
            for hypothesis in range(assignments.shape[1]):
                if assignments[row, hypothesis] == component and remaining >= 0.0:
                    if len(uniforms):
                        chosen = hypothesis
                        remaining = remaining - weight_fractions[row, hypothesis]
                    elif weight_fractions[row, hypothesis] > max_fraction:
                        chosen = hypothesis
                        max_fraction = weight_fractions[row, hypothesis]
            component = chosen // branch_count
            out[path, row] = chosen % branch_count
