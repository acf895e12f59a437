"""What the client thread is asked to do: make a value on the cluster, or fetch one."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import distributed

from runnext.cluster import on_worker
from runnext.cluster.lineage import Lineage
from runnext_devices.sync.event import Event


class ClusterRequest:
    """Its maker fills it in and posts it. After that only the client thread writes to it."""

    def __init__(self, inputs: Sequence["RemoteValue"]) -> None:
        self.inputs = inputs  # held until it ends, and so are their values on the cluster
        self.event = Event()

    def drop_references(self) -> None:
        self.inputs = ()


class RemoteValue(ClusterRequest):
    """The result of a worker function. It never changes, and Dask keeps it while this lives."""

    def __init__(
        self,
        name: str,
        function: on_worker.WorkerFunction | None = None,
        payload: bytes = b"",
        inputs: Sequence["RemoteValue"] = (),
    ) -> None:
        super().__init__(inputs)
        self.name = name
        self.function = function
        self.payload = payload
        self.future: distributed.Future[Any] | None = None  # set as it starts; None if it fails
        self.lineage: Lineage | None = None  # likewise
        # A list while its future is missing or may be replaced: the requests that wait for that.
        self.held_back: list[ClusterRequest] | None = None

    @staticmethod
    def of(future: "distributed.Future[Any]") -> "RemoteValue":
        """For a future of the user's own. It is never posted."""
        value = RemoteValue(str(future.key))
        value.future = future
        return value

    def part(self, index: int) -> "RemoteValue":
        """One item of a tuple, to be posted after this."""
        return RemoteValue("getitem", on_worker.pick, pickle.dumps(index), [self])

    def drop_references(self) -> None:
        self.inputs, self.payload = (), b""

    def is_users_failure(self) -> bool:
        """Whether it is a future of the user's own that failed. Its error is not packed."""
        return self.function is None and self.future is not None and self.future.status == "error"

    def failure(self) -> BaseException | None:
        return self.event._error() if self.event.done() else None


class Upload(RemoteValue):
    """A block with the bytes of host memory, which is read until `released` settles."""

    def __init__(self, source: memoryview) -> None:
        super().__init__("send", on_worker.to_block)
        self.source: memoryview | None = source
        self.released = Event()

    def drop_references(self) -> None:
        super().drop_references()
        self.source = None
        self.released.settle()  # not failed: all it says is that nothing reads the source


class Download(ClusterRequest):
    """Fetches a value. The client thread calls `deliver` with it."""

    def __init__(self, value: RemoteValue, deliver: Callable[[Any], object]) -> None:
        super().__init__([value])
        self.deliver: Callable[[Any], object] | None = deliver

    def drop_references(self) -> None:
        self.inputs, self.deliver = (), None


class RemoteBuffer:
    """A tensor's storage on the cluster. A write puts a new value in it.

    Histories order a write's launch against every other use, so it needs no lock.
    """

    __slots__ = ("value",)

    def __init__(self, value: RemoteValue) -> None:
        self.value = value
