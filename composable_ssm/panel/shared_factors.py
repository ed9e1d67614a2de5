"""The shared factors' half of each estimation round: their posterior, parameters and loadings."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from .._random import create_generator
from .._types import Array
from ..data.time_points import TimePoints
from ..estimation.batch import BatchEstimates
from ..inference.system.noise_multipliers import NoiseMultipliers
from ..model.base import Model
from ..model.components.factor_loading import remove_factor_loadings
from ..model.parameter_roles import DataScales
from ..model.parameter_space import ParameterSpace
from .factors.estimation import FactorEstimator
from .factors.posterior import FactorPosterior
from .factors.system import FactorSystem
from .factors.terms import SharedFactor
from .problem import PanelProblem

# Number of final rounds whose loadings and parameters are averaged to reduce Monte Carlo noise.
AVERAGED_ROUNDS = 3


def build_factor_system(
    models: Sequence[Model],
    rows: Sequence[TimePoints],
    sites: Sequence[Any],
    factors: Sequence[SharedFactor],
    noise_multipliers: Sequence[NoiseMultipliers | None] | None,
) -> FactorSystem:
    """Return the joint system of ``factors`` and the series' conditional ``models``.

    ``sites`` has each series' Gaussian pseudo-observations and their variances.
    """
    targets, noise = zip(*sites, strict=True)
    series_models = list(map(remove_factor_loadings, models))
    return FactorSystem(
        series_models, list(rows), list(targets), list(noise), factors, noise_multipliers
    )


def has_common_start(rows: Sequence[TimePoints]) -> bool:
    """Return whether all series have the same first timestamp."""
    return len({series_rows.timestamps[0] for series_rows in rows}) == 1


class SharedFactors:
    """The current estimates of a panel's shared factors.

    ``groups`` has each series' group code for each factor, and ``sizes`` its relative size.
    """

    def __init__(
        self,
        problem: PanelProblem,
        groups: Sequence[Array],
        sizes: Array,
        scales: DataScales,
        *,
        use_priors: bool,
    ) -> None:
        self.problem = problem
        self.leaves = problem.shared_leaves
        self.groups = groups
        self.sizes = sizes
        self.estimator = FactorEstimator(
            self.leaves, scales, problem.data[0][0], use_priors=use_priors
        )
        self.is_estimated = [leaf.loadings == "estimated" for leaf in self.leaves.values()]
        self.loadings = np.ones((len(self.leaves), len(sizes)))
        self.loadings[self.is_estimated] = sizes
        self._loading_history: list[Array] = []

    def build_posterior(
        self,
        models: Sequence[Model],
        estimates: BatchEstimates,
        seed: int,
        factor_models: Sequence[Model] | None = None,
    ) -> FactorPosterior:
        """Return the factors' posterior given the series' ``models`` and the sites of a round.

        By default, ``factor_models`` are the current estimates.
        """
        factor_models = factor_models or self.estimator.build_models()
        factors = list(
            map(SharedFactor, self.leaves, factor_models, self.groups, self.loadings, strict=True)
        )
        model = self.problem.model
        has_explicit_initial = any(
            role.is_initial and value is not None
            for name, (value, role) in model._parameters.items()
            if name.partition(".")[0] not in self.leaves
        )
        rows = [rows for rows, _ in self.problem.data]
        return FactorPosterior(
            build_factor_system(
                models, rows, estimates.sites, factors, estimates.noise_multipliers
            ),
            seed,
            allow_joint_state=(has_common_start(rows) or not has_explicit_initial)
            and not model.has_noise_multipliers,
        )

    def compute_columns(
        self, models: Sequence[Model], estimates: BatchEstimates, seed: int, *, use_draw: bool
    ) -> dict[str, list[Array]]:
        """Return each factor's values at each series' rows: one posterior draw, or the mean."""
        posterior = self.build_posterior(models, estimates, seed)
        values = posterior.compute_factor_values(use_draw=use_draw)
        return {name: [series[:, i] for series in values] for i, name in enumerate(self.leaves)}

    def optimize_parameters(
        self, models: Sequence[Model], estimates: BatchEstimates, seed: int
    ) -> None:
        """Update the parameters of the factors' processes, given the series' ``models``."""
        factor_system = self.build_posterior(models, estimates, 0).factor_system
        self.estimator.optimize_parameters(factor_system, create_generator(seed, "sets"))

    def update_loadings(self, loadings: Array) -> None:
        """Set the estimated ``loadings`` (factors, series).

        If a factor's scale is free, its loadings over the sizes are normalized to unit RMS.
        """
        leaves = compress(self.leaves.values(), self.is_estimated)
        for factor_loadings, leaf in zip(loadings, leaves, strict=True):
            if any(coordinate.role.signal_power for coordinate in ParameterSpace(leaf).coordinates):
                relative = factor_loadings / self.sizes
                factor_loadings /= np.copysign(np.mean(relative**2) ** 0.5, relative.sum())
        self.loadings[self.is_estimated] = loadings
        self._loading_history.append(loadings)

    def average_loadings(self) -> None:
        """Replace the estimated loadings by their mean over the last `AVERAGED_ROUNDS` updates."""
        self.loadings[self.is_estimated] = np.mean(self._loading_history[-AVERAGED_ROUNDS:], axis=0)

    def build_fixed_values(self) -> dict[str, Array]:
        """Return the values (series, 1) that fix each `FactorLoading` at the current loadings."""
        fixed = {}
        for name, loadings in zip(self.leaves, self.loadings, strict=True):
            fixed[f"{name}.initial_mean"] = loadings[:, None]
            fixed[f"{name}.initial_sd"] = 0 * loadings[:, None]
        return fixed
