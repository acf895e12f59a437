"""The `Device` that puts the parts together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from runnext_devices.device import Device, DeviceStats, Kernel, Request
from runnext_devices.host_arrays import Array
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.compute import Compute, KernelLaunch
from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import Driver, holds
from runnext_devices.streams.eviction import Evictor, MemoryNeed
from runnext_devices.streams.external import ExternalArrays
from runnext_devices.streams.gather import Gather
from runnext_devices.streams.peers import Peers, PeerTransfer
from runnext_devices.streams.staging import Downloader, Uploader
from runnext_devices.streams.submission import SubmissionQueue
from runnext_devices.streams.supported_ops import gpus_agree_on
from runnext_devices.sync.event import Event
from runnext_devices.sync.platform import SYSTEM, Platform


class DeviceParts:
    """The inside of a stream device, kept off the object that users see."""

    def __init__(self, context: DeviceContext) -> None:
        self.context = context
        self.uploader = Uploader(context)
        self.downloader = Downloader(context)
        stream = context.driver.stream()
        completions = CompletionThread(context, "compute")
        external_completions = CompletionThread(context, "external")
        self.submissions = SubmissionQueue(context, stream)
        self.peers = Peers(context)
        drains = [
            x.drain
            for x in (self.uploader.completions, completions, self.downloader, external_completions)
        ]
        drains.append(self.peers.drain)
        self.evictor = Evictor(context, self.submissions, self.downloader, stream, drains)
        self.compute = Compute(context, stream, completions, self.uploader, self.evictor)
        self.external = ExternalArrays(context, external_completions, self.evictor)


class StreamDevice(Device):
    """A GPU, real or simulated. Calls queue a job, and the submission thread does the work."""

    def __init__(self, name: str, driver: Driver, platform: Platform = SYSTEM) -> None:
        self.name = name
        self._parts = DeviceParts(DeviceContext(name, driver, platform))

    def launch(
        self, kernel: Kernel, inputs: Sequence[StreamBuffer], sizes: Sequence[int], writes: int
    ) -> tuple[Sequence[StreamBuffer], Event]:
        launch = self._prepare(kernel, inputs, sizes, writes)
        self._submit(launch)
        return launch.outputs, launch.event

    def send(self, source: memoryview) -> tuple[StreamBuffer, Event, Event]:
        buffer, context = StreamBuffer(source.nbytes), self._parts.context
        arrived, released = context.event(), context.event()
        self._start_send(source, buffer, arrived, released)
        return buffer, arrived, released

    def receive(self, source: StreamBuffer, destination: memoryview) -> Event:
        event = self._parts.context.event()
        if destination.nbytes != source.nbytes:
            sizes = f"{source.nbytes:,} bytes into {destination.nbytes:,}"
            event.settle(ValueError(f"cannot receive {sizes}"))
        elif destination.readonly:
            event.settle(ValueError("the destination is read-only"))
        else:
            self._parts.submissions.queue(
                partial(self._receive, source, np.asarray(destination), event)
            )
        return event

    @property
    def _is_retired(self) -> bool:  # type: ignore[override]
        return bool(self._parts.context.faults)

    def _require_in_use(self) -> None:
        if self._is_retired:
            raise self._parts.context.failure()

    def _supports(self, request: Request) -> bool:
        dtypes = [x for x in (*request.inputs, *request.outputs) if isinstance(x, np.dtype)]
        return all(map(holds, dtypes)) and gpus_agree_on(request)

    def _capacity(self) -> float:
        return self._parts.context.driver.capacity()

    def _has_room(self, nbytes: int) -> bool:
        return self._parts.evictor.has_room(nbytes)

    def _stats(self) -> DeviceStats:
        return replace(self._parts.context.stats)

    def _prepare(
        self, kernel: Kernel, inputs: Sequence[StreamBuffer], sizes: Sequence[int], writes: int
    ) -> KernelLaunch:
        """The first half of `launch`. It has no effect, but gives the outputs and the event."""
        return KernelLaunch(self._parts.compute, kernel, inputs, sizes, writes)

    def _submit(self, launch: KernelLaunch) -> None:
        """The second half. It may be repeated, and the kernel is still issued once."""
        submissions = self._parts.submissions
        submissions.queue(launch.run)
        submissions.throttle()

    def _start_send(
        self, source: memoryview, buffer: StreamBuffer, arrived: Event, released: Event
    ) -> None:
        self._parts.submissions.queue(
            partial(self._send, np.asarray(source), buffer, arrived, released)
        )

    def _reaches(self, other: Device) -> bool:
        """Whether `_start_peer_send` can take a buffer from it."""
        return (
            isinstance(other, StreamDevice)
            and other is not self
            and self._parts.context.driver.reaches(other._parts.context.driver)
        )

    def _peer_send(
        self, home: "StreamDevice", source: StreamBuffer
    ) -> tuple[StreamBuffer, Event, Event]:
        """As `send`, from another device. Later work here waits until `source` is written."""
        buffer, context = StreamBuffer(source.nbytes), self._parts.context
        arrived, released = context.event(), context.event()
        self._start_peer_send(home, source, buffer, arrived, released)
        return buffer, arrived, released

    def _start_peer_send(
        self,
        home: "StreamDevice",
        source: StreamBuffer,
        buffer: StreamBuffer,
        arrived: Event,
        released: Event,
    ) -> None:
        theirs = home._parts
        transfer = PeerTransfer(theirs.context, released)
        take = partial(self._copy_from_peer, transfer, buffer, arrived)
        theirs.submissions.queue_with(
            partial(theirs.peers.provide, source, transfer), self._parts.submissions, take
        )

    def _receive_part(self, source: StreamBuffer, destination: Array, offset: int) -> Event:
        """As `receive`, for the elements at `offset` with `destination`'s shape and strides."""
        parts = self._parts
        event, gather = parts.context.event(), Gather(destination, offset)
        parts.submissions.queue(partial(gather.run, source, event, parts.compute, parts.downloader))
        return event

    def _send(self, source: Array, buffer: StreamBuffer, arrived: Event, released: Event) -> None:
        """This and the methods below are jobs of the submission thread."""
        upload = partial(self._parts.uploader.upload, source, buffer, arrived, released)
        self._fill(buffer, upload, arrived, released.settle)

    def _copy_from_peer(self, transfer: PeerTransfer, buffer: StreamBuffer, arrived: Event) -> None:
        def copy() -> None:
            transfer.wait_for_write()
            if transfer.spill is None:
                self._parts.peers.copy(transfer, buffer, arrived)
            else:
                self._parts.uploader.upload(transfer.spill, buffer, arrived, transfer.released)

        transfer.ready._wait()
        if (error := transfer.ready._error()) is None:
            self._fill(buffer, copy, arrived, transfer.end)
        else:
            buffer.error = error
            transfer.end()
            arrived.settle(error)

    def _fill(
        self,
        buffer: StreamBuffer,
        copy: Callable[[], None],
        arrived: Event,
        release: Callable[[], object],
    ) -> None:
        """Call `copy` once there is room for `buffer`.

        If it fails, call `release` and fail `arrived`.
        """
        parts = self._parts
        parts.context.stats.sends += 1
        parts.context.stats.bytes_sent += buffer.nbytes
        try:
            parts.evictor.with_room(copy, MemoryNeed("send", (), [buffer.nbytes]))
            parts.evictor.clock += 1
            parts.evictor.track(buffer)
        except Exception as error:
            buffer.error, buffer.never_sent = error.with_traceback(None), True
            release()  # not failed: all it says is that nothing reads the source
            arrived.settle(buffer.error)
        else:
            parts.evictor.keep_headroom([buffer])

    def _receive(self, source: StreamBuffer, destination: Array, event: Event) -> None:
        parts = self._parts
        parts.context.stats.receives += 1
        parts.context.stats.bytes_received += source.nbytes
        if source.error is not None:
            event.settle(source.error)
        elif source.spill is not None:
            destination[...] = source.spill.view(destination.dtype).reshape(destination.shape)
            event.settle()
        else:
            parts.downloader.download(source, destination, event)
