"""Holding BLAS to a number of threads while we have work, and putting it back afterwards.

For most libraries the setting is process-wide, so there is one governor, and the
lowest request wins. MKL, and OpenBLAS on OpenMP, keep a setting for each thread.
Apple's Accelerate has no setting that threadpoolctl can reach.
"""

import os
import sys
import time
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, ThreadpoolController

from runnext.core.blas_requests import BlasLimit, RequestSet, ThreadRequest
from runnext.core.settings import usable_cpus
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.platform import SYSTEM, Thread

T = TypeVar("T")

_FIRST_RETRY = 0.001
_LONGEST_RETRY = 0.1
_UNKNOWN = BlasLimit(0, False)  # while someone else has reserved the setting

_RESERVATION = getattr(OpenBLASController, "_SHARED_STATE", None)
if _RESERVATION is not None:
    # On Python 3.14, Ctrl-C can leave threadpoolctl's plain lock held. It cannot leave ours.
    _RESERVATION.lock = SYSTEM.reentrant_lock()


class _Library:
    def __init__(self, controller: Any) -> None:
        self.controller = controller
        self.is_per_thread = (
            controller.internal_api == "mkl"
            or getattr(controller, "threading_layer", None) == "openmp"
        )
        # By thread, or 0 for all: the setting that we found, and those that may be our doing.
        self.changes: dict[int, tuple[int, tuple[int, ...]]] = {}

    def follow(self, limit: BlasLimit | None) -> None:
        key = get_ident() if self.is_per_thread else 0
        now = self.controller.num_threads
        found, ours = self.changes.get(key, (now, ()))
        if now not in ours:  # someone else has set it since, and that is what to go back to
            found = now
        wanted = found
        if limit is not None:
            wanted = limit.threads if limit.is_exact else min(found, limit.threads)
        if wanted != now:
            self.changes[key] = (found, (now, wanted))
            self.controller.set_num_threads(wanted)
            now = self.controller.num_threads  # another thread may have just reserved the setting
        if now == found:
            self.changes.pop(key, None)
        else:
            self.changes[key] = (found, (now,))


class _Governor:
    def __init__(self) -> None:
        self._lock = SYSTEM.reentrant_lock()
        # Guarded by the lock:
        self._requests: dict[ThreadRequest, None] = {}
        self._applied: BlasLimit | None = None  # to the process-wide libraries
        self._libraries: dict[str, _Library] = {}
        self._modules_at_scan = self._cores = 0
        self._setter = 0  # the thread that may have reserved the setting in our name
        self._restorer: Thread | None = None
        FORK_HANDLERS.add(self)

    def take(self, request: ThreadRequest) -> None:
        """On the request's own thread. Also for one that has changed."""
        with self._lock:
            if len(sys.modules) != self._modules_at_scan:  # SciPy, say, brings a BLAS of its own
                self._scan()
            request.start()  # after the scan, whose CPU time is not the task's
            self._requests[request] = None
            self._apply()

    def drop(self, request: ThreadRequest) -> None:
        with self._lock:
            self._requests.pop(request, None)
            self._apply()

    def review(self) -> None:
        """Calls no library unless the limit has changed, as each call gives up the GIL."""
        with self._lock:
            if self._demand().process_limit() != self._applied:
                self._apply()

    def is_per_thread(self) -> bool:
        """Whether any library keeps a setting for each thread."""
        with self._lock:
            if len(sys.modules) != self._modules_at_scan:
                self._scan()
            libraries = [*self._libraries.values()]
        return any(x.is_per_thread for x in libraries)

    def has_one_request_and_no_limit(self) -> bool:
        """A hint, read without the lock."""
        limit = self._applied
        return len(self._requests) == 1 and (limit is None or limit.threads >= self._cores)

    def _demand(self) -> RequestSet:
        return RequestSet(list(self._requests), self._cores)

    def _scan(self) -> None:
        modules, self._cores = len(sys.modules), usable_cpus()
        for controller in ThreadpoolController().select(user_api="blas").lib_controllers:
            if controller.filepath not in self._libraries and controller.num_threads:
                self._libraries[controller.filepath] = _Library(controller)
        self._modules_at_scan = modules

    def _apply(self) -> None:
        self._end_reservation()  # of an earlier call that Ctrl-C cut short
        demand, is_reserved = self._demand(), _is_reserved()
        limit = self._applied = demand.process_limit()
        if is_reserved:
            self._applied = _UNKNOWN
        else:
            self._setter = get_ident()
        for library in list(self._libraries.values()):
            if library.is_per_thread:
                library.follow(demand.thread_limit())
            elif not is_reserved:
                library.follow(limit)
        self._end_reservation()
        if self._owes_restoring() and not (self._restorer and self._restorer.is_alive()):
            try:
                self._restorer = SYSTEM.start_thread(self._restore, "runnext-blas", daemon=True)
            except RuntimeError:
                pass  # the next request tries again

    def _end_reservation(self) -> None:
        if self._setter == get_ident():
            OpenBLASController.clear_controlling_thread()
            self._setter = 0

    def _owes_restoring(self) -> bool:
        return not self._requests and any(0 in each.changes for each in self._libraries.values())

    def _restore(self) -> None:
        """A `threadpool_limits` that began during our work puts our number back as it ends."""
        delay = _FIRST_RETRY
        while True:
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)
            with self._lock:
                self._apply()
                if not self._owes_restoring():
                    self._restorer = None
                    return

    def _before_fork(self) -> None:
        self._lock.__enter__()  # or the child could inherit a lock of threadpoolctl's, held

    def _after_fork_in_parent(self) -> None:
        self._lock.__exit__(None, None, None)

    def _after_fork(self) -> None:
        if self._requests:
            self._requests.clear()
            self._apply()


def _is_reserved() -> bool:
    """Whether some thread is under `threadpool_limits`, which threadpoolctl has no call to tell."""
    holder = getattr(_RESERVATION, "controlling_thread", None)
    return holder is not None and holder.is_alive()


GOVERNOR = _Governor()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=GOVERNOR._before_fork, after_in_parent=GOVERNOR._after_fork_in_parent
    )


def on_one_thread(fn: Callable[[], T]) -> T:
    """Call `fn` with single-threaded BLAS."""
    request = ThreadRequest(1)
    try:
        GOVERNOR.take(request)
        return fn()
    finally:
        try:
            GOVERNOR.drop(request)
        except BaseException:  # Ctrl-C
            GOVERNOR.drop(request)
            raise
