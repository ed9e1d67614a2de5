"""Lowering the weight of observations whose covariates were imputed."""

import warnings
from dataclasses import replace

import numpy as np

from .._types import Array
from ..model.base import Model
from ..model.families.base import Family
from ..model.features import get_source_column
from .covariate_history import CovariateHistory
from .series import SeriesData

# If more than this fraction of a column is missing, NaN probably means something else.
_MAX_MISSING_FRACTION = 0.5
# The ridge penalty on standardized columns. It keeps the effects finite with few rows.
_RIDGE_PENALTY = 1.0


def warn_of_sparse_columns(data: SeriesData) -> None:
    """Warn of a column of ``X`` that is missing at most observations."""
    if (history := data.stored_history) is None:
        return
    rows = np.searchsorted(history.timestamps, data.observed[0].timestamps)
    for name, values in history.columns.items():
        if np.isnan(values[rows]).mean() > _MAX_MISSING_FRACTION:
            warnings.warn(
                f"X[{name!r}] is missing at most observations, so it is interpolated. If a missing "
                "value means none, pass X.fillna(0). Otherwise check that X has the times of y.",
                stacklevel=6,
            )


def discount_imputed_rows(model: Model, data: SeriesData, reference: SeriesData) -> SeriesData:
    """Return ``data`` with less weight on the rows whose covariates depend on imputed values.

    The error that imputation causes in the signal is estimated by a linear regression on
    ``reference``, the data of the fit. It is added to ``noise_sd``. For a family with no additive
    noise, a row is ignored if that error exceeds the regression's residual sd.
    """
    history = data.stored_history
    if history is None or not model.family.discounts_imputed_rows:
        return data
    names = [name for name in history.columns if history.find_missing_rows(name).any()]
    if not names:
        return data
    family = model.family.select_output(0)
    effects, residual_sd = _estimate_effects(model, family, reference)
    rows = data.rows
    variance = np.zeros(len(data.y))
    for name in names:
        is_missing = history.find_missing_rows(name)
        error_sd = _estimate_imputation_sd(reference.history, name)
        perturbed = history._replace(
            columns={name: history.impute_column(name) + error_sd * is_missing}
        )
        unperturbed = history._replace(columns={name: history.columns[name]})
        error = np.zeros(len(data.y))
        for covariate, effect in zip(model.columns_read, effects, strict=True):
            if get_source_column(covariate) == name:
                high, low = (
                    version.compute_covariate(covariate, rows.timestamps, rows.unit, {})
                    for version in (perturbed, unperturbed)
                )
                error += effect * np.nan_to_num(high - low)
        variance += error**2
    if not variance.any():
        return data
    if not family.has_additive_noise:
        return replace(data, ignored_timestamps=rows.timestamps[variance > residual_sd**2])
    noise_sd = np.sqrt(rows.observation_inputs.get("noise_sd", 0.0) ** 2 + variance)
    observation_inputs = rows.observation_inputs | {"noise_sd": noise_sd}
    return replace(data, rows=rows._replace(observation_inputs=observation_inputs))


def _estimate_imputation_sd(history: CovariateHistory, name: object) -> float:
    """Return the sd of a column's changes between known values, as a bound on its error."""
    values = history.columns[name]
    changes = np.diff(values[~np.isnan(values)])
    return float(np.sqrt(np.mean(changes**2))) if len(changes) else 0.0


def _estimate_effects(model: Model, family: Family, data: SeriesData) -> tuple[Array, float]:
    """Return the signal's slope in each of ``model.columns_read``, and the residual sd.

    Changes between consecutive complete rows are regressed, which removes trends and seasons.
    """
    rows, y = data.observed
    history = data.history
    is_missing = np.any([np.isnan(values) for values in history.columns.values()], axis=0)
    is_complete = ~is_missing[np.searchsorted(history.timestamps, rows.timestamps)]
    if is_complete.sum() <= 2 * len(model.columns_read):
        is_complete[:] = True
    signal = family.bind_inputs(**rows.observation_inputs).estimate_initial_signal(y)
    changes = np.diff(signal[is_complete])
    design = np.diff([rows.X[name][is_complete] for name in model.columns_read]).T
    if not len(changes):
        return np.zeros(design.shape[1]), 0.0
    scales = np.sqrt(np.mean(design**2, axis=0)) + 1e-300
    design /= scales
    precision = design.T @ design + _RIDGE_PENALTY * np.eye(len(scales))
    coefficients = np.linalg.solve(precision, design.T @ changes)
    residual_sd = np.sqrt(np.mean((changes - design @ coefficients) ** 2) / 2)
    return coefficients / scales, float(residual_sd)


def merge_series(model: Model, old: SeriesData, new: SeriesData) -> SeriesData:
    """Return ``old`` updated with ``new``, which was read with its history."""
    return old.merge_rows(discount_imputed_rows(model, new, old))
