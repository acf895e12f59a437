"""A runner is a thread that runs tasks while it holds a worker. It is Go's M."""

import sys
from collections.abc import Callable
from contextvars import Context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from runnext.core.blas_requests import ThreadRequest
from runnext.core.contexts import adopt
from runnext.core.coroutines import Parked, advance
from runnext.core.current import current
from runnext.core.failure import Failure
from runnext.core.future import CANCELLED, EMPTY, Future
from runnext.core.suspension import Suspender
from runnext.core.task import Task
from runnext.core.worker import Worker
from runnext_devices.sync.awaiting import in_event_loop
from runnext_devices.sync.waiting import Parker, this_thread

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_MAX_INLINE_FRAMES = 250
_UNRECORDED = Failure(None)  # for a task that fails when there is no memory for one of its own


class Runner:
    """Its own thread writes every field, except where a comment says otherwise."""

    __slots__ = (
        "_cpu_clock",
        "_cpu_seen",
        "_start_cell",
        "between_tasks",
        "blas_request",
        "callers",
        "last_ended",
        "notified",
        "owes_blas",
        "parker",
        "parks_for_gil",
        "resume_parker",
        "scheduler",
        "suspender",
        "task",
        "variables",
        "waited",
        "worker",
    )

    def __init__(self, scheduler: "Scheduler") -> None:
        self.scheduler = scheduler
        self.suspender = Suspender(self)
        self.resume_parker = Parker(scheduler.platform)  # on which it sleeps while suspended
        engine = scheduler.pool.engine
        self.parker = self.resume_parker if engine is None else engine.parker()  # and while parked
        self.notified = True  # raised by producers, each of whom then unparks
        self.worker: Worker | None = None  # while suspended, written by whoever hands one over
        self.task: Task[Any] | None = None
        self.callers: list[Task[Any]] = []  # further up this stack, each waiting for the next
        # True while it announces a result and is about to look for work. The first
        # task that this readies will be its next, so nobody else need be woken.
        self.between_tasks = False
        self.parks_for_gil = False  # it parks though there is work, to leave the GIL to another
        self.waited = 0.0  # seconds in runnext's waits, which are no part of a task's cost
        self.last_ended = 0.0  # when its last task returned
        self.blas_request: ThreadRequest | None = None
        self.owes_blas = False  # even a cheap task must request BLAS threads
        self.variables: Context | None = None  # that its initializer has set, if any
        self._start_cell = [self]
        self._cpu_clock: Callable[[], float] | None = None
        self._cpu_seen = 0.0  # the monitor writes it

    def claim_start(self) -> bool:
        """True for one caller only: the new thread, or its starter if Ctrl-C made that give up."""
        try:
            self._start_cell.pop()
        except IndexError:
            return False
        return True

    def is_helping(self) -> bool:
        """Whether it is parked, but running tiles. Any thread may ask."""
        return not isinstance(self.parker, Parker) and self.parker.is_working()

    def cpu_since_asked(self) -> float:
        """This thread's CPU time since the last call. Only the monitor calls it."""
        before = self._cpu_seen
        try:
            self._cpu_seen = before if self._cpu_clock is None else self._cpu_clock()
        except OSError:
            pass
        return self._cpu_seen - before

    def main(self) -> None:
        if not self.claim_start():
            return
        current.runner = self
        self._cpu_clock = self.scheduler.platform.thread_clock()
        this_thread.host = self.suspender
        pool = self.scheduler.pool
        try:
            if pool.take_worker(self) or pool.park(self):
                self._initialize()
                self._work()
                while pool.park(self):
                    self._work()
        finally:
            pool.leave(self)

    def run_inline(self, awaited: Future[Any]) -> bool:
        """Run a task that this thread is about to wait for, if that is safe and nobody has."""
        scheduler, caller = self.scheduler, self.task
        if (
            not isinstance(awaited, Task)
            or not awaited._cell
            or awaited._scheduler is not scheduler
            or scheduler.is_stepped
            or (not scheduler.inline and awaited._runs_users_code())
            or caller is None
            or self.worker is None
            or not awaited._is_ready
            or sys.exception() is not None  # it would become the context of the task's errors
            or _stack_is_deep()
            or in_event_loop()
            or not awaited._claim()
        ):
            return False
        self.worker.queue.drop_spent_tail()
        self.callers.append(caller)
        try:
            self._execute(awaited, self.worker)
        finally:
            self.task = self.callers.pop()
            del awaited, caller  # a failed task's traceback reaches this frame
        return True

    def _initialize(self) -> None:
        scheduler = self.scheduler
        if scheduler.settings.initializer is None:
            return
        scheduler.monitor.arm()  # it may be slow, and work is waiting
        try:
            (variables := Context()).run(scheduler.settings.initializer)
            adopt(variables)  # for done-callbacks
            self.variables = variables or None
        except BaseException as error:
            scheduler.shutdown.on_initializer_error(error)

    def _work(self) -> None:
        scheduler = self.scheduler
        next_task, execute = scheduler.next_task, self._execute
        if scheduler.has_ended:
            next_task = scheduler.picker.next_op
        assert self.worker is not None
        task = next_task(self, self.worker)
        if task is not None and scheduler.pool.has_work():
            # Several producers may have counted on this one wake-up.
            scheduler.pool.notify(urgent=False)
        if scheduler.blas is not None:
            scheduler.blas.on_waking(self)
        while task is not None:
            execute(task, self.worker)
            task = None  # whatever comes next, keep no result alive
            task = next_task(self, self.worker)
        if self.blas_request is not None and scheduler.blas is not None:
            scheduler.blas.release(self)

    def _execute(self, task: Task[Any], worker: Worker) -> None:
        """Run a claimed task, or its next step. `self.worker` may be another one afterwards."""
        scheduler = self.scheduler
        if task._scope is not None and task._scope.cancelled and type(task._fn) is not Parked:
            task._exception, task._inputs, task._unchecked = CANCELLED, (), ()
            scheduler.counters.add_task(task)
        elif not task._inputs or task._take_inputs():
            cost, costly = task._cost, scheduler.costly_seconds
            if cost.seconds > costly:
                worker.last_costly_tick = worker.ticks
                if scheduler.pool.has_work():
                    scheduler.pool.notify(urgent=True)
                if scheduler.blas is not None:
                    scheduler.blas.before_task(self, cost)
            elif self.owes_blas and scheduler.blas is not None:
                scheduler.blas.before_task(self, cost)
            if (observer := scheduler.observer) is not None:
                observer.start(task, worker.index)
            self.task = task
            if (context := task._context) is None:
                context = task._context = Context()
            clock = scheduler.clock
            started = clock()
            try:
                if self.variables and task._is_users() and type(task._fn) is not Parked:
                    context.run(adopt, self.variables)
                if task._kwargs:
                    result = context.run(task._fn, *task._args, **task._kwargs)
                elif task._args:
                    result = context.run(task._fn, *task._args)
                else:
                    result = context.run(task._fn)
                if type(result) is CoroutineType:
                    result = advance(self, task, result)
            except BaseException as error:
                try:
                    task._raised(error)
                except MemoryError:
                    task._result, task._exception = _UNRECORDED, error
                scheduler.counters.add_task(task)
                result = task._result
            self.task = context = None
            if self.worker is None:
                self.suspender.end_blocking()
            self.last_ended = ended = clock()
            seconds = ended - started
            # Cheap runs of a cheap callable write nothing, which spares other cores' caches.
            if seconds > costly or cost.seconds > costly / 4:
                # Not `cost`: a task that ran many calls has learned theirs, and has another now.
                task._cost.learn(max(seconds - self.waited, 0.0), costly)
                self.waited = 0.0
            if type(result) is Parked:
                result.commit()
                return
            task._result = result
            del result
            self.worker.tasks_run += 1  # type: ignore[union-attr]
        else:
            scheduler.counters.add_task(task)

        if self.blas_request is not None and not (scheduler.blocked or scheduler.pool.global_queue):
            assert scheduler.blas is not None
            scheduler.blas.release_if_last(self)
        task._fn = task._kwargs = task._context = None
        task._args = ()
        task._done = True
        if (observer := scheduler.observer) is not None:
            observer.finish(task)
        if task._listeners:
            self.between_tasks = not self.callers
            task._announce()
            self.between_tasks = False
        task._cell = task._listeners = EMPTY
        del task  # a failed task's traceback reaches this frame


def _stack_is_deep() -> bool:
    """An inlined task must keep most of the recursion depth that a fresh thread would give it."""
    try:
        sys._getframe(min(sys.getrecursionlimit() // 4, _MAX_INLINE_FRAMES))
    except ValueError:
        return False
    return True
