"""Launching kernels on the compute stream, ahead of the device but within a window.

The window is in the device and not in the scheduler, so that it covers every executor that uses the
device. A launch that waits beyond it holds no device memory.
"""

from collections.abc import Sequence

from runnext_devices.device import DeviceError, Kernel
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import Stream
from runnext_devices.streams.eviction import Evictor, MemoryNeed
from runnext_devices.streams.staging import Uploader
from runnext_devices.sync.event import Event

WINDOW = 128  # launches in flight; well below the depth at which CUDA blocks the caller
# Work in flight holds its buffers, so its results may fill only this much of the memory.
_WINDOW_SHARE = 1 / 8


class Compute:
    """The compute stream and its window. Used by the submission thread."""

    def __init__(
        self,
        context: DeviceContext,
        stream: Stream,
        completions: CompletionThread,
        uploader: Uploader,
        evictor: Evictor,
    ) -> None:
        self.context = context
        self.stream = stream
        self.completions = completions
        self.uploader = uploader
        self.evictor = evictor
        self.namespace = context.driver.namespace
        self.bytes_issued = 0  # the bytes of all results so far
        self._window_bytes = context.driver.capacity() * _WINDOW_SHARE

    def obstacle(self) -> Event | None:
        """What to wait for, if the window is full."""
        in_flight = self.completions.in_flight
        try:
            # Two are always allowed, so that the device has its next kernel at hand.
            if (
                len(in_flight) >= WINDOW
                or self.bytes_issued - in_flight[1].bytes_issued > self._window_bytes
            ):
                return in_flight[0].event
        except IndexError:
            pass
        return None


class KernelLaunch:
    """Made on any thread, and then the submission thread's. Others read `outputs` and `event`."""

    __slots__ = ("compute", "event", "inputs", "kernel", "outputs", "written")

    def __init__(
        self,
        compute: Compute,
        kernel: Kernel,
        inputs: Sequence[StreamBuffer],
        sizes: Sequence[int],
        writes: int,
    ) -> None:
        self.compute = compute
        self.kernel: Kernel | None = kernel  # None once issued or failed
        self.inputs = inputs
        self.written = inputs[len(inputs) - writes :]
        self.outputs = [StreamBuffer(size) for size in sizes]
        self.event = compute.context.event()

    def run(self) -> None:
        """Issue the kernel, or fail its event. A second call does nothing."""
        if self.kernel is None:
            return
        compute = self.compute
        try:
            if (failed := next((x for x in self.inputs if x.error is not None), None)) is not None:
                if failed.never_sent:  # for want of room, perhaps; then name the op it was for
                    compute.evictor.require_fit(self._need())
                assert failed.error is not None
                return self._fail(failed.error)
            while (obstacle := compute.obstacle()) is not None:
                obstacle._wait()
            for buffer in self.written:
                for copy in buffer.copies_out:
                    copy._wait()
            compute.evictor.keep_headroom(self.inputs)
            try:
                return self._restore_and_issue()
            except MemoryError:
                pass  # leave the handler first, as the error's frames hold device memory
            compute.evictor.retry(self._restore_and_issue, self._need())
        except Exception as error:
            self._fail(error.with_traceback(None))  # its frames hold device memory
        finally:
            self.inputs = self.written = ()

    def _need(self) -> MemoryNeed:
        assert self.kernel is not None
        return MemoryNeed(self.kernel.__name__, self.inputs, [x.nbytes for x in self.outputs])

    def _restore_and_issue(self) -> None:
        """Send the inputs that have been evicted back to the device, and issue the kernel."""
        context = self.compute.context
        if context.faults:
            raise context.failure()
        for buffer in self.inputs:
            if buffer.block is None:
                assert buffer.spill is not None
                self.compute.uploader.upload(buffer.spill, buffer, context.event(), context.event())
        self._issue()

    def _issue(self) -> None:
        compute, kernel, failure = self.compute, self.kernel, None
        assert kernel is not None
        stream, evictor = compute.stream, compute.evictor
        evictor.clock = now = evictor.clock + 1
        blocks = []
        try:
            for buffer in self.inputs:
                if buffer.unawaited:
                    stream.wait(buffer.last_write)
                    buffer.unawaited = False
                buffer.last_use = now
                blocks.append(buffer.block)
            try:
                results = kernel(compute.namespace, *blocks)
            except Exception as error:
                if compute.context.driver.lacks_memory(error):
                    raise
                # An event is recorded all the same. If a fault is the cause, that event shows it.
                failure, results = error.with_traceback(None), [None] * len(self.outputs)
            stream_event = stream.record()
        except (MemoryError, DeviceError):
            raise
        except Exception as error:
            raise compute.context.diagnose(error)  # noqa: B904 - it sets the cause
        self.kernel = None
        for buffer in self.written:
            buffer.last_write, buffer.spill, buffer.error = stream_event, None, failure
        bytes_issued = compute.bytes_issued
        for buffer, block in zip(self.outputs, results, strict=True):
            buffer.block, buffer.last_write, buffer.error = block, stream_event, failure
            evictor.track(buffer)
            blocks.append(block)
            compute.bytes_issued += buffer.nbytes
        compute.context.stats.launches += getattr(kernel, "launches", 1)
        compute.completions.watch(stream_event, self.event, blocks, failure, bytes_issued)

    def _fail(self, error: BaseException) -> None:
        self.kernel = None
        for buffer in (*self.written, *self.outputs):
            buffer.error = error
        self.event.settle(error)
