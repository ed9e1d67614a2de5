"""Components whose covariate effects are measured from typical values, by leaf or by column."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import pandas as pd
from scipy import special

from .._types import Array
from ..data.series import SeriesData
from ..data.time_points import TimePoints
from ..inference.predictive.predictor import Predictor
from ..model.base import Model
from ..model.components.basis import Basis
from ..model.components.regression import Seasonal
from ..model.features import get_source_column
from .scenarios import compute_typical_covariates, draw_signal_differences, replace_covariates
from .tables import STATISTICS

# With this many draws, an effect's sd is accurate to 5%.
_DRAW_COUNT = 200
# The rows that are drawn at once, which take 13 MB.
_CHUNK_ROWS = 4000


def center_components(
    summarize: Callable[[TimePoints], pd.DataFrame],
    predictor: Predictor,
    model: Model,
    data: SeriesData,
    rows: TimePoints,
    level: float,
    rng: np.random.Generator,
    output: int,
    *,
    by_covariate: bool,
) -> dict[Hashable, pd.DataFrame]:
    """Return each component's table on the signal's scale. Their means add up to the signal.

    ``summarize`` gives the leaves' contributions at some rows. The effect of typical covariates is
    moved to the level, so that no component depends on a column's units or origin.
    """
    contributions = summarize(rows)
    frames: dict[Hashable, pd.DataFrame] = {name: contributions[name] for name in model.names}
    leaves = dict(zip(model.names, model.leaves, strict=True))
    # A seasonal pattern averages zero whatever multiplies it, so it is not centered.
    effect_names = [
        name
        for name, leaf in leaves.items()
        if isinstance(leaf, Basis) and leaf.covariates and not isinstance(leaf, Seasonal)
    ]
    time_names = [name for name in leaves if name not in effect_names]
    if not effect_names or not (time_names or by_covariate):
        return frames
    covariates = dict.fromkeys(item for name in effect_names for item in leaves[name].covariates)
    typical_by_column = {
        column: compute_typical_covariates(model, data, column)
        for column in dict.fromkeys(map(get_source_column, covariates))
    }
    typical = {**values for values in typical_by_column.values()}
    z_score = special.ndtri((1 + level) / 2)

    def build_table(mean: Array, sd: Array) -> pd.DataFrame:
        statistics = [mean, mean, sd, mean - z_score * sd, mean + z_score * sd]
        return pd.DataFrame(np.column_stack(statistics), contributions.index, STATISTICS)

    def compute_sd(reference: Mapping[Hashable, Array]) -> Array:
        sds = np.empty(len(rows.timestamps))
        for start in range(0, len(sds), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            sds[chunk] = draw_signal_differences(
                predictor, data, rows.take_rows(chunk), reference, _DRAW_COUNT, rng, output
            ).std(axis=1)
        return sds

    def sum_effects(table: pd.DataFrame) -> Array:
        return np.sum([table[name]["mean"] for name in effect_names], axis=0)

    typical_rows = replace_covariates(rows, typical)
    at_typical = summarize(typical_rows)
    level_names = sorted(
        time_names,
        key=lambda name: (not leaves[name].carries_level, not leaves[name].can_absorb_level),
    )
    level_name = next(iter(level_names), "baseline")
    # The level and the typical effects are confounded. Their sum is the signal minus the other
    # leaves, whose errors are taken as independent.
    signal_sd = predictor.predict(typical_rows, "signal", [], None, output)[1]
    variance = signal_sd**2 + sum(at_typical[name]["sd"] ** 2 for name in level_names[1:])
    level_mean = frames[level_name]["mean"].to_numpy() if level_names else 0.0
    frames[level_name] = build_table(level_mean + sum_effects(at_typical), np.sqrt(variance))
    if not by_covariate:
        for name in effect_names:
            mean = (contributions[name]["mean"] - at_typical[name]["mean"]).to_numpy()
            reference = {covariate: typical[covariate] for covariate in leaves[name].covariates}
            frames[name] = build_table(mean, compute_sd(reference))
        return frames
    frames = {name: frame for name, frame in frames.items() if name not in effect_names}
    previous_total = sum_effects(at_typical)
    # Each column takes its actual values in turn, so that interactions are counted once.
    for column, reference in typical_by_column.items():
        typical = {name: value for name, value in typical.items() if name not in reference}
        total = sum_effects(summarize(replace_covariates(rows, typical)))
        label = f"X[{column!r}]" if column in frames else column
        frames[label] = build_table(total - previous_total, compute_sd(reference))
        previous_total = total
    return frames
