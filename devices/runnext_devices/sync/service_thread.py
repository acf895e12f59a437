"""A thread that exists while there is a job for it, and for a little longer."""

from collections import deque
from collections.abc import Callable
from functools import partial
from threading import get_ident

from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.forking import FORK_HANDLERS, LEAKED_AFTER_FORK
from runnext_devices.sync.interrupts import pop_into
from runnext_devices.sync.platform import Platform
from runnext_devices.sync.waiting import Parker, this_thread
from runnext_devices.sync.weak_registry import WeakRegistry

_LINGER = 2.0


class ServiceThread:
    """Runs one job at a time.

    A caller publishes its work, then the job, and then looks for a thread. A leaving thread
    publishes the vacancy, and then looks for a job. So no job is left without a thread.
    """

    def __init__(self, platform: Platform, name: str, prepare: Callable[[], None]) -> None:
        self._platform = platform
        self._name = name
        self._prepare = prepare
        self.stays = False  # if its owner raises this, the thread outlasts any idle time
        self._begin()
        _service_threads.add(self)
        FORK_HANDLERS.add(self)

    def call(self, job: Callable[[], None]) -> None:
        """Have `job` start after this moment. Calls that come before it starts count as one."""
        post: list[bool] = []  # the new thread takes it from here, unless we take it back
        try:
            self._jobs.append(job)
            self._parker.unpark()
            if self._vacancy and pop_into(post, self._vacancy):
                self._platform.start_thread(partial(self._main, post), self._name, daemon=True)
        except RuntimeError:  # no thread to be had, and blocking is better than hanging
            self._serve(0)
        except BaseException:  # Ctrl-C
            pop_into(self._vacancy, post)
            self.call(job)
            raise

    def let_go(self) -> None:
        """Let a thread that stays end as any other does."""
        self.stays = False
        self._parker.unpark()

    def _begin(self) -> None:
        self._parker = Parker(self._platform)
        # Held only while due, so that an idle thread keeps no device alive.
        self._jobs: deque[Callable[[], None]] = deque(maxlen=1)
        self._vacancy = [True]  # whoever pops it serves
        self._is_working = False  # written by whoever serves
        self._idle: tuple[int, object] | None = None  # likewise: its thread, and this sleep's mark

    def _after_fork(self) -> None:
        LEAKED_AFTER_FORK.append(self._jobs)
        self._begin()

    def _main(self, post: list[bool]) -> None:
        if not pop_into([], post):
            return
        this_thread.serves_device = True
        try:
            self._prepare()
        except Exception:
            pass  # the job meets the same fault, and has events to fail with it
        self._serve(_LINGER)

    def _serve(self, linger: float) -> None:
        while True:
            self._is_working = True
            while self._jobs:
                try:
                    self._jobs.pop()()
                except Exception:
                    logger.exception("internal error on thread %s", self._name)
            self._is_working = False
            self._idle = (get_ident(), object()) if linger else None
            is_called = self._parker.park(None if linger and self.stays else linger)
            self._idle = None
            if not is_called:
                self._vacancy.append(True)
                if not (self._jobs and pop_into([], self._vacancy)):
                    return


def any_device_is_busy() -> bool:
    return any(
        service_thread._jobs or service_thread._is_working
        for service_thread in _service_threads.members()
    )


def idle_service_threads() -> dict[int, object]:
    """By identity, each with a mark that lasts as long as its sleep."""
    members = _service_threads.members()
    return dict(idle for each in members if not each._jobs and (idle := each._idle) is not None)


_service_threads: WeakRegistry[ServiceThread] = WeakRegistry()
