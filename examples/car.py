"""Track a small car from noisy positions, and steer it to a target."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import composable_ssm as cs


def compute_drift(x, u):
    heading = x[2]
    speed = x[3]
    return np.array([speed * np.cos(heading), speed * np.sin(heading), speed * u[0], u[1]])


def get_position(x):
    return x[:2]


car = cs.SDE(
    compute_drift,
    diffusion=[0.0, 0.0, 0.03, 0.03],
    output=get_position,
    initial_mean=[0.0, 0.0, 0.0, 1.0],
    initial_cov=0.01,
    max_step=0.05,
    family=cs.Gaussian(sd=0.3),
)
times = np.arange(60) / 4
controls = pd.DataFrame({"steering": 0.3 * np.sin(times / 2), "throttle": 0.0}, times)
observed = cs.simulate(car, times, X=controls, seed=0)["y"].set_axis(["east", "north"], axis=1)

fit = cs.fit(car, observed, X=controls)
track = fit.predict(times, X=controls).xs("mean", axis=1, level=1)
plan = cs.control(
    fit,
    target=[4.0, 12.0, np.nan, 0.0],  # there, at rest, facing any way
    times=times[-1] + np.arange(20) / 2,
    on="state",
    cost=0.0,
    final_cost=100.0,
    input_cost=1.0,
    bounds=(-0.6, 0.6),
)
print(plan.inputs.join(plan.outputs).round(2))

_, ax = plt.subplots(layout="constrained")
ax.plot(observed["east"], observed["north"], "k.", label="observed")
ax.plot(track["east"], track["north"], label="tracked")
ax.plot(plan.outputs["east"], plan.outputs["north"], "--", label="planned")
ax.plot(4, 12, "*", markersize=14, label="target")
ax.set(aspect="equal", xlabel="east", ylabel="north")
ax.legend()
ax.figure.savefig("car.png", dpi=150)
print("\nSaved car.png")
