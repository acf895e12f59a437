"""What the scheduler needs from anything that can hold data and run kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, TypeAlias

from runnext_devices.sync.event import Event

# A device's handle on a block of its memory. Only that device looks inside.
Buffer: TypeAlias = Any

# Called as `kernel(array_namespace, *arrays)`, and returns the new arrays. Has a `__name__`.
Kernel: TypeAlias = Callable[..., Sequence[Any]]


class DeviceError(RuntimeError):
    """A device is missing, has failed, or has no room for some work.

    A missing device raises it at the call that names the device. An error in work that was queued
    is raised where the result is read. After a fault, a GPU is out of use for the rest of the
    process, and the error's `__cause__` is the fault. If the device only ran out of memory, the
    error is also a `MemoryError`, and the device stays in use. It is a subclass of `RuntimeError`.
    """


class Request(NamedTuple):
    """An op, as far as it matters to whether a device can run it."""

    name: str  # NumPy's name for it; empty for another library's ufunc
    inputs: tuple[Any, ...]  # dtypes, and Python numbers as themselves
    outputs: tuple[Any, ...]  # dtypes
    keywords: Mapping[str, Any]


class Rates(NamedTuple):
    """A device's speed, for placement. Times are in seconds."""

    launch: float  # what any op costs the host
    round_trip: float  # until the host hears that an empty op is done
    per_byte: float  # to or from the host
    slowdown: Mapping[str, float]  # its time over the op table's, by the op's profile


@dataclass
class DeviceStats:
    launches: int = 0
    sends: int = 0
    bytes_sent: int = 0
    receives: int = 0
    bytes_received: int = 0
    evictions: int = 0


class Device(ABC):
    """A place that holds data and runs kernels: the CPU, a GPU, a simulated GPU or a cluster.

    `Tensor.device` is one. Wherever runnext takes a device, it also takes its `name`, such as
    `"cpu"` or `"cuda:0"`.

    To add a kind of device, subclass this, set `name`, implement `launch`, `send` and `receive`,
    and pass an instance in `Executor(devices=[...])`. A *buffer* is any object with which the
    device stands for a block of its memory; runnext only passes it back. The three methods follow
    these rules:

    - Any thread may call them, and they return without waiting for the device.
    - They keep their arguments alive for as long as they need them.
    - They settle the events that they return on every path, with the error if the work fails.
    - Work on a buffer happens in the order of the calls, because a buffer is passed on before its
      event has settled.
    - Work on a buffer whose last write failed fails with the same error.
    """

    name: str

    _is_retired = False  # only ever raised, by a fault
    _rates: Rates | None = None  # measured by the first placement that needs them
    _runs_numpy = False  # NumPy itself, and so also the ops that a GPU would get wrong

    @abstractmethod
    def launch(
        self, kernel: Kernel, inputs: Sequence[Buffer], sizes: Sequence[int], writes: int
    ) -> tuple[Sequence[Buffer], Event]:
        """Start a kernel. Returns a new buffer for each of its results, and an event for its end.

        The device calls `kernel(xp, *arrays)`, where `xp` is its array namespace, such as `numpy`,
        and `arrays` are the contents of `inputs`. The kernel writes to the last `writes` of those,
        and returns its results as dense arrays. `sizes` has the number of bytes in each result.
        """

    @abstractmethod
    def send(self, source: memoryview) -> tuple[Buffer, Event, Event]:
        """Start copying the elements of `source`, in C order, into a new buffer.

        Returns the buffer and two events. The first settles when the data has arrived, and the
        second when `source` may be changed again.
        """

    @abstractmethod
    def receive(self, source: Buffer, destination: memoryview) -> Event:
        """Start copying a buffer's bytes, in the order of their addresses, into `destination`.

        Returns an event that settles when they are there.
        """

    def _unwrapped(self) -> "Device":
        """The device itself. `Tensor.device` gives a wrapper that also knows its executor."""
        return self

    def _require_in_use(self) -> None:  # noqa: B027
        """Raise the reason, if it is retired."""

    def _supports(self, request: Request) -> bool:
        """Whether it gives NumPy's result for this op. If not, the op runs on the CPU."""
        return True

    def _capacity(self) -> float:
        """The bytes of memory that it has for buffers."""
        return inf

    def _has_room(self, nbytes: int) -> bool:
        """Whether that many bytes could be made free now."""
        return True

    def _stats(self) -> DeviceStats | None:
        return None

    def _own_place(self) -> Any:
        """For a device with its own way to run users' functions: the scheduler's `DeviceTarget`."""
        return None

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
