import itertools
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rigs import fresh_cards, open_rig
from runnext_stress.bench.metg import size_at_half
from runnext_stress.bench.run import NAMES
from runnext_stress.bench.timing import Timing, compare
from runnext_stress.cli import app

QUICK_BENCH = ["--scale", "0.002", "--max-iters", "2"]


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def bench_in_child(*arguments):
    """Each timing starts with a collection, which here would walk the whole test suite's heap."""
    program = [sys.executable, "-W", "error", "-m", "runnext_stress", "bench", *QUICK_BENCH]
    return subprocess.check_output([*program, *arguments], text=True, timeout=550)


@pytest.mark.timeout(600)
def test_every_benchmark_runs_and_checks_its_answers():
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


@pytest.mark.timeout(600)
def test_metg_is_drawn(tmp_path):
    bench_in_child("metg", "--plot", str(tmp_path / "metg.svg"))
    assert "Dask threaded" in (tmp_path / "metg.svg").read_text("utf-8")
    assert command("bench", "chain", "--plot", str(tmp_path / "chain.svg")).exit_code == 2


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


def test_the_gpu_benchmarks_run_beside_their_peers(mock_card):
    report = json.loads(command("bench", "--json", "--device", "cuda:1", *QUICK_BENCH).stdout)
    assert (report["device"], report["card"]) == ("cuda:1", "Mock")
    assert {result["name"]: list(result["seconds"])[1:] for result in report["results"]} == {
        "device-pipeline": ["synchronous CuPy", "hand-written streams"],
        "device-send": ["pinned copy", "staging copy"],
        "device-launch": ["CuPy"],
    }


def test_simulated_times_are_not_passed_off_as_a_gpus():
    report = json.loads(command("bench", "--json", "--device", "sim:0", *QUICK_BENCH).stdout)
    assert "simulation" in report["card"]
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
