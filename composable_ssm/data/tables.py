"""Normalization of the table layouts in which observations and times are passed."""

import re
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pandas as pd

from ..model.record import validate_choice
from .frames import compute_dask, to_pandas
from .times import has_periods, is_date_column, to_index

# The name that read_csv gives to a column with no header.
_UNNAMED_COLUMN_PATTERN = re.compile(r"Unnamed: \d+")


def drop_padding_columns(frame: pd.DataFrame) -> tuple[pd.DataFrame, Any]:
    """Drop unnamed empty or row-number columns; return the frame and a mask of nonempty rows."""
    _reject_unsplit_columns(frame)
    unnamed_columns = [
        name for name in frame.columns if _UNNAMED_COLUMN_PATTERN.fullmatch(str(name))
    ]
    row_numbers = pd.Series(np.arange(len(frame)), frame.index)
    padding_columns = [
        name
        for name in unnamed_columns
        if frame[name].isna().all() or (frame.shape[1] > 2 and frame[name].eq(row_numbers).all())
    ]
    frame = frame.drop(columns=padding_columns) if padding_columns else frame
    is_nonempty = frame.notna().any(axis=1).to_numpy()
    return frame, is_nonempty


def _reject_unsplit_columns(frame: pd.DataFrame) -> None:
    header = "" if frame.columns.empty else frame.columns[0]
    separator = re.search(r"[;\t|]", f"{frame.index.name or ''}{header}")
    if separator and frame.shape[1] <= 1 and not _is_time_index(frame.index):
        raise ValueError(
            f"The whole table is in one column, with {separator[0]!r} inside. Read the file again "
            f"with pd.read_csv(..., sep={separator[0]!r}), and decimal=',' for decimal commas."
        )


def _is_time_index(index: pd.Index) -> bool:
    """Return whether ``index`` holds datetimes, timedeltas or periods."""
    return index.dtype.kind in "Mm" or isinstance(index, pd.PeriodIndex)


def find_date_column(frame: pd.DataFrame) -> Hashable:
    """Return the name of the only date column if the index only numbers the rows, or None."""
    if frame.shape[1] < 2 or frame.index.dtype.kind not in "iu" or frame.index.name is not None:
        return None
    date_columns = [name for name, column in frame.items() if is_date_column(column)]
    return date_columns[0] if len(date_columns) == 1 else None


def is_column_name(t: Any) -> bool:
    """Return whether ``t`` is a column name, as opposed to None or a sequence of times."""
    return t is not None and isinstance(t, Hashable) and not isinstance(t, range | tuple)


def set_time_index(y: Any, t: Any, inputs: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Move a table's time column to its index, and drop rows that have neither time nor value.

    Returns ``y``, ``t`` and ``inputs``. Inputs that were row-aligned with the table remain so.
    """
    y = compute_dask(y)
    is_pandas = isinstance(y, pd.Series | pd.DataFrame)
    y = to_pandas(y)
    inputs = dict(inputs)
    if isinstance(y, pd.DataFrame):
        y, is_nonempty = drop_padding_columns(y)
        t = find_date_column(y) if t is None else t
        if is_column_name(t):
            validate_choice([t], list(y.columns), "y has no column")
            times = to_index(y[t][is_nonempty])
            times = pd.PeriodIndex(y[t][is_nonempty]) if has_periods(y[t]) else times
            inputs = {
                name: _select_aligned_rows(value, y.index, is_nonempty, times)
                for name, value in inputs.items()
            }
            return y[is_nonempty].drop(columns=t).set_axis(times), None, inputs
    if t is None and not is_pandas:
        raise ValueError(
            "y has no times. Pass a pandas object indexed by time, or give them as t=."
        )
    if t is None and not isinstance(y.index, pd.MultiIndex) and y.index.hasnans:
        is_nonempty = y.index.notna() | pd.DataFrame(y).notna().any(axis=1).to_numpy()
        inputs = {
            n: _select_aligned_rows(value, y.index, is_nonempty, y.index[is_nonempty])
            for n, value in inputs.items()
        }
        return y[is_nonempty], None, inputs
    if isinstance(t, pd.Series) and is_pandas and t.index.is_unique and y.index.isin(t.index).all():
        t = t.loc[y.index]
    return (y if is_pandas else _strip_index(y)), t, inputs


def _strip_index(y: Any) -> Any:
    """Remove the default index that a column gained in its conversion to pandas."""
    return y.array if isinstance(y, pd.Series) else y


def _select_aligned_rows(value: Any, table_index: pd.Index, row_mask: Any, times: pd.Index) -> Any:
    """Return the ``row_mask`` rows of ``value``, indexed by ``times``, if it is table-aligned."""
    if isinstance(value, Mapping):
        return {
            name: _select_aligned_rows(column, table_index, row_mask, times)
            for name, column in value.items()
        }
    value = to_pandas(value)
    if isinstance(value, pd.Series | pd.DataFrame):
        return value[row_mask].set_axis(times) if value.index.equals(table_index) else value
    if row_mask.all() or np.shape(value)[:1] != (len(table_index),):
        return value
    return np.asanyarray(value)[row_mask]


def require_same_length(y: Sized, times: Sized) -> None:
    """Raise ValueError unless ``y`` and ``times`` have the same length."""
    if len(times) != len(y):
        raise ValueError(f"y has {len(y)} values but t has {len(times)} times. Give one for each.")


def get_single_column(table: pd.DataFrame) -> pd.Series:
    """Return the only nonempty column of ``table``, or raise ValueError."""
    nonempty = table.dropna(axis=1, how="all") if table.shape[1] > 1 else table
    if nonempty.shape[1] != 1:
        raise ValueError(
            f"y has the columns {list(table.columns)[:8]}, but one series is wanted. Choose it, as "
            "in frame.set_index(time_column)[value_column], or use cs.Panel(frame) for many series."
        )
    return nonempty.iloc[:, 0]


def as_table(y: Any, t: Any) -> pd.DataFrame:
    """Return ``y`` as a DataFrame with one column per output, indexed by time."""
    table = y.to_frame(y.name) if isinstance(y, pd.Series) else pd.DataFrame(y)
    if t is not None:
        require_same_length(table, times := to_index(t))
        table = table.set_axis(times)
    return table


def get_column_names(table: pd.DataFrame) -> tuple[Hashable, ...] | None:
    """Return the column names of ``table``, or None if they are the default integers."""
    names = tuple(table.columns)
    return None if names == tuple(range(len(names))) else names


def order_output_columns(table: pd.DataFrame, names: Sequence[Hashable] | None) -> pd.DataFrame:
    """Return ``table`` with its columns named and ordered as the outputs ``names``, if any."""
    if table.columns.has_duplicates:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"y has two columns called {duplicate!r}. Give each output its own name.")
    table_names = get_column_names(table)
    if names is None or (table_names is None and table.shape[1] != len(names)):
        return table
    if table_names is None:
        return table.set_axis(list(names), axis=1)
    if set(table_names) != set(names):
        raise ValueError(
            f"The model's outputs are {list(names)}, but y has the columns {list(table_names)}. "
            "Give those names, in any order, with NaN for an output that was not read."
        )
    return table[list(names)]
