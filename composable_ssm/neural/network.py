"""The trained neural state space model: simulation, encoding, linearization and loading."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from .._limits import validate_integer
from .._types import Array
from ..io.codec import register_schema
from ..io.load import load as load_file
from ..model.components.linear_systems import LinearRecurrence, LinearSDE
from ..model.distributions import compute_square_root
from ..model.durations import Days
from ..model.families.gaussian import Gaussian
from ..model.registry import Saveable
from ..results import plots
from .data import RawExperiment, Scaling, read_frame
from .leaf import Neural
from .modules import StateSpaceModule, build_module
from .spec import StateSpace

_simulate_window_jit = eqx.filter_jit(StateSpaceModule.simulate_window)


def get_weights(model: StateSpaceModule) -> list[Array]:
    """Return the floating-point arrays of ``model``, in pytree order."""
    return [np.asarray(array) for array in jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))]


@dataclass(eq=False, repr=False)
class Network(Saveable):
    """The result of `train`. Its methods take and return values in the data's units.

    Attributes
    ----------
    spec : StateSpace
    noise : array
        A square root of the process noise covariance, per step or per unit of time.
    error : array
        The sd of each output's one-step prediction error.
    """

    spec: StateSpace
    _scaling: Scaling
    _state_scaling: tuple[Array, Array]  # (offset, scale) of each state
    _substeps: int
    _weights: list[Array]
    _history: Array
    noise: Any = None
    error: Any = None
    _state_moments: Any = None  # the mean and covariance of the states in the training data

    def _build_module(self, dtype: Any) -> StateSpaceModule:
        with jax.enable_x64(False):
            weights, static = eqx.partition(
                build_module(self.spec, self._scaling.discrete, self._substeps, 0),
                eqx.is_inexact_array,
            )
        if [array.shape for array in jax.tree.leaves(weights)] != [
            array.shape for array in self._weights
        ]:
            raise ValueError(
                "The weight shapes of this StateSpace differ from the saved weights. "
                "Pass the StateSpace that was trained as like=."
            )
        return eqx.combine(
            jax.tree.unflatten(
                jax.tree.structure(weights), [jnp.asarray(array, dtype) for array in self._weights]
            ),
            static,
        )

    @cached_property
    def _model(self) -> StateSpaceModule:
        with jax.enable_x64(True):
            return self._build_module(jnp.float64)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.__dict__.items()
            if name not in ("_model", "jitted_evaluate")
        }

    def __repr__(self) -> str:
        return f"<Network for {self.spec!r}>"

    def _evaluate_unscaled(self, x: Any, u: Any, t: Any) -> tuple[Any, Any]:
        """Return the drift or the next state, and the outputs, all in the data's units."""
        scaling = self._scaling
        offset, scale = self._state_scaling
        scaled = (
            (x - offset) / scale,
            (u - scaling.u[0]) / scaling.u[1],
            (t - scaling.time[0]) / scaling.time[1],
        )
        change = scale * self._model.compute_state_change(*scaled)
        dynamics = x + change if scaling.discrete else change / scaling.time_step
        output_mean, output_sd = scaling.y
        return dynamics, output_mean + output_sd * self._model.compute_outputs(*scaled)

    @cached_property
    def jitted_evaluate(self) -> Any:
        """`evaluate` for an array of states, compiled; call it with 64-bit JAX on."""
        self._model  # noqa: B018  # built now, since it must not be built while tracing
        return jax.jit(jax.vmap(self._evaluate_unscaled, (0, None, None)))

    def _validate_point(self, x: Any, u: Any) -> tuple[Array, Array]:
        x = np.atleast_1d(np.asarray(x, float))
        u = np.atleast_1d(np.asarray(() if u is None else u, float))
        if x.shape[-1] != self.spec.state_count or u.shape[-1] != len(self.spec.inputs):
            raise ValueError(
                f"x needs {self.spec.state_count} values and u {len(self.spec.inputs)}, but they "
                f"have {x.shape[-1]} and {u.shape[-1]}."
            )
        return x, u

    def evaluate(self, x: Any, u: Any = None, t: Any = 0.0) -> tuple[Array, Array]:
        """Return dx/dt (or the next state) and the outputs, at one state or at rows of them."""
        x, u = self._validate_point(x, u)
        rows = np.atleast_2d(x)
        with jax.enable_x64(True):
            self._model  # noqa: B018
            results = jax.vmap(self._evaluate_unscaled)(
                rows,
                np.broadcast_to(u, (len(rows), u.shape[-1])),
                np.broadcast_to(np.asarray(t, float), len(rows)),
            )
        dynamics, output = (
            np.asarray(array)[slice(None) if x.ndim > 1 else 0] for array in results
        )
        return dynamics, output

    def simulate(self, frame: Any, warmup: int | None = None) -> pd.DataFrame:
        """Simulate the outputs from ``frame``'s inputs, after ``warmup`` rows of observed outputs.

        The warm-up rows are returned unchanged. ``warmup`` defaults to the encoder's window length.
        """
        table = read_frame(self.spec, frame)
        rows = self.spec.window_length
        warmup = rows if warmup is None else validate_integer(warmup, "warmup")
        if warmup > len(table.y):
            raise ValueError(
                f"The frame has {len(table.y)} rows, which is fewer than warmup={warmup}."
            )
        if np.isnan(table.y[:warmup]).all():
            raise ValueError(
                "The warm-up rows have no outputs: all are NaN. Fill them, or increase warmup."
            )
        # If warmup is shorter than the encoder's window, pad by repeating the first row.
        row_indices = np.arange(warmup - rows, len(table.y)).clip(0)
        with jax.enable_x64(True):
            outputs = np.asarray(
                _simulate_window_jit(
                    self._model, self._scaling.standardize_table(table).take_rows(row_indices), rows
                )[1]
            )
        outputs_all = np.vstack(
            [table.y[:warmup], self._scaling.y[0] + self._scaling.y[1] * outputs[1:]]
        )
        return pd.DataFrame(outputs_all, table.index, list(self.spec.outputs))

    def _encode_table(self, table: RawExperiment) -> Any:
        windows = (
            np.arange(len(table.y))[:, None] + np.arange(1 - self.spec.window_length, 1)
        ).clip(0)
        with jax.enable_x64(True):
            return np.asarray(
                jax.vmap(self._model.encode_window)(
                    self._scaling.standardize_table(table).take_rows(windows)
                )
            )

    def encode(self, frame: Any) -> pd.DataFrame:
        """Return the state at each row, from the rows up to it."""
        table = read_frame(self.spec, frame)
        return pd.DataFrame(
            self._state_scaling[0] + self._state_scaling[1] * self._encode_table(table),
            table.index,
            self.spec.state_names,
        )

    def decode(self, states: Any, inputs: Any = None, t: Any = 0.0) -> pd.DataFrame:
        """Return the outputs for rows of states, and of inputs if the model has any."""
        inputs = inputs[list(self.spec.inputs)] if isinstance(inputs, pd.DataFrame) else inputs
        return pd.DataFrame(
            self.evaluate(np.atleast_2d(states), inputs, t)[1],
            states.index if isinstance(states, pd.DataFrame) else None,
            list(self.spec.outputs),
        )

    def calibrate_noise(self, tables: Sequence[RawExperiment]) -> Network:
        """Return a copy with `noise` and `error` estimated from one-step prediction residuals."""
        states = []
        state_residuals = []
        errors = []
        for table in tables:
            rows = self._scaling.standardize_table(table)
            x = self._encode_table(table)
            with jax.enable_x64(True):
                predicted_states = jax.vmap(self._model.advance_state)(
                    x[:-1], rows.u[:-1], rows.time[:-1], rows.time_step[:-1]
                )
                outputs = np.asarray(
                    jax.vmap(self._model.compute_outputs)(
                        predicted_states, rows.u[1:], rows.time[1:]
                    )
                )
            first_row = self.spec.window_length - 1
            has_positive_step = rows.time_step[first_row:-1] > 0
            states.append(x[first_row:])
            state_residuals.append(
                (x[1:] - np.asarray(predicted_states))[first_row:][has_positive_step]
                / np.sqrt(rows.time_step[first_row:-1][has_positive_step])[:, None]
            )
            errors.append(np.where(rows.is_observed[1:], outputs - rows.y[1:], np.nan)[first_row:])
        x, state_residual = (
            self._state_scaling[1] * np.concatenate(arrays) for arrays in (states, state_residuals)
        )
        noise = compute_square_root(
            state_residual.T
            @ state_residual
            / len(state_residual)
            / (1 if self._scaling.discrete else self._scaling.time_step)
        )
        error = self._scaling.y[1] * np.sqrt(np.nanmean(np.concatenate(errors) ** 2, axis=0))
        return replace(
            self,
            noise=noise,
            error=error,
            _state_moments=(self._state_scaling[0] + x.mean(axis=0), np.atleast_2d(np.cov(x.T))),
        )

    def _get_step_options(self, continuous_keyword: str | None) -> dict[str, Any]:
        duration_type = Days if self._scaling.in_days else float
        if self._scaling.discrete:
            return {"step": duration_type(self._scaling.time_step)}
        return (
            {continuous_keyword: duration_type(self._scaling.time_step / 10)}
            if continuous_keyword
            else {}
        )

    def linearize(self, x: Any, u: Any = None, t: float = 0.0) -> LinearSDE | LinearRecurrence:
        """Return the linear leaf for small deviations of x, u and y from an operating point."""
        with jax.enable_x64(True):
            self._model  # noqa: B018
            (state_matrix, input_matrix), (output, feedthrough) = jax.tree.map(
                np.asarray,
                jax.jacfwd(self._evaluate_unscaled, (0, 1))(*self._validate_point(x, u), t),
            )
        input_options = (
            {"input": input_matrix, "feedthrough": feedthrough, "inputs": self.spec.inputs}
            if self.spec.inputs
            else {}
        )
        leaf_type = LinearRecurrence if self._scaling.discrete else LinearSDE
        return leaf_type(
            state_matrix,
            noise=self.noise,
            output=output,
            initial_mean=0.0,
            initial_cov=self._state_moments[1],
            **input_options,
            **self._get_step_options(None),
        )

    def as_leaf(self, scale: Any = 1.0, **options: Any) -> Neural:
        """Return the network as a leaf, to add to others and to filter or forecast with intervals.

        ``scale`` multiplies `noise`; if None, `fit` estimates it. ``options`` are passed to the
        leaf. By default its family is ``Gaussian(error)``, and its initial mean and covariance are
        those of the training states.
        """
        sd = self.error if len(self.error) > 1 else self.error[0]
        defaults = {
            "initial_mean": self._state_moments[0],
            "initial_cov": self._state_moments[1],
            "family": Gaussian(sd),
            **self._get_step_options("max_step"),
        }
        return Neural(
            self,
            scale,
            inputs=self.spec.inputs,
            outputs=len(self.spec.outputs),
            **defaults | options,
        )

    @property
    def history(self) -> pd.DataFrame:
        """The training loss, with its weight decay, and the validation error, both scaled."""
        return pd.DataFrame(
            self._history[:, 1:],
            pd.Index(self._history[:, 0].astype(int), name="step"),
            ["training", "validation"],
        )

    def plot_loss(self, ax: Any = None) -> Any:
        """Plot `history`; return the axes."""
        ax = plots.create_subplots(1, height=3)[1][0] if ax is None else ax
        return self.history.plot(
            ax=ax, logy=True, color=[plots.BLUE, plots.ORANGE], ylabel="mean squared error"
        )


register_schema(
    "scaling",
    Scaling,
    u="u",
    y="y",
    time="time",
    gap="time_step",
    in_days="in_days",
    discrete="discrete",
)
register_schema(
    "network",
    Network,
    spec="spec",
    scaling="_scaling",
    units="_state_scaling",
    substeps="_substeps",
    weights="_weights",
    history="_history",
    noise="noise",
    error="error",
    spread="_state_moments",
)


def load(path: str | os.PathLike[str], like: StateSpace | None = None) -> Network:
    """Read a saved network. If it had modules of your own, pass its StateSpace as ``like``."""
    network = load_file(path, Network)
    return network if like is None else replace(network, spec=like)
