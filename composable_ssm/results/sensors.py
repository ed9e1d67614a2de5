"""The fault table of a panel, and the repair of those faults."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..data.series import SeriesData
from ..panel.fitted.panel_core import PanelCore
from ..panel.imputation.base import Fault, Imputer
from ..panel.imputation.imputer import MIN_NODES


def _find_faults(imputer: Imputer, series: Sequence[SeriesData]) -> list[Fault]:
    """Return the faults, with indices into the rows of ``series``."""
    if not imputer.has_enough_data:
        raise ValueError(
            f"Faults show against how sensors usually agree, which takes {MIN_NODES} times or "
            "more. Give more data, or use anomalies()."
        )
    return imputer.find_faults([data.rows.timestamps for data in series])


def build_fault_table(core: PanelCore) -> pd.DataFrame:
    """Return a row for each fault."""
    series = core.series_data
    faults = _find_faults(core.imputer, series)
    times = [series[fault.series_index].index[fault.row_indices] for fault in faults]
    empty_index = series[0].index[:0]
    keys = core.best.keys[core.metadata.fitted_indices[[fault.series_index for fault in faults]]]
    return keys.to_frame(index=False).assign(
        start=empty_index.append([pd.Index([fault_times.min()]) for fault_times in times]),
        end=empty_index.append([pd.Index([fault_times.max()]) for fault_times in times]),
        kind=pd.Series([fault.kind for fault in faults], dtype=str),
        size=np.array([fault.size for fault in faults], float),
        p_value=np.array([fault.p_value for fault in faults], float),
    )


def repair_faults(core: PanelCore, filled: Any) -> Any:
    """Return the stacked series ``filled``, with each fault replaced by its imputed values."""
    series = core.series_data
    values = filled.to_numpy(copy=True)
    starts = np.cumsum([0, *(len(data.y) for data in series)])
    for series_index, rows, *_ in _find_faults(core.imputer, series):
        repaired = core.imputer.repair_values(
            series_index, series[series_index].rows.timestamps[rows]
        )
        limits = core.series[series_index].model.family.censoring_limits
        values[starts[series_index] + rows] = repaired.clip(*limits)
    return pd.Series(values, filled.index, name=filled.name)
