"""The core for an ensemble of either series or panels."""

from collections.abc import Sequence
from typing import Any

from ..._types import Array
from .ensemble import Ensemble
from .panel import PanelPosterior
from .panel_core import PanelCore
from .series_core import SeriesCore


def create_core(candidates: Sequence[Any], weights: Array) -> SeriesCore | PanelCore:
    """Return the average of ``candidates``. A panel has ``weights`` (keys, candidates)."""
    ensemble = Ensemble.from_weights(candidates, weights)
    return (
        PanelCore(ensemble) if isinstance(ensemble.best, PanelPosterior) else SeriesCore(ensemble)
    )
