"""One run of a user's program, in a process group of its own."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from runnext_stress.stress import processes
from runnext_stress.stress.program.invocation import Invocation
from runnext_stress.stress.program.output import Output, as_lines
from runnext_stress.stress.program.stacks import Stacks

_DUMP_SECONDS = 2.0  # for each of the two ways to ask
_POLL_SECONDS = 0.02
_PIPE_BYTES = 1 << 20  # the most that a pipe holds


@dataclass(frozen=True)
class Outcome:
    status: int | None  # negative for a signal, and None if it hung
    output: list[str]
    dump: list[str]


class ProgramProcess:
    """One thread calls `wait`, which owns the process. Any other may call `abandon`."""

    def __init__(self, settings: Invocation) -> None:
        self.settings = settings
        self._is_abandoned = False
        self._output = Output()
        with ExitStack() as cleanup:
            self._stacks = Stacks()
            cleanup.callback(self._stacks.close)
            self._selector = cleanup.enter_context(selectors.DefaultSelector())
            self._process = subprocess.Popen(
                settings.arguments(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._environment(),
                start_new_session=True,
            )
            cleanup.enter_context(self._process)
            assert self._process.stdout is not None
            self._selector.register(self._process.stdout, selectors.EVENT_READ)
            self._cleanup = cleanup.pop_all()

    def wait(self) -> Outcome:
        """The run is over when its first process is, whoever else still holds the pipe."""
        with self._cleanup:
            try:
                self._read_until(self._has_exited, self.settings.timeout)
                if (status := self._process.poll()) is None and not self._is_abandoned:
                    self._ask_for_dumps()
            finally:
                self._signal_group(signal.SIGKILL)
            self._read(0)
            return Outcome(status, self._output.lines(), as_lines(self._stacks.read()))

    def abandon(self) -> None:
        self._is_abandoned = True

    def _environment(self) -> dict[str, str]:
        return {
            "PYTHONUNBUFFERED": "1",  # or a run that is killed loses its last lines
            "PYTHONFAULTHANDLER": "1",
            **processes.environment(),
            **self._stacks.environment(),
            "RUNNEXT_SHUFFLE": str(self.settings.seed),
            "RUNNEXT_DUMP": "SIGUSR1",
        }

    def _ask_for_dumps(self) -> None:
        self._stacks.ask(self._process.pid)
        self._read_until(lambda: not self._stacks.are_pending(), _DUMP_SECONDS)
        if not self._stacks.are_complete():
            # A main thread is inside C, or Python ignored `PYTHONPATH`. runnext needs neither.
            self._signal_group(signal.SIGUSR1)
            self._read_until(lambda: not self._selector.get_map(), _DUMP_SECONDS)

    def _has_exited(self) -> bool:
        return self._process.poll() is not None

    def _read_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (is_done() or self._is_abandoned) and time.monotonic() < deadline:
            if self._selector.get_map() or self._has_exited():
                self._read(_POLL_SECONDS)
            else:  # the pipe closes just before the process ends
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_POLL_SECONDS)

    def _read(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if chunk := os.read(key.fd, _PIPE_BYTES):
                self._output.add(chunk)
            else:
                self._selector.unregister(key.fd)

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for zombies
            os.killpg(self._process.pid, number)
