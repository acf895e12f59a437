"""Replay tokens: "rn", the format's version, a dash, and base 32 of numbers and their checksum.

Version 1 has these numbers, each in LEB128: the spec's strategy, flags, `max_workers` (0 for the
default), a mark of the program, a mark of the failure, the places in the run of the two steps to
blame (equal if there are none), and then the spec's own. Three bytes of CRC-32 follow.
The flags are 1 if the failure is a difference from the plain schedule, and 2 if the run heeded
a `memory_limit`. Its steps are those of `switch="tasks"`.

Version 2 has more numbers before the spec's own: the place of `switch` in `SWITCHES`, the minor
version of Python, a mark of the code that ran, and the length and bytes of the names in `include`.
The flag 4 says that the program's first run differs from later ones, and must come before.
"""

import re
import sys
from base64 import b32decode, b32encode
from typing import NamedTuple
from zlib import crc32

from runnext.race.actors import digest
from runnext.race.findings import FailureKind, Finding
from runnext.race.strategies import ScheduleSpec, Strategy
from runnext.race.switching import AT_TASKS, SWITCHES, Switching

VERSION = 2
PYTHON = sys.version_info.minor
_SHAPE = re.compile(r"rn([0-9]{1,4})-(.*)", re.DOTALL)
_CHECK_BYTES = 3
_MAX_LENGTH = 10_000


class Token(NamedTuple):
    """The fields of a replay token. The module's docstring describes each."""

    spec: ScheduleSpec
    compares: bool
    workers: int
    program: int
    failure: int
    early: int = 0
    late: int = 0
    is_limited: bool = False
    source: int = 0
    python: int = PYTHON
    version: int = VERSION
    warms_up: bool = False

    @property
    def is_of_nondeterminism(self) -> bool:
        return self.failure == mark(*Finding(FailureKind.NONDETERMINISM, "").signature)

    def __str__(self) -> str:
        flags = self.compares | self.is_limited << 1 | self.warms_up << 2
        numbers = [self.spec.strategy, flags, self.workers, self.program, self.failure]
        numbers += self.early, self.late
        if self.version > 1:
            switch, include = self.spec.switching
            names = ",".join(include).encode()
            numbers += SWITCHES.index(switch), self.python, self.source, len(names), *names
        body = b"".join(map(_leb128, (*numbers, *self.spec.numbers)))
        body += crc32(body).to_bytes(4, "little")[:_CHECK_BYTES]
        return f"rn{self.version}-{b32encode(body).decode().rstrip('=').lower()}"


def mark(*facts: object) -> int:
    """A short hash, by which a token recognises its program and its failure."""
    return digest("/".join(map(str, facts))) % (1 << 21)


def parse(given: str) -> Token:
    if not isinstance(given, str):
        raise TypeError(f"a replay token is a string, not {type(given).__name__}")
    text = "".join(given.split()).strip("'\"`").lower()
    match = _SHAPE.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise ValueError(f"{given[:60]!r} is damaged, or no replay token: those begin with 'rn2-'")
    if not 1 <= int(match[1]) <= VERSION:
        raise ValueError(
            f"the replay token is damaged, or from a later runnext: its version is {match[1]}"
        )
    try:
        body = b32decode(match[2].upper() + "=" * (-len(match[2]) % 8))[:-_CHECK_BYTES]
        strategy, flags, workers, program, failure, early, late, *rest = _numbers(body)
        switching, source, python = AT_TASKS, 0, PYTHON
        if (version := int(match[1])) > 1:
            switch, python, source, length, *rest = rest
            names, rest = bytes(rest[:length]).decode(), rest[length:]
            switching = Switching.checked(SWITCHES[switch], filter(None, names.split(",")))
        spec = ScheduleSpec(Strategy(strategy), tuple(rest), switching)
        marks = program, failure, early, late
        compares, is_limited, warms_up = (bool(flags & bit) for bit in (1, 2, 4))
        token = Token(
            spec, compares, workers, *marks, is_limited, source, python, version, warms_up
        )
        if str(token) == text:
            return token
    except (ValueError, IndexError):
        pass
    raise ValueError(f"the replay token {text[:60]!r} is damaged; copy it again, whole")


def _leb128(number: int) -> bytes:
    groups = [number >> shift & 127 for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def _numbers(body: bytes) -> list[int]:
    groups = re.findall(rb"[\x80-\xff]*[\x00-\x7f]", body)
    return [sum((byte & 127) << 7 * place for place, byte in enumerate(x)) for x in groups]
