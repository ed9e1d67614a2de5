import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, signal

import composable_ssm as cs
from composable_ssm import neural

A = np.array([[0.85, 0.3], [-0.3, 0.85]])
B = np.array([[0.0], [1.0]])
C = np.array([[1.0, 0.5]])
FAST_TRAINING_OPTIONS = {
    "optimizer": "adam",
    "steps": 200,
    "horizon": 15,
    "batch": 16,
    "seed": 0,
    "progress": False,
    "finish": False,
}


def simulate_linear_system(seed, rows=400):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=rows)
    y = signal.dlsim((A, B, C, 0.0, 1), u)[1][:, 0] + 0.02 * rng.normal(size=rows)
    return pd.DataFrame(
        {"u": 5 + 100 * u, "y": 1e3 + 1e-2 * y}, pd.date_range("2020-01-01", periods=rows, freq="h")
    )


def compute_relative_error(net, frame, warmup=20):
    expected = frame[list(net.spec.outputs)]
    return float(
        ((net.simulate(frame, warmup) - expected).iloc[warmup:] ** 2 / expected.var()).mean(
            axis=None
        )
        ** 0.5
    )


SPEC = neural.StateSpace(2, "u", "y", hidden=(8,), window=6)


@pytest.fixture(scope="module")
def net():
    incomplete = simulate_linear_system(1)
    incomplete.loc[incomplete.index[::17], "y"] = np.nan
    return neural.train(SPEC, [simulate_linear_system(0), incomplete], **FAST_TRAINING_OPTIONS)


def test_a_linear_system_is_recovered(net):
    actual = net.linearize([0.0, 0.0], [5.0])
    assert_allclose(
        np.sort_complex(np.linalg.eigvals(actual.transition)),
        np.sort_complex(np.linalg.eigvals(A)),
        atol=0.01,
    )
    assert compute_relative_error(net, simulate_linear_system(2)) < 0.05
    assert not jax.config.jax_enable_x64


def test_simulation_reads_only_the_warm_up(net):
    frame = simulate_linear_system(2)
    masked = frame.assign(y=frame["y"].where(np.arange(400) < 50))
    assert net.simulate(frame, warmup=50).equals(net.simulate(masked, warmup=50))
    x = net.encode(frame).iloc[49].to_numpy()
    next_state, _ = net.evaluate(x, frame["u"].iloc[49])
    assert_allclose(
        net.decode([next_state], frame.iloc[[50]])["y"],
        net.simulate(frame, 50)["y"].iloc[50],
        1e-12,
    )


def test_the_leaf_adds_filters_and_forecasts(net, tmp_path):
    frame = simulate_linear_system(2, 150)
    y = frame["y"] + 0.02 * np.cos(2 * np.pi * frame.index.hour / 24)
    model = net.as_leaf() + cs.Seasonal("1D", 1, cs.Constant(0.0, 0.05))
    for method in (cs.Extended(), cs.Particle(500)):
        fit = cs.fit(model, y[:120], method=method, X=frame)
        actual = fit.forecast(30, X=frame)
        assert ((actual["mean"] - y[120:]) ** 2).mean() ** 0.5 < 0.15 * y.std()
        assert y[120:].between(actual["lower"], actual["upper"]).mean() > 0.8
    fit.save(tmp_path / "fit")
    assert cs.load(tmp_path / "fit").forecast(30, X=frame).equals(actual)


def test_loaded_network_simulates_and_resumes_training_identically(net, tmp_path):
    net.save(tmp_path / "net")
    loaded = neural.load(tmp_path / "net")
    frame = simulate_linear_system(2)
    assert loaded.simulate(frame).equals(net.simulate(frame))
    resumed, resumed_from_file = (
        neural.train(start_network, frame, **FAST_TRAINING_OPTIONS | {"steps": 50})
        for start_network in (net, loaded)
    )
    assert resumed.simulate(frame).equals(resumed_from_file.simulate(frame))
    assert list(resumed.history.index) == [50, 100, 150, 200, 250]
    assert len(resumed.plot_loss().lines) == 2


def simulate_pendulum(seed):
    rng = np.random.default_rng(seed)
    t = np.cumsum(rng.uniform(0.05, 0.3, 60))
    start = [2.8 * np.cos(seed), 0]
    path = integrate.solve_ivp(
        lambda _, x: [x[1], -4 * np.sin(x[0]) - 0.2 * x[1]], t[[0, -1]], start, t_eval=t, rtol=1e-9
    )
    return pd.DataFrame(path.y.T, t, ["angle", "speed"])


@pytest.mark.parametrize(
    "known",
    [
        None,
        cs.LinearSDE(
            [[0, 1], [-4, -0.2]], output=np.eye(2), noise=[0.01, 1.0], family=cs.Gaussian(0.01)
        ),
    ],
)
def test_a_pendulum_is_learned_from_uneven_samples(known):
    spec = neural.StateSpace(["angle", "speed"], hidden=(16,), known=known)
    net = neural.train(
        spec,
        [simulate_pendulum(seed) for seed in range(10)],
        **FAST_TRAINING_OPTIONS
        | {"optimizer": ("adam", "lbfgs"), "steps": 300, "horizon": 5, "learning_rate": 0.02},
    )
    assert_allclose(net.evaluate([1.8, 0.5])[0], [0.5, -4 * np.sin(1.8) - 0.1], atol=0.15)
    assert_allclose(net.linearize([0, 0]).drift, [[0, 1], [-4, -0.2]], atol=0.3)
    assert compute_relative_error(net, simulate_pendulum(20).iloc[:25], 1) < 0.15
    if known:
        sizes = net._state_scaling[1]
        assert_allclose(
            sizes[:, None]
            * np.asarray(net._model.dynamics.weight)
            / sizes
            / net._scaling.time_step,
            [[0, 1], [-4, -0.2]],
            atol=1e-5,
        )


def simulate_channels(seed, process_sd, nuisance_sd, rows=600):
    """Return 50 channels driven by three states and three white-noise nuisance sources."""
    rng = np.random.default_rng(seed)
    loading_rng = np.random.default_rng(0)
    transition = np.array([[0.9, 0.3, 0], [-0.3, 0.9, 0], [0, 0.2, 0.8]])
    u = rng.normal(size=rows)
    x = np.zeros((rows, 3))
    for row in range(1, rows):
        x[row] = (
            transition @ x[row - 1]
            + (process_sd == 0) * u[row - 1] * np.array([0.3, 0, 0.4])
            + process_sd * rng.normal(size=3)
        )
    y = np.tanh(x @ loading_rng.normal(0, 0.4, (3, 50))) + nuisance_sd * rng.normal(
        size=(rows, 3)
    ) @ loading_rng.normal(size=(3, 50))
    return pd.DataFrame(y + 0.01 * rng.normal(size=y.shape)).assign(u=u)


def test_fifty_channels_reduce_to_three_states():
    net = neural.train(
        neural.StateSpace(3, "u", list(range(50)), hidden=(24,)),
        simulate_channels(1, 0, 0),
        **FAST_TRAINING_OPTIONS | {"steps": 1000, "learning_rate": 0.01, "finish": True},
    )
    assert net.encode(simulate_channels(2, 0, 0)).shape == (600, 3)
    assert compute_relative_error(net, simulate_channels(2, 0, 0)) < 0.12


def test_joint_factors_predict_better_than_pca_factors():
    train, test = (simulate_channels(seed, 0.3, 0.5, 1000).drop(columns="u") for seed in (1, 2))
    net = neural.train(
        neural.StateSpace(3, outputs=list(range(50)), noisy=True, hidden=(16,)),
        train,
        **FAST_TRAINING_OPTIONS | {"horizon": None, "steps": 400},
    )
    joint = net.decode(net.evaluate(net.encode(test))[0]).to_numpy()[:-1]
    axes = np.linalg.svd(train, full_matrices=False)[2][:3].T
    factors = train.to_numpy() @ axes
    separate = test.to_numpy()[:-1] @ axes @ np.linalg.lstsq(factors[:-1], factors[1:])[0] @ axes.T
    errors = [((prediction - test.to_numpy()[1:]) ** 2).mean() for prediction in (joint, separate)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", "lbfgs"])
def test_each_optimizer_learns_a_time_trend_with_a_custom_module(optimizer, tmp_path):
    frame = simulate_linear_system(0).assign(y=lambda table: table["y"] + np.linspace(0, 0.1, 400))
    layer = eqx.nn.Linear(4, 1, key=jax.random.key(0))
    spec = SPEC._replace(time_varying=True, output_network=layer)
    net = neural.train(
        spec,
        frame,
        **FAST_TRAINING_OPTIONS | {"optimizer": optimizer, "steps": 500, "validation": 0.0},
    )
    assert net.history["validation"].min() < 0.02
    net.save(tmp_path / "net")
    assert neural.load(tmp_path / "net", like=spec).simulate(frame).equals(net.simulate(frame))
    with pytest.raises(ValueError, match="like="):
        neural.load(tmp_path / "net").simulate(frame)


def test_divergence_gives_the_best_finite_model(net):
    diverged = neural.train(
        net,
        simulate_linear_system(2),
        **FAST_TRAINING_OPTIONS | {"optimizer": "sgd", "learning_rate": 1e9, "steps": 50},
    )
    assert diverged.simulate(simulate_linear_system(2)).equals(
        net.simulate(simulate_linear_system(2))
    )


def test_invalid_frames_raise_specific_errors(net):
    frame = simulate_linear_system(2)
    with pytest.raises(ValueError, match="no column 'u'"):
        net.simulate(frame[["y"]])
    with pytest.raises(ValueError, match="model's time step is"):
        net.simulate(frame.drop(frame.index[70]))
    with pytest.raises(ValueError, match="'u' is missing in row 3"):
        neural.train(SPEC, frame.assign(u=frame["u"].mask(frame.index.hour == 3)))
    with pytest.raises(ValueError, match="Training needs"):
        neural.train(SPEC, frame[:7])


def test_missing_extra_error_gives_the_install_command():
    code = "import sys; sys.modules['jax'] = None; from composable_ssm import neural"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert 'pip install "composable_ssm[neural]"' in process.stderr
