"""Keeps race mode's own work at full speed on Python 3.11, where a tracer slows all of a thread."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """For a function that runs none of the user's code."""
    if sys.version_info >= (3, 12):
        return function

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = sys.gettrace()
        if getattr(tracer, "__module__", None) != _TRACING:  # none, or one such as a debugger's
            return function(*args, **kwargs)
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    return cast(F, call)


_TRACING = f"{__package__}.simulation.lines.tracing"
