"""The state of a panel under one candidate model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ..._caching import TransientCache
from ..._types import Array
from ...data.missing_data import PanelDataPolicy
from ...data.series import SeriesData
from ...estimation.executors import PredictionExecutor
from ...model.base import Model
from ..factors.posterior import FactorPosterior
from ..options import Pool
from .factor_series import FactorSeries
from .series import SeriesPosterior


@dataclass(eq=False, repr=False)
class PanelPosterior(TransientCache):
    """One candidate model, conditioned on the data of every series of a panel."""

    keys: pd.Index
    pool: Pool
    seed: int
    specified_model: Model
    failure_reasons: dict[int, str]
    conditional_fits: Sequence[SeriesPosterior]  # given the values of any shared factors
    population: dict[str, list[float]]
    is_wide: bool
    # With shared factors: each series' model and data, and a posterior per parameter set.
    factor_series: list[tuple[Model, SeriesData]]
    factor_posteriors: list[FactorPosterior]
    policy: PanelDataPolicy = field(default_factory=PanelDataPolicy)
    # Whether totals include the empirical dependence of the residuals.
    uses_copula: bool = False
    # For each key with no observations yet, the indices of similar series.
    cold_start_series: dict[int, list[int]] = field(default_factory=dict)
    # By state name, each pooled coefficient's population mean and its standard error.
    mean_effects: dict[str, list[float]] = field(default_factory=dict)
    executor: PredictionExecutor = field(default_factory=PredictionExecutor)

    @cached_property
    def fitted_indices(self) -> Array:
        """The indices in ``keys`` of the series that have observations and did not fail."""
        return np.setdiff1d(
            np.arange(len(self.keys)), [*self.failure_reasons, *self.cold_start_series]
        )

    @cached_property
    def series(self) -> dict[int, SeriesPosterior]:
        """Each fitted series given the whole panel, by its index in ``keys``."""
        series = self.conditional_fits
        if self.factor_series:
            series = [
                FactorSeries(
                    model, data, self.conditional_fits[index], self.factor_posteriors, index
                )
                for index, (model, data) in enumerate(self.factor_series)
            ]
        return dict(zip(self.fitted_indices.tolist(), series, strict=True))

    def compute_conditional_loglik(self) -> float:
        """Return the log-likelihood given the values of any shared factors."""
        return float(sum(series.loglik for series in self.conditional_fits))

    def compute_exact_loglik(self) -> float | None:
        """Return the log-likelihood with the shared factors integrated out, if it is tractable."""
        if not self.factor_posteriors:
            return self.compute_conditional_loglik()
        family = self.specified_model.family
        loglik = (
            self.factor_posteriors[0].compute_loglik()
            if family.is_kalman_exact and len(self.factor_posteriors) == 1
            else None
        )
        return loglik and loglik + float(
            sum(family.log_jacobian(series.data.y) for series in self.series.values())
        )
