"""One run's use of standard primitives: who holds which lock, and who waits for what."""

import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from runnext.core.lowlevel import line_text
from runnext.race.actors import Actor
from runnext.race.platform import Aborted, ManagedLock, ManagedThread, calling
from runnext.race.simulation.code_origin import Origin, caller_of
from runnext.race.simulation.primitives.patches import used_outside

if TYPE_CHECKING:
    from runnext.race.simulation.schedule import Simulation

_REAL_POLL = 0.002


class Holding(NamedTuple):
    actor: Actor
    line: str
    is_inner: bool  # a standard primitive took it, and will release it before it returns


class _Wait(NamedTuple):
    subject: object
    is_over: Callable[[], bool]
    gate: ManagedLock


class Waits:
    """The real objects keep their own state, so unmanaged threads can share them.

    A blocked thread is therefore woken by asking its object at each choice. A library's locks block
    and order memory but are no switch points, because a library's first call often differs from
    later ones. Only the running thread writes these fields.
    """

    def __init__(self, simulation: "Simulation") -> None:
        self.holdings: dict[Any, Holding] = {}  # by lock
        self.threads: dict[object, Actor] = {}  # by the `Thread`
        self.waiters: WeakSet[Any] = (
            WeakSet()
        )  # the locks on which its managed threads wait for conditions
        self.has_met_unmanaged = False  # at a primitive that both have used
        self._world = simulation
        self._blocked: dict[ManagedThread, _Wait] = {}
        self._include = simulation.spec.switching.include
        self.switches = simulation.spec.switching.switch != "tasks"

    def users_frame(self, actor: Actor | None, frame: FrameType) -> FrameType | None:
        """The user's frame that uses a primitive, if the run may switch there."""
        if actor is None or not self.switches:
            return None
        frame, origin = caller_of(frame, self._include)
        if origin is not Origin.USER:
            return None
        is_inside = any(x.is_inner and x.actor is actor for x in self.holdings.values())
        return None if is_inside else frame

    def before(self, frame: FrameType, subject: object) -> None:
        actor = self._world.running_actor()
        if (users := self.users_frame(actor, frame)) is not None and actor is not None:
            self._world.preemption.before_sync(actor, users, subject)

    def after(self, frame: FrameType) -> None:
        actor = self._world.running_actor()
        if (users := self.users_frame(actor, frame)) is not None and actor is not None:
            self._world.preemption.after_sync(actor, users)

    def publish(self, subject: object) -> None:
        if (simulation := self._world).is_callers_turn():
            simulation.detector.publish(
                subject, simulation.detector.release(simulation.running_actor())
            )

    def follow(self, subject: object) -> None:
        """Order the caller after all who have published to `subject`.

        If an unmanaged thread has used it too, the caller is assumed to come after everything.
        """
        if (simulation := self._world).is_callers_turn():
            detector, is_shared = simulation.detector, subject in used_outside
            self.has_met_unmanaged |= is_shared
            clock = detector.finished if is_shared else detector.published(subject)
            if (actor := simulation.running_actor()) is None:
                detector.runtime_clock |= clock
            detector.acquire(actor, clock)

    def hold(self, lock: object, frame: FrameType, *, is_inner: bool) -> None:
        if self.switches and (actor := self._world.running_actor()) is not None:
            frame = caller_of(frame, self._include)[0]
            line = line_text(frame.f_code.co_filename, frame.f_lineno)
            self.holdings.setdefault(lock, Holding(actor, line, is_inner))

    def is_held_outside(self, lock: object) -> bool:
        """For a lock that is not free."""
        return lock not in self.holdings and lock in used_outside

    def held_by(self, actor: Actor) -> list[object]:
        return [lock for lock, holding in self.holdings.items() if holding.actor is actor]

    def block(
        self,
        subject: object,
        take: Callable[[], bool],
        is_over: Callable[[], bool],
        timeout: float | None,
    ) -> bool:
        """Let others run until `take()` succeeds. It is tried whenever `is_over()`."""
        simulation, managed = self._world, calling.managed
        assert managed is not None
        deadline = None if timeout is None else simulation.clock() + timeout
        while not take():
            if managed.must_unwind():
                raise Aborted
            left = -1 if deadline is None else deadline - simulation.clock()
            if deadline is not None and left <= 0:
                managed.waited += timeout or 0
                return False
            if not simulation.is_callers_turn():
                time.sleep(_REAL_POLL)
                continue
            gate = ManagedLock(simulation)
            gate.acquire()
            self._blocked[managed] = _Wait(subject, is_over, gate)
            try:
                if not simulation.wait_for(gate, managed, None if deadline is None else left):
                    deadline = simulation.clock()
            finally:
                self._blocked.pop(managed, None)
        return True

    def wake_ready(self) -> None:
        """Asking at each choice also catches a release that no probe saw."""
        for managed, wait in list(self._blocked.items()):
            if managed.is_cancelled or wait.is_over():
                self._blocked.pop(managed, None)
                wait.gate.release()

    def open_gates(self) -> None:
        """The simulation has stopped scheduling, so each blocked thread must poll for itself."""
        for wait in list(self._blocked.values()):
            with suppress(RuntimeError):
                wait.gate.release()

    def free_locks(self, actor: Actor | None = None) -> None:
        """Release `actor`'s locks, or all. A lock left held would block the next run."""
        for lock, holding in {**self.holdings}.items():
            if actor not in (None, holding.actor) or self.holdings.pop(lock, None) is None:
                continue
            try:
                getattr(lock, "_release_save", lock.release)()
            except RuntimeError:  # from Python 3.14, only its owner may
                getattr(lock, "_at_fork_reinit", int)()

    def reason(self, managed: ManagedThread) -> str:
        """What follows "waits at a line" in the report of a deadlock."""
        if (wait := self._blocked.get(managed)) is None:
            return ""
        if (thread := self.threads.get(wait.subject)) is not None:
            return f" for {thread.title} to end"
        if (holding := self.holdings.get(wait.subject)) is None:
            return ""
        if holding.actor is managed.actor:
            return f" for a lock that it took itself at {holding.line}"
        return f" for a lock that {holding.actor.title} took at {holding.line}"

    def has_cycle(self) -> bool:
        """Whether some wait for each other's locks, which nobody outside would put right."""
        awaited = {
            managed.actor: self.holdings[wait.subject].actor
            for managed, wait in self._blocked.items()
            if wait.subject in self.holdings
        }
        awaited = {actor: holder for actor, holder in awaited.items() if actor is not holder}
        while ends := [actor for actor, holder in awaited.items() if holder not in awaited]:
            for actor in ends:
                del awaited[actor]
        return bool(awaited)
