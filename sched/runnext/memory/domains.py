"""Ordering domains: the scopes within which accesses to host memory are ordered.

Memory is in the process's domain, unless a running task has declared it. Such a task has the memory
to itself until it ends. It may declare parts of it for further tasks, or borrow it as a tensor. In
the process's domain those accesses would wait for the task itself, and never start if it waits for
them. So they are ordered among themselves, in a domain of the task's own.
"""

from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from runnext.core.lowlevel import Future
from runnext.memory.addresses import AddressMap
from runnext.memory.files import common_address
from runnext.memory.footprint import Footprint
from runnext.memory.history import AccessHistory
from runnext.memory.layout import Array
from runnext.memory.region_tracker import RegionTracker
from runnext.memory.storage import Storage
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.platform import SYSTEM

# Guards every tracker and epoch, and `domain`, `child_accesses`, `is_open` and `borrowers` in each
# `HeldMemory`.
ORDERING_LOCK = SYSTEM.reentrant_lock()

current_held_memory: ContextVar["HeldMemory | None"] = ContextVar(
    "runnext held memory", default=None
)


class OrderingDomain:
    """The accesses to the memory that `held` stands for, or with None to all other memory."""

    def __init__(self, held: "HeldMemory | None") -> None:
        self.child_accesses = None if held is None else held.child_accesses
        self.borrowers = None if held is None else held.borrowers
        self.tracker = RegionTracker()  # of declared access to plain arrays, by address
        self.addresses = AddressMap()

    def _after_fork(self) -> None:
        self.tracker = RegionTracker()


class Borrowers:
    """The storages that borrow a task's memory. A history in use may outlast its storages."""

    def __init__(self) -> None:
        self.storages: WeakSet[Storage] = WeakSet()
        self.histories: WeakSet[AccessHistory] = WeakSet()

    def accesses(self) -> list[Future[Any]]:
        return [work.done for x in self.histories for work in (*x.reads, *x.writes)]


class HeldMemory:
    """The memory that one task has declared. It and its children find this in their context."""

    __slots__ = ("blocks", "borrowers", "child_accesses", "domain", "is_open", "parent", "parts")

    def __init__(self) -> None:
        self.parent: HeldMemory | None = _first_open(current_held_memory.get())
        if self.parent is not None:  # or a task that resubmits itself would build an endless chain
            self.parent.parent = _first_open(self.parent.parent)
        self.blocks: dict[Storage, Array] = {}  # the host memory of the tensors among its parts
        self.parts: list[tuple[Footprint, bool]] = []  # and whether to write; filled as it starts
        self.domain: OrderingDomain | None = None
        # Later accesses wait for these as well as for the task.
        self.child_accesses: list[Future[Any]] = []
        self.borrowers: Borrowers | None = None  # made with the domain, which it outlasts
        self.is_open: bool = True

    def close(self) -> None:
        self.is_open, self.domain, self.blocks = False, None, {}

    def block_of(self, storage: Storage) -> Array | None:
        """The host memory in which an enclosing task has it.

        Later ops may have moved the storage.
        """
        held = self.parent
        while held is not None:
            if (block := held.blocks.get(storage)) is not None:
                return block
            held = held.parent
        return None


def _first_open(held: HeldMemory | None) -> HeldMemory | None:
    while held is not None and not held.is_open:
        held = held.parent
    return held


def footprint_of(array: Array) -> Footprint:
    return Footprint.of(common_address(array), array.shape, array.strides, array.itemsize)


def domain_of(array: Array, *, to_write: bool = False) -> OrderingDomain:
    """The domain of the innermost enclosing task that holds this memory, or else the process's.

    Raises `ValueError` if the access goes beyond what that task has declared.
    """
    return domain_under(current_held_memory.get(), array, to_write=to_write)


def domain_under(
    held: HeldMemory | None, array: Array, *, to_write: bool = False
) -> OrderingDomain:
    if held is None:
        return PROCESS_DOMAIN
    footprint = footprint_of(array)
    with ORDERING_LOCK:
        while held is not None:
            met = _parts_met(held, footprint)
            if met:
                _require_within(footprint, to_write, met)
                if held.domain is None:
                    held.borrowers = Borrowers()
                    held.domain = OrderingDomain(held)
                return held.domain
            held = held.parent
    return PROCESS_DOMAIN


def _parts_met(held: HeldMemory, footprint: Footprint) -> list[tuple[Footprint, bool]]:
    return [part for part in held.parts if held.is_open and part[0].overlaps(footprint)]


def _require_within(
    footprint: Footprint, to_write: bool, met: list[tuple[Footprint, bool]]
) -> None:
    usable = [part for part, may_write in met if may_write or not to_write]
    if not usable:
        raise ValueError("a task that declared reads(x) cannot go on to write x; use writes(x)")
    if not any(part.contains(footprint) for part in usable):
        raise ValueError("a task that declared part of an array cannot pass on more than that part")


PROCESS_DOMAIN = OrderingDomain(None)
FORK_HANDLERS.add(PROCESS_DOMAIN)
