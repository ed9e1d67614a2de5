"""Format 2 stored the series index of a panel stream's buffered rows as their output index."""

from pathlib import Path

import pandas as pd
from numpy.testing import assert_allclose

import composable_ssm as cs

# Series a, b and c with a shared term. Rows of 5 and 7 February 2020 are buffered.
FIXTURE = Path(__file__).parents[1] / "saved" / "late-panel-stream-2.cssm"


def test_buffered_rows_keep_their_series_through_migration_and_saving(tmp_path):
    migrated = cs.load(FIXTURE)
    migrated.save(tmp_path / "stream.cssm")
    for stream in (migrated, cs.load(tmp_path / "stream.cssm")):
        # A late row makes the stream filter its buffered rows again.
        stream.update(pd.Timestamp("2020-02-06"), {"a": -8.0, "b": 1.0, "c": 11.0})
        # The forecast of the release that wrote the file.
        assert_allclose(stream.forecast(1)["mean"], [-7.8507123, 1.05999607, 11.8413712], 1e-6)
