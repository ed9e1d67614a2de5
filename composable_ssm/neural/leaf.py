"""A trained network as a leaf."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from .._types import Array
from ..model.components.custom_system import StepField
from ..model.components.nonlinear_systems import Dynamics, Nonlinear
from ..model.durations import Days
from ..model.leaf import DataShape
from ..model.parameter_values import Value
from ..model.record import parameter


class Neural(Nonlinear):
    """A network's dynamics plus ``scale`` times its noise. Make one with `Network.as_leaf`."""

    network: Any
    scale: Value = parameter("positive")
    initial_mean: Value = None
    initial_cov: Value = None
    step: Any = StepField()
    max_step: Days | float | None = None
    _shapes: ClassVar[dict[str, tuple[str, ...]]] = {
        "initial_mean": ("states",),
        "initial_cov": ("states", "states"),
    }

    def adapt_to_data(self, data: DataShape) -> Neural:
        return self

    @property
    def needs_time_step(self) -> bool:
        return False

    @property
    def is_discrete(self) -> bool:
        return self.max_step is None

    def pack_parameters(self, values: Mapping[str, Any]) -> Array:
        return np.array(np.ravel(values["scale"]))

    def build_dynamics(self) -> Dynamics:
        functions = self.network.jitted_evaluate
        noise = self.network.noise.ravel()

        def make_callback(output_index: int) -> Any:
            def evaluate_network(t: float, states: Array, u: Array, _: Array, out: Array) -> None:
                with jax.enable_x64(True):
                    out[:] = functions(states, u, float(t))[output_index]

            return evaluate_network

        def fill_noise(t: float, states: Array, u: Array, values: Array, out: Array) -> None:
            out[:] = values[0] * noise

        return Dynamics(
            make_callback(0),
            fill_noise,
            make_callback(1),
            self.network.spec.state_count,
            is_compiled=False,
        )
