"""One run of one case, with a strategy saying which thread goes on at each point.

Timers would hide a lost wake-up, as the monitor or a lingering thread finds the work in the end.
So time stands still unless the case asks for it, and if every thread sleeps, the run has failed.
"""

import sys
import threading
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from runnext.core.future import _BARE_FUTURES_LOCK
from runnext.race import platform as deterministic
from runnext.race.platform import Aborted, DeterministicPlatform, ManagedLock, calling
from runnext_devices.sync.waiting import Parker
from support import PATIENCE

_MAX_STEPS = 50_000
_INTERNAL = {__file__, deterministic.__file__}


class Choice(NamedTuple):
    """A moment at which more than one thread could go on."""

    site: tuple | None  # the code and offset that the holder is at; None if it cannot go on
    names: tuple[str, ...]  # the holder first, if it can go on
    taken: int


class Outcome(NamedTuple):
    choices: list[Choice]
    failure: str | None


def on_point(code, offset):
    member = calling.managed
    if member is not None:
        member.platform.offer_switch(member, code, offset)


class Stage(DeterministicPlatform):
    """What a case is given. Until it enters `exploring`, threads run in the order they woke."""

    def __init__(self, strategy, tracing, has_gil):
        super().__init__()
        self.reentrant_lock = partial(_ReentrantLock, self)
        self._choices = []
        self._failure = None  # the first only
        self.reasons_for_time = []  # time may pass while one of these returns True
        self._strategy = strategy
        self._tracing = tracing
        self._has_gil = has_gil
        self._is_exploring = self._is_settling = False
        self._steps = 0
        self._runnable = []
        self._preempted = []  # these go last by default, so that one switch opens a wide window
        self._heir = None
        self._threads = []
        self.enter()

    @property
    def has_gil(self):
        return self._has_gil

    @contextmanager
    def exploring(self):
        self._is_exploring = True
        try:
            yield
        finally:
            self._is_exploring = False

    def spawn(self, body, *args):
        return self.start_thread(partial(body, *args), body.__name__, daemon=True)

    def settle(self):
        """Wait until every other thread sleeps or has ended."""
        self._is_settling = True
        self.yield_turn(self.first)

    def give_way(self):
        """As slow code would: every other thread gets a turn, preempted ones included."""
        self._preempted.append(calling.managed)
        self.yield_turn(calling.managed)

    def advance(self, seconds):
        """Move the clock, so that the threads whose timers are due race with the caller."""
        self.now += seconds
        while (timer := self.next_timer()) is not None and timer[0] <= self.now:
            self.fire(*timer)

    def sleep(self, seconds):
        """Time passes while the case's own thread waits with a timeout."""
        Parker(self).park(seconds)

    def perform(self, case):
        try:
            self._guarded(partial(self._perform, case))
        finally:
            self.run_freely(abort=True)
            self.leave()
        for thread in self._threads:
            thread.join(PATIENCE)
            assert not thread.is_alive(), f"{thread.name} outlived its run: {self._failure}"
        choices, self._choices = self._choices, []  # or they would wait for the collector with us
        return Outcome(choices, self._failure)

    def fail(self, reason):
        if not self.is_free_running:
            self._failure = reason
            self.run_freely(abort=True)

    def offer_switch(self, member, code, offset):
        if self.is_free_running:
            return
        self._steps += 1
        if self._steps > _MAX_STEPS:
            self.fail(f"{member.name} never stops")
            raise Aborted
        if not self._is_exploring or not (self._runnable or self._preempted):
            return
        if _BARE_FUTURES_LOCK._is_owned():  # a real lock, which would block the next holder
            return
        heir = self._pick([member, *self._runnable, *self._preempted], (code, offset))
        if heir is not member:
            self._heir = heir
            self._preempted.append(member)
            self.yield_turn(member)

    def on_runnable(self, member):
        self._runnable.append(member)

    def choose(self):
        while not (options := self._runnable + self._preempted):
            if self._is_settling:
                self._is_settling = False
                return self.first
            self._steps += 1
            timer = self.next_timer()
            if timer is None or not self._may_time_pass() or self._steps > _MAX_STEPS:
                self.fail(f"every thread is asleep:\n{self._describe_sleepers()}")
                return None
            self.fire(*timer)
        heir, self._heir = self._heir, None
        if heir is None:
            heir = self._pick(options, None) if self._is_exploring and options[1:] else options[0]
        (self._runnable if heir in self._runnable else self._preempted).remove(heir)
        return heir

    def start_thread(self, body, name, *, daemon):
        if self.is_free_running:  # a real one could sleep for ever, beyond the reach of a dismissal
            return threading.current_thread()
        return super().start_thread(partial(self._guarded, body), name, daemon=daemon)

    def _let_run(self, member):
        is_new = member.thread is None
        super()._let_run(member)
        if is_new:
            self._threads.append(member.thread)

    def _perform(self, case):
        case(self)
        self.reasons_for_time.append(lambda: True)
        while others := [member for member in self.managed_threads if member is not self.first]:
            others[0].join()

    def _guarded(self, body):
        if self.is_free_running:
            return
        try:
            with self._tracing.on_this_thread():
                body()
        except Aborted:
            pass
        except Exception:
            self.fail(f"{calling.managed.name} raised:\n{traceback.format_exc()}")

    def _pick(self, options, site):
        taken = self._strategy.pick(len(self._choices), options)
        self._choices.append(Choice(site, tuple([member.name for member in options]), taken))
        return options[taken]

    def _may_time_pass(self):
        _, deadline = self.waiting[self.first]
        return deadline is not None or any(reason() for reason in self.reasons_for_time)

    def _describe_sleepers(self):
        frames, lines = sys._current_frames(), []
        for member in self.waiting:
            calls = [
                f"{Path(frame.f_code.co_filename).name}:{line}"
                for frame, line in traceback.walk_stack(frames[member.thread.ident])
                if frame.f_code.co_filename not in _INTERNAL
            ]
            lines.append(f"  {member.name} at {' < '.join(calls[:5])}")
        return "\n".join(lines)


class _ReentrantLock:
    """Its holder can be preempted, since whoever waits for it lets another thread run."""

    def __init__(self, stage):
        self._lock = ManagedLock(stage)
        self._owner = None
        self._depth = 0

    def __enter__(self):
        if self._owner != threading.get_ident():
            self._lock.acquire()
            self._owner = threading.get_ident()
        self._depth += 1

    def __exit__(self, *exc_info):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()

    acquire, release = __enter__, __exit__
