"""The models of a panel's series and factors as batched arrays, and their joint state."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from .._types import Array
from ..data.time_points import TimePoints, build_placeholder_row
from ..inference.bound_model import BoundModel
from ..inference.system.arrays import System, build_dense_transition
from ..inference.system.layout import get_bound_values
from ..model.base import Model
from ..model.families.base import Family
from ..panel.factors.terms import PanelTerm


class PanelState(NamedTuple):
    """The joint Gaussian distribution of all states, with the series independent given the factors.

    With f the stacked states of all factors, f ~ N(shared_mean, shared_covariance) and
    xᵢ | f ~ N(meansᵢ + coefficientsᵢ (f - shared_mean), covariancesᵢ).
    """

    means: Array
    covariances: Array
    coefficients: Array
    shared_mean: Array
    shared_covariance: Array


class StackedModels:
    """The series' bound models as one batch, with the models of their shared factors."""

    def __init__(self, models: Sequence[Model], factors: Sequence[PanelTerm], unit: float) -> None:
        self.models = models
        self.factors = factors
        self.unit = unit
        layout = BoundModel.from_model(models[0]).layout
        series_values = [get_bound_values(m.fill_initial_values()) for m in models]
        self.bound_models = [
            BoundModel(m, layout, v) for m, v in zip(models, series_values, strict=True)
        ]
        values = {
            name: {
                field: np.reshape(
                    [model_values[name][field] for model_values in series_values],
                    (1, len(series_values), -1, 1),
                )
                for field in fields
            }
            for name, fields in series_values[0].items()
        }
        self.batched_model = BoundModel(models[0], layout, values, len(models))
        self.noise_sds = values["observation"]["sd"].ravel()
        self.factor_models = [BoundModel.from_model(term.get_factor_model()) for term in factors]
        self.loading_matrices = [term.get_loadings() for term in factors]
        self._dense_loadings = [loadings.toarray() for loadings in self.loading_matrices]
        # For each term, the indices in f of its states: (factors, states).
        self.factor_state_indices = []
        self.factor_state_count = 0
        for loadings, bound in zip(self.loading_matrices, self.factor_models, strict=True):
            state_count = loadings.shape[1] * bound.layout.state_count
            self.factor_state_indices.append(
                self.factor_state_count
                + np.arange(state_count).reshape(-1, bound.layout.state_count)
            )
            self.factor_state_count += state_count
        self.initial_systems = self._build_systems(0.0)
        self._cached_transitions = (np.nan, list[Any]())

    @cached_property
    def _ranges(self) -> tuple[list[Family], Array]:
        """A family for each distinct range of values, and each series' index into them."""
        families: list[Any] = [model.family for model in self.models]
        ranges = [(*family.prediction_range, family.whole) for family in families]
        _, first, inverse = np.unique(ranges, axis=0, return_index=True, return_inverse=True)
        return [families[index] for index in first], inverse

    def group_by_range(self, rows: TimePoints) -> list[tuple[Family, Array]]:
        """Return a family and the row indices for each range of values among ``rows``."""
        families, range_indices = self._ranges
        row_ranges = range_indices[rows.get_series_indices()]
        return [(families[i], np.flatnonzero(row_ranges == i)) for i in np.unique(row_ranges)]

    def _build_systems(self, time_step: float) -> list[System]:
        rows = build_placeholder_row(time_step, self.unit, self.models[0].columns_read)
        return [
            bound.build_system(rows, 0.0) for bound in (self.batched_model, *self.factor_models)
        ]

    def repeat_for_factors(self, arrays: Sequence[Array]) -> Array:
        """Repeat each term's vector or matrix per factor, as a vector or block diagonal."""
        blocks = [
            array
            for array, state_indices in zip(arrays, self.factor_state_indices, strict=True)
            for _ in state_indices
        ]
        return np.concatenate(blocks) if blocks[0].ndim == 1 else linalg.block_diag(*blocks)

    def get_transitions(self, time_step: float) -> list[Any]:
        """Return the series' matrices, noise and offsets over ``time_step``, then those of f."""
        if (cached := self._cached_transitions)[0] != time_step:
            series_system, *factor_systems = self._build_systems(time_step)
            factor_transitions = map(
                self.repeat_for_factors,
                zip(*(build_dense_transition(s, 0) for s in factor_systems), strict=True),
            )
            cached = self._cached_transitions = (
                time_step,
                [*build_dense_transition(series_system, 0, slice(None)), *factor_transitions],
            )
        return cached[1]

    def compute_signal_weights(self, rows: TimePoints) -> tuple[Array, Array]:
        """Return each row's signal weights on its series' states, and on f."""
        series_indices = rows.get_series_indices()
        factor_weights = np.zeros((len(rows.timestamps), self.factor_state_count))
        series_design, *designs = (
            b.layout.build_timeline([rows]).design[0]
            for b in (self.batched_model, *self.factor_models)
        )
        for loadings, state_indices, design, system in zip(
            self._dense_loadings,
            self.factor_state_indices,
            designs,
            self.initial_systems[1:],
            strict=True,
        ):
            factor_weights[:, state_indices] = (
                loadings[series_indices, :, None] * design[:, None] * system.loading[0]
            )
        return series_design * self.initial_systems[0].loading[series_indices, 0], factor_weights
