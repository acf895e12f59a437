"""The `Driver` interface over the timeline and the pool."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from runnext_devices.host_arrays import Array
from runnext_devices.simulated.array import SimulatedArray
from runnext_devices.simulated.pool import MemoryPool
from runnext_devices.simulated.timeline import MemoryUse, SimulatedFault, Stream, Timeline
from runnext_devices.streams.driver import OomRetry

T = TypeVar("T")


class _Allocation(threading.local):
    retry_on_oom: OomRetry | None = None


class SimulatedDriver:
    has_thread_state = False

    def __init__(self, name: str, timeline: Timeline, pool: MemoryPool) -> None:
        self.name = name
        self.timeline = timeline
        self.pool = pool
        self.namespace = _Namespace(self)
        self.device: Any = None  # set once, so that an array can say where it is
        self._allocation = _Allocation()

    def stream(self) -> Stream:
        return self.timeline.new_stream()

    def current_stream(self) -> Stream:
        return self.timeline.current_stream()

    def bind_thread(self) -> None:
        pass

    def call(self, fn: Callable[[], T]) -> T:
        return fn()

    def pinned(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def capacity(self) -> int:
        return self.pool.capacity

    def reaches(self, other: object) -> bool:
        return (
            isinstance(other, SimulatedDriver) and other.timeline.platform is self.timeline.platform
        )

    def free(self) -> int:
        return self.pool.capacity - self.pool.used()

    def trim(self) -> None:
        self.pool.free_all_blocks()

    def has_grown(self) -> bool:
        return False  # it has no libraries, so nothing needs to know

    def missing_headroom(self) -> int:
        return 0

    def lacks_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def has_faulted(self) -> bool:
        return self.timeline._fault is not None

    def tie(self, array: SimulatedArray, owner: object) -> SimulatedArray:
        return SimulatedArray(self, array._data, owner)

    @contextmanager
    def user_code(self, retry_on_oom: OomRetry) -> Iterator[None]:
        before, self._allocation.retry_on_oom = self._allocation.retry_on_oom, retry_on_oom
        try:
            yield
        finally:
            self._allocation.retry_on_oom = before

    def allocate(self, shape: tuple[int, ...], dtype: Any, strides: Any = None) -> SimulatedArray:
        self.timeline.check()
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        attempt = partial(self.pool.allocate, nbytes, self.current_stream())
        retry_on_oom = self._allocation.retry_on_oom
        block = attempt() if retry_on_oom is None else retry_on_oom(attempt, nbytes)
        return SimulatedArray(self, np.ndarray(shape, dtype, block.memory, 0, strides), block)

    def like(self, form: Array, order: Any) -> SimulatedArray:
        strides = np.empty_like(form, order=order).strides if form.size else None
        return self.allocate(form.shape, form.dtype, strides)


class _Namespace:
    """NumPy's own functions find their way to simulated arrays, so only these differ."""

    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> SimulatedArray:
        return self._driver.allocate((shape,) if isinstance(shape, int) else shape, dtype)

    def enqueue(
        self,
        name: str,
        kernel: Callable[..., object],
        read: Sequence[SimulatedArray],
        written: Sequence[SimulatedArray],
    ) -> None:
        """Queue one kernel, which is called with the NumPy arrays behind `read` and `written`."""
        touch = MemoryUse(repr(name), [x._data for x in read], [x._data for x in written])
        action = partial(kernel, *touch.reads, *touch.writes)
        self._driver.current_stream().run(action, touch=touch)

    def view_of(
        self, block: SimulatedArray, shape: Any, dtype: Any, strides: Any, offset: int
    ) -> SimulatedArray:
        if 0 in shape:
            return self.empty(shape, dtype)
        data = np.ndarray(shape, dtype, block._bytes(), offset, strides)
        if not data.flags.aligned:
            raise SimulatedFault("misaligned address")
        return SimulatedArray(self._driver, data, block._owner)
