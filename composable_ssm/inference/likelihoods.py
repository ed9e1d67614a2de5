"""The ways in which an engine lets estimation evaluate the likelihood of the parameters.

`estimation.dispatch` maps each class to a log posterior and a search.
"""

from dataclasses import dataclass
from typing import ClassVar

from .approximate.sites import Approximation


@dataclass(frozen=True)
class LikelihoodMethod:
    """The result of `Engine.build_likelihood`."""

    label: str  # the description in a posterior's summary
    # Differentiable likelihoods that estimation maximizes in order; the last is the most accurate.
    approximations: tuple[Approximation, ...] = ()

    @property
    def alternation_count(self) -> int:
        """The number of alternations between the sites and a term that shifts the signal."""
        return 1


class ExactLikelihood(LikelihoodMethod):
    """The Kalman filter's likelihood, which has an exact gradient and an exact E-step."""


class SiteLikelihood(LikelihoodMethod):
    """A likelihood from Gaussian sites, which each evaluation finds by iteration."""

    # Alternation is Newton's method on the total signal, so it converges in a few steps.
    _NEWTON_STEP_COUNT: ClassVar[int] = 4

    @property
    def alternation_count(self) -> int:
        return self._NEWTON_STEP_COUNT


class FilterLikelihood(LikelihoodMethod):
    """The likelihood of `Engine.create_base_filter`, which has no analytic gradient."""


@dataclass(frozen=True, kw_only=True)
class SwitchingLikelihood(LikelihoodMethod):
    """A Gaussian sum, whose ``approximations`` are conditional on each row's noise multipliers."""

    conditional: LikelihoodMethod

    @property
    def alternation_count(self) -> int:
        return self.conditional.alternation_count
