"""Copies between the host and the device, in chunks through a few pinned buffers.

Only a copy from or to pinned memory is asynchronous. While one chunk crosses the
bus, the host copies the next. Each direction has its own stream and buffers, so
a receive that waits for a slow kernel holds up no send.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runnext_devices.host_arrays import Array, pieces
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import DeviceArray, StreamEvent, allocate
from runnext_devices.sync.event import Event
from runnext_devices.sync.forking import FORK_HANDLERS, LEAKED_AFTER_FORK

CHUNK_BYTES = 8 << 20  # takes the host about a millisecond, so the calls per chunk hardly count
SLOTS = 4


class _Slot:
    """A pinned buffer, made on first use."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._memory: Array | None = None
        self.last_copy: StreamEvent | None = None

    def shaped_like(self, piece: Array) -> Array:
        """Wait until the device has finished with this buffer, and return it in `piece`'s shape."""
        if self.last_copy is not None:
            self.last_copy.synchronize()
            self.last_copy = None
        if self._memory is None:
            self._memory = self._context.driver.pinned(CHUNK_BYTES)
        return self._memory[: piece.nbytes].view(piece.dtype).reshape(piece.shape)


class Uploader:
    """Copies from the host to the device. Used by the submission thread."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._stream = context.driver.stream()
        self._slots = deque(_Slot(context) for _ in range(SLOTS))
        self.completions = CompletionThread(context, "upload")

    def upload(self, source: Array, buffer: StreamBuffer, arrived: Event, staged: Event) -> None:
        """Give `buffer` a block with these bytes. If it raises, it has settled neither event."""
        stream, offset = self._stream, 0
        with self._context.using(stream):
            # On this stream, so that the block cannot be one that a kernel is still using.
            block = allocate(self._context.driver, source.nbytes)
            for piece in pieces(source, CHUNK_BYTES):
                self._slots.rotate()
                slot = self._slots[0]
                pinned = slot.shaped_like(piece)
                np.copyto(pinned, piece)
                stream.copy_in(block, offset, pinned)
                slot.last_copy = stream.record()
                offset += piece.nbytes
            stream_event = stream.record()
        buffer.block, buffer.last_write, buffer.unawaited = block, stream_event, True
        staged.settle()
        self.completions.watch(stream_event, arrived, block)


@dataclass(slots=True)
class _Receive:
    block: DeviceArray
    after: StreamEvent | None  # until the stream has waited for it
    targets: Iterator[Array]
    event: Event
    offset: int
    error: BaseException | None = None


class Downloader:
    """Copies from the device to the host. The submission thread calls `download`.

    Its completion thread also starts the chunks, as each needs a slot that this thread frees.
    """

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._stream = context.driver.stream()
        self._service_thread = context.service_thread("download")
        self._waiting: deque[_Receive] = deque()  # `download` appends; the thread removes
        self._latest: Event | None = None  # set by `download`; receives settle in order
        # The thread's own. An entry with no slot marks the end of its receive.
        self._free = [_Slot(context) for _ in range(SLOTS)]
        self._copying: deque[tuple[_Receive, _Slot | None, Array | None]] = deque()
        FORK_HANDLERS.add(self)

    def download(
        self, buffer: StreamBuffer, destination: Array, event: Event, offset: int = 0
    ) -> None:
        targets = pieces(destination, CHUNK_BYTES)
        self._waiting.append(_Receive(buffer.block, buffer.last_write, targets, event, offset))
        self._latest = event
        buffer.note_copy_out(event)
        self._service_thread.call(self._serve)

    def drain(self) -> None:
        if self._latest is not None:
            self._latest._wait()

    def _after_fork(self) -> None:
        LEAKED_AFTER_FORK.append((self._waiting, self._copying))
        self._waiting, self._copying = deque(), deque()
        self._free = [_Slot(self._context) for _ in range(SLOTS)]

    def _serve(self) -> None:
        while self._waiting or self._copying:
            while self._waiting and self._free:
                self._start_chunk(self._waiting[0])
            self._finish_chunk(*self._copying.popleft())

    def _start_chunk(self, receive: _Receive) -> None:
        target = None if receive.error else next(receive.targets, None)
        if target is None:
            self._copying.append((self._waiting.popleft(), None, None))
            return
        stream, slot = self._stream, self._free.pop()
        self._copying.append((receive, slot, target))
        try:
            with self._context.using(stream):
                if receive.after is not None:
                    stream.wait(receive.after)
                    receive.after = None
                stream.copy_out(receive.block, receive.offset, slot.shaped_like(target))
                slot.last_copy = stream.record()
        except Exception as error:
            receive.error = error
        receive.offset += target.nbytes

    def _finish_chunk(self, receive: _Receive, slot: _Slot | None, target: Array | None) -> None:
        if slot is None or target is None:
            receive.block = None
            receive.event.settle(receive.error)
            return
        if slot.last_copy is not None:
            try:
                np.copyto(target, slot.shaped_like(target))
            except Exception as error:
                receive.error = self._context.diagnose(error)
        self._free.append(slot)
