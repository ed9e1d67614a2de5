"""Level shifts and single-observation outliers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from ..._types import Array
from ..discrete_latent import ModeEffects
from ..distributions import Law, Transition
from ..durations import Days
from ..leaf import DataShape, Leaf
from ..parameter_roles import ROLES
from ..parameter_values import Value, validate_value
from ..params import StateLeaf
from ..record import parameter

# The default prior odds that an outlying observation is a spike rather than a jump.
SPIKES_PER_JUMP = 4.0
# The modes are: no event, a jump, a spike, and both.
_MODE_HAS_JUMP = np.array([0.0, 1.0, 0.0, 1.0])
_MODE_HAS_SPIKE = np.array([0.0, 0.0, 1.0, 1.0])
# Below this log probability, the jump-and-spike mode is merged into the jump mode. Its larger
# variance would otherwise win for any extreme outlier, and move the level halfway to it.
_MIN_JOINT_LOG_PROBABILITY = -6.5


class Jumps(Leaf):
    """A level that shifts at Poisson times, by amounts that are N(0, size²). It starts at zero.

    Single observations are displaced by amounts from the same distribution, which keeps one outlier
    from moving the level. An observation is such a *spike* with probability 1 - exp(-spikes ×
    width).

    Parameters
    ----------
    rate : float or prior, optional
        Jumps per unit of time (per day with datetimes).
    size : float or prior, optional
        In the units of the signal.
    spikes : float, prior or "estimated", optional
        Spikes per unit of time; by default 4 times ``rate``. Zero is valid.
    width : float or duration, optional
        The duration that one observation represents; by default the data's typical time step.
    """

    rate: Value = parameter("rate")
    size: Value = parameter("jump")
    spikes: Value = parameter("spike_rate", optional=True)
    width: Any = None

    scales_noise: ClassVar[bool] = True
    # Engines see two coefficients, the level and the spike, each a one-state block.
    state_names: ClassVar[tuple[str, ...]] = ("value",)
    observed: ClassVar[tuple[float, ...]] = (1.0,)
    is_discrete: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(width=validate_value(self.width, ROLES["period"], "Jumps width"))
        if not isinstance(self.width, float | None):
            raise ValueError(f"Jumps width must be one length of time, not {self.width!r}.")

    @property
    def process(self) -> Self:
        """The leaf itself."""
        return self

    @property
    def labels(self) -> Sequence[str]:
        return "level", "spike"

    @property
    def state_labels(self) -> list[str]:
        return ["", "._spike"]

    @property
    def needs_time_step(self) -> bool:
        return self.width is None

    def get_durations(self) -> dict[str, Value]:
        return {"width": self.width}

    def adapt_to_data(self, data: DataShape) -> Self:
        if self.width is not None or data.time_step is None:
            return self
        return self._replace(width=Days(data.time_step) if data.in_days else data.time_step)

    @property
    def spike_probability(self) -> Any:
        """The probability that an observation is a spike."""
        rate = SPIKES_PER_JUMP * self.rate if self.spikes is None else self.spikes
        return -np.expm1(-rate * (self.width or 1.0))

    @property
    def mode_count(self) -> int:
        """The number of modes, as a `DiscreteLatent`: no event, a jump, a spike, and both."""
        return len(_MODE_HAS_JUMP)

    def compute_log_transition(self, time_steps: Array, *, merge_rare: bool = False) -> Array:
        """Return each mode's log probability, (..., 1, modes), for any previous mode."""
        expected_count = self.rate * time_steps
        with np.errstate(divide="ignore", invalid="ignore"):
            jump_log_odds = np.log(-np.expm1(-expected_count)) + expected_count
            spike_log_odds = special.logit(np.minimum(self.spike_probability, 1 - 1e-12))
        joint_log_odds = jump_log_odds + spike_log_odds
        log_odds = np.zeros((*joint_log_odds.shape, 1, self.mode_count))
        if merge_rare:
            is_rare = np.minimum(jump_log_odds, 0.0) + spike_log_odds < _MIN_JOINT_LOG_PROBABILITY
            merged_log_odds = np.logaddexp(jump_log_odds, joint_log_odds)
            jump_log_odds = np.where(is_rare, merged_log_odds, jump_log_odds)
            joint_log_odds = np.where(is_rare, -np.inf, joint_log_odds)
        log_odds[..., 0, 1] = jump_log_odds
        log_odds[..., 0, 2] = spike_log_odds
        log_odds[..., 0, 3] = joint_log_odds
        return log_odds - np.logaddexp.reduce(log_odds, axis=-1, keepdims=True)

    def compute_mode_effects(self, time_steps: Array) -> ModeEffects:
        """Return each mode's expected number of jumps and of spikes."""
        # E[count | count > 0] for a Poisson count, which tends to 1 as its mean tends to 0.
        jump_count = 1 / special.exprel(-self.rate * time_steps)
        return ModeEffects(jump_count[..., None] * _MODE_HAS_JUMP, _MODE_HAS_SPIKE)

    def initial(self) -> Law:
        """Return the distribution at the first time: both states are zero."""
        return Law([0.0], [[0.0]])

    def transition(self, gaps: Array) -> Transition:
        """Return the transition for one jump and one spike. Engines scale its noise per row."""
        return Transition([[np.array([[1.0], [0.0]])]], [[self.size**2]], [0.0])

    reverse_transition = transition

    def sample_initial_state(self, rng: np.random.Generator) -> StateLeaf:
        return StateLeaf(self.base_name, [0.0])

    def sample_next_state(
        self, state: Array, time_step: float, rng: np.random.Generator
    ) -> StateLeaf:
        sd = self.size * rng.poisson(self.rate * time_step) ** 0.5
        return StateLeaf(self.base_name, rng.normal(state, sd))

    def compute_signal(self, state: Array, t: float, X: Mapping[Hashable, Array]) -> Any:
        return state[0]
