"""Any order of calls on a ragged panel agrees with a single pass, and no origin sees later rows."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import composable_ssm as cs

DAYS = pd.date_range("2024-01-01", periods=44, name="ds")
TRAINING_DAY_COUNT = 32
SERIES_COUNT = 5
ENDED_KEY = 1


def simulate_wide(rng, *, has_zeros, has_common_trend):
    """Return true values, with NaN where series 0 has not started and where one has ended."""
    shape = len(DAYS), SERIES_COUNT
    values = (
        50 + rng.normal(size=shape) + has_common_trend * rng.normal(size=(len(DAYS), 1)).cumsum(0)
    )
    values = values.round(2)
    values[1:-1][rng.random(shape)[1:-1] < 0.1] = 0.0 if has_zeros else np.nan
    values[:, -1] = np.where(values[:, -1] > 0, values[:, -1], 50.0)
    values[TRAINING_DAY_COUNT - 8, ENDED_KEY] = 50.0
    values[TRAINING_DAY_COUNT - 7 :, ENDED_KEY] = np.nan
    if not has_zeros:
        values[:10, 0] = np.nan
    return pd.DataFrame(values, DAYS)


def make_long(wide):
    table = wide.melt(ignore_index=False, var_name="unique_id", value_name="y")
    return table.reset_index().dropna()


def assert_forecasts_agree(actual, expected, tolerance):
    """Compare means and sds, in units of the expected sd."""
    assert actual.index.equals(expected.index)
    errors = (actual - expected)[["mean", "sd"]].abs().max(axis=1)
    assert (errors <= tolerance * expected["sd"] + 1e-9).all(), pd.concat(
        [actual, expected], axis=1
    )


class PanelMachine(RuleBasedStateMachine):
    """The calls get rows that need the policy. The single pass gets the true values."""

    @initialize(
        seed=st.integers(0, 999),
        absent=st.sampled_from(["missing", "zero"]),
        ties=st.sampled_from([None, "sum"]),
        has_common_trend=st.booleans(),
    )
    def fit_panel(self, seed, absent, ties, has_common_trend):
        rng = np.random.default_rng(seed)
        wide = simulate_wide(rng, has_zeros=absent == "zero", has_common_trend=has_common_trend)
        self.truth = make_long(wide)
        self.rows = self.truth.query("y != 0")
        if ties:
            self.rows = pd.concat([self.rows.assign(y=self.rows["y"] / 2)] * 2)
        self.rows = self.rows.sample(frac=1, random_state=seed)
        self.policy = {"absent": absent, "ties": ties, "ended": [ENDED_KEY]}
        self.day_count = TRAINING_DAY_COUNT
        panel = cs.Panel(self.select_days(self.rows, 0), **self.policy)
        self.result = cs.fit(cs.suggest(panel), panel, progress=False)
        self.initial_file = pickle.dumps(self.result)
        self.stream = self.result.stream(guard=None)
        self.has_backtested = False

    def select_days(self, table, first_day):
        return table[table["ds"].isin(DAYS[first_day : self.day_count])]

    @precondition(lambda self: self.day_count < len(DAYS))
    @rule(
        day_count=st.integers(1, 6),
        key_dtype=st.sampled_from([int, str]),
        is_replayed=st.booleans(),
    )
    def add_days(self, day_count, key_dtype, is_replayed):
        first_day = self.day_count
        self.day_count = min(first_day + day_count, len(DAYS))
        rows = self.select_days(self.rows, first_day).astype({"unique_id": key_dtype})
        self.stream.update(rows)
        for _ in range(1 + is_replayed):
            self.result = self.result.update(rows)

    @rule()
    def restart_stream(self):
        self.stream = self.result.stream(guard=None)

    @rule(by=st.sampled_from([None, []]), horizon=st.integers(1, 6))
    def forecast_and_pickle(self, by, horizon):
        for result in (self.result, self.stream):
            result.forecast(horizon, by=by)
        self.result, self.stream = pickle.loads(pickle.dumps((self.result, self.stream)))

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "saved"
            self.result.save(path)
            self.result = cs.load(path)
            self.stream.save(path)
            self.stream = cs.load(path)

    @precondition(lambda self: not self.has_backtested)
    @rule(value=st.sampled_from([-5.0, 0.0, 1e4]), key=st.sampled_from([0, ENDED_KEY, 99]))
    def backtest_with_changed_future(self, value, key):
        self.has_backtested = True
        extra_row = pd.DataFrame({"ds": DAYS[-2:-1], "unique_id": key, "y": value})
        rows = self.rows[(self.rows["ds"] != DAYS[-2]) | (self.rows["unique_id"] != key)]
        panel = cs.Panel(pd.concat([rows, extra_row]), **self.policy)
        origins = [DAYS[TRAINING_DAY_COUNT - 1]]
        run = cs.backtest(cs.suggest, panel, 3, origins, progress=False).droplevel("origin")
        expected = pickle.loads(self.initial_file).forecast(3).loc[run.index]
        assert len(run) >= 3
        assert_allclose(run[expected.columns], expected)

    def teardown(self):
        if not hasattr(self, "has_backtested"):
            return
        single_pass = pickle.loads(self.initial_file)
        if self.day_count > TRAINING_DAY_COUNT:
            later = self.select_days(self.truth, TRAINING_DAY_COUNT)
            single_pass = single_pass.update(cs.Panel(later, absent="missing", ties="repeats"))
        expected = single_pass.forecast(2)
        assert_forecasts_agree(self.result.forecast(2), expected, 1e-6)
        assert_frame_equal(self.result.forecast(2, by=[]), single_pass.forecast(2, by=[]))
        # A stream holds the parameters at their estimates, and approximates shared terms.
        assert_forecasts_agree(self.stream.forecast(2), expected, 0.35)
        assert (self.stream.forecast(1).loc[ENDED_KEY] == 0).all(axis=None)


@pytest.mark.filterwarnings("ignore:.*starts after the origin")
def test_any_order_of_calls_agrees_with_a_single_pass(request):
    is_long = request.config.getoption("hypothesis_profile") == "long"
    limits = settings(
        max_examples=100 if is_long else 3, stateful_step_count=8, phases=[Phase.generate]
    )
    run_state_machine_as_test(PanelMachine, settings=limits)
