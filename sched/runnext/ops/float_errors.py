"""NumPy's floating-point errors, as flags."""

import sys
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

# NumPy's bit for each kind, with its names in a message and in `errstate`.
KINDS = {
    1: ("divide by zero", "divide"),
    2: ("overflow", "over"),
    4: ("underflow", "under"),
    8: ("invalid value", "invalid"),
}
OVERFLOW, UNDERFLOW, ALL_FLAGS = 2, 4, sum(KINDS)
_BITS = {text: bit for bit, (text, _) in KINDS.items()}


class ErrorLog(list[str]):
    """Collects NumPy's messages under `np.errstate(all="log", call=log)`."""

    write = list.append

    def take(self) -> list[tuple[int, str]]:
        """Each error's bit, and the function that it came from."""
        parts = [x.removeprefix("Warning: ").strip().partition(" encountered in ") for x in self]
        self.clear()
        return [(_BITS[kind], function) for kind, _, function in parts]


def own_errstate(fn: F) -> F:
    """Run `fn` in a copy of the context, so that Ctrl-C cannot leave its `np.errstate` set."""

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return copy_context().run(fn, *args, **kwargs)

    return cast("F", call)


def report_flags(
    flags: int, function: str, modes: Mapping[str, Any], warn: Callable[[str], None]
) -> None:
    """Do as NumPy would at the end of `function`, under an `errstate` with these modes."""
    for text, setting in [kind for bit, kind in KINDS.items() if flags & bit]:
        message = f"{text} encountered in {function}"
        match modes[setting]:
            case "warn":
                warn(message)
            case "raise":
                raise FloatingPointError(message)
            case "call":
                cast("Any", np.geterrcall())(text, flags)
            case "log":
                cast("Any", np.geterrcall()).write(f"Warning: {message}\n")
            case "print":
                sys.stderr.write(f"Warning: {message}\n")
