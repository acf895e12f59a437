"""One run of a script under plain Python.

Schedules have virtual time, so none of them shows a failure that takes a real clock.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

from runnext_stress.signals import how_it_ended, stop_requests

_POLL_SECONDS = 0.05
_KEPT_BYTES = 1 << 20  # of the end of its standard error


@dataclass(frozen=True)
class PlainRun:
    exit_code: int | None  # None if it was stopped at the time limit
    errors: list[str]

    @property
    def failure(self) -> str | None:
        if self.exit_code:
            return f"it {how_it_ended(self.exit_code)}"
        # Python prints this, and then exits with 0.
        if any(line.startswith("Exception in thread ") for line in self.errors):
            return "an exception ended one of its threads"
        return None


def run_plainly(words: Sequence[str], seconds: float) -> PlainRun:
    """Ctrl-C does not reach the child, so this kills it and raises `KeyboardInterrupt`."""
    with TemporaryFile() as errors:
        with stop_requests() as stop:
            child = subprocess.Popen(
                [sys.executable, *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
            deadline = time.monotonic() + seconds
            while child.returncode is None and not stop and time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
            if (exit_code := child.returncode) is None:
                _kill_with_children(child)
        if stop:
            raise KeyboardInterrupt
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - _KEPT_BYTES))
        return PlainRun(exit_code, errors.read(_KEPT_BYTES).decode(errors="replace").splitlines())


def _kill_with_children(child: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
