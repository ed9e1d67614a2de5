"""Property checks and Hypothesis strategies, for built-in and user-defined components.

Each check raises AssertionError with the violated property, its location and the usual cause.
"""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError(
        "composable_ssm.testing needs Hypothesis. Run: pip install 'composable_ssm[testing]'"
    ) from error

from .components import check
from .family_properties import check_family, check_link
from .machine import StreamMachine
from .process_properties import check_process
from .properties import (
    check_alternatives,
    check_associative,
    check_binding,
    check_components,
    check_flattening,
    check_invariance,
    check_periods,
    check_process_sum,
    check_repr,
    check_saving,
    check_totals,
    check_units,
)
from .strategies import (
    FAMILIES,
    PROCESSES,
    Case,
    alternatives,
    cases,
    datetimes,
    families,
    leaves,
    models,
    panels,
    parameters,
    systems,
    times,
)

__all__ = [
    "FAMILIES",
    "PROCESSES",
    "Case",
    "StreamMachine",
    "alternatives",
    "cases",
    "check",
    "check_alternatives",
    "check_associative",
    "check_binding",
    "check_components",
    "check_family",
    "check_flattening",
    "check_invariance",
    "check_link",
    "check_periods",
    "check_process",
    "check_process_sum",
    "check_repr",
    "check_saving",
    "check_totals",
    "check_units",
    "datetimes",
    "families",
    "leaves",
    "models",
    "panels",
    "parameters",
    "systems",
    "times",
]
