"""The observer that makes each task an actor, and tells the detector what it was given."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from runnext.core.lowlevel import Future, Task, WatchedFailure, WhenAll, label_of
from runnext.memory.layout import Array
from runnext.memory.ordering import ReleaseToken
from runnext.race.actors import Actor, user_line
from runnext.race.detector.reach import call_roots
from runnext.race.detector.regions import anchor_and_owner
from runnext.race.simulation.instrumenting import swap
from runnext.race.untraced import untraced
from runnext.tensor.access import TaskArgument
from runnext.tensor.declared import Declared, DeclaredArgument
from runnext.tensor.runtime.launch import OpLaunch
from runnext_devices.cpu import HOST

if TYPE_CHECKING:
    from runnext.race.simulation.run import Run

# Under a tracer, these would be most of the cost of a task with declared arguments.
swap(Declared, "_bind_call", untraced(vars(Declared)["_bind_call"]))
swap(ReleaseToken, "_finish", untraced(vars(ReleaseToken)["_finish"]))


class TaskObserver:
    """One scheduler's actors. Any thread may add one, and the running thread does the rest."""

    def __init__(self, simulation: "Run") -> None:
        self.simulation = simulation
        self.actors: dict[Future[Any], Actor] = {}  # unfinished
        self.in_order: set[Actor] = set()  # each starts after the one before has ended or waits
        self._last_in_order: Actor | None = None
        self.finished = 0  # the clock of all that they have done
        self._unstarted: dict[Actor, dict[int | str, bool]] = {}  # its declared arguments
        self._shared: dict[Actor, tuple[set[int], list[Array]]] = {}

    @untraced
    def submit(self, task: Task[Any]) -> None:
        simulation = self.simulation
        if isinstance(task, WhenAll) or simulation.is_free_running:
            return
        declared = {
            place: argument
            for place, argument in _arguments(task).items()
            if isinstance(argument, DeclaredArgument | TaskArgument)
        }
        site, label = user_line(sys._getframe()), task._label()
        if task._is_users():
            title = simulation.unique_title(repr(label), site)
            actor = simulation.new_actor(label_of(task._call()[0]), title, f"submitted at {site}")
            if (parent := simulation.running_actor()) is not None:
                roots = call_roots(*task._call())
                given = [
                    (name, x.subject if isinstance(x, DeclaredArgument) else x) for name, x in roots
                ]
                simulation.detector.share(parent, given)
        else:
            actor = simulation.new_actor(label, f"the tensor op {label!r}", f"issued at {site}")
        simulation.opening = simulation.opening or actor.identity
        self.actors[task] = actor
        self._unstarted[actor] = {
            place: isinstance(x, DeclaredArgument) and x.to_write for place, x in declared.items()
        }

    @untraced
    def start(self, task: Task[Any], worker: int) -> None:
        actor, detector = self.simulation.running_actor(), self.simulation.detector
        if actor is None or (declared := self._unstarted.pop(actor, None)) is None:
            return
        if actor in self.in_order:
            actor.clock |= (self._last_in_order or actor).clock
            self._last_in_order = actor
        if not task._is_users():
            detector.declare(actor, _operands(getattr(task._call()[0], "__self__", None)), "")
            return
        arguments = _arguments(task)
        uses = [(arguments[place], writes) for place, writes in declared.items()]
        uses = [(array, writes) for array, writes in uses if isinstance(array, np.ndarray)]
        detector.declare(actor, uses, ", as declared")
        reach = detector.share(actor, call_roots(*task._call()))
        detector.suspect(actor, [array for _, array in reach.arrays])
        # It may be their last user, and they must live until its writes have been seen.
        anchors = [anchor_and_owner(array)[0] for _, array in reach.arrays]
        self._shared[actor] = set(reach.seen), [x for x in anchors if x.base is None]

    @untraced
    def finish(self, task: Task[Any]) -> None:
        actor, simulation = self.actors.pop(task, None), self.simulation
        if isinstance(task._result, WatchedFailure):
            simulation.note_failure(actor, task._result)
        if actor is None:
            return
        self._unstarted.pop(actor, None)
        self.in_order.discard(actor)
        shared, _kept_alive = self._shared.pop(actor, (set(), []))
        if actor is simulation.running_actor():
            outcome = task._result if task._exception is None else task._exception
            simulation.detector.finish(actor, outcome, shared)
            actor.is_finished = True

    def steal(self, thief: int, victim: int, count: int) -> None:
        pass

    @untraced
    def leave(self, actor: Actor) -> None:
        """The actor's thread has stopped running it, because it has ended or is suspended."""
        self.simulation.detector.end_step(actor)
        self.finished |= actor.clock
        if actor.is_finished:
            self.simulation.detector.forget(actor)


def _arguments(task: Task[Any]) -> dict[int | str, Any]:
    _, args, kwargs = task._call()
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def _operands(launch: object) -> list[tuple[Array, bool]]:
    if not isinstance(launch, OpLaunch) or launch.device is not HOST:
        return []
    values = launch.on_host([replica.buffer for replica in launch.replicas])
    first_out = len(launch.bound.inputs)
    return [(x, at >= first_out) for at, x in enumerate(values) if isinstance(x, np.ndarray)]
