"""Time-varying noise, whose log sd follows a model."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from ..._types import Array
from ..parameter_roles import DataScales, Role, get_volatility_role
from .composite import CompositeLeaf

OBSERVATION = "observation"


class Volatility(CompositeLeaf):
    """Multiplies the sd of noise by exp(g(t)), where g is the signal of ``model``.

    It adds nothing to the signal. Process noise that accumulates between two rows is scaled by the
    factor at the later one. `Fit.volatility` gives the factor.

    Parameters
    ----------
    model : Model
        ``Seasonal("1D", 2, Constant())`` makes days noisier than nights, ``OU()`` gives volatility
        clusters, and ``Regression`` uses a column. Its parameters are on the scale of g: an sd of
        0.5 makes the noise often 1.6 times as large or as small. It never carries a level.
    on : name or sequence of names, optional
        The leaves whose noise is scaled, and ``"observation"`` for the observation noise. By
        default all of those. Observations have such noise if they are `Gaussian`, `LogNormal`,
        `Power` or `StudentT`; a known ``noise_sd`` is not scaled for the first three.
    """

    on: Any = None

    scales_noise: ClassVar[bool] = True
    state_names: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for leaf in self.model.leaves:
            if (
                isinstance(leaf, CompositeLeaf)
                or leaf.scales_noise
                or leaf.is_system
                or leaf.explicit_family
            ):
                raise ValueError(
                    f"Volatility cannot hold {leaf!r}. It takes processes, Seasonal and "
                    "Regression, with no family."
                )
        if self.on is not None:
            self._set_fields(on=tuple(self.on) if isinstance(self.on, list | tuple) else (self.on,))

    @property
    def process(self) -> Self:
        """The leaf itself, which adds no states to the state vector."""
        return self

    @property
    def roles(self) -> Mapping[str, Role]:
        return {name: get_volatility_role(role) for name, role in super().roles.items()}

    @property
    def covariates(self) -> tuple[Hashable, ...]:
        return self.model.columns_read

    @property
    def categorical_columns(self) -> Mapping[Hashable, tuple[Hashable, ...]]:
        return self.model.column_levels

    def compute_parameter_scales(
        self, scales: DataScales, X: Mapping[Hashable, Array]
    ) -> dict[str, Sequence[DataScales]]:
        # The noise sd seldom changes by more than a factor of e, in any units of the data.
        unit_scales = scales._replace(center=0.0, sd=1.0, roughness=1.0, diffuse_sd=0.7)
        return {
            name: leaf.compute_data_scales(unit_scales, X)
            for name, (_, leaf, _) in self.get_inner_parameters().items()
        }

    def sample_initial_state(self, rng: np.random.Generator) -> NoReturn:
        raise ValueError(
            "Volatility changes how the other leaves move, so it has no initial_state. Use "
            "cs.simulate."
        )
