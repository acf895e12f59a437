"""A scheduler with a `memory_limit`. One without pays nothing for it."""

import warnings
from typing import Any

from runnext.core.current import current
from runnext.core.monitor import Monitor
from runnext.core.scheduler import Scheduler
from runnext.core.settings import Settings
from runnext.core.task import Task
from runnext.memory.holding import HoldingFinder
from runnext.memory.meter import Meter
from runnext_devices.callbacks import logger

# How long held tasks wait with no sign of life before one starts over the limit:
_GRACE = 0.05  # if nothing runs; the user's thread may be about to drop a result
_SLEEPING_STALL = 1.0  # if a task sleeps, perhaps until a held one has run
_BUSY_STALL = 30.0  # if one computes, which could be a loop that polls
_STILL_CORES = 0.25


class LimitedScheduler(Scheduler):
    finder: HoldingFinder

    def __init__(self, settings: Settings, limit: int) -> None:
        self._limit = limit
        super().__init__(settings)

    def _begin(self) -> None:
        super()._begin()
        self.meter = Meter(self._limit, self.platform)
        self.finder = HoldingFinder(self)
        self.monitor = _ReleasingMonitor(self)

    def submit(self, task: Task[Any], even_if_closed: bool = False) -> None:
        if hasattr(task, "_code"):
            task._listen(self.meter)
            if (runner := current.runner) is not None and runner.task is not None:
                vars(task)["_is_child"] = True
            for source in task._inputs:  # a lost update only delays the verdict
                vars(source)["_reader_count"] = vars(source).get("_reader_count", 0) + 1
        super().submit(task, even_if_closed)

    def unstarted(self) -> list[Task[Any]]:
        return [*self.finder.held(), *super().unstarted(), *self.finder.held()]


class _ReleasingMonitor(Monitor):
    """Stays awake while tasks are held, since memory may be freed by any thread."""

    scheduler: LimitedScheduler

    def __init__(self, scheduler: LimitedScheduler) -> None:
        super().__init__(scheduler)
        self._has_warned = False
        self._sign_of_life = (0, 0)  # the workers' ticks and the live bytes, when last seen
        self._quiet_since = (0.0, 0.0)  # wall time and CPU time
        self._bytes_at_release = 0  # when it last started one over the limit
        self._costly_releases = 0  # in a row, each of which added to the live bytes

    def _is_needed(self) -> bool:
        return self.scheduler.finder.is_holding or super()._is_needed()

    def _visit(self) -> bool:
        has_released = self.scheduler.finder.is_holding and self._review_held()
        return super()._visit() or has_released

    def _review_held(self) -> bool:
        scheduler, finder = self.scheduler, self.scheduler.finder
        with scheduler.transition_lock:
            first = finder.first_held()
            if first is None or finder.has_pass_out():
                return False
            if scheduler.meter.has_room():
                self._bytes_at_release = self._costly_releases = 0
                finder.requeue_first(needs_no_room=False)
                return True
        if not self._has_waited_enough():
            return False
        self._warn_once(first)
        with scheduler.transition_lock:
            finder.is_overdrawn = True
            finder.requeue_first(needs_no_room=True)
        return True

    def _has_waited_enough(self) -> bool:
        pool, live_bytes = self.pool, self.scheduler.meter.live_bytes()
        now, cpu, ticks = self._readings()
        if self._sign_of_life != (ticks, live_bytes) or not pool.idle or pool.has_work():
            self._sign_of_life, self._quiet_since = (ticks, live_bytes), (now, cpu)
            return False
        quiet = now - self._quiet_since[0]
        has_grown = live_bytes > self._bytes_at_release
        is_anyone_running = len(pool.idle) < len(pool.workers) + len(pool.loans)
        if not is_anyone_running and len(pool.suspended) <= len(self.scheduler.waits):
            patience = 0.0 if self.scheduler.finder.is_overdrawn else _GRACE
        elif has_grown:  # a slow task looks the same as a stuck one, so ever more slowly
            is_still = cpu - self._quiet_since[1] < _STILL_CORES * quiet
            patience = (_SLEEPING_STALL if is_still else _BUSY_STALL) * (1 + self._costly_releases)
        else:
            patience = _GRACE
        if quiet < patience:
            return False
        self._costly_releases = self._costly_releases + 1 if has_grown and patience > _GRACE else 0
        self._bytes_at_release = live_bytes
        return True

    def _warn_once(self, task: Task[Any]) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        meter, code = self.scheduler.meter, task._code
        text = (
            f"live results take {meter.live_bytes():,} bytes, memory_limit is {meter.limit:,}, and "
            "no task frees any, so tasks start one at a time. Drop futures and results once used"
        )
        line = next((line for _, end, line in code.co_lines() if task._offset < end), None)
        try:
            warnings.warn_explicit(text, RuntimeWarning, code.co_filename, line or 0)
        except Exception:  # a filter made it an error, which nobody here could catch
            logger.warning("%s", text)
