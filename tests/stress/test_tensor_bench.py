import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits
from typer.testing import CliRunner

import runnext
from runnext.backends import jit
from runnext_stress.bench import catalogue, measuring
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import Case, Setup, is_installed
from runnext_stress.bench.networks import training
from runnext_stress.bench.tensors import expression_peers
from runnext_stress.bench.tensors.expressions import ARITHMETIC, LONG, SHORT
from runnext_stress.cli import app


def bench(*arguments):
    quick = ["--scale", "0.002", "--max-iters", "1", "--in-process"]
    return CliRunner().invoke(app, ["bench", *quick, *arguments], catch_exceptions=False)


def report(*arguments):
    return json.loads(bench("--json", *arguments).stdout)


@pytest.mark.slow
def test_the_means_cover_long_expressions_and_kernels_only():
    found = report("expr", "kernel", "graph")
    results = {result["name"]: result["seconds"] for result in found["results"]}
    expressions, kernels = found["geometric_means"]
    assert expressions["names"] == [f"expr-{name}" for name in LONG]
    assert kernels["names"] == [name for name in results if name.startswith("kernel-")]
    peers = {"NumPy", "hand-tiled threads", "dask.array"}
    assert set(expressions["ratios"]) == peers | ({"numexpr"} if is_installed("numexpr") else set())
    ratios = [results[name]["NumPy"]["ratio"] for name in kernels["names"]]
    assert kernels["ratios"] == {"NumPy": pytest.approx(math.prod(ratios) ** (1 / len(ratios)))}


def test_the_table_shows_a_partial_mean():
    assert "2 of 12 kernels" in bench("kernel-pairwise", "kernel-heat").output


@pytest.mark.slow
def test_long_expressions_have_one_mean_over_every_size():
    (mean,) = report("long")["geometric_means"]
    assert len(mean["names"]) == 3 * len(ARITHMETIC)
    assert list(mean["ratios"]) == ["NumPy", "numexpr"]


def test_the_report_says_when_the_jit_is_off(monkeypatch):
    monkeypatch.setenv("RUNNEXT_JIT", "0")
    assert report("graph-2048")["jit"] is False


def test_tensors_are_timed_hot_and_beside_numpys_own_blas_threads(monkeypatch):
    def way():
        log.append({pool["num_threads"] for pool in threadpool_info()})

    log, case = [], Case(1, {"runnext": [way]}, lambda got: True)
    spy = replace(catalogue.BENCHMARKS["graph-2048"], work=lambda setup: nullcontext(case))
    monkeypatch.setitem(catalogue.BENCHMARKS, "graph-2048", spy)
    monkeypatch.setattr(jit, "wait", lambda: log.append("wait"))
    with threadpool_limits(2):
        measuring.measure("graph-2048", Setup(2, 1, max_iters=1, max_time=0))
    assert log == [{2}, {2}, {2}, "wait", {2}, {2}]


def test_missing_packages_are_named_and_left_out(monkeypatch):
    for package in ("dask", "numba", "numexpr", "scipy"):
        monkeypatch.setitem(sys.modules, package, None)
    ran = bench("--json", "expr-add", "kernel-black-scholes", "five-point-700")
    assert ran.stderr.count("is not installed") == 4
    result, stencil = json.loads(ran.stdout)["results"]
    assert list(result["seconds"]) == ["runnext", "NumPy", "hand-tiled threads"]
    assert list(stencil["seconds"]) == ["runnext", "NumPy"]


@pytest.mark.parametrize(
    "name",
    [
        *("expr-add", "peak-sum", "kernel-adam", "axis-fft", "long-2m-norm"),
        *("graph-2048", "five-point-700", "op-size", "held-gil"),
        *("capture-stencil-16", "capture-metg"),
    ],
)
def test_a_wrong_answer_is_caught(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "numba", None)  # whose threads would outlive the test
    read = runnext.Tensor.numpy
    monkeypatch.setattr(runnext.Tensor, "numpy", lambda tensor: read(tensor) * 1.001)
    with pytest.raises(RuntimeError, match="runnext gave a wrong result"):
        bench(name)


def test_replays_are_timed_beside_their_peers(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # whose threads would outlive the test
    ran = bench("--json", "capture-stencil-512", "capture-fixed-cost", "capture-adam")
    assert "PyTorch is left out" in ran.stderr
    assert [list(result["seconds"]) for result in json.loads(ran.stdout)["results"]] == [
        ["runnext", "NumPy"],
        ["runnext", "runnext, plain array", "NumPy"],
        ["runnext", "runnext, uncaptured", "NumPy"],
    ]


def test_training_agrees_only_with_every_update_made(ex):
    batches = training.random_batches(3)
    expected, captured = training.ByHand().train(batches), training.Captured(ex, batches[0])
    for _ in range(2):
        captured.restart()
        assert training.agrees(expected, captured.train(batches))
    one_short = training.ByHand().train(batches[:-1])
    assert not training.agrees(expected, one_short._replace(loss=expected.loss))
    assert not training.agrees(expected, expected._replace(loss=expected.loss * 1.001))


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
