"""The unfinished readers and writers of a piece of memory, which put accesses in program order.

There is no lock. An access waits only for accesses that were recorded before it
was made, so there is never a cycle. A writer is recorded before those it
supersedes are dropped, so another thread always sees one or the other.
"""

from typing import Any, NamedTuple

from runnext.core.future import Future
from runnext_devices.device import Device


class Work(NamedTuple):
    """Something started on a device. On the host, `launched` is `done`."""

    launched: Future[Any]
    done: Future[Any]
    device: Device

    def seen_from(self, device: Device) -> Future[Any]:
        """What later work on `device` waits for: a device keeps its own launches in order."""
        return self.launched if device is self.device else self.done


class History:
    __slots__ = ("__weakref__", "reads", "version", "writes")

    def __init__(self) -> None:
        # Dicts as ordered sets. A write that failed stays, so that every later read fails too.
        self.reads: dict[Work, None] = {}
        self.writes: dict[Work, None] = {}
        self.version = 0  # counts the writes issued

    def add_read(self, work: Work) -> None:
        _Entry(self.reads, work, keeps_failure=False)

    def add_write(self, work: Work, supersedes: list[Work] | tuple[()] = ()) -> None:
        """`work` waits for all that it supersedes, so later accesses need not."""
        _Entry(self.writes, work, keeps_failure=True)
        for earlier in supersedes:
            self.reads.pop(earlier, None)
            self.writes.pop(earlier, None)

    def absorb(self, other: "History") -> None:
        for work in other.reads.copy():
            self.add_read(work)
        for work in other.writes.copy():
            self.add_write(work)
        self.version = max(self.version, other.version) + 1


class _Entry:
    """Lists work until it is done, so that a history keeps no result alive."""

    __slots__ = ("keeps_failure", "listing", "work")

    def __init__(self, listing: dict[Work, None], work: Work, *, keeps_failure: bool) -> None:
        self.listing = listing
        self.work = work
        self.keeps_failure = keeps_failure
        listing[work] = None
        if not work.done._listen(self):
            self._on_done(work.done)

    def _on_done(self, future: Future[Any]) -> None:
        if future._exception is None or not self.keeps_failure:
            self.listing.pop(self.work, None)
