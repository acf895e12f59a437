"""A stream device's handle on a block, which may not exist yet or may be evicted."""

from collections.abc import Sequence

from runnext_devices.host_arrays import Array
from runnext_devices.streams.driver import DeviceArray, StreamEvent
from runnext_devices.sync.event import Event


class StreamBuffer:
    """Once it is handed out, only the submission thread writes its fields."""

    __slots__ = (
        "__weakref__",
        "block",
        "copies_out",
        "error",
        "evictable",
        "last_use",
        "last_write",
        "nbytes",
        "never_sent",
        "spill",
        "unawaited",
    )

    def __init__(self, nbytes: int, evictable: bool = True) -> None:
        self.nbytes = nbytes
        self.evictable = evictable
        self.block: DeviceArray = None
        self.spill: Array | None = None  # the same bytes on the host, from an eviction
        self.error: BaseException | None = None  # of its last write
        self.never_sent = False  # `error` is that of the send that was to fill it
        self.last_write: StreamEvent | None = None
        self.unawaited = False  # the compute stream has yet to wait for `last_write`
        self.copies_out: Sequence[Event] = ()  # a write must wait for these
        self.last_use = 0  # by the evictor's clock

    def note_copy_out(self, event: Event) -> None:
        self.copies_out = [*(x for x in self.copies_out if not x._has_settled()), event]
