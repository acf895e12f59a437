"""Who reads and writes which footprints, and so what a new access must wait for.

Of two regions that overlap, the smaller links to the larger and posts its accesses there. So an
access costs the same however many tiles lie inside its region. A long list is replaced by one
future that stands for it, so many readers after many writers cost their sum, not their product.

The caller holds the ordering lock. Ctrl-C may stop any method at any point: each step either
adds order, or removes what an access that is already listed waits for.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from runnext.core.lowlevel import Future
from runnext.memory.footprint import Footprint
from runnext.memory.index import Index

Futures: TypeAlias = list[Future[Any]]

LONG_LIST = 8  # more futures than this are replaced by one
_MIN_SWEEP = 256


class _Region:
    __slots__ = ("inner_reads", "inner_writes", "larger", "reads", "writes")

    def __init__(self) -> None:
        self.reads: Futures = []  # since its last write
        self.writes: Futures = []
        # Those of the smaller regions that overlap it, since its own last write.
        self.inner_reads: Futures = []
        self.inner_writes: Futures = []
        self.larger: list[_Region] = []


class RegionTracker:
    """The pending accesses to each footprint.

    A future is listed until it has succeeded. It must end only after all that it had to wait for,
    since a write replaces the accesses before it.
    """

    __slots__ = ("_index", "_regions", "_until_sweep")

    def __init__(self) -> None:
        self._regions: dict[Footprint, _Region] = {}
        self._index = Index()
        self._until_sweep = _MIN_SWEEP

    def __bool__(self) -> bool:
        return bool(self._regions)

    def conflicts(
        self, footprint: Footprint, to_write: bool, join: Callable[[Futures], Future[Any]]
    ) -> tuple[Futures, Futures]:
        """The writes, and for a writer the reads, that an access must follow."""
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._sweep()
        region = self._region(footprint)
        writes, reads = _pending(region.inner_writes, join), []
        if to_write:
            reads = _pending(region.inner_reads, join)
        for other in (region, *region.larger):
            if other.writes:
                writes += _pending(other.writes, join)
            if to_write and other.reads:
                reads += _pending(other.reads, join)
        return writes, reads

    def record(self, footprint: Footprint, to_write: bool, future: Future[Any]) -> None:
        """List an access. Call it after `conflicts`, with no other future recorded in between."""
        region = self._region(footprint)
        for other in region.larger:
            (other.inner_writes if to_write else other.inner_reads).append(future)
        self._until_sweep -= len(region.larger)
        if to_write:
            region.writes = [future]
            region.reads, region.inner_reads, region.inner_writes = [], [], []
        else:
            region.reads.append(future)

    def _region(self, footprint: Footprint) -> _Region:
        region = self._regions.get(footprint)
        if region is None:
            region = _Region()
            for key in self._index.overlapping(footprint):
                if (other := self._regions.get(key)) is None:
                    continue
                if key.volume >= footprint.volume:
                    region.larger.append(other)
                else:
                    other.larger.append(region)
                    region.inner_reads += other.reads
                    region.inner_writes += other.writes
            self._index.add(footprint)
            self._regions[footprint] = region
        return region

    def _sweep(self) -> None:
        """Forget what is over. It comes seldom enough to cost each access a constant."""
        live, index, size = {}, Index(), 0
        for footprint, region in self._regions.items():
            region.reads, region.writes = _unfinished(region.reads), _unfinished(region.writes)
            if region.reads or region.writes:
                live[footprint] = region
                index.add(footprint)
        self._regions, self._index = live, index
        for region in live.values():
            region.larger = [other for other in region.larger if other.reads or other.writes]
            region.inner_reads = _unfinished(region.inner_reads)
            region.inner_writes = _unfinished(region.inner_writes)
            size += 1 + len(region.larger) + len(region.reads)
            size += len(region.inner_reads) + len(region.inner_writes)
        self._until_sweep = _MIN_SWEEP + 3 * size


def _pending(listed: Futures, join: Callable[[Futures], Future[Any]]) -> Futures:
    pending = _unfinished(listed)
    if len(pending) > LONG_LIST:
        pending = [join(pending)]
    listed[:] = pending
    return pending


def _unfinished(futures: Futures) -> Futures:
    return [x for x in futures if not x._done_relaxed or x._exception is not None]
