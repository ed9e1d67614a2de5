"""The joint filters of a panel's alternatives, mixed with each series' own weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from .._types import Array
from ..data.row_validation import is_outside_support
from ..inference.predictive.predictor import Predictor
from .outlier_gate import UPDATE_COLUMNS, ObservationBatch, score_observations
from .panel_filter import JointFilterBank
from .segments import run_segments


class AveragedFilterBank(NamedTuple):
    """A `FilterBank` for alternatives with shared terms. Every bank filters every series."""

    banks: list[JointFilterBank]
    weights: Array  # (series, banks)

    @property
    def timestamp(self) -> float:
        """The time of the last row."""
        return self.banks[0].timestamp

    def filter_batch(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, AveragedFilterBank]:
        return run_segments(self, batch, quantile_levels)

    def find_out_of_range(self, batch: ObservationBatch) -> Array:
        return np.any([bank.find_out_of_range(batch) for bank in self.banks], axis=0)

    def run_segment(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, AveragedFilterBank]:
        rows, y = batch
        means = []
        variances = []
        log_densities = []
        banks = []
        range_indices = np.zeros((len(y), len(self.banks)), int)
        for bank, column in zip(self.banks, range_indices.T, strict=True):
            supported = _mask_unsupported(bank, batch)
            mean, variance, log_density, next_bank = bank.filter_segment(supported)
            means.append(mean)
            variances.append(variance)
            log_densities.append(
                np.where(np.isnan(supported.y) > np.isnan(y), -np.inf, log_density)
            )
            banks.append(next_bank)
            for range_index, (_, indices) in enumerate(bank.stack.group_by_range(rows)):
                column[indices] = range_index
        weights = self.weights[rows.get_series_indices()]
        log_density = special.logsumexp(log_densities, axis=0, b=weights.T)
        table = np.empty((len(y), len(UPDATE_COLUMNS) - 1))
        groups = np.unique(range_indices, axis=0, return_inverse=True)[1]
        for group in np.unique(groups):
            indices = np.flatnonzero(groups == group)
            part = self.banks[0].mark_censored(batch.take_rows(indices))
            mixtures = [
                bank.create_mixture(part.rows, mean[indices], variance[indices])._replace(
                    weights=weight[indices, None]
                )
                for bank, mean, variance, weight in zip(
                    self.banks, means, variances, weights.T, strict=True
                )
            ]
            table[indices] = score_observations(
                mixtures, part, log_density[indices], quantile_levels, None
            )
        return table, self._replace(banks=banks)

    def restart_level(self, batch: ObservationBatch, is_shifted: Array) -> AveragedFilterBank:
        banks = []
        for bank in self.banks:
            supported = _mask_unsupported(bank, batch)
            banks.append(bank.restart_level(supported, is_shifted & ~np.isnan(supported.y)))
        return self._replace(banks=banks)

    def create_predictor(self, series_index: int) -> Predictor:
        """Return one series' predictive distribution from the last timestamp on."""
        weights = self.weights[series_index]
        indices = np.flatnonzero(weights)
        return Predictor(
            [self.banks[i].create_posterior(series_index) for i in indices], weights[indices]
        )


def _mask_unsupported(bank: JointFilterBank, batch: ObservationBatch) -> ObservationBatch:
    """Return ``batch`` with NaN for each value that the bank's family cannot give."""
    is_unsupported = is_outside_support(bank.stack.models[0].family, batch.y)
    return batch._replace(y=np.where(is_unsupported, np.nan, batch.y))
