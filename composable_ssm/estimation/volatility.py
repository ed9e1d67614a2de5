"""Estimation of `Volatility` parameters from one-step prediction errors.

If it scales the observation noise, a standardized error is approximately exp(g) times a standard
normal. That is a small model, whatever the size of the full one.
"""

from typing import Any, ClassVar

import numpy as np
from scipy import special

from .._types import Array
from ..inference.approximate.engines import LaplaceEngine
from ..inference.kalman import kalman
from ..model.base import Model
from ..model.components.processes import Constant
from ..model.families.base import Family
from ..model.families.censoring import Censored
from ..model.parameter_roles import POSITIVE
from ..model.tree import sum_leaves
from .log_posterior import LogPosterior
from .priors.defaults import ResolvedModel
from .problem import SeriesProblem
from .search import OptimizerOptions, estimate_parameters

# An error of exactly 0 would imply zero noise, so this is added to each error in quadrature.
_MIN_ERROR = 0.05


class _ErrorFamily(Family):
    """y ~ N(0, exp(2 signal))."""

    default_link: ClassVar[str] = "log"

    def estimate_initial_signal(self, y: Array) -> Array:
        return np.log(y)

    def log_density(self, y: Array, signal: Array) -> Array:
        return -signal - y**2 * np.exp(-2 * signal) / 2

    def default_link_slopes(self, y: Array, signal: Array) -> tuple[Array, Array]:
        squares = y**2 * np.exp(-2 * signal)
        return squares - 1, 2 * squares


def has_observation_volatility(posterior: LogPosterior) -> bool:
    """Return whether every `Volatility` scales a single output's Gaussian observation noise."""
    scales_observations = posterior.layout.channels.volatility_masks[:, -1]
    is_single_gaussian = posterior.family.is_kalman_exact and posterior.layout.output_masks is None
    return bool(is_single_gaussian and len(scales_observations) and scales_observations.all())


def _build_error_problem(problem: SeriesProblem, names: list[str], errors: Array) -> SeriesProblem:
    """Return the problem of fitting ``errors`` with the volatility models ``names`` and a level."""
    leaves: list[Model] = [Constant(0.0, 1.0, family=_ErrorFamily())]
    scales = {}
    for name in names:
        volatility_leaf: Any = problem.resolved.model.parameter_owners[name]
        inner = volatility_leaf.build_inner_model()
        pairs = zip(inner.names, inner.leaves, strict=True)
        leaves += [leaf._replace(name=f"{name}:{label}") for label, leaf in pairs]
        for parameter_name, (label, _, field) in volatility_leaf.get_inner_parameters().items():
            scales[f"{name}:{label}.{field}"] = problem.resolved.scales[f"{name}.{parameter_name}"]
    return SeriesProblem(
        ResolvedModel(sum_leaves(leaves), scales),
        problem.rows._replace(observation_inputs={}),
        errors,
    )


def _compute_errors(held: LogPosterior, points: Array) -> Array:
    """Return the magnitudes of the standardised one-step errors, or NaN while the start is vague.

    A censored row has the root mean square of the errors that lie beyond its limit.
    """
    assembly, (family,), y = held.build_systems(points, np.arange(len(points)))
    with np.errstate(all="ignore"):
        if isinstance(family, Censored):
            targets, noise = family.inner.to_gaussian_observations(y)
            sites = held.likelihood.approximations[0](assembly.system, family, y, None, None)
            run = kalman.run_filter(assembly.system, *sites.pseudo_observations)
        else:
            targets, noise = family.to_gaussian_observations(y)
            run = kalman.run_filter(assembly.system, targets, noise)
        errors = (targets - run.signal) / np.sqrt(run.variance + noise)
        if isinstance(family, Censored):
            limit = family.side * errors
            hazard = np.sqrt(2 / np.pi) / special.erfcx(limit / np.sqrt(2))
            errors = np.where(family.side == 0, errors, np.sqrt(1 + limit * hazard))
    is_informative = run.variance < 10 * np.nanmedian(run.variance + noise)
    return np.where(is_informative, np.hypot(errors, _MIN_ERROR), np.nan)


def fit_to_errors(posterior: LogPosterior, points: Array, multipliers: Array) -> Array:
    """Refit ``points`` to the one-step errors of ``posterior``, whose noise has ``multipliers``."""
    errors = _compute_errors(posterior, points)
    layout = posterior.layout
    coordinates = posterior.space.coordinates
    names = [term.name for term in layout.channels.volatility_terms]
    problems = [
        _build_error_problem(problem, names, series_errors[: len(problem.y)])
        for problem, series_errors in zip(posterior.problems, errors * multipliers, strict=True)
    ]
    error_posterior = LogPosterior(problems, LaplaceEngine())
    points = points.copy()
    is_volatility = [coordinate.owner in names for coordinate in coordinates]
    best = estimate_parameters(
        error_posterior, "map", OptimizerOptions(0.05), points[:, is_volatility]
    )[0].point
    built = error_posterior.build_systems(best, np.arange(len(best)))
    sites = error_posterior.likelihood.approximations[0](
        built[0].system, built[1][0], built[2], None, None
    )
    level = kalman.run_filter(built[0].system, *sites.pseudo_observations).mean[:, :1]

    # Absorb the errors' mean log scale into the scale parameters of the channels that are scaled.
    scaled_channels = layout.channels.volatility_masks.sum(axis=0)
    owners = [
        term.name
        for term, is_scaled in zip(layout.terms, scaled_channels, strict=False)
        if is_scaled
    ]
    is_scale_parameter = [
        coordinate.owner in (*owners, "observation")
        and coordinate.role.signal_power == 1
        and coordinate.interval == POSITIVE
        and not coordinate.role.is_initial
        for coordinate in coordinates
    ]
    points[:, is_volatility] = best
    points[:, is_scale_parameter] += np.where(np.isfinite(sites.value)[:, None], level, 0.0)
    return points.clip(*posterior.bounds)
