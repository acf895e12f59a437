"""Counts the results that are alive, whoever holds them."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from runnext.core.lowlevel import Future
from runnext.memory.sizeof import TINY_TYPES, weigh
from runnext_devices.sync.platform import Platform

_LEAST_BYTES = 256  # a future takes more than this itself


@dataclass(slots=True)
class _Entry:
    reference: "weakref.KeyedRef[int, Any]"
    size: int
    readers: int = 0


class Meter:
    """A sizeable array counts while it lives, and the rest of a result while its future does."""

    def __init__(self, limit: int, platform: Platform) -> None:
        self.limit = limit
        # Appending runs no Python, so it is safe wherever an object dies.
        self._dead: deque[weakref.KeyedRef[int, Any]] = deque()
        self._lock = platform.reentrant_lock()
        # Guarded by `_lock`:
        self._bytes = 0
        self._counted: dict[int, _Entry] = {}  # by id

    def live_bytes(self) -> int:
        if self._dead:
            with self._lock:
                self._forget_the_dead()
        return self._bytes

    def has_room(self, others: int = 0) -> bool:
        return self.live_bytes() + others < self.limit

    def note_reader(self, holder: object) -> None:
        """Count a task that has `holder` as an argument. A lost update only delays a decision."""
        if (entry := self._counted.get(id(holder))) is not None:
            entry.readers += 1

    def readers_of(self, holder: object) -> int:
        """0 if it is not counted."""
        entry = self._counted.get(id(holder))
        return entry.readers if entry is not None and entry.reference() is holder else 0

    def _on_done(self, future: Future[Any]) -> None:
        if future._exception is None and type(future._result) not in TINY_TYPES:
            self.live_bytes()  # a dead array's id may be in use again
            arrays, rest = weigh(future._result, self._counted)
            with self._lock:
                self._add([*arrays, (future, rest)] if rest >= _LEAST_BYTES else arrays)

    def _add(self, holders: list[Any]) -> None:
        self._forget_the_dead()
        for holder, size in holders:
            if id(holder) not in self._counted:
                reference = weakref.KeyedRef(holder, self._dead.append, id(holder))
                self._counted[id(holder)] = _Entry(reference, size)
                self._bytes += size

    def _forget_the_dead(self) -> None:
        while self._dead:
            self._bytes -= self._counted.pop(self._dead.popleft().key).size
