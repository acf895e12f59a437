"""Running one test under many schedules, each with fresh fixtures. Only the last run is logged."""

import os
import shlex
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import pytest
from _pytest.runner import runtestprotocol

import runnext
from runnext.race.attempts import Attempt
from runnext.race.baton import Dismissed
from runnext.race.findings import Finding, Trouble, raised
from runnext.race.modes import DEFAULT_TIMEOUT, checked_seed
from runnext.race.run import Run
from runnext.race.search import Search
from runnext.race.strategies import PLAIN, Recipe
from runnext.race.tokens import parse
from runnext.race.veil import Suspicion

_FIXTURE = "runnext_executor"
_NOT_FAILURES = (KeyboardInterrupt, pytest.skip.Exception, pytest.xfail.Exception)


class _DidNotRun(Exception):
    """The test was skipped, or its setup failed, which the logged run will show."""


class Explorer:
    def __init__(self, runs: int | None, seed: int, token: str | None) -> None:
        if runs is not None and runs < 0:
            raise pytest.UsageError("--runnext-race takes a number of schedules, 1 or more")
        try:
            self._token = None if token is None else parse(token)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self._runs, self._seed = runs or 0, checked_seed("--runnext-seed", seed)
        # Of the present run of the present test:
        self._item: pytest.Item | None = None
        self._recipe = PLAIN
        self._veiled: Suspicion | None = None
        self._run: Run | None = None
        self._is_logged = False
        self._verdict: BaseException | None = None  # for the logged run to raise

    def is_running(self, item: pytest.Item) -> bool:
        return item is self._item

    @contextmanager
    def executor(self) -> Iterator[runnext.Executor]:
        run = self._run = Run(self._recipe, DEFAULT_TIMEOUT, is_explored=True, veiled=self._veiled)
        try:
            yield runnext.Executor()
            with suppress(Dismissed):
                run.finish_work()
        finally:
            with suppress(Dismissed):
                run.end()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if not _uses_fixture(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._item, self._is_logged = item, False
        try:
            self._recipe, self._verdict = self._search(item)
            self._is_logged, self._veiled = True, None
            _run_test(item, nextitem, log=True)
        finally:
            self._item = self._run = self._verdict = None
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, None]:
        __tracebackhide__ = True
        if item is not self._item or (run := self._run) is None:
            yield
            return
        try:
            yield
        except (*_NOT_FAILURES, pytest.exit.Exception):
            raise
        except BaseException as error:
            if self._is_logged and self._verdict is None:
                raise
            if run.gave_up is None:
                run.findings.append(raised("the test", error))
        if self._is_logged and self._verdict is not None:
            raise self._verdict

    def _search(self, item: pytest.Item) -> tuple[Recipe, BaseException | None]:
        search = Search(partial(self._attempt, item), item.name, 0, partial(_advice, item))
        try:
            if self._token is None:
                search.explore(self._runs, self._seed)
            else:
                search.replay(str(self._token))
        except runnext.RaceError as error:
            return parse(error.token).recipe, error.with_traceback(None)
        except ValueError as error:
            is_alone = sum(map(_uses_fixture, item.session.items)) == 1
            outcome = pytest.fail.Exception if is_alone else pytest.skip.Exception
            return PLAIN, outcome(str(error), pytrace=False)
        except _DidNotRun:
            return self._recipe, None
        return PLAIN if self._token is None else self._token.recipe, None

    def _attempt(self, item: pytest.Item, recipe: Recipe, veiled: Suspicion | None) -> Attempt:
        self._recipe, self._veiled, self._run = recipe, veiled, None
        reports = _run_test(item, item.parent, log=False)  # which keeps wider fixtures alive
        run: Run | None = self._run
        if run is None or any(report.skipped for report in reports):
            raise _DidNotRun
        for report in reports:
            if report.failed and report.when != "call":
                last_lines = "\n  ".join(report.longreprtext.splitlines()[-3:])
                text = f"the test's {report.when} failed:\n  {last_lines}"
                run.findings.append(Finding(Trouble.EXCEPTION, text, report.when))
        return Attempt.of(run)


def _run_test(item: pytest.Item, nextitem: object, *, log: bool) -> list[pytest.TestReport]:
    item._report_sections.clear()  # what earlier runs printed
    item.user_properties.clear()
    return runtestprotocol(item, log, nextitem)  # type: ignore[arg-type]


def _uses_fixture(item: pytest.Item) -> bool:
    return _FIXTURE in getattr(item, "fixturenames", ())


def _advice(item: pytest.Item, token: str) -> str:
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    test = f"{path}::{item.nodeid.partition('::')[2]}"
    return f"Replay: {shlex.join(['pytest', test, '--runnext-replay', token])}"
