"""Whether a run has failed, by itself or in comparison with the plain schedule."""

from collections.abc import Callable
from typing import TypeAlias

from runnext.race.detector.masking import CandidateRace
from runnext.race.findings import FailureKind, Finding
from runnext.race.search.attempts import Attempt
from runnext.race.strategies import PLAIN, ScheduleSpec

Attempter: TypeAlias = Callable[[ScheduleSpec, CandidateRace | None], Attempt]


class Oracle:
    """Creating one runs the plain schedule."""

    def __init__(self, attempt: Attempter) -> None:
        self._attempt = attempt
        self.plain = self.attempt(PLAIN)
        _ = self.plain.shown  # now, as a later run may change a value that the two share
        self._cleared: set[CandidateRace] = set()

    def attempt(self, spec: ScheduleSpec) -> Attempt:
        return self._attempt(spec, None)

    def verdict(self, spec: ScheduleSpec, attempt: Attempt) -> Finding | None:
        if attempt.finding is not None or self.plain.finding is not None:
            return attempt.finding
        return self._undeclared_read(spec, attempt) or attempt.other_result(self.plain)

    def shows(self, spec: ScheduleSpec, wanted: Finding) -> tuple[Attempt, Finding] | None:
        """Run `spec`, and look for a failure that is already established."""
        attempt, plain = self.attempt(spec), self.plain
        if attempt.finding is not None or plain.finding is not None:
            found = [attempt.finding]
        elif wanted.kind is FailureKind.UNDECLARED_READ:
            readers = [reader for reader in wanted.subject if reader in attempt.behaviour]
            found = [race for reader in readers for _, race in attempt.suspects(plain, reader)]
        else:
            found = [attempt.other_result(plain)]
        return next(((attempt, x) for x in found if x and x.signature == wanted.signature), None)

    def variation(self, again: Attempt) -> str | None:
        """AccessKind a second plain run differs from the first."""
        plain = self.plain
        if again.finding is not None:
            return f"passed, and then {again.finding.text}"
        if again.fingerprint != plain.fingerprint:
            return f"gave {plain.shown_beside(again)}, and then {again.shown_beside(plain)}"
        is_alone = not (plain.coverage.has_met_unmanaged or again.coverage.has_met_unmanaged)
        if is_alone and again.outline() != plain.outline():
            return "submitted or waited for different tasks"
        return None

    def _undeclared_read(self, spec: ScheduleSpec, attempt: Attempt) -> Finding | None:
        for reader in attempt.behaviour:
            if (of_any := CandidateRace(reader)) in self._cleared:
                continue
            suspects = list(attempt.suspects(self.plain, reader))
            if suspects and self._is_proven(of_any, spec, attempt):
                for candidate, race in suspects:
                    if self._is_proven(candidate, spec, attempt):
                        return race
        return None

    def _is_proven(self, candidate: CandidateRace, spec: ScheduleSpec, attempt: Attempt) -> bool:
        """The task acts differently with the write hidden, and not when it is merely run again."""
        if candidate in self._cleared:
            return False
        for schedule, usual in ((spec, attempt), (PLAIN, self.plain)):
            if self._attempt(schedule, candidate).acts_unlike(usual, candidate.reader):
                reruns = (self.attempt(schedule) for _ in range(2))
                if not any(rerun.acts_unlike(usual, candidate.reader) for rerun in reruns):
                    return True
        self._cleared.add(candidate)
        return False
