"""The log posterior and the search that suit each engine's `LikelihoodMethod`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._types import Array
from ..inference.approximate.sites import Sites
from ..inference.engines import Engine
from ..inference.likelihoods import (
    ExactLikelihood,
    FilterLikelihood,
    LikelihoodMethod,
    SiteLikelihood,
    SwitchingLikelihood,
)
from .filter_posterior import FilterLogPosterior
from .log_posterior import LogPosterior
from .optimizer import Optimum
from .problem import SeriesProblem
from .search import estimate_parameters
from .switching_posterior import SwitchingLogPosterior
from .switching_search import estimate_with_multipliers

# A function with the signature of `estimate_parameters`.
Search = Callable[..., tuple[Optimum, Sites | None, Array]]


class _Implementation(NamedTuple):
    posterior_type: type[LogPosterior]
    search: Search


_IMPLEMENTATIONS: dict[type[LikelihoodMethod], _Implementation] = {
    ExactLikelihood: _Implementation(LogPosterior, estimate_parameters),
    SiteLikelihood: _Implementation(LogPosterior, estimate_parameters),
    FilterLikelihood: _Implementation(FilterLogPosterior, estimate_parameters),
    SwitchingLikelihood: _Implementation(SwitchingLogPosterior, estimate_with_multipliers),
}


def build_log_posterior(problems: Sequence[SeriesProblem], engine: Engine) -> LogPosterior:
    """Return the `LogPosterior` of ``problems``, of the subclass that suits ``engine``."""
    return _IMPLEMENTATIONS[type(engine.build_likelihood())].posterior_type(problems, engine)


def select_search(posterior: LogPosterior) -> Search:
    """Return the function that maximizes ``posterior``."""
    return _IMPLEMENTATIONS[type(posterior.likelihood)].search
