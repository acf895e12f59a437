"""The bytes behind a tensor and its views: one history, and a replica per device."""

import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from runnext.core.lowlevel import Future
from runnext.memory.history import AccessHistory, Work
from runnext.memory.layout import Layout
from runnext_devices.cpu import HOST
from runnext_devices.device import Buffer, Device

if TYPE_CHECKING:
    from runnext.memory.domains import OrderingDomain


class Replica:
    """A storage's bytes on one device.

    `buffer` is None until the work that fills it is launched.
    """

    __slots__ = ("__weakref__", "arrival", "buffer", "version")

    def __init__(self, buffer: Buffer = None, version: int = 0) -> None:
        self.buffer = buffer
        self.version = version
        self.arrival: Work | None = None  # the transfer that brings it, if any

    def never_arrived(self) -> bool:
        return self.arrival is not None and self.arrival.done._exception is not None


class ViewCopies:
    """Dense copies on devices of a host storage's small views, kept while a view holds them."""

    __slots__ = ("by_place", "recent")

    def __init__(self) -> None:
        self.by_place: weakref.WeakValueDictionary[tuple[Device, Layout], Replica] = (
            weakref.WeakValueDictionary()
        )
        self.recent: deque[Replica] = deque(maxlen=8)

    def find(self, place: tuple[Device, Layout], storage: "Storage") -> Replica | None:
        replica = self.by_place.get(place)
        if replica is None or replica.version != storage.history.version or replica.never_arrived():
            return None
        return replica


class Storage:
    """The memory that a tensor and its views share.

    The thread that issues an op updates these fields. Running ops hold their replicas directly, and
    so do not see later changes. The first of `replicas` is where it was last written.
    """

    __slots__ = (
        "__weakref__",
        "borrowed",
        "exports",
        "history",
        "layout",
        "read_in_parts",
        "replicas",
        "tapes",
        "view_copies",
        "writes_before",
    )

    def __init__(self, device: Device, buffer: Buffer, layout: Layout | None) -> None:
        self.history = AccessHistory()
        self.writes_before = 0  # keeps `write_count` as it is when the history is replaced
        self.replicas = {device: Replica(buffer)}
        self.layout = layout  # of the whole buffer; if None, the producer writes it
        self.borrowed: Export | None = None
        self.exports: set[weakref.ref[Export]] | None = None  # of arrays handed out
        self.view_copies: ViewCopies | None = None
        self.read_in_parts = 0  # what small receives have cost since the last write, in bytes
        self.tapes: dict[weakref.ref[Any], None] | None = None  # the gradient tapes that hold it

    def nbytes(self) -> int:
        """0 if that is not known yet."""
        if self.borrowed is not None:
            return int(self.replicas[HOST].buffer.nbytes)  # gaps included
        return 0 if self.layout is None else self.layout.nbytes

    def replica_on(self, device: Device) -> Replica | None:
        """The replica there, if it is current."""
        replica = self.replicas.get(device)
        # Host memory can be written through another storage that overlaps it, or through
        # a plain array. That raises the version, and leaves the host replica the true one.
        if replica is None or device is HOST:
            return replica
        host = self.replicas.get(HOST)
        # A send that found no room, or was cancelled, is tried again.
        if host is None or host.never_arrived():
            is_lost = replica.never_arrived() and device is not [*self.replicas][0]  # noqa: RUF015
            return None if is_lost else replica
        current = replica.version == self.history.version and not replica.never_arrived()
        return replica if current else None

    def note_write(self, device: Device, replica: Replica) -> None:
        """A write to `replica` has been issued, so all other replicas are dropped."""
        self.history.version = replica.version = self.history.version + 1
        self.replicas = {device: replica}
        self.view_copies, self.read_in_parts = None, 0

    def write_count(self) -> int:
        """It changes when its memory may have been written, and at no other time."""
        return self.writes_before + self.history.version - self.history.skipped

    def join(self, history: AccessHistory) -> None:
        """Change to a history that has absorbed its own."""
        before, self.history = self.write_count(), history
        self.writes_before += before - self.write_count()

    def is_exposed(self) -> bool:
        """Whether the user holds a plain array over this memory, and may use it at any time."""
        if not self.exports:
            return False
        # Asked twice: a task may end, and drop its array, while the first ask holds the export.
        return any(_has_escaped(ref) and ref() is not None for ref in self.exports.copy())


class Export:
    """Ties a range of host addresses to a storage, for as long as the array that holds it lives."""

    __slots__ = ("__weakref__", "domain", "is_users", "reader", "shift", "storage")

    def __init__(
        self, storage: Storage, domain: "OrderingDomain", reader: Future[Any] | None = None
    ) -> None:
        self.domain = domain
        self.shift = 0  # of borrowed memory: not 0 if it maps a file, and the same within one map
        self.is_users = True  # not so for the result of a function with no op
        # Both weak: a borrowed storage holds its export, and a task's result may hold one too.
        self.storage = weakref.ref(storage)
        self.reader = None if reader is None else weakref.ref(reader)

    def has_escaped(self) -> bool:
        """Whether its use is unordered.

        An array given to a task is ordered until that task ends.
        """
        reader = None if self.reader is None else self.reader()
        return reader is None or reader._done_relaxed


def _has_escaped(reference: "weakref.ref[Export]") -> bool:
    export = reference()
    return export is not None and export.has_escaped()
