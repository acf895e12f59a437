"""A user's own function on the compute stream.

It runs on its task's thread and not on the submission thread, since it may take long or wait.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runnext_devices.host_arrays import Array
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.device import StreamDevice
from runnext_devices.streams.driver import DeviceArray
from runnext_devices.streams.eviction import DeviceMemoryError
from runnext_devices.sync.event import Event
from runnext_devices.sync.waiting import this_thread


class FunctionScope:
    """Wait for `ready`, use `blocks` inside `running`, and whatever happens call `leave`."""

    def __init__(self, device: StreamDevice, name: str, buffers: Sequence[StreamBuffer]) -> None:
        self._parts = parts = device._parts
        self.blocks: Sequence[DeviceArray] = ()
        self.ready = ready = parts.context.event()

        # As a kernel, it comes when the buffers are resident and the stream has waited for them.
        def arrive(xp: Any, *blocks: DeviceArray) -> tuple[()]:
            # A function cannot be run again if a library finds no memory.
            parts.evictor.keep_headroom(buffers, always=True)
            self.blocks = blocks
            parts.evictor.functions.add(self)
            ready.settle()
            return ()

        arrive.__name__ = name
        _, launched = device.launch(arrive, buffers, (), 0)
        launched._subscribe(lambda: ready._follow(launched))

    @contextmanager
    def running(self, on_block: Callable[[], None]) -> Iterator[None]:
        """`on_block` is called if the function waits for anything of runnext's."""
        parts = self._parts

        def step_out() -> None:
            parts.evictor.dismiss(self)  # or it could wait for us, and we for it
            on_block()

        before, this_thread.on_block = this_thread.on_block, step_out
        try:
            with parts.compute.stream, parts.context.driver.user_code(parts.evictor.retry_on_oom):
                yield
        except RuntimeError as error:
            if isinstance(error, MemoryError) or not parts.context.driver.lacks_memory(error):
                raise
            raise DeviceMemoryError(f"{parts.context.name} has no room left: {error}") from error
        finally:
            this_thread.on_block = before

    def fetch(self, array: DeviceArray) -> Array:
        """Inside `running`: the bytes of a small dense array, valid after the event of `leave`."""
        pinned = self._parts.context.driver.pinned(array.nbytes)
        self.blocks = (*self.blocks, array, pinned)
        self._parts.compute.stream.copy_out(array, 0, pinned)
        return pinned

    def leave(self) -> Event:
        """Keeps the blocks until the event, when the function's kernels are done."""
        context, compute = self._parts.context, self._parts.compute
        event = context.event()
        try:
            with context.using(compute.stream):
                stream_event = compute.stream.record()
            compute.completions.watch(stream_event, event, self.blocks, None, compute.bytes_issued)
        except Exception as error:
            event.settle(error)
        self.blocks = ()
        self._parts.evictor.dismiss(self)
        return event
