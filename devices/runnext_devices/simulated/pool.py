"""Device memory, pooled as CuPy's is: a freed block goes straight back to its stream's list."""

import gc
from collections import defaultdict, deque

import numpy as np

from runnext_devices.host_arrays import Array
from runnext_devices.platform import Platform

_GRAIN = 512
_JUNK = 0xA5


class Block:
    def __init__(self, pool: "Pool", stream: object, memory: Array) -> None:
        self.memory = memory
        self._stream = stream
        self._returned = pool.returned

    def __del__(self) -> None:
        if hasattr(self, "_returned"):  # Ctrl-C may have cut `__init__` short
            self._returned.append((self._stream, self.memory))


class Pool:
    def __init__(self, platform: Platform, capacity: int) -> None:
        self.capacity = capacity
        self.returned: deque[tuple[object, Array]] = deque()  # a finalizer takes no lock
        self._has_gil = platform.has_gil
        self._lock = platform.reentrant_lock()
        # Guarded by the lock:
        self._free: defaultdict[tuple[object, int], list[Array]] = defaultdict(list)
        self._cached = 0
        self._used = 0

    def used(self) -> int:
        with self._lock:
            while self.returned:
                stream, memory = self.returned.popleft()
                self._free[stream, len(memory)].append(memory)
                self._cached += len(memory)
                self._used -= len(memory)
            return self._used

    def allocate(self, nbytes: int, stream: object) -> Block:
        size = -(-nbytes // _GRAIN) * _GRAIN
        if not self._has_gil and self.used() + size > self.capacity:
            # As CuPy does. Without the GIL it frees what a sleeping thread made and others dropped.
            gc.collect()
        with self._lock:
            if (used := self.used()) + size > self.capacity:
                raise MemoryError(f"out of memory allocating {size:,} bytes, with {used:,} in use")
            if free := self._free.get((stream, size)):
                memory = free.pop()
                self._cached -= size
            else:
                if used + self._cached + size > self.capacity:
                    self._free.clear()
                    self._cached = 0
                memory = np.full(size, _JUNK, np.uint8)
            self._used += size
        return Block(self, stream, memory)
