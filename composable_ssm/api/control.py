"""The `control` function: finite-horizon optimal control of a fitted system."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from .. import _limits
from .._progress import show_elapsed_time
from .._types import Array
from ..data.queries import read_query
from ..inference.bound_model import BoundModel
from ..inference.control.plant import Plant, Tracking
from ..inference.control.regulator import Regulator
from ..model.distributions import compute_square_root
from ..model.record import validate_choice
from ..results.fit import Fit

# With bounds, the cost of each optimizer iteration is cubic in the number of decision variables.
_MAX_DECISION_VARIABLES = 2000


class Plan(NamedTuple):
    """The optimal inputs at each time, the predicted states and outputs, and the total cost."""

    inputs: pd.DataFrame
    states: pd.DataFrame
    outputs: pd.DataFrame
    cost: float


def _compute_cost_root(cost: Any, size: int, label: str) -> Array:
    """Return R with R'R equal to ``cost``, which is a scalar, a diagonal or a matrix."""
    matrix = np.asarray(cost, float)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{label} has shape {matrix.shape}, but must be a number, ({size},) or ({size}, "
            f"{size})."
        )
    matrix = matrix * np.eye(size) if matrix.ndim < 2 else (matrix + matrix.T) / 2
    if not np.linalg.eigvalsh(matrix)[0] >= -1e-12 * np.abs(matrix).max():
        raise ValueError(f"{label} must be positive semidefinite; it has a negative eigenvalue.")
    return compute_square_root(matrix).T


def _order_by_name(values: Any, names: Sequence[Hashable], fill_value: float, label: str) -> Array:
    """Return ``values`` in the order of ``names``, with ``fill_value`` for missing labels."""
    if isinstance(values, pd.DataFrame | Mapping) or (
        isinstance(values, pd.Series) and values.index.dtype.kind == "O"
    ):
        validate_choice(values.keys(), names, f"For {label} there is no")
        return np.stack(
            np.broadcast_arrays(
                *(np.asarray(values.get(name, fill_value), float) for name in names)
            ),
            axis=-1,
        )
    return np.asarray(values, float)


def _build_plant(fit: Fit, times: Any, X: Any) -> tuple[Plant, Any, pd.Index]:
    """Return a fit's dynamics over ``times``, its first system with inputs, and their index."""
    systems: list[Any] = [leaf.process for leaf in fit.model.leaves if leaf.held_inputs]
    if not systems or not isinstance(fit, Fit):
        raise ValueError(
            "control needs the Fit of a system with inputs, such as LinearSDE(input=B, ...)."
        )
    leaf = systems[0]
    covariates = ({} if X is None else dict(X.items())) | dict.fromkeys(leaf.inputs, 0.0)
    data = fit.core.data
    index, rows = read_query(fit.model, data.clock, times, {"X": covariates}, None, data.history)
    data_rows, y = fit.core.data.engine_data
    last_timestamp = data_rows.timestamps[-1]
    if (
        not len(index)
        or (np.diff(rows.timestamps) <= 0).any()
        or rows.timestamps[0] < last_timestamp
    ):
        raise ValueError(
            "times must be strictly increasing, and none may precede the last time in the data."
        )
    variable_count = len(index) * len(leaf.inputs)
    _limits.enforce_limit(
        variable_count, _MAX_DECISION_VARIABLES, "inputs to choose", "Plan over fewer times."
    )
    bound = BoundModel.from_model(fit.model)
    state = (
        fit.core.best.create_filter(bound)
        .filter_rows(data_rows, y)[1]
        .get_state_moments()
        .mean[:, 0]
    )
    return Plant(bound, rows, last_timestamp, state, leaf.inputs), leaf, index


@show_elapsed_time("Planning")
def control(
    fit: Fit,
    target: Any,
    times: Any,
    *,
    on: Literal["output", "state"] = "output",
    cost: Any = 1.0,
    input_cost: Any = 1e-3,
    final_cost: Any = None,
    bounds: Any = (-np.inf, np.inf),
    X: Any = None,
) -> Plan:
    """Find the inputs that steer a system from its estimated state toward a target.

    This minimises the sum over ``times`` of (v - target)' cost (v - target) + u' input_cost u,
    where v is the output or state of ``fit.model`` without noise, and each u is held until the next
    time. The system may be unstable. Nonlinear systems are linearised again at each step of the
    search, which finds a local optimum.

    Parameters
    ----------
    fit : Fit
        The fit of a model that contains a general system with inputs.
    target : array-like
        One value or vector, or a row for each time. NaN leaves that entry free. Labels, as in
        a dict or DataFrame, are matched to the outputs' or states' names.
    times : array-like
        Increasing, and not before the last observation. The last input in the data applies until
        ``times[0]``.
    on : {"output", "state"}
        Outputs are on the scale of the signal, and states are the system's own.
    cost, input_cost, final_cost : number, diagonal or matrix
        ``final_cost`` replaces ``cost`` at the last time.
    bounds : (lower, upper) or mapping
        Limits on the inputs. Each is a number, or a sequence or mapping with one value per input.
        A mapping from input names to (lower, upper) pairs also works.
    X : optional
        Any other covariates, at ``times``.
    """
    validate_choice([on], ("output", "state"), "Control cannot act on")
    plant, leaf, index = _build_plant(fit, times, X)
    state_names = list(leaf.state_names[: leaf.states])
    output_names = list(fit.core.data.outputs) or [fit.core.data.name or "y"]
    names = state_names if on == "state" else output_names
    time_count = len(index)
    input_count = len(leaf.inputs)
    target_count = len(names)
    target_values = _order_by_name(target, names, np.nan, "target")
    if isinstance(bounds, Mapping):
        if not all(np.shape(pair) == (2,) for pair in bounds.values()):
            raise ValueError("bounds by name takes (lower, upper) for each, as in {'u': (-1, 1)}.")
        bounds = tuple({name: pair[end] for name, pair in bounds.items()} for end in (0, 1))
    if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
        raise ValueError(f"bounds must be (lower, upper), or a mapping of them, not {bounds!r}.")
    input_bounds = [
        np.nan_to_num(
            _order_by_name(end, leaf.inputs, fill_value, "bounds"),
            nan=fill_value,
            posinf=np.inf,
            neginf=-np.inf,
        )
        for end, fill_value in zip(bounds, (-np.inf, np.inf), strict=True)
    ]
    try:
        target_values = np.broadcast_to(
            target_values[:, None] if target_count == 1 == target_values.ndim else target_values,
            (time_count, target_count),
        )
        low, high = (np.broadcast_to(end, (time_count, input_count)) for end in input_bounds)
    except ValueError:
        raise ValueError(
            f"target must be a number, ({target_count},) or ({time_count}, {target_count}), and "
            f"each bound a number or ({input_count},)."
        ) from None
    if not (low < high).all():
        raise ValueError("Each lower bound must be below its upper one.")
    final_root = _compute_cost_root(
        cost if final_cost is None else final_cost, target_count, "final_cost"
    )
    cost_roots = np.array(
        [*[_compute_cost_root(cost, target_count, "cost")] * (time_count - 1), final_root]
    )
    input_root = _compute_cost_root(input_cost, input_count, "input_cost")

    start = BoundModel.from_model(fit.model).layout.terms[fit.model.leaves.index(leaf)].start
    state_indices = slice(start, start + leaf.states)
    tracking = Tracking(
        plant,
        cost_roots * ~np.isnan(target_values)[:, None],
        np.nan_to_num(target_values),
        state_indices if on == "state" else None,
    )
    trajectory = Regulator(tracking, input_root, low, high).optimise_trajectory()
    if not np.isfinite(trajectory.cost):
        raise ValueError(
            "The predicted states overflow under every input that was tried. Plan over fewer "
            "times, widen bounds=, or give an SDE a smaller max_step=."
        )
    outputs = [
        plant.compute_outputs(step, state) for step, state in enumerate(trajectory.states[1:])
    ]
    return Plan(
        pd.DataFrame(trajectory.inputs, index, list(leaf.inputs)),
        pd.DataFrame(trajectory.states[1:, state_indices], index, state_names),
        pd.DataFrame(outputs, index, output_names),
        trajectory.cost,
    )
