"""The border between storages and plain NumPy arrays.

`borrow` puts a storage over the user's array, and `hand_out` gives the user an array over a
storage. Both register the addresses, so that later uses of the array find the storage's history.
"""

import weakref
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from runnext.core.lowlevel import Future, Scheduler
from runnext.memory.domains import PROCESS_DOMAIN, domain_of
from runnext.memory.layout import Array, Layout, address
from runnext.memory.ordering import enter_domain
from runnext.memory.storage import Export, Storage
from runnext_devices.cpu import HOST

SMALL_BYTES = 256 * 1024  # an operand up to this size is copied, for about the cost of scheduling


def borrow(scheduler: Scheduler, array: Array, storage: Storage) -> Layout:
    """Point a new host storage at the memory of any array, and return that array's layout."""
    storage.replicas[HOST].buffer, layout = spanning(array)
    own = storage.history
    enter_domain(scheduler, domain_of(array), array, storage)
    if storage.history is not own and own.version:  # a future's borrower, written ahead of time
        storage.history.version += 1
    storage.layout = layout
    return layout


def spanning(array: Array) -> tuple[Array, Layout]:
    """A block of bytes over any array's memory, and the array's layout in it."""
    start, end = byte_bounds(array) if array.size else (address(array),) * 2
    offset, writeable = address(array) - start, array.flags.writeable
    layout = Layout(array.shape, array.dtype, array.strides, writeable, offset=offset)
    return np.asarray(ByteRange(array, start, end, writeable)), layout


def hand_out(
    storage: Storage, block: Array, layout: Layout, reader: Future[Any] | None = None
) -> Array:
    """A plain array over the storage, which counts as exposed while it or a view of it lives."""
    domain = PROCESS_DOMAIN if storage.borrowed is None else storage.borrowed.domain
    export = Export(storage, domain, reader)
    # A view's `base` skips ahead to the owner of the memory, but never past a change
    # of type. Two steps of another type therefore stay in the chain of every later view.
    marker = layout.view(block).view(_Marker).view(_Marker)
    marker.export = export
    array = marker.view(np.ndarray)
    if layout.writeable:
        storage.history.version += 1  # replicas elsewhere can no longer be trusted
    else:
        array.flags.writeable = False
    if storage.exports is None:
        storage.exports = set()
    storage.exports.add(weakref.ref(export, storage.exports.discard))
    domain.addresses.register(block, storage, export)
    return array


def with_mask(array: Array) -> tuple[Array, ...]:
    """The array, and its mask if it has one, which lies elsewhere and other arrays may share."""
    if type(array) is np.ndarray:  # which spares importing numpy.ma
        return (array,)
    mask = np.ma.getmask(array)
    return (array, mask) if isinstance(mask, np.ndarray) else (array,)


class _Marker(np.ndarray[Any, np.dtype[Any]]):
    export: Export


class ByteRange:
    """Lets NumPy make an array of the bytes from `start` to `end`, which keeps `owner` alive."""

    def __init__(self, owner: object, start: int, end: int, writeable: bool) -> None:
        self.base = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (end - start,),
            "data": (start, not writeable),
        }
