"""The Equinox modules. All values are standardized, and time is in nominal time steps."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from .data import Experiment
from .spec import CUSTOM_MODULE, NETWORK_FIELDS, StateSpace

_SOLVER = diffrax.Bosh3(scan_kind="bounded")


class ResidualMap(eqx.Module):
    """An affine map plus ``gain`` times a network."""

    weight: jax.Array
    bias: jax.Array
    gain: jax.Array
    network: Any
    is_affine_frozen: bool = eqx.field(static=True)

    def __call__(self, values: jax.Array) -> jax.Array:
        affine = self.weight, self.bias
        weight, bias = jax.lax.stop_gradient(affine) if self.is_affine_frozen else affine
        linear = weight @ values + bias
        return (
            linear
            if self.network is None
            else linear + jax.lax.stop_gradient(self.gain) * self.network(values)
        )


class StateSpaceModule(eqx.Module):
    """The state dynamics, the output map and the encoder."""

    dynamics: ResidualMap
    output: ResidualMap
    encoder: ResidualMap
    discrete: bool = eqx.field(static=True)
    time_varying: bool = eqx.field(static=True)
    substeps: int = eqx.field(static=True)

    def _concatenate_inputs(self, x: jax.Array, u: jax.Array, time: jax.Array) -> jax.Array:
        return jnp.concatenate([x, u, jnp.atleast_1d(time)[: self.time_varying]])

    def compute_state_change(self, x: jax.Array, u: jax.Array, time: jax.Array) -> jax.Array:
        """Return the drift, or the change over one step."""
        return self.dynamics(self._concatenate_inputs(x, u, time))

    def compute_outputs(self, x: jax.Array, u: jax.Array, time: jax.Array) -> jax.Array:
        """Return the outputs."""
        return self.output(self._concatenate_inputs(x, u, time))

    def encode_window(self, window: Experiment) -> jax.Array:
        """Return the state at a window's last row."""
        return self.encoder(flatten_window(window, self.discrete))

    def advance_state(
        self, x: jax.Array, u: jax.Array, time: jax.Array, time_step: jax.Array
    ) -> jax.Array:
        """Return the state after ``time_step``, holding ``u`` and ``time`` constant."""
        if self.discrete:
            return x + self.compute_state_change(x, u, time)
        term = diffrax.ODETerm(lambda _, state, __: self.compute_state_change(state, u, time))
        substep_length = time_step / self.substeps

        def run_substep(carry: Any, _: Any) -> Any:
            state, _, _, solver_state, _ = _SOLVER.step(
                term, 0 * substep_length, substep_length, carry[0], None, carry[1], False
            )
            return (state, solver_state), None

        # First-same-as-last: the solver state holds the derivative at the start of the step, which
        # saves one evaluation per step.
        initial_carry = x, (jnp.array(False), self.compute_state_change(x, u, time))
        return jax.lax.scan(run_substep, initial_carry, length=self.substeps)[0][0]

    def simulate_window(self, rows: Experiment, window: int) -> tuple[jax.Array, jax.Array]:
        """Encode the first ``window`` rows; return states and outputs from the last of those on."""

        def advance_row(x: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
            return self.advance_state(x, *row), x

        simulated_rows = rows.take_rows(slice(window - 1, None))
        states = jax.lax.scan(
            advance_row,
            self.encode_window(rows.take_rows(slice(window))),
            (simulated_rows.u, simulated_rows.time, simulated_rows.time_step),
        )[1]
        return states, jax.vmap(self.compute_outputs)(states, simulated_rows.u, simulated_rows.time)


def flatten_window(window: Experiment, discrete: bool) -> Any:
    """Flatten ``window`` for the encoder, omitting the time step that follows its last row."""
    time_steps = (
        jnp.zeros_like(window.time_step)
        if discrete
        else jnp.append(jnp.tanh(window.time_step[:-1] - 1), 0.0)
    )
    return jnp.column_stack([window.y, window.u, time_steps]).ravel()


def build_module(spec: StateSpace, discrete: bool, substeps: int, seed: int) -> StateSpaceModule:
    """Return a module with zero affine maps, whose default networks initially output zero."""
    input_size = spec.state_count + len(spec.inputs) + spec.time_varying
    shapes = (
        (spec.state_count, input_size),
        (len(spec.outputs), input_size),
        (spec.state_count, spec.window_length * (len(spec.outputs) + len(spec.inputs) + 1)),
    )
    maps = []
    for name, shape, key in zip(
        NETWORK_FIELDS, shapes, jax.random.split(jax.random.key(seed), 3), strict=True
    ):
        network = getattr(spec, name)
        is_identity = spec.has_measured_states and name != "state_network"
        if network is None and not is_identity:
            network = eqx.nn.MLP(
                shape[1], shape[0], spec.hidden[0], len(spec.hidden), jax.nn.silu, key=key
            )
            last_layer = network.layers[-1]
            network = eqx.tree_at(
                lambda layers: layers.layers[-1], network, jax.tree.map(jnp.zeros_like, last_layer)
            )
        elif isinstance(network, str) and network == CUSTOM_MODULE:
            raise ValueError(
                f"The {name} was your own module. Load the file with neural.load(path, like=its "
                "StateSpace)."
            )
        elif network is not None:
            _validate_network_shape(name, network, shape)
        is_affine_frozen = is_identity or (spec.known is not None and name != "encoder")
        maps.append(
            ResidualMap(
                jnp.zeros(shape), jnp.zeros(shape[0]), jnp.ones(()), network, is_affine_frozen
            )
        )
    return StateSpaceModule(maps[0], maps[1], maps[2], discrete, spec.time_varying, substeps)


def _validate_network_shape(name: str, network: Any, shape: tuple[int, int]) -> None:
    try:
        is_valid = jnp.shape(network(jnp.zeros(shape[1]))) == shape[:1]
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"{name} must map a vector of {shape[1]} numbers to one of {shape[0]}.")
