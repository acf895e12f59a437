"""The one bridge from `await` to trio, asyncio or a runnext `async def` task.

Neither library is imported before it runs: one that is not loaded cannot be running.
"""

import sys
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from operator import methodcaller
from typing import Any, NamedTuple, Protocol, cast

from runnext_devices.sync.waiting import this_thread


class Completion(Protocol):
    """Something that finishes once."""

    def done(self) -> bool: ...

    def _subscribe(self, wake: Callable[[], None]) -> Callable[[], object]:
        """Call `wake` once done, at once if that is now. Returns the way to unsubscribe."""


class EventLoop(Protocol):
    """A module of `eventloops`."""

    Cancelled: type[BaseException]

    def checkpoint(self) -> Awaitable[None]: ...
    def pass_turn(self) -> Awaitable[None]: ...
    def sleep_until(self, completion: Completion) -> Awaitable[None]: ...

    def postpone(self, cancellation: BaseException) -> None:
        """The caller has caught this too late to obey it. Its next wait raises it, if it stands."""

    def shield(self) -> AbstractContextManager[object]:
        """A block whose waits a standing cancellation does not end."""

    def block_test(self) -> Callable[[], bool] | None:
        """Tells if a task that has the caller's context runs inside the block that begins here."""

    def interruptible(self) -> AbstractAsyncContextManager[Callable[[], None]]:
        """A block that ends quietly at its next wait, once any thread calls what this gives."""


class Park(NamedTuple):
    """Yielded to runnext's coroutine driver: resume me when `until` is done."""

    until: Completion


def in_event_loop() -> bool:
    """Whether trio or asyncio is running on this thread."""
    return _in_asyncio() or _trio_says("in_trio_run")


def running_loop() -> EventLoop | None:
    """What drives the calling coroutine. None means runnext itself."""
    if _trio_says("in_trio_task"):
        return _load("trio")
    return _load("asyncio") if _in_asyncio() else None


# Race mode replaces it, since an `await` that finds nothing done is not yet a busy loop.
poll_to_await: Callable[[Completion], bool] = methodcaller("done")


def until_done(completion: Completion) -> Generator[Any, None, None]:
    """The body of an `__await__`. Cancelling the awaiter leaves `completion` alone."""
    loop = running_loop()
    if loop is None:
        if not poll_to_await(completion):
            yield Park(completion)
    elif poll_to_await(completion):
        yield from loop.checkpoint().__await__()
    elif this_thread.platform is not None:  # asleep in the loop, it would let no other thread run
        unsubscribe = completion._subscribe(lambda: None)  # a graph starts once someone listens
        try:
            with _without_worker():
                while not poll_to_await(completion):
                    yield from loop.pass_turn().__await__()
        finally:
            unsubscribe()
    else:
        with _without_worker():
            yield from loop.sleep_until(completion).__await__()


@cache
def _load(name: str) -> EventLoop:
    return cast("EventLoop", import_module(f"runnext_devices.sync.eventloops.{name}"))


def _trio_says(question: str) -> bool:
    # Another thread may be halfway through importing it.
    ask = getattr(sys.modules.get("trio.lowlevel"), question, None)
    return ask is not None and ask()


def _in_asyncio() -> bool:
    ask = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return ask is not None and ask() is not None


def _without_worker() -> AbstractContextManager[None]:
    """An event loop inside a task must not sleep on the worker that its future needs."""
    if (on_block := this_thread.on_block) is not None:
        on_block()
    host = this_thread.host
    return nullcontext() if host is None else host.blocking()
