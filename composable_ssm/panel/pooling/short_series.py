"""Initial distributions for series that are too short to determine their own initial states.

A default initial sd is diffuse and follows the series' own scale. A few observations neither
measure that scale nor overcome it, so the forecast variance stays diffuse, and under a nonlinear
link it inflates the mean. A pooled sd has the opposite fault: estimated from a few long series, it
is near zero, as if every series had their pattern. So a short series takes its sds from the states
of some longer series, the references.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints
from ...estimation.batch import EstimationTask
from ...inference.bound_model import BoundModel
from ...inference.dispatch import select_engine
from ...model.base import Model
from ...model.components.basis import Basis
from ...model.components.regression import Seasonal
from ..problem import PanelProblem
from .population import SHORT_SERIES_LENGTH

# A short series' variance over the references' mean square. It allows for differences in amplitude,
# and is also the variance of the difference between two unrelated patterns.
_VARIANCE_MARGIN = 2.0
# Reference series that are filtered. More would barely change their root mean square.
_MAX_REFERENCE_COUNT = 12


class StateSpread(NamedTuple):
    """The sizes of the states that one sd parameter governs, each of shape (coefficients,)."""

    magnitude: Array  # the root mean square about the mean that the user specified, or zero
    deviation: Array  # the root mean square about the fitted mean, which may be the population's
    limit: Array  # the reference's own value of the parameter
    # "level" keeps its diffuse sd, since one observation fixes it. "diffuse" has a default sd that
    # must be narrowed, and "estimated" has one that is only ever widened.
    kind: Literal["level", "diffuse", "estimated"]


def find_short_series(row_counts: Array) -> Array:
    """Return a mask of the series with few rows, and at most half as many as the longest."""
    return (row_counts < SHORT_SERIES_LENGTH) & (2 * row_counts <= row_counts.max())


def select_reference_series(row_counts: Array, is_varying: Array) -> Array:
    """Return the indices of a few series that are not short. Constant ones are a last resort."""
    is_long = ~find_short_series(row_counts)
    indices = np.flatnonzero(is_long & is_varying if (is_long & is_varying).any() else is_long)
    return indices[:: -(-len(indices) // _MAX_REFERENCE_COUNT)]


def measure_state_spreads(
    specified: Model, fitted: Model, rows: TimePoints, y: Array
) -> dict[str, StateSpread]:
    """Return the spread of a reference's filtered states, for each sd that ``specified`` omits."""
    bound = BoundModel.from_model(fitted)
    # The columns of shared factors may be absent. Zeros leave their signal to the states.
    rows = rows._replace(X=dict.fromkeys(fitted.columns_read, np.zeros(len(y))) | rows.X)
    engine = select_engine(None, fitted, censored="censored" in rows.observation_inputs)
    state = engine.create_base_filter(bound).filter_rows(rows, y)[1].get_state_moments()
    omitted = {name for name, (value, _) in specified._parameters.items() if value is None}
    spreads = {}
    for term in bound.layout.terms:
        values = term.leaf.values
        is_basis = isinstance(term.leaf, Basis)
        # A stationary coefficient starts from its stationary distribution.
        sd_field = "sd" if is_basis and "initial_sd" not in values else "initial_sd"
        for offset, field, mean_fields in [
            (0, sd_field, ("initial_mean", "mean")),
            (1, "initial_slope_sd", ("initial_slope",)),
        ]:
            name = f"{term.name}.{field}"
            if name not in omitted:
                continue
            limit = np.atleast_1d(values[field])
            if offset == 0 and not is_basis:
                spreads[name] = StateSpread(limit, limit, limit, "level")
                continue
            mean = next((values[key] for key in mean_fields if key in values), 0.0)
            is_specified = any(
                f"{term.name}.{key}" in specified._parameters.keys() - omitted
                for key in mean_fields
            )
            is_pooled = offset == 0 and not is_specified and np.any(mean)
            indices = np.arange(term.start + offset, term.stop, term.size)
            centers = np.broadcast_arrays(0.0 if is_pooled else mean, mean, indices)[:2]
            squares = (state.mean[indices, 0] - centers) ** 2 + state.covariance[indices, indices]
            if isinstance(term.leaf, Seasonal):  # the phase of each harmonic is unknown
                squares = squares.reshape(2, -1, 2).mean(axis=2).repeat(2, axis=1)
            if field == "sd" and limit.size == 1:
                weights = np.resize(np.square(term.leaf.compute_design_weights()), len(indices))
                squares = np.average(squares, axis=1, weights=weights, keepdims=True)
            magnitude, deviation = np.sqrt(squares)
            is_estimated = is_pooled or field == "sd"
            spreads[name] = StateSpread(
                magnitude, deviation, limit, "estimated" if is_estimated else "diffuse"
            )
    return spreads


def compute_short_series_sd(
    spreads: Sequence[StateSpread], size_ratios: Array, current: Array, long_count: int
) -> Array:
    """Return one sd parameter of a short series, whose value so far is ``current``.

    ``spreads`` are those of references among ``long_count`` long series, and ``size_ratios`` are
    the short series' size over each one's.
    """
    magnitude, deviation, limit = (
        np.array(
            [spread[field] * ratio for spread, ratio in zip(spreads, size_ratios, strict=True)]
        )
        for field in range(3)
    )
    if spreads[0].kind == "level":
        return np.sqrt(np.mean(limit**2, axis=0))
    unrelated = _VARIANCE_MARGIN * magnitude**2
    if spreads[0].kind == "diffuse":
        # A state that a reference never observed keeps its diffuse sd.
        return np.sqrt(np.mean(np.fmin(unrelated, limit**2), axis=0))
    # One series is no evidence that series share a pattern. The evidence grows with their pairs.
    weight = 1 / (1 + long_count * (long_count - 1))
    # The predictive variance of a new draw, when the mean is estimated from the same series.
    related = deviation**2 * (long_count + 1) / max(long_count - 1, 1)
    variance = weight * unrelated.mean(axis=0) + (1 - weight) * np.fmin(
        related.mean(axis=0), unrelated.mean(axis=0)
    )
    return np.fmax(np.sqrt(variance), current)


def pool_short_series(
    problem: PanelProblem, task: EstimationTask, models: Sequence[Model], sizes: Array
) -> EstimationTask | None:
    """Return ``task`` with the short series' sds from the references, or None if none changes.

    ``models`` are the series' estimates, and ``sizes`` their relative sizes.
    """
    is_short = find_short_series(problem.row_counts)
    indices = select_reference_series(problem.row_counts, problem.is_varying)
    references = [
        measure_state_spreads(problem.model, models[i], *problem.data[i]) for i in indices
    ]
    if not references[0]:
        return None
    coordinates = problem.batches[0].posterior.space.coordinates
    fixed = dict(task.fixed)
    prior = task.prior and (task.prior[0].copy(), task.prior[1])
    for name in references[0]:
        spreads = [reference[name] for reference in references]
        shape = len(spreads[0].magnitude)
        sds = np.array([np.broadcast_to(model._parameters[name][0], shape) for model in models])
        for index in np.flatnonzero(is_short):
            ratios = sizes[index] / sizes[indices]
            sds[index] = compute_short_series_sd(spreads, ratios, sds[index], (~is_short).sum())
        free = [i for i, item in enumerate(coordinates) if f"{item.owner}.{item.field}" == name]
        if not free:
            fixed[name] = sds
        elif prior:  # under complete pooling there is none, and all series have one value
            prior[0][np.ix_(is_short, free)] = np.log(sds[is_short])
    return task._replace(fixed=fixed, prior=prior)
