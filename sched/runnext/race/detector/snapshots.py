"""Finds what a step wrote, by comparing memory before and after it.

Making arrays read-only would not do: that breaks correct code, and some ufuncs ignore the flag.
"""

import weakref
from collections.abc import Callable
from mmap import mmap
from typing import NamedTuple

import numpy as np

from runnext.memory.layout import Array
from runnext.race.detector.accesses import Memory
from runnext.race.detector.regions import MemoryRegion, anchor_and_owner


class Change(NamedTuple):
    region: MemoryRegion
    old: Array  # the words that changed, in order
    new: Array


class Watch:
    """A region that an actor may write. It keeps no array alive, as that would change the run."""

    __slots__ = ("_before", "_read", "_words", "anchor", "memory", "region")

    def __init__(self, anchor: weakref.ref[Array], region: MemoryRegion, memory: Memory) -> None:
        self.anchor = anchor
        self.region = region
        self.memory = memory
        words = self._words = region.words()
        self._read: Callable[[], bytes] = (
            words.tobytes if words.flags.c_contiguous else lambda: words.copy().tobytes()
        )
        self._before: bytes | None = None

    @staticmethod
    def over(array: Array, region: MemoryRegion, memory: Memory) -> "Watch":
        watch = Watch(weakref.ref(anchor_and_owner(array)[0]), region, memory)
        watch.begin()
        return watch

    def begin(self) -> bool:
        """Returns False if the memory is gone."""
        anchor = self._hold()
        self._before = None if anchor is None else self._read()
        return anchor is not None

    def end(self) -> None:
        self._before = None

    def change(self) -> Change | None:
        """What has been written since the last look."""
        before = self._before
        if before is None:
            return None
        anchor = self._hold()
        now = self._before = None if anchor is None else self._read()
        if now is None or now == before:
            return None
        old, new = np.frombuffer(before, self._words.dtype), np.frombuffer(now, self._words.dtype)
        changed = old != new
        part = self.region.part(changed.reshape(self.region.shape))
        return Change(part, old[changed], new[changed])

    def values(self) -> Array | None:
        anchor = self._hold()
        return None if anchor is None else self._words[self._picked()]

    def put(self, values: Array) -> None:
        if (_anchor := self._hold()) is not None:
            self._words[self._picked()] = values

    def _picked(self) -> Array:
        return np.ones(self.region.shape, bool) if self.region.mask is None else self.region.mask

    def _hold(self) -> Array | None:
        """The array that keeps the memory valid, or None if the memory has gone.

        An array does not stop its memory map from being closed, nor the file from shrinking.
        """
        anchor = self.anchor()
        if anchor is None or anchor.base is None:
            return anchor
        owner = anchor_and_owner(anchor)[1]
        return None if isinstance(owner, mmap) and not _is_readable(owner) else anchor


def _is_readable(mapping: mmap) -> bool:
    try:
        return not mapping.closed and mapping.size() >= len(mapping)
    except (OSError, ValueError):  # it has no file
        return True
