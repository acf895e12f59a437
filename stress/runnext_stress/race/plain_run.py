"""One run of a script under plain Python.

Schedules have virtual time, so none of them shows a failure that takes a real clock.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile


@dataclass(frozen=True)
class PlainRun:
    exit_code: int | None  # None if it was stopped at the time limit
    errors: list[str]

    @property
    def failure(self) -> str | None:
        if self.exit_code:
            return f"it exits with code {self.exit_code}"
        # Python prints this, and then exits with 0.
        if any(line.startswith("Exception in thread ") for line in self.errors):
            return "an exception ends one of its threads"
        return None


def run_plainly(words: Sequence[str], seconds: float) -> PlainRun:
    with TemporaryFile() as errors:
        child = subprocess.Popen(
            [sys.executable, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        try:
            exit_code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            exit_code = None
        finally:
            if child.returncode is None:
                _kill_with_children(child)
        errors.seek(0)
        return PlainRun(exit_code, errors.read().decode(errors="replace").splitlines())


def _kill_with_children(child: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
