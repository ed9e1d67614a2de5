"""The updates, diagnostics and summary common to `Fit` and `Posterior`."""

from abc import abstractmethod
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd

from .. import _limits
from .._progress import show_elapsed_time
from .._random import Seed
from ..data.observation_inputs import Inputs, normalize_inputs
from ..data.tables import set_time_index
from ..inference.bound_model import BoundModel
from ..inference.kalman.intervals import STREAM_UNSUPPORTED_MESSAGE
from ..inference.options import Method
from ..inference.predictive import diagnostics
from ..inference.predictive.cdf import compute_cdf_bounds, compute_two_sided_p_value
from ..inference.predictive.summary import summarize_mixtures
from ..inference.simulation import simulate_rows
from ..model.params import Params
from ..panel.fitted.effect_names import get_effect_names
from ..panel.fitted.queries import build_data_query
from ..panel.fitted.series import SeriesPosterior
from ..panel.fitted.series_core import SeriesCore
from ..streaming.covariates import create_stream_history
from ..streaming.initial_banks import create_series_bank
from ..streaming.reorder_buffer import ReorderBuffer
from .effect_methods import EffectsMixin
from .ensemble_view import EnsembleView
from .fallback import fall_back_without_X
from .forecaster import map_over_outputs
from .plotting import PlottingMixin
from .stream import Stream
from .summary import (
    Summary,
    build_model_notes,
    build_weight_notes,
    iter_parameter_rows,
    render_html_card,
)

# The view of each kind of `SeriesPosterior`. Subclasses of `Result` add themselves.
_VIEW_CLASSES: dict[type, type[Result]] = {}


def create_series_view(core: SeriesCore) -> Any:
    """Return the `Result` that labels ``core``."""
    return _VIEW_CLASSES[type(core.best)](core)


class Result(PlottingMixin, EffectsMixin, EnsembleView[SeriesCore]):
    """The base class of `Fit` and `Posterior`."""

    def __init_subclass__(cls, *, view_of: type[SeriesPosterior] | None = None) -> None:
        super().__init_subclass__()
        if view_of is not None:
            _VIEW_CLASSES[view_of] = cls

    @classmethod
    def _from_core(cls, core: SeriesCore) -> Self:
        return create_series_view(core)

    @property
    def method(self) -> Method | None:
        """The inference method that was requested, or None for the default."""
        return self.core.best.method

    @property
    def priors(self) -> Params:
        """Each parameter's prior, or its value if it was not estimated."""
        return self.core.best.priors.parameters

    @property
    @show_elapsed_time("Computing the likelihood")
    def loglik(self) -> float:
        """The log-likelihood of `model`, with all constants; given any shared factors' values."""
        return self.core.best.loglik

    @show_elapsed_time("Updating")
    def update(
        self, new: Any, refit: bool = False, *, t: Any = None, **inputs: Unpack[Inputs]
    ) -> Self:
        """Return a new result that also includes the observations ``new``.

        Parameters
        ----------
        new, t, **inputs
            As ``y``, ``t`` and the inputs of `fit`. An observation at an existing time replaces the
            old one.
        refit : bool
            Re-optimize, starting from the old estimates. Otherwise the parameters, the weights of
            any alternatives and the initial values are unchanged.
        """
        if self._output is not None:
            raise ValueError("One output cannot be updated by itself. Update the whole result.")
        if self.model.family.derived_inputs:
            raise ValueError(
                "A result with family=Events() cannot be updated by itself. Refit the whole "
                "result: call cs.fit on all event times."
            )
        y, t, arguments = set_time_index(new, t, normalize_inputs(inputs))
        return self._update_with_fallback(
            lambda result, inputs: self._from_core(result.core.update(y, t, inputs, refit=refit)),
            arguments,
            has_covariates="X" in arguments,
        )

    @fall_back_without_X
    @show_elapsed_time("Filtering")
    def stream(self, guard: float | None = 1e-9, lateness: Any = None) -> Stream:
        """Return an online filter that goes on from the last observation.

        Parameters
        ----------
        guard : float or None
            A value with a lower p-value is marked ``set_aside`` and ignored. Three outliers
            that agree restart the level. A time that skips several steps is undone if the next
            observation is earlier, and one over ten spans of the data ahead waits for it.
            With None, the stream is exactly `filter`.
        lateness : duration or float, optional
            Rows up to this late give the same state as if they had come in order.
        """
        data = self.core.data
        if self.core.aggregate:
            raise ValueError(STREAM_UNSUPPORTED_MESSAGE)
        buffer = ReorderBuffer.from_bank(
            *create_series_bank(self.core),
            data.observed[0].timestamps[0],
            data.clock,
            guard,
            lateness,
        )
        history = create_stream_history(self.core.input_model, data, buffer)
        return Stream(self.model, self.seed, data.get_metadata(), buffer, history)

    @map_over_outputs
    @show_elapsed_time("Drawing paths")
    def prior_predictive(self, n: int = 100, *, seed: Seed = None) -> pd.DataFrame:
        """Draw ``n`` series at the observation times, from the prior predictive distribution."""
        BoundModel.from_model(self.model)  # raises for a series with shared factors
        posterior = self.core.best.log_posterior
        rng = self._create_rng("prior", seed)
        rows = self.core.output_data.observed[0]
        draw_count = _limits.validate_integer(n, "n")
        _limits.enforce_limit(
            draw_count * len(rows.timestamps),
            _limits.MAX_FLOATS,
            "numbers",
            "Ask for fewer series.",
        )
        points = posterior.to_points(posterior.space.sample_prior(draw_count, rng), 0)
        with np.errstate(over="ignore"):
            draws = [
                simulate_rows(posterior.bind_points(point[None]), rows, rng)[0] for point in points
            ]
        return pd.DataFrame(np.transpose(draws), self.core.output_data.times)

    @map_over_outputs
    @show_elapsed_time("Drawing paths")
    def posterior_predictive(self, n: int = 100, *, seed: Seed = None) -> pd.DataFrame:
        """Draw ``n`` replicate series at the observation times, given the data."""
        index, rows = build_data_query(
            self.core, self.core.output_data.observed_order, "observation"
        )
        rng = self._create_rng("paths", seed)
        return pd.DataFrame(
            self._predictor.draw_paths(rows, n, "observation", rng, self._output), index
        )

    @map_over_outputs
    @show_elapsed_time("Filtering")
    def residuals(self, *, seed: Seed = None) -> Any:
        """Return each observation's one-step quantile residual, in time order.

        That is Φ⁻¹(P(observation ≤ y)), randomized within the step of the cdf for counts. Under a
        correct model these are independent standard normals. They use the filter of ``method``.
        """
        return pd.Series(
            self.core.compute_residuals(seed), self.core.output_data.times, name="residual"
        )

    @show_elapsed_time("Finding anomalies")
    def anomalies(self, alpha: float = 0.001) -> pd.DataFrame:
        """Return the improbable observations, with ``y``, ``expected`` and ``p_value``.

        Each observation is tested against its leave-one-out prediction, so a spike cannot mask
        itself. Those with a two-sided p-value under one in a million are also excluded from their
        neighbors' predictions. A correct model flags a fraction of about ``alpha`` of valid
        observations.
        """
        if not 0 < alpha <= 1:
            raise ValueError(f"alpha must be above 0 and at most 1, such as 0.001, not {alpha!r}.")
        if names := self._visible_outputs:
            return pd.concat(
                {name: self[name].anomalies(alpha) for name in names}, names=["output"]
            )
        y, mixtures = self.core.predict_observations(alpha)
        expected = summarize_mixtures(mixtures, "mean", [])[0]
        p_value = compute_two_sided_p_value(
            *compute_cdf_bounds(mixtures, y, self.core.censoring_sides)
        )
        frame = pd.DataFrame(
            {"y": y, "expected": expected, "p_value": p_value}, self.core.output_data.times
        )
        return frame[p_value <= alpha]

    def _repr_html_(self) -> str:
        values = pd.Series(dict(self.params), name="value")
        title = f"{type(self).__name__} of {len(self.core.output_data.times):,} observations"
        return render_html_card(title, self.weights, values.to_frame())

    @abstractmethod
    def summary(self, level: float = 0.95) -> Summary:
        """Return a table of every parameter, with intervals, units and priors."""

    def _build_summary(
        self, estimates: pd.DataFrame, level: float, method_description: str, notes: list[str]
    ) -> Summary:
        """Join the columns of ``estimates`` with a row for every parameter and effect."""
        data = self.core.output_data
        family = self.model.family
        rows = dict(
            iter_parameter_rows(
                self.core.best.specified_model,
                self.core.best.priors,
                self.model,
                in_days=data.clock.in_days,
            )
        )
        effects = self.coefficients(level).rename(columns={"mean": "estimate"})
        for name, (_, effect) in zip(get_effect_names(self.model), effects.iterrows(), strict=True):
            rows[name] = {
                **effect[["estimate", "lower", "upper"]],
                "units": "per unit",
                "prior": "",
            }
        frame = estimates.combine_first(pd.DataFrame.from_dict(rows, orient="index")).reindex(
            list(rows)
        )
        columns = [
            "estimate",
            *estimates.columns.drop("estimate", errors="ignore"),
            "units",
            "prior",
        ]
        heading = (
            f"{self.core.best.specified_model!r}\n"
            f"{type(family).__name__} family, {family.scale_name} link; "
            f"{len(data.times):,} observations; log-likelihood {self.loglik:.2f}\n"
            f"{method_description}; {level * 100:g}% intervals"
        )
        aliases = diagnostics.find_aliased_harmonics(self.model, data.observed[0])
        notes = (
            build_model_notes(self.core.best.specified_model, self.core.best.priors, aliases)
            + notes
        )
        notes += build_weight_notes(self.weights)
        return Summary.from_frame(frame[columns], heading, notes)
