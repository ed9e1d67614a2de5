import io
import os
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import composable_ssm as cs
from composable_ssm._progress import create_progress_bar

MODEL = cs.Brownian(1.0, family=cs.Gaussian(1.0))
FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(size=(30, 2)), pd.date_range("2024", periods=30), ["y", "x"]
)


def test_dask_frames_and_series_keep_their_index():
    model = MODEL + cs.Regression("x")
    lazy = dd.from_pandas(FRAME, npartitions=3)
    expected = cs.fit(model, FRAME["y"].iloc[:20], X=FRAME).forecast(2, X=FRAME)
    for y, X in (lazy[["y"]], lazy), (lazy["y"], {"x": lazy["x"]}):
        actual = cs.fit(model, y.loc[:"2024-01-20"], X=X).forecast(2, X=X)
        assert_frame_equal(actual, expected)
    assert cs.Panel(lazy).times.equals(FRAME.index)


def test_dask_partition_row_numbers_are_not_times():
    parts = [FRAME["y"].iloc[i : i + 15].reset_index(drop=True).to_frame() for i in (0, 15)]
    fit = cs.fit(MODEL, dd.from_map(parts.__getitem__, range(2)))
    assert fit.forecast(1).index[0] == 30


def test_unused_nested_polars_columns_are_ignored():
    flat = pl.DataFrame({"ds": np.arange(30), "y": FRAME["y"].to_numpy(), "unique_id": "a"})
    nested = flat.with_columns(
        record=pl.struct("ds", "y"), tags=pl.concat_list("ds"), pair=pl.concat_arr("y", "y")
    )
    assert_frame_equal(cs.fit(MODEL, nested).forecast(2), cs.fit(MODEL, flat).forecast(2))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX groups")
def test_save_keeps_file_group(tmp_path):
    path = tmp_path / "model"
    MODEL.save(path)
    groups = {1} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
    if not groups:
        pytest.skip("needs a second group")
    os.chown(path, -1, min(groups))
    path.chmod(0o640)
    MODEL.save(path)
    assert path.stat().st_gid == min(groups)
    assert path.stat().st_mode & 0o777 == 0o640


def test_threads_follow_python_cpu_count():
    code = "from composable_ssm._parallel import get_core_count; print(get_core_count())"
    environment = os.environ | {"PYTHON_CPU_COUNT": "1", "NUMBA_NUM_THREADS": "4"}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 1


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_writes_only_to_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with create_progress_bar(2, "Fitting", enabled=True) as bar:
        bar.refresh()
    assert ("Fitting" in stream.getvalue()) == is_terminal
