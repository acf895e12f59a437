"""The steps. Each is a process of its own, since a fault on a card lasts as long as the process."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from runnext_stress.bench.catalogue import DEVICE_NAMES
from runnext_stress.gpu_check import suite

DEVICE = "cuda:0"
_TAIL_LINES = 60


class Step(NamedTuple):
    name: str
    arguments: list[str]  # of Python
    read: Callable[[], Any] | None = None  # its result, where that is not JSON that it prints
    is_required: bool = True


def plan(pytest_arguments: list[str], scratch: Path) -> list[Step]:
    junit = scratch / "tests.xml"
    tests = ["-m", "pytest", *suite.arguments(Path("tests")), f"--junitxml={junit}"]

    def command(*words: str) -> list[str]:
        return ["-m", "runnext_stress", *words, "--device", DEVICE, "--json"]

    return [
        Step("build", ["build_engine.py"], lambda: None, is_required=False),
        Step("stress", command("stress", "--runs", "12")),
        Step("tests", [*tests, *pytest_arguments], lambda: suite.outcome(junit)),
        *(Step(name, command("bench", name, "--in-process")) for name in DEVICE_NAMES),
    ]


def run(step: Step) -> dict[str, Any]:
    """Its output is shown as it comes, and the end of that is kept if it fails."""
    started, tail = time.perf_counter(), deque[str](maxlen=_TAIL_LINES)
    with TemporaryFile() as printed:
        with subprocess.Popen(
            [sys.executable, *step.arguments],
            stdout=subprocess.PIPE if step.read else printed,
            stderr=subprocess.STDOUT if step.read else subprocess.PIPE,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            errors="replace",
        ) as child:
            for line in child.stdout or child.stderr or ():
                print(line, end="", flush=True)
                tail.append(line.rstrip())
        has_passed, result = child.returncode == 0, None
        printed.seek(0)
        try:
            result = step.read() if step.read else json.load(printed)
        except (OSError, ValueError, SyntaxError) as error:  # the last is that of bad XML
            has_passed = False
            tail.append(f"no result: {error}")
    return {
        "name": step.name,
        "command": shlex.join(["python", *step.arguments]),
        "verdict": "passed" if has_passed else "failed",
        "exit_code": child.returncode,
        "seconds": round(time.perf_counter() - started, 3),
        "result": result,
        "output": [] if has_passed else list(tail),
    }
