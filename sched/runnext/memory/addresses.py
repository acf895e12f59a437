"""Finding the history of host memory by its address.

Storages that borrow overlapping memory have to share one history. Overlap is judged here by the
first and the last byte alone, which is quick, and at worst orders ops that need no order.
`footprint` has the exact test.
"""

import weakref
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from operator import attrgetter

from numpy.lib.array_utils import byte_bounds

from runnext.memory.files import shift_of
from runnext.memory.history import AccessHistory
from runnext.memory.layout import Array
from runnext.memory.storage import Export, Storage
from runnext_devices.sync.platform import SYSTEM


@dataclass(slots=True)
class _SharedRange:
    """The addresses of storages that overlap, and so share a history. Void once its exports die."""

    start: int
    end: int
    exports: weakref.WeakSet[Export] = field(default_factory=weakref.WeakSet)
    history: weakref.ref[AccessHistory] | None = None

    def live_history(self) -> AccessHistory | None:
        return self.history() if self.exports and self.history is not None else None


class AddressMap:
    def __init__(self) -> None:
        self._lock = SYSTEM.reentrant_lock()
        # Guarded by the lock:
        self._regions: list[_SharedRange] = []  # disjoint, in order
        self._sweep_at = 0
        self._exports: weakref.WeakSet[Export] = weakref.WeakSet()

    def histories_of(self, array: Array) -> list[AccessHistory]:
        """The histories of the storages that overlap `array`.

        The caller goes on to wait for them.
        """
        if not self._exports or not array.size:
            return []
        start, end = _bounds(array)
        with self._lock:
            found = [region.live_history() for region in self._regions[self._span(start, end)]]
        return [history for history in found if history is not None]

    histories_of_relaxed = histories_of  # tells race mode that a task will wait, not the caller

    def register(self, array: Array, storage: Storage, export: Export) -> None:
        """Give `storage`, which lies in `array`, one history with everything it overlaps."""
        if not array.size:
            return
        start, end = _bounds(array)
        with self._lock:
            self._merge(start, end, storage, export)

    def _merge(self, start: int, end: int, storage: Storage, export: Export) -> None:
        """The caller holds the lock.

        On Python 3.14, Ctrl-C in loops inside its `with` could leak it.
        """
        if len(self._regions) > self._sweep_at:
            self._regions = [region for region in self._regions if region.exports]
            self._sweep_at = 2 * len(self._regions) + 16
        span = self._span(start, end)
        overlapped = [region for region in self._regions[span] if region.exports]
        # The largest takes in the others, so that no export is moved often.
        merged = max(overlapped, key=lambda r: len(r.exports), default=_SharedRange(start, end))
        history = merged.live_history() or storage.history
        merged.history = weakref.ref(history)
        merged.start = min([start, *(region.start for region in overlapped)])
        merged.end = max([end, *(region.end for region in overlapped)])
        moved = [c for region in overlapped if region is not merged for c in region.exports]
        absorbed = {history}
        for each in (*moved, export):
            merged.exports.add(each)
            if (owner := each.storage()) is not None:
                if owner.history not in absorbed:
                    absorbed.add(owner.history)
                    history.absorb(owner.history)
                if owner.history is not history:
                    owner.join(history)
        self._regions[span] = [merged]
        self._exports.add(export)

    def _span(self, start: int, end: int) -> slice:
        return slice(
            bisect_right(self._regions, start, key=attrgetter("end")),
            bisect_left(self._regions, end, key=attrgetter("start")),
        )


def _bounds(array: Array) -> tuple[int, int]:
    (start, end), shift = byte_bounds(array), shift_of(array)
    return start + shift, end + shift
