"""Format 3: what a file holds of each kind of thing. docs/files.md describes every field.

The names on the left are the format. Those on the right are free to change.
"""

import copy
from functools import partial
from typing import Any

from .._types import Array
from ..data.covariate_history import CovariateHistory
from ..data.covariate_paths import CovariatePath
from ..data.frequencies import DateSchedule, WeeklySchedule
from ..data.missing_data import PanelDataPolicy
from ..data.series import SeriesData, SeriesMetadata
from ..data.time_points import TimePoints
from ..data.times import Clock
from ..estimation.uncertainty import ParameterPoints
from ..inference.bound_model import BoundModel
from ..inference.kalman.gaussian_filter import GaussianFilter
from ..inference.kalman.smoothing import Moments
from ..inference.kernels.gaussian_sum_arrays import GaussianSumState
from ..inference.nonlinear.moving_horizon import HorizonFilter
from ..inference.particle.particle_filter import ParticleFilter
from ..inference.switching.gaussian_sum_filter import GaussianSumFilter
from ..inference.switching.particle_filter import SwitchingParticleFilter, SwitchingParticleSet
from ..inference.system.noise_multipliers import NoiseMultipliers
from ..model.alternatives import Alternatives
from ..model.base import Model, Sum
from ..model.components.holiday_tables import HolidayTable
from ..model.components.recurring_dates import DayCycle, FiscalMonths, MonthDays
from ..model.durations import Days
from ..model.parameter_roles import DefaultPrior, Interval
from ..model.parameter_values import Matrix
from ..model.tree import from_postfix, iter_postfix
from ..panel.factors.posterior import FactorPosterior
from ..panel.factors.system import FactorSystem
from ..panel.factors.terms import SharedFactor
from ..panel.fitted.cores import create_core
from ..panel.fitted.ensemble import Ensemble
from ..panel.fitted.factor_series import FactorSeries
from ..panel.fitted.fitted_series import FittedSeries
from ..panel.fitted.panel import PanelPosterior
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.sampled_series import SampledSeries
from ..panel.fitted.series import SeriesPosterior
from ..panel.fitted.series_core import Imputation, ImputedSeries, SeriesCore
from ..panel.imputation.autoregression import Autoregression
from ..panel.imputation.grid import NeighborGroup, RegularGrid
from ..panel.imputation.imputed_posterior import ImputedMoments
from ..panel.imputation.imputer import FittedImputer
from ..results.fallback import ResultPair
from ..results.panel_stream import PanelStream
from ..results.stream import Stream
from ..streaming.averaged_filter_bank import AveragedFilterBank
from ..streaming.filter_banks import FilterMixture, IndependentFilterBank
from ..streaming.imputer_window import ImputerWindow
from ..streaming.outlier_gate import ObservationBatch, OutlierGate
from ..streaming.panel_filter import JointFilterBank
from ..streaming.reorder_buffer import ReorderBuffer
from ..streaming.stacked_models import PanelState, StackedModels
from .codec import register_schema

# Models. A leaf, a family, a link or a method is saved as its public arguments.

register_schema(
    "sum", Sum, lambda postfix: from_postfix(postfix), postfix=lambda model: [*iter_postfix(model)]
)
register_schema("alternatives", Alternatives, members="members")
register_schema("duration", Days, days=lambda days: days.spelling or float(days))
register_schema("matrix", Matrix, entries=list, shape="shape")
register_schema(
    "default prior",
    DefaultPrior,
    lambda median, width, low, high: DefaultPrior(median, width, Interval(low, high)),
    median="median",
    width="width",
    low="interval.low",
    high="interval.high",
)
register_schema(
    "holiday table", HolidayTable, names="names", entries="entries", year_range="year_range"
)
register_schema("day cycle", DayCycle, DayCycle, length="length", offsets="offsets", shift="shift")
register_schema(
    "month days",
    MonthDays,
    MonthDays,
    days="days",
    month_count="month_count",
    phase="phase",
    shift="shift",
)
register_schema(
    "fiscal months",
    FiscalMonths,
    FiscalMonths,
    week_counts="week_counts",
    weekday="weekday",
    end_month="end_month",
    overhang="overhang",
    shift="shift",
)

# Data.


def read_series_data(
    clock: Clock,
    times: Any,
    X: Any,
    known: Any,
    output: Any,
    paths: Any,
    y: Array,
    name: Any,
    labels: Any,
    outputs: Any = (),
    keeps_gaps: bool = False,
    calendar: Any = None,
    history: Any = None,
    ignored: Any = None,
) -> SeriesData:
    """Rebuild a series from its stored fields."""
    timestamps = clock.to_timestamps(times)
    rows = TimePoints(timestamps, clock.unit, clock.to_local_times(times), X, known, output, paths)
    return SeriesData(
        clock,
        times,
        rows,
        y,
        name,
        labels,
        outputs,
        keeps_gaps,
        calendar,
        stored_history=history,
        ignored_timestamps=ignored,
    )


register_schema(
    "covariate path",
    CovariatePath,
    segment_counts="segment_counts",
    ticks="timestamps",
    values="values",
)
register_schema("clock", Clock, kind="kind", zone="zone", origin="origin")
register_schema("schedule", WeeklySchedule, slots="slots", tolerance="tolerance")
register_schema("date schedule", DateSchedule, dates="dates", time_of_day="time_of_day")
register_schema(
    "rows",
    TimePoints,
    lambda ticks, unit, wall, X, known, output, series: TimePoints(
        ticks, unit, wall, X, known, output, series_index=series
    ),
    ticks="timestamps",
    unit="unit",
    wall="local_times",
    X="X",
    known="observation_inputs",
    output="output",
    series="series_index",
)
register_schema(
    "data",
    SeriesData,
    read_series_data,
    clock="clock",
    times="index",
    X="rows.X",
    known="rows.observation_inputs",
    output="rows.output",
    paths="rows.paths",
    y="y",
    name="name",
    labels="original_index",
    outputs="outputs",
    keeps_gaps="keeps_missing_rows",
    calendar="index_frequency",
    history="stored_history",
    ignored="ignored_timestamps",
)
register_schema(
    "covariate history",
    CovariateHistory,
    ticks="timestamps",
    columns="columns",
    end="end",
    static="static_values",
    max_step="max_step",
    regular="is_regular",
)
register_schema(
    "outline",
    SeriesMetadata,
    clock="clock",
    known="input_names",
    outputs="outputs",
    spacing="frequency",
)

# Results.

register_schema(
    "fit",
    FittedSeries,
    estimates="model",
    model="specified_model",
    priors="priors",
    data="data",
    estimator="estimator",
    method="method",
    seed="seed",
    converged="converged",
    trace="trace",
    sites="sites",
    points="points",
)
register_schema(
    "result pair",
    ResultPair,
    with_covariates="with_covariates",
    without_covariates="without_covariates",
)
register_schema("parameter points", ParameterPoints, vectors="vectors", weights="weights")
register_schema(
    "posterior",
    SampledSeries,
    model="specified_model",
    priors="priors",
    data="data",
    method="method",
    seed="seed",
    draws="vectors",
    particles="particle_count",
    draws_asked="requested_draws",
)

# Streams.


def _make_filter_reader(cls: type) -> Any:
    """Return a reader that builds ``cls`` from the stored model and linearization method."""

    def read_filter(model: Model, unscented: bool, tick: float | None, **fields: Any) -> Any:
        bound = BoundModel.from_model(model).with_linearization(unscented=unscented)
        if "early" in fields:
            fields["initial_observations"] = fields.pop("early")
        return cls(bound, timestamp=tick, **fields)

    return read_filter


_FILTER_FIELDS = {
    "model": "bound.model",
    "unscented": "bound.unscented",
    "tick": "timestamp",
    "state": "state",
}
register_schema("normal state", Moments, mean="mean", covariance="covariance")
register_schema(
    "gaussian filter",
    GaussianFilter,
    _make_filter_reader(GaussianFilter),
    **_FILTER_FIELDS,
    early="initial_observations",
)
register_schema(
    "particle filter",
    ParticleFilter,
    _make_filter_reader(ParticleFilter),
    **_FILTER_FIELDS,
    method="method",
    rng="rng",
    log_weights="log_weights",
)
register_schema(
    "horizon filter",
    HorizonFilter,
    _make_filter_reader(HorizonFilter),
    **_FILTER_FIELDS,
    method="method",
    window="window",
)
register_schema(
    "normal sum",
    GaussianSumState,
    weights="weights",
    means="means",
    covariances="covariances",
    volatility_mean="volatility_mean",
    volatility_covariance="volatility_covariance",
)
register_schema(
    "sum filter", GaussianSumFilter, _make_filter_reader(GaussianSumFilter), **_FILTER_FIELDS
)
register_schema(
    "swarm", SwitchingParticleSet, means="means", covariances="covariances", volatility="volatility"
)
register_schema(
    "swarm filter",
    SwitchingParticleFilter,
    _make_filter_reader(SwitchingParticleFilter),
    **_FILTER_FIELDS,
    method="method",
    rng="rng",
    log_weights="log_weights",
)
register_schema(
    "stream",
    Stream,
    model="model",
    seed="seed",
    outline="_metadata",
    feed="_buffer",
    history="_history",
)
register_schema(
    "feed",
    ReorderBuffer,
    now="current",
    guard="guard",
    first="first_timestamp",
    lateness="lateness",
    settled="committed",
    recent="buffered",
    waiting="pending",
    checkpoint="checkpoint",
)
register_schema("watch", OutlierGate, bank="bank", loglik="loglik", odd="suspect_errors")
register_schema("batch", ObservationBatch, rows="rows", y="y")
register_schema("filters", FilterMixture, filters="filters", weights="weights", seed="seed")
register_schema("filters apart", IndependentFilterBank, series="series", tick="timestamp")
register_schema("filters together", JointFilterBank, stack="stack", tick="timestamp", state="state")
register_schema("filters averaged", AveragedFilterBank, banks="banks", weights="weights")
register_schema("stacked models", StackedModels, models="models", terms="factors", unit="unit")
register_schema(
    "stacked state",
    PanelState,
    means="means",
    covariances="covariances",
    slopes="coefficients",
    shared_mean="shared_mean",
    shared_covariance="shared_covariance",
)
register_schema(
    "panel stream",
    PanelStream,
    keys="keys",
    seed="seed",
    model="_input_model",
    outline="_metadata",
    time_name="_time_name",
    places="_fitted_indices",
    caveats="_policy",
    errors="_recent_residuals",
    feed="_buffer",
    recent="_imputer_window",
    checkpoint="_checkpoint",
    newcomers="_cold_start_series",
    histories="_histories",
)
register_schema("recent", ImputerWindow, learned="imputer", grid="grid")
register_schema("grid", RegularGrid, start="start", step="step", values="values")
register_schema(
    "learned",
    FittedImputer,
    centre="center",
    spread="scale",
    frequencies="frequencies",
    groups="groups",
    autoregressions="models",
    widening="sd_inflation",
)
register_schema("group", NeighborGroup, members="series_indices", served="is_target", leads="leads")
register_schema(
    "autoregression",
    Autoregression,
    lags="lags",
    weights="weights",
    pattern="seasonal_coefficients",
)

# Panels.


def _read_factor_posterior(
    seed: int, may_join: bool, terms: Any, scales: Any, **fields: Any
) -> FactorPosterior:
    system = FactorSystem(factors=terms, noise_multipliers=scales, **fields)
    return FactorPosterior(system, seed, may_join)


register_schema(
    "shared term", SharedFactor, name="name", model="model", groups="groups", loadings="loadings"
)
register_schema(
    "noise scales",
    NoiseMultipliers,
    ticks="timestamps",
    jumps="jumps",
    spikes="spikes",
    log_volatility="log_volatility",
)
register_schema(
    "coupling",
    FactorPosterior,
    _read_factor_posterior,
    models="factor_system.models",
    rows="factor_system.rows",
    targets="factor_system.targets",
    noise="factor_system.noise",
    terms="factor_system.factors",
    scales="factor_system.noise_multipliers",
    seed="seed",
    may_join="allow_joint_state",
)
register_schema(
    "panel",
    PanelPosterior,
    keys="keys",
    pool="pool",
    seed="seed",
    model="specified_model",
    failures="failure_reasons",
    series="conditional_fits",
    population="population",
    wide="is_wide",
    members="factor_series",
    couplings="factor_posteriors",
    caveats="policy",
    empirical="uses_copula",
    newcomers="cold_start_series",
    mean_effects="mean_effects",
)
register_schema(
    "gaps", ImputedMoments, start="start", step="step", mean="mean", variance="variance"
)


def _read_imputed_series(result: SeriesPosterior | SeriesCore, gaps: ImputedMoments) -> SeriesCore:
    core = result if isinstance(result, SeriesCore) else SeriesCore.from_candidate(result)
    return SeriesCore(core.ensemble, Imputation(partial(copy.copy, gaps)))


def _read_ensemble(members: list[Any], weights: Array) -> SeriesCore | PanelCore:
    # In format 2, a candidate can have its own imputed moments, which the average does not use.
    candidates = [member.best if isinstance(member, SeriesCore) else member for member in members]
    return create_core(candidates, weights)


register_schema(
    "in network",
    ImputedSeries,
    _read_imputed_series,
    result="ensemble",
    gaps="imputed_moments",
)
register_schema(
    "caveats",
    PanelDataPolicy,
    absent="absent",
    ended="ended",
    tie_doubt="tie_error",
    ends="ends",
    end_doubt="end_error",
    ties="ties",
    first_row_ticks="first_row_timestamps",
    last_row_ticks="last_row_timestamps",
    last_observed_ticks="last_observed_timestamps",
    max_time_step="max_time_step",
)
register_schema(
    "average",
    Ensemble,
    _read_ensemble,
    members="candidates",
    weights="weights",
)
register_schema(
    "member",
    FactorSeries,
    estimates="model",
    data="data",
    alone="conditional_fit",
    couplings="factor_posteriors",
    position="series_index",
)
