"""A future that time completes."""

from collections.abc import Generator
from math import inf
from typing import Any

from runnext.core.future import EMPTY, Future
from runnext.core.parking import driving_loop, park, wait
from runnext.core.scope import cancellation_point
from runnext.core.select import Finish
from runnext.core.settings import duration, seconds_or_none
from runnext_devices.sync.timers import Entry, timer_heap


def timer(seconds: float) -> Future[None]:
    """A future that is done after `seconds`. Unlike a sleep, waiting for it frees the worker.

    A cancellation of the waiter ends that wait. `cancel()` drops the timer.
    """
    return Timer(duration("seconds", seconds))


class Timer(Future[None]):
    __slots__ = ("_entry", "_heap", "_seconds")

    _is_bare = False

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._heap = heap = timer_heap()
        self._entry: Entry | None = None
        if not seconds:
            self._ring()
        elif seconds != inf:
            self._entry = heap.add(heap.clock() + seconds, self)

    def __await__(self) -> Generator[Any, None, None]:
        loop = driving_loop()
        if self._done:
            return (yield from super().__await__())
        yield from park((Finish(self),), cancellation_point(), None, loop)
        return self.result()

    def _wait(self, timeout: float | None) -> None:
        wait((Finish(self),), cancellation_point(), seconds_or_none("timeout", timeout))

    def _label(self) -> str:
        return f"a timer of {self._seconds:g} s"

    def _abandon(self) -> None:
        if self._entry is not None:
            self._heap.cancel(self._entry)

    def _ring(self) -> None:
        self._settle_unstarted(None)

    def _is_awaited(self) -> bool:
        return bool(self._listeners)

    def _after_fork(self) -> None:
        if not self._done:
            self._ticket.clear()
            self._listeners = EMPTY  # they are the parent's to tell
            self._record(None, RuntimeError("the timer was pending when the process forked"))
