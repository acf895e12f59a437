"""A second Ctrl-C ends every wait that it passes on its way out, and the exit's too.

The error itself carries that news. So a program that catches it has its later waits as usual.
"""

import sys

_MARK = "_runnext_is_second"


def note_interrupt(error: BaseException, earlier: BaseException | None = None) -> None:
    """For whatever has cut short a wait for tasks to end, maybe after an `earlier` one."""
    if isinstance(error, KeyboardInterrupt) and _has_interrupt(earlier, error.__context__):
        vars(error)[_MARK] = True


def is_second_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) and _MARK in vars(error)


def is_ending_the_process() -> bool:
    """At exit. A prompt goes on after an error, and keeps the last one all the same."""
    return not hasattr(sys, "ps1") and is_second_interrupt(getattr(sys, "last_value", None))


def _has_interrupt(*errors: BaseException | None) -> bool:
    seen = set()
    for error in errors:
        while error is not None and id(error) not in seen:
            if isinstance(error, KeyboardInterrupt):
                return True
            seen.add(id(error))
            error = error.__context__
    return False
