"""What a run printed, in bounded memory, as lines that are safe to show."""

import re

KEPT_BYTES = 1 << 16  # of the start, and as many of the end
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Output:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - 2 * KEPT_BYTES) > 0:
            del self._kept[KEPT_BYTES : KEPT_BYTES + excess]
            self._dropped += excess

    def lines(self) -> list[str]:
        gap = f"\n[{self._dropped:,} bytes left out]\n" if self._dropped else ""
        return as_lines(bytes(self._kept[:KEPT_BYTES] + gap.encode() + self._kept[KEPT_BYTES:]))


def as_lines(data: bytes) -> list[str]:
    text = _COLOUR.sub("", data.decode(errors="backslashreplace"))
    return [_escaped(line.expandtabs()) for line in text.splitlines()]


def _escaped(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in line)
