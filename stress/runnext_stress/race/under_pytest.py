"""Running one test under many schedules, each with fresh fixtures. Only the last run is logged."""

import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import pytest
from _pytest.runner import runtestprotocol

import runnext
from runnext.race.detector.masking import CandidateRace
from runnext.race.findings import FailureKind, Finding, raised
from runnext.race.modes import DEFAULT_TIMEOUT
from runnext.race.platform import Aborted
from runnext.race.search.attempts import Attempt
from runnext.race.search.explorer import Search
from runnext.race.simulation.primitives.patches import as_unmanaged
from runnext.race.simulation.run import Run
from runnext.race.strategies import PLAIN, ScheduleSpec
from runnext.race.tokens import parse
from runnext_stress.quoting import not_an_option, shell_command
from runnext_stress.race.pytest_selection import MARKER, is_explored
from runnext_stress.race.pytest_settings import Settings

_NOT_FAILURES = (
    *(KeyboardInterrupt, pytest.exit.Exception),
    *(pytest.skip.Exception, pytest.xfail.Exception),
)


class _DidNotRun(Exception):
    """The test was skipped, or its setup failed, which the logged run will show."""


class Explorer:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        try:
            self._defaults = Settings.from_options(option)
            self._token = None if option.runnext_replay is None else parse(option.runnext_replay)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self._misfits = 0  # tests that the token does not belong to
        self._time_limit: Any = None  # pytest-timeout's settings for the present test
        self._settings = self._defaults  # of the present test
        self._unseen: list[str] = []  # by the search of the present test
        # Of the present run of the present test:
        self._item: pytest.Item | None = None
        self._recipe = PLAIN
        self._masked: CandidateRace | None = None
        self._run: Run | None = None
        self._ending = ExitStack()  # closing it ends `_run`
        self._is_logged = False
        self._verdict: BaseException | None = None  # for the logged run to show

    def is_running(self, item: pytest.Item) -> bool:
        return item is self._item

    @contextmanager
    def executor(self) -> Iterator[runnext.Executor]:
        is_begun = self._run is not None
        self._begin_run()
        executor = runnext.Executor()
        yield executor
        if is_begun:  # so the run goes on, and earlier fixtures are torn down meanwhile
            _unless_aborted(executor.shutdown)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if not is_explored(item):
            return None
        try:
            self._settings = self._defaults.with_markers(item)
        except (TypeError, ValueError):
            return None  # its setup fails
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._item, self._is_logged, self._unseen = item, False, []
        try:
            self._recipe, self._verdict = self._search(item)
            self._is_logged, self._masked = True, None
            self._run_test(item, nextitem)
        finally:
            self._item = self._run = self._verdict = self._time_limit = None
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            self._defaults.with_markers(item)
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"{MARKER}: {error}", pytrace=False) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        """A marked test's own fixtures take part, as they may start threads. Wider ones do not."""
        if self.is_running(request.node) and request.node.get_closest_marker(MARKER):
            self._begin_run()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, None]:
        __tracebackhide__ = True
        if item is self._item and item.get_closest_marker(MARKER):
            self._begin_run()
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
                run.give_up(Finding(FailureKind.STUCK, str(error)))
                run.findings.append(Finding(FailureKind.STUCK, str(error), cause=error))
            elif run.gave_up is None:
                run.findings.append(raised("the test", error))
        if self._unseen:
            item.add_report_section("call", "race mode", "\n".join(self._unseen))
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

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_timeout_set_timer(
        self, item: pytest.Item, settings: Any
    ) -> Generator[None, Any, Any]:
        self._time_limit = settings if is_explored(item) and not settings.func_only else None
        return (yield from _outside_the_run())

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        return (yield from _outside_the_run())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self) -> Generator[None, Any, Any]:
        return (yield from _outside_the_run())

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self) -> Generator[None, Any, Any]:
        return (yield from _outside_the_run())

    def _begin_run(self) -> Run:
        """It ends after the fixtures that are set up from now on have been torn down."""
        if self._run is None:
            assert self._item is not None
            timeout = self._settings.timeout
            run = self._run = Run(self._recipe, timeout, is_explored=True, masked=self._masked)
            self._ending.callback(_unless_aborted, run.end)
            self._ending.enter_context(_interruptible(run))
            self._ending.callback(_unless_aborted, run.finish_work)
            add = self._item.addfinalizer
            add(self._ending.close)
            # pytest would drop the remaining finalizers after one that raises `Aborted`.
            self._ending.enter_context(
                patch.object(self._item, "addfinalizer", lambda x: add(partial(_unless_aborted, x)))
            )
        return self._run

    def _search(self, item: pytest.Item) -> tuple[ScheduleSpec, BaseException | None]:
        settings = self._settings
        search = Search(
            partial(self._attempt, item),
            item.name,
            0,
            partial(self._advice, item),
            settings.switching,
        )
        plain = PLAIN._replace(switching=settings.switching)
        try:
            if self._token is None:
                search.explore(settings.runs, settings.seed)
            else:
                search.replay(str(self._token))
        except runnext.RaceError as error:
            return parse(error.token).spec, error.with_traceback(None)
        except ValueError as error:
            self._misfits += 1
            if self._misfits < sum(map(is_explored, item.session.items)):
                return plain, pytest.skip.Exception(str(error))
            return plain, pytest.fail.Exception(str(error), pytrace=False)
        except _DidNotRun:
            return self._recipe, None
        self._unseen = search.unseen()
        return plain if self._token is None else self._token.spec, None

    def _attempt(
        self, item: pytest.Item, spec: ScheduleSpec, masked: CandidateRace | None
    ) -> Attempt:
        self._recipe, self._masked = spec, masked
        reports = self._run_test(item, item.parent)  # which keeps wider fixtures alive
        run: Run | None = self._run
        if run is None or any(report.skipped for report in reports):
            raise _DidNotRun
        for report in reports:
            # A strict xfail fails with plain text here, since the call's error was taken.
            if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
                text = f"the test's {report.when} failed: {crash.message}"
                run.findings.append(Finding(FailureKind.EXCEPTION, text, report.when))
        return Attempt.of(run)

    def _run_test(self, item: pytest.Item, nextitem: Any) -> list[pytest.TestReport]:
        self._run = None
        item._report_sections.clear()  # what earlier runs printed
        if vars(item).pop("_instance", None) is not None:  # so that it gets a new `self`
            vars(item)["_obj"] = None
        if (settings := self._time_limit) is not None:  # which is for one run
            item.ihook.pytest_timeout_cancel_timer(item=item)
            item.ihook.pytest_timeout_set_timer(item=item, settings=settings)
        try:
            return runtestprotocol(item, self._is_logged, nextitem)
        finally:
            self._ending.close()

    def _advice(self, item: pytest.Item, token: str) -> str:
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        words = ["pytest", f"{not_an_option(path)}::{item.nodeid.partition('::')[2]}"]
        if self._defaults.timeout != DEFAULT_TIMEOUT:
            words += ["--runnext-timeout", f"{self._defaults.timeout:g}"]
        return f"Replay: {shell_command([*words, '--runnext-replay', token])}"


@contextmanager
def _interruptible(run: Run) -> Iterator[None]:
    """Only a signal can end a wait on the main thread. SIGURG is otherwise ignored."""
    if not hasattr(signal, "SIGURG") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def abort(number: int, frame: object) -> None:
        if run.gave_up is not None:
            raise Aborted

    before = signal.signal(signal.SIGURG, abort)
    run.interrupt_first = partial(signal.pthread_kill, threading.get_ident(), signal.SIGURG)
    try:
        yield
    finally:
        signal.signal(signal.SIGURG, before)


def _unless_aborted(function: Callable[[], object]) -> None:
    with suppress(Aborted):
        function()


def _outside_the_run() -> Generator[None, Any, Any]:
    """Other plugins' hooks come during a run, and their threads and locks take no part."""
    with as_unmanaged():
        return (yield)
