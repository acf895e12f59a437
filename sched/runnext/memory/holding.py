"""Tasks that wait for memory. They are caught as they would start, since most are queued early."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from runnext.core.coroutines import Parked
from runnext.core.external import External
from runnext.core.finder import Finder
from runnext.core.future import Future
from runnext.core.run_queue import Ticket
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
        self.overdraft = 0  # below these live bytes, a root may start alone; anyone writes it
        # Guarded by the transition lock, which a cancel takes too:
        self.is_holding = False  # also while a pass is out
        self.starts = 0  # of tasks that were held
        self._followers: deque[Ticket] = deque()  # they go on with work that has begun
        self._newcomers: deque[Ticket] = deque()
        self._pass: Ticket = []  # of the one that the monitor has queued again
        self._pass_is_free = False  # it needs no room

    def next_task(self, runner: Runner, worker: Worker) -> Task[Any] | None:
        if not self.is_holding and self.meter.has_room():
            self.overdraft = 0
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
        tickets = (*self._followers.copy(), *self._newcomers.copy())
        return [task for ticket in tickets for task in [*ticket]]

    def is_at_rest(self, others_awake: int = 0) -> bool:
        """Whether every task that has begun waits for another of ours."""
        pool = self.pool
        return (
            len(pool.idle) + others_awake >= len(pool.workers) + len(pool.loans)
            and all(self._are_ours(each.suspender.awaited) for each in pool.suspended.copy())
            and all(self._are_ours(wait.futures) for wait in [*self.scheduler.waits])
        )

    # The transition lock is held for the rest.

    def has_pass_out(self) -> bool:
        return bool(self._pass)

    def first_held(self) -> Ticket | None:
        for queue in (self._followers, self._newcomers):
            while queue:
                if queue[0]:
                    return queue[0]
                queue.popleft()
        if self.is_holding and not self._pass:
            self.is_holding = False
            self.scheduler.unblock(self._placeholder)
        return None

    def requeue_first(self, *, needs_no_room: bool) -> Task[Any] | None:
        """Queue the first held task, or the one with the pass again."""
        if not self._pass:
            if (ticket := self.first_held()) is None:
                return None
            self._pass = ticket
            (self._followers or self._newcomers).popleft()
        self._pass_is_free = needs_no_room
        task: Task[Any] | None = next(iter([*self._pass]), None)
        self.global_queue.appendleft(self._pass)
        self.pool.notify(urgent=True)
        return task

    def _may_start_root(self) -> bool:
        if self.meter.has_room():
            self.overdraft = 0
            return True
        return self.meter.live_bytes() < self.overdraft and self.is_at_rest(others_awake=1)

    def _are_ours(self, futures: Collection[Future[Any]]) -> bool:
        try:
            first = next(iter(futures), None)
        except RuntimeError:  # the wait is ending
            return False
        return isinstance(first, Task) and first._scheduler is self.scheduler

    def _claim_held(self) -> Task[Any] | None:
        while (ticket := self.first_held()) is not None:
            try:
                task: Task[Any] = ticket.pop()
            except IndexError:  # a task that waits for it was quicker
                continue
            self.starts += 1
            self.first_held()
            return task
        return None

    def _hold(self, task: Task[Any]) -> bool:
        had_turn = task._ticket is self._pass
        has_room = self.meter.has_room()
        if had_turn:
            self._pass = []
            if has_room or self._pass_is_free:
                self.starts += 1
                return False
        if (has_room and not self.is_holding) or not self._is_root(task):
            return False
        monitor = self.scheduler.monitor
        self.is_holding = True
        self.scheduler.blocked[self._placeholder] = None
        if not (monitor.armed and monitor.running):
            monitor.rouse()
        if not monitor.running:  # there is no thread to see it through
            self.first_held()
            return False
        task._ticket.append(task)
        if had_turn:
            self._followers.appendleft(task._ticket)
        elif task._inputs or vars(task).get("_is_child"):
            self._followers.append(task._ticket)
        else:
            self._newcomers.append(task._ticket)
        return True

    def _is_root(self, task: Task[Any]) -> bool:
        if not task._is_users() or task._device is not None or type(task._fn) is Parked:
            return False
        for source in task._inputs:
            if source._exception is not None:
                return False
            is_hub = vars(source).get("_reader_count", 0) > _MANY_READERS
            if not is_hub and size_of(source._result) >= SIZEABLE:
                return False
        values = [value for value in arguments_of(task) if not isinstance(value, Future)]
        return not any(0 < self.meter.readers_of(value) <= _MANY_READERS for value in values)


def arguments_of(task: Task[Any]) -> tuple[Any, ...]:
    return (*task._args, *(task._kwargs or {}).values())
