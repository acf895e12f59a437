"""The thread that looks in when work is queued and nobody may be coming for it."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from runnext.core.cross_waits import leads_back
from runnext.core.deadlock import break_deadlocks
from runnext.core.stall_report import log_aside
from runnext.core.worker import DemandLoan, Loan, RestrictedLoan, Worker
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
_LOCK_STALL = 1.0  # times one more than the loans that are out: sleeping tasks look the same
_RECALL_WINDOW = 0.050


class Monitor:
    """Arming follows the pool's argument: it lowers `armed`, looks again, and then sleeps."""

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
        unborn = [True]  # after Ctrl-C the thread may or may not exist, and this settles which
        starts_it = False
        try:
            self.armed = True
            self.parker.unpark()
            with self.pool.lock:
                if not self.running:
                    starts_it = self.running = True
                    name = f"{self.scheduler.settings.thread_name_prefix}_monitor"
                    body = partial(self._main, unborn)
                    self.thread = self.scheduler.platform.start_thread(body, name, daemon=True)
        except BaseException as error:
            if starts_it and pop_into([], unborn):
                self.running = False
            self.armed = False  # so the next producer tries again
            self.parker.unpark()
            if not isinstance(error, RuntimeError):  # which means no thread is to be had
                raise

    def check_waits(self) -> None:
        self.waits_changed = True
        self.arm()

    def _main(self, unborn: list[bool]) -> None:
        if not pop_into([], unborn):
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
            pool.withdraw_idle_loans()
            return False
        idle = [*pool.idle]
        if (idle or pool.reserved) and pool.has_only_helpers():
            return self._relieve_helpers()
        if pool.reserved:
            pool.wake()
        if not idle:
            return self._release_kept_workers() or self._review_loans()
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
        """For one whose time grows with the work. It gets 5% of a core at most."""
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
        return self.scheduler.finder.internal_ticket() is not None

    def _relieve_helpers(self) -> bool:
        """A worker is idle, but its thread is inside a tile, which could last for any time."""
        if self.scheduler.clock() - self._window[0] < _TILE_STALL:
            return False
        self._restart_window()
        return self.pool.start_runner(even_if_enough=True)

    def _review_loans(self) -> bool:
        """Work is queued and every worker is taken: lend one if they only sleep."""
        pool, settings = self.pool, self.scheduler.settings
        began, cpu_before, ticks_before = self._window
        now, cpu, ticks = self._readings()
        elapsed = now - began
        if elapsed < _IO_STALL:
            return False
        cores = (cpu - cpu_before) / elapsed
        if cores >= STILL_CORES:
            if elapsed >= _RECALL_WINDOW or not pool.loans:
                if cores >= _SATURATED_CORES:
                    self._recall_one()
                self._restart_window()
            return False
        if len(pool.workers) + len(pool.loans) < settings.io_workers:
            loan: Loan | None = Loan(pool.global_queue, single_use=False)
        elif not pool.suspended or ticks != ticks_before:
            self._restart_window()
            return False
        else:
            loan = self._loan_for_stall(elapsed)
        if loan is not None:
            pool.lend(loan)
            self._restart_window()
        return loan is not None

    def _loan_for_stall(self, seconds: float) -> Loan | None:
        """A suspended task may hold a lock that the running ones want."""
        pool, is_bounded = self.pool, self.scheduler.settings.is_bounded
        if seconds < _RESUME_STALL:
            return None
        if pool.resuming or (is_bounded and self._search(self._has_internal_task)):
            return RestrictedLoan(pool.global_queue)
        if seconds < _LOCK_STALL * (1 + len(pool.loans)):
            return None
        if (demand := pool.take_starved()) is not None:
            (loan := DemandLoan(pool.global_queue)).demand = demand
            return loan
        return None if is_bounded else Loan(pool.global_queue)

    def _recall_one(self) -> None:
        for loan in self.pool.loans.copy():
            if isinstance(loan, Loan) and not loan.recalled and not loan.single_use:
                loan.recalled = True
                return

    def _readings(self) -> tuple[float, float, int]:
        ticks = sum(worker.ticks for worker in self.pool.workers)
        return self.scheduler.clock(), self._cpu_seconds(), ticks

    def _cpu_seconds(self) -> float:
        """Of our own threads where the system tells, as the host's work says nothing of them."""
        platform = self.scheduler.platform
        if not platform.has_thread_clocks:
            return platform.cpu_clock()
        for runner in self.pool.active_runners():
            self._cpu += runner.cpu_since_asked()
        return self._cpu

    def _restart_window(self) -> None:
        self._window = self._readings()
