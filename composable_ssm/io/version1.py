"""The migration from format 1, which held the fields of that release's classes.

This is the only place that knows those names. Each builder takes the old fields, whose own
contents have been migrated already, and returns today's object.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from ..data.frequencies import get_index_frequency
from ..data.series import SeriesData, SeriesMetadata
from ..data.time_points import TimePoints
from ..data.times import Clock
from ..estimation.log_posterior import LogPosterior
from ..estimation.problem import SeriesProblem
from ..inference.bound_model import BoundModel
from ..inference.dispatch import select_engine
from ..inference.kalman.gaussian_filter import GaussianFilter
from ..inference.kalman.smoothing import Moments
from ..inference.nonlinear.moving_horizon import HorizonFilter
from ..inference.particle.particle_filter import ParticleFilter
from ..model.base import Model
from ..model.durations import Days
from ..model.families.continuous import Gamma
from ..model.families.counts import NegativeBinomial, Poisson, ZeroInflatedPoisson
from ..model.families.links import Log
from ..model.parameter_roles import ROLES, DataScales, DefaultPrior, Interval, Role
from ..model.parameter_values import Matrix
from ..model.tree import build_tree_like, from_postfix
from ..panel.factors.posterior import FactorPosterior
from ..panel.factors.system import FactorSystem
from ..panel.factors.terms import SharedFactor
from ..panel.fitted.factor_series import FactorSeries
from ..panel.fitted.fitted_series import FittedSeries
from ..panel.fitted.panel import PanelPosterior
from ..panel.fitted.sampled_series import SampledSeries
from ..results.stream import Stream
from ..streaming.filter_banks import FilterMixture
from ..streaming.outlier_gate import OutlierGate
from ..streaming.reorder_buffer import ReorderBuffer
from .codec import SCHEMAS, Builders
from .schemas import read_series_data
from .version2 import migrate_regression


def _read_series_data(index: pd.Index, y: Array, **fields: Any) -> SeriesData:
    return read_series_data(
        times=index, y=y, paths={}, calendar=get_index_frequency(index, ~np.isnan(y)), **fields
    )


def _assign_output_names(model: Model, names: tuple[Any, ...]) -> Model:
    """Copy output ``names``, which format 1 stored only with the data, into ``model``."""
    if not names or names == tuple(range(len(names))):
        return model
    leaves = [
        leaf._replace(output_names=names) if leaf.output_count > 1 else leaf
        for leaf in model.leaves
    ]
    return build_tree_like(model, leaves)


def _read_fit(
    model: Model, given: Model, resolved: Model, readings: SeriesData, **fields: Any
) -> FittedSeries:
    model, given, resolved = (
        _assign_output_names(m, readings.outputs) for m in (model, given, resolved)
    )
    return FittedSeries(model, given, resolved, readings, **fields)


def _restore_prior_median(role: Role, scales: DataScales) -> DataScales:
    """Adjust ``scales`` so that a slope's default prior has its format 1 median."""
    medians = {
        ROLES["slope_diffusion"]: scales.sd / 2 / scales.span**1.5,
        ROLES["initial_slope_sd"]: scales.diffuse_sd / scales.span,
    }
    if role not in medians:
        return scales
    return scales._replace(
        diffuse_sd=scales.diffuse_sd * medians[role] / role.compute_prior_moments(scales)[0]
    )


def _read_posterior(
    given: Model, resolved: Model, readings: SeriesData, points: Array, **fields: Any
) -> SampledSeries:
    # Format 1 stored draws in the optimizer's coordinates, which depend on the data scales.
    problem = SeriesProblem.from_model(resolved, *readings.engine_data)
    for name, (_, role) in resolved._parameters.items():
        scales_by_name = problem.resolved.scales
        scales_by_name[name] = [
            _restore_prior_median(role, scales) for scales in scales_by_name[name]
        ]
    vectors = LogPosterior([problem], select_engine(None, resolved)).to_vectors(points, 0)
    given, resolved = (_assign_output_names(model, readings.outputs) for model in (given, resolved))
    method, seed, particles, asked = (
        fields[name] for name in ("method", "seed", "particles", "asked")
    )
    return SampledSeries(given, resolved, readings, method, seed, vectors, particles, asked)


def _read_gaussian_filter(
    model: Model, state: Moments, tick: float, early: Any, unscented: bool = False
) -> GaussianFilter:
    bound = BoundModel.from_model(model).with_linearization(unscented=unscented)
    return GaussianFilter(bound, tick, state, None if early is None else tuple(early))


def _read_particle_filter(model: Model, early: None, **fields: Any) -> ParticleFilter:
    return SCHEMAS[ParticleFilter].read(model=model, unscented=True, **fields)


def _read_stream(
    model: Model, loglik: float, clock: Clock, used: Any, seed: int, filters: Any, outputs: Any
) -> Stream:
    metadata = SeriesMetadata(clock, used, outputs, frequency=None)
    bank = FilterMixture(list(filters), np.full(len(filters), 1 / len(filters)), seed)
    return Stream(
        _assign_output_names(model, outputs),
        seed,
        metadata,
        ReorderBuffer(OutlierGate(bank, loglik)),
    )


def _read_panel_result(
    keys: pd.Index, pool: Any, seed: int, fitted: Array, **fields: Any
) -> PanelPosterior:
    order = "given", "reasons", "alone", "population", "wide", "members", "linked"
    return PanelPosterior(keys, pool, seed, *(fields[name] for name in order))


def _read_neural_network(**fields: Any) -> Any:
    readers = {schema.name: schema.read for schema in SCHEMAS.values()}
    if "network" not in readers:
        raise ValueError("The file holds a network. Import composable_ssm.neural, then load again.")
    return readers["network"](**fields | {"scaling": readers["scaling"](**fields["scaling"])})


def _make_family_reader(cls: Any) -> Any:
    """Return a builder that drops the default log link, which format 1 always stored."""
    return lambda link, **fields: cls(link=None if isinstance(link, Log) else link, **fields)


OBJECT_BUILDERS: Builders = {
    **{
        kind.__name__: _make_family_reader(kind)
        for kind in (Gamma, NegativeBinomial, Poisson, ZeroInflatedPoisson)
    },
    "Sum": lambda postfix: from_postfix(postfix),
    "Regression": migrate_regression,
    "Days": Days,
    "Matrix": Matrix,
    "Interval": Interval,
    "DefaultPrior": DefaultPrior,
    "Clock": Clock,
    "Rows": partial(SCHEMAS[TimePoints].read, output=None, series=None),
    "Readings": _read_series_data,
    "Fit": _read_fit,
    "Posterior": _read_posterior,
    "Moments": Moments,
    "Filter": _read_gaussian_filter,
    "LinearisingFilter": _read_gaussian_filter,
    "ParticleFilter": _read_particle_filter,
    "SimulatingFilter": _read_particle_filter,
    "HorizonFilter": lambda model, early, tick, **fields: HorizonFilter(
        BoundModel.from_model(model), timestamp=tick, **fields
    ),
    "Stream": _read_stream,
    "Term": SharedFactor,
    "Coupling": lambda terms, **fields: FactorSystem(factors=terms, **fields),
    "Linked": lambda coupling, seed, may_join: FactorPosterior(coupling, seed, may_join),
    "Member": lambda model, readings, alone, linked, series: FactorSeries(
        model, readings, alone, linked, series
    ),
    "PanelResult": _read_panel_result,
    "Scaling": dict,
    "Network": _read_neural_network,
}
TAG_BUILDERS: Builders = {"levels": pd.MultiIndex.from_arrays}
