"""The debiased Whittle likelihood (Sykulski et al. 2019), for Gaussian data on a regular grid.

It compares the periodogram with its expectation under the model, at a cost that does not depend on
the number of states. Its optimum is close to the exact one, for a hundredth of the work.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

from .._types import Array
from ..data.time_points import TimePoints
from ..inference.system.terms import Term
from ..model.base import Model
from ..model.components.factor_loading import FactorLoading
from ..model.components.processes import Constant
from ..model.components.regression import Regression, Seasonal
from ..model.distributions import to_dense
from ..model.parameter_roles import REAL
from .log_posterior import FD_STEP, LogPosterior
from .optimizer import Optimum, find_best_restarts

# The fraction of grid points that must be observed, and the allowed deviation from them in steps.
_MIN_OBSERVED_FRACTION = 0.7
_GRID_TOLERANCE = 0.2
# Censored observations are taken at their limits, which adds little bias up to this fraction.
_MAX_CENSORED_FRACTION = 0.2
# With fewer periods in the data, a pattern's harmonics cannot be resolved from other frequencies.
_MIN_PERIOD_COUNT = 4
# Only this many of the latest observations are used; more would change the estimates little.
_MAX_OBSERVATIONS = 8000
# The maximum AR(1) prewhitening coefficient. Without prewhitening, low-frequency power leaks into
# every frequency; a coefficient of 1 would hide it instead.
_MAX_WHITENING = 0.98
# With `Jumps` or `Volatility`, errors are clipped at this multiple of their 90th percentile.
_OUTLIER_RATIO = 3.0
# The likelihood is an approximation, so a tight tolerance would be wasted.
_MAX_ITERATIONS = 30
_TOLERANCE = 0.5


def is_on_grid(rows: TimePoints) -> bool:
    """Return whether ``rows`` are on a regular grid, with one observation at most of its points."""
    time_steps = np.diff(rows.timestamps)
    if not len(time_steps) or not time_steps.all():
        return False
    steps = time_steps / np.median(time_steps)
    on_grid = np.abs(steps - np.rint(steps).clip(1)) < _GRID_TOLERANCE
    return bool(on_grid.all() and len(time_steps) > _MIN_OBSERVED_FRACTION * steps.sum())


def has_many_periods(model: Model, rows: TimePoints) -> bool:
    """Return whether ``rows`` span at least `_MIN_PERIOD_COUNT` of every seasonal period."""
    periods = [leaf.period for leaf in model.leaves if isinstance(leaf, Seasonal)]
    return bool(
        _MIN_PERIOD_COUNT * max(periods, default=0.0) * rows.unit <= np.ptp(rows.timestamps)
    )


class _Periodogram(NamedTuple):
    """The periodogram of one series' latest complete periods, after prewhitening."""

    power: Array  # at each frequency above 0
    lags: Array  # in model time, from 0 to the series length inclusive
    whitening: float
    design_autocovariances: dict[str, Array]  # by leaf: (coefficients, lags)

    def compute_expected_power(self, covariance: Array) -> Array:
        """Return the expected power, given the autocovariance at `lags` along the last axis."""
        count = len(self.lags) - 1
        phi = self.whitening
        previous_lag = np.concatenate([covariance[..., 1:2], covariance[..., :-2]], axis=-1)
        whitened = (1 + phi**2) * covariance[..., :-1] - phi * (previous_lag + covariance[..., 1:])
        window = 2 - 2 * np.arange(count) / count
        window[0] = 1.0
        return fft.rfft(whitened * window).real[..., 1:]


def _is_regression(term: Term) -> bool:
    """Return whether ``term`` has static design columns, whose effects least squares removes."""
    return isinstance(term.leaf, Regression | FactorLoading) and type(term.leaf.process) is Constant


def _compute_periodogram(
    rows: TimePoints, y: Array, terms: Sequence[Term], design: Array, *, robust: bool
) -> _Periodogram:
    rows = rows.take_rows(slice(-_MAX_OBSERVATIONS, None))
    y = y[-_MAX_OBSERVATIONS:]
    design = design[-_MAX_OBSERVATIONS:]
    time_steps = np.diff(rows.timestamps)
    grid_indices = np.r_[0, np.cumsum(np.rint(time_steps / np.median(time_steps)).astype(int))]
    step = np.ptp(rows.timestamps) / rows.unit / grid_indices[-1]
    grid = np.arange(grid_indices[-1] + 1)
    periods = [t.leaf.period / step for t in terms if isinstance(t.leaf, Seasonal)]
    period = max((p for p in periods if 2 * p <= grid_indices[-1]), default=1.0)
    y = y - y.mean()
    regression_states = [
        state for t in terms if _is_regression(t) for state in range(t.start, t.stop, t.size)
    ]
    if regression_states:
        y = (
            y
            - design[:, regression_states]
            @ np.linalg.lstsq(np.diff(design[:, regression_states], axis=0), np.diff(y))[0]
        )
    # Impute a missing observation as the mean for its phase plus the interpolated residual.
    phases = np.rint(grid % period).astype(int)
    counts = np.bincount(phases[grid_indices], minlength=phases.max() + 1)
    phase_means = (np.bincount(phases[grid_indices], y, len(counts)) / counts.clip(1))[phases]
    filled = phase_means + np.interp(grid, grid_indices, y - phase_means[grid_indices])
    residuals = filled - phase_means
    phi = float(
        np.clip(
            residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-300), 0.0, _MAX_WHITENING
        )
    )
    whitened = filled[1:] - phi * filled[:-1]
    if robust:
        errors = residuals[1:] - phi * residuals[:-1]
        error_limit = _OUTLIER_RATIO * np.quantile(np.abs(errors), 0.9) or np.inf
        whitened += errors.clip(-error_limit, error_limit) - errors
    # An integer number of periods puts each harmonic on a Fourier frequency.
    count = round(grid_indices[-1] // period * period)
    whitened = whitened[-count:]
    power = np.abs(fft.rfft(whitened)[1:]) ** 2 / count * len(grid) / len(grid_indices)

    lags = np.arange(count + 1)
    design_autocovariances = {}
    for term in terms:
        if isinstance(term.leaf, Seasonal) and term.leaf.when is None:
            cycles = np.outer(term.leaf.orders, lags * step / term.leaf.period)
            design_autocovariances[term.name] = np.cos(2 * np.pi * cycles).repeat(2, axis=0) / 2
        elif term.leaf.process is not term.leaf and not _is_regression(term):
            columns = np.zeros((term.leaf.coefficient_count, len(grid)))
            columns[:, grid_indices] = design[:, term.start : term.stop : term.size].T
            length = fft.next_fast_len(2 * len(grid), real=True)
            lagged_products = fft.irfft(np.abs(fft.rfft(columns, length)) ** 2, length)[
                :, : count + 1
            ]
            design_autocovariances[term.name] = (
                lagged_products / (len(grid) - lags) * len(grid) / len(grid_indices)
            )
    return _Periodogram(power, lags * step, phi, design_autocovariances)


def _compute_autocovariance(term: Term, values: Any, periodogram: _Periodogram) -> Array:
    """Return the (perturbations, batch, lags) autocovariance; up to a constant if no design."""
    leaf = term.leaf._replace_unchecked(values)
    process = leaf.process
    lags = periodogram.lags
    observed = process.observed
    matrix, noise, _ = process.transition(lags)
    # A nonstationary process uses its covariance at the midpoint of the data.
    midpoint_matrix, midpoint_noise, _ = to_dense(
        process.transition(lags[len(lags) // 2 :][:1]), (1, 1, 1, 1)
    )
    initial_covariance = to_dense(process.initial(), (1, 1, 1, 1))[1]
    state_covariance = midpoint_matrix @ initial_covariance @ midpoint_matrix.mT + midpoint_noise
    observed_states = [i for i, weight in enumerate(observed) if weight]
    change = [
        sum(observed[i] * matrix[i][j] for i in observed_states) - observed[j]
        for j in range(len(observed))
    ]
    variogram: Any = np.zeros(len(lags)) + sum(
        observed[i] * observed[j] * noise[i][j] for i in observed_states for j in observed_states
    )
    for i, j in combinations_with_replacement(range(len(observed)), 2):
        weight = state_covariance[..., i, j] * (1 if i == j else 2)
        variogram = variogram + weight * change[i] * change[j]
    if term.name not in periodogram.design_autocovariances:
        return -variogram[:, :, 0] / 2
    covariance = state_covariance @ observed @ observed - variogram / 2
    design_autocovariances = periodogram.design_autocovariances[term.name]
    squared_weights = np.broadcast_to(
        leaf.compute_design_weights() ** 2,
        (*np.shape(leaf.compute_design_weights())[:-2], leaf.coefficient_count, 1),
    )
    if covariance.shape[2] > 1:
        return (covariance * squared_weights * design_autocovariances).sum(axis=2)
    return covariance[:, :, 0] * (squared_weights[..., 0] @ design_autocovariances)


def supports_whittle(posterior: LogPosterior) -> bool:
    """Return whether the Whittle likelihood can replace the exact one for ``posterior``."""
    model = posterior.space.model
    has_free_means = any(
        coordinate.role.signal_power and coordinate.interval == REAL
        for coordinate in posterior.space.coordinates
    )
    if (
        has_free_means
        or model.has_system
        or not model.family.is_kalman_exact
        or posterior.observation_inputs.keys() - {"censored"}
    ):
        return False
    if np.abs(posterior.observation_inputs.get("censored", 0.0)).mean() > _MAX_CENSORED_FRACTION:
        return False
    return all(is_on_grid(rows) for _, rows, _ in posterior.problems)


class WhittleObjective:
    """The Whittle log posterior for a batch of problems; problem i uses ``series_index[i]``."""

    def __init__(self, posterior: LogPosterior, series_index: Array) -> None:
        self.posterior = posterior
        self.series_index = series_index
        self.terms = [term for term in posterior.layout.terms if not term.leaf.scales_noise]
        robust = posterior.space.model.has_noise_multipliers
        to_gaussian = posterior.family.gaussian_transform.to_gaussian
        self.periodograms = [
            _compute_periodogram(rows, to_gaussian(y), self.terms, design[: len(y)], robust=robust)
            for (_, rows, y), design in zip(
                posterior.problems, posterior.timeline.design, strict=True
            )
        ]

    def _compute_spectra(self, points: Array, series_index: int) -> tuple[Array, Array]:
        """Return the expected power (points, frequencies) and its derivatives by coordinate."""
        posterior = self.posterior
        periodogram = self.periodograms[series_index]
        values = posterior.compute_values(points, np.full(len(points), series_index), perturb=True)
        noise = posterior.family._replace_unchecked(
            values["observation"]
        ).gaussian_transform.noise_variance
        autocovariances = {
            "observation": (noise + np.zeros((1, 1, 1, 1)))[..., 0] * (periodogram.lags == 0)
        }
        for term in self.terms:
            if not _is_regression(term):
                autocovariances[term.name] = _compute_autocovariance(
                    term, values[term.name], periodogram
                )
        covariances = np.zeros((1 + points.shape[1], len(points), len(periodogram.lags)))
        for owner, perturbed in autocovariances.items():
            covariances[0] += perturbed[0]
            if len(perturbed) > 1:
                up, down = np.split(perturbed[1:], 2)
                covariances[1:][posterior.free_indices[owner]] = (up - down) / (2 * FD_STEP)
        spectra = periodogram.compute_expected_power(covariances)
        return spectra[0], spectra[1:]

    def evaluate_points(self, points: Array, problem_indices: Array) -> tuple[Array, Array, Array]:
        """Return the log posterior at each point, its gradient and the Fisher information."""
        series_index = self.series_index[problem_indices]
        value, gradient = self.posterior.log_prior(points, series_index)
        information = self.posterior.prior_sd[series_index][:, None] ** -2 * np.eye(points.shape[1])
        with np.errstate(all="ignore"):
            for series in np.unique(series_index):
                is_in_series = series_index == series
                expected, derivatives = self._compute_spectra(points[is_in_series], series)
                ratio = self.periodograms[series].power / expected
                derivatives = (derivatives / expected).swapaxes(0, 1)
                value[is_in_series] -= (np.log(expected) + ratio).sum(axis=1)
                gradient[is_in_series] += np.matvec(derivatives, ratio - 1)
                information[is_in_series] += derivatives @ derivatives.mT
        return value, gradient, information


def maximize_whittle(posterior: LogPosterior, starts: Array) -> Optimum:
    """Return each series' optimum, by Fisher scoring from ``starts`` (series, starts, size)."""
    count, start_count, size = starts.shape
    series_index = np.repeat(np.arange(count), start_count)
    point = starts.reshape(-1, size).copy()
    whittle = WhittleObjective(posterior, series_index)
    active_indices = np.arange(len(series_index))
    value, gradient, information = whittle.evaluate_points(point, active_indices)
    damping = np.ones(len(series_index))
    for _ in range(_MAX_ITERATIONS):
        # Levenberg-Marquardt damping keeps the steps short where the information is low.
        damped = np.nan_to_num(information) + damping[:, None, None] * np.eye(size)
        step = np.linalg.solve(damped, np.nan_to_num(gradient)[..., None])[..., 0]
        predicted_improvement = np.vecdot(step, gradient) * np.maximum(damping, 1.0)
        deficit = (
            np.repeat(np.fmax.reduce(value.reshape(count, start_count), axis=1), start_count)
            - value
        )
        active_indices = np.flatnonzero(predicted_improvement > _TOLERANCE + deficit / 5)
        if not len(active_indices):
            break
        limits = (bound[series_index[active_indices]] for bound in posterior.bounds)
        trial_point = np.clip(point[active_indices] + step[active_indices].clip(-1.5, 1.5), *limits)
        trial_results = whittle.evaluate_points(trial_point, active_indices)
        is_improved = trial_results[0] > value[active_indices]
        damping[active_indices] = np.where(
            is_improved, damping[active_indices] / 3, 8 * damping[active_indices] + 1
        )
        for stored, updated in zip(
            (point, value, gradient, information), (trial_point, *trial_results), strict=True
        ):
            stored[active_indices[is_improved]] = updated[is_improved]
    covariance = np.linalg.inv(np.nan_to_num(information) + 1e-3 * np.eye(size))
    optima = Optimum(point, value, covariance, np.isfinite(value))
    return optima.take_problems(find_best_restarts(np.nan_to_num(value, nan=-np.inf), start_count))
