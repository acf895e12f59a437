"""Device memory, pooled as CuPy's is.

A *segment* is taken from the device for one stream. A freed block goes straight back to that
stream, whose next request splits the smallest gap that is large enough. Only a segment with
no live block can be given back, so one small block may hold a large one.
"""

import gc
from bisect import bisect_left, insort
from collections import defaultdict, deque
from itertools import count

import numpy as np

from runnext_devices.host_arrays import Array
from runnext_devices.sync.platform import Platform

_GRAIN = 512
_JUNK = 0xA5


class _Segment:
    def __init__(self, number: int, stream: object, size: int) -> None:
        self.number = number
        self.stream = stream
        self.memory = np.full(size, _JUNK, np.uint8)
        self.gaps: list[tuple[int, int]] = []  # each one's start and end, in order


class PoolBlock:
    def __init__(self, pool: "MemoryPool", segment: _Segment, start: int, end: int) -> None:
        self.memory: Array = segment.memory[start:end]
        self._place = segment, start, end
        self._returned = pool.returned

    def __del__(self) -> None:
        if hasattr(self, "_returned"):  # Ctrl-C may have cut `__init__` short
            self._returned.append(self._place)


class MemoryPool:
    def __init__(self, platform: Platform, capacity: int) -> None:
        self.capacity = capacity
        self.returned: deque[tuple[_Segment, int, int]] = deque()  # a finalizer takes no lock
        self._has_gil = platform.has_gil
        self._lock = platform.reentrant_lock()
        # Guarded by the lock:
        self._numbers = count()
        self._segments: dict[int, _Segment] = {}
        # Each stream's gaps as (size, segment's number, start), in order. A gap is listed last
        # and unlisted first, so Ctrl-C can lose one but never hand it out twice.
        self._by_size: defaultdict[object, list[tuple[int, int, int]]] = defaultdict(list)
        self._used = 0
        self.total = 0  # in segments, used or not; anyone reads

    def used(self) -> int:
        with self._lock:
            self._take_back()
            return self._used

    def allocate(self, nbytes: int, stream: object) -> PoolBlock:
        size = -(-nbytes // _GRAIN) * _GRAIN
        if not size:
            return PoolBlock(self, _Segment(-1, stream, 0), 0, 0)
        block = self._try_to_allocate(size, stream)
        if block is None and not self._has_gil:
            # As CuPy does. Without the GIL it frees what a sleeping thread made and others dropped.
            gc.collect()
            block = self._try_to_allocate(size, stream)
        if block is None:
            raise MemoryError(f"out of memory allocating {size:,} bytes, with {self.total:,} held")
        return block

    def free_all_blocks(self) -> None:
        with self._lock:
            self._take_back()
            self._release_segments()

    def _try_to_allocate(self, size: int, stream: object) -> PoolBlock | None:
        with self._lock:
            self._take_back()
            by_size = self._by_size[stream]
            if (best := bisect_left(by_size, (size,))) < len(by_size):
                length, number, start = by_size.pop(best)
                segment = self._segments[number]
                segment.gaps.remove((start, start + length))
                self._add_gap(segment, start + size, start + length)
            else:
                if self.total + size > self.capacity:
                    self._release_segments()
                    if self.total + size > self.capacity:
                        return None
                segment, start = _Segment(next(self._numbers), stream, size), 0
                self._segments[segment.number] = segment
                self.total += size
            self._used += size
        return PoolBlock(self, segment, start, start + size)

    def _take_back(self) -> None:
        while self.returned:
            segment, start, end = self.returned.popleft()
            self._used -= end - start
            at = bisect_left(segment.gaps, (start,))
            for gap in segment.gaps[max(at - 1, 0) : at + 1]:
                if gap[1] == start or gap[0] == end:
                    self._remove_gap(segment, *gap)
                    start, end = min(start, gap[0]), max(end, gap[1])
            self._add_gap(segment, start, end)

    def _release_segments(self) -> None:
        for segment in [*self._segments.values()]:
            size = len(segment.memory)
            if segment.gaps == [(0, size)]:
                self._remove_gap(segment, 0, size)
                self.total -= size
                del self._segments[segment.number]

    def _add_gap(self, segment: _Segment, start: int, end: int) -> None:
        if start < end:
            insort(segment.gaps, (start, end))
            insort(self._by_size[segment.stream], (end - start, segment.number, start))

    def _remove_gap(self, segment: _Segment, start: int, end: int) -> None:
        by_size, entry = self._by_size[segment.stream], (end - start, segment.number, start)
        at = bisect_left(by_size, entry)
        if by_size[at : at + 1] == [entry]:
            del by_size[at]
        segment.gaps.remove((start, end))
