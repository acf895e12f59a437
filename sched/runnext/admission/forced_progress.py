"""When a task starts over `memory_limit`: once waiting for room looks hopeless."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any

from runnext.core.lowlevel import STILL_CORES, Task, line_at
from runnext_devices.sync.callbacks import logger

if TYPE_CHECKING:
    from runnext.admission.memory_limit import MemoryLimit

# How long held tasks wait before one starts over the limit:
_GRACE, _LONGEST_GRACE = 0.05, 3.2  # if nothing runs; the user may be about to drop a result
_GRACES_WITHOUT_GIL = 12  # a dropped object is then freed only when its maker next runs
_SLEEPING_STALL = 1.0  # if a task sleeps, perhaps until a held one has run
_BUSY_STALL = 30.0  # if one computes, which could be a loop that polls
_MOST_STALLS = 5  # times as long, after releases that only added to the memory
_LENDING_STALLS = 10  # times as long again, if no worker is idle

_LEAST_HEADROOM = 16 << 20  # bytes that roots may add, one at a time, between two graces


class ForcedProgress:
    """Used on the monitor's thread only."""

    def __init__(self, limit: "MemoryLimit") -> None:
        self._limit = limit
        self._scheduler = scheduler = limit.scheduler
        self._has_warned = False
        self._grace = self._least_grace = _GRACE * (1 if scheduler.has_gil else _GRACES_WITHOUT_GIL)
        self._rest = (0.0, -1, 0)  # when the tasks run and the live bytes last changed, and those
        self._stall = (0.0, 0.0, -1, 0)  # time, CPU time, starts and live bytes when it began
        # The last task started to end a stall, and the starts and live bytes if it did no harm.
        self._forced: weakref.ref[Task[Any]] | None = None
        self._harmless = (0, 0)
        self._failed_releases = 0  # in a row

    def note_room(self) -> None:
        self._forced, self._failed_releases = None, 0

    def review(self) -> bool:
        """Returns True if it has started one."""
        limit, meter = self._limit, self._limit.meter
        live_bytes = meter.live_bytes()
        if self._has_rested_enough(live_bytes):
            limit.headroom = live_bytes + max(meter.limit // 4, _LEAST_HEADROOM)
            self._forced = None
            self._force(live_bytes)
        elif self._has_stalled_enough(live_bytes):
            self._harmless = limit.starts + 1, live_bytes
            task = self._force(live_bytes)
            self._forced = None if task is None else weakref.ref(task)
        else:
            return False
        return True

    def _has_rested_enough(self, live_bytes: int) -> bool:
        """Nothing can run, so only the user's own threads can free memory."""
        limit, now = self._limit, self._scheduler.clock()
        since, ran_before, bytes_before = self._rest
        ran = self._scheduler.load.tasks_run() + limit.starts
        if (ran, live_bytes) != (ran_before, bytes_before):
            if limit.headroom and ran == ran_before and live_bytes < bytes_before:
                self._grace = min(4 * self._grace, _LONGEST_GRACE)  # they do, but slowly
            self._rest = now, ran, live_bytes
            return False
        if (
            now - since < self._grace
            or limit.has_permit_out()
            or not self._scheduler.load.is_at_rest()
        ):
            return False
        self._grace = max(self._grace / 2, self._least_grace)
        return True

    def _has_stalled_enough(self, live_bytes: int) -> bool:
        """Tasks run but free nothing. A slow one looks the same as one that needs a held one."""
        limit = self._limit
        now, cpu = self._scheduler.clock(), self._scheduler.platform.cpu_clock()
        since, cpu_before, starts, bytes_before = self._stall
        if limit.starts != starts or live_bytes < bytes_before:
            self._stall = now, cpu, limit.starts, live_bytes
            return False
        if self._scheduler.load.is_at_rest():
            return False
        has_ended = self._forced is not None and getattr(self._forced(), "_done", True)
        if has_ended and (starts, live_bytes) == self._harmless:
            self._failed_releases = 0
            return True
        is_still = cpu - cpu_before < STILL_CORES * (now - since)
        patience = (_SLEEPING_STALL if is_still else _BUSY_STALL) * (1 + self._failed_releases)
        if now - since < patience * (1 if self._scheduler.load.idle_workers() else _LENDING_STALLS):
            return False
        self._failed_releases = min(self._failed_releases + 1, _MOST_STALLS - 1)
        return True

    def _force(self, live_bytes: int) -> Task[Any] | None:
        limit = self._limit
        waiting = limit.held()[:1] if not self._has_warned else []
        if waiting and live_bytes >= self._limit.meter.limit:
            self._warn(waiting[0], live_bytes)
        with self._scheduler.transition_lock:
            starts = limit.starts
            task = limit.requeue_first(needs_no_room=True)
        self._stall = (
            self._scheduler.clock(),
            self._scheduler.platform.cpu_clock(),
            starts,
            live_bytes,
        )
        return task

    def _warn(self, task: Task[Any], live_bytes: int) -> None:
        self._has_warned = True
        text = (
            f"live results take {live_bytes:,} bytes, memory_limit is "
            f"{self._limit.meter.limit:,}, and no task frees any, so tasks start one at a time. "
            "Drop futures and results once used, and give map a buffersize"
        )
        code, offset = task._code, task._offset
        line = line_at(code, offset)
        context = task._own_context().copy()  # where a Python may keep the user's filters
        try:
            context.run(warnings.warn_explicit, text, RuntimeWarning, code.co_filename, line or 0)
        except Exception:  # a filter made it an error, which nobody here could catch
            logger.warning("%s", text)
