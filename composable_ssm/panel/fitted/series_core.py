"""The state behind the result for one series."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from ..._caching import TransientCache
from ..._random import Seed, create_generator
from ..._types import Array
from ...data import grids
from ...data.covariate_history import CovariateHistory
from ...data.covariates import Continuation
from ...data.imputed_rows import merge_series
from ...data.periods import Aggregate
from ...data.series import SeriesData
from ...data.series_reader import read_series
from ...data.time_points import TimePoints
from ...inference.bound_model import Quantity
from ...inference.kalman.intervals import compute_interval_ends
from ...inference.predictive.cdf import compute_quantile_residuals
from ...inference.predictive.leading_rows import LeadingRowsPredictor
from ...inference.predictive.mixture import Kind, PredictiveMixture
from ...inference.predictive.predictor import Predictor
from ...model.alternatives import merge_input_leaves, select_inputs
from ...model.base import Model
from ..factors.cross_series import PreparedPosteriors, replace_links
from ..imputation.imputed_posterior import ImputedMoments, attach_imputation
from ..pooling.short_series import find_short_series
from .ensemble import Ensemble
from .series import SeriesPosterior
from .time_axis import TimeAxis

# With fewer distinct times, a gap in a series cannot be told from its spacing.
_MIN_SPACING_TIMES = 3


class Imputation(NamedTuple):
    """The moments that a series' neighbors give for its missing values, to ``last_timestamp``."""

    get_moments: Callable[[], ImputedMoments]
    last_timestamp: float = np.inf


class ImputedSeries(NamedTuple):
    """The saved form of a `SeriesCore` that has an `Imputation`."""

    ensemble: Any  # from `Ensemble.to_serializable`
    imputed_moments: ImputedMoments


@dataclass(eq=False, repr=False)
class SeriesCore(TransientCache):
    """One series under an ensemble of candidates. `Fit` and `Posterior` are views of it."""

    ensemble: Ensemble[SeriesPosterior]
    imputation: Imputation | None = None
    output: int | None = None  # the index of the selected output, or None for all outputs
    selected_data: SeriesData | None = None  # the rows of the selected output

    @classmethod
    def from_candidate(
        cls, candidate: SeriesPosterior, imputation: Imputation | None = None
    ) -> Self:
        """Return the core whose only candidate is ``candidate``."""
        return cls(Ensemble([candidate], np.ones(1)), imputation)

    def to_serializable(self) -> Any:
        """Return the object to save."""
        ensemble = self.ensemble.to_serializable()
        if self.imputation is None:
            return ensemble
        return ImputedSeries(ensemble, self.imputation.get_moments())

    @property
    def best(self) -> SeriesPosterior:
        """The highest-weight candidate."""
        return self.ensemble.best

    @property
    def model(self) -> Model:
        """The bound model of `best`."""
        return self.best.model

    @property
    def members(self) -> list[SeriesCore]:
        """A core for each candidate alone, by descending weight."""
        if len(self.ensemble.candidates) == 1:
            return [self]
        members = [
            self.from_candidate(candidate, self.imputation)
            for candidate in self.ensemble.candidates
        ]
        if self.output is None:
            return members
        return [member.select_output(self.output) for member in members]

    @property
    def mean_weights(self) -> Array:
        """Each candidate's weight."""
        return self.ensemble.weights

    @cached_property
    def data(self) -> SeriesData:
        """The data of every output, with the covariates and local times of every candidate."""
        best, *others = self.ensemble.candidates
        if not others:
            return best.data
        rows = best.data.rows
        for candidate in others:
            other_rows = candidate.data.rows
            rows = rows._replace(
                X=other_rows.X | rows.X,
                local_times=(other_rows if candidate.model.needs_local_time else rows).local_times,
                paths={**other_rows.paths, **rows.paths},
            )
        # The noise that imputation adds is on the scale of one candidate's family.
        noise_sd = rows.observation_inputs.get("noise_sd", np.nan)
        if not all(
            np.array_equal(
                other.data.rows.observation_inputs.get("noise_sd", np.nan), noise_sd, equal_nan=True
            )
            for other in others
        ):
            inputs = rows.observation_inputs
            rows = rows._replace(
                observation_inputs={name: inputs[name] for name in inputs if name != "noise_sd"}
            )
        history = None
        if any(candidate.data.stored_history for candidate in self.ensemble.candidates):
            history = reduce(
                CovariateHistory.merge, [other.data.history for other in others], best.data.history
            )
        return replace(best.data, rows=rows, stored_history=history)

    @property
    def output_data(self) -> SeriesData:
        """The data of the selected output, or of all outputs if none is selected."""
        return self.selected_data or self.data

    @property
    def aggregate(self) -> Aggregate | None:
        """The aggregate of interval observations (``"sum"`` or ``"mean"``), or None."""
        return getattr(self.model.family, "aggregate", None)

    @cached_property
    def input_model(self) -> Model:
        """A model that uses every column of ``X``, and local time, if any candidate does."""
        return merge_input_leaves([candidate.model for candidate in self.ensemble.candidates])

    @property
    def time_axis(self) -> TimeAxis:
        """The times at which to forecast and to interpolate."""
        data = self.data
        interval_end = None
        if self.aggregate:
            interval_end = data.clock.to_times(compute_interval_ends(data.observed[0])[-1:])[0]
        return TimeAxis(
            data.clock,
            data.index.name,
            data.times[-1],
            lambda: data.frequency,
            lambda: (self.output_data.times[0], self.output_data.times[-1]),
            interval_end,
        )

    @cached_property
    def best_predictor(self) -> Predictor:
        """The predictor of `best` alone, whose states and components are those of `model`."""
        return self.best.predictor

    @cached_property
    def predictor(self) -> Predictor:
        """The weighted mixture of all candidates' state posteriors, with any imputation."""
        candidates, weights = self.ensemble
        mixed = Predictor.from_predictors(
            [candidate.predictor for candidate in candidates], weights
        )
        mixed = self._cover_leading_rows(mixed, lambda core: core.predictor)
        return mixed if self.imputation is None else attach_imputation(mixed, *self.imputation)

    def _cover_leading_rows(
        self, predictor: Predictor, select: Callable[[SeriesCore], Predictor]
    ) -> Predictor:
        """Extend ``predictor``, which is ``select(self)``, to rows before the first observation."""
        data = self.data
        if not data.keeps_missing_rows or data.keeps_leading_rows:
            return predictor
        first_timestamp = data.observed[0].timestamps.min(initial=np.inf)
        if not (data.rows.timestamps < first_timestamp).any():
            return predictor
        return LeadingRowsPredictor(predictor, first_timestamp, lambda: select(self._extended_core))

    @cached_property
    def _extended_core(self) -> SeriesCore:
        """A copy with its initial values at the first row, instead of the first observation."""
        return self.with_data(
            lambda candidate: replace(candidate.data, keeps_leading_rows=True), refit=False
        )

    def with_data(
        self, get_data: Callable[[SeriesPosterior], SeriesData], *, refit: bool
    ) -> SeriesCore:
        """Condition each candidate on ``get_data(candidate)``; drop any that rejects it."""
        return SeriesCore(
            self.ensemble.map_candidates(
                lambda candidate: candidate.with_data(get_data(candidate), refit=refit)
            )
        )

    def update(self, y: Any, t: Any, inputs: Mapping[str, Any], *, refit: bool) -> SeriesCore:
        """Return a core that also has the observations ``y``, as given by `set_time_index`."""

        def merge_rows(candidate: SeriesPosterior) -> SeriesData:
            selected = select_inputs(candidate.model, [self.input_model], inputs)
            old = candidate.data
            new = read_series(candidate.model, y, t, selected, old.clock, Continuation(old.history))
            return merge_series(candidate.model, old, new)

        return self.with_data(merge_rows, refit=refit)

    def select_output(self, output: int) -> SeriesCore:
        """Return a copy for the output with index ``output``."""
        self.predictor  # noqa: B018  # cache it now, so that all outputs share it
        selected = copy.copy(self)
        selected.output = output
        selected.selected_data = self.data.select_output(output)
        return selected

    def inherit_spacing(self, longest: SeriesData) -> SeriesCore:
        """Return this core, at the spacing of its panel's ``longest`` series if it has none."""
        data = self.data
        row_counts = np.array([len(data.times), len(longest.times)])
        if not find_short_series(row_counts)[0] or not np.ptp(longest.observed[0].timestamps):
            return self
        times = data.times.unique()
        if len(times) >= _MIN_SPACING_TIMES:
            expected = grids.build_future_times(
                times[0], data.clock, len(times) - 1, longest.frequency
            )
            if not (expected == times[1:]).all():
                return self
        spaced = copy.copy(self)
        spaced.data = replace(data, index_frequency=longest.frequency)
        candidates = [copy.copy(candidate) for candidate in self.ensemble.candidates]
        for candidate in candidates:
            candidate.data = replace(candidate.data, index_frequency=longest.frequency)
        spaced.ensemble = Ensemble(candidates, self.ensemble.weights)
        return spaced

    def with_prepared_factors(self, links: PreparedPosteriors) -> SeriesCore:
        """Return a copy whose predictors use the result of `JointPredictor.prepare_queries`."""
        if not links:
            return self
        prepared = copy.copy(self)
        prepared.predictor = replace_links(self.predictor, links)
        prepared.best_predictor = replace_links(self.best_predictor, links)
        return prepared

    def find_member_with(self, leaf_type: type, message: str) -> SeriesCore:
        """Return the highest-weight member with a ``leaf_type`` leaf, or raise ``message``."""
        for member in self.members:
            if any(isinstance(leaf, leaf_type) for leaf in member.model.leaves):
                return member
        raise ValueError(f"{message}, and fit again.")

    def create_rng(self, purpose: str, seed: Seed = None) -> np.random.Generator:
        """Return the generator for ``purpose``, derived from ``seed`` or else the fit's seed."""
        return create_generator(self.best.seed if seed is None else seed, purpose)

    def predict(self, rows: TimePoints, kind: Kind, probabilities: Sequence[float]) -> Array:
        """Return the mean, sd and quantiles of the selected output, as (statistics, rows)."""
        rng = self.create_rng("predict")
        return self.predictor.predict(rows, kind, probabilities, rng, self.output or 0)

    def summarize_quantity(
        self, rows: TimePoints, quantity: Quantity, probabilities: Sequence[float]
    ) -> tuple[Array, Sequence[str]]:
        """Return (readouts, statistics, rows) of the states or components, and their names."""
        predictor = self.best_predictor
        names = self.model.names
        if quantity == "states":
            names = tuple(predictor.posteriors[0].bound.layout.state_names)
        predictor = self._cover_leading_rows(predictor, lambda core: core.best_predictor)
        return predictor.summarize_quantity(rows, quantity, probabilities, self.output or 0), names

    @property
    def censoring_sides(self) -> Array | None:
        """The censoring side of each observation of this output, or None if none is censored."""
        return self.output_data.observed[0].observation_inputs.get("censored")

    def predict_observations(self, alpha: float | None) -> tuple[Array, list[PredictiveMixture]]:
        """Return this output's observations, and their predictive mixtures over all candidates.

        ``alpha`` is as for `SeriesPosterior.predict_observations`.
        """
        mixtures = [
            mixture._replace(weights=weight * mixture.weights)
            for candidate, weight in zip(*self.ensemble, strict=True)
            for mixture in candidate.predict_observations(alpha, self.output or 0)
        ]
        return self.model.family.round_observations(self.output_data.observed[1]), mixtures

    def compute_residuals(self, seed: Seed = None) -> Array:
        """Return each observation's one-step quantile residual, in time order."""
        y, mixtures = self.predict_observations(None)
        rng = self.create_rng("residuals", seed)
        return compute_quantile_residuals(mixtures, y, self.censoring_sides, rng)
