import itertools
import json
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from typer.testing import CliRunner

import mock_cupy
import runnext
from rigs import fresh_cards, open_rig
from runnext_stress.bench import scaling
from runnext_stress.bench.catalogue import DEVICE_NAMES, NAMES
from runnext_stress.bench.gpu import resident as gpu_resident
from runnext_stress.bench.model import Case, Setup
from runnext_stress.bench.tasks.metg import size_at_half
from runnext_stress.bench.timing import Timing, compare
from runnext_stress.cli import app

QUICK_BENCH = ["--scale", "0.002", "--max-iters", "2", "--in-process"]


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def bench_in_child(*arguments):
    """Without the collection before each timing, which would take most of the time."""
    main = "import gc; gc.collect = int; from runnext_stress.cli import app; app()"
    program = [sys.executable, "-W", "error", "-c", main, "bench", *QUICK_BENCH]
    return subprocess.check_output([*program, *arguments], text=True, timeout=550)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_benchmark_runs_and_checks_its_answers(monkeypatch):
    monkeypatch.setenv("RUNNEXT_BENCH_NUMBA", "0")
    report = json.loads(bench_in_child("--json"))
    assert report["version"] == 1
    results = {result["name"]: result for result in report["results"]}
    assert tuple(results) == NAMES
    stencil = results["stencil"]["seconds"]
    assert list(stencil) == ["runnext", "serial", "ThreadPoolExecutor", "Dask threaded"]
    assert stencil["serial"]["ratio"] == stencil["serial"]["median"] / stencil["runnext"]["median"]


@pytest.mark.parametrize(
    ("curve", "size"),
    [
        ([(10, 0.25), (40, 0.75), (80, 1)], 20),
        ([(5, 0.6), (10, 0.25), (40, 0.75)], 20),
        ([(10, 0.6), (40, 1)], 10),
        ([(10, 0.6), (40, 0.4)], None),
    ],
)
def test_metg_is_where_the_curve_last_rises_through_a_half(curve, size):
    assert size_at_half(curve) == size


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_metg_is_drawn(tmp_path):
    bench_in_child("metg", "--plot", str(tmp_path / "metg.svg"))
    assert "Dask threaded" in (tmp_path / "metg.svg").read_text("utf-8")
    assert command("bench", "chain", "--plot", str(tmp_path / "chain.svg")).exit_code == 2


@pytest.mark.parametrize("counts", [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8, 16]])
def test_scaling_doubles_the_workers_up_to_all(counts, monkeypatch):
    monkeypatch.setattr(runnext, "Executor", nullcontext)
    base = Case(1, {}, bool, way_on=lambda workers: workers)
    with scaling._scaling(lambda _: nullcontext(base), Setup(counts[-1], 1)) as case:
        assert [way for (way,) in case.contenders.values()] == counts
        assert case.contenders["runnext"] == counts[-1:]


@pytest.mark.slow
def test_scaling_gives_one_table_beside_its_json():
    names = ["scaling-cholesky", "scaling-kernel-softmax"]
    ran = command("bench", *names, "--workers", "3", "--json", *QUICK_BENCH)
    seconds = json.loads(ran.stdout)["results"][0]["seconds"]
    assert list(seconds) == ["serial", "runnext, 1 worker", "runnext, 2 workers", "runnext"]
    assert ran.stderr.count("serial") == 1
    (row,) = [line.split() for line in ran.stderr.splitlines() if "cholesky" in line]
    assert (
        row[-1] == f"{seconds['runnext, 1 worker']['median'] / seconds['runnext']['median']:.2f}x"
    )


def test_the_table():
    output = command("bench", " Chain", "memory", *QUICK_BENCH).output
    for word in ("best", "median", "trimmed", "worst", "2 timed runs", "bytes per pending task"):
        assert word in output


@pytest.mark.parametrize("arguments", [["bench", "nonsense"], ["stress", "--workers", "0"]])
def test_misuse(arguments):
    assert command(*arguments).exit_code == 2


def test_statistics():
    assert Timing.of([100, 1, 2, 3, 4, 5, 9, 0]) == Timing(8, 0, 3.5, 3.5, 100)


@pytest.mark.parametrize(("max_iters", "max_time", "turns"), [(3, 1000, 3), (100, 8, 2), (9, 0, 1)])
def test_contenders_warm_up_then_take_turns_until_a_limit(max_iters, max_time, turns):
    calls = []
    ways = {name: [lambda name=name: calls.append(name)] for name in "ab"}
    compare(ways, lambda result: True, max_iters, max_time, itertools.count().__next__)
    assert "".join(calls) == "ab" + "abbaab"[: 2 * turns]


def test_a_contender_with_a_wrong_answer_is_not_timed():
    with pytest.raises(RuntimeError, match="cheat gave a wrong result"):
        compare({"cheat": [int]}, lambda result: result == 1, 1, 1)


@pytest.fixture
def mock_card(monkeypatch):
    with open_rig("mock-cupy", monkeypatch):
        yield


@pytest.mark.slow
def test_the_gpu_benchmarks_run_beside_their_peers(mock_card, monkeypatch):
    monkeypatch.setattr(mock_cupy, "fuse", lambda fn: fn, raising=False)
    report = json.loads(command("bench", "--json", "--device", "cuda:1", *QUICK_BENCH).stdout)
    assert (report["device"], report["card"]) == ("cuda:1", "Mock")
    assert {result["name"]: list(result["seconds"])[1:] for result in report["results"]} == {
        "device-pipeline": ["synchronous CuPy", "hand-written streams"],
        "device-send": ["pinned copy", "staging copy"],
        "device-launch": ["CuPy"],
        "device-expression": ["CuPy", "cupy.fuse"],
        "device-reduction": ["CuPy", "cupy.fuse"],
        "device-stencil": ["CuPy"],
        "device-small-ops": ["CuPy"],
        "device-replay-ops": ["CuPy"],
        "device-replay-stencil": ["CuPy"],
    }


@pytest.mark.parametrize("name", [x.name for x in gpu_resident.BENCHMARKS])
def test_a_wrong_answer_on_a_device_is_caught(name, monkeypatch):
    right = gpu_resident._on_tensors

    def wrong(*arguments):
        *others, last = right(*arguments)
        return [*others, last * 1.001]

    monkeypatch.setattr(gpu_resident, "_on_tensors", wrong)
    with pytest.raises(RuntimeError, match="runnext gave a wrong result"):
        command("bench", name, "--device", "sim:0", *QUICK_BENCH)


def test_the_graph_of_small_ops_has_as_many_as_it_says():
    class Counted(np.ndarray):
        def __array_ufunc__(self, *_):
            ops.append(self)
            return self

    ops, work = [], gpu_resident._small_ops(Setup(2, 1, "sim:0"))
    work.program(np)(*map(Counted, work.shapes))
    assert len(ops) == work.tasks == 1000


@pytest.mark.slow
def test_simulated_times_are_not_passed_off_as_a_gpus():
    report = json.loads(command("bench", "--json", "--device", "sim:0", *QUICK_BENCH).stdout)
    assert "simulation" in report["card"]
    assert tuple(result["name"] for result in report["results"]) == DEVICE_NAMES
    assert all(list(result["seconds"]) == ["runnext"] for result in report["results"])


def test_devices_lists_the_cards(mock_card):
    lines = command("devices").output.splitlines()
    assert [line.split()[0] for line in lines] == ["cpu", "cuda:0", "cuda:1", "sim:0"]
    assert "Mock, 1024.0 GiB" in lines[1]


def test_with_no_gpu_devices_says_why_and_stress_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with fresh_cards(monkeypatch):
        assert "unavailable: CuPy is not installed" in command("devices").output
        assert command("stress", "--device", "cuda:0").exit_code == 2
