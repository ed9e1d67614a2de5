"""The leaf that represents a shared factor in one series' model during estimation."""

from collections.abc import Hashable, Mapping, Sequence

from ..._types import Array
from ..base import Model
from ..tree import sum_leaves
from .basis import Basis
from .processes import Constant, Process
from .shared import split_shared


class FactorLoading(Basis):
    """A series' loading λ times the values f(t) of the `Shared` leaf with the same ``name``.

    The estimator conditions each series on f, which it supplies as the column of ``X`` that
    `get_factor_column` names. The one state is λ. Users write `Shared`, never this leaf.
    """

    process: Process = Constant(1.0, 0.0)

    @property
    def labels(self) -> Sequence[str]:
        return ("loading",)

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return (get_factor_column(self.base_name),)

    @property
    def uses_local_time(self) -> bool:
        return False

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        return X[get_factor_column(self.base_name)][:, None]


def get_factor_column(name: str) -> Hashable:
    """Return the key in ``X`` of the values of the shared factor ``name``."""
    return name, "value"


def condition_on_factors(model: Model) -> Model:
    """Return the per-series leaves of ``model``, then a `FactorLoading` for each `Shared`."""
    unshared, shared = split_shared(model)
    if not shared:
        return model
    leaves = [leaf._replace(name=name) for name, leaf in unshared.items()]
    conditional = sum_leaves([*leaves, *(FactorLoading(name=name) for name in shared)])
    return (
        conditional if conditional.family == model.family else conditional.with_family(model.family)
    )


def remove_factor_loadings(model: Model) -> Model:
    """Return the sum of the leaves of ``model`` that are not a `FactorLoading`."""
    return sum_leaves(leaf for leaf in model.leaves if not isinstance(leaf, FactorLoading))
