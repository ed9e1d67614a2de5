"""The arrays of a Kalman filter run, and the steps that the filter kernels share."""

from typing import NamedTuple

from ..._compile import FALSE, helper, routine
from ..._jit.lanes import LANE_COUNT, load_lanes, store_lanes, sum_lanes, zero_lanes
from ..._types import Array
from ..system.arrays import System
from .blocks import apply_to_vector, has_multistate_blocks
from .padded import pad_product

# Workspace rows reserved for vectors. Four matrices and one gain per output follow them.
VECTOR_WORK_ROWS = 12
# Rows of the padded workspace. A matrix follows them: the covariance or, for the gradient, the
# information. The first three hold the transition's diagonal, and their padding is never written.
DECAY, NOISE_VARIANCE, OFFSET, DESIGN, MEAN, GAIN, PROPAGATED_GAIN, SCRATCH = range(8)
SCORE, PREVIOUS_SCORE, WEIGHTED_GAIN, DECAY_GRADIENT, PADDED_VECTOR_ROWS = range(8, 13)


class FilterRun(NamedTuple):
    """Inputs and outputs of the filter for consecutive batch elements, indexed by the first axis.

    ``gains``, ``means`` and ``covariances`` are filled only if their second axis is not empty.
    """

    batch_start: int  # index of the first element in the system's batch
    y: Array
    noise: Array
    mean: Array  # the current state, updated in place
    covariance: Array
    signal: Array  # one-step predicted mean
    variance: Array  # of the predicted signal, without observation noise
    gains: Array  # covariance of the predicted signal with the state
    means: Array  # the state before a segment of rows, then after each row
    covariances: Array
    work: Array  # scratch, shared by all batch elements
    padded_work: Array  # likewise, with rows of a multiple of `LANE_COUNT` entries

    @property
    def predictions(self) -> tuple[Array, Array]:
        """The one-step predicted mean and variance of the signal at each row."""
        return self.signal, self.variance


@helper
def predict_mean(system: System, batch_index: int, row: int, padded_work: Array) -> float:
    """Predict the mean at ``row``, with the diagonal in ``padded_work``; return the signal."""
    series_index = system.series_index[batch_index]
    design = padded_work[DESIGN]
    mean = padded_work[MEAN]
    step = system.step_index[series_index, row]
    pad_product(
        system.design[series_index, row], system.loading[batch_index, system.output[row]], design
    )
    if step >= 0 and has_multistate_blocks(system.blocks, system.mean.shape[1]):
        transition = system.table[batch_index, step]
        apply_to_vector(system.blocks, transition, FALSE, mean, padded_work[SCRATCH])
    for i in range(len(system.input_states)):
        mean[system.input_states[i]] = system.inputs[series_index, row, i]
    signal = zero_lanes()
    for j in range(0, len(mean), LANE_COUNT):
        predicted = load_lanes(padded_work, (DECAY, j)) * load_lanes(mean, j)
        predicted += load_lanes(padded_work, (OFFSET, j))
        store_lanes(mean, j, predicted)
        signal += load_lanes(design, j) * predicted
    return sum_lanes(signal)


@routine
def update_covariance(covariance: Array, gain: Array, precision: float, out: Array) -> None:
    """Set ``out`` to ``covariance - precision * outer(gain, gain)``: the measurement update."""
    for i in range(len(gain)):
        weight = gain[i] * precision
        for j in range(len(gain)):
            out[i, j] = covariance[i, j] - weight * gain[j]
