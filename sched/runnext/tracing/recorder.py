"""Hears a scheduler's steps and logs them. Three of its methods run for every task."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from itertools import count
from operator import attrgetter
from threading import get_ident
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from runnext.core.current import current
from runnext.core.future import Future
from runnext.core.hooks import Observer, Share, SourceLine
from runnext.core.scheduler import Scheduler
from runnext.core.task import Task
from runnext.tensor.sites import user_frame
from runnext.tracing import log
from runnext.tracing.log import FINISH, START, SUBMIT, Event, Log, clock
from runnext_devices.awaiting import Completion

_MAX_AWAITED = 64  # a wait for more counts as one for everything, so an event stays small
_next_serial = count(1).__next__
_serial_of = attrgetter("_serial")
_ndarray = np.ndarray


def attach(scheduler: Scheduler, target: Log) -> None:
    with scheduler.transition_lock:
        recorder = scheduler.tracer
        if not isinstance(recorder, Recorder):
            recorder = Recorder(scheduler)
        target.executors.append(recorder.workers)
        _install(scheduler, recorder, [*recorder.logs, target])


def detach(scheduler: Scheduler, target: Log) -> None:
    """May be repeated."""
    with scheduler.transition_lock:
        if isinstance(recorder := scheduler.tracer, Recorder):
            _install(scheduler, recorder, [x for x in recorder.logs if x is not target])


def _install(scheduler: Scheduler, recorder: "Recorder", logs: list[Log]) -> None:
    recorder.write_to(logs)
    usual = scheduler.settings.internals.observer  # race mode's, or shuffling's
    if logs:
        scheduler.tracer = recorder
        scheduler.observer = recorder if usual is None else _Both(usual, recorder)
    else:
        scheduler.observer, scheduler.tracer = usual, None


class Recorder:
    """A scheduler's observer and tracer, for as long as any trace of it is open."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.workers = [_next_serial() for _ in range(scheduler.settings.workers)]
        self._worker_at = [*self.workers, None]  # a loan's index is -1
        self.write_to([])

    def write_to(self, logs: list[Log]) -> None:
        """Under the scheduler's transition lock."""
        self.logs = logs
        self._write: Callable[[Event], None] = (
            logs[0].fields.extend if len(logs) == 1 else partial(_write_to_each, logs)
        )

    def submit(self, task: Task[Any]) -> None:
        # A batch is given its number by the first task that needs it, which is submitted earlier.
        if not (serial := task._serial):
            serial = task._serial = _next_serial()
        if not (inputs := task._inputs):
            self._write((SUBMIT, clock(), get_ident(), serial, (), 0, 0, 0))
            return
        serials = []
        for source in inputs:
            serials.append(source._serial or _number(source))
        self._write((SUBMIT, clock(), get_ident(), serial, tuple(serials), 0, 0, 0))

    def start(self, task: Task[Any], worker: int) -> None:
        fn = task._fn
        name = fn.__qualname__ if type(fn) is FunctionType and task._name is None else _name(task)
        code: CodeType | None
        try:
            code, offset = task._code, task._offset
        except AttributeError:
            code, offset = None, 0
        serial = task._serial or _number(task)
        self._write(
            (START, clock(), get_ident(), serial, self._worker_at[worker], name, code, offset)
        )

    def finish(self, task: Task[Any]) -> None:
        result, error = task._result, task._exception
        nbytes = result.nbytes if type(result) is _ndarray else 0
        failure = None if error is None else type(error).__name__
        self._write((FINISH, clock(), get_ident(), task._serial, nbytes, failure, 0, 0))

    def steal(self, thief: int, victim: int, count: int) -> None:
        self._log(log.STEAL, self._worker_at[thief], self._worker_at[victim], count)

    def link(self, task: Task[Any], serial: Hashable, inputs: Iterable[Hashable]) -> None:
        task._serial = serial
        self._log(log.LINK, serial, tuple(inputs))

    def recruit(self, helper: Task[Any]) -> None:
        self._log(log.RECRUIT, _number(helper))

    def park(self, task: Task[Any], awaited: Collection[Future[Any]]) -> None:
        self._log(log.PARK, task._serial, _serials(awaited))

    def wait(
        self, awaited: Collection[Future[Any]], sleep: Callable[..., None], *args: Any
    ) -> None:
        try:
            self._log(log.PAUSE, _serials([*awaited]) if len(awaited) <= _MAX_AWAITED else ())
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

    def describe(self, place: SourceLine, result: object) -> None:
        self._log(log.DESCRIBE, place, _bytes_in(result))

    def divide(self, seconds: float, pieces: int) -> None:
        self._log(log.DIVIDE, seconds, pieces)

    def issue(
        self, stream: str, name: str, nbytes: int, inputs: Collection[Future[Any]] = ()
    ) -> Callable[[Completion], None]:
        serial = _next_serial()
        self._log(log.ISSUE, serial, _serials(inputs), stream, (name, _users_place()), nbytes)

        def follow(done: Completion) -> None:
            if isinstance(done, Future):
                done._serial = serial
            done._subscribe(partial(self._log, log.COMPLETE, serial))

        return follow

    def _log(self, kind: int, *fields: Any) -> None:
        self._write((kind, clock(), get_ident(), *fields, 0, 0, 0, 0)[: log.WIDTH])


class _Both:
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


def _write_to_each(logs: list[Log], event: Event) -> None:
    for each in logs:
        each.fields.extend(event)


def _number(future: Future[Any]) -> Hashable:
    """Two threads may give one future two numbers, which loses an arrow at worst."""
    if isinstance(future, Task):
        future._serial = _next_serial()
    return future._serial


def _serials(futures: Collection[Future[Any]]) -> tuple[Hashable, ...]:
    return tuple([future._serial or _number(future) for future in futures])


def _name(task: Task[Any]) -> str:
    try:
        return task._label()
    except Exception:  # from a callable's own `__getattr__`
        return type(task._fn).__name__


def _users_place() -> SourceLine | None:
    frame = user_frame(1)
    if frame.f_globals.get("__name__") == "threading":  # only our own code is on this thread
        return None
    return frame.f_code.co_filename, frame.f_lineno


def _bytes_in(result: Any) -> int:
    parts = result if type(result) in (list, tuple) and len(result) <= _MAX_AWAITED else [result]
    return sum(x.nbytes for x in parts if type(x) is np.ndarray or issubclass(type(x), np.generic))
