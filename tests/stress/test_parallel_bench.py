import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import runnext
from runnext_stress.bench import expression_peers
from runnext_stress.bench.agreement import agrees
from runnext_stress.bench.expressions import LONG, SHORT
from runnext_stress.bench.model import is_installed
from runnext_stress.cli import app


def bench(*arguments):
    quick = ["--scale", "0.002", "--max-iters", "1"]
    return CliRunner().invoke(app, ["bench", *quick, *arguments], catch_exceptions=False)


def report(*arguments):
    return json.loads(bench("--json", *arguments).stdout)


@pytest.mark.slow
def test_the_means_cover_long_expressions_and_kernels_only():
    found = report("expr", "kernel", "loop")
    results = {result["name"]: result["seconds"] for result in found["results"]}
    expressions, kernels = found["geometric_means"]
    assert expressions["names"] == [f"expr-{name}" for name in LONG]
    assert kernels["names"] == [name for name in results if name.startswith("kernel-")]
    peers = {"NumPy", "hand-tiled threads", "dask.array"}
    assert set(expressions["ratios"]) == peers | ({"numexpr"} if is_installed("numexpr") else set())
    ratios = [results[name]["NumPy"]["ratio"] for name in kernels["names"]]
    assert kernels["ratios"] == {"NumPy": pytest.approx(math.prod(ratios) ** (1 / len(ratios)))}


def test_the_table_shows_a_lowered_min_size_and_a_partial_mean():
    output = bench("kernel-pairwise", "kernel-heat").output
    assert output.count("min_size=1000") == 1
    assert "2 of 12 kernels" in output


def test_missing_packages_are_named_and_left_out(monkeypatch):
    for package in ("dask", "numexpr", "scipy"):
        monkeypatch.setitem(sys.modules, package, None)
    ran = bench("--json", "expr-add", "kernel-black-scholes")
    assert ran.stderr.count("is not installed") == 3
    (result,) = json.loads(ran.stdout)["results"]
    assert list(result["seconds"]) == ["runnext", "NumPy", "hand-tiled threads"]


@pytest.mark.slow
def test_a_small_scale_still_reaches_min_size(monkeypatch):
    def checking(fn, *, executor, min_size):
        def wrapped(*arrays):
            assert max(array.size for array in arrays) >= min_size
            return fn(*arrays)

        return wrapped

    monkeypatch.setattr(runnext, "parallel", checking)
    assert bench("expr-add", "kernel", "loop").exit_code == 0


@pytest.mark.parametrize("name", ["expr-add", "peak-sum", "kernel-adam", "loop-seams"])
def test_a_wrapper_that_does_nothing_is_caught(monkeypatch, name):
    monkeypatch.setattr(runnext, "parallel", lambda fn, **options: lambda *arrays: None)
    with pytest.raises(RuntimeError, match="runnext gave a wrong result"):
        bench(name)


def test_the_peak_counts_temporaries_but_not_the_output():
    add, scaled_add = report("peak-add", "peak-scaled-add")["results"]
    assert add["values"]["NumPy"] == pytest.approx(0, abs=10)
    assert scaled_add["values"]["NumPy"] > 90


@pytest.mark.parametrize("name", LONG | SHORT)
def test_peers_agree_over_several_uneven_tiles(name):
    expression = (LONG | SHORT)[name]
    inputs = expression.inputs(300_001)
    arrays = list(inputs.values())
    with ThreadPoolExecutor(3) as pool:
        ways = expression_peers.hand_tiled_ways(pool, 3, expression, arrays)
        ways += expression_peers.dask_array_ways(pool, expression, inputs)
        assert all(agrees(expression.evaluate(*arrays), way()) for way in ways)


@pytest.mark.parametrize(
    "got", [np.ones(1), np.ones(3, np.float32), np.full(3, 1 + 1e-9), np.full(3, np.nan), [1.0] * 3]
)
def test_near_misses_do_not_agree(got):
    assert agrees(np.ones(3), np.full(3, 1 + 1e-14))
    assert not agrees(np.ones(3), got)
