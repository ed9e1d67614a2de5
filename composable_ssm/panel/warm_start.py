"""Warm starts: `PanelEstimator` with the priors and initial values of an earlier fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..estimation.search import Estimator
from ..estimation.uncertainty import ParameterPoints
from ..inference.options import Method
from ..model.base import Model
from ..model.parameter_space import ParameterSpace
from .estimator import PanelEstimator
from .options import EstimatorOptions
from .pooling.short_series import find_short_series
from .problem import PanelProblem


class WarmStart(NamedTuple):
    """One series' priors and estimates, with all its rows."""

    specified_model: Model  # before defaults were filled in
    priors: Model
    model: Model
    points: ParameterPoints | None
    rows: TimePoints
    y: Array
    should_optimize: bool
    sites: tuple[Array, Array] | None = None


def build_estimator(series: Sequence[WarmStart], options: EstimatorOptions) -> PanelEstimator:
    """Return an estimator for ``series``. Their priors already hold any population's estimates."""
    priors = [state.priors for state in series]
    data = [(state.rows, state.y) for state in series]
    return PanelEstimator(PanelProblem(priors[0], data, options.method, priors), options)


def extract_vectors(series: Sequence[WarmStart]) -> Array:
    """Return the series' estimates as unconstrained vectors (series, coordinates)."""
    space = ParameterSpace(series[0].priors)
    return np.array([space.extract_vector(state.model) for state in series])


def optimize_series(
    series: Sequence[WarmStart],
    options: EstimatorOptions,
    *,
    is_pooled: bool,
    build_points: bool = True,
) -> list[WarmStart]:
    """Optimize the series that have ``should_optimize`` set and have free parameters."""
    # Only a population's priors constrain a short series enough to estimate its parameters.
    is_estimable = is_pooled | ~find_short_series(np.array([len(state.y) for state in series]))
    indices = [
        index
        for index, state in enumerate(series)
        if state.should_optimize and is_estimable[index] and len(ParameterSpace(state.priors))
    ]
    updated = list(series)
    if indices:
        selected = [series[index] for index in indices]
        estimator = build_estimator(selected, options)
        fits = estimator.fit_all_series(extract_vectors(selected))
        all_points = estimator.build_parameter_points() if build_points else [None] * len(fits)
        for index, fit, points in zip(indices, fits, all_points, strict=True):
            updated[index] = series[index]._replace(model=fit.model, points=points)
    return updated


def update_single_series(
    series: WarmStart, estimator: Estimator, method: Method | None
) -> WarmStart:
    """Return ``series`` with new estimates if it has ``should_optimize`` set."""
    options = EstimatorOptions(estimator, method, compute_sites=False)
    return optimize_series([series], options, is_pooled=False)[0]
