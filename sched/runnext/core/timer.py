"""A future that time completes."""

from collections.abc import Generator
from math import inf
from typing import Any
from weakref import ref

from runnext.core.future import EMPTY, Future, Listener
from runnext.core.parking import driving_loop, park, wait
from runnext.core.scope import cancellation_point
from runnext.core.select import Finish
from runnext.core.settings import duration, seconds_or_none
from runnext.core.task import Task
from runnext_devices.sync.interrupts import withdraw
from runnext_devices.sync.timers import Entry, WeakAlarm, timer_heap


def timer(seconds: float) -> Future[None]:
    """Return a `Future` that is done, with the value `None`, after `seconds`.

    Use it as a case of `select`, in `options(after=...)`, or in place of `time.sleep`: a task that
    waits for it frees its worker, and a cancellation ends that wait. All timers share one thread,
    and a timer that you no longer need can simply be dropped.

    **Raises** `ValueError` if `seconds` is negative or NaN, and `TypeError` if it is no number.
    """
    return Timer(duration("seconds", seconds))


class Timer(Future[None]):
    __slots__ = ("_entry", "_heap", "_holds", "_seconds")

    _is_bare = False

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._heap = heap = timer_heap()
        self._entry: Entry | None = None
        self._holds: list[Timer] = []  # itself, once for each listener; its alarm shares this
        if not seconds:
            self._ring()
        elif seconds != inf:
            self._entry = heap.add(heap.clock() + seconds, _Alarm(self))

    def __await__(self) -> Generator[Any, None, None]:
        loop = driving_loop()
        if self._done:
            return (yield from super().__await__())
        yield from park((Finish(self),), cancellation_point(), None, loop)
        return self.result()

    def _wait(self, timeout: float | None) -> None:
        wait((Finish(self),), cancellation_point(), seconds_or_none("timeout", timeout))

    def _listen(self, listener: Listener) -> bool:
        self._holds.append(self)
        is_listening = super()._listen(listener)
        if self._done:
            self._holds.clear()
        return is_listening

    def _unlisten(self, listener: Listener) -> None:
        if withdraw(self._listeners, listener):
            withdraw(self._holds, self)

    def _forget_ended_tasks(self) -> None:
        """A task that is cancelled goes on listening to its input."""
        for listener in [*self._listeners]:
            if isinstance(listener, Task) and listener._done:
                self._unlisten(listener)

    def _label(self) -> str:
        return f"a timer of {self._seconds:g} s"

    def _abandon(self) -> None:
        self._holds.clear()
        if self._entry is not None:
            self._heap.cancel(self._entry)

    def _ring(self) -> None:
        self._settle_unstarted(None)

    def _is_awaited(self) -> bool:
        return not all(isinstance(x, Task) and x._done for x in [*self._listeners])

    def _after_fork(self) -> None:
        if not self._done:
            self._cell.clear()
            self._listeners = EMPTY  # they are the parent's to tell
            self._record(None, RuntimeError("the timer was pending when the process forked"))


class _Alarm(WeakAlarm):
    """It keeps its timer alive only while that has listeners."""

    __slots__ = ("_holds", "_timer")

    def __init__(self, timer: Timer) -> None:
        self._timer, self._holds = ref(timer), timer._holds

    def _is_wanted(self) -> bool:
        if (timer := self._timer()) is not None:
            timer._forget_ended_tasks()
        del timer
        return self._timer() is not None

    def _ring(self) -> None:
        if (timer := self._timer()) is not None:
            timer._ring()

    def _is_awaited(self) -> bool:
        return (timer := self._timer()) is not None and timer._is_awaited()

    def _after_fork(self) -> None:
        if (timer := self._timer()) is not None:
            timer._after_fork()
