"""The prediction methods common to fits, posteriors and streams."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import wraps
from typing import Any, Self, Unpack, cast

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from .._random import Seed, create_generator
from ..data.grids import Frequency, Horizon
from ..data.observation_inputs import Inputs
from ..data.periods import Aggregate
from ..data.time_points import TimePoints
from ..inference.predictive.mixture import KINDS, Kind
from ..inference.predictive.predictor import Predictor
from ..model.base import Model
from ..model.record import validate_choice
from ..panel.fitted.time_axis import STREAM_AGGREGATE_MESSAGE, TimeAxis
from .fallback import Fallback, fall_back_without_X
from .tables import Levels, QuantileLevels, Quantiles, build_prediction_table, build_quantile_levels


class PredictOptions(Inputs, total=False):
    """The keyword arguments of `Forecaster.predict`."""

    level: Levels
    quantiles: Quantiles
    aggregate: Aggregate | None
    kind: Kind
    seed: Seed


def map_over_outputs[Function: Callable[..., Any]](method: Function) -> Function:
    """Decorate ``method`` to run once per output and concatenate its tables by output name."""

    @wraps(method)
    def call_for_outputs(self: Forecaster, *args: Any, **kwargs: Any) -> Any:
        if not self._visible_outputs:
            return method(self, *args, **kwargs)
        tables = {name: method(self[name], *args, **kwargs) for name in self._visible_outputs}
        indexes = [frame.index for frame in tables.values()]
        has_duplicates = any(index.has_duplicates for index in indexes)
        if has_duplicates and not all(index.equals(indexes[0]) for index in indexes):
            return pd.concat(tables, names=["output"])
        return pd.concat(tables, axis=1, sort=False)

    return cast(Function, call_for_outputs)


class Forecaster(ABC):
    """A model conditioned on observations, which predicts at other times.

    Prediction methods take ``X=``, ``exposure=`` and the other `Inputs` for the prediction times.
    ``seed=`` matters only where draws are used, and defaults to one derived from the result's seed.
    With several outputs, tables have a block of columns for each, and ``result[name]`` is the
    result for one.

    Attributes
    ----------
    model : Model
        The bound model: with the estimates, or the posterior medians.
    """

    model: Model
    seed: int
    _fallback: Fallback | None = None  # set if the model has optional covariates
    # The index of the selected output, or None for all outputs.
    _output: int | None = None

    @property
    @abstractmethod
    def _output_names(self) -> tuple[Hashable, ...]:
        """The names of the outputs, if there are several."""

    @property
    @abstractmethod
    def _predictor(self) -> Predictor:
        """The weighted mixture of state posteriors."""

    @abstractmethod
    def _read_query(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, TimePoints]:
        """Validate prediction ``times`` and ``inputs``; return their index and time points."""

    @property
    @abstractmethod
    def _time_axis(self) -> TimeAxis:
        """The times at which to forecast."""

    @property
    def _visible_outputs(self) -> tuple[Hashable, ...]:
        return self._output_names if self._output is None else ()

    def __getitem__(self, output: Hashable) -> Self:
        """Return the result for one of several outputs, by its name in ``y``."""
        validate_choice([output], self._visible_outputs, "There is no output", KeyError)
        return self._select_output(self._output_names.index(output))

    def _select_output(self, output: int) -> Self:
        view = copy.copy(self)
        view._output = output
        return view

    def _create_rng(self, purpose: str, seed: Seed = None) -> np.random.Generator:
        return create_generator(self.seed if seed is None else seed, purpose)

    def _build_query(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, TimePoints]:
        validate_choice([kind], KINDS, "There is no kind")
        return self._read_query(times, inputs, kind)

    @fall_back_without_X
    @map_over_outputs
    @show_elapsed_time("Predicting")
    def predict(
        self,
        times: Any,
        level: Levels = 0.95,
        quantiles: Quantiles = None,
        kind: Kind = "observation",
        *,
        aggregate: Aggregate | None = None,
        seed: Seed = None,
        **inputs: Unpack[Inputs],
    ) -> pd.DataFrame:
        """Predict at any times, given all observations. A stream accepts none before its last.

        Parameters
        ----------
        times : array-like
            In any order, and possibly repeated.
        level : float or sequence
            The probability of the interval from ``lower`` to ``upper``. A sequence gives columns
            such as ``lower_80``.
        quantiles : float or sequence, optional
            Additional quantiles, in columns named like ``q0.9``.
        kind : {"observation", "mean", "signal"}
            A new observation; its expected value, without observation noise; or the link scale.
        aggregate : {"sum", "mean"}, optional
            Predict whole periods, given as a PeriodIndex or an IntervalIndex and labeled by their
            starts. Observations are aggregated at the data's frequency, using their actual values
            where observed. For irregular data, ``"mean"`` is the time average of the expected
            observation.

        Returns
        -------
        DataFrame
            ``mean``, ``median``, ``sd``, ``lower`` and ``upper``, indexed by ``times``.
        """
        quantile_levels = build_quantile_levels(level, quantiles)
        if aggregate is not None:
            return self._predict_periods(times, aggregate, inputs, quantile_levels, kind, seed)
        return self._predict_rows(
            *self._build_query(times, inputs, kind), quantile_levels, kind, seed
        )

    def _predict_periods(
        self,
        periods: Any,
        aggregate: Aggregate,
        inputs: Mapping[str, Any],
        quantile_levels: QuantileLevels,
        kind: Kind,
        seed: Seed,
    ) -> pd.DataFrame:
        raise ValueError(STREAM_AGGREGATE_MESSAGE)

    def _predict_rows(
        self,
        index: pd.Index,
        rows: TimePoints,
        quantile_levels: QuantileLevels,
        kind: Kind,
        seed: Seed = None,
    ) -> pd.DataFrame:
        rng = self._create_rng("predict", seed)
        return build_prediction_table(
            self._predictor.predict(rows, kind, quantile_levels, rng, self._output or 0),
            index,
            quantile_levels,
        )

    def forecast(
        self, horizon: Horizon, freq: Frequency | None = None, **options: Unpack[PredictOptions]
    ) -> pd.DataFrame:
        """Predict after the last observation.

        Parameters
        ----------
        horizon : int, duration or float
            An int counts steps of ``freq``. A duration, or a float on numeric time, is a span.
        freq : duration, pandas frequency or float, optional
            By default the data's own calendar, such as months, business days or opening hours.
        **options
            As for `predict`. With ``aggregate``, the steps are periods of ``freq``, from the first
            that is not complete.
        """
        if observed_aggregate := getattr(self.model.family, "aggregate", None):
            options.setdefault("aggregate", observed_aggregate)
        times = self._time_axis.build_forecast_index(horizon, freq, options.get("aggregate"))
        return self.predict(times, **options)

    @fall_back_without_X
    @show_elapsed_time("Drawing paths")
    def paths(
        self,
        times: Any,
        n: int = 1000,
        kind: Kind = "observation",
        *,
        seed: Seed = None,
        **inputs: Unpack[Inputs],
    ) -> pd.DataFrame:
        """Return a times-by-``n`` DataFrame of joint draws, for totals, maxima and crossings."""
        names = self._visible_outputs
        index, rows = self._build_query(times, inputs, kind)
        draws = self._predictor.draw_paths(
            rows, n, kind, self._create_rng("paths", seed), self._output
        )
        columns = pd.MultiIndex.from_product([names, range(n)]) if names else None
        return pd.DataFrame(draws, index, columns, copy=False)
