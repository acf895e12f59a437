"""The one thread that talks to Dask's client, so that no other waits for the network."""

import asyncio
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

import dask.config
import distributed
import numpy as np
from dask.utils import parse_bytes

from runnext.cluster import on_worker
from runnext.cluster.lineage import Lineage
from runnext.cluster.requests import ClusterRequest, Download, RemoteValue, Upload
from runnext.cluster.serialize import PackedError
from runnext.core.lowlevel import printable
from runnext_devices.device import DeviceError, DeviceStats
from runnext_devices.sync import forking
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.service_thread import ServiceThread
from runnext_devices.sync.waiting import Parker

E = TypeVar("E", bound=ClusterRequest)

# A client tells nobody that it has closed, and its event loop may stop with it. So its status is
# polled at this interval, in seconds, while work is pending.
_CLOSE_POLL = 0.1
_SMALLEST_PIECE = 64 << 10  # bytes of a payload that is split among tasks
_LONGEST_NAME = 100  # characters of a name that go into a task's key


class ClientThread:
    """Starts each request after those of its inputs, and settles its event on every path."""

    def __init__(self, client: distributed.Client) -> None:
        self.client: Any = client
        self.stats = DeviceStats()  # written by the client thread
        self._generation = forking.generation
        self._service_thread = ServiceThread(SYSTEM, "runnext-cluster", lambda: None)
        self._parker = Parker(SYSTEM)
        # Any thread appends to these two and then unparks.
        self._outbox: deque[ClusterRequest] = deque()
        self._callbacks: deque[Callable[[], None]] = deque()
        self._pending: dict[ClusterRequest, None] = {}  # running; only this thread writes it
        # The client's loop writes this, and holds its tasks only weakly.
        self._waits: set[asyncio.Task[Any]] = set()

    def closed_error(self) -> DeviceError | None:
        """The error for any further work, or None if the client can still be used."""
        if self._generation != forking.generation:
            return DeviceError("the cluster's client belongs to the process that this forked from")
        if self.client.status in ("closing", "closed"):
            return DeviceError("the cluster's client is closed")
        return None

    def post(self, request: E) -> E:
        """Any thread may call it. It returns at once, and the request's event tells the outcome."""
        if self._generation != forking.generation:
            self._end(request, self.closed_error())
        else:
            self._outbox.append(request)
            self._wake()
        return request

    def cancel(self, value: RemoteValue) -> None:
        """Before or after it is posted. Dask drops the task, or its result if it has begun."""
        if value.event.settle(CancelledError()) and self._generation == forking.generation:
            self._callbacks.append(partial(self._end, value, None))
            self._wake()

    def _wake(self) -> None:
        self._parker.unpark()
        self._service_thread.call(self._work)

    def _work(self) -> None:
        while True:
            if self._callbacks:  # first, since a request that ends frees memory on the cluster
                self._callbacks.popleft()()
            elif self._outbox:
                self._start(self._outbox.popleft())
            elif not self._pending:
                return
            elif self.closed_error() is not None:
                self._fail_pending()
            else:
                self._parker.park(_CLOSE_POLL)

    def _start(self, request: ClusterRequest) -> None:
        if (error := _failed_input(request)) is None:
            error = self.closed_error()
        if error is not None or request.event.done():
            self._end(request, error)
            return
        if _hold_back(request):
            return
        self._pending[request] = None
        try:
            if isinstance(request, RemoteValue):
                wait = self._start_value(request)
            else:
                wait = partial(self._gather, request.inputs[0].future)
            self.client.loop.asyncio_loop.call_soon_threadsafe(self._watch, request, wait)
        except Exception as raised:
            self._end(request, self._explained(raised))

    def _start_value(self, value: RemoteValue) -> Callable[[], Coroutine[Any, Any, Any]]:
        """Submits its task. Returns what the client's loop is to wait for."""
        lineage = self._submit(value)
        if lineage.is_due():  # a task that took this future now would keep all that is behind it
            value.held_back = value.held_back or []
            return partial(self._review, value.future, lineage)
        self._resume_readers(value)
        return partial(_outcome, value.future)

    def _resume_readers(self, value: RemoteValue) -> None:
        readers, value.held_back = value.held_back, None
        self._outbox.extendleft(reversed(readers or ()))

    async def _review(self, future: Any, lineage: Lineage) -> Any:
        """Returns the value if it is to take the place of its lineage, and otherwise None."""
        await _outcome(future)
        sizes = await self.client.scheduler.nbytes(keys=[future.key], summary=False)
        return await self._gather(future) if lineage.review(sum(sizes.values())) else None

    def _replace_lineage(self, value: RemoteValue, result: Any) -> None:
        """Gives it a task that holds its bytes, so that Dask can forget the tasks behind it."""
        payload = pickle.dumps(result, protocol=5)
        self.stats.receives += 1
        self.stats.sends += 1
        self.stats.bytes_received += len(payload)
        self.stats.bytes_sent += len(payload)
        value.future = self._task(
            value.name, on_worker.perform, on_worker.restore, self._in_pieces(payload)
        )
        value.lineage = Lineage(value, len(payload), ())

    def _submit(self, value: RemoteValue) -> Lineage:
        if isinstance(value, Upload):
            value.payload, value.source = np.asarray(value.source).tobytes(), None
            self.stats.sends += 1
            self.stats.bytes_sent += len(value.payload)
            value.released.settle()
        elif value.function in (on_worker.launch, on_worker.call):
            self.stats.launches += 1
        inputs = [source.future for source in value.inputs]
        behind = [source.lineage for source in value.inputs if source.lineage is not None]
        value.lineage = Lineage(value, len(value.payload), behind)
        payload, value.payload = self._in_pieces(value.payload), b""
        value.future = self._task(value.name, on_worker.perform, value.function, payload, *inputs)
        return value.lineage

    def _in_pieces(self, payload: bytes) -> Any:
        """Data goes inside tasks, as Dask cannot recover what was scattered.

        A large task would hold up Dask's scheduler, and draw a warning that says so.
        """
        if len(payload) <= _SMALLEST_PIECE:
            return payload
        limit = parse_bytes(dask.config.get("distributed.admin.large-graph-warning-threshold"))
        size = max(limit // 2, _SMALLEST_PIECE)
        if len(payload) <= size:
            return payload
        starts = range(0, len(payload), size)
        pieces = [self._task("send", on_worker.join, payload[at : at + size]) for at in starts]
        return self._task("join", on_worker.join, *pieces)

    def _task(self, name: str, *call: Any) -> Any:
        # A key that is not valid UTF-8, as a file's name may be, would cut the client's connection.
        key = f"{printable(name[:_LONGEST_NAME])}-{uuid.uuid4().hex}"
        return self.client.submit(*call, key=key, pure=False)

    async def _gather(self, future: Any) -> Any:
        return await self.client.gather(future, asynchronous=True)

    def _watch(self, request: ClusterRequest, wait: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """On the client's loop. Dask's own callbacks share a thread that users' may block."""
        task = asyncio.ensure_future(_caught(wait))
        self._waits.add(task)
        task.add_done_callback(partial(self._report, request))

    def _report(self, request: ClusterRequest, task: "asyncio.Task[Any]") -> None:
        """On the client's loop, once a wait has ended."""
        self._waits.discard(task)
        if request in self._pending:  # and then the client thread is running
            outcome = (None, CancelledError()) if task.cancelled() else task.result()
            self._callbacks.append(partial(self._complete, request, *outcome))
            self._parker.unpark()

    def _complete(self, request: ClusterRequest, result: Any, error: Exception | None) -> None:
        if request not in self._pending:
            return
        failure = None
        if error is not None:
            if (failure := _failed_input(request)) is None:
                is_users = any(source.is_users_failure() for source in request.inputs)
                failure = error if is_users else self._explained(error)
        elif isinstance(request, Download) and request.deliver is not None:
            self.stats.receives += 1
            self.stats.bytes_received += memoryview(result).nbytes
            try:
                request.deliver(result)
            except Exception as raised:
                failure = raised.with_traceback(None)
        elif isinstance(request, RemoteValue) and result is not None:
            try:
                self._replace_lineage(request, result)
            except Exception as raised:
                failure = self._explained(raised)
        self._end(request, failure)

    def _fail_pending(self) -> None:
        error = self.closed_error()
        for request in list(self._pending):
            self._end(request, error)
        try:
            self.client.loop.asyncio_loop.call_soon_threadsafe(self._stop_waiting)
        except (RuntimeError, AttributeError):
            pass  # the loop has ended, and its tasks with it

    def _stop_waiting(self) -> None:
        for task in self._waits:
            task.cancel()

    def _end(self, request: ClusterRequest, error: BaseException | None) -> None:
        self._pending.pop(request, None)
        request.drop_references()
        request.event.settle(error)
        if not isinstance(request, RemoteValue):
            return
        self._resume_readers(request)
        if request.failure() is not None:
            future, request.future, request.lineage = request.future, None, None
            try:
                if future is not None:  # now, as a wait on the client's loop may hold it
                    future.release()  # type: ignore[no-untyped-call]
            except (RuntimeError, AttributeError):
                pass  # the loop has ended

    def _explained(self, error: Exception) -> BaseException:
        """The task's own error, or else a `DeviceError` that says what became of the cluster."""
        if isinstance(error, PackedError):
            return error.original()
        failure = self.closed_error() or DeviceError(
            f"the cluster failed: {type(error).__name__}: {error}"
        )
        failure.__cause__ = error.with_traceback(None)
        return failure


def _hold_back(request: ClusterRequest) -> bool:
    """Sets it aside if the future of an input is not final. Other requests go on meanwhile."""
    for source in request.inputs:
        if source.held_back is not None:
            source.held_back.append(request)
            if isinstance(request, RemoteValue):
                request.held_back = request.held_back or []
            return True
    return False


def _failed_input(request: ClusterRequest) -> BaseException | None:
    """A request whose input has failed fails with the same error, as on the host."""
    failures = (source.failure() for source in request.inputs)
    return next((error for error in failures if error is not None), None)


async def _outcome(future: Any) -> None:
    """Returns once Dask has had the value. If it is lost later, Dask computes it again."""
    if await future.exception(asynchronous=True) is not None or future.cancelled():
        await future.result()


async def _caught(wait: Callable[[], Coroutine[Any, Any, Any]]) -> tuple[Any, Exception | None]:
    try:
        return await wait(), None
    except Exception as error:
        return None, error.with_traceback(None)
