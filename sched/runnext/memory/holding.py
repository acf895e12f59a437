"""Tasks that wait for memory. They are caught as they would start, since most are queued early."""

from collections import deque
from typing import TYPE_CHECKING, Any

from runnext.core.coroutines import Parked
from runnext.core.external import External
from runnext.core.finder import Finder
from runnext.core.runner import Runner
from runnext.core.task import Task
from runnext.core.worker import Worker
from runnext.memory.sizing import SIZEABLE, size_of

if TYPE_CHECKING:
    from runnext.memory.limit import LimitedScheduler

_MANY_READERS = 32  # of one result, each of which is then unlikely to free it


class HoldingFinder(Finder):
    """Holds back *roots*: users' tasks that free no result by ending.

    A held task is back in its ticket, so it can be cancelled, or run by a task that waits for it.
    """

    scheduler: "LimitedScheduler"

    def __init__(self, scheduler: "LimitedScheduler") -> None:
        super().__init__(scheduler)
        self.meter = scheduler.meter
        # Stands among the blocked tasks while any is held, so that shutdown waits.
        self._placeholder = External(scheduler, "memory_limit")
        # Guarded by the transition lock, which a cancel takes too:
        self.is_holding = False
        self.is_overdrawn = False  # nothing else could run, and there has been no room since
        self._followers: deque[Task[Any]] = deque()  # they go on with work that has begun
        self._newcomers: deque[Task[Any]] = deque()
        self._passes: dict[Task[Any], bool] = {}  # queued again; True if it needs no room

    def next_task(self, runner: Runner, worker: Worker) -> Task[Any] | None:
        if not self.is_holding and not self._passes and self.meter.has_room():
            self.is_overdrawn = False
            return super().next_task(runner, worker)
        while True:
            with self.scheduler.transition_lock:
                task = super().next_task(runner, worker)
                if task is None:
                    if runner.worker is None or runner.stepping_down:
                        return None
                    return self._claim_held() if self._may_start_root() else None
                if not self._hold(task):
                    return task
                heir = self._claim_held() if self.meter.has_room() else None
            if self.scheduler.cancelling:  # which may have missed it
                task.cancel()
            if heir is not None:
                return heir

    def held(self) -> list[Task[Any]]:
        return [*self._followers.copy(), *self._newcomers.copy()]

    def first_held(self) -> Task[Any] | None:
        """Under the transition lock."""
        for queue in (self._followers, self._newcomers):
            while queue:
                if queue[0]._ticket:
                    return queue[0]
                queue.popleft()
        if self.is_holding:
            self.is_holding = False
            self.scheduler.unblock(self._placeholder)
        return None

    def has_pass_out(self) -> bool:
        """Under the transition lock."""
        self._passes = {task: is_free for task, is_free in self._passes.items() if task._ticket}
        return bool(self._passes)

    def requeue_first(self, *, needs_no_room: bool) -> None:
        """Under the transition lock."""
        if (task := self.first_held()) is not None:
            self._passes[task] = needs_no_room
            self.scheduler.enqueue(task._ticket, task._cost)
            self.pool.notify(urgent=True)
            (self._followers or self._newcomers).popleft()
            self.first_held()

    def _may_start_root(self) -> bool:
        if self.meter.has_room():
            self.is_overdrawn = False
            return True
        pool = self.pool
        is_alone = len(pool.idle) + 1 >= len(pool.workers) + len(pool.loans)
        return self.is_overdrawn and is_alone and len(pool.suspended) <= len(self.scheduler.waits)

    def _claim_held(self) -> Task[Any] | None:
        while (task := self.first_held()) is not None:
            if task._claim():
                self.first_held()
                return task
        return None

    def _hold(self, task: Task[Any]) -> bool:
        needs_no_room = self._passes.pop(task, None)
        had_turn = needs_no_room is not None
        if needs_no_room or ((had_turn or not self.is_holding) and self.meter.has_room()):
            return False
        if not self._is_root(task):
            return False
        monitor = self.scheduler.monitor
        self.is_holding = True
        self.scheduler.blocked[self._placeholder] = None
        if not (monitor.armed and monitor.running):
            monitor.rouse()
        if not monitor.running:  # there is no thread to see it through
            return False
        task._ticket.append(task)
        if had_turn:
            self._followers.appendleft(task)
        elif task._inputs or vars(task).get("_is_child"):
            self._followers.append(task)
        else:
            self._newcomers.append(task)
        return True

    def _is_root(self, task: Task[Any]) -> bool:
        if not hasattr(task, "_code") or task._device is not None or type(task._fn) is Parked:
            return False
        for source in task._inputs:
            if source._exception is not None:
                return False
            is_hub = vars(source).get("_reader_count", 0) > _MANY_READERS
            if not is_hub and size_of(source._result) >= SIZEABLE:
                return False
        arguments = (*task._args, *(task._kwargs or {}).values())
        return bool(task._inputs) or not any(map(self.meter.counts, arguments))
