"""Happens-before on array memory. Only the running thread uses it.

A *segment* is a stretch of one actor between two synchronisations in which it touched memory. Each
has its own bit. A *clock* is an integer with the bits of all the segments that came before. It is a
set and not a counter because graphs with futures are not series-parallel.

An actor *releases* its clock into whatever it finishes, and *acquires* the clock of whatever it
sees finished. Running on the same worker orders nothing. Where the truth is unknown, the detector
assumes more order, which may hide a race but never invents one.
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
from runnext.memory.ndarrays import with_mask
from runnext.race.actors import Actor, user_line
from runnext.race.detector.accesses import AccessKind, AccessList, Memories, Memory, MemoryAccess
from runnext.race.detector.fingerprints import fingerprint
from runnext.race.detector.masking import WriteMask
from runnext.race.detector.reach import Named, Reachable, is_held, is_plain_data, reachable_from
from runnext.race.detector.regions import MemoryRegion
from runnext.race.detector.snapshots import Watch
from runnext.race.findings import Finding
from runnext.race.untraced import untraced

MAX_WATCHES = 256  # for each actor; the latest are kept


@dataclass
class Behaviour:
    """What a task could have read without declaring it, and a hash of its writes and result."""

    reads: list[MemoryAccess] = field(default_factory=list)
    effects: Any = field(default_factory=blake2b)


class Detector:
    def __init__(self, findings: list[Finding], *, compares_runs: bool) -> None:
        self.memories = Memories()
        self.behaviour: dict[int, Behaviour] = {}  # by identity; only if runs are compared
        self.writes: list[MemoryAccess] = []  # likewise
        self.runtime_clock = 0  # the clock that all of runnext's own threads share
        self.finished = 0  # all that has been released
        self.mask: WriteMask | None = None
        self._findings = findings
        self._compares_runs = compares_runs
        self._segments, self._times = count(), count()
        self._clocks: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        self._declared: dict[Actor, list[MemoryAccess]] = {}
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
            self._update_mask(actor)

    def publish(self, channel: object, clock: int, topic: str = "") -> None:
        """Attach a clock to an object, for whoever synchronises on that object later."""
        clocks = self._clocks.setdefault(channel, {})
        clocks[topic] = clocks.get(topic, 0) | clock

    def published(self, channel: object, topic: str = "", default: int = 0) -> int:
        return self._clocks.get(channel, {}).get(topic, default)

    def begin_step(self, actor: Actor) -> None:
        actor.watches = {key: watch for key, watch in actor.watches.items() if watch.begin()}
        self._update_mask(actor)

    def end_step(self, actor: Actor) -> None:
        self.release(actor)
        for watch in actor.watches.values():
            watch.end()
        if self.mask is not None:
            self.mask.restore()

    def share(self, actor: Actor, roots: Named) -> Reachable:
        """`actor` can reach these objects, so watch every array among them for its writes."""
        reach, watches = reachable_from(roots), actor.watches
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
        """Whether a lock that it can reach is held. Tokens of `switch="tasks"` depend on this."""
        return actor in self._locking and any(map(is_held, self._locking[actor].values()))

    def suspect(self, actor: Actor, arrays: Iterable[Array]) -> None:
        """Note possible reads. They count only if the task acts differently in another run."""
        if not self._compares_runs:
            return
        declared = [access.region.footprint for access in self._declared.get(actor, ())]
        for array in arrays:
            if (region := MemoryRegion.of(array)).footprint not in declared:
                access = self._access(
                    actor, self.memories.of(array), region, False, AccessKind.POSSIBLE
                )
                self.behaviour.setdefault(actor.identity, Behaviour()).reads.append(access)

    def declare(self, actor: Actor, uses: list[tuple[Array, bool]], note: str) -> None:
        """As a task starts: it comes after the declared accesses that conflict with its own."""
        uses = [(x, writes) for array, writes in uses for x in with_mask(array) if is_plain_data(x)]
        places = [
            (self.memories.of(array), MemoryRegion.of(array), writes) for array, writes in uses
        ]
        for memory, region, writes in places:
            self._follow(actor, self.memories.lists_in(memory, region.footprint), writes)
        for memory, region, writes in places:
            self._add(
                access := self._access(actor, memory, region, writes, AccessKind.DECLARED, note)
            )
            self._declared.setdefault(actor, []).append(access)

    def follow_declared(self, actor: Actor, array: Array, writes: bool) -> None:
        self._follow(actor, self.memories.lists_over(array), writes)

    def record(
        self, actor: Actor, array: Array, writes: bool, how: AccessKind, note: str = ""
    ) -> MemoryAccess:
        access = self._access(
            actor, self.memories.of(array), MemoryRegion.of(array), writes, how, note
        )
        self._add(access)
        return access

    def finish(self, actor: Actor, outcome: object, shared: set[int]) -> None:
        """`shared` has the ids of what it could reach as it began, and did not make."""
        clock = self.release(actor)
        for access in self._declared.pop(actor, ()):
            accesses = access.memory.list_for(access.region.footprint)
            if access.writes:
                accesses.after_writes |= clock
            else:
                accesses.after_reads |= clock
        if (behaviour := self.behaviour.get(actor.identity)) is not None:
            memories = {access.memory for access in behaviour.reads}
            memories.update(watch.memory for watch in actor.watches.values())

            def is_shared(item: Any) -> bool:
                is_view = isinstance(item, np.ndarray) and self.memories.of(item) in memories
                return is_view or id(item) in shared

            behaviour.effects.update(fingerprint(outcome, is_shared))

    def forget(self, actor: Actor) -> None:
        actor.watches = {}
        self._locking.pop(actor, None)

    def _follow(self, actor: Actor, lists: list[AccessList], writes: bool) -> None:
        clock = 0
        for accesses in lists:
            clock |= accesses.after_writes | (accesses.after_reads if writes else 0)
        self.acquire(actor, clock)

    @untraced
    def _note_changes(self, actor: Actor) -> None:
        for watch in actor.watches.values():
            if (change := watch.change()) is None:
                continue
            note = self._note_for(actor, change.region)
            write = self._access(
                actor, watch.memory, change.region, True, AccessKind.OBSERVED, note
            )
            self._add(write)
            if self.mask is not None and self.mask.covers(actor):
                self.mask.note(write, Watch(watch.anchor, write.region, watch.memory), change.old)
            if (behaviour := self.behaviour.get(actor.identity)) is not None:
                behaviour.effects.update(change.new.tobytes())

    def _update_mask(self, actor: Actor) -> None:
        if self.mask is not None and actor.identity == self.mask.candidate.reader:
            self.mask.restore()
            self.mask.hide(actor)
            for watch in actor.watches.values():
                watch.begin()

    def _note_for(self, actor: Actor, written: MemoryRegion) -> str:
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
        self,
        actor: Actor,
        memory: Memory,
        region: MemoryRegion,
        writes: bool,
        how: AccessKind,
        note: str = "",
    ) -> MemoryAccess:
        if not actor.segment:
            actor.segment = 1 << next(self._segments)
            actor.clock |= actor.segment
        time = next(self._times)
        return MemoryAccess(
            actor, memory, region, writes, how, actor.segment, actor.clock, time, note
        )

    def _add(self, access: MemoryAccess) -> None:
        if self._findings:
            return  # only the first is reported, and a racy program could make pairs without end
        if (finding := access.memory.add(access)) is not None:
            self._findings.append(finding)
        if access.writes and self._compares_runs:
            self.writes.append(access)
