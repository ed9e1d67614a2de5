"""Assumed-density filtering: each observation updates the state by moment matching."""

from ..._compile import ZERO, kernel
from ..._types import Array
from ..system.arrays import System
from .filter_run import FilterRun, update_covariance
from .forward import filter_elements
from .linalg import add_scaled
from .tabulated import TabulatedObservations, integrate_observation


@kernel
def match_row_moments(
    system: System, run: FilterRun, observations: TabulatedObservations, start: int, out: Array
) -> None:
    """Filter ``observations`` from row ``start``. ``run`` must store gains, and its ``y`` be NaN.

    ``out`` (3, rows) receives each log predictive density, and its first and negated second
    derivatives with respect to the signal's mean.
    """
    for row_offset in range(observations.y.shape[1]):
        row = start + row_offset
        filter_elements(system, run, ZERO, len(run.y), row, row + 1)
        signal = run.signal[0, row]
        variance = max(run.variance[0, row], 0.0)
        log_density, derivative, precision = integrate_observation(
            observations, ZERO, row_offset, signal, variance, 1.0
        )
        out[0, row] = log_density
        out[1, row] = derivative
        out[2, row] = precision
        add_scaled(derivative, run.gains[0, row], run.mean[0])
        update_covariance(run.covariance[0], run.gains[0, row], precision, run.covariance[0])
