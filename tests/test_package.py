"""Package-wide checks: import layers, dispatch, compilation, and runnable docs and examples."""

import ast
import dataclasses
import functools
import inspect
import os
import re
import runpy
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
from multipledispatch.conflict import ambiguities

import composable_ssm as cs
from composable_ssm import datasets, testing
from composable_ssm.inference.dispatch import dispatcher
from composable_ssm.model.families.abilities import ClosedFormDerivatives

ROOT = Path(__file__).parents[1]
PACKAGE = Path(cs.__file__).parent
FUNCTION_TYPES = types.FunctionType, property, functools.cached_property, classmethod, staticmethod
LAYERS = [
    "model",
    "data",
    "inference",
    "estimation",
    "panel",
    "streaming",
    "results",
    "io",
    "api",
    "neural",
    "sktime",
    "testing",
]


def iter_package_imports():
    """Yield (importer, imported), as dotted paths in the package, for each relative import."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not (isinstance(node, ast.ImportFrom) and node.level):
                continue
            source = [*parts[: -node.level], *filter(None, (node.module or "").split("."))]
            for alias in node.names:
                is_module = PACKAGE.joinpath(*source, f"{alias.name}.py").exists()
                yield ".".join(parts), ".".join([*source, alias.name] if is_module else source)


def test_imports_run_one_way():
    upward_imports = set()
    for importer, imported in iter_package_imports():
        layers = [name.partition(".")[0] for name in (importer, imported)]
        if set(layers) <= set(LAYERS) and LAYERS.index(layers[0]) < LAYERS.index(layers[1]):
            upward_imports.add((importer, imported))
    # `save` is a method of models, and imports the file format lazily.
    assert upward_imports == {("model.registry", "io.codec")}


def test_every_package_is_a_layer():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages == set(LAYERS) - {"sktime"} | {"datasets", "_jit"}


def test_the_engine_table_has_no_ambiguities():
    assert len(dispatcher.funcs) > 10
    assert not ambiguities(dispatcher.funcs)


def run_python(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_core_imports_no_extra():
    late = {
        "jax",
        "distributed",
        "arviz",
        "arviz_stats",
        "matplotlib",
        "hypothesis",
        "scipy.stats",
        "tqdm",
    }
    assert not late & set(run_python("import sys, composable_ssm; print(*sys.modules)").split())


def test_a_second_process_compiles_nothing():
    code = """
import composable_ssm as cs
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    fit = cs.fit(cs.Matern(1.5, family=cs.Poisson()) + cs.Seasonal("7D", 2), cs.datasets.delays())
    fit.interpolate(), fit.paths(None, 3), fit.anomalies(), fit.stream()
print(len(recorder.buffer))
"""
    run_python(code)
    assert run_python(code).strip() == "0"


def test_package_runs_without_a_writable_cache():
    code = """
import tempfile
def raise_permission_error(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = raise_permission_error  # numba's test for a writable directory
import composable_ssm as cs
print(cs.loglik(cs.Constant(0.0, 0.0, family=cs.Gaussian(1.0)), [0.0], t=[0]))
"""
    assert float(run_python(code)) == pytest.approx(-0.9189385)


def get_source_docstring(definition):
    """Return the written docstring. A dataclass or NamedTuple generates its own `__doc__`."""
    if not inspect.isclass(definition):
        return definition.__doc__
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0])


def list_undocumented_members(cls):
    """Return the public methods and properties that no base class declares or documents."""
    declarations = {}
    # Families implement the protocol, which documents its method, without inheriting from it.
    for base in (*cls.__mro__, ClosedFormDerivatives):
        if not base.__module__.startswith("hypothesis"):
            for name, member in vars(base).items():
                declarations.setdefault(name, []).append(member)
    return [
        name
        for name, members in declarations.items()
        if not name.startswith("_")
        and all(isinstance(member, FUNCTION_TYPES) and not member.__doc__ for member in members)
    ]


@pytest.mark.parametrize("module", [cs, testing, datasets], ids=lambda module: module.__name__)
def test_public_names_have_docstrings(module):
    undocumented = []
    for name in module.__all__:
        definition = getattr(module, name)
        if callable(definition) and not get_source_docstring(definition):
            undocumented.append(name)
        if inspect.isclass(definition):
            undocumented += [f"{name}.{member}" for member in list_undocumented_members(definition)]
    assert not undocumented, ", ".join(undocumented)


def test_generated_docstrings_do_not_count():
    @dataclasses.dataclass
    class Point:
        x: float

        @property
        def norm(self):
            return abs(self.x)

    assert Point.__doc__
    assert get_source_docstring(Point) is None
    assert list_undocumented_members(Point) == ["norm"]


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    assert "cs" in runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name
)
def test_the_examples_print_and_plot(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert "Saved" in capsys.readouterr().out
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 10_000


def test_a_full_cache_disk_does_not_stop_a_call(tmp_path):
    code = """
from numba.core.caching import IndexDataCacheFile
def raise_disk_full(*args):
    raise OSError(28, "No space left on device")
IndexDataCacheFile.save = raise_disk_full
from composable_ssm.model.components.compiled_formulas import compute_decay_minus_one
import numpy as np
print(compute_decay_minus_one(np.ones(300), 1.0)[0])
"""
    assert float(run_python(code, NUMBA_CACHE_DIR=str(tmp_path))) == pytest.approx(-0.6321206)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_follow_the_cpu_affinity():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from composable_ssm._parallel import get_core_count
print(get_core_count())
"""
    assert run_python(code).strip() == "1"


def test_public_api_return_types_pass_mypy(tmp_path):
    (tmp_path / "script.py").write_text("""
from typing import assert_type
import pandas as pd
import composable_ssm as cs

y, model = cs.datasets.nile(), cs.Brownian() + cs.OU(sd=2)
panel = cs.Panel(y.to_frame())
assert_type(cs.fit(model, y, "mle", exposure=2), cs.Fit)
assert_type(cs.fit(cs.suggest(panel), panel, pool="none"), cs.PanelResult)
assert_type(cs.sample(model, [1.0, 2.0], t=[0, 1]), cs.Posterior)
assert_type(cs.sample(model, panel), cs.PanelResult)
assert_type(cs.backtest(model, y, 3), cs.Backtest)
assert_type(cs.load("file", cs.Fit).forecast("2D", level=0.8), pd.DataFrame)
assert_type(cs.fit(model, y).stream(), cs.Stream)
cs.fit(model, panel, pool="partail")  # type: ignore[call-overload]
cs.fit(model, y).forecast(3, kind="sgnal")  # type: ignore[arg-type]

def fit_series_without_dtype(y: pd.Series, table: pd.DataFrame) -> None:
    assert_type(cs.fit(cs.suggest(y), y).best, cs.Fit)
    assert_type(cs.fit(model, table["sales"]), cs.Fit)
    assert_type(cs.sample(model, y), cs.Posterior)
""")
    options = ["--warn-unused-ignores", "--follow-imports=silent", "--config-file="]
    command = [sys.executable, "-m", "mypy", *options, "script.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, check=False
    )
    assert process.returncode == 0, process.stdout.decode()
