"""The little that a stream device needs from the hardware.

No error says by itself that the device is dead: `has_faulted` does.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from runnext_devices.host_arrays import Array

T = TypeVar("T")

# An array of the driver's own kind, with NumPy's attributes.
DeviceArray: TypeAlias = Any

# Called as `retry_on_oom(attempt, nbytes)`: makes room for as long as that helps `attempt`.
OomRetry: TypeAlias = Callable[[Callable[[], Any], int], Any]


class StreamEvent(Protocol):
    def synchronize(self) -> None:
        """Sleep until the work before it is done. Raises if the device has faulted."""


class Stream(Protocol):
    """Inside `with`, this thread's kernels and allocations go to the stream."""

    def __enter__(self) -> object: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def record(self) -> StreamEvent: ...
    def wait(self, stream_event: Any) -> None: ...
    def copy_in(self, block: DeviceArray, offset: int, pinned: Array) -> None: ...
    def copy_out(self, block: DeviceArray, offset: int, pinned: Array) -> None: ...

    def copy_across(self, block: DeviceArray, source: DeviceArray, nbytes: int) -> None:
        """From a block of a device that this one `reaches`."""


class Driver(Protocol):
    # Whether its libraries keep handles for each thread. Destroying one waits for the device.
    has_thread_state: bool

    @property
    def namespace(self) -> Any:
        """NumPy's functions for device arrays, and `view_of(block, shape, dtype, strides, offset)`.

        A freed block is reused at once by the stream that allocated it, whoever still uses it.
        """

    def stream(self) -> Stream:
        """A new stream, ordered with no other."""

    def current_stream(self) -> Stream:
        """The one that the calling thread's own code uses."""

    def bind_thread(self) -> None:
        """Called first on each of the device's threads."""

    def call(self, fn: Callable[[], T], /) -> T:
        """Call `fn`, perhaps on another thread. A user's thread enters streams only inside this."""

    def pinned(self, nbytes: int) -> Array: ...
    def capacity(self) -> int: ...
    def reaches(self, other: "Driver") -> bool:
        """Whether it can copy from the other's device without the host."""

    def free(self) -> int:
        """The bytes that could be allocated now."""

    def trim(self) -> None:
        """Give the pool's unused blocks back to the device."""

    def has_grown(self) -> bool:
        """Whether the pool has taken memory since the submission thread last asked."""

    def missing_headroom(self) -> int:
        """How many more bytes should be free outside the pool, for the driver's libraries."""

    def lacks_memory(self, error: Exception) -> bool:
        """Whether it is a failed allocation, in the pool or outside."""

    def has_faulted(self) -> bool:
        """Ask the device whether it has failed for good."""

    def tie(self, array: DeviceArray, owner: object) -> DeviceArray:
        """The same memory, as an array that like all its views keeps `owner` alive."""

    def user_code(self, retry_on_oom: OomRetry) -> AbstractContextManager[object]:
        """Sets this thread up for a user's function."""


def holds(dtype: np.dtype[Any]) -> bool:
    """Whether device arrays come in this dtype."""
    return dtype.isnative and dtype.char in "?bBhHiIlLqQefdFD"


def allocate(driver: Driver, nbytes: int) -> DeviceArray:
    return driver.namespace.empty(nbytes, np.uint8)
