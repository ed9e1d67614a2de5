"""Panels: speed and accuracy against statsforecast, and scaling with the number of series."""

import tracemalloc

from common import compute_geometric_mean, main, read_dataset, time_call  # isort: skip

import numpy as np
import pandas as pd
from accuracy import QUANTILE_COLUMNS, compute_interval_score

import composable_ssm as cs

COUNTS = cs.Brownian(family=cs.NegativeBinomial()) + cs.Seasonal("year", 3, decay="estimated")


def read_wide_counts(data, name, key):
    return read_dataset(data, name).pivot(columns=key, values="count")


def score_series(truth, quantiles):
    """One score for each series, from rows in order of series and then time."""
    quantiles = np.asarray(quantiles).reshape(truth.shape[1], len(truth), 3)
    return np.array(
        [
            compute_interval_score(y, series_quantiles)
            for y, series_quantiles in zip(truth.to_numpy().T, quantiles, strict=True)
        ]
    )


def forecast_panel(model, past, steps, **options):
    return cs.fit(model, cs.Panel(past), progress=False, **options).forecast(steps, level=0.8)[
        QUANTILE_COLUMNS
    ]


def benchmark_hospital(data):
    from statsforecast import StatsForecast
    from statsforecast.models import AutoETS

    counts = read_wide_counts(data, "hospital", "series")
    past = counts[:-12]
    truth = counts[-12:]
    long = past.melt(var_name="unique_id", value_name="y", ignore_index=False).reset_index(
        names="ds"
    )
    peer = StatsForecast([AutoETS(season_length=12)], "MS", n_jobs=-1)
    peer_seconds, forecast = time_call(lambda: peer.forecast(df=long, h=12, level=[80]))
    reference = score_series(truth, forecast[["AutoETS-lo-80", "AutoETS", "AutoETS-hi-80"]])
    print(f"AutoETS {peer_seconds:.1f} s")
    forecast_panel(COUNTS, past.iloc[:, :5], 12)
    for pool in ("none", "partial"):
        seconds, forecast = time_call(lambda: forecast_panel(COUNTS, past, 12, pool=pool))
        print(
            f"pool={pool}: {seconds:.1f} s, {peer_seconds / seconds:.1f}x; score / AutoETS "
            f"{compute_geometric_mean(score_series(truth, forecast) / reference):.3f}"
        )


def benchmark_short(data):
    """Fourteen months of history, and the next twelve to forecast."""
    static = cs.Brownian(family=cs.NegativeBinomial()) + cs.Seasonal("year", 5, cs.Constant())
    for name, key in (("hospital", "series"), ("carparts", "part")):
        counts = read_wide_counts(data, name, key)[-26:].dropna(axis=1)
        for label, model in (("static shape", static), ("self-shrinking shape", COUNTS)):
            none, partial = (
                score_series(counts[14:], forecast_panel(model, counts[:14], 12, pool=pool))
                for pool in ("none", "partial")
            )
            both = (none > 0) & (partial > 0)
            none = compute_geometric_mean(none[both])
            partial = compute_geometric_mean(partial[both])
            print(f"{name}, {label}: none {none:.3f}, partial {partial:.3f}: {partial / none:.3f}")


def _measure_panel_fit(count, shared):
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(60, count)).cumsum(axis=0) + 3 * rng.normal(size=(60, 1))
    frame = pd.DataFrame(walks + rng.normal(size=walks.shape))
    model = cs.Brownian() + cs.Shared(cs.OU()) if shared else cs.Brownian()
    forecast_panel(model, frame.iloc[:, :20], 12)
    seconds, _ = time_call(lambda: forecast_panel(model, frame, 12))
    tracemalloc.start()
    forecast_panel(model, frame, 12)
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return seconds, peak


def benchmark_growth():
    for shared in (False, True):
        small, large = (_measure_panel_fit(count, shared) for count in (1000, 10_000))
        print(
            f"{'shared' if shared else 'pooled'}: 1,000 series {small[0]:.1f} s, {small[1]:.0f} "
            f"MiB; 10,000 {large[0]:.1f} s, {large[1]:.0f} MiB: {large[0] / small[0]:.1f}x and "
            f"{large[1] / small[1]:.1f}x"
        )


if __name__ == "__main__":
    main(benchmark_hospital, benchmark_short, benchmark_growth)
