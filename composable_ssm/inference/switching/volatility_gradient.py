"""The Gaussian log-likelihood with `Volatility` integrated out, and its gradient."""

from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...model.families.base import Family
from ..approximate.tabulation import tabulate_observations
from ..kalman import kalman
from ..kernels.gaussian_sum import filter_gaussian_sum
from ..kernels.gaussian_sum_arrays import HYPOTHESIS_FIELD_COUNT, BranchSpec, GaussianSumState
from ..kernels.volatility_gradient import VolatilityAdjoints, accumulate_volatility_gradient
from ..system.arrays import System
from . import gaussian_sum

# The maximum number of floats of stored states. Longer series are refiltered from checkpoints.
_MAX_STORED_FLOATS = 2**21


class VolatilityLikelihood(NamedTuple):
    """Each batch element's log-likelihood, and its gradients in the shapes of the arguments."""

    value: Array
    system: System
    volatility: System
    noise: Array  # (batch, rows): with respect to the observation noise variance


def compute_likelihood(
    system: System, volatility: System, branch_spec: BranchSpec, family: Family, y: Array
) -> VolatilityLikelihood:
    """Filter ``y`` (batch, rows) and differentiate. ``branch_spec`` must have a single branch."""
    batch_size, row_count = y.shape
    leaf_count = len(branch_spec.scaled_by)
    state_counts = system.mean.shape[1], volatility.mean.shape[1]
    floats_per_row = batch_size * sum(count * (count + 1) for count in state_counts)
    segment_length = max(_MAX_STORED_FLOATS // floats_per_row, 1)
    starts = range(0, row_count, segment_length)
    scratch = gaussian_sum.allocate_workspace(system, volatility, branch_spec, 1)
    adjoints = VolatilityAdjoints(
        kalman.allocate_gradient(system),
        kalman.allocate_gradient(volatility),
        np.empty((0, 0)),
        np.zeros(HYPOTHESIS_FIELD_COUNT),
        np.zeros((leaf_count, 2)),
        np.zeros_like(scratch.leaf_gains),
        kalman.allocate_workspace(system),
        kalman.allocate_workspace(volatility),
    )
    value = np.zeros(batch_size)
    noise_gradient = np.empty(y.shape)

    def filter_segment(start: int, sum_state: GaussianSumState, *, differentiate: bool) -> None:
        rows = slice(start, start + segment_length)
        observations, log_jacobian = tabulate_observations(
            family.select_rows(y.shape, np.s_[:, rows]), np.ascontiguousarray(y[:, rows])
        )
        options = gaussian_sum.TraceOptions(moments=differentiate)
        trace = gaussian_sum.allocate_trace(observations.y.shape, branch_spec, sum_state, options)
        arguments = (
            system.take_rows(rows),
            volatility.take_rows(slice(rows.start * leaf_count, rows.stop * leaf_count)),
            branch_spec,
            observations,
            sum_state,
            trace,
            scratch,
        )
        filter_gaussian_sum(*arguments)
        if differentiate:
            value[:] += (trace.log_density + log_jacobian).sum(axis=1)
            segment_adjoints = adjoints._replace(noise=np.empty(observations.y.shape))
            accumulate_volatility_gradient(*arguments, segment_adjoints)
            noise_gradient[:, rows] = segment_adjoints.noise

    checkpoints = [gaussian_sum.make_initial_state(system, volatility, 1)]
    for start in starts[:-1]:
        checkpoints.append(GaussianSumState(*map(np.copy, checkpoints[-1])))
        filter_segment(start, checkpoints[-1], differentiate=False)
    for start in reversed(starts):
        filter_segment(start, checkpoints.pop(), differentiate=True)
    return VolatilityLikelihood(value, adjoints.system, adjoints.volatility, noise_gradient)
