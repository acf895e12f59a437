"""A user's own function on the compute stream.

It runs on the user's thread and not on the feeder, since it may take long or wait.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runnext_devices.event import Event
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.device import StreamDevice
from runnext_devices.streams.driver import DeviceArray
from runnext_devices.streams.residency import DeviceMemoryError
from runnext_devices.waiting import this_thread


class Visit:
    """Wait for `ready`, use `blocks` inside `running`, and whatever happens call `leave`."""

    def __init__(self, device: StreamDevice, name: str, buffers: Sequence[StreamBuffer]) -> None:
        self._parts = parts = device._parts
        self.blocks: Sequence[DeviceArray] = ()
        self.ready = ready = parts.card.event()

        # As a kernel, it comes when the buffers are resident and the stream has waited for them.
        def arrive(xp: Any, *blocks: DeviceArray) -> tuple[()]:
            # A function cannot be run again if a library finds no memory.
            parts.residency.keep_headroom(buffers, always=True)
            self.blocks = blocks
            parts.residency.visitors.add(self)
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
            parts.residency.dismiss(self)  # or the feeder could wait for us, and we for it
            on_block()

        before, this_thread.on_block = this_thread.on_block, step_out
        try:
            with parts.compute.stream, parts.card.driver.user_code(parts.residency.patiently):
                yield
        except RuntimeError as error:
            if isinstance(error, MemoryError) or not parts.card.driver.lacks_memory(error):
                raise
            raise DeviceMemoryError(f"{parts.card.name} has no room left: {error}") from error
        finally:
            this_thread.on_block = before

    def leave(self) -> Event:
        """Keeps the blocks until the event, when the function's kernels are done."""
        card, compute = self._parts.card, self._parts.compute
        event = card.event()
        try:
            with card.using(compute.stream):
                marker = compute.stream.record()
            compute.lane.watch(marker, event, self.blocks, None, compute.tally)
        except Exception as error:
            event.settle(error)
        self.blocks = ()
        self._parts.residency.dismiss(self)
        return event
