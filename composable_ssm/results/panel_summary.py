"""The summary of a panel: the distribution of its estimates over series, with warnings."""

from ..model.parameter_space import ParameterSpace
from ..panel.fitted.panel import PanelPosterior
from .panel_tables import build_loading_table, build_parameter_table
from .summary import Summary

# Maximum number of failures that a summary lists.
_MAX_LISTED_FAILURES = 20


def build_panel_summary(candidate: PanelPosterior) -> Summary:
    """Return the summary of one candidate."""
    params = build_parameter_table(candidate)
    exact_loglik = candidate.compute_exact_loglik()
    loglik = candidate.compute_conditional_loglik() if exact_loglik is None else exact_loglik
    free_names = {
        f"{parameter.owner}.{parameter.field}"
        for parameter in ParameterSpace(candidate.specified_model).coordinates
    }
    estimates = params[[name for name in params if name.partition("[")[0] in free_names]].join(
        build_loading_table(candidate).add_suffix(".loading")
    )
    frame = estimates.quantile([0.5, 0.025, 0.975]).set_axis(["median", "lower", "upper"]).T
    heading = (
        f"{candidate.specified_model!r}\n{type(candidate.specified_model.family).__name__} family; "
        f"{len(candidate.series):,} series; pool={candidate.pool!r}; "
        f"log-likelihood {loglik:.2f}\nlower to upper holds 95% of the series' estimates"
    )
    keys = candidate.keys.tolist()
    notes = [
        f"FAILED {keys[key_index]!r}: {reason}"
        for key_index, reason in list(candidate.failure_reasons.items())[:_MAX_LISTED_FAILURES]
    ]
    if len(candidate.failure_reasons) > _MAX_LISTED_FAILURES:
        notes.append(
            f"and {len(candidate.failure_reasons) - _MAX_LISTED_FAILURES} more: see .failures."
        )
    if ends := candidate.policy.ends:
        notes.append(f"{len(ends)} series have ended, and are forecast as 0.")
    if candidate.factor_posteriors and exact_loglik is None:
        notes.append("The likelihood is approximate: it takes the shared terms' values as known.")
    if len(candidate.factor_posteriors) > 1:
        notes.append(
            "The posterior is approximate: each series' parameters, and the shared ones, are "
            "drawn given the rest."
        )
    unreliable_keys = [
        keys[key_index]
        for key_index, series in candidate.series.items()
        if not series.is_reliable()
    ]
    if unreliable_keys:
        notes.append(
            f"DO NOT TRUST {len(unreliable_keys)} series, such as {unreliable_keys[0]!r}: see "
            "their own summaries."
        )
    return Summary.from_frame(frame, heading, notes)
