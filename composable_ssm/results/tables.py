"""Conversion of predictive statistics to DataFrames."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from .._types import Array
from ..model.base import Model
from ..model.leaf import Leaf

type Quantiles = float | Sequence[float] | Array | None

type Levels = float | Sequence[float]
STATISTICS = pd.Index(["mean", "median", "sd", "lower", "upper"])


class QuantileLevels(list[float]):
    """The probabilities of the requested quantiles, with the prediction table's column names."""

    columns: pd.Index


def build_quantile_levels(level: Levels, quantiles: Quantiles = None) -> QuantileLevels:
    """Return the probabilities of the median, each interval's bounds and ``quantiles``."""
    levels = np.ravel(level).tolist()
    extra_quantiles = [] if quantiles is None else np.ravel(quantiles).tolist()
    for label, values in (("level", levels), ("each quantile", extra_quantiles)):
        for value in values:
            if not (isinstance(value, float) and 0 < value < 1):
                raise ValueError(f"{label} must be between 0 and 1, such as 0.9, not {value!r}.")
    quantile_levels = QuantileLevels(
        [
            0.5,
            *((1 + sign * coverage) / 2 for coverage in levels for sign in (-1, 1)),
            *extra_quantiles,
        ]
    )
    quantile_levels.columns = STATISTICS
    if np.ndim(level):
        bound_names = [
            f"{bound_name}_{100 * coverage:.10g}"
            for coverage in levels
            for bound_name in STATISTICS[3:]
        ]
        quantile_levels.columns = pd.Index([*STATISTICS[:3], *bound_names])
    if extra_quantiles:
        quantile_levels.columns = pd.Index(
            [*quantile_levels.columns, *(f"q{value:.10g}" for value in extra_quantiles)]
        )
    return quantile_levels


def build_prediction_table(
    statistics: Array, index: pd.Index, quantile_levels: QuantileLevels
) -> pd.DataFrame:
    """Return a DataFrame of the rows (mean, sd, *quantiles) of ``statistics``, reused in place."""
    statistics[[1, 2]] = statistics[[2, 1]]
    return pd.DataFrame(statistics.T, index, quantile_levels.columns, copy=False)


def build_readout_table(statistics: Array, index: pd.Index, names: Sequence[str]) -> pd.DataFrame:
    """Return ``statistics`` (readouts, statistics, rows) with (name, statistic) columns."""
    statistics[:, [1, 2]] = statistics[:, [2, 1]]
    codes = np.indices((len(names), len(STATISTICS))).reshape(2, -1)
    columns = pd.MultiIndex([names, STATISTICS], codes, verify_integrity=False)
    return pd.DataFrame(statistics.reshape(len(columns), len(index)).T, index, columns, copy=False)


def convert_to_data_units(
    contributions: Mapping[Hashable, pd.DataFrame], model: Model, output: int
) -> dict[Hashable, pd.DataFrame]:
    """Convert each component's signal contribution to its increment of the expected observation."""
    family = model.family.select_output(output)
    leaves: dict[Hashable, Leaf] = dict(zip(model.names, model.leaves, strict=True))

    def get_rank(name: Hashable) -> int:
        """Order the level first and covariates last, so that only they depend on ``X``."""
        if name not in leaves:
            return 0 if name == "baseline" else 2
        return 0 if leaves[name].carries_level else 1 + bool(leaves[name].covariates)

    names = sorted(contributions, key=get_rank)
    signal = np.zeros((len(contributions[names[0]]), 1))
    expected_value = np.zeros_like(signal)
    frames = {}
    for name in names:
        contribution = contributions[name]
        increment = pd.DataFrame(
            family.mean(signal + contribution.to_numpy()) - expected_value, *contribution.axes
        )
        width = (contribution["upper"] - contribution["lower"]).clip(lower=1e-300)
        frames[name] = increment.assign(
            sd=contribution["sd"] * (increment["upper"] - increment["lower"]) / width
        )
        signal = signal + contribution[["mean"]].to_numpy()
        expected_value = expected_value + increment[["mean"]].to_numpy()
    return {name: frames[name] for name in contributions}
