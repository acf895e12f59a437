"""A platform on which one thread runs at a time, and time passes only when none can."""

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
    """Likewise never intercepted. It is reentrant, as a finalizer may unpark under it."""

    __enter__, __exit__ = _thread.RLock.__enter__, _thread.RLock.__exit__


class Aborted(BaseException):
    """Unwinds a thread whose run has been given up."""


class OwnThread(threading.Thread):
    """Race mode's, as opposed to one that the program starts."""


class ProgramThread(OwnThread):
    """A daemon that stands in for the main thread, so those that it starts are not daemons."""

    is_main = False  # its own to write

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
    """A thread that runs only while it has the baton."""

    def __init__(self, baton: "Baton", name: str, body: Callable[[], None] | None) -> None:
        self.baton = baton
        self.name = name
        self.body = body  # until it has a real thread, which is when it first runs
        self.thread: threading.Thread | None = None
        self.actor: Any = None  # whose code it runs; its own to write
        self.on_point: Callable[..., None] | None = None  # called at points in the user's code
        self.own_locks: dict[Any, None] = {}  # runnext's, that it may hold; its own to write
        self.waited = 0.0  # its timeouts that have expired, together; its own to write
        self.is_cancelled = False  # the holder raises it, for a thread that outlives its program
        self.turn = threading.Lock()  # released to give it the baton
        _acquire(self.turn)
        self.alive = ManagedLock(baton)
        self.alive.acquire()

    @property
    def ident(self) -> int:
        """0 until it has a thread."""
        return getattr(self.thread, "ident", None) or 0

    def is_alive(self) -> bool:
        return _is_locked(self.alive.real)

    def is_unwanted(self) -> bool:
        return self.is_cancelled or self.baton.is_aborted

    def holds_own_lock(self) -> bool:
        """If so it must keep the baton, since others would wait for that lock in earnest."""
        if self.own_locks:
            self.own_locks = dict.fromkeys(filter(_is_held, self.own_locks))
        return bool(self.own_locks) or self.baton.mutex._is_owned()  # type: ignore[attr-defined]

    def join(self) -> None:
        self.alive.acquire()
        self.alive.release()


def _is_held(lock: Any) -> bool:
    return bool(_is_locked(lock) if type(lock) is _thread.LockType else lock._is_owned())


class _Calling(threading.local):
    member: ManagedThread | None = None


calling = _Calling()


class ManagedLock:
    """A real lock, for which a member waits by passing the baton on."""

    __slots__ = ("baton", "real", "waiters")

    def __init__(self, baton: "Baton") -> None:
        self.baton = baton
        self.real = threading.Lock()
        self.waiters: list[ManagedThread] = []  # guarded by the baton's mutex

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if _acquire(self.real, False):
            return True
        if not blocking or timeout == 0:
            return False
        member = calling.member
        if member is None or member.baton is not self.baton:
            return self.real.acquire(True, timeout)
        return self.baton.wait_for(self, member, None if timeout < 0 else timeout)

    def release(self) -> None:
        _release(self.real)
        if self.waiters:
            self.baton.wake_waiters(self)


class Baton(Platform):
    """The thread that makes it is its first member. A subclass says who runs next.

    Other threads may release its locks. Once *dissolved*, it is a platform like any other.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lock = lambda: ManagedLock(self)
        self.clock = self.cpu_clock = self._read_clock
        self.now = 0.0  # written by the holder
        self.is_dissolved = self.is_aborted = False  # only ever raised, under the mutex
        self.mutex = Mutex()
        # Guarded by the mutex:
        self.waiting: dict[ManagedThread, tuple[ManagedLock, float | None]] = {}  # and until when
        self.first = self.holder = ManagedThread(self, "the submitting code", None)
        self.members = {self.first: None}
        self.first.thread = threading.current_thread()
        self._outer = calling.member, this_thread.platform

    def enter(self) -> None:
        """For its maker, once it is whole: a finalizer could meet a probe from here on."""
        calling.member, this_thread.platform = self.first, self

    def on_runnable(self, member: ManagedThread) -> None:
        """Called under the mutex: `member` waits for nothing but the baton."""
        raise NotImplementedError

    def choose(self) -> ManagedThread | None:
        """Called by the holder as it stops. None only after `dissolve`."""
        raise NotImplementedError

    @property
    def has_gil(self) -> bool:
        return True  # so that a schedule is the same on every build

    def random_below(self, bound: int) -> int:
        return 0

    def start_thread(self, body: Callable[[], None], name: str, *, daemon: bool) -> Thread:
        with self.mutex:
            if not self.is_dissolved:
                self.enrol(member := ManagedThread(self, name, body))
                return member
            if self.is_aborted:
                raise RuntimeError("the run has been given up")
        return SYSTEM.start_thread(body, name, daemon=True)

    def enrol(self, member: ManagedThread) -> None:
        """A member with a thread already waits for its turn, and then calls `live_as`."""
        with self.mutex:
            self.members[member] = None
            if self.is_dissolved:
                self._let_run(member)
            else:
                self.on_runnable(member)

    def live_as(self, member: ManagedThread, body: Callable[[], None]) -> None:
        """On the member's thread, once it has the baton."""
        calling.member, this_thread.platform = member, self
        try:
            self.on_start(member)
            body()
        except Aborted:
            pass
        finally:
            del body
            with self.mutex:
                del self.members[member]
            member.alive.release()
            self._hand_over(member)

    def on_start(self, member: ManagedThread) -> None:
        """Called on a new member's own thread."""

    def pass_on(self, member: ManagedThread) -> None:
        """For the holder. Returns when it has been chosen again, or the baton is dissolved."""
        try:
            if self._hand_over(member):
                _acquire(member.turn)
        except BaseException:  # Ctrl-C
            self.dissolve()
            raise
        self.raise_if_aborted(member)

    def raise_if_aborted(self, member: ManagedThread) -> None:
        if self.is_aborted:
            raise Aborted

    def wait_for(self, lock: ManagedLock, member: ManagedThread, timeout: float | None) -> bool:
        deadline = None if timeout is None else self.clock() + timeout
        while True:
            with self.mutex:
                if self.is_dissolved:
                    break
                lock.waiters.append(member)  # first, as a release from outside reads it last
                if (is_taken := _acquire(lock.real, False)) or (
                    deadline is not None and self.now >= deadline
                ):
                    lock.waiters.remove(member)
                    return is_taken
                self.waiting[member] = lock, deadline
            self.pass_on(member)
        while deadline is None or self.clock() < deadline:
            self.raise_if_aborted(member)
            if lock.real.acquire(True, _ABORT_CHECK):
                return True
        return False

    def wake_waiters(self, lock: ManagedLock) -> None:
        with self.mutex:
            for member in [*lock.waiters]:
                self._wake(member)

    def next_timer(self) -> tuple[float, ManagedThread] | None:
        with self.mutex:
            waiting = list(self.waiting.items())
        timers = [(at, member) for member, (_, at) in waiting if at is not None]
        return min(timers, key=lambda timer: timer[0], default=None)

    def fire(self, deadline: float, member: ManagedThread) -> None:
        with self.mutex:
            self.now = max(self.now, deadline)
            self._wake(member)

    def dissolve(self, *, abort: bool = False) -> None:
        """Let all run freely. With `abort`, a member that would wait raises instead."""
        with self.mutex:
            self.is_aborted |= abort
            if self.is_dissolved:
                return
            self._dissolved_at = time.perf_counter()
            self.is_dissolved = True
            for member in list(self.members):
                self._let_run(member)

    def leave(self) -> None:
        """The first member's thread goes back to what it was before."""
        if calling.member is self.first:
            calling.member, this_thread.platform = self._outer

    def _read_clock(self) -> float:
        if self.is_dissolved:
            return self.now + time.perf_counter() - self._dissolved_at
        return self.now

    def _wake(self, member: ManagedThread) -> None:
        if (wait := self.waiting.pop(member, None)) is not None:
            wait[0].waiters.remove(member)
            self.on_runnable(member)

    def _hand_over(self, member: ManagedThread) -> bool:
        heir = None if self.is_dissolved else self.choose()
        with self.mutex:
            if heir is None or heir is member or self.is_dissolved:
                return False
            self.holder = heir
            self._let_run(heir)
        return True

    def _let_run(self, member: ManagedThread) -> None:
        if member.thread is None:
            member.thread = OwnThread(
                target=self._main, args=(member,), name=member.name, daemon=True
            )
            Context().run(member.thread.start)
        elif _is_locked(member.turn):
            _release(member.turn)

    def _main(self, member: ManagedThread) -> None:
        self.live_as(member, partial(_run_body, member))


def _run_body(member: ManagedThread) -> None:
    body, member.body = member.body, None
    assert body is not None
    body()
