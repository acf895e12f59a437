"""Waiting under asyncio."""

import asyncio
import sys
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from runnext_devices.sync.eventloops.mailbox import Mailbox

if TYPE_CHECKING:
    from runnext_devices.sync.awaiting import Completion

Cancelled = asyncio.CancelledError

# By the loop's id. A mailbox keeps its loop alive, and lives while anyone waits through it.
_mailboxes: weakref.WeakValueDictionary[int, Mailbox] = weakref.WeakValueDictionary()


async def checkpoint() -> None:
    """As with asyncio's own futures, awaiting a finished one does not yield."""


async def pass_turn() -> None:
    await asyncio.sleep(0)


async def sleep_until(completion: "Completion") -> None:
    finished = asyncio.Event()
    unsubscribe = completion._subscribe(partial(_mailbox().post, finished.set))
    try:
        await finished.wait()
    finally:
        unsubscribe()


def postpone(cancellation: BaseException) -> None:
    """Not at once: a timeout takes its request back as its block ends, which may come first."""
    task = asyncio.current_task()
    assert task is not None
    requests = task.cancelling()

    def repeat() -> None:
        if task.cancelling() >= requests and task.cancel(*cancellation.args[:1]):
            task.uncancel()  # it is the same request

    task.get_loop().call_soon(repeat)


def shield() -> AbstractContextManager[object]:
    """asyncio delivers each cancellation once, but anyio on every turn of the loop."""
    anyio = sys.modules.get("anyio")
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)


def block_test() -> None:
    """A task has no parent, so all that are made in a block count as inside it."""


@asynccontextmanager
async def interruptible() -> AsyncIterator[Callable[[], None]]:
    is_open = True

    def expire() -> None:
        if is_open and not timeout.expired():
            timeout.reschedule(0)

    try:
        # A timeout is asyncio's one way to cancel a block and tell that from other cancellations.
        async with asyncio.timeout(None) as timeout:
            yield partial(_mailbox().post, expire)
    except TimeoutError as error:
        if not (timeout.expired() and isinstance(error.__cause__ or error.__context__, Cancelled)):
            raise
    finally:
        is_open = False


def _mailbox() -> Mailbox:
    loop = asyncio.get_running_loop()
    mailbox = _mailboxes.get(id(loop))
    if mailbox is None:
        mailbox = _mailboxes[id(loop)] = Mailbox(loop.call_soon_threadsafe)
    return mailbox
