"""The state of one series after `sample`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
lazy from arviz_stats.base import array_stats  # type: ignore[attr-defined]

from ..._random import normalize_seed
from ..._types import Array
from ...data.series import SeriesData
from ...estimation.mcmc.density import PosteriorDensity, build_posterior_density, thin_points
from ...inference.base import Filter
from ...inference.bound_model import BoundModel
from ...inference.options import Method
from ...inference.predictive.predictor import Predictor
from ...model.base import Model
from .effect_names import get_effect_names
from .series import SeriesPosterior

# The standard convergence thresholds (Vehtari et al. 2021).
_MAX_R_HAT = 1.01
_MIN_EFFECTIVE_DRAWS = 400
# Cap on the particles for state posteriors. Only the likelihood needs more.
_MAX_STATE_PARTICLES = 1024


@dataclass(eq=False, repr=False)
class SampledSeries(SeriesPosterior):
    """A series with draws from the posterior of its parameters."""

    specified_model: Model
    priors: Model
    data: SeriesData
    method: Method | None
    seed: int
    vectors: Array  # unconstrained, (chains, draws, coordinates)
    particle_count: int  # 0 if none were used
    requested_draws: int  # per chain

    @cached_property
    def _density(self) -> PosteriorDensity:
        density = build_posterior_density(self.log_posterior)
        density.particle_count = min(self.particle_count, _MAX_STATE_PARTICLES)
        return density

    def _bind_vector(self, vector: Array) -> Model:
        return self.log_posterior.space.bind(vector, days=self.data.clock.in_days)

    @cached_property
    def model(self) -> Model:  # type: ignore[override]
        """The model bound to the posterior medians."""
        return self._bind_vector(np.median(self._flat_vectors, axis=0))

    @property
    def _flat_vectors(self) -> Array:
        chain_count, draw_count, coordinate_count = self.vectors.shape
        return self.vectors.reshape(chain_count * draw_count, coordinate_count)

    def build_bound_models(self, max_count: int) -> list[BoundModel]:
        layout = self.log_posterior.layout
        return [
            BoundModel.from_model(self._bind_vector(vector), layout)
            for vector in thin_points(self._flat_vectors, max_count)
        ]

    def with_data(self, data: SeriesData, *, refit: bool) -> Self:
        if refit:
            raise ValueError("Draws cannot be refitted. Leave refit out, or call cs.sample again.")
        return replace(self, data=data)

    def create_filter(self, bound: BoundModel) -> Filter:
        # The mixture over parameter draws is large enough without particles for each draw.
        return (
            self.engine.create_base_filter(bound)
            if self.engine.get_particle_method()
            else super().create_filter(bound)
        )

    @cached_property
    def predictor(self) -> Predictor:
        points = self.log_posterior.to_points(self._flat_vectors, 0)
        return Predictor(
            self._density.compute_state_posteriors(
                points, normalize_seed(self.create_rng("states"))
            )
        )

    @cached_property
    def draws(self) -> Mapping[str, Array]:
        """Each estimated parameter, and each static effect, as a (chain, draw) array.

        Values are in natural units; durations on a calendar are in days.
        """
        posterior = self.log_posterior
        vectors = self.vectors
        draws = {
            parameter.name: parameter.interval.constrain(vectors[..., index])
            for index, parameter in enumerate(posterior.space.coordinates)
        }
        if effects := get_effect_names(self.model):
            points = posterior.to_points(self._flat_vectors, 0)
            layout = posterior.layout
            states = self._density.sample_final_states(
                points, normalize_seed(self.create_rng("effects"))
            )
            for name in effects:
                state = layout.public_states[layout.state_names.index(name)]
                draws[name] = states[:, state].reshape(vectors.shape[:2])
        return draws

    def compute_diagnostics(self, probabilities: Sequence[float]) -> tuple[pd.DataFrame, list[str]]:
        """Return the summary statistics of the draws, and any convergence warnings.

        ``probabilities`` are those of the median and of the lower and upper bound.
        """
        columns = ["estimate", "lower", "upper", "mean", "sd", "r_hat", "ess_bulk", "ess_tail"]
        with np.errstate(all="ignore"):
            rows = [
                [
                    *np.quantile(chains, probabilities),
                    chains.mean(),
                    chains.std(),
                    array_stats.rhat(
                        chains
                        if len(chains) > 1
                        else np.array(np.split(chains[0, chains.size % 2 :], 2))
                    ),
                    np.round(array_stats.ess(chains, method="bulk")),
                    np.round(array_stats.ess(chains, method="tail", prob=(0.05, 0.95))),
                ]
                for chains in self.draws.values()
            ]
        frame = pd.DataFrame(rows, list(self.draws), columns, dtype=float)
        varying = frame[frame.index.isin(self.log_posterior.space.names) | (frame["sd"] > 0)]
        failures = {
            f"the chains disagree (R-hat above {_MAX_R_HAT})": ~(varying["r_hat"] <= _MAX_R_HAT),
            f"there are under {_MIN_EFFECTIVE_DRAWS} effective draws": ~(
                varying[columns[-2:]] >= _MIN_EFFECTIVE_DRAWS
            ).all(axis=1),
        }
        notes = [
            f"DO NOT TRUST this run: {message} for {', '.join(varying.index[has_failed])}. Ask for "
            "more draws, or fix or drop what the data cannot tell apart."
            for message, has_failed in failures.items()
            if has_failed.any()
        ]
        if self.vectors.shape[1] < self.requested_draws:
            notes.append(
                f"Interrupted after {self.vectors.shape[1]} of {self.requested_draws} draws."
            )
        return frame, notes

    def is_reliable(self) -> bool:
        return not self.compute_diagnostics([0.5, 0.025, 0.975])[1]
