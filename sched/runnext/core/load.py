"""How busy a scheduler is. Nothing here takes a lock, so answers are rough while tasks move."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from runnext.core.batch import Carrier
from runnext.core.future import CANCELLED
from runnext.core.run_queue import ClaimCell
from runnext.core.task import Task
from runnext.core.waitable import Waitable
from runnext_devices.sync.platform import SYSTEM

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_PROBES = 16


class Load:
    __slots__ = ("_pool", "_scheduler")

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._pool = scheduler.pool

    def idle_workers(self) -> int:
        return len(self._pool.idle)

    def idle_threads(self) -> int:
        return len(self._pool.parked)

    def suspended(self) -> int:
        return len(self._pool.suspended)

    def tasks_run(self) -> int:
        return sum(worker.tasks_run for worker in self._pool.workers)

    def running(self) -> list[Task[Any]]:
        tasks = [runner.task for runner in self._pool.active_runners()]
        return [task for task in tasks if task is not None]

    def started(self) -> list[Task[Any]]:
        """The tasks that have a thread, whether they run or wait."""
        stacks = [(*runner.callers, runner.task) for runner in self._pool.runners.copy()]
        return [task for stack in stacks for task in stack if task is not None]

    def unstarted(self) -> list[Task[Any]]:
        """Blocked ones come first, or failing their inputs would move them out of sight."""
        tasks = [*self._held(), *self._scheduler.blocked]
        for queue in (self._pool.global_queue, *self._pool.local_queues):
            tasks += [task for cell in queue.copy() for task in [*cell]]
        return tasks + self._held()  # again, as one may have been set aside meanwhile

    def unfinished(self) -> list[Task[Any]]:
        parked = [wait.tasks[-1] for wait in [*self._scheduler.waits]]
        return [*self.unstarted(), *self.started(), *parked]

    def blocked(self) -> int:
        """Tasks behind their inputs or a policy, and work on devices."""
        return len(self._scheduler.blocked)

    def backlog(self) -> int:
        """Calls of maps that are queued with no cell of their own."""
        return sum([batch.backlog() for batch in [*self._scheduler.batches]])

    def has_queued_task(self) -> bool:
        queues = (self._pool.global_queue, *self._pool.local_queues)
        return any(_estimate_full_cells(queue) or any(queue.copy()) for queue in queues)

    def estimate_queued(self) -> float:
        """How many tasks are queued, in a time that does not grow with their number."""
        queues = (self._pool.global_queue, *self._pool.local_queues)
        return sum(map(_estimate_full_cells, filter(None, queues))) + self.backlog()

    def counts(self) -> dict[str, int]:
        """How many tasks are in each state."""
        pool = self._pool
        queues = (pool.global_queue, *pool.local_queues)
        return {
            "running": len(self.running()),
            "queued": sum(sum(map(bool, queue.copy())) for queue in queues) + self.backlog(),
            "waiting": self.blocked() + self.suspended(),
        }

    def is_busy(self) -> bool:
        scheduler, pool = self._scheduler, self._pool
        is_asleep = len(pool.parked) == len(pool.runners) and len(pool.idle) >= len(pool.workers)
        return bool(not is_asleep or scheduler.blocked or scheduler.waits or pool.has_work())

    def is_over(self) -> bool:
        """Whether it has been shut down or dropped, and has nothing left to do."""
        return self._pool.retiring and not (self._pool.runners or self._scheduler.blocked)

    def is_at_rest(self, others_awake: int = 0) -> bool:
        """Whether every task that has begun waits for another of the same scheduler."""
        pool = self._pool
        if len(pool.idle) + others_awake < len(pool.workers) + len(pool.extras):
            return False
        waits = [runner.suspender.wait for runner in pool.suspended.copy()]
        waits += [*self._scheduler.waits]
        return all(wait is not None and self._are_ours(wait.futures) for wait in waits)

    def _held(self) -> list[Task[Any]]:
        return [task for policy in self._scheduler.policies for task in policy.held()]

    def _are_ours(self, futures: Collection[Waitable]) -> bool:
        try:
            first = next(iter(futures), None)
        except RuntimeError:  # the wait is ending
            return False
        return first is not None and first._scheduler is self._scheduler


class Counters:
    """Failures, cancellations and time spent queued. A task that succeeds touches none of this."""

    __slots__ = ("_load", "_lock", "cancellations", "failures", "queued_seconds")

    def __init__(self, load: Load) -> None:
        self._load = load
        self._lock = SYSTEM.reentrant_lock()  # not the platform's, as it orders nothing
        self.failures = self.cancellations = 0  # guarded by the lock
        self.queued_seconds = 0.0  # the monitor writes it

    def add_task(self, task: Task[Any]) -> None:
        """For a task that may not have succeeded, once its outcome is stored."""
        is_call = task.has_call() if type(task) is Carrier else task._runs_users_code()
        if is_call and task._exception is not None:
            self.add(task._exception, 1)

    def add(self, error: BaseException, tasks: int) -> None:
        with self._lock:
            if error is CANCELLED:
                self.cancellations += tasks
            else:
                self.failures += tasks

    def sample_queues(self, seconds: float) -> None:
        """Called at each visit of the monitor, with the time since its last.

        By Little's law the tasks' waits add up to the queues' length over time, so no task need
        read a clock.
        """
        self.queued_seconds += seconds * self._load.estimate_queued()


def _estimate_full_cells(queue: deque[ClaimCell]) -> float:
    """A task that is cancelled, or taken by a waiter, leaves its empty cell in the queue."""
    length = len(queue)
    step = length // _PROBES + 1
    try:
        probes = [bool(queue[index]) for index in range(step // 2, length, step)]
    except IndexError:  # it is shrinking, so workers are clearing out the empty ones
        return len(queue)
    return length * sum(probes) / max(len(probes), 1)
