"""Putting a task's declared reads and writes in order: among themselves, and with tensor ops.

Ops treat a storage as a unit. Between two ops, the declared accesses to it form an *epoch*, in
which a tracker orders them by their footprints. Later accesses wait for a task's `ReleaseToken`,
and not for the task itself.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from runnext.core.lowlevel import DONE, Future, Scheduler, Task, WhenAll
from runnext.memory.domains import (
    ORDERING_LOCK,
    HeldMemory,
    OrderingDomain,
    domain_under,
    footprint_of,
)
from runnext.memory.files import shift_of
from runnext.memory.footprint import Footprint
from runnext.memory.history import AccessHistory, Work, enter
from runnext.memory.layout import Array
from runnext.memory.region_tracker import LONG_LIST, Futures, RegionTracker
from runnext.memory.storage import Export, Storage
from runnext_devices.cpu import HOST

ADDRESSES_AS_THEY_ARE = 0
_NAME = "(earlier accesses)"


class DeclaredAccess(NamedTuple):
    """One read or write: of plain memory in a domain, or of the storages that have a history."""

    place: OrderingDomain | AccessHistory
    footprint: Footprint
    to_write: bool
    frame: int = ADDRESSES_AS_THEY_ARE  # or the id of the storage that it is relative to
    poisons: bool = False  # if the task does not succeed, later accesses fail as it did


class Epoch:
    """The declared accesses to a history since its last op, and what came before all of them."""

    __slots__ = ("earlier_reads", "earlier_writes", "frame", "tracker")

    def __init__(self, scheduler: Scheduler, history: AccessHistory, frame: int) -> None:
        self.frame = frame
        self.tracker = RegionTracker()
        # Readers first, as `runnext.memory.history` explains.
        if len(history.reads) > LONG_LIST:
            _condense_reads(scheduler, history)
        reads = _futures(history.reads)
        if len(history.writes) > LONG_LIST:
            condense_writes(scheduler, history)
        writes = _futures(history.writes)
        self.earlier_reads = WhenAll(scheduler, _NAME, (), reads) if reads else DONE
        self.earlier_writes = WhenAll(scheduler, _NAME, writes) if writes else DONE


class ReleaseToken(WhenAll):
    """Ends after a task, what it waited for, and the tasks and ops it passed its memory on to.

    The task alone would not do, since a cancelled one ends before those it was waiting for.
    """

    __slots__ = ("_held", "task")

    def __init__(self, task: Task[Any], held: HeldMemory, earlier: Futures, poisons: bool) -> None:
        self._held = held
        self.task: Task[Any] | None = task
        needs, follows = ([task], earlier) if poisons else ([], [*earlier, task])
        super().__init__(task._scheduler, task._label(), needs, follows)

    def _finish(self, last: Future[Any] | None) -> None:
        held, self.task = self._held, None
        with ORDERING_LOCK:
            held.close()
        child_accesses = [access for access in held.child_accesses if not access._done]
        if child_accesses := child_accesses or self._work_of_borrowers():
            self._depend_on((*self._inputs, *child_accesses), self._required)
            self._on_done(last)
        else:
            held.child_accesses.clear()
            super()._finish(last)

    def _work_of_borrowers(self) -> Futures:
        """The unfinished work on tensors that borrow the task's memory.

        If there is none, the borrowers leave the task's domain under the same hold of the lock.
        """
        later: set[Future[Any]] = set()
        while (borrowers := self._held.borrowers) is not None:
            with ORDERING_LOCK:
                pending = _unfinished(borrowers.accesses(), later)
                if not pending:
                    self._hand_over_borrowers()
            later |= _waiting_for(self._held, pending)
            if pending := [x for x in pending if x not in later]:
                return pending
        return []

    def _hand_over_borrowers(self) -> None:
        """A borrower that outlives the task moves to the enclosing domain."""
        borrowers, self._held.borrowers = self._held.borrowers, None
        for storage in [] if borrowers is None else [*borrowers.storages]:
            if storage.layout is not None:
                array = storage.layout.view(storage.replicas[HOST].buffer)
                try:
                    domain = domain_under(self._held.parent, array)
                except ValueError:  # more than the enclosing task holds
                    domain = domain_under(None, array)
                enter_domain(self._scheduler, domain, array, storage)


def _waiting_for(held: HeldMemory, futures: Futures) -> set[Future[Any]]:
    """The futures that depend on the task that has `held`. Its token must not wait for those."""
    dependants: dict[Future[Any], Futures] = {future: [] for future in futures}
    stack = [*dependants]
    found: Futures = []
    while stack:
        future = stack.pop()
        if isinstance(future, ReleaseToken) and future._held is held:
            found.append(future)
        elif isinstance(future, Task) and not future._done:
            if start := future._scheduler.deferred.get(future):
                start()  # a graph has no inputs until then
            for source in future._inputs:
                if source not in dependants:
                    stack.append(source)
                dependants.setdefault(source, []).append(future)
    for future in found:
        found += dependants.pop(future, ())
    return set(found)


def enter_domain(
    scheduler: Scheduler, domain: OrderingDomain, array: Array, storage: Storage
) -> None:
    """Put a storage that borrows `array` in order with all else that uses its memory."""
    export = Export(storage, domain)
    export.shift = shift_of(array)
    export.is_users = storage.borrowed is None or storage.borrowed.is_users
    storage.borrowed = export
    domain.addresses.register(array, storage, export)
    if domain.borrowers is not None:
        with ORDERING_LOCK:
            domain.borrowers.storages.add(storage)
            domain.borrowers.histories.add(storage.history)
    writers, readers = declared_conflicts(scheduler, domain, array, to_write=True)
    for token in writers:
        storage.history.add_write(Work(token, token, HOST))
    for token in readers:
        storage.history.add_read(Work(token, token, HOST))


def place_in_order(
    task: Task[Any],
    held: HeldMemory,
    accesses: Sequence[DeclaredAccess],
    needs: Futures,
    follows: Futures,
) -> None:
    """Add what `task` must wait for, and list it for later accesses. Hold the ordering lock."""
    scheduler = task._scheduler
    join = partial(WhenAll, scheduler, _NAME)
    writes: Futures = []
    reads: Futures = []
    epochs: dict[AccessHistory, dict[int, Epoch]] = {}  # by frame
    entries = []
    for place, footprint, to_write, frame, poisons in accesses:
        if isinstance(place, OrderingDomain):
            tracker = place.tracker
        else:
            epoch = epochs.setdefault(place, {}).get(frame) or place.epoch
            if epoch is None or epoch.frame != frame:
                epoch = Epoch(scheduler, place, frame)
            epochs[place][frame], tracker = epoch, epoch.tracker
            writes.append(epoch.earlier_writes)
            if to_write:
                reads.append(epoch.earlier_reads)
        earlier_writes, earlier_reads = tracker.conflicts(footprint, to_write, join)
        writes += earlier_writes
        reads += earlier_reads
        entries.append((tracker, footprint, to_write, poisons))
    needs += writes  # only the tokens of tensors' writers ever fail
    follows += reads

    earlier = [*writes, *reads]
    tokens = {
        poisons: ReleaseToken(task, held, earlier, poisons)
        for poisons in {x.poisons for x in accesses}
    }
    for tracker, footprint, to_write, poisons in sorted(entries, key=_poisoners_last):
        tracker.record(footprint, to_write, tokens[poisons])
    for place, _, to_write, frame, poisons in accesses:
        token = tokens[poisons]
        if isinstance(place, AccessHistory):
            read, written = ([], [place]) if to_write else ([place], [])
            enter(Work(token, token, HOST), read, written, ends_epoch=False)
            # With two frames, neither tracker knows all of this task's accesses.
            place.epoch = epochs[place][frame] if len(epochs[place]) == 1 else None
        elif place.child_accesses is not None:
            place.child_accesses.append(token)


def declared_conflicts(
    scheduler: Scheduler, domain: OrderingDomain, array: Array, *, to_write: bool
) -> tuple[Futures, Futures]:
    """The tasks that write this plain memory and, for a writer, those that read it."""
    if not domain.tracker or not array.size:
        return [], []
    with ORDERING_LOCK:
        return domain.tracker.conflicts(
            footprint_of(array), to_write, partial(WhenAll, scheduler, _NAME)
        )


def condense_writes(scheduler: Scheduler, history: AccessHistory) -> None:
    """Replace the listed writes by one, so that each later op need not wait for every one."""
    listed = [*history.writes]
    join = WhenAll(scheduler, _NAME, [work.done for work in listed])
    enter(Work(join, join, HOST), [], [history], listed)


def _condense_reads(scheduler: Scheduler, history: AccessHistory) -> None:
    listed = [*history.reads]
    join = WhenAll(scheduler, _NAME, (), [work.done for work in listed])
    history.add_read(Work(join, join, HOST))
    for work in listed:
        history.reads.pop(work, None)


def _poisoners_last(entry: tuple[RegionTracker, Footprint, bool, bool]) -> bool:
    return entry[3]  # as a write replaces what is listed


def _futures(listing: dict[Work, None]) -> Futures:
    return [work.done for work in [*listing]]


def _unfinished(futures: Iterable[Future[Any]], left_out: set[Future[Any]]) -> Futures:
    return [future for future in futures if not future._done and future not in left_out]
