"""A panel as conditionally independent Gaussian series, and the terms that link them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ..._types import Array
from ...data.time_points import TimePoints
from ...inference.bound_model import BoundModel
from ...inference.kalman import kalman
from ...inference.kalman.posterior import SmoothedPosterior
from ...inference.system.layout import get_bound_values
from ...inference.system.noise_multipliers import NoiseMultipliers
from ...model.base import Model
from ...model.tree import sum_leaves
from .terms import PanelTerm


@dataclass(eq=False)
class FactorSystem:
    """Per-series bound models and Gaussian (pseudo-)observations, and their shared factors."""

    models: Sequence[Model]
    rows: Sequence[TimePoints]
    targets: Sequence[Array]
    noise: Sequence[Array]
    factors: Sequence[PanelTerm]
    # from `Jumps` and `Volatility`, if any
    noise_multipliers: Sequence[NoiseMultipliers | None] | None = None

    @cached_property
    def loading_matrices(self) -> list[sparse.csr_array]:
        """Each term's (series, factors) loadings."""
        return [term.get_loadings() for term in self.factors]

    @cached_property
    def bound_models(self) -> list[BoundModel]:
        """Each series' `BoundModel`, all with one layout."""
        layout = BoundModel.from_model(self.models[0]).layout
        return [
            BoundModel(
                model,
                layout,
                get_bound_values(model.fill_initial_values()),
                noise_multipliers=noise_multipliers,
            )
            for model, noise_multipliers in zip(
                self.models, self.noise_multipliers or [None] * len(self.models), strict=True
            )
        ]

    def remove_noise_events(self) -> FactorSystem:
        """Return a copy with the most probable jumps and spikes subtracted from ``targets``."""
        model = self.models[0]
        layout = self.bound_models[0].layout
        if not model.has_noise_multipliers:
            return self
        event_mask = np.array([[leaf.scales_noise for leaf in model.leaves]]) @ layout.leaf_masks
        targets = [
            series_targets
            - self.condition_on_factors(index, np.zeros((1, 1))).compute_contributions(
                event_mask, None
            )[:, 0]
            for index, series_targets in enumerate(self.targets)
        ]
        models = [
            sum_leaves(leaf for leaf in model.leaves if not leaf.scales_noise)
            for model in self.models
        ]
        return FactorSystem(models, self.rows, targets, self.noise, self.factors)

    @cached_property
    def series_smoothers(self) -> list[kalman.SmoothedSignal]:
        """Each series' Kalman smoother without the shared factors."""
        return [
            kalman.SmoothedSignal(
                bound.build_system(rows), targets[None].copy(), noise[None].copy()
            )
            for bound, rows, targets, noise in zip(
                self.bound_models, self.rows, self.targets, self.noise, strict=True
            )
        ]

    def condition_on_factors(self, series_index: int, shared_signal: Array) -> SmoothedPosterior:
        """Return a series' state posterior given each column of ``shared_signal``."""
        targets = self.targets[series_index][:, None] - shared_signal
        noise = self.noise[series_index][None]
        return SmoothedPosterior(
            self.bound_models[series_index], self.rows[series_index], targets[None], noise
        )
