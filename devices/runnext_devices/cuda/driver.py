"""The `Driver` interface in CuPy's calls."""

import importlib
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from runnext_devices.cuda.current import CardScope
from runnext_devices.cuda.errors import is_failed_allocation, is_failed_start
from runnext_devices.host_arrays import Array
from runnext_devices.streams.driver import DeviceArray, OomRetry

T = TypeVar("T")

# Left free outside the pool, for library handles and loaded modules.
_HEADROOM = 256 << 20
_HEADROOM_SHARE = 16  # but no more than this part of a small card

_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2


class CudaDriver:
    has_thread_state = True

    def __init__(self, cupy: Any, index: int, opened: Container[int] = ()) -> None:
        self.cupy = cupy
        self.index = index
        self.card = CardScope(cupy, index, opened)
        self.namespace = _Namespace(cupy)
        self.displaced = _Displaced()
        self._total: int = cupy.cuda.runtime.getDeviceProperties(index)["totalGlobalMem"]
        self._headroom: int = min(_HEADROOM, self._total // _HEADROOM_SHARE)
        self._pool = cupy.get_default_memory_pool()  # its methods act on the current card
        self._pool_size: int = 0  # the submission thread's

    def stream(self) -> "_Stream":
        # A blocking stream would take turns with everything on the user's default stream.
        return _Stream(self, self.call(partial(self.cupy.cuda.Stream, non_blocking=True)), deque())

    def current_stream(self) -> "_Stream":
        return _Stream(self, self.cupy.cuda.get_current_stream(self.index), deque(maxlen=0))

    def consumer_stream(self, handle: int | None) -> "_Stream":
        """For the `stream` that DLPack's consumer names."""
        current = self.current_stream()
        if handle == current._stream.ptr != _PER_THREAD_STREAM:
            return current
        if handle in (None, 0, _LEGACY_STREAM):
            return _Stream(self, self.cupy.cuda.Stream.null, deque(maxlen=0))
        return _AnyStream(self, current._stream, deque(maxlen=0))

    def bind_thread(self) -> None:
        self.card.use()  # or its first call would open card 0

    def call(self, fn: Callable[[], T]) -> T:
        return self.card.call(fn)

    def pinned(self, nbytes: int) -> Array:
        try:
            memory = self.cupy.cuda.alloc_pinned_memory(nbytes)
        except self.cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(f"cannot pin {nbytes:,} bytes of host memory: {error}") from None
        return np.frombuffer(memory, np.uint8, nbytes)

    def capacity(self) -> int:
        try:
            limit: int = self.call(self._pool.get_limit)
        except RuntimeError:  # a fault, which the next use of the card reports
            limit = 0
        usable = self._total - self._headroom
        return min(limit, usable) or usable

    def reaches(self, other: object) -> bool:
        can_access = self.cupy.cuda.runtime.deviceCanAccessPeer
        try:
            return isinstance(other, CudaDriver) and bool(can_access(self.index, other.index))
        except RuntimeError:
            return False

    def free(self) -> int:
        def measure() -> int:
            on_card: int = self._free_outside() + self._pool.free_bytes() - self._headroom
            return max(0, min(on_card, self.capacity() - int(self._pool.used_bytes())))

        try:
            return self.call(measure)
        except RuntimeError:  # a fault, likewise
            return 0

    def trim(self) -> None:
        self.cupy.fft.config.get_plan_cache().clear()  # each of this thread's plans holds memory
        self._pool.free_all_blocks()
        self._pool_size = self._pool.total_bytes()

    def has_grown(self) -> bool:
        before, self._pool_size = self._pool_size, int(self._pool.total_bytes())
        return self._pool_size > before

    def missing_headroom(self) -> int:
        return max(0, self._headroom - self._free_outside())

    def lacks_memory(self, error: Exception) -> bool:
        if isinstance(error, MemoryError) or is_failed_allocation(error):
            return True
        try:
            return is_failed_start(error) and self._free_outside() < 2 * self._headroom
        except RuntimeError:
            return False

    def has_faulted(self) -> bool:
        try:
            self._free_outside()  # a fault is sticky, so any call shows it
        except RuntimeError:
            return True
        return False

    def _free_outside(self) -> int:
        return int(self.call(self.cupy.cuda.runtime.memGetInfo)[0])

    def tie(self, array: DeviceArray, owner: object) -> DeviceArray:
        cuda, whole = self.cupy.cuda, array.data.mem
        memory = cuda.UnownedMemory(whole.ptr, whole.size, owner, self.index)
        start = cuda.MemoryPointer(memory, array.data.ptr - whole.ptr)
        return self.cupy.ndarray(array.shape, array.dtype, start, array.strides)

    @contextmanager
    def user_code(self, retry_on_oom: OomRetry) -> Iterator[None]:
        allocator = self.cupy.cuda.get_allocator()

        def allocate(size: int) -> Any:
            try:
                return allocator(size)
            except RuntimeError as error:  # with the pool off
                if is_failed_allocation(error):
                    raise MemoryError(str(error)) from None
                raise

        with (
            self.cupy.cuda.using_allocator(
                lambda size: retry_on_oom(partial(allocate, size), size)
            ),
            # Left alone, a solver answers a singular matrix with rubbish.
            importlib.import_module("cupyx").errstate(linalg="raise"),
        ):
            yield


class _Namespace:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(self._cupy, name)
        return value

    def view_of(
        self, block: DeviceArray, shape: Any, dtype: Any, strides: Any, offset: int
    ) -> DeviceArray:
        if 0 in shape:
            return self.empty(shape, dtype)
        if not offset and (block.shape, block.strides, block.dtype) == (shape, strides, dtype):
            return block
        return self.ndarray(shape, dtype, block.data + offset, strides)


class _Displaced(threading.local):
    def __init__(self) -> None:
        self.streams: list[Any] = []


class _Stream:
    def __init__(self, driver: CudaDriver, stream: Any, spare_events: deque[Any]) -> None:
        self._driver = driver
        self._cuda = driver.cupy.cuda
        self._stream = stream
        # Making and destroying an event each give up the GIL, so ours are used again.
        self._spare_events = spare_events

    def __enter__(self) -> None:
        driver = self._driver
        driver.card.__enter__()  # first: a stream refuses to be current under another card
        try:
            displaced = self._cuda.get_current_stream(driver.index)
            self._stream.__enter__()
        except BaseException:
            driver.card.__exit__()
            raise
        driver.displaced.streams.append(displaced)

    def __exit__(self, *exc_info: object) -> None:
        driver = self._driver
        try:
            self._stream.__exit__()
            # CuPy goes back to the last stream entered by `with`, and forgets one set by `use`.
            displaced = driver.displaced.streams.pop()
            if self._cuda.get_current_stream(driver.index) is not displaced:
                displaced.use()
        finally:
            driver.card.__exit__()

    def record(self) -> "_StreamEvent":
        try:
            event = self._spare_events.pop()
        except IndexError:
            try:
                event = self._cuda.Event(block=True, disable_timing=True)  # or waiting would spin
            except RuntimeError:
                # The work is queued already, so it must not fail or be tried again for this.
                self._stream.synchronize()
                return _StreamEvent([], self._spare_events, self._cuda.runtime)
        self._stream.record(event)
        return _StreamEvent([event], self._spare_events, self._cuda.runtime)

    def wait(self, stream_event: "_StreamEvent") -> None:
        for event in [*stream_event.unreached]:
            self._stream.wait_event(event)

    def copy_in(self, block: DeviceArray, offset: int, pinned: Array) -> None:
        (block.data + offset).copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self._stream)

    def copy_out(self, block: DeviceArray, offset: int, pinned: Array) -> None:
        (block.data + offset).copy_to_host_async(pinned.ctypes.data, pinned.nbytes, self._stream)

    def copy_across(self, block: DeviceArray, source: DeviceArray, nbytes: int) -> None:
        block.data.copy_from_device_async(source.data, nbytes, self._stream)  # enables peer access


class _AnyStream(_Stream):
    """Stands for a stream that is known only by its handle.

    Its owner may destroy it at any time, and to use the handle after that could crash the process.
    So the whole card is waited for.
    """

    def record(self) -> "_StreamEvent":
        return _CardIdle([], self._spare_events, self._cuda.runtime)


class _StreamEvent:
    """A waiter that races with its event's reuse waits for a later point of the same stream."""

    __slots__ = ("_runtime", "_spare_events", "unreached")

    def __init__(self, unreached: list[Any], spare_events: deque[Any], runtime: Any) -> None:
        self.unreached = unreached  # whoever pops the event recycles it
        self._spare_events = spare_events
        self._runtime = runtime

    def synchronize(self) -> None:
        for event in [*self.unreached]:
            # The query keeps the GIL, so a run of finished work is settled in one go.
            if self._runtime.eventQuery(event.ptr) != 0:
                event.synchronize()
        try:
            self._spare_events.append(self.unreached.pop())
        except IndexError:
            pass


class _CardIdle(_StreamEvent):
    __slots__ = ()

    def synchronize(self) -> None:
        self._runtime.deviceSynchronize()
