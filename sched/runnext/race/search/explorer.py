"""Trying many schedules, and reducing a failure to a short token and the two steps to blame."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby

from runnext.core.lowlevel import on_one_thread
from runnext.race.actors import STREAM_AGE, Step
from runnext.race.findings import FailureKind, Finding, RaceError
from runnext.race.search.attempts import Attempt
from runnext.race.search.blind_spots import BlindSpots
from runnext.race.search.conflicts import ConflictGuide
from runnext.race.search.interleaving import side_by_side, source_of
from runnext.race.search.oracle import Attempter, Oracle
from runnext.race.search.shrinking import blame, shrink
from runnext.race.simulation.interception import intercepting
from runnext.race.simulation.run import as_recorded, without_grace
from runnext.race.strategies import PLAIN, ScheduleSpec, Strategy, holding, portfolio
from runnext.race.switching import Switching
from runnext.race.tokens import PYTHON, Token, mark, parse

_BY_LINES = Switching()
_MAX_HOLDS = 12  # a longer list makes too long a token, unless the spec that found it is longer
_CONFIRMATIONS = 4
_COMPARED = (FailureKind.OTHER_RESULT, FailureKind.UNDECLARED_READ)
_NEEDS_BLAME = (FailureKind.EXCEPTION, FailureKind.OTHER_RESULT, FailureKind.DEADLOCK)
# One sighting of these is enough. Any other failure must repeat before it is reported.
_PROVEN = (FailureKind.RACE, FailureKind.UNDECLARED_READ, FailureKind.STUCK)


class Search:
    """`name` identifies the program in its tokens. `advice` words how to replay a token."""

    def __init__(
        self,
        attempt: Attempter,
        name: str,
        workers: int,
        advice: Callable[[str], str],
        switching: Switching = _BY_LINES,
    ) -> None:
        self._attempt: Attempter = lambda spec, masked: attempt(self._switched(spec), masked)
        self._name = name
        self._workers = workers
        self._advice = advice
        self._switching = switching
        self._blind_spots = BlindSpots(switching)
        self._warms_up = False  # the first run takes steps that later ones do not
        self.changes: list[str] = []  # since the token of the latest replay was made

    def unseen(self) -> list[str]:
        """After a pass: sentences on what it could not see."""
        return [*self.changes, *self._blind_spots.sentences()]

    def explore(self, runs: int, seed: int) -> Attempt:
        """Returns the last attempt, or raises `RaceError`."""
        # Each run pins BLAS too, but then its threads would start and spin in between.
        with intercepting(self._switching):
            return on_one_thread(lambda: self._explore(runs, seed))

    def _switched(self, spec: ScheduleSpec) -> ScheduleSpec:
        return spec._replace(switching=self._switching)

    def _explore(self, runs: int, seed: int) -> Attempt:
        oracle = Oracle(self._attempt)
        last = plain = oracle.plain
        if plain.finding is not None:
            raise self._investigate(oracle, PLAIN, plain, plain.finding)
        if runs > 1:
            last = self._require_repeatable(oracle)
            self._warms_up = last.keys() != plain.keys()
        guide, self._blind_spots = ConflictGuide(seed), BlindSpots(self._switching)
        specs = _in_turn(guide, portfolio(seed, last.trace))
        for _ in range(runs - 1):
            guide.learn(last.trace)
            self._blind_spots.learn(last)
            spec = next(specs)
            if (finding := oracle.verdict(spec, last := oracle.attempt(spec))) is not None:
                raise self._investigate(oracle, spec, last, finding)
        self._blind_spots.learn(last)
        return last

    def replay(self, text: str) -> Attempt:
        token = parse(text)
        self._switching = token.spec.switching
        self._blind_spots = BlindSpots(self._switching)
        if token.is_of_nondeterminism:
            return self.explore(2, 0)
        with as_recorded(token), intercepting(self._switching):
            oracle = Oracle(self._attempt) if token.compares else None
            if token.warms_up and oracle is None:
                self._attempt(PLAIN, None)
            attempt = self._attempt(token.spec, None)
            finding = attempt.finding if oracle is None else oracle.verdict(token.spec, attempt)
        self.changes = _changes(token, attempt)
        if finding is None or self.changes or mark(*finding.signature) != token.failure:
            self._require_fit(token, attempt)
            token = token._replace(early=0, late=0)  # this is not the failure that they explain
        if finding is not None:
            raise self._error(token, attempt, finding)
        return attempt

    def _require_fit(self, token: Token, attempt: Attempt) -> None:
        if token.program not in (mark(self._name, attempt.opening), mark("", attempt.opening)):
            raise ValueError("the replay token belongs to another program, or to other options")
        held = token.spec.numbers if token.spec.strategy is Strategy.HOLDS else ()
        if attempt.finding is None and held and set(held).isdisjoint(attempt.keys()):
            raise ValueError(
                "the replay token belongs to another program, or to an earlier form of this one: "
                "the steps that it holds back do not occur. Explore the program again"
                + "".join(f"\n{change}" for change in self.changes)
            )

    def _require_repeatable(self, oracle: Oracle) -> Attempt:
        again = oracle.attempt(PLAIN)
        if again.finding is not None and again.finding.kind in _PROVEN:
            raise self._error(
                self._token(oracle, PLAIN, again, again.finding), again, again.finding
            )
        if (variation := oracle.variation(again)) is not None:
            raise self._not_repeatable(oracle, variation, again.finding)
        return again

    def _not_repeatable(self, oracle: Oracle, what: str, seen: Finding | None) -> RaceError:
        text = (
            f"the program is nondeterministic by itself: under the same schedule it {what}\n"
            "Look for unseeded random numbers, clocks, threads of its own, and state that one "
            "run leaves for the next."
        )
        finding = Finding(FailureKind.NONDETERMINISM, text, cause=seen.cause if seen else None)
        return finding.as_error(str(self._token(oracle, PLAIN, oracle.plain, finding)))

    def _investigate(
        self, oracle: Oracle, spec: ScheduleSpec, attempt: Attempt, finding: Finding
    ) -> RaceError:
        if finding.kind is FailureKind.STUCK:  # each further run would take the whole timeout
            return self._error(self._token(oracle, spec, attempt, finding), attempt, finding)
        with without_grace() if finding.kind is FailureKind.DEADLOCK else nullcontext():
            return self._explain(oracle, spec, attempt, finding)

    def _explain(
        self, oracle: Oracle, spec: ScheduleSpec, attempt: Attempt, finding: Finding
    ) -> RaceError:
        if spec != PLAIN:
            holds = shrink(attempt.keys(), lambda x: bool(oracle.shows(holding(x), finding)))
            if len(holds) <= max(_MAX_HOLDS, len(spec.numbers)):
                spec = holding(holds)
        for _ in range(1 if finding.kind in _PROVEN else _CONFIRMATIONS):
            if finding.kind not in _PROVEN and oracle.plain.finding is None:
                self._require_repeatable(oracle)
            if (shown := oracle.shows(spec, finding)) is not None:
                attempt, finding = shown
            elif finding.kind not in _PROVEN:
                what = f"sometimes passes, and once {finding.text}"
                return self._not_repeatable(oracle, what, finding)
        token = self._token(oracle, spec, attempt, finding)
        if spec.strategy is Strategy.HOLDS and finding.kind in _NEEDS_BLAME:

            def fails_alike(steps: list[int]) -> bool:
                shown = oracle.shows(holding(steps), finding)
                return shown is not None and shown[0].fingerprint == attempt.fingerprint

            early, late = blame(attempt.trace, spec.numbers, fails_alike)
            token = token._replace(early=early, late=late)
        return self._error(token, attempt, finding)

    def _error(self, token: Token, attempt: Attempt, finding: Finding) -> RaceError:
        lines, trace = [], attempt.trace
        is_blamed = token.early < token.late < len(trace)
        if finding.kind in _NEEDS_BLAME:
            lines += side_by_side(trace, (token.early, token.late) if is_blamed else ())
        if token.spec == self._switched(PLAIN) and finding.kind in _NEEDS_BLAME:
            lines.append("It happens in the plain schedule, where tasks run as they are submitted.")
        elif is_blamed:
            lines += _order_of(trace, trace[token.early], trace[token.late], finding)
        return finding.as_error(str(token), *lines, *self.changes, self._advice(str(token)))

    def _token(
        self, oracle: Oracle, spec: ScheduleSpec, attempt: Attempt, finding: Finding
    ) -> Token:
        marks = mark(self._name, oracle.plain.opening), mark(*finding.signature)
        return Token(
            self._switched(spec),
            finding.kind in _COMPARED,
            self._workers,
            *marks,
            is_limited=oracle.plain.is_limited,
            source=attempt.coverage.source_mark(),
            warms_up=self._warms_up,
        )


def _in_turn(guide: ConflictGuide, others: Iterator[ScheduleSpec]) -> Iterator[ScheduleSpec]:
    """Once each actor has been held back, most schedules are the guide's, if it has any."""
    for other in others:
        yield other
        for _ in range(1 if other.strategy in (Strategy.NEWEST_FIRST, Strategy.HOLD_ACTOR) else 3):
            if (guided := guide.propose()) is not None:
                yield guided


def _changes(token: Token, attempt: Attempt) -> list[str]:
    """Warnings that Python or the code has changed. Steps of `switch="tasks"` depend on neither."""
    if token.spec.switching.switch == "tasks":
        return []
    if token.python != PYTHON:
        what = f"The token was made on Python 3.{token.python}, and this is 3.{PYTHON}"
    elif token.source != attempt.coverage.source_mark():
        what = "The code that ran has changed since the token was made"
    else:
        return []
    return [f"{what}, so this may be another schedule. Explore the program again."]


def _order_of(trace: Sequence[Step], early: Step, late: Step, finding: Finding) -> list[str]:
    fix = "pass one's future to the other, as an argument or in after=, or wait for it"
    if max(early.actor.age, late.actor.age) >= STREAM_AGE:
        fix = "wait for the event or the result of the transfer or kernel"
    elif finding.kind is FailureKind.OTHER_RESULT and _do_not_overlap(trace, early, late):
        fix = (
            "give each its own copy of what they share, or make one wait for the other.\n"
            "  A lock would not help, since either could take it first"
        )
    elif (early.line and late.line) or early.actor.is_thread or late.actor.is_thread:
        fix = "hold one lock around all that belongs together, or make one wait for the other"
    if finding.text.startswith("deadlock: a cycle of locks"):
        fix = "take the locks in the same order everywhere"
    what = "This one comes" if finding.kind is FailureKind.OTHER_RESULT else "It happens"
    lines = {"first": early.line, "then": late.line}
    return [
        f"{what} when {early.actor}\n  runs before {late.actor}.",
        *(f"  {when + ':':7}{source_of(line)}" for when, line in lines.items() if line),
        f"Nothing orders the two. Fix: {fix}.",
    ]


def _do_not_overlap(trace: Sequence[Step], early: Step, late: Step) -> bool:
    """Whether all lines of one actor ran before any of the other's, which a lock allows too."""
    pair = early.actor, late.actor
    turns = groupby(step.actor for step in trace if step.line and step.actor in pair)
    return bool(early.line and late.line) and len([*turns]) == 2
