"""Small workloads that together compile the kernels, to fill the cache ahead of their first use."""

import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._parallel import get_core_count
from .._progress import create_progress_bar
from ..data.panel import Panel
from ..inference.options import Extended, Particle
from ..model.base import Model
from ..model.components.jumps import Jumps
from ..model.components.neighbours import Neighbours
from ..model.components.nonlinear_systems import Recurrence
from ..model.components.processes import OU, Matern, Process
from ..model.components.regression import Regression, Seasonal
from ..model.components.shared import Shared
from ..model.components.volatility import Volatility
from ..model.families.continuous import StudentT
from ..model.families.counts import Poisson
from ..model.families.gaussian import Gaussian
from ..model.features import EWMA
from .evaluate import filter, loglik  # noqa: A004
from .fit import fit

_ROW_COUNT = 40
# Enough distinct time steps for the compiled formulas to replace NumPy's.
_LONG_ROW_COUNT = 300


def _simulate_series(seed: int = 0, row_count: int = _ROW_COUNT) -> pd.Series:
    """Return positive values at irregular times."""
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.uniform(0.5, 1.5, row_count))
    return pd.Series(5 + np.sin(times / 8) + rng.normal(0, 0.3, row_count), times)


def _query_fit(model: Model, y: Any, method: Any = None) -> None:
    result = fit(model, y) if method is None else fit(model, y, method=method)
    result.forecast(3)
    result.interpolate()
    result.components()
    result.residuals()
    result.paths(None, 2)


def _run_gaussian(process: Process) -> None:
    _query_fit(process + Seasonal(7.0, 1), _simulate_series())
    _query_fit(Seasonal(7.0, 1, process), _simulate_series())


def _run_switching(process: Process) -> None:
    _query_fit(process + Jumps() + Volatility(OU()), _simulate_series())


def _run_counts(process: Process) -> None:
    y = _simulate_series().round()
    model = process.with_family(Poisson())
    _query_fit(model, y)
    bound = fit(model, y).model
    loglik(bound, y, Particle(8))
    _ = filter(bound, y).predictions
    _ = filter(bound, y, Particle(8)).states
    _query_fit(process.with_family(StudentT()), y)
    result = fit(process.with_family(StudentT()), y)
    result.stream().update(y.index[-1] + 1.0, 5.0)
    _ = filter(result.model, y).predictions
    loglik(result.model, y, Particle(8))


def _run_nonlinear() -> None:
    for state_count in (1, 2):
        model = Recurrence(
            lambda x: np.sin(x),
            0.3,
            lambda x: x[:1],
            states=state_count,
            initial_mean=0.0,
            initial_cov=1.0,
            family=Gaussian(1.0),
        )
        _query_fit(model, _simulate_series().reset_index(drop=True), Extended())


def _run_covariates() -> None:
    y = _simulate_series(row_count=_LONG_ROW_COUNT)
    loglik(OU(1.0, 1.0, 0.0, family=Gaussian(1.0)), y)
    fit(OU() + Regression(EWMA("x", 3.0)), y, X=pd.DataFrame({"x": np.sin(y)}))


def _run_panel() -> None:
    table = pd.DataFrame({seed: _simulate_series(seed).to_numpy() for seed in range(3)})
    fit(OU() + Shared(OU()), Panel(table), progress=False).forecast(3, by=[])
    fit(OU() + Neighbours(), Panel(table.mask(table > 6)), progress=False).interpolate()


def _run_workload(workload: Callable[[], None]) -> None:
    with warnings.catch_warnings(action="ignore"):  # the fits are discarded
        workload()


def list_workloads() -> list[Callable[[], None]]:
    """Return the workloads, in an order in which neighbors compile different kernels."""
    # Most kernels have a second version, for models with a block of three or more states.
    return [
        partial(run, process)
        for run in (_run_gaussian, _run_switching, _run_counts)
        for process in (OU(), Matern(2.5))
    ] + [_run_nonlinear, _run_covariates, _run_panel]


def compile_kernels() -> None:
    """Run all workloads in a pool of processes, since numba compiles on one thread at a time."""
    workloads = list_workloads()
    with (
        ProcessPoolExecutor(min(get_core_count(), len(workloads))) as pool,
        create_progress_bar(len(workloads), "compiling", enabled=True) as progress_bar,
    ):
        for _ in pool.map(_run_workload, workloads):
            progress_bar.update()
