"""Markov chains that alternate two moves, both tuned only during warm-up.

An *independence move* is a Metropolis-Hastings step from a proposal fitted to the whole posterior.
Its proposals do not depend on the chain, so hundreds are evaluated in one call. A Hamiltonian Monte
Carlo (HMC) move works where no proposal fits. The density may be a noisy but unbiased estimate,
which makes this particle marginal Metropolis-Hastings; HMC then follows a smooth surrogate density.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from ..._types import Array
from ..optimizer import compute_curvature
from .proposal import ImportanceSample, MixtureProposal, refit_proposal

# Draws between HMC moves, while independence moves are efficient.
_BLOCK_SIZE = 100
# Rounds of proposal fitting, initially and after a restart, and the maximum number of attempts.
_INITIAL_FIT_ROUNDS = 10
_RESTART_FIT_ROUNDS = 2
_MAX_ATTEMPTS = 6
# A point whose expected holding time exceeds this many draws is *sticky*, and causes a restart.
_MAX_HOLDING_TIME = 20
# The limit with an estimated likelihood, whose tail ESS starts lower: the realized time is
# geometric, and one hold of 30 draws in a tail takes it below 400.
_MAX_PSEUDO_MARGINAL_HOLDING_TIME = 10
# A likelihood that is overestimated by chance is no fault of the proposal, so allow it longer.
_MAX_NOISY_HOLDING_TIME = 40
# Effective sample size (ESS) fractions at which proposal fitting stops: successful, or abandoned.
_TARGET_ESS_FRACTION = 0.4
_MIN_ESS_FRACTION = 0.02
# Above this ESS fraction, a second move per draw would double the time and add only a third.
_SINGLE_MOVE_ESS_FRACTION = 0.7
# The moves for one draw target an ESS of 1 or, if each needs a particle filter, this value.
_NOISY_ESS_PER_DRAW = 0.7


class Density(Protocol):
    """A log density over points (count, size), which is minus infinity where it fails."""

    def evaluate_log_density(self, points: Array, rng: np.random.Generator) -> Array:
        """Return the log density, or the log of an unbiased estimate of it."""

    def evaluate_surrogate(self, points: Array) -> tuple[Array, Array]:
        """Return the log density, or a smooth approximation, and its gradient."""

    def adapt_estimator(self, points: Array, rng: np.random.Generator) -> None:
        """Adapt any stochastic estimator to the region of the typical ``points``."""

    @property
    def is_noisy(self) -> bool:
        """Whether `evaluate_log_density` is stochastic, and so differs from the surrogate."""


class Tuning(NamedTuple):
    """The sampler's settings, which warm-up adapts."""

    proposal: MixtureProposal
    moves_per_draw: float  # independence moves
    block_size: int  # draws per HMC move
    step_size: float


class Chains:
    """Several Markov chains that advance together."""

    def __init__(
        self,
        density: Density,
        initial_proposal: MixtureProposal,
        chain_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.density = density
        self.rng = rng
        self.chain_count = chain_count
        self.size = initial_proposal.centers.shape[1]
        self.tuning = Tuning(initial_proposal, 1, 1, self.size**-0.25)
        self.points = np.empty((chain_count, self.size))
        self.values = np.empty(chain_count)
        self._importance_sample = ImportanceSample(self.size)
        # The points that independence moves have proposed since warm-up, with their log densities.
        self._proposed: list[tuple[Array, Array]] = []
        # The draws so far, as blocks (chains, draws, size).
        self.blocks: list[Array] = []
        # A point of the latest block whose expected holding time is too long.
        self._sticky_point: Array | None = None

    def run(self, draw_count: int) -> Iterator[float]:
        """Warm up and fill `blocks` with ``draw_count`` draws, yielding the fraction completed.

        A low-probability region may appear only as a sticky point during sampling. The draws so far
        then count as warm-up, and the chains restart with a proposal that covers it.
        """
        for attempt in range(_MAX_ATTEMPTS):
            yield from (
                0.3 * progress
                for progress in self._run_warmup(
                    _RESTART_FIT_ROUNDS if attempt else _INITIAL_FIT_ROUNDS
                )
            )
            self.blocks = []
            self._proposed = []
            for block in self.iter_blocks(draw_count):
                self.blocks.append(block)
                yield 0.3 + 0.7 * min(1, len(self.blocks) * self.tuning.block_size / draw_count)
                if self._sticky_point is not None and attempt < _MAX_ATTEMPTS - 1:
                    break
            else:
                return
            points, values = map(np.concatenate, zip(*self._proposed, strict=True))
            self._importance_sample.add_points(points, values, self.tuning.proposal)
            self._add_local_component(self._sticky_point)

    def _add_local_component(self, point: Array) -> None:
        """Add a component to the proposal from the Laplace approximation around ``point``."""
        proposal = self.tuning.proposal
        cholesky_factor = proposal.pooled_gaussian[1]
        z = proposal.skew.to_deskewed(point)
        precision = compute_curvature(lambda nearby, _: self._evaluate_deskewed(nearby), z)[0]
        eigenvalues, axes = np.linalg.eigh(
            np.nan_to_num(cholesky_factor.T @ precision @ cholesky_factor)
        )
        # At most as wide as the pooled proposal, and one Newton step away: at most 1.5 sd per axis.
        axes = cholesky_factor @ axes / np.sqrt(np.maximum(eigenvalues, 1.0))
        step = axes @ np.clip(self._evaluate_deskewed(z)[1][0] @ axes, -1.5, 1.5)
        self.tuning = self.tuning._replace(proposal=proposal.add_component(z + step, axes @ axes.T))
        self.density.adapt_estimator(point, self.rng)

    def _evaluate_deskewed(self, z: Array) -> tuple[Array, Array]:
        """Return the surrogate log density and its gradient in deskewed coordinates ``z``."""
        skew = self.tuning.proposal.skew
        value, gradient = self.density.evaluate_surrogate(skew.to_points(z))
        return value + skew.log_jacobian(z), skew.transform_gradient(z, gradient)

    def _run_warmup(self, rounds: int) -> Iterator[float]:
        """Tune the moves and initialize the chains, yielding the fraction completed."""
        yield from self._fit_proposal(rounds)
        window_lengths = (8,) if self.tuning.block_size > 1 else (50, 100, 200, 50)
        for window, length in enumerate(window_lengths):
            visited_points = []
            for iteration in range(length):
                log_step_change = 2 / math.sqrt(iteration + 2) * (self._run_hmc_move() - 0.8)
                self.tuning = self.tuning._replace(
                    step_size=min(self.tuning.step_size * math.exp(log_step_change), 1.2)
                )
                visited_points.append(self.points.copy())
                yield 0.5 + (sum(window_lengths[:window]) + iteration) / sum(window_lengths) / 2
            if window < len(window_lengths) - 1:
                points = np.concatenate(visited_points)
                weights = np.full(len(points), 1 / len(points))
                proposal = refit_proposal(self.tuning.proposal, points, weights, points[:0])
                self.tuning = self.tuning._replace(proposal=proposal)

    def _fit_proposal(self, rounds: int) -> Iterator[float]:
        """Fit the proposal by adaptive importance sampling, yielding the fraction completed."""
        proposal = self.tuning.proposal
        ess_fractions = []
        for round_index in range(rounds):
            proposed_points = proposal.draw_points(500 + 25 * self.size, self.rng)
            log_densities = self.density.evaluate_log_density(proposed_points, self.rng)
            if not np.isfinite(log_densities).any():
                raise FloatingPointError
            ess_fractions.append(
                _compute_ess_fraction(log_densities - proposal.log_density(proposed_points))
            )
            self._importance_sample.add_points(proposed_points, log_densities, proposal)
            proposal = self._importance_sample.improve_proposal(proposal)
            self.density.adapt_estimator(
                self._importance_sample.resample_points(12, self.rng), self.rng
            )
            yield round_index / rounds / 2
            if round_index >= 2 and (
                min(ess_fractions[-2:]) > _TARGET_ESS_FRACTION
                or (round_index >= 5 and max(ess_fractions[-3:]) < _MIN_ESS_FRACTION)
            ):
                break
        self.points = self._importance_sample.resample_points(self.chain_count, self.rng)
        self.values = self.density.evaluate_log_density(self.points, self.rng)
        ess_fraction = float(np.mean(ess_fractions[-2:]))
        moves_per_draw = 1.0
        block_size = 1
        if ess_fraction > 2 * _MIN_ESS_FRACTION:
            moves_per_draw = (
                max(_NOISY_ESS_PER_DRAW / ess_fraction, 1.0)
                if self.density.is_noisy
                else math.ceil(1 / ess_fraction)
            )
            moves_per_draw = 1.0 if ess_fraction > _SINGLE_MOVE_ESS_FRACTION else moves_per_draw
            block_size = _BLOCK_SIZE
        self.tuning = Tuning(proposal, moves_per_draw, block_size, self.tuning.step_size)

    def iter_blocks(self, draw_count: int) -> Iterator[Array]:
        """Yield ``draw_count`` draws in total, as blocks (chains, draws, size)."""
        for completed_count in range(0, draw_count, self.tuning.block_size):
            self._run_hmc_move()
            yield self._run_independence_moves(
                min(self.tuning.block_size, draw_count - completed_count)
            )

    def _run_independence_moves(self, draw_count: int) -> Array:
        proposal, moves_per_draw = self.tuning[:2]
        proposed_points = proposal.draw_points(
            self.chain_count * round(draw_count * moves_per_draw), self.rng
        )
        points = np.vstack([self.points, proposed_points])
        values = np.r_[self.values, self.density.evaluate_log_density(proposed_points, self.rng)]
        self._proposed.append((proposed_points, values[self.chain_count :]))
        log_ratios = values - proposal.log_density(points)
        other_indices, max_index = np.split(np.argsort(log_ratios), [-1])
        log_holding_time = (
            log_ratios[max_index]
            - special.logsumexp(log_ratios[other_indices])
            + math.log(len(log_ratios) / moves_per_draw)
        )
        is_sticky = self.tuning.block_size > 1 and self._is_sticky(
            points[max_index], values[max_index], log_holding_time
        )
        self._sticky_point = points[max_index] if is_sticky else None
        acceptance_thresholds = (log_ratios + self.rng.standard_exponential(len(points))).tolist()
        visited = list(range(self.chain_count))
        for index in range(self.chain_count, len(points)):
            current = visited[-self.chain_count]
            visited.append(index if acceptance_thresholds[index] > log_ratios[current] else current)
        draw_indices = np.reshape(visited, (-1, self.chain_count))[
            np.rint(moves_per_draw * np.arange(1, draw_count + 1)).astype(int)
        ].T
        self.points = points[draw_indices[:, -1]]
        self.values = values[draw_indices[:, -1]]
        return points[draw_indices]

    def _is_sticky(self, point: Array, value: Array, log_holding_time: Array) -> bool:
        """Return whether the expected holding time at ``point`` requires a restart."""
        if not self.density.is_noisy:
            return bool(log_holding_time > math.log(_MAX_HOLDING_TIME))
        log_limit = math.log(_MAX_PSEUDO_MARGINAL_HOLDING_TIME)
        if log_limit < log_holding_time < math.log(_MAX_NOISY_HOLDING_TIME):
            log_holding_time = log_holding_time - value + self.density.evaluate_surrogate(point)[0]
        return bool(log_holding_time > log_limit)

    def _run_hmc_move(self) -> float:
        """Make one HMC move in each chain, and return the mean acceptance probability."""
        cholesky_factor = self.tuning.proposal.pooled_gaussian[1]
        step_size = self.tuning.step_size * self.rng.uniform(0.7, 1.1)
        max_steps = 32 if self.tuning.block_size == 1 else 6
        leapfrog_steps = min(max_steps, math.ceil(self.rng.uniform(1.0, 2.2) / step_size))
        momentum = self.rng.standard_normal(self.points.shape)
        skew = self.tuning.proposal.skew
        z = start = skew.to_deskewed(self.points)
        initial_value, gradient = self._evaluate_deskewed(z)
        energy = np.vecdot(momentum, momentum) / 2 - initial_value
        is_divergent = ~np.isfinite(initial_value)
        for _ in range(leapfrog_steps):
            momentum = momentum + step_size / 2 * gradient @ cholesky_factor
            z = z + step_size * momentum @ cholesky_factor.T
            final_value, gradient = self._evaluate_deskewed(z)
            is_divergent |= ~np.isfinite(final_value)
            momentum = momentum + step_size / 2 * gradient @ cholesky_factor
        with np.errstate(all="ignore"):
            log_acceptance = np.where(
                is_divergent, -np.inf, energy + final_value - np.vecdot(momentum, momentum) / 2
            )
        accepted_indices = np.flatnonzero(
            log_acceptance > -self.rng.standard_exponential(self.chain_count)
        )
        points = skew.to_points(z)
        initial_value = initial_value - skew.log_jacobian(start)
        final_value = final_value - skew.log_jacobian(z)
        values = final_value[accepted_indices]
        if self.density.is_noisy and len(accepted_indices):
            # Delayed acceptance: the density is estimated only for moves that the surrogate
            # accepts.
            values = self.density.evaluate_log_density(points[accepted_indices], self.rng)
            correction = (
                values
                - final_value[accepted_indices]
                - (self.values - initial_value)[accepted_indices]
            )
            is_confirmed = correction > -self.rng.standard_exponential(len(accepted_indices))
            accepted_indices = accepted_indices[is_confirmed]
            values = values[is_confirmed]
        self.points[accepted_indices] = points[accepted_indices]
        self.values[accepted_indices] = values
        return float(np.exp(np.minimum(log_acceptance, 0.0)).mean())


def _compute_ess_fraction(log_weights: Array) -> float:
    weights = special.softmax(log_weights)
    return float(1 / (len(weights) * weights @ weights))
