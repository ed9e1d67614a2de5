"""The parameter table of a result, and its notes."""

import html
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ..model.base import Model
from ..model.durations import format_duration
from ..model.parameter_roles import Role
from ..model.parameter_space import format_item_label
from ..model.parameter_values import format_value, is_prior, iter_items


class Summary(pd.DataFrame):
    """A DataFrame with a row for each parameter, which prints with a heading and ``notes``."""

    _metadata = ["heading", "notes"]  # noqa: RUF012
    heading: str
    notes: list[str]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, heading: str, notes: list[str]) -> Summary:
        """Return ``frame`` as a summary with ``heading`` and ``notes``."""
        summary = cls(frame)
        summary.heading = heading
        summary.notes = notes
        return summary

    def __repr__(self) -> str:
        body = self.to_string(float_format="{:.4g}".format, na_rep="", max_rows=120)
        return "\n\n".join(filter(None, [self.heading, body, "\n".join(self.notes)]))

    def _repr_html_(self) -> str:
        body = self.to_html(float_format="{:.4g}".format, na_rep="", max_rows=120)
        heading, notes = (html.escape(text) for text in (self.heading, "\n".join(self.notes)))
        return f"<pre>{heading}</pre>{body}<pre>{notes}</pre>"


def _format_units(role: Role, value: float, model: Model, *, in_days: bool) -> str:
    time_unit = "day" if in_days else "time"
    if role.is_duration:
        show_duration = in_days and math.isfinite(value) and not 2 <= value < 730
        return (
            f"days ({format_duration(value)})" if show_duration else "days" if in_days else "time"
        )
    link = model.family.scale_name
    signal_unit = "log noise" if role.is_volatility else "y" if link == "identity" else f"{link} y"
    rate_suffix = {0: "", -0.5: f" / √{time_unit}", -1: f" / {time_unit}"}.get(
        role.time_power, f" / {time_unit}^{-role.time_power}"
    )
    return (
        signal_unit + rate_suffix if role.signal_power else "1" + rate_suffix if rate_suffix else ""
    )


def iter_parameter_rows(
    specified_model: Model, resolved_model: Model, bound_model: Model, *, in_days: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each parameter's label, with its estimate, units, and prior or source."""
    explicit_values = specified_model.fill_initial_values().parameters
    for owner_name, owner in resolved_model.parameter_owners.items():
        for field, priors in owner.values.items():
            name = f"{owner_name}.{field}"
            origin = "fixed" if explicit_values.get(name) is not None else "set from the data"
            for item_index, (prior, value) in enumerate(
                zip(iter_items(priors), iter_items(bound_model.parameters[name]), strict=True)
            ):
                label = name + format_item_label(owner, field, priors, item_index)
                units = _format_units(owner.roles[field], value, bound_model, in_days=in_days)
                source = format_value(prior) if is_prior(prior) else origin
                yield label, {"estimate": float(value), "units": units, "prior": source}


def build_model_notes(
    specified_model: Model, resolved_model: Model, aliases: list[str]
) -> list[str]:
    """Return notes on an appended `Constant`, overridden families and aliased harmonics."""
    notes = []
    if len(resolved_model.leaves) > len(specified_model.leaves):
        notes.append(
            f"A Constant was appended as {resolved_model.names[-1]!r}, to carry the level."
        )
    if specified_model.overridden_families:
        notes.append(
            f"{specified_model.family!r} overrides "
            f"{', '.join(map(repr, specified_model.overridden_families))}."
        )
    if aliases:
        listed = "; ".join(aliases[:8]) + (" and more" if len(aliases) > 8 else "")
        notes.append(
            f"Aliased: at these times the data cannot tell apart {listed}. Their sum is sound, but "
            "fewer harmonics would do."
        )
    return notes


def build_weight_notes(weights: pd.Series) -> list[str]:
    """Return lines that list an ensemble's candidates and weights; none for a single model."""
    lines = [f"{weight:5.2f}  {candidate}" for candidate, weight in weights.items()]
    return (
        ["That member has the most weight. Predictions average these:", *lines] if lines[1:] else []
    )


def render_html_card(title: str, weights: pd.Series, values: pd.DataFrame) -> str:
    """Return the notebook HTML of a result. pandas escapes user-supplied text."""
    tables = (table.to_html(float_format="{:.3g}".format) for table in (weights.to_frame(), values))
    return f"<p><b>{title}</b></p>" + "".join(tables)
