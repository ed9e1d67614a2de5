"""Rows of a panel that have the same keys and time."""

import pandas as pd

# Above this fraction of rows, tied times are treated as systematic.
_MAX_TIED_FRACTION = 0.5
_REMEDY = "ties='sum' if they are parts of a whole, or ties='repeats' if they are not"


def check_ties(series_and_times: pd.DataFrame, other_columns: pd.DataFrame) -> str:
    """Return an error message for totals if most rows are tied, and otherwise an empty string.

    ``series_and_times`` has each row's series index and timestamp. If one of ``other_columns``
    distinguishes the tied rows, it is probably an omitted key, and ValueError is raised.
    """
    if series_and_times.duplicated(keep=False).to_numpy().mean() <= _MAX_TIED_FRACTION:
        return ""
    for name, column in other_columns.select_dtypes(exclude=["floating", "datetime"]).items():
        labels = pd.factorize(column)[0]
        is_key_like = labels.max() < len(labels) / 10
        if is_key_like and not series_and_times.assign(label=labels).duplicated().any():
            raise ValueError(
                f"Most rows share their keys and time with another, and differ in "
                f"{name!r}. Add that to keys=, or pass {_REMEDY}."
            )
    return f"Most rows share their keys and time with another. Pass Panel {_REMEDY}."
