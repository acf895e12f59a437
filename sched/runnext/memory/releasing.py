"""When a held task starts: once there is room, or once waiting for room looks hopeless."""

import warnings
import weakref
from contextvars import Context
from typing import TYPE_CHECKING, Any

from runnext.core.failure import line_at
from runnext.core.monitor import STILL_CORES, Monitor
from runnext.core.task import Task
from runnext_devices.callbacks import logger

if TYPE_CHECKING:
    from runnext.memory.limit import LimitedScheduler

# How long held tasks wait before one starts over the limit:
_GRACE, _LONGEST_GRACE = 0.05, 3.2  # if nothing runs; the user may be about to drop a result
_GRACES_WITHOUT_GIL = 12  # a dropped object is then freed only when its maker next runs
_SLEEPING_STALL = 1.0  # if a task sleeps, perhaps until a held one has run
_BUSY_STALL = 30.0  # if one computes, which could be a loop that polls
_MOST_STALLS = 5  # times as long, after releases that only added to the memory
_LENDING_STALLS = 10  # times as long again, if it takes a worker beyond `max_workers`

_LEAST_OVERDRAFT = 16 << 20  # bytes that roots may add, one at a time, between two graces


class ReleasingMonitor(Monitor):
    """Stays awake while tasks are held, since memory may be freed by any thread."""

    scheduler: "LimitedScheduler"

    def __init__(self, scheduler: "LimitedScheduler") -> None:
        super().__init__(scheduler)
        self._has_warned = False
        self._grace = self._least_grace = _GRACE * (1 if scheduler.has_gil else _GRACES_WITHOUT_GIL)
        self._rest = (0.0, -1, 0)  # when the tasks run and the live bytes last changed, and those
        self._stall = (0.0, 0.0, -1, 0)  # time, CPU time, starts and live bytes when it began
        # The last task started to end a stall, and the starts and live bytes if it did no harm.
        self._forced: weakref.ref[Task[Any]] | None = None
        self._harmless = (0, 0)
        self._vain_forces = 0  # in a row

    def _is_needed(self) -> bool:
        return self.scheduler.finder.is_holding or super()._is_needed()

    def _visit(self) -> bool:
        has_released = self.scheduler.finder.is_holding and self._review_held()
        return super()._visit() or has_released

    def _review_held(self) -> bool:
        finder, meter = self.scheduler.finder, self.scheduler.meter
        with self.scheduler.transition_lock:
            if finder.first_held() is None and not finder.has_pass_out():
                return False
            if meter.has_room() and not finder.has_pass_out():
                self._forced, self._vain_forces = None, 0
                finder.requeue_first(needs_no_room=False)
                return True
        live_bytes = meter.live_bytes()
        if self._has_rested_enough(live_bytes):
            finder.overdraft = live_bytes + max(meter.limit // 4, _LEAST_OVERDRAFT)
            self._forced = None
            self._force(live_bytes)
        elif self._has_stalled_enough(live_bytes):
            self._harmless = finder.starts + 1, live_bytes
            task = self._force(live_bytes)
            self._forced = None if task is None else weakref.ref(task)
        else:
            return False
        return True

    def _has_rested_enough(self, live_bytes: int) -> bool:
        """Nothing can run, so only the user's own threads can free memory."""
        finder, now = self.scheduler.finder, self.scheduler.clock()
        since, ran_before, bytes_before = self._rest
        ran = sum(worker.tasks_run for worker in self.pool.workers) + finder.starts
        if (ran, live_bytes) != (ran_before, bytes_before):
            if finder.overdraft and ran == ran_before and live_bytes < bytes_before:
                self._grace = min(4 * self._grace, _LONGEST_GRACE)  # they do, but slowly
            self._rest = now, ran, live_bytes
            return False
        if now - since < self._grace or finder.has_pass_out() or not finder.is_at_rest():
            return False
        self._grace = max(self._grace / 2, self._least_grace)
        return True

    def _has_stalled_enough(self, live_bytes: int) -> bool:
        """Tasks run but free nothing. A slow one looks the same as one that needs a held one."""
        finder = self.scheduler.finder
        now, cpu, _ = self._readings()
        since, cpu_before, starts, bytes_before = self._stall
        if finder.starts != starts or live_bytes < bytes_before:
            self._stall = now, cpu, finder.starts, live_bytes
            return False
        if finder.is_at_rest():
            return False
        has_ended = self._forced is not None and getattr(self._forced(), "_done", True)
        if has_ended and (starts, live_bytes) == self._harmless:
            self._vain_forces = 0
            return True
        is_still = cpu - cpu_before < STILL_CORES * (now - since)
        patience = (_SLEEPING_STALL if is_still else _BUSY_STALL) * (1 + self._vain_forces)
        if now - since < patience * (1 if self.pool.idle else _LENDING_STALLS):
            return False
        self._vain_forces = min(self._vain_forces + 1, _MOST_STALLS - 1)
        return True

    def _force(self, live_bytes: int) -> Task[Any] | None:
        finder = self.scheduler.finder
        waiting = finder.held()[:1] if not self._has_warned else []
        if waiting and live_bytes >= self.scheduler.meter.limit:
            self._warn(waiting[0], live_bytes)
        with self.scheduler.transition_lock:
            task = finder.requeue_first(needs_no_room=True)
            needs_loan = not self.pool.idle
        self._stall = (*self._readings()[:2], finder.starts, live_bytes)
        if needs_loan:
            self.pool.lend(single_use=True)
        return task

    def _warn(self, task: Task[Any], live_bytes: int) -> None:
        self._has_warned = True
        text = (
            f"live results take {live_bytes:,} bytes, memory_limit is "
            f"{self.scheduler.meter.limit:,}, and no task frees any, so tasks start one at a time. "
            "Drop futures and results once used, and give map a buffersize"
        )
        code = task._code
        line = line_at(code, task._offset)
        context = (task._context or Context()).copy()  # where a Python may keep the user's filters
        try:
            context.run(warnings.warn_explicit, text, RuntimeWarning, code.co_filename, line or 0)
        except Exception:  # a filter made it an error, which nobody here could catch
            logger.warning("%s", text)
