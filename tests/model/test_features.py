"""Features, against columns computed by pandas."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs

FEATURES = [
    cs.Lag("x", "3D"),
    cs.EWMA("x", "2D"),
    cs.Log("x"),
    cs.Lag(cs.EWMA(cs.Log("x"), "1D"), "1D"),
]


class RollingMax(cs.Feature):
    width: float

    @property
    def lookback(self):
        return self.width

    def evaluate(self, times, values):
        return np.array([values[(times > t - self.width) & (times <= t)].max() for t in times])


class Powers(cs.Basis):
    column: object
    center: float | None = None
    process: cs.Process = cs.Constant()

    @property
    def labels(self):
        return ["linear", "square"]

    @property
    def covariates(self):
        return (self.column,)

    def fit_design(self, times, X):
        if self.center is not None:
            return self
        return Powers(self.column, float(X[self.column].mean()), self.process)

    def evaluate(self, times, X):
        return np.power.outer(X[self.column] - self.center, [1, 2])


def simulate_uneven(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    minutes = rng.integers(300, 2500, row_count).cumsum()
    index = pd.Timestamp("2024-01-01") + pd.to_timedelta(minutes, "min")
    X = pd.DataFrame({"x": rng.gamma(4, 1, row_count)}, index)
    return X["x"].rename("y") + rng.normal(size=row_count), X


def shift_by_time(column, delay):
    shifted = column.reindex(column.index - pd.Timedelta(delay), method="ffill")
    return shifted.set_axis(column.index).fillna(column.iloc[0])


def smooth_by_time(column, timescale):
    halflife = pd.Timedelta(timescale) * np.log(2)
    return column.ewm(halflife=halflife, times=column.index, adjust=False).mean()


def compute_expected_columns(X):
    x = X["x"]
    nested = shift_by_time(smooth_by_time(np.log(x), "1D"), "1D")
    columns = shift_by_time(x, "3D"), smooth_by_time(x, "2D"), np.log(x), nested
    return pd.DataFrame(dict(zip("abcd", columns, strict=True)))


def build_model(columns, family=None):
    effect = cs.Regression(columns, cs.Constant(0.0, 2.0))
    return cs.OU(1.0, "3D", family=family or cs.Gaussian(1.0)) + effect


def evaluate_feature(feature, X, times=None):
    model = cs.Regression(feature, cs.Constant(1.0, 0.0), family=cs.Gaussian(1.0))
    return cs.simulate(model, X.index if times is None else times, X=X)["signal"]


def test_features_equal_pandas_on_uneven_times():
    X = simulate_uneven()[1]
    for feature, (_, expected) in zip(FEATURES, compute_expected_columns(X).items(), strict=True):
        assert_allclose(evaluate_feature(feature, X), expected, rtol=1e-6)
        # Rows of X at other times are history too.
        assert_allclose(evaluate_feature(feature, X, X.index[50::3]), expected[50::3], rtol=1e-6)


@pytest.mark.parametrize(
    ("index", "delay", "steps"),
    [
        (pd.date_range("2020-01-01", periods=30, freq="MS"), "30D", 1),
        (pd.date_range("2020-01-31", periods=30, freq="ME"), "91D", 3),
        (pd.date_range("2019-01-01", periods=30, freq="QS"), "year", 4),
        (pd.date_range("2024-03-20", periods=30, freq="D", tz="Europe/London"), "2D", 2),
        (pd.date_range("2024-01-01", periods=30, freq="10min"), "30min", 3),
        (pd.Index(0.1 * np.arange(30)), 0.3, 3),
        (pd.date_range("2024-01-01", periods=30), "-2D", -2),
    ],
)
def test_lag_matches_rows_on_calendars(index, delay, steps):
    X = pd.DataFrame({"x": np.arange(30.0)}, index)
    actual = evaluate_feature(cs.Lag("x", delay), X, index[5:-5])
    assert_allclose(
        actual, X["x"].shift(steps)[5:-5].to_numpy() if steps < 0 else np.arange(5, 25) - steps
    )


@pytest.mark.parametrize("family", [cs.Gaussian(1.0), cs.Poisson()], ids=repr)
def test_forecasts_updates_streams_and_files_keep_the_history(family, tmp_path):
    y, X = simulate_uneven()
    y = y.abs().round()
    columns = compute_expected_columns(X)
    actual = cs.fit(build_model(FEATURES, family), y[:90], X=X[:90])
    expected = cs.fit(build_model(list("abcd"), family), y[:90], X=columns[:90])
    pairs = [(actual, expected)]
    pairs.append(
        (actual.update(y[90:100], X=X[90:100]), expected.update(y[90:100], X=columns[90:100]))
    )
    streams = actual.stream(), expected.stream()
    for stream, table in zip(streams, (X, columns), strict=True):
        stream.update(y[90:95], X=table[90:95])
        for time in y.index[95:100]:
            stream.update(time, y[time], X=dict(table.loc[time]))
    for (result, reference), start in zip([*pairs, streams], (90, 100, 100), strict=True):
        result.save(tmp_path / "result")
        expected_table = reference.predict(y.index[start:], X=columns[start:])
        for version in (result, copy.deepcopy(result), cs.load(tmp_path / "result")):
            assert_allclose(
                version.predict(y.index[start:], X=X[start:]), expected_table, rtol=1e-5
            )


def test_backtest_equals_that_of_precomputed_columns():
    y, X = simulate_uneven()
    actual = cs.backtest(build_model(FEATURES), y, "5D", 2, X=X)
    expected = cs.backtest(build_model(list("abcd")), y, "5D", 2, X=compute_expected_columns(X))
    assert_allclose(actual["mean"], expected["mean"], rtol=1e-5)


def test_panels_keep_a_history_for_each_series(tmp_path):
    rng = np.random.default_rng(1)
    index = pd.date_range("2024-01-01", periods=40, name="ds")
    tables = [
        pd.DataFrame({"x": rng.gamma(4, 1, 40), "y": rng.normal(size=40)}, index) for _ in "pq"
    ]
    tables = [table.join(compute_expected_columns(table)) for table in tables]
    frame = pd.concat(tables, keys=list("pq"), names=["unique_id"]).reset_index()
    first, second, future = (
        frame[frame["ds"].isin(part)] for part in (index[:30], index[30:35], index[35:])
    )
    forecasts = []
    for columns in (FEATURES, list("abcd")):
        fit = cs.fit(build_model(columns), first, pool="none")
        stream = fit.stream()
        stream.update(second)
        stream.save(tmp_path / "stream")
        results = fit.update(second), cs.load(tmp_path / "stream")
        forecasts.append([result.forecast(5, X=future) for result in results])
    assert_allclose(*forecasts, rtol=1e-5)


def test_a_delay_as_long_as_the_horizon_needs_no_future_covariates():
    index = pd.date_range("2024-01-01", periods=40)
    X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=40)}, index)
    y = 2 * X["x"].shift(3)
    fit = cs.fit(
        cs.Regression(cs.Lag("x", "3D"), cs.Constant(2.0, 0.0), family=cs.Gaussian(0.1)), y, X=X
    )
    for result in (fit, fit.stream()):
        assert_allclose(result.forecast(3)["mean"], 2 * X["x"][-3:])
        with pytest.raises(
            ValueError, match=r"unknown at time 2024-02-13.*missing at time 2024-02-10"
        ):
            result.forecast(4)
        with pytest.raises(ValueError, match="missing at time 2024-02-10"):
            result.predict(["2024-02-20"], X={"x": 1.0})


def test_a_stream_keeps_only_the_rows_that_its_features_need(tmp_path):
    index = pd.date_range("2024-01-01", periods=3000)
    X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=3000)}, index)
    stream = cs.fit(build_model(cs.Lag("x", "3D")), X["x"][:20], X=X[:20]).stream()
    stream.update(X["x"][20:], X=X[20:])
    stream.save(tmp_path / "stream")
    assert (tmp_path / "stream").stat().st_size < 10_000


def test_late_rows_correct_the_features_of_later_ones():
    y, X = simulate_uneven(40)
    table = X.assign(y=y, unique_id="p").rename_axis("ds").reset_index()
    model = build_model(FEATURES)
    for fit, update in (
        (cs.fit(model, y[:30], X=X[:30]), lambda s, rows: s.update(y.iloc[rows], X=X.iloc[rows])),
        (cs.fit(model, table[:30], pool="none"), lambda s, rows: s.update(table.iloc[rows])),
    ):
        in_order = fit.stream()
        update(in_order, slice(30, 35))
        shuffled = fit.stream(lateness="10D")
        for row in (30, 33, 32, 31, 34):
            update(shuffled, [row])
        expected = in_order.predict(y.index[35:], X=X[35:])
        assert_allclose(shuffled.predict(y.index[35:], X=X[35:]), expected)


def test_user_defined_feature_and_basis(tmp_path):
    y, X = simulate_uneven()
    peak = X["x"].rolling("4D").max()
    y = (peak - 5) ** 2 + np.random.default_rng(1).normal(0, 0.01, len(y))
    fit = cs.fit(cs.Constant() + Powers(RollingMax("x", 4.0)), y[:100], X=X[:100])
    fit.save(tmp_path / "fit")
    forecast = cs.load(tmp_path / "fit").predict(y.index[100:], X=X[100:])
    assert_allclose(forecast["mean"], y[100:], atol=0.05)
    assert fit.model.leaves[1].center == pytest.approx(peak[:100].mean())


def test_features_print_as_code_and_multiply_seasons():
    model = cs.Regression(FEATURES) + cs.Seasonal("7D", 1, when=cs.Lag("x", "1D"))
    assert eval(repr(model), vars(cs)) == model
    y, X = simulate_uneven(40)
    assert "regression[Lag('x', '3D')]" in cs.fit(model, y, X=X).states().columns.unique(0)


def test_tied_query_rows_keep_their_own_values():
    y, X = simulate_uneven()
    fit = cs.fit(build_model(cs.Log("x")), y, X=X)
    means = fit.predict([y.index[-1]] * 3, X={"x": [1.0, 2.0, 4.0]})["mean"].to_numpy()
    assert means[2] - means[1] == pytest.approx(means[1] - means[0])
    assert means[1] > means[0] + 1


def test_invalid_features_raise():
    y, X = simulate_uneven(20)
    with pytest.raises(ValueError, match="needs positive values"):
        cs.fit(build_model(cs.Log("x")), y, X=X - 4)
    with pytest.raises(ValueError, match="Lag delay=2 could mean hours or days"):
        cs.fit(build_model(cs.Lag("x", 2)), y, X=X)
    with pytest.raises(ValueError, match="EWMA timescale must be above 0"):
        cs.EWMA("x", 0)
    with pytest.raises(TypeError, match="one column name or feature, not Series"):
        cs.Log(X["x"])
    with pytest.raises(ValueError, match="X has no column 'z'"):
        cs.fit(build_model(cs.Lag("z", "1D")), y, X=X)
