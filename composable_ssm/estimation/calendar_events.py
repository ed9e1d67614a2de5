"""Detect jumps and spikes that stand in for the effect of a holiday or a calendar rule.

All effects of a `DateEffect` leaf share one sd. If one holiday is large and the rest are small,
raising that sd costs likelihood for every small effect, so an optimum with a small sd and an event
at each occurrence can score higher. It never forecasts the holiday.
"""

from typing import NamedTuple

import numpy as np

from .._types import Array
from ..model.components.calendar_effects import DateEffect
from .log_posterior import LogPosterior


class DatedEffects(NamedTuple):
    """A `DateEffect` leaf whose sd is estimated."""

    sd_index: int  # among the optimizer's coordinates
    is_active: Array  # (series, rows, effects): whether the effect applies to the row

    def compute_max_loss(self, log_sd_change: Array) -> Array:
        """Return the most log-likelihood that one series can lose merely by a wider sd."""
        # Each effect that is near zero costs at most the change in the sd's logarithm.
        return self.is_active.shape[2] * log_sd_change

    def count_absorbed(self, has_event: Array) -> Array:
        """Count each series' effects with an event (series, rows) at most of their occurrences."""
        # A jump into an occurrence is at its first row, and so is a spike.
        is_first = np.diff(self.is_active, axis=1, prepend=False) & self.is_active
        event_counts = (is_first & has_event[..., None]).sum(axis=1)
        return (2 * event_counts > is_first.sum(axis=1)).sum(axis=1)


def find_dated_effects(posterior: LogPosterior) -> list[DatedEffects]:
    """Return the model's `DateEffect` leaves whose ``initial_sd`` is a free parameter."""
    indices = {
        parameter.owner: index
        for index, parameter in enumerate(posterior.space.coordinates)
        if parameter.field == "initial_sd"
    }
    design = posterior.timeline.design
    return [
        DatedEffects(indices[term.name], design[..., term.start : term.stop : term.size] != 0)
        for term in posterior.layout.terms
        if isinstance(term.leaf, DateEffect) and term.name in indices
    ]
