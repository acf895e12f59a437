"""SciPy's special functions raise and warn only if told to, by settings that each thread has."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def loud_special_functions() -> dict[str, str]:
    """The calling thread's settings that are not "ignore"."""
    special: Any = sys.modules.get("scipy.special")
    settings = {} if special is None else special.geterr()
    return {x: mode for x, mode in settings.items() if mode != "ignore" and x != "memory"}


def special_errstate(loud: dict[str, str] | None = None) -> AbstractContextManager[object]:
    """A context in which `loud` holds and all else is ignored, whatever this thread has set."""
    settings = dict.fromkeys(loud_special_functions(), "ignore") | (loud or {})
    if not settings:
        return nullcontext()
    return sys.modules["scipy.special"].errstate(**settings)  # type: ignore[no-any-return]
