"""Subspace identification of a linear system from its inputs and outputs."""

import numpy as np

from ..._types import Array


def _solve_ridge(regressors: Array, targets: Array, lag_count: int) -> Array:
    """Ridge-regress ``targets`` on lagged, standardized signals, with prior sd 1 / ``lag_count``.

    Lags of a smooth signal are nearly collinear, so ordinary least squares would fit their noise.
    """
    residual_variance = np.mean(
        (targets - regressors @ np.linalg.lstsq(regressors, targets)[0]) ** 2
    )
    penalty = lag_count * np.sqrt(residual_variance) * np.eye(regressors.shape[1])
    padded_targets = np.pad(targets, ((0, len(penalty)), (0, 0)))
    return np.linalg.lstsq(np.vstack([regressors, penalty]), padded_targets)[0]


def identify_subspace_model(y: Array, u: Array, state_count: int) -> dict[str, Array] | None:
    """Fit a linear recurrence whose states are the best linear predictors of future outputs.

    ``y`` is (rows, outputs) and ``u`` is (rows, inputs), on a regular grid. The result has the
    matrices by name, and ``"states"``, which is NaN near both ends. It is None if there are too few
    rows.
    """
    row_count, output_count = y.shape
    input_count = u.shape[1]
    lag_count = min(
        max(8, 2 * -(-state_count // output_count)),
        row_count // (4 * (output_count + input_count) + 2),
    )
    if lag_count * output_count < state_count:
        return None
    scale = np.sqrt((y**2).mean(axis=0)) + 1e-300

    def build_hankel(values: Array, start: int) -> Array:
        return np.hstack(
            [
                values[start + lag : row_count - 2 * lag_count + 1 + start + lag]
                for lag in range(lag_count)
            ]
        )

    scaled_inputs = u / (np.sqrt((u**2).mean(axis=0)) + 1e-300)
    past = np.hstack([build_hankel(y / scale, 0), build_hankel(scaled_inputs, 0)])
    future = build_hankel(y / scale, lag_count)
    weights = _solve_ridge(
        np.hstack([past, build_hankel(scaled_inputs, lag_count)]), future, lag_count
    )[: past.shape[1]]
    x = np.linalg.svd(past @ weights, full_matrices=False)[0][:, :state_count] * len(past) ** 0.5
    regressors = np.hstack([x, u[lag_count : lag_count + len(x)]])
    dynamics = np.linalg.lstsq(regressors[:-1], x[1:])[0].T
    output = np.linalg.lstsq(regressors, y[lag_count : lag_count + len(x)])[0].T
    noise_covariance = np.atleast_2d(
        np.cov((x[1:] - regressors[:-1] @ dynamics.T).T)
    ) + 1e-6 * np.eye(state_count)
    return {
        "states": np.pad(
            x, ((lag_count, row_count - lag_count - len(x)), (0, 0)), constant_values=np.nan
        ),
        "transition": dynamics[:, :state_count],
        "input": dynamics[:, state_count:],
        "noise": np.linalg.cholesky(noise_covariance),
        "output": output[:, :state_count],
        "feedthrough": output[:, state_count:],
    }
