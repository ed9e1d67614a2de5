"""The `backtest` function: rolling-origin evaluation."""

from collections.abc import Callable, Container
from typing import Any, Unpack

import numpy as np
import pandas as pd

from .._progress import create_progress_bar, show_elapsed_time
from .._random import Seed, normalize_seed
from ..data.backtest_origins import ForecastWindow, build_forecast_windows
from ..data.dataset import Dataset
from ..data.grids import Horizon
from ..data.observation_inputs import Inputs
from ..data.periods import Aggregate
from ..data.series import SeriesData
from ..data.time_points import TimePoints
from ..estimation.search import Estimator
from ..inference.options import Method
from ..model.base import Model
from ..panel.fitted.series_core import SeriesCore
from ..panel.options import Pool
from ..results.backtest import Backtest, score_forecast, score_totals, score_zeros
from ..results.fit import Fit
from ..results.panel import PanelResult
from .averaging import fit_ensemble
from .backtest_data import BacktestData
from .optional_covariates import select_known_candidates
from .pipeline import build_fit_result, build_fit_settings


def backtest(
    model: Model | Callable[..., Model],
    y: Any,
    horizon: Horizon,
    origins: Any = 5,
    refit: bool = True,
    *,
    by: Any = None,
    level: float = 0.95,
    progress: bool = True,
    estimator: Estimator = "map",
    method: Method | None = None,
    t: Any = None,
    aggregate: Aggregate | None = None,
    pool: Pool = "partial",
    executor: Any = None,
    seed: Seed = 0,
    **inputs: Unpack[Inputs],
) -> Backtest:
    """Forecast from several past origins, and score each forecast against what came.

    Nothing after an origin reaches its forecast: estimates, default priors, initial values, the
    alternatives that can give the data and the meaning of a panel's absent rows all come from the
    observations up to it. Covariates are taken as known, except optional ones that neither ``X=``
    nor a panel's ``covariates=`` names.

    Parameters
    ----------
    model : Model or callable
        A function such as `suggest` is given the Series or Panel up to each origin, and any
        ``X=`` and the like, so that the choice of model is tested too.
    y, estimator, method, t, aggregate, pool, executor, seed, **inputs
        As for `fit`.
    horizon : int, duration or float
        As for `Fit.forecast`. The observations that fall within it are scored.
    origins : int or times
        A count puts the windows one after another at the end of the data, or overlaps them if they
        would leave less than a third to fit on. Every origin has observations to score.
    refit : bool
        If false, parameters are estimated once, at the first origin, and kept as `update` does.
    by : list of keys, or a list of such lists, optional
        For a panel, score these totals, beside a seasonal naive forecast of each.
    level : float
        Of the intervals.
    progress : bool
        Whether a run of over two seconds shows its progress, on a terminal or in a notebook.

    Returns
    -------
    Backtest
        A DataFrame with a row for each origin, any keys, and time; ``scores()`` sums it up.
    """
    if isinstance(model, Model):
        if model.members[0].family.derived_inputs:
            raise ValueError(
                "backtest scores observations. Count the events in bins, and use Poisson()."
            )
    elif aggregate is not None:
        raise TypeError("With aggregate=, give backtest a model, not a function that chooses one.")
    source = BacktestData(y, t, inputs, aggregate)
    if isinstance(model, Model):
        model = select_known_candidates(model, source.y, inputs)
    input_model, full_dataset = source.read_actuals(model if isinstance(model, Model) else None)
    actuals = full_dataset
    if by is not None and full_dataset.panel is None:
        raise ValueError("by= is for a cs.Panel of many series. Leave it out for one series.")
    options = estimator, method, pool, executor
    settings = build_fit_settings(full_dataset, *options, progress=False, seed=normalize_seed(seed))
    settings = settings._replace(cold_start=False)  # a key with no observations cannot be scored
    data = full_dataset.longest_series
    frames = dict[Any, pd.DataFrame]()
    fit = None
    forecast_windows = build_forecast_windows(
        full_dataset.times, data.clock, data.frequency, horizon, origins
    )
    with (
        show_elapsed_time("Backtesting", enabled=progress),
        create_progress_bar(len(forecast_windows), "Origins", enabled=progress) as bar,
    ):
        for window in forecast_windows:
            if fit is None or refit:
                selected_model: Any = model
                if not isinstance(model, Model):
                    selected_model = source.choose_model(model, input_model, full_dataset, window)
                    actuals = source.read_actuals(selected_model)[1]
                fit = fit_ensemble(
                    source.read_training(selected_model, actuals, window),
                    settings,
                    build_fit_result,
                )
                if isinstance(fit, Fit) and fit.model.input_columns:
                    fit = source.update_result(fit, actuals, window)
            else:
                fit = source.update_result(fit, actuals, window)
            if by is None:
                frames[window.origin] = _score_window(fit, actuals, window, level)
            else:
                frames[window.origin] = score_totals(fit.core, actuals, window, by, level)
            bar.update()
    return Backtest(pd.concat(frames, names=["origin"]))


def _select_window_rows(data: SeriesData, window: ForecastWindow) -> SeriesData:
    timestamps = data.rows.timestamps
    order = np.arange(len(data.y))[data.observed_order]
    return data.take_rows(
        order[(timestamps[order] > window.start) & (timestamps[order] <= window.end)]
    )


def _add_local_times(data: SeriesData) -> TimePoints:
    return data.rows._replace(local_times=data.clock.to_local_times(data.index))


def _score_window(
    fit: Fit | PanelResult, full_dataset: Dataset, window: ForecastWindow, level: float
) -> pd.DataFrame:
    """Score the observations in ``window``, indexed by any keys or outputs."""
    results: list[SeriesCore]
    ended: Container[int] = ()
    if isinstance(fit, PanelResult):
        keys = fit.keys[fit.core.metadata.fitted_indices]
        assert full_dataset.panel is not None
        # A series whose later rows are malformed has nothing to score.
        indices = full_dataset.panel.keys.get_indexer(keys).tolist()
        series = zip(indices, fit.core.series_data, strict=True)
        held_out_series = [
            _select_window_rows(full_dataset.series.get(index, past), window)
            for index, past in series
        ]
        ended = fit.core.best.policy.get_ends(fit.core.metadata.fitted_indices.tolist())
        results = fit.core.prepare_series([held_out.rows for held_out in held_out_series])
    else:
        held_out = _select_window_rows(full_dataset.single_series, window)
        keys = pd.Index(held_out.outputs, name="output")
        results = [fit.core.select_output(output) for output in range(len(keys))]
        held_out_series = [held_out.select_output(output) for output in range(len(keys))] or [
            held_out
        ]
        results = results or [fit.core]
    frames = []
    for index, (result, held_out) in enumerate(zip(results, held_out_series, strict=True)):
        arguments = held_out.index.rename("time"), _add_local_times(held_out), held_out.y, level
        frames.append(
            score_zeros(*arguments) if index in ended else score_forecast(result, *arguments)
        )
    return pd.concat(frames, keys=keys, names=list(keys.names)) if len(keys) else frames[0]
