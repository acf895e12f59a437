"""Blocking a thread, in ways that hold no lock and whose wake-ups can be repeated."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from runnext_devices.sync import forking
from runnext_devices.sync.platform import SYSTEM, Platform
from runnext_devices.sync.weak_registry import WeakRegistry

# Without the GIL a lock spins before it sleeps, and a signal in that time does not wake it.
_SIGNAL_CHECK = 0.1
_HAS_GIL = SYSTEM.has_gil


class Parker:
    """Wakes one sleeper. An unpark that comes early is kept; several count as one."""

    __slots__ = ("_lock",)

    def __init__(self, platform: Platform) -> None:
        self._lock = platform.lock()
        self._lock.acquire()

    def unpark(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # notified already
            pass

    def park(self, timeout: float | None = None) -> bool:
        if timeout is None:
            return self._lock.acquire()
        return self._lock.acquire(True, min(max(timeout, 0), threading.TIMEOUT_MAX))


class Latch:
    """A flag that one thread waits for and any thread sets.

    The setter raises the flag and then reads `wake`; the waiter writes `wake`
    and then reads the flag. So one of them sees the other.
    """

    __slots__ = ("_generation", "is_set", "platform", "wake")

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.is_set = False
        self._generation = forking.generation
        self.wake: Callable[[], None] | None = None  # written by the waiter only

    def set(self) -> None:
        self.is_set = True
        wake = self.wake
        if wake is not None and self._generation == forking.generation:  # else a parent waits
            wake()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the flag. A scheduler's thread gives up its worker meanwhile."""
        host = this_thread.host
        if host is None:
            self.block(timeout)
        else:
            host.suspend(self, timeout)
        return self.is_set

    def block(self, timeout: float | None) -> None:
        """Sleep until the flag is set or the timeout passes, without giving up a worker."""
        if (on_block := this_thread.on_block) is not None:
            on_block()
        own_platform = this_thread.platform
        if timeout is not None or own_platform is not None or self.platform is not SYSTEM:
            self._block_once(own_platform, timeout)
            return
        sleeper = this_thread.sleeper or _new_sleeper()
        if sleeper.latch is not None:  # a signal handler must not take that wait's wake-up
            self._block_once(None, None)
            return
        parker = sleeper.parker
        self.wake = parker.unpark
        try:
            sleeper.sleeps += 1
            sleeper.latch = self
            while not self.is_set:  # an earlier wait's unpark may come late
                parker.park(None if _HAS_GIL or not sleeper.is_main else _SIGNAL_CHECK)
        finally:
            sleeper.latch = None

    def _block_once(self, own_platform: Platform | None, timeout: float | None) -> None:
        parker = Parker(own_platform or self.platform)
        self.wake = parker.unpark
        if self.is_set:
            return
        if own_platform is not None:
            parker.park(timeout)
        else:
            self._sleep(parker, timeout)

    def describe(self) -> str:
        """What follows "waits", if the wait has no futures to name."""
        return "for an event"

    def _sleep(self, parker: Parker, timeout: float | None) -> None:
        if _HAS_GIL or threading.get_ident() != threading.main_thread().ident:
            parker.park(timeout)
        elif timeout is None:
            while not parker.park(_SIGNAL_CHECK):
                pass
        else:
            clock = self.platform.clock
            deadline = clock() + timeout
            while not parker.park(min(timeout, _SIGNAL_CHECK)) and timeout > _SIGNAL_CHECK:
                timeout = deadline - clock()


class Sleeper:
    """The record of a thread's waits that have no timeout, for the search for deadlock.

    That thread writes it. Its waits share a parker, which saves more than the record costs.
    """

    __slots__ = ("__weakref__", "ident", "is_main", "latch", "parker", "sleeps")

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self.parker = Parker(SYSTEM)
        self.is_main = self.ident == threading.main_thread().ident
        self.latch: Latch | None = None  # while it waits
        self.sleeps = 0  # tells one wait from the next


def _new_sleeper() -> Sleeper:
    _sleepers.add(sleeper := Sleeper())
    this_thread.sleeper = sleeper
    return sleeper


def sleeping() -> dict[int, tuple[Latch, int]]:
    """By identity, the threads that are in a wait with no timeout, each with that wait's number."""
    readings = [(each.ident, each.latch, each.sleeps) for each in _sleepers.members()]
    return {ident: (latch, number) for ident, latch, number in readings if latch is not None}


class BlockingHandler(Protocol):
    """What a scheduler offers to the waits that happen on one of its threads."""

    def suspend(self, latch: Latch, timeout: float | None) -> None: ...
    def blocking(self) -> AbstractContextManager[None]: ...


class _ThisThread(threading.local):
    host: BlockingHandler | None = None
    platform: Platform | None = None  # set while a substitute says when this thread may run
    on_block: Callable[[], None] | None = None  # set while others need what this thread holds
    sleeper: Sleeper | None = None  # from its first untimed wait
    serves_timers = False  # and so is no user's thread
    serves_device = False  # every wait on that device may depend on this thread


this_thread = _ThisThread()

_sleepers: WeakRegistry[Sleeper] = WeakRegistry()
# For the search for deadlock, by each thread's identity. A thread adds and removes itself.
bystanders: set[int] = set()  # awake, but they will end nobody's wait


@contextmanager
def as_bystander() -> Iterator[None]:
    """Mark this thread as one that ends nobody's wait, so the search for deadlock ignores it."""
    ident = threading.get_ident()
    try:
        bystanders.add(ident)
        yield
    finally:
        bystanders.discard(ident)


class _Identities:
    def _after_fork(self) -> None:
        """The child's new threads may be given the same ones."""
        for sleeper in _sleepers.members():
            _sleepers.discard(sleeper)
        this_thread.sleeper = None
        bystanders.clear()


forking.FORK_HANDLERS.add(_IDENTITIES := _Identities())
