"""Waiting under trio, by its rules for checkpoints and cancellation."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import trio
from trio import lowlevel

from runnext_devices.loops.mailbox import Mailbox, mailbox_of

if TYPE_CHECKING:
    from runnext_devices.awaiting import Completion

Cancelled = trio.Cancelled
checkpoint = lowlevel.checkpoint


@lowlevel.enable_ki_protection
async def sleep_until(completion: "Completion") -> None:
    sleeper = [lowlevel.current_task()]  # emptied, on trio's thread, by whoever wakes it

    def wake() -> None:
        if sleeper:
            lowlevel.reschedule(sleeper.pop())

    def abort(raise_cancel: object) -> lowlevel.Abort:
        sleeper.clear()
        return lowlevel.Abort.SUCCEEDED

    unsubscribe = completion._subscribe(partial(_mailbox().post, wake))
    try:
        await lowlevel.wait_task_rescheduled(abort)
    finally:
        unsubscribe()


def shield() -> AbstractContextManager[object]:
    return trio.CancelScope(shield=True)


@asynccontextmanager
async def interruptible() -> AsyncIterator[Callable[[], None]]:
    with trio.CancelScope() as scope:
        yield partial(_mailbox().post, scope.cancel)


def _mailbox() -> Mailbox:
    token = lowlevel.current_trio_token()
    return mailbox_of(token, token.run_sync_soon)
