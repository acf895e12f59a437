"""Receiving some of a buffer's elements, and not the rest."""

from math import gcd
from typing import Any

import numpy as np

from runnext_devices.host_arrays import Array
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.compute import Compute, KernelLaunch
from runnext_devices.streams.driver import DeviceArray
from runnext_devices.streams.staging import Downloader
from runnext_devices.sync.event import Event


class Gather:
    """Fills `destination` from the elements that have its shape and strides, from `offset` on.

    They move as aligned unsigned integers, so any dtype will do.
    """

    __name__ = "receive"

    def __init__(self, destination: Array, offset: int) -> None:
        size = destination.itemsize
        # Each axis then runs forwards, from the slowest to the fastest, and none repeats.
        axes = [x for x in zip(destination.strides, destination.shape, strict=True) if all(x)]
        part = destination[(*map(_forwards, destination.strides, destination.shape), ...)]
        part = part.transpose(sorted(range(part.ndim), key=lambda axis: -part.strides[axis]))
        self._offset = offset + sum(stride * (length - 1) for stride, length in axes if stride < 0)
        word = gcd(8, size, self._offset, *part.strides)
        self._target: Array = part[..., None].view(np.dtype(f"u{word}"))

    def run(
        self, source: StreamBuffer, event: Event, compute: Compute, downloader: Downloader
    ) -> None:
        """A job of the submission thread."""
        target, context = self._target, compute.context
        context.stats.receives += 1
        context.stats.bytes_received += target.nbytes
        if source.error is not None:
            event.settle(source.error)
        elif source.spill is not None:
            self._pick_from(source.spill)
            event.settle()
        elif target.flags.c_contiguous:
            downloader.download(source, target, event, self._offset)
        elif (packed := self._pack(source, compute)) is not None:
            downloader.download(packed, target, event)
        else:
            context.stats.bytes_received += source.nbytes - target.nbytes
            self._receive_whole(source, event, compute, downloader)

    def _pack(self, source: StreamBuffer, compute: Compute) -> StreamBuffer | None:
        """A dense copy on the device, if there is room for one."""
        if self._target.nbytes > compute.context.driver.free():
            return None
        launch = KernelLaunch(compute, self, [source], [self._target.nbytes], 0)
        launch.run()
        return launch.outputs[0] if launch.outputs[0].error is None else None

    def _receive_whole(
        self, source: StreamBuffer, event: Event, compute: Compute, downloader: Downloader
    ) -> None:
        try:
            if (whole := source.spill) is None:  # the attempt to pack may have evicted it
                whole, received = np.empty(source.nbytes, np.uint8), compute.context.event()
                downloader.download(source, whole, received)
                received.wait()
        except Exception as error:
            event.settle(error.with_traceback(None))  # its frames hold device memory
        else:
            self._pick_from(whole)
            event.settle()

    def _pick_from(self, whole: Array) -> None:
        target = self._target
        if target.size:
            target[...] = np.ndarray(
                target.shape, target.dtype, whole, self._offset, target.strides
            )

    def __call__(self, xp: Any, block: DeviceArray) -> list[DeviceArray]:
        target = self._target
        return [xp.view_of(block, target.shape, target.dtype, target.strides, self._offset).copy()]


def _forwards(stride: int, length: int) -> int | slice:
    if length == 1 or (length and not stride):
        return 0
    return slice(None, None, -1 if stride < 0 else 1)
