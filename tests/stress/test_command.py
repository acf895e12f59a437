import itertools
import json
import re
import sys

import pytest
from typer.testing import CliRunner

from rigs import fresh_cards, open_rig
from runnext.core.run_queue import RunQueue
from runnext.core.task import Task
from runnext.tensor import launch
from runnext_devices.simulated.timeline import Stream
from runnext_stress.bench.run import NAMES
from runnext_stress.bench.timing import Timing, compare
from runnext_stress.cli import app
from runnext_stress.stress import run as stress_runs

QUICK_BENCH = ["--scale", "0.002", "--max-iters", "2"]


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def test_a_default_stress_run_passes():
    result = command("stress", "--seed", "0")
    assert result.exit_code == 0, result.output
    assert result.output.endswith("passed\n")


def test_stress_catches_swapped_arguments(monkeypatch):
    take_inputs = Task._take_inputs

    def swapping(task):
        failed = take_inputs(task)
        task._args = (*task._args[:1], *reversed(task._args[1:]))
        return failed

    monkeypatch.setattr(Task, "_take_inputs", swapping)
    result = command("stress", "--seed", "7", "--runs", "1")
    assert result.exit_code == 1
    assert "FAILED: runnext stress --seed 7 --runs 1" in result.output
    assert "gave a wrong result" in result.output


def test_stress_catches_writes_that_overtake_readers(monkeypatch):
    enter = launch.enter
    monkeypatch.setattr(launch, "enter", lambda work, read, *rest: enter(work, [], *rest))
    result = command("stress", "--seed", "0", "--runs", "2", "--workers", "1")
    assert result.exit_code == 1
    assert "differs from NumPy" in result.output


def test_a_full_size_run_fails_if_it_never_steals(monkeypatch):
    monkeypatch.setattr(RunQueue, "grab", lambda self, slot_too: [])
    monkeypatch.setattr(stress_runs, "DEFAULT_RUNS", 1)
    result = command("stress", "--seed", "1", "--runs", "1")
    assert result.exit_code == 1
    assert "never reached: steals" in result.output


def test_every_benchmark_runs_and_checks_its_answers():
    report = json.loads(command("bench", "--json", *QUICK_BENCH).stdout)
    assert report["version"] == 1
    results = {result["name"]: result for result in report["results"]}
    assert tuple(results) == NAMES
    stencil = results["stencil"]["seconds"]
    assert list(stencil) == ["runnext", "serial", "ThreadPoolExecutor", "Dask threaded"]
    assert stencil["serial"]["ratio"] == stencil["serial"]["median"] / stencil["runnext"]["median"]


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


def test_stress_on_the_simulated_device():
    result = command("stress", "--seed", "0", "--runs", "8", "--size", "1500", "--device", "SIM")
    assert result.exit_code == 0, result.output
    assert re.search(r"sim:0: .* [1-9]\d* evictions", result.output)


def test_stress_on_the_simulated_device_catches_a_missing_wait(monkeypatch):
    monkeypatch.setattr(Stream, "wait", lambda self, marker: None)
    result = command("stress", "--seed", "0", "--runs", "4", "--size", "1500", "--device", "sim:0")
    assert result.exit_code == 1
    assert "--device sim:0" in result.output


def test_stress_on_a_card(mock_card):
    result = command("stress", "--seed", "0", "--runs", "2", "--size", "1000", "--device", "cuda:1")
    assert result.exit_code == 0, result.output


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
