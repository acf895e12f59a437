"""Giving a region's floating-point warnings, on the user's own lines."""

import warnings
from collections.abc import Iterable

from runnext.ops.float_errors import KINDS
from runnext.tensor.call_site import user_frame
from runnext.tensor.graphs import notes


def messages_for(errors: Iterable[tuple[int, str, int]]) -> list[tuple[int, str]]:
    """From ops' numbers, names and flags: each message that is due, with its op's number."""
    errstate, _ = notes.current_errstate()
    found: dict[tuple[int, str], int] = {}
    for origin, function, flags in errors:
        found[origin, function] = found.get((origin, function), 0) | flags
    return [
        (origin, f"{text} encountered in {function}")
        for (origin, function), flags in sorted(found.items(), key=lambda item: item[0][0])
        for bit, (text, setting) in KINDS.items()
        if flags & bit and errstate[setting] != "ignore"
    ]


def warn(message: str, file: str, line: int) -> None:
    names = user_frame(1).f_globals
    module, registry = (
        names.get("__name__", "<string>"),
        names.setdefault("__warningregistry__", {}),
    )
    warnings.warn_explicit(message, RuntimeWarning, file, line, module, registry)
