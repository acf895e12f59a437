"""Commands as text that is safe to print and to paste."""

import os
import shlex
from collections.abc import Iterable


def quoted(words: Iterable[str]) -> str:
    """For a shell, on one line. `shlex` alone would let control characters reach the terminal."""
    return " ".join(shlex.quote(x) if x.isprintable() else _escaped(x) for x in words)


def _escaped(word: str) -> str:
    parts = (
        x if x.isprintable() and x not in "\\'!" else "".join(f"\\{n:03o}" for n in os.fsencode(x))
        for x in word
    )
    return f"$'{''.join(parts)}'"
