"""The filter banks with which streams start."""

import numpy as np

from .. import _limits
from ..data.time_points import build_placeholder_row
from ..model.parameter_roles import REAL
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.series_core import SeriesCore
from ..streaming.averaged_filter_bank import AveragedFilterBank
from ..streaming.filter_banks import IndependentFilterBank
from ..streaming.outlier_gate import FilterBank, ObservationBatch
from ..streaming.panel_filter import JointFilterBank
from ..streaming.stacked_models import StackedModels
from .filter_banks import FilterMixture

# With more states than this, each series' own filter is quicker than dense steps for all.
_MAX_DENSE_STATES = 40
# The limit on series × distinct times that a stream with shared terms filters when it starts.
_MAX_REPLAY_SIZE = 200_000_000

# The number of posterior draws in a stream.
_STREAM_DRAW_COUNT = 32


def create_series_bank(core: SeriesCore) -> tuple[FilterMixture, float]:
    """Return the filters at the last observation, and the best candidate's log-likelihood."""
    filters = []
    weights = []
    logliks = []
    for candidate, weight in zip(*core.ensemble, strict=True):
        bound_models = candidate.build_bound_models(_STREAM_DRAW_COUNT)
        data = candidate.data.engine_data
        runs = [candidate.create_filter(bound).filter_rows(*data) for bound in bound_models]
        filters += [final_filter for _, final_filter in runs]
        weights += [weight / len(runs)] * len(runs)
        logliks.append(
            float(np.mean([filter_output.log_density.sum() for filter_output, _ in runs]))
        )
    return FilterMixture(filters, np.array(weights), core.best.seed), logliks[0]


def create_panel_bank(core: PanelCore, timestamp: float) -> FilterBank:
    """Return the filters of a panel's series at ``timestamp``, that of its last observation."""
    if not core.best.factor_posteriors:
        return _create_independent_bank(core, timestamp)
    indices = [index for index, member in enumerate(core.members) if _can_filter(member, core)]
    if not indices:
        raise ValueError(
            "Shared terms stream under a Gaussian, LogNormal or Power family that fits every "
            "series, without Jumps or Volatility. For this model, use the result's update."
        )
    banks = [_create_joint_bank(core.members[index]) for index in indices]
    if len(banks) == 1:
        return banks[0]
    weights = core.ensemble.weights[core.metadata.fitted_indices][:, indices]
    weights[~weights.any(axis=1), 0] = 1.0
    return AveragedFilterBank(banks, weights / weights.sum(axis=1, keepdims=True))


def _create_independent_bank(core: PanelCore, timestamp: float) -> FilterBank:
    model = core.best.conditional_fits[0].model
    series = [create_series_bank(series)[0] for series in core.series]
    filters = [bank.filters[0] for bank in series]
    is_gaussian = (
        model.family.is_kalman_exact
        and model.family.censoring_limits == REAL
        and not model.has_noise_multipliers
    )
    if (
        not is_gaussian
        or any(data.is_censored for data in core.series_data)
        or len(core.members) > 1
        or len(series[0].filters) > 1
        or filters[0].bound.layout.state_count > _MAX_DENSE_STATES
    ):
        return IndependentFilterBank(series, timestamp)
    unit = core.metadata.clock.unit
    now = build_placeholder_row(timestamp, unit, model.columns_read)
    states = [last.filter_rows(now, np.full(1, np.nan))[1].get_state_moments() for last in filters]
    stack = StackedModels([last.bound.model for last in filters], [], unit)
    return JointFilterBank.from_initial_state(stack, timestamp, states)


def _can_filter(member: PanelCore, core: PanelCore) -> bool:
    """Tell whether one alternative has a joint filter for all the series of ``core``."""
    model = member.series[0].model
    is_gaussian = model.family.is_kalman_exact and not model.has_noise_multipliers
    return (
        bool(member.best.factor_posteriors)
        and is_gaussian
        and np.array_equal(member.metadata.fitted_indices, core.metadata.fitted_indices)
    )


def _create_joint_bank(member: PanelCore) -> JointFilterBank:
    factor_system = member.best.factor_posteriors[0].factor_system
    parts = []
    for series_index, data in enumerate(member.series_data):
        rows, y = data.observed
        parts.append(ObservationBatch(rows.with_series_index(series_index), y))
    past = ObservationBatch.concatenate(parts)
    work = len(parts) * len(np.unique(past.rows.timestamps))
    _limits.enforce_limit(
        work, _MAX_REPLAY_SIZE, "series × distinct times", "Round the times to a grid."
    )
    stack = StackedModels(factor_system.models, factor_system.factors, member.metadata.clock.unit)
    start = JointFilterBank.from_initial_state(stack, past.rows.timestamps.min())
    return start.filter_signals(past.take_rows(np.argsort(past.rows.timestamps, kind="stable")))[2]
