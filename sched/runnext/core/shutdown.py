"""How a scheduler ends: it refuses new tasks, fails those that cannot run, and waits for the rest.

A submit queues its task and then reads `closed`. A shutdown sets `closed` and then looks for tasks.
So either the submit withdraws its task and raises, or the shutdown sees the task.

Likewise, a thread that waits for the end adds an event to `joiners` and then looks for unfinished
work. Whoever finishes the last of that work then settles the events.
"""

from concurrent.futures.thread import BrokenThreadPool
from typing import TYPE_CHECKING, Any

from runnext.core.current import current
from runnext.core.future import CANCELLED, Future
from runnext.core.process import PROCESS
from runnext.core.task import Task
from runnext.core.waiter import INTERRUPTED, Waiter
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.event import Event
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

NO_THREAD = "cannot run the task: the system will not start a thread"


class Shutdown:
    """The flags that every submit reads, such as `closed`, are fields of the scheduler itself."""

    __slots__ = ("_initializer_error", "_refuses_own_tasks", "_scheduler", "is_giving_up")

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        # Any thread sets these two, and none clears them.
        self._refuses_own_tasks = False
        self._initializer_error: BaseException | None = None
        self.is_giving_up = False  # set under the transition lock, and cleared by that thread

    def begin(self, *, cancel: bool) -> None:
        scheduler = self._scheduler
        if cancel:
            self._refuses_own_tasks = scheduler.cancelling = True
        scheduler.closed = True
        for task, start in {**scheduler.deferred}.items():
            if not (cancel and task.cancel()):
                start()
        if cancel:
            self._fail_unstarted(CANCELLED)
            for task in (*scheduler.blocked, *[x.task for x in scheduler.pool.runners.copy()]):
                if task is not None:
                    task._stop_early()
            self._cancel_waits()
        scheduler.retire_threads()

    def on_initializer_error(self, error: BaseException) -> None:
        """As in `ThreadPoolExecutor`, pending tasks and later submits get `BrokenThreadPool`."""
        logger.critical("exception in initializer", exc_info=error)
        self._initializer_error = error
        self._refuses_own_tasks = self._scheduler.closed = True
        self._fail_unstarted(self._refusal())
        self._scheduler.retire_threads()

    def refuse_if_closed(self, task: Task[Any]) -> None:
        """The scheduler's own running tasks may still submit, so that nested work can finish."""
        scheduler, runner = self._scheduler, current.runner
        ours = runner is not None and runner.scheduler is scheduler and runner.task is not None
        if scheduler.closed and (self._refuses_own_tasks or not ours) and task.cancel():
            raise self._refusal()

    def fail_if_no_thread(self) -> None:
        """If work is queued and the system will start no thread, fail it, or it would hang."""
        pool = self._scheduler.pool
        with self._scheduler.transition_lock:
            if self.is_giving_up or pool.runners or not pool.has_work() or pool.wake():
                return
            self.is_giving_up = True  # each failure queues its dependants, which leads here
        try:
            self._fail_unstarted(RuntimeError(NO_THREAD))
            pool.drop_spent_head()
        finally:
            self.is_giving_up = False
        self.tell_joiners()

    def wait(self) -> None:
        """After `begin`: block until every task has finished and every thread has ended."""
        scheduler = self._scheduler
        while (change := self.next_to_await()) is not None:
            if (tracer := scheduler.tracer) is None:
                self._await(change)
            else:
                tracer.wait((), self._await, change)
        if self._has_policy_given_up():
            return
        with scheduler.pool.lock:
            threads = [*scheduler.pool.threads, scheduler.monitor.thread]
        for thread in threads:
            if thread is not None:
                thread.join()

    def next_to_await(self) -> Event | None:
        """After `begin`: None if every task has finished, or else an event to ask again after."""
        if not self._has_policy_given_up() and (change := self._next_change()) is not None:
            self._scheduler.stalls.watch_end("shutdown")
            return change
        for policy in self._scheduler.policies:
            policy.on_end()
        return None

    def on_thread_exit(self) -> None:
        """A retiring thread has left. The next one may follow, and the last one ends `wait`."""
        pool = self._scheduler.pool
        for runner in pool.parked[-1:]:
            runner.parker.unpark()
        if not pool.runners:
            self._scheduler.monitor.parker.unpark()
            self.tell_joiners()

    def tell_joiners(self) -> None:
        joiners = self._scheduler.joiners
        for change in [*joiners]:
            change.settle()
            joiners.pop(change, None)

    def _next_change(self) -> Event | None:
        scheduler = self._scheduler
        if current.runner is not None and current.runner.scheduler is scheduler:
            raise RuntimeError("a task cannot wait for its own executor; use shutdown(wait=False)")
        pool, change = scheduler.pool, Event(_platform=scheduler.platform)
        scheduler.joiners[change] = None
        self.fail_if_no_thread()
        # With no thread, and none able to start, tasks move only from left to right here.
        with pool.lock:
            if pool.runners or scheduler.blocked or scheduler.waits or pool.has_work():
                return change
            scheduler.has_ended = True
        scheduler.joiners.pop(change, None)
        scheduler.monitor.parker.unpark()
        return None

    def _await(self, change: Event) -> None:
        if (runner := current.runner) is None or runner.scheduler.is_stepped:
            change.wait()
            return
        latch, end = Latch(self._scheduler.platform), _End(self._scheduler)
        change._subscribe(latch.set)
        runner.suspender.suspend(latch, None, (end,), end)

    def _has_policy_given_up(self) -> bool:
        return any(policy.has_given_up for policy in self._scheduler.policies)

    def _cancel_waits(self) -> None:
        """After `cancelling` is set. A task publishes its wait, and then reads that flag."""
        scheduler = self._scheduler
        waiters = [x for x in [*PROCESS.deadlock_watch.waiters] if x.scheduler is scheduler]
        waiters += [x.latch for x in [*scheduler.waits] if isinstance(x.latch, Waiter)]
        for waiter in waiters:
            waiter.decide(INTERRUPTED)

    def _fail_unstarted(self, error: BaseException) -> None:
        # Batches come first, as running carriers keep replacing the queued ones.
        for batch in [*self._scheduler.batches]:
            batch.drop(error)
        for task in self._scheduler.load.unstarted():
            task._settle_unstarted(error)

    def _refusal(self) -> RuntimeError:
        if self._initializer_error is None:
            when = "interpreter shutdown" if PROCESS.is_exiting else "shutdown"
            return RuntimeError(f"cannot schedule new futures after {when}")
        error = BrokenThreadPool("a thread initializer failed, so the executor is no longer usable")
        error.__cause__ = self._initializer_error
        return error


class _End(Future[None]):
    """Tells another executor's task, which waits for a shutdown, what that depends on."""

    def __init__(self, scheduler: "Scheduler") -> None:
        super().__init__()
        self._scheduler = scheduler

    def _label(self) -> str:
        return "shutdown"

    def _prerequisites(self) -> list[Task[Any]]:
        return [] if self._scheduler is None else self._scheduler.load.unfinished()
