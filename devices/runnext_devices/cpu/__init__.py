"""The host as a device: buffers are NumPy arrays, and work is done when the call returns."""

from collections.abc import Sequence

import numpy as np

from runnext_devices.device import Buffer, Device, Kernel
from runnext_devices.sync.event import Event

_DONE = Event()
_DONE.settle()


class CpuDevice(Device):
    name = "cpu"

    def launch(
        self, kernel: Kernel, inputs: Sequence[Buffer], sizes: Sequence[int], writes: int
    ) -> tuple[Sequence[Buffer], Event]:
        return kernel(np, *inputs), _DONE

    def send(self, source: memoryview) -> tuple[Buffer, Event, Event]:
        return np.array(source, order="C"), _DONE, _DONE

    def receive(self, source: Buffer, destination: memoryview) -> Event:
        target = np.asarray(destination)
        target[...] = source.ravel("K").view(target.dtype).reshape(target.shape)
        return _DONE


# One for the process, because host memory is shared by all executors.
HOST: Device = CpuDevice()
