"""Regression effects on a Box-Cox scale, converted to the units of the data."""

import numpy as np
import pandas as pd

from .._types import Array
from ..data.series import SeriesData
from ..model.base import Model
from ..model.components.regression import Regression
from ..model.families.power import Power


def convert_effects(effects: pd.DataFrame, model: Model, data: SeriesData) -> pd.DataFrame:
    """Return ``effects`` in units of y per unit of each column, if the family is `Power`.

    ``effects`` has a row of statistics for each effect, on the signal's scale. Other families'
    effects are returned unchanged.
    """
    family = model.family
    if not isinstance(family, Power) or model.output_count > 1 or effects.empty:
        return effects
    rows, y = data.observed
    regressors = {
        name: values
        for leaf in model.leaves
        if isinstance(leaf, Regression) and leaf.effects.keys() & set(effects.index)
        for name, values in zip(leaf.effects, leaf.build_regressors(rows.X), strict=True)
    }
    signal = family.estimate_initial_signal(y)
    converted = []
    for name, mean, median, sd, lower, upper in effects.itertuples():
        x = regressors[name]
        coefficients = np.array([mean, median, lower, upper, mean - sd, mean + sd])
        slopes = _compute_slopes(family, signal - mean * (x - x.mean()), x, coefficients)
        converted.append([*slopes[:2], (slopes[5] - slopes[4]) / 2, *slopes[2:4]])
    return pd.DataFrame(converted, effects.index, effects.columns)


def _compute_slopes(family: Power, baseline: Array, x: Array, coefficients: Array) -> Array:
    """Return the change in the mean of y per unit of ``x``, for each coefficient.

    ``baseline`` is each row's signal, noise included, with ``x`` at its mean. The change is taken
    between the means of ``x`` below and above its mean, which are 0 and 1 for an indicator.
    """
    centred = x - x.mean()
    ends = np.array([0.0, 1.0])
    if centred.min() < 0 < centred.max():
        ends = np.array([centred[centred <= 0].mean(), centred[centred > 0].mean()])
    signals = baseline + np.multiply.outer(ends, coefficients)[..., None]
    low, high = family.invert_transform(signals).mean(axis=-1)
    return (high - low) / (ends[1] - ends[0])
