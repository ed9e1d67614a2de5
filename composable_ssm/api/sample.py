"""The `sample` function."""

from functools import partial
from typing import Any, Unpack, overload

from .. import _limits
from .._limits import validate_integer
from .._progress import show_elapsed_time
from .._random import Seed, normalize_seed
from ..data.dataset import require_model
from ..data.observation_inputs import Inputs
from ..data.panel import Panel
from ..data.periods import Aggregate
from ..estimation.mcmc.batch_sampling import SamplerOptions
from ..inference.options import Method
from ..model.base import Model
from ..model.optional import split_optional
from ..panel.options import Pool
from ..results.panel import PanelResult
from ..results.posterior import Posterior
from .averaging import fit_ensemble, read_candidates
from .optional_covariates import attach_fallback
from .pipeline import build_fit_settings, build_sample_result


@overload
def sample(  # type: ignore[overload-overlap]
    model: Model,
    y: Panel,
    draws: int = ...,
    chains: int = ...,
    method: Method | None = ...,
    *,
    pool: Pool = ...,
    executor: Any = ...,
    seed: Seed = ...,
    workers: int | None = ...,
    progress: bool = ...,
    **inputs: Unpack[Inputs],
) -> PanelResult: ...
@overload
def sample(
    model: Model,
    y: object,
    draws: int = ...,
    chains: int = ...,
    method: Method | None = ...,
    *,
    t: Any = ...,
    window: Any = ...,
    aggregate: Aggregate | None = ...,
    seed: Seed = ...,
    workers: int | None = ...,
    progress: bool = ...,
    **inputs: Unpack[Inputs],
) -> Posterior: ...
def sample(
    model: Model,
    y: object,
    draws: int = 1000,
    chains: int = 4,
    method: Method | None = None,
    *,
    t: Any = None,
    window: Any = None,
    aggregate: Aggregate | None = None,
    pool: Pool = "partial",
    executor: Any = None,
    seed: Seed = None,
    workers: int | None = None,
    progress: bool = True,
    **inputs: Unpack[Inputs],
) -> Posterior | PanelResult:
    """Draw from p(parameters | y), with the states integrated out. No tuning is needed.

    Ctrl-C after warm-up returns the draws so far.

    Parameters
    ----------
    model, y, t, window, aggregate, pool, executor, **inputs
        As for `fit`. On a panel, the population distributions are fixed at their estimates.
    draws : int
        The number of draws per chain, after warm-up.
    chains : int
    method : Method, optional
        The default is exact: the Kalman filter, or for other families particle marginal
        Metropolis-Hastings with guided particles, whose number is set by a pilot run. `Particle`
        overrides those choices, and `Laplace` is faster but approximate.
    seed : int, optional
    workers : int, optional
        The number of threads; by default one per core. The draws do not depend on it.
    progress : bool
        Whether a run of over two seconds shows its progress, on a terminal or in a notebook.

    Returns
    -------
    Posterior or PanelResult
    """
    with show_elapsed_time("Sampling", enabled=progress):
        draws = validate_integer(draws, "draws")
        chains = validate_integer(chains, "chains")
        workers = None if workers is None else validate_integer(workers, "workers")
        if workers is not None and executor is not None:
            raise ValueError(
                "workers= counts this machine's threads. With executor=, leave it out."
            )
        require_model(model)
        model, fallback_model = split_optional(model)
        candidates = read_candidates(model, y, t, {**inputs, "aggregate": aggregate}, window)
        model, dataset = candidates[-1]
        float_count = draws * chains * len(dataset.series) * len(model.parameters)
        _limits.enforce_limit(float_count, _limits.MAX_FLOATS, "numbers", "Ask for fewer draws.")
        settings = build_fit_settings(
            dataset, "map", method, pool, executor, progress=progress, seed=normalize_seed(seed)
        )
        build_result = partial(
            build_sample_result, options=SamplerOptions(method, draws, chains, workers, progress)
        )
        result = fit_ensemble(candidates, settings._replace(thread_count=workers), build_result)
        estimate = partial(
            sample,
            draws=draws,
            chains=chains,
            method=method,
            workers=workers,
            t=t,
            window=window,
            aggregate=aggregate,
            pool=pool,
            progress=False,
            seed=result.seed,
        )
        return attach_fallback(result, estimate, fallback_model, y, inputs)
