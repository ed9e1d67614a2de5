"""The Gaussian engine against celerite2 and statsmodels."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import measure_min_seconds, compute_geometric_mean, main, read_dataset, time_call  # isort: skip

import numpy as np

import composable_ssm as cs
from composable_ssm.data.series_reader import read_series
from composable_ssm.estimation.log_posterior import LogPosterior
from composable_ssm.estimation.objective import Objective
from composable_ssm.estimation.problem import SeriesProblem
from composable_ssm.inference.dispatch import select_engine

# Version 0.2.0.
BASELINE_COMMIT = "c121331"


def make_ou_seasonal_model(harmonics):
    model = cs.OU(1.0, 5.0, 0.0, family=cs.Gaussian(0.3))
    return model + cs.Seasonal(24.0, harmonics, cs.OU(0.5, 200.0)) if harmonics else model


def simulate_irregular_series(model, rows):
    return cs.simulate(model, np.cumsum(np.random.default_rng(0).exponential(size=rows)), seed=0)[
        "y"
    ]


def compute_celerite_loglik(harmonics, t, y, values=(1.0, 5.0, 0.5, 200.0, 0.3)):
    from celerite2 import GaussianProcess, terms

    sd, timescale, seasonal_sd, seasonal_timescale, noise = values
    waves = [
        terms.ComplexTerm(a=seasonal_sd**2, b=0.0, c=1 / seasonal_timescale, d=2 * np.pi * k / 24)
        for k in range(1, harmonics + 1)
    ]
    kernel = terms.RealTerm(a=sd**2, c=1 / timescale)
    process = GaussianProcess(terms.TermSum(kernel, *waves) if waves else kernel)
    process.compute(t, diag=noise**2)
    return process.log_likelihood(y)


def benchmark_likelihood():
    """Time cs.loglik, and the objective with its gradient relative to that."""
    for rows in (1000, 10_000, 100_000):
        ratios = []
        for harmonics in (0, 1, 2, 4, 8, 12, 20, 30):
            model = make_ou_seasonal_model(harmonics)
            y = simulate_irregular_series(model, rows)
            t = y.index.to_numpy().copy()
            values = y.to_numpy().copy()
            assert np.isclose(
                cs.loglik(model, y), compute_celerite_loglik(harmonics, t, values), rtol=1e-7
            )
            elapsed = measure_min_seconds(lambda: cs.loglik(model, y))
            peer_seconds = measure_min_seconds(
                lambda: compute_celerite_loglik(harmonics, t, values)
            )
            free = model({name: None for name in model.parameters if name != "ou.mean"})
            target = LogPosterior(
                [SeriesProblem.from_model(free, *read_series(free, y, None, {}).observed)],
                select_engine(None, free),
            )
            objective = Objective(target, np.zeros(1, int), use_priors=True)
            gradient = measure_min_seconds(
                lambda: objective(np.zeros((1, len(target.space))), np.zeros(1, int))
            )
            ratios.append(peer_seconds / elapsed)
            print(
                f"{rows:>7} rows {1 + 2 * harmonics:>3} states {elapsed / rows * 1e9:6.0f} ns a "
                f"row  {peer_seconds / elapsed:5.2f}x celerite2  gradient {gradient / elapsed:.1f} "
                "likelihoods"
            )
        print(f"geometric mean {compute_geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


def benchmark_co2():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    y = cs.datasets.co2()
    year = [{"period": 365.2425 / 7, "harmonics": 4}]
    elapsed = measure_min_seconds(
        lambda: cs.fit(cs.Trend() + cs.Seasonal("year", 4) + cs.OU(), y), 1
    )
    peer = UnobservedComponents(y.to_numpy(), "lltrend", freq_seasonal=year, autoregressive=1)
    peer_seconds, _ = time_call(lambda: peer.fit(disp=False))
    print(f"fit {elapsed:.3f} s, statsmodels {peer_seconds:.2f} s: {peer_seconds / elapsed:.0f}x")


def benchmark_million():
    """Run this part alone, since peak memory is the whole process's."""
    model = make_ou_seasonal_model(10)
    y = simulate_irregular_series(model, 10**6)
    seconds, _ = time_call(lambda: cs.fit(model, y).interpolate())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"a million rows, 21 states: smoothed in {seconds:.1f} s, peak {peak:.2f} GiB")


def benchmark_start():
    script = str(Path(__file__).parents[1].resolve() / "examples" / "quickstart.py")
    with tempfile.TemporaryDirectory() as directory:
        options = {
            "cwd": directory,
            "env": os.environ | {"NUMBA_CACHE_DIR": directory},
            "check": True,
        }
        runs = {
            "first quickstart": [script],
            "second": [script],
            "import": ["-c", "import composable_ssm"],
        }
        for name, command in runs.items():
            seconds, _ = time_call(
                lambda: subprocess.run([sys.executable, *command], capture_output=True, **options)
            )
            print(f"{name} {seconds:.2f} s")


def benchmark_first():
    """Time the first forecast with an empty cache, relative to the commit `BASELINE_COMMIT`."""
    code = (
        "import composable_ssm as cs; y = cs.datasets.temperature(); "
        "cs.fit(cs.suggest(y), y).forecast(24)"
    )
    repository = Path(__file__).parents[1].resolve()
    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory) / "baseline.tar"
        subprocess.run(
            ["git", "archive", "-o", archive, BASELINE_COMMIT], cwd=repository, check=True
        )
        shutil.unpack_archive(archive, Path(directory) / "baseline")
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}
        baseline_seconds, seconds = (
            time_call(
                lambda: subprocess.run(
                    [sys.executable, "-c", code], cwd=checkout, env=environment, check=True
                )
            )[0]
            for checkout in (Path(directory) / "baseline", repository)
        )
    print(f"{seconds:.1f} s, {seconds / baseline_seconds:.2f} of {baseline_seconds:.1f} s")


def benchmark_volatility():
    """Time fits with `Volatility`, relative to a fit without it."""
    y = cs.datasets.temperature()
    model = cs.Brownian() + cs.OU() + cs.Seasonal("1D", 4)
    plain_seconds = measure_min_seconds(lambda: cs.fit(model, y))
    for inner in (cs.OU(), cs.Seasonal("1D", 2, cs.Constant())):
        seconds = measure_min_seconds(lambda: cs.fit(model + cs.Volatility(inner), y))
        print(f"{seconds:.3f} s, {seconds / plain_seconds:.1f} plain fits: Volatility({inner})")


def benchmark_real(data):
    """Fit awkward real series, and compare each optimum with the best of 24 random starts."""
    from composable_ssm.estimation.optimizer import maximize

    daily = cs.Brownian() + cs.OU() + cs.Seasonal("1D", 4)
    light = read_dataset(data, "agn_lightcurve")
    cases = [
        ("nab_ambient_temperature", "temperature", daily, {}),
        ("nab_speed_6005", "speed", daily, {}),
        ("nab_traveltime_387", "travel_time", daily + cs.OU(), {}),
        ("mcycle", "accel", cs.Trend(), {}),
        ("mcycle", "accel", cs.Matern(2.5) + cs.OU(), {}),
        ("agn_lightcurve", "flux", cs.OU(), {"noise_sd": light["flux_err"]}),
        ("co2_weekly", "co2", cs.Trend() + cs.Seasonal("year", 4) + cs.OU(), {}),
        (
            "airpassengers",
            "passengers",
            cs.Trend(family=cs.LogNormal()) + cs.Seasonal("year", 5),
            {},
        ),
        ("us_unemployment", "unemp", cs.Trend() + cs.Cycle(), {}),
        ("ocean_core_isotope", "isotope", cs.OU() + cs.Cycle(), {}),
        ("asthma_lung_function", "lung_function", cs.Brownian() + cs.Cycle(), {}),
        ("bike_daily", "count", cs.Trend() + cs.OU() + cs.Seasonal("7D", 3), {}),
        ("air_quality_uci", "temperature", daily + cs.Matern(1.5), {}),
    ]
    for name, column, model, extras in cases:
        y = read_dataset(data, name)[column]
        seconds, fit = time_call(lambda: cs.fit(model, y, **extras))
        target = LogPosterior(
            [SeriesProblem.from_model(fit.core.best.priors, *fit.core.data.observed)],
            select_engine(None, fit.core.best.priors),
        )
        series_indices = np.zeros(25, int)
        starts = np.random.default_rng(0).normal(0, 2, (25, len(target.space)))
        starts[0] = (target.space.to_vector(fit.params) - target.center) / target.unit
        bounds = tuple(bound[series_indices] for bound in target.bounds)
        optima = maximize(Objective(target, series_indices, use_priors=True), starts, bounds).value
        shortfall = optima.max() - optima[0]
        print(f"{name:<26}{seconds:6.3f} s  behind the best by {shortfall:.2f}  {model}")


if __name__ == "__main__":
    main(
        benchmark_million,
        benchmark_likelihood,
        benchmark_co2,
        benchmark_start,
        benchmark_first,
        benchmark_volatility,
        benchmark_real,
    )
