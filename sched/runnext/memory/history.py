"""The unfinished readers and writers of a piece of memory, which put accesses in program order.

There is no lock. An access waits only for accesses that were recorded before it was made, so there
is never a cycle. A writer is recorded before the accesses that it supersedes are dropped, so
another thread always sees one or the other. For that to hold, whoever needs both lists takes the
readers first: if one of those is dropped in between, its successor is among the writers by then.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runnext.core.lowlevel import Future
from runnext_devices.device import Device

if TYPE_CHECKING:
    from runnext.memory.ordering import Epoch


class Work:
    """An op, a graph or a transfer as histories list it.

    `launched` is done once its device has been given the work, and `done` once the work has ended.
    On the host they are one future.
    """

    __slots__ = ("device", "done", "launched")

    def __init__(self, launched: Future[Any], done: Future[Any], device: Device) -> None:
        self.launched = launched
        self.done = done
        self.device = device

    def seen_from(self, device: Device) -> Future[Any]:
        """What later work on `device` waits for: a device keeps its own launches in order."""
        in_order = device is self.device and self.done._exception is None
        return self.launched if in_order else self.done


class AccessHistory:
    """Each storage has one. Storages whose memory overlaps share theirs."""

    __slots__ = ("__weakref__", "epoch", "reads", "skipped", "version", "writes")

    # Whoever reads `reads` or `writes` may count on the work that is no longer there. These other
    # names for the two slots tell race mode that the reader only keeps the lists.
    reads_relaxed: dict[Work, None]
    writes_relaxed: dict[Work, None]

    def __init__(self) -> None:
        # Dicts as ordered sets. A write that failed stays, so that every later read fails too.
        self.reads: dict[Work, None] = {}
        self.writes: dict[Work, None] = {}
        self.version = 0  # rises with each write issued; a replica of another one is stale
        self.skipped = 0  # how much of that rise came from joins, which write nothing
        self.epoch: Epoch | None = None  # of the declared accesses since any other kind

    def add_read(self, work: Work) -> None:
        enter(work, [self], [])

    def add_write(self, work: Work) -> None:
        enter(work, [], [self])

    def absorb(self, other: "AccessHistory") -> None:
        """Take over the accesses of a history whose memory has turned out to overlap this one's."""
        for work in [*other.reads]:
            self.add_read(work)
        for work in [*other.writes]:
            self.add_write(work)
        if other.version or other.writes:  # a new borrower has changed nothing
            rise = max(other.version - self.version, 0) + 1  # past the replicas of both
            self.version += rise
            self.skipped += rise


AccessHistory.reads_relaxed, AccessHistory.writes_relaxed = (
    vars(AccessHistory)["reads"],
    vars(AccessHistory)["writes"],
)


def enter(
    work: Work,
    read: list[AccessHistory],
    written: list[AccessHistory],
    supersedes: Sequence[Work] = (),
    *,
    ends_epoch: bool = True,
) -> None:
    """List `work` in these histories until it is done.

    `supersedes` are accesses that `work` waits for. They are dropped from the histories that it
    writes, since later accesses will wait for `work` in their place.
    """
    for history in read:
        history.reads_relaxed[work] = None
        if ends_epoch:
            history.epoch = None
    for history in written:
        if ends_epoch:
            history.epoch = None
        history.writes_relaxed[work] = None
        for earlier in supersedes:
            history.reads_relaxed.pop(earlier, None)
            history.writes_relaxed.pop(earlier, None)
    entry = RemovalCallback(work, read, written)
    if not work.done._listen(entry):
        entry._on_done(work.done)


class RemovalCallback:
    """Takes work off its histories when it is done, so that a history keeps no result alive."""

    __slots__ = ("read", "work", "written")

    def __init__(self, work: Work, read: list[AccessHistory], written: list[AccessHistory]) -> None:
        self.work = work
        self.read = read
        self.written = written

    def _on_done(self, future: Future[Any]) -> None:
        for history in self.read:
            history.reads_relaxed.pop(self.work, None)
        if future._exception is None:
            for history in self.written:
                history.writes_relaxed.pop(self.work, None)
