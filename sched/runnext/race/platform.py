"""A platform on which one thread runs at a time, and time passes only when none can run.

The threads are real. Each managed thread sleeps on its own `turn` lock, and the running thread
releases that of its successor before it sleeps itself. So state that only the running thread uses
needs no lock.
"""

import _thread
import threading
import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from runnext_devices.sync.platform import SYSTEM, Platform, Thread
from runnext_devices.sync.waiting import this_thread

_ABORT_CHECK = 0.02
# Taken before any run has intercepted them, which makes each look-up slower.
_acquire, _release = _thread.LockType.acquire, _thread.LockType.release
_is_locked = _thread.LockType.locked


class Mutex(_thread.RLock):  # type: ignore[misc]
    """A lock that is never intercepted. It is reentrant, since a finalizer may unpark under it."""

    __enter__, __exit__ = _thread.RLock.__enter__, _thread.RLock.__exit__


class Aborted(BaseException):
    """Unwinds a thread whose run has been given up."""


class OwnThread(threading.Thread):
    """A thread that race mode starts, as opposed to one that the program starts."""


class ProgramThread(OwnThread):
    """A daemon that stands in for the main thread, so those that it starts are not daemons."""

    is_main = False  # only this thread writes it

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not self.is_main

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError as error:
            # Ctrl-C as `Condition.wait` ends makes Python release a lock that it has not retaken.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise


class ManagedThread:
    """A thread that runs only when the platform gives it the turn."""

    def __init__(
        self, platform: "DeterministicPlatform", name: str, body: Callable[[], None] | None
    ) -> None:
        self.platform = platform
        self.name = name
        self.body = body  # until it has a real thread, which is when it first runs
        self.thread: threading.Thread | None = None
        self.on_point: Callable[..., None] | None = None  # called at points in the user's code
        # Only the thread itself writes these three:
        self.actor: Any = None  # the actor whose code it runs
        self.own_locks: dict[Any, None] = {}  # runnext's internal locks that it may hold
        self.waited = 0.0  # the sum of its timeouts that have expired
        self.is_cancelled = False  # set by the running thread if this one outlives the program
        self.turn = threading.Lock()  # released to give it the turn
        _acquire(self.turn)
        self.alive = ManagedLock(platform)
        self.alive.acquire()

    @property
    def ident(self) -> int:
        """0 until it has a thread."""
        return getattr(self.thread, "ident", None) or 0

    def is_alive(self) -> bool:
        return _is_locked(self.alive.real)

    def must_unwind(self) -> bool:
        return self.is_cancelled or self.platform.is_aborted

    def holds_own_lock(self) -> bool:
        """If so, it must not yield its turn, since others would really block on that lock."""
        if self.own_locks:
            self.own_locks = dict.fromkeys(filter(_is_held, self.own_locks))
        return bool(self.own_locks) or self.platform.mutex._is_owned()  # type: ignore[attr-defined]

    def join(self) -> None:
        self.alive.acquire()
        self.alive.release()


def _is_held(lock: Any) -> bool:
    return bool(_is_locked(lock) if type(lock) is _thread.LockType else lock._is_owned())


class _Calling(threading.local):
    managed: ManagedThread | None = None


calling = _Calling()


class ManagedLock:
    """A real lock. A managed thread that has to wait for it yields its turn."""

    __slots__ = ("platform", "real", "waiters")

    def __init__(self, platform: "DeterministicPlatform") -> None:
        self.platform = platform
        self.real = threading.Lock()
        self.waiters: list[ManagedThread] = []  # guarded by the platform's mutex

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if _acquire(self.real, False):
            return True
        if not blocking or timeout == 0:
            return False
        managed = calling.managed
        if managed is None or managed.platform is not self.platform:
            return self.real.acquire(True, timeout)
        return self.platform.wait_for(self, managed, None if timeout < 0 else timeout)

    def release(self) -> None:
        _release(self.real)
        if self.waiters:
            self.platform.wake_waiters(self)


class DeterministicPlatform(Platform):
    """The thread that creates it is its `first` managed thread. A subclass chooses who runs next.

    Unmanaged threads may release its locks. After `run_freely`, it behaves like any other platform.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lock = lambda: ManagedLock(self)
        self.clock = self.cpu_clock = self._read_clock
        self.now = 0.0  # written by the running thread
        self.is_free_running = self.is_aborted = False  # set under the mutex, never cleared
        self.mutex = Mutex()
        # Guarded by the mutex:
        self.waiting: dict[ManagedThread, tuple[ManagedLock, float | None]] = {}  # and until when
        self.first = self.running = ManagedThread(self, "the submitting code", None)
        self.managed_threads = {self.first: None}
        self.first.thread = threading.current_thread()
        self._outer = calling.managed, this_thread.platform

    def enter(self) -> None:
        """Call it once the object is complete: a finalizer may reach a probe after it."""
        calling.managed, this_thread.platform = self.first, self

    def on_runnable(self, managed: ManagedThread) -> None:
        """Called under the mutex, when `managed` waits for nothing but its turn."""
        raise NotImplementedError

    def choose(self) -> ManagedThread | None:
        """Called by the running thread as it stops. Returns None only after `run_freely`."""
        raise NotImplementedError

    @property
    def has_gil(self) -> bool:
        return True  # so that a schedule is the same on every build

    def random_below(self, bound: int) -> int:
        return 0

    def start_thread(self, body: Callable[[], None], name: str, *, daemon: bool) -> Thread:
        with self.mutex:
            if not self.is_free_running:
                self.register(managed := ManagedThread(self, name, body))
                return managed
            if self.is_aborted:
                raise RuntimeError("the run has been given up")
        return SYSTEM.start_thread(body, name, daemon=True)

    def register(self, managed: ManagedThread) -> None:
        """If it has a real thread already, that must wait for its turn and then call `run_as`."""
        with self.mutex:
            self.managed_threads[managed] = None
            if self.is_free_running:
                self._let_run(managed)
            else:
                self.on_runnable(managed)

    def run_as(self, managed: ManagedThread, body: Callable[[], None]) -> None:
        """Called on `managed`'s own thread, once it has the turn."""
        calling.managed, this_thread.platform = managed, self
        try:
            self.on_start(managed)
            body()
        except Aborted:
            pass
        finally:
            del body
            with self.mutex:
                del self.managed_threads[managed]
            managed.alive.release()
            self._hand_over(managed)

    def on_start(self, managed: ManagedThread) -> None:
        """Called on each new managed thread, before its body."""

    def yield_turn(self, managed: ManagedThread) -> None:
        """Returns when the caller has been chosen again, or all threads run freely."""
        try:
            if self._hand_over(managed):
                _acquire(managed.turn)
        except BaseException:  # Ctrl-C
            self.run_freely()
            raise
        self.raise_if_aborted(managed)

    def raise_if_aborted(self, managed: ManagedThread) -> None:
        if self.is_aborted:
            raise Aborted

    def wait_for(self, lock: ManagedLock, managed: ManagedThread, timeout: float | None) -> bool:
        deadline = None if timeout is None else self.clock() + timeout
        while True:
            with self.mutex:
                if self.is_free_running:
                    break
                lock.waiters.append(managed)  # first, as a release from outside reads it last
                if (is_taken := _acquire(lock.real, False)) or (
                    deadline is not None and self.now >= deadline
                ):
                    lock.waiters.remove(managed)
                    return is_taken
                self.waiting[managed] = lock, deadline
            self.yield_turn(managed)
        while deadline is None or self.clock() < deadline:
            self.raise_if_aborted(managed)
            if lock.real.acquire(True, _ABORT_CHECK):
                return True
        return False

    def wake_waiters(self, lock: ManagedLock) -> None:
        with self.mutex:
            for managed in [*lock.waiters]:
                self._wake(managed)

    def next_timer(self) -> tuple[float, ManagedThread] | None:
        with self.mutex:
            waiting = list(self.waiting.items())
        timers = [(at, managed) for managed, (_, at) in waiting if at is not None]
        return min(timers, key=lambda timer: timer[0], default=None)

    def fire(self, deadline: float, managed: ManagedThread) -> None:
        with self.mutex:
            self.now = max(self.now, deadline)
            self._wake(managed)

    def run_freely(self, *, abort: bool = False) -> None:
        """Stop scheduling. With `abort`, a managed thread that would wait raises `Aborted`."""
        with self.mutex:
            self.is_aborted |= abort
            if self.is_free_running:
                return
            self._freed_at = time.perf_counter()
            self.is_free_running = True
            for managed in list(self.managed_threads):
                self._let_run(managed)

    def leave(self) -> None:
        """Give the first thread back the platform that it had before `enter`."""
        if calling.managed is self.first:
            calling.managed, this_thread.platform = self._outer

    def _read_clock(self) -> float:
        if self.is_free_running:
            return self.now + time.perf_counter() - self._freed_at
        return self.now

    def _wake(self, managed: ManagedThread) -> None:
        if (wait := self.waiting.pop(managed, None)) is not None:
            wait[0].waiters.remove(managed)
            self.on_runnable(managed)

    def _hand_over(self, managed: ManagedThread) -> bool:
        successor = None if self.is_free_running else self.choose()
        with self.mutex:
            if successor is None or successor is managed or self.is_free_running:
                return False
            self.running = successor
            self._let_run(successor)
        return True

    def _let_run(self, managed: ManagedThread) -> None:
        if managed.thread is None:
            managed.thread = OwnThread(
                target=self._main, args=(managed,), name=managed.name, daemon=True
            )
            Context().run(managed.thread.start)
        elif _is_locked(managed.turn):
            _release(managed.turn)

    def _main(self, managed: ManagedThread) -> None:
        self.run_as(managed, partial(_run_body, managed))


def _run_body(managed: ManagedThread) -> None:
    body, managed.body = managed.body, None
    assert body is not None
    body()
