"""A `concurrent.futures.Future` that is cheap to make and takes no lock to finish.

It has no condition variable. Whoever wants to hear of its end adds a *listener* and then reads
`_done`. Whoever finishes it sets `_done` and then tells the listeners. A *bare* future is one that
the user has made, which any task or thread might set.
"""

import concurrent.futures
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from runnext.core import futures_compat
from runnext.core.current import current
from runnext.core.failure import Failure, safe_to_raise
from runnext_devices.sync.awaiting import until_done
from runnext_devices.sync.callbacks import run_callback
from runnext_devices.sync.interrupts import pop_into, withdraw
from runnext_devices.sync.platform import SYSTEM, Platform
from runnext_devices.sync.waiting import Latch

if TYPE_CHECKING:
    from runnext.core.demand import Demand
    from runnext.core.hooks import Tracer
    from runnext.core.scheduler import Scheduler
    from runnext.core.waitable import Waitable

T = TypeVar("T")

# Stands in `_exception` for a cancelled future. Never raised.
CANCELLED = CancelledError()

# Always empty. Stands in for a future's lists before they are needed and after,
# as every container per task is paid for again in the cycle collector.
EMPTY: list[Any] = []
# Listener lists that are being installed, by the future's id, so that racing threads agree on one.
_new_lists: dict[int, list[Any]] = {}

_BARE_FUTURES_LOCK = SYSTEM.reentrant_lock()


class Listener(Protocol):
    """Told that a future is done: once, or again if Ctrl-C cut the telling short.

    Must be quick, never raise, and compare by identity.
    """

    def _on_done(self, future: "Future[Any]", /) -> None: ...


class Dependency:
    """An argument that a task receives as a value, once that exists."""

    __slots__ = ()

    def _bind(self, reader: "Future[Any]", inputs: "list[Future[Any]]") -> "Dependency":
        """Add what `reader` must wait for to `inputs`, and return what to ask for the value."""
        raise NotImplementedError

    def _unfinished(self) -> "Sequence[Future[Any]]":
        """What a task waits for if it only follows this, and does not read it."""
        raise NotImplementedError

    def _value(self) -> Any:
        """Called as the reader starts, when all its inputs have succeeded."""
        raise NotImplementedError


class AccessDeclaration(Dependency):
    """An argument that orders its task against others, which takes all the arguments at once."""

    __slots__ = ()

    def _bind_call(
        self,
        task: "Future[Any]",
        arguments: list[Any],
        needs: "list[Future[Any]]",
        follows: "list[Future[Any]]",
    ) -> list[Any]:
        """Like `_bind` for each of them. The failure of what a task `follows` is not its own."""
        raise NotImplementedError


class Future(concurrent.futures.Future[T], Dependency):
    """The result of a task, which may not exist yet. `Executor.submit` returns one.

    It is a `concurrent.futures.Future`, and works with `wait`, `as_completed` and
    `asyncio.wrap_future`. You can also await it in an `async def` task or under trio or asyncio,
    pass it to `select`, or pass it to `submit` as an argument, which makes it a dependency.

    `Future()` makes a future with no task, which you complete with `set_result` or `set_exception`.
    """

    __slots__ = ("_cell", "_done", "_exception", "_listeners", "_result")

    # Other names for the slot `_done`, which tell race mode what a read is for. A read of `_done`
    # itself acquires: the reader may count on all that came before the future's end.
    _done_relaxed: bool  # it only keeps books, and counts on nothing
    _done_for_result: bool  # it acquires, and the caller comes by the result's arrays

    _serial: Hashable = 0  # set only by a trace, which knows it by that
    _scheduler: "Scheduler | None" = None
    _demand: "Demand | None" = None
    _is_bare = True

    def __init__(self) -> None:
        # Full until the future is started, cancelled or set. Its owner writes
        # `_result` and `_exception`, then `_done`; none of them changes afterwards.
        self._cell: list[Any] = [True]
        self._result: Any = None  # or the `Failure`, if there is an exception
        self._exception: BaseException | None = None
        self._done = False
        self._listeners: list[Listener] = EMPTY  # whoever removes an entry tells it

    def done(self) -> bool:
        """Return whether the future has a result, has failed or has been cancelled."""
        return self._done

    _has_settled = done  # for runnext's own code, since in race mode `done` ends a step

    def running(self) -> bool:
        """Return whether the task has started and not yet ended."""
        return not self._cell and not self._done

    def cancelled(self) -> bool:
        """Return whether the future has ended as cancelled."""
        return self._done and self._exception is CANCELLED

    def result(self, timeout: float | None = None) -> T:
        """Block until the future is done, and return its value or raise its error.

        A task that calls this gives its worker to other tasks while it waits.

        **Raises** `TimeoutError` if it is not done within `timeout` seconds, `CancelledError` if it
        was cancelled, and `DeadlockError` if the wait is part of a cycle of tasks.
        """
        if not self._done_for_result:
            self._wait(timeout)
        error = self._exception
        if error is None:
            return self._result  # type: ignore[no-any-return]
        if error is CANCELLED:
            raise CancelledError
        self._result.is_read = True
        try:
            raise error.with_traceback(self._result.traceback)
        finally:
            del self, error  # the traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, and return the future's error, or `None` if it succeeded.

        This counts as reading the error, which is then not logged.

        **Raises** `TimeoutError` if it is not done within `timeout` seconds, and `CancelledError`
        if it was cancelled.
        """
        try:
            if not self._done:
                self._wait(timeout)
            if self._exception is CANCELLED:
                raise CancelledError
            return self._error()
        finally:
            del self  # if it ran inline and failed, its traceback reaches this frame

    def cancel(self) -> bool:
        """Cancel the task if it has not started. Return whether the future is now cancelled.

        Tasks that have this future as an argument are cancelled with it.
        """
        if not self._done and self._settle_unstarted(CANCELLED):
            return True
        return self._exception is CANCELLED

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(future)` once the future is done, on the thread that completes it.

        If it is done already, `fn` is called at once. An exception from `fn` is logged.
        """
        if self._done or not self._listen(_Callback(fn)):
            run_callback(fn, self)

    def set_running_or_notify_cancel(self) -> bool:
        """Mark a future that you made as running, or return `False` if it has been cancelled.

        **Raises** `RuntimeError` if it is already running or has finished, or if it belongs to a
        task.
        """
        with self._transition_lock():
            if self._exception is CANCELLED:
                return False
            if not pop_into([], self._cell):
                raise RuntimeError("Future in unexpected state")
            return True

    def set_result(self, result: T) -> None:
        """Complete the future with the value `result`.

        **Raises** `InvalidStateError` if it is already done, or if its task has started.
        """
        self._set(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        """Complete the future with the error `exception`.

        **Raises** `InvalidStateError` if it is already done, or if its task has started.
        """
        self._set(None, exception)

    def __await__(self) -> Generator[Any, None, T]:
        yield from until_done(self)
        try:
            return self.result()
        finally:
            del self  # the traceback holds this frame

    def __repr__(self) -> str:
        return f"<Future at {id(self):#x} {self._describe_state()}>"

    # What `concurrent.futures.wait` and `as_completed` reach for.
    _condition = property(futures_compat.Condition)
    _state = property(futures_compat.state)
    _waiters = property(futures_compat.Waiters)

    def _get_snapshot(self) -> tuple[bool, bool, T | None, BaseException | None]:
        """What asyncio reads from Python 3.15: done, cancelled, the result and the error."""
        if not self._done:
            return False, False, None, None
        if self.cancelled():
            return True, True, None, None
        error = self.exception()
        return True, False, self.result() if error is None else None, error

    def _bind(self, reader: "Future[Any]", inputs: "list[Future[Any]]") -> Dependency:
        inputs.append(self)
        return self

    def _unfinished(self) -> "Sequence[Future[Any]]":
        return (self,)

    def _value(self) -> Any:
        return self._result

    def _error(self) -> BaseException | None:
        """What `result` would raise, once done."""
        if self._exception is CANCELLED:
            return CancelledError()
        if self._exception is not None:
            self._result.is_read = True
        return self._exception

    def _describe_state(self) -> str:
        if not self._done_relaxed:
            return "state=pending" if self._cell else "state=running"
        if self._exception is CANCELLED:
            return "state=cancelled"
        if self._exception is None:
            return f"state=finished returned {type(self._result).__name__}"
        return f"state=finished raised {type(self._exception).__name__}"

    def _label(self) -> str:
        return "a future"

    def _describe_wait(self) -> str:
        return f"for {self._label()}"

    def _prerequisites(self) -> "Iterable[Waitable]":
        return ()

    def _ready_cell(self) -> list[Any] | None:
        return None

    def _platform(self) -> Platform:
        return SYSTEM if self._scheduler is None else self._scheduler.platform

    def _tracer(self) -> "Tracer | None":
        return None if self._scheduler is None else self._scheduler.tracer

    def _transition_lock(self) -> AbstractContextManager[object]:
        """Lets the loser of two cancels see the winner's outcome. Workers finish without it."""
        return _BARE_FUTURES_LOCK if self._scheduler is None else self._scheduler.transition_lock

    def _record(self, result: Any, error: BaseException | None) -> None:
        """Store the outcome. The caller owns the future, and calls `_announce` next.

        With an error, `result` may be its `Failure`.
        """
        if error is None:
            self._result = result
        elif error is CANCELLED:
            self._exception = error
        else:
            error = safe_to_raise(error)
            self._result, self._exception = result or Failure(error.__traceback__), error
        self._done = True

    def _set(self, result: Any, error: BaseException | None) -> None:
        if not self._settle_unstarted(error, result, even_if_running=True):
            raise InvalidStateError(f"already done: {self!r}")

    def _settle_unstarted(
        self, error: BaseException | None, result: Any = None, *, even_if_running: bool = False
    ) -> bool:
        """Complete the future, unless someone else owns it. Return whether this call did.

        Any thread may call this. So once it owns the future, it finishes the job even after Ctrl-C.
        """
        owned: list[Any] = []
        listeners: list[Listener] | None = None
        try:
            with self._transition_lock():
                if not pop_into(owned, self._cell):
                    if self._done or not even_if_running:
                        return False
                    owned.append(self)
                self._record(result, error)
            listeners = [*self._listeners]
            self._abandon()
            self._announce()
        except BaseException:
            if owned:
                self._record(result, error)
                self._abandon()
                for listener in listeners or ():
                    getattr(listener, "_on_done_again", listener._on_done)(self)
                self._announce()
            raise
        return True

    def _abandon(self) -> None:
        """Let go of whatever was needed to produce the result."""

    def _announce(self) -> None:
        """Tell the listeners in order; users' callbacks last, as they may be slow or wait."""
        listeners = self._listeners
        if listeners is EMPTY:
            return
        listeners.reverse()
        callbacks: list[_Callback] | None = None
        while listeners:
            try:
                listener = listeners.pop()
            except IndexError:  # the last one withdrew
                break
            if type(listener) is not _Callback:
                listener._on_done(self)
            elif callbacks is None:
                callbacks = [listener]
            else:
                callbacks.append(listener)
        if callbacks is not None:
            if (runner := current.runner) is not None:
                runner.between_tasks = False
            for callback in callbacks:
                callback._on_done(self)

    def _listen(self, listener: Listener) -> bool:
        """Return True if `listener` will be told, and False if the future is done already."""
        listeners = self._listeners
        if listeners is EMPTY:
            key = id(self)
            try:
                listeners = _new_lists.setdefault(key, [])
                if (installed := self._listeners) is EMPTY:
                    self._listeners = listeners
                else:
                    listeners = installed
            finally:  # or a later future at this address would share the list
                _new_lists.pop(key, None)
        listeners.append(listener)
        return not (self._done_relaxed and withdraw(listeners, listener))

    def _unlisten(self, listener: Listener) -> None:
        withdraw(self._listeners, listener)

    def _subscribe(self, wake: Callable[[], None]) -> Callable[[], object]:
        listener = _Waker(wake)
        if not self._listen(listener):
            wake()
        return partial(self._unlisten, listener)

    def _wait(self, timeout: float | None) -> None:
        runner = current.runner
        if runner is not None and timeout is None and runner.run_inline(self) and self._done:
            del self  # if it failed, its traceback reaches this frame
            return
        latch = DoneLatch(self._platform())
        if not self._listen(latch):
            return
        try:
            if runner is not None:
                runner.suspender.suspend(latch, timeout, (self,), self)
            elif (tracer := self._tracer()) is None:
                latch.block(timeout)
            else:
                tracer.wait((self,), latch.block, timeout)
        finally:
            if not self._done:
                self._unlisten(latch)
        if not self._done_for_result:
            raise TimeoutError


Future._done_relaxed = Future._done_for_result = vars(Future)["_done"]


def settled(error: BaseException | None = None) -> Future[None]:
    """A future that is already done, with `None` or with `error`."""
    future: Future[None] = Future()
    future._cell = EMPTY
    future._record(None, error)
    return future


class DoneLatch(Latch):
    __slots__ = ()

    def _on_done(self, future: Future[Any]) -> None:
        self.set()


class _Waker:
    __slots__ = ("wake",)

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake

    def _on_done(self, future: Future[Any]) -> None:
        self.wake()


class _Callback:
    __slots__ = ("fn",)

    def __init__(self, fn: Callable[[Any], object]) -> None:
        self.fn: Callable[[Any], object] | None = fn

    def _on_done(self, future: Future[Any]) -> None:
        fn, self.fn = self.fn, None
        if fn is not None:
            run_callback(fn, future)


DONE = settled()
