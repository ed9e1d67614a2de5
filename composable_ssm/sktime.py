"""A forecaster for sktime. It needs the ``sktime`` extra."""

import copy
from typing import Any, ClassVar

import pandas as pd
from sktime.forecasting.base import BaseForecaster

from .api.fit import fit
from .api.suggest import suggest
from .model.base import Model
from .model.components.processes import Brownian


class ComposableForecaster(BaseForecaster):
    """`fit` as an sktime forecaster, with quantiles and `update`. The result is ``result_``.

    Parameters
    ----------
    model : Model, optional
        By default, ``suggest(y, X=X)``, which includes a regression on every column of ``X``.

    Examples
    --------
    >>> from sktime.datasets import load_airline
    >>> from composable_ssm.sktime import ComposableForecaster
    >>> forecaster = ComposableForecaster().fit(load_airline())
    >>> quantiles = forecaster.predict_quantiles([1, 2, 3], alpha=[0.1, 0.9])
    """

    _tags: ClassVar[dict[str, Any]] = {
        "authors": "composable_ssm",
        "maintainers": "composable_ssm",
        "y_inner_mtype": "pd.Series",
        "requires-fh-in-fit": False,
        "capability:exogenous": True,
        "capability:missing_values": True,
        "capability:pred_int": True,
        "capability:update": True,
        "capability:insample": False,
        "capability:pred_int:insample": False,
    }

    def __init__(self, model: Model | None = None) -> None:
        self.model = model
        super().__init__()

    def _fit(self, y: pd.Series, X: Any, fh: Any) -> ComposableForecaster:
        # Copy, since sktime would treat the model's cached attributes as a mutated parameter.
        model = copy.deepcopy(self.model) or suggest(y, X=X)
        self.result_ = fit(model, y, X=X if model.members[0].columns_read else None)
        self._name = y.name
        return self

    def _select_covariates(self, X: Any) -> Any:
        return X if self.result_.model.columns_read else None

    def _update(
        self, y: pd.Series, X: Any = None, update_params: bool = True
    ) -> ComposableForecaster:
        self.result_ = self.result_.update(y, update_params, X=self._select_covariates(X))
        return self

    def _predict_table(self, fh: Any, X: Any, quantiles: Any = None) -> pd.DataFrame:
        times = fh.to_absolute_index(self.cutoff)
        return self.result_.predict(
            times, quantiles=quantiles, X=self._select_covariates(X)
        ).set_axis(times)

    def _predict(self, fh: Any, X: Any) -> pd.Series:
        return self._predict_table(fh, X)["mean"].rename(self._name)

    def _predict_quantiles(self, fh: Any, X: Any, alpha: list[float]) -> pd.DataFrame:
        columns = self._get_columns(method="predict_quantiles", alpha=alpha)
        return self._predict_table(fh, X, alpha).iloc[:, -len(alpha) :].set_axis(columns, axis=1)

    def _predict_var(self, fh: Any, X: Any = None, cov: bool = False) -> pd.DataFrame:
        # sktime's default derives the variance from the interquartile range, as if it were normal.
        variance = self._predict_table(fh, X)["sd"] ** 2
        return variance.to_frame().set_axis(self._get_columns(method="predict_var"), axis=1)

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Return the constructor arguments for sktime's estimator checks."""
        return [{}, {"model": Brownian()}]
