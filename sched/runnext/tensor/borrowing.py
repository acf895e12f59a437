"""Borrowing memory that a tape holds through another tensor.

Storages that overlap share a history, and joining two histories raises the version. A tape
would take that for a write, so the versions that differ only by such joins are kept here.
"""

import weakref

from runnext.core.lowlevel import Scheduler
from runnext.memory import ndarrays
from runnext.memory.domains import domain_of
from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Storage
from runnext.tensor.autograd_hooks import LISTENERS, held_with
from runnext_devices.sync.platform import SYSTEM

_JOINING = SYSTEM.reentrant_lock()
# Guarded by it: the first and the last version of a run with no write.
_unwritten: weakref.WeakKeyDictionary[Storage, tuple[int, int]] = weakref.WeakKeyDictionary()


def borrow(scheduler: Scheduler, array: Array, storage: Storage) -> Layout:
    """Point a new host storage at the memory of any array, and return that array's layout."""
    held = held_with(domain_of(array).addresses.histories_of(array)) if LISTENERS else ()
    # The borrower of a future may have been written before its array was known.
    if not held or storage.history.version:
        return ndarrays.borrow(scheduler, array, storage)
    with _JOINING:
        firsts = [_unwritten_since(other) for other in held]
        layout = ndarrays.borrow(scheduler, array, storage)
        lasts = [other.history.version for other in held]
        _unwritten.update(zip(held, zip(firsts, lasts, strict=True), strict=True))
    return layout


def is_written_since(storage: Storage, version: int) -> bool:
    if version == storage.history.version:
        return False
    with _JOINING:
        return version < _unwritten_since(storage)


def _unwritten_since(storage: Storage) -> int:
    now = storage.history.version
    first, last = _unwritten.get(storage, (now, now))
    return first if last == now else now
