"""Complete pooling: one parameter vector for all series."""

import numpy as np

from ..._types import Array
from ...estimation.batch import EstimationTask, SeriesBatch, evaluate_batch
from ...estimation.calendar_events import find_dated_effects
from ...estimation.executors import BatchRunner
from ...estimation.log_posterior import LogPosterior
from ...estimation.optimizer import maximize
from ...estimation.search import OptimizerOptions
from ...estimation.switching_posterior import SwitchingLogPosterior
from ...estimation.switching_search import bound_effect_sd, get_event_rows
from ..problem import PanelProblem


def optimize_common_vector(
    problem: PanelProblem,
    runner: BatchRunner,
    typical_posterior: LogPosterior,
    task: EstimationTask,
    optimizer_options: OptimizerOptions,
) -> Array:
    """Return the vector that maximizes the summed log-likelihood, tiled to (series, coordinates).

    ``typical_posterior`` supplies the prior, the bounds and the optimizer's standardized units.
    """
    series_count = len(problem.data)

    def tile_vector(point: Array) -> Array:
        return np.tile(typical_posterior.to_vectors(point, 0), (series_count, 1))

    def evaluate_objective(points: Array, problem_indices: Array) -> tuple[Array, Array]:
        value = np.zeros(len(points))
        gradient = np.zeros(points.shape)
        if task.estimator == "map":
            value, gradient = typical_posterior.log_prior(points, 0 * problem_indices)
        for index, point in enumerate(points):
            start = tile_vector(point[None])
            values, gradients = problem.map_batches(
                runner, evaluate_batch, task._replace(start=start)
            )
            value[index] += values.sum()
            gradient[index] += gradients.sum(axis=0) * typical_posterior.unit[0]
        return value, gradient

    point = (
        0 * typical_posterior.center
        if task.start is None
        else typical_posterior.to_points(task.start[:1], 0)
    )
    if not point.size:
        return tile_vector(point)

    def optimize(point: Array, bounds: tuple[Array, Array]) -> Array:
        return maximize(
            evaluate_objective, point, bounds, tolerance=optimizer_options.tolerance
        ).point

    def evaluate_events(point: Array) -> tuple[float, Array]:
        """Return the objective with the events integrated out, and each leaf's absorbed effects."""
        values, counts = problem.map_batches(
            runner, _count_absorbed_effects, task._replace(start=tile_vector(point))
        )
        prior = (
            typical_posterior.log_prior(point, np.zeros(1, int))[0][0]
            if task.estimator == "map"
            else 0.0
        )
        return values.sum() + prior, counts.sum(axis=0)

    point = optimize(point, typical_posterior.bounds)
    has_jumps = typical_posterior.layout.channels.jump_terms
    # As for one series, prefer a `DateEffect` leaf's effects to events that recur on its days.
    for index, effects in enumerate(find_dated_effects(typical_posterior) if has_jumps else ()):
        value, absorbed_counts = evaluate_events(point)
        if not absorbed_counts[index]:
            continue
        bounded = bound_effect_sd(typical_posterior, point, effects, np.ones(1, bool))
        candidate = optimize(point.clip(*bounded.bounds), bounded.bounds)
        new_value, new_counts = evaluate_events(candidate)
        log_sd_change = ((candidate - point) * typical_posterior.unit)[0, effects.sd_index]
        max_loss = series_count * effects.compute_max_loss(log_sd_change)
        if value - new_value < max_loss and new_counts[index] < absorbed_counts[index]:
            point = candidate
            typical_posterior = bounded
    return tile_vector(point)


def _count_absorbed_effects(batch: SeriesBatch, task: EstimationTask) -> tuple[Array, Array]:
    """Return each series' log-likelihood, and its effects (series, leaves) that events replace."""
    posterior = batch.posterior.apply_overrides(task.prior, task.fixed, task.columns)
    assert isinstance(posterior, SwitchingLogPosterior)
    assert task.start is not None
    events = posterior.find_events(posterior.to_points(task.start, slice(None)))
    counts = [
        effects.count_absorbed(get_event_rows(events)) for effects in find_dated_effects(posterior)
    ]
    return events.value, np.column_stack(counts)
