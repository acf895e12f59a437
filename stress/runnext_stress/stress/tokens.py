"""A round's settings as one word, such as `s4-7-2000-2-cpu-threads-ecdmtx-120-<checksum>`."""

import re
import shlex
import zlib

from runnext_stress.stress.settings import MAX_TIMEOUT, VERSION, Fault, Mode, Round

_LETTERS = {fault: fault[0] for fault in Fault} | {Fault.CLOSES: "x"}
_START = re.compile(r"s([0-9]{1,4})-")
_BODY = re.compile(
    r"s[1-9][0-9]*-([0-9]+)-([1-9][0-9]*)-([1-9][0-9]*)-([a-z]+(?::[0-9]+)?)"
    rf"-({'|'.join(Mode)})-(0|[{''.join(_LETTERS.values())}]+)-([1-9][0-9]*)"
)


def encode(settings: Round) -> str:
    faults = "".join(_LETTERS[fault] for fault in Fault if fault in settings.faults) or "0"
    fields = (
        settings.seed,
        settings.size,
        settings.workers,
        settings.device,
        settings.mode,
        faults,
        settings.timeout,
    )
    body = "-".join([f"s{settings.version}", *map(str, fields)])
    return f"{body}-{_checksum(body)}"


def command(settings: Round) -> str:
    return shlex.join(["runnext", "stress", "--replay", encode(settings)])


def resembles_one(text: str) -> bool:
    return _START.match(text.strip().lower()) is not None


def decode(text: str) -> Round:
    """Raises `ValueError` with a message for the user."""
    token = text.strip().lower()
    if (start := _START.match(token)) is None:
        raise ValueError(f"{text!r} is not a stress token, which starts with 's{VERSION}-'")
    if not 1 <= (version := int(start[1])) <= VERSION:
        raise ValueError(
            f"the token {text!r} has version {version}, and this runnext reads 1 to {VERSION}"
        )
    body, _, checksum = token.rpartition("-")
    fields = _BODY.fullmatch(body)
    if fields is None or checksum != _checksum(body) or int(fields[7]) > MAX_TIMEOUT:
        raise ValueError(f"the token {text!r} is damaged; copy all of it again")
    seed, size, workers, device, mode, letters, timeout = fields.groups()
    faults = frozenset(fault for fault in Fault if _LETTERS[fault] in letters)
    return Round(
        int(seed), int(size), int(workers), device, Mode(mode), faults, int(timeout), version
    )


def _checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode()):08x}"
