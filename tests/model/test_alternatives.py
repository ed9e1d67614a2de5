import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import composable_ssm as cs


def make_exponential_series(seed=0, count=150):
    rng = np.random.default_rng(seed)
    logs = 3 + 0.02 * np.arange(count) + rng.normal(0, 0.08, count)
    return pd.Series(np.exp(logs), pd.date_range("2022-01-03", periods=count))


def test_alternatives_are_a_set_of_sums_that_prints_factored():
    a = cs.Brownian()
    b = cs.Trend()
    c = cs.OU()
    assert set(((a | b) + (a | b)).members) == {a + a, a + b, b + a, b + b}
    assert repr((a + c) | (b + c)) == "(Brownian() | Trend()) + OU()"
    assert set((a + c | b + c).leaves) == {a, b, c}
    for function in (cs.loglik, cs.filter, cs.simulate):
        with pytest.raises(ValueError, match="one member"):
            function(a | b, make_exponential_series())


def test_best_candidate_gets_the_highest_weight():
    model = (cs.Constant() | cs.Trend()).with_family(cs.Gaussian() | cs.LogNormal())
    fit = cs.fit(model, make_exponential_series(count=400))
    assert fit.weights.index[0] == repr(cs.Trend(family=cs.LogNormal()))
    assert fit.weights.sum() == pytest.approx(1)
    assert not any(isinstance(candidate.model.leaves[0], cs.Constant) for candidate in fit.members)
    assert fit.model == fit.best.model


def test_predictions_paths_and_saving_use_the_mixture(tmp_path):
    noise = cs.Gaussian(3.0)
    model = cs.Constant(1.0, 0.0, family=noise) | cs.Constant(-1.0, 0.0, family=noise)
    fit = cs.fit(model, np.random.default_rng(0).normal(0, 3, 30), t=range(30))
    means = [candidate.params["constant.initial_mean"] for candidate in fit.members]
    forecast = fit.forecast(1)
    assert len(means) == 2
    assert fit.weights @ stats.norm.cdf(forecast["upper"].item(), means, 3) == pytest.approx(0.975)
    assert fit.paths([30], 40_000).to_numpy().std() == pytest.approx(forecast["sd"].item(), 0.015)
    assert_allclose(fit.stream().forecast(1), forecast)
    fit.save(tmp_path / "fit")
    assert_frame_equal(cs.load(tmp_path / "fit").forecast(1), forecast)


def test_candidate_with_incompatible_support_is_dropped():
    fit = cs.fit(cs.Brownian(family=cs.Gaussian() | cs.LogNormal()), make_exponential_series() - 50)
    assert [type(candidate.model.family) for candidate in fit.members] == [cs.Gaussian]


def test_suggested_model_works_with_sample_backtest_and_fit():
    y = make_exponential_series(count=40)
    model = cs.suggest(y)
    assert cs.sample(model, y, draws=100, seed=0).forecast(1)["mean"].item() == pytest.approx(
        45, 0.15
    )
    assert cs.backtest(model, y, 3, 2).scores()["mae"] < 6
    assert len(cs.fit(model, y).components()) == 40


def test_suggested_model_for_sparse_counts_allows_a_count_of_two():
    y = (
        make_exponential_series(count=60) * 0 + (np.random.default_rng(0).random(60) < 0.12)
    ).astype(int)
    update = cs.fit(cs.suggest(y), y).stream().update(y.index[-1] + pd.Timedelta("1D"), 2)
    assert 1e-4 < update.p_value < 0.2


def test_short_fit_forecast_sd_approximates_the_posterior():
    truth = cs.Trend(0.2, 0.1, 20.0, 0.0, 1.0, 0.0, 0.3, family=cs.Gaussian(1.0))
    y = cs.simulate(truth, np.arange(24.0), seed=1)["y"]
    fit = cs.fit(cs.Trend(), y)
    results = cs.fit(fit.model, y), fit, cs.sample(cs.Trend(), y, seed=0)
    plug_in_sd, fit_sd, posterior_sd = (result.forecast(12)["sd"].iloc[-1] for result in results)
    assert abs(fit_sd - posterior_sd) < abs(plug_in_sd - posterior_sd) / 2


def test_whittle_is_close_to_the_exact_estimates():
    truth = cs.OU(2.0, 8.0, family=cs.Gaussian(0.5))
    y = cs.simulate(truth, np.arange(3000.0), seed=0)["y"].sample(frac=0.9, random_state=0)
    exact, whittle = (cs.fit(cs.OU(), y, estimator) for estimator in ("map", "whittle"))
    # Half the 99% point of chi-squared, for three parameters.
    assert 0 < exact.loglik - whittle.loglik < 5.7
    with pytest.raises(ValueError, match="even grid"):
        cs.fit(cs.OU(), y.set_axis(y.index**1.5), "whittle")


def test_short_count_fit_quantiles_match_its_paths():
    y = pd.Series(np.random.default_rng(0).negative_binomial(8, 0.04, 60))
    fit = cs.fit(cs.Brownian(family=cs.NegativeBinomial()), y)
    path_quantiles = fit.paths([70], 200_000).quantile([0.025, 0.5, 0.975], axis=1)
    assert_allclose(fit.predict([70])[["lower", "median", "upper"]], path_quantiles.T, 0.025)
