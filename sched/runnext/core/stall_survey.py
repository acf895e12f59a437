"""Whether some tasks, and all that they are known to wait for, are stuck.

A task *moves* if time alone can take it further: it computes, sleeps, does I/O, or waits for a
timer, a device, another pool or a task that moves. Otherwise it has a *mark*, such as its thread's
CPU time, which changes if it takes a step. So two surveys with equal marks show that nothing
happened between them.

A survey follows waits across executors, and stops at the first thing that moves. So unrelated work
cannot hide a stall, and a busy executor costs next to nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from runnext.core.coroutines import Parked
from runnext.core.future import Future
from runnext.core.lock_waits import Blockage, blockage_of
from runnext.core.runner import Runner
from runnext.core.scope import Scope
from runnext.core.stacks import Frame, frames_by_thread, innermost_frames
from runnext.core.task import Task
from runnext.core.waitable import Wait
from runnext.core.waiter import Waiter
from runnext_devices.sync.service_thread import any_device_is_busy
from runnext_devices.sync.timers import timer_heap
from runnext_devices.sync.waiting import Latch, bystanders, sleeping

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

# What something needs before it can go on, or None if it moves.
_Needs = Iterable[object] | None


class BusyThreads(NamedTuple):
    """Stands for a scheduler's busy threads, or only for those that hold its workers."""

    scheduler: "Scheduler"
    with_workers: bool


class PlainThread(NamedTuple):
    ident: int


class WholeProcess:
    """The class itself is the node. A wait for an unknown thread moves if anything does."""


@dataclass
class StuckSet:
    """All that a survey has visited, none of which moves."""

    seen: set[object] = field(default_factory=set)
    marks: dict[ref[Any], object] = field(default_factory=dict)  # weak, to keep no result alive
    has_lock_wait: bool = False


class Survey:
    """A view of the schedulers at one moment. It takes no lock."""

    def __init__(self, schedulers: "list[Scheduler]") -> None:
        self._schedulers = schedulers

    def find_stuck(self, roots: Iterable[object]) -> StuckSet | None:
        """None if anything moves. A root is a future, a scope, `BusyThreads` or a `PlainThread`."""
        found = StuckSet()
        for root in roots:
            frontier = [root]
            while frontier:
                if (node := frontier.pop()) not in found.seen:
                    found.seen.add(node)
                    if (needs := self._needs(node, found)) is None:
                        return None
                    frontier += needs
        return found

    def has_working_task(self) -> bool:
        """Whether any task in the process moves."""
        needs = (self._of_runner(x, StuckSet()) for x in self._runners.values())
        is_still = cache(lambda: self.find_stuck([WholeProcess]) is not None)
        return any(x is None or (WholeProcess in x and not is_still()) for x in needs)

    def _needs(self, node: object, found: StuckSet) -> _Needs:
        if isinstance(node, Future):
            return () if node._done else self._of_future(node, found)
        if isinstance(node, Runner):
            return self._of_runner(node, found)
        if isinstance(node, Scope):
            return node.members()
        if isinstance(node, BusyThreads):
            pool = node.scheduler.pool
            runners = pool.active_runners() if node.with_workers else pool.runners.copy()
            return runners.difference([*pool.parked])
        if node is WholeProcess:
            return self._of_process()
        assert isinstance(node, PlainThread)
        if (sleep := sleeping().get(node.ident)) is None:
            return self._of_blocked(node.ident, None)
        return self._of_latch(sleep[0])

    def _of_latch(self, latch: Latch) -> _Needs:
        """A plain thread keeps no record of its wait, but what it waits for lists its latch."""
        if latch.is_set or self._is_device_busy:
            return None
        return [x for x in self._unfinished if id(latch) in map(id, [*x._listeners])]

    def _of_process(self) -> _Needs:
        if self._is_device_busy or timer_heap().is_awaited():
            return None
        needs: list[object] = [*self._unfinished]
        needs += [BusyThreads(each, False) for each in self._schedulers]
        ignored = {get_ident(), *bystanders.copy()}
        for ident, frames in self._stacks.items():
            if ident not in ignored and not (frames and frames[0].is_ours()):
                needs.append(PlainThread(ident))
        return needs

    def _of_blocked(self, ident: int, task: Task[Any] | None) -> _Needs:
        """Whole stacks cost more, and most looks end at a thread that plainly moves."""
        if (innermost := self._innermost.get(ident)) is None or not blockage_of([innermost], task):
            return None
        if (blockage := blockage_of(self._stacks.get(ident) or [innermost], task)) is None:
            return None
        # A stack does not say which thread is awaited, so such a wait is stuck only if all are.
        return [WholeProcess] * (blockage is Blockage.THREAD)

    def _of_future(self, future: Future[Any], found: StuckSet) -> _Needs:
        if (scheduler := future._scheduler) is None:
            found.marks[ref(future)] = None
            return () if future._is_bare and not self._is_device_busy else None
        groups = self._groups.get(future, ())
        if (runner := self._runners.get(future)) is not None:
            return [*groups, runner]
        if isinstance(future, Task) and type(parked := future._fn) is Parked:
            until = parked.latch if isinstance(parked.latch, Waiter) else parked.until
            if until is None or parked.latch.is_set:
                return [BusyThreads(scheduler, True)]
            found.marks[ref(future)] = ref(until)
            needs = self._of_wait(parked)
            return None if needs is None else [*groups, *needs]
        if inputs := [source for source in future._prerequisites() if not source._done]:
            return inputs
        if not future._cell:  # a device, a cluster or a policy will end it
            return None
        if future._ready_cell():
            return [BusyThreads(scheduler, True)]
        # A policy holds it.
        return None if self._is_device_busy else [BusyThreads(scheduler, False)]

    def _of_runner(self, runner: Runner, found: StuckSet) -> _Needs:
        task, wait, scheduler = runner.task, runner.suspender.wait, runner.scheduler
        found.marks[ref(task or scheduler)] = _cpu_seconds(runner)
        if wait is not None and wait.is_endless:
            return None if wait.latch.is_set else self._of_wait(wait)
        if (needs := self._of_blocked(scheduler.pool.thread_ids.get(runner, 0), task)) is None:
            return None
        found.has_lock_wait = True
        return needs if task is None else [*needs, task]

    def _of_wait(self, wait: Wait) -> _Needs:
        sources: list[object] = [*wait.futures]
        if isinstance(latch := wait.latch, Waiter):
            if latch in self._alarms or latch.scope in self._alarms:
                return None
            sources = [case.source for case in latch.cases if case.source is not None]
            if not sources:
                return ()
        futures = [source for source in sources if isinstance(source, Future)]
        has_event = not futures or len(futures) < len(sources)
        return None if has_event and self._is_device_busy else futures

    @cached_property
    def _innermost(self) -> dict[int, Frame]:
        return innermost_frames()

    @cached_property
    def _stacks(self) -> dict[int, list[Frame]]:
        return frames_by_thread()

    @cached_property
    def _unfinished(self) -> list[Task[Any]]:
        return [task for each in self._schedulers for task in each.load.unfinished()]

    @cached_property
    def _runners(self) -> dict[object, Runner]:
        runners = [runner for each in self._schedulers for runner in each.pool.runners.copy()]
        return {task: x for x in runners for task in (*x.callers, x.task) if task is not None}

    @cached_property
    def _groups(self) -> dict[object, list[Scope]]:
        """The open groups, by the task that opened them. It waits for one member at a time."""
        groups: dict[object, list[Scope]] = {}
        for scheduler in self._schedulers:
            for scope in [*scheduler.scopes]:
                groups.setdefault(scope.owner, []).append(scope)
        return groups

    @cached_property
    def _alarms(self) -> set[object]:
        """Among them are the waits and the scopes that a timeout will end."""
        return {alarm for _, _, alarm in [*timer_heap()._entries]} - {None}

    @cached_property
    def _is_device_busy(self) -> bool:
        return any_device_is_busy()


def _cpu_seconds(runner: Runner) -> float | None:
    """A blocked thread uses none at all."""
    try:
        return None if runner._cpu_clock is None else runner._cpu_clock()
    except OSError:  # it has ended
        return None
