"""The test of an undeclared read: hide a write from a task, and see if it acts differently.

The schedule stays the same, so nothing but that memory can account for a difference.
"""

from typing import NamedTuple

from runnext.memory.layout import Array
from runnext.race.detector.accesses import Access
from runnext.race.detector.snapshots import Watch
from runnext.race.simulation.actors import Actor


class CandidateRace(NamedTuple):
    """By the identities of actors. No writer means all of them."""

    reader: int
    writer: int | None = None


class WriteMask:
    def __init__(self, candidate: CandidateRace) -> None:
        self.candidate = candidate
        self._writes: list[tuple[Access, Watch, Array]] = []  # and the words as they were before
        self._drawn: list[tuple[Watch, Array, Array]] = []  # the words put there, and the true ones

    def covers(self, writer: Actor) -> bool:
        reader, wanted = self.candidate
        return writer.identity != reader and wanted in (None, writer.identity)

    def note(self, write: Access, watch: Watch, before: Array) -> None:
        self._writes.append((write, watch, before))

    def draw(self, reader: Actor) -> None:
        """Undo the writes that need not have happened yet."""
        for write, watch, before in reversed(self._writes):
            if not write.segment & reader.clock and (true := watch.values()) is not None:
                watch.put(before)
                self._drawn.append((watch, before, true))

    def lift(self) -> None:
        """What the reader has written meanwhile stays."""
        while self._drawn:
            watch, before, true = self._drawn.pop()
            if (now := watch.values()) is not None:
                now[now == before] = true[now == before]
                watch.put(now)
