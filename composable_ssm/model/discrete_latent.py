"""The interface of a leaf that has a discrete latent state, called its mode."""

from typing import NamedTuple, Protocol, runtime_checkable

from .._types import Array


class ModeEffects(NamedTuple):
    """Each mode's multipliers of the leaf's noise variances, with the mode as the last axis."""

    jumps: Array  # of the level's noise, which persists: the expected number of jumps
    spikes: Array  # of the noise that affects one observation only: 1 or 0, (modes,)


@runtime_checkable
class DiscreteLatent(Protocol):
    """A leaf whose system depends on a mode in each row. In mode 0 the leaf adds no noise.

    Parameter values are arrays that broadcast against ``time_steps``.
    """

    @property
    def mode_count(self) -> int:
        """The number of modes."""

    def compute_log_transition(self, time_steps: Array, *, merge_rare: bool = False) -> Array:
        """Return log P(mode | previous mode), of shape (..., previous modes, modes).

        The previous-mode axis has length 1 if modes are independent, which the Gaussian-sum filter
        requires. With ``merge_rare``, a negligible mode may give its probability to a similar one.
        """

    def compute_mode_effects(self, time_steps: Array) -> ModeEffects:
        """Return each mode's effect on the system over ``time_steps``."""
