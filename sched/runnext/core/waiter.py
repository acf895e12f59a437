"""One blocked channel operation, `select` or the like, and the cases that could end it.

Everyone who would end a wait appends to its `outcomes`, and the first entry counts. A partner
leaves its value with the case before it appends. So exactly one case fires, and a timeout or a
cancellation either comes first, and nothing has moved, or comes second, and has no effect.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, NamedTuple

from runnext.core.future import Future
from runnext_devices.sync import forking
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.demand import Demand
    from runnext.core.scheduler import Scheduler
    from runnext.core.scope import Scope

_MAX_CASES_NAMED = 6


class Ending(NamedTuple):
    """The outcome of a wait in which no case fired."""

    make_error: Callable[[], BaseException] | None


WITHDRAWN = Ending(None)
TIMED_OUT = Ending(TimeoutError)
INTERRUPTED = Ending(CancelledError)


class Case:
    """One way for one call to end. That call's thread uses these methods."""

    __slots__ = ("outcome", "value")

    outcome: tuple[int]  # its index among the call's cases; a tuple, as `+=` needs no call
    value: Any  # once it has fired
    source: Any = None  # the future or event that it waits for, if it does

    def attempt(self) -> bool:
        """Fire now if that needs no wait."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        """Whether an attempt is worth making."""
        raise NotImplementedError

    def enlist(self, waiter: "Waiter") -> bool:
        """Let others fire it, unless it has become ready."""
        raise NotImplementedError

    def leave(self) -> None:
        """Undo `enlist`, however far that came. May be repeated."""
        raise NotImplementedError

    def undo(self) -> None:
        """It has fired, but the caller will never hear of that."""

    def describe(self) -> str:
        """What follows "waits"."""
        raise NotImplementedError


class Waiter(Latch):
    """Whoever wrote the first outcome sets it. The waiting side writes every other field."""

    __slots__ = ("__weakref__", "_demand", "arrival", "cases", "outcomes", "scheduler", "scope")

    _demand: "Demand | None"  # written only for a wait on futures alone

    def __init__(self, cases: Sequence[Case], scope: "Scope | None") -> None:
        # Repeats Latch.__init__, to save a call per wait.
        self.platform = SYSTEM
        self.is_set = False
        self._generation = forking.generation
        self.wake = None

        self.cases = cases  # dropped as the wait ends, since they refer to this
        self.scope = scope  # whose cancellation ends it
        self.outcomes: list[int | Ending] = []
        self.scheduler: Scheduler | None = None  # of the thread or the task that sleeps
        self.arrival: Future[None] | None = None  # tells a trace who ended the wait, and when

    def enlist(self) -> bool:
        """False if a case has become ready. It joins the scope and then reads the flag."""
        for case in self.cases:
            if not case.enlist(self):
                return False
        if (scope := self.scope) is not None:
            scope.waiters[self] = None
            if scope.cancelled:
                self.decide(INTERRUPTED)
        return True

    def decide(self, outcome: int | Ending) -> None:
        """End the wait, unless it has ended. Any thread may call it, and again."""
        outcomes = self.outcomes
        try:
            outcomes.append(outcome)
            if outcomes[0] == outcome and not self.is_set:
                self.set()
        except BaseException:
            if outcomes:
                self.set_again()
            raise

    def set(self) -> None:
        if self.arrival is not None:
            self.arrival._settle_unstarted(None)
        self.is_set = True
        wake = self.wake
        if wake is not None and self._generation == forking.generation:
            wake()

    def set_again(self) -> None:
        """Ctrl-C may have cut `set` short."""
        self.set()
        if (scheduler := self.scheduler) is not None:
            scheduler.repeat_wake_ups()

    def withdraw(self) -> bool:
        """False if it is too late, as a case has fired."""
        self.outcomes.append(WITHDRAWN)
        return type(self.outcomes[0]) is not int

    def end(self) -> Case | None:
        """The case that fired. None if it withdrew, and should try again."""
        cases, outcomes = self.cases, self.outcomes
        if not outcomes:
            outcomes.append(WITHDRAWN)
        for case in cases:
            case.leave()
        if self.scope is not None:
            self.scope.waiters.pop(self, None)
        outcome = outcomes[0]
        is_fired = type(outcome) is int
        # Ctrl-C cannot land between here and the caller, so the value is in one place or the other.
        self.cases, self.wake = (), None
        if is_fired:
            return cases[outcome]  # type: ignore[index]
        assert isinstance(outcome, Ending)
        if outcome is TIMED_OUT:
            raise timeout_of(cases)
        if outcome.make_error is not None:
            raise outcome.make_error()
        return None

    def abandon(self) -> None:
        """The call ends with an exception from elsewhere, such as Ctrl-C."""
        if self.cases:
            if self.withdraw():
                self.outcomes[0] = WITHDRAWN
            if (case := self.end()) is not None:
                case.undo()

    def futures(self) -> tuple[Future[Any], ...]:
        """Those that it waits for, or none if anything else could end it."""
        futures = []
        for case in self.cases:
            if not isinstance(case.source, Future):
                return ()
            futures.append(case.source)
        return tuple(futures)

    def traced(self) -> tuple[Future[None]]:
        self.arrival = arrival = Future[None]()
        return (arrival,)

    def describe(self) -> str:
        return _describe(self.cases)

    # As a completion, for event loops.
    def done(self) -> bool:
        return self.is_set

    def _subscribe(self, wake: Callable[[], None]) -> Callable[[], object]:
        self.wake = wake
        if self.is_set:
            wake()
        return object  # `end` unsubscribes

    # As an alarm, for a timeout that has no thread to sleep on.
    def _ring(self) -> None:
        self.decide(TIMED_OUT)

    def _is_awaited(self) -> bool:
        return True

    def _after_fork(self) -> None:
        pass


def timeout_of(cases: Sequence[Case]) -> TimeoutError:
    return TimeoutError(f"timed out waiting {_describe(cases)}")


def _describe(cases: Sequence[Case]) -> str:
    parts = [case.describe() for case in cases[:_MAX_CASES_NAMED]]
    if len(cases) > _MAX_CASES_NAMED:
        parts.append(f"for one of {len(cases) - _MAX_CASES_NAMED:,} more cases")
    return ", or ".join(parts)
