"""The copies of arrays that one call of a function has on its device: a write-back cache.

A *mirror* is a tensor that stands for a range of host memory. Mirrors are found by address and
never overlap, so all views and aliases of an array share one. A region's new array is a real one
from the start, and gets its elements when the cache is written back.

- Only the views that were written are copied back, since another thread may own the rest.
- A mirror refers to a new array weakly, so one that a loop has dropped is freed and never copied.
- The cache is flushed before a name loses a value that could have a finalizer, which is other code.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from runnext.memory.layout import Array, Layout, address
from runnext.memory.ndarrays import ByteRange
from runnext.regions.options import ParallelOptions
from runnext.regions.vocabulary import NUMBERS
from runnext.tensor import access
from runnext.tensor.runtime.transfers import send_ahead

_MAX_MIRRORS = 64  # as each region searches them, and a loop over rows adds one for each
_MAX_AHEAD = 32  # regions that the device may be behind, all of which Ctrl-C has to wait for


class Mirror:
    """A range of host memory, and a tensor with the bytes that it should have."""

    def __init__(self, memory: Array, keep: Callable[[], Array | None], tensor: Any) -> None:
        self.low = address(memory)
        self.high = self.low + memory.nbytes
        self.memory = keep  # gives None once the function has dropped a new array
        self.tensor = tensor
        self.written: dict[Layout, None] = {}  # the parts that the host lacks

    def overlaps(self, low: int, high: int) -> bool:
        return self.low < high and low < self.high

    def covers(self, low: int, high: int) -> bool:
        return self.low <= low and high <= self.high

    def is_in_the_way_of(self, low: int, high: int) -> bool:
        """Whether it should be evicted for that range, and not merged with it.

        Otherwise a window that slides over an array would end up with all of it on the device.
        """
        is_larger = self.high - self.low > 2 * (high - low)
        return is_larger and self.overlaps(low, high) and not self.covers(low, high)

    def will_write(self, layout: Layout) -> None:
        send_ahead(self.tensor)  # or else a write to a small part of it would be done on the host
        self.written[layout] = None


class DeviceCache:
    """Ctrl-C may end any method at any point, and `flush` will still write everything back."""

    Unbound = NameError

    def __init__(self, options: ParallelOptions) -> None:
        self.mirrors: list[Mirror] = []  # no two of which overlap
        self.may_defer = True
        self._options = options
        self._ahead = 0
        self._dispatcher: Any = None
        self._device: Any = None

    def write_back(self) -> None:
        """Bring the host up to date. The device keeps its copies."""
        # All are read first, so that a failure of the device leaves no array half written.
        parts = [
            (layout.view(memory), access.read_in_place(mirror.tensor._view(layout)))
            for mirror in self.mirrors
            if (memory := mirror.memory()) is not None
            for layout in mirror.written
        ]
        for target, value in parts:
            target[...] = value
        for mirror in self.mirrors:
            mirror.written.clear()

    def flush(self) -> None:
        """Write back and drop every mirror, as other code may use any array."""
        if self.mirrors:
            self._evict(self.mirrors)

    def close(self) -> None:
        """The last try to flush. If the device has failed, what it holds is lost."""
        try:
            self.flush()
        finally:
            self.mirrors = []

    def drop(self, value: Any) -> None:
        """A name is about to lose this value."""
        if _may_have_finalizer(value):
            self.flush()

    def check_range(self, callee: Any) -> None:
        """A loop's `range` may have become something else, whose code runs at every turn."""
        if callee is not range:
            self.flush()
            self.may_defer = False

    def index(self, array: Array, key: Any) -> Any:
        """A view can be taken at any time, but an element has to be written back first."""
        if type(part := array[key]) is np.ndarray or not self.mirrors:
            return part
        if any(x.written and x.overlaps(*byte_bounds(array)) for x in self.mirrors):
            self.write_back()
        return array[key]

    def begin_region(self) -> Any:
        """Returns the dispatcher. New arrays may lie where dropped ones did, so those go first."""
        self.mirrors = [x for x in self.mirrors if x.memory() is not None]
        if len(self.mirrors) > _MAX_MIRRORS:
            self.flush()
        self._ahead = (self._ahead + 1) % _MAX_AHEAD
        if not self._ahead:
            for future in [y for x in self.mirrors for y in access.unfinished(x.tensor)]:
                future.result()
        if not self.mirrors:  # other code may have changed the default executor
            self._dispatcher = self._options.executor._dispatcher
            self._device = self._dispatcher.devices.find(self._options.device or "")
        return self._dispatcher

    def find(self, low: int, high: int) -> Mirror | None:
        return next((x for x in self.mirrors if x.covers(low, high)), None)

    def admit(self, parts: Sequence[tuple[Array, int, int]]) -> None:
        """Give each of these ranges of an array's memory a mirror, if it has none."""
        lacking = [(low, high) for _, low, high in parts if not self.find(low, high)]
        if lacking:
            self._evict([x for x in self.mirrors if any(x.is_in_the_way_of(*y) for y in lacking)])
            for array, low, high in parts:
                if not self.find(low, high):
                    self._add(owner_of(array), low, high)

    def adopt(self, results: Iterable[tuple[Array, Any]]) -> None:
        """New arrays, each with the tensor that has its elements."""
        for array, tensor in results:
            if not array.ndim:  # it may be about to become a scalar
                array[...] = access.read_in_place(tensor)
            elif array.size:
                mirror = Mirror(array, weakref.ref(array), tensor)
                mirror.written[Layout.of(array)] = None
                self.mirrors.append(mirror)

    def tensor_of(self, memory: Array) -> Any:
        return self._dispatcher.own(memory, self._device)

    def _add(self, owner: Array, low: int, high: int) -> None:
        first, last = byte_bounds(owner)
        # A later region may well want its edges.
        if last - first < min(2 * (high - low), self._device._capacity() / 2):
            low, high = min(low, first), max(high, last)
        joined = [x for x in self.mirrors if x.overlaps(low, high)]
        low, high = min([low, *[x.low for x in joined]]), max([high, *[x.high for x in joined]])
        memory = np.asarray(ByteRange([owner, *[x.memory() for x in joined]], low, high, True))
        self._evict(joined)
        self.mirrors.append(Mirror(memory, lambda: memory, self.tensor_of(memory)))

    def _evict(self, mirrors: list[Mirror]) -> None:
        if any(x.written for x in mirrors):
            self.write_back()
        for mirror in mirrors:  # even work whose result was dropped holds the memory, and reads it
            access.wait_for_readers(mirror.tensor._storage.history)
        self.mirrors = [x for x in self.mirrors if x not in mirrors]


def owner_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _may_have_finalizer(value: Any) -> bool:
    """Errs on the side of yes."""
    if type(value) is tuple:  # which may be nested to any depth
        return any(type(x) is tuple or _may_have_finalizer(x) for x in value)
    if type(value) is not np.ndarray:
        return value is not None and type(value) not in NUMBERS
    references = weakref.getweakrefs(value)
    is_watched = any(type(x) is not weakref.ref or x.__callback__ is not None for x in references)
    return is_watched or value.dtype.hasobject or _may_have_finalizer(value.base)
