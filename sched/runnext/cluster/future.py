"""The future of a function on the cluster, whose value stays there until the host wants it.

It is a subclass that fetches on demand, so that ordinary tasks pay nothing for that.
"""

import pickle
from collections.abc import Callable, Generator
from concurrent.futures import InvalidStateError
from functools import partial
from typing import Any, Self

import numpy as np

from runnext.cluster import on_worker
from runnext.cluster.client_thread import ClientThread
from runnext.cluster.requests import Download, RemoteBuffer, RemoteValue
from runnext.cluster.serialize import unpack
from runnext.core.lowlevel import (
    Cost,
    Dependency,
    Future,
    InternalTask,
    Scheduler,
    Task,
    scope_for_op,
)
from runnext.memory.storage import Storage
from runnext.ops.spec import TensorSpec
from runnext.tensor.interop.remote_result import RemoteResult
from runnext.tensor.runtime import op_tasks
from runnext.tensor.runtime.device_work import Transfer, take_over
from runnext_devices.device import Device
from runnext_devices.sync.awaiting import until_done
from runnext_devices.sync.callbacks import run_callback
from runnext_devices.sync.event import Event

_FREE = Cost(0.0, may_use_blas=False)


class ClusterFuture(RemoteResult):
    """Done once the function has returned there. Its `_result` is a `RemoteValue`.

    It runs as a task only to take the outcome. So it can be cancelled until then. And a worker
    calls its listeners, which may need the client thread and so must not run on it.
    """

    __slots__ = ("_client_thread", "_fetches")

    def __init__(
        self,
        device: Device,
        client_thread: ClientThread,
        value: RemoteValue,
        launcher: Task[Any],
        ended: Future[Any],
    ) -> None:
        self._device = device
        self._client_thread = client_thread
        # Any thread appends. The first that shutdown did not cancel counts.
        self._fetches: list[Future[Any]] = []
        super().__init__(launcher._scheduler, _outcome, (value,), None, _FREE)
        self._depend_on((launcher, ended), 1)

    def result(self, timeout: float | None = None) -> Any:
        deadline = None if timeout is None else self._scheduler.clock() + timeout
        try:
            super().result(timeout)
            return self._finished_fetch(deadline).result()
        finally:
            del self  # the traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := super().exception(timeout)) is not None:
            return error
        fetch = self._live_fetch()
        return fetch._error() if fetch is not None and fetch._done else None

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """After the fetch, since a callback may run on an event loop, and ask for the result."""
        self._fetched()  # now, so that shutdown waits for it
        super().add_done_callback(partial(_after_fetch, fn))

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            yield from until_done(self)
            yield from until_done(self._fetched())
            return self.result()
        finally:
            del self  # the traceback holds this frame

    def set_result(self, result: Any) -> None:
        raise InvalidStateError("the result of a function on the cluster comes from there")

    def _bind(self, reader: Future[Any], inputs: list[Future[Any]]) -> Dependency:
        inputs.append(fetch := self._fetched())
        return fetch

    def _abandon(self) -> None:
        launchers, values = self._inputs[:1], self._args
        for launcher in launchers:
            launcher.cancel()
        for value in values:
            self._client_thread.cancel(value)
        super()._abandon()

    def _fetched(self) -> Future[Any]:
        """A future of the value on the host. The first call starts the fetch."""
        if self._done and self._exception is not None:
            return self
        if (fetch := self._live_fetch()) is not None:
            return fetch
        scheduler, arrived = self._scheduler, list[bytes]()
        start = partial(self._download, arrived.append)
        (work,) = op_tasks.start_on(
            self._device, scheduler, "receive", start, [self], kind=Transfer
        )
        opening = partial(_unpack_from, arrived, f"the result of {self._label()!r}")
        fetch = InternalTask(scheduler, self._label(), opening, _FREE, [work.done])
        scheduler.submit_op(fetch)
        self._fetches.append(fetch)
        return self._live_fetch() or fetch

    def _finished_fetch(self, deadline: float | None) -> Future[Any]:
        while True:
            fetch = self._fetched()
            if not fetch._done:
                fetch._wait(None if deadline is None else deadline - self._scheduler.clock())
            if not fetch.cancelled():
                return fetch

    def _live_fetch(self) -> Future[Any] | None:
        return next((fetch for fetch in self._fetches if not fetch.cancelled()), None)

    def _download(self, deliver: Callable[[bytes], object]) -> tuple[Event]:
        return (self._client_thread.post(Download(self._result, deliver)).event,)

    def _fill_there(
        self, scheduler: Scheduler, storage: Storage, dtype: np.dtype[Any] | None, spec: TensorSpec
    ) -> None:
        """Makes the result a tensor's storage on the cluster, without fetching it."""
        post, replica, layouts = (
            self._client_thread.post,
            storage.replicas[self._device],
            list[bytes](),
        )
        needs_layout, scope = storage.layout is None, scope_for_op(scheduler)
        payload = pickle.dumps((dtype, spec, "K" if needs_layout else "C"))

        def convert() -> tuple[Event]:
            pair = post(RemoteValue("tensor", on_worker.to_tensor, payload, [self._result]))
            replica.buffer = RemoteBuffer(post(pair.part(0)))
            if needs_layout:
                return (post(Download(post(pair.part(1)), layouts.append)).event,)
            return (replica.buffer.value.event,)

        def take_layout() -> tuple[Event]:
            storage.layout = pickle.loads(layouts[0])
            return (replica.buffer.value.event,)

        start = partial(op_tasks.start_on, self._device, scheduler, "tensor", scope=scope)
        (work,) = start(convert, [self])
        if needs_layout:  # it counts as launched only once later launches can know its layout
            (work,) = start(take_layout, [work.done])
        storage.history.add_write(work)


def _outcome(value: RemoteValue) -> RemoteValue:
    if (error := value.failure()) is not None:
        take_over(error)
        raise error
    return value


def _unpack_from(arrived: list[bytes], what: str) -> Any:
    return unpack(arrived.pop(), what)


def _after_fetch(fn: Callable[[Any], object], future: ClusterFuture) -> None:
    if future._exception is not None:
        fn(future)
    else:
        future._fetched().add_done_callback(lambda _: run_callback(fn, future))
