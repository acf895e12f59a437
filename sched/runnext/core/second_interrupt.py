"""A second Ctrl-C ends every wait that it passes on its way out, and the exit's too.

The error itself carries that news. So a program that catches it has its later waits as usual.
"""

import sys

_MARK = "_runnext_is_second"


def note_interrupt(error: BaseException, earlier: BaseException | None = None) -> None:
    """For whatever has cut short a wait for tasks to end, maybe after an `earlier` one."""
    is_repeat = _interrupt_in(earlier) or _interrupt_in(error.__context__)
    if isinstance(error, KeyboardInterrupt) and is_repeat:
        vars(error)[_MARK] = True


def note_cancellation(cancellation: BaseException, earlier: BaseException) -> None:
    """asyncio turns a first Ctrl-C into a cancellation. It raises a second, and cancels again."""
    if (interrupt := _interrupt_in(cancellation)) and not _interrupt_in(earlier):
        vars(interrupt)[_MARK] = vars(cancellation)[_MARK] = True


def is_second_interrupt(error: BaseException | None) -> bool:
    return error is not None and _MARK in vars(error)


def is_ending_the_process() -> bool:
    """At exit. A prompt goes on after an error, and keeps the last one all the same."""
    return not hasattr(sys, "ps1") and is_second_interrupt(getattr(sys, "last_value", None))


def _interrupt_in(error: BaseException | None) -> KeyboardInterrupt | None:
    """The error itself, or one during whose handling it was raised."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return error
        seen.add(id(error))
        error = error.__context__
    return None
