"""A thread that exists while there is a job for it, and for a little longer."""

from collections import deque
from collections.abc import Callable

from runnext_devices.callbacks import logger
from runnext_devices.platform import Platform
from runnext_devices.waiting import Bell, this_thread

_LINGER = 2.0  # a new thread has to make its library handles again


class Servant:
    """Runs one job at a time. A caller publishes its work, then the job, then looks for a thread;
    a leaving thread publishes the vacancy, then looks for a job. So one sees the other.
    """

    def __init__(self, platform: Platform, name: str, prepare: Callable[[], None]) -> None:
        self._platform = platform
        self._name = name
        self._prepare = prepare
        self._bell = Bell(platform)
        # Held only while due, so that an idle thread keeps no device alive.
        self._jobs: deque[Callable[[], None]] = deque(maxlen=1)
        self._vacancy = [True]  # whoever pops it serves

    def call(self, job: Callable[[], None]) -> None:
        """Have `job` start after this moment. Calls that come before it starts count as one."""
        self._jobs.append(job)
        self._bell.ring()
        if self._vacancy and self._take_post():
            try:
                self._platform.start_thread(self._main, self._name, daemon=True)
            except RuntimeError:  # no thread to be had, and blocking is better than hanging
                self._serve(0)

    def _take_post(self) -> bool:
        try:
            return self._vacancy.pop()
        except IndexError:
            return False

    def _main(self) -> None:
        this_thread.serves_device = True
        try:
            self._prepare()
        except Exception:
            pass  # the job meets the same fault, and has events to fail with it
        self._serve(_LINGER)

    def _serve(self, linger: float) -> None:
        while True:
            while self._jobs:
                try:
                    self._jobs.pop()()
                except Exception:
                    logger.exception("internal error on thread %s", self._name)
            if not self._bell.wait(linger):
                self._vacancy.append(True)
                if not (self._jobs and self._take_post()):
                    return
