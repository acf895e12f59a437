"""The one bridge from `await` to trio, asyncio or a runnext `async def` task.

Neither library is imported here: one that is not loaded cannot be running.
"""

import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from runnext_devices.waiting import this_thread


class Completion(Protocol):
    """Something that finishes once."""

    def done(self) -> bool: ...

    def _subscribe(self, wake: Callable[[], None]) -> Callable[[], object]:
        """Call `wake` once done, at once if that is now. Returns the way to unsubscribe."""


class Park(NamedTuple):
    """Yielded to runnext's coroutine driver: resume me when `until` is done."""

    until: Completion


def in_event_loop() -> bool:
    """Whether trio or asyncio is running on this thread."""
    return _asyncio_loop() is not None or _trio_says("in_trio_run")


def until_done(completion: Completion) -> Generator[Any, None, None]:
    """The body of an `__await__`. Cancelling the awaiter leaves `completion` alone."""
    if _trio_says("in_trio_task"):
        yield from _under_trio(completion).__await__()
    elif (loop := _asyncio_loop()) is not None:
        yield from _under_asyncio(completion, loop).__await__()
    elif not completion.done():
        yield Park(completion)


def _trio_says(question: str) -> bool:
    # Another thread may be halfway through importing it.
    ask = getattr(sys.modules.get("trio.lowlevel"), question, None)
    return ask is not None and ask()


def _asyncio_loop() -> Any:
    ask = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return None if ask is None else ask()


def _without_worker() -> AbstractContextManager[None]:
    """An event loop inside a task must not sleep on the worker that its future needs."""
    if (on_block := this_thread.on_block) is not None:
        on_block()
    host = this_thread.host
    return nullcontext() if host is None else host.blocking()


async def _under_trio(completion: Completion) -> None:
    trio = sys.modules["trio"]
    if completion.done():
        await trio.lowlevel.checkpoint()
        return
    token, finished = trio.lowlevel.current_trio_token(), trio.Event()

    def wake() -> None:
        try:
            token.run_sync_soon(finished.set)
        except trio.RunFinishedError:
            pass

    await _sleep(completion, wake, finished)


async def _under_asyncio(completion: Completion, loop: Any) -> None:
    if completion.done():
        return
    finished = sys.modules["asyncio"].Event()

    def wake() -> None:
        try:
            loop.call_soon_threadsafe(finished.set)
        except RuntimeError:  # the loop is closed
            pass

    await _sleep(completion, wake, finished)


async def _sleep(completion: Completion, wake: Callable[[], None], finished: Any) -> None:
    unsubscribe = completion._subscribe(wake)
    try:
        with _without_worker():
            await finished.wait()
    finally:
        unsubscribe()
