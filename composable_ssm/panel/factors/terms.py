"""The protocol of terms that link a panel's series through latent factors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse

from ..._types import Array
from ...model.base import Model


class PanelTerm(Protocol):
    """A term that adds Σₖ loadings[i, k] fₖ(t) to the signal of series i.

    The factors fₖ are independent processes that all follow one model.
    """

    @property
    def name(self) -> str:
        """The name of the term's leaf in the panel's model."""

    def get_factor_model(self) -> Model:
        """Return the model of each factor."""

    def get_loadings(self) -> sparse.csr_array:
        """Return the (series, factors) loadings. Every stored entry is a link, even a zero."""

    def with_factor_model(self, model: Model) -> Self:
        """Return a copy whose factors follow ``model``."""


class SharedFactor(NamedTuple):
    """The `PanelTerm` of a `Shared` leaf: each series loads on the one factor of its group."""

    name: str
    model: Model
    groups: Array  # each series' group code, which is the index of its factor
    loadings: Array

    def get_factor_model(self) -> Model:
        return self.model

    def get_loadings(self) -> sparse.csr_array:
        return sparse.csr_array((self.loadings, self.groups, np.arange(len(self.groups) + 1)))

    def with_factor_model(self, model: Model) -> SharedFactor:
        return self._replace(model=model)


class FactorLink(NamedTuple):
    """One stored entry of a term's loading matrix, in the row of one series."""

    term_index: int
    factor_index: int
    loading: float


def iter_factor_links(
    loading_matrices: Sequence[sparse.csr_array], series_index: int
) -> Iterator[FactorLink]:
    """Yield the links of one series, term by term. ``loading_matrices`` has one for each term."""
    for term_index, matrix in enumerate(loading_matrices):
        for entry in range(matrix.indptr[series_index], matrix.indptr[series_index + 1]):
            yield FactorLink(term_index, int(matrix.indices[entry]), matrix.data[entry])


def group_series_by_factor(loadings: sparse.csr_array) -> dict[int, Array]:
    """Map the index of each factor that has links to the indices of its series."""
    by_factor = loadings.tocsc()
    columns = np.split(by_factor.indices, by_factor.indptr[1:-1])
    return {index: column for index, column in enumerate(columns) if len(column)}
