"""A panel's keys: converting their dtypes, finding one, and grouping or splitting by them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype, is_string_dtype

from .._types import Array
from ..model.record import validate_choice
from .frames import to_pandas


def convert_keys(keys: pd.Index, reference: pd.Index) -> pd.Index:
    """Return ``keys`` in the level order and dtypes of ``reference``, so that equal ones match."""
    if keys.nlevels != reference.nlevels:
        raise ValueError(
            f"The new rows' keys are {list(keys.names)}. Make them {list(reference.names)}."
        )
    if keys.nlevels > 1 and set(keys.names) == set(reference.names):
        keys = keys.reorder_levels(reference.names)
    levels = [
        _convert_level(keys.get_level_values(level), reference.get_level_values(level))
        for level in range(keys.nlevels)
    ]
    return pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]


def _get_plain_values(level: pd.Index) -> pd.Index:
    if isinstance(level.dtype, pd.CategoricalDtype):
        level = level.astype(level.dtype.categories.dtype)
    return level.infer_objects()


def _convert_level(level: pd.Index, reference: pd.Index) -> pd.Index:
    if level.dtype == reference.dtype:
        return level
    level = _get_plain_values(level)
    reference = _get_plain_values(reference)
    if is_string_dtype(reference) and is_numeric_dtype(level):
        # A reader of CSV files turns "007" into 7.
        labels = reference.unique()
        spellings = dict(zip(pd.to_numeric(labels, errors="coerce"), labels, strict=True))
        return level.map(lambda key: spellings.get(key, str(key)))
    try:
        if not is_numeric_dtype(reference):
            return level.astype(reference.dtype)
        numbers = pd.to_numeric(level)
        converted = numbers.astype(reference.dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The key {level.name!r} has dtype {reference.dtype} in the fitted data, to which the "
            f"new rows' {level.dtype} values cannot be converted ({error}). Use one dtype for both."
        ) from error
    return converted if (converted == numbers).all() else numbers


def as_list(names: Any) -> list[Hashable]:
    """Return a name or a sequence of names as a list."""
    return list(names) if isinstance(names, list | tuple | pd.Index) else [names]


def as_key_list(selection: Any, keys: pd.Index) -> list[Any]:
    """Return ``selection``, a key or an iterable of keys, as a list."""
    is_single_key = isinstance(selection, str) or (
        isinstance(selection, tuple) and keys.nlevels > 1
    )
    return [selection] if is_single_key or not np.iterable(selection) else list(selection)


def group_rows_by_key(
    frame: pd.DataFrame, names: Sequence[Hashable]
) -> tuple[pd.Index, list[Array]]:
    """Return the distinct values of the key columns ``names``, and the row indices of each."""
    missing = frame[list(names)].isna().any(axis=1).to_numpy()
    if missing.any():
        raise ValueError(
            f"Row {missing.argmax()} has no {' or '.join(map(str, names))}. Give it one, or drop "
            "it."
        )
    grouped = frame.groupby(list(names), observed=True)
    sizes = grouped.size()
    order = np.argsort(grouped.ngroup().to_numpy(), kind="stable")
    return sizes.index, np.split(order, np.cumsum(sizes.to_numpy())[:-1])


def compute_group_codes(keys: pd.Index, by: Any) -> tuple[pd.Index | None, Array]:
    """Group ``keys`` by the levels ``by``; return the group labels and each series' group code.

    If ``by`` is empty, there is one group and the labels are None.
    """
    names = as_list(by)
    validate_choice(names, keys.names, "The panel has no key")
    if not names:
        return None, np.zeros(len(keys), int)
    grouped = keys.to_frame(index=False).groupby(names, observed=True)
    return grouped.size().index, grouped.ngroup().to_numpy()


def find_key_index(keys: pd.Index, key: Any) -> int:
    """Return the index of ``key`` in ``keys``, or raise KeyError."""
    key = key[0] if keys.nlevels == 1 and isinstance(key, tuple) and len(key) == 1 else key
    index = keys.get_loc(key) if key in keys else None
    if not isinstance(index, int | np.integer):
        raise KeyError(
            f"There is no series {key!r}. A key is {tuple(keys.names)}, such as {keys[0]!r}."
        )
    return int(index)


def split_inputs_by_key(
    inputs: Mapping[str, Any], keys: pd.Index, time_name: Hashable
) -> list[dict[str, Any]]:
    """Return each series' inputs. Each of ``inputs`` is common to all, or labeled by key."""
    selectors = {
        label: _build_input_selector(value, keys, time_name, label)
        for label, value in inputs.items()
    }
    return [{label: select(key) for label, select in selectors.items()} for key in keys]


def _build_input_selector(
    data: Any, keys: pd.Index, time_name: Hashable, label: str
) -> Callable[[Any], Any]:
    """Return a function from a key to that series' part of ``data``, the input named ``label``."""
    data = to_pandas(data)
    names = list(keys.names)
    if label != "X" and isinstance(data, Mapping):
        data = pd.Series(data)
    if not isinstance(data, pd.Series | pd.DataFrame):
        return lambda _: data
    if data.index.dtype.kind == "O" and not any(data.index.names) and set(keys) <= set(data.index):
        data = data.rename_axis(names)
    if isinstance(data, pd.DataFrame):
        if label != "X" and set(keys) <= set(data.columns):
            return lambda key: data[key]
        if labels := [name for name in (*names, time_name) if name in data.columns]:
            data = data.set_index(
                labels, append=any(data.index.names) or data.index.dtype.kind in "Mm"
            )
    key_levels = [name for name in names if name in data.index.names]
    if not key_levels:
        return lambda _: data
    is_static = data.index.nlevels == len(key_levels)
    groups = dict(
        iter(
            data.groupby(level=key_levels if len(key_levels) > 1 else key_levels[0], observed=True)
        )
    )

    def select_input(key: Any) -> Any:
        labels = dict(zip(names, key if len(names) > 1 else [key], strict=True))
        group = (
            tuple(labels[name] for name in key_levels)
            if len(key_levels) > 1
            else labels[key_levels[0]]
        )
        if group not in groups:
            raise ValueError(f"{label} has no rows for the series {key!r}. Give it some.")
        if is_static:
            first = groups[group].iloc[0]
            return dict(first) if label == "X" else np.ravel(first)[0]
        return groups[group].droplevel(key_levels)

    return select_input
