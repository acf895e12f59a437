"""Makes `concurrent.futures.wait` and `as_completed` work on futures that have no lock.

Those functions acquire each future's `_condition`, read `_state` more than once,
append a waiter to `_waiters` and release. They need the state to stand still
meanwhile. Here "acquiring" freezes the state for the calling thread alone, and
a waiter hears of whatever happened since. No worker can be held up, even if
Ctrl-C skips the release.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from runnext.core.current import current
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.demand import Demand
    from runnext.core.future import Future


class _Frozen(threading.local):
    def __init__(self) -> None:
        self.pending: set[int] = set()  # ids of the futures that were not done when acquired


_frozen = _Frozen()


def state(future: "Future[Any]") -> str:
    if not future._done or id(future) in _frozen.pending:
        return "PENDING" if future._cell else "RUNNING"
    return "CANCELLED_AND_NOTIFIED" if future.cancelled() else "FINISHED"


class Condition:
    __slots__ = ("_future",)

    def __init__(self, future: "Future[Any]") -> None:
        self._future = future

    def acquire(self) -> None:
        if self._future._done:
            self.release()  # a mark that Ctrl-C left behind
        else:
            _frozen.pending.add(id(self._future))

    def release(self) -> None:
        _frozen.pending.discard(id(self._future))

    # `with` only ever guards the removal of a waiter, which is atomic here.
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


class Waiters:
    __slots__ = ("_future",)

    def __init__(self, future: "Future[Any]") -> None:
        self._future = future

    def append(self, waiter: Any) -> None:
        future = self._future
        if id(future) not in _frozen.pending:
            return
        latch = waiter.event
        if type(latch) is not WaiterLatch:
            latch = waiter.event = WaiterLatch(future, waiter)
            waiter.lock = latch.platform.reentrant_lock()  # workers take it, as does `as_completed`
            # Only the caller's frame tells whether other kinds of future share this wait.
            everyone = sys._getframe(1).f_locals.get("fs", [None])
            latch.sees_all = all(hasattr(other, "_listeners") for other in everyone)
        latch.futures[future] = None
        if not future._listen(latch):
            latch._on_done(future)

    def remove(self, waiter: Any) -> None:
        if not self._future._done:
            self._future._unlisten(waiter.event)


class WaiterLatch(Latch):
    """Replaces a standard waiter's `threading.Event`, so that its wait frees the worker."""

    __slots__ = ("_demand", "futures", "needs_all", "on_progress", "sees_all", "tracer", "waiter")

    def __init__(self, first: "Future[Any]", waiter: Any) -> None:
        super().__init__(first._platform())
        self.tracer = first._tracer()
        self.waiter = weakref.ref(waiter)  # it refers to us
        self.futures: dict[Future[Any], None] = {}  # those not yet reported
        self.needs_all = not getattr(waiter, "stop_on_exception", True)
        self.sees_all = False
        self._demand: Demand | None = None  # kept from one wait of `as_completed` to the next
        self.on_progress: Callable[[], None] | None = None

    def _on_done(self, future: "Future[Any]") -> None:
        waiter = self.waiter()
        if waiter is None or future not in self.futures:
            return
        if future._exception is None:
            waiter.add_result(future)
        elif future.cancelled():
            waiter.add_cancelled(future)
        else:
            waiter.add_exception(future)
        del self.futures[future]
        if self.on_progress is not None:
            self.on_progress()

    def clear(self) -> None:
        self.is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        runner = current.runner
        if runner is None and self.tracer is not None:
            self.tracer.wait(self.futures, self.block, timeout)
        elif runner is None:
            self.block(timeout)
        elif self.needs_all:
            if timeout is None:
                list(map(runner.run_inline, [*self.futures]))
            runner.suspender.suspend(self, timeout, self.futures, self)
        else:
            # A wait for any of several turns into a deadlock when the last free one finishes.
            self.on_progress = runner.scheduler.monitor.check_waits if self.sees_all else None
            runner.suspender.suspend(
                self, timeout, self.futures, self, needs_all=False, sees_all=self.sees_all
            )
        return self.is_set
