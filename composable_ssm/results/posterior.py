"""The result of `sample`."""

from collections.abc import Mapping
from typing import Any, cast

lazy import arviz

from .._progress import show_elapsed_time
from .._types import Array
from ..panel.fitted.sampled_series import SampledSeries
from . import plots
from .result import Result
from .summary import Summary
from .tables import build_quantile_levels


class Posterior(Result, view_of=SampledSeries):
    """Draws of a model's parameters given its data. Its intervals include their uncertainty."""

    @property
    def _sampled(self) -> SampledSeries:
        return cast(SampledSeries, self.core.best)

    @property
    def draws(self) -> Mapping[str, Array]:
        """Each estimated parameter, and each static effect, as a (chain, draw) array.

        Values are in natural units; durations on a calendar are in days.
        """
        return self._sampled.draws

    @show_elapsed_time("Summarizing")
    def summary(self, level: float = 0.95) -> Summary:
        """Return medians, intervals, rank-normalised R-hat and ESS, with any warning."""
        frame, notes = self._sampled.compute_diagnostics(build_quantile_levels(level))
        chain_count, draw_count, _ = self._sampled.vectors.shape
        method_description = (
            f"{self._sampled.particle_count} particles (exact)"
            if self._sampled.particle_count
            else self._sampled.engine.build_likelihood().label
        )
        return self._build_summary(
            frame,
            level,
            f"{chain_count} chains of {draw_count} draws, by {method_description}",
            notes,
        )

    def to_arviz(self) -> Any:
        """Return the draws in ArviZ's container. Needs the ``arviz`` extra.

        ArviZ takes no slash in a name, so one becomes a division sign, as in ``km∕h``.
        """
        draws = {name.replace("/", "∕"): values for name, values in self.draws.items()}
        return arviz.from_dict({"posterior": draws})

    def plot_trace(self) -> Any:
        """Plot each parameter's chains and histogram; return the figure."""
        return plots.plot_traces(self.draws)

    def plot_pairs(self, names: Any = None) -> Any:
        """Plot the draws of each pair of ``names``, by default the first 8; return the figure."""
        return plots.plot_pairs(
            {name: self.draws[name].ravel() for name in names or list(self.draws)[:8]}
        )

    def __repr__(self) -> str:
        chains, draws, _ = self._sampled.vectors.shape
        return (
            f"<Posterior of {self.core.best.specified_model!r}: {chains} chains of {draws} draws>"
        )
