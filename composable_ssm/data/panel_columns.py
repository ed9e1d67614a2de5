"""Which columns of a table can serve as covariates, if the model does not name any."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .absent_rows import fill_covariate
from .columns import get_category_levels, to_column_mapping, to_numbers
from .panel import Panel
from .times import is_date_column

# A text column with more levels than this is an identifier or a comment.
_MAX_OPTIONAL_LEVELS = 20
# An optional column must be known in at least this fraction of each series' observations.
_MIN_KNOWN_FRACTION = 0.5


def list_candidate_columns(y: Any, t: Any, inputs: Mapping[str, Any]) -> list[Hashable]:
    """Return the columns of ``X`` or, without it, a long panel's named or optional covariates."""
    if (X := inputs.get("X")) is not None:
        label_names = y.named_columns if isinstance(y, Panel) else [t] * isinstance(t, str)
        if isinstance(y, Panel):
            label_names = [*label_names, *y.keys.names]
        return [
            name
            for name, column in to_column_mapping(X).items()
            if name not in label_names
            and not (isinstance(column, pd.Series) and is_date_column(column))
        ]
    if not isinstance(y, Panel):
        return []
    if y.covariate_names is not None:
        return list(y.covariate_names)
    input_names = [name for name in inputs.values() if isinstance(name, str)]
    return [
        name
        for name in y.covariates.columns.drop_duplicates(keep=False)
        if name not in (*y.named_columns, *input_names) and _is_usable(y, y.covariates[name])
    ]


def _is_usable(panel: Panel, column: pd.Series) -> bool:
    """Return whether ``column`` varies, and can be read for every series without an error."""
    if column.dtype.kind in "biuf":
        values = to_numbers(column, str(column.name))
    elif isinstance(column.dtype, pd.CategoricalDtype) or (
        pd.api.types.infer_dtype(column) == "string" and not is_date_column(column)
    ):
        if not 0 < len(get_category_levels(column) or ()) <= _MAX_OPTIONAL_LEVELS:
            return False
        codes = pd.factorize(column.where(column.astype(str).str.strip() != ""))[0]
        values = np.where(codes < 0, np.nan, codes)
    else:
        return False
    rows = panel.rows
    if rows.is_inserted is not None:
        values = np.where(rows.is_inserted, fill_covariate(values, panel.get_groupings()), values)
        if np.isnan(values[rows.is_inserted]).any():
            return False
    is_known = ~np.isnan(values)
    if np.isinf(values).any() or len(np.unique(values[is_known])) < 2:
        return False
    observed_rows = (indices[pd.notna(np.asarray(y))] for y, indices in rows.series)
    return all(is_known[row].sum() >= _MIN_KNOWN_FRACTION * len(row) for row in observed_rows)
