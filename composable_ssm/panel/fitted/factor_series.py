"""The state of one series of a panel with shared factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from ...data.ranges import relax_model
from ...data.series import SeriesData
from ...inference.predictive.mixture import PredictiveMixture
from ...inference.predictive.predictor import Predictor, make_predictive_mixture
from ...inference.switching.posterior import SwitchingPosterior
from ...model.base import Model
from ..factors.posterior import FactorPosterior
from ..factors.series_posterior import FactorSeriesPosterior, build_series_posterior
from .series import SeriesPosterior


@dataclass(eq=False, repr=False)
class FactorSeries(SeriesPosterior):
    """A series given the whole panel, through the posterior of the shared factors."""

    model: Model
    data: SeriesData
    conditional_fit: SeriesPosterior  # given the shared factors' values
    factor_posteriors: Sequence[FactorPosterior]
    series_index: int

    def __post_init__(self) -> None:
        self.model = relax_model(self.model, self.data.y)
        self.seed = self.conditional_fit.seed
        self.method = self.conditional_fit.method
        self.specified_model = self.conditional_fit.specified_model
        self.priors = self.conditional_fit.priors

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(
            [
                build_series_posterior(factor_posterior, self.series_index, self.model)
                for factor_posterior in self.factor_posteriors
            ]
        )

    @cached_property
    def loglik(self) -> float:
        """The series' log-likelihood, conditional on the shared factors' values."""
        return self.conditional_fit.loglik

    def get_switching_posterior(self) -> SwitchingPosterior:
        return self.conditional_fit.get_switching_posterior()

    def predict_observations(self, alpha: float | None, output: int) -> list[PredictiveMixture]:
        posterior = FactorSeriesPosterior(self.factor_posteriors[0], self.series_index, self.model)
        return [
            make_predictive_mixture(
                posterior.bound, posterior.compute_leave_one_out(), self.data.observed[0], 0
            )
        ]

    @property
    def conditional_posterior(self) -> SeriesPosterior:
        return self.conditional_fit

    def is_reliable(self) -> bool:
        return self.conditional_fit.is_reliable()

    def with_data(self, data: SeriesData, *, refit: bool) -> Self:
        raise ValueError("A series that shares terms is updated with its panel. Use that result's.")
