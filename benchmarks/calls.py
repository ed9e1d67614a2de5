"""Every public call: time, growth and peak memory; streams; and each engine's first use."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from itertools import count, product
from pathlib import Path

from common import measure_min_seconds, main, time_call  # isort: skip

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import composable_ssm as cs
from composable_ssm.inference.bound_model import BoundModel
from composable_ssm.inference.kalman import kalman

SAVE_PATH = Path(tempfile.gettempdir()) / "benchmark.cssm"


def make_case(rows, harmonics=4, family=None, even=False, zoned=False):
    hours = np.arange(rows) if even else np.cumsum(np.random.default_rng(0).exponential(size=rows))
    times = (
        pd.Timestamp("1990-01-01", tz="Europe/London")
        + pd.to_timedelta(hours * 3600, "s").round("s")
        if zoned
        else hours
    )
    timescale, period, seasonal_timescale = ("5h", "1D", "200h") if zoned else (5.0, 24.0, 200.0)
    model = cs.OU(0.5, timescale, 2.0, family=family or cs.Gaussian(0.3))
    if harmonics:
        model += cs.Seasonal(period, harmonics, cs.OU(0.2, seasonal_timescale))
    return model, cs.simulate(model, times, seed=0)["y"]


def unbind_parameters(model):
    return model({name: None for name in model.parameters if name != "ou.mean"})


def make_calls(model, y):
    fit = cs.fit(model, y)
    query_times = y.index[:: max(1, len(y) // 100)]
    is_small = len(y) <= 10**5
    calls_by_name = {
        "simulate": lambda: cs.simulate(model, y.index, seed=0),
        "loglik": lambda: cs.loglik(model, y),
        "fit": lambda: cs.fit(unbind_parameters(model), y),
        "condition and forecast": lambda: cs.fit(model, y).forecast(24),
        "forecast": lambda: fit.forecast(24),
        "predict 100": lambda: fit.predict(query_times),
        "fill": fit.fill,
        "components": fit.components,
        "states": fit.states,
        "summary": lambda: cs.fit(model, y).summary(),
        "save and load": lambda: (fit.save(SAVE_PATH), cs.load(SAVE_PATH)),
        "plot": lambda: plt.close(fit.plot().figure),
        "backtest": lambda: cs.backtest(model, y, 10),
    }
    if is_small or model.family.is_kalman_exact:
        calls_by_name |= {
            "filter": lambda: cs.filter(model, y).predictions,
            "interpolate": fit.interpolate,
            "residuals": fit.residuals,
            "anomalies": fit.anomalies,
            "stream": fit.stream,
        }
    if is_small:
        calls_by_name |= {
            "100 paths": lambda: fit.paths(query_times, 100),
            "guided loglik": lambda: cs.loglik(model, y, cs.Particle(32)),
            "bootstrap loglik": lambda: cs.loglik(model, y, cs.Particle(500, "bootstrap")),
            "particle filter": lambda: cs.filter(model, y, cs.Particle(200)),
            "suggest": lambda: cs.suggest(y),
        }
    if len(y) <= 100:
        calls_by_name["sample"] = lambda: cs.sample(
            unbind_parameters(model), y, seed=0, progress=False
        )
    return calls_by_name


def make_panel_calls(rows):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(50, rows // 50)).cumsum(axis=0))
    panel = cs.Panel(wide)
    model = cs.Brownian() + cs.Shared(cs.OU())
    fit = cs.fit(model, panel, progress=False)
    return {
        "Panel": lambda: cs.Panel(wide),
        "fit, unpooled": lambda: cs.fit(model.left, panel, pool="none", progress=False),
        "fit, pooled": lambda: cs.fit(model.left, panel, progress=False),
        "fit, shared": lambda: cs.fit(model, panel, progress=False),
        "forecast": lambda: fit.forecast(12),
        "total": lambda: fit.forecast(12, by=[]),
        "summary": fit.summary,
        "save and load": lambda: (fit.save(SAVE_PATH), cs.load(SAVE_PATH)),
    }


def measure_call(call, warm):
    """Milliseconds, and peak MiB. Small inputs go first, so large ones find everything compiled."""
    seconds = measure_min_seconds(call, 0.02) if warm else time_call(call)[0]
    if seconds > 3:
        return seconds * 1e3, np.nan
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return seconds * 1e3, peak


def print_measurements(make, sizes):
    results = {
        rows: {name: measure_call(call, rows == sizes[0]) for name, call in make(rows).items()}
        for rows in sizes
    }
    frames = {
        f"{rows:,} rows": pd.DataFrame(measurements, ["ms", "MiB"]).T
        for rows, measurements in results.items()
    }
    print(pd.concat(frames, axis=1).to_string(float_format="{:.1f}".format, na_rep=""))


def benchmark_gaussian():
    print_measurements(lambda rows: make_calls(*make_case(rows)), (100, 10_000, 1_000_000))


def benchmark_counts():
    print_measurements(
        lambda rows: make_calls(*make_case(rows, family=cs.Poisson())), (100, 10_000)
    )


def benchmark_panel():
    print_measurements(make_panel_calls, (100, 10_000))


def benchmark_kernel():
    """Time `loglik` relative to its compiled kernel alone, on 10,000 rows."""
    for harmonics in (0, 4, 30):
        ratios = []
        for even, zoned in product((True, False), (False, True)):
            model, y = make_case(10_000, harmonics, even=even, zoned=zoned)
            rows, values = cs.fit(model, y).core.data.observed
            kernel_arguments = (
                BoundModel.from_model(model).build_system(rows),
                values[None],
                np.full((1, len(y)), 0.09),
            )
            total_seconds = measure_min_seconds(lambda: cs.loglik(model, y), 0.05)
            kernel_seconds = measure_min_seconds(lambda: kalman.run_filter(*kernel_arguments), 0.05)
            ratios.append(
                f"{'even' if even else 'uneven'}{', zoned' * zoned} {total_seconds * 1e3:.2f} ms, "
                f"{total_seconds / kernel_seconds:.1f}x"
            )
        print(f"{1 + 2 * harmonics:>2} states: " + "; ".join(ratios))


def benchmark_periods():
    """Time twelve monthly sums of hourly data, relative to summing as many complete paths."""
    y = cs.datasets.temperature()
    fit = cs.fit(cs.suggest(y), y)
    seconds = measure_min_seconds(lambda: fit.forecast(12, "MS", aggregate="sum"))
    tracemalloc.start()
    start = fit.forecast(12, "MS", aggregate="sum").index[0]
    peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    hours = pd.date_range(start, periods=365 * 24, freq="h")
    path_seconds = time_call(lambda: fit.paths(hours, 10**7 // len(hours)).resample("MS").sum())[0]
    print(f"{seconds:.2f} s, {peak_mib:.0f} MiB; {seconds / path_seconds:.2f} of complete paths")


def benchmark_stream():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    model, y = make_case(500, even=True, zoned=True)
    model += cs.Brownian(0.1, 0.0, 0.0, 1.0)
    peer = UnobservedComponents(
        y.to_numpy(), "llevel", freq_seasonal=[{"period": 24, "harmonics": 4}], autoregressive=1
    )
    result = peer.filter(peer.start_params)
    peer_seconds = measure_min_seconds(lambda: result.extend(np.ones(1)))
    for name, time_steps in {
        "even": np.ones(5000),
        "uneven": np.random.default_rng(0).exponential(size=5000),
    }.items():
        live_stream = cs.fit(model, y).stream()
        times = list(y.index[-1] + pd.to_timedelta(time_steps.cumsum(), "h"))
        live_stream.update(times[0], 2.0)
        elapsed = time_call(lambda: [live_stream.update(time, 2.0) for time in times])[0] / len(
            times
        )
        print(
            f"10 states, {name} zoned times: {elapsed * 1e6:.1f} µs an update, "
            f"1/{peer_seconds / elapsed:.0f} of statsmodels' extend"
        )
    live_stream = cs.fit(*make_case(500, even=True)).stream()
    clock = count(500)
    tenths = [
        time_call(lambda: all(live_stream.update(next(clock), 2.0) for _ in range(10**5)))[0]
        for _ in range(10)
    ]
    print(f"a million updates: the first tenth {tenths[0]:.2f} s, the last {tenths[-1]:.2f} s")


def benchmark_filters():
    """Time non-Gaussian filters relative to Gaussian ones, and particle filters to `loglik`."""
    families = {"Poisson": cs.Poisson(), "Student-t": cs.StudentT(0.3, 4.0)}

    def time_filter(family, rows):
        model, y = make_case(rows, family=family)
        return measure_min_seconds(lambda: cs.filter(model, y)) / rows

    def time_update(family):
        model, y = make_case(3000, family=family)
        live_stream = cs.fit(model, y.iloc[:500]).stream()
        observations = list(y.iloc[500:].items())
        runs = observations[:1500], observations[1500:]  # the first fills the tables
        return [time_call(lambda: [live_stream.update(*pair) for pair in run])[0] for run in runs][
            1
        ] / 1000

    for name, family in families.items():
        for rows in (1000, 10_000, 100_000):
            elapsed = time_filter(family, rows)
            print(
                f"{name}, {rows} rows: {elapsed * 1e6:.1f} µs, "
                f"{elapsed / time_filter(None, rows):.0f}x"
            )
        elapsed = time_update(family)
        print(f"{name}, an update: {elapsed * 1e6:.0f} µs, {elapsed / time_update(None):.1f}x")
        model, y = make_case(3000, family=family)
        for method in (cs.Particle(32), cs.Particle(200), cs.Particle(1000)):
            elapsed, likelihood = (
                measure_min_seconds(lambda: function(model, y, method, seed=0))
                for function in (cs.filter, cs.loglik)
            )
            print(f"{name}, {method}: {elapsed / len(y) * 1e6:.0f} µs, {elapsed / likelihood:.1f}x")


def benchmark_compiling():
    """Each line runs in a new process, on top of what the lines before it compiled."""
    steps = {
        "Kalman likelihood": "cs.loglik(cs.OU(1, '1D', family=cs.Gaussian(1)), y)",
        "fit and smoother": "cs.fit(cs.OU() + cs.Seasonal('7D', 1), y).interpolate()",
        "Laplace": "cs.fit(cs.OU(family=cs.Poisson()), y, method=cs.Laplace()).forecast(1)",
        "particles": "cs.loglik(cs.OU(1, '1D', 4, family=cs.Poisson()), y, cs.Particle())",
        "unscented": "cs.fit(cs.SDE(lambda x: -x, 1.0, states=1, family=cs.Gaussian(1)), y).loglik",
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, line in steps.items():
            command = [
                sys.executable,
                "-c",
                f"import composable_ssm as cs; y = cs.datasets.delays(); {line}",
            ]
            seconds, _ = time_call(
                lambda: subprocess.run(
                    command, env=os.environ | {"NUMBA_CACHE_DIR": directory}, check=True
                )
            )
            print(f"{name}: {seconds:.1f} s")


if __name__ == "__main__":
    main(
        benchmark_gaussian,
        benchmark_counts,
        benchmark_panel,
        benchmark_kernel,
        benchmark_periods,
        benchmark_stream,
        benchmark_filters,
        benchmark_compiling,
    )
