"""The real scheduler, with each ready task held at the gate until its world chooses it."""

from dataclasses import replace
from functools import partial
from heapq import heappop
from math import inf
from typing import TYPE_CHECKING, Any

from runnext.core.blas import GOVERNOR
from runnext.core.coroutines import Parked
from runnext.core.costs import Cost
from runnext.core.current import current
from runnext.core.finder import Finder
from runnext.core.process import PROCESS
from runnext.core.run_queue import Ticket
from runnext.core.runner import Runner
from runnext.core.scheduler import Scheduler
from runnext.core.settings import Settings
from runnext.core.task import Task
from runnext.core.worker import Worker
from runnext.race.actors import Actor
from runnext.race.casting import Cast
from runnext.race.world import Offer
from runnext_devices.event import Event

if TYPE_CHECKING:
    from collections.abc import Callable

    from runnext.race.run import Run


class RaceScheduler(Scheduler):
    """Also its own gate. The holder of the baton writes every field added here."""

    def __init__(self, settings: Settings, world: "Run") -> None:
        self.world = world
        self.cast = Cast(world)
        self.chosen: set[Actor] = set()  # queued, with no further choice to be made
        self._line: list[Offer] = []
        self._tickets: dict[Actor, Ticket] = {}  # of those in the line
        self._wants_to_retire = False
        # On one worker, tasks from outside that need nothing start in order, and users count on it.
        self._in_order: dict[Actor, Task[Any]] = {}
        self._last_in_order: Actor | None = None
        internals = replace(settings.internals, platform=world, gate=self, observer=self.cast)
        blas_threads = None if settings.blas_threads is None else 1
        super().__init__(
            replace(settings, inline=False, blas_threads=blas_threads, internals=internals)
        )
        self.costly_seconds = inf  # so nothing is learnt, and `tidy` alone wakes workers
        self.finder = _SteppingFinder(self)
        world.parts.append(self)
        world.schedulers.append(self)

    def submit(self, task: Task[Any], even_if_closed: bool = False) -> None:
        super().submit(task, even_if_closed)
        if task._is_users():  # an op is not yet on record, so its dispatcher pauses instead
            self.world.pause()

    def admit(self, task: Task[Any], release: "Callable[[Task[Any]], None]") -> bool:
        actor = self.cast.actors.get(task)
        if actor is None or self.world.is_dissolved:
            return True
        is_from_outside = current.runner is None or current.runner.scheduler is not self
        if self.settings.workers == 1 and is_from_outside and not task._inputs:
            self._in_order[actor] = task
        else:
            self._offer(actor, task, task._ticket)
        return False

    def enqueue(self, ticket: Ticket, cost: Cost, is_new: bool = False, rank: int = 0) -> None:
        for task in [*ticket]:
            if type(task._fn) is Parked and not self.world.is_dissolved:
                return self._offer(self.cast.actors[task], task, ticket)
        super().enqueue(ticket, cost, is_new, rank)

    def retire_threads(self) -> None:
        """Not while tasks are held, or each would need a new thread."""
        self._wants_to_retire = True
        if self.world.is_dissolved:
            super().retire_threads()

    def join(self) -> None:
        if self.world.gave_up is None:
            super().join()
        self.world.after_shutdown()

    def next_to_await(self) -> Event | None:
        change = None if self.world.gave_up else super().next_to_await()
        if change is None:
            self.world.detector.acquire(self.world.running_actor(), self.cast.finished)
            self.world.after_shutdown()
        return change

    def tidy(self) -> None:
        pool = self.pool
        while True:
            if self._line and not self._tickets[self._line[0].step.actor]:  # cancelled
                with self.world.mutex:
                    del self._tickets[heappop(self._line).step.actor]
            elif self._in_order and self._last_in_order not in self._tickets:
                self._offer_next_in_order()
            else:
                break
        if pool.idle and pool.has_work():
            pool.wake()
        elif (
            self._wants_to_retire
            and not (pool.retiring or self.blocked or self.waits)
            and len(pool.parked) == len(pool.runners)
        ):
            super().retire_threads()

    def line(self) -> list[Offer]:
        return self._line if self.pool.idle else []

    def stalls(self) -> list[str]:
        actors = self.cast.actors
        parked = [task for wait in self.waits for task in wait.tasks if type(task._fn) is Parked]
        return [
            *(f"{actors[task]} awaits something" for task in parked if task in actors),
            *(f"{actors[task]} waits for its inputs" for task in self.blocked if task in actors),
        ]

    def set_free(self) -> None:
        if self.world.gave_up is not None or self.world.is_dismissed:
            PROCESS.schedulers.discard(self)  # or the process would wait for it at exit
        if self.world.is_dismissed:
            self.close(cancel=True)
            for scope in [*self.scopes]:
                scope.disown()
            for runner in self.pool.runners.copy():  # a stuck one would never give it back
                if (claim := runner.blas_claim) is not None:
                    GOVERNOR.drop(claim)
        with self.world.mutex:
            offers, self._line = self._line, []
            in_order, self._in_order = self._in_order, {}
        for offer in offers:
            offer.take()
        for task in in_order.values():
            self.admitted(task)
        if self.pool.has_work():
            self.pool.notify(urgent=True)
        if self._wants_to_retire:
            super().retire_threads()

    def _offer_next_in_order(self) -> None:
        actor = self._last_in_order = next(iter(self._in_order))
        task = self._in_order.pop(actor)
        self.cast.in_order.add(actor)
        self._offer(actor, task, task._ticket)

    def _offer(self, actor: Actor, task: Task[Any], ticket: Ticket) -> None:
        self._tickets[actor] = ticket
        self.world.offer(self._line, actor, partial(self._queue, actor, task))

    def _queue(self, actor: Actor, task: Task[Any]) -> None:
        self.chosen.add(actor)
        self.pool.global_queue.append(self._tickets.pop(actor))
        self.unblock(task)


class _SteppingFinder(Finder):
    """A thread is an actor from claiming a task until it asks for the next, callbacks included."""

    scheduler: RaceScheduler

    def next_task(self, runner: Runner, worker: Worker) -> Task[Any] | None:
        scheduler, world = self.scheduler, self.scheduler.world
        if (actor := world.running_actor()) is not None:
            scheduler.cast.leave(actor)
            world.holder.actor = None
        task = super().next_task(runner, worker)
        if task is None or not world.holds_baton() or task not in scheduler.cast.actors:
            return task
        world.holder.actor = actor = scheduler.cast.actors[task]
        if actor in scheduler.chosen:
            scheduler.chosen.remove(actor)
            world.detector.begin_step(actor)
        else:  # it came round the gate: its turn on a device, or after a bare yield
            world.poll(task)
        return task
