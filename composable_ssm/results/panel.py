"""The result of `fit` or `sample` on a panel."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self, Unpack

import pandas as pd

from .._progress import show_elapsed_time
from ..data.grids import Frequency
from ..data.keys import as_list, compute_group_codes, find_key_index
from ..data.observation_inputs import Inputs, normalize_inputs
from ..data.panel import Panel, as_panel
from ..data.periods import Aggregate
from ..inference.predictive.mixture import Kind
from ..model.alternatives import select_inputs
from ..panel.aggregation.totals import JointPredictor
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.panel_metadata import PanelMetadata, QueryReader
from ..panel.fitted.time_axis import PeriodQuery, TimeAxis
from ..panel.fitted.updating import update_panel_core
from . import panel_plots, sensors
from .cold_start import ColdStartResult, stack_cold_start_components
from .covariate_effects import EffectAxis
from .effect_methods import plot_core_effects
from .ensemble_view import EnsembleView
from .fallback import fall_back_without_X
from .panel_predictions import PanelForecaster
from .panel_stream import PanelStream, create_panel_stream
from .panel_summary import build_panel_summary
from .panel_tables import (
    build_loading_table,
    build_mean_effect_table,
    build_parameter_table,
    stack_series_results,
)
from .result import create_series_view
from .summary import Summary, build_weight_notes, render_html_card
from .totals import build_row_index, zero_inactive_rows

# More curves than this cannot be told apart in one subplot.
_DEFAULT_EFFECT_SERIES = 6


class PanelResult(PanelForecaster, EnsembleView[PanelCore]):
    """Every series of a panel, fitted or sampled. ``result[key]`` is one series' ordinary result.

    Tables are indexed by the keys and then by time. ``X=``, ``exposure=`` and the other `Inputs`
    may be common to all series, or have some of the keys in their index or columns.

    Attributes
    ----------
    keys : Index
        Every series, including any that failed.
    pool : str
    """

    def __init__(self, core: PanelCore) -> None:
        self.core = core
        self.keys = core.best.keys
        self.pool = core.best.pool
        self.seed = core.best.seed

    @classmethod
    def _from_core(cls, core: PanelCore) -> Self:
        return cls(core)

    @property
    def _panel_metadata(self) -> PanelMetadata:
        return self.core.metadata

    @property
    def _time_axis(self) -> TimeAxis:
        return self.core.time_axis

    @property
    def _joint_predictor(self) -> JointPredictor:
        return self.core.joint_predictor

    @property
    def _query_readers(self) -> Sequence[QueryReader]:
        return self.core.query_readers

    def _build_period_query(self, periods: Any, aggregate: Aggregate, kind: Kind) -> PeriodQuery:
        cold_start_count = len(self.core.best.cold_start_series)
        return PeriodQuery.from_periods(
            periods, aggregate, kind, self.core.series_data, cold_start_count
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys)

    def __getitem__(self, key: Hashable) -> Any:
        key_index = find_key_index(self.keys, key)
        if key_index in self.core.failure_reasons:
            raise ValueError(
                f"The series {key!r} could not be fitted. {self.core.failure_reasons[key_index]}"
            )
        if key_index in self.core.best.cold_start_series:
            result = ColdStartResult(self.core, key_index)
        else:
            result = create_series_view(
                self.core.get_series(key_index).inherit_spacing(self.core.longest_series)
            )
        result._fallback = self._fallback and self._fallback.select_series(key)
        return result

    def __repr__(self) -> str:
        series = f"{len(self):,} series, {len(self.core.failure_reasons)} failed"
        return f"<{self.core.best.specified_model!r} on {series}; pool={self.pool!r}>"

    def _repr_html_(self) -> str:
        return render_html_card(
            f"A fit of {len(self):,} series", self.weights, self.params.describe().T
        )

    @property
    def failures(self) -> pd.Series:
        """The reason for each series that could not be fitted, by key."""
        return pd.Series(
            list(self.core.failure_reasons.values()),
            self.keys[list(self.core.failure_reasons)],
            object,
            "reason",
        )

    @property
    def params(self) -> pd.DataFrame:
        """A row for each fitted series, and a column for each parameter; durations are in days."""
        return build_parameter_table(self.core.best)

    @property
    def population(self) -> pd.DataFrame:
        """The population distribution from partial pooling, for a series of median size.

        ``lower`` to ``upper`` holds 95% of series, and ``width`` is their sd on the unconstrained
        scale, which for a positive parameter is its log.
        """
        return pd.DataFrame(
            list(self.core.best.population.values()),
            list(self.core.best.population),
            ["median", "lower", "upper", "width"],
        )

    @property
    def loadings(self) -> pd.DataFrame:
        """Each series' loading on each shared factor."""
        return build_loading_table(self.core.best)

    @property
    @show_elapsed_time("Computing the likelihood")
    def loglik(self) -> float:
        """The log-likelihood of all fitted series.

        With shared factors, it is exact for Gaussian observations in a small panel or at few
        distinct times. Otherwise it is conditional on the factors' values, and so too high;
        `summary` notes this.
        """
        exact_loglik = self.core.best.compute_exact_loglik()
        return self.core.best.compute_conditional_loglik() if exact_loglik is None else exact_loglik

    @show_elapsed_time("Updating")
    def update(self, new: Panel, refit: bool = False, **inputs: Unpack[Inputs]) -> Self:
        """Return a new result that has these rows too.

        Parameters
        ----------
        new : Panel
            A row for a key and time already held replaces it. A new key draws on the population,
            and one whose observations are all NaN is forecast as one of its group. ``absent``,
            ``ended`` and ``ties`` are the fit's, unless this panel specifies others.
        refit : bool
            Re-optimize each series, from its old estimates. The population, the shared terms'
            parameters and the weights of any alternatives stay as they are.
        """
        if not isinstance(new := as_panel(new, self.core.best.policy.ties), Panel):
            raise TypeError("A panel's result is updated with a cs.Panel of the new rows.")
        arguments = normalize_inputs(inputs)
        has_columns = all(
            set(model.source_columns) <= set(new.covariates) for model in self.core.specified_models
        )
        return self._update_with_fallback(
            lambda result, inputs: self._from_core(
                update_panel_core(result.core, new, inputs, refit=refit)
            ),
            arguments,
            has_covariates="X" in arguments or has_columns,
        )

    @fall_back_without_X
    @show_elapsed_time("Filtering")
    def stream(self, guard: float | None = 1e-9, lateness: Any = None) -> PanelStream:
        """Return an online filter for all the series. The options are as for `Fit.stream`."""
        return create_panel_stream(self.core, guard, lateness)

    @fall_back_without_X
    def interpolate(self, freq: Frequency | None = None, **options: Any) -> pd.DataFrame:
        """Predict at clock multiples of ``freq``, or at each series' own times."""
        times = self._time_axis.build_interpolation_index(freq, options.get("aggregate"))
        if times is None and options.get("by") is None:
            options.pop("by", None)
            return zero_inactive_rows(
                self.core.metadata, stack_series_results(self.core, "interpolate", **options)
            )
        return self.predict(self.core.get_all_times() if times is None else times, **options)

    @show_elapsed_time("Finding faults")
    def faults(self) -> pd.DataFrame:
        """Return the episodes in which a series deviates from its prediction by the other series.

        Returns
        -------
        DataFrame
            The series' keys, the ``start`` and ``end``, and the ``kind``: ``"spike"``, ``"stuck"``,
            ``"step"`` or ``"drift"``. ``size`` is the deviation in the data's units, at the end for
            a drift. ``p_value`` ranks episodes, but assumes Gaussian deviations.
        """
        return sensors.build_fault_table(self.core)

    @fall_back_without_X
    @show_elapsed_time("Predicting")
    def fill(self, repair: bool = False) -> Any:
        """Return the series with missing values replaced: wide if the panel was, else long.

        With ``repair``, the observations in `faults` are replaced too.
        """
        filled = stack_series_results(self.core, "fill")
        if repair:
            filled = sensors.repair_faults(self.core, filled)
        filled = zero_inactive_rows(self.core.metadata, filled)
        if not self.core.best.is_wide:
            return filled
        times = self.core.series_data[0].original_index
        if not all(data.original_index.equals(times) for data in self.core.series_data):
            # An update lacked some columns, so those series have no rows at its times.
            times = self.core.get_all_times()
            index = build_row_index(
                self.core.metadata, self.keys[self.core.metadata.fitted_indices], times
            )
            filled = filled[~filled.index.duplicated()].reindex(index)
            if not self.core.needs_inputs:
                filled = filled.fillna(self.predict(times, kind="mean")["mean"])
        values = filled.to_numpy().reshape(len(self.core.metadata.fitted_indices), -1).T
        return pd.DataFrame(values, times, self.keys[self.core.metadata.fitted_indices]).reindex(
            columns=self.keys
        )

    def components(
        self, times: Any = None, level: float = 0.95, *, by: Any = None, **options: Any
    ) -> pd.DataFrame:
        """Stack each series' `Fit.components` or, with ``by``, add up their means by groups.

        Totals are in the data's units, as with ``kind="mean"``.
        """
        if self._fallback and times is not None and options.get("X") is None:
            return self._fallback.get_result().components(times, level, by=by, **options)
        options = select_inputs(self.core.best.specified_model, self.core.specified_models, options)
        if by is None:
            return stack_series_results(self.core.members[0], "components", times, level, **options)
        compute_group_codes(self.keys, by)  # raises for an unknown key
        if times is None and not self.core.needs_inputs:
            times = self.core.get_all_times()
        stacked = stack_series_results(
            self.core.members[0], "components", times, level, **options | {"kind": "mean"}
        )
        if self.core.best.cold_start_series and times is not None:
            stacked = pd.concat(
                [stacked, stack_cold_start_components(self.core.members[0], times, options)]
            )
        means = stacked.xs("mean", axis=1, level=1, drop_level=False)
        means = zero_inactive_rows(self.core.metadata, means, for_totals=True)
        return means.groupby(level=[*as_list(by), -1]).sum()

    def states(self, times: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Stack each series' `Fit.states`."""
        return stack_series_results(self.core.members[0], "states", times, level)

    def coefficients(self, level: float = 0.95, *, by: Any = None) -> pd.DataFrame:
        """Stack each series' `Fit.coefficients`.

        With ``by=[]``, return the population's mean effects, with intervals for those means.
        """
        if by is None:
            return stack_series_results(self.core, "coefficients", level)
        if as_list(by):
            raise ValueError(
                "coefficients takes by=[] or nothing. To compare groups, give each a column of X."
            )
        return build_mean_effect_table(self.core, level)

    @show_elapsed_time("Summarizing")
    def effects(
        self,
        column: Hashable,
        values: Any = None,
        level: float = 0.95,
        *,
        over: EffectAxis = "value",
    ) -> pd.DataFrame:
        """Stack each series' `Fit.effects`."""
        return stack_series_results(self.core, "effects", column, values, level, over=over)

    def plot_effects(
        self, columns: Any = None, level: float = 0.95, *, keys: Sequence[Hashable] | None = None
    ) -> Any:
        """Plot `effects` for some series, by default the first 6; return the figure."""
        fitted_keys = self.keys[self.core.metadata.fitted_indices]
        shown_keys = fitted_keys[:_DEFAULT_EFFECT_SERIES] if keys is None else keys
        return plot_core_effects({key: self[key].core for key in shown_keys}, columns, level)

    def changepoints(self, min_probability: float = 0.1) -> pd.DataFrame:
        """Stack each series' `Fit.changepoints`."""
        return stack_series_results(self.core, "changepoints", min_probability)

    def volatility(
        self, times: Any = None, level: float = 0.95, **inputs: Unpack[Inputs]
    ) -> pd.DataFrame:
        """Stack each series' `Fit.volatility`."""
        return stack_series_results(self.core, "volatility", times, level, **inputs)

    def residuals(self) -> pd.Series:
        """Stack each series' `Fit.residuals`."""
        return stack_series_results(self.core, "residuals")

    def anomalies(self, alpha: float = 0.001) -> pd.DataFrame:
        """Stack each series' `Fit.anomalies`. With shared factors, they use the other series."""
        return stack_series_results(self.core, "anomalies", alpha)

    @show_elapsed_time("Summarizing")
    def summary(self) -> Summary:
        """Return how each estimated parameter varies over the series, and name any that failed."""
        summary = build_panel_summary(self.core.best)
        summary.notes += build_weight_notes(self.weights)
        return summary

    def plot(
        self,
        horizon: Any = None,
        level: float = 0.95,
        *,
        keys: Sequence[Hashable] | None = None,
        by: Any = None,
        **options: Any,
    ) -> Any:
        """Plot some series, by default the first 12, as small multiples; return the figure.

        With ``by``, plot totals instead, and ``keys`` picks among those.
        """
        forecast = (
            None if horizon is None else self.forecast(horizon, level=level, by=by, **options)
        )
        if by is not None:
            return panel_plots.plot_panel_totals(self.core, by, keys, forecast)
        plot_options = options if forecast is None else {"kind": options.get("kind", "observation")}
        return panel_plots.plot_panel_series(
            self.core, lambda key: self[key].core, keys, forecast, level, plot_options
        )
