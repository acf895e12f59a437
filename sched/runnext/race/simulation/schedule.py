"""One schedule: which step comes next.

runnext's own threads run first, in a fixed order, until all of them sleep. Only then does the
strategy choose, among the steps of actors. So a schedule says nothing of workers, queues or
threads.

When no step is enabled, an actor that polls runs again. Failing that, virtual time jumps to the
next timeout. Failing that too, the run is deadlocked, unless an unmanaged thread ends the wait.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from types import CodeType
from typing import NamedTuple, Protocol

from runnext.core.lowlevel import Frame, frames_by_thread
from runnext.race.actors import Actor, Step, Touch, next_step, user_line_in
from runnext.race.detector.happens_before import Detector
from runnext.race.findings import FailureKind, Finding
from runnext.race.platform import DeterministicPlatform, ManagedThread, Mutex, OwnThread, calling
from runnext.race.simulation.lines.preemption import Preemption
from runnext.race.simulation.primitives.waits import Waits
from runnext.race.strategies import ScheduleSpec
from runnext.race.untraced import untraced
from runnext_devices.sync.timers import THREAD_NAME

MAX_STEPS = 200_000
_POLL_PAUSE = 0.001
_FAILED_POLLS = 20  # after which time skips to the next timeout
_WORK_BETWEEN_POLLS = 10e-6
_MAX_LINES = 12
_MAX_IDLE_TURNS = 20_000  # of loops that wait, while nothing else happens
_UNMANAGED_POLL = 0.0002
_LONGEST_PAUSE = 0.05


class EnabledStep(NamedTuple):
    rank: float
    age: int
    serial: int
    step: Step
    take: Callable[[], ManagedThread | None]  # gives the managed thread that is to run, if any


class _Poller(NamedTuple):
    managed: ManagedThread
    seconds: float | None  # of virtual time that its turn has taken; None if it only asks
    is_waiting: bool = False  # in a loop of the user's that gets nothing done
    pause: float = 0.0  # real seconds to leave to threads outside, if there are any


class StepSource(Protocol):
    """A scheduler or a simulated device."""

    def quiesce(self) -> None:
        """Do what needs no choice. Called when no thread can run."""

    def enabled_steps(self) -> list[EnabledStep]:
        """A heap of the steps that it could take now."""

    def stalls(self) -> list[str]:
        """For the report of a deadlock."""

    def run_freely(self) -> None:
        """The simulation has stopped scheduling, so let go of whatever is held back."""


class Simulation(DeterministicPlatform):
    def __init__(self, spec: ScheduleSpec, timeout: float, *, is_explored: bool) -> None:
        super().__init__()
        self.follow(spec)
        self.is_explored = is_explored  # True in a search, and False under `race=`
        self.timeout = timeout  # in real seconds, for a step, or a wait on an unmanaged thread
        self.grace = timeout  # replaces it when no unmanaged thread is expected
        self.expects_unmanaged = False  # any thread may set it
        self.interrupt_first: Callable[[], None] | None = None  # if the first thread can be
        self.gave_up: Finding | None = None  # set once, under the mutex
        # The running thread writes the rest; the heaps are also guarded by the mutex.
        self.findings: list[Finding] = []
        self.detector = Detector(self.findings, compares_runs=is_explored)
        self.step_sources: list[StepSource] = []
        self.trace: list[Step] = []
        self.opening = 0  # the identity of the first task
        self.task_numbers = count()
        self.preemption = Preemption(self)
        self.waits = Waits(self)
        self.switches = 0  # steps by another actor than the one before
        self.unmanaged_names: set[str] = set()  # of threads that began during the run
        self.progress = 0  # for the watchdog
        self.is_idle = False
        self._ages, self._serials = count(), count()
        self._titles: Counter[tuple[str, str]] = Counter()  # guarded by the mutex
        self.first.actor = Actor(0, next(self._ages), "the submitting code")
        self._outside = Actor(1, next(self._ages), "another thread")
        self._runtime_threads: deque[ManagedThread] = deque()
        self._resumptions: list[EnabledStep] = []
        self._pollers: deque[_Poller] = deque()
        self._asking_again: set[Actor] = set()
        self._draining: ManagedThread | None = None
        self._is_choosing = False
        self._idle_polls = 0  # since the last step
        self._threads_before = set(threading.enumerate())

    def follow(self, spec: ScheduleSpec) -> None:
        self.spec, self._rank = spec, spec.ranking()

    def running_actor(self) -> Actor | None:
        is_running = calling.managed is self.running and not (
            self.is_free_running or self._is_choosing
        )
        return self.running.actor if is_running else None

    def is_callers_turn(self) -> bool:
        return calling.managed is self.running and not self.is_free_running

    def unique_title(self, title: str, site: str = "") -> str:
        """Numbers the later uses of a title at one site, so that a report tells them apart."""
        with self.mutex:
            self._titles[title, site] += 1
            number = self._titles[title, site]
        return title if number == 1 else f"{title} #{number}"

    def new_actor(self, kind: str, title: str, site: str = "") -> Actor:
        """A child of the calling actor, which comes after all that its parent has done."""
        parent = self.running_actor()
        with self.mutex:
            identity = (parent or self._outside).child_identity(kind)
            actor = Actor(identity, next(self._ages), title, site)
        if parent is not None:
            actor.come_after(parent)
        actor.clock = self.detector.release(parent) if parent else self.detector.finished
        return actor

    def offer(
        self, heap: list[EnabledStep], actor: Actor, take: Callable[[], ManagedThread | None]
    ) -> None:
        """Enable the next step of `actor`. `take` is called when the schedule chooses it."""
        with self.mutex:
            step = next_step(actor)
            heappush(
                heap, EnabledStep(self._rank(step), actor.age, next(self._serials), step, take)
            )

    def preempt(
        self, actor: Actor, line: tuple[CodeType, int] | None, site: int, touches: list[Touch]
    ) -> None:
        """End the calling actor's step and offer its next, which is cheap if it is chosen."""
        managed, step = self.running, next_step(actor)
        step.line, step.site, step.touches = line, site, touches
        if self.waits.holdings:
            step.locks = frozenset(map(self.preemption.objects.number, self.waits.held_by(actor)))
        offer = EnabledStep(self._rank(step), actor.age, next(self._serials), step, lambda: managed)
        self._is_choosing = True
        try:
            self._quiesce()
            with self.mutex:
                is_next = not self._runtime_threads and self._is_best(offer)
                if not is_next:
                    heappush(self._resumptions, offer)
            if is_next:
                self._count(step)
        finally:
            self._is_choosing = False
        if not is_next:
            self.yield_turn(managed)

    def give_way(self, seconds: float, *, is_waiting: bool, pause: float = _POLL_PAUSE) -> None:
        """The calling actor goes round a loop, and comes after the next step of any other."""
        self._pollers.append(_Poller(self.running, seconds, is_waiting, pause * is_waiting))
        self.yield_turn(self.running)

    @untraced
    def pause(self) -> None:
        """End the calling actor's step."""
        if (actor := self.running_actor()) is not None and not self._must_go_on(actor):
            self.detector.release(actor)
            self.preempt(actor, None, -1, [])

    def choose_among(self, count: int) -> int:
        """Let the schedule pick a number. Each is a step, and those after the first do nothing."""
        actor, managed = self.running_actor(), self.running
        if count < 2 or actor is None or self._must_go_on(actor):
            return 0
        taken: list[int] = []

        def take(number: int) -> ManagedThread | None:
            taken.append(number)
            return managed if len(taken) == 1 else None

        for number in range(count):
            self.offer(self._resumptions, actor, partial(take, number))
        self.yield_turn(managed)
        return taken[0] if taken else 0

    def poll(self, subject: object, *, patience: int = 1, is_working: bool = False) -> None:
        """The caller asks whether `subject` is done. Past `patience` times, others go first."""
        if (actor := self.running_actor()) is None or self._must_go_on(actor):
            return
        actor.polls[subject] = asked = actor.polls.get(subject, 0) + 1
        if asked <= patience:
            self.pause()
        else:
            self._pollers.append(_Poller(self.running, _WORK_BETWEEN_POLLS if is_working else None))
            self.yield_turn(self.running)

    def drain(self) -> None:
        """For the first managed thread: return when nothing else is left to happen."""
        if self.is_callers_turn():
            self._draining = self.first
            self.yield_turn(self.first)

    def give_up(self, finding: Finding, *, abort: bool = True) -> None:
        with self.mutex:
            if self.is_free_running:
                return
            self.gave_up = finding
            self.findings.append(finding)
        self.run_freely(abort=abort)

    def is_kept_waiting(self) -> bool:
        """For the watchdog. Under `race=`, the first thread may idle while nothing else is due."""
        if self.is_idle or self.is_free_running:
            return False
        is_first = self.running is self.first and not self._idle_polls
        return self.is_explored or not is_first or self._can_proceed()

    def abandon(self) -> None:
        """In a forked child, where no other managed thread lives on."""
        self.mutex = Mutex()
        self.managed_threads, self.step_sources = {}, []
        self.run_freely()
        self.leave()

    def run_freely(self, *, abort: bool = False) -> None:
        super().run_freely(abort=abort)
        self.waits.open_gates()
        for source in self.step_sources:
            source.run_freely()

    def on_runnable(self, managed: ManagedThread) -> None:
        if managed.actor is None:
            self._runtime_threads.append(managed)
        else:
            self.offer(self._resumptions, managed.actor, lambda: managed)

    @untraced
    def yield_turn(self, managed: ManagedThread) -> None:
        actor = self.running_actor()
        if actor is not None:
            self.detector.end_step(actor)
        super().yield_turn(managed)
        if actor is not None and not self.is_free_running:
            self.detector.begin_step(actor)

    def choose(self) -> ManagedThread | None:
        self._is_choosing = True  # what happens meanwhile is no actor's doing
        try:
            managed = None
            while managed is None and not self.is_free_running:
                managed = self._advance()
            return managed
        finally:
            self._is_choosing = False

    def _must_go_on(self, actor: Actor) -> bool:
        """With `switch="tasks"`, an actor that holds a lock must go on, or others would block."""
        return not self.waits.switches and self.detector.holds_lock(actor)

    def _quiesce(self) -> None:
        if not self._runtime_threads:
            self.waits.wake_ready()
            for source in self.step_sources:
                source.quiesce()

    def _advance(self) -> ManagedThread | None:
        self._quiesce()
        if self._runtime_threads:
            return self._runtime_threads.popleft()
        if (offer := self._best_offer()) is not None:
            self._count(offer.step)
            return offer.take()
        timer = self.next_timer()
        if timer is not None and (not _is_users_timeout(timer[1]) or timer[0] <= self.now):
            self.fire(*timer)
        elif self._pollers and (timer is None or not self._polls_keep_failing()):
            return self._resume(self._pollers.popleft(), has_timer=timer is not None)
        elif timer is not None:
            is_virtual = self.is_explored or timer[1].actor is None
            if not self._wait_for_unmanaged(timer[0] - self.now, 0 if is_virtual else self.grace):
                if timer[1].actor is None:
                    self._idle_polls = 0  # an alarm takes no step, but may be what pollers want
                self.fire(*timer)
        elif self._draining is not None:
            draining, self._draining = self._draining, None
            return draining
        elif not self._wait_for_unmanaged(0 if self._has_failed() else self.timeout, self.grace):
            self.give_up(self._deadlock())
        return None

    def _resume(self, poller: _Poller, *, has_timer: bool) -> ManagedThread:
        """Run a poller again, since nobody else has a step to take."""
        self._idle_polls += 1
        self.now += _POLL_PAUSE if poller.seconds is None else poller.seconds
        if poller.seconds is None:
            time.sleep(_POLL_PAUSE)  # and if this goes on, the watchdog ends it
        elif poller.is_waiting and self._expects_unmanaged():
            time.sleep(min(poller.pause, _LONGEST_PAUSE))
        elif poller.is_waiting and self._idle_polls > _MAX_IDLE_TURNS and not has_timer:
            head = "a loop waits without end, as nobody is left who could end it"
            self.give_up(Finding(FailureKind.STUCK, self._list_waits(head)))
        return poller.managed

    def _has_failed(self) -> bool:
        """Whether the run has failed, whatever a thread outside may do."""
        return self.waits.switches and (bool(self.findings) or self.waits.has_cycle())

    def _polls_keep_failing(self) -> bool:
        if any(poller.seconds is not None for poller in self._pollers):
            return self._idle_polls > _MAX_IDLE_TURNS and all(x.is_waiting for x in self._pollers)
        return self._idle_polls > _FAILED_POLLS

    def _is_best(self, offer: EnabledStep) -> bool:
        return all(offer < heap[0] for heap in self._heaps())

    def _heaps(self) -> list[list[EnabledStep]]:
        return list(
            filter(None, (self._resumptions, *[x.enabled_steps() for x in self.step_sources]))
        )

    def _best_offer(self) -> EnabledStep | None:
        with self.mutex:
            heaps = self._heaps()
            return heappop(min(heaps, key=lambda heap: heap[0])) if heaps else None

    def _count(self, step: Step) -> None:
        self.progress += 1
        self._idle_polls = 0
        self.switches += not self.trace or self.trace[-1].actor is not step.actor
        self.trace.append(step)
        if step.actor in self._asking_again:  # or two pollers could starve everyone else
            self._asking_again.remove(step.actor)
        else:
            while self._pollers:
                poller = self._pollers.popleft().managed
                self._asking_again.add(poller.actor)
                self.on_runnable(poller)
        if len(self.trace) > MAX_STEPS:
            text = f"the run did not end within {MAX_STEPS:,} steps; the last was by {step.actor}"
            self.give_up(Finding(FailureKind.STUCK, text))

    def _wait_for_unmanaged(self, at_most: float, grace: float) -> bool:
        """Wait in real time for an unmanaged thread to enable a step. Returns whether one did."""
        seconds = min(at_most, self.timeout if self._expects_unmanaged() else grace)
        deadline, self.is_idle = time.monotonic() + seconds, True
        while not (came := self._can_proceed()) and time.monotonic() < deadline:
            time.sleep(_UNMANAGED_POLL)  # nobody tells us when it releases a standard lock
            self.waits.wake_ready()
        self.is_idle = False
        self.progress += 1
        return came

    def note_unmanaged(self) -> bool:
        """Whether an unmanaged thread that began during the run is alive."""
        started = set(threading.enumerate()) - self._threads_before - self.waits.threads.keys()
        names = {thread.name for thread in started if not isinstance(thread, OwnThread)}
        self.unmanaged_names |= {name for name in names if not name.startswith("runnext")}
        return bool(names)

    def _expects_unmanaged(self) -> bool:
        return self.note_unmanaged() or self.expects_unmanaged

    def _can_proceed(self) -> bool:
        with self.mutex:
            return bool(self.is_free_running or self._runtime_threads or self._heaps())

    def _deadlock(self) -> Finding:
        head = "deadlock: nothing can run, unless something outside the scheduler steps in"
        if self.waits.has_cycle():
            head = "deadlock: a cycle of locks, in which each waits for one that the next holds"
        return Finding(FailureKind.DEADLOCK, self._list_waits(head))

    def _list_waits(self, head: str) -> str:
        managed_threads = sorted(
            (x for x in self.managed_threads if x.actor), key=lambda x: x.actor.age
        )
        stacks = frames_by_thread()
        lines = [
            f"{x.actor} waits{where_is(x, stacks)}{self.waits.reason(x)}" for x in managed_threads
        ]
        lines += [line for source in self.step_sources for line in source.stalls()]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES:,} more"]
        return "\n  ".join([head, *lines])


def where_is(managed: ManagedThread, stacks: dict[int, list[Frame]]) -> str:
    line = user_line_in(stacks.get(managed.ident, []))
    return f" at {line}" if line else ""


def _is_users_timeout(sleeper: ManagedThread) -> bool:
    """Whether its timeout is one that the program has set, which must not cut work short."""
    return sleeper.actor is not None or sleeper.name == THREAD_NAME
