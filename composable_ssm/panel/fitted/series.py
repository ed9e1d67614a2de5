"""The state of one series under one candidate model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ..._caching import TransientCache
from ..._random import create_generator
from ...data.series import SeriesData
from ...estimation.dispatch import build_log_posterior
from ...estimation.log_posterior import LogPosterior
from ...estimation.problem import SeriesProblem
from ...inference.base import Filter, ZeroLikelihoodError
from ...inference.bound_model import BoundModel
from ...inference.dispatch import select_engine
from ...inference.engines import Engine
from ...inference.options import Method
from ...inference.predictive import diagnostics
from ...inference.predictive.mixture import PredictiveMixture
from ...inference.predictive.predictor import Predictor, make_predictive_mixture
from ...inference.switching.posterior import SwitchingPosterior
from ...model.base import Model

# The number of posterior draws in residuals and anomaly tests.
_DIAGNOSTIC_DRAW_COUNT = 16


class SeriesPosterior(TransientCache, ABC):
    """One candidate model, conditioned on the data of one series.

    The subclasses differ in how they hold the parameters: `FittedSeries` as an estimate,
    `SampledSeries` as draws, and `FactorSeries` together with a panel's shared factors.
    """

    model: Model  # bound to the estimates, or to the posterior medians
    specified_model: Model  # as the user wrote it
    priors: Model  # with data-dependent default priors and initial values
    data: SeriesData
    method: Method | None
    seed: int

    @property
    @abstractmethod
    def predictor(self) -> Predictor:
        """The mixture of state posteriors over the parameter values."""

    @abstractmethod
    def with_data(self, data: SeriesData, *, refit: bool) -> Self:
        """Return a copy that is conditioned on ``data``; with ``refit``, also re-estimated."""

    @abstractmethod
    def is_reliable(self) -> bool:
        """Return whether the optimizer or the sampler converged."""

    @property
    def conditional_posterior(self) -> SeriesPosterior:
        """The same series, given the values of any shared factors."""
        return self

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return the generator for ``purpose``, derived from `seed`."""
        return create_generator(self.seed, purpose)

    @cached_property
    def engine(self) -> Engine:
        """The inference engine for `method`."""
        return select_engine(self.method, self.priors, censored=self.data.is_censored)

    @cached_property
    def log_posterior(self) -> LogPosterior:
        """The log posterior density of the free parameters."""
        return build_log_posterior(
            [SeriesProblem.from_model(self.priors, *self.data.engine_data)], self.engine
        )

    @cached_property
    def loglik(self) -> float:
        """The log-likelihood of `model`, with all constants."""
        data = self.data
        bound = BoundModel.from_model(self.model)
        with translate_likelihood_errors(lambda: data.times):
            return self.engine.compute_loglik(
                bound, *data.engine_data, lambda: self.create_rng("loglik")
            )

    def build_bound_models(self, max_count: int) -> list[BoundModel]:
        """Return the bound model, or up to ``max_count`` posterior draws of it."""
        return [BoundModel.from_model(self.model)]

    def create_filter(self, bound: BoundModel) -> Filter:
        """Return the causal filter of `method`."""
        return self.engine.create_filter(bound, lambda: self.create_rng("filter"))

    def get_switching_posterior(self) -> SwitchingPosterior:
        """Return the state posterior under `model`, which has `Jumps`."""
        posterior = self.predictor.posteriors[0]
        if len(self.predictor.posteriors) > 1 or not isinstance(posterior, SwitchingPosterior):
            posterior = self.engine.compute_posterior(
                BoundModel.from_model(self.model),
                *self.data.engine_data,
                lambda: self.create_rng("states"),
            )
        assert isinstance(posterior, SwitchingPosterior)
        return posterior

    def approximate_one_step_predictions(self) -> list[PredictiveMixture]:
        """Return one-step predictive mixtures for a copula, which need not be strictly causal."""
        return self.predict_observations(None, 0)

    def predict_observations(self, alpha: float | None, output: int) -> list[PredictiveMixture]:
        """Return the predictive mixtures of the observations of ``output`` under `model`.

        They are one-step-ahead if ``alpha`` is None, and otherwise leave-one-out, for a test at
        level ``alpha``.
        """
        bound_models = self.build_bound_models(_DIAGNOSTIC_DRAW_COUNT)
        mixtures = []
        rows, y = self.data.engine_data
        y = self.model.family.round_observations(y)
        is_selected = ~np.isnan(y) & (rows.output is None or rows.output == output)
        for bound in bound_models:
            if alpha is None:
                signal = self.create_filter(bound).filter_rows(rows, y)[0].signal
            else:
                signal = diagnostics.predict_leave_one_out(self.engine, bound, rows, y, alpha)
            arguments = signal.take(is_selected), rows.take_rows(is_selected), output
            mixtures.append(make_predictive_mixture(bound, *arguments, 1 / len(bound_models)))
        return mixtures


@contextmanager
def translate_likelihood_errors(get_times: Callable[[], pd.Index]) -> Iterator[None]:
    """Re-raise `ZeroLikelihoodError` as a ValueError with the row's time from ``get_times()``."""
    try:
        yield
    except ZeroLikelihoodError as error:
        raise ValueError(
            f"No particle or state explains the observation at time {get_times()[error.row]}: it "
            "has no density under the model. Check that observation and the model's noise, or use "
            "more particles or proposal='guided'."
        ) from None
