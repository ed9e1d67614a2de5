"""Timing and data helpers. Import this first: it limits numerical libraries to one thread."""

import os

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

import argparse  # noqa: E402
import inspect  # noqa: E402
import time  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402


def measure_min_seconds(call, budget_seconds=0.3):
    """Return the minimum time of repeated calls, in seconds, after one warm-up call."""
    call()
    durations = []
    while len(durations) < 3 or sum(durations) < budget_seconds:
        durations.append(time_call(call)[0])
    return min(durations)


def time_call(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def compute_decile_coverage(errors):
    """Return the coverage of the 80% interval, from (rows, 9) observations minus their deciles.

    A count that equals some deciles is spread uniformly over the bins that they bound.
    """
    bins = np.arange(10)
    is_possible_bin = ((errors > 0).sum(1)[:, None] <= bins) & (
        bins <= (errors >= 0).sum(1)[:, None]
    )
    return float(np.mean(is_possible_bin[:, 1:-1].sum(axis=1) / is_possible_bin.sum(axis=1)))


def read_dataset(directory, name):
    frame = pd.read_csv(Path(directory) / f"{name}.csv")
    if frame["time"].dtype.kind not in "if":
        frame["time"] = pd.to_datetime(frame["time"], format="ISO8601")
    return frame.set_index("time")


def main(*benchmarks):
    """Run the named benchmarks, or all. Those with a `data` parameter get the data directory."""
    benchmarks_by_name = {
        benchmark.__name__.removeprefix("benchmark_"): benchmark for benchmark in benchmarks
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(benchmarks_by_name)}")
    parser.add_argument("--data", help="the directory of CSV files listed in docs/benchmarks.md")
    arguments = parser.parse_args()
    for name in arguments.parts or benchmarks_by_name:
        needs_data = "data" in inspect.signature(benchmarks_by_name[name]).parameters
        print(f"\n== {name}" + " (skipped: needs --data)" * (needs_data and not arguments.data))
        if arguments.data or not needs_data:
            benchmarks_by_name[name](*[arguments.data] * needs_data)
