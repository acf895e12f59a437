"""The threads and thread pools that the user's code starts are actors of its run.

A library's threads stay outside, since they often wait for the operating system.
"""

import concurrent.futures
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from types import FrameType
from typing import TYPE_CHECKING, Any

from runnext.core.lowlevel import label_of
from runnext.race.actors import Actor, user_line
from runnext.race.detector.reach import call_roots
from runnext.race.findings import raised
from runnext.race.platform import Aborted, ManagedThread, calling
from runnext.race.simulation.code_origin import Origin, caller_of
from runnext.race.simulation.primitives.patches import as_unmanaged, calling_run, intercept

if TYPE_CHECKING:
    from runnext.race.simulation.run import Run

_LONG_TIMER = 1.0  # seconds
_start, _join, _is_alive = threading.Thread.start, threading.Thread.join, threading.Thread.is_alive
_submit, _shutdown = ThreadPoolExecutor.submit, ThreadPoolExecutor.shutdown
_adjust_thread_count = ThreadPoolExecutor._adjust_thread_count


class Future(concurrent.futures.Future[Any]):
    """`wait` and `as_completed` keep futures in sets, whose order would go by address."""

    _number: int

    def __hash__(self) -> int:
        return self._number


class Threads:
    """One run's threads and pools. Only the running thread writes these fields."""

    def __init__(self, run: "Run") -> None:
        self.managed_threads: dict[threading.Thread, ManagedThread] = {}
        # A pool may be older than the run and outlive it, so a copy does the run's work.
        self.pools: weakref.WeakKeyDictionary[ThreadPoolExecutor, ThreadPoolExecutor] = (
            weakref.WeakKeyDictionary()
        )
        self.copies: list[ThreadPoolExecutor] = []
        self.submitting: set[Actor] = set()  # inside `submit` of such a copy
        self._run = run
        self._excepthook = threading.excepthook

    def start(self, thread: Any, frame: FrameType) -> None:
        run, own_run = self._run, vars(thread).get("run")
        body, is_pooled = thread.run, run.running_actor() in self.submitting
        call, roots = _call_of(thread), _roots(thread)
        target = type(thread) if call is None else call[0]
        kind = "pool" if is_pooled else label_of(target).rpartition("<locals>.")[2]
        title = run.unique_title(f"thread {kind!r}")
        actor = run.new_actor(f"thread {kind}", title, f"started at {user_line(frame)}")
        actor.is_thread, managed = True, ManagedThread(run, title, None)
        managed.thread, managed.actor = thread, actor
        is_timer = getattr(body, "__func__", None) is threading.Timer.run
        # One that a timer starts must wait, or a chain of them would keep the run to itself.
        is_chained = isinstance(threading.current_thread(), threading.Timer)
        if (
            is_timer
            and not is_chained
            and thread.interval is not None
            and thread.interval < _LONG_TIMER
        ):
            body = partial(self._fire_at_any_time, thread, actor, run.now + thread.interval)

        def main() -> None:
            del thread.run
            if own_run is not None:
                thread.run = own_run
            managed.turn.acquire()
            run.run_as(managed, partial(self._perform, thread, actor, body))

        thread.run = main
        try:
            with as_unmanaged():
                _start(thread)
        except BaseException:
            vars(thread).pop("run", None)
            raise
        self.managed_threads[thread], run.waits.threads[thread] = managed, actor
        run.opening = run.opening or actor.identity
        if (parent := run.running_actor()) is not None:
            run.detector.share(parent, roots)
        run.register(managed)

    def join(self, thread: threading.Thread, timeout: float | None) -> None:
        managed, waits = self.managed_threads[thread], self._run.waits

        def has_ended() -> bool:
            return not managed.is_alive()

        if waits.block(thread, has_ended, has_ended, None if timeout is None else max(timeout, 0)):
            self.see_ended(thread)

    def see_ended(self, thread: threading.Thread) -> None:
        with as_unmanaged():
            _join(thread)  # it has only Python's own tidying left to do
        self._run.waits.follow(thread)
        if (actor := self._run.running_actor()) is not None:
            actor.come_after(self.managed_threads[thread].actor)

    def unfinished(self) -> list[threading.Thread]:
        return [thread for thread, managed in self.managed_threads.items() if managed.is_alive()]

    def finish(self) -> None:
        """Wait for pools and threads as Python does at exit. After a failure they may never end."""
        while not self._run.findings:
            if self.copies:
                self.pools.clear()
                _shutdown(self.copies.pop())
            elif threads := [x for x in self.unfinished() if not x.daemon]:
                self.join(threads[0], None)
            else:
                return

    def cancel(self) -> None:
        """Each that is left unwinds when it next waits or loops."""
        for thread in self.unfinished():
            self.managed_threads[thread].is_cancelled = True

    def _fire_at_any_time(self, timer: threading.Timer, actor: Actor, due: float) -> None:
        """A short timer is like a sleep, in that it orders nothing. A long one is a timeout."""
        run, number = self._run, self._run.preemption.objects.number
        touched = timer.finished._cond._lock, getattr(timer.function, "__self__", timer)  # type: ignore[attr-defined]
        if run.is_callers_turn():
            run.preempt(actor, None, 1, [(number(each), "", True) for each in touched])
        if not timer.finished.is_set():
            run.now = max(run.now, due)
            timer.function(*timer.args, **timer.kwargs)
        timer.finished.set()

    def _perform(self, thread: threading.Thread, actor: Actor, body: Callable[[], object]) -> None:
        run, managed = self._run, self.managed_threads.get(thread)
        if managed is None or managed.must_unwind():
            return
        run.detector.share(actor, _roots(thread))
        try:
            body()
        except (SystemExit, Aborted):
            pass
        except BaseException as error:
            if threading.excepthook is not self._excepthook:  # the program deals with it
                details = type(error), error, error.__traceback__, thread
                threading.excepthook(threading.ExceptHookArgs(details))
            elif not managed.must_unwind():
                run.findings.append(raised(str(actor), error))
        if run.findings or managed.must_unwind():
            run.waits.free_locks(actor)  # on their owner's thread, which wakes any who wait outside
        if run.is_callers_turn():
            run.waits.publish(thread)
            run.detector.end_step(actor)
            run.detector.forget(actor)


def _call_of(thread: threading.Thread) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """A subclass may use these names for anything, and the arguments may be an iterator."""
    is_timer = isinstance(thread, threading.Timer)
    names = ("function", "args", "kwargs") if is_timer else ("_target", "_args", "_kwargs")
    target, args, kwargs = map(vars(thread).get, names)
    if not callable(target):
        return None
    return (
        target,
        tuple(args) if isinstance(args, tuple | list) else (),
        dict(kwargs) if isinstance(kwargs, dict) else {},
    )


def _roots(thread: threading.Thread) -> list[tuple[str, Any]]:
    roots = [] if (call := _call_of(thread)) is None else list(call_roots(*call))
    return roots if isinstance(thread, threading.Timer) else [*roots, ("self", thread)]


def _users_run(frame: FrameType) -> "Run | None":
    """The run in which the user's own code makes this call."""
    run = calling_run()
    if run is None or not run.waits.switches or (actor := run.running_actor()) is None:
        return None
    if actor in run.threads.submitting:
        return run
    if frame.f_code is _adjust_thread_count.__code__:
        return None  # the pool is no copy, so its threads must outlive the run
    is_users = caller_of(frame, run.spec.switching.include)[1] is not Origin.LIBRARY
    return run if is_users and run.preemption.may_switch(frame) else None


def _start_thread(thread: threading.Thread) -> None:
    frame = sys._getframe(1)
    if (run := _users_run(frame)) is None or getattr(thread, "ident", 0) is not None:
        with as_unmanaged():
            _start(thread)
    else:
        run.threads.start(thread, frame)
        run.waits.after(frame)


def _join_thread(thread: threading.Thread, timeout: float | None = None) -> None:
    run = calling_run()
    if run is None or not run.waits.switches or thread is threading.current_thread():
        _join(thread, timeout)
    elif thread in run.threads.managed_threads:
        run.threads.join(thread, timeout)
    elif thread.ident is None:
        _join(thread, timeout)
    else:  # it may need something that only the run's threads can give
        run.expects_unmanaged = True
        has_ended = partial(_has_ended, thread)
        run.waits.block(thread, has_ended, has_ended, None if timeout is None else max(timeout, 0))


def _has_ended(thread: threading.Thread) -> bool:
    with as_unmanaged():
        return not _is_alive(thread)


def _ask_if_alive(thread: threading.Thread) -> bool:
    if (run := calling_run()) is None or (
        managed := run.threads.managed_threads.get(thread)
    ) is None:
        return not _has_ended(thread)
    run.waits.before(sys._getframe(1), thread)
    if not (is_alive := managed.is_alive()):
        run.threads.see_ended(thread)
    return is_alive


def _submit_to_pool(pool: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    frame = sys._getframe(1)
    run = _users_run(frame)
    if run is None or (actor := run.running_actor()) is None or pool._shutdown:
        if (outer := calling_run()) is not None:
            outer.expects_unmanaged = True
        return _submit(pool, fn, *args, **kwargs)
    run.waits.before(frame, pool)
    if pool._shutdown:
        return _submit(pool, fn, *args, **kwargs)
    if (copy := run.threads.pools.get(pool)) is None:
        copy = run.threads.pools[pool] = _fresh_copy(pool)
        run.threads.copies.append(copy)
    run.detector.share(actor, roots := call_roots(fn, args, kwargs))
    run.threads.submitting.add(actor)
    try:
        future = _submit(copy, partial(_work, run, copy, roots, fn), *args, **kwargs)
    finally:
        run.threads.submitting.discard(actor)
    future._number = next(run.task_numbers)  # type: ignore[attr-defined]
    future.__class__ = Future
    run.waits.after(frame)
    return future


def _work(run: "Run", pool: object, roots: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls leave the queue in order, and may then start in any."""
    if (actor := run.running_actor()) is not None:
        run.detector.share(actor, roots)
        run.preempt(actor, None, 0, [(run.preemption.objects.number(pool), "", True)])
    return fn(*args, **kwargs)


def _fresh_copy(pool: ThreadPoolExecutor) -> ThreadPoolExecutor:
    copy = object.__new__(ThreadPoolExecutor)
    vars(copy).update(
        vars(pool),
        _work_queue=SimpleQueue(),
        _idle_semaphore=threading.Semaphore(0),
        _shutdown_lock=threading.Lock(),
        _threads=_OrderedSet(),
    )
    return copy


class _OrderedSet(dict[object, None]):
    """So that a pool joins its threads in the same order in every run."""

    def add(self, item: object) -> None:
        self[item] = None


def _shut_pool_down(pool: Any, wait: bool = True, *, cancel_futures: bool = False) -> None:
    run, copy = calling_run(), None
    if run is not None:
        run.waits.before(sys._getframe(1), pool)
        copy = run.threads.pools.get(pool)
    _shutdown(pool, wait, cancel_futures=cancel_futures)
    if copy is not None:
        _shutdown(copy, wait, cancel_futures=cancel_futures)


def _should_log(record: logging.LogRecord) -> bool:
    return calling.managed is None or not calling.managed.must_unwind()


intercept(threading.Thread, "start", _start_thread)
intercept(threading.Thread, "join", _join_thread)
intercept(threading.Thread, "is_alive", _ask_if_alive)
intercept(ThreadPoolExecutor, "submit", _submit_to_pool)
intercept(ThreadPoolExecutor, "shutdown", _shut_pool_down)
logging.getLogger("concurrent.futures").addFilter(_should_log)
