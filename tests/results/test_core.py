import ast
import graphlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import composable_ssm as cs
from composable_ssm.api.averaging import read_candidates
from composable_ssm.data import series_reader

RESULT_MODULES = sorted((Path(cs.__file__).parent / "results").glob("*.py"))
DAYS = pd.date_range("2024-01-01", periods=40, tz="Asia/Tokyo")


def iter_nodes(path, node_type):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return (node for node in nodes if isinstance(node, node_type))


def test_results_has_no_import_cycle():
    # The syntax tree includes lazy imports, and those in functions or under TYPE_CHECKING.
    imports = {
        path.stem: {
            node.module or alias.name
            for node in iter_nodes(path, ast.ImportFrom)
            for alias in node.names
            if node.level == 1
        }
        for path in RESULT_MODULES
    }
    assert "result" in imports["fit"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError


@pytest.mark.parametrize("series_count", [1, 3])
def test_alternatives_parse_each_series_once(series_count, monkeypatch):
    parsed_labels = []
    to_numbers = series_reader.to_numbers

    def record_call(values, label):
        parsed_labels.append(label)
        return to_numbers(values, label)

    monkeypatch.setattr(series_reader, "to_numbers", record_call)
    table = pd.DataFrame(np.random.default_rng(0).poisson(20, (40, series_count)), DAYS)
    model = cs.Brownian() | cs.OU() + cs.Seasonal("7D", 1) | cs.Brownian(family=cs.Poisson())
    y = table[0] if series_count == 1 else cs.Panel(table)
    assert len(read_candidates(model, y, None, {})) == 3
    assert parsed_labels == ["y"] * series_count


def test_shared_parsing_gives_each_candidate_its_own_data():
    seasonal = cs.Brownian() + cs.Seasonal("7D", 1)
    regression = cs.Brownian() + cs.Regression("x")
    bounded = cs.Brownian(family=cs.Gaussian(bounds=(0.0, np.inf)))
    model = cs.OU() | seasonal | regression | bounded
    y = pd.Series(np.arange(40.0), DAYS)
    candidates = read_candidates(model, y, None, {"X": {"x": np.ones(40)}})
    assert len(candidates) == 4
    for member, dataset in candidates:
        rows = dataset.single_series.rows
        assert (rows.local_times != rows.timestamps).all() == (member == seasonal)
        assert ("x" in rows.X) == (member == regression)
        assert ("censored" in rows.observation_inputs) == (member == bounded)
