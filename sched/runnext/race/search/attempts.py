"""One run of a program under one spec, and what it showed."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from reprlib import Repr
from typing import Any

import numpy as np

from runnext.core.lowlevel import printable
from runnext.race.actors import Step
from runnext.race.detector.accesses import MemoryAccess, race_between
from runnext.race.detector.fingerprints import fingerprint, outcome_of
from runnext.race.detector.happens_before import Behaviour
from runnext.race.detector.masking import CandidateRace
from runnext.race.findings import FailureKind, Finding, raised
from runnext.race.platform import Aborted, ProgramThread
from runnext.race.search.coverage import Coverage
from runnext.race.simulation.run import Run
from runnext.race.strategies import ScheduleSpec
from runnext.tensor.tensor import Tensor
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import Parker

_CHECK_INTERVAL = 0.1
_SHOWN = 60  # characters on each side of the first difference


class _Brief(Repr):
    """The same in every process."""

    def repr_instance(self, x: Any, level: int) -> str:
        if issubclass(type(x), Future):
            return f"<Future of {self.repr1(outcome_of(x), level - 1)}>"
        if type(x) is Tensor:
            return f"<Tensor of {self.repr1(np.array(x), level - 1)}>"
        return re.sub(" at 0x[0-9a-f]+", "", super().repr_instance(x, level))


_brief = _Brief()
_brief.maxother = _brief.maxstring = 10_000
_brief.maxlist = _brief.maxtuple = _brief.maxdict = _brief.maxset = 100


@dataclass
class Attempt:
    trace: list[Step]
    opening: int
    finding: Finding | None
    behaviour: dict[int, Behaviour]
    writes: list[MemoryAccess]
    is_limited: bool
    coverage: Coverage
    value: Any = None
    fingerprint: bytes = b""

    @staticmethod
    def of(run: Run) -> "Attempt":
        detector = run.detector
        seen = detector.behaviour, detector.writes, run.is_limited, Coverage.of(run)
        return Attempt(run.trace, run.opening, run.verdict(), *seen)

    @cached_property
    def shown(self) -> str:
        return _brief.repr(self.value)

    def keys(self) -> list[int]:
        return [step.key for step in self.trace]

    def outline(self) -> list[int]:
        """Who took each step, except steps inside the user's code, which a cache may skip."""
        return [step.actor.identity for step in self.trace if step.site < 0]

    def other_result(self, plain: "Attempt") -> Finding | None:
        if self.fingerprint == plain.fingerprint:
            return None
        before, now = plain.shown_beside(self), self.shown_beside(plain)
        text = f"the result differs between schedules\n  plain:    {before}\n  this one: {now}"
        return Finding(FailureKind.OTHER_RESULT, text)

    def shown_beside(self, other: "Attempt") -> str:
        """The part of its value in which the two first differ, if their text shows any."""
        ours, theirs = " ".join(self.shown.split()), " ".join(other.shown.split())
        same = next((at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), 0)
        start, end = max(0, same - _SHOWN), same + _SHOWN
        text = f"{'...' * (start > 0)}{ours[start:end]}{'...' * (end < len(ours))}"
        return printable(text)

    def acts_unlike(self, other: "Attempt", identity: int) -> bool:
        ours, theirs = self.behaviour.get(identity), other.behaviour.get(identity)
        return bool(ours and theirs and ours.effects.digest() != theirs.effects.digest())

    def suspects(self, plain: "Attempt", reader: int) -> Iterator[tuple[CandidateRace, Finding]]:
        """If `reader` acts differently: unordered writes that it can reach, whose order changed."""
        if self.acts_unlike(plain, reader):
            ours, theirs = self._unordered_writes(reader), plain._unordered_writes(reader)
            for (writer, is_before), pair in ours.items():
                if (writer, not is_before) in theirs and (race := race_between(*pair)):
                    yield CandidateRace(reader, writer), race

    def _unordered_writes(
        self, identity: int
    ) -> dict[tuple[int, bool], tuple[MemoryAccess, MemoryAccess]]:
        return {
            (write.actor.identity, write.time < read.time): (write, read)
            for read in self.behaviour[identity].reads
            for write in self.writes
            if write.memory is read.memory
            and not (write.segment & read.clock or read.segment & write.clock)
            and write.region.footprint.overlaps(read.region.footprint)
        }


def attempt(
    program: Callable[[], Any],
    timeout: float,
    spec: ScheduleSpec,
    masked: CandidateRace | None = None,
) -> Attempt:
    """On a thread of its own, so that the caller can report on a program that is stuck."""
    runs: list[Run] = []
    outcome: list[Any] = []
    has_ended = Parker(SYSTEM)

    def main() -> None:
        thread.is_main = spec.switching.switch != "tasks"
        try:
            runs.append(run := Run(spec, timeout, is_explored=True, masked=masked))
            outcome.extend(_perform(run, program))
        finally:
            has_ended.unpark()

    thread = ProgramThread(target=partial(copy_context().run, main), daemon=True)
    try:
        thread.start()
        _wait(has_ended, runs)
    except BaseException:
        for run in runs:
            run.give_up(Finding(FailureKind.STUCK, "interrupted"))
        raise
    finally:
        for run in runs:
            run.stop()
    result = Attempt.of(runs[0])
    if outcome:
        result.value, result.fingerprint = outcome
    return result


def _wait(has_ended: Parker, runs: list[Run]) -> None:
    while not has_ended.park(_CHECK_INTERVAL):
        if runs and runs[0].gave_up is not None:
            has_ended.park(_CHECK_INTERVAL)
            return


def _perform(run: Run, program: Callable[[], Any]) -> tuple[Any, ...]:
    try:
        try:
            value = program()
            run.finish_work()
            return value, fingerprint(value)
        except BaseException as error:
            if run.gave_up is None:
                run.findings.append(raised("the program", error))
                run.finish_work()
        finally:
            run.end()
    except Aborted:
        pass
    return ()
