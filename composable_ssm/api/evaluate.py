"""The public functions for bound models: `simulate`, `loglik` and `filter`."""

from typing import Any, Unpack

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from .._random import Seed, create_generator, normalize_seed
from ..data.control_inputs import validate_input_times
from ..data.dataset import adapt_to_inputs, read_dataset, require_model
from ..data.observation_inputs import Inputs
from ..data.periods import Aggregate
from ..data.queries import read_query
from ..data.row_validation import require_complete_inputs
from ..data.time_points import repeat_for_outputs
from ..data.times import Clock, to_index
from ..estimation.priors.defaults import resolve_defaults
from ..inference.base import check_finite_log_densities
from ..inference.bound_model import BoundModel
from ..inference.dispatch import select_engine
from ..inference.options import Laplace, Method, Particle
from ..inference.simulation import simulate_rows
from ..model.adaptation import validate_time_units
from ..model.base import Model
from ..panel.fitted.series import translate_likelihood_errors
from ..results.filtered import Filtered
from ..streaming.filter_banks import run_filter_mixture


@show_elapsed_time("Simulating")
def simulate(
    model: Model,
    times: Any,
    *,
    seed: Seed = None,
    **inputs: Unpack[Inputs],
) -> pd.DataFrame:
    """Draw one series from a bound model, exactly, at any times.

    Parameters
    ----------
    model : Model
    times : array-like
        In any order. The initial distribution applies at the earliest.
    seed : int, optional
    **inputs
        As for `fit`.

    Returns
    -------
    DataFrame
        ``y``, ``signal`` and each leaf's contribution to it, indexed by ``times``. For `Events`,
        ``y`` counts the events since the previous time. With several outputs, each of these has a
        column per output.
    """
    require_model(model)
    model.require_single_model("simulate")
    model = adapt_to_inputs(model, inputs.get("X"), t=times)
    model.require_bound("simulate")
    if not len(index := to_index(times)):
        raise ValueError("times is empty. Give at least one time.")
    clock = Clock.from_index(index)
    output_count = model.output_count
    validate_time_units(model, in_days=clock.in_days)
    index, rows = read_query(model, clock, index, inputs, ())
    validate_input_times(model, clock, inputs.get("X"), rows.timestamps.min(), rows.timestamps)
    bound = BoundModel.from_model(model)
    rng = create_generator(seed, "simulate")
    order = np.argsort(rows.timestamps, kind="stable")
    rows = rows.take_rows(order)
    rows.observation_inputs.update(
        model.family.derive_inputs(np.diff(rows.timestamps, prepend=rows.timestamps[0]) / rows.unit)
    )
    y, contributions = simulate_rows(bound, repeat_for_outputs(rows, output_count), rng)
    values = np.empty((len(index), 2 + len(model.names), output_count))
    columns = np.column_stack([y, contributions.sum(axis=1), contributions])
    values[order] = columns.reshape(len(index), output_count, -1).swapaxes(1, 2)
    names = ["y", "signal", *model.names]
    outputs = model.named_outputs or range(output_count)
    labels = names if output_count == 1 else pd.MultiIndex.from_product([names, outputs])
    return pd.DataFrame(values.reshape(len(index), -1), index, labels, copy=False)


@show_elapsed_time("Computing the likelihood")
def loglik(
    model: Model,
    y: Any,
    method: Method | None = None,
    *,
    t: Any = None,
    window: Any = None,
    aggregate: Aggregate | None = None,
    seed: Seed = None,
    **inputs: Unpack[Inputs],
) -> float:
    """Return log p(y | model), with the states integrated out and all constants included.

    Unspecified initial means and sds are set from the data, as in `fit`. The value depends on how
    diffuse they are, so compare models with `backtest`.

    Parameters
    ----------
    model : Model
        With a value for every other parameter.
    y, t, window, aggregate, **inputs
        As for `fit`.
    method : Method, optional
        With `Particle`, the likelihood is unbiased, and so its log is biased slightly low.
    seed : int, optional
        By default, `Particle` gives a new estimate on each call, and other methods the same one.
    """
    require_model(model)
    model.require_single_model("loglik")
    model, dataset = read_dataset(model, y, t, {**inputs, "aggregate": aggregate}, window)
    data = dataset.single_series
    engine = select_engine(method, model, censored=data.is_censored)
    if not model.is_bound:
        model.require_bound("loglik", require_initial=False)
        model = resolve_defaults(model, *data.engine_data).model
    seed = 0 if seed is None and not isinstance(method, Particle) else seed
    with translate_likelihood_errors(lambda: data.times):
        return engine.compute_loglik(
            BoundModel.from_model(model),
            *data.engine_data,
            lambda: create_generator(seed, "loglik"),
        )


@show_elapsed_time("Filtering")
def filter(  # noqa: A001
    model: Model,
    y: Any,
    method: Method | None = None,
    *,
    level: float = 0.95,
    t: Any = None,
    window: Any = None,
    aggregate: Aggregate | None = None,
    seed: Seed = None,
    **inputs: Unpack[Inputs],
) -> Filtered:
    """Run a causal filter: no output depends on a later observation.

    Parameters
    ----------
    model : Model
        Bound, including initial values, since setting those from the data would use later rows.
    y, t, window, aggregate, **inputs
        As for `fit`. Rows before the first observation are dropped; later NaN rows are predicted.
    method : Kalman or Particle, optional
        By default the Kalman filter, or moment matching by quadrature for other families.
    level : float
        The probability of the intervals.
    seed : int, optional
    """
    require_model(model)
    model.require_single_model("filter")
    model, dataset = read_dataset(
        model, y, t, {**inputs, "aggregate": aggregate}, window, causal=True
    )
    data = dataset.single_series
    model.require_bound("filter")
    if isinstance(method, Laplace):
        raise ValueError(
            "Laplace sees all the data, so it cannot filter. Leave method out, or use "
            "cs.Particle()."
        )
    if not isinstance(data.observed_order, slice):
        timestamps = data.rows.timestamps
        order = np.argsort(timestamps, kind="stable")
        data = data.take_rows(order[timestamps[order] >= data.observed[0].timestamps[0]])
    if data.keeps_missing_rows:
        require_complete_inputs(data.rows._replace(observation_inputs={}), data.index)
    seed = normalize_seed(seed)
    engine = select_engine(method, model, censored=data.is_censored)
    initial_filter = engine.create_filter(
        BoundModel.from_model(model), lambda: create_generator(seed, "filter")
    )
    with translate_likelihood_errors(lambda: data.index):
        filter_result = run_filter_mixture(
            [initial_filter],
            np.ones(1),
            data.rows,
            data.effective_y,
            predict_from_earlier_times=False,
        )
        check_finite_log_densities(filter_result.log_density)
    return Filtered(initial_filter, filter_result, data, level, create_generator(seed, "predict"))
