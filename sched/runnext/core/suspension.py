"""How a task waits: its thread sleeps, and its worker goes on with another thread.

The worker first runs the queued tasks that the wait needs (see `demand.py`), and then returns to
the waiter. In two cases a wait *keeps* its worker, as in `ThreadPoolExecutor`: if it is for another
executor and the user has set `max_workers`, or if very many threads are suspended already. The
monitor ends that if the wait turns out to need this executor's tasks (see `cross_waits.py`).

A task whose wait on a channel has ended takes an idle worker by itself, since a third thread to
fetch the worker would add a context switch.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from runnext.core.blas_requests import ThreadRequest
from runnext.core.demand import Demand
from runnext.core.future import DoneLatch, Future
from runnext.core.run_queue import ClaimCell
from runnext.core.waitable import Wait, Waitable
from runnext.core.waiter import Waiter
from runnext.core.worker import RestrictedWorker, Worker
from runnext_devices.sync.interrupts import pop_into, withdraw
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.futures_compat import WaiterLatch
    from runnext.core.runner import Runner
    from runnext.core.task import Task

_Subject: TypeAlias = "Future[Any] | WaiterLatch | Waiter"

_CROWD = 32  # suspended threads for each worker, past which a wait keeps its worker if it can
_OVERDUE = 0.050  # seconds after its timeout that a wait gives the workers to come free
_BLAS_GRACE = 0.001  # seconds that a wait on a channel keeps its request for BLAS threads
_NO_THREAD = "cannot wait: the system will not start another thread to run tasks"


class Suspender:
    """The waiting side of one runner. Used on that runner's thread only."""

    __slots__ = ("_outer_demand", "blas_request", "open_blocks", "runner", "scheduler", "wait")

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.scheduler = runner.scheduler
        self.wait: Wait | None = None  # while it sleeps, or is in a block; anyone may read
        self.open_blocks: set[object] = set()  # of `blocking()`; they need not nest
        # These two are the runner's, set aside while it has no worker.
        self.blas_request: ThreadRequest | None = None
        self._outer_demand: Demand | None = None

    def suspend(
        self,
        latch: Latch,
        timeout: float | None,
        futures: Collection[Future[Any]] = (),
        subject: "_Subject | None" = None,
        *,
        needs_all: bool = True,
        sees_all: bool = True,
    ) -> None:
        """Wait for `latch`, which all or any of `futures` will set. Every wait comes here.

        `subject` stands for those futures. Without `sees_all`, something else may set it too.
        """
        if latch.is_set or (timeout is not None and timeout <= 0):
            return
        scheduler, outer = self.scheduler, self.wait
        began = scheduler.clock()
        wait = Wait(self._tasks(), futures, needs_all, latch, timeout is None)
        can_deadlock = timeout is None and sees_all and futures and wait.tasks
        try:
            self.wait = wait
            if can_deadlock:
                scheduler.begin_wait(wait)
            if (tracer := scheduler.tracer) is None:
                self._sleep(wait, timeout, subject)
            else:
                awaited = latch.traced() if isinstance(latch, Waiter) else futures
                tracer.wait(awaited if sees_all else (), self._sleep, wait, timeout, subject)
        finally:
            self.wait = outer
            scheduler.end_wait(wait)
            self.runner.waited += scheduler.clock() - began
        if wait.error is not None:
            raise wait.error

    @contextmanager
    def blocking(self) -> Iterator[None]:
        if self.runner.is_helping():  # and so has no worker to give up
            yield
            return
        if not self.open_blocks:
            if (tracer := self.scheduler.tracer) is not None:
                tracer.resume(on_worker=False)
            self._pass_on(self._step_aside(), [self.runner])
            self.wait = Wait(self._tasks(), (), True, _Block(self.scheduler.platform))
        block = object()
        self.open_blocks.add(block)
        try:
            yield
        finally:
            if block in self.open_blocks:
                self.open_blocks.remove(block)
                if not self.open_blocks:
                    self.end_blocking()

    def end_blocking(self) -> None:
        """Also for a task that ends with a block still open, as in a suspended generator."""
        self.open_blocks.clear()
        self.wait = None
        self._rejoin([self.runner])
        if (tracer := self.scheduler.tracer) is not None:
            tracer.resume()

    def _tasks(self) -> "tuple[Task[Any], ...]":
        runner = self.runner
        return (*runner.callers,) if runner.task is None else (*runner.callers, runner.task)

    def _sleep(self, wait: Wait, timeout: float | None, subject: "_Subject | None") -> None:
        runner, scheduler, latch = self.runner, self.scheduler, wait.latch
        deadline = None if timeout is None else scheduler.clock() + timeout
        demand = None if subject is None else self._demand_of(subject, wait)
        if demand is not None and demand.is_elsewhere:
            _alert_owner(wait)
        if runner.worker is None:
            latch.block(timeout)
            return
        if demand is not None and demand.is_elsewhere and scheduler.settings.is_bounded:
            wait.is_elsewhere = True
            while needed := self._keep_worker(wait, deadline):
                self._lend_worker(needed, latch, deadline)
            if needed is None:
                return
        elif self._is_one_too_many(demand, latch) and self._keep_worker(wait, deadline) is None:
            return
        self._sleep_aside(latch, deadline, demand)

    def _is_one_too_many(self, demand: Demand | None, latch: Latch) -> bool:
        """Whether to keep the worker, so that many waiters for one slow task need few threads."""
        settings, suspended = self.scheduler.settings, len(self.scheduler.pool.suspended)
        if demand is None or suspended < min(_CROWD * settings.workers, settings.max_threads // 2):
            return False
        demand.latch = latch
        has_use_for_worker = demand.has_unknown or demand.has_ready_task()
        demand.latch = None
        return not has_use_for_worker

    def _lend_worker(self, needed: list[Waitable], latch: Latch, deadline: float | None) -> None:
        """Give up a kept worker until the first of `needed` has finished, or the whole wait has."""
        either, first = DoneLatch(self.scheduler.platform), needed[0]
        latch.wake = either.set
        if not latch.is_set and first._listen(either):
            try:
                self._sleep_aside(either, deadline, Demand(self.scheduler, id(first), needed))
            finally:
                first._unlisten(either)

    def _sleep_aside(self, latch: Latch, deadline: float | None, demand: Demand | None) -> None:
        """Give up the worker, sleep until the latch or the deadline, and get a worker back."""
        # A partner on a channel is often back in less time than it takes to set BLAS's threads.
        is_on_channel = type(latch) is Waiter and demand is None and not self.scheduler.is_stepped
        runner, worker = self.runner, self._step_aside(keeps_blas=is_on_channel)
        # From here on, a task that sets the latch gives its own worker to this one.
        cell: ClaimCell = [runner]
        if is_on_channel:
            latch.wake = partial(self._wake_from_channel, cell)
        else:
            latch.wake = partial(self.scheduler.resume, cell, demand)
        if latch.is_set and pop_into([], cell):
            runner.worker = worker
            self._rejoin(cell)
            return
        try:
            if demand is not None:
                demand.latch, demand.is_timed = latch, deadline is not None
            self._pass_on(worker, cell, demand)
            if runner.blas_request is not None:
                self._release_blas_soon(latch, deadline)
            while not latch.is_set and self._sleep_until(deadline):
                pass
        finally:
            if demand is not None:
                demand.latch = None
        self._rejoin(cell, is_overdue=not (latch.is_set or self.scheduler.is_stepped))

    def _wake_from_channel(self, cell: ClaimCell) -> None:
        """Runs on the thread that ended the wait, which keeps its own worker."""
        if self.scheduler.pool.idle:
            self.runner.resume_parker.unpark()
        else:
            self.scheduler.resume(cell)

    def _sleep_until(self, deadline: float | None) -> bool:
        left = None if deadline is None else deadline - self.scheduler.clock()
        return self.runner.resume_parker.park(left)

    def _demand_of(self, subject: _Subject, wait: Wait) -> Demand | None:
        scheduler, demand = self.scheduler, subject._demand
        if scheduler.is_stepped:
            return None
        if demand is None or not demand.can_be_reused(scheduler, id(subject)):
            demand = Demand(scheduler, id(subject), wait.futures)
            if subject is wait.latch:  # a future gets it as its mark
                subject._demand = demand
        return demand

    def _keep_worker(self, wait: Wait, deadline: float | None) -> list[Waitable] | None:
        """Sleep with the worker. Return None if the wait is over, or the tasks that it needs."""
        runner, scheduler = self.runner, self.scheduler
        wait.latch.wake, wait.leads_back = runner.resume_parker.unpark, None
        self._release_blas()
        try:
            scheduler.pool.keeping[wait] = runner
            is_late = False
            while not (is_late or wait.latch.is_set) and wait.leads_back is None:
                is_late = not self._sleep_until(deadline)
        finally:
            del scheduler.pool.keeping[wait]
            self._resume_blas()
        is_late |= deadline is not None and scheduler.clock() >= deadline
        return None if wait.latch.is_set or is_late else wait.leads_back

    def _release_blas(self) -> None:
        if self.runner.blas_request is not None and self.scheduler.blas is not None:
            self.blas_request = self.scheduler.blas.release(self.runner)

    def _release_blas_soon(self, latch: Latch, deadline: float | None) -> None:
        left = _BLAS_GRACE if deadline is None else deadline - self.scheduler.clock()
        if not latch.is_set:
            self.runner.resume_parker.park(min(left, _BLAS_GRACE))
        if not latch.is_set:
            self._release_blas()

    def _resume_blas(self) -> None:
        request, self.blas_request = self.blas_request, None
        if request is not None and self.scheduler.blas is not None:
            self.scheduler.blas.resume(self.runner, request)

    def _step_aside(self, *, keeps_blas: bool = False) -> Worker:
        """Become suspended, and return the worker for the caller to pass on."""
        runner, pool = self.runner, self.scheduler.pool
        worker, limit = runner.worker, self.scheduler.settings.max_threads
        assert worker is not None
        pool.suspended.add(runner)
        if len(pool.suspended) >= limit:
            pool.suspended.remove(runner)
            raise RuntimeError(
                f"cannot wait: that would leave none of max_threads={limit} threads to run tasks. "
                "Raise max_threads, pass the future as an argument, or await it in an async task"
            )
        worker.handoffs += 1
        if not keeps_blas:
            self._release_blas()
        if len(pool.suspended) == 1:
            self.scheduler.picker.restart_fair_turns()
        self._outer_demand, worker.demand, runner.worker = worker.demand, None, None
        return worker

    def _pass_on(self, worker: Worker, cell: ClaimCell, demand: Demand | None = None) -> None:
        """Give the worker to what this wait needs, or to a resuming task, or make it idle."""
        scheduler, pool = self.scheduler, self.scheduler.pool
        if demand is not None and demand.has_ready_task():
            worker.demand = demand
            pool.reserved.append(worker)
        elif (
            pool.resuming
            and not scheduler.picker.fair_turn_is_due()
            and (successor := pool.claim_resuming()) is not None
        ):
            successor.worker = worker
            successor.resume_parker.unpark()
        else:
            pool.put_down(worker)
        if not pool.has_work():
            return
        scheduler.monitor.arm()
        if (pool.reserved or pool.idle) and not pool.wake() and not pool.active_runners():
            if withdraw(pool.reserved, worker):
                pool.put_down(worker)
            self._rejoin(cell)
            raise RuntimeError(_NO_THREAD)

    def _rejoin(self, cell: ClaimCell, *, is_overdue: bool = False) -> None:
        """Get a worker back. Whoever empties `cell` provides it."""
        runner, pool = self.runner, self.scheduler.pool
        if cell and not self._gives_way() and (worker := pool.take_idle()) is not None:
            try:
                cell.pop().worker = worker
            except IndexError:
                pool.put_idle(worker)
            if pool.has_work():  # a thread may have been woken for that worker, in vain
                pool.notify(urgent=True)
        if cell:
            self.scheduler.resume(cell)
        while runner.worker is None:
            if not runner.resume_parker.park(_OVERDUE if is_overdue else None):
                is_overdue = False  # the running tasks may go on until this one stops them
                if pop_into([], cell):
                    runner.worker = pool.register_extra(RestrictedWorker(pool.global_queue))
        runner.worker.demand, self._outer_demand = self._outer_demand, None
        pool.suspended.remove(runner)
        if runner.blas_request is None:
            self._resume_blas()
        else:
            self.scheduler.monitor.arm()  # which overlooks the request of a suspended task

    def _gives_way(self) -> bool:
        """A thread that was woken for the queues' fair turn must get to the worker first."""
        pool = self.scheduler.pool
        return bool(pool.parked) and pool.has_work() and self.scheduler.picker.fair_turn_is_due()


class _Block(Latch):
    """Stands for a `blocking()` block in the record of a wait. It is never set."""

    __slots__ = ()

    def describe(self) -> str:
        return "inside runnext.blocking()"


def _alert_owner(wait: Wait) -> None:
    """This wait may be what leads one of that executor's own back to it."""
    for future in wait.futures if type(wait.futures) is tuple else ():
        if (owner := future._scheduler) is not None and owner.pool.keeping:
            owner.wake_worker()  # it may have counted on one that is kept
            owner.monitor.parker.unpark()
