"""The backlog of a device's calls, and the one thread that issues them.

That thread issues every kernel, so a first compilation blocks no caller. On a real GPU it lives as
long as the device, because CuPy makes a cuBLAS handle for each thread, and destroying one waits for
the GPU.
"""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import Stream
from runnext_devices.sync.forking import FORK_HANDLERS, LEAKED_AFTER_FORK
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import Parker, this_thread

Job = Callable[[], None]

# The thread gives up the GIL at every call to the driver, and a caller that never does
# would leave it one call in 5 ms. So a caller that is this many ahead pauses briefly.
_MAX_LEAD = 64
_PAUSE = 0.005

_PAIRING = SYSTEM.reentrant_lock()


class SubmissionQueue:
    """Runs jobs in order, with the compute stream current.

    It holds no lock meanwhile, since an allocation can run the collector, and so any finalizer.
    """

    def __init__(self, context: DeviceContext, stream: Stream) -> None:
        self._context = context
        self._stream = stream
        self._backlog: deque[Job] = deque()  # anyone appends; only its thread removes
        self._service_thread = context.service_thread("submission")
        self._caught_up = Parker(context.platform)
        self._since_pause = 0  # a lost update only puts the next pause off
        if context.driver.has_thread_state:
            self._service_thread.stays = True
            weakref.finalize(self, self._service_thread.let_go).atexit = False
        FORK_HANDLERS.add(self)

    def queue(self, job: Job) -> None:
        """Run `job` on the submission thread. It may wait, and must not raise."""
        try:
            self._backlog.append(job)
            self._service_thread.call(self._serve)
        except BaseException:  # Ctrl-C
            self._service_thread.call(self._serve)
            raise

    def queue_with(self, job: Job, other: "SubmissionQueue", others_job: Job) -> None:
        """Queue a job here and one on another device, both or neither.

        All devices see such pairs in one order, so two jobs that wait for each other cannot
        deadlock.
        """
        try:
            with _PAIRING:
                [*map(deque.append, (self._backlog, other._backlog), (job, others_job))]
            self._service_thread.call(self._serve)
            other._service_thread.call(other._serve)
        except BaseException:  # Ctrl-C
            self._service_thread.call(self._serve)
            other._service_thread.call(other._serve)
            raise

    def throttle(self) -> None:
        """Pause a caller that is far ahead, unless it is one of runnext's own threads."""
        self._since_pause += 1
        if self._since_pause < _MAX_LEAD or len(self._backlog) < _MAX_LEAD:
            return
        if this_thread.host is None and not this_thread.serves_device:
            self._since_pause = 0
            self._caught_up.park(0)  # forget an earlier unpark
            if self._backlog:
                self._caught_up.park(_PAUSE)

    def _after_fork(self) -> None:
        LEAKED_AFTER_FORK.append(self._backlog)
        self._backlog = deque()

    def _serve(self) -> None:
        backlog = self._backlog
        if not backlog:
            return
        with ExitStack() as entered:
            try:
                entered.enter_context(self._stream)
            except Exception as error:
                self._context.retire(error)  # and so each job fails its own events
            while backlog:
                backlog.popleft()()
        self._caught_up.unpark()
