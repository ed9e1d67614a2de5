"""A latent factor that the series of a panel have in common."""

from collections.abc import Hashable
from typing import Any

from ..base import Model
from ..leaf import Leaf
from ..record import validate_choice
from .composite import CompositeLeaf


class Shared(CompositeLeaf):
    """One latent process f for all series of a panel, or for each group: series i gets λᵢ f(t).

    Parameters
    ----------
    model : Model
        The distribution of f. It never carries the level: omitted initial means and sds of its
        `Constant`, `Brownian` and `Trend` leaves are zero. Its parameters are named ``shared.sd``
        and so on or, if it has several leaves, ``shared.ou.sd``.
    by : key name or sequence of them, optional
        Each group gets its own f, with the same parameters.
    loadings : {"estimated", "equal"}
        Estimated loadings are centered on each series' relative scale, with a variance that is
        estimated from the panel. Equal loadings are 1.
    """

    by: Any = None
    loadings: str = "estimated"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice([self.loadings], ("estimated", "equal"), "There are no loadings")
        for leaf in self.model.leaves:
            if (
                isinstance(leaf, CompositeLeaf)
                or leaf.scales_noise
                or leaf.explicit_family
                or leaf.covariates
            ):
                raise ValueError(
                    f"Shared cannot hold {leaf!r}: what it holds depends on time alone, with no "
                    "family, covariates, Jumps, Volatility or Shared. "
                    "Add such a leaf beside it."
                )
        if self.by is not None:
            self._set_fields(by=tuple(self.by) if isinstance(self.by, list | tuple) else (self.by,))

    @property
    def groups(self) -> tuple[Hashable, ...]:
        """The names of the panel keys that define the groups."""
        return self.by or ()

    @property
    def process(self) -> Any:
        """Raise ValueError: this leaf has no process within a single series."""
        raise ValueError(
            "Shared is for many series, and one of them cannot stream, be simulated or be fitted "
            "alone. Use a cs.Panel and its result, or the model that Shared holds."
        )


def split_shared(model: Model) -> tuple[dict[str, Leaf], dict[str, Shared]]:
    """Return the per-series leaves and the `Shared` leaves of ``model``, each by name."""
    leaves_by_name = dict(zip(model.names, model.leaves, strict=True))
    shared = {name: leaf for name, leaf in leaves_by_name.items() if isinstance(leaf, Shared)}
    return {name: leaf for name, leaf in leaves_by_name.items() if name not in shared}, shared
