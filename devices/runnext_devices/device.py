"""What the scheduler needs from anything that can hold data and run kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from runnext_devices.event import Event

# A device's handle on a block of its memory. Only that device looks inside.
Buffer: TypeAlias = Any

# Called as `kernel(array_namespace, *arrays)`; returns the new arrays, and may write to its inputs.
Kernel: TypeAlias = Callable[..., Sequence[Any]]


class DeviceError(RuntimeError):
    """A device is missing or has failed."""


class Device(ABC):
    """A place to run kernels.

    Every method may be called from any thread, returns without waiting for the
    device, and settles its event on every path. Work on a buffer must happen in
    the order of the calls: a buffer is passed on before its event has settled.
    Work that follows failed work on one of its buffers fails with the same error.
    The caller keeps every argument alive and unchanged until the event settles.
    """

    name: str

    @abstractmethod
    def launch(
        self, kernel: Kernel, inputs: Sequence[Buffer], outputs: int
    ) -> tuple[Sequence[Buffer], Event]:
        """Start `kernel` on `inputs`, and return buffers for its `outputs` results."""

    @abstractmethod
    def send(self, source: memoryview) -> tuple[Buffer, Event]:
        """Start copying host bytes into a new buffer."""

    @abstractmethod
    def receive(self, source: Buffer, destination: memoryview) -> Event:
        """Start copying a buffer's bytes, in the order of their addresses, to the host."""

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
