"""Detection of calendar effects that recur monthly or yearly."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage, special

from ..._types import Array
from ...model.components.calendar_effects import Calendar
from ...model.components.date_rules import (
    MONTHS,
    ORDINALS,
    TRADING_DAYS,
    WEEKDAYS,
    DateFields,
    count_days_from_easter,
)
from ...model.components.recurring_dates import Recurrence

# Probability of detecting any rule in a series without calendar effects (Bonferroni).
_FAMILYWISE_ERROR_RATE = 0.1
_MAX_RULES = 24
# Offsets in days from Easter Sunday, covering Carnival (-48) to Corpus Christi (+60).
_EASTER_OFFSETS = range(-48, 62)


def _format_offset_rule(rule: str, days: int) -> str:
    return f"{rule} {days:+}" if days else rule


def _generate_rule_classes(days: Array) -> Iterator[tuple[Array, Callable[[int], str]]]:
    """Yield, per class of rule, each day's code (-1 for none) and a code-to-rule formatter."""
    month, day, days_left, weekday = DateFields.from_epoch_days(days)
    easter_code = count_days_from_easter(days) - _EASTER_OFFSETS.start
    nth_weekday_code = 7 * (day // 7) + weekday

    def format_nth_weekday(code: int) -> str:
        return f"{ORDINALS[code % 35 // 7]} {WEEKDAYS[code % 7]}"

    yield (
        np.where(days_left < 4, days_left, -1),
        lambda code: _format_offset_rule("month end", -code),
    )
    yield np.where(day < 28, day, -1), lambda code: _format_offset_rule("month start", code)
    yield np.where(day < 28, nth_weekday_code, -1), format_nth_weekday
    yield np.where(days_left < 7, weekday, -1), lambda code: f"last {WEEKDAYS[code]}"
    yield 31 * month + day, lambda code: f"{MONTHS[code // 31]} {code % 31 + 1}"
    yield (
        np.where(day < 28, 35 * month + nth_weekday_code, -1),
        lambda code: f"{format_nth_weekday(code)} of {MONTHS[code // 35]}",
    )
    yield (
        np.where(days_left < 7, 7 * month + weekday, -1),
        lambda code: f"last {WEEKDAYS[code % 7]} of {MONTHS[code // 7]}",
    )
    yield (
        np.where((easter_code >= 0) & (easter_code < len(_EASTER_OFFSETS)), easter_code, -1),
        lambda code: _format_offset_rule("Easter", _EASTER_OFFSETS[code]),
    )


def _compute_median_residuals(days: Array, values: Array, width: int) -> Array:
    """Return residuals from running medians, also per weekday if ``width`` is 1."""
    residuals = values - ndimage.median_filter(values, 21 if width == 1 else 7, mode="mirror")
    for weekday in np.unique(days % 7) if width == 1 else ():
        is_weekday = days % 7 == weekday
        residuals[is_weekday] -= ndimage.median_filter(residuals[is_weekday], 15, mode="mirror")
    return (
        residuals - ndimage.median_filter(residuals, 15, mode="mirror") if width == 1 else residuals
    )


def detect_recurring_days(days: Array, values: Array, width: int, is_holiday: Array) -> list[str]:
    """Return `Calendar` rules for values over the ``width`` days up to each of ``days``.

    Rules are selected greedily by a rank test on the residuals, which is robust to single outliers.
    """
    residuals = _compute_median_residuals(days, values, width)
    residuals[is_holiday] = 0.0
    covered = (days[:, None] - np.arange(width)).ravel()
    row_indices = np.arange(len(days)).repeat(width)
    rule_classes = list(_generate_rule_classes(covered))
    rules = list[str]()
    test_count = 2 * sum(len(np.unique(codes)) for codes, _ in rule_classes) / width
    while len(rules) < _MAX_RULES:
        # Rank-based p-values: counts of residuals at least as high, and at least as low.
        sorted_residuals = np.sort(residuals)
        tail_counts = (
            len(residuals) - np.searchsorted(sorted_residuals, residuals),
            np.searchsorted(sorted_residuals, residuals, "right"),
        )
        best = np.log(_FAMILYWISE_ERROR_RATE / test_count), "", row_indices[:0]
        for tail_count in tail_counts:
            logs = -np.log(tail_count[row_indices] / len(residuals))
            for codes, format_rule in rule_classes:
                counts = np.bincount(codes + 1)[1:]
                sums = np.bincount(codes + 1, logs)[1:]
                # Combine the p-values of each rule's days by Fisher's method.
                log_p_values = np.log(special.gammaincc(counts.clip(1), sums) + 1e-300) * (
                    counts > 1
                )
                if len(log_p_values) and log_p_values.min() < best[0]:
                    code = int(log_p_values.argmin())
                    best = log_p_values[code], format_rule(code), row_indices[codes == code]
        if not best[1] or best[1] in rules:
            break
        rules.append(best[1])
        residuals[best[2]] = 0.0
    return rules


def detect_monthly_rules(days: Array, values: Array, period_starts: Recurrence | None) -> list[str]:
    """Return the Easter and trading-day rules that are significant in monthly ``values``."""
    rules = ["Easter -2", TRADING_DAYS]
    design = np.empty((len(days), 2))
    Calendar(rules, width="30D", period_starts=period_starts).fill_design(days * 1.0, {}, design)
    # Remove the level by differencing, and the season by subtracting monthly means.
    changes = np.diff(np.column_stack([design, values]), axis=0)
    month = DateFields.from_epoch_days(days).month[1:]
    for in_month in np.unique(month)[:, None] == month:
        changes[in_month] -= changes[in_month].mean(axis=0)
    norms = np.linalg.norm(changes, axis=0) + 1e-300
    correlation = (changes[:, 2] @ changes[:, :2] / norms[:2] / norms[2]).clip(-0.999, 0.999)
    # Fisher z-scores. Autocorrelation from differencing inflates their sd by about 1.2.
    scores = np.arctanh(correlation) * max(len(days) - 16, 0) ** 0.5 / 1.2
    return [rule for rule, score in zip(rules, scores, strict=True) if abs(score) > 3]
