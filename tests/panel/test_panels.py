import operator
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, wait
from numpy.testing import assert_allclose
from oracles import compute_prior_moments
from scipy import linalg, stats

import composable_ssm as cs
from composable_ssm.inference.predictive.predictor import Predictor
from composable_ssm.panel import estimator
from composable_ssm.panel.aggregation.paths import JointPathSampler
from composable_ssm.panel.factors import solver

KEYS = pd.MultiIndex.from_product([["north", "south"], [1, 2, 3]], names=["region", "store"])


def make_long_frame(series, **columns):
    frame = (
        pd.concat(series, names=[*KEYS.names, "time"]).rename("y").reset_index().assign(**columns)
    )
    return frame.sample(frac=1, random_state=0)


def make_panel(frame, **inputs):
    return cs.Panel(frame, time="time", value="y", keys=list(KEYS.names), **inputs)


def make_irregular_series(common_start=False):
    rng = np.random.default_rng(0)
    times = [np.sort(rng.uniform(i, 20, 14 - i).round(1)) for i in range(6)]
    times = [np.r_[0.0, t] if common_start else t for t in times]
    return {
        key: pd.Series(np.sin(t / 2) + rng.normal(1, 0.5, len(t)), t)
        for key, t in zip(KEYS, times, strict=True)
    }


SERIES_MODEL = cs.Brownian(0.1, 0.02, 1.0, 2.0, family=cs.Gaussian(0.3)) + cs.Matern(1.5, 0.3, 2.0)
GLOBAL_FACTOR = cs.OU(0.8, 4.0, 0.5) + cs.Seasonal(6.0, 1, cs.OU(0.3, 30.0))
REGIONAL_FACTOR = cs.Brownian(0.2, 0.0, 0.0, 0.0)
FACTOR_MODEL = (
    cs.Shared(GLOBAL_FACTOR, loadings="equal")
    + SERIES_MODEL
    + cs.Shared(REGIONAL_FACTOR, "region", "equal", name="regional")
)


def compute_dense_panel_posterior(series, at):
    """Return the joint mean and covariance of all signals at ``at``, and the log-likelihood."""
    times = [values.index.to_numpy() for values in series.values()]

    def compute_prior(left, right):
        means = []
        blocks = []
        for i, s in enumerate(left):
            row = []
            for j, t in enumerate(right):
                terms = [(GLOBAL_FACTOR, min(values[0] for values in times))] + [
                    (SERIES_MODEL, times[i][0])
                ] * (i == j)
                terms += [
                    (REGIONAL_FACTOR, min(values[0] for values in times[i // 3 * 3 :][:3]))
                ] * (i // 3 == j // 3)
                term_moments = [
                    compute_prior_moments(model.leaves, origin, s, t) for model, origin in terms
                ]
                row.append(sum(term_result[1] for term_result in term_moments))
                means += [sum(term_result[0] for term_result in term_moments)] * (i == j)
            blocks.append(row)
        return np.concatenate(means), np.block(blocks)

    mean, covariance = compute_prior(times, times)
    covariance += 0.09 * np.eye(len(mean))
    y = np.concatenate(list(series.values()))
    query_times = [np.array(at)] * 6
    start, cross = compute_prior(query_times, times)
    values = compute_prior(query_times, query_times)[1]
    weights = linalg.solve(covariance, cross.T).T
    return (
        start + weights @ (y - mean),
        values - weights @ cross.T,
        stats.multivariate_normal(mean, covariance).logpdf(y),
    )


@pytest.mark.parametrize("way", ["elimination", "joint", "iteration"])
def test_shared_terms_equal_the_dense_calculation(way, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_DENSE_NODES", 1500 * (way == "elimination"))
    series = make_irregular_series(common_start=way == "joint")
    at = [4.6, 10.0, 23.0]
    fit = cs.fit(FACTOR_MODEL, make_panel(make_long_frame(series)))
    assert (fit.core.best.factor_posteriors[0]._joint_smoother is not None) == (way == "joint")
    mean, covariance, loglik = compute_dense_panel_posterior(series, at)
    # The sd of a variance from 200 draws is a tenth of it.
    exact_tolerance = 1e-8
    sampling_tolerance = 0.3
    actual = fit.predict(at, kind="mean")
    assert_allclose(actual["mean"], mean, 1e-8 if way != "iteration" else 1e-5)
    assert_allclose(
        actual["sd"] ** 2,
        np.diag(covariance),
        sampling_tolerance if way == "iteration" else exact_tolerance,
    )
    assert_allclose(fit["south", 2].predict(at)["mean"], actual.loc[("south", 2), "mean"], 1e-5)
    assert_allclose(
        fit["south", 2].components(at).xs("mean", axis=1, level=1).sum(axis=1), mean[12:15], 1e-5
    )
    for by, membership in (
        (["region"], np.kron(np.eye(2), np.ones(3))),
        ([], np.ones((1, 6))),
        ("store", np.tile(np.eye(3), 2)),
    ):
        sums = np.kron(membership, np.eye(3))
        variance = np.diag(sums @ covariance @ sums.T) + 0.09 * sums.sum(axis=1)
        totals = fit.predict(at, by=by)
        assert_allclose(totals["mean"], sums @ actual["mean"], 1e-12)
        assert_allclose(
            totals["sd"] ** 2,
            variance,
            {"elimination": exact_tolerance, "joint": 0.12}.get(way, sampling_tolerance),
        )
        assert_allclose(
            fit.paths(at, 3000, by=by).var(axis=1),
            variance,
            sampling_tolerance if way == "iteration" else 0.1,
        )
    if way == "iteration":
        assert "likelihood is approximate" in str(fit.summary())
    else:
        assert fit.loglik == pytest.approx(loglik, abs=1e-7)
    with pytest.raises(ValueError, match="cannot stream"):
        fit["north", 1].stream()


@pytest.mark.parametrize("family", [cs.Gaussian(), cs.NegativeBinomial()])
def test_no_pooling_is_separate_fits(family):
    series = {key: (values.abs() * 20).round() for key, values in make_irregular_series().items()}
    model = cs.Brownian(family=family) + cs.Regression("x")
    frame = make_long_frame(series, x=lambda f: np.cos(f["time"]))
    fit = cs.fit(model, make_panel(frame), pool="none")
    future = fit.forecast(2, freq=1.0, X={"x": [0.0, 1.0]})
    for key, y in series.items():
        single_fit = cs.fit(model, y, X={"x": np.cos(y.index)})
        assert_allclose(
            future.loc[key, "mean"],
            single_fit.predict(future.loc[key].index, X={"x": [0.0, 1.0]})["mean"],
            0.03,
        )
        assert future.loc[key].index[0] == frame["time"].max() + 1
        series_prediction = fit[key].predict(future.loc[key].index, X={"x": [0.0, 1.0]})
        assert_allclose(series_prediction, future.loc[key], 1e-6)
    assert_allclose(
        fit.forecast(2, freq=1.0, by=[], X={"x": [0.0, 1.0]})["mean"],
        future["mean"].groupby("time").sum(),
    )


def test_complete_pooling_maximizes_the_summed_loglik():
    series = make_irregular_series()
    model = cs.OU(mean=1.0)
    fit = cs.fit(model, make_panel(make_long_frame(series)), "mle", pool="complete")
    assert (fit.params.nunique() == 1).all()
    best = fit["north", 1].model
    assert fit.loglik == pytest.approx(sum(cs.loglik(best, y) for y in series.values()))
    for name in ("ou.sd", "ou.timescale", "observation.sd"):
        for factor in (0.95, 1.05):
            perturbed = best({name: best.parameters[name] * factor})
            assert sum(cs.loglik(perturbed, y) for y in series.values()) < fit.loglik


def test_the_population_is_recovered():
    rng = np.random.default_rng(0)
    t = np.arange(80.0)
    sds = np.exp(rng.normal(0, 0.5, 120))
    noises = 0.5 * np.exp(rng.normal(0, 0.2, 120))
    wide = pd.DataFrame(
        {
            i: cs.simulate(cs.OU(sds[i], 6.0, 50.0, family=cs.Gaussian(noises[i])), t, seed=i)["y"]
            for i in range(120)
        }
    )
    actual = cs.fit(cs.OU(), cs.Panel(wide)).population
    assert_allclose(actual["median"], [1.0, 6.0, 0.5], 0.15)
    assert_allclose(actual["width"][["ou.sd", "observation.sd"]], [0.5, 0.2], atol=0.07)
    # Each series identifies its log timescale only to about ±0.4.
    assert actual["width"]["ou.timescale"] < 0.25


@pytest.mark.parametrize("process", [cs.OU(), cs.Constant()])
def test_short_series_gets_pooled_season_and_effects_at_its_scale(process):
    rng = np.random.default_rng(0)
    t = np.arange(40.0)
    x = rng.normal(size=40)
    sizes = np.geomspace(1, 1000, 20)
    truth = np.outer(10 + 2 * np.sin(2 * np.pi * t / 12) + x, sizes)
    wide = pd.DataFrame(truth + 0.2 * sizes * rng.normal(size=truth.shape), t)
    wide.loc[:31, [2, 17]] = np.nan
    model = cs.Brownian() + cs.Seasonal(12, 2, process) + cs.Regression("x")
    fit = cs.fit(model, cs.Panel(wide[:34.0]), X=pd.DataFrame({"x": x}, t))
    actual = fit.forecast(5, X={"x": x[35:]})["mean"].unstack(0)
    assert_allclose(actual[[2, 17]], truth[35:, [2, 17]], 0.08)


def make_sensor_panel(family, count=8, rows=150):
    rng = np.random.default_rng(1)
    times = np.sort(rng.uniform(0, 100, (count, rows)).round(2), axis=1)
    common = (
        cs.simulate(cs.OU(1.0, 8.0, family=cs.Gaussian(0.0)), times.ravel(), seed=0)["y"]
        .to_numpy()
        .reshape(times.shape)
    )
    loadings = np.linspace(0.6, 1.4, count)
    signal = 3 + loadings[:, None] * common
    frame = pd.DataFrame(
        {"time": times.ravel(), "node": np.arange(count).repeat(rows), "signal": signal.ravel()}
    )
    frame["y"] = family.sample(signal.ravel(), rng)
    is_held_out = (frame["node"] == 2) & frame["time"].between(30, 70)
    return (
        cs.Panel(frame.assign(y=frame["y"].mask(is_held_out)), "time", "y", "node"),
        frame[is_held_out],
        loadings,
    )


@pytest.mark.parametrize(
    ("family", "pool"),
    [
        (cs.Gaussian(0.2), "partial"),
        (cs.Gaussian(0.2), "none"),
        (cs.Gaussian(0.2), "complete"),
        (cs.Poisson(), "partial"),
        (cs.StudentT(0.15, 3.0), "partial"),
    ],
)
def test_shared_factor_imputes_a_missing_sensor(family, pool):
    panel, held_out, loadings = make_sensor_panel(family)
    fit = cs.fit(cs.Shared(cs.OU()) + cs.Constant(family=type(family)()), panel, pool=pool)
    actual = fit[2].predict(held_out["time"], kind="signal")
    errors = actual["mean"].to_numpy() - held_out["signal"]
    assert errors.std() < 0.35 * held_out["signal"].std()
    assert 0.7 < (errors**2 / actual["sd"].to_numpy() ** 2).mean() ** 0.5 < 1.4
    assert_allclose(fit.loadings["shared"] / fit.loadings["shared"].mean(), loadings, atol=0.1)
    params = fit[2].params
    assert params["shared.sd"] ** 2 / params["shared.timescale"] == pytest.approx(1 / 8, rel=0.35)
    assert len(fit.anomalies()) < 8
    assert not fit.fill().isna().any()
    assert "shared.loading" in fit[2].summary().index


@pytest.mark.parametrize("pool", ["none", "partial", "complete"])
def test_panel_posterior_agrees_with_the_fit(pool):
    panel = make_panel(make_long_frame(make_irregular_series()))
    model = cs.OU(timescale=3.0)
    posterior = cs.sample(model, panel, 200, pool=pool, seed=0)
    fit = cs.fit(model, panel, pool=pool)
    draws = [posterior[key].draws["ou.sd"] for key in KEYS]
    assert np.allclose(draws[0], draws[1]) == (pool == "complete")
    assert_allclose([np.median(series_draws) for series_draws in draws], fit.params["ou.sd"], 0.35)
    sampled, fitted = (result.forecast(2, by=[]) for result in (posterior, fit))
    assert_allclose(sampled["mean"], fitted["mean"], atol=0.2)
    assert (sampled["sd"] / fitted["sd"]).between(0.9, 1.3).all()


def test_shared_factor_posterior_agrees_with_the_fit(tmp_path):
    panel, held_out, _ = make_sensor_panel(cs.Gaussian(0.2), 4, 60)
    model = cs.Shared(cs.OU()) + cs.Constant()
    posterior = cs.sample(model, panel, 100, seed=0)
    fit = cs.fit(model, panel)
    assert_allclose(
        posterior[2].predict(held_out["time"]), fit[2].predict(held_out["time"]), atol=0.25
    )
    assert_allclose(posterior.forecast(1, by=[]), fit.forecast(1, by=[]), 0.2)
    assert "posterior is approximate" in str(posterior.summary())
    for result in (posterior, fit):
        result.save(tmp_path / "file")
        assert cs.load(tmp_path / "file").forecast(2).equals(result.forecast(2))


@pytest.mark.parametrize("pool", ["none", "partial"])
def test_failures_are_reported_and_the_rest_finish(pool, tmp_path):
    wide = pd.DataFrame(
        np.random.default_rng(0).poisson(9, (30, 3)), columns=["a", "b", "c"], dtype=float
    )
    wide = wide.assign(zeros=0, fives=5, empty=np.nan, negative=-1, text="x")
    with pytest.warns(UserWarning, match="2 series could not be fitted"):
        fit = cs.fit(cs.Brownian(family=cs.NegativeBinomial()), cs.Panel(wide), pool=pool)
    assert list(fit.failures.index) == ["negative", "text"]
    means = fit.forecast(1)["mean"].droplevel("time")
    assert_allclose(means, [9, 9, 9, 0, 5, 6.4, np.nan, np.nan], atol=1.5)
    with pytest.warns(UserWarning, match="lack 2 series"):
        assert fit.forecast(1, by=[])[["mean", "missing_series"]].iloc[0].tolist() == pytest.approx(
            [means.sum(), 2]
        )
    with pytest.raises(ValueError, match="-1 in row 0"):
        fit["negative"]
    assert "FAILED 'negative'" in str(fit.summary())
    assert fit.fill()[["a", "b"]].equals(wide[["a", "b"]].rename_axis(columns="series"))
    fit.save(tmp_path / "file")
    assert cs.load(tmp_path / "file").forecast(2).equals(fit.forecast(2))
    assert sum(ax.get_visible() for ax in fit.plot(3).axes) == 5


def test_future_inputs_are_matched_by_key():
    frame = make_long_frame(
        {key: (values.abs() * 5).round() for key, values in make_irregular_series().items()},
        area=lambda f: f["store"] * 2.0,
    )
    fit = cs.fit(cs.Constant(family=cs.Poisson()), make_panel(frame, exposure="area"))
    areas = pd.Series([2.0, 4.0, 6.0], pd.Index([1, 2, 3], name="store"))
    rates = fit.predict([30.0], exposure=1)["mean"]
    actual = fit.predict([30.0], exposure=areas)["mean"]
    assert_allclose(actual, rates * np.tile(areas, 2))
    assert_allclose(actual, frame.groupby(KEYS.names)["y"].mean(), 0.05)
    rows = KEYS.to_frame(index=False).assign(time=30.0, area=np.tile(areas, 2))
    assert_allclose(fit.predict([30.0], exposure=rows[::-1])["mean"], actual)
    with pytest.raises(ValueError, match="used exposure"):
        fit.forecast(1)


def test_suggest_and_backtest_support_late_starting_series():
    y = cs.datasets.delays()[:140]
    panel = cs.Panel(pd.DataFrame({"a": y, "b": 2 * y, "late": y[-12:]}))
    model = cs.suggest(panel)
    assert [leaf.period for leaf in model.leaves if isinstance(leaf, cs.Seasonal)] == [7]
    with pytest.warns(UserWarning, match="starts after the origin"):
        actual = cs.backtest(cs.Brownian(), panel, 7, 2, pool="none")
    single_fit = cs.backtest(cs.Brownian(), y, 7, 2)
    assert_allclose(actual.xs("a", level="series")["crps"], single_fit["crps"], 1e-2)
    assert list(actual.scores("series").index) == ["a", "b", "late"]


class CountingExecutor(ProcessPoolExecutor):
    batches = 0

    def submit(self, function, *arguments):
        self.batches += b"Batch" in pickle.dumps(arguments)
        return super().submit(function, *arguments)


def fit_and_forecast(executor):
    model = cs.Shared(cs.OU()) + cs.Brownian()
    return cs.fit(
        model, make_panel(make_long_frame(make_irregular_series())), executor=executor
    ).forecast(2, by="region")


def test_executors_give_identical_results_and_receive_data_once():
    with ThreadPoolExecutor(3) as threads, CountingExecutor(1, get_context("spawn")) as processes:
        assert fit_and_forecast(threads).equals(fit_and_forecast(None))
        assert fit_and_forecast(processes).equals(fit_and_forecast(None))
    assert processes.batches == 3


@contextmanager
def open_dask_client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_predictions_run_on_dask_for_as_long_as_it_is_open(monkeypatch, tmp_path):
    model = cs.Shared(cs.OU()) + (cs.Brownian() | cs.OU())
    panel = make_panel(make_long_frame(make_irregular_series()))

    def collect_predictions(fit):
        fit = fit.update(panel)
        times = fit.forecast(2).index.get_level_values(-1)[:2]
        return [fit.forecast(2), fit.forecast(2, by=[]), fit.paths(times, 5, by="region")]

    def matches_expected(fit):
        return all(map(pd.DataFrame.equals, collect_predictions(fit), expected, strict=True))

    expected = collect_predictions(cs.fit(model, panel, seed=0))
    with open_dask_client() as client:
        fit = cs.fit(model, panel, seed=0, executor=client)
        with monkeypatch.context() as patch:  # the worker processes are not patched
            patch.delattr(Predictor, "iterate_mixtures")
            patch.delattr(JointPathSampler, "_draw_series")
            assert matches_expected(fit)
        fit.save(tmp_path / "fit")
        assert matches_expected(pickle.loads(pickle.dumps(fit)))
    assert matches_expected(fit)
    assert matches_expected(cs.load(tmp_path / "fit"))


def test_dask_loses_nothing_when_a_worker_dies(monkeypatch):
    expected = fit_and_forecast(None)
    original_method = estimator.PanelEstimator._update_factors
    with open_dask_client() as client:
        killed = []

        def kill_worker_once(self, orders, done, *, optimize):
            if done == 2 and not killed:
                worker_address = next(iter(client.who_has(self.runner.batches[:1]).values()))[0]
                killed.append(client.run(os.getpid, workers=[worker_address])[worker_address])
                os.kill(killed[0], 9)
            return original_method(self, orders, done, optimize=optimize)

        monkeypatch.setattr(estimator.PanelEstimator, "_update_factors", kill_worker_once)
        submit = client.submit
        replaced_pids = []

        def kill_holders_and_submit(function, argument, *args, **kwargs):
            """Kill every worker that holds the fit, just as its prediction starts."""
            if function is operator.call and not replaced_pids:
                wait(argument)
                holders = client.who_has([argument])[argument.key]
                replaced_pids.extend(client.run(os.getpid, workers=list(holders)).values())
                for pid in replaced_pids:
                    os.kill(pid, 9)
            return submit(function, argument, *args, **kwargs)

        monkeypatch.setattr(client, "submit", kill_holders_and_submit)
        assert fit_and_forecast(client).equals(expected)
        assert killed
        assert replaced_pids


def test_constant_series_do_not_affect_the_population_prior():
    wide = pd.DataFrame(50 + np.random.default_rng(0).normal(size=(30, 5)).cumsum(axis=0))
    wide.iloc[:-1, 0] = np.nan
    expected, actual = (
        cs.fit(cs.Brownian(), cs.Panel(frame))[0].predict([30])
        for frame in (wide, wide.assign(five=5, none=0))
    )
    assert_allclose(actual, expected, 0.02)


def test_future_inputs_accept_sliced_frames_and_mappings():
    frame = make_long_frame(make_irregular_series(), x=lambda table: np.cos(table["time"]))
    fit = cs.fit(cs.Brownian() + cs.Regression("x"), make_panel(frame))
    rows = frame.groupby(KEYS.names).tail(1).assign(time=30.0)
    assert fit.predict([30.0], X=rows).equals(fit.predict([30.0], X=rows.reset_index(drop=True)))
    wide = pd.DataFrame({"a": [4, 6, 5], "b": [1, 3, 2]})
    fit = cs.fit(cs.Constant(family=cs.Poisson()), cs.Panel(wide), exposure={"b": 1, "a": 10})
    assert_allclose(fit.forecast(1, exposure={"b": 3, "a": 10})["mean"], [5, 6], 0.1)
