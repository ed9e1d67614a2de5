"""The specification of a neural state space model."""

from collections.abc import Hashable
from typing import Any

from .._limits import validate_integer
from ..data.keys import as_list
from ..model.components.linear_systems import LinearRecurrence, LinearSDE
from ..model.record import ParameterRecord, validate_choice

CUSTOM_MODULE = "custom"
NETWORK_FIELDS = "state_network", "output_network", "encoder"


class StateSpace(ParameterRecord):
    """dx/dt, or x(t + step) - x(t), is A x + B u + f(x, u); and y = C x + D u + g(x, u).

    The linear part starts from a subspace fit, and the networks f and g from zero. An encoder gives
    the state from the last ``window`` rows. Values and times are scaled automatically.

    Parameters
    ----------
    states : int or column names
        A number of hidden states, which may be more or fewer than the outputs. Or the columns that
        measure the whole state; they are then the outputs, and there is no g and no encoder.
    inputs, outputs : column names
    time : {"auto", "continuous", "discrete"}
        By default, discrete if the samples are evenly spaced.
    time_varying : bool
        Whether f and g take the time as an input, after u.
    noisy : bool
        For dynamic factor analysis: the states have process noise. Training then uses a short
        horizon, and also penalizes the difference between predicted and encoded states.
    known : LinearSDE or LinearRecurrence, optional
        Fixed A, B, C and D, so that the networks learn only a correction.
    hidden : sequence of int
        The widths of the default networks' SiLU layers, which must be equal.
    window : int, optional
        By default 16, or fewer if there are many outputs.
    state_network, output_network, encoder : equinox.Module, optional
        Replace f, g or the encoder's network. Each maps one scaled vector to another: (x, u, time)
        to the states or the outputs, and the window's rows of (y, u, dt), flattened, to the
        states.
    """

    states: Any
    inputs: Any = ()
    outputs: Any = None
    time: str = "auto"
    time_varying: bool = False
    noisy: bool = False
    known: Any = None
    hidden: Any = (32, 32)
    window: int | None = None
    state_network: Any = None
    output_network: Any = None
    encoder: Any = None

    def __post_init__(self) -> None:
        validate_choice([self.time], ("auto", "continuous", "discrete"), "There is no kind of time")
        if isinstance(self.states, str | list | tuple):
            self._set_fields(states=tuple(as_list(self.states)), outputs=self.states)
        elif self.outputs is None:
            raise ValueError("Hidden states need outputs=, the names of the columns to predict.")
        else:
            self._set_fields(states=validate_integer(self.states, "states"))
        for name in ("inputs", "outputs", "hidden"):
            self._set_fields(**{name: tuple(as_list(self.get_argument(name)))})
        if len(set(self.hidden)) != 1:
            raise ValueError(
                f"hidden must be equal widths, such as (32, 32), not {self.hidden}. For others "
                "pass a module."
            )
        if self.window is not None:
            validate_integer(self.window, "window")
        if self.known is not None and not (
            isinstance(self.known, LinearSDE | LinearRecurrence)
            and self.known.states == self.state_count
        ):
            raise ValueError(
                f"known must be a LinearSDE or LinearRecurrence with {self.state_count} states."
            )

    def get_saved_arguments(self) -> dict[str, Any]:
        return self._get_arguments() | {
            name: CUSTOM_MODULE for name in NETWORK_FIELDS if getattr(self, name) is not None
        }

    @property
    def has_measured_states(self) -> bool:
        """Whether the outputs are the state."""
        return isinstance(self.states, tuple)

    @property
    def state_count(self) -> int:
        """The number of states."""
        return len(self.states) if self.has_measured_states else self.states

    @property
    def state_names(self) -> list[Hashable]:
        """A name for each state."""
        return (
            list(self.states)
            if self.has_measured_states
            else [f"x{index}" for index in range(self.state_count)]
        )

    @property
    def window_length(self) -> int:
        """The number of rows in the encoder's window."""
        return (
            1
            if self.has_measured_states
            else self.window or max(2, min(16, 100 // len(self.outputs)))
        )
