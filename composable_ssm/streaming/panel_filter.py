"""One Kalman filter for all the series of a panel, in time linear in their number.

Given the shared factors' state f, the series' states are assumed independent (see `PanelState`).
Without factors that is exact. With them, each step drops the dependence that only earlier values of
f induce.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._types import Array
from ..data.ranges import mask_missing_value_codes, relax_model
from ..data.time_points import TimePoints
from ..inference.kalman.smoothing import Moments
from ..inference.predictive.mixture import PredictiveMixture
from ..model.families.base import Family
from ..panel.factors.series_posterior import PanelSeriesPosterior
from .outlier_gate import UPDATE_COLUMNS, ObservationBatch, score_observations
from .panel_posterior import FilteredPanelPosterior
from .segments import run_segments
from .stacked_models import PanelState, StackedModels


def _compute_innovations(
    family: Any, batch: ObservationBatch, signal: Array, variance: Array
) -> tuple[Array, Array]:
    """Return each row's error against ``signal`` on the Gaussian scale, and its noise variance.

    A censored row gets those of the Gaussian row that gives the same posterior mean and variance.
    """
    errors = family.to_gaussian(batch.y) - signal
    noise = family.noise_variance[:, 0]
    sides = batch.rows.observation_inputs.get("censored")
    if sides is not None and sides.any():
        columns = (column[:, None] for column in (batch.y, signal, variance.clip(0), sides))
        _, _, gradient, precision = family.compute_censored_tilted_moments(*columns)[..., 0]
        site_noise = 1 / np.fmax(precision, 1e-150)
        errors = np.where(sides == 0, errors, gradient * (variance + site_noise))
        noise = np.where(sides == 0, noise, site_noise)
    return np.nan_to_num(errors), noise


@dataclass(frozen=True, eq=False)
class JointFilterBank:
    """A `FilterBank` for series whose observations are Gaussian after one transform."""

    stack: StackedModels
    timestamp: float
    state: PanelState

    @classmethod
    def from_initial_state(
        cls, stack: StackedModels, timestamp: float, states: Sequence[Moments] = ()
    ) -> JointFilterBank:
        """Start from the initial distributions or, without factors, from the series' ``states``."""
        series_system, *factor_systems = stack.initial_systems
        factor_moments = (np.empty(0), np.empty((0, 0)))
        means = series_system.mean
        covariances = series_system.covariance
        if states:
            means, covariances = (np.array(moments) for moments in zip(*states, strict=True))
        if factor_systems:
            factor_moments = (
                stack.repeat_for_factors([s.mean[0] for s in factor_systems]),
                stack.repeat_for_factors([s.covariance[0] for s in factor_systems]),
            )
        means = means.reshape(series_system.mean.shape)
        return cls(
            stack,
            timestamp,
            PanelState(
                means,
                covariances,
                np.zeros((*means.shape, stack.factor_state_count)),
                *factor_moments,
            ),
        )

    def _predict_state(self, timestamp: float) -> PanelState:
        """Return a new state, propagated to ``timestamp``."""
        if timestamp == self.timestamp:
            return PanelState(*(array.copy() for array in self.state))
        means, covariances, coefficients, mean, covariance = self.state
        matrices, noises, offsets, *factor_transition = self.stack.get_transitions(
            timestamp - self.timestamp
        )
        if factor_transition:
            matrix, noise, offset = factor_transition
            predicted_covariance = matrix @ covariance @ matrix.T + noise
            smoother_gain = (
                covariance @ matrix.T @ np.linalg.pinv(predicted_covariance, 1e-13, hermitian=True)
            )
            covariances = (
                covariances
                + coefficients
                @ (covariance - smoother_gain @ predicted_covariance @ smoother_gain.T)
                @ coefficients.mT
            )
            coefficients = matrices @ coefficients @ smoother_gain
            mean = matrix @ mean + offset
            covariance = predicted_covariance
        covariances = matrices @ covariances @ matrices.mT + noises
        return PanelState(
            np.matvec(matrices, means) + offsets, covariances, coefficients, mean, covariance
        )

    def _build_family(self, rows: TimePoints, template: Family | None = None) -> Any:
        observation_inputs = {
            name: column[:, None]
            for name, column in rows.observation_inputs.items()
            if name == "noise_sd"
        }
        sd = self.stack.noise_sds[rows.get_series_indices(), None]
        return (template or self.stack.models[0].family)._replace_unchecked(
            {"sd": sd, **observation_inputs}
        )

    def _filter_time_step(self, batch: ObservationBatch) -> tuple[Array, Array, Self]:
        """Assimilate at most one observation per series, all at one time.

        Returns the predicted signals' means and variances, and the new bank.
        """
        rows, y = batch
        family = self._build_family(batch.rows)
        means, covariances, coefficients, mean, covariance = self._predict_state(rows.timestamps[0])
        series_indices = rows.get_series_indices()
        series_weights, factor_weights = self.stack.compute_signal_weights(rows)
        signal = np.vecdot(series_weights, means[series_indices]) + factor_weights @ mean
        gains = np.matvec(covariances[series_indices], series_weights)
        loadings = np.vecmat(series_weights, coefficients[series_indices]) + factor_weights
        conditional_variance = np.vecdot(series_weights, gains)
        variance = conditional_variance + np.vecdot(loadings @ covariance, loadings)
        errors, noise = _compute_innovations(family, batch, signal, variance)
        precision = ~np.isnan(y) / (conditional_variance + noise + 1e-300)
        weighted = loadings.T * precision
        covariance = np.linalg.solve(
            np.eye(len(mean)) + covariance @ weighted @ loadings, covariance
        )
        shift = covariance @ (weighted @ errors)
        means += coefficients @ shift
        scaled_gains = gains * precision[:, None]
        means[series_indices] += scaled_gains * (errors - loadings @ shift)[:, None]
        coefficients[series_indices] -= scaled_gains[..., None] * loadings[:, None]
        covariances[series_indices] -= scaled_gains[..., None] * gains[:, None]
        state = PanelState(
            means, covariances, coefficients, mean + shift, (covariance + covariance.T) / 2
        )
        return (
            signal,
            variance.clip(0),
            replace(self, timestamp=float(rows.timestamps[0]), state=state),
        )

    def filter_signals(self, batch: ObservationBatch) -> tuple[Array, Array, Self]:
        """Filter ``batch``; return the predicted signals' means and variances, and the new bank."""
        batch = self._mask_codes(batch)
        mean, variance = np.empty((2, len(batch.y)))
        bank = self
        time_boundaries = np.flatnonzero(np.diff(batch.rows.timestamps)) + 1
        for remaining in np.split(np.arange(len(batch.y)), time_boundaries):
            while len(remaining):  # repeats only for ties within a series
                first_indices = np.unique(
                    batch.rows.get_series_indices()[remaining], return_index=True
                )[1]
                step_rows = remaining[first_indices]
                remaining = np.delete(remaining, first_indices)
                mean[step_rows], variance[step_rows], bank = bank._filter_time_step(
                    batch.take_rows(step_rows)
                )
        return mean, variance, bank._relax_ranges(batch)

    def _mask_codes(self, batch: ObservationBatch) -> ObservationBatch:
        y = batch.y.copy()
        for family, indices in self.stack.group_by_range(batch.rows):
            y[indices] = mask_missing_value_codes(family, y[indices])
        return batch._replace(y=y)

    def mark_censored(self, batch: ObservationBatch) -> ObservationBatch:
        """Mark the rows that are at a bound of their own series' family."""
        rows, y = batch
        sides = rows.observation_inputs.get("censored", np.zeros(len(y))).copy()
        for family, indices in self.stack.group_by_range(rows):
            sides[indices] = np.where(
                sides[indices], sides[indices], family.get_censoring_side(y[indices])
            )
        if not sides.any():
            return batch
        return ObservationBatch(
            rows._replace(observation_inputs=rows.observation_inputs | {"censored": sides}), y
        )

    def find_out_of_range(self, batch: ObservationBatch) -> Array:
        is_outside = np.zeros(len(batch.y), bool)
        for family, indices in self.stack.group_by_range(batch.rows):
            is_outside[indices] = family.inferred & family.find_out_of_range(batch.y[indices])
        return is_outside

    def _relax_ranges(self, batch: ObservationBatch) -> Self:
        """Return the bank without the inferred restrictions that ``batch`` contradicts."""
        rows, y = batch.take_rows(self.find_out_of_range(batch))
        if not len(y):
            return self
        models = list(self.stack.models)
        for series_index in np.unique(rows.get_series_indices()):
            models[series_index] = relax_model(
                models[series_index], y[rows.get_series_indices() == series_index]
            )
        return replace(self, stack=StackedModels(models, self.stack.factors, self.stack.unit))

    def filter_batch(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, Self]:
        return run_segments(self, batch, quantile_levels)

    def filter_segment(self, batch: ObservationBatch) -> tuple[Array, Array, Array, Self]:
        """Return each row's signal mean, signal variance and log density, and the next bank."""
        batch = self.mark_censored(batch)
        mean, variance, next_bank = self.filter_signals(batch)
        family = self._build_family(batch.rows)
        predictive_family = family._replace_unchecked(
            {"sd": np.sqrt(family.sd**2 + variance[:, None])}
        )
        y = self._mask_codes(batch).y
        log_densities = predictive_family.compute_uncensored_log_density(y[:, None], mean[:, None])
        if (sides := batch.rows.observation_inputs.get("censored")) is not None:
            log_densities = predictive_family.compute_censored_log_density(
                y[:, None], mean[:, None], sides[:, None]
            )
        return mean, variance, np.nan_to_num(log_densities[:, 0]), next_bank

    def create_mixture(self, rows: TimePoints, mean: Array, variance: Array) -> PredictiveMixture:
        """Return the predictive distribution of rows whose series have one range of values."""
        ((template, _),) = self.stack.group_by_range(rows)
        return PredictiveMixture.from_moments(mean, variance, self._build_family(rows, template))

    def run_segment(
        self, batch: ObservationBatch, quantile_levels: Sequence[float]
    ) -> tuple[Array, Self]:
        mean, variance, log_densities, next_bank = self.filter_segment(batch)
        table = np.empty((len(batch.y), len(UPDATE_COLUMNS) - 1))
        for _, indices in self.stack.group_by_range(batch.rows):
            part = self.mark_censored(batch.take_rows(indices))
            mixture = self.create_mixture(part.rows, mean[indices], variance[indices])
            table[indices] = score_observations(
                [mixture], part, log_densities[indices], quantile_levels, None
            )
        return table, next_bank

    def restart_level(self, batch: ObservationBatch, is_shifted: Array) -> Self:
        signal = self.filter_signals(batch)[0]
        level_state = self.stack.batched_model.layout.level_state
        if level_state is None:
            return self
        shifts = (self._build_family(batch.rows).to_gaussian(batch.y) - signal)[is_shifted]
        state = self._predict_state(self.timestamp)
        series_indices = batch.take_rows(is_shifted).rows.get_series_indices()
        state.means[series_indices, level_state] += shifts
        state.covariances[series_indices, level_state, level_state] += shifts**2
        return replace(self, state=state)

    @cached_property
    def _posterior(self) -> FilteredPanelPosterior:
        """One object for all series, since joint predictions group series by its identity."""
        return FilteredPanelPosterior(self.stack, self.timestamp, self.state)

    def create_posterior(self, series_index: int) -> PanelSeriesPosterior:
        """Return one series' posterior from the last timestamp on."""
        return PanelSeriesPosterior(self._posterior, series_index)
