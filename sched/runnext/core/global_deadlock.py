"""Go's "all goroutines are asleep", for a library.

Whoever has a channel can end a wait on it, so no graph says that such a wait is hopeless. It is
only if every thread of the process is in a sleep that nothing but another thread can end. Any
thread that runnext does not know to be so counts as awake, and so does a signal handler.

Threads are read one by one. Each reading names the very sleep, or counts the thread's steps, so
if two snapshots are equal, all were asleep at once between them, and will be for ever.

The timers' thread takes the snapshots, from the first such wait until all executors are idle.
Nothing announces that a thread has ended, and a channel needs no executor and so has no monitor.
"""

import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from runnext.core.deadlock import DeadlockError
from runnext.core.stacks import OUR_PACKAGES
from runnext.core.waitable import Wait, waits_of
from runnext.core.waiter import Ending, Waiter
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.service_thread import idle_service_threads
from runnext_devices.sync.timers import timer_heap
from runnext_devices.sync.waiting import bystanders, sleeping, this_thread

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_MIN_DELAY = 0.025
_MAX_DELAY = 0.4
_MAX_NAMES = 8
_MAX_LOGGED = 3  # of the unread errors that one deadlock causes


class DeadlockWatch:
    """Checks for deadlock at intervals, as an alarm on the timers' thread.

    A waiter is in `waiters`, or is a running task, and then reads `is_armed`. The watch clears that
    flag, and then looks for both. So one sees the other.
    """

    def __init__(self, schedulers: "Callable[[], list[Scheduler]]") -> None:
        self._schedulers = schedulers
        self._after_fork()
        FORK_HANDLERS.add(self)

    def _after_fork(self) -> None:
        self.waiters: dict[Waiter, None] = {}  # those that hold a thread; each adds itself
        self.is_armed = False  # whoever raises it sets a timer
        self._entry: list[object] | None = None  # that timer's
        # The rest belongs to the timers' thread.
        self._delay = _MIN_DELAY
        self._last: list[object] | None = None

    def arm(self) -> bool:
        """False if it cannot watch."""
        if this_thread.platform is not None:  # race mode reports deadlocks itself
            return False
        heap = timer_heap()
        try:
            self.is_armed = True
            earlier, self._entry = self._entry, heap.add(heap.clock() + self._delay, self)
            if earlier is not None:  # two threads have armed it at once
                heap.cancel(earlier)
        except RuntimeError:  # no thread is to be had, so the next wait tries again
            self.is_armed = False
            return False
        except BaseException:  # Ctrl-C; other waiters count on the timer by now
            self.arm()
            raise
        return True

    def will_step_in(self) -> bool:
        """For the exit: whether tasks wait that it will either see go on, or fail."""
        schedulers = self._schedulers()
        ours = {ident for each in schedulers for ident in _threads_of(each)}
        return (
            any(isinstance(x.latch, Waiter) for each in schedulers for x in [*each.waits])
            and not _has_outside_help(ours)
            and (self.is_armed or self.arm())
        )

    def _ring(self) -> None:
        try:
            self._look()
        finally:  # an error must not end the watch
            self.is_armed = False
            if self.waiters or any(each.load.is_busy() for each in self._schedulers()):
                self.arm()
            else:
                self._delay, self._last = _MIN_DELAY, None

    def _look(self) -> None:
        schedulers = self._schedulers()
        snapshot = _snapshot(schedulers)
        if snapshot is not None and snapshot == self._last:
            has_news, snapshot = _fail_waits(schedulers), None
        else:
            has_news = snapshot is not None
        self._last = snapshot
        self._delay = _MIN_DELAY if has_news else min(2 * self._delay, _MAX_DELAY)

    def _is_awaited(self) -> bool:
        return False


def _snapshot(schedulers: "list[Scheduler]") -> list[object] | None:
    """None if anything could still happen."""
    marks: list[object] = []
    asleep: set[int] = set()
    for scheduler in schedulers:
        if (own := _snapshot_of(scheduler)) is None:
            return None
        marks += own
        asleep |= _threads_of(scheduler)
    for ident, (latch, number) in sleeping().items():
        if not latch.is_set:
            marks.append((latch, number))
            asleep.add(ident)
    services = idle_service_threads()
    if _has_outside_help(asleep | services.keys()) or timer_heap().is_awaited():
        return None
    return [*marks, services]


def _snapshot_of(scheduler: "Scheduler") -> list[object] | None:
    pool, monitor = scheduler.pool, scheduler.monitor
    marks: list[object] = [_steps_of(scheduler)]
    if monitor.armed or monitor.waits_changed or scheduler.is_holding() or pool.has_work():
        return None
    runners, parked = pool.runners.copy(), {*pool.parked}
    if any(runner.is_helping() for runner in parked):
        return None
    waits = {runner.suspender.wait for runner in runners - parked}
    if any(wait is None or not wait.is_endless or wait.latch.is_set for wait in waits):
        return None
    if sum(thread.is_alive() for thread in [*pool.threads]) != len(runners):
        return None  # one is starting or leaving
    return [*marks, waits, _steps_of(scheduler)]


def _steps_of(scheduler: "Scheduler") -> tuple[int, int]:
    pool = scheduler.pool
    return pool.extras_made, sum(worker.ticks for worker in (*pool.workers, *pool.extras.copy()))


def _threads_of(scheduler: "Scheduler") -> set[int]:
    threads = [*scheduler.pool.threads, scheduler.monitor.thread]
    return {x.ident or 0 for x in threads if isinstance(x, threading.Thread) and x.is_alive()}


def _has_outside_help(known: set[int]) -> bool:
    known = known | bystanders.copy()
    # The second test also sees threads that C has started, but may stop all the others.
    listed = {x.ident for x in threading.enumerate() if type(x).__name__ != "_DummyThread"}
    if not (listed <= known and sys._current_exceptions().keys() <= known):
        return True
    return any(_is_users_handler(signal.getsignal(number)) for number in signal.valid_signals())


def _is_users_handler(handler: object) -> bool:
    if not callable(handler) or handler is signal.default_int_handler:
        return False
    return str(getattr(handler, "__module__", "")).partition(".")[0] not in OUR_PACKAGES


def _fail_waits(schedulers: "list[Scheduler]") -> bool:
    """Fail the threads' waits, or else those of awaited tasks, or else all. True if there were any.

    The others are spared at first, since a task that serves a channel may be needed again.
    """
    waits: dict[Waiter, Wait] = {
        wait.latch: wait
        for scheduler in schedulers
        for wait in waits_of(scheduler)
        if isinstance(wait.latch, Waiter) and wait.tasks
    }
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = {
        latch: f"the thread {names.get(ident, ident)!r}"
        for ident, (latch, _) in sleeping().items()
        if isinstance(latch, Waiter) and latch not in waits
    }
    for scheduler in schedulers:
        for wait in waits_of(scheduler):
            if isinstance(wait.latch, Waiter) and not wait.tasks:
                threads[wait.latch] = "a callback or an initializer"
    awaited = [waiter for waiter, wait in waits.items() if wait.tasks[0]._listeners]
    victims = [*threads] or awaited or [*waits]

    def line(waiter: Waiter) -> str:
        who = threads.get(waiter) or repr(waits[waiter].tasks[-1]._label())
        return f"\n  {who} waits {waiter.describe()}"

    everyone = [*{**dict.fromkeys(victims), **threads, **waits}]
    text = "every task and thread is waiting, so none can go on:"
    text += "".join(map(line, everyone[:_MAX_NAMES]))
    if len(everyone) > _MAX_NAMES:
        text += f"\n  and {len(everyone) - _MAX_NAMES:,} more"
    ending = Ending(partial(_shared_error, text, [True] * _MAX_LOGGED))
    # All are decided before any wakes, or one's clean-up could pass for another's end of data.
    for waiter in victims:
        waiter.outcomes.append(ending)
    for waiter in victims:
        waiter.decide(ending)
    return bool(victims)


def _shared_error(text: str, logs_left: list[bool]) -> DeadlockError:
    """Each wait needs an error of its own, since raising one changes its traceback."""
    error = DeadlockError(text)
    error._logs_left = logs_left
    return error
