"""Any number of timers, in a heap that one thread serves. The thread exists while any is pending.

A cancelled entry stays in the heap, which is compacted once half of it is cancelled. So cancelling
takes constant time on average, and nothing piles up. Timers that the user has dropped are swept out
each time that the heap has doubled, since a finalizer would swallow Ctrl-C.
"""

from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from operator import itemgetter, methodcaller
from threading import get_ident
from typing import Any, Protocol, TypeAlias

from runnext_devices.sync import forking
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.interrupts import pop_into
from runnext_devices.sync.platform import SYSTEM, Platform
from runnext_devices.sync.waiting import Parker, as_bystander, bystanders, this_thread

THREAD_NAME = "runnext-timers"
_LINGER = 1.0  # the longest that the thread sleeps, so it ends soon after the last cancellation

_MIN_SWEEP = 64  # entries

# When it is due, a serial number, and the alarm, which is None once it has rung or is cancelled.
Entry: TypeAlias = list[Any]
_alarm_of = itemgetter(2)
_next_serial = count().__next__


class Alarm(Protocol):
    def _ring(self) -> None:
        """On the timers' thread."""

    def _is_awaited(self) -> bool:
        """Whether ringing could let anyone go on."""

    def _after_fork(self) -> None:
        """It will not ring in this child. Must take no lock."""


class WeakAlarm:
    """A base for an alarm that nobody need cancel: the heap looks for those that are unwanted."""

    __slots__ = ()

    def _is_wanted(self) -> bool:
        """Once false, it stays so. Any thread may ask."""
        raise NotImplementedError


class TimerHeap:
    """An adder pushes its entry and then looks for a thread. A leaving thread publishes the vacancy
    under the lock that guards the push. So no entry is left without a thread.
    """

    def __init__(self, platform: Platform) -> None:
        self.clock = platform.clock
        self._platform = platform
        self._is_virtual = platform is not SYSTEM  # then a needless sleep would move the clock
        self._begin()
        forking.FORK_HANDLERS.add(self)

    def _begin(self) -> None:
        self._parker = Parker(self._platform)
        self._vacancy = [True]  # whoever pops it starts the thread
        self._server: int | None = None  # that thread, which writes it
        self._sweep_at = _MIN_SWEEP  # any adder writes it
        self._lock = self._platform.reentrant_lock()
        # Guarded by the lock:
        self._entries: list[Entry] = []
        self._cancelled = 0  # of those; Ctrl-C may leave it a little low
        self._wakes_at = inf
        self._is_ringing = False  # an alarm that is awaited

    def add(self, due: float, alarm: Alarm) -> Entry:
        if len(self._entries) > self._sweep_at:
            self._sweep()
        entry = [due, _next_serial(), alarm]
        try:
            with self._lock:
                heappush(self._entries, entry)
                if due < self._wakes_at:
                    self._parker.unpark()
            self._fill_vacancy()
        except BaseException:
            self.cancel(entry)
            raise
        return entry

    def cancel(self, entry: Entry) -> None:
        """May be repeated. It lets go of the alarm at once, and of the entry with later ones."""
        with self._lock:
            alarm, entry[2] = entry[2], None  # no finalizer of the alarm's runs under the lock
            if alarm is None:
                return
            self._cancelled += 1
            entries = self._entries
            if 2 * self._cancelled > len(entries):
                self._cancelled = 0
                entries[:] = filter(_alarm_of, entries)
                heapify(entries)
            if self._is_virtual:
                self._parker.unpark()

    def is_awaited(self) -> bool:
        """Whether time alone will let anyone go on."""
        with self._lock:
            alarms = filter(None, map(_alarm_of, self._entries))
            return self._is_ringing or any(map(methodcaller("_is_awaited"), alarms))

    def _sweep(self) -> None:
        """Cancel the alarms that nobody wants any more."""
        self._sweep_at = 2 * len(self._entries)
        for entry in [*self._entries]:
            self._drop_if_unwanted(entry)
        self._sweep_at = 2 * len(self._entries) + _MIN_SWEEP

    def _drop_if_unwanted(self, entry: Entry) -> bool:
        alarm = entry[2]
        # A virtual clock must not depend on when the collector runs.
        if self._is_virtual or not isinstance(alarm, WeakAlarm) or alarm._is_wanted():
            return False
        self.cancel(entry)
        return True

    def _fill_vacancy(self) -> None:
        post: list[bool] = []  # the new thread takes it from here, unless we take it back
        try:
            if self._vacancy and pop_into(post, self._vacancy):
                self._platform.start_thread(partial(self._main, post), THREAD_NAME, daemon=True)
        except RuntimeError as error:
            pop_into(self._vacancy, post)
            raise RuntimeError("cannot set a timer: the system will not start a thread") from error
        except BaseException:  # Ctrl-C; other adders count on this thread by now
            pop_into(self._vacancy, post)
            self._fill_vacancy()
            raise

    def _main(self, post: list[bool]) -> None:
        if not pop_into([], post):
            return
        self._server = ident = get_ident()
        this_thread.on_block, this_thread.serves_timers = self._hand_over, True
        with as_bystander():  # `is_awaited` speaks for it
            self._serve(ident)

    def _serve(self, ident: int) -> None:
        may_leave = self._is_virtual
        while self._server == ident:
            with self._lock:
                alarm = self._take_due()
                self._is_ringing = alarm is not None and alarm._is_awaited()
                due = self._entries[0][0] if self._entries else inf
                if alarm is None and not self._entries and may_leave:
                    self._server, self._wakes_at = None, inf
                    self._vacancy.append(True)
                    return
                self._wakes_at = due if self._is_virtual else min(due, self.clock() + _LINGER)
            if alarm is None:
                if not any(map(self._drop_if_unwanted, self._entries[:1])):
                    is_woken = self._parker.park(self._wakes_at - self.clock())
                    may_leave = not is_woken or self._is_virtual
                continue
            try:
                alarm._ring()
            except Exception:
                logger.exception("internal error on thread %s", THREAD_NAME)
            alarm, may_leave = None, self._is_virtual

    def _take_due(self) -> Alarm | None:
        entries, now = self._entries, self.clock()
        while entries and (entries[0][2] is None or entries[0][0] <= now):
            entry = heappop(entries)
            alarm: Alarm | None = entry[2]
            if alarm is not None:
                entry[2] = None
                return alarm
            self._cancelled -= 1
        return None

    def _hand_over(self) -> None:
        """Start a new thread, as a callback is about to wait here, perhaps for a later timer."""
        this_thread.on_block = None
        bystanders.discard(get_ident())
        with self._lock:
            self._server, self._is_ringing = None, False
            self._vacancy.append(True)
        self._fill_vacancy()

    def _after_fork(self) -> None:
        inherited = self._entries
        forking.LEAKED_AFTER_FORK.append([*map(_alarm_of, inherited)])
        self._begin()
        for entry in inherited:
            alarm, entry[2] = entry[2], None
            if alarm is not None:
                alarm._after_fork()


def timer_heap() -> TimerHeap:
    """The process's own, or that of the substitute platform on which this thread runs."""
    platform = this_thread.platform or SYSTEM
    if not platform.timer_heaps:
        platform.timer_heaps.append(TimerHeap(platform))
    return platform.timer_heaps[0]
