"""The kernel compiler, against the Python interpreter, and its cache."""

import itertools
import runpy
import sys

import numpy as np
import pytest

from composable_ssm._compile import kernel
from composable_ssm._jit import lanes, pipeline

KERNEL_SOURCE = """
from composable_ssm._compile import kernel, routine

@routine
def sum_products(left, right):
    total = 0.0
    for row in range(left.shape[0]):
        for column in range(left.shape[1]):
            total += left[row, column] * right[row, column]
    return total

@kernel
def sum_squares(left, right):
    return sum_products(left, left) + sum_products(right, right)

@kernel
def add_one(value):
    return value + 1.0
"""


@pytest.fixture
def source_path(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.core.config.CACHE_DIR", "")
    path = tmp_path / "example.py"
    path.write_text(KERNEL_SOURCE)
    return path


def test_kernel_calls_its_own_copy_of_a_routine(source_path):
    """A weak symbol would resolve to the first copy loaded, which may round differently."""
    sum_squares = runpy.run_path(str(source_path), run_name=__name__)["sum_squares"]
    assert sum_squares(np.ones((2, 3)), np.full((2, 3), 2.0)) == 30.0
    (llvm_source,) = sum_squares.inspect_llvm().values()
    definitions = [line for line in llvm_source.splitlines() if line.startswith("define ")]
    (exported,) = [line for line in definitions if line.split()[1] != "internal"]
    assert "cpython" in exported  # the wrapper that Python calls


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("content", [b"", b"not a pickle"])
def test_corrupt_cache_file_is_recompiled_and_replaced(suffix, content, source_path):
    def count_cache_hits():
        add_one = runpy.run_path(str(source_path), run_name=__name__)["add_one"]
        assert add_one(1.0) == 2.0
        return add_one.stats.cache_hits.total()

    assert count_cache_hits() == 0
    (cache_path,) = source_path.parent.rglob(f"*.{suffix}")
    cache_path.write_bytes(content)
    assert count_cache_hits() == 0
    assert count_cache_hits() == 1


def test_each_signature_has_its_own_cache_index(source_path):
    """Processes that write one index at once could otherwise swap their signatures' code."""
    add_one = runpy.run_path(str(source_path), run_name=__name__)["add_one"]
    assert add_one(1.0) == add_one(1) == 2.0
    assert len(list(source_path.parent.rglob("*.nbi"))) == 2


@pytest.mark.parametrize("is_terminal", [True, False])
def test_compilation_is_announced_once_on_a_terminal(is_terminal, source_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    pipeline._announce_compilation.cache_clear()
    add_one = runpy.run_path(str(source_path), run_name=__name__)["add_one"]
    add_one(1.0)
    add_one(1)
    assert capsys.readouterr().err.count("compiling") == is_terminal
    pipeline._announce_compilation.cache_clear()
    runpy.run_path(str(source_path), run_name=__name__)["add_one"](1.0)
    assert capsys.readouterr().err == ""  # loaded from the cache


@kernel
def index_array(array, start, stop, step, out):
    block = array[start:stop, 1:]
    out[0] = block.size
    for i in range(len(block)):
        out[1] += (i + 1) * block[i, -1] + block[-1 - i][0]
    column = array[:stop, start % 4]
    for i in range(len(column)):
        out[2] += (i + 1) * column[i]
    for i in range(start, stop, step):
        out[3] += i + 100
    out[-1] = array[start % 5 - 5, stop % 4]


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_indexing_and_ranges_match_the_interpreter(is_contiguous):
    array = np.random.default_rng(0).normal(size=(10, 8))[::2, ::-2]
    array = array.copy() if is_contiguous else array
    for arguments in itertools.product(range(-7, 8), range(-7, 8), (-2, -1, 1, 3)):
        actual, expected = np.zeros((2, 5))
        index_array(array, *arguments, actual)
        index_array.py_func(array, *arguments, expected)
        np.testing.assert_allclose(actual, expected, atol=1e-12, err_msg=str(arguments))


@kernel
def scale_and_sum(source, target):
    total = lanes.zero_lanes()
    for j in range(0, len(source), lanes.LANE_COUNT):
        values = lanes.load_bounded(source, j)
        lanes.store_bounded(target, j, 2.0 * values - 1.0)
        total += values * values
    return lanes.sum_lanes(total)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 21])
def test_bounded_vectors_stop_at_the_end_of_an_array(size):
    source = np.arange(1.0, 40.0)
    target = np.zeros(40)
    assert scale_and_sum(source[:size], target[:size]) == (source[:size] ** 2).sum()
    np.testing.assert_array_equal(target, np.r_[2 * source[:size] - 1, np.zeros(40 - size)])


def test_compile_command_prints_its_usage(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["composable_ssm", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("composable_ssm", run_name="__main__")
    assert "compile" in capsys.readouterr().out
