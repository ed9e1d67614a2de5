"""The order of magnitude of each ``named`` parameter that has no prior.

The user's functions hide such a parameter's units, so no statistic of the data gives its scale as
it does for other parameters. The likelihood is searched over powers of ten instead.
"""

from typing import NamedTuple

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints, compute_typical_time_step
from ..inference.options import Method
from ..model.base import Model
from ..model.components.custom_system import CustomSystem
from ..model.parameter_roles import REAL, ROLES, DefaultPrior
from ..model.parameter_space import ParameterSpace
from ..model.parameter_values import ESTIMATED
from .dispatch import build_log_posterior
from .log_posterior import LogPosterior
from .objective import Objective
from .optimizer import maximize
from .problem import SeriesProblem

# Powers of ten, nearest to 1 first: a parameter that the data do not constrain keeps the scale 1.
_MAGNITUDES = 10.0 ** np.array(sorted(range(-9, 10), key=abs))
# Differences in log-likelihood below this do not distinguish two scales.
_LOGLIK_MARGIN = 2.0
# The most moves in a scan, per parameter, and the most alternations of scans and optimisation.
_MAX_MOVES = 2
_MAX_ROUNDS = 4
# The log density that a preliminary optimisation may leave to gain.
_TOLERANCE = 0.05
# The optimiser is well conditioned for estimates within this factor of their scale.
_MAX_SCALE_RATIO = 10.0


class _Search(NamedTuple):
    """A model with its data, and the positions of its named parameters in the vector."""

    model: Model
    rows: TimePoints
    y: Array
    method: Method | None
    indices: list[int]

    def bind_priors(self, scales: Array) -> Model:
        """Return the model with a wide prior at each of the signed ``scales``."""
        names = ParameterSpace(self.model).names
        width = ROLES["entry"].units_per_width
        return self.model(
            {
                names[index]: DefaultPrior(scale, width * abs(scale), REAL)
                for index, scale in zip(self.indices, scales.tolist(), strict=True)
            }
        )

    def build_posterior(self, scales: Array) -> LogPosterior:
        """Return the log posterior in which each named parameter's unit is its scale."""
        problem = SeriesProblem.from_model(self.bind_priors(scales), self.rows, self.y)
        return build_log_posterior([problem], problem.select_engine(self.method))

    def optimise_vector(self, vector: Array) -> tuple[Array, float]:
        """Maximise the posterior from an unconstrained vector. Return the optimum and its value."""
        posterior = self.build_posterior(vector[self.indices])
        objective = Objective(posterior, np.zeros(1, np.intp), use_priors=True)
        start = posterior.to_points(vector[None], 0)
        optimum = maximize(objective, start, posterior.bounds, tolerance=_TOLERANCE)
        return posterior.to_vectors(optimum.point, 0)[0], float(optimum.value[0])

    def scan_magnitudes(self, posterior: LogPosterior, vector: Array) -> Array:
        """Return ``vector`` with named parameters moved to likelier powers of ten.

        The move that gains most comes first. In a fixed order, one parameter would take an extreme
        value to compensate for the wrong scale of a later one.
        """
        for _ in range(_MAX_MOVES * len(self.indices)):
            moves = [_find_best_move(posterior, vector, index) for index in self.indices]
            moves = [move for move in moves if not np.array_equal(move[0], vector)]
            if not moves:
                break
            vector = max(moves, key=lambda move: move[1])[0]
        return vector

    def refine_vector(self, posterior: LogPosterior, start: Array) -> tuple[Array, float]:
        """Alternate optimisation and scans until the scales settle. Return the best optimum."""
        optima = []
        for _ in range(_MAX_ROUNDS):
            optima.append(self.optimise_vector(start))
            scales = start[self.indices]
            start = self.scan_magnitudes(posterior, optima[-1][0])
            log_ratios = np.log(np.abs(start[self.indices] / scales))
            if np.abs(log_ratios).max() < np.log(_MAX_SCALE_RATIO):
                break
        return max(optima, key=lambda optimum: optimum[1])


def _find_best_move(posterior: LogPosterior, vector: Array, index: int) -> tuple[Array, float]:
    """Return ``vector`` with the likeliest magnitude at ``index``, and its log-likelihood."""
    vectors = np.tile(vector, (1 + 2 * len(_MAGNITUDES), 1))
    vectors[1:, index] = np.r_[_MAGNITUDES, -_MAGNITUDES]
    source = np.zeros(len(vectors), np.intp)
    logliks = posterior.compute_log_likelihood(posterior.to_points(vectors, 0), source)[0]
    logliks[~np.isfinite(logliks)] = -np.inf
    best = np.argmax(logliks >= logliks.max() - _LOGLIK_MARGIN)
    return vectors[best], float(logliks[best])


def scale_named_priors(model: Model, rows: TimePoints, y: Array, method: Method | None) -> Model:
    """Return ``model`` with default priors at the scale of its named parameters."""
    indices = [
        index
        for index, coordinate in enumerate(ParameterSpace(model).coordinates)
        if isinstance(leaf := model.parameter_owners[coordinate.owner], CustomSystem)
        and coordinate.field in (leaf.named or ())
        and coordinate.prior in (None, ESTIMATED)
    ]
    if not indices:
        return model
    search = _Search(model, rows, y, method, indices)
    posterior = search.build_posterior(np.ones(len(indices)))
    default_start = posterior.center[0]
    # Besides 1, start at the scales that the time step gives to a rate and to a stiffness.
    time_step = 10 ** np.round(
        np.log10(compute_typical_time_step(np.diff(rows.timestamps) / rows.unit))
    )
    magnitudes = np.unique([1.0, 1 / time_step, 1 / time_step**2])
    starts = np.tile(default_start, (len(magnitudes), 1))
    starts[:, indices] = magnitudes[:, None]
    starts = np.unique([search.scan_magnitudes(posterior, start) for start in starts], axis=0)
    if (starts == default_start).all():
        return model
    optima = [search.refine_vector(posterior, start) for start in starts]
    # A scan can leave the basin of a better optimum, such as that of a frequency near 1.
    optima.append(search.optimise_vector(default_start))
    best_vector = max(optima, key=lambda optimum: optimum[1])[0]
    return search.bind_priors(best_vector[indices])
