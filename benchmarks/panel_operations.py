"""Updates, totals and fault detection of a fitted panel, each as a ratio to the panel's fit."""

import time

from common import main  # isort: skip

import numpy as np
import pandas as pd
from scipy import signal

import composable_ssm as cs

DAY_COUNT = 366
HORIZON = 14
SERIES_MODEL = cs.Brownian() + cs.Seasonal("7D", 2)
WARM_UP_SERIES_COUNT = 4


def simulate_frame(series_count, *, counts=False):
    """Return daily series with their own levels, a weekly pattern and one common factor."""
    rng = np.random.default_rng(0)
    factor = signal.lfilter([0.1], [1, -0.8], rng.normal(size=DAY_COUNT))
    values = rng.normal(3, 0.5, series_count)
    values = values + rng.normal(0, 0.02, (DAY_COUNT, series_count)).cumsum(axis=0)
    values += np.outer(factor, rng.uniform(0.5, 1.5, series_count))
    values += 0.2 * np.sin(2 * np.pi * np.arange(DAY_COUNT) / 7)[:, None]
    values = rng.poisson(np.exp(values)) if counts else rng.normal(10 * values)
    return pd.DataFrame(values, pd.date_range("2020", periods=DAY_COUNT))


def measure_cpu_seconds(call):
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def _measure_nightly_update(series_count):
    frame = simulate_frame(series_count)
    model = SERIES_MODEL + cs.Shared(cs.OU())
    fit_seconds, fit = measure_cpu_seconds(
        lambda: cs.fit(model, cs.Panel(frame[:-1]), progress=False)
    )
    update_seconds, updated = measure_cpu_seconds(lambda: fit.update(cs.Panel(frame[-1:])))
    total_seconds, _ = measure_cpu_seconds(lambda: updated.forecast(HORIZON, by=[]))
    return fit_seconds, update_seconds, total_seconds


def benchmark_nightly(series_count=200):
    _measure_nightly_update(WARM_UP_SERIES_COUNT)
    fit, update, total = _measure_nightly_update(series_count)
    print(
        f"{series_count} series with a shared term: fit {fit:.1f} CPU s; update {update:.2f} s and "
        f"total {total:.2f} s: {(update + total) / fit:.2f} of the fit"
    )


def _measure_total_and_faults(series_count, family):
    frame = simulate_frame(series_count, counts=family.discrete)
    model = SERIES_MODEL.with_family(family)
    fit_seconds, fit = measure_cpu_seconds(lambda: cs.fit(model, cs.Panel(frame), progress=False))
    total_seconds, _ = measure_cpu_seconds(lambda: fit.forecast(HORIZON, by=[]))
    return fit_seconds, total_seconds, measure_cpu_seconds(fit.faults)[0]


def benchmark_large(series_count=1000):
    for family in (cs.Gaussian(), cs.NegativeBinomial()):
        _measure_total_and_faults(WARM_UP_SERIES_COUNT, family)
        fit, total, faults = _measure_total_and_faults(series_count, family)
        print(
            f"{series_count} series, {type(family).__name__}: fit {fit:.1f} CPU s; grand total "
            f"{total:.2f} s, {total / fit:.2f} of the fit; faults {faults:.2f} s, "
            f"{faults / fit:.2f} of the fit"
        )


if __name__ == "__main__":
    main(benchmark_nightly, benchmark_large)
