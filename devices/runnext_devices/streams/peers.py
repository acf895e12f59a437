"""Copies straight from one device to another.

The source's submission thread provides the block, in order with its other work on that buffer, and
the target's copies it. Each may wait for the other. That cannot deadlock, because the two jobs of
every copy join their backlogs together.

The target waits on the host for the source's last write, which callers have normally seen finish. A
wait on the stream would let it go on with rubbish if the source faulted.
"""

from runnext_devices.host_arrays import Array
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import DeviceArray, StreamEvent, allocate
from runnext_devices.sync.event import Event


class PeerTransfer:
    """Written by the source's submission thread until `ready` settles, and then by the target's."""

    def __init__(self, context: DeviceContext, released: Event) -> None:
        self.context = context  # the source's
        self.ready = context.event()
        self.released = released  # settles once nothing reads the block
        self.block: DeviceArray = None
        self.last_write: StreamEvent | None = None
        self.spill: Array | None = None  # in place of the block, if that has a copy on the host

    def wait_for_write(self) -> None:
        try:
            if self.last_write is not None:
                self.last_write.synchronize()
        except Exception as error:
            raise self.context.diagnose(error)  # noqa: B904 - it sets the cause

    def end(self) -> None:
        self.block = self.spill = None
        self.released.settle()


class Peers:
    """Used by the submission thread. It has its own stream, so its copies overlap with sends."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._stream = context.driver.stream()
        self.completions = CompletionThread(context, "peer")
        self._outgoing: list[Event] = []

    def provide(self, buffer: StreamBuffer, transfer: PeerTransfer) -> None:
        """On the source device: put the buffer's block, or its evicted copy, in `transfer`."""
        error = buffer.error
        if error is None and self._context.faults and buffer.spill is None:
            error = self._context.failure()
        elif buffer.block is None or self._context.faults:
            transfer.spill = buffer.spill
        elif error is None:
            transfer.block, transfer.last_write = buffer.block, buffer.last_write
            buffer.note_copy_out(transfer.released)
            self._outgoing = [
                *(x for x in self._outgoing if not x._has_settled()),
                transfer.released,
            ]
        transfer.ready.settle(error)

    def copy(self, transfer: PeerTransfer, buffer: StreamBuffer, arrived: Event) -> None:
        """On the target device: give `buffer` a block with the bytes.

        If it raises, no event settles.
        """
        stream = self._stream
        with self._context.using(stream):
            block = allocate(self._context.driver, buffer.nbytes)
            stream.copy_across(block, transfer.block, buffer.nbytes)
            stream_event = stream.record()
        buffer.block, buffer.last_write, buffer.unawaited = block, stream_event, True
        arrived._subscribe(transfer.end)
        self.completions.watch(stream_event, arrived, block)

    def drain(self) -> None:
        """Wait until no copy holds a block of this device."""
        self.completions.drain()
        while self._outgoing:
            self._outgoing.pop()._wait()
