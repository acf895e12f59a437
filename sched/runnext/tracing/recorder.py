"""Turns a scheduler's calls to its `Observer` and `Tracer` into events in the open traces' logs.

`submit`, `start` and `finish` run for every task, so they build their events inline.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from itertools import count, islice
from operator import is_not
from threading import get_ident
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from runnext.core.lowlevel import (
    DONE,
    Future,
    Observer,
    Scheduler,
    Share,
    SourceLine,
    Task,
    TimedNode,
    current,
)
from runnext.tensor.call_site import user_frame
from runnext.tracing import log
from runnext.tracing.log import FINISH, START, SUBMIT, Log, LogEvent, clock
from runnext_devices.sync.awaiting import Completion

_MAX_SERIALS = 16  # in one event; a wait for more futures counts as a wait for everything
_INTERNAL = "(scheduling)"
_next_serial = count(1).__next__
_WITH_BYTES = np.ndarray, tuple  # not a list, or `gather` would count its inputs again


def attach(scheduler: Scheduler, target: Log) -> None:
    with scheduler.transition_lock:
        recorder = scheduler.tracer
        if not isinstance(recorder, TraceRecorder):
            recorder = TraceRecorder(scheduler)
        target.executors.append(recorder.workers)
        _install(scheduler, recorder, [*recorder.logs, target])


def detach(scheduler: Scheduler, target: Log) -> None:
    """Safe to call again, as after Ctrl-C."""
    with scheduler.transition_lock:
        if isinstance(recorder := scheduler.tracer, TraceRecorder):
            _install(scheduler, recorder, list(filter(partial(is_not, target), recorder.logs)))


def _install(scheduler: Scheduler, recorder: "TraceRecorder", logs: list[Log]) -> None:
    recorder.write_to(logs)
    usual = scheduler.settings.internals.observer  # race mode's, or shuffling's
    if logs:
        scheduler.tracer = recorder
        scheduler.observer = recorder if usual is None else _ObserverPair(usual, recorder)
    else:
        scheduler.observer, scheduler.tracer = usual, None


class TraceRecorder:
    """A scheduler's observer and tracer, for as long as any trace of it is open."""

    __slots__ = ("_worker_at", "_write", "logs", "workers")

    def __init__(self, scheduler: Scheduler) -> None:
        self.workers = [_next_serial() for _ in range(scheduler.settings.workers)]
        self._worker_at = [*self.workers, None]  # an extra worker has the index -1, and no track
        self.write_to([])

    def write_to(self, logs: list[Log]) -> None:
        """The caller holds the scheduler's transition lock."""
        self.logs = logs
        self._write: Callable[[LogEvent], None] = (
            logs[0].fields.extend if len(logs) == 1 else partial(_write_to_each, logs)
        )

    def submit(self, task: Task[Any]) -> None:
        # A batch is given its number by the first task that needs it, which is submitted earlier.
        if not (serial := task._serial):
            serial = task._serial = _next_serial()
        inputs: tuple[Hashable, ...] = ()
        if task._inputs:
            serials = []
            for source in task._inputs:  # quicker than a comprehension
                serials.append(source._serial or self._number(source))
            inputs = tuple(serials)
            if len(inputs) > _MAX_SERIALS:
                inputs = self._link(serial, inputs, is_detached=False)
        self._write((SUBMIT, clock(), get_ident(), serial, inputs, 0, 0, 0))

    def start(self, task: Task[Any], worker: int) -> None:
        fn = task._fn
        name = fn.__qualname__ if type(fn) is FunctionType and task._name is None else _name(task)
        code: CodeType | None
        try:
            code, offset = task._code, task._offset
        except AttributeError:
            code, offset = None, 0
        serial = task._serial or self._number(task)
        self._write(
            (START, clock(), get_ident(), serial, self._worker_at[worker], name, code, offset)
        )

    def finish(self, task: Task[Any]) -> None:
        result, error = task._result, task._exception
        nbytes = _bytes_in(result) if issubclass(type(result), _WITH_BYTES) else 0
        failure = None if error is None else type(error).__name__
        self._write((FINISH, clock(), get_ident(), task._serial, nbytes, failure, 0, 0))

    def steal(self, thief: int, victim: int, count: int) -> None:
        self._log(log.STEAL, self._worker_at[thief], self._worker_at[victim], count)

    def link(self, task: Task[Any], serial: Hashable, inputs: Iterable[Hashable]) -> None:
        task._serial = serial
        self._link(serial, tuple(inputs), is_detached=True)

    def recruit(self, helper: Task[Any]) -> None:
        self._log(log.RECRUIT, self._number(helper))

    def adopt(self, task: Task[Any]) -> None:
        self._log(log.ADOPT, task._serial or self._number(task), _name(task))

    def park(self, task: Task[Any], awaited: Collection[Future[Any]]) -> None:
        self._log(log.PARK, task._serial, self._serials(awaited))

    def wait(
        self, awaited: Collection[Future[Any]], sleep: Callable[..., object], *args: Any
    ) -> None:
        try:
            self._log(log.PAUSE, self._serials(awaited) if len(awaited) <= _MAX_SERIALS else ())
            sleep(*args)
        finally:
            self.resume()

    def resume(self, *, on_worker: bool = True) -> None:
        runner = current.runner
        if on_worker and runner and runner.worker and runner.scheduler.tracer is self:
            self._log(log.RESUME, self._worker_at[runner.worker.index])
        else:
            self._log(log.RESUME, None)

    def enter(self, name: str, place: SourceLine | None = None) -> None:
        self._log(log.ENTER, name, place or _users_place())

    def leave(self, result: object = None, shares: Sequence[Share] = ()) -> None:
        self._log(log.LEAVE, _bytes_in(result), shares)

    def call(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            self.enter(name)
            result = fn(*args, **kwargs)
            return result
        finally:
            self.leave(result)

    def call_op(self, name: str, estimate: float, fn: Callable[..., Any], /, *args: Any) -> Any:
        result = None
        try:
            self._log(log.ENTER, name, _users_place(), estimate)
            result = fn(*args)
            return result
        finally:
            self.leave(result)

    def note_replay(self, name: str) -> None:
        self._log(log.REPLAY, name, _users_place())

    def describe(self, place: SourceLine, result: object, estimate: float) -> None:
        self._log(log.DESCRIBE, place, _bytes_in(result), estimate)

    def divide(self, seconds: float, pieces: int) -> None:
        self._log(log.DIVIDE, seconds, pieces)

    def ran_job(
        self, nodes: Sequence[TimedNode], stretches: Sequence[tuple[int, float, float]]
    ) -> None:
        for number, node in enumerate(nodes):
            self._log(log.NODE, number, *node)
        own = 0.0
        for thread, start, end in stretches:
            if thread == get_ident():
                own += end - start
            else:
                self._log(log.STRETCH, thread, start, end, self.workers)
        self._log(log.JOB, max(x[2] for x in stretches) - min(x[1] for x in stretches), own)

    def fall_back(self, name: str, nbytes: int) -> None:
        self._log(log.FALLBACK, name, _users_place(), nbytes)

    def issue(
        self, stream: str, name: str, nbytes: int, inputs: Collection[Future[Any]] = ()
    ) -> Callable[[Completion], None]:
        serial = _next_serial()
        self._log(
            log.ISSUE,
            serial,
            self._serials(islice(inputs, _MAX_SERIALS)),
            stream,
            (name, _users_place()),
            nbytes,
        )

        def follow(done: Completion) -> None:
            if isinstance(done, Future):
                done._serial = serial
            done._subscribe(partial(self._log, log.COMPLETE, serial))

        return follow

    def _log(self, kind: int, *fields: Any) -> None:
        self._write(log.event(kind, *fields))

    def _link(
        self, serial: Hashable, inputs: tuple[Hashable, ...], *, is_detached: bool
    ) -> tuple[()]:
        for start in range(0, len(inputs), _MAX_SERIALS):
            self._log(log.LINK, serial, inputs[start : start + _MAX_SERIALS], is_detached)
        return ()

    def _serials(self, futures: Iterable[Future[Any]]) -> tuple[Hashable, ...]:
        return tuple([future._serial or self._number(future) for future in [*futures]])

    def _number(self, future: Future[Any]) -> Hashable:
        """Two threads may give one future two numbers, which loses an arrow at worst."""
        if future is DONE:
            return 0
        future._serial = serial = _next_serial()
        if future._tracer() is None:
            future._subscribe(partial(self._log, log.ARRIVE, serial))
        return serial


class _ObserverPair:
    """Lets a trace run beside the observer of race mode or of shuffling."""

    def __init__(self, first: Observer, second: Observer) -> None:
        self._first = first
        self._second = second

    def submit(self, task: Task[Any]) -> None:
        self._first.submit(task)
        self._second.submit(task)

    def start(self, task: Task[Any], worker: int) -> None:
        self._first.start(task, worker)
        self._second.start(task, worker)

    def finish(self, task: Task[Any]) -> None:
        self._second.finish(task)
        self._first.finish(task)

    def steal(self, thief: int, victim: int, count: int) -> None:
        self._first.steal(thief, victim, count)
        self._second.steal(thief, victim, count)


def _write_to_each(logs: list[Log], event: LogEvent) -> None:
    for each in logs:
        each.fields.extend(event)


def _name(task: Task[Any]) -> str:
    try:
        return _INTERNAL if task._is_internal else task._label()
    except Exception:  # from a callable's own `__getattr__`
        return type(task._fn).__name__


def _users_place() -> SourceLine | None:
    frame = user_frame(1)
    if frame.f_globals.get("__name__") == "threading":  # only our own code is on this thread
        return None
    return frame.f_code.co_filename, frame.f_lineno


def _bytes_in(result: Any) -> int:
    """The size of the arrays in a result. It runs none of the user's code, such as a property."""
    kind, total = type(result), 0
    many = list if kind is list else tuple
    for x in islice(many.__iter__(result), _MAX_SERIALS) if issubclass(kind, many) else [result]:
        for base in (np.ndarray, np.generic):
            total += vars(base)["nbytes"].__get__(x) if issubclass(type(x), base) else 0
    return total
