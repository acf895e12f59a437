"""The test for an undeclared read: hide a write from a task, and see if the task acts differently.

The schedule stays the same, so only that memory can explain a difference. Without this proof, every
task that is given a whole array would be reported.
"""

from typing import NamedTuple

from runnext.memory.layout import Array
from runnext.race.actors import Actor
from runnext.race.detector.accesses import MemoryAccess
from runnext.race.detector.snapshots import Watch


class CandidateRace(NamedTuple):
    """By the identities of actors. No writer means all of them."""

    reader: int
    writer: int | None = None


class WriteMask:
    def __init__(self, candidate: CandidateRace) -> None:
        self.candidate = candidate
        self._writes: list[
            tuple[MemoryAccess, Watch, Array]
        ] = []  # and the words as they were before
        self._hidden: list[
            tuple[Watch, Array, Array]
        ] = []  # the words put there, and the true ones

    def covers(self, writer: Actor) -> bool:
        reader, wanted = self.candidate
        return writer.identity != reader and wanted in (None, writer.identity)

    def note(self, write: MemoryAccess, watch: Watch, before: Array) -> None:
        self._writes.append((write, watch, before))

    def hide(self, reader: Actor) -> None:
        """Undo the writes that need not have happened yet."""
        for write, watch, before in reversed(self._writes):
            if not write.segment & reader.clock and (true := watch.values()) is not None:
                watch.put(before)
                self._hidden.append((watch, before, true))

    def restore(self) -> None:
        """Put the hidden writes back, except where the reader has written meanwhile."""
        while self._hidden:
            watch, before, true = self._hidden.pop()
            if (now := watch.values()) is not None:
                now[now == before] = true[now == before]
                watch.put(now)
