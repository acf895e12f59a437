"""Trying many schedules, and making a failure into a short token and two names."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice
from typing import TypeAlias

from runnext.race.attempts import Attempt
from runnext.race.findings import Finding, RaceError, Trouble
from runnext.race.strategies import PLAIN, Kind, Recipe, holding, portfolio
from runnext.race.tokens import Token, mark, parse

Attempter: TypeAlias = Callable[[Recipe], Attempt]

_SHRINK_RUNS = 300
_SHRINK_STEPS = 200_000  # in all those runs together
_MAX_HOLDS = 6  # a longer list makes a longer token than the recipe that found it
_CONFIRMATIONS = 4
_COMPARED = (Trouble.OTHER_RESULT, Trouble.UNDECLARED_READ)
_NEEDS_BLAME = (Trouble.EXCEPTION, Trouble.OTHER_RESULT, Trouble.DEADLOCK)


class Search:
    """`name` marks the program's tokens, and `advice` says how to use one."""

    def __init__(
        self, attempt: Attempter, name: str, workers: int, advice: Callable[[str], str]
    ) -> None:
        self._attempt = attempt
        self._name = name
        self._workers = workers
        self._advice = advice
        self._unsteady: set[int] = set()  # tasks whose conduct says nothing of the schedule

    def explore(self, runs: int, seed: int) -> Attempt:
        """Returns the last attempt, or raises `RaceError`."""
        last = self._plain = self._attempt(PLAIN)
        if self._plain.finding is not None:
            self._report(PLAIN, self._plain, self._plain.finding)
        if runs > 1:
            self._require_repeatable(last := self._attempt(PLAIN))
        for recipe in islice(portfolio(seed, self._plain.trace), runs - 1):
            if (finding := self._judge(last := self._attempt(recipe))) is not None:
                self._report(recipe, last, finding)
        return last

    def replay(self, text: str) -> Attempt:
        token = parse(text)
        if token.is_of_nondeterminism:
            return self.explore(2, 0)
        if token.compares:
            self._plain = self._attempt(PLAIN)
            self._unsteady.update(self._attempt(PLAIN).acted_differently(self._plain))
        attempt = self._attempt(token.recipe)
        finding = self._judge(attempt) if token.compares else attempt.finding
        if finding is None or mark(*finding.signature) != token.failure:
            self._require_fit(token, attempt)
            token = token._replace(early=0, late=0)  # this is not the failure that they explain
        if finding is not None:
            raise self._error(token.recipe, attempt, finding, token)
        return attempt

    def _require_fit(self, token: Token, attempt: Attempt) -> None:
        if token.program not in (mark(self._name, attempt.opening), mark("", attempt.opening)):
            raise ValueError("the replay token belongs to another program, or to other options")
        held = token.recipe.numbers if token.recipe.kind is Kind.HOLDS else ()
        if attempt.finding is None and held and set(held).isdisjoint(attempt.keys()):
            raise ValueError(
                "the replay token belongs to another program, or to an earlier form of this one: "
                "the steps that it holds back do not occur. Explore the program again"
            )

    def _judge(self, attempt: Attempt) -> Finding | None:
        return attempt.judged_against(self._plain, self._unsteady)

    def _shows(self, recipe: Recipe, finding: Finding) -> Attempt | None:
        found = self._judge(attempt := self._attempt(recipe))
        return attempt if found is not None and found.signature == finding.signature else None

    def _require_repeatable(self, again: Attempt) -> None:
        plain = self._plain
        self._unsteady.update(again.acted_differently(plain))
        if again.finding is not None and again.finding.trouble is not Trouble.EXCEPTION:
            raise self._error(PLAIN, again, again.finding)
        if again.finding is not None:
            raise self._not_repeatable(f"passed, and then {again.finding.text}", again.finding)
        if again.fingerprint != plain.fingerprint:
            first, second = plain.shown_beside(again), again.shown_beside(plain)
            raise self._not_repeatable(f"gave {first}, and then {second}")
        if again.keys() != plain.keys():
            raise self._not_repeatable("submitted or waited for different tasks")

    def _not_repeatable(self, what: str, finding: Finding | None = None) -> RaceError:
        text = (
            f"the program is nondeterministic by itself: under the same schedule it {what}\n"
            "Look for unseeded random numbers, clocks, threads of its own, and state that one "
            "run leaves for the next."
        )
        finding = Finding(Trouble.NONDETERMINISM, text, cause=finding.cause if finding else None)
        return finding.as_error(str(self._token(PLAIN, finding)))

    def _report(self, recipe: Recipe, attempt: Attempt, finding: Finding) -> None:
        """Raises, unless the finding turns out to be a task's own unsteadiness."""
        if finding.trouble is Trouble.STUCK:  # each further run would take the whole timeout
            raise self._error(recipe, attempt, finding)
        if recipe != PLAIN and len(holds := self._shrink(attempt, finding)) <= _MAX_HOLDS:
            recipe = holding(holds)
        if finding.trouble is not Trouble.RACE:  # which is proven by one run
            for _ in range(_CONFIRMATIONS):
                if self._plain.finding is None:
                    self._require_repeatable(self._attempt(PLAIN))
                if self._shows(recipe, finding) is not None:
                    continue
                if finding.trouble is Trouble.UNDECLARED_READ:
                    self._unsteady.update(attempt.acted_differently(self._plain))
                    return
                raise self._not_repeatable(f"sometimes passes, and once {finding.text}", finding)
        attempt = self._shows(recipe, finding) or attempt
        raise self._error(recipe, attempt, self._judge(attempt) or finding)

    def _shrink(self, attempt: Attempt, finding: Finding) -> list[int]:
        """Holding every step, in order, is the schedule itself. Drop the holds it can spare."""
        holds = attempt.keys()
        budget = max(_CONFIRMATIONS, min(_SHRINK_RUNS, _SHRINK_STEPS // (1 + len(holds))))
        size = len(holds)
        while holds and budget:
            start, count = 0, len(holds)
            while start < len(holds) and budget:
                budget -= 1
                fewer = holds[:start] + holds[start + size :]
                if self._shows(holding(fewer), finding) is not None:
                    holds = fewer
                else:
                    start += size
            if size > 1:
                size = max(1, min(size + 1, len(holds)) // 2)
            elif len(holds) == count:
                break
        return holds

    def _blame(self, recipe: Recipe, attempt: Attempt, finding: Finding) -> tuple[int, int]:
        """The places of the step that came too early, and of the held one that it overtook."""
        keys = attempt.keys()
        if recipe.kind is not Kind.HOLDS or finding.trouble not in _NEEDS_BLAME:
            return 0, 0
        for late in [keys.index(key) for key in reversed(recipe.numbers) if key in keys]:

            def fails_at(place: int, late: int = late) -> bool:
                moved = [*keys[:place], keys[late], *keys[place:late], *keys[late + 1 :]]
                other = self._shows(holding(moved), finding)
                return other is not None and other.fingerprint == attempt.fingerprint

            if not fails_at(0):
                return bisect_left(range(late), True, key=fails_at) - 1, late
        return 0, 0

    def _error(
        self, recipe: Recipe, attempt: Attempt, finding: Finding, token: Token | None = None
    ) -> RaceError:
        token = token or self._token(recipe, finding, *self._blame(recipe, attempt, finding))
        lines = []
        if recipe == PLAIN and finding.trouble in _NEEDS_BLAME:
            lines.append("It happens in the plain schedule, where tasks run as they are submitted.")
        elif token.early < token.late < len(attempt.trace):
            early, late = attempt.trace[token.early].actor, attempt.trace[token.late].actor
            lines.append(f"It happens when {early}\n  runs before {late}.")
            lines.append(
                "Fix: if the first needs the second, pass it that future as an argument or in "
                "options(after=[...]), or wait for it."
            )
        return finding.as_error(str(token), *lines, self._advice(str(token)))

    def _token(self, recipe: Recipe, finding: Finding, early: int = 0, late: int = 0) -> Token:
        marks = mark(self._name, self._plain.opening), mark(*finding.signature)
        return Token(recipe, finding.trouble in _COMPARED, self._workers, *marks, early, late)
