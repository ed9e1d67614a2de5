"""The result of `filter`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from .._progress import show_elapsed_time
from ..data.series import SeriesData
from ..inference.base import Filter
from ..inference.bound_model import Quantity
from ..inference.predictive.predictor import make_predictive_mixture, summarize_readouts
from ..inference.predictive.summary import summarize_mixtures
from ..streaming.filter_banks import OneStepResult, run_filter_mixture
from .tables import build_prediction_table, build_quantile_levels, build_readout_table


class Filtered:
    """The output of a causal filter at each time, in order. Tables are computed on first access.

    Attributes
    ----------
    loglik : float
        The sum of the observations' log densities, each given the earlier observations.
    """

    def __init__(
        self,
        start: Filter,
        run: OneStepResult,
        data: SeriesData,
        level: float,
        rng: np.random.Generator,
    ) -> None:
        self._initial_filter = start
        self._filter_result = run
        self._data = data
        self._rng = rng
        self._quantile_levels = build_quantile_levels(level)
        self.loglik = float(run.log_density.sum())

    @cached_property
    @show_elapsed_time("Filtering")
    def predictions(self) -> pd.DataFrame:
        """Each observation's one-step predictive distribution, in the columns of `Fit.predict`."""
        data = self._data
        family = self._initial_filter.bound.model.family
        observation_inputs = {
            name: column
            for name, column in data.rows.observation_inputs.items()
            if name not in family.derived_inputs
        }

        rows = data.rows._replace(observation_inputs=observation_inputs)
        output_count = len(data.outputs) or 1
        filter_result = self._filter_result
        if data.outputs:
            filter_result = run_filter_mixture(
                [self._initial_filter],
                np.ones(1),
                data.rows,
                data.effective_y,
                predict_from_earlier_times=True,
            )
        tables = []
        kind = family.resolve_prediction_kind("observation")
        for output in range(output_count):
            output_rows = slice(output, None, output_count)
            mixture = make_predictive_mixture(
                self._initial_filter.bound,
                filter_result.signals[0].take(output_rows),
                rows.take_rows(output_rows),
                output,
            )
            statistics = summarize_mixtures([mixture], kind, self._quantile_levels, self._rng)
            tables.append(
                build_prediction_table(statistics, data.index[output_rows], self._quantile_levels)
            )
        return pd.concat(tables, axis=1, keys=data.outputs) if data.outputs else tables[0]

    @show_elapsed_time("Filtering")
    def _summarize_quantity(
        self, quantity: Quantity, names: Sequence[str], stride: int
    ) -> pd.DataFrame:
        data = self._data
        output_mask = np.arange(len(data.y)) % stride == stride - 1
        marginals = self._initial_filter.filter_rows(
            data.rows, data.effective_y, quantity, output_mask
        )[0].readout
        assert marginals is not None
        statistics = summarize_readouts([marginals], np.ones(1), self._quantile_levels)
        return build_readout_table(statistics, data.index[output_mask], names)

    @cached_property
    def states(self) -> pd.DataFrame:
        """Each state given the observations up to each time. Columns are (state, statistic)."""
        names = self._initial_filter.bound.layout.state_names
        return self._summarize_quantity("states", names, len(self._data.outputs) or 1)

    @cached_property
    def components(self) -> pd.DataFrame:
        """Each leaf's filtered contribution to the signal, with a row for each time and output."""
        return self._summarize_quantity("components", self._initial_filter.bound.model.names, 1)

    def __repr__(self) -> str:
        return f"<Filtered: {len(self._data.y):,} rows, log-likelihood {self.loglik:.2f}>"
