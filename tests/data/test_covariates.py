"""Missing, static and optional covariates, and the forms in which X is accepted."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import composable_ssm as cs

WEEKS = pd.date_range("2024-01-07", periods=44, freq="7D", name="week")
MODEL = cs.Constant() + cs.Regression("x")


def simulate_series(row_count=200):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=row_count)}, pd.date_range("2024", periods=row_count))
    return 3 + X["x"] + rng.normal(0, 0.1, row_count), X


def simulate_table():
    """Return the past and future rows of four stores, whose sales fall by 30 per unit of price."""
    rng = np.random.default_rng(1)
    frame = pd.MultiIndex.from_product([list("abcd"), WEEKS], names=["store", "week"]).to_frame(
        False
    )
    frame["price"] = rng.uniform(1, 3, len(frame))
    frame["area"] = frame["store"].map({"a": 1.0, "b": 2.0, "c": 4.0, "d": 3.0})
    frame["sales"] = 200 - 30 * frame["price"] + 5 * frame["area"] + rng.normal(0, 2, len(frame))
    is_past = frame["week"] < WEEKS[40]
    return frame[is_past], frame[~is_past]


def build_panel(frame, **options):
    return cs.Panel(frame, time="week", value="sales", keys="store", **options)


@pytest.mark.parametrize("family", [cs.Gaussian(), cs.LogNormal()], ids=repr)
def test_imputed_rows_do_not_bias_the_effect_or_the_noise(family):
    signal, X = simulate_series()
    y = np.exp(signal) if isinstance(family, cs.LogNormal) else signal
    X.iloc[::4] = np.nan
    model = MODEL.with_family(family)
    first = cs.fit(model, y[:100], X=X[:100])
    for fit in (cs.fit(model, y, X=X), first.update(y[100:], refit=True, X=X[100:])):
        assert fit.coefficients()["mean"].iloc[0] == pytest.approx(1.0, abs=0.03)
        assert fit.params["observation.sd"] == pytest.approx(0.1, abs=0.02)
        assert fit.forecast(1, X={"x": 0.0})["sd"].iloc[0] < 0.15 * y.median()


def test_an_imputed_row_counts_for_less_but_still_counts():
    y, X = simulate_series(40)
    model = cs.Constant(0, 10, family=cs.Gaussian(1.0)) + cs.Regression("x", cs.Constant(1, 0))
    incomplete = X.mask(X.index.to_series().eq(X.index[20]), axis=0)
    changed = y + 10 * (y.index == y.index[20])

    def compute_shift(table):
        before, after = (cs.fit(model, v, X=table).forecast(1, X={"x": 0}) for v in (y, changed))
        return (after - before)["mean"].iloc[0]

    assert 0.1 < compute_shift(incomplete) / compute_shift(X) < 0.7


def test_counts_with_a_missing_strong_covariate_are_ignored_and_kept(tmp_path):
    signal, X = simulate_series(100)
    y = pd.Series(np.random.default_rng(2).poisson(np.exp(3 + signal)), X.index)
    X.iloc[::5] = np.nan
    cs.fit(MODEL.with_family(cs.NegativeBinomial()), y, X=X).save(tmp_path / "fit")
    fit = cs.load(tmp_path / "fit")
    assert fit.params["observation.size"] > 40  # the counts are Poisson
    assert_allclose(fit.fill(), y)


def test_missing_values_that_cannot_be_imputed_raise_or_warn():
    y, X = simulate_series(20)
    with pytest.raises(ValueError, match=r"X\['x'\] is missing in row 0"):
        cs.fit(MODEL, y, X=X * np.nan)
    with pytest.warns(UserWarning, match="missing at most observations"):
        cs.fit(MODEL, y, X=X[::3])
    stream = cs.fit(MODEL, y[:19], X=X).stream()
    with pytest.raises(ValueError, match=r"X\['x'\] is missing"):
        stream.update(y.index[19], 1.0, X={"x": np.nan})


def test_static_columns_are_not_asked_for_again():
    past, future = simulate_table()
    fit = cs.fit(cs.Constant() + cs.Regression(["price", "area"]), build_panel(past))
    without_area = future.drop(columns="area")
    expected = fit.forecast(4, X=future)
    assert_allclose(fit.forecast(4, X=without_area), expected)
    assert_allclose(fit.stream().forecast(4, X=without_area), fit.stream().forecast(4, X=future))
    X = {"price": 2.0}
    assert_allclose(
        fit.update(build_panel(without_area)).forecast(1, X=X),
        fit.update(build_panel(future)).forecast(1, X=X),
    )
    with pytest.raises(ValueError, match="price"):
        fit.forecast(4)
    with pytest.raises(ValueError, match=r"series 'b'.*X\['price'\] is missing.*2024-10-20"):
        fit.forecast(4, X=future.drop(future.index[5]))


def test_a_panel_with_a_missing_value_in_one_series_can_be_updated():
    past, future = simulate_table()
    past = past.assign(price=past["price"].mask(past.index == 7))
    fit = cs.fit(cs.Constant() + cs.Regression("price"), build_panel(past)).update(
        build_panel(future)
    )
    assert_allclose(fit.coefficients()["mean"], -30, atol=1.5)


def test_a_stream_asks_for_a_column_once_it_has_varied():
    y, X = simulate_series(20)
    model = cs.Constant(0, 10, family=cs.Gaussian(1.0)) + cs.Regression("x", cs.Constant(1, 1))
    stream = cs.fit(model, y[:19], X=0 * X).stream()
    assert_allclose(stream.forecast(1), stream.forecast(1, X={"x": 0.0}))
    stream.update(y.index[19], 3.0, X={"x": 1.0})
    with pytest.raises(ValueError, match="Pass X="):
        stream.forecast(1)


def test_suggest_tries_other_columns_as_optional_beside_the_model_without_them():
    past = simulate_table()[0].drop(columns="area")
    model = cs.suggest(build_panel(past.assign(note=[f"row {i}" for i in range(len(past))])))
    assert eval(repr(model), vars(cs)) == model
    readers = [repr(member) for member in model.members if member.columns_read]
    assert readers
    assert all("price" in text and "optional=True" in text for text in readers)
    expected = cs.suggest(build_panel(past.drop(columns="price"))).members
    assert tuple(member for member in model.members if not member.columns_read) == expected


def test_optional_covariates_are_used_only_with_future_values(tmp_path):
    past, future = simulate_table()
    panel = build_panel(past)
    model = cs.Constant() + cs.Regression("price", optional=True) | cs.Brownian()
    fit = cs.fit(model, panel)
    error = fit.forecast(4, X=future)["mean"].to_numpy() - future["sales"]
    assert np.abs(error).mean() < 4
    reference = cs.fit(cs.Brownian(), build_panel(past.drop(columns="price")))
    fit.save(tmp_path / "fit")
    for result in (fit, cs.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(result.forecast(4), reference.forecast(4))
    assert_allclose(fit["b"].forecast(4), reference["b"].forecast(4))
    assert_allclose(fit.stream().forecast(4), reference.stream().forecast(4))
    expected = reference.update(build_panel(future)).forecast(1)
    assert_allclose(fit.update(build_panel(future.drop(columns="price"))).forecast(1), expected)
    updated = fit.update(build_panel(future))
    assert_allclose(updated.forecast(1), expected)
    assert (updated.forecast(1, X={"price": 1.0})["mean"] > expected["mean"] + 15).all()


def test_backtest_reads_future_values_only_of_named_columns():
    past = simulate_table()[0]
    model = cs.Constant() + cs.Regression("price", optional=True)
    unnamed = cs.backtest(model, build_panel(past), 4, 1)
    assert_allclose(unnamed["mean"], cs.backtest(cs.Constant(), build_panel(past), 4, 1)["mean"])
    named = cs.backtest(model, build_panel(past, covariates="price"), 4, 1)
    assert np.abs(named["mean"] - named["y"]).mean() < 4
    chosen = []

    def choose_model(panel):
        chosen.append(cs.suggest(panel))
        return cs.Constant()

    cs.backtest(choose_model, build_panel(past), 4, 1)
    assert "price" not in repr(chosen[0])


def test_named_covariates_are_required():
    past = simulate_table()[0]
    text = repr(cs.suggest(build_panel(past, covariates=["price"])))
    assert "price" in text
    assert "area" not in text
    assert "optional" not in text
    with pytest.raises(ValueError, match="Did you mean 'price'"):
        build_panel(past, covariates=["prize"])


def test_every_call_accepts_times_and_keys_as_columns_of_X():
    y, X = simulate_series(30)
    shuffled = X.rename_axis("date").reset_index().sample(frac=1, random_state=0)
    assert cs.suggest(y, X=shuffled) == cs.suggest(y, X=X)
    fit = cs.fit(MODEL, y[:20], X=shuffled)
    expected = cs.fit(MODEL, y[:20], X=X).forecast(5, X=X)
    assert_allclose(fit.forecast(5, X=shuffled), expected)
    assert_allclose(fit.forecast(1, X=X.iloc[20]), expected[:1])
    assert_allclose(
        cs.backtest(MODEL, y, 5, 1, X=shuffled)["mean"], cs.backtest(MODEL, y, 5, 1, X=X)["mean"]
    )
    past = simulate_table()[0]
    X = past[["store", "week", "price"]]
    assert cs.suggest(build_panel(past), X=X) == cs.suggest(build_panel(past, covariates="price"))
