"""Waiting under trio, by its rules for checkpoints and cancellation."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import trio
from trio import lowlevel

from runnext_devices.sync.eventloops.mailbox import Mailbox

if TYPE_CHECKING:
    from runnext_devices.sync.awaiting import Completion

Cancelled = trio.Cancelled
checkpoint = pass_turn = lowlevel.checkpoint

_mailbox_of_run: lowlevel.RunVar[Mailbox | None] = lowlevel.RunVar("runnext_mailbox", None)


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


def postpone(cancellation: BaseException) -> None:
    """A cancelled scope raises at every checkpoint anyway."""


def shield() -> AbstractContextManager[object]:
    return trio.CancelScope(shield=True)


def block_test() -> Callable[[], bool]:
    """As for a cancel scope: what is started into an outer nursery is outside."""
    owner = lowlevel.current_task()
    outer = owner.child_nurseries

    def is_inside() -> bool:
        if not lowlevel.in_trio_task():  # in `to_thread`
            return True
        task, nursery = lowlevel.current_task(), None
        while task is not owner:
            if (nursery := task.eventual_parent_nursery or task.parent_nursery) is None:
                return False
            task = nursery.parent_task
        return nursery not in outer

    return is_inside


@asynccontextmanager
async def interruptible() -> AsyncIterator[Callable[[], None]]:
    with trio.CancelScope() as scope:
        yield partial(_mailbox().post, scope.cancel)


def _mailbox() -> Mailbox:
    mailbox = _mailbox_of_run.get()
    if mailbox is None:
        _mailbox_of_run.set(mailbox := Mailbox(lowlevel.current_trio_token().run_sync_soon))
    return mailbox
