"""Tables of changepoints (`Jumps`) and volatility multipliers (`Volatility`)."""

import numpy as np
import pandas as pd

from ..data.series import SeriesData
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import PredictiveMixture
from ..inference.predictive.summary import summarize_mixtures
from ..inference.switching.posterior import SwitchingPosterior
from ..model.components.volatility import Volatility
from ..model.families.gaussian import LogNormal
from ..panel.fitted.series_core import SeriesCore
from .tables import build_prediction_table, build_quantile_levels


def build_changepoint_table(
    posterior: SwitchingPosterior, data: SeriesData, min_probability: float
) -> pd.DataFrame:
    """Return a row for each jump with at least ``min_probability``, labeled with its times."""
    peaks = np.reshape(posterior.find_changepoints(min_probability), (-1, 6))
    peaks = peaks[np.argsort(peaks[:, 1], kind="stable")]
    leaf_indices, rows, first_rows, last_rows = peaks[:, [0, 1, 4, 5]].astype(int).T
    order = np.argsort(data.rows.timestamps, kind="stable")
    times = data.index[
        order[np.searchsorted(data.rows.timestamps[order], posterior.rows.timestamps)]
    ]
    frame = pd.DataFrame({"time": times[rows], "probability": peaks[:, 2], "size": peaks[:, 3]})
    frame = frame.assign(earliest=times[first_rows - 1], latest=times[last_rows])
    names = np.array([term.name for term in posterior.bound.layout.channels.jump_terms])
    return frame.assign(leaf=names[leaf_indices]) if len(names) > 1 else frame


def build_volatility_tables(
    core: SeriesCore,
    index: pd.Index,
    rows: TimePoints,
    level: float,
) -> dict[str, pd.DataFrame]:
    """Return each `Volatility` leaf's multiplier, from equally weighted posteriors of its log."""
    model = core.model
    quantile_levels = build_quantile_levels(level)
    posteriors = [
        posterior.log_volatility
        for posterior in core.best_predictor.posteriors
        if posterior.log_volatility
    ]
    names = [
        n for n, leaf in zip(model.names, model.leaves, strict=True) if isinstance(leaf, Volatility)
    ]
    tables = {}
    for output, name in enumerate(names):
        query = rows._replace(output=np.full(len(index), output))
        mixtures = [
            PredictiveMixture.from_marginals(
                posterior.compute_marginals(query, "signal"), LogNormal(0.0)
            )
            for posterior in posteriors
        ]
        mixtures = [
            mixture._replace(weights=mixture.weights / len(posteriors)) for mixture in mixtures
        ]
        tables[name] = build_prediction_table(
            summarize_mixtures(mixtures, "observation", quantile_levels), index, quantile_levels
        )
    return tables
