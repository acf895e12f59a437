"""`memory_limit`, which holds back tasks while live results take too much memory.

A task is held as a worker takes it, and not before it is queued: a thousand loaders are in the
queues before the first has a result. When there is room again, the monitor queues one held task,
which then has the *permit*. If waiting for room looks hopeless, `forced_progress.py` lets one start
anyway.

The monitor polls for room while tasks are held. An array can die on any thread, in the garbage
collector or during Ctrl-C, and no Python code of ours should run there.
"""

from collections import deque
from functools import partial
from typing import Any

from runnext.admission.accounting import Meter
from runnext.admission.forced_progress import ForcedProgress
from runnext.core.lowlevel import (
    AdmissionPolicy,
    ClaimCell,
    EventFuture,
    Future,
    NextTask,
    Runner,
    Scheduler,
    Task,
    Worker,
    current,
)
from runnext.memory.sizeof import SIZEABLE, size_of

_MANY_READERS = 32  # of one result, each of which is then unlikely to free it


class MemoryLimit(AdmissionPolicy):
    """Holds back *roots*: users' tasks that free no result by ending.

    A held task is back in its cell, so it can be cancelled, or run for a task that waits for it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def attach(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.meter = Meter(self._limit, scheduler.platform)
        self.headroom = 0  # below these live bytes, a root may start alone; anyone writes it
        self._forced_progress = ForcedProgress(self)
        # Stands among the blocked tasks while any is held, so that shutdown waits.
        self._placeholder = EventFuture(scheduler, "memory_limit")
        # Guarded by the transition lock, which a cancel takes too:
        self.is_holding = False  # also while a permit is out
        self.starts = 0  # of tasks that were held
        self._continuations: deque[ClaimCell] = deque()  # they go on with work that has begun
        self._roots: deque[ClaimCell] = deque()
        self._permit: ClaimCell = []  # of the one that the monitor has queued again
        self._permit_is_free = False  # it needs no room

    def on_submit(self, task: Task[Any]) -> None:
        if not task._is_users():
            return
        task._listen(self.meter)
        if (runner := current.runner) is not None and runner.task is not None:
            vars(task)["_is_child"] = True
        for source in task._inputs:  # a lost update only delays the verdict
            vars(source)["_reader_count"] = vars(source).get("_reader_count", 0) + 1
        for value in _arguments_of(task):
            self.meter.note_reader(value)

    def guard(self, next_task: NextTask) -> NextTask:
        return partial(self._next_task, next_task)

    def held(self) -> list[Task[Any]]:
        cells = (*self._continuations.copy(), *self._roots.copy())
        return [task for cell in cells for task in [*cell]]

    def exempt(self, task: Task[Any]) -> bool:
        """Let a held task start, since another waits for it. False if it was already exempt."""
        is_news = not vars(task).get("_is_exempt")
        vars(task)["_is_exempt"] = True
        return is_news

    def review(self) -> bool:
        """Memory may be freed by any thread, so the monitor looks."""
        if not self.is_holding:
            return False
        with self.scheduler.transition_lock:
            if self._first_held() is None and not self._permit:
                return False
            if self.meter.has_room() and not self._permit:
                self._forced_progress.note_room()
                self.requeue_first(needs_no_room=False)
                return True
        return self._forced_progress.review()

    def _next_task(self, next_task: NextTask, runner: Runner, worker: Worker) -> Task[Any] | None:
        if not self.is_holding and self.meter.has_room():
            self.headroom = 0
            return next_task(runner, worker)
        while True:
            with self.scheduler.transition_lock:
                task = next_task(runner, worker)
                if task is None:
                    if runner.worker is None or runner.parks_for_gil or worker.is_restricted:
                        return None
                    return self._claim_held() if self._may_start_root() else None
                if not self._hold(task, worker):
                    return task
                earlier = self._claim_held() if self.meter.has_room() else None
            if self.scheduler.cancelling:  # which may have missed it
                task.cancel()
            if earlier is not None:
                return earlier

    # The transition lock is held for the rest.

    def has_permit_out(self) -> bool:
        return bool(self._permit)

    def requeue_first(self, *, needs_no_room: bool) -> Task[Any] | None:
        """Queue the first held task, or the one with the permit again."""
        if not self._permit:
            if (cell := self._first_held()) is None:
                return None
            self._permit = cell
            (self._continuations or self._roots).popleft()
        self._permit_is_free = needs_no_room
        task: Task[Any] | None = next(iter([*self._permit]), None)
        self.scheduler.requeue(self._permit, may_add_worker=needs_no_room)
        return task

    def _first_held(self) -> ClaimCell | None:
        for queue in (self._continuations, self._roots):
            while queue:
                if queue[0]:
                    return queue[0]
                queue.popleft()
        if self.is_holding and not self._permit:
            self.is_holding = False
            self.scheduler.unblock(self._placeholder)
        return None

    def _may_start_root(self) -> bool:
        if self.meter.has_room():
            self.headroom = 0
            return True
        load = self.scheduler.load
        return self.meter.live_bytes() < self.headroom and load.is_at_rest(others_awake=1)

    def _claim_held(self) -> Task[Any] | None:
        while (cell := self._first_held()) is not None:
            try:
                task: Task[Any] = cell.pop()
            except IndexError:  # a task that waits for it was quicker
                continue
            self.starts += 1
            self._first_held()
            return task
        return None

    def _hold(self, task: Task[Any], worker: Worker) -> bool:
        """Hold a task that a worker has just taken, if it must wait. Return whether it is held."""
        had_permit = task._ready_cell() is self._permit
        has_room = self.meter.has_room()
        if had_permit:
            self._permit = []
            if has_room or self._permit_is_free:
                self.starts += 1
                return False
        if (has_room and not self.is_holding) or not self._is_root(task):
            return False
        demand = worker.demand
        if vars(task).get("_is_exempt") or (demand is not None and demand.is_for(task)):
            return False  # it takes its waiter's place
        self.is_holding = True
        self.scheduler.block(self._placeholder)
        if not self.scheduler.start_reviews():
            self._first_held()
            return False
        cell = task._unclaim()
        if had_permit:
            self._continuations.appendleft(cell)
        elif task._inputs or vars(task).get("_is_child"):
            self._continuations.append(cell)
        else:
            self._roots.append(cell)
        return True

    def _is_root(self, task: Task[Any]) -> bool:
        if not task._is_users() or task._device is not None or task._has_started():
            return False
        for source in task._inputs:
            if source._exception is not None:
                return False
            is_hub = vars(source).get("_reader_count", 0) > _MANY_READERS
            if not is_hub and size_of(source._result) >= SIZEABLE:
                return False
        values = [value for value in _arguments_of(task) if not isinstance(value, Future)]
        return not any(0 < self.meter.readers_of(value) <= _MANY_READERS for value in values)


def meter_of(scheduler: Scheduler) -> Meter | None:
    return next((x.meter for x in scheduler.policies if isinstance(x, MemoryLimit)), None)


def _arguments_of(task: Task[Any]) -> tuple[Any, ...]:
    _, args, kwargs = task._call()
    return (*args, *kwargs.values())
