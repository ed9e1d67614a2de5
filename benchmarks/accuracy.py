"""Imputation of single sensors by the suggested model, against Prophet and linear interpolation.

The score is the weighted interval score of the median and the 80% interval. Prophet's predictions
are cached in .cache/, since they take most of the time.
"""

import logging

from common import compute_geometric_mean, main, read_dataset, time_call  # isort: skip

import joblib
import numpy as np
import pandas as pd

import composable_ssm as cs

memory = joblib.Memory(".cache", verbose=0)
QUANTILE_COLUMNS = ["lower", "median", "upper"]
SENSORS = [
    ("nab_speed_6005", "speed"),
    ("nab_speed_7578", "speed"),
    ("nab_occupancy_6005", "occupancy"),
    ("nab_occupancy_t4013", "occupancy"),
    ("nab_traveltime_387", "travel_time"),
    ("nab_ambient_temperature", "temperature"),
    ("air_quality_uci", "temperature"),
    ("air_quality_uci", "no2_ref"),
    ("air_quality_uci", "s1_co"),
    ("beijing_pm25", "temperature"),
]


def compute_interval_score(y, quantiles):
    lower, median, upper = np.transpose(quantiles)
    outside = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return np.mean(np.abs(y - median) / 2 + 0.1 * (upper - lower) + outside) / 1.5


def compute_coverage(y, quantiles):
    return np.mean((quantiles[:, 0] <= y) & (y <= quantiles[:, 2]))


def predict_suggested(past, times):
    model = cs.suggest(past)
    return cs.fit(model, past).predict(times, 0.8), model


@memory.cache
def predict_prophet(past, times):
    from prophet import Prophet

    logging.disable(logging.INFO)
    peer = Prophet(interval_width=0.8).fit(pd.DataFrame({"ds": past.index, "y": past.to_numpy()}))
    return peer.predict(pd.DataFrame({"ds": times}))[
        ["yhat_lower", "yhat", "yhat_upper"]
    ].to_numpy()


def print_scores(rows):
    frame = pd.DataFrame(rows).set_index("series")
    print(frame.to_string(float_format="{:.2f}".format))
    for name in frame.columns.drop(["seconds", "model"], errors="ignore"):
        mean = frame[name].mean() if name == "coverage" else compute_geometric_mean(frame[name])
        print(f"{name}: {mean:.3f}")


def benchmark_gaps(data):
    rows = []
    for name, column in SENSORS:
        y = read_dataset(data, name)[column].dropna().sort_index()
        blocks = pd.factorize(y.index.floor("8h"))[0]
        inner = np.arange(1, blocks.max())
        is_held_out = np.isin(
            blocks, np.random.default_rng(0).choice(inner, len(inner) // 5, replace=False)
        )
        past = y[~is_held_out]
        truth = y[is_held_out].to_numpy()
        seconds, (prediction, model) = time_call(
            lambda: predict_suggested(past, y.index[is_held_out])
        )
        line = np.interp(y.index[is_held_out].asi8, past.index.asi8, past.to_numpy())
        quantiles = prediction[QUANTILE_COLUMNS].to_numpy()
        prophet_quantiles = predict_prophet(past, y.index[is_held_out])
        rows.append(
            {
                "series": f"{name} {column}",
                "RMSE / line": np.linalg.norm(prediction["mean"] - truth)
                / np.linalg.norm(line - truth),
                "score / Prophet": compute_interval_score(truth, quantiles)
                / compute_interval_score(truth, prophet_quantiles),
                "coverage": compute_coverage(truth, quantiles),
                "seconds": seconds,
                "model": model,
            }
        )
    print_scores(rows)


if __name__ == "__main__":
    main(benchmark_gaps)
