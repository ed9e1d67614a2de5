"""Operations on the predictors of series that have a `CrossSeriesPosterior` in common."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...inference.base import CrossSeriesPosterior, Queries, StatePosterior
from ...inference.predictive.predictor import Predictor

# Maps each cross-series posterior to the copy that `prepare_queries` returned.
PreparedPosteriors = Mapping[CrossSeriesPosterior, CrossSeriesPosterior]


class PosteriorLocation(NamedTuple):
    """A state posterior's indices: it is ``predictors[predictor_index].posteriors[...]``."""

    predictor_index: int
    posterior_index: int


def group_by_cross_series_posterior(
    predictors: Sequence[Predictor], queries: Queries
) -> dict[CrossSeriesPosterior, dict[int, PosteriorLocation]]:
    """Map each cross-series posterior that ``queries`` use to its users, by its series index.

    ``queries`` are keyed by predictor index. That differs from the series index if the posterior
    belongs to a candidate that only some series use.
    """
    groups: dict[CrossSeriesPosterior, dict[int, PosteriorLocation]] = {}
    for predictor_index, predictor in enumerate(predictors):
        if predictor_index not in queries:
            continue
        for posterior_index, posterior in enumerate(predictor.posteriors):
            if reference := posterior.get_cross_series_posterior():
                users = groups.setdefault(reference.posterior, {})
                users[reference.series_index] = PosteriorLocation(predictor_index, posterior_index)
    return groups


def select_queries(queries: Queries, users: Mapping[int, PosteriorLocation]) -> Queries:
    """Return the ``queries`` of ``users``, keyed by series index in place of predictor index."""
    return {series_index: queries[user.predictor_index] for series_index, user in users.items()}


def prepare_links(predictors: Sequence[Predictor], queries: Queries) -> PreparedPosteriors:
    """Solve each cross-series posterior once, for all the times in ``queries``."""
    return {
        posterior: posterior.prepare_queries(select_queries(queries, users))
        for posterior, users in group_by_cross_series_posterior(predictors, queries).items()
    }


def replace_links(predictor: Predictor, prepared: PreparedPosteriors) -> Predictor:
    """Return ``predictor`` with each cross-series posterior in ``prepared`` replaced."""
    if not prepared:
        return predictor

    def replace_link(posterior: StatePosterior) -> StatePosterior:
        reference = posterior.get_cross_series_posterior()
        if reference is None or reference.posterior not in prepared:
            return posterior
        return posterior.with_cross_series_posterior(prepared[reference.posterior])

    return Predictor(list(map(replace_link, predictor.posteriors)), predictor.weights)
