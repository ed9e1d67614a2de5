"""The public result for each kind of core."""

from typing import Any

from ..panel.fitted.panel import PanelPosterior
from ..panel.fitted.panel_core import PanelCore
from ..panel.fitted.series import SeriesPosterior
from ..panel.fitted.series_core import SeriesCore
from . import factor_series, fit, posterior  # noqa: F401  # importing the views registers them
from .fallback import Fallback, ResultPair
from .panel import PanelResult
from .result import create_series_view


def create_view(value: Any) -> Any:
    """Return the result that labels a core or a posterior; return any other value unchanged."""
    if isinstance(value, ResultPair):
        fallback = Fallback(result=create_view(value.without_covariates))
        return create_view(value.with_covariates).with_fallback(fallback)
    if isinstance(value, SeriesPosterior):
        value = SeriesCore.from_candidate(value)
    elif isinstance(value, PanelPosterior):
        value = PanelCore.from_candidate(value)
    if isinstance(value, SeriesCore):
        return create_series_view(value)
    return PanelResult(value) if isinstance(value, PanelCore) else value
