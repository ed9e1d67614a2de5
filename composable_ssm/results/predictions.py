"""The prediction and decomposition methods of a result that stores its data."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, Self, Unpack

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from .._random import Seed
from ..data.grids import Frequency
from ..data.periods import Aggregate, Periods
from ..data.time_points import TimePoints
from ..inference.bound_model import Quantity
from ..inference.predictive.mixture import Kind
from ..inference.predictive.predictor import Predictor
from ..inference.predictive.quantiles import summarize_draws
from ..inference.predictive.range_sums import draw_range_sums
from ..model.base import Model
from ..model.components.jumps import Jumps
from ..model.components.volatility import Volatility
from ..model.params import Params
from ..model.record import validate_choice
from ..panel.fitted.effect_names import get_effect_names
from ..panel.fitted.queries import build_data_query, read_series_query, read_state_query
from ..panel.fitted.series_core import SeriesCore
from ..panel.fitted.time_axis import PeriodQuery, TimeAxis
from .changepoints import build_changepoint_table, build_volatility_tables
from .covariate_components import center_components
from .effects import convert_effects
from .events import predict_event_counts
from .fallback import fall_back_without_X
from .forecaster import Forecaster, PredictOptions, map_over_outputs
from .tables import (
    STATISTICS,
    QuantileLevels,
    Quantiles,
    build_prediction_table,
    build_quantile_levels,
    build_readout_table,
    convert_to_data_units,
)


class Predictions(Forecaster):
    """A model with its data, which predicts at times before, within or after the data."""

    def __init__(self, core: SeriesCore) -> None:
        self.core = core
        self.seed = core.best.seed
        self._output = core.output

    @property
    def model(self) -> Model:  # type: ignore[override]
        """The bound model: with the estimates, or the posterior medians."""
        return self.core.model

    @property
    def params(self) -> Params:
        """The values in `model`, as a tree and a mapping by name."""
        return self.model.parameters

    @property
    def _output_names(self) -> tuple[Hashable, ...]:
        return self.core.data.outputs

    @property
    def _predictor(self) -> Predictor:
        return self.core.predictor

    @property
    def _time_axis(self) -> TimeAxis:
        return self.core.time_axis

    def _select_output(self, output: int) -> Self:
        return type(self)(self.core.select_output(output))

    def _read_query(
        self, times: Any, inputs: Mapping[str, Any], kind: Kind
    ) -> tuple[pd.Index, TimePoints]:
        # All outputs have the same times, so a query for all of them is that of the first.
        core = self.core.select_output(0) if self._visible_outputs else self.core
        return read_series_query(core, times, inputs, kind)

    def _predict_periods(
        self,
        periods: Any,
        aggregate: Aggregate,
        inputs: Mapping[str, Any],
        quantile_levels: QuantileLevels,
        kind: Kind,
        seed: Seed,
    ) -> pd.DataFrame:
        data = self.core.output_data
        output = self._output or 0
        if self.core.aggregate:
            Periods.from_index(periods, data.clock)  # raises for an index of times
            validate_choice([aggregate], ("sum", "mean"), "There is no aggregate")
            index, rows = self._build_query(periods, inputs, kind)
            factors = rows.observation_inputs["width"] ** (
                (aggregate == "sum") - (self.core.aggregate == "sum")
            )
            return self._predict_rows(index, rows, quantile_levels, kind, seed).mul(factors, axis=0)
        query = PeriodQuery.from_periods(periods, aggregate, kind, [data])
        rng = self._create_rng("predict", seed)
        rows = self._build_query(query.times, inputs, query.kind)[1]
        mean = self._predictor.predict_mean(rows, query.kind, rng, output)
        sums = draw_range_sums(
            self._predictor, rows, query.row_bounds, mean, query.kind, rng, output
        )
        statistics = np.vstack(
            [
                query.aggregate_values(0, mean[:, None]).T,
                summarize_draws(query.aggregate_sums(0, sums), quantile_levels),
            ]
        )
        return build_prediction_table(
            statistics, query.starts.rename(data.index.name), quantile_levels
        )

    def interpolate(
        self, freq: Frequency | None = None, **options: Unpack[PredictOptions]
    ) -> pd.DataFrame:
        """Predict over the data: at clock multiples of ``freq``, or else at the data's own times.

        ``options`` are as for `predict`. At the data's own times, its `Inputs` are the default.
        """
        times = self._time_axis.build_interpolation_index(freq, options.get("aggregate"))
        return self.predict(times, **options)

    @fall_back_without_X
    @map_over_outputs
    @show_elapsed_time("Predicting")
    def fill(self) -> Any:
        """Return ``y`` as it was given, with each missing value replaced by its predicted mean."""
        data = self.core.output_data
        values = data.y.copy()
        missing_rows = np.flatnonzero(np.isnan(data.y))
        if len(missing_rows):
            rows = build_data_query(self.core, missing_rows, "mean")[1]
            values[missing_rows] = self._predictor.predict(
                rows, "mean", [], None, self._output or 0
            )[0]
        return pd.Series(values, data.original_index, name=data.name)

    @show_elapsed_time("Smoothing")
    def _summarize_quantity(
        self, index: pd.Index, rows: TimePoints, quantity: Quantity, level: float
    ) -> pd.DataFrame:
        statistics, names = self.core.summarize_quantity(
            rows, quantity, build_quantile_levels(level)
        )
        return build_readout_table(statistics, index, names)

    @map_over_outputs
    def components(
        self,
        times: Any = None,
        level: float = 0.95,
        *,
        kind: Literal["signal", "mean"] = "signal",
        by_covariate: bool = False,
        X: Any = None,
    ) -> pd.DataFrame:
        """Return each leaf's contribution to the signal, at ``times`` or at the data's times.

        Columns are (leaf, statistic), so ``fit.components()["ou"]`` is like a prediction. With
        ``kind="mean"`` they are in the data's units: the level first, and then what each leaf adds
        to those before it. They sum to the expected observation at the signal's mean.

        With ``by_covariate``, there is a component for each column of ``X``, in place of the leaves
        that read them. Then, and with ``kind="mean"``, a covariate's effect is measured from its
        median or most frequent label, and the level includes the effect of that typical value.
        """
        validate_choice([kind], ("signal", "mean"), "Components have no kind")
        if self._fallback and times is not None and X is None:
            return self._fallback.get_result().components(times, level, kind=kind)
        index, rows = self._build_query(times, {"X": X}, "signal")
        if kind == "signal" and not by_covariate:
            return self._summarize_quantity(index, rows, "components", level)
        output = self._output or 0
        frames = center_components(
            lambda query: self._summarize_quantity(index, query, "components", level),
            self.core.best_predictor,
            self.model,
            self.core.output_data,
            rows,
            level,
            self._create_rng("components"),
            output,
            by_covariate=by_covariate,
        )
        if kind == "mean":
            frames = convert_to_data_units(frames, self.model, output)
        return pd.concat(frames, axis=1)

    def states(self, times: Any = None, level: float = 0.95, *, X: Any = None) -> pd.DataFrame:
        """Return each state, in columns such as ``("trend.slope", "mean")``."""
        if self._visible_outputs:
            return self[self._visible_outputs[0]].states(times, level, X=X)
        return self._summarize_quantity(*read_state_query(self.core, times, X), "states", level)

    def coefficients(self, level: float = 0.95) -> pd.DataFrame:
        """Return the static regression effects, by column, per unit of that column.

        They are those of `model`. Under `Power` they are in the units of y, averaged over the
        data; `states` has them on the Box-Cox scale. Under a link they are on the link's scale.
        """
        effects = get_effect_names(self.model)
        if not effects:
            return pd.DataFrame(columns=STATISTICS, dtype=float)
        final_states = self.states(self.core.data.times[-1:], level).iloc[0]
        rows = [final_states[name].to_numpy() for name in effects]
        frame = pd.DataFrame(rows, list(effects.values()), STATISTICS)
        return convert_effects(frame, self.model, self.core.data)

    @show_elapsed_time("Smoothing")
    def changepoints(self, min_probability: float = 0.1) -> pd.DataFrame:
        """Return the probable shifts of a `Jumps` leaf, in time order.

        Returns
        -------
        DataFrame
            ``time`` is that of the first observation after the shift, and ``size`` is in the units
            of the signal. ``probability`` is summed over adjacent candidate times for one shift.
            The shift lies between ``earliest`` and ``latest``, which span any missing interval.
            With several such leaves, ``leaf`` names each.
        """
        if not 0 < min_probability <= 1:
            raise ValueError(
                f"min_probability must be above 0 and at most 1, not {min_probability!r}."
            )
        member = self.core.find_member_with(
            Jumps, "This model cannot shift at once. Add cs.Jumps()"
        )
        return build_changepoint_table(
            member.best.get_switching_posterior(), self.core.data, min_probability
        )

    @show_elapsed_time("Predicting")
    def volatility(self, times: Any = None, level: float = 0.95, *, X: Any = None) -> pd.DataFrame:
        """Return the factor by which `Volatility` multiplies the sd of noise, as a prediction.

        With several such leaves, columns are (leaf, statistic).
        """
        if self._visible_outputs:
            return self[self._visible_outputs[0]].volatility(times, level, X=X)
        member = self.core.find_member_with(
            Volatility, "This model's noise is steady. Add cs.Volatility"
        )
        tables = build_volatility_tables(
            member, *self._build_query(times, {"X": X}, "signal"), level
        )
        return pd.concat(tables, axis=1) if len(tables) > 1 else next(iter(tables.values()))

    @show_elapsed_time("Predicting")
    def counts(
        self,
        edges: Any,
        level: float = 0.95,
        quantiles: Quantiles = None,
        *,
        X: Any = None,
        seed: Seed = None,
    ) -> pd.DataFrame:
        """Predict the number of `Events` in each bin between ``edges``, from joint draws."""
        return predict_event_counts(
            self, self.core.data, edges, build_quantile_levels(level, quantiles), X, seed
        )
