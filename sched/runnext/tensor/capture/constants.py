"""The plain arrays that a recorded function uses: their values, and whether it made them.

An array that the function makes is new in each call. So a writeable array comes from outside, and
would go stale, if both recordings use the same memory. The function itself needs no analysis.
"""

import weakref
from itertools import combinations
from typing import Any

import numpy as np

from runnext.memory.layout import Array, Layout, address, overlaps_itself
from runnext.memory.ndarrays import SMALL_BYTES, spanning
from runnext.memory.storage import Storage
from runnext_devices.cpu import HOST


class Constants:
    """Shared by both recordings of one function. Equal values share one storage."""

    def __init__(self) -> None:
        self._known: dict[tuple[Layout, bytes | int], tuple[Storage, Layout]] = {}
        # The owners of writeable memory, by id, with the number of the recording that used each.
        self._owners: dict[int, tuple[Any, int]] = {}

    def place_of(self, value: Array | np.generic) -> tuple[Storage, Layout]:
        """A storage with this value. It keeps the strides if it can, since they can decide bits."""
        array = np.asarray(value)
        block, layout = spanning(array)
        key: tuple[Layout, bytes | int] = layout, address(array)
        if array.nbytes <= SMALL_BYTES or not _is_frozen(array):
            if block.nbytes > array.nbytes:
                block, layout = spanning(array.copy("K"))
            layout = layout._replace(writeable=False, scalar=array is not value)
            data = block.tobytes()
            key, block = (layout, data), np.frombuffer(data, np.uint8)
        return self._known.setdefault(key, (Storage(HOST, block, Layout.of(block)), layout))

    def outlives_a_call(self, array: Array, recording: int) -> bool:
        """Whether it may change, and an earlier recording used the very same memory."""
        owner = _owners_of(array)[-1]
        if not array.flags.writeable and (_is_frozen(array) or not _is_guarded(array, owner)):
            return False
        known, first = self._owners.get(id(owner), (None, 0))
        if known is owner or (isinstance(known, weakref.ref) and known() is owner):
            return first < recording
        self._owners[id(owner)] = (
            weakref.ref(owner) if isinstance(owner, np.ndarray) else owner,
            recording,
        )
        return False


def _owners_of(array: Array) -> list[Any]:
    """From the array itself to the object that its memory belongs to."""
    chain: list[Any] = [array]
    while True:
        last = chain[-1]
        if (
            base := last.obj if isinstance(last, memoryview) else getattr(last, "base", None)
        ) is None:
            return chain
        chain.append(base)


def _is_guarded(array: Array, owner: Any) -> bool:
    """Whether it is a view that NumPy makes read-only: a broadcast, windows or a diagonal."""
    steps = getattr(owner, "strides", ())
    is_diagonal = any(sum(pair) in array.strides for pair in combinations(steps, 2))
    return overlaps_itself(array) or (is_diagonal and array.ndim < len(steps))


def _is_frozen(array: Array) -> bool:
    """Whether nothing that it is a view of can be written either, so that it needs no copy."""
    *_, owner = chain = _owners_of(array)
    if any(isinstance(x, np.ndarray) and x.flags.writeable for x in chain):
        return False
    try:
        return isinstance(owner, np.ndarray) or memoryview(owner).readonly
    except TypeError:
        return False
