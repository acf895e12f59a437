"""One run of a program under one recipe, and what it showed."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from reprlib import Repr
from typing import Any

from runnext.race.accesses import Access, race_between
from runnext.race.actors import Step
from runnext.race.baton import Dismissed, OwnThread
from runnext.race.detector import Conduct
from runnext.race.findings import Finding, Trouble, raised
from runnext.race.outcomes import fingerprint
from runnext.race.run import Run
from runnext.race.strategies import Recipe

_CHECK_INTERVAL = 0.1
_SHOWN = 60  # characters on each side of the first difference

_brief = Repr()
_brief.maxother = _brief.maxstring = 10_000
_brief.maxlist = _brief.maxtuple = _brief.maxdict = _brief.maxset = 100


@dataclass
class Attempt:
    trace: list[Step]
    opening: int
    finding: Finding | None
    conduct: dict[int, Conduct]
    writes: list[Access]
    value: Any = None
    fingerprint: bytes = b""
    shown: str = ""

    @staticmethod
    def of(run: Run) -> "Attempt":
        detector = run.detector
        return Attempt(run.trace, run.opening, run.verdict(), detector.conduct, detector.writes)

    def keys(self) -> list[int]:
        return [step.key for step in self.trace]

    def judged_against(self, plain: "Attempt", ignored: set[int]) -> Finding | None:
        """`ignored` are the tasks that act differently even in one and the same schedule."""
        if self.finding is not None or plain.finding is not None:
            return self.finding
        if (race := self._undeclared_read(plain, ignored)) is not None:
            return race
        if self.fingerprint == plain.fingerprint:
            return None
        before, now = plain.shown_beside(self), self.shown_beside(plain)
        text = f"the result differs between schedules\n  plain:    {before}\n  this one: {now}"
        return Finding(Trouble.OTHER_RESULT, text)

    def shown_beside(self, other: "Attempt") -> str:
        """The part of its value in which the two first differ, if their text shows any."""
        ours, theirs = " ".join(self.shown.split()), " ".join(other.shown.split())
        same = next((at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), 0)
        start, end = max(0, same - _SHOWN), same + _SHOWN
        text = f"{'...' * (start > 0)}{ours[start:end]}{'...' * (end < len(ours))}"
        return text if text.isprintable() else repr(text)

    def acted_differently(self, other: "Attempt") -> list[int]:
        return [
            identity
            for identity, conduct in self.conduct.items()
            if identity in other.conduct
            and conduct.effects.digest() != other.conduct[identity].effects.digest()
        ]

    def _undeclared_read(self, plain: "Attempt", ignored: set[int]) -> Finding | None:
        """A task acts differently, and an unordered write to an array of its has changed sides."""
        for identity in self.acted_differently(plain):
            if identity not in ignored:
                ours, theirs = self._rivals(identity), plain._rivals(identity)
                for (writer, is_before), pair in ours.items():
                    if (writer, not is_before) in theirs and (race := race_between(*pair)):
                        return race
        return None

    def _rivals(self, identity: int) -> dict[tuple[int, bool], tuple[Access, Access]]:
        return {
            (write.actor.identity, write.time < read.time): (write, read)
            for read in self.conduct[identity].reads
            for write in self.writes
            if write.memory is read.memory
            and not (write.strand & read.clock or read.strand & write.clock)
            and write.region.footprint.overlaps(read.region.footprint)
        }


def attempt(program: Callable[[], Any], timeout: float, recipe: Recipe) -> Attempt:
    """On a thread of its own, so that the caller can report on a program that is stuck."""
    runs: list[Run] = []
    outcome: list[Any] = []
    has_ended = threading.Event()

    def main() -> None:
        try:
            runs.append(run := Run(recipe, timeout, is_explored=True))
            outcome.extend(_perform(run, program))
        finally:
            has_ended.set()

    try:
        OwnThread(target=partial(copy_context().run, main), daemon=True).start()
        _wait(has_ended, runs)
    except BaseException:
        for run in runs:
            run.give_up(Finding(Trouble.STUCK, "interrupted"))
        raise
    finally:
        for run in runs:
            run.stop()
    result = Attempt.of(runs[0])
    if len(outcome) == 3:
        result.value, result.fingerprint, result.shown = outcome
    return result


def _wait(has_ended: threading.Event, runs: list[Run]) -> None:
    while not has_ended.wait(_CHECK_INTERVAL):
        if runs and runs[0].gave_up is not None:
            has_ended.wait(_CHECK_INTERVAL)
            return


def _perform(run: Run, program: Callable[[], Any]) -> tuple[Any, ...]:
    try:
        try:
            value = program()
            run.finish_work()
            return value, fingerprint(value), _brief.repr(value)
        except BaseException as error:
            if run.gave_up is None:
                run.findings.append(raised("the program", error))
                run.finish_work()
        finally:
            run.end()
    except Dismissed:
        pass
    return ()
