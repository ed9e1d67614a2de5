"""Neural models on two system identification benchmarks: free-run test error after 50 samples."""

from common import main, read_dataset, time_call  # isort: skip

import numpy as np
import pandas as pd

from composable_ssm import neural

SPEC = neural.StateSpace(states=4, inputs=["u"], outputs=["y"])


def compute_rmse(net, frame):
    return float(
        np.sqrt(((net.simulate(frame, warmup=50)["y"] - frame["y"]).iloc[50:] ** 2).mean())
    )


def benchmark_tanks(data):
    train, test = (read_dataset(data, f"cascaded_tanks_{part}") for part in ("train", "test"))
    errors = []
    for seed in range(5):
        seconds, net = time_call(lambda: neural.train(SPEC, train, seed=seed, progress=False))
        errors.append(compute_rmse(net, test))
        print(f"seed {seed}: {errors[-1]:.3f} V in {seconds:.0f} s")
    print(f"median {np.median(errors):.3f} V")


def benchmark_silverbox(data):
    def read_regular_frame(*names):
        frame = pd.concat([read_dataset(data, f"silverbox_{name}") for name in names])
        return frame.set_axis(np.arange(len(frame)) / 610.35)

    seconds, net = time_call(
        lambda: neural.train(
            SPEC, read_regular_frame("train_part1", "train_part2"), seed=0, progress=False
        )
    )
    arrow = read_regular_frame("test_arrow")
    print(
        f"{seconds:.0f} s: arrow without extrapolation "
        f"{1e3 * compute_rmse(net, arrow.iloc[:32000]):.2f} mV, whole arrow "
        f"{1e3 * compute_rmse(net, arrow):.2f} mV"
    )


if __name__ == "__main__":
    main(benchmark_tanks, benchmark_silverbox)
