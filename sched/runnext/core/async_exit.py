"""Waiting at the end of an `async with` block for work that must not outlive it."""

import types
from collections.abc import Callable, Generator
from contextlib import nullcontext
from typing import Any

from runnext.core.second_interrupt import is_second_interrupt, note_cancellation, note_interrupt
from runnext_devices.sync.awaiting import Completion, running_loop, until_done


async def shielded_wait(
    next_to_await: Callable[[], Completion | None],
    cancel: Callable[[], None],
    cancelled_by: BaseException | None,
) -> BaseException | None:
    """Wait until nothing is left, and return what cut in meanwhile, if anything did.

    Whatever cuts in cancels the work, and the wait goes on. Only a second Ctrl-C, counting
    one that the work is already `cancelled_by`, is raised at once.
    """
    if is_second_interrupt(cancelled_by):
        return None
    loop, interruption = running_loop(), None
    is_impatient = isinstance(cancelled_by, KeyboardInterrupt)
    while True:
        shielded = cancelled_by is not None or interruption is not None
        try:
            with loop.shield() if loop is not None and shielded else nullcontext():
                while (completion := next_to_await()) is not None:
                    await _until(completion)
                if loop is not None:
                    await loop.checkpoint()
            return interruption
        except BaseException as caught:
            cancel()
            if loop is not None and isinstance(caught, loop.Cancelled):
                if isinstance(earlier := interruption or cancelled_by, loop.Cancelled):
                    note_cancellation(caught, earlier)
                if is_second_interrupt(caught):
                    raise
                interruption = interruption or caught
            elif is_impatient or isinstance(caught, GeneratorExit):
                note_interrupt(caught, interruption or cancelled_by)
                raise
            else:
                interruption, is_impatient = caught, True


def is_loop_cancellation(error: BaseException | None) -> bool:
    loop = running_loop()
    return loop is not None and isinstance(error, loop.Cancelled)


@types.coroutine
def _until(completion: Completion) -> Generator[Any, None, None]:
    yield from until_done(completion)
