"""Deciding when a scheduler has stalled, which is then logged.

The monitor checks while work is queued, or while a group, a shutdown or the exit waits. So no task
pays for it, and those waits need no timeout, which would hide them from the search for deadlock.
One stall may hold up a group, a shutdown and the exit in turn, so what has been reported is
remembered for the whole process.

Whoever begins a wait that is watched publishes that, and then arms the monitor. The monitor clears
`armed`, and then asks `is_needed` before it sleeps for good. So one sees the other.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from runnext.core import stall_report
from runnext.core.future import Future
from runnext.core.monitor import STILL_CORES
from runnext.core.process import PROCESS
from runnext.core.resubmission import Generations
from runnext.core.scope import Scope
from runnext.core.stall_report import Cause, Stall, log_aside
from runnext.core.stall_survey import BusyThreads, PlainThread, StuckSet, Survey

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

PATIENCE = 10.0  # seconds
_LOOKS = 20  # in that time
_DOUBT = 6  # times as long, while some other task works and so may be about to help

# Shared by all schedulers, since several waits may be held up by one stall. Monitors write them.
_reported: WeakKeyDictionary[Any, tuple[object, float]] = WeakKeyDictionary()  # mark and patience
_errors_reported: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by what holds them


@dataclass
class _History:
    """What earlier checks have found about one wait."""

    began: float
    still_since: float = 0.0
    marks: object = None  # that it has had since then
    generations: Generations | None = field(default_factory=Generations)  # until reported


class StallWatch:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        # Race mode reports its own stalls, and a needless sleep would move a virtual clock.
        self._is_on = scheduler.clock is time.perf_counter and not scheduler.is_stepped
        # Whoever waits for the scheduler's end writes these two.
        self._end_awaited_by: str | None = None
        self._held_error: BaseException | None = None  # that its `with` block has raised
        # The rest belongs to the monitor's thread.
        self._histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
        self._due = 0.0
        self._cpu = (0.0, 0.0)  # the time of the last look, and the process's CPU time then

    def alert(self) -> None:
        """Arm the monitor, after a scope has failed or its block has begun to wait."""
        if self._is_on:
            self._scheduler.monitor.arm()

    def watch_end(self, who: str) -> None:
        """For whoever waits for the scheduler's end. May be repeated."""
        if self._end_awaited_by != who:
            self._end_awaited_by = who
            self.alert()

    def hold(self, error: BaseException | None) -> None:
        """The executor's `with` block raises this after its wait."""
        self._held_error = error if isinstance(error, Exception) else None

    def is_needed(self) -> bool:
        """Whether a wait is watched. Queued work keeps the monitor awake by itself."""
        if not self._is_on or self._scheduler.has_ended:
            return False
        return self._is_end_awaited() or bool(self._watched_scopes())

    def period(self) -> float:
        return PATIENCE / _LOOKS

    def review(self) -> None:
        """Check for stalls and log them, if that is due. It takes at most 5% of a core."""
        if not self._is_on or (now := time.perf_counter()) < self._due:
            return
        try:
            for stall in self.look(now):
                log_aside(stall.text)
        finally:
            self._due = now + max(self.period(), 20 * (time.perf_counter() - now))

    def look(self, now: float) -> list[Stall]:
        """The stalls that are new."""
        scheduler, pool = self._scheduler, self._scheduler.pool
        subjects: list[Any] = [self] if not pool.idle and scheduler.load.has_queued_task() else []
        subjects += self._watched_scopes()
        subjects += [scheduler] if self._is_end_awaited() else []
        earlier, self._histories = self._histories, WeakKeyDictionary()
        for subject in subjects:
            self._histories[subject] = earlier.get(subject) or _History(now)
        lasting = [subject for subject in subjects if subject in earlier]  # most waits are short
        if self._may_be_computing(now) or not lasting:
            survey = None
        else:
            survey = Survey(PROCESS.schedulers.members())
        return [stall for subject in lasting for stall in self._judge(subject, survey, now)]

    def _judge(self, subject: Any, survey: Survey | None, now: float) -> Iterator[Stall]:
        history, scheduler = self._histories[subject], self._scheduler
        unfinished: Callable[[], Iterable[Future[Any]]]
        roots: Iterable[object]
        if subject is self:
            who, unfinished, roots = "", list, [BusyThreads(scheduler, True)]
        elif subject is scheduler:
            who, unfinished = str(self._end_awaited_by), scheduler.load.unfinished
            roots = chain([BusyThreads(scheduler, False)], _lazily(unfinished))
        else:
            who, unfinished, roots = "a group", subject.members, [subject, *_block_of(subject)]

        def any_moves(tasks: Iterable[object]) -> bool:
            return survey is None or survey.find_stuck(tasks) is None

        generations, waited = history.generations, now - history.began
        if generations and generations.is_repeating(unfinished, any_moves) and waited >= PATIENCE:
            history.generations = None
            yield Stall(stall_report.RESUBMITTING, who, waited, self._errors_of(subject))

        if survey is None or (found := survey.find_stuck(roots)) is None:
            history.marks = None
        elif (marks := (found.marks, len(found.seen))) != history.marks:
            history.still_since, history.marks = now, marks
        elif (seconds := now - history.still_since) >= PATIENCE:
            cause = self._cause_of(subject, found)
            errors = {x: errors for x in self._holders(found) if (errors := self._errors_of(x))}
            if cause and _claim(found.marks or {ref(subject): None}, errors, seconds, survey):
                yield Stall(cause, who, seconds, [*chain(*errors.values())])

    def _cause_of(self, subject: Any, found: StuckSet) -> Cause | None:
        if subject is self:
            return stall_report.WORKERS_BLOCKED if found.has_lock_wait else None
        if isinstance(subject, Scope) and not subject.is_ending:
            return stall_report.BLOCK_WAITING
        if not found.has_lock_wait:
            return stall_report.TASKS_WAITING
        is_starving = BusyThreads(self._scheduler, True) in found.seen
        return stall_report.WORKERS_BLOCKED if is_starving else stall_report.TASKS_BLOCKED

    def _holders(self, found: StuckSet) -> list[object]:
        """The scopes and the scheduler whose errors these stuck tasks hold back."""
        scopes = [scope for each in PROCESS.schedulers.members() for scope in [*each.scopes]]
        held_up = [x for x in scopes if x in found.seen or not found.seen.isdisjoint(x.members())]
        return [*held_up, self._scheduler]

    def _errors_of(self, holder: object) -> list[BaseException]:
        if isinstance(holder, Scope):
            return holder.errors()
        return [] if (error := self._held_error) is None else [error]

    def _watched_scopes(self) -> list[Scope]:
        return [scope for scope in [*self._scheduler.scopes] if scope.is_ending or scope.failures]

    def _is_end_awaited(self) -> bool:
        return self._end_awaited_by is not None and self._scheduler.load.is_busy()

    def _may_be_computing(self, now: float) -> bool:
        """Where threads have no clocks, a mark misses the steps between two like waits."""
        platform = self._scheduler.platform
        (before, cpu_before), self._cpu = self._cpu, (now, cpu := platform.cpu_clock())
        return not platform.has_thread_clocks and cpu - cpu_before >= STILL_CORES * (now - before)


def _claim(
    marks: dict[ref[Any], object],
    errors: dict[object, list[BaseException]],
    seconds: float,
    survey: Survey,
) -> bool:
    """Whether to report it now. Tasks that go on and stall again get twice the time before."""
    living = {x: mark for each, mark in marks.items() if (x := each()) is not None}
    earlier = [(entry, mark) for x, mark in living.items() if (entry := _reported.get(x))]
    patience = max([2 * before for (_, before), _ in earlier], default=PATIENCE)
    if all(_errors_reported.get(x, 0) >= len(held) for x, held in errors.items()):
        if earlier and all(before == mark for (before, _), mark in earlier):
            return False
        if seconds < patience or (seconds < _DOUBT * patience and survey.has_working_task()):
            return False
    _reported.update({x: (mark, patience) for x, mark in living.items()})
    _errors_reported.update({x: len(held) for x, held in errors.items()})
    return True


def _block_of(scope: Scope) -> list[object]:
    """Who runs a failed group's block, if that has yet to end. It may be what is stuck."""
    if scope.is_ending:
        return []
    return [PlainThread(scope.thread) if (owner := scope.owner) is None else owner]


def _lazily(items: Callable[[], Iterable[object]]) -> Iterator[object]:
    yield from items()
