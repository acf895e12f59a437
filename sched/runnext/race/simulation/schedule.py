"""One schedule: which step comes next.

runnext's own threads run first, in a fixed order, until all of them sleep. Only then is there
a choice, among the steps of actors. So a schedule says nothing of workers, queues or threads.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from types import CodeType
from typing import NamedTuple, Protocol

from runnext.core.lowlevel import Frame, frames_by_thread
from runnext.race.detector.happens_before import Detector
from runnext.race.findings import FailureKind, Finding
from runnext.race.search.strategies import Recipe
from runnext.race.simulation.actors import Actor, Step, Touch, next_step, user_line_in
from runnext.race.simulation.lines.preemption import Preemption
from runnext.race.simulation.lines.untraced import untraced
from runnext.race.simulation.platform import Baton, ManagedThread, Mutex, OwnThread, calling
from runnext.race.simulation.primitives.waits import Waits
from runnext_devices.sync.timers import THREAD_NAME

MAX_STEPS = 200_000
_POLL_PAUSE = 0.001
_VAIN_POLLS = 20  # after which time skips to the next timeout
_WORK_BETWEEN_POLLS = 10e-6
_MAX_LINES = 12
_MAX_IDLE_TURNS = 20_000  # of loops that wait, while nothing else happens
_NEWS_CHECK = 0.0002
_LONGEST_PAUSE = 0.05


class EnabledStep(NamedTuple):
    rank: float
    age: int
    serial: int
    step: Step
    take: Callable[[], ManagedThread | None]  # gives the member that is to run, if any


class _Poller(NamedTuple):
    member: ManagedThread
    seconds: float | None  # of virtual time that its turn has taken; None if it only asks
    is_waiting: bool = False  # in a loop of the user's that gets nothing done
    pause: float = 0.0  # real seconds to leave to threads outside, if there are any


class Part(Protocol):
    """A scheduler or a simulated device."""

    def quiesce(self) -> None:
        """Do what needs no choice. Called when no thread can run."""

    def line(self) -> list[EnabledStep]:
        """A heap of the steps that it could take now."""

    def stalls(self) -> list[str]:
        """For the report of a deadlock."""

    def set_free(self) -> None:
        """The world is dissolved."""


class World(Baton):
    def __init__(self, recipe: Recipe, timeout: float, *, is_explored: bool) -> None:
        super().__init__()
        self.follow(recipe)
        self.is_explored = is_explored  # as one of many; or else made by `race=`
        self.timeout = timeout  # in real seconds, for a step or for help from outside
        self.grace = timeout  # for that help, when there is no sign of anyone to give it
        self.expects_outsiders = False  # anyone raises it
        self.interrupt_first: Callable[[], None] | None = None  # if its maker knows a way
        self.gave_up: Finding | None = None  # set once, under the mutex
        # The holder writes the rest; the heaps are also guarded by the mutex.
        self.findings: list[Finding] = []
        self.detector = Detector(self.findings, compares_runs=is_explored)
        self.parts: list[Part] = []
        self.trace: list[Step] = []
        self.opening = 0  # the identity of the first task
        self.task_numbers = count()
        self.preemption = Preemption(self)
        self.waits = Waits(self)
        self.switches = 0  # steps by another actor than the one before
        self.outsiders: set[str] = set()  # the names of threads that began outside the schedule
        self.progress = 0  # for the watchdog
        self.is_idle = False
        self._ages, self._serials = count(), count()
        self.first.actor = Actor(0, next(self._ages), "the submitting code")
        self._outside = Actor(1, next(self._ages), "another thread")
        self._runtime_threads: deque[ManagedThread] = deque()
        self._resumptions: list[EnabledStep] = []
        self._pollers: deque[_Poller] = deque()
        self._asking_again: set[Actor] = set()
        self._drainer: ManagedThread | None = None
        self._is_choosing = False
        self._idle_polls = 0  # since the last step
        self._threads_before = set(threading.enumerate())

    def follow(self, recipe: Recipe) -> None:
        self.recipe, self._rank = recipe, recipe.ranking()

    def running_actor(self) -> Actor | None:
        is_running = calling.member is self.holder and not (self.is_dissolved or self._is_choosing)
        return self.holder.actor if is_running else None

    def holds_baton(self) -> bool:
        return calling.member is self.holder and not self.is_dissolved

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
        self, line: list[EnabledStep], actor: Actor, take: Callable[[], ManagedThread | None]
    ) -> None:
        with self.mutex:
            step = next_step(actor)
            heappush(
                line, EnabledStep(self._rank(step), actor.age, next(self._serials), step, take)
            )

    def preempt(
        self, actor: Actor, line: tuple[CodeType, int] | None, site: int, touches: list[Touch]
    ) -> None:
        """End the calling actor's step, and describe its next. Going straight on costs little."""
        member, step = self.holder, next_step(actor)
        step.line, step.site, step.touches = line, site, touches
        if self.waits.holdings:
            step.locks = frozenset(map(self.preemption.objects.number, self.waits.held_by(actor)))
        offer = EnabledStep(self._rank(step), actor.age, next(self._serials), step, lambda: member)
        self._is_choosing = True
        try:
            self._tidy()
            with self.mutex:
                is_next = not self._runtime_threads and self._is_best(offer)
                if not is_next:
                    heappush(self._resumptions, offer)
            if is_next:
                self._count(step)
        finally:
            self._is_choosing = False
        if not is_next:
            self.pass_on(member)

    def give_way(self, seconds: float, *, is_waiting: bool, pause: float = _POLL_PAUSE) -> None:
        """The calling actor goes round a loop, and comes after the next step of any other."""
        self._pollers.append(_Poller(self.holder, seconds, is_waiting, pause * is_waiting))
        self.pass_on(self.holder)

    @untraced
    def pause(self) -> None:
        """End the calling actor's step."""
        if (actor := self.running_actor()) is not None and not self._must_go_on(actor):
            self.detector.release(actor)
            self.preempt(actor, None, -1, [])

    def choose_among(self, count: int) -> int:
        """Let the schedule pick a number. Each is a step, and those after the first do nothing."""
        actor, member = self.running_actor(), self.holder
        if count < 2 or actor is None or self._must_go_on(actor):
            return 0
        taken: list[int] = []

        def take(number: int) -> ManagedThread | None:
            taken.append(number)
            return member if len(taken) == 1 else None

        for number in range(count):
            self.offer(self._resumptions, actor, partial(take, number))
        self.pass_on(member)
        return taken[0] if taken else 0

    def poll(self, subject: object, *, patience: int = 1, is_working: bool = False) -> None:
        """The caller asks whether `subject` is done. Past `patience` times, others go first."""
        if (actor := self.running_actor()) is None or self._must_go_on(actor):
            return
        actor.polls[subject] = asked = actor.polls.get(subject, 0) + 1
        if asked <= patience:
            self.pause()
        else:
            self._pollers.append(_Poller(self.holder, _WORK_BETWEEN_POLLS if is_working else None))
            self.pass_on(self.holder)

    def drain(self) -> None:
        """For the first member: return when nothing else is left to happen."""
        if self.holds_baton():
            self._drainer = self.first
            self.pass_on(self.first)

    def give_up(self, finding: Finding, *, abort: bool = True) -> None:
        with self.mutex:
            if self.is_dissolved:
                return
            self.gave_up = finding
            self.findings.append(finding)
        self.dissolve(abort=abort)

    def is_kept_waiting(self) -> bool:
        """For the watchdog. Under `race=`, its maker may idle while nothing else is due."""
        if self.is_idle or self.is_dissolved:
            return False
        is_first = self.holder is self.first and not self._idle_polls
        return self.is_explored or not is_first or self._has_news()

    def abandon(self) -> None:
        """In a forked child, where no other member lives on."""
        self.mutex = Mutex()
        self.members, self.parts = {}, []
        self.dissolve()
        self.leave()

    def dissolve(self, *, abort: bool = False) -> None:
        super().dissolve(abort=abort)
        self.waits.open_gates()
        for part in self.parts:
            part.set_free()

    def on_runnable(self, member: ManagedThread) -> None:
        if member.actor is None:
            self._runtime_threads.append(member)
        else:
            self.offer(self._resumptions, member.actor, lambda: member)

    @untraced
    def pass_on(self, member: ManagedThread) -> None:
        actor = self.running_actor()
        if actor is not None:
            self.detector.end_step(actor)
        super().pass_on(member)
        if actor is not None and not self.is_dissolved:
            self.detector.begin_step(actor)

    def choose(self) -> ManagedThread | None:
        self._is_choosing = True  # what happens meanwhile is no actor's doing
        try:
            member = None
            while member is None and not self.is_dissolved:
                member = self._advance()
            return member
        finally:
            self._is_choosing = False

    def _must_go_on(self, actor: Actor) -> bool:
        """Where locks are no switch points, others would block on one that it holds."""
        return not self.waits.switches and self.detector.holds_lock(actor)

    def _tidy(self) -> None:
        if not self._runtime_threads:
            self.waits.wake_ready()
            for part in self.parts:
                part.quiesce()

    def _advance(self) -> ManagedThread | None:
        self._tidy()
        if self._runtime_threads:
            return self._runtime_threads.popleft()
        if (offer := self._best_offer()) is not None:
            self._count(offer.step)
            return offer.take()
        timer = self.next_timer()
        if timer is not None and (not _is_programs(timer[1]) or timer[0] <= self.now):
            self.fire(*timer)
        elif self._pollers and (timer is None or not self._polls_in_vain()):
            return self._resume(self._pollers.popleft(), has_timer=timer is not None)
        elif timer is not None:
            is_virtual = self.is_explored or timer[1].actor is None
            if not self._outsider_came(timer[0] - self.now, 0 if is_virtual else self.grace):
                if timer[1].actor is None:
                    self._idle_polls = 0  # an alarm takes no step, but may be what pollers want
                self.fire(*timer)
        elif self._drainer is not None:
            drainer, self._drainer = self._drainer, None
            return drainer
        elif not self._outsider_came(0 if self._is_lost() else self.timeout, self.grace):
            self.give_up(self._deadlock())
        return None

    def _resume(self, poller: _Poller, *, has_timer: bool) -> ManagedThread:
        """Nobody else has a step to take."""
        self._idle_polls += 1
        self.now += _POLL_PAUSE if poller.seconds is None else poller.seconds
        if poller.seconds is None:
            time.sleep(_POLL_PAUSE)  # and if this goes on, the watchdog ends it
        elif poller.is_waiting and self._expects_outsiders():
            time.sleep(min(poller.pause, _LONGEST_PAUSE))
        elif poller.is_waiting and self._idle_polls > _MAX_IDLE_TURNS and not has_timer:
            head = "a loop waits without end, as nobody is left who could end it"
            self.give_up(Finding(FailureKind.STUCK, self._list_waits(head)))
        return poller.member

    def _is_lost(self) -> bool:
        """Whether the run has failed, whatever a thread outside may do."""
        return self.waits.switches and (bool(self.findings) or self.waits.has_cycle())

    def _polls_in_vain(self) -> bool:
        if any(poller.seconds is not None for poller in self._pollers):
            return self._idle_polls > _MAX_IDLE_TURNS and all(x.is_waiting for x in self._pollers)
        return self._idle_polls > _VAIN_POLLS

    def _is_best(self, offer: EnabledStep) -> bool:
        return all(offer < line[0] for line in self._lines())

    def _lines(self) -> list[list[EnabledStep]]:
        return list(filter(None, (self._resumptions, *[x.line() for x in self.parts])))

    def _best_offer(self) -> EnabledStep | None:
        with self.mutex:
            lines = self._lines()
            return heappop(min(lines, key=lambda line: line[0])) if lines else None

    def _count(self, step: Step) -> None:
        self.progress += 1
        self._idle_polls = 0
        self.switches += not self.trace or self.trace[-1].actor is not step.actor
        self.trace.append(step)
        if step.actor in self._asking_again:  # or two pollers could starve everyone else
            self._asking_again.remove(step.actor)
        else:
            while self._pollers:
                poller = self._pollers.popleft().member
                self._asking_again.add(poller.actor)
                self.on_runnable(poller)
        if len(self.trace) > MAX_STEPS:
            text = f"the run did not end within {MAX_STEPS:,} steps; the last was by {step.actor}"
            self.give_up(Finding(FailureKind.STUCK, text))

    def _outsider_came(self, at_most: float, grace: float) -> bool:
        """Wait in real time for a thread that is no member to make something runnable."""
        seconds = min(at_most, self.timeout if self._expects_outsiders() else grace)
        deadline, self.is_idle = time.monotonic() + seconds, True
        while not (came := self._has_news()) and time.monotonic() < deadline:
            time.sleep(_NEWS_CHECK)  # nobody tells us when it releases a standard lock
            self.waits.wake_ready()
        self.is_idle = False
        self.progress += 1
        return came

    def note_outsiders(self) -> bool:
        """Whether any thread that is no actor has begun since the run did, and lives."""
        newcomers = set(threading.enumerate()) - self._threads_before - self.waits.threads.keys()
        names = {thread.name for thread in newcomers if not isinstance(thread, OwnThread)}
        self.outsiders |= {name for name in names if not name.startswith("runnext")}
        return bool(names)

    def _expects_outsiders(self) -> bool:
        return self.note_outsiders() or self.expects_outsiders

    def _has_news(self) -> bool:
        with self.mutex:
            return bool(self.is_dissolved or self._runtime_threads or self._lines())

    def _deadlock(self) -> Finding:
        head = "deadlock: nothing can run, unless something outside the scheduler steps in"
        if self.waits.has_cycle():
            head = "deadlock: a cycle of locks, in which each waits for one that the next holds"
        return Finding(FailureKind.DEADLOCK, self._list_waits(head))

    def _list_waits(self, head: str) -> str:
        members = sorted((x for x in self.members if x.actor), key=lambda x: x.actor.age)
        stacks = frames_by_thread()
        lines = [f"{x.actor} waits{where_is(x, stacks)}{self.waits.reason(x)}" for x in members]
        lines += [line for part in self.parts for line in part.stalls()]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES:,} more"]
        return "\n  ".join([head, *lines])


def where_is(member: ManagedThread, stacks: dict[int, list[Frame]]) -> str:
    line = user_line_in(stacks.get(member.ident, []))
    return f" at {line}" if line else ""


def _is_programs(sleeper: ManagedThread) -> bool:
    """Whether its timeout is one that the program has set, which must not cut work short."""
    return sleeper.actor is not None or sleeper.name == THREAD_NAME
