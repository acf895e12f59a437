"""The admission policy that holds each ready task until its simulation chooses it."""

from dataclasses import replace
from functools import partial
from heapq import heappop
from math import inf
from typing import TYPE_CHECKING, Any

from runnext.admission.memory_limit import MemoryLimit
from runnext.core.admission import AdmissionPolicy, NextTask
from runnext.core.blas import GOVERNOR
from runnext.core.current import current
from runnext.core.process import PROCESS
from runnext.core.run_queue import ClaimCell
from runnext.core.runner import Runner
from runnext.core.scheduler import Scheduler
from runnext.core.settings import Settings
from runnext.core.task import Task
from runnext.core.waitable import Waitable
from runnext.core.worker import Worker
from runnext.race.actors import Actor
from runnext.race.simulation.observer import TaskObserver
from runnext.race.simulation.schedule import EnabledStep

if TYPE_CHECKING:
    from runnext.race.simulation.run import Run


def stepped_scheduler(settings: Settings, simulation: "Run") -> Scheduler:
    stepper, internals = Stepper(simulation), settings.internals
    policies = (*simulation.heeded(internals.policies), stepper)
    internals = replace(
        internals,
        platform=simulation,
        policies=policies,
        observer=stepper.observer,
        is_stepped=True,
    )
    blas_threads = None if settings.blas_threads is None else 1
    scheduler = Scheduler(replace(settings, blas_threads=blas_threads, internals=internals))
    scheduler.costly_seconds = inf  # no cost is learnt, and only `quiesce` wakes workers
    simulation.step_sources.append(stepper)
    simulation.schedulers.append(scheduler)
    return scheduler


class Stepper(AdmissionPolicy):
    """Only the running thread writes its fields."""

    def __init__(self, simulation: "Run") -> None:
        self.simulation = simulation
        self.observer = TaskObserver(simulation)
        self.keeps_threads = True  # while tasks are held, or each would need a new thread
        self._chosen: set[Actor] = set()  # queued, with no further choice to be made
        self._enabled: list[EnabledStep] = []
        self._cells: dict[Actor, ClaimCell] = {}  # of the tasks in `_enabled`
        # On one worker, tasks from outside that need nothing start in order, and users count on it.
        self._in_order: dict[Actor, tuple[Task[Any], ClaimCell]] = {}
        self._last_in_order: Actor | None = None

    @property
    def has_given_up(self) -> bool:  # type: ignore[override]
        return self.simulation.gave_up is not None

    def attach(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.keeps_threads = not self.simulation.is_free_running

    def admit(self, task: Task[Any], cell: ClaimCell) -> bool | None:
        actor, scheduler = self.observer.actors.get(task), self._scheduler
        if actor is None or self.simulation.is_free_running:
            return None
        is_from_outside = current.runner is None or current.runner.scheduler is not scheduler
        needs_nothing = not (task._inputs or task._has_started())
        if scheduler.settings.workers == 1 and is_from_outside and needs_nothing:
            self._in_order[actor] = task, cell
        else:
            self._offer(actor, task, cell)
        return False

    def guard(self, next_task: NextTask) -> NextTask:
        return partial(self._next_task, next_task)

    def on_end(self) -> None:
        self.simulation.detector.acquire(self.simulation.running_actor(), self.observer.finished)
        self.simulation.after_shutdown()

    def quiesce(self) -> None:
        scheduler, pool = self._scheduler, self._scheduler.pool
        while True:
            if self._enabled and not self._cells[self._enabled[0].step.actor]:  # cancelled
                with self.simulation.mutex:
                    del self._cells[heappop(self._enabled).step.actor]
            elif self._in_order and self._last_in_order not in self._cells:
                self._offer_next_in_order()
            else:
                break
        for policy in scheduler.policies:
            if isinstance(policy, MemoryLimit) and policy.is_holding:
                self._release_awaited(policy)
        if pool.idle and pool.has_work():
            pool.wake()
        elif (
            scheduler.wants_to_retire
            and not (pool.retiring or scheduler.blocked or scheduler.waits)
            and len(pool.parked) == len(pool.runners)
        ):
            self._let_threads_end()

    def enabled_steps(self) -> list[EnabledStep]:
        return self._enabled if self._scheduler.load.idle_workers() else []

    def stalls(self) -> list[str]:
        actors, scheduler = self.observer.actors, self._scheduler
        parked = {x: wait for wait in scheduler.waits for x in wait.tasks if x._has_started()}
        return [
            *(f"{actors[x]} waits {parked[x].label()}" for x in parked if x in actors),
            *(f"{actors[x]} waits for its inputs" for x in scheduler.blocked if x in actors),
        ]

    def run_freely(self) -> None:
        scheduler, self.keeps_threads = self._scheduler, False
        if self.simulation.gave_up is not None or self.simulation.is_aborted:
            PROCESS.schedulers.discard(scheduler)  # or the process would wait for it at exit
        if self.simulation.is_aborted:
            scheduler.close(cancel=True)
            for scope in [*scheduler.scopes]:
                scope.disown()
            for runner in scheduler.pool.runners.copy():  # a stuck one would never give it back
                if (request := runner.blas_request) is not None:
                    GOVERNOR.drop(request)
        with self.simulation.mutex:
            offers, self._enabled = self._enabled, []
            in_order, self._in_order = self._in_order, {}
        for offer in offers:
            offer.take()
        for task, cell in in_order.values():
            scheduler.release(task, cell)
        scheduler.wake_worker()
        self._let_threads_end()

    def _release_awaited(self, limit: MemoryLimit) -> None:
        """Outside race mode, a waiting task runs these inline whatever the limit, so start them."""
        waits = [runner.suspender.wait for runner in self._scheduler.pool.suspended.copy()]
        stack = [future for wait in waits if wait is not None for future in wait.futures]
        awaited: set[Waitable] = set()
        while stack:
            if (future := stack.pop()) not in awaited:
                awaited.add(future)
                stack += future._prerequisites()
        for task in limit.held():
            if task in awaited and limit.exempt(task):
                self._scheduler.release(task, task._cell, wakes=False)

    def _let_threads_end(self) -> None:
        self.keeps_threads = False
        if self._scheduler.wants_to_retire:
            self._scheduler.retire_threads()

    def _offer_next_in_order(self) -> None:
        actor = self._last_in_order = next(iter(self._in_order))
        task, cell = self._in_order.pop(actor)
        self.observer.in_order.add(actor)
        self._offer(actor, task, cell)

    def _offer(self, actor: Actor, task: Task[Any], cell: ClaimCell) -> None:
        self._cells[actor] = cell
        self.simulation.offer(self._enabled, actor, partial(self._queue, actor, task))

    def _queue(self, actor: Actor, task: Task[Any]) -> None:
        self._chosen.add(actor)
        self._scheduler.release(task, self._cells.pop(actor), wakes=False)

    def _next_task(self, next_task: NextTask, runner: Runner, worker: Worker) -> Task[Any] | None:
        """A thread is an actor from claiming a task until it asks for the next."""
        simulation = self.simulation
        if (actor := simulation.running_actor()) is not None:
            self.observer.leave(actor)
            simulation.running.actor = None
        task = next_task(runner, worker)
        if task is None or not simulation.is_callers_turn() or task not in self.observer.actors:
            return task
        simulation.running.actor = actor = self.observer.actors[task]
        if actor in self._chosen:
            self._chosen.remove(actor)
            simulation.detector.begin_step(actor)
        else:  # it was never offered: its turn on a device, or after a bare yield
            simulation.poll(task)
        return task
