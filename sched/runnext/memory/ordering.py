"""Putting a task's declared reads and writes in order: among themselves, and with tensor ops.

Ops treat a storage as a unit. Between two ops, declared accesses to it form an *epoch*, in which
a ledger orders them by their footprints.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from runnext.core.future import DONE, Future
from runnext.core.join import Join
from runnext.core.scheduler import Scheduler
from runnext.core.task import Task
from runnext.memory.footprint import Footprint
from runnext.memory.history import History, Work, enter
from runnext.memory.layout import Array
from runnext.memory.ledger import LONG_LIST, Futures, Ledger
from runnext.memory.realm import ORDERING_LOCK, Grant, Realm, footprint_of
from runnext_devices.cpu import HOST

ADDRESSES_AS_THEY_ARE = 0
_NAME = "(earlier accesses)"


class Access(NamedTuple):
    """To a realm's plain memory, or to a history's."""

    place: Realm | History
    footprint: Footprint
    to_write: bool
    frame: int = ADDRESSES_AS_THEY_ARE  # or the id of the storage that it is relative to
    spoils: bool = False  # if the task does not succeed, later accesses fail as it did


class Epoch:
    __slots__ = ("earlier_reads", "earlier_writes", "frame", "ledger")

    def __init__(self, scheduler: Scheduler, history: History, frame: int) -> None:
        self.frame = frame
        self.ledger = Ledger()
        # Readers before writers: one that is superseded in between has left its successor.
        if len(history.reads) > LONG_LIST:
            _condense_reads(scheduler, history)
        reads = _futures(history.reads)
        if len(history.writes) > LONG_LIST:
            condense_writes(scheduler, history)
        writes = _futures(history.writes)
        self.earlier_reads = Join(scheduler, _NAME, (), reads) if reads else DONE
        self.earlier_writes = Join(scheduler, _NAME, writes) if writes else DONE


class Hold(Join):
    """Ends after a task, what it waited for, and those it passed its memory on to.

    The task alone would not do, since a cancelled one ends before those it was waiting for.
    """

    __slots__ = ("_grant", "task")

    def __init__(self, task: Task[Any], grant: Grant, earlier: Futures, spoils: bool) -> None:
        self._grant = grant
        self.task: Task[Any] | None = task
        needs, follows = ([task], earlier) if spoils else ([], [*earlier, task])
        super().__init__(task._scheduler, task._label(), needs, follows)

    def _finish(self, last: Future[Any] | None) -> None:
        grant, self.task = self._grant, None
        with ORDERING_LOCK:
            grant.close()
        if heirs := [heir for heir in grant.heirs if not heir._done]:
            self._depend_on((*self._inputs, *heirs), self._required)
            self._on_done(last)
        else:
            grant.heirs.clear()
            super()._finish(last)


def place_in_order(
    task: Task[Any], grant: Grant, accesses: Sequence[Access], needs: Futures, follows: Futures
) -> None:
    """Add what `task` must wait for, and list it for later accesses. Hold the ordering lock."""
    scheduler = task._scheduler
    join = partial(Join, scheduler, _NAME)
    writes: Futures = []
    reads: Futures = []
    epochs: dict[History, dict[int, Epoch]] = {}  # by frame
    entries = []
    for place, footprint, to_write, frame, spoils in accesses:
        if isinstance(place, Realm):
            ledger = place.ledger
        else:
            epoch = epochs.setdefault(place, {}).get(frame) or place.epoch
            if epoch is None or epoch.frame != frame:
                epoch = Epoch(scheduler, place, frame)
            epochs[place][frame], ledger = epoch, epoch.ledger
            writes.append(epoch.earlier_writes)
            if to_write:
                reads.append(epoch.earlier_reads)
        earlier_writes, earlier_reads = ledger.conflicts(footprint, to_write, join)
        writes += earlier_writes
        reads += earlier_reads
        entries.append((ledger, footprint, to_write, spoils))
    needs += writes  # only the holds of tensors' writers ever fail
    follows += reads

    earlier = [*writes, *reads]
    holds = {spoils: Hold(task, grant, earlier, spoils) for spoils in {x.spoils for x in accesses}}
    for ledger, footprint, to_write, spoils in sorted(entries, key=_spoilers_last):
        ledger.record(footprint, to_write, holds[spoils])
    for place, _, to_write, frame, spoils in accesses:
        hold = holds[spoils]
        if isinstance(place, History):
            read, written = ([], [place]) if to_write else ([place], [])
            enter(Work(hold, hold, HOST), read, written, ends_epoch=False)
            # With two frames, neither ledger knows all of this task's accesses.
            place.epoch = epochs[place][frame] if len(epochs[place]) == 1 else None
        elif place.heirs is not None:
            place.heirs.append(hold)


def declared_conflicts(
    scheduler: Scheduler, realm: Realm, array: Array, *, to_write: bool
) -> tuple[Futures, Futures]:
    """The tasks that write this plain memory and, for a writer, those that read it."""
    if not realm.ledger or not array.size:
        return [], []
    with ORDERING_LOCK:
        return realm.ledger.conflicts(
            footprint_of(array), to_write, partial(Join, scheduler, _NAME)
        )


def condense_writes(scheduler: Scheduler, history: History) -> None:
    """Let one entry stand for all, so that each later op need not wait for every one."""
    listed = [*history.writes]
    join = Join(scheduler, _NAME, [work.done for work in listed])
    enter(Work(join, join, HOST), [], [history], listed)


def _condense_reads(scheduler: Scheduler, history: History) -> None:
    listed = [*history.reads]
    join = Join(scheduler, _NAME, (), [work.done for work in listed])
    history.add_read(Work(join, join, HOST))
    for work in listed:
        history.reads.pop(work, None)


def _spoilers_last(entry: tuple[Ledger, Footprint, bool, bool]) -> bool:
    return entry[3]  # as a write replaces what is listed


def _futures(listing: dict[Work, None]) -> Futures:
    return [work.done for work in [*listing]]
