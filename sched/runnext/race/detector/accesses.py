"""Who has touched which memory, and whether a new access is ordered after them."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from runnext.memory.files import shift_of
from runnext.memory.footprint import Footprint
from runnext.memory.index import Index
from runnext.memory.layout import Array
from runnext.race.actors import Actor
from runnext.race.detector.regions import MemoryRegion, NamedArray, anchor_and_owner
from runnext.race.findings import FailureKind, Finding


class AccessKind(Enum):
    DECLARED = "declared"  # with `reads` or `writes`, or as a tensor op's operand
    TRANSFER = "transfer"
    KERNEL = "kernel"
    OBSERVED = "observed"  # the bytes changed during a step
    POSSIBLE = "possible"  # a task could reach it, and may have read it


_WATCHED_WHOLE = 32 << 10
_ORDERED_BY_US = frozenset({AccessKind.DECLARED, AccessKind.TRANSFER})


@dataclass(slots=True)
class MemoryAccess:
    actor: Actor
    memory: "Memory"
    region: MemoryRegion
    writes: bool
    how: AccessKind
    segment: int
    clock: int
    time: int  # its place in the run
    note: str = ""

    def __str__(self) -> str:
        if self.how is AccessKind.POSSIBLE:
            return f"{self.actor} reads it, undeclared"
        return f"{self.actor} {'writes' if self.writes else 'reads'} it{self.note}"


@dataclass(slots=True, eq=False)
class AccessList:
    """The accesses that have exactly the same footprint."""

    reads: list[MemoryAccess] = field(default_factory=list)
    writes: list[MemoryAccess] = field(default_factory=list)
    overlapping: list["AccessList"] = field(default_factory=list)  # itself among them
    # The clocks at which the declared accesses among them ended.
    after_reads: int = 0
    after_writes: int = 0


class Memory:
    """One allocation."""

    def __init__(self, anchor: Array) -> None:
        self._index = Index()
        self._lists: dict[Footprint, AccessList] = {}
        self._named = NamedArray.of(anchor, "")
        is_small = anchor.flags.owndata and anchor.nbytes <= _WATCHED_WHOLE
        self._whole = (anchor.dtype, MemoryRegion.of(anchor)) if is_small else None

    def region_to_watch(self, view: Array) -> MemoryRegion:
        """One comparison of a small array is quicker than one for each of its views."""
        if self._whole is not None and self._whole[0] == view.dtype:
            return self._whole[1]
        return MemoryRegion.of(view)

    def note_view(self, array: Array, name: str) -> None:
        """A report uses the name and shape under which the program knows the whole of it."""
        named = self._named
        if named is not None and not named.name and array.nbytes == named.nbytes:
            self._named = NamedArray.of(array, name) or named

    def list_for(self, footprint: Footprint) -> AccessList:
        if (accesses := self._lists.get(footprint)) is None:
            others = [self._lists[each] for each in self._index.overlapping(footprint)]
            accesses = self._lists[footprint] = AccessList(overlapping=others)
            for each in (*others, accesses):
                each.overlapping.append(accesses)
            self._index.add(footprint)
        return accesses

    def lists_over(self, footprint: Footprint) -> list[AccessList]:
        return self.list_for(footprint).overlapping

    def add(self, new: MemoryAccess) -> Finding | None:
        accesses = self.list_for(new.region.footprint)
        unordered = [
            old
            for near in accesses.overlapping
            for old in ((*near.writes, *near.reads) if new.writes else near.writes)
            if not old.segment & new.clock and not {old.how, new.how} <= _ORDERED_BY_US
        ]
        if new.writes and new.region.mask is None:  # whatever races with those races with this
            accesses.reads = [old for old in accesses.reads if not old.segment & new.clock]
            accesses.writes = [old for old in accesses.writes if not old.segment & new.clock]
        (accesses.writes if new.writes else accesses.reads).append(new)
        for old in sorted(unordered, key=lambda access: access.time):
            if (finding := race_between(old, new)) is not None:
                return finding
        return None

    def describe(self, addresses: Array) -> str:
        described = None if self._named is None else self._named.describe(addresses)
        return described or f"{len(addresses):,} elements of an array"

    def describe_bytes(self, addresses: Array, word: int) -> str:
        """For a device, whose blocks have no shape and are reused."""
        offsets = addresses - (self._named.start if self._named else 0)
        return f"bytes {offsets.min():,} to {offsets.max() + word:,} of a block of device memory"


class Memories:
    """Finds an array's allocation by its owner, so a reused address is never taken for it."""

    def __init__(self) -> None:
        self._by_owner: dict[int, tuple[Memory, object]] = {}
        # Maps of files, with their shifts. One that has gone still orders those that come after.
        self._maps: dict[Memory, int] = {}

    def of(self, array: Array) -> Memory:
        anchor, owner = anchor_and_owner(array)
        key = id(owner)
        if key not in self._by_owner:
            forget: Callable[[object], object] = partial(self._by_owner.pop, key)
            try:
                owner = weakref.ref(owner, forget)
            except TypeError:
                pass  # so it stays alive, and its id taken
            self._by_owner[key] = Memory(anchor), owner
            if shift := shift_of(anchor):
                self._maps[self._by_owner[key][0]] = shift
        return self._by_owner[key][0]

    def lists_over(self, array: Array) -> list[AccessList]:
        return self.lists_in(self.of(array), MemoryRegion.of(array).footprint)

    def lists_in(self, memory: Memory, footprint: Footprint) -> list[AccessList]:
        """In that allocation, and in other maps of the same file."""
        if (ours := self._maps.get(memory)) is None:
            return memory.lists_over(footprint)
        return [
            accesses
            for other, theirs in self._maps.items()
            for accesses in other.lists_over(footprint.moved(ours - theirs))
        ]


def race_between(first: MemoryAccess, second: MemoryAccess) -> Finding | None:
    """For two unordered accesses to one allocation. None if they share no byte."""
    common = first.region.common_addresses(second.region)
    if not len(common):
        return None
    kinds = {first.how, second.how}
    if AccessKind.KERNEL in kinds:
        place = first.memory.describe_bytes(common, min(first.region.word, second.region.word))
    else:
        place = first.memory.describe(common)
    lines = [f"data race on {place}", f"  {first}", f"  {second}"]
    lines.append(f"Nothing orders the two. Fix: {_fix(first, second, kinds)}.")
    kind = FailureKind.UNDECLARED_READ if AccessKind.POSSIBLE in kinds else FailureKind.RACE
    return Finding(kind, "\n".join(lines), sorted([first.actor.identity, second.actor.identity]))


def _fix(first: MemoryAccess, second: MemoryAccess, kinds: set[AccessKind]) -> str:
    if AccessKind.KERNEL in kinds:
        return "make the later stream wait for an event of the earlier, or wait for its result"
    if AccessKind.TRANSFER in kinds:
        return (
            "wait for a send's source_released, or for the event of a receive or of the tensor, "
            "before changing the array"
        )
    if not (first.actor.age and second.actor.age):
        return (
            "wait for the task or the tensor before changing the array, or hand over a copy "
            "(a tensor is one unless copy=False)"
        )
    return (
        "pass the array as runnext.writes(x) or runnext.reads(x) to each task that uses it, "
        "or submit one with options(after=[the_other])"
    )
