"""Happens-before on array memory. Used by the holder of the baton alone.

An actor *releases* its clock into whatever it finishes, and *acquires* the clock of whatever
it sees finished. Sharing a worker or the baton orders nothing. Where the truth is unknown the
detector assumes more order, which may hide a race but never invents one.
"""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count
from typing import Any

import numpy as np

from runnext.memory.layout import Array
from runnext.memory.masks import with_mask
from runnext.race.detector.accesses import Access, How, Memories, Memory, Tile
from runnext.race.detector.masking import WriteMask
from runnext.race.detector.reach import Named, Reach, explore_from, is_held, is_plain_data
from runnext.race.detector.regions import Region
from runnext.race.detector.snapshots import Watch
from runnext.race.findings import Finding
from runnext.race.search.fingerprints import fingerprint
from runnext.race.simulation.actors import Actor, user_line
from runnext.race.simulation.lines.untraced import untraced

MAX_WATCHES = 256  # for each actor; the latest are kept


@dataclass
class Conduct:
    """What an opaque task could have read, and what came of it."""

    reads: list[Access] = field(default_factory=list)
    effects: Any = field(default_factory=blake2b)


class Detector:
    def __init__(self, findings: list[Finding], *, compares_runs: bool) -> None:
        self.memories = Memories()
        self.conduct: dict[int, Conduct] = {}  # by identity; only if runs are compared
        self.writes: list[Access] = []  # likewise
        self.runtime_clock = 0  # the clock that all of runnext's own threads share
        self.finished = 0  # all that has been released
        self.mask: WriteMask | None = None
        self._findings = findings
        self._compares_runs = compares_runs
        self._strands, self._times = count(), count()
        self._clocks: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        self._declared: dict[Actor, list[Access]] = {}
        self._locking: dict[Actor, dict[int, object]] = {}  # the locks that each can reach

    def release(self, actor: Actor | None) -> int:
        if actor is None:
            return self.runtime_clock
        if actor.watches:
            self._note_changes(actor)
        actor.segment = 0
        self.finished |= actor.clock
        return actor.clock

    def acquire(self, actor: Actor | None, clock: int) -> None:
        if actor is not None and clock & ~actor.clock:
            if actor.watches:
                self._note_changes(actor)
            actor.clock |= clock
            self._redraw_veil(actor)

    def publish(self, channel: object, clock: int, topic: str = "") -> None:
        clocks = self._clocks.setdefault(channel, {})
        clocks[topic] = clocks.get(topic, 0) | clock

    def published(self, channel: object, topic: str = "", default: int = 0) -> int:
        return self._clocks.get(channel, {}).get(topic, default)

    def begin_step(self, actor: Actor) -> None:
        actor.watches = {key: watch for key, watch in actor.watches.items() if watch.begin()}
        self._redraw_veil(actor)

    def end_step(self, actor: Actor) -> None:
        self.release(actor)
        for watch in actor.watches.values():
            watch.end()
        if self.mask is not None:
            self.mask.lift()

    def share(self, actor: Actor, roots: Named) -> Reach:
        """`actor` has these in hand, and so may write to any array among them."""
        reach, watches = explore_from(roots), actor.watches
        if reach.synchronisers:
            self._locking.setdefault(actor, {}).update({id(x): x for x in reach.synchronisers})
        for name, array in reach.arrays[:MAX_WATCHES]:
            memory = self.memories.of(array)
            memory.note_view(array, name)
            if array.flags.writeable:
                region = memory.region_to_watch(array)
                key = memory, region.footprint
                watches[key] = (
                    watches.pop(key) if key in watches else Watch.over(array, region, memory)
                )
        while len(watches) > MAX_WATCHES:
            del watches[next(iter(watches))]
        return reach

    def holds_lock(self, actor: Actor) -> bool:
        """Whether one in its reach is held. Tokens of `switch="tasks"` depend on this very rule."""
        return actor in self._locking and any(map(is_held, self._locking[actor].values()))

    def suspect(self, actor: Actor, arrays: Iterable[Array]) -> None:
        """Reads cannot be seen. These count only if the task acts differently in another run."""
        if not self._compares_runs:
            return
        declared = [access.region.footprint for access in self._declared.get(actor, ())]
        for array in arrays:
            if (region := Region.of(array)).footprint not in declared:
                access = self._access(actor, self.memories.of(array), region, False, How.POSSIBLE)
                self.conduct.setdefault(actor.identity, Conduct()).reads.append(access)

    def declare(self, actor: Actor, uses: list[tuple[Array, bool]], note: str) -> None:
        """As a task starts: it comes after the declared accesses that conflict with its own."""
        uses = [(x, writes) for array, writes in uses for x in with_mask(array) if is_plain_data(x)]
        places = [(self.memories.of(array), Region.of(array), writes) for array, writes in uses]
        for memory, region, writes in places:
            self._follow(actor, self.memories.tiles_in(memory, region.footprint), writes)
        for memory, region, writes in places:
            self._add(access := self._access(actor, memory, region, writes, How.DECLARED, note))
            self._declared.setdefault(actor, []).append(access)

    def follow_declared(self, actor: Actor, array: Array, writes: bool) -> None:
        self._follow(actor, self.memories.tiles_over(array), writes)

    def record(self, actor: Actor, array: Array, writes: bool, how: How, note: str = "") -> Access:
        access = self._access(actor, self.memories.of(array), Region.of(array), writes, how, note)
        self._add(access)
        return access

    def finish(self, actor: Actor, outcome: object, shared: set[int]) -> None:
        """`shared` has the ids of what it could reach as it began, and did not make."""
        clock = self.release(actor)
        for access in self._declared.pop(actor, ()):
            tile = access.memory.tile(access.region.footprint)
            if access.writes:
                tile.after_writes |= clock
            else:
                tile.after_reads |= clock
        if (conduct := self.conduct.get(actor.identity)) is not None:
            memories = {access.memory for access in conduct.reads}
            memories.update(watch.memory for watch in actor.watches.values())

            def is_shared(item: Any) -> bool:
                is_view = isinstance(item, np.ndarray) and self.memories.of(item) in memories
                return is_view or id(item) in shared

            conduct.effects.update(fingerprint(outcome, is_shared))

    def forget(self, actor: Actor) -> None:
        actor.watches = {}
        self._locking.pop(actor, None)

    def _follow(self, actor: Actor, tiles: list[Tile], writes: bool) -> None:
        clock = 0
        for tile in tiles:
            clock |= tile.after_writes | (tile.after_reads if writes else 0)
        self.acquire(actor, clock)

    @untraced
    def _note_changes(self, actor: Actor) -> None:
        for watch in actor.watches.values():
            if (change := watch.change()) is None:
                continue
            note = self._note_for(actor, change.region)
            write = self._access(actor, watch.memory, change.region, True, How.OBSERVED, note)
            self._add(write)
            if self.mask is not None and self.mask.covers(actor):
                self.mask.note(write, Watch(watch.anchor, write.region, watch.memory), change.old)
            if (conduct := self.conduct.get(actor.identity)) is not None:
                conduct.effects.update(change.new.tobytes())

    def _redraw_veil(self, actor: Actor) -> None:
        if self.mask is not None and actor.identity == self.mask.candidate.reader:
            self.mask.lift()
            self.mask.draw(actor)
            for watch in actor.watches.values():
                watch.begin()

    def _note_for(self, actor: Actor, written: Region) -> str:
        if not actor.age:
            line = user_line(sys._getframe())
            return f" before {line}" if line else " before it ends"
        for declared in self._declared.get(actor, ()):
            if declared.region.footprint.contains(written.footprint):
                if declared.writes:
                    return declared.note
                return ", though it declared only reads()"
        return ", undeclared"

    def _access(
        self, actor: Actor, memory: Memory, region: Region, writes: bool, how: How, note: str = ""
    ) -> Access:
        if not actor.segment:
            actor.segment = 1 << next(self._strands)
            actor.clock |= actor.segment
        time = next(self._times)
        return Access(actor, memory, region, writes, how, actor.segment, actor.clock, time, note)

    def _add(self, access: Access) -> None:
        if self._findings:
            return  # the first tells the story, and a racy program could make pairs without end
        if (finding := access.memory.add(access)) is not None:
            self._findings.append(finding)
        if access.writes and self._compares_runs:
            self.writes.append(access)
