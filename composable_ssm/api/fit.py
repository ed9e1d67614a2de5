"""The `fit` function."""

from functools import partial
from typing import Any, Unpack, overload

from .._progress import show_elapsed_time
from .._random import Seed, normalize_seed
from ..data.dataset import require_model
from ..data.observation_inputs import Inputs
from ..data.panel import Panel
from ..data.periods import Aggregate
from ..estimation.search import Estimator
from ..inference.options import Method
from ..model.base import Model
from ..model.optional import split_optional
from ..panel.options import Pool
from ..results.fit import Fit
from ..results.panel import PanelResult
from .averaging import fit_ensemble, read_candidates
from .optional_covariates import attach_fallback
from .pipeline import build_fit_result, build_fit_settings


@overload
def fit(  # type: ignore[overload-overlap]
    model: Model,
    y: Panel,
    estimator: Estimator = ...,
    method: Method | None = ...,
    *,
    pool: Pool = ...,
    executor: Any = ...,
    progress: bool = ...,
    seed: Seed = ...,
    **inputs: Unpack[Inputs],
) -> PanelResult: ...
@overload
def fit(
    model: Model,
    y: object,
    estimator: Estimator = ...,
    method: Method | None = ...,
    *,
    t: Any = ...,
    window: Any = ...,
    aggregate: Aggregate | None = ...,
    progress: bool = ...,
    seed: Seed = ...,
    **inputs: Unpack[Inputs],
) -> Fit: ...
def fit(
    model: Model,
    y: object,
    estimator: Estimator = "map",
    method: Method | None = None,
    *,
    t: Any = None,
    window: Any = None,
    aggregate: Aggregate | None = None,
    pool: Pool = "partial",
    executor: Any = None,
    progress: bool = True,
    seed: Seed = 0,
    **inputs: Unpack[Inputs],
) -> Fit | PanelResult:
    """Estimate the model's free parameters, and condition it on the data.

    No starting values, priors or scaling are needed. If any parameter is free and no leaf can
    represent the level of the data, a `Constant` is appended. Alternatives are each fitted, and
    weighted by how well they forecast the data's later observations.

    Parameters
    ----------
    model : Model
    y : Series, table, array or Panel
        Observations indexed by time, in any order, with ties and NaN. For `Events`, the event
        times.
    estimator : {"map", "mle", "em", "whittle"}
        The posterior mode on the unconstrained scale, or the maximum likelihood estimate. ``"em"``
        finds the latter by EM, for a `LinearRecurrence` on regular times whose matrices are each
        entirely free or fixed. For other Gaussian models ``"mle"`` runs instead, as
        ``fit.estimator`` reports. ``"whittle"`` approximates ``"map"`` from the periodogram, which
        is much faster with many states. It needs Gaussian observations on a mostly complete grid.
        Large alternatives use it automatically.
    method : Method, optional
        By default the best valid one. `Particle` is used for the likelihood and the states; a noisy
        likelihood cannot be maximized, so the estimates come from the default method.
    t : array-like, optional
        The times, if ``y`` is an array; or the name of the time column, if it is a table.
    window : (start, end), optional
        For `Events`, the period over which events were recorded.
    aggregate : {"sum", "mean"}, optional
        Each observation is the signal's integral (in days, with datetimes) or mean over its
        interval. ``y`` then has a PeriodIndex or an IntervalIndex, and the family must be
        `Gaussian`.
    pool : {"partial", "none", "complete"}
        For a panel. Partial pooling estimates population distributions for the parameters, seasonal
        patterns and regression effects. Complete pooling gives every series the same parameters.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        For a panel; by default, threads on this machine's cores. Results do not depend on it. While
        a Dask client stays open, the result's predictions run on its workers too.
    progress : bool
        Whether a run of over two seconds shows its progress, on a terminal or in a notebook.
    seed : int, optional
    **inputs
        ``X=``, ``exposure=`` and the other per-row inputs: see `Inputs`.

    Returns
    -------
    Fit or PanelResult
    """
    with show_elapsed_time("Fitting", enabled=progress):
        require_model(model)
        model, fallback_model = split_optional(model)
        candidates = read_candidates(model, y, t, {**inputs, "aggregate": aggregate}, window)
        options = estimator, method, pool, executor
        settings = build_fit_settings(
            candidates[0].dataset, *options, progress=progress, seed=normalize_seed(seed)
        )
        result = fit_ensemble(candidates, settings, build_fit_result)
        estimate = partial(
            fit,
            estimator=estimator,
            method=method,
            t=t,
            window=window,
            aggregate=aggregate,
            pool=pool,
            progress=False,
            seed=result.seed,
        )
        return attach_fallback(result, estimate, fallback_model, y, inputs)
