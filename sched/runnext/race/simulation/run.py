"""One run of a program: setting up its simulation, cleaning up, and the verdict."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from runnext.core.lowlevel import (
    GOVERNOR,
    PROCESS,
    AdmissionPolicy,
    Scheduler,
    ThreadRequest,
    WatchedFailure,
)
from runnext.race.actors import Actor
from runnext.race.detector.happens_before import Detector
from runnext.race.detector.masking import CandidateRace, WriteMask
from runnext.race.findings import FailureKind, Finding, RaceError, raised
from runnext.race.modes import DEFAULT_TIMEOUT
from runnext.race.platform import Aborted, ManagedThread, Mutex, calling
from runnext.race.simulation import (
    channel_probes,  # noqa: F401
    device_probes,  # noqa: F401
    instrumenting,
    probes,  # noqa: F401
    tasks,  # noqa: F401
)
from runnext.race.simulation.interception import intercepting
from runnext.race.simulation.lines.tracing import trace_this_thread
from runnext.race.simulation.primitives.clocks import Clocks
from runnext.race.simulation.primitives.patches import as_unmanaged
from runnext.race.simulation.primitives.threads import Threads
from runnext.race.simulation.schedule import Simulation
from runnext.race.simulation.watchdog import WATCHDOG
from runnext.race.strategies import ScheduleSpec, from_seed
from runnext.race.switching import AT_TASKS
from runnext.race.tokens import Token, mark
from runnext_devices.sync.callbacks import logger

_GRACE = 0.25  # the seconds for which a deadlock may still be ended by an unmanaged thread
_UNWINDING = 0.5  # the seconds that aborted threads get to let go of what the next run needs
_skips_grace = ContextVar("runnext_is_impatient", default=False)
_ignores_limits = ContextVar("runnext_ignores_limits", default=False)


class Run(Simulation):
    """The thread that creates it is managed, and calls `end`. Executors made on it take part."""

    def __init__(
        self,
        spec: ScheduleSpec,
        timeout: float,
        *,
        is_explored: bool,
        masked: CandidateRace | None = None,
    ) -> None:
        super().__init__(spec, timeout, is_explored=is_explored)
        self.schedulers: list[Scheduler] = []
        self.is_limited = False  # some executor has a `memory_limit` that it heeds
        self._ignores_limits = _ignores_limits.get()
        self.has_ended = False
        self.default_executor: Any = None  # stands in for the process's, while exploring
        self.final_error: RaceError | None = None  # for waits that come after it was given up
        self.detector.mask = None if masked is None else WriteMask(masked)
        self._failures: list[tuple[Actor | None, WatchedFailure]] = []
        self.threads, self.clocks = Threads(self), Clocks()
        self._undo = ExitStack()
        # After a failure, its creator and the caller of `explore` both stop it.
        self._stopping = Mutex()
        self._untrace: Callable[[], None] = lambda: None
        self.expects_unmanaged = any(each.load.is_busy() for each in PROCESS.schedulers.members())
        if is_explored:
            self.grace = 0.0 if _skips_grace.get() else min(timeout, _GRACE)
            GOVERNOR.take(request := ThreadRequest(1))
            self._undo.callback(GOVERNOR.drop, request)
            # trio shuffles its tasks with this generator, so no program under it would repeat.
            if (trio_random := getattr(sys.modules.get("trio._core._run"), "_r", None)) is not None:
                self._undo.callback(trio_random.setstate, trio_random.getstate())
                trio_random.seed(0)
            if gc.isenabled():  # its timing would decide when a device's memory is freed
                gc.disable()
                self._undo.callback(gc.enable)
        instrumenting.install(self)
        with as_unmanaged():
            WATCHDOG.watch(self)
        self.enter()
        self._undo.enter_context(intercepting(spec.switching))
        if self.waits.switches:
            self.first.on_point = self.preemption.on_point
            self._untrace = trace_this_thread()

    @property
    def is_concurrent(self) -> bool:
        return bool(self.schedulers or self.threads.managed_threads)

    def on_start(self, managed: ManagedThread) -> None:
        if self.waits.switches:
            managed.on_point = self.preemption.on_point
            trace_this_thread()

    def heeded(self, limits: tuple[AdmissionPolicy, ...]) -> tuple[AdmissionPolicy, ...]:
        """The memory limits that apply. A token from a run without them replays without them."""
        limits = () if self._ignores_limits else limits
        self.is_limited |= bool(limits)
        return limits

    def note_failure(self, actor: Actor | None, failure: WatchedFailure) -> None:
        if self.is_aborted:
            failure.is_read = True
        elif self.is_explored:
            self._failures.append((actor, failure))

    def raise_if_aborted(self, managed: ManagedThread) -> None:
        if managed is not self.first or self.gave_up is None:
            super().raise_if_aborted(managed)
        elif self.is_explored:
            raise Aborted
        else:
            self._conclude()

    def after_shutdown(self) -> None:
        """A run made by `race=` ends with its last executor. Each shutdown raises findings."""
        if self.is_explored or self.has_ended:
            return
        if calling.managed is not self.first and (self.gave_up is None or calling.managed):
            return
        if self.gave_up or all(each.has_ended for each in self.schedulers):
            self._conclude()
        elif (finding := self.verdict()) is not None:
            self.findings.clear()
            raise self._error(finding)

    def finish_work(self) -> None:
        self.threads.finish()
        for scheduler in self.schedulers:
            scheduler.close()
        for scheduler in self.schedulers:
            scheduler.join()
        self.threads.finish()  # those that tasks have started meanwhile

    def end(self) -> None:
        """May be repeated."""
        if self.has_ended:
            return
        self.has_ended = True
        try:
            self.threads.cancel()
            self.drain()  # so that those threads end, and the threads of devices
        finally:
            if calling.managed is self.first:
                self._untrace()
            self.stop()
            self.leave()

    def stop(self) -> None:
        """Let all threads run freely, and undo the set-up. Any thread may call it."""
        WATCHDOG.forget(self)
        self.note_unmanaged()
        self.run_freely(abort=self.gave_up is not None)
        if self.waits.switches and self.findings:
            self._let_unwind()
        with self._stopping:
            self._clean_up()

    def verdict(self) -> Finding | None:
        """A race comes first, as the likely cause of the rest."""
        return min(self.findings, key=lambda x: x.kind is not FailureKind.RACE, default=None)

    def _clean_up(self) -> None:
        self.preemption.objects.clear()
        instrumenting.uninstall(self)
        self._undo.close()
        for actor, failure in self._failures:
            if not failure.is_read:
                failure.is_read = True
                who = f"{actor or 'a task'}, whose error nobody read,"
                self.findings.append(raised(who, failure._error))
        self._failures.clear()
        self.default_executor = None
        self.step_sources = []  # a finished task may keep all this for long

    def _let_unwind(self) -> None:
        deadline, caller = time.monotonic() + _UNWINDING, threading.current_thread()
        with self.mutex:
            managed_threads = list(self.managed_threads)
        others = [x for x in managed_threads if x.actor and x is not self.first]
        for managed in (*others, self.first):
            if managed.thread is not caller and managed.thread is not None:
                managed.thread.join(max(0.0, deadline - time.monotonic()))
        if not any(managed.is_alive() for managed in others):
            with self._stopping:
                self.waits.free_locks()

    def _conclude(self) -> None:
        _open_runs.discard(self)
        self.end()
        self.detector, self.trace = Detector(self.findings, compares_runs=False), []
        if (finding := self.verdict()) is not None:
            error = self._error(finding)
            self.final_error = error if self.gave_up else None
            raise error

    def _error(self, finding: Finding) -> RaceError:
        workers = self.schedulers[0].settings.workers
        marks = mark("", self.opening), mark(*finding.signature)
        token = str(Token(self.spec, False, workers, *marks, is_limited=self.is_limited))
        return finding.as_error(token, f"Replay token: {token}")


def current_run() -> Run | None:
    run = None if calling.managed is None else calling.managed.platform
    return run if isinstance(run, Run) and not run.is_free_running else None


@contextmanager
def joining(seed: int) -> Iterator[Run]:
    """For making an executor in the calling thread's run, or else in a new one.

    A new one always has `switch="tasks"`: it has no known end, and a seed must keep its meaning.
    """
    spec = from_seed(seed)._replace(switching=AT_TASKS)
    if (run := current_run()) is not None:
        if not run.is_explored and run.spec != spec:
            run.follow(spec)
        yield run
        return
    run = Run(spec, DEFAULT_TIMEOUT, is_explored=False)
    try:
        yield run
    except BaseException:
        run.end()
        raise
    _open_runs.add(run)


@contextmanager
def as_recorded(token: Token) -> Iterator[None]:
    """Runs made in the block heed `memory_limit` only if the token's own run did."""
    before = _ignores_limits.set(not token.is_limited)
    try:
        yield
    finally:
        _ignores_limits.reset(before)


@contextmanager
def without_grace() -> Iterator[None]:
    """Runs made in the block report a deadlock at once. For repeating one that is known."""
    before = _skips_grace.set(True)
    try:
        yield
    finally:
        _skips_grace.reset(before)


def _finish_at_exit() -> None:
    """The main thread has the turn, so without this no remaining task would run."""
    for run in _open_runs.copy():
        try:
            if calling.managed is run.first:
                run.finish_work()
            elif run.findings:
                run._conclude()
        except RaceError as error:
            logger.error("%s", error)
        run.stop()


def _should_log(record: logging.LogRecord) -> bool:
    return not (record.exc_info and record.exc_info[0] is Aborted)


_open_runs: set[Run] = set()
logger.addFilter(_should_log)
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
