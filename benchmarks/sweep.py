"""Pathological series through `suggest` and simple models: every forecast must stay bounded."""

import warnings

import common
import numpy as np
import pandas as pd

import composable_ssm as cs

# A forecast mean above this multiple of the largest observation is a failure.
MAX_FORECAST_RATIO = 10


def simulate_piecewise_counts(rng, n, *rates):
    """Return Poisson counts whose rate changes at random indices."""
    cuts = np.sort(rng.choice(np.arange(2, n - 1), len(rates) - 1, replace=False))
    return rng.poisson(np.repeat(rates, np.diff([0, *cuts, n])))


def add_spike(y, index, factor):
    y[index] = factor * max(y.max(), 1)
    return y


def make_bell_curve(n):
    return np.exp(-(np.linspace(-3, 4, n) ** 2))


SHAPES = {
    "launch": lambda rng, n: simulate_piecewise_counts(rng, n, 0, 40),
    "late launch": lambda rng, n: np.r_[np.zeros(n - 3), rng.poisson(40, 3)],
    "end": lambda rng, n: simulate_piecewise_counts(rng, n, 25, 0),
    "launch and end": lambda rng, n: simulate_piecewise_counts(rng, n, 0, 300, 0),
    "stock-out": lambda rng, n: simulate_piecewise_counts(rng, n, 15, 0, 15),
    "step up": lambda rng, n: simulate_piecewise_counts(rng, n, 5, 120),
    "step down": lambda rng, n: simulate_piecewise_counts(rng, n, 5000, 4),
    "steps": lambda rng, n: simulate_piecewise_counts(rng, n, 10, 200, 3, 60) + rng.random(n),
    "one wave": lambda rng, n: rng.poisson(2000 * make_bell_curve(n)),
    "one smooth wave": lambda rng, n: 1e4 * make_bell_curve(n) * rng.lognormal(0, 0.05, n),
    "one spike": lambda rng, n: add_spike(rng.poisson(3, n), n // 2, 200),
    "last spike": lambda rng, n: add_spike(rng.poisson(3, n), -1, 200),
    "one sale": lambda rng, n: add_spike(np.zeros(n), rng.integers(n), 50),
    "mostly zero": lambda rng, n: rng.poisson(0.05, n),
    "lumpy": lambda rng, n: (rng.random(n) < 0.1) * rng.lognormal(3, 2, n).round(),
    "rain": lambda rng, n: (rng.random(n) < 0.2) * rng.gamma(0.5, 8, n).round(1),
    "constant": lambda rng, n: np.full(n, rng.integers(1, 900)),
    "all zero": lambda rng, n: np.zeros(n),
    "few rows": lambda rng, n: rng.poisson(rng.lognormal(2, 2), rng.integers(3, 11)),
    "few wild rows": lambda rng, n: rng.lognormal(2, 2, rng.integers(3, 11)),
    "units of 1e12": lambda rng, n: 1e12 * rng.lognormal(0, 0.5, n),
    "units of 1e-12": lambda rng, n: (
        1e-12 * (simulate_piecewise_counts(rng, n, 5, 120) + rng.random(n))
    ),
    "decay": lambda rng, n: 1e3 * np.exp(-np.arange(n) * 15 / n + rng.normal(0, 0.2, n)),
    "crossing zero": lambda rng, n: np.linspace(30, -2, n) + rng.normal(0, 2, n),
}


def list_models(y):
    """Return the suggested model, and simple models that a user might choose for ``y``."""
    families = [cs.Gaussian()]
    if y.min() >= 0 and not (y % 1).any():
        families += [cs.NegativeBinomial(), cs.Poisson()]
    elif y.min() > 0:
        families.append(cs.Gamma())
    return [cs.suggest(y), *(leaf(family=f) for leaf in (cs.Brownian, cs.Trend) for f in families)]


def find_extreme_forecasts(shape, seed):
    """Return the models whose forecast of one series is not finite, or far too large."""
    rng = np.random.default_rng([seed, list(SHAPES).index(shape)])
    values = SHAPES[shape](rng, int(rng.choice([20, 60, 200]))).astype(float)
    y = pd.Series(values, pd.date_range("2022-01-03", periods=len(values)))
    # A few observations support only a linear trend, so limit the horizon to twice their count.
    steps = min(28, 2 * len(y))
    failed = []
    for model in list_models(y):
        forecast = cs.fit(model, y).forecast(steps)
        ratio = forecast["mean"].abs().max() / (y.abs().max() or 1.0)
        if not (np.isfinite(forecast).all(axis=None) and ratio <= MAX_FORECAST_RATIO):
            failed.append(f"{shape}, seed {seed}: {ratio:.3g} times the data from {model!r}")
    return failed


def benchmark_sweep():
    warnings.simplefilter("ignore")
    cases = [(shape, seed) for seed in range(22) for shape in SHAPES]
    failed = [line for case in cases for line in find_extreme_forecasts(*case)]
    print(*failed, f"{len(failed)} absurd forecasts of {len(cases)} series", sep="\n")


if __name__ == "__main__":
    common.main(benchmark_sweep)
