"""Tables with rows for each series of a panel."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from ..data.keys import split_inputs_by_key
from ..data.observation_inputs import Inputs, normalize_inputs
from ..inference.predictive.mixture import PredictiveMixture
from ..inference.predictive.summary import summarize_mixtures
from ..model.base import Model
from ..model.parameter_values import is_sequence
from ..panel.fitted.effect_names import get_effect_names
from ..panel.fitted.panel import PanelPosterior
from ..panel.fitted.panel_core import PanelCore
from .effects import convert_effects
from .result import create_series_view
from .tables import build_prediction_table, build_quantile_levels


@show_elapsed_time("Computing each series")
def stack_series_results(core: PanelCore, method: str, *args: Any, **options: Any) -> Any:
    """Call ``method`` on each fitted series' result, and concatenate the tables by key."""
    # Rows before a group's first observation raise only if they are queried.
    series = core.series
    with suppress(ValueError):
        series = core.prepare_series([series_core.data.rows for series_core in series])
    keys = core.best.keys[core.metadata.fitted_indices]
    inputs = {name: options.pop(name) for name in Inputs.__annotations__ if name in options}
    inputs_by_series = split_inputs_by_key(normalize_inputs(inputs), keys, core.metadata.time_name)
    tables = [
        getattr(create_series_view(series_core), method)(*args, **options, **series_inputs)
        for series_core, series_inputs in zip(series, inputs_by_series, strict=True)
    ]
    return pd.concat(tables, keys=keys, names=list(keys.names))


def build_parameter_table(candidate: PanelPosterior) -> pd.DataFrame:
    """Return a row for each fitted series, and a column for each parameter."""

    def flatten_parameters(model: Model) -> dict[str, float]:
        columns: dict[str, float] = {}
        for name, value in model.parameters.items():
            columns |= (
                {f"{name}[{i}]": item for i, item in enumerate(value)}
                if is_sequence(value)
                else {name: value}
            )
        return columns

    return pd.DataFrame(
        [flatten_parameters(series.model) for series in candidate.series.values()],
        candidate.keys[candidate.fitted_indices],
        dtype=float,
    )


def build_loading_table(candidate: PanelPosterior) -> pd.DataFrame:
    """Return a row for each fitted series, and a column for each shared factor."""
    factors = (
        candidate.factor_posteriors[0].factor_system.factors if candidate.factor_posteriors else ()
    )
    return pd.DataFrame(
        {factor.name: factor.get_loadings().sum(axis=1) for factor in factors},
        candidate.keys[candidate.fitted_indices],
    )


def build_mean_effect_table(core: PanelCore, level: float) -> pd.DataFrame:
    """Return the mean of each regression effect over the series, with an interval for it."""
    series = core.best.series.values()
    effects = get_effect_names(next(iter(series)).model)
    mean_effects = core.best.mean_effects
    if is_pooled := effects.keys() <= mean_effects.keys():
        mean, sd = np.reshape([mean_effects[state] for state in effects], (-1, 2)).T
    else:  # without pooling, each series is one estimate of the mean
        stacked = stack_series_results(core, "coefficients")
        means, sds = (stacked[name].to_numpy().reshape(-1, len(effects)) for name in ("mean", "sd"))
        mean = means.mean(axis=0)
        sd = np.sqrt(np.maximum(means.var(axis=0), (sds**2).mean(axis=0)) / len(means))
    quantile_levels = build_quantile_levels(level)
    statistics = summarize_mixtures(
        [PredictiveMixture.from_moments(mean, sd**2)], "signal", quantile_levels
    )
    frame = build_prediction_table(statistics, pd.Index(list(effects.values())), quantile_levels)
    if not is_pooled:
        return frame
    converted = [convert_effects(frame, posterior.model, posterior.data) for posterior in series]
    return pd.DataFrame(np.mean(converted, axis=0), frame.index, frame.columns)
