"""Starts and controls one child process that plays rounds, and that may hang or crash."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress

from runnext_stress.interpreter import same_python
from runnext_stress.signals import how_it_ended
from runnext_stress.stress import child, tokens
from runnext_stress.stress.rounds import Result
from runnext_stress.stress.settings import Round

_PROGRAM = "from runnext_stress.stress.child import serve; serve()"
_GRACE_SECONDS = child.DUMP_SECONDS + 15  # to start, and to report its own hang
_OUTPUT_KEPT = 1 << 20
# These would change a round behind its token's back.
_WITHHELD = ("RUNNEXT_SHUFFLE", "RUNNEXT_RACE")


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _WITHHELD}


class RoundProcess:
    """`read_answer` may be called on any thread, and the rest on one."""

    def __init__(self) -> None:
        self.is_usable = True
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*same_python(), "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment(),
            start_new_session=True,  # a terminal's Ctrl-C is for the command alone
        )
        self.pid = self._process.pid

    def begin(self, settings: Round) -> None:
        self.settings, self._began = settings, time.monotonic()
        assert self._process.stdin is not None
        with suppress(OSError):  # if it has died, its answer says so
            os.write(self._process.stdin.fileno(), f"{tokens.encode(settings)}\n".encode())

    def read_answer(self) -> bytes:
        assert self._process.stdout is not None
        return self._process.stdout.readline()

    def kill_if_overdue(self) -> None:
        if time.monotonic() - self._began > self.settings.timeout + _GRACE_SECONDS:
            self.kill()

    def result(self, answer: bytes) -> Result:
        if answer.endswith(b"\n"):
            result = Result(**json.loads(answer))
        elif time.monotonic() - self._began > self.settings.timeout:
            result = child.hung(self.settings)
        else:
            with suppress(subprocess.TimeoutExpired):  # its pipe closes just before it ends
                self._process.wait(child.DUMP_SECONDS)
            self.kill()
            status = how_it_ended(self._process.returncode)
            result = Result("crashed", [f"the round's process {status}"])
        if result.problems:
            self.kill()  # what a failed round leaves behind must not fail the next
        result.details += self._take_output()
        return result

    def kill(self) -> None:
        self.is_usable = False
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """May be repeated."""
        self.kill()
        for file in (self._process.stdin, self._process.stdout, self._output):
            assert file is not None
            file.close()

    def _take_output(self) -> str:
        """The file's position is shared with the process, which is idle or dead by now."""
        if not (length := self._output.seek(0, os.SEEK_END)):
            return ""
        self._output.seek(max(0, length - _OUTPUT_KEPT))
        text = self._output.read().decode(errors="replace")
        self._output.seek(0)
        self._output.truncate()
        return text
