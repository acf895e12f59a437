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
    """A device is missing or has failed."""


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
    """A place to run kernels.

    Every method may be called from any thread, returns without waiting for the
    device, keeps its arguments alive while it needs them, and settles its events
    on every path. Work on a buffer must happen in the order of the calls: a buffer
    is passed on before its event has settled. Work on a buffer whose last write
    failed fails with the same error.
    """

    name: str

    _is_retired = False  # only ever raised, by a fault
    _rates: Rates | None = None  # measured by the first placement that needs them
    _runs_numpy = False  # NumPy itself, and so also the ops that a GPU would get wrong

    @abstractmethod
    def launch(
        self, kernel: Kernel, inputs: Sequence[Buffer], sizes: Sequence[int], writes: int
    ) -> tuple[Sequence[Buffer], Event]:
        """Start `kernel`, which writes to the last `writes` inputs and returns `sizes` bytes."""

    @abstractmethod
    def send(self, source: memoryview) -> tuple[Buffer, Event, Event]:
        """Start copying `source`, in C order, into a new buffer.

        The first event settles when it has arrived, the second when `source` may change.
        """

    @abstractmethod
    def receive(self, source: Buffer, destination: memoryview) -> Event:
        """Start copying a buffer's bytes, in the order of their addresses, to the host."""

    def _require_in_use(self) -> None:  # noqa: B027
        """Raise the reason, if it is retired."""

    def _supports(self, request: Request) -> bool:
        return True

    def _capacity(self) -> float:
        return inf

    def _has_room(self, nbytes: int) -> bool:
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
