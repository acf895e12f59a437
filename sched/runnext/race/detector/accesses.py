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
from runnext.race.detector.regions import Frame, Region, anchor_and_owner
from runnext.race.findings import FailureKind, Finding
from runnext.race.simulation.actors import Actor


class How(Enum):
    DECLARED = "declared"  # or a tensor op's
    TRANSFER = "transfer"
    KERNEL = "kernel"
    OBSERVED = "observed"  # the bytes changed during a step
    POSSIBLE = "possible"  # a task could reach it, and may have read it


_WATCHED_WHOLE = 32 << 10
_ORDERED_BY_US = frozenset({How.DECLARED, How.TRANSFER})


@dataclass(slots=True)
class Access:
    actor: Actor
    memory: "Memory"
    region: Region
    writes: bool
    how: How
    segment: int
    clock: int
    time: int  # its place in the run
    note: str = ""

    def __str__(self) -> str:
        if self.how is How.POSSIBLE:
            return f"{self.actor} reads it, undeclared"
        return f"{self.actor} {'writes' if self.writes else 'reads'} it{self.note}"


@dataclass(slots=True, eq=False)
class Tile:
    """The accesses with one footprint."""

    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    overlapping: list["Tile"] = field(default_factory=list)  # itself among them
    # What had happened when the declared ones ended.
    after_reads: int = 0
    after_writes: int = 0


class Memory:
    """One allocation."""

    def __init__(self, anchor: Array) -> None:
        self._index = Index()
        self._tiles: dict[Footprint, Tile] = {}
        self._frame = Frame.of(anchor, "")
        is_small = anchor.flags.owndata and anchor.nbytes <= _WATCHED_WHOLE
        self._whole = (anchor.dtype, Region.of(anchor)) if is_small else None

    def region_to_watch(self, view: Array) -> Region:
        """One comparison of a small array is quicker than one for each of its views."""
        if self._whole is not None and self._whole[0] == view.dtype:
            return self._whole[1]
        return Region.of(view)

    def note_view(self, array: Array, name: str) -> None:
        """A report uses the name and shape under which the program knows the whole of it."""
        frame = self._frame
        if frame is not None and not frame.name and array.nbytes == frame.nbytes:
            self._frame = Frame.of(array, name) or frame

    def tile(self, footprint: Footprint) -> Tile:
        if (tile := self._tiles.get(footprint)) is None:
            others = [self._tiles[each] for each in self._index.overlapping(footprint)]
            tile = self._tiles[footprint] = Tile(overlapping=others)
            for each in (*others, tile):
                each.overlapping.append(tile)
            self._index.add(footprint)
        return tile

    def tiles_over(self, footprint: Footprint) -> list[Tile]:
        return self.tile(footprint).overlapping

    def add(self, new: Access) -> Finding | None:
        tile = self.tile(new.region.footprint)
        rivals = [
            old
            for near in tile.overlapping
            for old in ((*near.writes, *near.reads) if new.writes else near.writes)
            if not old.segment & new.clock and not {old.how, new.how} <= _ORDERED_BY_US
        ]
        if new.writes and new.region.mask is None:  # whatever races with those races with this
            tile.reads = [old for old in tile.reads if not old.segment & new.clock]
            tile.writes = [old for old in tile.writes if not old.segment & new.clock]
        (tile.writes if new.writes else tile.reads).append(new)
        for old in sorted(rivals, key=lambda access: access.time):
            if (finding := race_between(old, new)) is not None:
                return finding
        return None

    def describe(self, addresses: Array) -> str:
        described = None if self._frame is None else self._frame.describe(addresses)
        return described or f"{len(addresses):,} elements of an array"

    def describe_bytes(self, addresses: Array, word: int) -> str:
        """For a device, whose blocks have no shape and are reused."""
        offsets = addresses - (self._frame.start if self._frame else 0)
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

    def tiles_over(self, array: Array) -> list[Tile]:
        return self.tiles_in(self.of(array), Region.of(array).footprint)

    def tiles_in(self, memory: Memory, footprint: Footprint) -> list[Tile]:
        """In that allocation, and in other maps of the same file."""
        if (ours := self._maps.get(memory)) is None:
            return memory.tiles_over(footprint)
        return [
            tile
            for other, theirs in self._maps.items()
            for tile in other.tiles_over(footprint.moved(ours - theirs))
        ]


def race_between(first: Access, second: Access) -> Finding | None:
    """For two unordered accesses to one allocation. None if they share no byte."""
    common = first.region.common_addresses(second.region)
    if not len(common):
        return None
    kinds = {first.how, second.how}
    if How.KERNEL in kinds:
        place = first.memory.describe_bytes(common, min(first.region.word, second.region.word))
    else:
        place = first.memory.describe(common)
    lines = [f"data race on {place}", f"  {first}", f"  {second}"]
    lines.append(f"Nothing orders the two. Fix: {_fix(first, second, kinds)}.")
    kind = FailureKind.UNDECLARED_READ if How.POSSIBLE in kinds else FailureKind.RACE
    return Finding(kind, "\n".join(lines), sorted([first.actor.identity, second.actor.identity]))


def _fix(first: Access, second: Access, kinds: set[How]) -> str:
    if How.KERNEL in kinds:
        return "make the later stream wait for an event of the earlier, or wait for its result"
    if How.TRANSFER in kinds:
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
