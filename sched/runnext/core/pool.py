"""Parking, waking, and matching threads with workers.

Why no wake-up is lost
----------------------
A producer (1) puts a cell in a queue, then (2) looks for an idle worker and
unparks the last parked runner, or starts one. A runner that found nothing
(a) joins `parked`, (b) puts its worker in `idle`, (c) looks at every queue again,
and only then sleeps. If (c) missed the cell, then (b) came before (1), so (2)
sees the idle worker and the runner. Moving cells between queues counts as (1).

The producer takes nothing: the woken runner takes a worker and leaves `parked`
by itself, and searches after that. So an unpark on a runner that is just waking is
not wasted, many producers cause one wake-up, and a wake-up that Ctrl-C cut short
can simply be repeated. A runner about to run a costly task wakes the next if
work remains, which brings up the other workers. Nobody spins.

A producer may skip the unpark if its task is cheap and some worker is awake, since
that worker will pass through (c). Its current task may never end, though, so
whoever skips the unpark arms the monitor, which stays awake while anything is queued.

A waiter that has work for its own worker puts that in `reserved`, and then does (2). A runner
takes such a worker before an idle one, and looks for one at (c) too.

A producer that finds nobody parked starts a thread only if there are fewer
unsuspended threads than workers. Otherwise one of those holds no worker, and is on
its way to (c), or is leaving and looks at the queues after it has left `runners`.

A parked runner may be helping with a native job, and hears no unpark while it is inside
a tile. Then the producer unparks another too, and if there is none, arms the monitor.
"""

from collections import deque
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING

from runnext.core.demand import Demand
from runnext.core.native import engine_for
from runnext.core.run_queue import ClaimCell
from runnext.core.runner import Runner
from runnext.core.waitable import Wait
from runnext.core.worker import ExtraWorker, Worker
from runnext_devices.sync.platform import Thread

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_SPARE_THREADS = 32  # kept parked after a burst of suspensions
# Without the GIL, an object that another thread drops is freed when its maker next runs.
_NAP_WITHOUT_GIL = 0.5


class Pool:
    __slots__ = (
        "_nap",
        "engine",
        "extras",
        "extras_made",
        "global_queue",
        "idle",
        "keeping",
        "local_queues",
        "lock",
        "parked",
        "peak_threads",
        "reserved",
        "resuming",
        "retiring",
        "runners",
        "scheduler",
        "starved",
        "suspended",
        "tasks_run_by_extras",
        "thread_ids",
        "threads",
        "threads_started",
        "withheld",
        "workers",
    )

    def __init__(self, scheduler: "Scheduler") -> None:
        settings, internals = scheduler.settings, scheduler.settings.internals
        self.scheduler = scheduler
        self.global_queue: deque[ClaimCell] = deque()
        self.workers = [
            Worker(index, internals.queue(internals.queue_capacity, self.global_queue))
            for index in range(settings.workers)
        ]
        self.local_queues = [worker.queue.cells for worker in self.workers]
        self.idle: list[Worker] = self.workers[::-1]  # whoever pops one holds it
        self.engine = engine_for(settings)  # is told whenever a worker leaves or joins `idle`
        self.extras: set[Worker] = set()  # beyond `max_workers`; changed under `lock`
        self.parked: list[Runner] = []  # each runner adds and removes itself
        self.suspended: set[Runner] = set()  # likewise
        self.thread_ids: dict[Runner, int] = {}  # likewise
        self.resuming: deque[ClaimCell] = deque()  # of suspended runners that want a worker again
        self.reserved: list[Worker] = []  # each for its waiter's demand; whoever pops one holds it
        self.keeping: dict[Wait, Runner] = {}  # waits that keep their workers; each adds itself
        self.retiring = False  # threads end when idle; late work starts new ones
        self._nap = None if scheduler.has_gil else _NAP_WITHOUT_GIL

        self.lock = scheduler.platform.reentrant_lock()  # a finalizer may submit under it
        # Guarded by `lock`:
        self.runners: set[Runner] = set()
        self.threads: list[Thread] = []  # may still be alive
        self.threads_started = 0
        self.peak_threads = 0
        self.withheld: list[Worker] = []  # each makes up for a restricted worker until it ends
        self.starved: dict[Demand, None] = {}  # they lost their workers to the bound
        self.extras_made = 0
        self.tasks_run_by_extras = 0

    def has_work(self) -> bool:
        return bool(self.global_queue or self.resuming or self.reserved or any(self.local_queues))

    def notify(self, *, urgent: bool) -> None:
        """Call after queueing work. Unless it is `urgent`, a busy worker is left to find it."""
        idle = len(self.idle)
        if not (idle and (urgent or idle >= len(self.workers)) and self.wake()):
            self.scheduler.monitor.arm()

    def wake(self) -> bool:
        """Get a thread for an idle worker. False means one is needed and none can be started."""
        try:
            runner = self.parked[-1]
        except IndexError:
            return self.start_runner()
        if not runner.notified:
            try:
                runner.notified = True
                runner.parker.unpark()
                if runner.is_helping():
                    self._wake_another(runner)
            except BaseException:  # Ctrl-C; other producers count on this unpark by now
                runner.parker.unpark()
                if runner.is_helping():
                    self._wake_another(runner)
                raise
        return True

    def start_helpers(self, wanted: int) -> None:
        """Start threads for idle workers, so that this many are parked. They find a job in C."""
        missing = len(self.workers) - len(self.runners) + len(self.suspended)
        for _ in range(min(missing, min(wanted, len(self.workers) - 1) - len(self.parked))):
            self.start_runner()

    def has_only_helpers(self) -> bool:
        """Whether runners are parked, but none would hear an unpark."""
        parked = [*self.parked]
        return bool(parked) and all(map(Runner.is_helping, parked))

    def active_runners(self) -> set[Runner]:
        return self.runners - self.suspended

    def abandon(self) -> None:
        """In a forked child. If a task forked, its thread ends when that task returns."""
        for queue in (self.global_queue, self.resuming, *self.local_queues):
            queue.clear()
        self.reserved.clear()
        self.suspended.clear()
        for worker in self.workers:
            worker.next_review = 0  # which ends a stretch of a map's calls
        self.idle = [*self.workers]
        self.retiring = True

    def drop_spent_head(self) -> None:
        """Discard empty cells for which no thread will come."""
        try:
            while not (cell := self.global_queue.popleft()):
                pass
        except IndexError:
            return
        self.global_queue.appendleft(cell)
        self.notify(urgent=False)

    def unpark_all(self) -> None:
        for runner in [*self.parked]:
            runner.parker.unpark()

    def park(self, runner: Runner) -> bool:
        """Put down `runner`'s worker and sleep until it has one again. False: end the thread."""
        parks_for_gil, runner.parks_for_gil = runner.parks_for_gil, False
        while True:
            runner.notified = False
            self.parked.append(runner)
            if runner.worker is not None:
                runner.worker.parks += 1
                self.release(runner)
            work = self.has_work()
            if self.reserved:
                pass
            elif work and parks_for_gil and len(self.idle) < len(self.workers):
                self.scheduler.monitor.arm()
                runner.parker.park()
            elif not (work and self.idle):
                if work:
                    self.scheduler.monitor.arm()
                if self._is_surplus():
                    self.parked.remove(runner)
                    return False
                while not runner.parker.park(self._nap):
                    pass
            parks_for_gil = False
            if self.take_worker(runner):
                return True

    def take_worker(self, runner: Runner) -> bool:
        try:
            runner.worker = self.reserved.pop() if self.reserved else None
        except IndexError:
            pass
        if runner.worker is None and self.has_work():
            runner.worker = self.take_idle()
        self.parked.remove(runner)
        if self.reserved:  # its waiter may have counted on this runner
            self.wake()
        return runner.worker is not None

    def take_idle(self) -> Worker | None:
        try:
            worker = self.idle.pop() if self.idle else None
        except IndexError:
            return None
        if self.engine is not None and type(worker) is Worker:
            self.engine.occupy()
        return worker

    def put_idle(self, worker: Worker) -> None:
        worker.demand = None
        self.idle.append(worker)
        if self.engine is not None and type(worker) is Worker:
            self.engine.vacate()

    def release(self, runner: Runner) -> None:
        worker, runner.worker = runner.worker, None
        if worker is not None:
            self.put_down(worker)

    def put_down(self, worker: Worker) -> None:
        """Make a worker idle, or remove it if it is an extra one."""
        if type(worker) is Worker:
            self.put_idle(worker)
        else:
            self._remove_extra(worker)

    def withhold(self, runner: Runner) -> bool:
        """Set `runner`'s worker aside if it would otherwise start a task beyond the bound."""
        worker = runner.worker
        assert worker is not None
        with self.lock:
            if len(self.withheld) >= len(self.extras):
                return False
            worker.queue.spill()
            self._note_starved(worker)
            self.withheld.append(worker)
            runner.worker = None
        self.scheduler.monitor.arm()
        return True

    def hand_over(self, runner: Runner) -> bool:
        """Give `runner`'s worker straight to a suspended task that is ready to go on."""
        if (successor := self.claim_resuming()) is None:
            return False
        successor.worker, runner.worker = runner.worker, None
        successor.resume_parker.unpark()
        return True

    def claim_resuming(self) -> Runner | None:
        """The caller must give it a worker, and then unpark it."""
        while self.resuming:
            try:
                runner: Runner = self.resuming.popleft().pop()
            except IndexError:
                continue
            return runner
        return None

    def add_extra(self, extra: ExtraWorker) -> None:
        """Add a worker, for any thread to take."""
        self.register_extra(extra)
        (self.idle if extra.demand is None else self.reserved).append(extra)
        self.wake()

    def register_extra(self, extra: ExtraWorker) -> ExtraWorker:
        """Count an extra worker. The caller finds it a thread."""
        with self.lock:
            self.extras.add(extra)
            self.extras_made += 1
        for worker in self.workers if self.scheduler.settings.is_bounded else ():
            worker.next_review = 0  # at which it may be withheld
        return extra

    def take_starved(self) -> Demand | None:
        """The demand of a waiter that lost its worker to `max_workers`, and has a task to run."""
        while True:
            with self.lock:
                demand = self.starved.popitem()[0] if self.starved else None
            if demand is None or demand.has_ready_task():
                return demand

    def remove_idle_extras(self) -> None:
        for extra in self.extras.copy():
            try:
                self.idle.remove(extra)
            except ValueError:  # in use
                continue
            self._remove_extra(extra)

    def leave(self, runner: Runner) -> None:
        """The last act of a runner's thread."""
        with self.lock:
            self.runners.remove(runner)
        if self.has_work():
            self.notify(urgent=True)
        if self.retiring:
            self.scheduler.shutdown.on_thread_exit()

    def start_runner(self, *, even_if_enough: bool = False) -> bool:
        settings = self.scheduler.settings
        with self.lock:
            enough = len(self.workers) + len(self.extras) + len(self.suspended)
            if len(self.runners) >= enough and not even_if_enough:
                return True
            if len(self.runners) >= settings.max_threads:
                return False
            name = f"{settings.thread_name_prefix}_{self.threads_started}"
            self.threads_started += 1
            runner = Runner(self.scheduler)
            try:
                # It begins as parked and notified, so that other producers leave it to this thread.
                self.runners.add(runner)
                self.parked.append(runner)
                body = partial(self._run, runner)
                thread = self.scheduler.platform.start_thread(body, name, daemon=False)
            except BaseException as error:
                # After Ctrl-C the thread may or may not exist; the cell settles which.
                if runner.claim_start():
                    self.runners.discard(runner)
                    if runner in self.parked:
                        self.parked.remove(runner)
                if isinstance(error, RuntimeError):
                    return False
                raise
            if len(self.threads) > 2 * len(self.runners):
                self.threads = list(filter(lambda other: other.is_alive(), self.threads))
            self.threads.append(thread)
            self.peak_threads = max(self.peak_threads, len(self.runners))
        return True

    def _run(self, runner: Runner) -> None:
        self.thread_ids[runner] = get_ident()
        try:
            runner.main()
        finally:
            del self.thread_ids[runner]

    def _remove_extra(self, extra: Worker) -> None:
        with self.lock:
            self.extras.remove(extra)
            self.tasks_run_by_extras += extra.tasks_run
            self._note_starved(extra)
            if len(self.withheld) <= len(self.extras):
                return
            worker = self.withheld.pop()
        worker.demand = self.take_starved()
        self.reserved.append(worker)
        if not self.wake():
            self.scheduler.monitor.arm()

    def _note_starved(self, worker: Worker) -> None:
        """Remember the demand of a worker that is taken away, unless its wait has a timeout.

        The caller holds the lock.
        """
        demand, worker.demand = worker.demand, None
        if demand is not None and demand.is_open() and not demand.is_timed:
            self.starved = dict.fromkeys(filter(Demand.is_open, self.starved))
            self.starved[demand] = None

    def _is_surplus(self) -> bool:
        """Whether the calling thread should end, and not park."""
        if len(self.parked) > len(self.workers) + _SPARE_THREADS:
            return True
        return self.retiring and len(self.idle) >= len(self.workers) and not self.suspended

    def _wake_another(self, helper: Runner) -> None:
        """`helper` may be inside a long tile of a native job, so find a thread that is not."""
        helper.notified = False  # so that no producer counts on it
        for runner in reversed([*self.parked]):
            runner.parker.unpark()
            if not runner.is_helping():
                return
        self.scheduler.monitor.arm()
        self.start_runner()
