"""Each supported input format gives the same result, and invalid input gives a specific error."""

import io
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import composable_ssm as cs

MODEL = cs.Brownian() + cs.Seasonal("7D", 2)
Y = cs.datasets.delays()[:60].astype(float).drop(pd.date_range("2013-01-20", periods=4))


def fit_and_forecast(y, model=MODEL, **options):
    return cs.fit(model, y, **options).forecast(4)


def make_read_only(values):
    values = np.array(values)
    values.flags.writeable = False
    return values


PADDED = Y.reindex(pd.date_range("2012-12-20", "2013-03-20", name="time"))
EQUIVALENT_INPUTS = {
    **{unit: (Y.set_axis(Y.index.as_unit(unit)), {}) for unit in ("s", "ms", "ns")},
    **{kind: (Y.astype(kind), {}) for kind in ("float32", "int16", "object", "str", "category")},
    **{
        kind: (PADDED.astype(kind), {})
        for kind in ("float64", "Int64", "Float64", "double[pyarrow]")
    },
    "periods": (Y.to_period("D"), {}),
    "dates": (Y.set_axis(Y.index.date), {}),
    "strings": (Y.set_axis(Y.index.strftime(" %Y-%m-%d")), {}),
    "arrow times": (Y.set_axis(Y.index.astype("timestamp[us][pyarrow]")), {}),
    "frame": (Y.to_frame(), {}),
    "table": (Y.reset_index(), {}),
    "named column": (pd.read_csv(io.StringIO(Y.to_csv())), {"t": "time"}),
    **{
        f"csv {name}": (pd.read_csv(io.StringIO(text)), {})
        for name, text in {
            "plain": Y.to_csv(),
            "numbered": Y.reset_index().to_csv(),
            "padded": Y.to_csv().replace("\n", ",\n") + ",,\n,,\n",
            "slashes": Y.to_csv(date_format="%Y/%m/%d"),
            "named months": Y.to_csv(date_format="%d %b %Y"),
            "long": Y.to_csv(date_format="%A, %B %d, %Y"),
        }.items()
    },
    "empty rows": (pd.read_csv(io.StringIO(Y.to_csv() + ",\n"), index_col=0), {}),
    "sorted table": (Y.reset_index().sort_values("delays"), {}),
    "lazy polars": (pl.from_pandas(Y.reset_index()).lazy(), {}),
    "duckdb": (duckdb.from_df(Y.reset_index()), {}),
    "arrow array": (pa.array(Y.to_numpy()), {"t": pa.array(Y.index)}),
    "polars": (pl.from_pandas(Y.reset_index()), {}),
    "polars columns": (pl.Series(Y.to_numpy()), {"t": pl.Series(Y.index.to_numpy())}),
    "arrow": (pa.table(Y.reset_index()), {}),
    "shuffled": (Y.sample(frac=1, random_state=0), {}),
    "lists": (Y.tolist(), {"t": list(Y.index)}),
    "read-only": (make_read_only(Y), {"t": make_read_only(Y.index)}),
    "masked": (np.ma.masked_equal(PADDED.fillna(-1).to_numpy(int), -1), {"t": PADDED.index}),
}


@pytest.mark.parametrize("name", EQUIVALENT_INPUTS)
def test_equivalent_input_formats_give_identical_forecasts(name):
    y, options = EQUIVALENT_INPUTS[name]
    assert_frame_equal(
        fit_and_forecast(y, **options),
        fit_and_forecast(Y),
        check_exact=True,
        check_index_type=False,
        check_names=False,
        check_freq=False,
    )


def test_timedelta_index_matches_datetime_index():
    actual = fit_and_forecast(Y.set_axis(Y.index - pd.Timestamp(0)))
    assert_allclose(actual, fit_and_forecast(Y))
    assert actual.index[0] == Y.index[-1] - pd.Timestamp(0) + pd.Timedelta("1D")


@pytest.mark.parametrize("family", [cs.Gaussian(), cs.StudentT()])
@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-15, 0), (1, 1e9)])
def test_forecast_is_equivariant_to_units_of_y(scale, shift, family):
    model = (cs.Trend() + cs.OU() + cs.Seasonal("7D", 2)).with_family(family)
    actual = fit_and_forecast(Y * scale + shift, model)
    expected = fit_and_forecast(Y, model)
    assert_allclose((actual[["mean", "upper"]] - shift) / scale, expected[["mean", "upper"]], 2e-3)


def test_forecast_is_invariant_to_units_of_time_and_covariates():
    t = (Y.index - Y.index[0]).days.to_numpy()
    x = np.cos(np.arange(len(Y)))

    def forecast_rescaled(time_scale=1, origin=0, size=1):
        model = cs.Trend() + cs.Seasonal(7 * time_scale, 2) + cs.Regression("x", cs.Brownian())
        fit = cs.fit(model, Y.to_numpy(), t=t * time_scale + origin, X={"x": x * size})
        return fit.forecast(3, X={"x": size})

    for change in ({"time_scale": 1e6}, {"origin": 1521537900}, {"size": 1e6}):
        assert_allclose(forecast_rescaled(**change), forecast_rescaled(), 1e-4)


def test_daylight_saving_transitions_follow_local_time():
    times = pd.date_range("2021-03-20", "2021-11-05", freq="h", tz="Europe/London")
    y = pd.Series(np.cos(2 * np.pi * times.hour / 24), times)
    fit = cs.fit(cs.Seasonal("1D", 1, cs.Constant(), family=cs.Gaussian(0.01)), y)
    assert_allclose(fit.interpolate()["mean"], y, atol=1e-6)
    assert fit.interpolate("30min").index.equals(pd.date_range(times[0], times[-1], freq="30min"))
    assert (fit.interpolate("6h").index.hour % 6 == 0).all()
    assert (fit.interpolate("D").index.hour == 0).all()
    assert str(fit.predict(["2021-07-01T12:00Z"]).index[0]) == "2021-07-01 13:00:00+01:00"
    walk = cs.Brownian(1.0, 0, 0, 1, family=cs.Gaussian(0.1))
    assert cs.loglik(walk, y) == cs.loglik(walk, y.tz_convert("UTC"))
    with pytest.raises(TypeError, match="tz_localize"):
        fit.predict(["2021-07-01"])


@pytest.mark.parametrize("freq", ["MS", "ME", "QS", "YS", "W", "B", "15min", "BME", "SMS", "SME"])
def test_forecasts_keep_the_inferred_frequency(freq):
    times = pd.date_range("2001-01-01", periods=46, freq=freq, tz="Europe/Paris")
    y = pd.Series(np.sin(np.arange(40.0)), times[:40]).drop(times[[7, 20]])
    assert list(cs.fit(cs.Brownian(), y).forecast(6).index) == list(times[40:])


def test_duration_horizon_gives_expected_forecast_times():
    y = pd.Series(np.sin(np.arange(40.0)), pd.date_range("2001-01-01", periods=40, freq="MS"))
    assert len(cs.fit(cs.Brownian(), y).forecast("year")) == 12
    fit = cs.fit(cs.Brownian(), y.to_numpy(), t=np.arange(40) / 10)
    assert_allclose(fit.forecast(0.3).index, [4.0, 4.1, 4.2])
    assert_allclose(fit.forecast(2, freq=5).index, [8.9, 13.9])


def test_shuffled_and_tied_rows_align_with_their_inputs():
    rng = np.random.default_rng(0)
    y = pd.concat([Y, Y[:9] + 7])
    x = pd.Series(rng.normal(size=len(Y)), Y.index)
    model = cs.Brownian(family=cs.Poisson()) + cs.Regression("x")
    order = rng.permutation(len(y))
    exposure = (1 + x**2).loc[y.index]
    ordered_fit = cs.fit(
        model, y, method=cs.Laplace(), X=x.loc[y.index].to_numpy(), exposure=exposure.to_numpy()
    )
    shuffled_fit = cs.fit(
        model, y.iloc[order], method=cs.Laplace(), X=x[::-1].to_frame("x"), exposure=exposure
    )
    at = Y.index[[5, 1, 5, 3]]
    actual = shuffled_fit.predict(at, kind="mean", X=x.to_frame("x"), exposure=1)
    assert actual.index.equals(at)
    assert_allclose(
        actual, ordered_fit.predict(at, kind="mean", X=x[at].to_numpy(), exposure=1), 1e-6
    )
    assert shuffled_fit.fill().equals(y.iloc[order])


@pytest.mark.parametrize(
    ("family", "value"),
    [
        (family, value)
        for family in (cs.Gaussian(), cs.StudentT(), cs.Poisson(), cs.NegativeBinomial())
        for value in (0, 5)
    ]
    + [(cs.Gamma(), 5), (cs.LogNormal(), 5), (cs.Bernoulli(), 0), (cs.ZeroInflatedPoisson(), 0)],
)
@pytest.mark.parametrize("model", [cs.Brownian(), cs.Trend() + cs.OU() + cs.Seasonal(7, 3)])
def test_constant_series_gives_finite_constant_forecast(model, family, value):
    actual = fit_and_forecast(np.full(30, value), model.with_family(family), t=np.arange(30))
    assert np.isfinite(actual).all(axis=None)
    assert_allclose(actual["mean"], value, atol=0.6)


def parse_csv_series(text, **options):
    return pd.read_csv(io.StringIO(text), index_col=0, **options).iloc[:, 0]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (
            parse_csv_series("t,y\n03/04/2020,1\n04/04/2020,2"),
            "row 0 is '03/04/2020'.*pd.to_datetime",
        ),
        (
            parse_csv_series("t;y\n2020-04-03;1\n2020-04-04;2,5", sep=";"),
            "row 1 is '2,5'.*decimal=','",
        ),
        (parse_csv_series("t,y\n2020-04-03,1\n,2", parse_dates=True), "row 1 is NaT.*notna"),
        (parse_csv_series("t,y\n2020-04-03,1\n,2"), "row 1 is nan"),
        (parse_csv_series("t,y\n2020-01-03T00:00Z,1\n2020-07-03T00:00+01:00,2"), "tz_convert"),
        (parse_csv_series("t,y\n2020-01-03T00:00Z,1\n2020-07-03T00:00,2"), "naive"),
        (pd.read_csv(io.StringIO(Y.to_csv(sep=";"))), "sep=';'"),
        (pd.read_csv(io.StringIO(Y.to_csv(sep="\t")), index_col=0), r"sep='\\t'"),
        (pd.read_csv(io.StringIO((Y / 8).to_csv(sep=";", decimal=","))), "sep=';'"),
        (pd.read_csv(io.StringIO(Y.to_csv(date_format="%d/%m/%Y"))), "pd.to_datetime"),
        (pd.read_csv(io.StringIO(Y.to_csv(date_format="%d-%b-%y"))), "pd.to_datetime"),
        (Y * np.nan, "only missing"),
        (Y[:0], "empty"),
        (Y[:2], "at least 3"),
        (Y.replace(Y.iloc[3], np.inf), "inf in row 3 .time 2013-01-04"),
        (Y.to_numpy(), "t="),
        (Y.to_frame().assign(other=1), "Panel"),
        (Y.reset_index(drop=True), "cannot be the duration '7D'"),
    ],
)
def test_invalid_data_raises_specific_errors(y, message):
    with pytest.raises(ValueError, match=message):
        cs.fit(MODEL, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cs.fit(cs.Seasonal(24, 3), Y), "'24h'"),
        (lambda: cs.fit(MODEL, Y, exposure=2), "no use for exposure"),
        (lambda: cs.fit(MODEL, Y, noise_sd=-1), "at least 0"),
        (lambda: cs.fit(MODEL, Y, X=Y), "no leaf reads"),
        (lambda: cs.fit(MODEL, Y, "mel"), "Did you mean 'mle'"),
        (lambda: cs.fit(MODEL + cs.Regression("x"), Y, X={"x": [1, 2]}), "2 values for 56 times"),
        (lambda: cs.fit(cs.Seasonal("1D", 10**8), Y), "limit is 2,000"),
        (lambda: cs.fit(MODEL, Y).forecast(10**12), "limit"),
        (lambda: cs.fit(MODEL, Y, pool="partail"), "Did you mean 'partial'"),
        (lambda: cs.fit(MODEL, Y, pool="none"), "is for a cs.Panel"),
        (lambda: cs.sample(MODEL, Y, executor="dask"), "is for a cs.Panel"),
        (lambda: cs.fit(MODEL, Y, exposur=2), "Did you mean 'exposure'"),
        (lambda: cs.fit(MODEL, cs.Panel(Y.to_frame()), window=(0, 1)), "window= is for"),
        (lambda: cs.suggest(cs.Panel(Y.to_frame()), t="time"), "has its own times"),
        (lambda: cs.fit(MODEL, Y).plot(colour="red"), "Give a horizon"),
        (lambda: cs.backtest(MODEL, Y, 2, origins=10**10), "too short"),
        (lambda: cs.backtest(MODEL, Y, 2, origins=["2013-01-19"]), "No observation follows"),
        (lambda: cs.OU(sd=stats.Uniform(a=1, b=2)), "new-style"),
        (lambda: cs.fit(MODEL, Y).forecast(0), "above 0"),
        (lambda: cs.fit(MODEL, Y).forecast(2.5), "whole number of steps"),
        (lambda: cs.fit(MODEL, Y).forecast(2, level=95), "between 0 and 1"),
        (lambda: cs.fit(MODEL, Y).interpolate("1us"), "limit"),
        (lambda: cs.fit(MODEL, Y).paths(Y.index, 10**10), "limit"),
        (lambda: cs.fit(MODEL, Y).predict([3.0]), "Use dates"),
        (lambda: cs.loglik(cs.fit(MODEL, Y).model, Y, cs.Particle(10**11)), "limit"),
    ],
)
def test_invalid_arguments_raise_specific_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_missing_value_sentinel_warns():
    with pytest.warns(UserWarning, match=r"y.replace\(-200, np.nan\)"):
        cs.fit(MODEL, Y.mask(Y.index.day == 9, -200))


def test_ambiguous_positional_alignment_raises():
    frame = Y.reset_index().assign(x=np.arange(56) % 3)
    model = MODEL + cs.Regression("x")
    assert_allclose(fit_and_forecast(frame["delays"][::-1], t=frame["time"]), fit_and_forecast(Y))
    with pytest.raises(ValueError, match="may not match"):
        cs.fit(model, Y[::-1], X=frame[["x"]])
    by_dates = cs.fit(model, Y[::-1], X=frame).coefficients()
    assert_allclose(by_dates, cs.fit(model, Y, X=frame[["x"]]).coefficients())
    with pytest.raises(ValueError, match="Subtract 1e"):
        cs.fit(model, Y, X=frame[["x"]] + 1e7)
    fit = cs.fit(
        cs.OU(family=cs.Poisson()), pd.Series([1, 2, 3, None, 2]), exposure=[1, 1, 1, None, 1]
    )
    with pytest.raises(ValueError, match="row 3"):
        fit.fill()


def test_polars_needs_no_pyarrow():
    code = """
import sys
sys.modules["pyarrow"] = None
import datetime, polars as pl, composable_ssm as cs
ends = datetime.date(2020, 6, 1), datetime.date(2020, 6, 9)
times = pl.datetime_range(*ends, time_zone="Europe/Paris", eager=True)
frame = pl.DataFrame({"time": times, "y": [1, 2, None, 4, 3, 5, 7, 6, 8]})
print(cs.fit(cs.Brownian(), frame).forecast(1).index[0])
"""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert process.stdout.strip() == "2020-06-10 00:00:00+02:00", process.stderr


def test_empty_rows_are_dropped_from_covariates_too():
    frame = Y.reset_index().assign(x=np.arange(56) % 3)
    padded = frame.reindex([-1, *range(56), -1]).reset_index(drop=True)
    model = MODEL + cs.Regression("x")
    expected = cs.fit(model, Y, X={"x": frame["x"].to_numpy()}).coefficients()
    for X in (padded, padded["x"], {"x": padded["x"].to_numpy()}):
        assert_frame_equal(cs.fit(model, padded[["time", "delays"]], X=X).coefficients(), expected)


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_labels_become_indicators(dtype, tmp_path):
    sky = pd.Series(np.array(["sun", "rain", "snow"])[np.arange(56) % 5 % 3], Y.index, dtype, "sky")
    dummies = pd.get_dummies(sky, "sky", "=").iloc[:, 1:]
    expected = cs.fit(MODEL + cs.Regression(dummies.columns), Y, X=dummies)
    cs.fit(MODEL + cs.Regression("sky"), Y, X=sky.to_frame()).save(tmp_path / "fit")
    fit = cs.load(tmp_path / "fit")
    assert_frame_equal(fit.coefficients(), expected.coefficients())
    forecast = expected.forecast(2, X={"sky=snow": [0, 1], "sky=sun": 0})
    assert_frame_equal(fit.forecast(2, X={"sky": ["rain", "snow"]}), forecast)
    update = fit.stream().update(forecast.index[0], 1.0, X={"sky": "rain"})
    assert update.mean == pytest.approx(forecast.iloc[0, 0], abs=forecast["sd"].iloc[0] / 10)
    assert len(cs.backtest(cs.suggest, Y, 2, 2, X=sky.to_frame())) == 4
    panel = cs.Panel(pd.concat([Y, sky], axis=1).assign(key=1), value="delays", keys="key")
    assert_allclose(
        cs.fit(MODEL + cs.Regression("sky"), panel, pool="none").coefficients(),
        expected.coefficients(),
        atol=0.1,
    )
    with pytest.raises(ValueError, match=r"'hail', a level that the model has not met"):
        fit.forecast(1, X={"sky": "hail"})
    with pytest.raises(ValueError, match="decimal=','"):
        cs.fit(MODEL + cs.Regression("x"), Y, X={"x": ["1,5", "2"] * 28})


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("P0.5D", 0.5),
        ("PT1.5H", 1 / 16),
        ("P1W2DT12H", 9.5),
        ("PT90M", 1 / 16),
        ("1h 30min", 1 / 16),
        ("1 days 12:00:00", 1.5),
        ("90m", 1 / 16),
        *[
            (text, None)
            for text in ("P3M", "P1Y", "1,5h", "1 5h", "1-2h", "1.2.3h", "", "nat", "P")
        ],
    ],
)
def test_duration_strings_parse_or_raise(text, days):
    if days is None:
        with pytest.raises(ValueError, match="duration"):
            cs.Days(text)
    else:
        assert cs.Days(text) == days


def test_histogram_priors_differ():
    first_prior, second_prior = (
        stats.rv_histogram((counts, [1, 2, 3]), density=False)() for counts in ([1, 2], [2, 1])
    )
    assert cs.OU(first_prior) == cs.OU(first_prior) != cs.OU(second_prior)


def test_plot_aligns_with_existing_pandas_axes():
    y = Y.asfreq("D")
    ax = y.plot()
    plotted_points = ax.lines[0].get_xydata()
    cs.fit(MODEL, y).plot(5, ax=ax)
    assert_allclose(ax.lines[1].get_xydata(), plotted_points[y.notna()])
    assert plotted_points[-1, 0] + 5 <= ax.get_xlim()[1] < plotted_points[-1, 0] + 10
