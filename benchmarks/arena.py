"""The suggested model on many series, against stored losses of Chronos-2 and statsforecast."""

import time
from pathlib import Path

import common
import numpy as np
import pandas as pd
from scipy import signal

import composable_ssm as cs

DECILES = np.arange(1, 10) / 10


def time_forecast(past, times):
    """Return the default call's deciles, and its CPU seconds."""
    start = time.process_time()
    table = cs.fit(cs.suggest(past), past).predict(times, quantiles=DECILES)
    return table, time.process_time() - start


def time_peer(past, horizon, seasons):
    """Return the CPU seconds of MSTL or, for short seasons, of AutoETS, AutoTheta and AutoCES."""
    from statsforecast.models import MSTL, AutoCES, AutoETS, AutoTheta

    y = past.interpolate(limit_direction="both").to_numpy()
    seasons = [season for season in seasons if len(y) > 2 * season] or [1]
    short_season_models = [kind(seasons[0]) for kind in (AutoETS, AutoTheta, AutoCES)]
    start = time.process_time()
    for model in [MSTL(seasons)] if max(seasons) > 12 else short_season_models:
        model.forecast(y, horizon, level=[20, 40, 60, 80])
    return time.process_time() - start


def benchmark_calls():
    """Forecast a day from 15 weekdays of simulated five-minute counts, from 07:00 to 21:00."""
    rng = np.random.default_rng(0)
    hours = np.arange(7 * 12, 21 * 12 + 1) / 12
    days = pd.bdate_range("2003-03-03", periods=16)
    times = days.repeat(len(hours)) + pd.to_timedelta(np.tile(hours, len(days)), "h").round("min")
    profile = 0.3 + np.exp(-(((hours - 10.5) / 2.2) ** 2)) + np.exp(-(((hours - 15) / 3) ** 2))
    deviations = signal.lfilter([0.012], [1.0, -0.97], rng.normal(size=len(times)))
    rates = np.outer(rng.lognormal(5.3, 0.07, len(days)), profile).ravel() * np.exp(deviations)
    past = pd.Series(rng.poisson(rates), times, float)[: -len(hours)]
    for _ in range(2):  # the first pass loads the compiled code
        seconds = time_forecast(past, times[-len(hours) :])[1]
        peer_seconds = time_peer(past, len(hours), [len(hours), 5 * len(hours)])
    print(f"{seconds:.2f} CPU s, {seconds / peer_seconds:.1f} times MSTL's")


def score_task(task, y):
    past = y[: -task.horizon]
    future = y[-task.horizon :].dropna()
    table, seconds = time_forecast(past, future.index)
    errors = future.to_numpy()[:, None] - table.iloc[:, 5:]
    loss = 2 * np.maximum(DECILES * errors, (DECILES - 1) * errors).mean(axis=None)
    return loss / task.scale, common.compute_decile_coverage(errors.to_numpy()), seconds


def benchmark_arena(data):
    tasks = pd.read_csv(Path(data) / "tasks.csv")
    series = pd.read_csv(Path(data) / "series.csv.xz", index_col="time", parse_dates=True)
    series = series.groupby("task")["y"]
    rows = [score_task(task, series.get_group(task.task)) for task in tasks.itertuples()]
    tasks[["ours", "coverage", "seconds"]] = rows
    groups = tasks.groupby("group", sort=False).mean(numeric_only=True)
    ratios = groups[["chronos2", "statistical"]].rdiv(groups["ours"], axis=0)
    print(ratios.join(groups["coverage"]).round(3))
    print(
        ratios.apply(common.compute_geometric_mean).round(3),
        f"\ncoverage {groups['coverage'].mean():.3f}",
    )
    print(f"{tasks['seconds'].sum():.0f} CPU s in all, and {tasks['seconds'].max():.1f} at most")


if __name__ == "__main__":
    common.main(benchmark_arena, benchmark_calls)
