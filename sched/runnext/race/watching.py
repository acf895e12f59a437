"""Seeing what a step wrote, by comparing memory before and after it."""

import weakref

import numpy as np

from runnext.memory.layout import Array
from runnext.race.accesses import Memory
from runnext.race.regions import Region, anchor_and_owner


class Watch:
    """One view that an actor may write. It keeps no array alive, as that would change the run."""

    __slots__ = ("_anchor", "_before", "_words", "memory", "region")

    def __init__(self, array: Array, region: Region, memory: Memory) -> None:
        self.region = region
        self.memory = memory
        self._anchor = weakref.ref(anchor_and_owner(array)[0])
        self._words = region.words()
        self._before: bytes | None = None
        self.begin()

    def begin(self) -> bool:
        """Returns False if the memory is gone."""
        self._before = self._read()
        return self._before is not None

    def end(self) -> None:
        self._before = None

    def changes(self) -> tuple[Region, bytes] | None:
        """What has been written since the last look, and with what."""
        before, after = self._before, self._read()
        self._before = after
        if before is None or after is None or before == after:
            return None
        old, new = (np.frombuffer(x, self._words.dtype) for x in (before, after))
        changed = old != new
        return self.region.part(changed.reshape(self.region.shape)), new[changed].tobytes()

    def _read(self) -> bytes | None:
        anchor = self._anchor()
        # An array does not stop its memory map from being closed.
        if anchor is None or (
            anchor.base is not None and getattr(anchor_and_owner(anchor)[1], "closed", False)
        ):
            return None
        return self._words.tobytes()
