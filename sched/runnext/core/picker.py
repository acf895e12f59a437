"""Which task a worker runs next. This is Go's `findRunnable`.

A worker looks in these places, in order:

- The tasks that the waiter whom it works for needs. See `demand.py`.
- Suspended tasks that are ready to resume, since each holds a thread. Queued tasks get a timed
  *fair turn* against them.
- Its `runnext` slot. A chain of tasks from the slot ends after `SLICE_SECONDS`.
- Its own queue, and then the global one. Every `REVIEW_TICKS` tasks it tries the global queue
  first, so that this cannot starve.
- The other workers' queues, of which it steals half. It makes two passes and never spins, since
  under the GIL spinning takes time from useful work.
"""

from typing import TYPE_CHECKING, Any

from runnext.core.run_queue import ClaimCell, steal_order
from runnext.core.task import Task
from runnext.core.worker import ExtraWorker, Worker
from runnext_devices.sync.interrupts import pop_into

if TYPE_CHECKING:
    from runnext.core.runner import Runner
    from runnext.core.scheduler import Scheduler

REVIEW_TICKS = 61  # Go's figure: a prime, so that it falls in step with no pattern of tasks
SLICE_SECONDS = 0.010
_CHEAP_STREAK = 16


class TaskPicker:
    __slots__ = ("_next_fair_turn", "clock", "global_queue", "pool", "scheduler")

    def __init__(self, scheduler: "Scheduler") -> None:
        self.scheduler = scheduler
        self.pool = scheduler.pool
        self.global_queue = scheduler.pool.global_queue
        self.clock = scheduler.platform.clock
        self._next_fair_turn = 0.0  # for queued tasks, against suspended ones; anyone writes it

    def next_task(self, runner: "Runner", worker: Worker) -> Task[Any] | None:
        """Claim a task, or return None if `runner` should park."""
        pool, queue = self.pool, worker.queue
        cells = queue.cells
        global_queue = self.global_queue
        while True:
            worker.ticks = ticks = worker.ticks + 1
            if (demand := worker.demand) is not None and worker.serves_demands:
                if pool.extras and demand.is_open() and self._is_withheld(runner, worker):
                    return None
                if (needed := demand.claim()) is not None:
                    queue.drop_spent_tail()
                    return needed
                worker.demand = None
                if not demand.is_open() and pool.hand_over(runner):
                    return None
            poll_global = False
            if ticks >= worker.next_review:
                if worker.is_restricted:
                    return self._next_restricted(runner, worker)
                if self._should_park(worker):
                    runner.parks_for_gil = True
                    return None
                if pool.extras and self._is_withheld(runner, worker):
                    return None
                poll_global = True
            # What frees a suspended thread goes first, or threads would pile up.
            if pool.resuming:
                if self.fair_turn_is_due():
                    self.postpone_fair_turn()
                    poll_global = bool(ticks & 1)
                elif pool.hand_over(runner):
                    return None

            cell: ClaimCell | None
            from_slot = False
            if queue.slot_full and not poll_global:
                if not worker.slice_end:
                    worker.slice_end = runner.last_ended + SLICE_SECONDS
                    from_slot = True
                elif runner.last_ended < worker.slice_end:
                    from_slot = True
                else:
                    queue.slot_full = False  # which makes it the tail of the queue
                    poll_global = True
            try:
                if from_slot:
                    cell = queue.take_slot()
                elif global_queue and (poll_global or not cells):
                    # One at a time, so that tasks from outside start in the order of submission.
                    cell = global_queue.popleft()
                    if not queue.slot_full:
                        worker.slice_end = 0.0
                elif queue.slot_full:
                    continue
                elif cells:
                    cell = cells.popleft()
                    worker.slice_end = 0.0
                elif (cell := self._steal(worker)) is None:
                    pool.hand_over(runner)
                    return None
                if cell:
                    task: Task[Any] = cell.pop()
                    if from_slot:
                        worker.slot_hits += 1
                    return task
            except IndexError:  # someone else was quicker
                pass

    def next_op(self, runner: "Runner", worker: Worker) -> Task[Any] | None:
        """`next_task` for the time after shutdown has returned, when only tensor ops run.

        A user's task can be queued then only if its `submit` overlapped the shutdown, and is about
        to cancel it and raise. So it is put back in its cell, under the lock that the cancel
        takes.
        """
        while True:
            with self.scheduler.transition_lock:
                task = self.scheduler.next_task(runner, worker)
                if task is None or not task._is_users():
                    return task
                task._unclaim()
            task.cancel()

    def fair_turn_is_due(self) -> bool:
        return self.clock() > self._next_fair_turn

    def restart_fair_turns(self) -> None:
        """Postpone a turn that is long overdue, since it dates from before the present waits."""
        if self.clock() > self._next_fair_turn + SLICE_SECONDS:
            self.postpone_fair_turn()

    def postpone_fair_turn(self) -> None:
        """Each turn may start a task that suspends too, so turns grow rarer as threads pile up."""
        self._next_fair_turn = self.clock() + SLICE_SECONDS * (1 + len(self.pool.suspended) / 4)

    def internal_cell(self) -> ClaimCell | None:
        """The newest queued cell whose task runs none of the user's code."""
        for queue in (self.global_queue, *self.pool.local_queues):
            cells: list[ClaimCell] = [*queue.copy()]  # without the GIL, only `copy` is atomic
            for cell in reversed(cells):
                if not all(task._runs_users_code() for task in [*cell]):
                    return cell
        return None

    def _is_withheld(self, runner: "Runner", worker: Worker) -> bool:
        """Take this worker out of use if an extra one would otherwise exceed `max_workers`."""
        if worker.is_restricted or not self.scheduler.settings.is_bounded:
            return False
        worker.next_review = 0  # so that it asks before each task while an extra worker is out
        return self.pool.withhold(runner)

    def _next_restricted(self, runner: "Runner", extra: Worker) -> Task[Any] | None:
        if extra.demand is not None and extra.demand.needs_users_task():
            return None  # which ends the extra worker, and notes the demand
        taken: list[Task[Any]] = []
        while not self.pool.hand_over(runner) and not self.pool.withheld:
            if (cell := self.internal_cell()) is None:
                break
            if pop_into(taken, cell):
                return taken[0]
        return None

    def _should_park(self, worker: Worker) -> bool:
        """Whether an extra worker's time is up, or this worker only contends for the GIL."""
        if isinstance(worker, ExtraWorker):
            recalled = worker.recalled
            worker.recalled = recalled or worker.single_use
            return recalled
        worker.next_review = worker.ticks + REVIEW_TICKS
        pool = self.pool
        if not self.scheduler.has_gil or len(pool.idle) + 1 >= len(pool.workers):
            return False
        # Under the GIL, two workers with cheap tasks are slower than one.
        seen = worker.others_ticks
        worker.others_ticks = sum(
            other.ticks for other in pool.workers if other is not worker and _runs_cheap(other)
        )
        if worker.others_ticks <= seen or not _runs_cheap(worker):
            return False
        worker.queue.spill()
        return True

    def _steal(self, thief: Worker) -> ClaimCell | None:
        pool, scheduler = self.pool, self.scheduler
        if not any(pool.local_queues):
            return None
        count = len(pool.workers)
        # Slots last: their owners are about to run them, on a warm cache.
        for slot_too in (False, True):
            for index in steal_order(count, scheduler.platform.random_below(count * count)):
                if not pool.local_queues[index]:
                    continue
                loot = pool.workers[index].queue.grab(slot_too=slot_too)
                if not loot:
                    continue
                thief.steals += 1
                thief.slice_end = 0.0
                if (observer := scheduler.observer) is not None:
                    observer.steal(thief.index, index, len(loot))
                for cell in loot[:-1]:
                    thief.queue.put(cell)
                if len(loot) > 1:
                    pool.notify(urgent=False)  # in transit they were in no queue
                return loot[-1]
        return None


def _runs_cheap(worker: Worker) -> bool:
    return worker.ticks - worker.last_costly_tick > _CHEAP_STREAK
