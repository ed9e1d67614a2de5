"""Size limits that are enforced before allocation, and validation of counts."""

from numbers import Integral

MAX_STATES = 2_000
# Candidates in one `Alternatives`, each of which is fitted.
MAX_CANDIDATES = 512
# Floats in any one working array: 4 GiB.
MAX_FLOATS = 2**29
# Times in one grid or forecast.
MAX_TIMES = 20_000_000


def enforce_limit(count: float, limit: int, item_name: str, remedy: str) -> None:
    """Raise ValueError, suggesting ``remedy``, if ``count`` exceeds ``limit``."""
    if not count <= limit:
        raise ValueError(
            f"That needs {count:,.0f} {item_name}, and the limit is {limit:,}. {remedy}"
        )


def validate_integer(value: object, label: str, minimum: int = 1) -> int:
    """Return ``value`` as an int; raise ValueError unless it is an integer ≥ ``minimum``."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{label} must be a whole number from {minimum}, not {value!r}.")
    return int(value)
