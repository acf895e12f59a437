"""The `Device` whose buffers are values on a Dask cluster."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import distributed
import numpy as np

from runnext.cluster import on_worker
from runnext.cluster.calls import place_on
from runnext.cluster.client_thread import ClientThread
from runnext.cluster.portable_launch import PortableLaunch
from runnext.cluster.requests import Download, RemoteBuffer, RemoteValue, Upload
from runnext.cluster.serialize import pack
from runnext.core.lowlevel import DeviceTarget
from runnext.memory.layout import Array
from runnext.tensor.runtime.launch import OpLaunch
from runnext_devices.device import Device, DeviceStats, Kernel, Rates, Request
from runnext_devices.sync.event import Event


class ClusterDevice(Device):
    """A `dask.distributed` cluster as the device "cluster".

    Tensor ops and functions run there as Dask tasks, and their results stay there until the host
    reads them. Dask's scheduler and workers need the same versions of Python, runnext and NumPy as
    the host.

    ```python
    with Client() as client, runnext.Executor(devices=[ClusterDevice(client)]) as ex:
        total = ex.tensor(array).to("cluster").sum()
        future = ex.options(device="cluster").submit(np.linalg.svd, array)
    ```

    Args:
        client: A synchronous `distributed.Client`. The device never closes it. Once you have closed
            it, pending and later work on the cluster fails with `DeviceError`.

    Raises:
        TypeError: If `client` is not a `distributed.Client`.
        ValueError: If it was made with `asynchronous=True`.
        DeviceError: If it is closed already.
    """

    name = "cluster"

    _runs_numpy = True
    # Assumed, since a probe would queue behind other people's work, or wait for a first
    # worker: a gigabit network, and cores like the one that the op table describes.
    _rates = Rates(launch=2e-3, round_trip=10e-3, per_byte=10e-9, slowdown=defaultdict(lambda: 1.0))

    def __init__(self, client: distributed.Client) -> None:
        if not isinstance(client, distributed.Client):
            raise TypeError(
                f"ClusterDevice takes a distributed.Client, not {type(client).__name__}; "
                "make one with distributed.Client(cluster_or_address)"
            )
        if client._asynchronous:
            raise ValueError(
                "ClusterDevice needs a client made with asynchronous=False; "
                "the futures and tensors that it gives can still be awaited"
            )
        self._client_thread = ClientThread(client)
        self._require_in_use()

    def launch(
        self, kernel: Kernel, inputs: Sequence[RemoteBuffer], sizes: Sequence[int], writes: int
    ) -> tuple[Sequence[RemoteBuffer], Event]:
        post, name = self._client_thread.post, kernel.__name__
        distinct = list(dict.fromkeys(inputs))  # so that views of one storage alias there too
        positions = [distinct.index(buffer) for buffer in inputs]
        written = list(dict.fromkeys(positions[len(inputs) - writes :]))
        portable = PortableLaunch(kernel) if isinstance(kernel, OpLaunch) else kernel
        payload = pack((portable, positions, written, on_worker.errstate_to_send()), repr(name))
        whole = post(RemoteValue(name, on_worker.launch, payload, [x.value for x in distinct]))
        count = len(sizes) + len(written)
        values = [whole] if count == 1 else [post(whole.part(index)) for index in range(count)]
        for position, value in zip(written, values[len(sizes) :], strict=True):
            distinct[position].value = value
        return list(map(RemoteBuffer, values[: len(sizes)])), whole.event

    def send(self, source: memoryview) -> tuple[RemoteBuffer, Event, Event]:
        upload = self._client_thread.post(Upload(source))
        return RemoteBuffer(upload), upload.event, upload.released

    def receive(self, source: RemoteBuffer, destination: memoryview) -> Event:
        return self._client_thread.post(
            Download(source.value, partial(_copy_into, destination))
        ).event

    @property
    def _is_retired(self) -> bool:  # type: ignore[override]
        return self._client_thread.closed_error() is not None

    def _require_in_use(self) -> None:
        if (error := self._client_thread.closed_error()) is not None:
            raise error

    def _supports(self, request: Request) -> bool:
        return bool(request.name)  # the workers may lack another library

    def _stats(self) -> DeviceStats:
        return replace(self._client_thread.stats)

    def _own_place(self) -> DeviceTarget:
        return place_on(self, self._client_thread)


def _copy_into(destination: memoryview, block: Array) -> None:
    target = np.asarray(destination)
    target[...] = block.view(target.dtype).reshape(target.shape)
