"""A task's way into a run queue, and the scheduler's way to its end."""

from collections.abc import Callable
from concurrent.futures.thread import BrokenThreadPool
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
from runnext.core.counters import Counters
from runnext.core.current import current
from runnext.core.demand import Demand
from runnext.core.finder import Finder
from runnext.core.future import CANCELLED, Future
from runnext.core.hooks import Tracer
from runnext.core.load import Load
from runnext.core.monitor import Monitor
from runnext.core.pool import Pool
from runnext.core.process import PROCESS
from runnext.core.run_queue import Ticket
from runnext.core.scope import Scope
from runnext.core.settings import Settings
from runnext.core.stalls import StallWatch
from runnext.core.task import Task
from runnext.core.waitable import Wait
from runnext.core.waiter import INTERRUPTED, Waiter
from runnext.core.worker import Loan
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.event import Event
from runnext_devices.sync.interrupts import is_inside
from runnext_devices.sync.waiting import Latch

_NO_THREAD = "cannot run the task: the system will not start a thread"


@final
class Scheduler:
    __slots__ = (
        "__weakref__",
        "_broken",
        "_is_giving_up",
        "_sealed",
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
        "finder",
        "has_ended",
        "has_gil",
        "inline",
        "is_stepped",
        "joiners",
        "load",
        "monitor",
        "next_task",
        "observer",
        "platform",
        "policies",
        "pool",
        "scopes",
        "settings",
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

        # These are only ever raised.
        self.wants_to_retire = False
        self.closed = False
        self.has_ended = False  # shutdown has found nothing left; under the pool's lock
        self._sealed = False  # refuse even our own tasks' submits
        self.cancelling = False
        self._broken: BaseException | None = None

        # Tasks that wait to be asked for, and how to submit each. Each adds and removes itself.
        self.deferred: dict[Any, Callable[[], None]] = {}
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
        self._is_giving_up = False  # raised under the transition lock, and lowered by that thread
        self.pool = Pool(self)
        self.load = Load(self)
        self.counters = Counters(self.load)
        self.finder = Finder(self)
        self.monitor = Monitor(self)
        self.stalls = StallWatch(self)
        self.next_task: NextTask = self.finder.next_task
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
        """In a forked child, which has none of our threads."""
        inherited, retiring = self.pool, self.pool.retiring
        for scope in list(self.scopes):
            scope.close()
        self._begin()
        self.pool.retiring = retiring
        inherited.abandon()

    def submit(self, task: Task[Any], even_if_closed: bool = False) -> None:
        """Accept a new task, or raise. After any exception the caller calls `retract`."""
        if self.closed and not even_if_closed:
            self.refuse_if_closed(task)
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
            if self.admit(task, task._ticket):
                task._is_ready = True
                self.enqueue(task._ticket, task._cost, True)
                self.unblock(task)
        else:
            task._is_ready = True
            self.enqueue(task._ticket, task._cost, True)
        if self.closed and not even_if_closed:  # it closed meanwhile, and may have missed this task
            self.refuse_if_closed(task)
        if (
            not self.pool.runners
            and self.pool.has_work()
            and not self.pool.wake()
            and task.cancel()
        ):
            raise RuntimeError(_NO_THREAD)

    def submit_op(self, task: Task[Any], scope: Scope | None = None) -> None:
        """Also after shutdown: a value on a device must still be able to come home."""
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
        """Ctrl-C may have cut one short, which other tasks count on too."""
        if self.pool.has_work():
            self.pool.unpark_all()
            self.monitor.start()

    def is_between_tasks(self) -> bool:
        runner = current.runner
        return runner is not None and runner.scheduler is self and runner.task is None

    def admit(self, task: Task[Any], ticket: Ticket) -> bool:
        for policy in self.policies:
            if (verdict := policy.admit(task, ticket)) is not None:
                return verdict
        return True

    def release(self, task: Task[Any], ticket: Ticket, *, wakes: bool = True) -> None:
        """Queue a task that has been admitted. Without `wakes`, the caller finds it a worker."""
        task._is_ready = True
        if wakes:
            self.enqueue(ticket, task._cost)
        else:
            self.pool.global_queue.append(ticket)
        self.unblock(task)

    def queue_step(self, task: Task[Any], ticket: Ticket) -> None:
        """An `async def` task can go on."""
        if not self.policies or self.admit(task, ticket):
            self.release(task, ticket)

    def requeue(self, ticket: Ticket, *, may_lend: bool = False) -> None:
        """Put a held task first. `may_lend` adds a worker for it, unless the user set a bound."""
        needs_worker = may_lend and not (self.pool.idle or self.settings.is_bounded)
        self.pool.global_queue.appendleft(ticket)
        self.pool.notify(urgent=True)
        if needs_worker:
            self.pool.lend(Loan(self.pool.global_queue))

    def start_reviews(self) -> bool:
        """For a policy that has begun to hold. False if there is no thread to review it."""
        monitor = self.monitor
        if not (monitor.armed and monitor.running):
            monitor.start()
        return monitor.running

    def wake_worker(self) -> None:
        """If work is queued, however cheap."""
        if self.pool.has_work():
            self.pool.notify(urgent=True)

    def is_holding(self) -> bool:
        return any(policy.is_holding for policy in self.policies)

    def enqueue(self, ticket: Ticket, cost: Cost, is_new: bool = False, rank: int = 0) -> None:
        pool, runner = self.pool, current.runner
        urgent = cost.seconds > self.costly_seconds
        if runner is None or runner.scheduler is not self or (worker := runner.worker) is None:
            pool.global_queue.append(ticket)
        elif runner.between_tasks:
            runner.between_tasks = False
            worker.queue.put_next(ticket)
            if self.monitor.armed:
                return
            urgent = False
        elif not is_new:
            if not (rank and worker.queue.put_by_rank(ticket, rank)):
                worker.queue.put(ticket)
        elif runner.task is not None:
            worker.queue.put_next(ticket)
        else:  # from a done-callback, which has no claim to go first
            pool.global_queue.append(ticket)
        if urgent or len(pool.idle) >= self._worker_count:
            try:
                if (
                    pool.parked[-1].notified and pool.idle
                ):  # as `notify` would find, two calls later
                    return
            except IndexError:
                pass
            pool.notify(urgent=urgent)
            if not is_new and not pool.runners:  # `submit` raises instead
                self._fail_if_no_thread()
        elif not self.monitor.armed:
            pool.notify(urgent=False)

    def resume(self, ticket: Ticket, demand: Demand | None = None) -> None:
        """Queue a suspended runner for a worker: first of all that of the task which woke it."""
        pool, runner = self.pool, current.runner
        if runner is None or runner.scheduler is not self or runner.task is not None:
            pool.resuming.append(ticket)
            pool.notify(urgent=True)
            return
        takes_it, runner.between_tasks = runner.between_tasks, False
        worker = runner.worker
        if demand is not None and worker is not None and worker.demand in (None, demand):
            worker.demand = demand
            pool.resuming.appendleft(ticket)
        else:
            pool.resuming.append(ticket)
            takes_it &= worker is not None and worker.demand is None
        pool.notify(urgent=not takes_it)

    def block(self, task: Task[Any]) -> None:
        """Shutdown waits until `unblock`."""
        self.blocked[task] = None

    def unblock(self, task: Task[Any]) -> None:
        self.blocked.pop(task, None)
        if (demand := task._demand) is not None:
            demand.add(task)
        if self.joiners and not self.blocked:
            self._tell_joiners()

    def begin_wait(self, wait: Wait) -> None:
        self.waits[wait] = None
        if wait.futures:
            self.monitor.check_waits()

    def end_wait(self, wait: Wait) -> None:
        self.waits.pop(wait, None)

    def close(self, *, cancel: bool = False) -> None:
        """Refuse tasks from outside. With `cancel`, refuse all, and cancel those not started."""
        if cancel:
            self._sealed = self.cancelling = True
        self.closed = True
        for task, start in {**self.deferred}.items():
            if not (cancel and task.cancel()):
                start()
        if cancel:
            self._fail_unstarted(CANCELLED)
            for task in (*self.blocked, *[runner.task for runner in self.pool.runners.copy()]):
                if task is not None:
                    task._stop_early()
            self._cancel_waits()
        self.retire_threads()

    def break_down(self, error: BaseException) -> None:
        """An initializer failed."""
        logger.critical("exception in initializer", exc_info=error)
        self._broken = error
        self._sealed = self.closed = True
        self._fail_unstarted(self._refusal())
        self.retire_threads()

    def retire_threads(self) -> None:
        """Let threads end once idle. Takes no lock, since a finalizer calls it."""
        self.wants_to_retire = True
        if any(policy.keeps_threads for policy in self.policies):
            return
        self.pool.retiring = True
        self.pool.unpark_all()
        self.monitor.parker.unpark()

    def recheck_end(self) -> None:
        """A retiring thread has left: the next may follow, and the last ends `join`."""
        for runner in self.pool.parked[-1:]:
            runner.parker.unpark()
        if not self.pool.runners:
            self.monitor.parker.unpark()
            self._tell_joiners()

    def join(self) -> None:
        """After `close`: wait until every task has finished and every thread has ended."""
        if self._has_interrupted_a_submit():
            return
        while (change := self.next_to_await()) is not None:
            if (tracer := self.tracer) is None:
                self._await(change)
            else:
                tracer.wait((), self._await, change)
        if self._has_given_up():
            return
        with self.pool.lock:
            threads = [*self.pool.threads, self.monitor.thread]
        for thread in threads:
            if thread is not None:
                thread.join()

    def next_to_await(self) -> Event | None:
        """After `close`: None if every task has finished, else when to ask again."""
        if not self._has_given_up() and (change := self._next_change()) is not None:
            self.stalls.watch_end("shutdown")
            return change
        for policy in self.policies:
            policy.on_end()
        return None

    def _cancel_waits(self) -> None:
        """After `cancelling` is raised. A task publishes its wait, and then reads that flag."""
        waiters = [x for x in [*PROCESS.deadlock_watch.waiters] if x.scheduler is self]
        waiters += [x.latch for x in [*self.waits] if isinstance(x.latch, Waiter)]
        for waiter in waiters:
            waiter.decide(INTERRUPTED)

    def _await(self, change: Event) -> None:
        if (runner := current.runner) is None or runner.scheduler.is_stepped:
            change.wait()
            return
        latch, end = Latch(self.platform), _End(self)
        change._subscribe(latch.set)
        runner.suspender.suspend(latch, None, (end,), end)

    def _has_given_up(self) -> bool:
        return any(policy.has_given_up for policy in self.policies)

    def _next_change(self) -> Event | None:
        if current.runner is not None and current.runner.scheduler is self:
            raise RuntimeError("a task cannot wait for its own executor; use shutdown(wait=False)")
        pool, change = self.pool, Event(_platform=self.platform)
        self.joiners[change] = None
        self._fail_if_no_thread()
        # With no thread, and none able to start, tasks move only from left to right here.
        with pool.lock:
            if pool.runners or self.blocked or self.waits or pool.has_work():
                return change
            self.has_ended = True
        self.joiners.pop(change, None)
        self.monitor.parker.unpark()
        return None

    def unstarted(self) -> list[Task[Any]]:
        """Blocked ones first, or failing their inputs would move them out of sight."""
        tasks = [*self._held(), *self.blocked]
        for queue in (self.pool.global_queue, *self.pool.local_queues):
            tasks += [task for ticket in queue.copy() for task in [*ticket]]
        return tasks + self._held()  # again, as one may have been set aside meanwhile

    def _held(self) -> list[Task[Any]]:
        return [task for policy in self.policies for task in policy.held()]

    def refuse_if_closed(self, task: Task[Any]) -> None:
        runner = current.runner
        ours = runner is not None and runner.scheduler is self and runner.task is not None
        if self.closed and (self._sealed or not ours) and task.cancel():
            raise self._refusal()

    def _has_interrupted_a_submit(self) -> bool:
        """As a signal handler may. That task or thread then goes no further until it returns."""
        return is_inside(_SUBMITTING, (self, self.pool, self.monitor))

    def _tell_joiners(self) -> None:
        for change in [*self.joiners]:
            change.settle()
            self.joiners.pop(change, None)

    def _refusal(self) -> RuntimeError:
        if self._broken is None:
            when = "interpreter shutdown" if PROCESS.is_exiting else "shutdown"
            return RuntimeError(f"cannot schedule new futures after {when}")
        error = BrokenThreadPool("a thread initializer failed, so the executor is no longer usable")
        error.__cause__ = self._broken
        return error

    def _fail_if_no_thread(self) -> None:
        pool = self.pool
        with self.transition_lock:
            if self._is_giving_up or pool.runners or not pool.has_work() or pool.wake():
                return
            self._is_giving_up = True  # each failure queues its dependants, which leads here
        try:
            self._fail_unstarted(RuntimeError(_NO_THREAD))
            pool.drop_spent_head()
        finally:
            self._is_giving_up = False
        self._tell_joiners()

    def _fail_unstarted(self, error: BaseException) -> None:
        for batch in [*self.batches]:  # first, as running carriers keep replacing the queued ones
            batch.drop(error)
        for task in self.unstarted():
            task._settle_unstarted(error)


class _End(Future[None]):
    """Tells another executor's task, which waits for a shutdown, what that depends on."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def _label(self) -> str:
        return "shutdown"

    def _prerequisites(self) -> list[Task[Any]]:
        return [] if self._scheduler is None else self._scheduler.load.unfinished()


_SUBMITTING = [x.__code__ for x in (Scheduler.submit, Pool.start_runner, Monitor.start)]
