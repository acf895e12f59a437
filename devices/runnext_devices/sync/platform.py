"""Where an executor gets its locks, threads, clocks and random choices.

The scheduler and the stream devices use no others, so a substitute platform
controls every way in which their order can vary. Measurements use the real clock.
"""

import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Protocol

from runnext_devices.sync import interrupts

if TYPE_CHECKING:
    from runnext_devices.device import Device
    from runnext_devices.sync.timers import TimerHeap


class Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...
    def release(self) -> None: ...


class Thread(Protocol):
    def join(self) -> None: ...
    def is_alive(self) -> bool: ...


class Platform:
    """The operating system's own threads and time."""

    def __init__(self) -> None:
        # Attributes rather than methods: the hot path calls them with no Python frame between.
        self.lock: Callable[[], Lock] = threading.Lock
        self.reentrant_lock: Callable[[], AbstractContextManager[object]] = interrupts.ReentrantLock
        self.clock: Callable[[], float] = time.perf_counter
        self.cpu_clock: Callable[[], float] = time.process_time
        # The simulated devices opened by name, and after how many forks; only ever added to.
        self.simulated: dict[tuple[str, int], Device] = {}
        self.timer_heaps: list[TimerHeap] = []  # anyone appends, and the first counts

    @property
    def has_gil(self) -> bool:
        return bool(getattr(sys, "_is_gil_enabled", lambda: True)())

    @property
    def has_thread_clocks(self) -> bool:
        """macOS and Windows have none, and nor has a substitute with a clock of its own."""
        return self.cpu_clock is time.process_time and hasattr(time, "pthread_getcpuclockid")

    def thread_clock(self) -> Callable[[], float] | None:
        """The calling thread's CPU time, for any thread to read. OSError once it has ended."""
        if not self.has_thread_clocks:
            return None
        return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))

    def random_below(self, bound: int) -> int:
        return int(_private_random.random() * bound)

    def start_thread(self, body: Callable[[], None], name: str, *, daemon: bool) -> Thread:
        """Run `body` on a new thread, or raise RuntimeError if the system has none to give."""
        thread = threading.Thread(target=body, name=name, daemon=daemon)
        interrupts.start(thread)
        return thread


# Not the module-level generator, whose sequence belongs to the user.
_private_random = random.Random()

SYSTEM = Platform()
