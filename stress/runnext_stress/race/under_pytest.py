"""Running one test under many schedules, each with fresh fixtures. Only the last run is logged."""

import os
import shlex
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

import runnext
from runnext.race.detector.masking import Suspicion
from runnext.race.findings import Finding, Trouble, raised
from runnext.race.modes import DEFAULT_TIMEOUT, checked_seed
from runnext.race.search.attempts import Attempt
from runnext.race.search.explorer import Search
from runnext.race.search.strategies import PLAIN, Recipe
from runnext.race.search.tokens import parse
from runnext.race.simulation.platform import Dismissed
from runnext.race.simulation.run import Run

_FIXTURE = "runnext_executor"
_NOT_FAILURES = (
    *(KeyboardInterrupt, pytest.exit.Exception),
    *(pytest.skip.Exception, pytest.xfail.Exception),
)


class _DidNotRun(Exception):
    """The test was skipped, or its setup failed, which the logged run will show."""


class Explorer:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self._runs, self._seed = option.runnext_race, checked_seed("seed", option.runnext_seed)
        self._timeout = (
            DEFAULT_TIMEOUT if option.runnext_timeout is None else option.runnext_timeout
        )
        if (self._runs is not None and self._runs < 1) or not self._timeout > 0:
            raise pytest.UsageError("--runnext-race and --runnext-timeout take a number above 0")
        try:
            self._token = None if option.runnext_replay is None else parse(option.runnext_replay)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self._misfits = 0  # tests that the token does not belong to
        self._time_limit: Any = None  # pytest-timeout's settings for the present test
        # Of the present run of the present test:
        self._item: pytest.Item | None = None
        self._recipe = PLAIN
        self._veiled: Suspicion | None = None
        self._run: Run | None = None
        self._is_logged = False
        self._verdict: BaseException | None = None  # for the logged run to show

    def is_running(self, item: pytest.Item) -> bool:
        return item is self._item

    @contextmanager
    def executor(self) -> Iterator[runnext.Executor]:
        run = self._run = Run(self._recipe, self._timeout, is_explored=True, veiled=self._veiled)
        try:
            with _interruptible(run):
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
            self._run_test(item, nextitem)
        finally:
            self._item = self._run = self._verdict = self._time_limit = None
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
        except _NOT_FAILURES:
            raise
        except BaseException as error:
            if self._is_logged and self._verdict is None:
                raise
            if isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout"):
                run.give_up(Finding(Trouble.STUCK, str(error)))
                run.findings.append(Finding(Trouble.STUCK, str(error), cause=error))
            elif run.gave_up is None:
                run.findings.append(raised("the test", error))
        if self._is_logged and self._verdict is not None:
            raise self._verdict

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A fixture's failure, or a `unittest` test's, takes the place of ours."""
        report = yield
        verdict = self._verdict if item is self._item else None
        if report.failed and isinstance(verdict, runnext.RaceError):
            add_section = getattr(report.longrepr, "addsection", None)
            if add_section is not None and verdict.token not in report.longreprtext:
                add_section("race mode", str(verdict))
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        self._time_limit = settings if _uses_fixture(item) and not settings.func_only else None

    def _search(self, item: pytest.Item) -> tuple[Recipe, BaseException | None]:
        search = Search(partial(self._attempt, item), item.name, 0, partial(self._advice, item))
        try:
            if self._token is None:
                search.explore(self._runs, self._seed)
            else:
                search.replay(str(self._token))
        except runnext.RaceError as error:
            return parse(error.token).recipe, error.with_traceback(None)
        except ValueError as error:
            self._misfits += 1
            if self._misfits < sum(map(_uses_fixture, item.session.items)):
                return PLAIN, pytest.skip.Exception(str(error))
            return PLAIN, pytest.fail.Exception(str(error), pytrace=False)
        except _DidNotRun:
            return self._recipe, None
        return PLAIN if self._token is None else self._token.recipe, None

    def _attempt(self, item: pytest.Item, recipe: Recipe, veiled: Suspicion | None) -> Attempt:
        self._recipe, self._veiled, self._run = recipe, veiled, None
        reports = self._run_test(item, item.parent)  # which keeps wider fixtures alive
        run: Run | None = self._run
        if run is None or any(report.skipped for report in reports):
            raise _DidNotRun
        for report in reports:
            # A strict xfail fails with plain text here, since the call's error was taken.
            if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
                text = f"the test's {report.when} failed: {crash.message}"
                run.findings.append(Finding(Trouble.EXCEPTION, text, report.when))
        return Attempt.of(run)

    def _run_test(self, item: pytest.Item, nextitem: Any) -> list[pytest.TestReport]:
        item._report_sections.clear()  # what earlier runs printed
        if vars(item).pop("_instance", None) is not None:  # so that it gets a new `self`
            vars(item)["_obj"] = None
        if (settings := self._time_limit) is not None:  # which is for one run
            item.ihook.pytest_timeout_cancel_timer(item=item)
            item.ihook.pytest_timeout_set_timer(item=item, settings=settings)
        return runtestprotocol(item, self._is_logged, nextitem)

    def _advice(self, item: pytest.Item, token: str) -> str:
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
        if self._timeout != DEFAULT_TIMEOUT:
            words += ["--runnext-timeout", f"{self._timeout:g}"]
        return f"Replay: {shlex.join([*words, '--runnext-replay', token])}"


@contextmanager
def _interruptible(run: Run) -> Iterator[None]:
    """Only a signal ends a wait of the main thread's. This one is otherwise ignored."""
    if not hasattr(signal, "SIGURG") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def dismiss(number: int, frame: object) -> None:
        if run.gave_up is not None:
            raise Dismissed

    before = signal.signal(signal.SIGURG, dismiss)
    run.interrupt_first = partial(signal.pthread_kill, threading.get_ident(), signal.SIGURG)
    try:
        yield
    finally:
        signal.signal(signal.SIGURG, before)


def _uses_fixture(item: pytest.Item) -> bool:
    return _FIXTURE in getattr(item, "fixturenames", ())
