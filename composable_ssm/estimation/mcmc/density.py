"""The posterior density for the samplers, and the state distribution given each draw."""

from collections.abc import Callable

import numpy as np

from ..._parallel import map_in_threads
from ..._progress import create_progress_bar
from ..._random import create_generator
from ..._types import Array
from ...inference.approximate import expectation_propagation, laplace
from ...inference.approximate.sites import Approximation, Sites
from ...inference.base import StatePosterior, ZeroLikelihoodError
from ...inference.engines import SiteEngine
from ...inference.kalman import kalman
from ...inference.kalman.engines import KalmanEngine
from ...inference.kalman.posterior import SmoothedPosterior
from ...inference.kalman.smoothing import draw_state
from ...inference.likelihoods import SwitchingLikelihood
from ...inference.options import Particle
from ...inference.particle import signal_paths
from ...inference.particle.resampling import RESAMPLERS
from ...inference.switching.particle_filter import SwitchingParticleFilter
from ...model.distributions import compute_square_root
from ..log_posterior import LogPosterior
from ..objective import Objective
from ..optimizer import Optimum, compute_curvature, invert_precision, maximize
from ..search import ZERO_LIKELIHOOD_MESSAGE, build_starting_points
from .proposal import MixtureProposal
from .sampler import Chains
from .skew import SkewTransform

# Points in one task. It is fixed, so that results do not depend on the number of workers.
_MAX_POINTS_PER_TASK = 100
# By proposal: the initial particle count, the target sd of the log-likelihood, and the maximum
# particle count. An sd near 1 best trades cost against mixing (Doucet et al. 2015).
_PARTICLE_SETTINGS = {"guided": (8, 0.8, 512), "bootstrap": (128, 1.0, 8192)}
# Parameter draws, and signal paths per draw, for predictions. Long series use fewer draws.
_MAX_PREDICTION_DRAWS = 200
_PATHS_PER_DRAW = 10
_MIN_PREDICTION_DRAWS = 40
_MAX_PATH_FLOATS = 2**24


def thin_points(points: Array, max_count: int) -> Array:
    """Return at most ``max_count`` evenly spaced rows of ``points``."""
    return points[np.linspace(0, len(points) - 1, min(max_count, len(points)), dtype=int)]


class PosteriorDensity:
    """The log posterior of one parameter point shared by all the series of a `LogPosterior`.

    This base class calls the engine for one point at a time, which works for any model.
    """

    def __init__(self, posterior: LogPosterior, workers: int | None) -> None:
        self.posterior = posterior
        self.workers = workers
        self.series_count = len(posterior.problems)
        particle_method = posterior.engine.get_particle_method()
        self.method = particle_method or Particle()
        self.is_noisy = particle_method is not None
        self.particle_count = self.method.n or _PARTICLE_SETTINGS["bootstrap"][0]
        # The approximation that HMC and the particles follow; None means the engine's first.
        self.guide: Approximation | None = None
        self.sites: Sites | None = None

    def _map_batches(
        self, evaluate_batch: Callable[[Array, int], Array], points: Array, seed: int = 0
    ) -> Array:
        batch_size = max(
            1,
            min(
                _MAX_POINTS_PER_TASK, next(self.posterior.iter_chunks(1)).stop // self.series_count
            ),
        )

        def run_batch(offset: int) -> Array:
            with np.errstate(all="ignore"):
                return evaluate_batch(points[offset : offset + batch_size], seed + offset)

        return np.concatenate(
            map_in_threads(run_batch, range(0, len(points), batch_size), self.workers)
        )

    def _repeat_for_series(self, points: Array) -> tuple[Array, Array, Sites | None]:
        """Return ``points`` repeated for each series, the series indices, and the initial sites."""
        series_index = np.tile(np.arange(self.series_count), len(points))
        initial_sites = self.sites and self.sites.take(series_index)
        return np.repeat(points, self.series_count, axis=0), series_index, initial_sites

    def _sum_over_series(self, values: Array) -> Array:
        shape = len(values) // self.series_count, self.series_count, *values.shape[1:]
        return values.reshape(shape).sum(axis=1)

    def _find_modes(
        self, guide: Approximation | None, starts: Array
    ) -> tuple[Optimum, Sites | None]:
        """Maximize coarsely from each of ``starts``; return the optima and the best one's sites."""
        posterior = self.posterior
        series_offsets = np.arange(self.series_count)
        likelihood = Objective(
            posterior, self._repeat_for_series(starts)[1], guide, use_priors=False
        )

        def evaluate_objective(points: Array, start_indices: Array) -> tuple[Array, Array]:
            batch_indices = (start_indices[:, None] * self.series_count + series_offsets).ravel()
            value, gradient = likelihood(self._repeat_for_series(points)[0], batch_indices)
            prior, prior_gradient = posterior.log_prior(points, 0 * start_indices)
            return self._sum_over_series(value) + prior, self._sum_over_series(
                gradient
            ) + prior_gradient

        low, high = (np.tile(bound[0], (len(starts), 1)) for bound in posterior.bounds)
        optima = maximize(evaluate_objective, starts, (low, high), tolerance=0.1)
        if not np.isfinite(optima.value).any():
            raise ValueError(ZERO_LIKELIHOOD_MESSAGE)
        sites = likelihood.sites
        return optima, sites and sites.take(
            optima.value.argmax() * self.series_count + series_offsets
        )

    def _add_log_prior(self, points: Array, loglik: Array) -> Array:
        low, high = (bound[0] for bound in self.posterior.bounds)
        value = loglik + self.posterior.log_prior(points, np.zeros(len(points), np.intp))[0]
        is_in_bounds = ((low <= points) & (points <= high)).all(axis=1)
        return np.where(is_in_bounds & np.isfinite(value), value, -np.inf)

    def _compute_deterministic_loglik(
        self, points: Array, *, gradient: bool
    ) -> tuple[Array, Array]:
        points, series_index, initial_sites = self._repeat_for_series(points)
        value, loglik_gradient, _ = self.posterior.compute_log_likelihood(
            points, series_index, self.guide, gradient=gradient, start=initial_sites
        )
        return self._sum_over_series(value), self._sum_over_series(loglik_gradient)

    def _estimate_loglik(self, points: Array, seed: int) -> Array:
        """Return the log of an unbiased estimate of each point's likelihood."""
        posterior = self.posterior
        rng = create_generator(seed)
        engine = posterior.problems[0].select_engine(self.method._replace(n=self.particle_count))
        values = self._add_log_prior(points, np.zeros(len(points)))
        _, rows, y = posterior.problems[0]
        for index in np.flatnonzero(np.isfinite(values)):
            try:
                bound_model = posterior.bind_points(points[[index]])
                values[index] = engine.compute_loglik(bound_model, rows, y, lambda: rng.spawn(1)[0])
            except ZeroLikelihoodError:
                values[index] = -np.inf
        return values

    def evaluate_log_density(self, points: Array, rng: np.random.Generator) -> Array:
        def evaluate_batch(batch: Array, seed: int) -> Array:
            if self.is_noisy:
                return self._add_log_prior(batch, self._estimate_loglik(batch, seed))
            return self._add_log_prior(
                batch, self._compute_deterministic_loglik(batch, gradient=False)[0]
            )

        return self._map_batches(evaluate_batch, points, int(rng.integers(2**62)))

    def evaluate_surrogate(self, points: Array) -> tuple[Array, Array]:
        def evaluate_batch(batch: Array, _: int) -> Array:
            loglik, gradient = self._compute_deterministic_loglik(batch, gradient=True)
            gradient += self.posterior.log_prior(batch, np.zeros(len(batch), np.intp))[1]
            return np.column_stack([self._add_log_prior(batch, loglik), gradient])

        results = self._map_batches(evaluate_batch, points)
        is_valid = np.isfinite(results.sum(axis=1))
        return np.where(is_valid, results[:, 0], -np.inf), np.where(
            is_valid[:, None], results[:, 1:], 0.0
        )

    def build_initial_proposal(self, rng: np.random.Generator) -> MixtureProposal:
        """Optimize from many starts, and center a component on each distinct, high-density result.

        The optimizations stop early. Where two leaves are confounded, the posterior has long,
        narrow ridges, and early stopping leaves points along them as well as at the modes.
        """
        posterior = self.posterior
        size = len(self.posterior.space)
        normals = rng.standard_normal((max(4, 150 // size), size))
        random_offsets = np.minimum(posterior.prior_sd[0], 2.0) * normals
        starts = np.vstack([build_starting_points(posterior)[0], 1.5 * random_offsets[:24]])
        optima, self.sites = self._find_modes(None, starts if self.guide is None else starts[:8])
        if self.guide is not None:
            # Far from its sites the rough guide can overestimate the likelihood, which the
            # optimizer would exploit.
            best = optima.point[np.argsort(-optima.value)[:3]]
            optima, self.sites = self._find_modes(posterior.likelihood.approximations[-1], best)
        order = np.argsort(-optima.value)
        mode_indices: list[int] = []
        precisions: list[Array] = []
        for index in order[optima.value[order] > optima.value.max() - 10]:
            offsets = optima.point[mode_indices] - optima.point[index]
            if all(
                offset @ precision @ offset > 4
                for offset, precision in zip(offsets, precisions, strict=True)
            ):
                precision = compute_curvature(
                    lambda points, _: self.evaluate_surrogate(points),
                    optima.point[[index]],
                    posterior.curvature_step,
                )[0]
                precisions.append(np.linalg.inv(invert_precision(precision, 2.0)))
                mode_indices.append(index)
        weights = np.exp((optima.value[mode_indices] - optima.value.max()) / 4)
        self.adapt_estimator(optima.point[mode_indices[:1]], rng)
        covariances = 1.5 * np.linalg.inv(precisions)
        return MixtureProposal(
            weights / weights.sum(),
            optima.point[mode_indices],
            covariances,
            SkewTransform.build_identity(size),
        )

    def adapt_estimator(self, points: Array, rng: np.random.Generator) -> None:
        """Double the particle count until the log-likelihood sd at ``points`` is on target."""
        _, target_sd, max_particles = _PARTICLE_SETTINGS[self.method.proposal]
        repeats = max(6, 24 // len(points))
        while self.is_noisy and self.method.n is None and self.particle_count < max_particles:
            values = self.evaluate_log_density(np.tile(points, (repeats, 1)), rng).reshape(
                repeats, -1
            )
            if np.isfinite(values).all() and values.var(axis=0, ddof=1).mean() < target_sd**2:
                break
            self.particle_count *= 2

    def compute_state_posteriors(self, points: Array, seed: int) -> list[StatePosterior]:
        """Return equally weighted state posteriors, given a thinned subset of ``points``."""
        posterior = self.posterior
        rng = create_generator(seed)
        _, rows, y = posterior.problems[0]
        # Filters retain their generators, so sharing one would give all the same forecast noise.
        return [
            posterior.engine.compute_posterior(
                posterior.bind_points(point[None]), rows, y, lambda: rng.spawn(1)[0]
            )
            for point in thin_points(points, 32)
        ]

    def sample_final_states(self, points: Array, seed: int) -> Array:
        """Draw the state at the last observation, given each point."""
        posterior = self.posterior
        rng = create_generator(seed, "states")
        states = []
        for point in points:
            state_filter = posterior.engine.create_base_filter(posterior.bind_points(point[None]))
            state = state_filter.filter_rows(*posterior.problems[0][1:])[1].get_state_moments()
            states.append(draw_state(state, rng)[:, 0])
        return np.array(states)


class BatchedDensity(PosteriorDensity):
    """A `PosteriorDensity` for linear leaves, with many points in each kernel call."""

    def __init__(self, posterior: LogPosterior, workers: int | None) -> None:
        super().__init__(posterior, workers)
        self.particle_count = self.method.n or _PARTICLE_SETTINGS[self.method.proposal][0]
        with np.errstate(all="ignore"):
            origin = np.zeros((1, len(posterior.space))), np.zeros(1, np.intp)
            assembly, (family,), y = posterior.build_systems(*origin)
            self.is_noisy &= not signal_paths.is_noiseless(family)
            # With heavy tails the curvature at the mode is a poor guide, so use moment matching
            # instead.
            if (
                self.is_noisy
                and (laplace.find_mode(assembly.system, family, y).curvature < 0).any()
            ):
                self.guide = expectation_propagation.compute_coarse_likelihood

    def _run_particles(
        self, points: Array, seed: int, path_count: int = 0
    ) -> tuple[signal_paths.SignalPathResult, Array]:
        points, series_index, initial_sites = self._repeat_for_series(points)
        assembly, (family,), y = self.posterior.build_systems(points, series_index)
        system = assembly.system
        if self.method.proposal == "bootstrap" and not path_count:
            proposal = signal_paths.make_bootstrap_proposal(system, y)
        else:
            # Any sites give an unbiased estimate, so they need not be found precisely.
            sites: Sites | None
            if self.guide is None:
                sites = laplace.find_mode(system, family, y, initial_sites, tolerance=0.03).sites
            else:
                sites = expectation_propagation.compute_coarse_likelihood(
                    system, family, y, None, initial_sites, 1
                ).sites
            assert sites is not None
            proposal = signal_paths.make_guided_proposal(system, y, sites)
            proposal = proposal.with_heavy_tails(family, y) if self.guide else proposal
        particle_count = max(self.particle_count, 64) if path_count else self.particle_count
        resample = RESAMPLERS[self.method.resampling]
        rng = create_generator(seed)
        return signal_paths.run_filter(
            proposal, family, y, particle_count, resample, rng, path_count=path_count
        ), proposal.nugget

    def _estimate_loglik(self, points: Array, seed: int) -> Array:
        return self._sum_over_series(self._run_particles(points, seed)[0].loglik)

    def _compute_pseudo_observations(self, points: Array, path_count: int, seed: int) -> Array:
        """Return (points, rows, 1 + paths): the noise variance, then targets minus the level."""

        def evaluate_batch(batch: Array, seed: int) -> Array:
            batch, series_index, initial_sites = self._repeat_for_series(batch)
            if self.is_noisy:
                populations, nugget = self._run_particles(batch, seed, path_count)
                return np.concatenate([nugget[..., None], populations.paths], axis=2)
            assembly, (family,), y = self.posterior.build_systems(batch, series_index)
            approximate = self.posterior.likelihood.approximations[0]
            targets, noise = approximate(
                assembly.system, family, y, None, initial_sites
            ).pseudo_observations
            return np.stack([noise, targets], axis=2)

        return self._map_batches(evaluate_batch, points, seed)

    def compute_state_posteriors(self, points: Array, seed: int) -> list[StatePosterior]:
        posterior = self.posterior
        if not (self.is_noisy or isinstance(posterior.engine, SiteEngine | KalmanEngine)):
            return super().compute_state_posteriors(points, seed)
        _, rows, y = posterior.problems[0]
        points = thin_points(
            points,
            int(
                np.clip(
                    _MAX_PATH_FLOATS // (len(y) * _PATHS_PER_DRAW),
                    _MIN_PREDICTION_DRAWS,
                    _MAX_PREDICTION_DRAWS,
                )
            ),
        )
        columns = self._compute_pseudo_observations(points, _PATHS_PER_DRAW, seed)
        targets = columns[..., 1:] + posterior.level[0]
        noise = columns[..., 0].copy()
        return [SmoothedPosterior(posterior.bind_points(points), rows, targets, noise)]

    def sample_final_states(self, points: Array, seed: int) -> Array:
        def evaluate_batch(batch: Array, seed: int) -> Array:
            noise, targets = np.moveaxis(
                self._compute_pseudo_observations(batch, 1, seed), 2, 0
            ).copy()
            system = self.posterior.build_systems(*self._repeat_for_series(batch)[:2])[0].system
            run = kalman.run_filter(system, targets, noise)
            normals = create_generator(seed, "states").standard_normal(run.mean.shape)
            return run.mean + np.matvec(compute_square_root(run.covariance), normals)

        return self._map_batches(evaluate_batch, points, seed)


class SwitchingDensity(PosteriorDensity):
    """A `PosteriorDensity` under `Jumps` or `Volatility`, with a particle filter per point."""

    def __init__(self, posterior: LogPosterior, workers: int | None) -> None:
        super().__init__(posterior, workers)
        self.particle_count = self.method.n or 2 * _PARTICLE_SETTINGS["guided"][0]

    def _estimate_loglik(self, points: Array, seed: int) -> Array:
        values = self._add_log_prior(points, np.zeros(len(points)))
        is_in_bounds = np.isfinite(values)
        method = self.method._replace(n=self.particle_count)
        values[is_in_bounds] = 0.0
        for series_index, (_, rows, y) in enumerate(
            self.posterior.problems if is_in_bounds.any() else ()
        ):
            bound_model = self.posterior.bind_points(points[is_in_bounds], series_index)
            particle_filter = SwitchingParticleFilter(
                bound_model, method, create_generator(seed, series_index)
            )
            values[is_in_bounds] += particle_filter.estimate_log_densities(rows, y).sum(axis=1)
        return values


def build_posterior_density(
    posterior: LogPosterior, workers: int | None = None
) -> PosteriorDensity:
    """Return the `PosteriorDensity` of ``posterior``, of the subclass that suits its model."""
    if isinstance(posterior.likelihood, SwitchingLikelihood):
        return SwitchingDensity(posterior, workers)
    density_type = BatchedDensity if posterior.likelihood.approximations else PosteriorDensity
    return density_type(posterior, workers)


def run_chains(
    density: PosteriorDensity, draws: int, chains: int, seed: int, *, progress: bool
) -> Array:
    """Return points (chains, draws, size), with fewer draws if the user interrupts."""
    if not len(density.posterior.space):
        return np.empty((chains, draws, 0))
    rng = create_generator(seed, "chains")
    with create_progress_bar(100, "Sampling", enabled=progress) as bar:
        sampler = Chains(density, density.build_initial_proposal(rng), chains, rng)
        try:
            for fraction in sampler.run(draws):
                bar.update(int(100 * fraction) - bar.n)
        except FloatingPointError:
            raise ValueError(ZERO_LIKELIHOOD_MESSAGE) from None
        except KeyboardInterrupt:
            if not sampler.blocks:
                raise
    return np.concatenate(sampler.blocks, axis=1)
