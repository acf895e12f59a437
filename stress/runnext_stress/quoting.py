"""Commands that are safe both to print and to paste into a shell."""

import os
import shlex
from collections.abc import Iterable


def shell_command(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def not_an_option(path: str) -> str:
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Plain quotes would pass control characters on to the terminal.
    escaped = (
        x if x.isprintable() and x not in "\\'!" else "".join(f"\\{n:03o}" for n in os.fsencode(x))
        for x in word
    )
    return f"$'{''.join(escaped)}'"
