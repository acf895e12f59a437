"""What makes two failures alike: how and where they ended, and not the values that they printed."""

import os
import re
import tempfile
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import runnext
import runnext_devices
from runnext_stress.signals import how_it_ended
from runnext_stress.stress.program.process import Outcome

_FRAME = re.compile(r' +File "(?P<file>.*)", line (?P<line>\d+),? in (?P<function>.*)')
_THREAD = re.compile(r"(Current thread|Thread) 0x|Stack \(most recent call first")
_GROUP_MARGIN = re.compile(r"^ +[|+] ")
_FAILED_TEST = re.compile(r"(?:FAILED|ERROR) (\S+\.py(?:::.*?)?)(?: - .*)?")
_LIBRARY = re.compile(r"<frozen |/lib(64)?/python3[^/]*/|/(site|dist)-packages/")
_OUR_FOLDERS = tuple(f"{package.__path__[0]}{os.sep}" for package in (runnext, runnext_devices))
# An address, a hash, a time or a UUID, with whatever joins its parts.
_DIGITS = r"(?:[0-9a-f]{8}-[0-9a-f-]{27}|\b(?:0x)?[a-f]*\d[0-9a-f]*\b|\d+)"
_NUMBER = re.compile(rf"-?{_DIGITS}(?:[-+.,:]{_DIGITS})*", re.IGNORECASE)


class Signature(NamedTuple):
    key: Hashable  # equal for like failures
    title: str  # in this run's own words


def signature(outcome: Outcome, timeout: int) -> Signature:
    if outcome.status is None:
        # A loop is at another line each time, so only the functions count.
        frames = [stack[0] for stack in _stacks(outcome.dump) if stack]
        places = sorted({f"{x['function']} ({os.path.basename(x['file'])})" for x in frames})
        where = f", in {', '.join(places)}" if places else ""
        return Signature((None, _scrubbed(where)), f"did not end within {timeout} s{where}")
    lines = outcome.output
    cause = _crash(lines) or _failed_tests(lines) or _exception(lines) or _last_line(lines)
    title = ": ".join(filter(None, (how_it_ended(outcome.status), cause.title)))
    return Signature((outcome.status, cause.key), title)


def names_a_library(text: str) -> bool:
    return bool(_LIBRARY.search(text)) or any(folder in text for folder in _OUR_FOLDERS)


def _crash(lines: list[str]) -> Signature | None:
    start = _last_index(lines, "Current thread 0x", "Stack (most")  # the second without the GIL
    if start is None or not (stack := _stacks(lines[start:])[0]):
        return None
    return Signature(_places(stack), f"in {stack[0]['function']}, line {stack[0]['line']}")


def _failed_tests(lines: list[str]) -> Signature | None:
    """From pytest's short summary."""
    tests = sorted({x[1] for line in lines if (x := _FAILED_TEST.fullmatch(line))})
    return Signature(tuple(map(_without_temporary, tests)), ", ".join(tests)) if tests else None


def _exception(lines: list[str]) -> Signature | None:
    """The last traceback's type and lines of source."""
    lines = [_GROUP_MARGIN.sub("", line) for line in lines]
    if (start := _last_index(lines, "Traceback (most recent call last):")) is None:
        return None
    for end, line in enumerate(lines[start + 1 :], start + 1):
        if line[:1].strip():
            return Signature((line.partition(":")[0], _places(_frames(lines[start:end]))), line)
    return None


def _last_line(lines: list[str]) -> Signature:
    line = next((x.strip() for x in reversed(lines) if x.strip()), "")
    return Signature(_scrubbed(line), line)


def _last_index(lines: list[str], *starts: str) -> int | None:
    return max((index for index, x in enumerate(lines) if x.startswith(starts)), default=None)


def _stacks(lines: list[str]) -> list[list[re.Match[str]]]:
    """Those that `faulthandler` prints, with the innermost call first."""
    starts = [index for index, line in enumerate(lines) if _THREAD.match(line)]
    return [_frames(lines[a:b]) for a, b in zip(starts, [*starts[1:], None], strict=False)]


def _frames(lines: list[str]) -> list[re.Match[str]]:
    """The user's own, since a library's differ with the schedule."""
    frames = filter(None, map(_FRAME.fullmatch, lines))
    return [x for x in frames if not names_a_library(x["file"])]


def _places(frames: Iterable[re.Match[str]]) -> Hashable:
    return frozenset((_without_temporary(x["file"]), x["function"], x["line"]) for x in frames)


def _without_temporary(text: str) -> str:
    folders = "|".join(map(re.escape, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")))
    return re.sub(rf"""(?:{folders})/[^\s'":,)\]]*|\btmp\.?\w{{8,}}""", "<temporary>", text)


def _scrubbed(text: str) -> str:
    return " ".join(_NUMBER.sub("0", _without_temporary(text)).split())
