"""MCMC sampling of the parameters of fitted series."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._types import Array
from ...inference.options import Method
from ..dispatch import build_log_posterior
from ..log_posterior import LogPosterior
from ..problem import SeriesProblem
from .density import build_posterior_density, run_chains


class SamplerOptions(NamedTuple):
    """The options of one sampling run."""

    method: Method | None
    draws: int
    chains: int
    workers: int | None
    progress: bool


class ParameterDraws(NamedTuple):
    """One series' posterior draws."""

    vectors: Array  # unconstrained, (chains, draws, coordinates)
    particles: int  # 0 if none were used


def sample_parameters(
    job: tuple[Sequence[SeriesProblem], int],
    options: SamplerOptions,
    typical_posterior: LogPosterior | None = None,
) -> ParameterDraws:
    """Sample the parameters of one series, or of several that are tied to ``typical_posterior``.

    ``job`` is the series' problems and a seed.
    """
    problems, seed = job
    posterior = build_log_posterior(problems, problems[0].select_engine(options.method))
    posterior = (
        posterior if typical_posterior is None else posterior.tie_parameters(typical_posterior)
    )
    density = build_posterior_density(posterior, options.workers)
    points = run_chains(density, options.draws, options.chains, seed, progress=options.progress)
    return ParameterDraws(
        posterior.to_vectors(points, 0), density.particle_count if density.is_noisy else 0
    )
