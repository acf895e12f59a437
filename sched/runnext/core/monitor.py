"""The thread that steps in when work is queued and nobody may come for it. It is Go's `sysmon`.

It sleeps until it is *armed*, and then checks every few milliseconds while there is work. It does
whatever would be too costly for each task to do:

- It wakes another worker when a task has outrun its estimate.
- It adds an extra worker when the running tasks use next to no CPU. If `max_workers` was left
  unset, it does so quickly, since they are probably doing I/O. Otherwise it does so only if a task
  is suspended, which may hold a lock that the running ones want. Under a bound that the user
  set, the extra worker is restricted in which tasks it may start (see `worker.py`).
- It searches for deadlock, for waits that lead back from another executor, and for stalls.
- It lets the admission policies and the BLAS policy review their decisions.

Programs would hang without it, so it logs each kind of error once and goes on.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from runnext.core.cross_waits import leads_back
from runnext.core.deadlock import break_deadlocks
from runnext.core.stall_report import log_aside
from runnext.core.worker import DemandWorker, ExtraWorker, RestrictedWorker, Worker
from runnext_devices.sync.interrupts import pop_into
from runnext_devices.sync.platform import Thread
from runnext_devices.sync.waiting import Parker

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_MIN_DELAY = 0.001
_MAX_DELAY = 0.010
_LINGER_TICKS = 8  # before it sleeps; arming it again costs the producer a system call

STILL_CORES = 0.25  # a process that uses less is waiting for something
_SATURATED_CORES = 0.9
_IO_STALL = 0.002
_RESUME_STALL = 0.050
_TILE_STALL = 0.050
_LOCK_STALL = 1.0  # times one more than the number of extra workers: sleeping tasks look the same
_RECALL_WINDOW = 0.050


class Monitor:
    """Before it sleeps it clears `armed` and looks for work again, so that no `arm` is lost."""

    __slots__ = (
        "_cpu",
        "_failures",
        "_next_search",
        "_ticks",
        "_window",
        "armed",
        "parker",
        "pool",
        "running",
        "scheduler",
        "thread",
        "waits_changed",
    )

    def __init__(self, scheduler: "Scheduler") -> None:
        self.scheduler = scheduler
        self.pool = scheduler.pool
        self.parker = Parker(scheduler.platform)
        self.armed = False  # whoever raises it then unparks; the monitor lowers it
        self.waits_changed = False  # likewise
        self.running = False  # guarded by the pool's lock, as is `thread`
        self.thread: Thread | None = None
        # The rest belongs to the monitor's thread.
        self._ticks: dict[Worker, int] = {}
        self._cpu = 0.0
        self._failures: set[tuple[str, type]] = set()  # that it has logged
        self._next_search: dict[str, float] = {}
        self._window = (0.0, 0.0, 0)  # wall time, CPU time and ticks when it began

    def arm(self) -> None:
        if not self.armed:
            self.start()

    def start(self) -> None:
        start_cell = [True]  # after Ctrl-C the thread may or may not exist, and this settles which
        starts_it = False
        try:
            self.armed = True
            self.parker.unpark()
            with self.pool.lock:
                if not self.running:
                    starts_it = self.running = True
                    name = f"{self.scheduler.settings.thread_name_prefix}_monitor"
                    body = partial(self._main, start_cell)
                    self.thread = self.scheduler.platform.start_thread(body, name, daemon=True)
        except BaseException as error:
            if starts_it and pop_into([], start_cell):
                self.running = False
            self.armed = False  # so the next producer tries again
            self.parker.unpark()
            if not isinstance(error, RuntimeError):  # which means no thread is to be had
                raise

    def check_waits(self) -> None:
        self.waits_changed = True
        self.arm()

    def _main(self, start_cell: list[bool]) -> None:
        if not pop_into([], start_cell):
            return
        while not self._attempt(self._serve):
            self.armed = True
            self.parker.park(_MAX_DELAY)

    def _attempt(self, duty: Callable[[], bool | None]) -> bool:
        """An error must cost neither the other duties nor later visits, or programs would hang."""
        try:
            return bool(duty())
        except Exception as error:
            if (failure := (duty.__name__, type(error))) not in self._failures:
                self._failures.add(failure)
                text = "".join(traceback.format_exception(error)).rstrip()
                log_aside(lambda: f"internal error in runnext's monitor, which goes on:\n{text}")
            return False

    def _serve(self) -> bool:
        """Returns True when the scheduler has no more use for it."""
        pool, stalls = self.pool, self.scheduler.stalls
        while True:
            self._loop()
            self.armed = False
            if self._is_needed():
                self.armed = True
                continue
            if stalls.is_needed():
                self.parker.park(stalls.period())
                self._attempt(stalls.review)
                continue
            with pool.lock:
                if pool.retiring and not pool.runners and not self.armed:
                    self.running = False
                    return True
            self.parker.park()

    def _is_needed(self) -> bool:
        if self.scheduler.is_holding():
            return True
        blas = self.scheduler.blas
        return self.waits_changed or self.pool.has_work() or bool(blas and blas.needs_review())

    def _loop(self) -> None:
        clock, delay, quiet_ticks = self.scheduler.clock, _MIN_DELAY, 0
        due = (visited := clock()) + delay
        self._restart_window()
        self._find_stuck_worker()
        while self.armed and quiet_ticks < _LINGER_TICKS:
            if self._is_needed():
                quiet_ticks = 0
            elif self.pool.retiring and not self.pool.runners:
                return
            else:
                quiet_ticks += 1
            if self.parker.park(due - clock()):
                self._release_kept_workers()
                if clock() < due:
                    continue
            before, visited = visited, clock()
            self.scheduler.counters.sample_queues(visited - before)
            delay = _MIN_DELAY if self._tick() else min(2 * delay, _MAX_DELAY)
            due = clock() + delay

    def _tick(self) -> bool:
        """Returns True if it had to step in."""
        self._attempt(self.scheduler.stalls.review)
        reviews = [self._attempt(policy.review) for policy in self.scheduler.policies]
        return self._attempt(self._review_workers) or any(reviews)

    def _review_workers(self) -> bool:
        pool = self.pool
        if self.waits_changed:
            self._search(self._break_deadlocks)
        stuck = self._find_stuck_worker()
        if self.scheduler.blas is not None:
            self._attempt(self.scheduler.blas.review)
        if not pool.has_work():
            self._restart_window()
            pool.remove_idle_extras()
            return False
        idle = [*pool.idle]
        if (idle or pool.reserved) and pool.has_only_helpers():
            return self._relieve_helpers()
        if pool.reserved:
            pool.wake()
        if not idle:
            return self._release_kept_workers() or self._review_extras()
        self._restart_window()
        for worker in idle:
            worker.queue.spill()  # left by a suspended task; busy workers never steal
        if stuck or not self.scheduler.has_gil or len(idle) >= len(pool.workers):
            return pool.wake()
        return False

    def _find_stuck_worker(self) -> bool:
        """Whether some worker has been on one task since the last visit."""
        idle, before = frozenset([*self.pool.idle]), self._ticks
        self._ticks = {worker: worker.ticks for worker in self.pool.workers if worker not in idle}
        return any(before.get(worker) == ticks for worker, ticks in self._ticks.items())

    def _search(self, search: Callable[[], bool]) -> bool:
        """Run a search whose time grows with the work, but for at most 5% of the time."""
        clock, name = self.scheduler.clock, search.__name__
        if (started := clock()) < self._next_search.get(name, 0.0):
            return False
        has_found = self._attempt(search)
        self._next_search[name] = started + 20 * (clock() - started)
        return has_found

    def _break_deadlocks(self) -> bool:
        self.waits_changed, has_cycle = False, True  # a search that fails is repeated too
        try:
            has_cycle = break_deadlocks([*self.scheduler.waits])
        finally:
            if has_cycle:
                self.waits_changed = True
        return has_cycle

    def _release_kept_workers(self) -> bool:
        """Free workers that wait for another executor, if that wait needs tasks of this one."""
        pool = self.pool
        is_short = pool.keeping and not pool.idle and pool.has_work()
        return bool(is_short) and self._search(self._find_waits_leading_back)

    def _find_waits_leading_back(self) -> bool:
        has_found = False
        for wait, runner in {**self.pool.keeping}.items():
            if (needed := leads_back(wait, self.scheduler)) is not None:
                wait.leads_back, has_found = needed, True
                runner.resume_parker.unpark()
        return has_found

    def _has_internal_task(self) -> bool:
        return self.scheduler.picker.internal_cell() is not None

    def _relieve_helpers(self) -> bool:
        """A worker is idle, but its thread is inside a tile, which could last for any time."""
        if self.scheduler.clock() - self._window[0] < _TILE_STALL:
            return False
        self._restart_window()
        return self.pool.start_runner(even_if_enough=True)

    def _review_extras(self) -> bool:
        """Work is queued and every worker is taken. Add an extra one if they only sleep."""
        pool, settings = self.pool, self.scheduler.settings
        began, cpu_before, ticks_before = self._window
        now, cpu, ticks = self._readings()
        elapsed = now - began
        if elapsed < _IO_STALL:
            return False
        cores = (cpu - cpu_before) / elapsed
        if cores >= STILL_CORES:
            if elapsed >= _RECALL_WINDOW or not pool.extras:
                if cores >= _SATURATED_CORES:
                    self._recall_one()
                self._restart_window()
            return False
        if len(pool.workers) + len(pool.extras) < settings.io_workers:
            extra: ExtraWorker | None = ExtraWorker(pool.global_queue, single_use=False)
        elif not pool.suspended or ticks != ticks_before:
            self._restart_window()
            return False
        else:
            extra = self._extra_for_stall(elapsed)
        if extra is not None:
            pool.add_extra(extra)
            self._restart_window()
        return extra is not None

    def _extra_for_stall(self, seconds: float) -> ExtraWorker | None:
        """A suspended task may hold a lock that the running ones want."""
        pool, is_bounded = self.pool, self.scheduler.settings.is_bounded
        if seconds < _RESUME_STALL:
            return None
        if pool.resuming or (is_bounded and self._search(self._has_internal_task)):
            return RestrictedWorker(pool.global_queue)
        if seconds < _LOCK_STALL * (1 + len(pool.extras)):
            return None
        if (demand := pool.take_starved()) is not None:
            (extra := DemandWorker(pool.global_queue)).demand = demand
            return extra
        return None if is_bounded else ExtraWorker(pool.global_queue)

    def _recall_one(self) -> None:
        for extra in self.pool.extras.copy():
            if isinstance(extra, ExtraWorker) and not extra.recalled and not extra.single_use:
                extra.recalled = True
                return

    def _readings(self) -> tuple[float, float, int]:
        ticks = sum(worker.ticks for worker in self.pool.workers)
        return self.scheduler.clock(), self._cpu_seconds(), ticks

    def _cpu_seconds(self) -> float:
        """The CPU time of our threads. macOS and Windows give only that of the whole process."""
        platform = self.scheduler.platform
        if not platform.has_thread_clocks:
            return platform.cpu_clock()
        for runner in self.pool.active_runners():
            self._cpu += runner.cpu_since_asked()
        return self._cpu

    def _restart_window(self) -> None:
        self._window = self._readings()
