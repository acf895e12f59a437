"""Trying many schedules, and making a failure into a short token and two names."""

from collections.abc import Callable
from itertools import islice

from runnext.core.lowlevel import on_one_thread
from runnext.race.findings import Finding, RaceError, Trouble
from runnext.race.search.attempts import Attempt
from runnext.race.search.oracle import Attempter, Judge
from runnext.race.search.shrinking import blame, shrink
from runnext.race.search.strategies import PLAIN, Kind, Recipe, holding, portfolio
from runnext.race.search.tokens import Token, mark, parse
from runnext.race.simulation.actors import STREAM_AGE
from runnext.race.simulation.run import as_recorded

_MAX_HOLDS = 6  # a longer list makes a longer token than the recipe that found it
_CONFIRMATIONS = 4
_COMPARED = (Trouble.OTHER_RESULT, Trouble.UNDECLARED_READ)
_NEEDS_BLAME = (Trouble.EXCEPTION, Trouble.OTHER_RESULT, Trouble.DEADLOCK)
_PROVEN = (Trouble.RACE, Trouble.UNDECLARED_READ, Trouble.STUCK)  # with no need to repeat them


class Search:
    """`name` marks the program's tokens, and `advice` says how to use one."""

    def __init__(
        self, attempt: Attempter, name: str, workers: int, advice: Callable[[str], str]
    ) -> None:
        self._attempt = attempt
        self._name = name
        self._workers = workers
        self._advice = advice

    def explore(self, runs: int, seed: int) -> Attempt:
        """Returns the last attempt, or raises `RaceError`."""
        # Each run pins BLAS too, but then its threads would start and spin in between.
        return on_one_thread(lambda: self._explore(runs, seed))

    def _explore(self, runs: int, seed: int) -> Attempt:
        judge = Judge(self._attempt)
        last = plain = judge.plain
        if plain.finding is not None:
            raise self._investigate(judge, PLAIN, plain, plain.finding)
        if runs > 1:
            self._require_repeatable(judge)
        for recipe in islice(portfolio(seed, plain.trace), runs - 1):
            if (finding := judge.verdict(recipe, last := judge.attempt(recipe))) is not None:
                raise self._investigate(judge, recipe, last, finding)
        return last

    def replay(self, text: str) -> Attempt:
        token = parse(text)
        if token.is_of_nondeterminism:
            return self.explore(2, 0)
        with as_recorded(token):
            judge = Judge(self._attempt) if token.compares else None
            attempt = self._attempt(token.recipe, None)
            finding = attempt.finding if judge is None else judge.verdict(token.recipe, attempt)
        if finding is None or mark(*finding.signature) != token.failure:
            self._require_fit(token, attempt)
            token = token._replace(early=0, late=0)  # this is not the failure that they explain
        if finding is not None:
            raise self._error(token, attempt, finding)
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

    def _require_repeatable(self, judge: Judge) -> None:
        again = judge.attempt(PLAIN)
        if again.finding is not None and again.finding.trouble in _PROVEN:
            raise self._error(self._token(judge, PLAIN, again.finding), again, again.finding)
        if (variation := judge.variation(again)) is not None:
            raise self._not_repeatable(judge, variation, again.finding)

    def _not_repeatable(self, judge: Judge, what: str, seen: Finding | None) -> RaceError:
        text = (
            f"the program is nondeterministic by itself: under the same schedule it {what}\n"
            "Look for unseeded random numbers, clocks, threads of its own, and state that one "
            "run leaves for the next."
        )
        finding = Finding(Trouble.NONDETERMINISM, text, cause=seen.cause if seen else None)
        return finding.as_error(str(self._token(judge, PLAIN, finding)))

    def _investigate(
        self, judge: Judge, recipe: Recipe, attempt: Attempt, finding: Finding
    ) -> RaceError:
        if finding.trouble is Trouble.STUCK:  # each further run would take the whole timeout
            return self._error(self._token(judge, recipe, finding), attempt, finding)
        if recipe != PLAIN:
            holds = shrink(attempt.keys(), lambda x: bool(judge.shows(holding(x), finding)))
            recipe = holding(holds) if len(holds) <= _MAX_HOLDS else recipe
        for _ in range(1 if finding.trouble in _PROVEN else _CONFIRMATIONS):
            if finding.trouble not in _PROVEN and judge.plain.finding is None:
                self._require_repeatable(judge)
            if (shown := judge.shows(recipe, finding)) is not None:
                attempt, finding = shown
            elif finding.trouble not in _PROVEN:
                what = f"sometimes passes, and once {finding.text}"
                return self._not_repeatable(judge, what, finding)
        token = self._token(judge, recipe, finding)
        if recipe.kind is Kind.HOLDS and finding.trouble in _NEEDS_BLAME:

            def fails_alike(steps: list[int]) -> bool:
                shown = judge.shows(holding(steps), finding)
                return shown is not None and shown[0].fingerprint == attempt.fingerprint

            early, late = blame(attempt.keys(), recipe.numbers, fails_alike)
            token = token._replace(early=early, late=late)
        return self._error(token, attempt, finding)

    def _error(self, token: Token, attempt: Attempt, finding: Finding) -> RaceError:
        lines = []
        if token.recipe == PLAIN and finding.trouble in _NEEDS_BLAME:
            lines.append("It happens in the plain schedule, where tasks run as they are submitted.")
        elif token.early < token.late < len(attempt.trace):
            early, late = attempt.trace[token.early].actor, attempt.trace[token.late].actor
            fix = "pass one's future to the other, as an argument or in after=, or wait for it"
            if max(early.age, late.age) >= STREAM_AGE:
                fix = "wait for the event or the result of the transfer or kernel"
            what = "This one comes" if finding.trouble is Trouble.OTHER_RESULT else "It happens"
            lines.append(f"{what} when {early}\n  runs before {late}.")
            lines.append(f"Nothing orders the two. Fix: {fix}.")
        return finding.as_error(str(token), *lines, self._advice(str(token)))

    def _token(self, judge: Judge, recipe: Recipe, finding: Finding) -> Token:
        marks = mark(self._name, judge.plain.opening), mark(*finding.signature)
        return Token(
            recipe,
            finding.trouble in _COMPARED,
            self._workers,
            *marks,
            is_limited=judge.plain.is_limited,
        )
