"""`runnext stress` as a whole, with trouble planted in the processes that play its rounds."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from runnext_stress.cli import app
from runnext_stress.stress import display, processes, tokens
from runnext_stress.stress.settings import Fault, Round
from support import PATIENCE, until

SMALL = ("--seed", "0", "--size", "40")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A relative entry would be lost with the folder.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))


def stress(*arguments):
    return CliRunner().invoke(app, ["stress", *arguments], catch_exceptions=False)


def report(*arguments):
    result = stress(*arguments, "--json")
    data = json.loads(result.stdout)
    assert result.exit_code == {"passed": 0, "failed": 1}[data["verdict"]]
    return data


def planted(code):
    """A program for the rounds' processes, in which `code` runs before each round."""
    return (
        "import os, signal, sys, threading\n"
        "from runnext_stress.stress import child, rounds, task_runs\n"
        "def play(plan, watch, play=rounds.play, kept=[]):\n"
        f"{textwrap.indent(textwrap.dedent(code), '    ')}\n"
        "    return play(plan, watch)\n"
        "rounds.play, child.DUMP_SECONDS = play, float(os.environ.get('DUMP_SECONDS', 60))\n"
        "child.serve()"
    )


@pytest.fixture
def plant(monkeypatch):
    return lambda code: monkeypatch.setattr(processes, "_PROGRAM", planted(code))


@pytest.mark.slow
def test_a_default_run_passes_and_logs_plain_lines(monkeypatch):
    monkeypatch.setattr(display, "_LOG_SECONDS", 0)
    result = stress("--seed", "0")
    assert result.exit_code == 0, result.output
    assert re.search(r"^0:\d\d:\d\d: 12 rounds, .* \(50% done\)$", result.output, re.MULTILINE)
    assert "\x1b" not in result.output
    assert result.output.endswith("passed\n")


def test_bare_faults_mean_all_and_tasks_are_a_limit():
    data = report("--faults", "--seed", "0", "--size", "500", "--tasks", "3000", "--processes", "2")
    assert (data["version"], data["verdict"]) == (1, "passed")
    assert data["settings"]["faults"] == list(data["faults"]) == list(Fault)
    assert 3000 <= data["tasks"] < 6000
    assert data["devices"]["sim:0"]["launches"]


def test_tasks_and_engine_nodes_are_a_limit_together():
    data = report("--seed", "0", "--size", "1000", "--tasks-and-nodes", "5000")
    total = data["tasks"] + data["counts"].get("engine_nodes", 0)
    assert total >= 5000
    assert not data["compiled"] or data["tasks"] < 5000


def test_the_first_limit_ends_the_run():
    assert report(*SMALL, "--duration", "1ns", "--runs", "1000")["rounds"] == 1
    assert report(*SMALL, "--duration", "2 hours", "--runs", "30")["rounds"] == 30


def test_a_failure_is_saved_and_every_way_to_repeat_it_works(plant):
    plant("task_runs.conclude = lambda *args: 0")
    folder = "it's [bold]here"
    result = stress(*SMALL, "--runs=1", "--device= SIM", "--faults", "Memory", "--output", folder)
    assert result.exit_code == 1
    assert "gave a wrong result" in result.output
    flags, replay, path = (
        shlex.split(re.search(f"{label}: (.*)", result.output)[1])
        for label in ("FAILED", "replay", "saved")
    )
    failure = json.loads(Path(*path).read_text())
    assert (failure["version"], Path(*path).parent.name) == (1, folder)
    for arguments in (flags[2:], replay[2:], ["--replay", *path]):
        assert [x["token"] for x in report(*arguments)["failures"]] == [failure["token"]]


def test_a_replay_repeats_one_round_until_enough_have_failed(plant):
    plant("task_runs.conclude = lambda *args: 0")
    Path("file").touch()
    token = tokens.encode(Round(5, 10))
    data = report("--replay", token, "--runs", "9", "--max-failures", "2", "--output", "file/under")
    assert [(x["token"], x["file"]) for x in data["failures"]] == [(token, None)] * 2


def test_a_hung_round_shows_queues_and_stacks(plant):
    plant("""
        from runnext.core.pool import Pool
        Pool.wake = lambda self: True
        rounds.trials.generate = lambda *args: []
    """)
    [failure] = report(*SMALL, "--runs", "1", "--timeout", "1")["failures"]
    details = "\n".join(json.loads(Path(failure["file"]).read_text())["details"])
    assert failure["verdict"] == "hung"
    assert failure["command"].endswith("--timeout 1")
    assert re.search(r"not started: \d+ \(task 0", details)
    assert re.search(r"thread 'MainThread'.*\n(.*\n)*.*task_runs.py", details)


def test_a_round_that_cannot_make_its_own_dump_shows_stacks(plant, monkeypatch):
    monkeypatch.setenv("DUMP_SECONDS", "0")
    plant("child.threading.enumerate()[-1].cancel(); threading.Event().wait()")
    [failure] = report(*SMALL, "--runs", "1", "--timeout", "1")["failures"]
    assert failure["verdict"] == "hung"
    assert any("in play" in line for line in failure["details"])


def test_a_frozen_process_is_killed(plant, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0)
    plant("signal.raise_signal(signal.SIGSTOP)")
    [failure] = report(*SMALL, "--runs", "1", "--timeout", "1")["failures"]
    assert failure["verdict"] == "hung"


def test_the_run_goes_on_after_a_crash_or_a_stray_error(plant):
    plant("""
        print("last words", flush=True)
        if plan.seed == 0:
            signal.raise_signal(signal.SIGKILL)
        if plan.seed == 1:
            (thread := threading.Thread(target=int, args="x")).start()
            thread.join()
    """)
    data = report(*SMALL, "--runs", "3")
    crash, unreported = data["failures"]
    assert data["rounds"] == 3
    assert (crash["verdict"], crash["details"]) == ("crashed", ["last words"])
    assert "signal 9" in crash["problems"][0]
    assert "reached no caller: ValueError" in unreported["problems"][0]


def test_a_leak_fails_the_run(plant):
    plant("kept.append(b'x' * 2**22)")
    [problem] = report(*SMALL, "--runs", "20", "--max-growth", "16 MiB")["problems"]
    assert problem.startswith("resident memory grew by")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_on_a_terminal_gives_a_summary_and_leaves_no_process(number):
    hang = planted("open(f'{os.getpid()}.pid', 'w').close(); threading.Event().wait()")
    program = (
        "from runnext_stress import cli; from runnext_stress.stress import processes\n"
        f"processes._PROGRAM = {hang!r}; cli.app(['stress', '--processes', '2'])"
    )
    ours, theirs = pty.openpty()
    environment = {"PYTHONPATH": os.environ["PYTHONPATH"], "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=theirs, env=environment
    ) as command:
        os.close(theirs)
        screen = b""

        def shows(text):
            nonlocal screen
            screen += os.read(ours, 1 << 16)
            return text in screen

        try:
            until(lambda: shows(b"0 rounds") and len(list(Path().glob("*.pid"))) == 2)
            command.send_signal(number)
            until(lambda: shows(b"interrupted"))
            assert command.wait(PATIENCE) == 130
        finally:
            command.kill()
            os.close(ours)
    assert b"\x1b[2K" in screen  # the bar was drawn again in place
    for path in Path().glob("*.pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.stem), 0)


def test_a_process_ends_when_its_command_has_gone(plant):
    plant("threading.Event().wait()")
    process = processes.RoundProcess()
    try:
        process.begin(Round(0, timeout=10**6))
        process._process.stdin.close()
        assert process._process.wait(PATIENCE) == 0
    finally:
        process.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--faults errors,[red]", "no fault '[red]'"),
        ("--duration soon", "'soon' is not a time"),
        ("--duration 10MB", "'10MB' is not a time"),
        ("--max-growth 10m", "could mean MB or MiB"),
        ("--timeout 0", "more than 0"),
        ("--max-growth lots", "must be a size"),
        ("--device [/b]", "no device '[/b]'"),
        ("--mode race --device cuda:0", "real card"),
        ("--replay s1-7-2000", "is damaged"),
        ("--replay absent.json", "nor a file"),
        ("--replay absent.json --seed 0 --faults", "leave out --seed, --faults"),
    ],
)
def test_misuse(arguments, message):
    result = stress(*arguments.split())
    assert result.exit_code == 2
    assert message in " ".join(re.sub(r"│|\x1b\[[0-9;]*m", "", result.output).split())
