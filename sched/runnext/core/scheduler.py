"""The state that the parts of one executor share, and a task's way into a run queue.

A new task goes to `blocked` if it has unfinished inputs or a policy holds it. Once it is ready,
`enqueue` puts its cell in a queue: the global one if the caller is outside the executor, and
otherwise the calling worker's own. The first task that a result makes ready takes the `runnext`
slot, so that it runs next and reads that result from a warm cache.
"""

from collections.abc import Callable
from typing import Any, final

from runnext.core.admission import AdmissionPolicy, NextTask
from runnext.core.batch import Batch
from runnext.core.blas_policy import BlasPolicy
from runnext.core.costs import (
    COSTLY_SECONDS_WITH_GIL,
    COSTLY_SECONDS_WITHOUT_GIL,
    Cost,
    CostTable,
)
from runnext.core.current import current
from runnext.core.demand import Demand
from runnext.core.hooks import Tracer
from runnext.core.load import Counters, Load
from runnext.core.monitor import Monitor
from runnext.core.picker import TaskPicker
from runnext.core.pool import Pool
from runnext.core.process import PROCESS
from runnext.core.run_queue import ClaimCell
from runnext.core.scope import Scope
from runnext.core.settings import Settings
from runnext.core.shutdown import NO_THREAD, Shutdown
from runnext.core.stalls import StallWatch
from runnext.core.task import Task
from runnext.core.waitable import Wait
from runnext.core.worker import ExtraWorker
from runnext_devices.sync.event import Event
from runnext_devices.sync.interrupts import is_inside


@final
class Scheduler:
    __slots__ = (
        "__weakref__",
        "_worker_count",
        "batches",
        "blas",
        "blocked",
        "cancelling",
        "clock",
        "closed",
        "costly_seconds",
        "costs",
        "counters",
        "deferred",
        "has_ended",
        "has_gil",
        "inline",
        "is_stepped",
        "joiners",
        "load",
        "monitor",
        "next_task",
        "observer",
        "picker",
        "platform",
        "policies",
        "pool",
        "scopes",
        "settings",
        "shutdown",
        "stalls",
        "tracer",
        "transition_lock",
        "waits",
        "wants_to_retire",
    )

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.platform = platform = settings.internals.platform
        # A trace replaces these two at any time, under the transition lock.
        self.observer = settings.internals.observer
        self.tracer: Tracer | None = None
        self.policies = settings.internals.policies  # replaced under the transition lock
        self.is_stepped = settings.internals.is_stepped
        self.inline = settings.inline
        self.clock = platform.clock
        self.has_gil = platform.has_gil
        self.costly_seconds = (
            COSTLY_SECONDS_WITH_GIL if self.has_gil else COSTLY_SECONDS_WITHOUT_GIL
        )
        self.costs = CostTable()
        self._worker_count = settings.workers
        self.transition_lock = platform.reentrant_lock()
        blas = settings.blas_threads
        self.blas = None if blas is None else BlasPolicy(self, None if blas == "auto" else blas)

        # These flags only ever change from False to True.
        self.wants_to_retire = False  # threads should end once they are idle
        self.closed = False  # submits from outside are refused
        self.has_ended = False  # shutdown has found nothing left; under the pool's lock
        self.cancelling = False  # shutdown has asked the running tasks to stop

        # Tasks that wait to be asked for, and how to submit each. Each adds and removes itself.
        self.deferred: dict[Any, Callable[[], None]] = {}
        self.shutdown = Shutdown(self)
        self._begin()
        PROCESS.schedulers.add(self)
        if PROCESS.is_exiting:
            self.close()

    def _begin(self) -> None:
        # Dicts as ordered sets. A task leaves `blocked` only after it is queued,
        # so an unfinished task can always be found somewhere.
        self.blocked: dict[Task[Any], None] = {}  # behind inputs or a policy
        self.waits: dict[Wait, None] = {}  # each added and removed by its own task
        self.scopes: dict[Scope, None] = {}  # of open groups; each adds and removes itself
        self.batches: dict[Batch, None] = {}  # with unclaimed calls; each adds and removes itself
        self.joiners: dict[Event, None] = {}  # each is removed once it has settled
        self.pool = Pool(self)
        self.load = Load(self)
        self.counters = Counters(self.load)
        self.picker = TaskPicker(self)
        self.monitor = Monitor(self)
        self.stalls = StallWatch(self)
        self.next_task: NextTask = self.picker.next_task
        for policy in self.policies:
            policy.attach(self)
            self.next_task = policy.guard(self.next_task)

    def add_policy(self, kind: type[AdmissionPolicy]) -> None:
        """Put one of a kind that needs no guard before the others, unless there is one."""
        with self.transition_lock:
            if kind not in map(type, self.policies):
                (policy := kind()).attach(self)
                self.policies = (policy, *self.policies)

    def start_afresh(self) -> None:
        """Begin again with no tasks, in a forked child, which has none of the parent's threads."""
        inherited, retiring = self.pool, self.pool.retiring
        for scope in list(self.scopes):
            scope.close()
        self._begin()
        self.shutdown.is_giving_up = False
        self.pool.retiring = retiring
        inherited.abandon()

    def submit(self, task: Task[Any], even_if_closed: bool = False) -> None:
        """Accept a new task, or raise. After any exception the caller calls `retract`."""
        if self.closed and not even_if_closed:
            self.shutdown.refuse_if_closed(task)
        if policies := self.policies:
            for policy in policies:
                policy.on_submit(task)
        if (observer := self.observer) is not None:
            observer.submit(task)
        if task._inputs:
            self.blocked[task] = None
            task._on_done(None)
        elif policies:
            self.blocked[task] = None
            if self.admit(task, task._cell):
                task._is_ready = True
                self.enqueue(task._cell, task._cost, True)
                self.unblock(task)
        else:
            task._is_ready = True
            self.enqueue(task._cell, task._cost, True)
        if self.closed and not even_if_closed:  # it closed meanwhile, and may have missed this task
            self.shutdown.refuse_if_closed(task)
        if (
            not self.pool.runners
            and self.pool.has_work()
            and not self.pool.wake()
            and task.cancel()
        ):
            raise RuntimeError(NO_THREAD)

    def submit_op(self, task: Task[Any], scope: Scope | None = None) -> None:
        """Submit a task of runnext's own, even after shutdown: results must stay readable."""
        try:
            if scope is not None:
                task._scope = scope
                scope.watch(task)
            self.submit(task, True)
            if scope is not None:
                scope.confirm(task)
        except BaseException:
            self.retract(task)
            raise

    def retract(self, task: Task[Any]) -> None:
        """Undo a submit that failed at any point. A task that has started runs on, once."""
        if task.cancel():
            task._let_go()
        self.unblock(task)
        self.repeat_wake_ups()

    def repeat_wake_ups(self) -> None:
        """Wake threads again, as Ctrl-C may have cut short a wake-up that others count on."""
        if self.pool.has_work():
            self.pool.unpark_all()
            self.monitor.start()

    def is_between_tasks(self) -> bool:
        """Whether the caller is one of this scheduler's threads, and is not inside a task."""
        runner = current.runner
        return runner is not None and runner.scheduler is self and runner.task is None

    def admit(self, task: Task[Any], cell: ClaimCell) -> bool:
        """Whether a ready task may be queued. If not, the policy that holds it calls `release`."""
        for policy in self.policies:
            if (verdict := policy.admit(task, cell)) is not None:
                return verdict
        return True

    def release(self, task: Task[Any], cell: ClaimCell, *, wakes: bool = True) -> None:
        """Queue a task that has been admitted. Without `wakes`, the caller finds it a worker."""
        task._is_ready = True
        if wakes:
            self.enqueue(cell, task._cost)
        else:
            self.pool.global_queue.append(cell)
        self.unblock(task)

    def queue_step(self, task: Task[Any], cell: ClaimCell) -> None:
        """Queue the next step of an `async def` task whose wait has ended."""
        if not self.policies or self.admit(task, cell):
            self.release(task, cell)

    def requeue(self, cell: ClaimCell, *, may_add_worker: bool = False) -> None:
        """Put a task that a policy held at the head of the global queue.

        `may_add_worker` adds an extra worker if none is idle, unless the user has set
        `max_workers`.
        """
        needs_worker = may_add_worker and not (self.pool.idle or self.settings.is_bounded)
        self.pool.global_queue.appendleft(cell)
        self.pool.notify(urgent=True)
        if needs_worker:
            self.pool.add_extra(ExtraWorker(self.pool.global_queue))

    def start_reviews(self) -> bool:
        """Have the monitor call the policies' `review`. False if its thread cannot be started."""
        monitor = self.monitor
        if not (monitor.armed and monitor.running):
            monitor.start()
        return monitor.running

    def wake_worker(self) -> None:
        """Wake an idle worker if any work is queued, however cheap it is."""
        if self.pool.has_work():
            self.pool.notify(urgent=True)

    def is_holding(self) -> bool:
        return any(policy.is_holding for policy in self.policies)

    def enqueue(self, cell: ClaimCell, cost: Cost, is_new: bool = False, rank: int = 0) -> None:
        """Put a ready task in a queue, and make sure that some thread will come for it.

        `is_new` means that it has just been submitted. `rank` is that of an `OpTask`. A second
        worker is woken only for a costly task. For a cheap one, the monitor is armed instead.
        """
        pool, runner = self.pool, current.runner
        urgent = cost.seconds > self.costly_seconds
        if runner is None or runner.scheduler is not self or (worker := runner.worker) is None:
            pool.global_queue.append(cell)
        elif runner.between_tasks:
            runner.between_tasks = False
            worker.queue.put_next(cell)
            if self.monitor.armed:
                return
            urgent = False
        elif not is_new:
            if not (rank and worker.queue.put_by_rank(cell, rank)):
                worker.queue.put(cell)
        elif runner.task is not None:
            worker.queue.put_next(cell)
        else:  # from a done-callback, which has no claim to go first
            pool.global_queue.append(cell)
        if urgent or len(pool.idle) >= self._worker_count:
            try:
                # `notify` would find the same, two calls later.
                if pool.parked[-1].notified and pool.idle:
                    return
            except IndexError:
                pass
            pool.notify(urgent=urgent)
            if not is_new and not pool.runners:  # `submit` raises instead
                self.shutdown.fail_if_no_thread()
        elif not self.monitor.armed:
            pool.notify(urgent=False)

    def resume(self, cell: ClaimCell, demand: Demand | None = None) -> None:
        """Queue a suspended runner for a worker, preferably the one that ended its wait."""
        pool, runner = self.pool, current.runner
        if runner is None or runner.scheduler is not self or runner.task is not None:
            pool.resuming.append(cell)
            pool.notify(urgent=True)
            return
        takes_it, runner.between_tasks = runner.between_tasks, False
        worker = runner.worker
        if demand is not None and worker is not None and worker.demand in (None, demand):
            worker.demand = demand
            pool.resuming.appendleft(cell)
        else:
            pool.resuming.append(cell)
            takes_it &= worker is not None and worker.demand is None
        pool.notify(urgent=not takes_it)

    def block(self, task: Task[Any]) -> None:
        """Count a task that is in no queue as unfinished. Shutdown waits until `unblock`."""
        self.blocked[task] = None

    def unblock(self, task: Task[Any]) -> None:
        self.blocked.pop(task, None)
        if (demand := task._demand) is not None:
            demand.add(task)
        if self.joiners and not self.blocked:
            self.shutdown.tell_joiners()

    def begin_wait(self, wait: Wait) -> None:
        """Publish a wait for the monitor's search for deadlock."""
        self.waits[wait] = None
        if wait.futures:
            self.monitor.check_waits()

    def end_wait(self, wait: Wait) -> None:
        self.waits.pop(wait, None)

    def retire_threads(self) -> None:
        """Let threads end once idle. Takes no lock, since a finalizer calls it."""
        self.wants_to_retire = True
        if any(policy.keeps_threads for policy in self.policies):
            return
        self.pool.retiring = True
        self.pool.unpark_all()
        self.monitor.parker.unpark()

    def close(self, *, cancel: bool = False) -> None:
        """Refuse tasks from outside. With `cancel`, refuse all and cancel unstarted ones."""
        self.shutdown.begin(cancel=cancel)

    def join(self) -> None:
        """After `close`: wait until every task has finished and every thread has ended.

        It does not wait in a signal handler that has interrupted a submit, since that submit
        cannot go on until the handler returns.
        """
        if not is_inside(_SUBMITTING, (self, self.pool, self.monitor)):
            self.shutdown.wait()


_SUBMITTING = [x.__code__ for x in (Scheduler.submit, Pool.start_runner, Monitor.start)]
