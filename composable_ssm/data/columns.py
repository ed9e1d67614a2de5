"""Conversion of columns to numeric arrays, and their alignment with times."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._types import Array
from .frames import compute_dask, to_pandas
from .times import Clock

# Matches a number left as text by its separators, signs or units.
_UNPARSED_NUMBER_PATTERN = re.compile(
    r"\s*[-+−(<>]?\s*[$€£]?\s*[-+−]?(?=[.,]?\d)[\d\s.,'’]+([eE][-+]?\d+)?\s*[%$€£)]?\s*"
)


def get_category_levels(column: Any) -> tuple[Hashable, ...] | None:
    """Return the levels of a categorical or string ``column``, or None if it is numeric."""
    if getattr(column, "dtype", np.dtype(object)).kind not in "OUST":
        return None
    series = pd.Series(np.ravel(column) if isinstance(column, np.ndarray) else column).dropna()
    if isinstance(series.dtype, pd.CategoricalDtype):
        return tuple(series.cat.remove_unused_categories().cat.categories.tolist()) or None
    labels = series.unique().tolist()
    if not all(
        isinstance(label, str) and not _UNPARSED_NUMBER_PATTERN.fullmatch(label) for label in labels
    ):
        return None
    return tuple(sorted({label.strip() for label in labels} - {""})) or None


def to_codes(values: Any, levels: Sequence[Hashable], label: str) -> Array:
    """Return each value's index in ``levels`` as a float, or NaN where it is missing."""
    codes, labels = pd.factorize(np.ravel(np.asarray(values, object)))
    positions: dict[Hashable, float] = {"": np.nan} | {name: i for i, name in enumerate(levels)}
    names = [name if name in positions else str(name).strip() for name in labels]
    for name, original in zip(names, labels, strict=True):
        if name not in positions:
            raise ValueError(
                f"{label} is {original!r}, a level that the model has not met, so its effect is "
                f"unknown. Use one of {list(levels)[:40]}, or fit again on data that have it."
            )
    return np.array([*(positions[name] for name in names), np.nan])[codes]


def to_numbers(values: Any, label: str) -> Array:
    """Return a new float64 vector, with NaN for every kind of missing value."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    if not isinstance(values, pd.Series):
        values = np.asarray(values)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim > 1:
            raise ValueError(f"{label} must be one column, not of shape {values.shape}.")
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return np.array(getattr(values, "values", values), float, ndmin=1)
    if values.dtype.kind in "mMc":
        raise TypeError(
            f"{label} holds {values.dtype} values, not real numbers. Times belong in the index, or "
            "in t=; for event times use family=cs.Events()."
        )
    series = pd.Series(values if values.ndim else values[None])
    if series.dtype.kind not in "biuf":
        series = series.astype(object)
        numbers = pd.to_numeric(series, errors="coerce")
        is_invalid = numbers.isna() & series.notna() & (series.astype(str).str.strip() != "")
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise ValueError(
                f"{label} in row {row} is {series.iloc[row]!r}, which is not a number. Read the "
                "file again with pd.read_csv(..., decimal=',') for decimal commas, thousands= for "
                "separators, na_values= for markers of missing data or skiprows= for extra headers."
                " A Regression takes labels that look like numbers after .astype('category')."
            )
        series = numbers
    return series.to_numpy(dtype=float, na_value=np.nan, copy=True)


def align_to_index(
    data: Any, label: str, index: pd.Index, clock: Clock, source_index: pd.Index | None
) -> Any:
    """Return the rows of the pandas object ``data`` at the times in ``index``, NaN where absent.

    Rows are matched by position if ``data.index`` equals ``source_index``, the original index of
    the times, or if the times had no index and ``data`` has the default RangeIndex.
    """
    labels = data.index
    has_default_index = isinstance(labels, pd.RangeIndex) and labels.start == 0 and labels.step == 1
    if source_index is not None and labels.equals(source_index):
        return data
    if has_default_index and len(labels) == len(index) and clock.in_days:
        if source_index is not None and not index.is_monotonic_increasing:
            raise ValueError(
                f"{label} has no times, and those that it goes with are out of order, so its rows "
                f"may not match. Give it the times as its index, or pass {label}.to_numpy()."
            )
        return data
    input_timestamps = clock.to_timestamps(clock.convert_times(labels, f"{label} time"))
    target_timestamps = clock.to_timestamps(index)
    if has_default_index and len(labels) == len(index) and source_index is None:
        positions = np.arange(len(labels))
        if np.isin(target_timestamps, input_timestamps).all() and not np.array_equal(
            target_timestamps, input_timestamps
        ):
            raise ValueError(
                f"{label} is labelled 0, 1, 2, ..., which could be times or row numbers. Pass "
                f"{label}.to_numpy() to go by row, or give it the times as its index."
            )
    elif np.array_equal(target_timestamps, input_timestamps):
        return data
    else:
        is_duplicate = pd.Index(input_timestamps).duplicated()
        if is_duplicate.any():
            table = pd.DataFrame(data).reset_index(drop=True)
            if (
                table.groupby(input_timestamps)
                .nunique(dropna=False)
                .max(axis=1)
                .reindex(target_timestamps)
                > 1
            ).any():
                raise ValueError(
                    f"{label} has different values at one time, so its rows cannot be matched by "
                    f"time. Give {label} the same index, in the same order, or pass arrays."
                )
            data = data[~is_duplicate]
            input_timestamps = input_timestamps[~is_duplicate]
        positions = pd.Index(input_timestamps).get_indexer(pd.Index(target_timestamps))
    return data.reset_index(drop=True).reindex(positions)


def read_column(
    data: Any,
    label: str,
    index: pd.Index,
    clock: Clock,
    source_index: pd.Index | None,
    levels: Sequence[Hashable] | None = None,
) -> Array:
    """Return one float per time in ``index``, from a scalar, array or dataframe column.

    With ``levels``, ``data`` is categorical and the result holds its codes.
    """
    data = compute_dask(data)
    if isinstance(data, pd.DataFrame) and data.shape[1] == 1:
        data = data.iloc[:, 0]
    if isinstance(data, pd.Series):
        data = align_to_index(data, label, index, clock, source_index)
    data = to_pandas(data)
    values = to_codes(data, levels, label) if levels else to_numbers(data, label)
    if np.ndim(data) == 0:
        return np.full(len(index), values[0])
    if len(values) != len(index):
        raise ValueError(
            f"{label} has {len(values)} values for {len(index)} times. Give one for each time, or "
            "a pandas object indexed by time."
        )
    return values


def to_column_mapping(X: Any, columns: Sequence[Hashable] = ()) -> Mapping[Hashable, Any]:
    """Return ``X`` as a mapping by column name. Unnamed columns are named from ``columns``."""
    X = compute_dask(X)
    if X is None or isinstance(X, pd.DataFrame | Mapping):
        return {} if X is None else X
    if not isinstance(X, pd.Series) and isinstance(table := to_pandas(X), pd.DataFrame):
        return {name: column.array for name, column in table.items()}
    if isinstance(X, pd.Series):
        if X.index.dtype.kind == "O" and X.index.isin(columns).any():  # one row of a table
            return dict(X)
        return {next(iter(columns), 0) if X.name is None else X.name: X}
    table = np.asanyarray(to_pandas(X))
    table = table[:, None] if table.ndim == 1 else table
    is_positional = all(isinstance(column, int) for column in columns)
    if table.ndim != 2 or not (is_positional or table.shape[1] == len(columns)):
        raise ValueError(
            f"X has shape {table.shape}, but the model reads the columns {list(columns)}. Pass "
            "a DataFrame, or an array with those columns in that order."
        )
    return dict(zip(range(table.shape[1]) if is_positional else columns, table.T, strict=True))
