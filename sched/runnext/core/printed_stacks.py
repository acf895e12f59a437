"""Every thread's stack as `faulthandler` prints it, which it does with all of them stopped."""

import faulthandler
import os
import re
import sys
from contextlib import suppress

_MAX_BYTES = 1 << 20
_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


def printed_stacks() -> dict[int, list[tuple[str, int | None, str]]]:
    """Files, lines and functions, innermost first. Python stops at 100 threads and 100 frames."""
    stacks: dict[int, list[tuple[str, int | None, str]]] = {}
    stack: list[tuple[str, int | None, str]] = []
    for row in _printout().split("\n")[:-1]:  # the last may be cut short
        if thread := _THREAD.match(row):
            stack = stacks[int(thread[1], 16)] = []
        elif frame := _FRAME.fullmatch(row):
            file, line, name = map(_unescaped, frame.groups())
            stack.append((file, int(line) if line.isdecimal() else None, name))
    return stacks


def _printout() -> str:
    """Through a pipe that drops what does not fit, as nobody could read it meanwhile."""
    if sys.version_info < (3, 14) and not getattr(sys, "_is_gil_enabled", lambda: True)():
        return ""  # it does not stop the threads there
    try:
        reading, writing = os.pipe()
    except OSError:
        return ""
    try:
        os.set_blocking(writing, False)
        _enlarge(writing)
        faulthandler.dump_traceback(writing, all_threads=True)
        return os.read(reading, _MAX_BYTES).decode(errors="replace")
    finally:
        os.close(reading)
        os.close(writing)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), text)


if sys.platform == "linux":
    import fcntl

    def _enlarge(pipe: int) -> None:
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _MAX_BYTES)

else:

    def _enlarge(pipe: int) -> None:
        pass
