"""An empirical copula between series, estimated from their one-step residuals.

Each series keeps its marginal distributions and its serial dependence. Only the pairing of draws
across series changes: their innovations are given the contemporaneous and lagged cross-correlations
of the past residuals.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, special

from ..._types import Array
from ...data.time_points import compute_typical_time_step

# The number of latest times whose residuals are used, and the minimum for testing dependence.
RESIDUAL_WINDOW = 256
_MIN_TIME_COUNT = 6
# Residuals are clipped to this many sds, so that no single time dominates.
_MAX_RESIDUAL = 3.5
# Independent series often give z-scores up to this.
_Z_SCORE_THRESHOLD = 2.5
# Times per block within which serial dependence is preserved exactly. The cost is quadratic in it.
_BLOCK_SIZE = 256


class ResidualCopula:
    """Residuals (series, times), each row of unit norm, and the weight of their correlations."""

    def __init__(self, series_residuals: Sequence[tuple[Array, Array]]) -> None:
        """Estimate the copula from each series' (timestamps, quantile residuals)."""
        time_steps = np.concatenate(
            [
                np.diff(np.unique(timestamps[-RESIDUAL_WINDOW:]))
                for timestamps, _ in series_residuals
            ]
        )
        step = compute_typical_time_step(time_steps)
        last_timestamp = max(timestamps[-1] for timestamps, _ in series_residuals)
        table, counts = np.zeros((2, len(series_residuals), RESIDUAL_WINDOW))
        for series_index, (timestamps, residuals) in enumerate(series_residuals):
            lags = np.rint((last_timestamp - timestamps) / step).astype(int)
            is_used = (
                (lags < RESIDUAL_WINDOW) & np.isfinite(residuals) & (np.arange(len(timestamps)) > 0)
            )
            table[series_index] = np.bincount(
                lags[is_used],
                residuals[is_used].clip(-_MAX_RESIDUAL, _MAX_RESIDUAL),
                RESIDUAL_WINDOW,
            )
            counts[series_index] = np.bincount(lags[is_used], minlength=RESIDUAL_WINDOW)
        table = (table / np.sqrt(counts.clip(1)))[:, counts.any(axis=0)][:, ::-1]
        norms = np.linalg.norm(table, axis=1, keepdims=True)
        self.residuals = table / np.where(norms > 0, norms, 1.0)
        z_score = self._compute_z_score() if table.shape[1] >= _MIN_TIME_COUNT else 0.0
        self.weight = (
            1 - (_Z_SCORE_THRESHOLD / z_score) ** 4 if z_score > _Z_SCORE_THRESHOLD else 0.0
        )

    def _compute_z_score(self) -> float:
        """Return the larger z-score, under independence, of the mean and squared correlations."""
        residuals = self.residuals
        squares = self.residuals**2
        # Under independence, a correlation's variance is the sum of the products of the squares.
        null_variance = (squares.sum(axis=0) ** 2).sum() - (squares**2).sum()
        pair_count = len(residuals) * (len(residuals) - 1)
        series_count = squares.sum()
        if null_variance <= 0:
            return 0.0
        mean_statistic = ((residuals.sum(axis=0) ** 2).sum() - series_count) / (
            2 * null_variance
        ) ** 0.5
        square_statistic = (
            ((residuals.T @ residuals) ** 2).sum() - series_count - null_variance
        ) / (2 * null_variance / pair_count**0.5)
        return float(max(abs(mean_statistic), square_statistic))

    def draw_multipliers(self, time_count: int, draw_count: int, rng: np.random.Generator) -> Array:
        """Draw Gaussian bootstrap multipliers for all series: (segments, past times, draws)."""
        past_count = self.residuals.shape[1]
        return rng.standard_normal(
            (-(-time_count // self._segment_length), past_count, draw_count), np.float32
        )

    @property
    def _segment_length(self) -> int:
        """Future times per set of multipliers. Longer segments would reuse shifted residuals."""
        return max(self.residuals.shape[1] // 3, 1)

    def _compute_innovations(self, series_index: int, multipliers: Array, time_count: int) -> Array:
        """Return a series' bootstrap innovations (``time_count``, draws)."""
        past_count = self.residuals.shape[1]
        shifts = np.arange(min(self._segment_length, time_count))
        shifted = self.residuals[
            series_index,
            (shifts[:, None] + np.arange(past_count)) % past_count,
        ]
        return np.vstack(list(shifted.astype(np.float32) @ multipliers))[:time_count]

    def reorder_draws(
        self,
        series_index: int,
        draws: Array,
        shared_signal: Array | None,
        multipliers: Array,
        rng: np.random.Generator,
    ) -> Array:
        """Permute a series' ``draws`` (sorted times, draws) at each time to follow the copula.

        The part of their normal scores that ``shared_signal`` explains is preserved.
        """
        time_count, draw_count = draws.shape
        if not self.residuals[series_index].any():
            return draws
        order = np.argsort(draws + _draw_jitter(draws, rng), axis=1)
        scores = np.empty(draws.shape)
        np.put_along_axis(
            scores, order, special.ndtri((np.arange(draw_count) + 0.5) / draw_count), axis=1
        )
        explained = np.zeros((time_count, 1))
        if shared_signal is not None:
            shared_signal = shared_signal - shared_signal.mean(axis=1, keepdims=True)
            coefficients = np.vecdot(shared_signal, scores) / (
                np.vecdot(shared_signal, shared_signal) + 1e-300
            )
            explained = coefficients[:, None] * shared_signal
        scores -= explained
        innovations = self.weight**0.5 * self._compute_innovations(
            series_index, multipliers, time_count
        )
        innovations += (1 - self.weight) ** 0.5 * rng.standard_normal(draws.shape)
        root = np.zeros((0, 0))
        whitened = innovations[:0]
        for start in range(0, time_count, _BLOCK_SIZE):
            # Each block is conditioned on the last time of the previous block.
            block = scores[max(start - 1, 0) : start + _BLOCK_SIZE]
            root = np.linalg.cholesky(block @ block.T / draw_count + 1e-6 * np.eye(len(block)))
            errors = np.vstack([whitened, innovations[start : start + _BLOCK_SIZE]])
            innovations[start : start + _BLOCK_SIZE] = (correlated := root @ errors)[
                len(whitened) :
            ]
            whitened = correlated[-1:] / linalg.norm(root[-1])
        reordered = np.empty(draws.shape)
        target_order = np.argsort(innovations + explained, axis=1)
        np.put_along_axis(reordered, target_order, np.take_along_axis(draws, order, axis=1), axis=1)
        return reordered


def _draw_jitter(draws: Array, rng: np.random.Generator) -> Array:
    """Return negligible uniform noise that breaks ties among ``draws`` at random."""
    return 1e-9 * (np.abs(draws).mean() + 1e-300) * rng.random(draws.shape)
