"""Conversion of other dataframe libraries' tables and columns to pandas."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd


def compute_dask(data: Any) -> Any:
    """Return a Dask DataFrame or Series as pandas, with its index. Return other data unchanged."""
    if not type(data).__module__.startswith("dask.dataframe"):
        return data
    computed = data.compute()
    if data.known_divisions or computed.index.names != [None] or computed.index.dtype.kind != "i":
        return computed
    # Readers such as read_csv number the rows of each partition from 0, so these are not times.
    return computed.reset_index(drop=True)


def to_pandas(data: Any) -> Any:
    """Turn a Polars, Arrow, DuckDB or Dask table or column into pandas. Leave all else as it is."""
    data = compute_dask(data)
    if data is None or isinstance(data, pd.Series | pd.DataFrame | np.ndarray | float | Mapping):
        return data
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        # Both backends avoid a dependency on pyarrow.
        wrapped = wrapped.collect(None if wrapped.implementation.is_polars() else "pandas")
    if isinstance(wrapped, nw.DataFrame):
        return pd.DataFrame(
            {column.name: _convert_column(column) for column in wrapped.iter_columns()}
        )
    if isinstance(wrapped, nw.Series):
        return _convert_column(wrapped)
    # narwhals does not wrap a bare Arrow array or batch.
    return data.to_pandas() if hasattr(data, "to_pandas") else data


def _convert_column(column: Any) -> pd.Series:
    name = column.name or None
    dtype = column.dtype
    if isinstance(dtype, nw.Categorical | nw.Enum):
        categories = dtype.categories if isinstance(dtype, nw.Enum) else None
        return pd.Series(pd.Categorical(column.to_list(), categories), name=name)
    if dtype.is_nested():
        return pd.Series(column.to_list(), dtype=object, name=name)
    if zone := getattr(dtype, "time_zone", None):
        utc_times = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(utc_times, name=name).dt.tz_localize("UTC").dt.tz_convert(zone)
    return pd.Series(column.to_numpy(), name=name)
