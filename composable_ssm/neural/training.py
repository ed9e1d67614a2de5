"""Training by minimizing the multi-step simulation error."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._limits import validate_integer
from .._progress import create_progress_bar
from .._random import Seed, create_generator, normalize_seed
from .._types import Array
from ..model.record import validate_choice
from .data import Experiment, Scaling, read_frame
from .modules import StateSpaceModule, build_module
from .network import Network, get_weights
from .spec import StateSpace
from .start import initialize_module

_OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "adam": optax.adam,
    "sgd": lambda rate: optax.sgd(rate, momentum=0.9),
    "rmsprop": optax.rmsprop,
    "lbfgs": lambda _: optax.lbfgs(memory_size=30),
}
# Optimizer steps between evaluations of the validation error.
_VALIDATION_INTERVAL = 50


def _list_window_starts(
    lengths: Sequence[int], spans: Sequence[tuple[int, int]], length: int
) -> Array:
    """Return the valid start rows of windows of ``length``, within each experiment's span."""
    offsets = np.cumsum([0, *lengths])
    return np.concatenate(
        [
            offset + np.arange(first, last - length + 1)
            for offset, (first, last) in zip(offsets, spans, strict=False)
        ]
    )


class _TrainingProblem:
    """The data, split for training and validation, and the loss."""

    def __init__(
        self,
        spec: StateSpace,
        experiments: Sequence[Experiment],
        horizon: int | None,
        validation: float,
        weight_decay: float,
    ) -> None:
        self.spec = spec
        self.weight_decay = weight_decay
        lengths = [len(experiment.time) for experiment in experiments]
        self.rows = Experiment(
            *(
                jnp.asarray(np.concatenate(arrays), jnp.float32)
                for arrays in zip(*experiments, strict=True)
            )
        )
        # With five or more experiments, hold out whole ones; otherwise hold out the end of each.
        training_count = len(lengths) - round(validation * len(lengths))
        split_rows = [
            length * (i < training_count) if len(lengths) >= 5 else round(length * (1 - validation))
            for i, length in enumerate(lengths)
        ]
        max_horizon = max(split_rows) - spec.window_length
        if max_horizon < (horizon or 2):
            raise ValueError(
                f"Training needs {spec.window_length + (horizon or 2)} consecutive rows besides "
                f"those for validation, and there are {max(split_rows)}."
            )
        self.window_length = spec.window_length + (
            horizon
            or min(
                3 if spec.noisy else 100 // (1 + 3 * spec.has_measured_states),
                max(2, max_horizon // 2),
            )
        )
        self.training_starts = _list_window_starts(
            lengths, [(0, split_row) for split_row in split_rows], self.window_length
        )
        spans = [
            (max(0, split_row - spec.window_length), length)
            for split_row, length in zip(split_rows, lengths, strict=True)
        ]
        self.validation_length = min(self.window_length, max(last - first for first, last in spans))
        validation_starts = (
            _list_window_starts(lengths, spans, self.validation_length)
            if self.validation_length > spec.window_length
            else self.training_starts
        )
        self.validation_length = (
            self.window_length
            if validation_starts is self.training_starts
            else self.validation_length
        )
        self.validation_starts = validation_starts[:: -(-len(validation_starts) // 256)]

    def compute_mse(self, model: StateSpaceModule, starts: Any, length: int) -> jax.Array:
        """Return the mean squared error of simulations over windows."""

        def compute_window_error(window: Experiment) -> tuple[jax.Array, jax.Array]:
            encoder_rows = self.spec.window_length
            outputs = model.simulate_window(window, encoder_rows)[1]
            simulated_rows = window.take_rows(slice(encoder_rows - 1, None))
            squares = jnp.sum(simulated_rows.is_observed * (outputs - simulated_rows.y) ** 2)
            if self.spec.noisy:
                # Compare states through the output map, so that shrinking them cannot reduce the
                # loss.
                encoded_state = model.encode_window(window.take_rows(slice(-encoder_rows, None)))
                squares += jnp.sum(
                    (
                        model.compute_outputs(
                            encoded_state, simulated_rows.u[-1], simulated_rows.time[-1]
                        )
                        - outputs[-1]
                    )
                    ** 2
                )
            return squares, simulated_rows.is_observed.sum()

        squares, counts = jax.vmap(compute_window_error)(
            self.rows.take_rows(starts[:, None] + jnp.arange(length))
        )
        return squares.sum() / jnp.maximum(counts.sum(), 1)

    def compute_loss(self, model: StateSpaceModule, starts: Any) -> jax.Array:
        """Return the log mean squared error plus an L2 penalty on the networks' weights."""
        networks = eqx.filter(
            [
                residual_map.network
                for residual_map in (model.dynamics, model.output, model.encoder)
            ],
            eqx.is_inexact_array,
        )
        squared_norm = sum(jnp.sum(array**2) for array in jax.tree.leaves(networks))
        return (
            jnp.log(self.compute_mse(model, starts, self.window_length) + 1e-10)
            + self.weight_decay / len(self.training_starts) * squared_norm
        )


def _run_optimizer(
    problem: _TrainingProblem,
    model: StateSpaceModule,
    optimizer_name: str,
    steps: int,
    learning_rate: float,
    batch_size: int,
    rng: np.random.Generator,
) -> Iterator[tuple[StateSpaceModule, float]]:
    """Yield the model and its training loss every `_VALIDATION_INTERVAL` steps."""
    weights, static = eqx.partition(model, eqx.is_inexact_array)
    is_full_batch = optimizer_name == "lbfgs"
    optimizer = _OPTIMIZERS[optimizer_name](
        optax.warmup_cosine_decay_schedule(
            0.0, learning_rate, steps // 20, steps + 1, learning_rate / 100
        )
    )
    if not is_full_batch:
        optimizer = optax.apply_if_finite(
            optax.chain(optax.clip_by_global_norm(10.0), optimizer), steps
        )
    # L-BFGS needs a deterministic objective, so it uses fixed windows that cover the data.
    full_batch_starts = problem.training_starts[
        :: max(
            1,
            min(
                len(problem.training_starts) // (2 * batch_size),
                problem.window_length - problem.spec.window_length,
            ),
        )
    ]

    def take_step(carry: Any, starts: jax.Array) -> Any:
        def compute_objective(trained: Any) -> jax.Array:
            return jnp.nan_to_num(
                problem.compute_loss(
                    eqx.combine(trained, static), full_batch_starts if is_full_batch else starts
                ),
                nan=jnp.inf,
                posinf=jnp.inf,
            )

        weights, state = carry
        if is_full_batch:
            value, gradient = optax.value_and_grad_from_state(compute_objective)(
                weights, state=state
            )
            updates, state = optimizer.update(
                gradient, state, weights, value=value, grad=gradient, value_fn=compute_objective
            )
        else:
            value, gradient = jax.value_and_grad(compute_objective)(weights)
            updates, state = optimizer.update(gradient, state, weights)
        return (optax.apply_updates(weights, updates), state), value

    run_steps = jax.jit(lambda carry, starts: jax.lax.scan(take_step, carry, starts))
    carry = (weights, optimizer.init(weights))
    chunk_size = min(steps, _VALIDATION_INTERVAL)
    # Some optimizer states are weakly typed at first, which would compile the loop twice.
    carry = jax.tree.map(lambda array: jnp.asarray(array, jnp.result_type(array)), carry)
    for _ in range(math.ceil(steps / chunk_size)):
        carry, values = run_steps(
            carry, rng.choice(problem.training_starts, (chunk_size, batch_size))
        )
        yield eqx.combine(carry[0], static), float(values.mean())


def train(
    model: StateSpace | Network,
    frame: Any,
    *,
    optimizer: str | Sequence[str] = ("adam", "lbfgs"),
    steps: int | Sequence[int] = 3000,
    learning_rate: float = 3e-3,
    horizon: int | None = None,
    batch: int = 64,
    weight_decay: float = 1.0,
    validation: float = 0.2,
    patience: int = 1000,
    finish: bool = True,
    seed: Seed = None,
    progress: bool = True,
) -> Network:
    """Train a model on one or more experiments, and return the best by validation error.

    The loss is the log of the mean squared error of simulations, each from the encoder's state.

    Parameters
    ----------
    model : StateSpace, or a Network to continue training
    frame : DataFrame indexed by time, or a list of them
        Outputs may be NaN. Each input holds until the next row.
    optimizer : {"adam", "sgd", "rmsprop", "lbfgs"}, or several to run in turn
        SGD has momentum. All but L-BFGS take random batches, at a rate that rises and then decays.
    steps : int, or one for each optimizer
    learning_rate : float
    horizon : int, optional
        Steps in each simulation: by default 100, 25 for measured states, or 3 for noisy ones.
    batch : int
        Simulations in each step.
    weight_decay : float
        The weight of the networks' squared parameters, per row of data.
    validation : float
        The fraction held out: whole experiments if there are five or more, else the end of each.
    patience : int
        An optimizer stops after this many steps without a better validation error.
    finish : bool
        Whether to end with the first optimizer again, for half its steps, on all the data.
    seed : int, optional
    progress : bool
    """
    optimizer_names = [optimizer] if isinstance(optimizer, str) else list(optimizer)
    validate_choice(optimizer_names, _OPTIMIZERS, "There is no optimizer")
    step_counts = [
        validate_integer(count, "steps") for count in np.broadcast_to(steps, len(optimizer_names))
    ]
    if not 0 <= validation < 1:
        raise ValueError(
            f"validation must be a fraction of the data in [0, 1), not {validation!r}."
        )
    spec = model if isinstance(model, StateSpace) else model.spec
    rng = create_generator(seed, "train")
    tables = [
        read_frame(spec, experiment_frame)
        for experiment_frame in (frame if isinstance(frame, list | tuple) else [frame])
    ]
    scaling = Scaling.from_tables(spec, tables) if isinstance(model, StateSpace) else model._scaling
    experiments = [scaling.standardize_table(table) for table in tables]
    with jax.enable_x64(False):
        problem = _TrainingProblem(
            spec,
            experiments,
            horizon and validate_integer(horizon, "horizon"),
            validation,
            weight_decay,
        )
        if isinstance(model, StateSpace):
            substeps = int(
                np.clip(
                    np.ceil(max(experiment.time_step.max() for experiment in experiments) / 2), 1, 8
                )
            )
            best_model, state_scaling = initialize_module(
                build_module(spec, scaling.discrete, substeps, normalize_seed(rng) % 2**31),
                spec,
                scaling,
                tables,
            )
            history = []
        else:
            best_model = model._build_module(jnp.float32)
            state_scaling = model._state_scaling
            history = model._history.tolist()
        batch = validate_integer(batch, "batch")
        stages = [
            (problem, name, count, learning_rate)
            for name, count in zip(optimizer_names, step_counts, strict=True)
        ]
        if validation and finish:
            # Model selection is done, so fine-tune on the validation rows too.
            full_problem = _TrainingProblem(spec, experiments, horizon, 0.0, weight_decay)
            stages.append(
                (full_problem, optimizer_names[0], -(-step_counts[0] // 2), learning_rate / 2)
            )
        with create_progress_bar(
            sum(stage[2] for stage in stages), "Training", enabled=progress
        ) as bar:
            for stage, name, count, rate in stages:
                compute_validation_error = eqx.filter_jit(
                    lambda model, stage=stage: stage.compute_mse(
                        model, stage.validation_starts, stage.validation_length
                    )
                )
                best_error = np.nan_to_num(
                    float(compute_validation_error(best_model)), nan=np.inf, posinf=np.inf
                )
                step_count = best_step = history[-1][0] if history else 0
                for current_model, loss in _run_optimizer(
                    stage, best_model, name, count, rate, batch, rng
                ):
                    step_count = step_count + min(count, _VALIDATION_INTERVAL)
                    error = float(compute_validation_error(current_model))
                    history.append(
                        [
                            step_count,
                            math.exp(min(loss, 700)),
                            error if stage is problem else math.nan,
                        ]
                    )
                    bar.update(min(count, _VALIDATION_INTERVAL))
                    if error < best_error:
                        best_model = current_model
                        best_error = error
                        best_step = step_count
                    if not math.isfinite(loss) or step_count - best_step >= patience:
                        break
    if not math.isfinite(best_error):
        raise ValueError(
            "Every simulation diverged. Try a shorter horizon, or a lower learning_rate."
        )
    return Network(
        spec,
        scaling,
        state_scaling,
        best_model.substeps,
        get_weights(best_model),
        np.array(history),
    ).calibrate_noise(tables)
